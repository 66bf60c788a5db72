"""A training step's metrics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from vlrl.types import ScoredGroup, tool_counts

# These mean nothing in supervised training.
_OF_ROLLOUTS: tuple[str, ...] = (
    "reward/",
    "error_rate/",
    "entropy/",
    "groups/",
    "turns/",
    "tools/",
    "length/truncated",
    "lag_steps",
)
_OF_ROLLOUTS += ("logprob_gap", "kl", "clip_share", "tokens/generated", "time/reference")


def step_metrics(
    step: int, drawn: Sequence[ScoredGroup], trained: Mapping[str, float], seconds: Mapping[str, float]
) -> dict[str, float]:
    """Rewards are over all groups drawn, so that dynamic sampling does not bias their curves."""
    means: dict[str, list[float]] = defaultdict(list)
    surprisals: dict[str, list[np.ndarray]] = defaultdict(list)  # their mean estimates the entropy
    for group in drawn:
        domain = group.prompt.domain
        if graded := all(outcome.has_rewards for outcome in group.outcomes):
            means["groups/equal_share"].append(not group.rewards_differ)
            means[f"groups/equal_share/{domain}"].append(not group.rewards_differ)
        for completion, outcome in zip(group.completions, group.outcomes, strict=True):
            means["length/mean"].append(completion.sampled_count)
            means["turns/mean"].append(len(completion.turns))
            means["length/truncated_share"].append(completion.finish_reason == "length")
            means[f"error_rate/{domain}"].append(outcome.error is not None)
            surprisals[domain].append(-completion.logprobs)
            if graded and not outcome.masked:
                means["reward/mean"].append(outcome.reward)
                means[f"reward/{domain}"].append(outcome.reward)
                for name, value in outcome.parts.items():
                    means[f"reward/{domain}/{name}"].append(value)
    versions = [completion.weights_version for group in drawn for completion in group.completions]
    generated = sum(means["length/mean"])
    metrics = {
        "step": step,
        "reward/mean": 0.0,
        **{name: fmean(values) for name, values in sorted(means.items())},
        **{f"entropy/{domain}": float(np.concatenate(found).mean()) for domain, found in sorted(surprisals.items())},
        "reward/errors": sum(outcome.error is not None for group in drawn for outcome in group.outcomes),
        **{f"tools/{name}": count for name, count in tool_counts(drawn).items()},
        "groups/drawn": len(drawn),
        "length/max": max(means["length/mean"]),
        "tokens/generated": generated,
        "lag_steps": step - 1 - min(versions),
        **trained,
        **{f"time/{stage}": value for stage, value in seconds.items()},
        "tokens_per_second/update": trained["tokens/trained"] / trained["time/update"],
        "tokens_per_second/step": generated / seconds["step"],
    }
    if "generate" not in seconds:
        return {name: value for name, value in metrics.items() if not name.startswith(_OF_ROLLOUTS)}
    return metrics | {"tokens_per_second/generate": generated / seconds["generate"]}
