"""The child processes that run rewards, tools and data jobs, and the loading of a user's code."""
