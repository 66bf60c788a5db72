"""What several commands ask of a config and its data."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vlrl.config import Config
from vlrl.data import DataCheck, check_data
from vlrl.data.read.splits import Split
from vlrl.errors import UserError
from vlrl.processing.prompts import PromptFormat


def splits_of(config: Config) -> list[Split]:
    """The splits of the data that the config uses."""
    splits: list[Split] = []
    if config.data.train:
        splits.append("train")
    trains_without_evaluating = bool(config.data.train) and config.eval.every_steps == 0
    if config.data.evaluates and not trains_without_evaluating:
        splits.append("eval")
    return splits


def count_steps(config: Config, rows: int) -> int:
    if config.train.steps:
        return config.train.steps
    epochs = config.train.epochs or 1
    per_step = config.rollout.prompts_per_step
    steps = math.floor(round(epochs * rows / per_step, 9))  # Without rounding, 2.9999999999 would lose a step.
    if steps:
        return steps
    raise UserError(
        f"train.epochs ({epochs:g}) x {rows} usable rows is less than one step of rollout.prompts_per_step "
        f"({per_step}); lower that, or set train.steps"
    )


@contextmanager
def usable_data(
    config: Config, prompt_format: PromptFormat, splits: Sequence[Split], prompts_model: bool = True
) -> Iterator[DataCheck]:
    with check_data(config, prompt_format, splits, prompts_model) as data:
        if data.refusal:
            raise UserError(data.refusal)
        yield data
