"""One more token for every sequence: the step's inputs, and its attention over the KV cache.

A sequence attends in two parts, which are then merged. All completions of a prompt read its keys and values in one
product, and each reads the tokens that it has added in another. Nothing here reads a value back from the device, so a
step can be captured as a CUDA graph.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.engines.embedded.cache import KVCache
from vlrl.models.attention import AttentionRule, has_flash_kernel
from vlrl.models.attention.kernels import Attended, Heads, batch_forward, span_bias
from vlrl.models.attention.merging import merged_output
from vlrl.models.layers import Fuser
from vlrl.models.recurrence import Carry, recur_once


class Sequences(NamedTuple):
    """The running sequences. Each field has a value for each row, as an array on the host or a tensor on the device."""

    last_tokens: Any
    positions: Any
    cached_tokens: Any
    """How many tokens the completion's row holds before the last one."""
    prompt_rows: Any


class Widths(NamedTuple):
    """How many columns of the cache's two tables a step may have to read."""

    prompt_tokens: int
    completion_tokens: int


class Groups(NamedTuple):
    """Which sequences read a prompt together."""

    members: Tensor
    """Groups x places: the sequence at each place. Unused places name sequence 0, and their results are dropped."""
    group_of_sequence: Tensor
    place_of_sequence: Tensor


def places_in_groups(prompt_rows: NDArray[Any]) -> NDArray[Any]:
    """Number each sequence among those that share its prompt."""
    order = np.argsort(prompt_rows, kind="stable")
    sorted_rows = prompt_rows[order]
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(sorted_rows, sorted_rows)
    return places


class _Reader(Protocol):
    """Attention over spans of one layer's table, which is (key, value) x rows x key heads x tokens x head size."""

    def __call__(self, query: Tensor, table: Tensor, scale: float | None) -> Attended:
        """`query` is entries x key heads x queries x head size, and so is the output."""


class _FlashReader:
    """Each entry reads one span of any row, and no padding."""

    def __init__(self, rows: Tensor, starts: Tensor, stops: Tensor, table: Tensor) -> None:
        key_heads, self._capacity = table.shape[2:4]
        head_rows = rows[:, None] * key_heads + torch.arange(key_heads, device=table.device)
        key_starts = (head_rows * self._capacity + starts[:, None]).flatten()
        self._key_starts = torch.cat([key_starts, key_starts[-1:]]).int()  # The kernel wants an end, and ignores it.
        self._key_counts = (stops - starts).repeat_interleave(key_heads).int()
        self._query_starts = torch.arange(len(key_starts) + 1, dtype=torch.int32, device=table.device)

    def __call__(self, query: Tensor, table: Tensor, scale: float | None) -> Attended:
        # An entry's queries are passed as the heads of a single token, over one key head. Only in that form does the
        # kernel split long keys among the GPU's cores, which keeps it busy when few sequences are left.
        keys, values = table.flatten(1, 3)[:, :, None]
        output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
            query.flatten(0, 1),
            keys,
            values,
            self._query_starts,
            self._key_starts,
            max_q=1,
            max_k=self._capacity,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            seqused_k=self._key_counts,
        )
        return Attended(output.unflatten(0, query.shape[:2]), log_sum.T.unflatten(0, query.shape[:2]))


class _MaskedReader:
    """Entry i reads the first `width` tokens of row i under a mask, which may differ among its queries."""

    def __init__(self, starts: Tensor, stops: Tensor, width: int, dtype: torch.dtype) -> None:
        self._bias = span_bias(starts, stops, width, dtype)
        self._width = width

    def __call__(self, query: Tensor, table: Tensor, scale: float | None) -> Attended:
        keys, values = table[:, : len(query), :, : self._width]
        return batch_forward(Heads(query, keys, values), self._bias, False, scale)


class _Reading(NamedTuple):
    """What all layers of one shape and window have in common in a step."""

    of_completions: _Reader
    of_prompts: _Reader
    groups: Groups
    past_prompt: Tensor | None
    """Under a window, flags the sequences that no longer see any of their prompt."""


