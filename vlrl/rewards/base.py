"""What the built-in rewards share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from vlrl.grading.extract import final_answer
from vlrl.types import Box, Sample, Score

NEVER_SCORES = "its own truth, given as the answer, is not correct, so no response can be"


class BuiltIn(ABC):
    """A dataclass whose fields are the reward's options. A wrong option raises ValueError("option: why")."""

    judges_answer: ClassVar[bool] = True
    """Whether it is a grader. A grader says what is correct in its `Score`, or else by returning 1."""

    @abstractmethod
    def __call__(self, sample: Sample) -> float | Score: ...

    def answer(self, sample: Sample) -> str | None:
        """What this reward takes the response's answer to be, for people to read."""
        return final_answer(sample.response)

    def true_boxes(self, sample: Sample) -> tuple[Box, ...] | None:
        return None

    def check_truth(self, row: Sample) -> None:  # noqa: B027
        """Raise ValueError if the row's truth cannot be read. `row` is a sample with no response."""

    def true_response(self, row: Sample) -> str | None:
        """The truth, written as a model should write it. None for a reward that ignores the truth."""
        return None

    def doubts(self, row: Sample) -> Iterator[str]:
        """What is probably a mistake in the row. The texts hold nothing of the row, so that like rows are grouped."""
        response = self.true_response(row)
        if response is None:
            return
        score = self(replace(row, response=response))
        is_accepted = bool(score.correct and score.value) if isinstance(score, Score) else score == 1
        if not is_accepted:
            yield NEVER_SCORES

    def warm_up(self) -> None:  # noqa: B027
        """Do the slow first-time work, before any call is timed."""


def require_bool(option: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{option}: should be true or false, not {value!r}")


def require_fraction(option: str, value: Any) -> None:
    if not is_fraction(value):
        raise ValueError(f"{option}: should be a number from 0 to 1, not {value!r}")


def is_fraction(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
