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
from vlrl.evaluation.samples import Record
from vlrl.report.outlines import Outline, outline
from vlrl.runs.checkpoint import Checkpoint, by_step, step_name
from vlrl.runs.settings import flat_values
from vlrl.runs.status import STATUS_FILE

TRAINING = "training"
HELD_OUT = "held-out"


@dataclass
class Series:
    """One metric's values by step."""

    steps: array = field(default_factory=lambda: array("l"))
    values: array = field(default_factory=lambda: array("d"))

    def by_step(self) -> dict[int, float]:
        return dict(zip(self.steps, self.values, strict=True))

    def between(self, first_step: float, last_step: float) -> list[float]:
        return [value for step, value in self.by_step().items() if first_step <= step <= last_step]

    def nonzero_steps(self) -> list[int]:
        return [step for step, value in self.by_step().items() if value]


def _parse(text: bytes, where: object, needed_key: str | None) -> Record:
    try:
        record = json.loads(text, parse_constant=lambda _: None)  # Browsers refuse NaN.
    except ValueError as error:
        raise UserError(f"{where} is damaged: {error}") from error
    if not isinstance(record, dict):
        raise UserError(f"{where} was not written by vlrl")
    if needed_key and needed_key not in record:
        raise UserError(f"{where} was not written by vlrl: it has no `{needed_key}`")
    return record


def _document(path: Path, needed_key: str | None = None) -> Record | None:
    with suppress(FileNotFoundError):
        return _parse(path.read_bytes(), path, needed_key)
    return None


def _records(path: Path, needed_key: str, offset_bytes: int = 0) -> Iterator[tuple[int, Record]]:
    """Yield the record on each line of a JSON Lines file, with the line's offset."""
    # A run that resumes removes the files of its latest steps.
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset_bytes)
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):  # Otherwise it is still being written.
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
        """Each group's records, with the offset of its first."""
        group: list[Record] = []
        for record_offset, record in _records(self.path, "sample", offset_bytes):
            if group and record["sample"] == 0:
                yield offset_bytes, group
                offset_bytes = record_offset
                group = []
            group.append(record)
        if group:
            yield offset_bytes, group


@dataclass(frozen=True, eq=False, slots=True)
class StoredGroup:
    """A group in a samples file, whose texts are read on demand."""

    file: SampleFile
    offset_bytes: int
    outline: Outline

    def records(self) -> list[Record]:
        for _, records in self.file.read_from(self.offset_bytes):
            return records
        return []


class Run:
    """What a folder of `vlrl train`, `eval` or `score` holds. `is_running` is for the run itself to say."""

    def __init__(self, folder: Path, is_running: bool = False) -> None:
        self.folder = folder
        self.is_running = is_running
        self.summaries = _read_summaries(folder)
        if not self.summaries and not any((folder / name).exists() for name in ("run.json", "metrics.jsonl")):
            raise UserError(f"{folder} holds no run or evaluation; give the output_dir of vlrl train, eval or score")
        self.about = _document(folder / "run.json") or {}
        self.status = _document(folder / STATUS_FILE, "state")
        self.best = next(iter(best_checkpoints(folder)), None) if "id" in self.about else None

        self.metrics = _read_metrics(folder)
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
        self.config: Record = {}  # Its keys are dotted.
        with suppress(yaml.YAMLError):
            self.config = dict(flat_values(yaml.safe_load(self.config_text) or {}, whole=()))
        self.name = str(self.config.get("name") or folder.resolve().name)

    def series(self, key: str) -> Series:
        return self.metrics.get(key, Series())

    def held_out(self, domain: str) -> dict[int, Record]:
        """The domain's part of each evaluation's summary, by step."""
        entries = {step: summary["domains"].get(domain) for step, summary in self.summaries.items()}
        return {step: entry for step, entry in entries.items() if entry and entry["reward"] is not None}

    def recorded(self, domain: str, steps: range) -> list[StoredGroup]:
        """The domain's recorded training groups of these steps, the latest first."""
        files = [self.rollouts[step] for step in reversed(steps) if step in self.rollouts]
        return [group for file in files for group in file.of(domain)]

    def checkpoints(self) -> list[Checkpoint]:
        """The run's checkpoints that are on disk now."""
        checkpoints = [self.best] if self.best else []
        for place in [self.folder / "checkpoints", *map(Path, self.about.get("checkpoint_dirs", []))]:
            for folder in by_step(place).values():
                with suppress(OSError, UserError):  # The run may be removing it.
                    checkpoints.append(Checkpoint.open(folder))
        return [checkpoint for checkpoint in checkpoints if checkpoint.run_id == self.about.get("id")]

    @cached_property
    def domains(self) -> list[str]:
        names = {key.split("/")[1] for key in self.metrics if key.startswith(("reward/", "error_rate/"))}
        names -= {"mean", "errors"}
        for summary in self.summaries.values():
            names.update(summary["domains"])
        return sorted(names)


def _read_summaries(folder: Path) -> dict[int, Record]:
    summaries = {}
    for step, path in by_step(folder / "eval").items():
        summary = _document(path / "summary.json", "domains")
        if summary:
            summaries[step] = summary
    return summaries


def _read_metrics(folder: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(Series)
    for _, record in _records(folder / "metrics.jsonl", "step"):
        for key, value in record.items():
            if isinstance(value, int | float):
                metrics[key].steps.append(int(record["step"]))
                metrics[key].values.append(value)
    return dict(metrics)
