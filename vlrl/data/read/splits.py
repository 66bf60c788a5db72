"""Telling a data set's splits apart by their names."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from vlrl.config.sections.data import Source
from vlrl.errors import UserError, suggest

Split = Literal["train", "eval"]
Warn = Callable[[str], None]

HELD_OUT_NAMES = (
    *("validation", "valid", "val", "dev", "eval", "test", "testmini", "testdev", "minival", "minitest"),
    *("testing", "testset", "valset", "heldout", "holdout"),
)
DEFAULT_SPLITS = {"train": ("train",), "eval": HELD_OUT_NAMES}
SPLIT_NAMES = ("train", "training", "trainval", *HELD_OUT_NAMES)


def choose_split(names: Collection[str], source: Source, split: Split) -> str:
    """The split that the source names, or else the usual one, or else the only one."""
    if source.split:
        wanted = [source.split]
        if source.split in ("validation", "valid", "val"):
            wanted += ["validation", "val", "valid", "dev"]
    else:
        wanted = ["train", "training", "trainval"] if split == "train" else list(HELD_OUT_NAMES)
        if len(names) == 1:
            wanted += names
    spellings = {name.lower(): name for name in names} | {name: name for name in names}
    for name in wanted:
        if name in spellings:
            return spellings[name]
    raise UserError(f"data.{split}: {source.path} has no split {wanted[0]}; set `split`: {suggest(wanted[0], names)}")


def split_in(text: str, source: Source) -> str | None:
    """The name of a split, if a file's path has one as a word."""
    known = [*filter(None, [source.split]), "train", *HELD_OUT_NAMES]
    word = re.search(rf"(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", text, re.IGNORECASE)
    if not word:
        return None
    return word[1] if word[1] == source.split else word[1].lower()


def files_of_split(
    files: list[Path], source: Source, split: Split, warn: Warn, holds_rows: Callable[[Path], bool]
) -> list[Path]:
    """A published folder holds its test files beside its training files, and their paths tell them apart."""
    root = os.path.commonpath([path.parent for path in files])
    labels = {path: split_in(str(path.relative_to(root)), source) for path in files}
    names = set(filter(None, labels.values()))
    if source.split and not names:
        raise UserError(f"data.{split}: no file of {source.path} is named for a split; remove `split`")
    if source.split or len(names) > 1 or (split == "eval" and names - {"train"}):
        chosen = choose_split(names, source, split)
        taken = [path for path in files if labels[path] == chosen]
        which = f"named for {chosen}"
    else:  # At most one split is named, and the other files may be the rest of the data.
        others = names - set(DEFAULT_SPLITS[split])
        taken = [path for path in files if labels[path] not in others] or files
        which = "named for no split"
    if source.split:
        return taken

    left = sorted(set(files) - set(taken))
    for path in left:
        if split == "train" and not labels[path] and holds_rows(path):
            raise UserError(
                f"data.{split}: {path} holds rows, but is named for no split, while other files of {source.path} are; "
                "to leave it out, set `split`, and to use it, list it as well"
            )
    if left:
        count = f"of the {len(files)} files in {source.path}, taking the {len(taken)} {which}"
        warn(f"data.{split}: {count}, and not {left[0].name}; set `split` or use a glob for others")
    unnamed = [path for path in taken if not labels[path]]
    if 0 < len(unnamed) < len(taken):
        warn(f"data.{split}: {unnamed[0]} is named for no known split, and is taken too; `split` would leave it out")
    return taken
