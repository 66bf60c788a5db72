"""Reads every row that a run would use, before any model loads."""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlrl.config.schema import Config
from vlrl.data.check.duplicates import duplicate_warnings
from vlrl.data.check.findings import DataCheck
from vlrl.data.check.lengths import judge
from vlrl.data.check.rows import inspect_rows
from vlrl.data.check.selection import Entry, Selection, by_split, select
from vlrl.data.clip_table import ClipTable, SampledClip
from vlrl.data.prompts import Loader
from vlrl.data.read.cache import cache_folder, cache_key
from vlrl.data.read.splits import Split
from vlrl.data.routing import Routing, RowRules
from vlrl.data.verdicts import HASH_BYTES, PICTURE_FIELDS, ROW_FIELDS, CheckedFile
from vlrl.errors import RunError
from vlrl.system.progress import progress
from vlrl.workers.jobs import WorkerPool, auto_worker_count

if TYPE_CHECKING:
    from vlrl.processing.prompts import PromptFormat


def check_data(
    config: Config, prompt_format: PromptFormat, splits: Sequence[Split], prompts_model: bool = True
) -> DataCheck:
    """Check every row. Problems go into the result; UserError is raised only if nothing can be read.

    Without `prompts_model`, the responses exist already, so it does not matter what a model would be shown.
    """
    data = config.data
    pixels = prompt_format.domain_pixels(config)
    routing = Routing(config, prompts_model)
    taught_turns = data.taught_turns if config.supervised else None
    takes_clips = prompt_format.clip_rule is not None
    rules = RowRules(routing, pixels, data.max_images_per_prompt, data.max_prompt_tokens, taught_turns, takes_clips)
    pool = WorkerPool(auto_worker_count() if data.workers == "auto" else data.workers, data.timeout_seconds)
    try:
        loader = Loader(pool, rules, prompt_format)
        cache = cache_folder(data.cache_dir)
        entries = [Entry("train", source) for source in data.train if "train" in splits or source.holdout]
        entries += [Entry("eval", source) for source in data.eval if "eval" in splits]
        warnings: list[str] = []
        selections = select(entries, data, pool, cache, warnings.append)
        checked: dict[Entry, list[CheckedFile]] = defaultdict(list)
        for selection, file in zip(selections, _check(selections, config, loader, cache), strict=True):
            checked[selection.entry].append(file)
        files = by_split(checked, splits, data.seed)
        warnings += duplicate_warnings(files.get("train", []), files.get("eval", []), pool, cache)
        return DataCheck(config, files, loader, warnings)
    except BaseException:
        pool.close()
        raise


def _check(selections: list[Selection], config: Config, loader: Loader, cache: Path) -> list[CheckedFile]:
    paths = [cache / f"{_result_key(selection, config, loader)}.npz" for selection in selections]
    checked: dict[Path, CheckedFile] = {}
    unchecked: dict[Path, Selection] = {}  # A file that is listed twice in the same way is checked once.
    for selection, path in zip(selections, paths, strict=True):
        cached = CheckedFile.load(path, selection.store, selection.given_tag)
        if cached:
            checked[path] = cached
        else:
            unchecked[path] = selection
    with progress("Checking data", sum(len(selection.rows) for selection in unchecked.values()), "row") as bar:
        for path, selection in unchecked.items():
            checked[path] = _check_file(selection, config, loader, bar)
            checked[path].save(path)
    return [replace(checked[path], store=selection.store) for selection, path in zip(selections, paths, strict=True)]


def _needs_response(selection: Selection, config: Config) -> bool:
    return config.supervised and selection.entry.split == "train"


def _result_key(selection: Selection, config: Config, loader: Loader) -> str:
    store = selection.store
    tasks = ((rows,) for rows in selection.tasks(1) if store.has_image_paths)
    return cache_key(
        Path(store.path).name,
        hashlib.sha256(selection.rows.tobytes()).hexdigest(),
        list(loader.pool.map(store.image_stamps, tasks)),
        loader.rules.pixels,
        _needs_response(selection, config) and [config.completion_tokens(name) for name in config.domains],
        loader.rules.taught_turns,
        selection.given_tag,
        loader.rules.routing.settings(),
        loader.prompt_format.fingerprint,
        config.data.max_prompt_tokens,
        config.data.max_images_per_prompt,
        importlib.util.find_spec("av") is not None,  # Without PyAV, every row with a video is bad.
    )


def _check_file(selection: Selection, config: Config, loader: Loader, bar: Any) -> CheckedFile:
    store = selection.store
    table = np.zeros(len(selection.rows), ROW_FIELDS)
    pictures: list[tuple[int, int, int, NDArray[np.uint8]]] = []
    clips: dict[int, Sequence[SampledClip]] = {}
    names: dict[str, int] = {}
    problems: dict[int, str] = {}
    doubts: dict[str, list[int]] = {}
    objections: dict[str, int] = {}
    unused: dict[str, None] = {}
    rules = replace(loader.rules, needs_response=_needs_response(selection, config))
    tasks = ((store, rows, selection.given_tag, rules) for rows in selection.tasks(loader.pool.size))
    index = 0
    try:
        for inspection in itertools.chain.from_iterable(loader.pool.map(inspect_rows, tasks)):
            row = int(selection.rows[index])
            judgement = judge(inspection, config, loader)
            table[index] = (
                row,
                judgement.verdict,
                names.setdefault(inspection.tag or "", len(names)),
                names.setdefault(inspection.domain, len(names)),
                judgement.tokens,
                len(inspection.resized_sizes) + len(inspection.videos),
                judgement.token_cap,
                inspection.digest,
                inspection.question,
            )
            for position, digest in enumerate(inspection.pictures):
                looks = inspection.perceptual_hashes.get(position, bytes(HASH_BYTES))
                pictures.append((row, position, digest, np.frombuffer(looks, np.uint8)))
            if judgement.clips:
                clips[row] = judgement.clips
            if judgement.problem:
                problems[row] = judgement.problem
            for doubt in inspection.doubts:
                doubts.setdefault(doubt, []).append(row)
            for objection in inspection.objections:
                objections.setdefault(objection, row)
            unused |= dict.fromkeys(inspection.unused)
            index += 1
            bar.update()
    except RunError as error:
        place = f"{store.file.name}, at or just after row {selection.rows[index]}"
        raise RunError(f"While checking {place}: {error}") from error
    return CheckedFile(
        store=store,
        given_tag=selection.given_tag,
        rows=table,
        pictures=np.array(pictures, PICTURE_FIELDS),
        clips=ClipTable.of(clips),
        names=list(names),
        problems=problems,
        doubts=doubts,
        objections=objections,
        unused_columns=list(unused),
    )
