"""`earlier/`: where a folder's records go when new ones take their place, so that none is ever deleted."""

import itertools
import json
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from vlrl.errors import UserError
from vlrl.runs.checkpoint import by_step
from vlrl.runs.status import STATUS_FILE
from vlrl.system.atomic import write_file

log = logging.getLogger("vlrl")
_RECORDS = (
    "metrics.jsonl",
    "rollouts",
    "eval",
    "images",
    "report.html",
    "suspect-labels.csv",
    "tensorboard",
    STATUS_FILE,
)


def metric_lines(folder: Path) -> list[tuple[int, str]]:
    """Each line of metrics.jsonl with its step. A kill or a full disk may have cut the last one short."""
    path = folder / "metrics.jsonl"
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [(int(json.loads(line)["step"]), line) for line in whole if line.strip()]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} has a damaged line; mend or remove it ({error})") from error


def set_all_aside(folder: Path) -> None:
    """Move all records away before a run or an evaluation starts over. `vlrl report` can open their new folder."""
    if not (folder / "metrics.jsonl").exists() and not by_step(folder / "eval"):
        return
    aside = _new_place(folder)
    for name in ("run.json", "config.yaml"):
        if (folder / name).exists():
            shutil.copy(folder / name, aside)
    _move((folder / name for name in _RECORDS), folder, aside)
    log.warning("starting over in %s; its earlier records are now in %s", folder, aside)


def set_later_steps_aside(folder: Path, step: int) -> None:
    """Move away the records of the steps after `step`, before a run takes those steps again."""
    lines = metric_lines(folder)
    later_lines = [line for number, line in lines if number > step]
    by_number = [*by_step(folder / "rollouts", ".jsonl").items(), *by_step(folder / "eval").items()]
    later_paths = [path for number, path in by_number if number > step]
    if later_lines or later_paths:
        aside = _new_place(folder)
        write_file(aside / "metrics.jsonl", _joined(later_lines))
        _move(later_paths, folder, aside)
        log.info("the steps after %d will be taken again; their earlier records are now in %s", step, aside)
    if (folder / "metrics.jsonl").exists():
        write_file(folder / "metrics.jsonl", _joined(line for number, line in lines if number <= step))


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _new_place(folder: Path) -> Path:
    places = (folder / "earlier" / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    return place


def _move(paths: Iterable[Path], folder: Path, aside: Path) -> None:
    for path in paths:
        if path.exists():
            target = aside / path.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
