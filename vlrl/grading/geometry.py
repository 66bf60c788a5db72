"""Reading boxes and points from text, and moving them between frames."""

import math
import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from vlrl.grading.marks import answer_part, first_answer, last_boxes
from vlrl.system.literals import read_literal
from vlrl.types import Box, Sample, Size

MAX_LIST_CHARS = 200_000
MAX_TRUE_BOXES = 1000
MAX_KEPT_BOXES = 1000
CORRECT_IOU = 0.5  # From here on a box counts as found, as in Pascal VOC and RefCOCO.
GRID: Size = (1000, 1000)
_FAR = 1e12  # A box that reaches this far overlaps nothing measurably, and its area cannot overflow.
_VALID_ITEM = "a text `label` and a `bbox_2d` of four numbers with x1 <= x2 and y1 <= y2"
_LIST_END = re.compile(r"^\[\s*\]|\}[\s,]*\]")
_LONE_OBJECT = re.compile(r"""\{[^][{}]{0,400}bbox_2d["']\s*:\s*\[""")
_COORDINATE = r"-?\d{1,15}(?:\.\d{1,20})?(?:e-?\d\d?)?"
_CORNER_NAME = r"(?:and )?(?:top|bottom|upper|lower)[-_ ](?:left|right)(?: corner)?"
_COORDINATE_NAME = re.compile(
    rf"""\b(?:{_CORNER_NAME}|[xy]_?(?:\d|min|max)?|left|top|right|bottom)["']? ?[=:]""", re.IGNORECASE
)
_COORDINATES = re.compile(rf"""(?<![\w.]){_COORDINATE}(?:[][(),;"'\s]{{1,40}}{_COORDINATE})+(?![^\W\d]|\d)""")

Corners = tuple[float, float, float, float]
Labelled = tuple[str, Corners]  # Unlike a Box, it may be in any frame.


def _read_list(text: str) -> list[Any] | None:
    if len(text) > MAX_LIST_CHARS or not text.startswith("["):
        return None
    items = read_literal(text)
    if items is None:  # Models mix Python's quotes with JSON's true and null.
        items = read_literal(text.replace("'", '"'))
    return items if isinstance(items, list) else None


def _repair_and_read(block: str) -> list[Any] | None:
    text = block.strip().lower().replace("[[", "[").replace("]]", "]").replace("\\", "")
    if not text.endswith("]") and "}," in text:
        text = text.rpartition("},")[0] + "}]"
    return _read_list(text)


def _corners(values: Any) -> Corners | None:
    """Four finite numbers, in any order."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != 4:
        return None
    if not all(_is_finite_number(value) for value in values):
        return None
    x1, y1, x2, y2 = (float(min(max(value, -_FAR), _FAR)) for value in values)
    return x1, y1, x2, y2


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    # math.isfinite would overflow on a huge integer. Only NaN differs from itself.
    return value == value and abs(value) != math.inf


def _labelled(items: Iterable[Any]) -> list[Labelled]:
    boxes = []
    for item in items:
        if not isinstance(item, dict) or not isinstance(item.get("label"), str):
            continue
        corners = _corners(item.get("bbox_2d"))
        if corners:
            boxes.append((item["label"].lower(), corners))
    return boxes


def _is_ordered(corners: Corners) -> bool:
    x1, y1, x2, y2 = corners
    return x1 <= x2 and y1 <= y2


def _valid(items: Iterable[Any]) -> list[Labelled]:
    """The well-formed boxes among the items. A box that is repeated counts once, with its first label."""
    labels: dict[Corners, str] = {}
    for label, corners in _labelled(items):
        if _is_ordered(corners):
            labels.setdefault(corners, label)
    return [(label, corners) for corners, label in labels.items()]


def read_prediction(response: str, lenient: bool) -> list[Labelled] | None:
    """The response's boxes. The list is empty if it says `[]`, and None if it has neither that nor a valid box."""
    block = first_answer(response)
    if lenient:
        if block is None:
            block = response.rpartition("</think>")[2]
        block = _list_within(block)
    items = _repair_and_read(block or "")
    if not items:
        return items
    return _valid(items) or None


def _list_within(text: str) -> str:
    """Cut the list of boxes out of the prose or the code fence around it. Objects outside any list are put in one."""
    if "```" in text:
        text = text.split("```", 2)[1]
    list_start = max(text.find("["), 0)
    lone = _LONE_OBJECT.search(text, 0, list_start + 1)
    if lone:
        objects = text[lone.start() : text.rfind("}") + 1]
        return "[" + re.sub(r"\}\s+\{", "},{", objects) + "]"
    text = text[list_start:]
    list_end = _LIST_END.search(text)
    return text[: list_end.end()] if list_end else text


def true_items(ground_truth: Any) -> list[Any]:
    """The items of a list, or of its JSON or Python text with or without answer tags; ValueError otherwise."""
    items = ground_truth
    if isinstance(ground_truth, str):
        block = first_answer(ground_truth)
        # Repairs would ruin the \u escapes that json.dumps writes into labels.
        items = _read_list(ground_truth.strip()) if block is None else None
        if not items or not _valid(items):
            items = _repair_and_read(ground_truth if block is None else block)
    if not isinstance(items, list | tuple):
        raise ValueError('it should be a list like [{"bbox_2d": [x1, y1, x2, y2], "label": "cat"}]')
    if len(items) > MAX_TRUE_BOXES:
        raise ValueError(f"it has {len(items)} boxes, and the limit is {MAX_TRUE_BOXES}")
    return list(items)


