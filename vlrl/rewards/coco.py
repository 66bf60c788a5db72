"""COCO average precision by pycocotools, for one image or a whole data set."""

import io
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from vlrl.grading.geometry import Labelled

MAX_PER_LABEL = 100
_FIELDS = 6  # image, rank, x1, y1, x2, y2


class Precision(NamedTuple):
    """COCO's average precision."""

    ap: float  # mean over IoU 0.50, 0.55, …, 0.95
    ap50: float
    ap75: float


class CocoBoxes:
    """Boxes gathered image by image. Predictions have no confidence, so they rank by their place in the response."""

    def __init__(self) -> None:
        self.images = 0
        self._true: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._predicted: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, true: Iterable[Labelled], predicted: Iterable[Labelled]) -> None:
        self.images += 1
        for by_label, boxes in ((self._true, true), (self._predicted, predicted)):
            for rank, (label, corners) in enumerate(boxes):
                by_label[label].extend((self.images, rank, *corners))

    def precision(self) -> Precision:
        """The mean over the labels that have a true box; 0 if none has."""
        # Label by label, since COCOeval visits every pair of image and label, and V3Det has 13,000 labels.
        with redirect_stdout(io.StringIO()):
            found = [_evaluate(true, self._predicted.get(label, array("d"))) for label, true in self._true.items()]
        return Precision(*(math.fsum(one[i] for one in found) / max(len(found), 1) for i in range(3)))


def _as_coco(values: "array[float]", images: list[int]) -> Any:
    from pycocotools.coco import COCO

    annotations = []
    for start in range(0, len(values), _FIELDS):
        image, rank, x1, y1, x2, y2 = values[start : start + _FIELDS]
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "score": 1 / (1 + rank)}
        annotations.append({"id": start + 1, "image_id": int(image), "category_id": 1, "iscrowd": 0, **box})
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
    evaluator.params.areaRng, evaluator.params.maxDets = [[0, math.inf]], [MAX_PER_LABEL]
    evaluator.evaluate()
    evaluator.accumulate()
    by_threshold = evaluator.eval["precision"]
    return Precision(float(by_threshold.mean()), float(by_threshold[0].mean()), float(by_threshold[5].mean()))
