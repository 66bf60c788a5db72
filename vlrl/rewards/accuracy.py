"""`accuracy`: the response's answer is the truth, by the rule of whichever kind the truth is."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlrl.grading import formulas
from vlrl.grading.choices import true_letters
from vlrl.grading.extract import extract
from vlrl.grading.grade import is_right
from vlrl.grading.options import column_options, options_of, question_of
from vlrl.grading.truth import true_value, written_truths
from vlrl.rewards.base import BuiltIn, require_fraction
from vlrl.types import Sample


@dataclass(frozen=True)
class Accuracy(BuiltIn):
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        require_fraction("tolerance", self.tolerance)

    def __call__(self, sample: Sample) -> float:
        options = options_of(sample.row, sample.messages)
        answer = extract(sample.response)
        return float(is_right(sample.ground_truth, answer, options, self.tolerance, question_of(sample.messages)))

    def check_truth(self, row: Sample) -> None:
        written_truths(row.ground_truth)

    def true_response(self, row: Sample) -> str:
        written = written_truths(row.ground_truth)[0]
        if written in options_of(row.row, row.messages):
            return f"<answer>{written}</answer>"
        return f"<answer>{true_value(written)}</answer>"

    def doubts(self, row: Sample) -> Iterator[str]:
        yield from super().doubts(row)
        truths = written_truths(row.ground_truth)
        options = options_of(row.row, row.messages)
        if options and not any(true_letters(truth, options) for truth in truths):
            if column_options(row.row):
                yield "its truth is none of its options, so none can ever score; for an index from 0, use choice"
            elif true_letters(truths[0], ()):
                yield "its truth is a letter that its prompt does not offer, so choosing an option can never score"

    def warm_up(self) -> None:
        formulas.warm_up()
