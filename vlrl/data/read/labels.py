"""Labels that are spread over a folder, and the simplest such layout: a folder for each class."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vlrl.data.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlrl.data.problems import BadRow
from vlrl.data.read.splits import SPLIT_NAMES
from vlrl.data.record import CopiedColumns

_NOT_CLASSES = {"images", "imgs", "jpegimages", "labels", "masks", "annotations", *SPLIT_NAMES}
_PROMPT = "<{kind}>Which of these classes does the {kind} show: {classes}? Put its name between <answer> and </answer>."


class Labels(Protocol):
    """A layout of labelled images. It is sent to workers with every task, so it holds no list of files."""

    def splits(self) -> list[str]:
        """The names of its splits, if it has any."""

    def files(self, split: str | None) -> list[Path]:
        """The files that its rows are made from, for the cache's key."""

    def rows(self, split: str | None) -> Iterator[Any]:
        """Each row, or a BadRow in its place."""


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Unlike Path.rglob, this leaves out hidden files and folders, such as .git and .cache."""
    names = glob.glob("**", root_dir=folder, recursive=True)
    return [folder / name for name in sorted(names) if name.lower().endswith(suffixes)]


def split_folders(folder: Path) -> list[str]:
    """The folder's subfolders that are named for a split."""
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name.lower() in SPLIT_NAMES)


@dataclass(frozen=True)
class ClassFolders:
    """`cat/1.jpg` and `dog/2.jpg`, or the same within `train/` and `test/`."""

    folder: Path

    def classes(self) -> list[str]:
        names: set[str] = set()
        for split in self.splits() or [""]:
            for path in files_under(self.folder / split, IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                names.update(path.relative_to(self.folder / split).parts[:-1][:1])
        return sorted(names)

    def is_present(self) -> bool:
        classes = self.classes()
        return len(classes) > 1 and not _NOT_CLASSES & {name.lower() for name in classes}

    def splits(self) -> list[str]:
        return split_folders(self.folder)

    def files(self, split: str | None) -> list[Path]:
        return files_under(self.folder, IMAGE_SUFFIXES + VIDEO_SUFFIXES)

    def rows(self, split: str | None) -> Iterator[Any]:
        classes = self.classes()
        root = self.folder / (split or "")
        for path in files_under(root, IMAGE_SUFFIXES + VIDEO_SUFFIXES):
            relative = path.relative_to(root)
            if len(relative.parts) == 1:
                yield BadRow(f"{relative} lies in no class's folder")
                continue
            label = relative.parts[0]
            kind = "video" if path.suffix.lower() in VIDEO_SUFFIXES else "image"
            prompt = _PROMPT.format(kind=kind, classes=", ".join(classes))
            row: dict[str, Any] = {"prompt": prompt, kind: str(path), "ground_truth": label, "label": label}
            row |= {"categories": classes, "file_name": relative.as_posix()}
            yield CopiedColumns(row, tuple(row))
