"""ms-swift's batch sizes, run length and intervals. It counts completions and updates, where vlrl counts steps."""

import math
from collections.abc import Sequence

from vlrl.errors import UserError
from vlrl.importers import shared
from vlrl.importers.translation import Translation, count, number, positive_or_off, same


def write_batches(translation: Translation, is_megatron: bool) -> None:
    if is_megatron:
        _megatron_batches(translation)
    else:
        _transformers_batches(translation)


def _megatron_batches(translation: Translation) -> None:
    update_key = "--global_batch_size"
    updates_key = "--steps_per_generation"
    rollout_key = "--generation_batch_size"
    per_update = translation.read(update_key, 16, count)
    updates = translation.read(updates_key, None, count)
    per_rollout = translation.read(rollout_key, per_update * (updates or 1), count)
    if updates and per_rollout != per_update * updates:
        raise UserError(
            f"{rollout_key} ({per_rollout}) must equal {update_key} x {updates_key} ({per_update * updates})"
        )
    _write_sizes(translation, per_rollout, per_update, (update_key, updates_key, rollout_key))


def _transformers_batches(translation: Translation) -> None:
    """Here --steps_per_generation counts micro-batches, and not updates."""
    device_key = "--per_device_train_batch_size"
    accumulation_key = "--gradient_accumulation_steps"
    passes_key = "--steps_per_generation"
    rollout_key = "--generation_batch_size"
    sharing_key = "--sequence_parallel_size"
    data_ranks = max(1, translation.value("train.ranks") // translation.read(sharing_key, 1, count))
    per_pass = translation.read(device_key, 1, count) * data_ranks
    per_update = per_pass * translation.read(accumulation_key, 1, count)
    passes = translation.read(passes_key, None, count)
    usual_per_rollout = per_pass * passes if passes else per_update
    per_rollout = translation.read(rollout_key, usual_per_rollout, count)
    if per_update % per_rollout == 0:  # Several draws from the same weights make one update.
        per_rollout = per_update
    keys = (device_key, accumulation_key, passes_key, rollout_key, sharing_key)
    _write_sizes(translation, per_rollout, per_update, keys)


def _write_sizes(translation: Translation, per_rollout: int, per_update: int, keys: Sequence[str]) -> None:
    """`per_rollout` and `per_update` count completions, and `keys` are the flags that they come from."""
    rollout_name = f"the completions of a rollout, by {', '.join(keys)}"
    updates = shared.divide(per_rollout, per_update, rollout_name, "those of an update")
    translation.write("train.updates_per_step", updates, *keys)
    group_size = translation.value("rollout.completions_per_prompt")
    prompts = shared.divide(per_rollout, group_size, rollout_name, "--num_generations")
    translation.write("rollout.prompts_per_step", prompts, *keys, "--num_generations")


def write_length(translation: Translation, is_megatron: bool) -> None:
    """Under Megatron, epochs override a number of updates. Under transformers it is the other way round."""
    updates_key = "--train_iters" if is_megatron else "--max_steps"
    keys = (updates_key, "--num_train_epochs", "--max_epochs")
    updates = translation.read(updates_key, -1, positive_or_off)
    usual_epochs = translation.read("--max_epochs", None if is_megatron else 3)
    epochs = translation.read("--num_train_epochs", usual_epochs, number)
    if epochs and (is_megatron or not updates):
        translation.write("train.epochs", epochs, *keys)
    else:
        updates = updates or translation.require(updates_key, count)
        translation.write("train.steps", shared.in_steps(translation, updates, updates_key), *keys)


def write_warmup(translation: Translation, is_megatron: bool) -> None:
    updates_key = "--lr_warmup_iters" if is_megatron else "--warmup_steps"
    share_key = "--lr_warmup_fraction" if is_megatron else "--warmup_ratio"
    updates = translation.read(updates_key, 0, number)
    share = translation.read(share_key, 0, number)
    if 0 < updates < 1:  # transformers 5 takes a share here.
        share = updates
        updates = 0
    if translation.read("--lr_scheduler_type") == "constant":  # That schedule has no warm-up.
        updates = 0
        share = 0
    steps = 0 if share and is_megatron else shared.in_steps(translation, updates, updates_key)
    shared.write_warmup(translation, steps, share, _total_steps(translation), updates_key, share_key)


def write_interval(translation: Translation, target: str, name: str, default: float) -> None:
    """Translate --save_* or --eval_*, which give a number of updates, a share of the run, each epoch, or never."""
    steps_key = f"--{name}_steps"
    interval_key = f"--{name}_interval"
    strategy_key = f"--{name}_strategy"
    keys = (steps_key, interval_key, strategy_key)
    updates_key = steps_key if steps_key in translation.given else interval_key
    updates = translation.read(updates_key, default, number)
    usual_strategy = translation.read("--save_strategy", "steps")
    strategy = translation.read(strategy_key, usual_strategy, same("steps", "epoch", "best", "no") | {False: "no"})
    if strategy == "steps" and updates >= 1:
        translation.write(target, shared.in_steps(translation, updates, updates_key), *keys)
        return
    if strategy == "no":
        translation.write(target, 0, *keys)
        return
    steps = None
    if strategy == "epoch":
        steps = _steps_per_epoch(translation)
    elif strategy == "steps":  # A number below 1 is a share of the run.
        steps = (_total_steps(translation) or 0) * updates
    if steps:
        translation.write(target, max(1, int(steps)), *keys)
    else:
        translation.write(target, None, *keys)
        translation.mark(target, "null is at the end only; give a number of steps")


def _total_steps(translation: Translation) -> int | None:
    steps = translation.value("train.steps", None)
    if steps:
        return steps
    per_epoch = _steps_per_epoch(translation)
    return None if per_epoch is None else math.floor(translation.value("train.epochs") * per_epoch)


def _steps_per_epoch(translation: Translation) -> float | None:
    """This is known only where every data set is cut to a number of rows."""
    sources = translation.value("data.train")
    if not all(isinstance(source, dict) and "limit" in source for source in sources):
        return None
    rows = sum(source["limit"] * (1 - source.get("holdout", 0)) for source in sources)
    return rows / translation.value("rollout.prompts_per_step")
