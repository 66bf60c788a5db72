"""How files store a layer's experts.

In memory, `gate_up_proj` is experts x (gate rows, then up rows) x width, and `down_proj` is experts x width x rows. A
file has these two as they are, or transposed, or three matrices for each expert.
"""

import re
from collections.abc import Mapping, Sequence

_ONE_EXPERTS_MATRIX = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_GATE_UP = ".experts.gate_up_proj"
_DOWN = ".experts.down_proj"


def is_fused(name: str) -> bool:
    return name.endswith((_GATE_UP, _DOWN))


def fused_name(name: str) -> str:
    """Of the tensor that one expert's matrix is a part of. Any other name stays."""
    if not (found := _ONE_EXPERTS_MATRIX.fullmatch(name)):
        return name
    return f"{found[1]}.{'down_proj' if found[3] == 'down' else 'gate_up_proj'}"


def place_in_fused(name: str) -> tuple[int, int] | None:
    """A matrix's expert, and its place among that expert's rows. None for any other tensor."""
    found = _ONE_EXPERTS_MATRIX.fullmatch(name)
    return (int(found[2]), int(found[3] == "up")) if found else None


def are_transposed(shapes: Mapping[str, Sequence[int]]) -> bool:
    """Either tensor may be square, so this goes by both: only if transposed are these two sides equal."""
    gate_ups = [name for name in shapes if name.endswith(_GATE_UP) and len(shapes[name]) == 3]
    return any(shapes[name][1] == shapes.get(name.replace(_GATE_UP, _DOWN), [0])[-1] for name in gate_ups)
