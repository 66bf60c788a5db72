"""`vlrl train` and `vlrl sft`: from a config to a run folder."""

import gc
import logging
import signal
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from vlrl import loop
from vlrl.build import Plan, group_source, start_trainer
from vlrl.commands.card import model_card
from vlrl.commands.common import count_steps, splits_of, usable_data
from vlrl.commands.evaluate import Evaluator
from vlrl.config import Config
from vlrl.data import DataCheck, Sampler
from vlrl.data.read.cache import CACHE_FORMAT
from vlrl.errors import ProcessDied, UserError, counted
from vlrl.monitoring.guards import Guards
from vlrl.monitoring.records import Records
from vlrl.runs.checkpoint import Saver, check_free_space
from vlrl.runs.final_model import require_latest_model
from vlrl.runs.folder import earlier_defaults, output_folder, training_folder
from vlrl.runs.migrations import with_earlier_defaults
from vlrl.runs.settings import run_settings
from vlrl.system.signals import STOP_SIGNALS, handling
from vlrl.training.learner import Learner

log = logging.getLogger("vlrl")


def train(config: Config) -> Path:
    if not config.data.train:
        raise UserError("data.train: list at least one file to train on")
    names_checkpoint = config.checkpoint.resume not in ("auto", "never")
    has_begun = (output_folder(config) / "metrics.jsonl").exists()
    if not names_checkpoint and not has_begun:  # A run that goes on must keep the model that it began with.
        require_latest_model(Path(config.model.path))
    kept_defaults = earlier_defaults(config)
    config = with_earlier_defaults(config, kept_defaults)
    plan = Plan.make(config, trains=True)
    plan.require_devices()
    max_restarts = config.placement.max_restarts if config.checkpoint.every_steps != 0 else 0
    with usable_data(config, plan.prompt_format, splits_of(config)) as data:
        for restarts in range(max_restarts):
            try:
                return _attempt(plan, data, kept_defaults, restarted=restarts > 0)
            except ProcessDied as death:
                log.warning(
                    "%s\nRestarting from the last checkpoint (restart %d of %d)", death, restarts + 1, max_restarts
                )
            gc.collect()  # The last attempt's models may still hold a GPU.
        try:
            return _attempt(plan, data, kept_defaults, restarted=max_restarts > 0)
        except ProcessDied as death:
            if max_restarts:
                death.add_note(f"Gave up after {counted(max_restarts, 'restart')} (placement.max_restarts).")
            raise


def _attempt(plan: Plan, data: DataCheck, kept_defaults: Mapping[str, Any], restarted: bool) -> Path:
    """Start every process, and train from the latest checkpoint."""
    config = plan.config
    with ExitStack() as stack:
        sampler = Sampler(data.dataset("train"), config)
        total_steps = count_steps(config, sampler.trainable_rows)
        model = plan.model()
        frozen = plan.frozen_models(model)
        settings = run_settings(
            config,
            model=model.folder,
            tokenizer=plan.prompt_format.tokenizer,
            frozen={name: spec.folder for name, spec in frozen.items()},
            dtype=model.dtype_name,
            data_fingerprint=data.dataset("train").fingerprint,
            reader_version=CACHE_FORMAT,
            total_steps=total_steps,
            earlier_defaults=kept_defaults,
        )
        model_files = plan.exported_files(model)
        card = model_card(config, plan.prompt_format)
        folder, run_id, start = stack.enter_context(
            training_folder(config, settings, total_steps, data.dataset("train").last_modified, restarted)
        )
        check_free_space(config, folder, model.stored_weights().count, model.dtype.itemsize)
        finished_steps = start.step if start else 0
        trainer = stack.enter_context(start_trainer(plan, model, frozen, start, folder, total_steps))
        records = stack.enter_context(Records(config, folder, finished_steps))
        stack.enter_context(_stop_on_signals(trainer.collector.stop))

        learner = Learner(config, trainer.policy, trainer.reference, total_steps, trainer.teacher)
        summed_loss = learner.summed_loss if config.supervised else None

        def evaluate_step(step: int) -> None:
            evaluator = Evaluator(plan, model, trainer.collector, data.dataset("eval"), records, summed_loss)
            evaluator.evaluate(step, step / total_steps)

        loop.train(
            loop.Run(
                config=config,
                finished_steps=finished_steps,
                total_steps=total_steps,
                source=group_source(plan, trainer.collector, sampler.prompts, total_steps),
                evaluate=evaluate_step,
                collector=trainer.collector,
                learner=learner,
                guards=Guards(config, model.device_type, model.dtype_name),
                records=records,
                saver=Saver(config, trainer.policy, model_files, card, run_id, settings, total_steps),
            )
        )
    return folder


def _stop_on_signals(stop: threading.Event) -> AbstractContextManager[None]:
    """The first signal ends the run with a checkpoint; a second Ctrl-C ends it at once."""

    def handle(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    return handling(STOP_SIGNALS, handle)
