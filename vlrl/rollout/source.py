"""Where the loop gets each step's groups. `Rollouts` and `Demonstrations` are the two sources."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from vlrl.types import Prompt, ScoredGroup

Draw = Callable[[int, int], list[Prompt]]  # It gives the prompts of a step and an attempt.


@dataclass(frozen=True)
class StepGroups:
    """One step's groups, and the time that each stage took."""

    groups: list[ScoredGroup]
    """The groups to train on."""
    drawn: list[ScoredGroup]
    """Every group that the policy sampled. Dynamic sampling draws more than it trains on; demonstrations draw none."""
    seconds: dict[str, float]


class GroupSource(Protocol):
    def publish(self, version: int) -> None:
        """Learn that the policy has taken `version` steps. A source that samples from it fetches the weights."""

    def take(self, step: int) -> StepGroups:
        """Wait for a step's groups. Steps count from 1, and are taken in order."""
