"""`vlrl eval --models`: each model into a folder of its own, on data that is checked once."""

import gc
import glob
import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vlrl.commands.common import usable_data
from vlrl.commands.evaluate import evaluate_model, plan_evaluation
from vlrl.config import Config
from vlrl.data import Dataset
from vlrl.errors import UserError
from vlrl.evaluation.scores import distinct_endings
from vlrl.runs.folder import models_folder, output_folder

log = logging.getLogger("vlrl")
_SAYS_NOTHING = ("model", "checkpoints")  # Every run has these in its paths, so they are no part of a model's name.


def evaluate_models(config: Config, patterns: Sequence[str]) -> Path:
    """Returns `output_dir`. A model that it already holds, from the same data and settings, is not evaluated again."""
    paths = list(dict.fromkeys(path for pattern in patterns for path in _expanded(pattern)))
    names = _folder_names(paths)
    # Every model is planned, and its data checked, before the first is loaded: a typo should not cost an hour.
    plans = [plan_evaluation(_config_for(config, path, name)) for path, name in zip(paths, names, strict=True)]
    with ExitStack() as stack:
        # Models with the same tokenizer, template and image size share their rows.
        rows_by_format: dict[str, Dataset] = {}
        for plan in plans:
            if plan.prompt_format.fingerprint not in rows_by_format:
                data = stack.enter_context(usable_data(config, plan.prompt_format, ["eval"]))
                rows_by_format[plan.prompt_format.fingerprint] = data.dataset("eval")
        folder = stack.enter_context(models_folder(config, names))
        for number, plan in enumerate(plans, 1):
            log.info("model %d of %d: %s", number, len(plans), plan.config.model.path)
            evaluate_model(plan, rows_by_format[plan.prompt_format.fingerprint], keeps_finished=True)
            gc.collect()  # The model's weights may still hold the GPU.
    return folder


def _expanded(pattern: str) -> list[str]:
    expanded = os.path.expanduser(pattern)
    if os.path.exists(expanded):
        return [os.path.normpath(expanded)]
    if glob.escape(expanded) == expanded:
        return [pattern]  # It is a name on the hub, or behind an endpoint.
    folders = [os.path.normpath(path) for path in glob.glob(expanded) if os.path.isdir(path)]
    if not folders:
        raise UserError(f"--models: no folder matches {pattern}")
    return sorted(folders, key=_in_number_order)


def _in_number_order(path: str) -> list[str]:
    """A key for sorting, by which checkpoint-50 comes before checkpoint-100."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _folder_names(paths: Sequence[str]) -> list[str]:
    """Short names that tell the models apart, such as `Qwen2.5-VL-3B-Instruct` and `run-step-000100`."""
    named = []
    for path in paths:
        parts = Path(path).absolute().parts[1:] if os.path.exists(path) else tuple(path.split("/"))
        telling = [part for part in parts if part not in _SAYS_NOTHING] or list(parts)
        is_inside_a_run = len(telling) > 1 and re.fullmatch(r"step-\d+.*|best.*|adapter", telling[-1])
        if is_inside_a_run:
            telling[-2:] = ["-".join(telling[-2:])]
        named.append(os.sep.join(telling))
    names = [re.sub(r"[^\w.+-]+", "-", ending).strip(".-")[-120:] for ending in distinct_endings(named)]
    for index, name in enumerate(names):
        if not name or name in names[:index]:
            names[index] = f"{name or 'model'}-{index + 1}"
    return names


def _config_for(config: Config, path: str, name: str) -> Config:
    revision = config.model.revision if path == config.model.path else None  # It pins only the config's own model.
    model = config.model.model_copy(update={"path": path, "revision": revision})
    own = config.model_copy(update={"model": model, "name": name, "output_dir": str(output_folder(config) / name)})
    # These three no longer come from the environment, even if the config's own did.
    replaced = (("model", "path"), ("name",), ("output_dir",))
    own._from_environment = {key: text for key, text in config._from_environment.items() if key not in replaced}
    return own
