"""From an entry of `data.train` or `data.eval` to the files that it means."""

import glob
import json
import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from vlrl.config.sections.data import Source
from vlrl.data.read.formats import CSV_SUFFIXES
from vlrl.errors import UserError, suggest

Split = Literal["train", "eval"]

Warn = Callable[[str], None]
_log = logging.getLogger("vlrl")

EXCEL_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *EXCEL_SUFFIXES)
DATA_SUFFIXES = (".parquet", ".pq", ".arrow", ".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz", *TABLE_SUFFIXES)
IMAGE_FOLDER_FILES = ("metadata.jsonl", "metadata.csv")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HELD_OUT = (
    "validation valid val dev eval test testmini testdev minival minitest testing testset valset heldout holdout"
)
DEFAULT_SPLITS = {"train": ("train",), "eval": tuple(_HELD_OUT.split())}
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


@dataclass(frozen=True)
class DataFile:
    """A run of rows counted from 0: one file, or one split of a `datasets` data set."""

    name: str  # as shown to the user
    parts: tuple[str, ...]  # absolute paths
    image_folders: tuple[str, ...]  # an image's path starts at the first of them that has it
    sheet: str | None = None
    split_by_column: bool = False  # `split` matched no file name or sheet, so it filters by column


def find_files(source: Source, split: Split, warn: Warn = _log.warning) -> list[DataFile]:
    files = _find(source, split, warn)
    if not source.image_root:
        return [replace(file, image_folders=(*file.image_folders, os.getcwd())) for file in files]
    # Like every path of a config, it starts at the working directory. Failing that, it may lie beside the data.
    root = os.path.expanduser(source.image_root)
    folders = {file: [os.path.abspath(root), os.path.join(file.image_folders[0], root)] for file in files}
    if not all(any(map(os.path.isdir, found)) for found in folders.values()):
        raise UserError(f"data.{split}: image_root: no such folder: {root}; relative paths start at {Path.cwd()}")
    return [replace(file, image_folders=(next(filter(os.path.isdir, folders[file])),)) for file in files]


def _find(source: Source, split: Split, warn: Warn) -> list[DataFile]:
    path = Path(os.path.expanduser(source.path))
    if path.is_dir():
        return _in_folder(path, source, split, warn)
    if path.exists() and source.split and path.name.lower().endswith(EXCEL_SUFFIXES):
        return [replace(_single(path), name=f"{path}/{source.split}", sheet=source.split)]
    if path.exists():
        return [replace(_single(path), split_by_column=True)]
    if glob.has_magic(source.path):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
        # What `**` finds inside a folder is among the matches already.
        folders = [] if "**" in source.path else [match for match in matches if match.is_dir()]
        files = _data_files(matches, source, split, warn)
        if files and source.split:
            files = _of_split(files, source, split, warn)
        found = [
            *map(_single, files),
            *(file for folder in folders for file in _in_folder(folder, source, split, warn)),
        ]
        if not found:
            raise UserError(f"data.{split}: no data file matches {source.path} (working directory: {Path.cwd()})")
        return found
    hub = HUB_NAME.fullmatch(source.path)
    if hub and not source.path.lower().endswith(DATA_SUFFIXES) and not path.parent.exists():
        return [_through_datasets(hub[1], hub[2], source, split)]
    beside = [entry.name for entry in path.parent.glob("*") if entry.is_dir() or _is_data(entry)]
    fix = suggest(path.name, sorted(beside)[:50]) if beside else f"relative paths start at {Path.cwd()}"
    raise UserError(f"data.{split}: no such file or folder: {source.path}; {fix}")


def _single(path: Path) -> DataFile:
    return DataFile(str(path), (str(path.absolute()),), (str(path.absolute().parent),))


def _is_data(path: Path) -> bool:
    is_lock = path.name.startswith("~$")  # Excel's, while a workbook is open
    return path.name.lower().endswith(DATA_SUFFIXES) and path.name not in NOT_DATA and not is_lock and not path.is_dir()


def _data_files(paths: list[Path], source: Source, split: Split, warn: Warn) -> list[Path]:
    """Which of a folder's files hold rows. A table among other formats is usually notes, and is left out."""
    files = [path for path in paths if _is_data(path)]
    tables = [path for path in files if path.name.lower().endswith(TABLE_SUFFIXES)]
    if 0 < len(tables) < len(files):
        names = ", ".join(map(str, tables[:5]))
        warn(f"data.{split}: {source.path} mixes formats, so {names} is left out; to read a table, list it by itself")
        return [path for path in files if path not in tables]
    return files


