"""Gated DeltaNet, a recurrence with a short convolution before it, over packs whose completions share a prompt.

A prompt runs once. Each completion starts from its final state and from its last inputs to the convolution, the tail,
and gradients flow back through both.
"""

import importlib.util
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vlrl.models.attention import Segment, has_flash_kernel
from vlrl.models.layers import Fuser

CHUNK_TOKENS = 64  # within which the recurrence is matrix products


class Carry(NamedTuple):
    """All that a layer remembers of each of several sequences."""

    tails: Tensor  # sequences x (kernel size - 1) x channels
    states: Tensor  # sequences x value heads x key size x value size, in float32


class _Runs:
    """Segments that advance side by side, and their tokens' places in the layouts that the kernels take."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.lengths = np.array([len(segment.tokens) for segment in segments])
        self._device = device
        self.tokens = np.concatenate([np.arange(s.tokens.start, s.tokens.stop) for s in segments])
        self.index = self._tensor(self.tokens)
        self.bounds = self._tensor(np.concatenate([[0], np.cumsum(self.lengths)]))
        self._streams: dict[int, list[Tensor]] = {}

    def stream(self, tail_tokens: int) -> list[Tensor]:
        """For the convolution, which runs over `tail | tokens | tail | tokens ...`.

        The stream's rows among all tails followed by the pack, each token's row in the output, and the new tails' rows.
        """
        if tail_tokens not in self._streams:
            count = len(self.lengths)
            ends = np.cumsum(self.lengths + tail_tokens)
            outputs = np.arange(len(self.tokens)) + tail_tokens * np.repeat(np.arange(count), self.lengths)
            rows = np.empty(ends[-1], np.int64)
            is_token = np.zeros(ends[-1], bool)
            is_token[outputs + tail_tokens] = True
            rows[is_token] = count * tail_tokens + self.tokens
            rows[~is_token] = np.arange(count * tail_tokens)
            tails = ends[:, None] - np.arange(tail_tokens, 0, -1)
            self._streams[tail_tokens] = [self._tensor(array) for array in (rows, outputs, tails)]
        return self._streams[tail_tokens]

    @cached_property
    def chunks(self) -> tuple[Tensor, Tensor, Tensor, list[int]]:
        """All first chunks, then all second ones, with the longest segment first, so that no chunk is all padding.

        Each chunk's tokens (one past the last for padding), each token's cell, the segments' order, and how many
        segments have a first chunk, a second, and so on.
        """
        order = np.argsort(-self.lengths, kind="stable")
        lengths = self.lengths[order]
        starts = (np.cumsum(self.lengths) - self.lengths)[order]
        offsets = np.arange(0, lengths[0], CHUNK_TOKENS)
        number, segment = np.nonzero(offsets[:, None] < lengths)
        steps = offsets[number, None] + np.arange(CHUNK_TOKENS)
        tokens = np.where(steps < lengths[segment, None], starts[segment, None] + steps, len(self.tokens))
        cells = np.argsort(tokens, axis=None)[: len(self.tokens)]
        return self._tensor(tokens), self._tensor(cells), self._tensor(order), np.bincount(number).tolist()

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=self._device)


class RecurrencePlan:
    """A pack's roots, which have no prefix, and then its forks, which each go on from a root."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = [segment for segment in segments if segment.tokens]
        self._device = device

    @property
    def root_count(self) -> int:
        return len(self.roots.lengths)

    @cached_property
    def roots(self) -> _Runs:
        return _Runs([segment for segment in self._segments if not segment.prefix], self._device)

    @cached_property
    def forks(self) -> tuple[_Runs, Tensor, Tensor] | None:
        """With each one's root, and each token's row among the outputs of the roots and then the forks."""
        if not (forks := [segment for segment in self._segments if segment.prefix]):
            return None
        numbers = {tokens: i for i, tokens in enumerate(s.tokens for s in self._segments if not s.prefix)}
        runs = _Runs(forks, self._device)
        rows = np.argsort(np.concatenate([self.roots.tokens, runs.tokens]))
        return runs, *(torch.as_tensor(x, device=self._device) for x in ([numbers[s.prefix] for s in forks], rows))  # type: ignore[return-value]


