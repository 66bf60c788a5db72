"""The three steps together: is this answer one of a row's acceptable answers?"""

from typing import Any

from vlrl.grading.choices import is_chosen, true_letters
from vlrl.grading.compare import same_value
from vlrl.grading.extract import Answer
from vlrl.grading.options import Options, read_letters
from vlrl.grading.truth import true_value, written_truths


def is_right(ground_truth: Any, answer: Answer | None, options: Options = (), tolerance: float = 0.0) -> bool:
    """ValueError if the truth cannot be read."""
    truths = written_truths(ground_truth)
    return answer is not None and any(_is_this_truth(truth, answer, options, tolerance) for truth in truths)


def _is_this_truth(written: str, answer: Answer, options: Options, tolerance: float) -> bool:
    if written in (answer.whole, answer.written):
        return True
    if (truth := true_value(written)) == answer.written:
        return True
    if letters := true_letters(truth, options):
        return is_chosen(letters, answer, options)
    lettered = read_letters(answer.value)
    value = lettered.text if lettered and lettered.text else answer.value  # "B. 12" against 12
    readings = dict.fromkeys([value, answer.value, answer.stated, answer.written])
    return any(same_value(truth, reading, tolerance) for reading in readings)
