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
from vlrl.rewards.box_reward import BoxReward
from vlrl.rewards.checked_score import CheckedScore, checked
from vlrl.rewards.choice import Choice
from vlrl.rewards.detection import Detection
from vlrl.rewards.environment import EnvironmentReward
from vlrl.rewards.format import Format
from vlrl.rewards.grounding import Grounding
from vlrl.rewards.gsm8k import Gsm8k
from vlrl.rewards.interval import Interval
from vlrl.rewards.judge import Judge
from vlrl.rewards.math import Math
from vlrl.rewards.orsta import OrstaMath
from vlrl.rewards.point import Point
from vlrl.rewards.text import TextMatch
from vlrl.rewards.tool_use import ToolUse
from vlrl.types import BoxFrame, Sample, Score
from vlrl.workers.protocol import describe
from vlrl.workers.user_code import check_named, load_named

if TYPE_CHECKING:
    from vlrl.config.schema import Config
    from vlrl.config.sections.domains import DomainConfig, RewardConfig

ENTRY_POINT_GROUP = "vlrl.rewards"
BUILT_INS: dict[str, Any] = {
    "accuracy": Accuracy,
    "choice": Choice,
    "detection": Detection,
    "environment": EnvironmentReward,
    "format": Format,
    "grounding": Grounding,
    "gsm8k": Gsm8k,
    "interval": Interval,
    "judge": Judge,
    "math": Math,
    "orsta_math": OrstaMath,
    "point": Point,
    "text": TextMatch,
    "tool_use": ToolUse,
}


@functools.lru_cache(maxsize=1)
def _entry_points(_import_path: tuple[str, ...]) -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)


def built_ins(domain: DomainConfig) -> Iterator[tuple[str, BuiltIn]]:
    for reward in domain.rewards:
        if reward.type in BUILT_INS:
            yield reward.type, BUILT_INS[reward.type](**reward.options)


def scores_groups(reward: RewardConfig) -> bool:
    if reward.type in ADAPTERS:
        return ADAPTERS[reward.type].per_group
    return reward.per == "group"


def may_judge_answer(reward: RewardConfig) -> bool:
    """Whether it can say that an answer is correct. A user's reward may, unless it waits for that verdict itself."""
    if reward.type in BUILT_INS:
        return BUILT_INS[reward.type].judges_answer
    return not reward.only_if_correct


def check_rewards(config: Config) -> None:
    """Refuse what is wrong with the config's rewards, without importing any of the user's."""
    for name, domain in config.domains.items():
        for index, reward in enumerate(domain.rewards):
            try:
                _check(reward)
            except ValueError as error:
                raise UserError(f"domains.{name}.rewards.{index}.{error}") from error
        if not domain.environment and any(reward.type == "environment" for reward in domain.rewards):
            raise UserError(f"domains.{name}.rewards: the environment reward needs domains.{name}.environment")
        conditional = [reward.label for reward in domain.rewards if reward.only_if_correct]
        has_grader = any(may_judge_answer(reward) for reward in domain.rewards if not reward.only_if_correct)
        if conditional and not has_grader:
            raise UserError(
                f"domains.{name}.rewards: {conditional[0]} pays only for a correct answer (only_if_correct), so it "
                "needs a reward that judges the answer, such as accuracy"
            )


def require_box_frame(config: Config, box_frame: BoxFrame | None) -> None:
    """Refuse a built-in reward or tool that reads boxes, if it is not known how the model writes them."""
    if box_frame is not None:
        return
    for name, domain in config.domains.items():
        readers = [f"rewards: the {kind} reward" for kind, reward in built_ins(domain) if isinstance(reward, BoxReward)]
        readers += ["tools: the zoom tool" for tool in domain.tools if tool.type == "zoom"]
        if readers:
            raise UserError(
                f"domains.{name}.{readers[0]} must know how the model writes boxes. Set model.box_frame to pixels "
                "(of the image as the model sees it) or to grid_1000"
            )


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
    installed = _entry_points(tuple(sys.path))
    if kind in installed.names and (kind in BUILT_INS or kind in ADAPTERS):
        raise ValueError(
            f"type: {kind} is built in, and an installed package has taken that name too. Rename its entry point, or "
            f"uninstall it; to use the package's reward, write type: {installed[kind].value}"
        )
    if kind in BUILT_INS:
        _check_built_in(reward)
    elif kind in ADAPTERS:
        if reward.per != "sample":
            raise ValueError(f"per: {kind} decides how its functions are called; remove this key")
        function = reward.options.get("function")
        if not isinstance(function, str):
            raise ValueError(f'function: name the {kind} reward to run, as in "my_rewards.py:compute_score"')
        _check_named("function", function, registered=kind == "swift")
    elif ":" in kind:
        _check_named("type", kind)
    elif kind not in installed.names:
        fix = suggest(kind, [*BUILT_INS, *ADAPTERS, *installed.names])
        raise ValueError(f"type: unknown reward {kind!r}; {fix} (write your own as file.py:name or module:name)")


def _check_named(key: str, named: str, registered: bool = False) -> None:
    try:
        check_named(named, registered)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


def _check_built_in(reward: RewardConfig) -> None:
    options = [field.name for field in fields(BUILT_INS[reward.type])]
    for key in reward.options:
        if key not in options:
            fix = suggest(key, [*options, "name", "weight", "only_if_correct"])
            raise ValueError(f"{key}: the {reward.type} reward has no such option; {fix}")
    if reward.per != "sample":
        raise ValueError("per: built-in rewards score one sample at a time; remove this key")
    BUILT_INS[reward.type](**reward.options)


def load_reward(kind: str, options: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Import a reward and give it its options: a class in its constructor, a function with each call."""
    if kind in BUILT_INS:
        built_in = BUILT_INS[kind](**options)
        built_in.warm_up()
        return built_in
    if kind in ADAPTERS:
        return ADAPTERS[kind](**options).reward()
    target = load_named(kind) if ":" in kind else _entry_points(tuple(sys.path))[kind].load()
    if inspect.isclass(target):
        target = target(**options)
        options = {}
    try:
        inspect.signature(target, follow_wrapped=False).bind(None, **options)
    except TypeError as error:
        call = ", ".join(["sample", *(f"{key}=…" for key in options)])
        raise UserError(f"it cannot be called as {kind.rpartition(':')[2]}({call}): {error}") from error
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
        if self.type in BUILT_INS:
            return ""
        named = str(self.options.get("function")) if self.type in ADAPTERS else self.type
        file_or_module = named.rpartition(":")[0]
        return file_or_module or named  # An entry point has only a name.

    def load(self) -> Callable[[Any], Any]:
        return load_reward(self.type, self.options)

    def result(self, loaded: Any, sample: Sample, returned: Any) -> CheckedScore | str:
        if not isinstance(loaded, BuiltIn):
            return checked(returned, sample, final_answer(sample.response))
        if loaded.judges_answer and not isinstance(returned, Score):
            returned = Score(returned, correct=returned >= 1)
        return checked(returned, sample, loaded.answer(sample))

    def failure(self, error: BaseException) -> str:
        return describe(error)
