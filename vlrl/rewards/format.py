"""`format`: the whole response is a think block and then an answer block."""

import re
from dataclasses import dataclass

from vlrl.rewards.base import BuiltIn, require_bool
from vlrl.types import Sample

_JOINT = re.compile(r"</think>\s*<answer>")
_TAG = re.compile(r"(</?(?:think|answer)>)")


@dataclass(frozen=True)
class Format(BuiltIn):
    judges_answer = False
    strict: bool = False

    def __post_init__(self) -> None:
        require_bool("strict", self.strict)

    def __call__(self, sample: Sample) -> float:
        text = sample.response
        if self.strict:
            pieces = _TAG.split(text)
            tags = pieces[1::2]
            # Only the insides of the two blocks may hold text, and both must.
            filled = [bool(piece.strip()) for piece in pieces[::2]]
            in_order = tags == ["<think>", "</think>", "<answer>", "</answer>"]
            return float(in_order and filled == [False, True, False, True, False])
        return float(text.startswith("<think>") and text.endswith("</answer>") and _JOINT.search(text) is not None)
