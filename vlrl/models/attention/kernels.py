"""Torch's attention kernels, called directly, since only then do they give the log-sum of each query's scores.

Flash attention runs a whole part in one call, but takes no mask, no float32 and no head wider than 256. The other two
run a batch of equal blocks: CUDA's memory-efficient kernel, and the CPU's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlrl.models.attention.parts import BlockBatch, Part

_MAX_FLASH_HEAD_SIZE = 256
_BIAS_ALIGNMENT = 16  # CUDA's memory-efficient kernel needs each row of a bias to start at a multiple of this.
_LOG_SUM_ALIGNMENT = 32  # That kernel also pads its log-sums to a multiple of this many queries.
_NO_DROPOUT = 0.0
aten = torch.ops.aten


class Attended(NamedTuple):
    """What a kernel gives for each query and head."""

    output: Tensor
    log_sum: Tensor
    """The log of the softmax's denominator, in float32. It has the output's shape without the last axis."""


class Heads(NamedTuple):
    """The inputs of attention, or their gradients. Keys and values may have fewer heads than queries."""

    query: Tensor
    key: Tensor
    value: Tensor


def has_cuda_kernels(device_type: str) -> bool:
    return device_type == "cuda"


def has_flash_kernel(device_type: str, dtype: torch.dtype, head_size: int = _MAX_FLASH_HEAD_SIZE) -> bool:
    return has_cuda_kernels(device_type) and dtype != torch.float32 and head_size <= _MAX_FLASH_HEAD_SIZE


def part_forward(part: Part, heads: Heads, scale: float | None) -> Attended:
    """Run a part. All tensors hold only its rows, as tokens x heads x head size."""
    if part.uses_flash:
        output, log_sum, *_ = aten._flash_attention_forward(
            *heads, *part.flash_bounds, _NO_DROPOUT, part.is_causal, False, scale=scale
        )
        return Attended(output.contiguous(), log_sum.T)

    results = []
    for batch in part.batches:
        bias = _bias_of(part, batch, heads.query.dtype)
        results.append(batch_forward(_batch_of(heads, batch), bias, part.is_causal, scale))
    return Attended(*map(_as_tokens, zip(*results, strict=True)))


def part_backward(part: Part, heads: Heads, merged: Attended, gradient: Tensor, scale: float | None) -> Heads:
    """Return a part's share of the gradients. A kernel computes just that from the merged output and log-sum."""
    if part.uses_flash:
        random_state = gradient.new_empty(2, dtype=torch.uint64)  # Only dropout would read it.
        gradients = aten._flash_attention_backward(
            gradient,
            *heads,
            merged.output,
            merged.log_sum.T.contiguous(),
            *part.flash_bounds,
            _NO_DROPOUT,
            part.is_causal,
            random_state,
            random_state,
            scale=scale,
        )
        return Heads(*gradients)

    results = []
    for batch in part.batches:
        bias = _bias_of(part, batch, heads.query.dtype)
        batch_merged = Attended(*(_as_batch(tensor[batch.queries], batch) for tensor in merged))
        batch_gradient = _as_batch(gradient[batch.queries], batch)
        results.append(
            _batch_backward(_batch_of(heads, batch), bias, part.is_causal, scale, batch_merged, batch_gradient)
        )
    return Heads(*map(_as_tokens, zip(*results, strict=True)))


def batch_forward(heads: Heads, bias: Tensor | None, is_causal: bool, scale: float | None) -> Attended:
    """Run blocks of one shape. The tensors are blocks x heads x tokens x head size, and `bias` is from `span_bias`."""
    if not has_cuda_kernels(heads.query.device.type):
        output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            *heads, _NO_DROPOUT, is_causal, attn_mask=bias, scale=scale
        )
        return Attended(output, log_sum)
    output, padded_log_sum, *_ = aten._scaled_dot_product_efficient_attention(
        *_with_a_key_for_each_head(heads), _for_each_query(bias, heads.query), True, _NO_DROPOUT, is_causal, scale=scale
    )
    return Attended(output, padded_log_sum[:, :, : output.shape[2]])