class TokenStep:
    """The mixing functions of one step. They add each sequence's last token to the cache."""

    def __init__(
        self,
        cache: KVCache,
        sequences: Sequences,
        groups: Groups,
        prompt_lengths: Tensor,
        widths: Widths,
        commits: Tensor,
        fused: Fuser,
    ) -> None:
        """While `commits` is false, recurrent states stay as they are, so that the step can be repeated."""
        self._cache = cache
        self._sequences = sequences
        self._groups = groups
        self._prompt_lengths = prompt_lengths
        self._widths = widths
        self._commits = commits
        self._fused = fused
        self._rows = torch.arange(len(sequences.last_tokens), device=prompt_lengths.device)
        self._readings: dict[tuple[int | None, torch.Size], _Reading] = {}

    def attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        prompts = self._cache.prompts.table(layer)
        completions = self._cache.completions.table(layer)
        completions[0, self._rows, :, self._sequences.cached_tokens] = key
        completions[1, self._rows, :, self._sequences.cached_tokens] = value

        # The query heads that share a key head stand as its queries, so that the cache is read once.
        query = query.unflatten(1, (key.shape[1], -1))
        kind = (rule.window, query.shape)
        if kind not in self._readings:
            self._readings[kind] = self._plan_reading(rule.window, query.shape[2], prompts, completions)
        reading = self._readings[kind]
        of_completions = reading.of_completions(query, completions, rule.scale)
        of_prompts = reading.of_prompts(self._fused(_by_group)(query, reading.groups.members), prompts, rule.scale)
        return self._fused(_merged)(of_completions, of_prompts, reading.groups, reading.past_prompt)

    def recurrence(self, layer: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        tails = self._cache.completions.tails[layer, : len(inputs)]
        states = self._cache.completions.states[layer, : len(inputs)]
        return recur_once(mixer, inputs, log_decay, beta, Carry(tails, states), self._commits, self._fused)

    def _plan_reading(self, window: int | None, heads_per_key: int, prompts: Tensor, completions: Tensor) -> _Reading:
        has_flash = has_flash_kernel(prompts.device.type, prompts.dtype, prompts.shape[-1])
        if window is not None and window >= sum(self._widths):
            window = None  # No sequence is long enough for it to cut anything.
        of_completions = self._completion_reader(window, has_flash, completions)
        if window is None:
            return _Reading(of_completions, self._whole_prompt_reader(has_flash, prompts), self._groups, None)

        # The window starts at another token of the prompt for each sequence. One that is past its prompt reads the last
        # token all the same, since a softmax needs a key, and the merge then gives that no weight.
        stops = self._prompt_lengths[self._sequences.prompt_rows]
        starts = (stops + self._sequences.cached_tokens + 1 - window).clamp(min=0)
        past_prompt = starts >= stops
        starts = torch.minimum(starts, stops - 1)
        if has_flash:
            each_alone = Groups(self._rows[:, None], self._rows, torch.zeros_like(self._rows))
            flash_reader = _FlashReader(self._sequences.prompt_rows, starts, stops, prompts)
            return _Reading(of_completions, flash_reader, each_alone, past_prompt)
        group_stops = self._prompt_lengths[:, None]
        member_starts = torch.minimum(starts[self._groups.members], group_stops - 1)
        query_starts = member_starts.repeat_interleave(heads_per_key, 1)
        masked_reader = _MaskedReader(query_starts, group_stops, self._widths.prompt_tokens, prompts.dtype)
        return _Reading(of_completions, masked_reader, self._groups, past_prompt)

    def _completion_reader(self, window: int | None, has_flash: bool, table: Tensor) -> _Reader:
        stops = self._sequences.cached_tokens + 1
        starts = torch.zeros_like(stops) if window is None else (stops - window).clamp(min=0)
        if has_flash:
            return _FlashReader(self._rows, starts, stops, table)
        return _MaskedReader(starts[:, None], stops[:, None], self._widths.completion_tokens, table.dtype)

    def _whole_prompt_reader(self, has_flash: bool, table: Tensor) -> _Reader:
        stops = self._prompt_lengths
        starts = torch.zeros_like(stops)
        if has_flash:
            return _FlashReader(torch.arange(len(stops), device=stops.device), starts, stops, table)
        return _MaskedReader(starts[:, None], stops[:, None], self._widths.prompt_tokens, table.dtype)


def _by_group(query: Tensor, members: Tensor) -> Tensor:
    """Return groups x key heads x (places x heads per key) x head size."""
    return query[members].transpose(1, 2).flatten(2, 3).contiguous()


def _merged(of_completions: Attended, of_prompts: Attended, groups: Groups, past_prompt: Tensor | None) -> Tensor:
    """Return sequences x query heads x head size."""
    by_place = (groups.members.shape[1], -1)
    output = of_prompts.output.unflatten(2, by_place)[groups.group_of_sequence, :, groups.place_of_sequence]
    log_sum = of_prompts.log_sum.unflatten(2, by_place)[groups.group_of_sequence, :, groups.place_of_sequence]
    if past_prompt is not None:
        log_sum = log_sum.masked_fill(past_prompt[:, None, None], -torch.inf)
    return merged_output(of_completions, Attended(output, log_sum)).flatten(1, 2)
