"""From an entry of `data.train` or `data.eval` to the files that it means."""

import glob
import json
import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from vlrl.config.sections.data import Source
from vlrl.data.read.formats import CSV_SUFFIXES, read_rows
from vlrl.data.read.labels import ClassFolders, Labels
from vlrl.data.read.seeds import Seeds
from vlrl.data.read.splits import HELD_OUT_NAMES, Split, Warn, choose_split, files_of_split
from vlrl.data.read.voc import Voc, is_voc
from vlrl.data.read.yolo import Yolo, is_yolo
from vlrl.data.record import ABSENT, column_names, lookup
from vlrl.errors import UserError, counted, suggest

_log = logging.getLogger("vlrl")

EXCEL_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *EXCEL_SUFFIXES)
DATA_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz", *TABLE_SUFFIXES)
IMAGE_FOLDER_FILES = ("metadata.jsonl", "metadata.csv")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_UNREADABLE = re.compile(r"\.(jsonl?|csv|tsv|parquet)\.(zst|zstd|bz2|xz)$", re.IGNORECASE)
_MAX_PROBED_BYTES = 1 << 22


@dataclass(frozen=True)
class DataFile:
    """A run of rows counted from 0: one file, or one split of a data set or of a folder of labels."""

    name: str
    """The name that the user sees."""
    parts: tuple[str, ...]
    """The absolute paths of its files."""
    image_folders: tuple[str, ...]
    """An image's path starts at the first of these that has it."""
    section: str | None = None
    """The workbook's sheet, or the split of `labels`."""
    labels: Labels | None = None
    split_by_column: bool = False
    """Whether the source's `split` matched no file name or sheet, so that it filters by column."""
    unused_names: tuple[str, ...] = field(default=(), compare=False)
    """What the source lists under `columns.unused`."""


def find_files(source: Source, split: Split, warn: Warn = _log.warning) -> list[DataFile]:
    finder = _Finder(source, split, warn)
    unused_names = tuple(source.columns.unused)
    return [
        replace(file, image_folders=finder.image_folders(file), unused_names=unused_names) for file in finder.files()
    ]


