"""Reading a run's folder a line at a time, while the run may be writing to it."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import yaml

from vlrl.errors import UserError
from vlrl.evaluation.best import best_checkpoints
from vlrl.report.groups import Outline, Record, outline
from vlrl.runs.checkpoint import by_step, step_name
from vlrl.runs.settings import flat_values
from vlrl.runs.status import STATUS_FILE

TRAINING, HELD_OUT = "training", "held-out"


@dataclass
class Series:
    """One metric's values by step."""

    steps: array = field(default_factory=lambda: array("l"))
    values: array = field(default_factory=lambda: array("d"))

    def between(self, first_step: float, last_step: float) -> list[float]:
        return [value for step, value in zip(self.steps, self.values, strict=True) if first_step <= step <= last_step]


def _parse(text: bytes, where: object, needed_key: str | None) -> Record:
    try:
        found = json.loads(text, parse_constant=lambda _: None)  # browsers refuse NaN
    except ValueError as error:
        raise UserError(f"{where} is damaged: {error}") from None
    if not isinstance(found, dict) or (needed_key and needed_key not in found):
        raise UserError(f"{where} was not written by vlrl" + f": it has no `{needed_key}`" * bool(needed_key))
    return found


def _document(path: Path, needed_key: str | None = None) -> Record | None:
    with suppress(FileNotFoundError):
        return _parse(path.read_bytes(), path, needed_key)
    return None


def _records(path: Path, needed_key: str, offset_bytes: int = 0) -> Iterator[tuple[int, Record]]:
    """Each line, with its offset."""
    # A run that resumes removes the files of its latest steps.
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset_bytes)
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):  # otherwise it is still being written
                yield offset_bytes, _parse(line, f"{path} line {number}", needed_key)
            offset_bytes += len(line)


@dataclass(eq=False)
class SampleFile:
    """One step's rollouts, or one evaluation's samples. Only the groups' outlines stay in memory."""

    run: "Run"
    source: str
    step: int
    path: Path

    @cached_property
    def groups(self) -> list["StoredGroup"]:
        return [StoredGroup(self, offset, outline(records)) for offset, records in self.read_from(0)]

    def of(self, domain: str) -> list["StoredGroup"]:
        return [group for group in self.groups if group.outline.domain == domain]

    def read_from(self, offset_bytes: int) -> Iterator[tuple[int, list[Record]]]:
        group: list[Record] = []
        for offset, record in _records(self.path, "sample", offset_bytes):
            if group and record["sample"] == 0:
                yield offset_bytes, group
                offset_bytes, group = offset, []
            group.append(record)
        if group:
            yield offset_bytes, group


@dataclass(frozen=True, eq=False)
class StoredGroup:
    """A group in a samples file, whose texts are read on demand."""

    file: SampleFile
    offset_bytes: int
    outline: Outline

    def records(self) -> list[Record]:
        return next((records for _, records in self.file.read_from(self.offset_bytes)), [])


class Run:
    """What a folder of `vlrl train`, `eval` or `score` holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summaries = {
            step: _document(path / "summary.json", "domains") for step, path in by_step(folder / "eval").items()
        }
        self.summaries = {step: summary for step, summary in summaries.items() if summary}
        if not self.summaries and not any((folder / name).exists() for name in ("run.json", "metrics.jsonl")):
            raise UserError(f"{folder} holds no run or evaluation; give the output_dir of vlrl train, eval or score")
        self.about = _document(folder / "run.json") or {}
        self.status = _document(folder / STATUS_FILE, "state")
        self.best = next(iter(best_checkpoints(folder)), None) if "id" in self.about else None

        self.metrics: dict[str, Series] = {}
        self._read_metrics()
        self.last_step = self.metrics["step"].steps[-1] if self.metrics else 0
        self.rollouts = {
            step: SampleFile(self, TRAINING, step, path)
            for step, path in by_step(folder / "rollouts", ".jsonl").items()
        }
        self.evaluations = {
            step: SampleFile(self, HELD_OUT, step, folder / "eval" / step_name(step) / "samples.jsonl")
            for step in self.summaries
        }
        self.last_evaluation = self.evaluations[max(self.evaluations)] if self.evaluations else None

        config_path = folder / "config.yaml"
        self.config_text = config_path.read_text("utf-8", errors="replace") if config_path.exists() else ""
        self.config: Record = {}  # by dotted key
        with suppress(yaml.YAMLError):
            self.config = dict(flat_values(yaml.safe_load(self.config_text) or {}, whole=()))
        self.name = str(self.config.get("name") or folder.resolve().name)

    def _read_metrics(self) -> None:
        metrics: dict[str, Series] = defaultdict(Series)
        for _, record in _records(self.folder / "metrics.jsonl", "step"):
            for key, value in record.items():
                if isinstance(value, int | float):
                    metrics[key].steps.append(int(record["step"]))
                    metrics[key].values.append(value)
        self.metrics = dict(metrics)

    def series(self, key: str) -> Series:
        return self.metrics.get(key, Series())

    def held_out(self, domain: str) -> dict[int, Record]:
        """The domain's part of each evaluation's summary, by step."""
        entries = {step: summary["domains"].get(domain) for step, summary in self.summaries.items()}
        return {step: entry for step, entry in entries.items() if entry and entry["reward"] is not None}

    @cached_property
    def domains(self) -> list[str]:
        prefixed = (key.split("/") for key in self.metrics if key.startswith(("reward/", "error_rate/")))
        trained = {parts[1] for parts in prefixed} - {"mean", "errors"}
        return sorted(trained.union(*(summary["domains"] for summary in self.summaries.values())))
