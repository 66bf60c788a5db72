"""Which keys each query sees, worked out once for all the layers of a pass.

The pairs of a query and a key are cut into rectangular blocks. A completion's tokens see one another in a causal block,
and all the completions of a prompt see it in one full block. Only what a window cuts, and an image's view of its later
tokens, needs a block with a mask.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from vlrl.models.attention.parts import Block, BlockKind, Indices, Part, make_parts

# A masked block spans all the keys that any of its queries sees, so a shorter one wastes less work.
_MASKED_BLOCK_QUERIES = 256


@dataclass(frozen=True)
class AttentionRule:
    """How one layer's attention differs from the plain causal kind."""

    scale: float | None = None
    """Multiplies the scores. None stands for `head_size ** -0.5`."""
    window: int | None = None
    """A query sees only keys fewer than this many tokens before it, counted along its prompt and its completion."""
    sees_whole_image: bool = False
    """Whether an image's tokens also see the later tokens of that image, as in Gemma."""


class AttentionLayer(NamedTuple):
    """The shape of one layer's attention."""

    query_heads: int
    key_heads: int
    head_size: int


@dataclass(frozen=True)
class Segment:
    """A run of a pack's tokens, which sees `prefix` and then itself."""

    tokens: range
    prefix: range = range(0)
    images: tuple[range, ...] = ()
    """The runs of consecutive image slots among `tokens`."""


class _Queries(NamedTuple):
    """Those tokens of a segment for which a pass has queries."""

    segment: Segment
    tokens: Indices
    rows: Indices  # These are their places in the tensor of queries.


BlockSets = list[tuple[BlockKind, list[Block]]]
"""No query occurs twice in one set, so a set's results can be merged in one step."""


class AttentionPlan:
    """The layout of one pass. It serves any rule, and keeps what it has worked out for each."""

    def __init__(self, blocks_under: Callable[[AttentionRule], BlockSets], device: torch.device) -> None:
        self._blocks_under = blocks_under
        self._device = device
        self._parts: dict[tuple[AttentionRule, bool], list[Part]] = {}

    @classmethod
    def windows(cls, sizes: Indices, device: torch.device) -> "AttentionPlan":
        """Plan separate runs of tokens that each see all of themselves, as in a vision tower."""
        runs = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
        blocks = [Block(run, run) for run in runs]
        return cls(lambda _: [("full", blocks)], device)

    @classmethod
    def prefixed(
        cls,
        segments: Sequence[Segment],
        device: torch.device,
        query_ranges: Sequence[range] | None = None,
        key_places: Indices | None = None,
    ) -> "AttentionPlan":
        """Plan a decoder's pass over consecutive segments.

        There is a key for every token. There are queries only for `query_ranges`, if given: the other tokens are
        cached, or belong to another rank. Token t's key lies in row `key_places[t]`, if given, and otherwise in row t.
        """
        if query_ranges is None:
            query_ranges = [range(segments[-1].tokens.stop)]
        queries = list(_queries_by_segment(segments, query_ranges))
        return cls(partial(_decoder_blocks, queries, key_places), device)

    def parts(self, rule: AttentionRule, has_flash: bool) -> list[Part]:
        if (rule, has_flash) not in self._parts:
            parts = []
            for kind, blocks in self._blocks_under(rule):
                parts += make_parts(kind, blocks, has_flash, self._device)
            self._parts[rule, has_flash] = parts
        return self._parts[rule, has_flash]


def _queries_by_segment(segments: Sequence[Segment], query_ranges: Sequence[range]) -> Iterator[_Queries]:
    stops = [segment.tokens.stop for segment in segments]
    next_row = 0
    for held in query_ranges:
        for segment in segments[bisect_right(stops, held.start) :]:
            if segment.tokens.start >= held.stop:
                break
            tokens = np.arange(max(held.start, segment.tokens.start), min(held.stop, segment.tokens.stop))
            if len(tokens):
                yield _Queries(segment, tokens, next_row + np.arange(len(tokens)))
                next_row += len(tokens)