def carry_shapes(text: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one sequence's tail and state in one layer, from the decoder's config."""
    heads = text.linear_num_value_heads
    key_size = text.linear_key_head_dim
    value_size = text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * key_size + heads * value_size
    return (text.linear_conv_kernel_dim - 1, channels), (heads, key_size, value_size)


def recur(
    mixer: Any,
    inputs: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    plan: RecurrencePlan,
    fused: Fuser,
    start: Carry | None = None,
) -> tuple[Tensor, Carry]:
    """Tokens x value heads x value size, and what the roots end with. They begin from `start`, or from nothing."""
    if start is None:
        count = len(plan.roots.lengths)
        tails = inputs.new_zeros(count, mixer.conv_kernel_size - 1, mixer.conv_dim)
        start = Carry(tails, log_decay.new_zeros(count, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim))
    output, end = _advance(mixer, inputs, log_decay, beta, plan.roots, start, fused)
    if plan.forks:
        runs, roots, rows = plan.forks
        forked, _ = _advance(mixer, inputs, log_decay, beta, runs, fork(end, roots), fused)
        output = torch.cat([output, forked]).index_select(0, rows)
    return output, end


def fork(carry: Carry, rows: Tensor) -> Carry:
    return Carry(*(part.index_select(0, rows) for part in carry))


def recur_once(
    mixer: Any, inputs: Tensor, log_decay: Tensor, beta: Tensor, tails: Tensor, states: Tensor, commits: Tensor
) -> Tensor:
    """One more token for each sequence. Unless `commits` is false, the tails and states advance in place."""
    window = torch.cat([tails, inputs[:, None]], 1)
    mixed = F.silu((window.float() * mixer.conv1d.weight[:, 0].T).sum(1)).to(inputs.dtype)
    query, key, value = _heads(mixer, mixed)
    query, key = _unit_heads(query, key, value.shape[1])
    tails.copy_(torch.where(commits, window[:, 1:], tails))
    states.mul_((log_decay * commits).exp()[..., None, None])
    correction = (value - (key[..., None, :] @ states)[..., 0, :]) * (beta * commits)[..., None]
    states.addcmul_(key[..., None], correction[..., None, :])
    return (query[..., None, :] @ states)[..., 0, :].to(inputs.dtype)


def _advance(
    mixer: Any, inputs: Tensor, log_decay: Tensor, beta: Tensor, runs: _Runs, start: Carry, fused: Fuser
) -> tuple[Tensor, Carry]:
    rows, outputs, tails = runs.stream(start.tails.shape[1])
    stream = torch.cat([start.tails.flatten(0, 1), inputs]).index_select(0, rows)
    heads = _heads(mixer, fused(_convolved)(stream, mixer.conv1d.weight, outputs))
    rule = _fla_delta_rule if uses_fla(inputs.device.type, inputs.dtype) else _delta_rule
    log_decay = log_decay.index_select(0, runs.index)
    beta = beta.index_select(0, runs.index)
    output, states = rule(*heads, log_decay, beta, start.states, runs)
    return output, Carry(stream[tails], states)


def _convolved(stream: Tensor, weight: Tensor, outputs: Tensor) -> Tensor:
    # As an image with the channels last, which is how the stream lies in memory.
    convolved = F.conv2d(stream.T[None, :, None], weight[:, :, None], groups=len(weight))
    return F.silu(convolved[0, :, 0].T.index_select(0, outputs))


def _heads(mixer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    key_heads = (mixer.num_k_heads, -1)
    return query.unflatten(1, key_heads), key.unflatten(1, key_heads), value.unflatten(1, (mixer.num_v_heads, -1))


def _unit_heads(query: Tensor, key: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    """In float32, of length 1 (the queries also scaled), and one for each value head."""
    query, key = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    copies = value_heads // key.shape[1]
    return (query * key.shape[2] ** -0.5).repeat_interleave(copies, 1), key.repeat_interleave(copies, 1)


@cache
def uses_fla(device_type: str, dtype: torch.dtype) -> bool:
    return has_flash_kernel(device_type, dtype) and importlib.util.find_spec("fla") is not None


def _fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, runs: _Runs
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, states = chunk_gated_delta_rule(
        *(x[None] for x in (query, key, value, log_decay, beta)),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.bounds,
    )
    return output[0], states


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, runs: _Runs
) -> tuple[Tensor, Tensor]:
    """Each token decays the state, and moves what it holds for the token's key a share `beta` towards its value.

    Within a chunk those corrections solve a triangular system, so only the states between chunks need a loop.
    """
    tokens, cells, order, counts = runs.chunks
    dtype = value.dtype
    query, key = _unit_heads(query, key, value.shape[1])

    def chunked(x: Tensor) -> Tensor:
        """Chunks x heads x tokens x size. Padding is zero, which leaves a state as it is."""
        padded = F.pad(x.float(), (0, 0, 0, 0, 0, 1))
        return padded.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2).contiguous()

    query, key, value, log_decay, beta = map(chunked, (query, key, value, log_decay[..., None], beta[..., None]))
    so_far = log_decay.cumsum(2)
    later = torch.ones(CHUNK_TOKENS, CHUNK_TOKENS, dtype=torch.bool, device=key.device).triu(1)
    between = (so_far - so_far.mT).masked_fill(later, -torch.inf).exp()
    system = key @ key.mT * between * beta
    identity = torch.eye(CHUNK_TOKENS, device=key.device)
    solution = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    parts = solution, query @ key.mT * between, query, key, value, so_far.exp(), (so_far[:, :, -1:] - so_far).exp()

    outputs = []
    ended = []
    states = states.index_select(0, order)
    for solve, scores, query, key, value, from_start, to_end in zip(*(x.split(counts) for x in parts), strict=True):
        if len(key) < len(states):
            states, done = states.split([len(key), len(states) - len(key)])
            ended.append(done)
        corrections = solve @ (value - key @ states * from_start)
        outputs.append(query @ states * from_start + scores @ corrections)
        states = states * from_start[:, :, -1:] + key.mT @ (corrections * to_end)
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, cells)
    return output.to(dtype), torch.cat([states, *ended[::-1]]).index_select(0, order.argsort())
