"""The training loop. Every engine, backend, layout and lag runs these same lines."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from vlrl.config import Config
from vlrl.errors import RunError
from vlrl.evaluation.best import new_best_score
from vlrl.monitoring.guards import Guards
from vlrl.monitoring.metrics import step_metrics
from vlrl.monitoring.records import Records
from vlrl.rollout.collector import Collector, Draw, Rollout, Stopped
from vlrl.runs.checkpoint import Saver
from vlrl.system.progress import progress
from vlrl.training.learner import Learner


@dataclass(frozen=True)
class Run:
    """The started parts that the loop drives."""

    config: Config
    finished_steps: int
    total_steps: int
    draw: Draw
    take: Callable[[int, int, Draw], Rollout]  # a step's groups: generated and scored, or demonstrations
    evaluate: Callable[[int], None]  # does nothing for a step that has its results
    collector: Collector
    learner: Learner
    guards: Guards
    records: Records
    saver: Saver


def train(run: Run) -> None:
    config, collector = run.config, run.collector
    whole_step: int | None = run.finished_steps  # what the trainer's state stands for; None within an update
    bar = progress("train", run.total_steps, "step", done=run.finished_steps)
    try:
        for step in range(run.finished_steps + 1, run.total_steps + 1):
            sync_seconds = _publish(run, step - 1)
            started = time.perf_counter() - sync_seconds
            rollout = run.take(step, run.total_steps, run.draw)
            collector.release()
            whole_step = None
            trained, advantages = run.learner.train(rollout.groups, step)
            seconds = {"sync": sync_seconds, **rollout.seconds, "step": time.perf_counter() - started}
            metrics = step_metrics(step, rollout.drawn, trained, seconds)
            run.records.step(metrics, rollout.groups, advantages, rollout.drawn)
            whole_step = step

            rewards = {name: f"{metrics[key]:.2f}" for name in config.domains if (key := f"reward/{name}") in metrics}
            bar.set_postfix(rewards or {"loss": f"{metrics['loss']:.3f}"}, refresh=False)
            bar.update()
            if verdict := run.guards.verdict(metrics, rollout.drawn):
                raise RunError(f"stopped at step {step}: {verdict}")
            if step == run.total_steps or _due(step, config.checkpoint.every_steps):
                run.saver.checkpoint(step)
        run.saver.model(run.records.folder, run.total_steps)
        _publish(run, run.total_steps)
    except (Stopped, RunError) as error:
        signalled = collector.stop.is_set() or isinstance(error, Stopped)
        kind, reason = (RunError, "stopped by a signal") if signalled else (type(error), str(error))
        raise kind(reason + (_rescue(run, whole_step) if whole_step else "")) from error.__cause__
    except Exception as error:  # such as an engine in this process running out of memory
        error.add_note(_rescue(run, whole_step).strip() if whole_step else "")
        raise
    finally:
        bar.close()


def _due(step: int, every_steps: int | None) -> bool:
    return bool(every_steps and step % every_steps == 0)


def _publish(run: Run, step: int) -> float:
    """Give the engines the weights after `step`, and evaluate them if it is time. Returns the sync's seconds."""
    started, schedule = time.perf_counter(), run.config.eval
    due = step == run.total_steps or _due(step, schedule.every_steps) if step else schedule.before_training
    due = due and schedule.every_steps != 0 and run.config.generates
    if due or not run.config.supervised:
        run.collector.sync(step)
    seconds = time.perf_counter() - started
    if due:
        run.evaluate(step)
        if run.config.checkpoint.keep_best:
            _keep_if_best(run, step)
    return seconds


def _keep_if_best(run: Run, step: int) -> None:
    summary = run.records.stored_evaluation(step)
    if summary and (score := new_best_score(run.config, run.records.folder, step, summary)):
        run.collector.release()  # saving brings an offloaded trainer back to its devices
        run.saver.best(step, score)
        if step < run.total_steps:
            run.collector.sync(step)


def _rescue(run: Run, step: int) -> str:
    """After a failure, save a checkpoint if the trainer still lives. The caller reports the failure."""
    run.collector.stop.set()
    with suppress(Exception):
        run.collector.release()
    with suppress(Exception):
        if saved := run.saver.checkpoint(step):
            change = " with checkpoint.resume=auto" * (run.config.checkpoint.resume == "never")
            return f"\nSaved {saved}; the same command{change} resumes from it."
    return ""
