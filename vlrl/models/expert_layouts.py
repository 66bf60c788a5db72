"""How files store a layer's experts.

In memory, `gate_up_proj` is experts x (gate rows, then up rows) x width, and `down_proj` is experts x width x rows. A
file has these two as they are, or transposed, or three matrices for each expert.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Mixtral's files call the gate w1, the way down w2, and the way up w3.
_ONE_EXPERTS_MATRIX = re.compile(
    r"(?P<layer>.*\.experts)\.(?P<expert>\d+)\.(?:gate_proj|w1|(?P<up>up_proj|w3)|(?P<down>down_proj|w2))\.weight"
)
_GATE_UP = ".experts.gate_up_proj"
_DOWN = ".experts.down_proj"


class ExpertPlace(NamedTuple):
    """Where one expert's matrix lies in the tensor of all experts. Places sort in the order of that tensor's rows."""

    expert: int
    follows_gate: bool


def is_fused(name: str) -> bool:
    return name.endswith((_GATE_UP, _DOWN))


def fused_name(name: str) -> str:
    """The name of the tensor that one expert's matrix is a part of. Any other name stays as it is."""
    matrix = _ONE_EXPERTS_MATRIX.fullmatch(name)
    if not matrix:
        return name
    return f"{matrix['layer']}.{'down_proj' if matrix['down'] else 'gate_up_proj'}"


def place_in_fused(name: str) -> ExpertPlace | None:
    """The place of one expert's matrix, or None for any other tensor."""
    matrix = _ONE_EXPERTS_MATRIX.fullmatch(name)
    if not matrix:
        return None
    return ExpertPlace(int(matrix["expert"]), follows_gate=matrix["up"] is not None)


def are_transposed(shapes: Mapping[str, Sequence[int]]) -> bool:
    """Either tensor may be square, so this goes by both. These two sides are equal only if they are transposed."""
    for name, gate_up_shape in shapes.items():
        if name.endswith(_GATE_UP) and len(gate_up_shape) == 3:
            down_shape = shapes.get(name.replace(_GATE_UP, _DOWN))
            if down_shape and gate_up_shape[1] == down_shape[-1]:
                return True
    return False
