"""GRPO's arithmetic, as pure tensor functions: advantages, KL, the policy loss and its denominators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlrl.config.schema import AdvantageConfig, GrpoConfig, KlEstimator, OverlongBuffer

_MAX_LOG_RATIO = 20.0
_MAX_K3 = 10.0
_WHITENING_EPS = 1e-8


def overlong_penalty(length: int, max_tokens: int, buffer: OverlongBuffer) -> float:
    return -buffer.factor * max(0, length - (max_tokens - buffer.tokens)) / buffer.tokens


def advantages(
    rewards: Sequence[Tensor],
    config: AdvantageConfig,
    lengths: Sequence[Tensor] | None = None,
    domains: Sequence[str] | None = None,
) -> list[Tensor]:
    """One tensor per group, in and out. Whitening weighs responses by `lengths`, within each domain."""

    def deviation(values: Tensor) -> Tensor:
        return values.std(correction=int(config.std == "sample"))

    result = []
    for group in rewards:
        # Compared, not computed: rounding in the mean, divided by eps, would give equal rewards an advantage.
        if (group == group[:1]).all():
            result.append(torch.zeros_like(group))
            continue
        centred = group - group.mean()
        if config.scale != "none":
            centred = centred / (deviation(group if config.scale == "group" else torch.cat([*rewards])) + config.eps)
        result.append(_clipped(centred, config.reward_clip))
    if config.whiten:
        assert lengths is not None
        domains = domains or [""] * len(result)
        for domain in set(domains):
            members = [i for i, own in enumerate(domains) if own == domain]
            tokens = torch.cat([result[i].repeat_interleave(lengths[i]) for i in members])
            if len(tokens) > 1:
                for i in members:
                    result[i] = (result[i] - tokens.mean()) * torch.rsqrt(tokens.var() + _WHITENING_EPS)
    return [_clipped(group, config.clip) for group in result]


def _clipped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    gap = reference_logprobs - logprobs
    if estimator == "k1":
        return -gap
    if estimator == "abs":
        return gap.abs()
    if estimator == "k2":
        return gap.square() / 2
    gap = _clipped(gap, _MAX_LOG_RATIO)
    return (gap.expm1() - gap).clamp(max=_MAX_K3)


def loss_weights(lengths: Tensor, truncated: Tensor, config: GrpoConfig, max_completion_tokens: int) -> Tensor:
    """For each response of a whole update, the weight of each of its tokens in the loss.

    With the denominators fixed here, a pack's loss is a plain sum, and no split of the update changes the gradient.
    """
    lengths = lengths.double().masked_fill(truncated & config.overlong_filter, 0)
    counted = (lengths > 0).double()
    responses = max(1.0, len(lengths) if config.count_empty_sequences else float(counted.sum()))
    if config.aggregation == "token_mean":
        return counted / lengths.sum().clamp(min=1)
    if config.aggregation == "seq_mean_token_mean":
        return counted / (responses * lengths.clamp(min=1))
    return counted / (responses * (max_completion_tokens if config.aggregation == "constant" else 1))


class TokenLosses(NamedTuple):
    loss: Tensor
    kl: Tensor
    clipped: Tensor


def token_losses(
    logprobs: Tensor,
    old_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
    sequence: Tensor,
    config: GrpoConfig,
    importance: Tensor | float = 1.0,
) -> TokenLosses:
    """Every argument has one value per token; `sequence` numbers each token's response."""
    log_ratio = logprobs - old_logprobs
    if config.ratio_level == "sequence":
        counts = torch.bincount(sequence)
        means = log_ratio.new_zeros(len(counts)).index_add(0, sequence, log_ratio) / counts.clamp(min=1)
        log_ratio = means.index_select(0, sequence)
    ratio = _clipped(log_ratio, _MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    loss = torch.maximum(unclipped, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
    if config.dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * config.dual_clip), loss)
    kl = torch.zeros_like(loss)
    if reference_logprobs is not None:
        kl = kl_penalty(logprobs, reference_logprobs, config.kl_estimator)
    return TokenLosses(importance * loss + config.kl_coef * kl, kl, loss != unclipped)


def importance_weights(trainer_logprobs: Tensor, engine_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, for tokens drawn from weights that the trainer has since left."""
    return _clipped(trainer_logprobs - engine_logprobs, _MAX_LOG_RATIO).exp().clamp(max=cap)
