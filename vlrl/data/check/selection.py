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

from vlrl.config.sections.data import Source
from vlrl.data.check.subsets import held_out, within_pass_rates
from vlrl.data.read.sources import Split, Warn, find_files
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
            if moved := {row for row in rows if (index, number, row) in held}:
                files["eval"].append(file.only(moved))
                checked[entry][number], count = file.only(rows - moved), count + len(moved)
        if not count and any(len(file.having(Verdict.USABLE)) for file in checked[entry]):
            raise UserError(
                f"data.train: holdout cannot divide {entry.source.path}: all its rows share an image or a prompt, and "
                "such rows stay together"
            )
    for entry, found in checked.items():
        if entry.split in splits:
            keep = entry.source.keep
            files[entry.split] += within_pass_rates(found, keep, logging.getLogger("vlrl").info) if keep else found
    return {split: files[split] for split in splits}


def select(entries: list[Entry], seed: int, pool: WorkerPool, cache: Path, warn: Warn) -> list[Selection]:
    found = {entry: find_files(entry.source, entry.split, warn) for entry in entries}
    paths = {(entry, file): store_path(file, entry.source, cache) for entry in entries for file in found[entry]}
    missing = {path: (file, entry.source) for (entry, file), path in paths.items() if not open_store(file, path)}
    builds = [
        pool.submit(build_store, file, source, path, about=f"reading {file.name}")
        for path, (file, source) in missing.items()
    ]
    with progress("Reading data", len(builds), "file") as bar:
        for build in as_completed(builds):
            build.result()
            bar.update()
    selections = []
    evaluated: dict[tuple[str, str | None], list[NDArray[np.int64]]] = defaultdict(list)
    for entry in entries:
        source, placed = entry.source, [(file, paths[entry, file]) for file in found[entry]]
        stores = [open_store(file, path) or build_store(file, source, path) for file, path in placed]
        if source.image_root and not any(store.has_image_paths for store in stores):
            warn(f"data.{entry.split}: image_root has no effect, since no row of {source.path} has an image's path")
        candidates = [_of_split(entry, store, pool, warn) for store in stores]
        for store, rows in zip(stores, _limit(source.limit, candidates, seed), strict=True):
            earlier = evaluated[store.path, source.tag] if entry.split == "eval" else []
            if earlier:  # in training, listing a file twice doubles its weight; here a row counts once
                rows = np.setdiff1d(rows, np.concatenate(earlier))
            if len(rows) or not earlier:
                selections.append(Selection(entry, store, rows))
            earlier.append(rows)
    return selections


def _of_split(entry: Entry, store: RowStore, pool: WorkerPool, warn: Warn) -> NDArray[np.int64]:
    """A single file's rows are told apart by their `split` column."""
    rows, wanted, name = np.arange(store.row_count), (entry.source.split or "").lower(), store.file.name
    if not wanted or not store.file.split_by_column:
        return rows
    if not (names := pool.submit(store.split_names, range(store.row_count), about=f"reading {name}").result()):
        warn(
            f"data.{entry.split}: `split` has no effect on {name}, which has no column called split; all rows are used"
        )
    elif wanted not in names.values():
        raise UserError(
            f"data.{entry.split}: no row of {name} has the split {wanted}; {suggest(wanted, {*names.values()})}"
        )
    elif unnamed := len(rows) - len(names):
        warn(f"data.{entry.split}: left out {counted(unnamed, 'row')} of {name} whose split is empty or unreadable")
    return np.array([row for row, split in names.items() if split == wanted]) if names else rows


def _limit(limit: int | None, files: list[NDArray[np.int64]], seed: int) -> list[NDArray[np.int64]]:
    """Each file's share of one subset, drawn from all the entry's rows."""
    starts = np.cumsum([0, *map(len, files)])
    if not limit or limit >= starts[-1]:
        return files
    kept = np.sort(np.random.default_rng(seed).permutation(starts[-1])[:limit])
    shares = np.split(kept, np.searchsorted(kept, starts[1:-1]))
    return [rows[share - start] for rows, share, start in zip(files, shares, starts[:-1], strict=True)]
