"""What the built-in rewards use, for rewards of your own. The names in `__all__` are public.

An answer is graded in three steps.

1. `extract` finds the one answer that a response commits to. It never sees the truth.
2. `classify` reads a truth or an answer as a value of some kind: a number, a time, text and so on.
3. `compare` says whether two values are the same, by the rule of their kind.

Responses are hostile, so each step takes time linear in the text, or works on a bounded piece of it.
"""

from collections.abc import Sequence
from typing import Any

from vlrl.grading import extract
from vlrl.grading.extract import final_answer
from vlrl.grading.geometry import convert, model_frame, read_one_box, read_prediction
from vlrl.grading.grade import is_right
from vlrl.grading.options import column_options
from vlrl.types import Sample

__all__ = ["boxes", "final_answer", "matches"]


def matches(truth: Any, answer: str | None, *, options: Sequence[str] = (), tolerance: float = 0.0) -> bool:
    """Whether `accuracy` accepts this answer, or whole response. ValueError if the truth cannot be read."""
    extracted = None if answer is None else extract.extract(str(answer))
    return is_right(truth, extracted, column_options({"options": options}), tolerance)


def boxes(sample: Sample) -> list[dict[str, Any]]:
    """The response's boxes as `{"bbox_2d": [x1, y1, x2, y2], "label": …}`, in pixels of the original first image."""
    if not sample.original_sizes:
        raise ValueError("the row has no image for boxes to lie in")
    written = read_prediction(sample.response, lenient=True) or read_one_box(sample.response)
    moved = convert(written, model_frame(sample), sample.original_sizes[0])
    return [{"bbox_2d": list(corners), "label": label} for label, corners in moved]
