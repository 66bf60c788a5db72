"""COCO average precision by pycocotools, for one image or a whole data set."""

import io
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from vlrl.grading.geometry import GRID, Labelled, convert, read_truth
from vlrl.types import Size

MAX_PER_LABEL = 100
CROWD_COLUMN = "crowd_boxes"  # It lists, in pixels, the regions in which a box is neither right nor wrong.
_FIELDS = 7  # Each box is stored as its image, its rank, whether it is a crowd, x1, y1, x2 and y2.
_CROWD_FIELD = 2


def crowd_regions(row: Mapping[str, Any], original_sizes: Sequence[Size], frame: Size = GRID) -> list[Labelled]:
    """A row's crowd regions, in the frame that gives its image this size."""
    if not row.get(CROWD_COLUMN) or not original_sizes:
        return []
    return convert(read_truth(row[CROWD_COLUMN]), original_sizes[0], frame)


class Precision(NamedTuple):
    """COCO's average precision."""

    ap: float
    """The mean over the IoU thresholds 0.50, 0.55, …, 0.95."""
    ap50: float
    ap75: float


class CocoBoxes:
    """Boxes gathered image by image. Predictions have no confidence, so they rank by their place in the response."""

    def __init__(self) -> None:
        self.images = 0
        self._true: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._predicted: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, true: Iterable[Labelled], predicted: Iterable[Labelled], crowds: Iterable[Labelled] = ()) -> None:
        self.images += 1
        for label, corners in true:
            self._true[label].extend((self.images, 0, False, *corners))
        for label, corners in crowds:
            self._true[label].extend((self.images, 0, True, *corners))
        for rank, (label, corners) in enumerate(predicted):
            self._predicted[label].extend((self.images, rank, False, *corners))

    def precision(self) -> Precision:
        """The mean over the labels that have a true box; 0 if none has."""
        # Label by label, since COCOeval visits every pair of image and label, and V3Det has 13,000 labels.
        labels = [label for label, true in self._true.items() if not all(true[_CROWD_FIELD::_FIELDS])]
        if not labels:
            return Precision(0.0, 0.0, 0.0)
        with redirect_stdout(io.StringIO()):
            by_label = [_evaluate(self._true[label], self._predicted[label]) for label in labels]
        return Precision(*(math.fsum(values) / len(labels) for values in zip(*by_label, strict=True)))


def _as_coco(values: "array[float]", images: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = []
    for start in range(0, len(values), _FIELDS):
        image, rank, is_crowd, x1, y1, x2, y2 = values[start : start + _FIELDS]
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "score": 1 / (1 + rank)}
        annotations.append({"id": start + 1, "image_id": int(image), "category_id": 1, "iscrowd": int(is_crowd), **box})
    coco = COCO()
    coco.dataset = {"images": [{"id": i} for i in images], "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def _evaluate(true: "array[float]", predicted: "array[float]") -> Precision:
    from pycocotools.cocoeval import COCOeval

    if not predicted:
        return Precision(0.0, 0.0, 0.0)
    images = sorted({int(image) for image in true[::_FIELDS] + predicted[::_FIELDS]})
    evaluator = COCOeval(_as_coco(true, images), _as_coco(predicted, images), "bbox")
    evaluator.params.areaRng = [[0, math.inf]]
    evaluator.params.maxDets = [MAX_PER_LABEL]
    evaluator.evaluate()
    evaluator.accumulate()
    by_threshold = evaluator.eval["precision"]
    return Precision(float(by_threshold.mean()), float(by_threshold[0].mean()), float(by_threshold[5].mean()))
