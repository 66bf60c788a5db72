"""Per-token estimates of the KL divergence from the reference."""

from torch import Tensor

from vlrl.config.sections.grpo import KlEstimator
from vlrl.objective.limits import MAX_LOG_RATIO, clamped

_MAX_K3 = 10.0


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    gap = reference_logprobs - logprobs
    if estimator == "k1":
        return -gap
    if estimator == "abs":
        return gap.abs()
    if estimator == "k2":
        return gap.square() / 2
    gap = clamped(gap, MAX_LOG_RATIO)
    return (gap.expm1() - gap).clamp(max=_MAX_K3)
