"""`vlrl export`: a checkpoint's or a finished run's model, as a folder of its own."""

import shutil
from pathlib import Path

from vlrl.errors import UserError
from vlrl.runs.final_model import require_latest_model
from vlrl.runs.migrations import read_versioned
from vlrl.system.atomic import filled_folder


def export(checkpoint: Path, target: Path, adapter: bool) -> None:
    """Copy out the model, or the LoRA adapter, of a checkpoint or a finished run."""
    description = "run.json" if (checkpoint / "run.json").exists() else "state.json"
    read_versioned(checkpoint / description)  # This refuses any other folder, and the format of a later release.
    if not (checkpoint / "model").is_dir():
        raise UserError(f"{checkpoint} has no model/; if it is an unfinished run, give one of its checkpoints/step-N")
    require_latest_model(checkpoint)
    source = checkpoint / ("adapter" if adapter else "model")
    if not source.is_dir():
        raise UserError(f"{checkpoint} has no adapter/; it was not trained with LoRA")
    if target.exists() and not _is_empty_folder(target):
        raise UserError(f"{target} exists and is not empty; export to a new folder")
    # Without its config, nothing takes a half-filled folder for a model.
    with filled_folder(target.resolve(), last="adapter_config.json" if adapter else "config.json") as partial:
        shutil.copytree(source, partial, dirs_exist_ok=True)


def _is_empty_folder(path: Path) -> bool:
    """A volume that was just mounted counts as empty."""
    return path.is_dir() and all(entry.name == "lost+found" for entry in path.iterdir())