def written_corners(ground_truth: Any) -> list[Corners]:
    return [corners for _, corners in _labelled(true_items(ground_truth))]


def read_truth(ground_truth: Any) -> list[Labelled]:
    items = true_items(ground_truth)
    boxes = _valid(items)
    if items and not boxes:
        raise ValueError(f"no item has {_VALID_ITEM}{_layout_hint(items)}")
    return boxes


def require_whole_truth(ground_truth: Any) -> None:
    """Raise ValueError if `read_truth` would pass over an item, since that object would then count as absent."""
    for index, item in enumerate(true_items(ground_truth)):
        if not _valid([item]):
            raise ValueError(f"item {index} lacks {_VALID_ITEM}{_layout_hint([item])}")


def _layout_hint(items: Iterable[Any]) -> str:
    return " (they look like x, y, width, height)" if _labelled(items) else ""


def _only_coordinates(text: str, least: int = 2) -> list[float]:
    """The numbers of the text's one run of at least `least` coordinates, whatever brackets or names dress them."""
    if len(text) > MAX_LIST_CHARS:
        return []
    runs = _COORDINATES.findall(_COORDINATE_NAME.sub(" ", text))
    distinct = {tuple(map(float, re.findall(_COORDINATE, run))) for run in runs}
    distinct = {run for run in distinct if len(run) >= least}
    return list(distinct.pop()) if len(distinct) == 1 else []


def _answered_coordinates(response: str, least: int = 2) -> list[float]:
    text = answer_part(response) or ""
    boxed_text = " | ".join(box.text for box in last_boxes(text, 2))
    return _only_coordinates(boxed_text or text, least)


def read_one_box(response: str) -> list[Labelled]:
    """The list is empty unless the answer holds exactly one box."""
    return _valid([{"label": "", "bbox_2d": _answered_coordinates(response, least=4)}])


def read_one_point(response: str) -> list[Labelled]:
    """Read a point as a box of no size. The list is empty unless the answer holds exactly one point."""
    return _valid([{"label": "", "bbox_2d": _answered_coordinates(response) * 2}])


def read_one_truth(ground_truth: Any) -> Corners:
    """Four numbers, as a list, a mapping or text; ValueError otherwise."""
    truth = ground_truth[0] if isinstance(ground_truth, list | tuple) and len(ground_truth) == 1 else ground_truth
    if isinstance(truth, Mapping):
        truth = truth.get("bbox_2d") or [truth.get(key) for key in ("x1", "y1", "x2", "y2")]
    if isinstance(truth, str):
        truth = _only_coordinates(truth)
    corners = _corners(truth)
    if corners:
        return corners
    raise ValueError("it should be one box, like [x1, y1, x2, y2]")


def given_boxes(boxes: Any, sample: Sample) -> tuple[Box, ...]:
    """The boxes of a Score. A user's are in pixels of the original image; a built-in reward's are Box already."""
    if boxes is None:
        return ()
    items = list(true_items(boxes) if isinstance(boxes, str) else boxes)[:MAX_KEPT_BOXES]
    if all(type(item) is Box for item in items):
        return tuple(items)
    if not sample.original_sizes:
        raise ValueError("returned boxes, but the row has no image for them to lie in")
    return on_grid([_given_box(item) for item in items], sample.original_sizes[0])


def _given_box(item: Any) -> Labelled:
    label = ""
    values = item
    if isinstance(item, Mapping):
        label = item.get("label", "")
        values = item.get("bbox_2d")
    elif isinstance(item, list | tuple) and len(item) == 2:
        label, values = item
    corners = _corners(values)
    if not corners or not _is_ordered(corners):
        layout = '{"bbox_2d": [x1, y1, x2, y2], "label": "cat"} with x1 <= x2 and y1 <= y2'
        raise ValueError(f"returned the box {reprlib.repr(item)}, which should be like {layout}")
    return f"{label}".lower(), corners


def model_frame(sample: Sample) -> Size:
    """The size that the model's coordinates give the first image."""
    if sample.box_frame is None:
        raise ValueError("it is not known how the model writes boxes; set model.box_frame")
    return sample.resized_sizes[0] if sample.box_frame == "pixels" else GRID


def on_grid(boxes: list[Labelled], frame: Size) -> tuple[Box, ...]:
    return tuple(Box(*box) for box in convert(boxes[:MAX_KEPT_BOXES], frame, GRID))


def convert(boxes: list[Labelled], source: Size, target: Size, truncate: bool = False) -> list[Labelled]:
    """Move boxes from one frame to another. A frame is the size that it gives the image."""

    def move(value: float, axis: int) -> float:
        if truncate:  # Dividing first decides which way a whole number falls.
            return float(math.trunc(value / source[axis] * target[axis]))
        return value * target[axis] / source[axis]

    return [(label, (move(x1, 0), move(y1, 1), move(x2, 0), move(y2, 1))) for label, (x1, y1, x2, y2) in boxes]


def shared_area(first: Corners, second: Corners) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return width * height if width > 0 and height > 0 else 0.0


def _area(corners: Corners) -> float:
    x1, y1, x2, y2 = corners
    return (x2 - x1) * (y2 - y1)


def iou(first: Corners, second: Corners) -> float:
    shared = shared_area(first, second)
    if not shared:
        return 0.0
    union = _area(first) + _area(second) - shared
    return shared / union if union > 0 else 0.0
