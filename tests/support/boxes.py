"""Random detection scenes, and their AP by plain pycocotools."""

import io
from contextlib import redirect_stdout

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def coco_boxes(boxes_by_image, labels):
    """The boxes in COCO's form. Within an image, earlier boxes get higher scores."""
    converted = []
    for image, boxes in enumerate(boxes_by_image):
        for rank, box in enumerate(boxes):
            x1, y1, x2, y2 = box["bbox_2d"]
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            converted.append({"image_id": image, "category_id": labels.index(box["label"]), "score": -rank, **shape})
    return converted


def reference_ap(images):
    """AP, AP50 and AP75 by pycocotools' ordinary route, from (true, predicted) lists of box dicts."""
    label_set = set()
    for true, predicted in images:
        label_set.update(box["label"] for box in [*true, *predicted])
    labels = sorted(label_set)
    true_boxes = coco_boxes([true for true, _ in images], labels)
    predicted_boxes = coco_boxes([predicted for _, predicted in images], labels)
    annotations = [box | {"id": number} for number, box in enumerate(true_boxes, 1)]
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label} for label in range(len(labels))],
            "annotations": annotations,
        }
        truth.createIndex()
        evaluator = COCOeval(truth, truth.loadRes(predicted_boxes), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return list(evaluator.stats[:3])


def random_scene(rng):
    def box():
        x = rng.uniform(0, 600)
        y = rng.uniform(0, 600)
        return {"bbox_2d": [x, y, x + rng.uniform(99, 300), y + rng.uniform(99, 300)], "label": rng.choice("abc")}

    def moved(old):
        return old | {"bbox_2d": [value + rng.uniform(-20, 20) for value in old["bbox_2d"]]}

    true = [box() for _ in range(rng.randint(1, 6))]
    near = [moved(old) for old in [*true, true[0]]]  # The first box is found twice.
    predicted = rng.sample([*near, box(), box()], rng.randint(1, len(near) + 2))
    return true, predicted
