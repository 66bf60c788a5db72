"""From logits to tokens, with settings that may differ by row. Nothing here sorts the vocabulary."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlrl.models.layers import LayerRunner
from vlrl.types import Sampling

_DIGITS = ((20, 11), (10, 10), (0, 10))  # shift and width in bits, which together cover a positive float32
_BLOCK_TOKENS = 256


class Stages(NamedTuple):
    """Which parts of sampling any row of a batch needs."""

    draw: bool
    top_k: bool
    top_p: bool

    @classmethod
    def of(cls, samplings: Iterable[Sampling]) -> "Stages":
        random = [sampling for sampling in samplings if sampling.temperature]
        return cls(bool(random), any(s.top_k for s in random), any(s.top_p < 1 for s in random))


def row_settings(sampling: Sampling, uniform: float) -> tuple[float, float, float, float]:
    """One column of `sample`'s settings. Infinity stands for no limit."""
    return (
        uniform,
        sampling.temperature,
        sampling.top_k or torch.inf,
        sampling.top_p if sampling.top_p < 1 else torch.inf,
    )


def sample(logits: Tensor, settings: Tensor, barred: Tensor, stages: Stages, runner: LayerRunner) -> Tensor:
    """Tokens and their log-probs under the distribution that they were drawn from, as two rows of floats.

    Each row inverts its own uniform number, which keeps a draw independent of its batch.
    """
    uniforms, temperatures, top_k, top_p = settings[:, :, None]
    weights, tokens = runner.fused(_distribution)(logits, barred, temperatures)
    if stages.top_k:
        weights = weights * (weights >= _threshold(weights, torch.ones_like(weights), top_k))
    if stages.top_p:
        weights = weights * (weights >= _threshold(weights, weights, top_p * weights.sum(1, keepdim=True)))
    if stages.draw:
        drawn = _draw(weights, uniforms)
        # Rounding in a running sum can land on a token of no weight.
        tokens = torch.where((weights.gather(1, drawn) > 0) & (temperatures > 0), drawn, tokens)
    logprobs = (weights.gather(1, tokens) / weights.sum(1, keepdim=True)).log()
    return torch.cat([tokens.float(), logprobs], dim=1).T


def _distribution(logits: Tensor, barred: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's weight before top-k and top-p, and the likeliest token."""
    logits = logits.float()
    scaled = logits.masked_fill(barred, -torch.inf) / torch.where(temperatures > 0, temperatures, 1.0)
    return scaled.softmax(1), scaled.argmax(1, keepdim=True)


def _threshold(weights: Tensor, mass: Tensor, needed: Tensor) -> Tensor:
    """Per row, the largest weight such that the tokens at or above it hold `needed` of `mass`; 0 if none does.

    A radix selection: positive floats are ordered as their bits are, so a histogram fixes the answer digit by digit.
    """
    bits = weights.view(torch.int32)
    found = torch.zeros_like(needed, dtype=torch.int32)
    for shift, width in _DIGITS:
        digits = ((bits >> shift) & ((1 << width) - 1)).long()
        # Column d holds the mass of the remaining tokens whose digit is at least d; the last column is empty.
        above = mass.new_zeros(len(mass), (1 << width) + 1).scatter_add_(1, digits, mass).flip(1).cumsum(1).flip(1)
        digit = ((above >= needed).sum(1, keepdim=True) - 1).clamp(0, (1 << width) - 1)
        found = found | (digit.int() << shift)
        if shift:
            needed = needed - above.gather(1, digit + 1)
            mass = mass * (digits == digit)
    return found.view(torch.float32)


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """A block of tokens first and then a token in it, since a GPU is slow at a running sum over a whole vocabulary."""
    vocabulary = weights.shape[1]
    blocks = F.pad(weights, (0, -vocabulary % _BLOCK_TOKENS)).unflatten(1, (-1, _BLOCK_TOKENS))
    bounds = F.pad(blocks.sum(2).cumsum(1), (1, 0))
    target = uniforms * bounds[:, -1:]
    block = (bounds[:, 1:-1] <= target).sum(1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK_TOKENS))[:, 0].cumsum(1)
    offset = (inside <= target - bounds.gather(1, block)).sum(1, keepdim=True)
    return (block * _BLOCK_TOKENS + offset).clamp(max=vocabulary - 1)
