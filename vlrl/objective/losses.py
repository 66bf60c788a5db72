"""The policy loss of each token. A built-in loss is a plain function of `Tokens`, as a user's is."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vlrl.objective.limits import MAX_LOG_RATIO, clamped


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The sampled tokens of some whole completions. Each field is flat, with one value per token."""

    logprobs: Tensor
    """The log-probs under the policy that is being trained. They carry the gradient."""
    old_logprobs: Tensor
    """The log-probs before the step's first update."""
    reference_logprobs: Tensor | None
    """The log-probs under the reference, or None if the run has none."""
    advantages: Tensor
    entropy: Tensor
    completion: Tensor
    """The index of the token's completion, from 0."""


def importance_ratio(tokens: Tokens, level: str) -> Tensor:
    """The new policy's probability over the old one's. At `sequence`, GSPO's geometric mean over the completion."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    completion = tokens.completion
    if level == "sequence":
        counts = torch.bincount(completion)
        sums = log_ratio.new_zeros(len(counts)).index_add(0, completion, log_ratio)
        means = sums / counts.clamp(min=1)
        log_ratio = means.index_select(0, completion)
    return clamped(log_ratio, MAX_LOG_RATIO).exp()


def clip(tokens: Tokens, *, ratio_level: str, clip_low: float, clip_high: float, dual_clip: float | None) -> Tensor:
    """PPO's clipped surrogate."""
    ratio = importance_ratio(tokens, ratio_level)
    advantages = tokens.advantages
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(unclipped, clipped)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss


def cispo(tokens: Tokens, *, ratio_level: str, clip_low: float, clip_high: float) -> Tensor:
    """MiniMax-M1's loss clips the ratio as a weight, so that no token loses its gradient."""
    weight = importance_ratio(tokens, ratio_level).detach().clamp(1 - clip_low, 1 + clip_high)
    return -weight * tokens.advantages * tokens.logprobs


def sapo(tokens: Tokens, *, ratio_level: str, tau_pos: float = 1.0, tau_neg: float = 1.05) -> Tensor:
    """Soft Adaptive Policy Optimization: a sigmoid gate in place of the clip, with slope 1 where the ratio is 1."""
    tau = torch.full_like(tokens.advantages, tau_neg).masked_fill(tokens.advantages > 0, tau_pos)
    gate = torch.sigmoid(tau * (importance_ratio(tokens, ratio_level) - 1))
    return -tokens.advantages * gate * 4 / tau


def sft(tokens: Tokens) -> Tensor:
    return -tokens.logprobs


def importance_weights(
    trainer_logprobs: Tensor, engine_logprobs: Tensor, cap: float, mode: Literal["truncate", "mask"] = "truncate"
) -> Tensor:
    """Correct for tokens that the engine drew from other probabilities than the trainer's, as it does under lag."""
    ratio = clamped(trainer_logprobs - engine_logprobs, MAX_LOG_RATIO).exp()
    if mode == "truncate":
        return ratio.clamp(max=cap)
    return ratio.masked_fill(ratio > cap, 0)
