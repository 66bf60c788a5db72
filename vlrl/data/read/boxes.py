"""What the readers of box annotations share: an image's detection row, and its prompt."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from vlrl.data.problems import BadRow, shown
from vlrl.data.record import CopiedColumns
from vlrl.rewards.coco import CROWD_COLUMN

SIZE_COLUMN = "annotated_size"  # The check compares it with the image's own size.
# It asks for the layout that the detection reward reads.
PROMPT = """<image>Find every object of these classes: {classes}. List one box for each, or [] if there is none:
<answer>
[{{"bbox_2d": [x1, y1, x2, y2], "label": "its class"}}]
</answer>"""


class Annotation(NamedTuple):
    label: str
    corners: Sequence[float]
    """x1, y1, x2 and y2, in pixels."""
    is_crowd: bool = False


def detection_row(
    image: str, file_name: str, image_id: Any, size: list[int], annotations: Sequence[Annotation], classes: list[str]
) -> CopiedColumns:
    """A side in `size` is 0 where the annotations do not give it."""
    row = {
        "prompt": PROMPT.format(classes=", ".join(classes)),
        "image": image,
        "ground_truth": [_box(annotation) for annotation in annotations if not annotation.is_crowd],
        "reward_model": {"verifier_parm": {"det_verifier_normalized": False}},  # The boxes are in pixels.
        "categories": classes,
        "image_id": image_id,
        "file_name": file_name,
        SIZE_COLUMN: size,
    }
    crowds = [_box(annotation) for annotation in annotations if annotation.is_crowd]
    if crowds:
        row[CROWD_COLUMN] = crowds
    return CopiedColumns(row, tuple(row))


def _box(annotation: Annotation) -> dict[str, Any]:
    corners = [round(float(value), 6) for value in annotation.corners]
    return {"bbox_2d": [int(value) if value.is_integer() else value for value in corners], "label": annotation.label}


def finite_numbers(values: Any, count: int, problem: str) -> list[float]:
    """Read `count` numbers, which may be written as text, or raise a BadRow that says `problem`."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRow(problem) from error
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise BadRow(problem)
    return numbers


def read_flag(value: Any, name: str) -> bool:
    """Tools write a flag as a number, a boolean or text."""
    text = str(value).strip().lower()
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("0", "0.0", "false", "no", "none", "", "unspecified"):
        return False
    raise BadRow(f"{name} should be 0 or 1, not {shown(value)}")


def turned(corners: Sequence[float], rotation: Any) -> Sequence[float]:
    """The upright box around one that is rotated about its centre by this many degrees, as CVAT writes it."""
    (degrees,) = finite_numbers([rotation or 0], 1, f"a box's rotation is not a number: {shown(rotation)}")
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cosine + (y2 - y1) * sine
    height = (x2 - x1) * sine + (y2 - y1) * cosine
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2
