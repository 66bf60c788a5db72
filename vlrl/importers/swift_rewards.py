"""ms-swift's rewards, and the tool that its DeepEyes recipe calls."""

import os
import re
from pathlib import Path
from typing import Any

from vlrl.errors import UserError
from vlrl.importers import common, shared
from vlrl.importers.translation import Translation, count, listed, same

REWARDS = {"accuracy": "accuracy", "external_r1v_acc": "accuracy", "format": "format", "math": "math"}
# ms-swift's other rewards, which run from its package, and the defaults of the arguments that they read.
PACKAGED_REWARDS: dict[str, dict[str, Any]] = {
    "cosine": {
        "cosine_min_len_value_wrong": -0.5,
        "cosine_max_len_value_wrong": 0.0,
        "cosine_max_len": None,
        "cosine_min_len_value_correct": 1.0,
        "cosine_max_len_value_correct": 0.5,
    },
    "repetition": {"repetition_n_grams": 3, "repetition_max_penalty": -1.0},
    "soft_overlong": {"soft_max_length": None, "soft_cache_length": None},
    "react_format": {},
    "toolbench": {},
}
DEEPEYES = "deepeyes_scheduler"


def write_rewards(translation: Translation) -> None:
    target = "domains.all.rewards"
    if translation.read("--teacher_model"):  # A run that distils needs no reward.
        given = translation.read("--reward_funcs", [], listed)
    else:
        given = translation.require("--reward_funcs", listed)
    names = [str(name) for name in given]
    weights = translation.read("--reward_weights", [1.0] * len(names), listed)
    if len(weights) != len(names):
        raise UserError(f"--reward_weights has {len(weights)} values, and --reward_funcs has {len(names)}")
    plugins = [str(path) for path in translation.read("--external_plugins", [], listed)]
    rewards = []
    for name, weight in zip(names, weights, strict=True):
        if name == "soft_overlong":
            became_buffer = _write_overlong_buffer(translation, weight)
            if became_buffer and len(names) > 1:
                continue
        rewards.append(_reward(translation, target, name, plugins) | {"weight": weight})
    translation.write(target, rewards, "--reward_funcs", "--reward_weights", "--external_plugins")
    for options in PACKAGED_REWARDS.values():
        translation.ignore(common.FEATURE_IS_OFF, *(f"--{name}" for name in options))
    absent = [path for path in plugins if not shared.is_present(path)]
    if absent:
        translation.mark(target, f"not found: {', '.join(absent)}. Rewards are matched by name; check them")


def write_tools(translation: Translation) -> None:
    scheduler_key = "--multi_turn_scheduler"
    scope_key = "--completion_length_limit_scope"
    # With a server, the scheduler is a flag of `swift rollout`, and only DeepEyes' reward gives it away.
    usual = DEEPEYES if "deepeyes_reward" in translation.read("--reward_funcs", [], listed) else None
    if translation.read(scheduler_key, usual) != DEEPEYES:
        return
    turns = translation.read("--max_turns", 5, count)
    shared.write_tools(translation, [shared.ZOOM], turns, scheduler_key, "--max_turns")
    if translation.read(scope_key, "per_round", same("per_round", "total")) == "per_round":
        turn_tokens = translation.value("rollout.max_completion_tokens")
        translation.write("domains.all.max_turn_tokens", turn_tokens)
        translation.write("rollout.max_completion_tokens", turn_tokens * turns, scope_key)


def _write_overlong_buffer(translation: Translation, weight: float) -> bool:
    """Write `soft_overlong` as vlrl's overlong buffer if it ends at the completions' limit, and say whether it did."""
    longest = translation.value("rollout.max_completion_tokens")
    if translation.read("--soft_max_length", longest) != longest:
        return False
    buffer = {"tokens": translation.require("--soft_cache_length"), "factor": weight}
    translation.write("grpo.overlong_buffer", buffer, "--soft_cache_length", "--soft_max_length")
    return True


def _reward(translation: Translation, target: str, name: str, plugins: list[str]) -> dict[str, Any]:
    """A plugin that registers the name wins over ms-swift's own reward of that name."""
    plugin = _registering_plugin(name, plugins)
    if plugin:
        return {"type": "swift", "function": f"{plugin}:{name}"}
    if name in REWARDS:
        return {"type": REWARDS[name]}
    if name in PACKAGED_REWARDS:
        longest = translation.value("rollout.max_completion_tokens")
        defaults = {key: longest if value is None else value for key, value in PACKAGED_REWARDS[name].items()}
        options = {key: translation.read(f"--{key}", default) for key, default in defaults.items()}
        translation.write(target, [], *(f"--{key}" for key in options))
        translation.mark(target, f"{name} is ms-swift's code, so that package must be installed")
        return {"type": "swift", "function": f"swift.rewards.orm:{name}", **options}
    if not plugins:
        raise UserError(f"--reward_funcs: ms-swift has no reward called {name}, and --external_plugins is not set")
    return {"type": "swift", "function": f"{plugins[0]}:{name}"}


def _registering_plugin(name: str, plugins: list[str]) -> str | None:
    """Find the first plugin file that adds this name to `orms`, which is ms-swift's table of rewards."""
    registration = re.compile(rf"""orms(\[|\.update\([^)]*|\ ?\|?=\ ?\{{[^}}]*)["']?\b{re.escape(name)}\b""")
    for path in plugins:
        if os.path.isfile(path) and registration.search(Path(path).read_text(errors="replace")):
            return path
    return None
