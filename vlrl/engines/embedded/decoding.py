"""The model's passes over the KV cache: prefilling prompts and tools' replies, and one more token for each sequence.

A sequence attends in two parts, which are then merged. All completions of a prompt read its keys and values in one
product, and each reads the tokens that it has added in another.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vlrl.engines.embedded.cache import KVCache, Rows
from vlrl.engines.embedded.graphs import Graphs
from vlrl.engines.embedded.sampling import Stages, sample
from vlrl.models.attention import AttentionPlan, Segment, attend, has_flash_kernel
from vlrl.models.network import Mixing, Network
from vlrl.models.pack import Pack, build_pack
from vlrl.models.recurrence import Carry, RecurrencePlan, recur, recur_once
from vlrl.types import Completion, Prompt

ROW_STEP, TOKEN_STEP = 32, 256  # shapes are padded to these, so that a few CUDA graphs serve all
# Queries are (rows x key heads) x queries x head size. Gives the output, and the log-sum of each query's scores.
CachedAttention = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


class Resumed(NamedTuple):
    """An episode that goes on after a tool's reply. Its completion row holds its first tokens and images."""

    history: Completion
    row: int
    cached_tokens: int
    cached_images: int
    prompt_row: int
    prompt_tokens: int
    first_position: int  # of the episode

    @property
    def new_tokens(self) -> int:
        return len(self.history.token_ids) - self.cached_tokens


