"""The quick start: toy scenes, a tiny Qwen2.5-VL that `sft` teaches only the answer format, and then `train`."""

import json
import logging
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import vlrl
from vlrl.config import load_config
from vlrl.errors import UserError, require_extra
from vlrl.evaluation.run_summary import run_summary
from vlrl.runs.checkpoint import PROGRESS_FILE
from vlrl.system.atomic import remove_folder, write_file

if TYPE_CHECKING:
    from vlrl.demo.task import Task

log = logging.getLogger("vlrl")
_WARM_START_STEPS = 200
_CONFIG_START = """\
name: demo
seed: {seed}
output_dir: {run}
model:
  path: {model}
  dtype: float32
  freeze_vision: {freeze_vision}
data:
  train: {train}
  eval: {test}
"""


def prepare(folder: Path, seed: int, task_name: str = "shapes") -> Path:
    """Write the data, the model and, last, the config, unless an earlier call did. Returns the config's path."""
    folder = folder.expanduser().absolute()
    config_path = folder / "config.yaml"
    command = "vlrl demo" if task_name == "shapes" else f"vlrl demo --task {task_name}"
    header = f"# The quick start, written by `{command}`.\n"
    if config_path.exists() and config_path.read_text(errors="replace").startswith(header):
        return config_path
    if config_path.exists():
        raise UserError(f"{config_path} is not the demo's, or is another task's; give vlrl demo another folder")
    if task_name == "video":
        require_extra("av", "video", command)
    from vlrl.demo.maze import MAZE
    from vlrl.demo.motion import VIDEO
    from vlrl.demo.scenes import SHAPES
    from vlrl.demo.stripes import ZOOM

    log.info("drawing scenes and building a tiny Qwen2.5-VL in %s", folder)
    task = {"shapes": SHAPES, "zoom": ZOOM, "maze": MAZE, "video": VIDEO}[task_name]
    folder.mkdir(parents=True, exist_ok=True)
    sources = task.write_data(folder, seed)
    _write_model(folder / "tiny-model", task, seed)
    values = {"run": folder / "run", "model": folder / "tiny-model", "freeze_vision": task.freeze_vision, **sources}
    quoted = {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in values.items()}
    write_file(config_path, header + _CONFIG_START.format(seed=seed, **quoted) + task.settings)
    return config_path


def _write_model(target: Path, task: "Task", seed: int) -> None:
    """A random model, taught how an answer is written and nothing about what the answer is."""
    from vlrl.demo.model import write_tiny_model
    from vlrl.demo.task import write_examples

    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".warm-start-") as scratch_name:
        scratch = Path(scratch_name)
        chance = random.Random(f"format {seed}")
        write_tiny_model(scratch / "untrained", task.words, seed)
        batches = [task.demonstrate(chance) for _ in range(_WARM_START_STEPS // 4)]
        examples = [example for batch in batches for example in batch]
        files = {example.tag: scratch / f"{example.tag}.parquet" for example in examples}
        for tag, path in files.items():
            write_examples(path, [example for example in examples if example.tag == tag])
        schedule = {"steps": _WARM_START_STEPS, "schedule": "cosine", "warmup_steps": 10}
        run = vlrl.sft(
            {
                "seed": seed,
                "output_dir": scratch / "run",
                "model": {"path": scratch / "untrained", "dtype": "float32", "freeze_vision": True},
                "data": {"train": list(files.values()), "workers": 1, "cache_dir": scratch, **task.warm_start_data},
                "rollout": {"prompts_per_step": len(batches[0])},
                "train": {**schedule, "learning_rate": 4e-3, "betas": [0.9, 0.99], "compile": False},
                "placement": {"device": "cpu"},
                "checkpoint": {"every_steps": 0},
                "tracking": {"tensorboard": False, "rollout_groups_per_step": 0},
            }
        )
        (run / "model" / PROGRESS_FILE).unlink()  # It is the starting point of the run to come.
        remove_folder(target)
        (run / "model").rename(target)


def run_demo(folder: Path, overrides: Sequence[str], task_name: str = "shapes") -> None:
    # The scenes and the model take the seed too.
    outline = {"model": {"path": "later"}, "domains": {"later": {"rewards": ["format"]}}}
    seed = load_config(outline, [override for override in overrides if override.startswith("seed=")]).seed
    print(run_summary(vlrl.train(prepare(folder, seed, task_name), overrides)))
