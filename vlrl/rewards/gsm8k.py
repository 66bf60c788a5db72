"""`gsm8k`: the number after the last `####` is the truth."""

import re
from dataclasses import dataclass

from vlrl.grading import prose
from vlrl.grading.classify import Quantity, classify
from vlrl.grading.compare import same_value
from vlrl.grading.marks import after_thinking
from vlrl.grading.spelling import without_bold
from vlrl.grading.truth import true_value, written_truths
from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample

WINDOW_CHARS = 300
_OPENS_WITH_A_NUMBER = re.compile(r"[\W_]*(?:boxed\{|[dt]?frac\{)?\W*\d")  # A Markdown heading does not.


@dataclass(frozen=True)
class Gsm8k(BuiltIn):
    def __call__(self, sample: Sample) -> float:
        truths = self._truths(sample)
        answer = self.answer(sample)
        return float(answer is not None and any(same_value(truth, answer) for truth in truths))

    def answer(self, sample: Sample) -> str | None:
        ending = (after_thinking(sample.response) or "")[-WINDOW_CHARS:]
        _, *after_each_mark = ending.split("####")
        for text in reversed(after_each_mark):
            first_line = text.lstrip("#").strip().partition("\n")[0]
            line = without_bold(first_line.partition("<")[0])  # A closing tag may follow the number.
            line = re.sub(r"\\boxed\{(.*)\}", r"\1", line)
            opens_with_a_label = line.partition(" ")[0].endswith(":")
            if _OPENS_WITH_A_NUMBER.match(line) or (not opens_with_a_label and _is_a_bare_number(line)):
                return prose.value_in(prose.first_sentence(line), is_conclusion=True)
        return None

    def _truths(self, sample: Sample) -> list[str]:
        truths = [true_value(written) for written in written_truths(sample.ground_truth)]
        if not all(_as_number(truth) for truth in truths):
            raise ValueError("it is not a number")
        return truths

    def check_truth(self, row: Sample) -> None:
        self._truths(row)

    def true_response(self, row: Sample) -> str:
        return f"#### {self._truths(row)[0]}"


def _as_number(text: str) -> Quantity | None:
    value = classify(text)
    return value if isinstance(value, Quantity) and value.number is not None else None


def _is_a_bare_number(text: str) -> bool:
    number = _as_number(text)
    return number is not None and not number.name
