"""A row's ground truth, as data sets hold it: a number, text, a worked solution, or a list of acceptable answers."""

import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from vlrl.grading import prose
from vlrl.grading.classify import Quantity, Text, classify
from vlrl.grading.extract import extract
from vlrl.grading.marks import last_answer
from vlrl.grading.numbers import float_as_written
from vlrl.grading.spelling import bare

_LONG_DECIMAL = re.compile(r"-?\d{1,8}\.\d{13,20}")  # So many digits come from printing a float.
_EXPLAINED_VERDICT = re.compile(r"(yes|no)[,.] (?!\d)", re.IGNORECASE)


def written_truths(ground_truth: Any) -> list[str]:
    """Each acceptable answer as text; ValueError if there is none."""
    if not isinstance(ground_truth, list | tuple):
        return [_as_text(ground_truth)]
    items = [item for item in ground_truth if item not in (None, "")]
    if not items:
        raise ValueError("it is empty")
    return [_as_text(item) for item in items]


def _as_text(truth: Any) -> str:
    if truth is None:
        raise ValueError("it is missing")
    if isinstance(truth, float):
        if not math.isfinite(truth):
            raise ValueError(f"it is {truth}")
        return float_as_written(truth)
    if not isinstance(truth, str | int | Decimal):
        raise ValueError(f"it should be text, a number or a list of those, not {type(truth).__name__}")
    text = str(truth).strip()
    if not text:
        raise ValueError("it is empty")
    block = last_answer(text)
    if block is None:
        return text
    if not block.strip():
        raise ValueError("its <answer> block is empty")
    return block.strip()


@lru_cache(maxsize=1024)
def true_value(written: str) -> str:
    """The result, if the truth is a worked solution. Unlike a response, any other truth is meant as a whole."""
    if _LONG_DECIMAL.fullmatch(written):
        return float_as_written(float(written))
    _, marked, result = written.rpartition("####")
    if marked and result.strip() and "\n" not in result.strip():
        return result.strip()
    answer = extract(written)
    if answer and (answer.is_boxed or answer.stated != answer.written):
        return answer.value if not isinstance(classify(answer.value), Text) else answer.stated
    verdict = _EXPLAINED_VERDICT.match(written)
    if verdict and prose.is_sentence(written):  # "Yes, the car is red."
        return verdict[1]
    is_worked = answer and prose.is_sentence(written) and isinstance(classify(written), Text)
    if answer and is_worked and isinstance(classify(answer.value), Quantity) and bare(written).endswith(answer.value):
        return answer.value
    return written
