"""Rewards: the built-in ones, the user's, and the worker processes that run them. Nothing here imports torch."""

from vlrl.rewards.registry import check_rewards, truth_doubts, truth_problem
from vlrl.rewards.router import Router, score_group

__all__ = ["Router", "check_rewards", "score_group", "truth_doubts", "truth_problem"]
