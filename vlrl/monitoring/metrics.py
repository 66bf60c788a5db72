"""A training step's metrics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from vlrl.rollout.source import StepGroups
from vlrl.types import ScoredGroup, tool_counts

# These compare the policy with the engine or the reference, so they mean nothing where no tokens were sampled.
_NEED_SAMPLES = ("logprob_gap", "kl", "clip_share", "time/reference")


def step_metrics(
    step: int, taken: StepGroups, trained: Mapping[str, float], seconds: Mapping[str, float]
) -> dict[str, float]:
    """Rewards and lengths cover all the groups drawn, so that dynamic sampling does not bias their curves."""
    groups = taken.drawn or taken.groups
    lengths = [completion.sampled_count for group in groups for completion in group.completions]
    metrics = {
        "step": step,
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        **trained,
        **{f"time/{stage}": value for stage, value in seconds.items()},
        "tokens_per_second/update": trained["tokens/trained"] / trained["time/update"],
        "tokens_per_second/step": sum(lengths) / seconds["step"],
    }
    if not taken.drawn:
        return {name: value for name, value in metrics.items() if name not in _NEED_SAMPLES}
    return {
        "step": step,
        **_reward_metrics(taken.drawn),
        **_sampling_metrics(step, taken.drawn),
        **_episode_metrics(taken.drawn),
        **metrics,
        "tokens/generated": sum(lengths),
        "tokens_per_second/generate": sum(lengths) / seconds["generate"],
    }


def _reward_metrics(drawn: Sequence[ScoredGroup]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for group in drawn:
        domain = group.prompt.domain
        has_rewards = all(outcome.has_rewards for outcome in group.outcomes)
        if has_rewards:
            values["groups/equal_share"].append(not group.rewards_differ)
            values[f"groups/equal_share/{domain}"].append(not group.rewards_differ)
        for outcome in group.outcomes:
            values[f"error_rate/{domain}"].append(outcome.error is not None)
            if has_rewards and not outcome.masked:
                values["reward/mean"].append(outcome.reward)
                values[f"reward/{domain}"].append(outcome.reward)
                for name, value in outcome.parts.items():
                    values[f"reward/{domain}/{name}"].append(value)
    means = {name: fmean(values[name]) for name in sorted(values)}
    errors = sum(outcome.error is not None for group in drawn for outcome in group.outcomes)
    return {"reward/mean": 0.0, **means, "reward/errors": errors}


def _sampling_metrics(step: int, drawn: Sequence[ScoredGroup]) -> dict[str, float]:
    completions = [completion for group in drawn for completion in group.completions]
    versions = [completion.weights_version for completion in completions if completion.sampled_count]
    # The mean surprisal of the sampled tokens estimates the entropy.
    surprisals: dict[str, list[np.ndarray]] = defaultdict(list)
    for group in drawn:
        for completion in group.completions:
            if completion.sampled_count:
                surprisals[group.prompt.domain].append(-completion.logprobs)
    entropies = {f"entropy/{name}": float(np.concatenate(surprisals[name]).mean()) for name in sorted(surprisals)}
    tools = {f"tools/{name}": count for name, count in tool_counts(drawn).items()}
    return {
        "length/truncated_share": fmean(completion.finish_reason == "length" for completion in completions),
        "turns/mean": fmean(len(completion.turns) for completion in completions),
        **entropies,
        **tools,
        "groups/drawn": len(drawn),
        "lag_steps": step - 1 - min(versions, default=step - 1),
    }


def _episode_metrics(drawn: Sequence[ScoredGroup]) -> dict[str, float]:
    """For each domain with tools or an environment: its episodes' turns, and how they ended."""
    values: dict[str, list[float]] = defaultdict(list)
    for group in drawn:
        domain = group.prompt.domain
        for completion, outcome in zip(group.completions, group.outcomes, strict=True):
            if completion.ending not in (None, "error"):
                values[f"turns/{domain}"].append(len(completion.turns))
                values[f"out_of_turns/{domain}"].append(completion.ending == "max_turns")
                values[f"success/{domain}"].append(bool(outcome.correct))
    return {name: fmean(values[name]) for name in sorted(values)}
