"""`vlrl eval`, and the evaluations within a training run."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vlrl.build import Plan, start_generator
from vlrl.commands.common import usable_data
from vlrl.config import Config
from vlrl.data import Dataset
from vlrl.errors import UserError, counted
from vlrl.evaluation.blind import blinded_batches, choose_donors
from vlrl.evaluation.held_out_loss import SummedLoss, held_out_loss
from vlrl.evaluation.identity import evaluation_identity
from vlrl.evaluation.journal import Journal
from vlrl.evaluation.summaries import format_score
from vlrl.models.adapters import has_adapter
from vlrl.models.files import read_json
from vlrl.monitoring.records import Records
from vlrl.processing.spec import ModelSpec
from vlrl.rollout.collector import Collector, sampling_for_eval
from vlrl.runs.checkpoint import PROGRESS_FILE, Checkpoint, step_name
from vlrl.runs.final_model import require_latest_model
from vlrl.runs.folder import evaluation_folder, output_folder
from vlrl.system.progress import progress as progress_bar
from vlrl.types import ScoredGroup

log = logging.getLogger("vlrl")
_MIN_ROWS_PER_BATCH = 64  # This is enough to keep the engines busy.


def evaluate(config: Config) -> dict[str, Any]:
    plan = plan_evaluation(config)
    with usable_data(config, plan.prompt_format, ["eval"]) as data:
        return evaluate_model(plan, data.dataset("eval"))


def plan_evaluation(config: Config) -> Plan:
    if not config.data.evaluates:
        raise UserError("data.eval: list at least one file to evaluate on")
    path = Path(config.model.path)
    if (path / "state.json").exists():
        Checkpoint.open(path)  # This refuses the format of a later release.
    require_latest_model(path)
    plan = Plan.make(config, trains=False)
    plan.require_devices()
    return plan


def evaluate_model(plan: Plan, rows: Dataset, keeps_finished: bool = False) -> dict[str, Any]:
    """Evaluate one model into `output_dir`. With `keeps_finished`, the same evaluation is not made a second time."""
    config = plan.config
    model = plan.model()
    identity = evaluation_identity(config, model, rows)
    folder = output_folder(config)
    summary = read_json(folder / "eval" / step_name(0) / "summary.json")
    if keeps_finished and summary and read_json(folder / "run.json").get("identity") == identity:
        log.info("%s is already evaluated, in %s", config.model.path, folder)
        return summary

    trained = _training_progress(config, model)
    progress = trained.get("progress", 0.0)
    total_steps = round(trained["step"] / progress) if progress else 1
    with (
        evaluation_folder(config, identity),
        start_generator(plan, model, folder, total_steps) as collector,
        Records(config, folder) as records,
    ):
        evaluator = Evaluator(plan, model, collector, rows, records)
        return evaluator.evaluate(0, progress, identity, model_step=trained.get("step", 0))


def _training_progress(config: Config, model: ModelSpec) -> dict[str, Any]:
    """How far a vlrl run had come when it saved this model. It is empty for any other model."""
    if not config.engine_role.kind.needs_model:
        return {}
    if not has_adapter(model.folder):
        return read_json(model.folder / PROGRESS_FILE)
    # The step of an adapter's base is not its own. A run saves each adapter/ beside the model/ of the same step.
    path = Path(config.model.path).expanduser()
    return read_json(path.parent / "model" / PROGRESS_FILE) if path.name == "adapter" else {}


@dataclass(frozen=True)
class Evaluator:
    """Generates and scores the held-out rows with the weights that the engines hold."""

    plan: Plan
    model: ModelSpec
    collector: Collector
    rows: Dataset
    records: Records
    summed_loss: SummedLoss | None = None
    """Only `vlrl sft` has a loss to measure."""

    def evaluate(
        self, step: int, progress: float, identity: str | None = None, model_step: int | None = None
    ) -> dict[str, Any]:
        """Write the results under `step`, unless they are there. With an `identity`, an earlier attempt is resumed."""
        settings = self._settings(step if model_step is None else model_step)
        stored = self.records.stored_evaluation(step)
        if stored:
            compared = ("rows_fingerprint", *asdict(sampling_for_eval(self.plan.config)))
            if any(stored["settings"].get(key) != settings[key] for key in compared):
                log.warning(
                    "step %d keeps its evaluation, made on other rows or sampling; vlrl eval makes a new one", step
                )
            return stored

        finished = Journal(self.records.evaluation_folder(step), identity).finished_rows()
        if finished["rows"]:
            log.info("resuming the evaluation, which has %d of its %d rows", finished["rows"], len(self.rows))
        groups = self._groups(progress, finished["rows"])
        blind_groups = self._blind_groups(progress, finished["blind"]) if self.plan.config.eval.blind else iter(())
        loss = self._loss(step)
        summary = self.records.evaluation(step, groups, settings, self.rows.skipped_rows, identity, blind_groups, loss)
        rewards = ", ".join(f"{name} {format_score(entry['reward'])}" for name, entry in summary["domains"].items())
        log.info("held-out reward at step %d: %s", settings["step"], rewards)
        return summary

    def _loss(self, step: int) -> dict[str, float]:
        if not self.summed_loss:
            return {}
        self.collector.release()  # The trainer may take turns with the engine on its devices.
        figures = held_out_loss(self.plan.config, self.rows, self.summed_loss)
        self.collector.sync(step)
        if figures:
            counts = f"{figures['loss_rows']} of {counted(len(self.rows), 'row')}"
            log.info("held-out loss at step %d: %.4f, on %s", step, figures["loss"], counts)
        return figures

    @property
    def _rows_per_batch(self) -> int:
        return max(_MIN_ROWS_PER_BATCH, self.plan.config.rollout.prompts_per_step)

    def _groups(self, progress: float, finished_rows: int) -> Iterator[ScoredGroup]:
        indices = range(finished_rows, len(self.rows))
        groups = self.collector.evaluate(self.rows.batches(self._rows_per_batch, indices), progress, indices)
        yield from progress_bar("eval", len(self.rows), "row", groups, done=finished_rows, leave=False)

    def _blind_groups(self, progress: float, finished_rows: int) -> Iterator[ScoredGroup]:
        donors = choose_donors(self.rows, self.plan.config.data.seed)
        if not donors:
            log.warning(
                "eval.blind: no domain has two different images or clips to exchange, so there is no blind score"
            )
        indices = list(donors)[finished_rows:]
        batches = blinded_batches(self.rows, indices, donors, self._rows_per_batch)
        groups = self.collector.evaluate(batches, progress, indices)
        yield from progress_bar("blind eval", len(donors), "row", groups, done=finished_rows, leave=False)

    def _settings(self, model_step: int) -> dict[str, Any]:
        config = self.plan.config
        pixels = self.plan.prompt_format.pixels
        settings: dict[str, Any] = {"model": config.model.path}
        if config.model.revision:
            settings["revision"] = config.model.revision
        min_pixels = pixels.min_pixels if pixels else None
        max_pixels = pixels.max_pixels if pixels else None
        settings |= {
            "step": model_step,
            "dtype": self.model.dtype_name,
            "engine": config.rollout.engine,
            "seed": config.seed,
            **asdict(sampling_for_eval(config)),
            "min_pixels": min_pixels,
            "max_pixels": max_pixels,
            "max_prompt_tokens": config.data.max_prompt_tokens,
            "rows_fingerprint": self.rows.fingerprint,
        }
        if config.model.processor_args:
            settings["processor_args"] = config.model.processor_args
        for name, domain in config.domains.items():
            limits = domain.model_dump(include={"min_pixels", "max_pixels", "max_completion_tokens"}, exclude_none=True)
            settings |= {f"domains.{name}.{key}": value for key, value in limits.items()}
        return settings
