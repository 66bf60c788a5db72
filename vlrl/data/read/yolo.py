"""YOLO labels as detection rows: a data.yaml that names the classes, and a text file of boxes for each image."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vlrl.data.images import ImageRef, upright_size
from vlrl.data.media import IMAGE_SUFFIXES
from vlrl.data.problems import BadRow
from vlrl.data.read.boxes import Annotation, detection_row, finite_numbers
from vlrl.data.read.labels import files_under
from vlrl.data.read.voc import read_text
from vlrl.errors import UserError
from vlrl.types import Size

_SPLITS = ("train", "val", "valid", "test")
_MAX_FRACTION = 1.5  # A box may reach a little past the edge. A larger number is in pixels.


def is_yolo(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    with suppress(UserError, yaml.YAMLError):
        settings = _settings(path)
        return isinstance(settings, dict) and isinstance(settings.get("names"), list | dict)
    return False


def _settings(path: Path) -> Any:
    """BaseLoader keeps every value as text, so that classes called `no` or `007` keep their names."""
    return yaml.load(read_text(path), yaml.BaseLoader)


@dataclass(frozen=True)
class Yolo:
    settings_file: Path

    def splits(self) -> list[str]:
        settings = _settings(self.settings_file)
        return [name for name in _SPLITS if settings.get(name) not in (None, "", "null", "~", [])]

    def files(self, split: str | None) -> list[Path]:
        images = self._images(split)
        return [self.settings_file, *images, *map(_label_file, images)]

    def rows(self, split: str | None) -> Iterator[Any]:
        settings = _settings(self.settings_file)
        listed = settings["names"]
        pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
        names = {str(number): str(name) for number, name in pairs}
        classes = list(dict.fromkeys(names.values()))
        images = self._images(split)
        if not any(_label_file(image).is_file() for image in images):
            raise UserError(f"{self.settings_file}: no image has a label file, such as {_label_file(images[0])}")
        for image in images:
            try:
                size = upright_size(ImageRef(str(image)).read())
                annotations = _annotations(_label_file(image), names, size, "kpt_shape" in settings)
                yield detection_row(str(image), image.name, image.stem, list(size), annotations, classes)
            except BadRow as problem:
                yield BadRow(f"{image.name}: {problem}")

    def _images(self, split: str | None) -> list[Path]:
        entries = _settings(self.settings_file)[split] if split else "."
        if not isinstance(entries, list):
            entries = [entries]
        images = []
        for entry in entries:
            place = self._locate(entry)
            if place.is_dir():
                images += files_under(place, IMAGE_SUFFIXES)
            else:
                lines = filter(None, map(str.strip, read_text(place).splitlines()))
                images += [self._listed_image(place, line) for line in lines]
        if not images:
            raise UserError(f"{self.settings_file}: there are no images under {entries}")
        return images

    def _listed_image(self, listing: Path, line: str) -> Path:
        beside = listing.parent / line
        return beside if beside.exists() else self.settings_file.parent / line

    def _locate(self, entry: str) -> Path:
        """Roboflow writes `../train/images` for a folder beside the file, and `path` is often another machine's."""
        folder = self.settings_file.parent
        root = folder / os.path.expanduser(_settings(self.settings_file).get("path", ""))
        entry = entry.replace("\\", "/")
        for place in (root / entry, folder / entry.removeprefix("../"), folder / entry):
            if place.exists():
                return place
        raise UserError(f"{self.settings_file}: no such folder or file: {entry}")


def _label_file(image: Path) -> Path:
    """The labels are where the last `images` in the path is `labels`, or else beside the image."""
    beside = image.with_suffix(".txt")
    before, separator, after = beside.as_posix().rpartition("/images/")
    if separator and not beside.is_file():
        return Path(f"{before}/labels/{after}")
    return beside


def _annotations(path: Path, names: dict[str, str], size: Size, has_keypoints: bool) -> list[Annotation]:
    if not path.is_file():  # An image with no label file shows no object.
        return []
    annotations = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        class_id, *values = line.split()
        label = names.get(class_id.removesuffix(".0"))
        where = f"line {number} of {path.name}"
        if label is None:
            raise BadRow(f"{where} has the class {class_id[:20]}, which `names` does not list")
        annotations.append(Annotation(label, _corners(values[:4] if has_keypoints else values, size, where)))
    return annotations


def _corners(values: list[str], size: Size, where: str) -> list[float]:
    """A line holds a box's centre and size, or the points of an outline, all as fractions of the image's sides."""
    problem = f"{where} should be a class and then x, y, width and height, or a polygon, as numbers from 0 to 1"
    numbers = finite_numbers(values, len(values), problem)
    if len(numbers) < 4 or len(numbers) % 2 or max(numbers) > _MAX_FRACTION:
        raise BadRow(problem)
    xs = numbers[0::2]
    ys = numbers[1::2]
    if len(numbers) == 4:
        x, y, width, height = numbers
        xs = [x - width / 2, x + width / 2]
        ys = [y - height / 2, y + height / 2]
    corners = (min(xs) * size[0], min(ys) * size[1], max(xs) * size[0], max(ys) * size[1])
    return [round(value, 2) for value in corners]  # The fractions were rounded when they were written.
