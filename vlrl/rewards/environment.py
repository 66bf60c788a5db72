"""`environment`: the sum of the rewards that the environment gave its steps."""

import math
from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample, Score, last_success


@dataclass(frozen=True)
class EnvironmentReward(BuiltIn):
    def __call__(self, sample: Sample) -> Score:
        """The last step that reports `success` says whether the episode is correct."""
        total = math.fsum(turn.reward for turn in sample.turns)
        return Score(total, correct=last_success(sample.turns))
