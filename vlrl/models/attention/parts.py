"""Blocks of queries and keys, gathered into parts that a kernel can run in few calls."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
BlockKind = Literal["full", "causal", "masked"]

MAX_MASK_CELLS = 1 << 24
"""Masks are built as they are needed, for at most this many pairs of a query and a key at a time."""


@dataclass(frozen=True)
class Block:
    """Some rows of the queries, and the rows of the keys that they see. A causal block is square."""

    queries: Indices
    keys: Indices
    seen: Indices | None = None
    """In a masked block, 2 x queries: where the keys that each query sees start and stop, among the block's keys."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.queries), len(self.keys)


class RowSelection:
    """Some rows of a tensor. Consecutive ones are taken as a view, with no copy."""

    def __init__(self, rows: Indices, device: torch.device) -> None:
        self._span = slice(int(rows[0]), int(rows[-1]) + 1)
        is_consecutive = (np.diff(rows) == 1).all()
        self._index = None if is_consecutive else torch.as_tensor(rows, device=device)

    def is_all_of(self, tensor: Tensor) -> bool:
        return self._index is None and self._span == slice(0, len(tensor))

    def take(self, tensor: Tensor) -> Tensor:
        if self._index is None:
            return tensor[self._span]
        return tensor.index_select(0, self._index)

    def put(self, tensor: Tensor, values: Tensor) -> None:
        if self._index is None:
            tensor[self._span] = values
        else:
            tensor.index_copy_(0, self._index, values)

    def add(self, tensor: Tensor, values: Tensor) -> None:
        if self._index is None:
            tensor[self._span].add_(values)
        else:
            tensor.index_add_(0, self._index, values)


class BlockBatch(NamedTuple):
    """Consecutive blocks of one shape, and where they lie among their part's queries and keys."""

    block_count: int
    queries: slice
    keys: slice


class FlashBounds(NamedTuple):
    """Where a part's blocks start, in the form and the order that the variable-length flash kernel takes."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class Part:
    """Blocks of one kind, laid end to end. No query is in two of them."""

    def __init__(self, kind: BlockKind, blocks: Sequence[Block], uses_flash: bool, device: torch.device) -> None:
        self.is_causal = kind == "causal"
        self.uses_flash = uses_flash
        self.queries = RowSelection(np.concatenate([block.queries for block in blocks]), device)
        self.keys = RowSelection(np.concatenate([block.keys for block in blocks]), device)
        self.seen: Tensor | None = None
        if kind == "masked":
            seen = [block.seen for block in blocks if block.seen is not None]
            self.seen = torch.as_tensor(np.concatenate(seen, axis=1), device=device)
        self._shapes = [block.shape for block in blocks]
        self._device = device

    @cached_property
    def flash_bounds(self) -> FlashBounds:
        query_counts, key_counts = zip(*self._shapes, strict=True)
        return FlashBounds(self._starts(query_counts), self._starts(key_counts), max(query_counts), max(key_counts))

    @cached_property
    def batches(self) -> list[BlockBatch]:
        batches = []
        queries = slice(0, 0)
        keys = slice(0, 0)
        for (query_count, key_count), members in itertools.groupby(self._shapes):
            block_count = len(list(members))
            queries = slice(queries.stop, queries.stop + block_count * query_count)
            keys = slice(keys.stop, keys.stop + block_count * key_count)
            batches.append(BlockBatch(block_count, queries, keys))
        return batches

    def _starts(self, counts: Sequence[int]) -> Tensor:
        return torch.as_tensor(np.cumsum([0, *counts]), dtype=torch.int32, device=self._device)


def make_parts(kind: BlockKind, blocks: Sequence[Block], has_flash: bool, device: torch.device) -> list[Part]:
    if not blocks:
        return []
    if kind == "masked":
        return [Part(kind, some, False, device) for some in _within_mask_limit(_in_order_for_batches(blocks))]
    if has_flash:
        return [Part(kind, blocks, True, device)]
    return [Part(kind, _in_order_for_batches(blocks), False, device)]


def _in_order_for_batches(blocks: Sequence[Block]) -> Sequence[Block]:
    """Sorting by shape saves calls but costs a copy of the rows, so it is done only if it saves most of the calls."""
    shapes = [block.shape for block in blocks]
    calls_unsorted = len(list(itertools.groupby(shapes)))
    calls_sorted = len(set(shapes))
    if calls_unsorted > 16 and calls_unsorted > 2 * calls_sorted:
        return sorted(blocks, key=lambda block: block.shape)
    return blocks


def _within_mask_limit(blocks: Sequence[Block]) -> Iterator[list[Block]]:
    taken: list[Block] = []
    taken_cells = 0
    for block in blocks:
        cells = len(block.queries) * len(block.keys)
        if taken and taken_cells + cells > MAX_MASK_CELLS:
            yield taken
            taken = []
            taken_cells = 0
        taken.append(block)
        taken_cells += cells
    yield taken
