"""Pascal VOC annotations, one XML file for each image, as detection rows."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from vlrl.data.media import IMAGE_SUFFIXES
from vlrl.data.problems import BadRow
from vlrl.data.read.boxes import Annotation, detection_row, finite_numbers, read_flag, turned
from vlrl.data.read.labels import files_under, split_folders
from vlrl.errors import UserError
from vlrl.workers.jobs import reporting

_IMAGE_FOLDERS = ("jpegimages", "images", "image", "imgs", "img")


def is_voc(path: Path) -> bool:
    if path.suffix.lower() != ".xml":
        return False
    with suppress(OSError, ValueError, ElementTree.ParseError):
        return ElementTree.parse(path).getroot().tag == "annotation"
    return False


@dataclass(frozen=True)
class Voc:
    folder: Path
    """The folder that holds all the XML files, at any depth."""
    pattern: str | None = None
    """The glob that the source gave, if it takes only some of them."""

    def splits(self) -> list[str]:
        return sorted(self._split_lists()) or split_folders(self.folder)

    def files(self, split: str | None) -> list[Path]:
        return [*self._annotation_files(), *self._split_lists().values()]

    def rows(self, split: str | None) -> Iterator[Any]:
        paths = self._annotation_files()
        classes = _classes(paths)
        images = _ImageFinder()
        for path in self._of_split(paths, split):
            try:
                yield _row(path, images, classes)
            except BadRow as problem:
                yield BadRow(f"{path.name}: {problem}")

    def _annotation_files(self) -> list[Path]:
        if not self.pattern:
            return files_under(self.folder, (".xml",))
        matches = sorted(glob.glob(self.pattern, recursive=True))
        return [Path(match) for match in matches if match.lower().endswith(".xml")]

    def _split_lists(self) -> dict[str, Path]:
        for pattern in ("ImageSets/Main/*.txt", "ImageSets/*.txt"):
            lists = sorted(self.folder.parent.glob(pattern))
            if lists:
                return {path.stem: path for path in lists}
        return {}

    def _of_split(self, paths: list[Path], split: str | None) -> list[Path]:
        if not split:
            return paths
        listing = self._split_lists().get(split)
        if not listing:
            return [path for path in paths if path.is_relative_to(self.folder / split)]
        by_stem = {path.stem: path for path in paths}
        chosen = []
        for line in filter(None, map(str.strip, read_text(listing).splitlines())):
            # A class's own list has a second column, which says whether the image shows that class.
            stems = (line, Path(line).stem, line.split()[0])
            listed = [by_stem[stem] for stem in stems if stem in by_stem]
            chosen.append(listed[0] if listed else self.folder / f"{line}.xml")
        return chosen


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as UTF-8 text: {error}") from error


class _ImageFinder:
    """Finds an annotation's image beside it, or in a folder such as JPEGImages beside its folder."""

    def __init__(self) -> None:
        self._by_folder: dict[Path, dict[str, Path]] = {}

    def find(self, annotation: Path, file_name: str) -> str:
        """The XML file's own name comes first, since `filename` is often stale after files were renamed."""
        folder = annotation.parent
        if folder not in self._by_folder:
            self._by_folder[folder] = self._images_near(folder)
        images = self._by_folder[folder]
        names = [annotation.stem, file_name, Path(file_name).stem]
        if Path(file_name).stem == annotation.stem:
            names.insert(0, file_name)
        return next((str(images[name]) for name in names if name in images), file_name)

    @staticmethod
    def _images_near(folder: Path) -> dict[str, Path]:
        neighbours = sorted([*folder.iterdir(), *folder.parent.iterdir()])
        image_folders = [path for path in neighbours if path.name.lower() in _IMAGE_FOLDERS and path.is_dir()]
        images: dict[str, Path] = {}
        for image_folder in (folder, *image_folders):
            for path in sorted(image_folder.iterdir()):
                if path.name.lower().endswith(IMAGE_SUFFIXES):
                    images.setdefault(path.name, path)
                    images.setdefault(path.stem, path)
        return images


def _parse(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise BadRow(f"cannot be read as XML: {error}") from error
    if root.tag != "annotation":
        raise BadRow("is not a Pascal VOC annotation")
    return root


def _classes(paths: list[Path]) -> list[str]:
    """The classes of all splits, so that every split gets the same prompt."""
    names: set[str] = set()
    for path in reporting(paths):
        with suppress(BadRow):  # It is reported with the file's own row.
            names.update(entry.findtext("name", "").strip() for entry in _parse(path).findall("object"))
    return sorted(names - {""})


def _row(path: Path, images: _ImageFinder, classes: list[str]) -> dict[str, Any]:
    root = _parse(path)
    sides = [root.findtext("size/width") or 0, root.findtext("size/height") or 0]
    size = finite_numbers(sides, 2, "its width or height is not a number")
    annotations = [_annotation(entry) for entry in root.findall("object")]
    image = images.find(path, root.findtext("filename", "").strip() or f"{path.stem}.jpg")
    return detection_row(image, Path(image).name, path.stem, list(map(int, size)), annotations, classes)


def _annotation(entry: ElementTree.Element) -> Annotation:
    label = entry.findtext("name", "").strip()
    if not label:
        raise BadRow("an object has no name")
    edges = [entry.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    corners = finite_numbers(edges, 4, "an object needs a bndbox with the numbers xmin, ymin, xmax and ymax")
    rotation = entry.findtext("attributes/attribute[name='rotation']/value")
    # VOC's own evaluation neither asks for a difficult object nor penalises finding it, which is how a crowd counts.
    return Annotation(label, turned(corners, rotation), read_flag(entry.findtext("difficult"), "difficult"))