def span_bias(starts: Tensor, stops: Tensor, key_count: int, dtype: torch.dtype) -> Tensor:
    """Make the bias under which each query sees one span of keys. The bounds are blocks x queries, or blocks x 1."""
    aligned_count = key_count + -key_count % _BIAS_ALIGNMENT
    keys = torch.arange(aligned_count, device=starts.device)
    unseen = (keys < starts[:, None, :, None]) | (keys >= stops[:, None, :, None])
    bias = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
    return bias[..., :key_count]


def _batch_backward(
    heads: Heads, bias: Tensor | None, is_causal: bool, scale: float | None, merged: Attended, gradient: Tensor
) -> Heads:
    # CUDA's kernel takes no grouped heads. The CPU's does, but gives each key head of a block to just one thread.
    on_cuda = has_cuda_kernels(gradient.device.type)
    block_count, key_heads = heads.key.shape[:2]
    if on_cuda or block_count * key_heads < torch.get_num_threads():
        heads = _with_a_key_for_each_head(heads)

    if on_cuda:
        of_query, of_key, of_value = _efficient_backward(heads, bias, is_causal, scale, merged, gradient)
    else:
        of_query, of_key, of_value = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *heads, *merged, _NO_DROPOUT, is_causal, attn_mask=bias, scale=scale
        )
    if of_key.shape[1] > key_heads:
        of_key = of_key.unflatten(1, (key_heads, -1)).sum(2)
        of_value = of_value.unflatten(1, (key_heads, -1)).sum(2)
    return Heads(of_query, of_key, of_value)


def _efficient_backward(
    heads: Heads, bias: Tensor | None, is_causal: bool, scale: float | None, merged: Attended, gradient: Tensor
) -> Heads:
    padding = -gradient.shape[2] % _LOG_SUM_ALIGNMENT
    padded_log_sum = F.pad(merged.log_sum, (0, padding), value=torch.inf).contiguous()
    random_state = torch.empty((), dtype=torch.long)  # Only dropout would read it.
    of_query, of_key, of_value, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient,
        *heads,
        _for_each_query(bias, heads.query),
        merged.output,
        padded_log_sum,
        random_state,
        random_state,
        _NO_DROPOUT,
        [True, True, True, False],  # The bias needs no gradient.
        is_causal,
        scale=scale,
    )
    return Heads(of_query, of_key, of_value)


def _with_a_key_for_each_head(heads: Heads) -> Heads:
    copies = heads.query.shape[1] // heads.key.shape[1]
    if copies == 1:
        return heads
    return Heads(heads.query, heads.key.repeat_interleave(copies, 1), heads.value.repeat_interleave(copies, 1))


def _for_each_query(bias: Tensor | None, query: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(*query.shape[:3], -1)


def _bias_of(part: Part, batch: BlockBatch, dtype: torch.dtype) -> Tensor | None:
    if part.seen is None:
        return None
    starts, stops = part.seen[:, batch.queries].unflatten(1, (batch.block_count, -1))
    key_count = (batch.keys.stop - batch.keys.start) // batch.block_count
    return span_bias(starts, stops, key_count, dtype)


def _batch_of(heads: Heads, batch: BlockBatch) -> Heads:
    query = _as_batch(heads.query[batch.queries], batch)
    key = _as_batch(heads.key[batch.keys], batch)
    value = _as_batch(heads.value[batch.keys], batch)
    return Heads(query, key, value)


def _as_batch(tokens: Tensor, batch: BlockBatch) -> Tensor:
    return tokens.unflatten(0, (batch.block_count, -1)).transpose(1, 2)


def _as_tokens(batches: Sequence[Tensor]) -> Tensor:
    runs = [batch.transpose(1, 2).flatten(0, 1) for batch in batches]
    return runs[0].contiguous() if len(runs) == 1 else torch.cat(runs)
