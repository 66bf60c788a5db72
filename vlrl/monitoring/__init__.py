"""Watching a run as it goes: its metrics and records, its guards and its trackers."""
