"""From messages and images to a model's token ids, and from token ids back to text."""
