"""From scored held-out rows to summaries, and the choice of the best checkpoint."""
