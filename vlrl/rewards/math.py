"""`math`: as `accuracy`, with ROLL's and ChatLearn's rules about boxes and thinking."""

from dataclasses import dataclass

from vlrl.grading import formulas
from vlrl.grading.extract import Answer, extract
from vlrl.grading.grade import is_right
from vlrl.grading.marks import last_boxes
from vlrl.grading.options import options_of, question_of
from vlrl.grading.truth import true_value, written_truths
from vlrl.rewards.base import BuiltIn, require_bool
from vlrl.types import Sample


@dataclass(frozen=True)
class Math(BuiltIn):
    require_boxed: bool = False

    def __post_init__(self) -> None:
        require_bool("require_boxed", self.require_boxed)

    def __call__(self, sample: Sample) -> float:
        options = options_of(sample.row, sample.messages)
        answer = self._extract(sample.response)
        return float(is_right(sample.ground_truth, answer, options, question=question_of(sample.messages)))

    def answer(self, sample: Sample) -> str | None:
        answer = self._extract(sample.response)
        return answer.value if answer else None

    def _extract(self, response: str) -> Answer | None:
        thinks_late = "<think>" in response and not response.lstrip().startswith("<think>")
        if thinks_late or response.count("</think>") > 1:
            return None
        answer = extract(response, box_first=True)
        if answer and self.require_boxed and not answer.is_boxed:
            return None
        return answer

    def check_truth(self, row: Sample) -> None:
        for written in written_truths(row.ground_truth):
            truth = true_value(written)
            if not formulas.within_limits(truth):
                raise ValueError(
                    f"it is over {formulas.MAX_MATH_CHARS} characters or {formulas.MAX_NESTING} brackets deep"
                )
            if any(not box.text.strip() for box in last_boxes(truth)):
                raise ValueError("its box is empty")
            # Its braces balance if it can be put into a box and taken out whole.
            content = truth.replace(r"\boxed", "") + " "
            if [box.text for box in last_boxes(rf"\boxed{{{content}}}")] != [content]:
                raise ValueError("its braces do not balance")

    def true_response(self, row: Sample) -> str:
        return rf"\boxed{{{true_value(written_truths(row.ground_truth)[0])} }}"

    def warm_up(self) -> None:
        formulas.warm_up()
