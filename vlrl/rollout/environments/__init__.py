"""What an episode talks to between the model's turns: a domain's stateless tools, or an environment with a state."""
