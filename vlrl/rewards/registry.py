"""From a reward's `type` to its code: checked without running it, or loaded."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from vlrl.errors import UserError, suggest
from vlrl.grading.extract import final_answer
from vlrl.rewards.accuracy import Accuracy
from vlrl.rewards.adapters import ADAPTERS
from vlrl.rewards.base import BuiltIn
from vlrl.rewards.choice import Choice
from vlrl.rewards.detection import Detection
from vlrl.rewards.format import Format
from vlrl.rewards.grounding import Grounding
from vlrl.rewards.gsm8k import Gsm8k
from vlrl.rewards.judge import Judge
from vlrl.rewards.math import Math
from vlrl.rewards.point import Point
from vlrl.rewards.results import Result, checked
from vlrl.rewards.text import TextMatch
from vlrl.rewards.tool_use import ToolUse
from vlrl.types import Sample
from vlrl.workers.protocol import describe
from vlrl.workers.user_code import check_named, load_named

if TYPE_CHECKING:
    from vlrl.config.schema import Config
    from vlrl.config.sections.domains import DomainConfig, RewardConfig

ENTRY_POINT_GROUP = "vlrl.rewards"
# These names came before any entry point. A later one yields to a package that has taken it.
_RESERVED: dict[str, Any] = {
    "accuracy": Accuracy,
    "detection": Detection,
    "format": Format,
    "gsm8k": Gsm8k,
    "math": Math,
}
BUILT_INS: dict[str, Any] = {
    **_RESERVED,
    "choice": Choice,
    "grounding": Grounding,
    "judge": Judge,
    "point": Point,
    "text": TextMatch,
    "tool_use": ToolUse,
}


@functools.lru_cache(maxsize=1)
def _entry_points(_import_path: tuple[str, ...]) -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)


def _is_ours(kind: str, table: Mapping[str, Any]) -> bool:
    return kind in table and (kind in _RESERVED or kind not in _entry_points(tuple(sys.path)).names)


def built_ins(domain: DomainConfig) -> Iterator[tuple[str, BuiltIn]]:
    for reward in domain.rewards:
        if _is_ours(reward.type, BUILT_INS):
            yield reward.type, BUILT_INS[reward.type](**reward.options)


def scores_groups(reward: RewardConfig) -> bool:
    return ADAPTERS[reward.type].per_group if _is_ours(reward.type, ADAPTERS) else reward.per == "group"


def pays_for_tool_use(reward: RewardConfig) -> bool:
    return reward.type == "tool_use" and _is_ours(reward.type, BUILT_INS)


def check_rewards(config: Config) -> None:
    """Refuse what is wrong with the config's rewards, without importing any of the user's."""
    for name, domain in config.domains.items():
        for index, reward in enumerate(domain.rewards):
            try:
                _check(reward)
            except ValueError as error:
                raise UserError(f"domains.{name}.rewards.{index}.{error}") from None
        others = [reward for reward in domain.rewards if not pays_for_tool_use(reward)]
        if len(others) < len(domain.rewards) and all(reward.type == "format" for reward in others):
            raise UserError(f"domains.{name}.rewards: tool_use needs a reward that judges the answer, such as accuracy")


def truth_problem(domain: DomainConfig, row: Sample) -> str | None:
    """Why one of the domain's built-in rewards cannot read this row's truth."""
    for kind, reward in built_ins(domain):
        try:
            reward.check_truth(row)
        except ValueError as error:
            return f"the {kind} reward cannot read the ground truth {reprlib.repr(row.ground_truth)}: {error}"
    return None


def truth_doubts(domain: DomainConfig, row: Sample) -> Iterator[str]:
    """What the domain's built-in rewards take for a mistake in this row, as far as they can read it."""
    for kind, reward in built_ins(domain):
        with suppress(ValueError, TimeoutError):
            for doubt in reward.doubts(row):
                yield f"under the {kind} reward, {doubt}"


def _check(reward: RewardConfig) -> None:
    kind = reward.type
    if _is_ours(kind, BUILT_INS):
        _check_built_in(reward)
    elif _is_ours(kind, ADAPTERS):
        if reward.per != "sample":
            raise ValueError(f"per: {kind} decides how its functions are called; remove this key")
        if not isinstance(function := reward.options.get("function"), str):
            raise ValueError(f'function: name the {kind} reward to run, as in "my_rewards.py:compute_score"')
        _check_named("function", function, registered=kind == "swift")
    elif ":" in kind:
        _check_named("type", kind)
    elif kind not in (installed := _entry_points(tuple(sys.path)).names):
        fix = suggest(kind, [*BUILT_INS, *ADAPTERS, *installed])
        raise ValueError(f"type: unknown reward {kind!r}; {fix} (write your own as file.py:name or module:name)")


def _check_named(key: str, named: str, registered: bool = False) -> None:
    try:
        check_named(named, registered)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _check_built_in(reward: RewardConfig) -> None:
    options = [field.name for field in fields(BUILT_INS[reward.type])]
    for key in reward.options:
        if key not in options:
            fix = suggest(key, [*options, "name", "weight"])
            raise ValueError(f"{key}: the {reward.type} reward has no such option; {fix}")
    if reward.per != "sample":
        raise ValueError("per: built-in rewards score one sample at a time; remove this key")
    BUILT_INS[reward.type](**reward.options)


def load_reward(kind: str, options: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Import a reward and give it its options: a class in its constructor, a function with each call."""
    if _is_ours(kind, BUILT_INS):
        built_in = BUILT_INS[kind](**options)
        built_in.warm_up()
        return built_in
    if _is_ours(kind, ADAPTERS):
        return ADAPTERS[kind](**options).reward()
    target = load_named(kind) if ":" in kind else _entry_points(tuple(sys.path))[kind].load()
    if inspect.isclass(target):
        target, options = target(**options), {}
    try:
        inspect.signature(target, follow_wrapped=False).bind(None, **options)
    except TypeError as error:
        call = ", ".join(["sample", *(f"{key}=…" for key in options)])
        raise UserError(f"it cannot be called as {kind.rpartition(':')[2]}({call}): {error}") from None
    return functools.partial(target if inspect.isroutine(target) else target.__call__, **options)


@dataclass(frozen=True)
class Reward:
    """One reward of a domain, as its workers get it."""

    type: str
    options: Mapping[str, Any]

    @property
    def label(self) -> str:
        return f"the reward {self.type}"

    @property
    def user_code(self) -> str:
        named = str(self.options.get("function")) if _is_ours(self.type, ADAPTERS) else self.type
        return "" if _is_ours(self.type, BUILT_INS) else named.rpartition(":")[0] or named

    def load(self) -> Callable[[Any], Any]:
        return load_reward(self.type, self.options)

    def result(self, loaded: Any, sample: Sample, returned: Any) -> Result | str:
        answer = loaded.answer(sample) if isinstance(loaded, BuiltIn) else final_answer(sample.response)
        return checked(returned, sample, answer)

    def failure(self, error: BaseException) -> str:
        return describe(error)