@dataclass(frozen=True)
class _Finder:
    source: Source
    split: Split
    warn: Warn

    def error(self, problem: str) -> UserError:
        return UserError(f"data.{self.split}: {problem}")

    def image_folders(self, file: DataFile) -> tuple[str, ...]:
        if not self.source.image_root:
            return (*file.image_folders, os.getcwd())
        # Like every path of a config, it starts at the working directory. Failing that, it may lie beside the data.
        root = os.path.expanduser(self.source.image_root)
        for folder in (os.path.abspath(root), os.path.join(file.image_folders[0], root)):
            if os.path.isdir(folder):
                return (folder,)
        raise self.error(f"image_root: no such folder: {root}; relative paths start at {Path.cwd()}")

    def files(self) -> list[DataFile]:
        if self.source.seeds:
            return [DataFile(self.source.name, (), (os.getcwd(),), labels=Seeds(*self.source.seeds))]
        written = self.source.name
        path = Path(os.path.expanduser(written))
        if path.is_dir():
            return self._in_folder(path)
        if path.exists():
            return [self._named_file(path)]
        if glob.has_magic(written):
            return self._matching(path)
        hub = HUB_NAME.fullmatch(written)
        if hub and not written.lower().endswith(DATA_SUFFIXES) and not path.parent.exists():
            return [self._through_datasets(hub[1], hub[2])]
        beside = [entry.name for entry in path.parent.glob("*") if entry.is_dir() or _is_data(entry)]
        fix = suggest(path.name, sorted(beside)[:50]) if beside else f"relative paths start at {Path.cwd()}"
        raise self.error(f"no such file or folder: {written}; {fix}")

    def _named_file(self, path: Path) -> DataFile:
        if is_yolo(path):
            return self._labelled(path, Yolo(path.absolute()))
        if is_voc(path):
            return self._labelled(path, Voc(path.absolute().parent, glob.escape(str(path.absolute()))), is_whole=True)
        if self.source.split and path.name.lower().endswith(EXCEL_SUFFIXES):
            return replace(_single(path), name=f"{path}/{self.source.split}", section=self.source.split)
        return replace(_single(path), split_by_column=True)

    def _matching(self, pattern: Path) -> list[DataFile]:
        matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
        paths = self._data_files(matches)
        if not paths and any(map(is_voc, matches)):
            labels = Voc(_xml_folder(matches), str(pattern.absolute()))
            return [self._labelled(pattern, labels, is_whole=not self.source.split)]
        if paths and self.source.split:
            paths = self._of_split(paths)
        files = [_single(path) for path in paths]
        if "**" not in self.source.name:  # What `**` finds inside a folder is among the matches already.
            for folder in filter(Path.is_dir, matches):
                files += self._in_folder(folder)
        if files:
            return files
        if matches:
            count = counted(len(matches), "file")
            raise self.error(f"{self.source.path} matches {count}, but no data file ({', '.join(DATA_SUFFIXES)})")
        raise self.error(f"no data file matches {self.source.path} (working directory: {Path.cwd()})")

    def _in_folder(self, folder: Path) -> list[DataFile]:
        if (folder / "dataset_dict.json").is_file():
            names = [state.parent.name for state in folder.glob("*/state.json")]
            return [_saved(folder / choose_split(names, self.source, self.split))]
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return [replace(_saved(folder), split_by_column=True)]
        # Unlike Path.rglob, this leaves out hidden folders such as .git and .cache.
        contents = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
        metadata = [path for path in contents if path.name in IMAGE_FOLDER_FILES]
        if any(len(path.relative_to(folder).parts) <= 2 for path in metadata):
            return self._image_folder(folder, metadata)
        boxes = self._box_labels(folder, contents)
        if boxes and not any(self._holds_rows(path) for path in contents if _is_data(path)):
            return [self._labelled(folder, boxes)]
        paths = self._data_files(contents)
        if paths:
            return [_single(path) for path in self._of_split(paths)]
        classes = ClassFolders(folder.absolute())
        if classes.is_present():
            return [self._labelled(folder, classes)]
        raise self.error(
            f"{folder} holds no data file ({', '.join(DATA_SUFFIXES)}), no Pascal VOC annotations, no YOLO data.yaml, "
            "and no folder of images for each class"
        )

    def _box_labels(self, folder: Path, contents: list[Path]) -> Labels | None:
        settings_files = [path for path in contents if is_yolo(path)]
        if len(settings_files) > 1 and not any(map(_is_data, contents)):
            raise self.error(f"{folder} has several YOLO files; give the path of one, such as {settings_files[0]}")
        if settings_files:
            return Yolo(settings_files[0].absolute())
        if not any(map(is_voc, contents)):
            return None
        xml_folder = _xml_folder(contents)
        split_lists = [path for path in contents if path.name == "ImageSets"]
        if len(split_lists) > 1:
            raise self.error(f"{folder} has several Pascal VOC data sets; list each, such as {split_lists[0].parent}")
        return Voc(xml_folder)

    def _labelled(self, path: Path, labels: Labels, is_whole: bool = False) -> DataFile:
        names = [] if is_whole else labels.splits()
        if self.source.split and not names:
            raise self.error(f"{self.source.path} has no splits; remove `split`, or divide it with `holdout`")
        chosen = choose_split(names, self.source, self.split) if names else None
        place = next(parent for parent in (path.absolute(), *path.absolute().parents) if parent.is_dir())
        name = f"{path}/{chosen}" if chosen else str(path)
        return DataFile(name, (str(place),), (str(place),), section=chosen, labels=labels)

    def _data_files(self, paths: list[Path]) -> list[Path]:
        """Which of a folder's files hold rows. A table among files of other formats is usually notes."""
        for path in paths:
            if _UNREADABLE.search(path.name) and not path.with_suffix("").exists():
                raise self.error(f"{path} is compressed in a way that vlrl does not read; unpack it, or use gzip")
        files = [path for path in paths if _is_data(path)]
        tables = [path for path in files if path.name.lower().endswith(TABLE_SUFFIXES)]
        if len(tables) in (0, len(files)):
            return files
        for table in filter(self._holds_rows, tables):
            raise self.error(
                f"{self.source.path} mixes formats, and {table} may be more rows or a copy of the others; list the "
                "files that you mean, or use a glob such as *.jsonl"
            )
        names = ", ".join(map(str, tables[:5]))
        self.warn(f"data.{self.split}: {names} is left out of {self.source.path}, since it has no prompt column")
        return [path for path in files if path not in tables]

    def _holds_rows(self, path: Path) -> bool:
        """Whether a file's first row could give a prompt. A large file is taken to hold rows without being read."""
        if path.stat().st_size > _MAX_PROBED_BYTES:
            return True
        try:
            first = next(read_rows(str(path), str(path), self.source), None)
        except UserError:
            return False
        if self.source.template:
            return isinstance(first, dict) and any(str(name) in self.source.template for name in first)
        return any(lookup(first, name) is not ABSENT for name in column_names(self.source.columns, "prompt"))

    def _of_split(self, paths: list[Path]) -> list[Path]:
        return files_of_split(paths, self.source, self.split, self.warn, self._holds_rows)

    def _image_folder(self, folder: Path, metadata: list[Path]) -> list[DataFile]:
        """The layout of `datasets`, read here because that library turns a label such as 007 into a number."""
        if len(metadata) > 1:
            metadata = self._of_split(metadata)
        if len(metadata) > 1:
            return [_single(path) for path in metadata]
        written = metadata[0].parent.name.lower() if metadata[0].parent != folder else "train"
        usual = {"val": "validation", "valid": "validation", "dev": "validation", "testing": "test", "eval": "test"}
        name = usual.get(written, written) if written in (self.source.split, *HELD_OUT_NAMES) else "train"
        is_chosen = metadata[0].parent != folder and self.source.split in (name, written)
        return [replace(_single(metadata[0]), name=f"{folder}/{name}", split_by_column=not is_chosen)]

    def _through_datasets(self, name: str, subset: str | None) -> DataFile:
        import datasets

        try:
            splits = datasets.load_dataset(name, subset)
        except Exception as error:  # The hub client, the network and each builder raise their own.
            problem = f"{self.source.path} is no file or folder, nor a hub data set within reach: {error}"
            raise self.error(problem) from error
        chosen = choose_split([str(key) for key in splits], self.source, self.split)
        parts = tuple(entry["filename"] for entry in splits[chosen].cache_files)
        full_name = f"{name}:{subset}" if subset else name
        return DataFile(f"{full_name}/{chosen}", parts, (os.path.abspath(name),))


def _xml_folder(paths: list[Path]) -> Path:
    return Path(os.path.commonpath([path.absolute().parent for path in paths if path.suffix.lower() == ".xml"]))


def _single(path: Path) -> DataFile:
    return DataFile(str(path), (str(path.absolute()),), (str(path.absolute().parent),))


def _is_data(path: Path) -> bool:
    is_lock = path.name.startswith("~$")  # Excel writes one while a workbook is open.
    return path.name.lower().endswith(DATA_SUFFIXES) and path.name not in NOT_DATA and not is_lock and not path.is_dir()


def _saved(folder: Path) -> DataFile:
    """A `save_to_disk` folder's files, read as plain Arrow to avoid the slow import of `datasets`."""
    try:
        names = [entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder}/state.json is damaged ({error}); save the data set again") from error
    return DataFile(str(folder), tuple(str(folder.absolute() / name) for name in names), (str(folder.absolute()),))
