"""The micro-batches that Megatron's schedules are given for a plan of packs, and the attention of each.

A schedule runs backward passes in the order of the forward ones, so it cannot hold a long prompt's activations until
the group's pieces are done. Such a group becomes three kinds of micro-batch instead:

1. The prompt alone runs without gradients, and each layer keeps its keys and values.
2. A piece runs without the prompt. It reads those keys and values, whose gradients add up.
3. In an update, the last piece runs together with the prompt, and its backward pass takes those sums along.

The prompt's last token goes with each piece, since it predicts the completions' first tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.pack import Pack, without_prompt
from vlrl.training.work import LongGroup, PackPlan, Work

PackBuilder = Callable[[Sequence[Work], int], Pack]  # It pads the pack to a multiple of the given number of tokens.
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # It takes a layer's number, queries, keys and values.


class ContextSplit(NamedTuple):
    """How a pack's tokens are spread over the context-parallel ranks."""

    local_ranges: Sequence[range]
    """This rank's tokens."""
    row_of_token: NDArray[Any]
    """Where each token lies once those of all ranks have been gathered."""


class Microbatch(NamedTuple):
    """One forward and backward pass of a schedule."""

    work: Sequence[Work] | None
    """What it scores. A prompt that only leaves its keys and values has None."""
    pack: Pack
    attention: Callable[[Pack, ContextSplit], Attention]


def microbatch_count(plan: PackPlan) -> int:
    return len(plan.packs) + sum(1 + len(long_group.pieces) for long_group in plan.long_groups)


def microbatches(plan: PackPlan, build: PackBuilder, multiple: int, learning: bool) -> Iterator[Microbatch]:
    """Each is built when the schedule asks for it, so that a prompt's keys are freed once its group is done."""
    for long_group in plan.long_groups:
        yield from _long_group_microbatches(long_group, build, multiple, learning)
    for work in plan.packs:
        yield Microbatch(work, build(work, multiple), _plain_attention)


def _long_group_microbatches(
    long_group: LongGroup, build: PackBuilder, multiple: int, learning: bool
) -> Iterator[Microbatch]:
    prompt = long_group.group.prompt
    kept = _KeptPrompt(len(prompt.token_ids) - 1, learning)
    yield Microbatch(None, build([Work(prompt, ())], multiple), kept.keeping_attention)

    *earlier_pieces, last_piece = long_group.pieces
    for piece in earlier_pieces if learning else long_group.pieces:
        input_tokens = piece.token_count - len(piece.trajectories)  # A completion's last token is only a target.
        padding = -(input_tokens - kept.tokens) % multiple
        whole = build([piece], input_tokens + padding)
        pack = without_prompt(whole, kept.tokens, len(prompt.media))
        yield Microbatch([piece], pack, partial(kept.reading_attention, whole))
    if learning:
        yield Microbatch([last_piece], build([last_piece], multiple), kept.returning_attention)


def _plain_attention(pack: Pack, split: ContextSplit) -> Attention:
    plan = AttentionPlan.prefixed(pack.segments, pack.token_ids.device, split.local_ranges, split.row_of_token)

    def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value, plan)

    return attention


class _KeptPrompt:
    """The keys and values of a prompt's first `tokens` tokens, in this pipeline stage's layers."""

    def __init__(self, tokens: int, learning: bool) -> None:
        self.tokens = tokens
        self._learning = learning
        self._keys: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] = {}

    def keeping_attention(self, pack: Pack, split: ContextSplit) -> Attention:
        plain = _plain_attention(pack, split)
        rows = self._rows(pack, split)

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._keys[layer] = key[rows].requires_grad_(self._learning)
            self._values[layer] = value[rows].requires_grad_(self._learning)
            return plain(layer, query, key, value)

        return attention

    def reading_attention(self, whole: Pack, pack: Pack, split: ContextSplit) -> Attention:
        """The tokens of `pack` attend as they would in `whole`, where they stand behind the kept ones."""
        query_ranges = [range(self.tokens + span.start, self.tokens + span.stop) for span in split.local_ranges]
        row_of_token = np.concatenate([np.arange(self.tokens), self.tokens + split.row_of_token])
        plan = AttentionPlan.prefixed(whole.segments, pack.token_ids.device, query_ranges, row_of_token)

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            all_keys = torch.cat([self._keys[layer], key])
            all_values = torch.cat([self._values[layer], value])
            return attend(query, all_keys, all_values, plan)

        return attention

    def returning_attention(self, pack: Pack, split: ContextSplit) -> Attention:
        """`pack` has the prompt itself, whose keys and values get the gradients of the kept ones as well."""
        plain = _plain_attention(pack, split)
        rows = self._rows(pack, split)

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key = _WithKeptGradient.apply(key, rows, self._keys[layer])
            value = _WithKeptGradient.apply(value, rows, self._values[layer])
            return plain(layer, query, key, value)

        return attention

    def _rows(self, pack: Pack, split: ContextSplit) -> Tensor:
        return torch.as_tensor(split.row_of_token[: self.tokens], device=pack.token_ids.device)


class _WithKeptGradient(torch.autograd.Function):
    """Passes `heads` through. Going backward, it adds the gradient that `kept` has by then to some of their rows."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, rows: Tensor, kept: Tensor) -> Tensor:
        ctx.rows = rows
        ctx.kept = kept
        return heads.view_as(heads)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_add(0, ctx.rows, ctx.kept.grad), None, None
