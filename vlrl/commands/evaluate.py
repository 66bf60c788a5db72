"""`vlrl eval`, and the evaluations within a training run."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlrl.build import Plan, start_generator
from vlrl.commands.common import usable_data
from vlrl.config import Config
from vlrl.data import Dataset
from vlrl.errors import UserError
from vlrl.evaluation.summaries import format_score
from vlrl.models.files import read_json
from vlrl.monitoring.records import Records
from vlrl.processing.spec import ModelSpec
from vlrl.rollout.collector import Collector, sampling_for_eval
from vlrl.runs.checkpoint import PROGRESS_FILE, Checkpoint
from vlrl.runs.final_model import require_latest_model
from vlrl.runs.folder import evaluation_folder
from vlrl.system.progress import progress as progress_bar

log = logging.getLogger("vlrl")


def evaluate(config: Config) -> dict[str, Any]:
    if not config.data.evaluates:
        raise UserError("data.eval: list at least one file to evaluate on")
    if (Path(config.model.path) / "state.json").exists():
        Checkpoint.open(Path(config.model.path))  # refuses a format from a later release
    require_latest_model(Path(config.model.path))
    plan = Plan.make(config, trains=False)
    plan.require_devices()
    with usable_data(config, plan.prompt_format, ["eval"]) as data:
        model = plan.model()
        trained = read_json(model.folder / PROGRESS_FILE)
        progress = trained.get("progress", 0.0)
        total_steps = round(trained.get("step", 0) / progress) if progress else 1
        with (
            evaluation_folder(config) as folder,
            start_generator(plan, model, folder, total_steps) as collector,
            Records(config, folder) as records,
        ):
            return evaluate_rows(plan, model, collector, data.dataset("eval"), records, 0, progress)


def evaluate_rows(
    plan: Plan, model: ModelSpec, collector: Collector, rows: Dataset, records: Records, step: int, progress: float
) -> dict[str, Any]:
    config, pixels = plan.config, plan.prompt_format.pixels
    sampling = sampling_for_eval(config)
    settings = {
        "model": config.model.path,
        "step": step,
        "dtype": model.dtype_name,
        "engine": config.rollout.engine,
        "seed": config.seed,
        **asdict(sampling),
        "min_pixels": pixels and pixels.min_pixels,
        "max_pixels": pixels and pixels.max_pixels,
        "max_prompt_tokens": config.data.max_prompt_tokens,
        "rows_fingerprint": rows.fingerprint,
    }
    for name, domain in config.domains.items():
        limits = domain.model_dump(include={"min_pixels", "max_pixels", "max_completion_tokens"}, exclude_none=True)
        settings |= {f"domains.{name}.{key}": value for key, value in limits.items()}
    if stored := records.stored_evaluation(step):
        if any(stored["settings"].get(key) != settings[key] for key in ("rows_fingerprint", *asdict(sampling))):
            log.warning("step %d keeps its evaluation, made on other rows or sampling; vlrl eval makes a new one", step)
        return stored
    # Enough to keep the engines busy, and no more images than a step of training holds.
    groups = collector.evaluate(rows.batches(max(64, config.rollout.prompts_per_step)), progress)
    shown = progress_bar("eval", len(rows), "row", groups, leave=False)
    summary = records.evaluation(step, shown, settings, rows.skipped_rows)
    rewards = ", ".join(f"{name} {format_score(entry['reward'])}" for name, entry in summary["domains"].items())
    log.info("held-out reward at step %d: %s", step, rewards)
    return summary
