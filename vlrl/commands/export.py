"""`vlrl export`: a checkpoint's or a finished run's model, as a folder of its own."""

import shutil
from pathlib import Path

from vlrl.errors import UserError
from vlrl.runs.final_model import require_latest_model
from vlrl.runs.migrations import read_versioned
from vlrl.system.atomic import filled_folder


def export(checkpoint: Path, target: Path, adapter: bool) -> None:
    """Copy out the model, or the LoRA adapter, of a checkpoint or a finished run."""
    read_versioned(checkpoint / ("run.json" if (checkpoint / "run.json").exists() else "state.json"))
    if not (checkpoint / "model").is_dir():
        raise UserError(f"{checkpoint} has no model/; if it is an unfinished run, give one of its checkpoints/step-N")
    require_latest_model(checkpoint)
    source = checkpoint / ("adapter" if adapter else "model")
    if not source.is_dir():
        raise UserError(f"{checkpoint} has no adapter/; it was not trained with LoRA")
    if target.exists() and (not target.is_dir() or any(path.name != "lost+found" for path in target.iterdir())):
        raise UserError(f"{target} exists and is not empty; export to a new folder")
    # Without its config, nothing takes a half-filled folder for a model.
    with filled_folder(target.resolve(), last="adapter_config.json" if adapter else "config.json") as partial:
        shutil.copytree(source, partial, dirs_exist_ok=True)
