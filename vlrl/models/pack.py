"""A pack: `prompt | completion 1 | ... | completion n | next prompt | ...` as one flat run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.models.attention import Segment
from vlrl.models.family import Family, VisionFamily, text_positions
from vlrl.types import Completion, Media, Prompt

_NO_PLACES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Pack:
    """One micro-batch on the device, without padding between its sequences."""

    media: tuple[Media, ...]
    """The images and clips, in the order of their slots."""
    token_ids: Tensor
    positions: Tensor
    """3 x tokens: time, row and column."""
    segments: tuple[Segment, ...]
    image_slots: Tensor
    """The places whose embeddings come from the tower. A placeholder that the model sampled is not among them."""
    sources: Tensor
    """For each sampled token, the place whose hidden state predicts it."""
    targets: Tensor
    """The sampled tokens themselves."""


def consecutive_runs(slots: NDArray[Any]) -> tuple[range, ...]:
    """Cut ascending image slots into the spans of their images."""
    if not len(slots):
        return ()
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def is_slot(family: Family, token_ids: NDArray[Any]) -> NDArray[Any]:
    """The mask of the tokens that stand for a part of an image or a clip."""
    assert isinstance(family, VisionFamily)
    return np.isin(token_ids, family.slot_ids)


def build_pack(
    family: Family, groups: Sequence[tuple[Prompt, Sequence[Completion]]], device: torch.device, multiple: int = 1
) -> Pack:
    """Lay out prompts with their completions, padded to a multiple of `multiple` tokens."""
    builder = _PackBuilder(family)
    for prompt, completions in groups:
        builder.add_group(prompt, completions)
    builder.pad_to_multiple(multiple)
    return builder.pack(device)


def without_prompt(whole: Pack, cut_tokens: int, cut_media: int) -> Pack:
    """Cut the prompt, and the targets that it predicts, off a pack of one group. Its last tokens of text may stay."""

    def moved_back(span: range) -> range:
        return range(span.start - cut_tokens, span.stop - cut_tokens)

    prompt, *completions = whole.segments
    segments = [Segment(moved_back(one.tokens), images=tuple(map(moved_back, one.images))) for one in completions]
    if cut_tokens < len(prompt.tokens):
        segments.insert(0, Segment(range(len(prompt.tokens) - cut_tokens)))
    is_later = whole.sources >= cut_tokens
    return Pack(
        media=whole.media[cut_media:],
        token_ids=whole.token_ids[cut_tokens:],
        positions=whole.positions[:, cut_tokens:],
        segments=tuple(segments),
        image_slots=whole.image_slots[whole.image_slots >= cut_tokens] - cut_tokens,
        sources=whole.sources[is_later] - cut_tokens,
        targets=whole.targets[is_later],
    )


class _PackBuilder:
    """Collects a pack's arrays on the host, one segment at a time."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._token_count = 0
        self._media: list[Media] = []
        self._segments: list[Segment] = []
        self._token_ids: list[NDArray[Any]] = []
        self._positions: list[NDArray[Any]] = []
        self._slots: list[NDArray[Any]] = []
        self._sources = [_NO_PLACES]
        self._targets = [_NO_PLACES]

    def add_group(self, prompt: Prompt, completions: Sequence[Completion]) -> None:
        positions = self._family.positions(prompt)
        slots = _NO_PLACES
        if prompt.media:
            slots = np.flatnonzero(is_slot(self._family, prompt.token_ids))
        prompt_span = self._add_segment(prompt.token_ids, positions, slots)
        self._media += prompt.media
        for completion in completions:
            self._add_completion(completion, prompt_span, first_position=positions.max() + 1)

    def _add_completion(self, completion: Completion, prompt_span: range, first_position: int) -> None:
        token_ids = completion.token_ids
        sampled = completion.sampled
        positions = first_position + self._family.positions(completion)
        slots = _NO_PLACES
        if completion.media:
            slots = np.flatnonzero(is_slot(self._family, token_ids) & ~sampled)
        # The last token predicts nothing, so it is only a target. The prompt's last token predicts the first.
        span = self._add_segment(token_ids[:-1], positions[:, :-1], slots, prompt_span)
        predicting_places = np.append(prompt_span.stop - 1, np.arange(span.start, span.stop))
        self._media += completion.media
        self._sources.append(predicting_places[sampled])
        self._targets.append(token_ids[sampled])

    def pad_to_multiple(self, multiple: int) -> None:
        padding = -self._token_count % multiple
        self._add_segment(np.zeros(padding, np.int64), text_positions(padding), _NO_PLACES)

    def _add_segment(
        self, token_ids: NDArray[Any], positions: NDArray[Any], slots: NDArray[Any], prefix: range = range(0)
    ) -> range:
        """`slots` counts from the segment's first token. Returns the segment's place in the pack."""
        span = range(self._token_count, self._token_count + len(token_ids))
        self._token_count = span.stop
        self._token_ids.append(token_ids)
        self._positions.append(positions)
        self._slots.append(span.start + slots)
        self._segments.append(Segment(span, prefix, images=consecutive_runs(span.start + slots)))
        return span

    def pack(self, device: torch.device) -> Pack:
        def joined(arrays: Sequence[NDArray[Any]]) -> Tensor:
            return torch.as_tensor(np.concatenate(arrays, axis=-1, dtype=np.int64), device=device)

        return Pack(
            media=tuple(self._media),
            token_ids=joined(self._token_ids),
            positions=joined(self._positions),
            segments=tuple(self._segments),
            image_slots=joined(self._slots),
            sources=joined(self._sources),
            targets=joined(self._targets),
        )
