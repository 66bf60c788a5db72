"""Turning scored groups into updates: the learner, and the backends that it drives."""
