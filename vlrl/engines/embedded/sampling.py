"""From logits to tokens, with settings that may differ by row.

Top-k and top-p each come down to a floor for a row: the least probability that a token may have and stay. Nothing here
sorts the vocabulary, and each pass over it is compiled, since it moves more bytes than a small model's weights.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlrl.models.layers import LayerRunner
from vlrl.types import Sampling

# The shift and the width in bits of three digits, which together cover a positive float32.
_DIGITS = ((20, 11), (10, 10), (0, 10))
_BLOCK_TOKENS = 256


class RowSettings(NamedTuple):
    """One column of `sample`'s settings. Infinity stands for no limit."""

    uniform: float
    temperature: float
    top_k: float
    top_p: float


def row_settings(sampling: Sampling, uniform: float) -> RowSettings:
    if not sampling.temperature:
        return RowSettings(uniform, 0.0, torch.inf, torch.inf)
    top_p = sampling.top_p if sampling.top_p < 1 else torch.inf
    return RowSettings(uniform, sampling.temperature, sampling.top_k or torch.inf, top_p)


class Stages(NamedTuple):
    """Which parts of sampling any row of a batch needs."""

    draws: bool
    largest_top_k: int
    """It is 0 if no row has a top-k."""
    has_top_p_alone: bool
    """Whether some row has a top-p and no top-k."""

    @classmethod
    def of(cls, samplings: Iterable[Sampling]) -> "Stages":
        random = [sampling for sampling in samplings if sampling.temperature]
        largest_top_k = max((sampling.top_k or 0 for sampling in random), default=0)
        has_top_p_alone = any(sampling.top_p < 1 and not sampling.top_k for sampling in random)
        return cls(bool(random), largest_top_k, has_top_p_alone)


def sample(logits: Tensor, settings: Tensor, barred: Tensor, stages: Stages, runner: LayerRunner) -> Tensor:
    """Return tokens, and their log-probs under the distribution that they were drawn from, as two rows of floats.

    Each row inverts its own uniform number, which keeps a draw independent of its batch.
    """
    uniforms, temperatures, top_k, top_p = settings[:, :, None]
    weights, likeliest = runner.fused(_distribution)(logits, barred, temperatures)
    if not stages.draws:
        return _as_rows(likeliest, weights.gather(1, likeliest))

    floors = None
    if stages.has_top_p_alone:
        floors = runner.fused(_top_p_floors)(weights, top_p)
    if stages.largest_top_k:
        candidates = weights.topk(min(stages.largest_top_k, weights.shape[1])).values
        top_k_floors = runner.fused(_top_k_floors)(weights, candidates, top_k, top_p)
        floors = torch.where(top_k.isfinite(), top_k_floors, 0.0 if floors is None else floors)
    return runner.fused(_draw)(weights, floors, uniforms, temperatures, likeliest)


def _distribution(logits: Tensor, barred: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's probability before top-k and top-p, and the likeliest token."""
    divisors = torch.where(temperatures > 0, temperatures, 1.0)
    scaled = logits.float().masked_fill(barred, -torch.inf) / divisors
    return scaled.softmax(1), scaled.max(1, keepdim=True).indices


def _top_k_floors(weights: Tensor, candidates: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Apply top-k and then top-p. `candidates` are each row's largest weights, in falling order."""
    last_in_top_k = top_k.clamp(max=candidates.shape[1]).long() - 1
    # Tokens that tie with the last one stay too, and may lie beyond the candidates.
    kept_mass = (weights * (weights >= candidates.gather(1, last_in_top_k))).sum(1, keepdim=True)
    last_in_top_p = (candidates.cumsum(1) < top_p * kept_mass).sum(1, keepdim=True)
    return candidates.gather(1, torch.minimum(last_in_top_k, last_in_top_p))


def _top_p_floors(weights: Tensor, top_p: Tensor) -> Tensor:
    """Find the largest weight such that the tokens at or above it hold `top_p` of the mass, or 0 if there is none.

    Positive floats are ordered as their bits are, so a histogram can fix the answer digit by digit.
    """
    bits = weights.view(torch.int32)
    missing_mass = top_p * weights.sum(1, keepdim=True)
    floor_bits = torch.zeros_like(top_p, dtype=torch.int32)
    for shift, width in _DIGITS:
        largest_digit = (1 << width) - 1
        digits = ((bits >> shift) & largest_digit).long()
        shares_earlier_digits = (bits >> (shift + width)) == (floor_bits >> (shift + width))
        histogram = weights.new_zeros(len(weights), largest_digit + 2)  # Its last column stays empty.
        histogram = histogram.scatter_add(1, digits, weights * shares_earlier_digits)
        mass_from_digit = histogram.flip(1).cumsum(1).flip(1)
        digit = ((mass_from_digit >= missing_mass).sum(1, keepdim=True) - 1).clamp(0, largest_digit)
        floor_bits = floor_bits | (digit.int() << shift)
        missing_mass = missing_mass - mass_from_digit.gather(1, digit + 1)
    return floor_bits.view(torch.float32)


def _draw(weights: Tensor, floors: Tensor | None, uniforms: Tensor, temperatures: Tensor, likeliest: Tensor) -> Tensor:
    """Draw a block of tokens and then a token in it, since a GPU is slow at a running sum over a whole vocabulary."""
    if floors is not None:
        weights = weights * (weights >= floors)
    vocabulary = weights.shape[1]
    blocks = F.pad(weights, (0, -vocabulary % _BLOCK_TOKENS)).unflatten(1, (-1, _BLOCK_TOKENS))
    block_bounds = F.pad(blocks.sum(2).cumsum(1), (1, 0))
    total = block_bounds[:, -1:]
    target = uniforms * total
    block = (block_bounds[:, 1:-1] <= target).sum(1, keepdim=True)
    bounds_in_block = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK_TOKENS))[:, 0].cumsum(1)
    offset = (bounds_in_block <= target - block_bounds.gather(1, block)).sum(1, keepdim=True)
    drawn = (block * _BLOCK_TOKENS + offset).clamp(max=vocabulary - 1)

    # Rounding in a running sum can land on a token of no weight.
    is_usable = (weights.gather(1, drawn) > 0) & (temperatures > 0)
    tokens = torch.where(is_usable, drawn, likeliest)
    return _as_rows(tokens, weights.gather(1, tokens) / total)


def _as_rows(tokens: Tensor, probabilities: Tensor) -> Tensor:
    return torch.cat([tokens.float(), probabilities.log()], dim=1).T
