"""The training loop. Every source of groups, engine, backend, layout and lag runs these same lines."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from vlrl.config import Config
from vlrl.config.sections.rollout import EvalConfig
from vlrl.errors import RunError
from vlrl.evaluation.best import new_best_score
from vlrl.monitoring.display import StepDisplay
from vlrl.monitoring.guards import Guards
from vlrl.monitoring.metrics import step_metrics
from vlrl.monitoring.records import Records
from vlrl.rollout.collector import Collector
from vlrl.rollout.dispatcher import Stopped
from vlrl.rollout.source import GroupSource
from vlrl.runs.checkpoint import Saver
from vlrl.training.learner import Learner


@dataclass(frozen=True)
class Run:
    """The started components that the loop drives."""

    config: Config
    finished_steps: int
    total_steps: int
    source: GroupSource
    evaluate: Callable[[int], None]
    """Evaluates a step, unless it already has its results."""
    collector: Collector
    learner: Learner
    guards: Guards
    records: Records
    saver: Saver


def train(run: Run) -> None:
    # The step whose state the trainer holds. It is None within an update, when that state must not be saved.
    whole_step: int | None = run.finished_steps
    display = StepDisplay(run.config.domains, run.finished_steps, run.total_steps)
    try:
        for step in range(run.finished_steps + 1, run.total_steps + 1):
            sync_seconds = _publish(run, step - 1)
            _evaluate_if_due(run, step - 1)

            started = time.perf_counter()
            taken = run.source.take(step)
            run.collector.release()  # An engine on the trainer's devices now makes room for it.
            whole_step = None
            trained, advantages = run.learner.train(taken.groups, step)
            step_seconds = sync_seconds + time.perf_counter() - started

            stage_seconds = {"sync": sync_seconds, **taken.seconds, "step": step_seconds}
            metrics = step_metrics(step, taken, trained, stage_seconds)
            run.records.step(metrics, taken.groups, advantages, taken.drawn)
            whole_step = step
            display.show(metrics)

            verdict = run.guards.verdict(metrics, taken.drawn)
            if verdict:
                raise RunError(f"stopped at step {step}: {verdict}")
            if step == run.total_steps or _is_multiple(step, run.config.checkpoint.every_steps):
                run.saver.checkpoint(step)

        run.saver.model(run.records.folder, run.total_steps)
        _publish(run, run.total_steps)
        _evaluate_if_due(run, run.total_steps)
    except Exception as error:
        # A signal can also end a rank or an engine, whose failure is then only a symptom.
        is_signalled = isinstance(error, Stopped) or (isinstance(error, RunError) and run.collector.stop.is_set())
        if is_signalled:
            stopped = RunError("stopped by a signal")
            _rescue(run, whole_step, stopped)
            raise stopped from error
        _rescue(run, whole_step, error)
        raise
    finally:
        display.close()


def _is_multiple(step: int, every_steps: int | None) -> bool:
    return bool(every_steps and step % every_steps == 0)


def _publish(run: Run, step: int) -> float:
    """Tell the source about the weights after `step`. Returns the seconds that this took."""
    started = time.perf_counter()
    run.source.publish(step)
    return time.perf_counter() - started


def _evaluation_is_due(schedule: EvalConfig, step: int, total_steps: int) -> bool:
    if step == 0:
        return schedule.before_training
    return step == total_steps or _is_multiple(step, schedule.every_steps)


def _evaluate_if_due(run: Run, step: int) -> None:
    if not run.config.evaluates_in_training or not _evaluation_is_due(run.config.eval, step, run.total_steps):
        return
    run.collector.sync(step)
    run.evaluate(step)
    if run.config.checkpoint.keep_best:
        _keep_if_best(run, step)
    run.saver.add_scores(run.records.folder, step, run.records.stored_evaluation(step))
    if step < run.total_steps:  # The last page is written as the run ends.
        run.records.report.refresh(step)


def _keep_if_best(run: Run, step: int) -> None:
    summary = run.records.stored_evaluation(step)
    if not summary:
        return
    score = new_best_score(run.config, run.records.folder, step, summary)
    if not score:
        return
    run.collector.release()  # Saving brings an offloaded trainer back to its devices.
    run.saver.best(step, score)
    if step < run.total_steps:
        run.source.publish(step)


def _rescue(run: Run, step: int | None, failure: BaseException) -> None:
    """After a failure, try to save a checkpoint, and add a note to the failure that says how that went."""
    if not step:
        return
    run.collector.stop.set()
    with suppress(Exception):  # The engine may be what failed.
        run.collector.release()
    try:
        saved = run.saver.checkpoint(step)
    except Exception as error:
        failure.add_note(f"Step {step} could not be saved, so a rerun goes on from an earlier checkpoint: {error}")
        return
    if saved:
        change = " with checkpoint.resume=auto" if run.config.checkpoint.resume == "never" else ""
        failure.add_note(f"Saved {saved}; the same command{change} resumes from it.")
