"""`format`: the whole response is a think block and then an answer block."""

import re
from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn
from vlrl.types import Sample

_JOINT = re.compile(r"</think>\s*<answer>")


@dataclass(frozen=True)
class Format(BuiltIn):
    def __call__(self, sample: Sample) -> float:
        text = sample.response
        return float(text.startswith("<think>") and text.endswith("</answer>") and _JOINT.search(text) is not None)
