"""The KV cache. A prompt's keys and values are stored once, and each of its completions stores only what it adds.

A recurrent layer has no keys. It has a state of a fixed size for each row, and a completion starts from its prompt's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vlrl.models.family import Family
from vlrl.models.recurrence import carry_shapes

MAX_SEQUENCES = 512
FREE_MEMORY_SHARE = 0.6  # of a GPU, that the cache may take; the rest is for prefill and logits


def cache_bytes_per_token(family: Family, dtype: torch.dtype) -> int:
    return 2 * family.attention_layer_count * family.text.num_key_value_heads * family.head_size * dtype.itemsize


def state_tokens(family: Family, dtype: torch.dtype) -> int:
    """The memory that a row's recurrent states and tails take, in tokens of the cache."""
    tail, state = _carry_shapes(family)
    row_bytes = len(family.recurrent_layers) * (math.prod(tail) * dtype.itemsize + math.prod(state) * 4)
    return -(-row_bytes // cache_bytes_per_token(family, dtype))


def _carry_shapes(family: Family) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return carry_shapes(family.text) if family.recurrent_layers else ((), ())


class CacheShape(NamedTuple):
    """How many prompts and completions a KV cache holds, and how many tokens of each."""

    prompts: int
    prompt_tokens: int
    sequences: int
    completion_tokens: int
    state_tokens: int = 0  # of every row

    @property
    def tokens(self) -> int:
        states = (self.prompts + self.sequences) * self.state_tokens
        return self.prompts * self.prompt_tokens + self.sequences * self.completion_tokens + states

    def holds(self, other: "CacheShape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def within(self, max_tokens: float) -> "CacheShape":
        """With fewer rows if need be, but at least one of each kind."""
        if self.tokens <= max_tokens and self.sequences <= MAX_SEQUENCES:
            return self
        # Twice the prompts of whole groups, since a group keeps its prompt until its last completion ends.
        prompts_per_sequence = min(1.0, 2 * self.prompts / self.sequences)
        prompt_row = self.prompt_tokens + self.state_tokens
        completion_row = self.completion_tokens + self.state_tokens
        fits = max_tokens / (completion_row + prompts_per_sequence * prompt_row)
        prompts = max(1, min(self.prompts, int(min(fits, MAX_SEQUENCES) * prompts_per_sequence)))
        sequences = int((max_tokens - prompts * prompt_row) // completion_row)
        return self._replace(prompts=prompts, sequences=max(1, min(sequences, self.sequences, MAX_SEQUENCES)))


class Rows(NamedTuple):
    """The cache's prompts, or its completions."""

    keys_and_values: Tensor  # attention layers x (key, value) x rows x heads x tokens x head size
    tails: Tensor  # recurrent layers x rows x ...
    states: Tensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self)

    def read(self, row: int, tokens: int) -> "Rows":
        """A copy of one row, in host RAM."""
        return Rows(*(tensor.to("cpu", copy=True) for tensor in self._cut(row, tokens)))

    def write(self, row: int, saved: "Rows") -> int:
        """Put back what `read` gave. Returns its count of tokens."""
        tokens = saved.keys_and_values.shape[3]
        for target, source in zip(self._cut(row, tokens), saved, strict=True):
            target.copy_(source)
        return tokens

    def move(self, source: int, target: int, tokens: int) -> None:
        self.write(target, self._cut(source, tokens))

    def _cut(self, row: int, tokens: int) -> "Rows":
        return Rows(self.keys_and_values[:, :, row, :, :tokens], self.tails[:, row], self.states[:, row])


class KVCache:
    """Two tables of fixed size: a row for each prompt, and a row for each completion."""

    def __init__(self, family: Family, shape: CacheShape, like: Tensor) -> None:
        tail, state = _carry_shapes(family)
        recurrent = len(family.recurrent_layers)

        def make(rows: int, tokens: int) -> Rows:
            sizes = (family.attention_layer_count, 2, rows, family.text.num_key_value_heads, tokens, family.head_size)
            states = like.new_zeros(recurrent, rows, *state, dtype=torch.float32)
            return Rows(like.new_zeros(sizes), like.new_zeros(recurrent, rows, *tail), states)

        # Zeros, since a masked NaN would still spread.
        self.shape = shape
        self.prompts = make(shape.prompts, shape.prompt_tokens)
        self.completions = make(shape.sequences, shape.completion_tokens)

    @property
    def nbytes(self) -> int:
        return self.prompts.nbytes + self.completions.nbytes

    def fork(self, prompt_row: int, row: int) -> None:
        """Start a completion's recurrent layers where its prompt's ended."""
        self.completions.write(row, self.prompts._cut(prompt_row, 0))

    def copy_from(self, other: "KVCache") -> None:
        for mine, theirs in zip((*self.prompts, *self.completions), (*other.prompts, *other.completions), strict=True):
            common = tuple(slice(min(sides)) for sides in zip(mine.shape, theirs.shape, strict=True))
            mine[common] = theirs[common]