def _decoder_blocks(all_queries: Sequence[_Queries], key_places: Indices | None, rule: AttentionRule) -> BlockSets:
    block_sets = [*_own_blocks(all_queries, rule), *_prefix_blocks(all_queries, rule)]
    if rule.sees_whole_image:
        block_sets.append(("masked", list(_later_image_blocks(all_queries))))
    if key_places is not None:
        for _, blocks in block_sets:
            blocks[:] = [replace(block, keys=key_places[block.keys]) for block in blocks]
    return block_sets


def _earliest_seen(queries: _Queries, rule: AttentionRule) -> Indices:
    """For each query, the first key that it sees, counted from its segment's start. The prefix's keys are negative."""
    segment = queries.segment
    if rule.window is None:
        return np.full(len(queries.tokens), -len(segment.prefix))
    earliest = queries.tokens - rule.window + 1
    return np.maximum(earliest - segment.tokens.start, -len(segment.prefix))


def _own_blocks(all_queries: Sequence[_Queries], rule: AttentionRule) -> BlockSets:
    """Cover what each query sees of its own segment, up to itself."""
    causal = []
    earlier = []
    masked: list[Block] = []
    for queries in all_queries:
        segment_start = queries.segment.tokens.start
        earliest = _earliest_seen(queries, rule)
        is_cut = earliest > 0
        masked += _masked_blocks(queries.rows[is_cut], segment_start + earliest[is_cut], queries.tokens[is_cut])
        if is_cut.all():
            continue
        uncut_rows = queries.rows[~is_cut]
        causal.append(Block(uncut_rows, queries.tokens[~is_cut]))
        if queries.tokens[0] > segment_start:
            earlier.append(Block(uncut_rows, np.arange(segment_start, queries.tokens[0])))
    return [("causal", causal), ("full", earlier), ("masked", masked)]


def _prefix_blocks(all_queries: Sequence[_Queries], rule: AttentionRule) -> BlockSets:
    """Cover what the queries see of their prefixes. All that share a prefix read it together."""
    readers: dict[range, list[_Queries]] = defaultdict(list)
    for queries in all_queries:
        if queries.segment.prefix:
            readers[queries.segment.prefix].append(queries)

    full = []
    masked: list[Block] = []
    for prefix, members in readers.items():
        rows = np.concatenate([queries.rows for queries in members])
        first_keys = prefix.stop + np.concatenate([_earliest_seen(queries, rule) for queries in members])
        sees_all = first_keys == prefix.start
        if sees_all.any():
            full.append(Block(rows[sees_all], np.arange(prefix.start, prefix.stop)))
        sees_some = ~sees_all & (first_keys < prefix.stop)
        last_keys = np.full(sees_some.sum(), prefix.stop - 1)
        masked += _masked_blocks(rows[sees_some], first_keys[sees_some], last_keys)
    return [("full", full), ("masked", masked)]


def _later_image_blocks(all_queries: Sequence[_Queries]) -> Iterator[Block]:
    """Cover what an image's tokens see of its later tokens."""
    for queries in all_queries:
        for image in queries.segment.images:
            last_token = image.stop - 1
            has_later = (queries.tokens >= image.start) & (queries.tokens < last_token)
            last_keys = np.full(has_later.sum(), last_token)
            yield from _masked_blocks(queries.rows[has_later], queries.tokens[has_later] + 1, last_keys)


def _masked_blocks(rows: Indices, first_keys: Indices, last_keys: Indices) -> Iterator[Block]:
    """Cover queries that each see the keys from their `first_keys` to their `last_keys`."""
    for start in range(0, len(rows), _MASKED_BLOCK_QUERIES):
        chunk = slice(start, start + _MASKED_BLOCK_QUERIES)
        keys = np.arange(first_keys[chunk].min(), last_keys[chunk].max() + 1)
        seen = np.stack([first_keys[chunk], last_keys[chunk] + 1]) - keys[0]
        yield Block(rows[chunk], keys, seen)
