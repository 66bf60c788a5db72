"""`checkpoint.keep_best`: finding `checkpoints/best`, and whether an evaluation beats it."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlrl.config import Config
from vlrl.errors import UserError, suggest
from vlrl.evaluation.summaries import evaluation_numbers
from vlrl.runs.checkpoint import BEST_NAME, Checkpoint, checkpoints_folder
from vlrl.runs.migrations import read_versioned

log = logging.getLogger("vlrl")
# Scores can be compared only while these settings of the evaluation stay the same.
COMPARABLE_SETTINGS = (
    "rows_fingerprint",
    "completions_per_prompt",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "top_k",
)


def best_checkpoints(run_dir: Path) -> list[Checkpoint]:
    """The run's best checkpoints, the best first. There are several only if `checkpoint.dir` has changed."""
    run = read_versioned(run_dir / "run.json")
    places = dict.fromkeys([run_dir / "checkpoints", *map(Path, run.get("checkpoint_dirs", []))])
    folders = [place / BEST_NAME for place in places]
    checkpoints = [Checkpoint.open(folder) for folder in folders if (folder / "state.json").exists()]
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score and checkpoint.run_id == run.get("id")]
    return sorted(scored, key=lambda checkpoint: -_merit(checkpoint.score))


def _merit(score: Mapping[str, Any]) -> float:
    """A loss is better the lower it is, and every other metric the higher."""
    return -score["value"] if score["metric"] == "eval/loss" else score["value"]


def new_best_score(config: Config, run_dir: Path, step: int, summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """The score to save with this step's weights, if they are the best so far. A tie goes to the earlier step."""
    metric = config.checkpoint.keep_best
    numbers = evaluation_numbers(summary)
    assert metric
    if metric not in numbers:
        problem = f"checkpoint.keep_best: the evaluation at step {step} has no {metric}; {suggest(metric, numbers)}"
        if not step and not summary["errors"]:  # Reward errors can leave a part out for one evaluation.
            raise UserError(problem)
        log.warning(problem)
        return None
    if not step:
        return None  # The weights of step 0 are in model.path already.
    measure = {"metric": metric, "settings": {key: summary["settings"].get(key) for key in COMPARABLE_SETTINGS}}
    rivals = [best for best in best_checkpoints(run_dir) if measure.items() <= best.score.items()]
    score = measure | {"value": numbers[metric]}
    if rivals and _merit(rivals[0].score) >= _merit(score):
        return None
    target = checkpoints_folder(config) / BEST_NAME
    if target.exists() and not any(target.samefile(rival.folder) for rival in rivals):
        names = (target.with_name(f"{BEST_NAME}-earlier-{number}") for number in itertools.count(1))
        aside = target.rename(next(path for path in names if not path.exists()))
        log.warning("%s was not chosen by this run's metric and evaluation settings; moved it to %s", target, aside)
    return score
