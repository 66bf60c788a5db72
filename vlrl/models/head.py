"""Log-probs from hidden states, in chunks: the tokens x vocabulary matrix never exists whole, forward or backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vlrl.models.cpu_linear import linear
from vlrl.models.truncation import log_kept_mass

CHUNK_CELLS = {"cpu": 1 << 24, "cuda": 1 << 28}
_BARRED_LOGIT = -1e30  # finite, so that a shard holding only barred ids stays a number


class TokenScores(NamedTuple):
    """One value per sampled token of a pack."""

    logprobs: Tensor  # over the temperature, with barred ids masked: what the loss uses
    entropy: Tensor  # of that same distribution
    sampling_logprobs: Tensor  # after top-k and top-p too, as an engine reports them; they carry no gradient


@dataclass(frozen=True)
class Head:
    """The language-model head and its log-softmax, as one function of the hidden states."""

    barred: Tensor  # a flag for each id of the whole vocabulary
    temperature: float
    fused: Callable[[Callable[..., Any]], Callable[..., Any]]
    first_id: int = 0  # of this rank's rows, when `group` splits the vocabulary
    group: dist.ProcessGroup | None = None
    top_k: int | None = None
    top_p: float = 1.0

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> TokenScores:
        """Under a split vocabulary, the gradient for `hidden` is this rank's part of a sum."""
        logprobs, entropy, sampling_logprobs = _Scores.apply(hidden, weight, targets - self.first_id, self)
        # No engine samples a barred id. One that arrives all the same has no probability to learn from.
        return TokenScores(logprobs.masked_fill(self.barred[targets], 0.0), entropy, sampling_logprobs)


def _statistics(logits: Tensor, targets: Tensor, barred: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    scaled = logits / temperature
    masked = scaled.masked_fill(barred, _BARRED_LOGIT)
    top = masked.amax(1, keepdim=True)
    weights = masked.sub_(top).exp_()  # in place: uncompiled, fresh memory costs more than the arithmetic
    total = weights.sum(1)
    inside = targets.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, inside[:, None])[:, 0] * (inside == targets)
    return torch.stack([picked, top[:, 0] + total.log(), weights.mul_(scaled).sum(1) / total])


def _logit_gradient(logits: Tensor, targets: Tensor, barred: Tensor, temperature: float, saved: Tensor) -> Tensor:
    log_total, mean, for_logprobs, for_entropy = saved[:, :, None]
    scaled = logits.float() / temperature
    probabilities = scaled.masked_fill(barred, _BARRED_LOGIT).sub_(log_total).exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = probabilities.mul_(scaled.neg_().add_(mean).mul_(for_entropy).sub_(for_logprobs))
    return gradient.add_(scaled.copy_(is_target).mul_(for_logprobs)).div_(temperature).to(logits.dtype)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Of even size, so that no remainder of one token makes the compiler specialise."""
    count = -(-len(hidden) * len(weight) // CHUNK_CELLS[hidden.device.type])
    return [slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count)]


class _Scores(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor, Tensor]:
        barred = head.barred[head.first_id : head.first_id + len(weight)]
        statistics = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        log_kept = hidden.new_zeros(len(hidden), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = linear(hidden[rows], weight)
            statistics[:, rows] = head.fused(_statistics)(logits, targets[rows], barred, head.temperature)
            if head.top_k or head.top_p < 1:
                logits = logits.float().div_(head.temperature).masked_fill_(barred, _BARRED_LOGIT)
                log_kept[rows] = log_kept_mass(logits, head.top_k, head.top_p, head.group)
            del logits  # or two chunks would be held while the next is computed
        shards = [statistics]
        if head.group is not None and head.group.size() > 1 and len(hidden):
            shards = [torch.empty_like(statistics) for _ in range(head.group.size())]
            dist.all_gather(shards, statistics, head.group)
        picks, log_totals, means = torch.stack(shards, dim=1)
        picked = picks.sum(0)
        log_total = log_totals.logsumexp(0)
        mean = ((log_totals - log_total).exp() * means).sum(0)
        logprobs = picked / head.temperature - log_total
        sampling_logprobs = logprobs - log_kept
        ctx.save_for_backward(hidden, weight, targets, barred, log_total, mean)
        ctx.head = head
        ctx.mark_non_differentiable(sampling_logprobs)
        return logprobs, log_total - mean, sampling_logprobs

    @staticmethod
    def backward(ctx: Any, for_logprobs: Tensor, for_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, barred, log_total, mean = ctx.saved_tensors
        saved = torch.stack([log_total, mean, for_logprobs, for_entropy])
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            gradient = ctx.head.fused(_logit_gradient)(
                linear(hidden[rows], weight), targets[rows], barred, ctx.head.temperature, saved[:, rows].contiguous()
            )
            for_hidden[rows] = linear(gradient, weight.T)
            if for_weight is not None:
                for_weight.addmm_(gradient.T, hidden[rows])
        return for_hidden, for_weight, None, None
