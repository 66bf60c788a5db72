"""From whatever a reward returned to plain numbers and text, so that the router never unpickles a user's class."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlrl.grading.geometry import given_boxes
from vlrl.system.secrets import redacted
from vlrl.types import Box, Sample, Score
from vlrl.workers.protocol import describe

MAX_ANSWER_CHARS = 500
MAX_REWARD = 1e30  # Sums and squares of larger values would overflow.
NOT_APPLICABLE = Score(0.0)  # It is recognised by its identity.


@dataclass(frozen=True)
class CheckedScore:
    """The `Score` that one reward gave one sample, once it is known to hold only finite numbers and valid boxes."""

    value: float
    parts: Mapping[str, float]
    correct: bool | None = None
    true_boxes: tuple[Box, ...] | None = None
    predicted_boxes: tuple[Box, ...] | None = None
    answer: str | None = None
    applies: bool = True


def checked(returned: Any, sample: Sample, answer: str | None) -> CheckedScore | str:
    """Check what a reward returned. If something is wrong with it, say what, as text."""
    if isinstance(returned, BaseException):
        return describe(returned)
    if answer and len(answer) > MAX_ANSWER_CHARS:
        answer = f"…{answer[1 - MAX_ANSWER_CHARS :]}"
    try:
        score = returned if isinstance(returned, Score) else Score(returned)
        if not isinstance(score.parts, Mapping):
            raise ValueError("returned a Score whose parts are not a dict")
        if score.correct not in (None, True, False):
            raise ValueError(f"returned a Score whose `correct` is {reprlib.repr(score.correct)}, not True or False")
        value = finite(score.value, "returned")
        parts = {f"{name}": finite(part, f"gave part {name} the value") for name, part in score.parts.items()}
        true_boxes = None
        predicted_boxes = None
        if score.true_boxes is not None or score.predicted_boxes is not None:
            true_boxes = given_boxes(score.true_boxes, sample)
            predicted_boxes = given_boxes(score.predicted_boxes, sample)
    except (ValueError, TypeError, OverflowError) as error:
        return redacted(str(error))
    correct = None if score.correct is None else bool(score.correct)
    applies = returned is not NOT_APPLICABLE
    return CheckedScore(value, parts, correct, true_boxes, predicted_boxes, answer, applies)


def finite(value: Any, what: str) -> float:
    if not hasattr(type(value), "__float__") or isinstance(value, str):
        raise ValueError(f"{what} {reprlib.repr(value)}, which is not a number")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{what} {number}, which is not finite")
    if abs(number) > MAX_REWARD:
        raise ValueError(f"{what} {number:g}, which is beyond ±{MAX_REWARD:g}")
    return number
