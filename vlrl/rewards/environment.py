"""`environment`: the sum of the rewards that the environment gave its steps."""

import math
from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample, Score


@dataclass(frozen=True)
class EnvironmentReward(BuiltIn):
    def __call__(self, sample: Sample) -> Score:
        """The last step that reports `success` says whether the episode is correct."""
        verdicts = [turn.success for turn in sample.turns if turn.success is not None]
        total = math.fsum(turn.reward for turn in sample.turns)
        return Score(total, correct=verdicts[-1] if verdicts else None)
