"""What `train` and `eval` do, from a config to a run folder."""

import logging
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlrl import loop
from vlrl.build import Plan, start_generator, start_trainer
from vlrl.config import Config
from vlrl.data import DataCheck, Dataset, Sampler, check_data
from vlrl.data.sources import Split
from vlrl.errors import UserError
from vlrl.metrics import Guards
from vlrl.models.files import read_json
from vlrl.models.prompts import PromptFormat
from vlrl.models.spec import ModelSpec
from vlrl.rollout.collector import Collector, sampling_for_eval
from vlrl.runs.checkpoint import PROGRESS_FILE, Checkpoint, Saver, check_free_space
from vlrl.runs.folder import evaluation_folder, training_folder
from vlrl.runs.records import Records
from vlrl.runs.settings import run_settings
from vlrl.training.learner import Learner

log = logging.getLogger("vlrl")


def train(config: Config) -> Path:
    if not config.data.train:
        raise UserError("data.train: list at least one file to train on")
    plan = Plan.make(config, trains=True)
    plan.require_devices()
    with ExitStack() as stack:
        data = stack.enter_context(usable_data(config, plan.prompt_format, splits_of(config)))
        sampler = Sampler(data.dataset("train"), config)
        total_steps = count_steps(config, sampler.trainable_rows)
        model = plan.model()
        reference = plan.reference_model(model)
        settings = run_settings(
            config,
            model=model.folder,
            reference=reference.folder,
            dtype=model.dtype_name,
            data_fingerprint=data.dataset("train").fingerprint,
            total_steps=total_steps,
        )
        folder, run_id, start = stack.enter_context(training_folder(config, settings, total_steps))
        check_free_space(config, folder, model.stored_weights().count, model.dtype.itemsize)
        finished_steps = start.step if start else 0
        trainer = stack.enter_context(start_trainer(plan, model, reference, start, folder))
        records = stack.enter_context(Records(config, folder, finished_steps))
        stack.enter_context(_stop_on_signals(trainer.collector.stop))

        def evaluate_step(step: int) -> None:
            if "eval" in splits_of(config):
                _evaluate(plan, model, trainer.collector, data.dataset("eval"), records, step, step / total_steps)

        model_files = partial(plan.prompt_format.save, dtype=model.dtype_name)
        loop.train(
            loop.Run(
                config=config,
                finished_steps=finished_steps,
                total_steps=total_steps,
                draw=sampler.prompts,
                evaluate=evaluate_step,
                collector=trainer.collector,
                learner=Learner(config, trainer.policy, trainer.reference, total_steps),
                guards=Guards(config, model.device_type, model.dtype_name),
                records=records,
                saver=Saver(config, trainer.policy, model_files, run_id, settings, total_steps),
            )
        )
    return folder


def evaluate(config: Config) -> dict[str, Any]:
    if not config.data.eval:
        raise UserError("data.eval: list at least one file to evaluate on")
    if (Path(config.model.path) / "state.json").exists():
        Checkpoint.open(Path(config.model.path))  # refuses a format from a later release
    plan = Plan.make(config, trains=False)
    plan.require_devices()
    with usable_data(config, plan.prompt_format, ["eval"]) as data:
        model = plan.model()
        progress = read_json(model.folder / PROGRESS_FILE).get("progress", 0.0)
        with (
            evaluation_folder(config) as folder,
            start_generator(plan, model, folder) as collector,
            Records(config, folder) as records,
        ):
            return _evaluate(plan, model, collector, data.dataset("eval"), records, 0, progress)


def splits_of(config: Config) -> list[Split]:
    evaluates = config.data.eval and (config.eval.every_steps != 0 or not config.data.train)
    present: dict[Split, object] = {"train": config.data.train, "eval": evaluates}
    return [split for split, used in present.items() if used]


def count_steps(config: Config, rows: int) -> int:
    epochs, per_step = config.train.epochs or 1, config.rollout.prompts_per_step
    if steps := config.train.steps or math.floor(round(epochs * rows / per_step, 9)):
        return steps
    raise UserError(
        f"train.epochs ({epochs:g}) x {rows} usable rows is less than one step of rollout.prompts_per_step "
        f"({per_step}); lower that, or set train.steps"
    )


@contextmanager
def usable_data(config: Config, prompt_format: PromptFormat, splits: Sequence[Split]) -> Iterator[DataCheck]:
    with check_data(config, prompt_format, splits) as data:
        if data.refusal:
            raise UserError(data.refusal)
        yield data


def _evaluate(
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
    if stored := records.stored_evaluation(step):
        if any(stored["settings"].get(key) != settings[key] for key in ("rows_fingerprint", *asdict(sampling))):
            log.warning("step %d keeps its evaluation, made on other rows or sampling; vlrl eval makes a new one", step)
        return stored
    # Enough to keep the engines busy, and no more images than a step of training holds.
    groups = collector.evaluate(rows.batches(max(64, config.rollout.prompts_per_step)), progress)
    shown = tqdm(groups, desc="eval", total=len(rows), unit="row", leave=False, disable=None)
    summary = records.evaluation(step, shown, settings, rows.skipped_rows)
    rewards = ", ".join(f"{name} {found['reward']:.3f}" for name, found in summary["domains"].items())
    log.info("held-out reward at step %d: %s", step, rewards)
    return summary


@contextmanager
def _stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM ends the run with a checkpoint; a second Ctrl-C ends it at once."""

    def handle(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
