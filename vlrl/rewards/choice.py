"""`choice`: the response chooses the right option, or exactly the right ones."""

from dataclasses import dataclass
from typing import Any

from vlrl.grading import formulas
from vlrl.grading.choices import is_chosen, true_letters
from vlrl.grading.extract import extract
from vlrl.grading.options import LETTERS, Lettered, Options, options_of
from vlrl.grading.truth import true_value, written_truths
from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample


@dataclass(frozen=True)
class Choice(BuiltIn):
    def __call__(self, sample: Sample) -> float:
        options = options_of(sample.row, sample.messages)
        answer = extract(sample.response)
        truths = _truths(sample.ground_truth, options)
        return float(answer is not None and any(is_chosen(truth, answer, options) for truth in truths))

    def check_truth(self, row: Sample) -> None:
        _truths(row.ground_truth, options_of(row.row, row.messages))

    def true_response(self, row: Sample) -> str:
        truths = _truths(row.ground_truth, options_of(row.row, row.messages))
        return ", ".join(sorted(truths[0].letters))

    def warm_up(self) -> None:
        formulas.warm_up()


def _truths(ground_truth: Any, options: Options) -> list[Lettered]:
    items = ground_truth if isinstance(ground_truth, list | tuple) and ground_truth else [ground_truth]
    return [_truth(item, options) for item in items]


def _truth(truth: Any, options: Options) -> Lettered:
    """A stored number is an index before it is an option's value; text is the other way round."""
    written = written_truths(truth)[0]
    digits = true_value(written).removesuffix(".0")
    is_index = digits.isdecimal() and len(digits) < 3 and int(digits) < len(options)
    by_index = Lettered(frozenset(LETTERS[int(digits)])) if is_index else None
    if by_index and not isinstance(truth, str):
        return by_index
    lettered = true_letters(written, options, insist=True) or by_index
    if lettered:
        return lettered
    if not options:
        raise ValueError("it is no letter, and the row has no `options` or `choices` column or lettered lines")
    raise ValueError(f"it is not the letter, the text or the index from 0 of one of the row's {len(options)} options")
