"""Attention as the merge of a few parts, so that a prompt's keys and values are never copied for its completions.

Each part is a softmax over some of a query's keys. Weighted by their denominators, the parts' outputs add up to the
softmax over all of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlrl.models.attention.kernels import Attended, Heads, has_flash_kernel, part_backward, part_forward
from vlrl.models.attention.parts import Part, RowSelection
from vlrl.models.attention.plan import AttentionPlan, AttentionRule

_PLAIN_RULE = AttentionRule()


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, rule: AttentionRule = _PLAIN_RULE) -> Tensor:
    """All tensors are tokens x heads x head size. Keys and values may have fewer heads than queries."""
    has_flash = has_flash_kernel(query.device.type, query.dtype, query.shape[2])
    return _MergedAttention.apply(query, key, value, plan.parts(rule, has_flash), rule.scale)


def merged_output(first: Attended, second: Attended) -> Tensor:
    """Return the output of one softmax over the keys of both."""
    share_of_second = (second.log_sum - first.log_sum).sigmoid()
    return torch.lerp(first.output, second.output, share_of_second[..., None].to(first.output.dtype))


class _MergedAttention(torch.autograd.Function):
    """Keeps only its inputs, its output and the log-sums for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Part], scale: float | None
    ) -> Tensor:
        heads = Heads(*map(_with_dense_heads, (query, key, value)))
        first_part, *other_parts = parts
        total = part_forward(first_part, _rows_of(heads, first_part), scale)
        if not first_part.queries.is_all_of(query):
            total = _spread(total, first_part.queries, len(query))
        for part in other_parts:
            added = part_forward(part, _rows_of(heads, part), scale)
            so_far = Attended(*map(part.queries.take, total))
            part.queries.put(total.output, merged_output(so_far, added))
            part.queries.put(total.log_sum, torch.logaddexp(so_far.log_sum, added.log_sum))
        ctx.save_for_backward(*heads, *total)
        ctx.parts = parts
        ctx.scale = scale
        return total.output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum = ctx.saved_tensors
        heads = Heads(query, key, value)
        gradient = gradient.contiguous()
        of_query = of_key = of_value = None
        for part in ctx.parts:
            merged = Attended(part.queries.take(output), part.queries.take(log_sum))
            added = part_backward(part, _rows_of(heads, part), merged, part.queries.take(gradient), ctx.scale)
            of_query = _accumulated(of_query, added.query, part.queries, query)
            of_key = _accumulated(of_key, added.key, part.keys, key)
            of_value = _accumulated(of_value, added.value, part.keys, value)
        return of_query, of_key, of_value, None, None


def _with_dense_heads(tensor: Tensor) -> Tensor:
    """The kernels take any strides between tokens and heads, but none within a head."""
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _rows_of(heads: Heads, part: Part) -> Heads:
    return Heads(part.queries.take(heads.query), part.keys.take(heads.key), part.keys.take(heads.value))


def _spread(attended: Attended, rows: RowSelection, query_count: int) -> Attended:
    """Place a part's results among all the queries. The others have seen no key yet."""
    output = attended.output.new_zeros(query_count, *attended.output.shape[1:])
    log_sum = attended.log_sum.new_full(output.shape[:2], -torch.inf)
    rows.put(output, attended.output)
    rows.put(log_sum, attended.log_sum)
    return Attended(output, log_sum)


def _accumulated(total: Tensor | None, added: Tensor, rows: RowSelection, like: Tensor) -> Tensor:
    if total is None:
        if rows.is_all_of(like):
            return added
        total = like.new_zeros(like.shape)
    rows.add(total, added)
    return total
