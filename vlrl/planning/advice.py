"""The settings to change when a run does not fit, found by trying each on the estimate."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from vlrl.config import Config
from vlrl.config.rules import conflicts
from vlrl.errors import UserError
from vlrl.planning.estimate import Estimate

_MAX_RANKS = 1024
Changes = dict[str, Any]  # These are the new values, by dotted key.
Estimator = Callable[[Config], Estimate]
Remedy = tuple[Changes, str]  # The text says what the changes do.


def _remedies(config: Config) -> Iterator[Remedy]:
    """Yield the changes that may save memory. Those that change no result come first."""
    yield {"train.max_tokens_per_pack": "auto", "reference.max_tokens_per_pack": None}, "sizes packs to the free memory"
    yield {"train.master_weights": "auto"}, "keeps no float32 copy of the weights if memory is short"
    yield {"train.compile": True}, "keeps fewer activations"
    yield {"train.recompute": "full"}, "keeps one tensor per layer, for about a third more compute"
    yield {"reference.offload": "all"}, "keeps the reference in host RAM between its passes"
    yield {"train.offload": "all"}, "keeps the trainer in host RAM during rollouts"
    for share in (0.9, 0.8, 0.6, 0.4):
        yield {"rollout.vllm.gpu_memory_utilization": share}, "is a share that suits both vLLM and the trainer"
    yield {"model.dtype": "bfloat16"}, "halves the weights and activations"
    yield {"model.freeze_vision": True}, "trains only the language model"
    yield {"model.lora": {"rank": 16}, "train.backend": "torch"}, "trains adapters, and needs no reference model"
    for factor in (2, 4, 8):
        yield {"rollout.parallel.tensor": factor}, "splits vLLM's model over several GPUs"
    prompt_tokens = min(config.data.max_prompt_tokens, 2048)
    yield {"data.max_prompt_tokens": prompt_tokens}, "limits prompts, and their images with them"
    yield {"rollout.max_completion_tokens": min(config.rollout.max_completion_tokens, 1024)}, "cuts longer completions"


def advise(start: Estimate, estimate: Estimator) -> list[str]:
    """Changes that together make the run fit on its GPUs, and then the number of GPUs that would."""
    if start.fits:
        return []
    remedies = _remedies_that_fit(start, estimate)
    advice = [f"{_overrides(start.config, changes)}: {effect}" for changes, effect in remedies]
    more_gpus = _more_gpus_that_fit(start, estimate)
    if more_gpus:
        effect = "or, in place of the above, more GPUs" if advice else "more GPUs"
        advice.append(f"{_overrides(start.config, more_gpus)}: {effect}")
    return advice or ["no setting makes it fit; take GPUs with more memory, or a smaller model.path"]


def _remedies_that_fit(start: Estimate, estimate: Estimator) -> list[Remedy]:
    """Add each remedy that helps until the run fits. If it never does, return none."""
    chosen = []
    current = start
    for changes, effect in _remedies(start.config):
        changed = _try(current, changes, estimate)
        if changed and changed.shortfall_bytes < current.shortfall_bytes:
            chosen.append((changes, effect))
            current = changed
        if current.fits:
            return _without_needless(chosen, start, estimate)
    return []


def _without_needless(chosen: list[Remedy], start: Estimate, estimate: Estimator) -> list[Remedy]:
    """A later remedy may have made an earlier one needless."""
    for remedy in reversed(chosen[:-1]):
        others = [other for other in chosen if other is not remedy]
        their_changes = {key: value for changes, _ in others for key, value in changes.items()}
        without = _try(start, their_changes, estimate)
        if without and without.fits:
            chosen = others
    return chosen


def _more_gpus_that_fit(start: Estimate, estimate: Estimator) -> Changes | None:
    ranks = 2 * start.config.train.ranks
    while ranks <= _MAX_RANKS:
        for changes in ({"train.ranks": ranks}, {"train.ranks": ranks, "train.recompute": "full"}):
            changed = _try(start, changes, estimate)
            if changed and changed.fits:
                return changes
        ranks *= 2
    return None


def _try(base: Estimate, changes: Changes, estimate: Estimator) -> Estimate | None:
    """The estimate with these changes, or None if they change nothing or cannot be made."""
    config = _changed(base.config, changes)
    try:
        if config == base.config or conflicts(config):
            return None
        return estimate(config)
    except UserError:  # The model or the devices rule this layout out.
        return None


def _changed(config: Config, changes: Changes) -> Config:
    tree = config.model_dump()
    for key, value in changes.items():
        section, name = _place(tree, key)
        section[name] = value
    return Config.model_validate(tree)


def _place(tree: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *sections, name = key.split(".")
    for section in sections:
        tree = tree[section]
    return tree, name


def _overrides(config: Config, changes: Changes) -> str:
    """Write the changes as they would be typed, without those that the config already has."""
    words = []
    for key, value in changes.items():
        section, name = _place(config.model_dump(), key)
        if isinstance(value, dict):
            words += [f"{key}.{inner}={amount}" for inner, amount in value.items()]
        elif section[name] != value:
            words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    return " ".join(words)
