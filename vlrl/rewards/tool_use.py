"""`tool_use`: a tool call succeeded. By default it has `only_if_correct`, so that idle calls earn nothing."""

from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample


@dataclass(frozen=True)
class ToolUse(BuiltIn):
    judges_answer = False

    def __call__(self, sample: Sample) -> float:
        return float(any(call.error is None for turn in sample.turns for call in turn.calls))
