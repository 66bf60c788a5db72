"""`orsta_math`: `math` and a part for the format, weighted as each of Orsta's rows asks."""

from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn
from vlrl.rewards.detection import row_shares
from vlrl.rewards.math import Math
from vlrl.types import Sample, Score

_TAGS = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_MATH = Math()


@dataclass(frozen=True)
class OrstaMath(BuiltIn):
    def __call__(self, sample: Sample) -> Score:
        shares = row_shares(sample.row)
        accuracy = _MATH(sample)
        tags_once = [tag for tag in _TAGS if sample.response.count(tag) == 1]
        parts = {"accuracy": accuracy, "format": len(tags_once) / len(_TAGS)}
        total = sum(shares[f"{name}_ratio"] * part for name, part in parts.items())
        return Score(total / (sum(shares.values()) or 1), parts, correct=accuracy == 1)

    def answer(self, sample: Sample) -> str | None:
        return _MATH.answer(sample)

    def check_truth(self, row: Sample) -> None:
        _MATH.check_truth(row)
        row_shares(row.row)

    def true_response(self, row: Sample) -> str:
        return _MATH.true_response(row)

    def warm_up(self) -> None:
        _MATH.warm_up()
