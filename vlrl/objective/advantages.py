"""From each group's rewards to its advantages. A built-in estimator is a plain function of `GroupScores`."""

import copy
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlrl.config.sections.grpo import AdvantageConfig, OverlongBuffer
from vlrl.errors import UserError
from vlrl.objective.functions import call_checked, find_function

Values = NDArray[np.float64]
_WHITENING_EPS = 1e-8


@dataclass(frozen=True, kw_only=True)
class GroupScores:
    """One group's scores, with one value per completion in each array. Masked completions are left out."""

    rewards: Values
    """The weighted sums of the domain's rewards."""
    token_counts: NDArray[np.int64]
    parts: Mapping[str, Values] = field(default_factory=dict)
    """The values of each named part, before weighting. A completion that lacks a part has 0 there."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """The weight of each part that `rewards` sums."""
    domain: str = ""
    has_part: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    """For each part, false where that reward did not apply to the completion."""


def overlong_penalty(length: int, max_tokens: int, buffer: OverlongBuffer) -> float:
    """DAPO's penalty, which grows over the last `buffer.tokens` tokens before the limit."""
    excess_tokens = max(0, length - (max_tokens - buffer.tokens))
    return -buffer.factor * excess_tokens / buffer.tokens


def grpo(group: GroupScores, config: AdvantageConfig) -> Values:
    if config.scale == "group":
        return _standardised(group.rewards, config)
    return _centred(group.rewards)  # Under `scale: batch`, `group_advantages` divides once it has all groups.


def rloo(group: GroupScores, _: AdvantageConfig) -> Values:
    """Each reward minus the mean of the others, which is the centred reward times n / (n - 1)."""
    count = len(group.rewards)
    return _centred(group.rewards) * count / max(1, count - 1)


def reinforce_pp(group: GroupScores, _: AdvantageConfig) -> Values:
    return _centred(group.rewards)


def gdpo(group: GroupScores, config: AdvantageConfig) -> Values:
    """Each reward is standardised apart, among the completions that it applies to."""
    total = np.zeros_like(group.rewards)
    all_completions = slice(None)
    for name, weight in group.weights.items():
        applies = group.has_part.get(name, all_completions)
        total[applies] += weight * _standardised(group.parts[name][applies], config)
    return total


_BUILT_INS = {function.__name__: function for function in (grpo, rloo, reinforce_pp, gdpo)}


def estimator(config: AdvantageConfig, reload: bool = True) -> Callable[[GroupScores], Values]:
    """Find the configured estimator, or raise a UserError."""
    if config.estimator in _BUILT_INS:
        built_in = _BUILT_INS[config.estimator]
        return lambda group: built_in(group, config)
    function = find_function("grpo.advantage.estimator", config.estimator, _BUILT_INS, {}, reload)
    return lambda group: _checked(f"grpo.advantage.estimator: {config.estimator}", function, group)


def group_advantages(groups: Sequence[GroupScores], config: AdvantageConfig) -> list[Values]:
    """Run the estimator on each group, and then the steps that need all groups: scaling and whitening."""
    estimate = estimator(config, reload=False)
    advantages = []
    for group in groups:
        if len(group.rewards) == 0:  # All of its completions are masked.
            advantages.append(group.rewards)
        else:
            advantages.append(estimate(group))
    if config.estimator in ("reinforce_pp", "gdpo"):  # Each group's mean is 0, so standardising only divides.
        advantages = _divided(advantages, spread_of=advantages, config=config)
    elif config.estimator == "grpo" and config.scale == "batch":
        advantages = _divided(advantages, spread_of=[group.rewards for group in groups], config=config)
    advantages = [_clipped(values, config.reward_clip) for values in advantages]
    if config.whiten:
        advantages = _whitened(advantages, groups)
    return [_clipped(values, config.clip) for values in advantages]


def _whitened(advantages: Sequence[Values], groups: Sequence[GroupScores]) -> list[Values]:
    """Standardise the advantages over the tokens of each domain."""
    whitened = list(advantages)
    for domain in {group.domain for group in groups}:
        places = [place for place, group in enumerate(groups) if group.domain == domain]
        by_token = np.concatenate([advantages[place].repeat(groups[place].token_counts) for place in places])
        if len(by_token) < 2:
            continue
        deviation = np.sqrt(by_token.var(ddof=1) + _WHITENING_EPS)
        for place in places:
            whitened[place] = (advantages[place] - by_token.mean()) / deviation
    return whitened


def _centred(values: Values) -> Values:
    are_all_equal = (values == values[:1]).all()
    if are_all_equal:
        # Subtracting the mean could leave a rounding error, which the division by eps would turn into an advantage.
        return np.zeros_like(values)
    return values - values.mean()


def _standardised(values: Values, config: AdvantageConfig) -> Values:
    (standardised,) = _divided([_centred(values)], spread_of=[values], config=config)
    return standardised


def _divided(groups: list[Values], spread_of: list[Values], config: AdvantageConfig) -> list[Values]:
    """Divide each group's values by the standard deviation of all of `spread_of`."""
    if not any(values.any() for values in groups):
        return groups
    deviation = np.concatenate(spread_of).std(ddof=1 if config.std == "sample" else 0)
    return [values / (deviation + config.eps) for values in groups]


def _clipped(values: Values, limit: float | None) -> Values:
    return values if limit is None else values.clip(-limit, limit)


def _checked(label: str, function: Callable[[GroupScores], Any], group: GroupScores) -> Values:
    returned = call_checked(label, function, copy.deepcopy(group))
    try:
        numbers = returned.tolist() if hasattr(returned, "tolist") else returned  # It may be a tensor.
        values = np.array(numbers, np.float64)
    except (TypeError, ValueError):
        values = None
    if values is None or values.shape != group.rewards.shape:
        described = reprlib.repr(returned) if values is None or returned is None else f"the shape {values.shape}"
        raise UserError(
            f"{label} returned {described}, and should return one number for each of {len(group.rewards)} completions"
        )
    if not np.isfinite(values).all():
        raise UserError(f"{label} returned NaN or infinity for the rewards {reprlib.repr(group.rewards.tolist())}")
    return values
