"""The table that compares models: a row for each, and columns for each domain, test file and tag."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vlrl.errors import UserError
from vlrl.evaluation.best import COMPARABLE_SETTINGS
from vlrl.evaluation.samples import Record
from vlrl.evaluation.summaries import KINDS, TIMING_FILE
from vlrl.runs.checkpoint import by_step
from vlrl.runs.folder import model_folders_of

log = logging.getLogger("vlrl")
_OPTIONAL_FIGURES = ("pass@", "maj@", "mixed_share", "coco_ap", "success_rate")


@dataclass(frozen=True)
class ModelScores:
    """One folder's last evaluation."""

    name: str
    step: int | None
    summary: Record
    seconds: float | None

    @classmethod
    def read(cls, folder: Path, name: str) -> "ModelScores":
        evaluations = by_step(folder / "eval")
        if not evaluations:
            raise UserError(f"{folder} holds no finished evaluation; give the output_dir of vlrl eval, score or train")
        results = evaluations[max(evaluations)]
        try:
            summary = json.loads((results / "summary.json").read_text())
            timing = json.loads((results / TIMING_FILE).read_text()) if (results / TIMING_FILE).exists() else {}
        except (OSError, ValueError) as error:
            raise UserError(f"{results} is damaged: {error}") from error
        return cls(name, summary["settings"].get("step"), summary, timing.get("seconds"))

    def entry(self, kind: str, name: str) -> Record | None:
        return self.summary.get(f"{kind}s", {}).get(name)


class Figure(NamedTuple):
    """One cell of the table."""

    value: float | None
    interval: Sequence[float] | None = None
    rows: int | None = None
    unscored: int = 0  # These are errors and unanswered rows, which count in `value` at the lowest reward.


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[Figure]  # There is one for each model.
    is_reward: bool = False
    is_share: bool = False


@dataclass(frozen=True)
class ScoreTable:
    models: list[ModelScores]
    columns: list[Column]

    @classmethod
    def read(cls, folders: Sequence[Path]) -> "ScoreTable":
        folders = [inner for folder in folders for inner in model_folders_of(folder)]
        names = distinct_endings([str(folder.resolve()) for folder in folders])
        models = [ModelScores.read(folder, name) for folder, name in zip(folders, names, strict=True)]
        _warn_if_not_comparable(models)
        columns = []
        for title, entries in _row_sets(models).items():
            columns += _columns(title, entries)
        return cls(models, columns)


def distinct_endings(paths: Sequence[str]) -> list[str]:
    """The shortest ends of the paths, all equally long, that tell them apart."""
    parts = [path.split(os.sep) for path in paths]
    for count in range(1, max(map(len, parts), default=0) + 1):
        endings = ["/".join(each[-count:]) for each in parts]
        if len(set(endings)) == len(set(paths)):
            return endings
    return list(paths)


def _warn_if_not_comparable(models: Sequence[ModelScores]) -> None:
    first, *others = models
    for model in others:
        ours = first.summary["settings"]
        theirs = model.summary["settings"]
        changed = [key for key in COMPARABLE_SETTINGS if key in ours and key in theirs and ours[key] != theirs[key]]
        if changed:
            log.warning("%s and %s were evaluated with different %s", first.name, model.name, ", ".join(changed))


def _row_sets(models: Sequence[ModelScores]) -> dict[str, list[Record | None]]:
    """Each model's entry, by title. A file or a tag is left out if it repeats an earlier title's figures for all."""
    row_sets: dict[str, list[Record | None]] = {}
    for kind in KINDS:
        earlier = list(row_sets.values())
        names = sorted({name for model in models for name in model.summary.get(f"{kind}s", {})})
        titles = distinct_endings(names) if kind == "file" else names
        for name, title in zip(names, titles, strict=True):
            entries = [model.entry(kind, name) for model in models]
            if entries not in earlier:
                row_sets[f"tag {title}" if kind == "tag" else title] = entries
    return row_sets


def _columns(title: str, entries: Sequence[Record | None]) -> list[Column]:
    columns = [Column(title, [_reward(entry) for entry in entries], is_reward=True)]
    keys = dict.fromkeys(key for entry in entries for key in entry or ())
    for key in keys:
        if key.startswith(_OPTIONAL_FIGURES) and key not in ("coco_ap50", "coco_ap75"):
            columns.append(Column(f"{title} {key}", [Figure(_get(entry, key)) for entry in entries]))
    if "blind_reward" in keys:
        columns.append(Column(f"{title} blind", [Figure(_get(entry, "blind_reward")) for entry in entries]))
        columns.append(
            Column(f"{title} survives", [Figure(surviving_share(entry)) for entry in entries], is_share=True)
        )
        if len(entries) > 1:
            gains = [Figure(surviving_share(entry, entries[0] or {})) for entry in entries]
            columns.append(Column(f"{title} gain survives", gains, is_share=True))
    return columns


def _get(entry: Record | None, key: str) -> Any:
    return (entry or {}).get(key)


def _reward(entry: Record | None) -> Figure:
    if not entry:
        return Figure(None)
    return Figure(entry["reward"], entry["reward_ci95"], entry["rows"], entry["errors"] + entry.get("unanswered", 0))


def surviving_share(entry: Record | None, baseline: Record | None = None) -> float | None:
    """How much of the reward is left with shuffled images; or, given a baseline, how much of the gain over it."""
    if baseline is None:
        baseline = {"reward": 0.0, "blind_reward": 0.0}
    if not entry or entry.get("blind_reward") is None or baseline.get("blind_reward") is None:
        return None
    gain = entry["reward"] - baseline["reward"]
    if gain <= 0:
        return None
    return (entry["blind_reward"] - baseline["blind_reward"]) / gain
