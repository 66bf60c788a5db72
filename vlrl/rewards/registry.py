"""From a reward's `type` to its code: checked without running it, or loaded in a worker."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import reprlib
import symtable
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vlrl.errors import UserError, suggest
from vlrl.rewards.accuracy import Accuracy
from vlrl.rewards.base import BuiltIn
from vlrl.rewards.detection import Detection
from vlrl.rewards.format import Format
from vlrl.rewards.gsm8k import Gsm8k
from vlrl.rewards.math import Math

if TYPE_CHECKING:
    from vlrl.config.schema import Config, DomainConfig, RewardConfig

ENTRY_POINT_GROUP = "vlrl.rewards"
BUILT_INS: dict[str, Any] = {"accuracy": Accuracy, "detection": Detection, "format": Format}
BUILT_INS |= {"gsm8k": Gsm8k, "math": Math}


def check_rewards(config: Config) -> None:
    """Refuse what is wrong with the config's rewards, without importing any of the user's."""
    for name, domain in config.domains.items():
        for index, reward in enumerate(domain.rewards):
            try:
                _check_built_in(reward) if reward.type in BUILT_INS else _check_exists(reward.type)
            except ValueError as error:
                raise UserError(f"domains.{name}.rewards.{index}.{error}") from None


def truth_problem(domain: DomainConfig, ground_truth: Any, columns: Mapping[str, Any], image_count: int) -> str | None:
    """Why one of the domain's built-in rewards cannot read this row's truth."""
    for reward in domain.rewards:
        if reward.type in BUILT_INS:
            try:
                BUILT_INS[reward.type](**reward.options).check_truth(ground_truth, columns, image_count)
            except ValueError as error:
                return f"the {reward.type} reward cannot read the ground truth {reprlib.repr(ground_truth)}: {error}"
    return None


def _check_built_in(reward: RewardConfig) -> None:
    options = [field.name for field in fields(BUILT_INS[reward.type])]
    for key in reward.options:
        if key not in options:
            fix = suggest(key, [*options, "name", "weight"])
            raise ValueError(f"{key}: the {reward.type} reward has no such option; {fix}")
    if reward.per != "sample":
        raise ValueError("per: built-in rewards score one sample at a time; remove this key")
    BUILT_INS[reward.type](**reward.options)


def _check_exists(kind: str) -> None:
    where, colon, name = kind.rpartition(":")
    if not colon:
        installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP).names
        if kind not in installed:
            fix = suggest(kind, [*BUILT_INS, *installed])
            raise ValueError(f"type: unknown reward {kind!r}; {fix} (write your own as file.py:name or module:name)")
    elif not where or not name.isidentifier():
        raise ValueError(f"type: {kind!r} should be file.py:name or module:name")
    elif where.endswith(".py"):
        _check_file(Path(where).expanduser(), name)
    elif not _module_exists(where):
        raise ValueError(f"type: there is no module {where}; install it, or name a file, as in my_rewards.py:{name}")


def _check_file(path: Path, name: str) -> None:
    try:
        source = importlib.util.decode_source(path.read_bytes())
        names = set(symtable.symtable(source, str(path), "exec").get_identifiers())
    except OSError as error:
        raise ValueError(f"type: cannot read {path.absolute()}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"type: {path} is not valid Python: {error}") from None
    makes_names = any(way in source for way in ("import *", "__getattr__", "globals()"))
    if name not in names and not makes_names:
        raise ValueError(f"type: {path} does not define {name}" + (f"; {suggest(name, names)}" if names else ""))


def _module_exists(dotted: str) -> bool:
    """importlib's own search would import the parent packages."""
    top, *rest = dotted.split(".")
    if not top.isidentifier() or top == "__main__":
        return False
    find = importlib.machinery.PathFinder.find_spec
    spec = importlib.util.find_spec(top) or find(top, [os.getcwd()])
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = find(part, folders)
    return spec is not None


def load_reward(kind: str, options: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Import a reward and give it its options: a class in its constructor, a function with each call."""
    where, colon, name = kind.rpartition(":")
    if kind in BUILT_INS:
        target = BUILT_INS[kind]
    elif not colon:
        target = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)[kind].load()
    elif where.endswith(".py"):
        target = getattr(_import_file(Path(where).expanduser().resolve()), name)
    else:
        target = getattr(importlib.import_module(where), name)
    if inspect.isclass(target):
        target, options = target(**options), {}
    if isinstance(target, BuiltIn):
        target.warm_up()
    try:
        inspect.signature(target, follow_wrapped=False).bind(None, **options)
    except TypeError as error:
        call = ", ".join(["sample", *(f"{key}=…" for key in options)])
        raise UserError(f"it cannot be called as {name}({call}): {error}") from None
    return functools.partial(target if inspect.isroutine(target) else target.__call__, **options)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    name = f"vlrl_user_{len(sys.modules)}_{path.stem}"  # a file named math.py must not replace that module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
