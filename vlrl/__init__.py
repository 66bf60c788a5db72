"""GRPO for vision-language models. The names in `__all__` are the public API; other submodules are private."""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlrl.errors import RunError, UserError
from vlrl.types import Sample, Score, Step, Video

if TYPE_CHECKING:
    from vlrl.config import Config
    from vlrl.objective.advantages import GroupScores
    from vlrl.objective.losses import Tokens
    from vlrl.rollout.tools.context import ToolContext

__all__ = [
    "GroupScores",
    "RunError",
    "Sample",
    "Score",
    "Step",
    "Tokens",
    "ToolContext",
    "UserError",
    "Video",
    "evaluate",
    "grading",
    "sft",
    "train",
]
# Imported on first use, so that `import vlrl` does not slow every process that starts.
_HOMES = {
    "GroupScores": "vlrl.objective.advantages",
    "Tokens": "vlrl.objective.losses",
    "ToolContext": "vlrl.rollout.tools.context",
}
_ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def train(config: _ConfigSource, overrides: Sequence[str] = ()) -> Path:
    """Do what `vlrl train` does, given a YAML file or a mapping and `key=value` overrides. Returns the run folder.

    A mapping may hold paths, functions and a `datasets.Dataset`.
    """
    return _train(_load(config, overrides))


def sft(config: _ConfigSource, overrides: Sequence[str] = ()) -> Path:
    """Do what `vlrl sft` does: train on each row's response. Returns the run folder, which is a `model.path`."""
    return _train(_load(config, overrides, supervised=True))


def evaluate(config: _ConfigSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Do what `vlrl eval` does. Returns what it writes to summary.json."""
    loaded = _load(config, overrides)
    from vlrl.commands import evaluate as command

    return command.evaluate(loaded)


def _load(config: _ConfigSource, overrides: Sequence[str], supervised: bool = False) -> "Config":
    from vlrl.config import load_config

    if isinstance(config, Mapping):
        from vlrl.commands.objects import with_objects_as_paths

        config = with_objects_as_paths(config)
    return load_config(config, overrides, supervised)


def _train(config: "Config") -> Path:
    from vlrl.commands import train as command  # This imports torch, so it waits until the config is checked.

    return command.train(config)


def __getattr__(name: str) -> Any:
    if name == "grading":
        return importlib.import_module("vlrl.grading")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'vlrl' has no attribute {name!r}")
