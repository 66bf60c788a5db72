"""Telling a run that was copied from one that was moved.

A copy has its original's id. So a checkpoint folder outside a run's folder notes which run folder it serves, and goes
on serving that one for as long as it holds the run.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vlrl.config.files import read_yaml
from vlrl.errors import UserError
from vlrl.system.atomic import write_file

OWNER_FILE = ".run-folder"


def original_of(place: Path, folder: Path, run_id: str) -> Path | None:
    """If this run's folder is a copy, the original folder that the checkpoints in `place` belong to."""
    place = place.resolve()
    folder = folder.resolve()
    if place.is_relative_to(folder) or not any(place.glob("*/state.json")):
        return None
    if (place / OWNER_FILE).is_file():
        candidates = [Path(os.fsdecode((place / OWNER_FILE).read_bytes()))]
    else:  # An earlier release saved these checkpoints, and left no mark.
        candidates = list(place.parents)
        with suppress(UserError):
            candidates.append(Path(str(read_yaml(folder / "config.yaml").get("output_dir"))).expanduser())
    return next((other for other in candidates if other.resolve() != folder and _run_id(other) == run_id), None)


def claim(places: Iterable[Path], folder: Path, run_id: str) -> None:
    """Mark the run's outside checkpoint folders as belonging to `folder`, unless another copy has them."""
    for place in places:
        outside = place.is_dir() and not place.resolve().is_relative_to(folder.resolve())
        if outside and all(_run_id_in(state, "run_id") == run_id for state in place.glob("step-*/state.json")):
            with suppress(OSError):  # An earlier folder may be read-only by now.
                owner = original_of(place, folder, run_id) or folder
                write_file(place / OWNER_FILE, os.fsencode(owner.resolve()))


def _run_id(folder: Path) -> str | None:
    return _run_id_in(folder / "run.json", "id")


def _run_id_in(path: Path, key: str) -> str | None:
    try:
        return json.loads(path.read_text())[key]
    except (OSError, ValueError, LookupError, TypeError):
        return None
