"""TensorBoard and Weights & Biases. A tracker that fails is dropped, with one warning."""

import logging
import math
import secrets
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from vlrl.config import Config
from vlrl.config.files import public_values
from vlrl.config.sections.records import WandbConfig
from vlrl.evaluation.summaries import evaluation_numbers
from vlrl.system.atomic import write_file

log = logging.getLogger("vlrl")
Completions = Sequence[Mapping[str, Any]]  # These are the lines of a file in rollouts/.

WANDB_TABLE_SECONDS = 30  # Each table is an artifact, which is too costly to send at every short step.
_WANDB_FINISH_SECONDS = 300
_COLUMNS = ("domain", "tag", "file", "row", "group", "prompt", "response", "reward", "advantage", "error")


class Tracker(Protocol):
    """Somewhere to log metrics and samples."""

    def log(self, step: int, numbers: Mapping[str, float], completions: Completions) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Writes in the caller's thread, so that a step is on disk before its checkpoint and errors are raised here."""

    def __init__(self, folder: Path, finished_steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._event = Event
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.vlrl").open("wb"))
        self._write(file_version="brain.Event:2")
        # TensorBoard drops what earlier files hold from this step on.
        self._write(step=finished_steps + 1 if finished_steps else 0, session_log={"status": "START"})

    def log(self, step: int, numbers: Mapping[str, float], completions: Completions) -> None:
        values: list[dict[str, Any]] = [{"tag": _utf8(key), "simple_value": value} for key, value in numbers.items()]
        if completions:
            tensor = {"dtype": "DT_STRING", "string_val": [_markdown(completions).encode(errors="replace")]}
            metadata = {"plugin_data": {"plugin_name": "text"}}
            values.append({"tag": "completions", "tensor": tensor, "metadata": metadata})
        self._write(step=step, summary={"value": values})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


def _utf8(value: Any) -> Any:
    """Trackers refuse the lone surrogates that data and file names may hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _markdown(completions: Completions) -> str:
    """One indented block, which Markdown shows as it is."""
    parts = []
    for line in completions:
        if line["sample"] == 0:
            parts.append("=== {domain}: {file} row {row}\n{prompt}".format_map(line))
        advantage = "none" if line["advantage"] is None else f"{line['advantage']:+.3f}"
        error = f", error: {line['error']}" if line["error"] else ""
        parts.append(f"--- reward {line['reward']:.3f}, advantage {advantage}{error}\n{line['response']}")
    return textwrap.indent("\n\n".join(parts), "    ", lambda _: True)


class Wandb:
    """Logs to Weights & Biases."""

    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        import wandb

        target = config.tracking.wandb if isinstance(config.tracking.wandb, WandbConfig) else WandbConfig()
        public = public_values(config)
        settings: dict[str, Any] = {"console": "off", "quiet": True, "login_timeout": 60}
        if "finish_timeout" in wandb.Settings.model_fields:  # Older clients wait for a lost network for ever.
            settings["finish_timeout"] = _WANDB_FINISH_SECONDS
        self._run = wandb.init(
            project=target.project,
            entity=target.entity,
            name=public["name"],
            id=run_id,
            resume="allow",
            reinit="create_new",  # This leaves alone a run of the program that called vlrl.
            dir=folder,
            config=public,
            settings=wandb.Settings(**settings),
        )
        # W&B's own step cannot go back, as a resumed run does.
        self._run.define_metric("*", step_metric="step")
        self._table = wandb.Table
        self._table_due = -math.inf
        self._unsent: tuple[int, Completions] | None = None

    def log(self, step: int, numbers: Mapping[str, float], completions: Completions) -> None:
        self._run.log({"step": step, **{_utf8(key): value for key, value in numbers.items()}})
        if completions:
            self._unsent = step, completions
            if time.monotonic() >= self._table_due:
                self._send_table()

    def close(self, failed: bool) -> None:
        try:
            self._send_table()
        finally:
            self._run.finish(exit_code=1 if failed else 0)

    def _send_table(self) -> None:
        if self._unsent:
            step, completions = self._unsent
            self._unsent = None
            rows = [[step, *(_utf8(line[column]) for column in _COLUMNS)] for line in completions]
            self._run.log({"step": step, "completions": self._table(columns=["step", *_COLUMNS], data=rows)})
            self._table_due = time.monotonic() + WANDB_TABLE_SECONDS


class Trackers:
    """The trackers that the config turns on, as one."""

    def __init__(self, config: Config, folder: Path, finished_steps: int) -> None:
        self._config = config
        self._folder = folder
        self._finished_steps = finished_steps
        self._open: dict[str, Tracker] = {}

    def open(self) -> None:
        wanted: dict[str, Callable[[], Tracker]] = {}
        if self._config.tracking.tensorboard:
            wanted["TensorBoard"] = lambda: TensorBoard(self._tensorboard_folder(), self._finished_steps)
        if self._config.tracking.wandb:
            wanted["Weights & Biases"] = lambda: Wandb(self._config, self._folder, self._run_id)
        for name, start in wanted.items():
            with self._guarded(name), redirect_stdout(sys.stderr):  # W&B may print a login prompt.
                self._open[name] = start()

    def step(self, metrics: Mapping[str, float], completions: Completions) -> None:
        self._log(int(metrics["step"]), {key: value for key, value in metrics.items() if key != "step"}, completions)

    def evaluation(self, step: int, summary: Mapping[str, Any]) -> None:
        self._log(step, evaluation_numbers(summary), ())

    def close(self, failed: bool) -> None:
        for name in list(self._open):
            with self._guarded(name), redirect_stdout(sys.stderr):
                self._open.pop(name).close(failed)

    def _log(self, step: int, values: Mapping[str, float], completions: Completions) -> None:
        numbers = {key: value for key, value in values.items() if math.isfinite(value)}
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.log(step, numbers, completions)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("%s failed, and the run goes on without it: %s: %s", name, type(error).__name__, error)
            tracker = self._open.pop(name, None)
            if tracker:
                with suppress(Exception):
                    tracker.close(failed=True)

    def _tensorboard_folder(self) -> Path:
        shared = self._config.tracking.tensorboard
        if isinstance(shared, str):
            # TensorBoard takes the files of one folder for one run, so an evaluation would hide a training's curves.
            return Path(shared).expanduser() / f"{self._folder.name}-{self._run_id}"
        return self._folder / "tensorboard"

    @cached_property
    def _run_id(self) -> str:
        """A resumed run keeps its id, and one that starts over gets a new one."""
        path = self._folder / "tracking-id"
        if not (self._finished_steps and path.exists()):
            write_file(path, secrets.token_hex(4))
        return path.read_text().strip()
