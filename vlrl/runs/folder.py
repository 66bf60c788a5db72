"""Claiming a run's folder: one process at a time, never over another run, and back to its last checkpoint."""

import itertools
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vlrl.atomic import remove_folder, remove_leftovers, write_file
from vlrl.config import Config, dump_config
from vlrl.errors import UserError
from vlrl.runs.checkpoint import FORMAT_VERSION, Checkpoint, by_step, checkpoints_folder, read_versioned
from vlrl.runs.settings import Settings, differences

log = logging.getLogger("vlrl")
_EVALUATION_ENTRIES = ("config.yaml", "eval", "images", "report.html")
_ENTRIES = (*_EVALUATION_ENTRIES, "metrics.jsonl", "rollouts", "model", "adapter")


def output_folder(config: Config) -> Path:
    return Path(config.output_dir).expanduser().absolute()


@contextmanager
def _locked(*folders: Path) -> Iterator[None]:
    """The system drops these locks when the process ends, however it ends."""
    with ExitStack() as stack:
        for folder in dict.fromkeys(folder.resolve() for folder in folders):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", blocking=False))
            except Timeout:
                raise UserError(f"{folder} is in use by another vlrl process; choose another output_dir") from None
            except OSError as error:
                raise UserError(f"cannot write to {folder}: {error.strerror}") from None
            remove_leftovers(folder)
        yield


def _owner(folder: Path) -> dict | None:
    if (folder / "run.json").exists():
        return read_versioned(folder / "run.json")
    if taken := [name for name in _ENTRIES if (folder / name).exists()]:
        raise UserError(f"output_dir {folder} holds {taken[0]}, which a run would overwrite; choose another folder")
    return None


def _mark(folder: Path, config: Config, kind: str, settings: Settings) -> None:
    write_file(folder / "run.json", json.dumps({"format_version": FORMAT_VERSION, "kind": kind, "settings": settings}))
    write_file(folder / "config.yaml", dump_config(config))


@contextmanager
def evaluation_folder(config: Config) -> Iterator[Path]:
    folder = output_folder(config)
    with _locked(folder):
        owner = _owner(folder)
        if owner and owner["kind"] == "train":
            raise UserError(f"output_dir {folder} holds a training run; give another, as in output_dir={folder}-eval")
        if by_step(folder / "eval"):
            aside = next(path for n in itertools.count(1) if not (path := folder / "earlier" / str(n)).exists())
            aside.mkdir(parents=True)
            for name in _EVALUATION_ENTRIES:
                if (folder / name).exists():
                    (folder / name).rename(aside / name)
            log.info("moved the earlier evaluation in this folder to %s", aside)
        _mark(folder, config, "eval", {})
        yield folder


@contextmanager
def training_folder(config: Config, settings: Settings, total_steps: int) -> Iterator[tuple[Path, Checkpoint | None]]:
    """Yields the folder, and the checkpoint to continue from."""
    folder = output_folder(config)
    with _locked(folder, *([] if config.checkpoint.every_steps == 0 else [checkpoints_folder(config)])):
        start = _starting_point(config, folder, settings)
        if start and start.step > total_steps:
            raise UserError(f"{start.folder} is at step {start.step}, past train.steps ({total_steps})")
        if start:
            log.info("resuming from %s", start.folder)
        if start and not (start.folder / "optimizer").exists():
            log.warning("that checkpoint has no optimizer state, so Adam starts anew")
        _mark(folder, config, "train", settings)
        _rewind(folder, start.step if start else None)
        yield folder, start


def _starting_point(config: Config, folder: Path, settings: Settings) -> Checkpoint | None:
    resume, owner = config.checkpoint.resume, _owner(folder)
    if owner and owner["kind"] != "train":
        raise UserError(f"output_dir {folder} holds an evaluation; choose another folder")
    saved = list(by_step(checkpoints_folder(config)).values())
    latest = Checkpoint.open(saved[-1]) if saved else None
    metrics = folder / "metrics.jsonl"
    # A run that failed before its first step left nothing worth keeping.
    earlier = latest.settings if latest else owner["settings"] if owner and metrics.exists() else None
    if earlier is not None:
        if resume == "never":
            raise UserError(f"{folder} holds a run; choose another output_dir, or set checkpoint.resume: auto")
        if changed := differences(earlier, settings):
            raise UserError(
                "\n".join([f"{latest.folder if latest else folder} belongs to a run with other settings:", *changed])
                + "\nRestore them to resume it, or choose another output_dir"
            )
        if not latest and (folder / "model").exists():
            raise UserError(f"{folder} holds a finished run with no checkpoint; choose another output_dir")
    if resume in ("auto", "never"):
        return latest
    named = Checkpoint.open(Path(resume).expanduser())
    if changed := differences(named.settings, settings, only_fixed=True):
        raise UserError("\n".join([f"checkpoint.resume: these settings change the meaning of {resume}:", *changed]))
    if latest and latest.step > named.step and latest.folder.parent.samefile(named.folder.parent):
        raise UserError(f"going back to {resume} would overwrite later steps; continue it in another output_dir")
    # A branch that has saved a checkpoint of its own goes on from that one.
    return latest or named


def _rewind(folder: Path, step: int | None) -> None:
    """Drop the records of steps that are about to be taken again. With no step, the run starts over."""
    last = -1 if step is None else step
    metrics = folder / "metrics.jsonl"
    if metrics.exists():
        whole = metrics.read_text().split("\n")[:-1]  # a kill may have cut the last line short
        write_file(metrics, "".join(f"{line}\n" for line in whole if json.loads(line)["step"] <= last))
    for number, path in by_step(folder / "rollouts").items():
        if number > last:
            path.unlink()
    for number, path in by_step(folder / "eval").items():
        if number > last:
            remove_folder(path)
    for name in ("eval", "rollouts"):
        remove_leftovers(folder / name)
    if step is None:
        remove_folder(folder / "images")
