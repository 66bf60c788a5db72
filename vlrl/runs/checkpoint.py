"""Checkpoints: `model/` as Hugging Face safetensors, `state.json`, and the backend's own `optimizer/`."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vlrl.config import Config
from vlrl.errors import RunError, UserError
from vlrl.protocols import WorkerGroup
from vlrl.runs.migrations import FORMAT_VERSION, read_versioned
from vlrl.runs.model_card import CARD_FILE, ModelCard
from vlrl.runs.settings import Settings
from vlrl.system.atomic import new_folder, remove_folder, write_file

BEST_NAME = "best"
PROGRESS_FILE = "vlrl.json"  # A trained model's folder has it, for rewards that depend on the training progress.


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """A folder's `step-N` entries, in order. A user's copy, such as `step-000100.best`, is not one of them."""
    paths = {}
    for path in folder.glob("step-*"):
        match = re.fullmatch(rf"step-(\d{{6,}}){re.escape(suffix)}", path.name)
        if match:
            paths[int(match[1])] = path
    return dict(sorted(paths.items()))


@dataclass(frozen=True)
class Checkpoint:
    """A saved step, as its `state.json` describes it."""

    folder: Path
    step: int
    settings: Settings
    run_id: str
    score: dict[str, Any]
    """For the best checkpoint, its `metric`, its `value` and the evaluation's `settings`. Otherwise it is empty."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        state = read_versioned(folder / "state.json")
        return cls(folder.absolute(), state["step"], state["settings"], state["run_id"], state.get("score", {}))


def checkpoints_folder(config: Config) -> Path:
    return Path(config.checkpoint.dir or Path(config.output_dir) / "checkpoints").expanduser().absolute()


def check_free_space(config: Config, output: Path, weight_count: int, bytes_per_weight: int) -> None:
    """An old checkpoint goes only when the new one is whole, so `keep` + 1 must fit, and then the final model."""
    folder = checkpoints_folder(config)
    model_bytes = weight_count * bytes_per_weight
    checkpoint_bytes = model_bytes
    if config.checkpoint.optimizer and not config.model.lora:
        checkpoint_bytes += 12 * weight_count  # Each weight has two moments and its exact value, in float32.
    count = _checkpoints_to_come(config)
    needed_by_disk = {output: model_bytes}
    if count:
        disk = output if folder.stat().st_dev == output.stat().st_dev else folder
        needed_by_disk[disk] = needed_by_disk.get(disk, 0) + count * checkpoint_bytes
    for disk, needed_bytes in needed_by_disk.items():
        free_bytes = shutil.disk_usage(disk).free
        if free_bytes < needed_bytes:
            raise UserError(
                f"{disk} has {free_bytes / 1e9:.3g} GB free, and this run needs {needed_bytes / 1e9:.3g} GB ({count} "
                f"checkpoints x {checkpoint_bytes / 1e9:.3g} GB, and the final model). Free some space, lower "
                "checkpoint.keep, set checkpoint.optimizer: false, or point checkpoint.dir elsewhere"
            )


def _checkpoints_to_come(config: Config) -> int:
    """How many more checkpoints than now the disk must hold at once."""
    saving = config.checkpoint
    folder = checkpoints_folder(config)
    count = 0
    if saving.every_steps != 0:
        count = max(1, saving.keep + 1 - len(by_step(folder)))
    if saving.keep_best:
        count = max(count, 1)  # The old best, too, goes only when the new one is whole.
        if not (folder / BEST_NAME).exists():
            count += 1
    return count


class Saveable(Protocol):
    """What a checkpoint needs of the training backend."""

    def save_weights(self, folder: Path) -> None: ...

    def save_adapter(self, folder: Path) -> None: ...

    def save_optimizer(self, folder: Path) -> None: ...


class Saver:
    """Writes a run's checkpoints and its final model, and removes old checkpoints."""

    def __init__(
        self,
        config: Config,
        policy: WorkerGroup[Saveable],
        model_files: Mapping[str, bytes],
        card: ModelCard,
        run_id: str,
        settings: Settings,
        total_steps: int,
    ) -> None:
        """`model_files` is all of a model folder but the weights, by path within it."""
        self._config = config
        self._policy = policy
        self._model_files = model_files
        self._card = card
        self._state = {"format_version": FORMAT_VERSION, "run_id": run_id, "settings": settings}
        self._total_steps = total_steps

    def checkpoint(self, step: int) -> Path | None:
        """Save the state after `step`, unless it is saved or checkpoints are off. Returns the checkpoint."""
        saving = self._config.checkpoint
        folder = checkpoints_folder(self._config)
        if saving.every_steps == 0 or not step:
            return None
        target = folder / step_name(step)
        if not target.exists():
            self._save(target, step, {})
        for old in list(by_step(folder).values())[: -saving.keep]:
            remove_folder(old)
        return target

    def best(self, step: int, score: dict[str, Any]) -> None:
        self._save(checkpoints_folder(self._config) / BEST_NAME, step, {"score": score})

    def _save(self, target: Path, step: int, more_state: dict[str, Any]) -> None:
        try:
            with new_folder(target) as partial:
                self.model(partial, step)
                if self._config.checkpoint.optimizer:
                    self._policy.call(Saveable.save_optimizer, partial / "optimizer")
                (partial / "state.json").write_text(json.dumps({"step": step} | more_state | self._state, indent=1))
        except OSError as error:
            raise RunError(f"could not save {target}, and earlier checkpoints are intact: {error}") from error

    def model(self, parent: Path, step: int) -> None:
        if self._config.model.lora:
            with new_folder(parent / "adapter") as partial:
                self._policy.call(Saveable.save_adapter, partial)
        with new_folder(parent / "model") as partial:
            self._policy.call(Saveable.save_weights, partial)
            for name, content in self._model_files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            (partial / CARD_FILE).write_text(self._card.text(step, None), "utf-8")
            (partial / PROGRESS_FILE).write_text(json.dumps({"step": step, "progress": step / self._total_steps}))

    def add_scores(self, output: Path, step: int, summary: Mapping[str, Any] | None) -> None:
        """A model is saved before it is evaluated, so its card gets its scores afterwards."""
        checkpoints = checkpoints_folder(self._config)
        for parent in (output, checkpoints / step_name(step), checkpoints / BEST_NAME):
            progress = parent / "model" / PROGRESS_FILE
            if progress.exists() and json.loads(progress.read_text())["step"] == step:
                write_file(parent / "model" / CARD_FILE, self._card.text(step, summary))
