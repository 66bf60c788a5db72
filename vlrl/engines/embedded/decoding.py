"""The model's passes over the KV cache: prefilling prompts and tools' replies, and one more token for each sequence."""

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
from vlrl.engines.embedded.token_step import Groups, Sequences, TokenStep, Widths, places_in_groups
from vlrl.models.attention import AttentionPlan, AttentionRule, Segment, attend, has_flash_kernel
from vlrl.models.mixing import Mixing
from vlrl.models.network import Network
from vlrl.models.pack import Pack, build_pack, consecutive_runs, is_slot
from vlrl.models.recurrence import Carry, recur
from vlrl.models.recurrence_plan import RecurrencePlan
from vlrl.types import Completion, Media, Prompt

# On a GPU, a step's sequences and tokens are padded to multiples of these, so that a few CUDA graphs serve all steps.
ROW_STEP = 32
TOKEN_STEP = 256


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
    first_position: int
    """The position of the episode's first token."""

    @property
    def tokens(self) -> int:
        return len(self.history.token_ids)

    @property
    def new_tokens(self) -> int:
        return self.tokens - self.cached_tokens


class Prefilled(NamedTuple):
    """Where a prompt or an episode stands once its tokens are in the cache."""

    last_hidden: Tensor
    next_position: int


class _Cells(NamedTuple):
    """The row and the column in a table of the cache for each of some tokens."""

    rows: Tensor
    columns: Tensor

    def write(self, table: Tensor, key: Tensor, value: Tensor) -> None:
        table[0, self.rows, :, self.columns] = key
        table[1, self.rows, :, self.columns] = value

    def read(self, table: Tensor) -> Tensor:
        """Return tokens x (key, value) x heads x head size."""
        return table[:, self.rows, :, self.columns]


class _StepShape(NamedTuple):
    """The sizes of a token step's tensors, with their padding."""

    sequences: int
    prompts: int
    group_size: int
    widths: Widths


