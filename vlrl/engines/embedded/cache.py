"""The KV cache. A prompt's keys and values are stored once, and each of its completions stores only what it adds.

A recurrent layer has no keys. It has a state of a fixed size for each row, and a completion starts from its prompt's.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vlrl.models.family import Family
from vlrl.models.network import Network
from vlrl.models.recurrence import carry_shapes

MAX_SEQUENCES = 512
FREE_MEMORY_SHARE = 0.6
"""The share of a GPU's free memory that the cache may take. The rest is for prefill and logits."""
# Free memory, and so the rows that fit, differ a little from step to step. Within these limits a shape is used again.
_REUSED_ROWS_SHARE = 0.9
_REUSED_MEMORY_SHARE = 1.05


def cache_bytes_per_token(model: Family | Network, dtype: torch.dtype) -> int:
    """A family knows its layers' shapes from the config, and a network from the layers themselves."""
    return 2 * dtype.itemsize * sum(layer.key_heads * layer.head_size for layer in model.attention_layers)


def state_tokens(family: Family, dtype: torch.dtype) -> int:
    """The memory that a row's recurrent states and tails take, in tokens of the cache."""
    tail_shape, state_shape = _carry_shapes(family)
    layer_bytes = math.prod(tail_shape) * dtype.itemsize + math.prod(state_shape) * torch.float32.itemsize
    return math.ceil(len(family.recurrent_layers) * layer_bytes / cache_bytes_per_token(family, dtype))


def _carry_shapes(family: Family) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return carry_shapes(family.text) if family.recurrent_layers else ((), ())


class CacheShape(NamedTuple):
    """How many prompts and completions a KV cache holds, and how many tokens of each."""

    prompts: int
    prompt_tokens: int
    sequences: int
    completion_tokens: int
    state_tokens: int = 0
    """What the recurrent layers take in every row, in tokens."""

    @property
    def tokens(self) -> int:
        states = (self.prompts + self.sequences) * self.state_tokens
        return self.prompts * self.prompt_tokens + self.sequences * self.completion_tokens + states

    def holds(self, other: "CacheShape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def will_do_for(self, wanted: "CacheShape", max_tokens: float) -> bool:
        """Whether this shape is near enough to the wanted one that its CUDA graphs are worth keeping."""
        if self.tokens > _REUSED_MEMORY_SHARE * max_tokens:
            return False
        if self.tokens < _REUSED_ROWS_SHARE * max_tokens:  # With memory to spare, nothing should wait for a row.
            return self.holds(wanted)
        least_prompts = math.ceil(_REUSED_ROWS_SHARE * wanted.prompts)
        least_sequences = math.ceil(_REUSED_ROWS_SHARE * wanted.sequences)
        return self.holds(wanted._replace(prompts=least_prompts, sequences=least_sequences))

    def within(self, max_tokens: float) -> "CacheShape":
        """Return this shape with fewer rows if need be, but with at least one of each kind."""
        if self.tokens <= max_tokens and self.sequences <= MAX_SEQUENCES:
            return self
        # A group keeps its prompt until its last completion ends, so allow twice the prompts that whole groups need.
        prompts_per_sequence = min(1.0, 2 * self.prompts / self.sequences)
        prompt_row = self.prompt_tokens + self.state_tokens
        completion_row = self.completion_tokens + self.state_tokens
        fitting_sequences = max_tokens / (completion_row + prompts_per_sequence * prompt_row)
        prompts = max(1, min(self.prompts, int(min(fitting_sequences, MAX_SEQUENCES) * prompts_per_sequence)))
        sequences = int((max_tokens - prompts * prompt_row) // completion_row)
        return self._replace(prompts=prompts, sequences=max(1, min(sequences, self.sequences, MAX_SEQUENCES)))


class RowContent(NamedTuple):
    """All that one row holds for its first `tokens` tokens."""

    tensors: Sequence[Tensor]
    tokens: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Rows:
    """The cache's prompts, or its completions."""

    def __init__(self, network: Network, row_count: int, tokens: int) -> None:
        # Padding is read under a mask, which a NaN would pass through, so everything starts as zeros.
        def zeros(*shape: int, dtype: torch.dtype = network.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=network.device)

        # Layers of one shape share a tensor, so that a row moves in a few copies however deep the model is.
        shapes = [(layer.key_heads, layer.head_size) for layer in network.attention_layers]
        self._stacks = {
            (heads, size): zeros(count, 2, row_count, heads, tokens, size)
            for (heads, size), count in Counter(shapes).items()
        }
        self._tables = [self._stacks[shape][shapes[:layer].count(shape)] for layer, shape in enumerate(shapes)]

        tail_shape, state_shape = _carry_shapes(network.family)
        recurrent_count = len(network.family.recurrent_layers)
        self.tails = zeros(recurrent_count, row_count, *tail_shape)
        self.states = zeros(recurrent_count, row_count, *state_shape, dtype=torch.float32)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._stacks.values(), self.tails, self.states]

    def table(self, layer: int) -> Tensor:
        """Return an attention layer's (key, value) x rows x heads x tokens x head size."""
        return self._tables[layer]

    def view(self, row: int, tokens: int) -> RowContent:
        keys_and_values = [stack[:, :, row, :, :tokens] for stack in self._stacks.values()]
        return RowContent([*keys_and_values, self.tails[:, row], self.states[:, row]], tokens)

    def read(self, row: int, tokens: int) -> RowContent:
        """Copy a row into host RAM."""
        return RowContent([tensor.to("cpu", copy=True) for tensor in self.view(row, tokens).tensors], tokens)

    def write(self, row: int, content: RowContent) -> None:
        for target, source in zip(self.view(row, content.tokens).tensors, content.tensors, strict=True):
            target.copy_(source)

    def move(self, source_row: int, target_row: int, tokens: int) -> None:
        self.write(target_row, self.view(source_row, tokens))


class KVCache:
    """Two tables of fixed size: a row for each prompt, and a row for each completion."""

    def __init__(self, network: Network, shape: CacheShape) -> None:
        self.shape = shape
        self.prompts = Rows(network, shape.prompts, shape.prompt_tokens)
        self.completions = Rows(network, shape.sequences, shape.completion_tokens)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.prompts.tensors, *self.completions.tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def fork(self, prompt_row: int, row: int) -> None:
        """Start a completion's recurrent layers where its prompt's ended."""
        self.completions.write(row, self.prompts.view(prompt_row, tokens=0))

    def copy_from(self, other: "KVCache") -> None:
        for target, source in zip(self.tensors, other.tensors, strict=True):
            common = tuple(slice(min(sides)) for sides in zip(target.shape, source.shape, strict=True))
            target[common] = source[common]
