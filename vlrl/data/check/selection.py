"""Which rows each entry of the config takes, and for which split."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlrl.config.sections.data import DataConfig, Source
from vlrl.data.check.subsets import held_out, within_pass_rates
from vlrl.data.read.sources import find_files
from vlrl.data.read.splits import HELD_OUT_NAMES, SPLIT_NAMES, Split, Warn, choose_split, split_in
from vlrl.data.read.store import RowStore, build_store, open_store, store_path
from vlrl.data.verdicts import CheckedFile, Verdict
from vlrl.errors import UserError, counted, suggest
from vlrl.system.progress import progress
from vlrl.workers.jobs import WorkerPool

MAX_ROWS_PER_TASK = 64


@dataclass(frozen=True, eq=False)
class Entry:
    """An item of `data.train` or `data.eval`."""

    split: Split
    source: Source


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows that one entry of the config takes from one file."""

    entry: Entry
    store: RowStore
    rows: NDArray[np.int64]

    @property
    def given_tag(self) -> str | None:
        return self.entry.source.tag

    def tasks(self, workers: int) -> Iterator[list[int]]:
        size = min(MAX_ROWS_PER_TASK, len(self.rows) // workers + 1)
        return (self.rows[start : start + size].tolist() for start in range(0, len(self.rows), size))


def by_split(
    checked: dict[Entry, list[CheckedFile]], splits: Sequence[Split], seed: int
) -> dict[Split, list[CheckedFile]]:
    """The rows for training and for evaluation. `keep` filters only the former, after `holdout`."""
    files: dict[Split, list[CheckedFile]] = {"train": [], "eval": []}
    holding = [entry for entry in checked if entry.source.holdout]
    held = held_out([(entry.source.holdout or 0, checked[entry]) for entry in holding], seed)
    for index, entry in enumerate(holding):
        count = 0
        for number, file in enumerate(checked[entry]):
            rows = set(file.rows["row"].tolist())
            moved = {row for row in rows if (index, number, row) in held}
            if moved:
                files["eval"].append(file.only(moved))
                checked[entry][number] = file.only(rows - moved)
                count += len(moved)
        if not count and any(len(file.having(Verdict.USABLE)) for file in checked[entry]):
            raise UserError(
                f"data.train: holdout cannot divide {entry.source.name}: all its rows share an image or a prompt, and "
                "such rows stay together"
            )
    for entry, listings in checked.items():
        if entry.split in splits:
            keep = entry.source.keep
            files[entry.split] += (
                within_pass_rates(listings, keep, logging.getLogger("vlrl").info) if keep else listings
            )
    return {split: files[split] for split in splits}


def select(entries: list[Entry], data: DataConfig, pool: WorkerPool, cache: Path, warn: Warn) -> list[Selection]:
    selections = []
    evaluated: dict[tuple[str, str | None], list[NDArray[np.int64]]] = defaultdict(list)
    for entry, stores in _stores(entries, pool, cache, warn).items():
        source = entry.source
        if source.image_root and not any(store.has_image_paths for store in stores):
            warn(f"data.{entry.split}: image_root has no effect, since no row of {source.name} has an image's path")
        splits = {name for store in stores for name in store.splits}
        candidates = [_of_split(entry, store, splits, data, pool, warn) for store in stores]
        for store, rows in zip(stores, _limit(source.limit, candidates, data.seed), strict=True):
            # In training, listing a file twice doubles its weight. In evaluation, a row counts once.
            earlier = evaluated[store.path, source.tag] if entry.split == "eval" else []
            if earlier:
                rows = np.setdiff1d(rows, np.concatenate(earlier))
            if len(rows) or not earlier:
                selections.append(Selection(entry, store, rows))
            earlier.append(rows)
    return selections


def _stores(entries: list[Entry], pool: WorkerPool, cache: Path, warn: Warn) -> dict[Entry, list[RowStore]]:
    """Find each entry's files, and copy those that the cache lacks."""
    places = {}
    builds = {}
    for entry in entries:
        files = find_files(entry.source, entry.split, warn)
        places[entry] = [(file, store_path(file, entry.source, cache)) for file in files]
        for file, path in places[entry]:
            if path not in builds and not open_store(file, path):
                builds[path] = pool.submit(build_store, file, entry.source, path, about=f"reading {file.name}")
    with progress("Reading data", len(builds), "file") as bar:
        for build in as_completed(builds.values()):
            build.result()
            bar.update()
    return {
        entry: [open_store(file, path) or build_store(file, entry.source, path) for file, path in places[entry]]
        for entry in entries
    }


def _of_split(
    entry: Entry, store: RowStore, splits: set[str], data: DataConfig, pool: WorkerPool, warn: Warn
) -> NDArray[np.int64]:
    """The rows that a file's `split` column gives to this entry. `splits` are its values in all the entry's files."""
    rows = np.arange(store.row_count)
    name = store.file.name
    wanted = _named_splits(entry, store, warn) if entry.source.split else _usual_splits(entry, store, splits, warn)
    if wanted is None:
        return rows
    names = pool.submit(store.split_names, range(store.row_count), about=f"reading {name}").result()
    unplaced = [row for row in range(store.row_count) if not names.get(row)]
    if unplaced:
        count = f"{counted(len(unplaced), 'row')} of {name}, such as row {unplaced[0]},"
        if data.on_bad_row == "skip":
            warn(f"data.{entry.split}: left out {count} whose split is empty or unreadable")
        elif any(row in names for row in unplaced):
            fix = "fill it in, or leave them out with data.on_bad_row=skip"
            raise UserError(f"data.{entry.split}: the split column is empty in {count} so they have no place; {fix}")
        else:  # These rows are unreadable, and the check will say why.
            return np.array([row for row in range(store.row_count) if row not in names or names[row] in wanted])
    return np.array([row for row, split in names.items() if split in wanted], np.int64)


def _named_splits(entry: Entry, store: RowStore, warn: Warn) -> set[str] | None:
    """Return None where the source's `split` takes the whole file."""
    wanted = (entry.source.split or "").lower()
    name = store.file.name
    if not store.file.split_by_column:
        return None
    if wanted in store.splits:
        return {wanted}
    if store.splits:
        raise UserError(f"data.{entry.split}: no row of {name} has the split {wanted}; {suggest(wanted, store.splits)}")
    # `datasets` calls a lone file's rows `train`, and a file may be named for its split.
    if wanted != "train" and _split_of_path(store, entry.source) not in (wanted, entry.source.split):
        raise UserError(f"data.{entry.split}: {name} has no column called split to find {wanted} in; remove `split`")
    warn(f"data.{entry.split}: `split` has no effect on {name}, which has no column called split; all rows are used")
    return None


def _usual_splits(entry: Entry, store: RowStore, splits: set[str], warn: Warn) -> set[str] | None:
    """Keep training and test rows apart where one file has both. Return None to take the whole file."""
    held_out = splits & set(HELD_OUT_NAMES)
    if not held_out or not any("train" in name for name in splits) or "split" in entry.source.columns.unused:
        return None
    start = f"data.{entry.split}: {store.file.name} has rows of the splits {', '.join(sorted(splits)[:5])}"
    if store.file.section or _split_of_path(store, entry.source):
        warn(f"{start}; all are used, since its name gives its split")
        return None
    wanted = splits - held_out if entry.split == "train" else {choose_split(held_out, entry.source, "eval")}
    warn(f"{start}; taking {', '.join(sorted(wanted))}. To take all, set columns: {{unused: [split]}}")
    return wanted


def _split_of_path(store: RowStore, source: Source) -> str | None:
    path = Path(store.file.parts[0])
    folder = path.parent.name.lower()
    return split_in(path.name, source) or (folder if folder in SPLIT_NAMES else None)


def _limit(limit: int | None, files: list[NDArray[np.int64]], seed: int) -> list[NDArray[np.int64]]:
    """Each file's share of one subset, drawn from all the entry's rows."""
    starts = np.cumsum([0, *map(len, files)])
    if not limit or limit >= starts[-1]:
        return files
    kept = np.sort(np.random.default_rng(seed).permutation(starts[-1])[:limit])
    shares = np.split(kept, np.searchsorted(kept, starts[1:-1]))
    return [rows[share - start] for rows, share, start in zip(files, shares, starts[:-1], strict=True)]