class Decoder:
    """The model's passes over the KV cache: prefill, going on after a tool's reply, and one token step."""

    def __init__(self, network: Network, barred: Tensor) -> None:
        self._network = network
        self._barred = barred
        self.graphs = Graphs() if network.device.type == "cuda" and _can_capture(network) else None
        self.pads = network.device.type == "cuda"

    def prefill(self, cache: KVCache, prompts: Sequence[Prompt], rows: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Fill prompt rows. Returns each prompt's last hidden state, and the position after it."""
        network = self._network
        pack = build_pack(network.family, [(prompt, []) for prompt in prompts], network.device)
        plan = AttentionPlan.prefixed(pack.segments, network.device)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        row, column = self._cells([(row, range(length)) for row, length in zip(rows, lengths, strict=True)])

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache.prompts.keys_and_values[layer]
            keys[row, :, column] = key
            values[row, :, column] = value
            return attend(query, key, value, plan)

        ends = torch.as_tensor(np.cumsum(lengths) - 1, device=network.device)
        following = [int(network.family.positions(prompt).max()) + 1 for prompt in prompts]
        mixing = Mixing(attention, self._recurrence(cache.prompts, rows, lengths, goes_on=False))
        return network.packed_states(pack, mixing).index_select(0, ends), following

    def resume(self, cache: KVCache, episodes: Sequence[Resumed]) -> tuple[Sequence[Tensor], list[int]]:
        """Add to each episode's row the tokens that it lacks. Returns what `prefill` does."""
        if not episodes:
            return [], []
        network = self._network
        device = self._network.device
        pack, following = self._new_tokens(episodes)
        # The keys are the distinct prompts' and then the episodes', and each episode lists those that it sees.
        prompts = {episode.prompt_row: range(episode.prompt_tokens) for episode in episodes}
        whole = [(episode.row, range(len(episode.history.token_ids))) for episode in episodes]
        bounds = np.cumsum([0, *map(len, prompts.values()), *(len(columns) for _, columns in whole)])
        spans = [np.arange(start, stop) for start, stop in itertools.pairwise(bounds)]
        of_prompt = dict(zip(prompts, spans, strict=False))
        seen = [
            np.append(of_prompt[e.prompt_row], span) for e, span in zip(episodes, spans[len(prompts) :], strict=True)
        ]
        counts = np.array([episode.new_tokens for episode in episodes])
        plan = AttentionPlan(counts, np.array(list(map(len, seen))), np.concatenate(seen), True, device)
        read = [(cache.prompts, self._cells(list(prompts.items()))), (cache.completions, self._cells(whole))]
        row, column = self._cells([(e.row, range(e.cached_tokens, len(e.history.token_ids))) for e in episodes])

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache.completions.keys_and_values[layer]
            keys[row, :, column] = key
            values[row, :, column] = value
            key, value = (
                torch.cat([part.keys_and_values[layer, side][r, :, c] for part, (r, c) in read]) for side in (0, 1)
            )
            return attend(query, key, value, plan)

        ends = torch.as_tensor(np.cumsum(counts) - 1, device=device)
        recurrence = self._recurrence(cache.completions, [e.row for e in episodes], counts.tolist(), goes_on=True)
        return network.packed_states(pack, Mixing(attention, recurrence)).index_select(0, ends).unbind(), following

    def _recurrence(self, part: Rows, rows: Sequence[int], counts: list[int], goes_on: bool) -> Callable[..., Tensor]:
        """Over consecutive runs of `counts` tokens. Each leaves its state in its row, and may go on from there."""
        device = self._network.device
        bounds = itertools.accumulate(counts, initial=0)
        plan = RecurrencePlan([Segment(range(*span)) for span in itertools.pairwise(bounds)], device)
        index = torch.as_tensor(rows, device=device)

        def recurrence(layer: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            start = Carry(part.tails[layer, index], part.states[layer, index]) if goes_on else None
            output, end = recur(mixer, inputs, log_decay, beta, plan, self._network.runner.fused, start)
            part.tails[layer, index], part.states[layer, index] = end
            return output

        return recurrence

    def _new_tokens(self, episodes: Sequence[Resumed]) -> tuple[Pack, list[int]]:
        family = self._network.family
        positions = [episode.first_position + family.positions(episode.history) for episode in episodes]

        def uncached(arrays: Sequence[Any]) -> Tensor:
            tails = [array[..., episode.cached_tokens :] for array, episode in zip(arrays, episodes, strict=True)]
            return torch.as_tensor(np.concatenate(tails, -1, dtype=np.int64), device=self._network.device)

        ids = uncached([episode.history.token_ids for episode in episodes])
        places = uncached(positions)
        in_reply = uncached([~episode.history.sampled for episode in episodes])
        images = tuple(image for episode in episodes for image in episode.history.media[episode.cached_images :])
        slots = ((ids == family.config.image_token_id) * in_reply).nonzero()[:, 0] if images else ids[:0]
        pack = Pack(images, ids, places, segments=(), image_slots=slots, sources=ids[:0], targets=ids[:0])
        return pack, [int(found.max()) + 1 for found in positions]

    def _cells(self, spans: Sequence[tuple[int, range]]) -> Tensor:
        """The row and the column in the cache of each token of the spans."""
        rows = np.repeat([row for row, _ in spans], [len(columns) for _, columns in spans])
        columns = np.concatenate([np.arange(columns.start, columns.stop) for _, columns in spans])
        return torch.as_tensor(np.stack([rows, columns]), device=self._network.device)

    def pick(self, hidden: Tensor, settings: Tensor, stages: Stages) -> Tensor:
        network = self._network
        logits = network.model.lm_head(network.decoder.norm(hidden))
        return sample(logits, settings, self._barred, stages, network.runner)

    @torch.inference_mode()  # a step is hundreds of small operators, each of which is then cheaper to call
    def advance(
        self, cache: KVCache, rows: NDArray[Any], prompt_lengths: NDArray[Any], settings: NDArray[Any], stages: Stages
    ) -> Tensor:
        """`rows` holds each sequence's last token, its position, the tokens cached before it, and its prompt's row."""
        live = rows.shape[1]
        prompts = len(prompt_lengths)
        prompt_rows = rows[3]
        order = np.argsort(prompt_rows, kind="stable")
        places = np.empty_like(order)  # of each sequence among those of its prompt
        places[order] = np.arange(live) - np.searchsorted(prompt_rows[order], prompt_rows[order])
        sequences = min(self._network.cpu_linears.padded_rows(live), cache.shape.sequences)
        group_size = int(places.max()) + 1
        widths = int(prompt_lengths.max()), int(rows[2].max()) + 1
        if self.pads:
            sequences = min(rounded_up(live, ROW_STEP), cache.shape.sequences)
            prompts = min(_power_of_two(prompts), cache.shape.prompts)
            group_size = _power_of_two(group_size)
            flash = has_flash_kernel(self._network.device.type, cache.prompts.keys_and_values.dtype)
            step = max(cache.shape) if flash else TOKEN_STEP  # flash reads no padding
            widths = rounded_up(widths[0], step), rounded_up(widths[1], step)
        members = np.zeros((prompts, 1 + group_size), np.int64)  # a prompt's length, then its sequences' rows
        members[:, 0] = 1
        members[: len(prompt_lengths), 0] = prompt_lengths
        members[prompt_rows, 1 + places] = np.arange(live)
        padded_rows = np.zeros((5, sequences), np.int64)
        padded_settings = np.zeros((4, sequences), np.float32)
        padded_rows[:4, :live] = rows
        padded_rows[4, :live] = places
        padded_settings[:, :live] = settings
        arrays = (padded_rows, members, padded_settings)
        forward = partial(self._forward, cache, widths, stages)
        if self.graphs:
            return self.graphs.run(forward, (widths, stages), arrays)[:, :live]
        by_row, by_prompt, sampling = (torch.as_tensor(array, device=self._network.device) for array in arrays)
        with self._network.cpu_linears.decoding():
            return forward(by_row, by_prompt, sampling, by_row.new_ones((), dtype=torch.bool))[:, :live]

    def _forward(
        self,
        cache: KVCache,
        widths: tuple[int, int],
        stages: Stages,
        rows: Tensor,
        members: Tensor,
        settings: Tensor,
        commits: Tensor,
    ) -> Tensor:
        network = self._network
        tokens, positions, cached, prompt_rows, places = rows
        over_prompt = _cached_attention(
            cache.prompts.keys_and_values, members[:, 0], widths[0], members.shape[1] - 1, network
        )
        over_completion = _cached_attention(cache.completions.keys_and_values, cached + 1, widths[1], 1, network)
        each = torch.arange(len(tokens), device=tokens.device)
        fused = network.runner.fused

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = cache.completions.keys_and_values[layer]
            keys[each, :, cached] = key
            values[each, :, cached] = value
            # The query heads of one key head stand as its queries, so that the cache is read once.
            query = query.unflatten(1, (key.shape[1], -1))
            shared = over_prompt(fused(_by_prompt)(query, members), cache.prompts.keys_and_values[layer])
            added = over_completion(query.flatten(0, 1), cache.completions.keys_and_values[layer])
            return fused(_merged)(query, *shared, *added, prompt_rows, places)

        def recurrence(layer: int, mixer: nn.Module, *inputs: Tensor) -> Tensor:
            carry = (part[layer, : len(tokens)] for part in (cache.completions.tails, cache.completions.states))
            return fused(recur_once)(mixer, *inputs, *carry, commits)

        mixing = Mixing(attention, recurrence)
        hidden = network.run_layers(network.decoder.embed_tokens(tokens), positions.expand(3, -1), mixing)
        return self.pick(hidden, settings, stages)


def _can_capture(network: Network) -> bool:
    """But for bfloat16 on Hopper and Blackwell, torch's grouped product reads its groups' sizes back to the host."""
    if not network.family.experts_per_token:
        return True
    in_bfloat16 = network.model.lm_head.weight.dtype == torch.bfloat16
    return in_bfloat16 and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _by_prompt(query: Tensor, members: Tensor) -> Tensor:
    return query[members[:, 1:]].transpose(1, 2).flatten(2, 3).flatten(0, 1).contiguous()


def _merged(
    query: Tensor, shared: Tensor, shared_log_sum: Tensor, added: Tensor, added_log_sum: Tensor, *place: Tensor
) -> Tensor:
    """One softmax over both parts: each counts by its share of the scores' sum."""
    prompt_rows, places = place
    _, key_heads, queries, size = query.shape
    by_place = (-1, key_heads, shared.shape[1] // queries, queries)
    shared = shared.reshape(*by_place, size)[prompt_rows, :, places]
    share = (
        shared_log_sum.reshape(by_place)[prompt_rows, :, places] - added_log_sum.reshape(query.shape[:3])
    ).sigmoid()
    return (
        torch.lerp(added.reshape(query.shape).float(), shared.float(), share[..., None]).to(query.dtype).flatten(1, 2)
    )


def _cached_attention(part: Tensor, lengths: Tensor, width: int, group_size: int, network: Network) -> CachedAttention:
    """Over the first `lengths` tokens of a part's first rows. What all layers have in common is worked out here."""
    key_heads, capacity = part.shape[3:5]
    lengths = lengths[:, None].expand(-1, key_heads).flatten()
    count = len(lengths)
    if has_flash_kernel(part.device.type, part.dtype):
        queries = group_size * network.family.text.num_attention_heads // key_heads
        steps = torch.arange(count + 1, dtype=torch.int32, device=part.device)
        used = lengths.int()
        bounds = steps * queries, steps * capacity, queries, capacity

        def flash(query: Tensor, layer: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = layer.flatten(1, 2)[:, :count].flatten(1, 2)[:, :, None]
            output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
                query.flatten(0, 1)[:, None], keys, values, *bounds, 0.0, False, False, seqused_k=used
            )
            return output.view_as(query), log_sum.view(count, queries)

        return flash
    unseen = torch.arange(min(width, capacity), device=part.device) >= lengths[:, None, None]
    bias = part.new_zeros(unseen.shape).masked_fill(unseen, -torch.inf)

    def masked(query: Tensor, layer: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = layer.flatten(1, 2)[:, :count, :width]
        if not query.is_cuda:
            output, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, None], keys[:, None], values[:, None], attn_mask=bias[:, None]
            )
            return output[:, 0], log_sum[:, 0]
        scores = torch.baddbmm(bias, query, keys.mT, alpha=query.shape[2] ** -0.5)
        return scores.softmax(2) @ values, scores.logsumexp(2)

    return masked
