"""The three steps together: is this answer one of a row's acceptable answers?"""

import re
from typing import Any

from vlrl.grading.choices import is_chosen, true_letters
from vlrl.grading.compare import same_value
from vlrl.grading.extract import Answer
from vlrl.grading.options import Options, read_letters
from vlrl.grading.spelling import plain_math
from vlrl.grading.truth import true_value, written_truths

_MAX_EQUATION_CHARS = 200


def is_right(
    ground_truth: Any, answer: Answer | None, options: Options = (), tolerance: float = 0.0, question: str = ""
) -> bool:
    """Raises ValueError if the truth cannot be read."""
    truths = written_truths(ground_truth)
    if answer is None:
        return False
    answer = answer._replace(value=_without_what_was_asked(answer.value, question))
    return any(_is_this_truth(truth, answer, options, tolerance) for truth in truths)


def _is_this_truth(written: str, answer: Answer, options: Options, tolerance: float) -> bool:
    truth = true_value(written)
    if written in (answer.whole, answer.written) or truth == answer.written:
        return True
    letters = true_letters(written, options)
    if letters:
        return is_chosen(letters, answer, options)
    lettered = read_letters(answer.value)
    value = lettered.text if lettered and lettered.text else answer.value  # "B. 12" is 12.
    # These are one answer with more or fewer of its words, since a truth may be a phrase that ends in a value.
    extents = dict.fromkeys([value, answer.value, answer.stated, answer.written])
    return any(same_value(truth, extent, tolerance) for extent in extents)


def _without_what_was_asked(value: str, question: str) -> str:
    """Reads "x + y = 10" as 10 where the question asks for x + y. Elsewhere that is an unsolved equation."""
    if value.count("=") != 1 or len(value) > _MAX_EQUATION_CHARS or not question:
        return value
    left, _, right = plain_math(value).partition("=")
    expression = " ?".join(map(re.escape, left.replace(" ", "")))
    is_asked = re.search(rf"(?<![-+*/^\w])(?<![-+*/=] ){expression}(?! ?[-+*/^=<>]|\w)", plain_math(question))
    return right.strip() if is_asked and len(left.strip()) > 1 else value