class Decoder:
    """Runs the network over the KV cache. It keeps no state of its own but CUDA graphs."""

    def __init__(self, network: Network, barred: Tensor) -> None:
        self._network = network
        self._device = network.device
        self._barred = barred
        self.pads = network.device.type == "cuda"
        self.graphs = Graphs() if network.can_capture_graphs else None

    def prefill(self, cache: KVCache, prompts: Sequence[Prompt], rows: Sequence[int]) -> list[Prefilled]:
        """Fill these prompt rows."""
        family = self._network.family
        pack = build_pack(family, [(prompt, []) for prompt in prompts], self._device)
        plan = AttentionPlan.prefixed(pack.segments, self._device)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        cells = self._cells(rows, [range(length) for length in lengths])

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            cells.write(cache.prompts.table(layer), key, value)
            return attend(query, key, value, plan, rule)

        recurrence = self._recurrence(cache.prompts, rows, lengths, goes_on=False)
        hidden = self._network.packed_states(pack, Mixing(attention, recurrence))
        next_positions = [int(family.positions(prompt).max()) + 1 for prompt in prompts]
        return self._ends(hidden, lengths, next_positions)

    def resume(self, cache: KVCache, episodes: Sequence[Resumed]) -> list[Prefilled]:
        """Add to each episode's row the tokens that it lacks."""
        if not episodes:
            return []
        pack, next_positions = self._new_tokens(episodes)
        prompt_lengths = {episode.prompt_row: episode.prompt_tokens for episode in episodes}
        plan = self._resuming_plan(episodes, prompt_lengths, pack)
        rows = [episode.row for episode in episodes]
        new_cells = self._cells(rows, [range(episode.cached_tokens, episode.tokens) for episode in episodes])
        episode_cells = self._cells(rows, [range(episode.tokens) for episode in episodes])
        prompt_cells = self._cells(list(prompt_lengths), [range(length) for length in prompt_lengths.values()])

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            new_cells.write(cache.completions.table(layer), key, value)
            of_prompts = prompt_cells.read(cache.prompts.table(layer))
            of_episodes = episode_cells.read(cache.completions.table(layer))
            keys, values = torch.cat([of_prompts, of_episodes]).unbind(1)
            return attend(query, keys, values, plan, rule)

        counts = [episode.new_tokens for episode in episodes]
        recurrence = self._recurrence(cache.completions, rows, counts, goes_on=True)
        hidden = self._network.packed_states(pack, Mixing(attention, recurrence))
        return self._ends(hidden, counts, next_positions)

    def pick(self, hidden: Tensor, settings: Tensor, stages: Stages) -> Tensor:
        """Sample a token from each hidden state. Returns the tokens and their log-probs, as two rows."""
        return sample(self._network.logits(hidden), settings, self._barred, stages, self._network.runner)

    @torch.inference_mode()  # A step is hundreds of small operators, each of which is then cheaper to call.
    def advance(
        self, cache: KVCache, sequences: Sequences, prompt_lengths: NDArray[Any], settings: NDArray[Any], stages: Stages
    ) -> Tensor:
        """Feed in each sequence's last token, and `pick` its next."""
        live_count = len(sequences.last_tokens)
        places = places_in_groups(sequences.prompt_rows)
        widths = Widths(int(prompt_lengths.max()), int(sequences.cached_tokens.max()) + 1)
        shape = self._padded(_StepShape(live_count, len(prompt_lengths), int(places.max()) + 1, widths), cache)

        # The inputs travel as three arrays, since each is a copy to the device. A prompt's length precedes its members.
        by_sequence = _with_columns(np.stack([*sequences, places]), shape.sequences)
        by_prompt = np.zeros((shape.prompts, 1 + shape.group_size), np.int64)
        by_prompt[:, 0] = 1
        by_prompt[: len(prompt_lengths), 0] = prompt_lengths
        by_prompt[sequences.prompt_rows, 1 + places] = np.arange(live_count)
        arrays = (by_sequence, by_prompt, _with_columns(settings, shape.sequences))

        step: Callable[..., Tensor] = partial(self._token_step, cache, shape.widths, stages)
        if self.graphs:
            return self.graphs.run(step, (shape.widths, stages), arrays)[:, :live_count]
        tensors = [torch.as_tensor(array, device=self._device) for array in arrays]
        with self._network.cpu_linears.decoding():
            return step(*tensors, commits=torch.ones((), dtype=torch.bool, device=self._device))[:, :live_count]

    def _padded(self, shape: _StepShape, cache: KVCache) -> _StepShape:
        room = cache.shape
        if not self.pads:
            return shape._replace(sequences=min(self._network.cpu_linears.padded_rows(shape.sequences), room.sequences))
        widest_head = max(layer.head_size for layer in self._network.attention_layers)
        if has_flash_kernel(self._device.type, self._network.dtype, widest_head):
            widths = Widths(room.prompt_tokens, room.completion_tokens)  # That kernel reads no padding.
        else:
            widths = Widths(
                min(rounded_up(shape.widths.prompt_tokens, TOKEN_STEP), room.prompt_tokens),
                min(rounded_up(shape.widths.completion_tokens, TOKEN_STEP), room.completion_tokens),
            )
        return _StepShape(
            sequences=min(rounded_up(shape.sequences, ROW_STEP), room.sequences),
            prompts=min(_power_of_two(shape.prompts), room.prompts),
            group_size=_power_of_two(shape.group_size),
            widths=widths,
        )

    def _token_step(
        self,
        cache: KVCache,
        widths: Widths,
        stages: Stages,
        by_sequence: Tensor,
        by_prompt: Tensor,
        settings: Tensor,
        commits: Tensor,
    ) -> Tensor:
        *fields, places = by_sequence
        sequences = Sequences(*fields)
        groups = Groups(by_prompt[:, 1:], sequences.prompt_rows, places)
        step = TokenStep(cache, sequences, groups, by_prompt[:, 0], widths, commits, self._network.runner.fused)
        mixing = Mixing(step.attention, step.recurrence)
        hidden = self._network.token_states(sequences.last_tokens, sequences.positions.expand(3, -1), mixing)
        return self.pick(hidden, settings, stages)

    def _resuming_plan(self, episodes: Sequence[Resumed], prompt_lengths: dict[int, int], pack: Pack) -> AttentionPlan:
        """The keys are those of the distinct prompts, and then of the whole episodes. Only new tokens have queries."""
        prefixes = {}
        key_count = 0
        for prompt_row, length in prompt_lengths.items():
            prefixes[prompt_row] = range(key_count, key_count + length)
            key_count += length

        segments = [Segment(prefix) for prefix in prefixes.values()]
        query_ranges = []
        for episode, in_pack in zip(episodes, pack.segments, strict=True):
            tokens = range(key_count, key_count + episode.tokens)
            shift = tokens.stop - in_pack.tokens.stop
            images = tuple(range(image.start + shift, image.stop + shift) for image in in_pack.images)
            segments.append(Segment(tokens, prefixes[episode.prompt_row], images))
            query_ranges.append(tokens[episode.cached_tokens :])
            key_count = tokens.stop
        return AttentionPlan.prefixed(segments, self._device, query_ranges)

    def _recurrence(self, part: Rows, rows: Sequence[int], counts: list[int], goes_on: bool) -> Callable[..., Tensor]:
        """Mix consecutive runs of `counts` tokens. Each leaves its state in its row, and may go on from there."""
        bounds = itertools.accumulate(counts, initial=0)
        plan = RecurrencePlan([Segment(range(*span)) for span in itertools.pairwise(bounds)], self._device)
        index = torch.as_tensor(rows, device=self._device)

        def recurrence(layer: int, mixer: nn.Module, inputs: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            start = Carry(part.tails[layer, index], part.states[layer, index]) if goes_on else None
            output, end = recur(mixer, inputs, log_decay, beta, plan, self._network.runner.fused, start)
            part.tails[layer, index] = end.tails
            part.states[layer, index] = end.states
            return output

        return recurrence

    def _new_tokens(self, episodes: Sequence[Resumed]) -> tuple[Pack, list[int]]:
        """Return a pack of the tokens that the episodes' rows lack, and the position after each episode."""
        family = self._network.family
        token_ids = []
        positions = []
        image_slots = []
        media: list[Media] = []
        segments = []
        next_positions = []
        start = 0
        for episode in episodes:
            history = episode.history
            new = slice(episode.cached_tokens, None)
            all_positions = episode.first_position + family.positions(history)
            token_ids.append(history.token_ids[new])
            positions.append(all_positions[:, new])
            next_positions.append(int(all_positions.max()) + 1)
            slots = np.zeros(0, np.int64)
            if len(history.media) > episode.cached_images:
                media += history.media[episode.cached_images :]
                in_replies = is_slot(family, history.token_ids) & ~history.sampled
                slots = start + np.flatnonzero(in_replies[new])
            image_slots.append(slots)
            segments.append(Segment(range(start, start + episode.new_tokens), images=consecutive_runs(slots)))
            start += episode.new_tokens

        def joined(arrays: Sequence[NDArray[Any]]) -> Tensor:
            return torch.as_tensor(np.concatenate(arrays, -1, dtype=np.int64), device=self._device)

        nothing = joined([np.zeros(0, np.int64)])
        pack = Pack(
            media=tuple(media),
            token_ids=joined(token_ids),
            positions=joined(positions),
            segments=tuple(segments),
            image_slots=joined(image_slots),
            sources=nothing,
            targets=nothing,
        )
        return pack, next_positions

    def _ends(self, hidden: Tensor, token_counts: Sequence[int], next_positions: Sequence[int]) -> list[Prefilled]:
        last_tokens = torch.as_tensor(np.cumsum(token_counts) - 1, device=self._device)
        return list(map(Prefilled, hidden.index_select(0, last_tokens).unbind(), next_positions))

    def _cells(self, rows: Sequence[int], spans: Sequence[range]) -> _Cells:
        token_rows = np.repeat(rows, [len(span) for span in spans])
        token_columns = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        return _Cells(*torch.as_tensor(np.stack([token_rows, token_columns]), device=self._device))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _with_columns(array: NDArray[Any], column_count: int) -> NDArray[Any]:
    padded = np.zeros((len(array), column_count), array.dtype)
    padded[:, : array.shape[1]] = array
    return padded
