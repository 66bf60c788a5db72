"""Whether a run's `model/` is still its latest model."""

import json
from pathlib import Path

from vlrl.errors import UserError
from vlrl.runs.checkpoint import PROGRESS_FILE, by_step
from vlrl.runs.earlier import metric_lines
from vlrl.runs.migrations import read_versioned


def require_latest_model(path: Path) -> None:
    """If `path` is a run, or its `model/` or `adapter/`, refuse it once the run has trained past that model.

    That happens when a finished run is made longer, and has not finished again.
    """
    path = path.expanduser().absolute()
    run = path.parent if path.name in ("model", "adapter") else path
    progress_path = run / "model" / PROGRESS_FILE
    if not (run / "run.json").exists() or not progress_path.exists():
        return
    model_step = json.loads(progress_path.read_text())["step"]
    reached = max((step for step, _ in metric_lines(run)), default=0)
    if reached <= model_step:
        return
    places = [run / "checkpoints", *map(Path, read_versioned(run / "run.json").get("checkpoint_dirs", []))]
    checkpoints: dict[int, Path] = {}
    for place in places:
        checkpoints |= by_step(place)
    latest = f", or give its latest checkpoint, {checkpoints[max(checkpoints)]}" if checkpoints else ""
    raise UserError(
        f"{run} has not finished: it has reached step {reached}, and its model/ is still that of step {model_step}. "
        f"Finish the run{latest}. To use the old model all the same, copy model/ to another folder"
    )