def _in_folder(folder: Path, source: Source, split: Split, warn: Warn) -> list[DataFile]:
    if (folder / "dataset_dict.json").is_file():
        names = [state.parent.name for state in folder.glob("*/state.json")]
        return [_saved(folder / _choose_split(names, source, split))]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [replace(_saved(folder), split_by_column=True)]
    # Unlike Path.rglob, this leaves out hidden folders such as .git and .cache.
    found = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    metadata = [path for path in found if path.name in IMAGE_FOLDER_FILES]
    if any(len(path.relative_to(folder).parts) <= 2 for path in metadata):
        return _image_folder(folder, metadata, source, split, warn)
    if not (files := _data_files(found, source, split, warn)):
        raise UserError(f"data.{split}: {folder} holds no data file ({', '.join(DATA_SUFFIXES)})")
    return [_single(path) for path in _of_split(files, source, split, warn)]


def _image_folder(folder: Path, metadata: list[Path], source: Source, split: Split, warn: Warn) -> list[DataFile]:
    """The layout of `datasets`, read here because that library turns a label such as 007 into a number."""
    if len(metadata) > 1:
        metadata = _of_split(metadata, source, split, warn)
    if len(metadata) > 1:
        return [_single(path) for path in metadata]
    written = metadata[0].parent.name.lower() if metadata[0].parent != folder else "train"
    usual = {"val": "validation", "valid": "validation", "dev": "validation", "testing": "test", "eval": "test"}
    name = usual.get(written, written) if written in (source.split, *DEFAULT_SPLITS["eval"]) else "train"
    return [replace(_single(metadata[0]), name=f"{folder}/{name}", split_by_column=source.split not in (name, written))]


def _of_split(files: list[Path], source: Source, split: Split, warn: Warn) -> list[Path]:
    """A published folder holds its test files beside its training files; their paths tell them apart."""
    known = [*([source.split] if source.split else []), *DEFAULT_SPLITS["train"], *DEFAULT_SPLITS["eval"]]
    word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", re.IGNORECASE)
    root = os.path.commonpath([path.parent for path in files])
    labels = {path: match[1] for path in files if (match := word.search(str(path.relative_to(root))))}
    labels = {path: label if label == source.split else label.lower() for path, label in labels.items()}
    names = set(labels.values())
    if source.split == "validation" and source.split not in names:  # as `datasets` calls a folder named val
        source = source.model_copy(update={"split": min(names & {"val", "valid", "dev"}, default=source.split)})
    if source.split and not names:
        raise UserError(f"data.{split}: no file of {source.path} is named for a split; remove `split`")
    if source.split or len(names) > 1 or (split == "eval" and names - {"train"}):
        chosen = _choose_split(names, source, split)
        taken, which = [path for path, label in labels.items() if label == chosen], f"named for {chosen}"
    else:  # at most one split is named, and the other files may be the rest of the data
        others = names - set(DEFAULT_SPLITS[split])
        taken, which = [path for path in files if labels.get(path) not in others] or files, "named for no split"
    if not source.split and len(taken) < len(files):
        count = f"of the {len(files)} files in {source.path}, taking the {len(taken)} {which}"
        left = next(path for path in files if path not in taken)
        warn(f"data.{split}: {count}, and not {left.name}; set `split` or use a glob for others")
    if unnamed := [path for path in taken if path not in labels and any(other in labels for other in taken)]:
        warn(f"data.{split}: {unnamed[0]} is named for no known split, and is taken too; `split` would leave it out")
    return taken


def _choose_split(names: Collection[str], source: Source, split: Split) -> str:
    wanted = [source.split] if source.split else [*DEFAULT_SPLITS[split], *(names if len(names) == 1 else ())]
    for name in wanted:
        if name in names:
            return name
    raise UserError(f"data.{split}: {source.path} has no split {wanted[0]}; set `split`: {suggest(wanted[0], names)}")


def _saved(folder: Path) -> DataFile:
    """A `save_to_disk` folder's files, read as plain Arrow to avoid the slow import of `datasets`."""
    try:
        names = [entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder}/state.json is damaged ({error}); save the data set again") from None
    return DataFile(str(folder), tuple(str(folder.absolute() / name) for name in names), (str(folder.absolute()),))


def _through_datasets(name: str, subset: str | None, source: Source, split: Split) -> DataFile:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the hub client, the network and each builder raise their own
        what = "is no file or folder, nor a hub data set within reach"
        raise UserError(f"data.{split}: {source.path} {what}: {error}") from None
    chosen = _choose_split([str(key) for key in splits], source, split)
    parts = tuple(entry["filename"] for entry in splits[chosen].cache_files)
    return DataFile(f"{name}{f':{subset}' if subset else ''}/{chosen}", parts, (os.path.abspath(name),))
