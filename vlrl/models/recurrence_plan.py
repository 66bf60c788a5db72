"""Where a pack's tokens lie in the layouts that the recurrence's kernels take. It is worked out once for all layers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.models.attention import Segment

CHUNK_TOKENS = 64
"""Within a chunk of this many tokens, the recurrence is a few matrix products."""


class Stream(NamedTuple):
    """The layout of the convolution, which runs over `tail | tokens | tail | tokens ...`."""

    source_rows: Tensor
    """For each row of the stream, its row among all the tails followed by the pack."""
    output_rows: Tensor
    """For each token, its row in the convolution's output."""
    new_tail_rows: Tensor
    """Segments x tail tokens: the rows of the stream with which each segment ends."""


class Chunks(NamedTuple):
    """All first chunks, then all second ones, and so on. The longest segment leads, so no chunk is all padding."""

    tokens: Tensor
    """Chunks x `CHUNK_TOKENS`: the token in each cell. Padding names one past the last token."""
    cell_of_token: Tensor
    segment_order: Tensor
    segment_counts: list[int]
    """How many segments have a first chunk, a second, and so on."""


class Runs:
    """Segments that advance side by side."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._device = device
        self._streams: dict[int, Stream] = {}
        self.lengths = np.array([len(segment.tokens) for segment in segments])
        self.tokens = np.concatenate([np.arange(segment.tokens.start, segment.tokens.stop) for segment in segments])
        self.token_index = self._tensor(self.tokens)
        self.bounds = self._tensor(np.concatenate([[0], np.cumsum(self.lengths)]))

    def stream(self, tail_tokens: int) -> Stream:
        if tail_tokens not in self._streams:
            self._streams[tail_tokens] = self._lay_out_stream(tail_tokens)
        return self._streams[tail_tokens]

    @cached_property
    def chunks(self) -> Chunks:
        order = np.argsort(-self.lengths, kind="stable")
        lengths = self.lengths[order]
        starts = (np.cumsum(self.lengths) - self.lengths)[order]
        offsets = np.arange(0, lengths[0], CHUNK_TOKENS)
        chunk_numbers, chunk_segments = np.nonzero(offsets[:, None] < lengths)
        steps = offsets[chunk_numbers, None] + np.arange(CHUNK_TOKENS)
        is_real = steps < lengths[chunk_segments, None]
        tokens = np.where(is_real, starts[chunk_segments, None] + steps, len(self.tokens))
        cell_of_token = np.argsort(tokens, axis=None)[: len(self.tokens)]
        segment_counts = np.bincount(chunk_numbers).tolist()
        return Chunks(self._tensor(tokens), self._tensor(cell_of_token), self._tensor(order), segment_counts)

    def _lay_out_stream(self, tail_tokens: int) -> Stream:
        segment_count = len(self.lengths)
        ends = np.cumsum(self.lengths + tail_tokens)
        segment_of_token = np.repeat(np.arange(segment_count), self.lengths)
        output_rows = np.arange(len(self.tokens)) + tail_tokens * segment_of_token
        is_token = np.zeros(ends[-1], bool)
        is_token[output_rows + tail_tokens] = True
        source_rows = np.empty(ends[-1], np.int64)
        source_rows[is_token] = segment_count * tail_tokens + self.tokens
        source_rows[~is_token] = np.arange(segment_count * tail_tokens)
        new_tail_rows = ends[:, None] - np.arange(tail_tokens, 0, -1)
        return Stream(self._tensor(source_rows), self._tensor(output_rows), self._tensor(new_tail_rows))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=self._device)


class Forks(NamedTuple):
    """The segments that go on from a root."""

    runs: Runs
    root_of_fork: Tensor
    row_of_token: Tensor
    """For each of the pack's tokens, its row among the outputs of the roots and then the forks."""


class RecurrencePlan:
    """A pack's roots, which have no prefix, and then its forks, which each go on from a root."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._roots = [segment for segment in segments if segment.tokens and not segment.prefix]
        self._forks = [segment for segment in segments if segment.tokens and segment.prefix]
        self._device = device

    @property
    def root_count(self) -> int:
        return len(self._roots)

    @cached_property
    def roots(self) -> Runs:
        return Runs(self._roots, self._device)

    @cached_property
    def forks(self) -> Forks | None:
        if not self._forks:
            return None
        runs = Runs(self._forks, self._device)
        root_numbers = {root.tokens: number for number, root in enumerate(self._roots)}
        root_of_fork = torch.as_tensor([root_numbers[fork.prefix] for fork in self._forks], device=self._device)
        row_of_token = np.argsort(np.concatenate([self.roots.tokens, runs.tokens]))
        return Forks(runs, root_of_fork, torch.as_tensor(row_of_token, device=self._device))
