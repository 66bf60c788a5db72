"""Prefix attention: slices of queries, each over its own list of keys. Every backend and tower calls `attend`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# Without the flash kernel, slices of like size are padded into batches. These bound the padding and the mask.
_PADDING_FACTOR = 1.2
_FREE_CELLS = 1 << 15
_MAX_CELLS = 1 << 24


@dataclass(frozen=True)
class Segment:
    """A run of a pack's tokens, which sees `prefix` and then itself."""

    tokens: range
    prefix: range = range(0)


@dataclass(frozen=True)
class _Batch:
    """Slices of like size, padded for one call of `scaled_dot_product_attention`."""

    queries: Tensor  # slices x longest, padded by repeating the last
    keys: Tensor
    bias: Tensor | None  # None where the kernel's own causal or full mode is right


class AttentionPlan:
    """Consecutive slices of queries. A causal slice's keys end at its own last token."""

    def __init__(
        self,
        query_counts: NDArray[Any],
        key_counts: NDArray[Any],
        key_index: NDArray[Any] | None,
        causal: bool,
        device: torch.device,
    ) -> None:
        self.query_counts = query_counts
        self.key_counts = key_counts
        self.key_index = key_index
        self.causal = causal
        self.device = device

    @classmethod
    def windows(cls, sizes: NDArray[Any], device: torch.device) -> "AttentionPlan":
        """Separate runs of tokens that each see all of themselves, as in a vision tower."""
        return cls(sizes, sizes, None, False, device)

    @classmethod
    def prefixed(
        cls,
        segments: Sequence[Segment],
        device: torch.device,
        query_ranges: Sequence[range] | None = None,
        key_places: NDArray[Any] | None = None,
    ) -> "AttentionPlan":
        """Under context parallelism a rank holds `query_ranges`, and token t's key lies at `key_places[t]`."""
        query_counts = []
        keys = []
        for held in query_ranges or [range(segments[-1].tokens.stop)]:
            for segment in segments:
                start = max(held.start, segment.tokens.start)
                stop = min(held.stop, segment.tokens.stop)
                if start < stop:
                    query_counts.append(stop - start)
                    prefix = np.arange(segment.prefix.start, segment.prefix.stop)
                    keys.append(np.concatenate([prefix, np.arange(segment.tokens.start, stop)]))
        index = np.concatenate(keys)
        counts = np.array([len(seen) for seen in keys])
        return cls(np.array(query_counts), counts, index if key_places is None else key_places[index], True, device)

    @cached_property
    def flash_arguments(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        index = None if self.key_index is None else torch.as_tensor(self.key_index, device=self.device)
        query_bounds, key_bounds = (
            torch.as_tensor(_bounds(counts), dtype=torch.int32, device=self.device)
            for counts in (self.query_counts, self.key_counts)
        )
        return index, query_bounds, key_bounds, int(self.query_counts.max()), int(self.key_counts.max())

    @cached_property
    def batches(self) -> tuple[list[_Batch], Tensor]:
        """The padded batches, and each query's row in their concatenated outputs."""
        query_starts = _bounds(self.query_counts)
        key_starts = _bounds(self.key_counts)
        batches = []
        rows = np.empty(query_starts[-1], np.int64)
        offset = 0
        for members in self._like_sized():
            query_counts = self.query_counts[members, None]
            key_counts = self.key_counts[members, None]
            query_steps = np.arange(query_counts.max())
            key_steps = np.arange(key_counts.max())
            queries = query_starts[members, None] + np.minimum(query_steps, query_counts - 1)
            keys = key_starts[members, None] + np.minimum(key_steps, key_counts - 1)
            real = query_steps < query_counts
            rows[queries[real]] = offset + np.flatnonzero(real)
            offset += queries.size
            bias = None
            if (key_counts != (query_counts if self.causal else len(key_steps))).any():
                last_seen = key_counts - query_counts + query_steps if self.causal else key_counts - 1
                unseen = torch.as_tensor(key_steps > last_seen[:, None, :, None], device=self.device)
                bias = torch.where(unseen, -torch.inf, 0.0)
            keys = keys if self.key_index is None else self.key_index[keys]
            batches.append(_Batch(*(torch.as_tensor(x, device=self.device) for x in (queries, keys)), bias=bias))  # type: ignore[misc]
        return batches, torch.as_tensor(rows, device=self.device)

    def _like_sized(self) -> Iterator[list[int]]:
        members: list[int] = []
        cells = most_queries = most_keys = 0
        for index in np.lexsort((self.key_counts, self.query_counts)).tolist():
            queries = int(self.query_counts[index])
            keys = int(self.key_counts[index])
            padded = (len(members) + 1) * max(most_queries, queries) * max(most_keys, keys)
            if members and padded > min(_MAX_CELLS, _PADDING_FACTOR * (cells + queries * keys) + _FREE_CELLS):
                yield members
                members = []
                cells = 0
                most_queries = 0
                most_keys = 0
            members.append(index)
            cells = cells + queries * keys
            most_queries = max(most_queries, queries)
            most_keys = max(most_keys, keys)
        yield members


def _bounds(counts: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], np.cumsum(counts)])


def has_flash_kernel(device_type: str, dtype: torch.dtype) -> bool:
    return device_type == "cuda" and dtype != torch.float32


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
    """All tensors are tokens x heads x head size; keys and values may have fewer heads."""
    if has_flash_kernel(query.device.type, query.dtype):
        index, *bounds = plan.flash_arguments
        if index is not None:
            key = key.index_select(0, index)
            value = value.index_select(0, index)
        return torch.ops.aten._flash_attention_forward(query, key, value, *bounds, 0.0, plan.causal, False)[0]

    def gathered(tensor: Tensor, index: Tensor) -> Tensor:
        return tensor.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)

    batches, rows = plan.batches
    outputs = [
        F.scaled_dot_product_attention(
            gathered(query, batch.queries),
            gathered(key, batch.keys),
            gathered(value, batch.keys),
            attn_mask=None if batch.bias is None else batch.bias.to(query.dtype),
            is_causal=plan.causal and batch.bias is None,
            enable_gqa=True,
        )
        for batch in batches
    ]
    return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, rows)
