"""Log-probs from hidden states, in chunks: the tokens x vocabulary matrix never exists whole, forward or backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vlrl.models.cpu_linear import linear
from vlrl.models.truncation import log_kept_mass

CHUNK_CELLS = {"cpu": 1 << 24, "cuda": 1 << 28}
_BARRED_LOGIT = -1e30  # This is finite, so that a shard that holds only barred ids still gives a number.


class TokenScores(NamedTuple):
    """One value for each sampled token of a pack."""

    logprobs: Tensor
    """What the loss uses: after the temperature, and with the barred ids masked."""
    entropy: Tensor
    """The entropy of that same distribution."""
    sampling_logprobs: Tensor
    """After top-k and top-p too, as an engine reports them. They carry no gradient."""


@dataclass(frozen=True)
class Head:
    """The language-model head and its log-softmax, as one function of the hidden states."""

    barred: Tensor
    """A flag for each id of the whole vocabulary."""
    temperature: float
    fused: Callable[[Callable[..., Any]], Callable[..., Any]]
    first_id: int = 0
    """The first id of this rank's rows, when `group` splits the vocabulary."""
    group: dist.ProcessGroup | None = None
    top_k: int | None = None
    top_p: float = 1.0
    logit_cap: float | None = None

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> TokenScores:
        """Under a split vocabulary, the gradient for `hidden` is this rank's part of a sum."""
        logprobs, entropy, sampling_logprobs = _Scores.apply(hidden, weight, targets - self.first_id, self)
        # No engine samples a barred id. One that arrives all the same has no probability to learn from.
        return TokenScores(logprobs.masked_fill(self.barred[targets], 0.0), entropy, sampling_logprobs)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Gemma's soft cap, in float32."""
    if cap is None:
        return logits
    return cap * torch.tanh(logits.float() / cap)


def _statistics(logits: Tensor, targets: Tensor, barred: Tensor, temperature: float, cap: float | None) -> Tensor:
    """Three rows: the target's logit, the log of the softmax's denominator, and the mean scaled logit.

    The steps work in place where they can, since without compilation fresh memory costs more than the arithmetic.
    """
    logits = capped(logits, cap).float()
    scaled = logits / temperature
    masked = scaled.masked_fill(barred, _BARRED_LOGIT)
    highest = masked.amax(1, keepdim=True)
    weights = masked.sub_(highest).exp_()
    total = weights.sum(1)
    log_total = highest[:, 0] + total.log()
    mean = weights.mul_(scaled).sum(1) / total
    # A target in another rank's part of the vocabulary counts as 0 here.
    nearest = targets.clamp(0, logits.shape[1] - 1)
    target_logits = logits.gather(1, nearest[:, None])[:, 0] * (nearest == targets)
    return torch.stack([target_logits, log_total, mean])


def _logit_gradient(
    logits: Tensor, targets: Tensor, barred: Tensor, temperature: float, cap: float | None, saved: Tensor
) -> Tensor:
    """For a scaled logit z with probability p, a log-prob's slope is is_target - p, and the entropy's p (mean - z)."""
    log_total, mean, for_logprobs, for_entropy = saved[:, :, None]
    capped_logits = capped(logits, cap).float()
    scaled = capped_logits / temperature
    probabilities = scaled.masked_fill(barred, _BARRED_LOGIT).sub_(log_total).exp_()
    factors = scaled.neg_().add_(mean).mul_(for_entropy).sub_(for_logprobs)
    gradient = probabilities.mul_(factors)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    at_targets = factors.copy_(is_target).mul_(for_logprobs)
    gradient.add_(at_targets).div_(temperature)
    if cap is not None:
        gradient.mul_(1 - (capped_logits / cap).square())
    return gradient.to(logits.dtype)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """The chunks are of even size, so that no remainder of one token makes the compiler specialise."""
    token_count = len(hidden)
    count = math.ceil(token_count * len(weight) / CHUNK_CELLS[hidden.device.type])
    return [slice(token_count * index // count, token_count * (index + 1) // count) for index in range(count)]


def _over_all_shards(statistics: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor]:
    """Combine the `_statistics` of the ranks that split the vocabulary."""
    shards = [statistics]
    if group is not None and group.size() > 1 and statistics.numel():
        shards = [torch.empty_like(statistics) for _ in range(group.size())]
        dist.all_gather(shards, statistics, group)
    target_logits, log_totals, means = torch.stack(shards, dim=1)
    log_total = log_totals.logsumexp(0)
    shares = (log_totals - log_total).exp()
    return target_logits.sum(0), log_total, (shares * means).sum(0)


class _Scores(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor]:
        barred = head.barred[head.first_id : head.first_id + len(weight)]
        statistics_of = head.fused(_statistics)
        statistics = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        log_kept = hidden.new_zeros(len(hidden), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = linear(hidden[rows], weight)
            statistics[:, rows] = statistics_of(logits, targets[rows], barred, head.temperature, head.logit_cap)
            if head.top_k or head.top_p < 1:
                logits = capped(logits, head.logit_cap).float()
                logits.div_(head.temperature).masked_fill_(barred, _BARRED_LOGIT)
                log_kept[rows] = log_kept_mass(logits, head.top_k, head.top_p, head.group)
            del logits  # Otherwise two chunks would be held while the next is computed.
        target_logits, log_total, mean = _over_all_shards(statistics, head.group)
        logprobs = target_logits / head.temperature - log_total
        entropy = log_total - mean
        sampling_logprobs = logprobs - log_kept
        ctx.save_for_backward(hidden, weight, targets, barred, log_total, mean)
        ctx.head = head
        ctx.mark_non_differentiable(sampling_logprobs)
        return logprobs, entropy, sampling_logprobs

    @staticmethod
    def backward(ctx: Any, for_logprobs: Tensor, for_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, barred, log_total, mean = ctx.saved_tensors
        head = ctx.head
        gradient_of = head.fused(_logit_gradient)
        saved = torch.stack([log_total, mean, for_logprobs, for_entropy])
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logits = linear(hidden[rows], weight)
            of_rows = saved[:, rows].contiguous()
            gradient = gradient_of(logits, targets[rows], barred, head.temperature, head.logit_cap, of_rows)
            del logits
            for_hidden[rows] = linear(gradient, weight.T)
            if for_weight is not None:
                for_weight.addmm_(gradient.T, hidden[rows])
        return for_hidden, for_weight, None, None
