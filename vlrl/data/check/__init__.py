"""Reads every row that a run would use, before any model loads."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from vlrl.config.schema import Config
from vlrl.data.check.findings import DataCheck
from vlrl.data.check.lengths import judge
from vlrl.data.check.rows import inspect_rows
from vlrl.data.check.selection import Entry, Selection, by_split, select
from vlrl.data.prompts import Loader
from vlrl.data.read.cache import cache_folder, cache_key
from vlrl.data.read.sources import Split
from vlrl.data.routing import Routing, RowRules
from vlrl.data.verdicts import PICTURE_FIELDS, ROW_FIELDS, CheckedFile
from vlrl.errors import RunError
from vlrl.system.progress import progress
from vlrl.workers.jobs import WorkerPool, auto_worker_count

if TYPE_CHECKING:
    from vlrl.processing.prompts import PromptFormat


def check_data(config: Config, prompt_format: PromptFormat, splits: Sequence[Split]) -> DataCheck:
    """Check every row. Problems go into the result; UserError is raised only if nothing can be read."""
    data = config.data
    pixels = prompt_format.domain_pixels(config)
    rules = RowRules(Routing(config), pixels, data.max_images_per_prompt, data.max_prompt_tokens)
    pool = WorkerPool(auto_worker_count() if data.workers == "auto" else data.workers, data.timeout_seconds)
    try:
        loader, cache = Loader(pool, rules, prompt_format), cache_folder(data.cache_dir)
        entries = [Entry("train", source) for source in data.train if "train" in splits or source.holdout]
        entries += [Entry("eval", source) for source in data.eval if "eval" in splits]
        warnings: list[str] = []
        selections = select(entries, data.seed, pool, cache, warnings.append)
        checked: dict[Entry, list[CheckedFile]] = defaultdict(list)
        for selection, file in zip(selections, _check(selections, config, loader, cache), strict=True):
            checked[selection.entry].append(file)
        return DataCheck(config, by_split(checked, splits, data.seed), loader, warnings)
    except BaseException:
        pool.close()
        raise


def _check(selections: list[Selection], config: Config, loader: Loader, cache: Path) -> list[CheckedFile]:
    paths = [cache / f"{_result_key(selection, config, loader)}.npz" for selection in selections]
    cached = [CheckedFile.load(path, s.store, s.given_tag) for s, path in zip(selections, paths, strict=True)]
    unchecked = {path: len(s.rows) for s, path, found in zip(selections, paths, cached, strict=True) if not found}
    results = []
    with progress("Checking data", sum(unchecked.values()), "row") as bar:
        for selection, path, checked in zip(selections, paths, cached, strict=True):
            # A file listed twice was checked at its first listing.
            checked = checked or CheckedFile.load(path, selection.store, selection.given_tag)
            if not checked:
                checked = _check_file(selection, config, loader, bar)
                checked.save(path)
            results.append(checked)
    return results


def _needs_response(selection: Selection, config: Config) -> bool:
    return config.supervised and selection.entry.split == "train"


def _result_key(selection: Selection, config: Config, loader: Loader) -> str:
    store, pool = selection.store, loader.pool
    tasks = ((rows,) for rows in selection.tasks(1) if store.has_image_paths)
    return cache_key(
        Path(store.path).name,
        hashlib.sha256(selection.rows.tobytes()).hexdigest(),
        list(pool.map(store.image_stamps, tasks)),
        loader.rules.pixels,
        _needs_response(selection, config) and [config.completion_tokens(name) for name in config.domains],
        selection.given_tag,
        loader.rules.routing.settings(),
        loader.prompt_format.fingerprint,
        config.data.max_prompt_tokens,
        config.data.max_images_per_prompt,
    )


def _check_file(selection: Selection, config: Config, loader: Loader, bar: tqdm[Any]) -> CheckedFile:
    store, pool = selection.store, loader.pool
    table = np.zeros(len(selection.rows), ROW_FIELDS)
    names: dict[str, int] = {}
    problems = {}
    pictures: list[tuple[int, int]] = []
    doubts: dict[str, list[int]] = defaultdict(list)
    rules = replace(loader.rules, needs_response=_needs_response(selection, config))
    tasks = ((store, rows, selection.given_tag, rules) for rows in selection.tasks(pool.size))
    index = 0
    try:
        for inspections in pool.map(inspect_rows, tasks):
            for found in inspections:
                row = int(selection.rows[index])
                judgement = judge(found, config, loader)
                tag, domain = (names.setdefault(name, len(names)) for name in (found.tag or "", found.domain))
                sizes = judgement.tokens, len(found.resized_sizes), judgement.token_cap
                table[index] = row, judgement.verdict, tag, domain, *sizes, found.digest, found.question
                pictures += [(row, digest) for digest in found.pictures]
                if judgement.problem:
                    problems[row] = judgement.problem
                for doubt in found.doubts:
                    doubts[doubt].append(row)
                index += 1
            bar.update(len(inspections))
    except RunError as error:
        raise RunError(
            f"While checking {store.file.name}, at or just after row {selection.rows[index]}: {error}"
        ) from None
    return CheckedFile(
        store, selection.given_tag, table, list(names), problems, dict(doubts), np.array(pictures, PICTURE_FIELDS)
    )
