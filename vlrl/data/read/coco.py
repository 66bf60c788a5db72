"""A COCO annotations file as detection rows, one for each image."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vlrl.data.problems import BadRow, shown
from vlrl.data.read.boxes import Annotation, detection_row, finite_numbers, read_flag, turned
from vlrl.errors import UserError


def is_coco(value: Any) -> bool:
    parts = ("images", "annotations", "categories")
    if not isinstance(value, dict) or not all(isinstance(value.get(part), list) for part in parts):
        return False
    return all(isinstance(image, dict) and "id" in image for image in value["images"])


def coco_rows(coco: dict[str, Any], name: str) -> Iterator[Any]:
    try:
        labels = _labels(coco["categories"], name)
        by_image = defaultdict(list)
        for annotation in coco["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
        classes = _classes(coco, labels)
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"a COCO category needs id and name, and an annotation image_id ({error!r})"
        raise UserError(f"{name}: {problem}") from error
    image_ids = {str(image["id"]) for image in coco["images"]}
    if len(image_ids) < len(coco["images"]):
        raise UserError(f"{name}: two images have the same id, so their boxes cannot be told apart")
    strays = by_image.keys() - image_ids
    if strays:
        raise UserError(f"{name}: annotations refer to image ids that it does not list, such as {min(strays)}")
    for image in coco["images"]:
        try:
            yield _row(image, [_annotation(entry, labels) for entry in by_image[str(image["id"])]], classes)
        except BadRow as problem:
            yield problem


def _labels(categories: list[Any], name: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for category in categories:
        if category["name"] in (None, ""):
            raise UserError(f"{name}: the category with id {shown(category['id'])} has no name")
        label = str(category["name"])
        earlier = labels.setdefault(str(category["id"]), label)
        if earlier != label:
            raise UserError(f"{name}: the categories {earlier} and {label} have the same id; give each its own")
    return labels


def _classes(coco: dict[str, Any], labels: dict[str, str]) -> list[str]:
    """Some tools list a parent of the classes as one more category, which no box has. It is left out."""
    used_ids = {str(annotation.get("category_id")) for annotation in coco["annotations"]}
    parents = {
        entry.get("supercategory") for entry in coco["categories"] if entry.get("supercategory") != entry["name"]
    }
    return list(dict.fromkeys(label for key, label in labels.items() if key in used_ids or label not in parents))


def _row(image: dict[str, Any], annotations: list[Annotation], classes: list[str]) -> dict[str, Any]:
    which = f"the image with id {shown(image['id'])}"
    file_name = image.get("file_name")
    if not isinstance(file_name, str):
        raise BadRow(f"{which} has no file_name")
    sides = [image.get("width") or 0, image.get("height") or 0]
    size = finite_numbers(sides, 2, f"{which} has a width or height that is not a number")
    return detection_row(file_name, file_name, image["id"], list(map(int, size)), annotations, classes)


def _annotation(entry: dict[str, Any], labels: dict[str, str]) -> Annotation:
    which = f"the annotation with id {shown(entry.get('id'))}"
    label = labels.get(str(entry.get("category_id")))
    if label is None:
        raise BadRow(f"{which} has the category_id {shown(entry.get('category_id'))}, which is not listed")
    problem = f"{which} needs a bbox of x, y, width, height; it has {shown(entry.get('bbox'))}"
    x, y, width, height = finite_numbers(entry.get("bbox"), 4, problem)
    if min(width, height) < 0:
        raise BadRow(f"{which} has a negative width or height")
    if entry.get("bbox_mode", 1) != 1:  # Detectron2 writes this key, and 1 is COCO's own layout.
        raise BadRow(f"{which} has a bbox_mode other than x, y, width, height in pixels")
    if entry.get("rotation") or entry.get("angle"):
        raise BadRow(f"{which} has a rotation whose unit and centre are unknown; export upright boxes")
    attributes = entry.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    corners = turned((x, y, x + width, y + height), rotation)
    return Annotation(label, corners, read_flag(entry.get("iscrowd"), f"iscrowd of {which}"))
