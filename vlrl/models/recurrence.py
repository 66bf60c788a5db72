"""Gated DeltaNet, a recurrence with a short convolution before it, over packs whose completions share a prompt.

A prompt runs once. Each completion starts from its final state and from its last inputs to the convolution, the tail,
and gradients flow back through both.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlrl.models.fla_kernels import fla_delta_rule, fla_delta_step, uses_fla
from vlrl.models.layers import Fuser
from vlrl.models.recurrence_plan import CHUNK_TOKENS, RecurrencePlan, Runs


class Carry(NamedTuple):
    """All that a layer remembers of each of several sequences."""

    tails: Tensor
    """Sequences x (kernel size - 1) x channels."""
    states: Tensor
    """Sequences x value heads x key size x value size, in float32."""


class _ChunkTerms(NamedTuple):
    """What the delta rule can work out for a chunk before it knows the state. Each is chunks x heads x tokens x ..."""

    query: Tensor
    key: Tensor
    value: Tensor
    solution: Tensor
    """Turns the errors of the state at the chunk's start into the corrections that its tokens make."""
    scores: Tensor
    """How much of each earlier token's correction a query recalls."""
    decay_from_start: Tensor
    decay_to_end: Tensor


def carry_shapes(text: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of one sequence's tail and state in one layer, from the decoder's config."""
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
    """Return tokens x value heads x value size, and what the roots end with. They begin from `start`, or from zeros."""
    if start is None:
        tails = inputs.new_zeros(plan.root_count, mixer.conv_kernel_size - 1, mixer.conv_dim)
        states = log_decay.new_zeros(plan.root_count, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
        start = Carry(tails, states)
    output, end = _advance(mixer, inputs, log_decay, beta, plan.roots, start, fused)
    if plan.forks:
        fork_start = fork(end, plan.forks.root_of_fork)
        fork_output, _ = _advance(mixer, inputs, log_decay, beta, plan.forks.runs, fork_start, fused)
        output = torch.cat([output, fork_output]).index_select(0, plan.forks.row_of_token)
    return output, end


def fork(carry: Carry, rows: Tensor) -> Carry:
    return Carry(carry.tails.index_select(0, rows), carry.states.index_select(0, rows))


def recur_once(
    mixer: Any, inputs: Tensor, log_decay: Tensor, beta: Tensor, carry: Carry, commits: Tensor, fused: Fuser
) -> Tensor:
    """Mix one more token for each sequence. Unless `commits` is false, `carry` advances in place."""
    query, key, value, log_decay, beta = fused(_next_token)(mixer, inputs, log_decay, beta, carry.tails, commits)
    step = fla_delta_step if uses_fla(inputs.device.type, inputs.dtype) else fused(_delta_step)
    return step(query, key, value, log_decay, beta, carry.states)


def _next_token(
    mixer: Any, inputs: Tensor, log_decay: Tensor, beta: Tensor, tails: Tensor, commits: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the query, key, value, log-decay and beta. With the last two at 0, a state stays as it is."""
    window = torch.cat([tails, inputs[:, None]], 1)
    convolved = (window.float() * mixer.conv1d.weight[:, 0].T).sum(1)
    query, key, value = _heads(mixer, F.silu(convolved).to(inputs.dtype))
    tails.copy_(torch.where(commits, window[:, 1:], tails))
    return query.contiguous(), key.contiguous(), value.contiguous(), log_decay * commits, beta * commits


def _delta_step(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """The delta rule for one token, which updates `states` in place.

    The states are most of a step's bytes. So the key and the query read the old state together, and the output follows
    from that without the new one. Compiled, the update is then the only other time that they are read.
    """
    query, key = _unit_heads(query, key, value.shape[1])
    decay = log_decay.exp()[..., None, None]
    for_key, for_query = (torch.stack([key, query], 2) @ states * decay).unbind(2)
    correction = (value - for_key) * beta[..., None]
    states.mul_(decay).addcmul_(key[..., None], correction[..., None, :])
    output = for_query + (query * key).sum(2, keepdim=True) * correction
    return output.to(value.dtype)


def _advance(
    mixer: Any, inputs: Tensor, log_decay: Tensor, beta: Tensor, runs: Runs, start: Carry, fused: Fuser
) -> tuple[Tensor, Carry]:
    layout = runs.stream(start.tails.shape[1])
    stream = torch.cat([start.tails.flatten(0, 1), inputs]).index_select(0, layout.source_rows)
    query, key, value = _heads(mixer, fused(_convolved)(stream, mixer.conv1d.weight, layout.output_rows))
    log_decay = log_decay.index_select(0, runs.token_index)
    beta = beta.index_select(0, runs.token_index)
    rule = fla_delta_rule if uses_fla(inputs.device.type, inputs.dtype) else _delta_rule
    output, states = rule(query, key, value, log_decay, beta, start.states, runs)
    return output, Carry(stream[layout.new_tail_rows], states)


def _convolved(stream: Tensor, weight: Tensor, output_rows: Tensor) -> Tensor:
    # The stream is treated as an image with its channels last, which is how it lies in memory.
    convolved = F.conv2d(stream.T[None, :, None], weight[:, :, None], groups=len(weight))
    return F.silu(convolved[0, :, 0].T.index_select(0, output_rows))


def _heads(mixer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    key_heads = (mixer.num_k_heads, -1)
    return query.unflatten(1, key_heads), key.unflatten(1, key_heads), value.unflatten(1, (mixer.num_v_heads, -1))


def _unit_heads(query: Tensor, key: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    """Return the heads in float32 and of length 1, one for each value head. The queries are also scaled."""
    copies = value_heads // key.shape[1]
    query = _unit_length(query) * key.shape[2] ** -0.5
    return query.repeat_interleave(copies, 1), _unit_length(key).repeat_interleave(copies, 1)


def _unit_length(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, runs: Runs
) -> tuple[Tensor, Tensor]:
    """Each token decays the state, and moves what it holds for the token's key a share `beta` towards its value.

    Within a chunk those corrections solve a triangular system, so only the states between chunks need a loop.
    """
    chunks = runs.chunks
    query, key = _unit_heads(query, key, value.shape[1])
    chunked = [_chunked(tensor, chunks.tokens) for tensor in (query, key, value, log_decay[..., None], beta[..., None])]
    terms_by_step = zip(*(term.split(chunks.segment_counts) for term in _chunk_terms(*chunked)), strict=True)

    outputs = []
    ended_states = []
    states = states.index_select(0, chunks.segment_order)
    for terms in map(_ChunkTerms._make, terms_by_step):
        running_count = len(terms.key)
        if running_count < len(states):
            states, ended = states.split([running_count, len(states) - running_count])
            ended_states.append(ended)
        corrections = terms.solution @ (terms.value - terms.key @ states * terms.decay_from_start)
        outputs.append(terms.query @ states * terms.decay_from_start + terms.scores @ corrections)
        states = states * terms.decay_from_start[:, :, -1:] + terms.key.mT @ (corrections * terms.decay_to_end)

    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.cell_of_token)
    final_states = torch.cat([states, *reversed(ended_states)]).index_select(0, chunks.segment_order.argsort())
    return output.to(value.dtype), final_states


def _chunked(tensor: Tensor, tokens: Tensor) -> Tensor:
    """Return chunks x heads x tokens x size. Padding is zero, which leaves a state as it is."""
    with_zero_row = F.pad(tensor.float(), (0, 0, 0, 0, 0, 1))
    return with_zero_row.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2).contiguous()


def _chunk_terms(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> _ChunkTerms:
    log_decay_so_far = log_decay.cumsum(2)
    is_later = torch.ones(CHUNK_TOKENS, CHUNK_TOKENS, dtype=torch.bool, device=key.device).triu(1)
    decay_between = (log_decay_so_far - log_decay_so_far.mT).masked_fill(is_later, -torch.inf).exp()
    system = key @ key.mT * decay_between * beta
    identity = torch.eye(CHUNK_TOKENS, device=key.device)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    return _ChunkTerms(
        query=query,
        key=key,
        value=value,
        solution=inverse * beta.mT,
        scores=query @ key.mT * decay_between,
        decay_from_start=log_decay_so_far.exp(),
        decay_to_end=(log_decay_so_far[:, :, -1:] - log_decay_so_far).exp(),
    )
