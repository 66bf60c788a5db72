"""A pack: `prompt | completion 1 | ... | completion n | next prompt | ...` as one flat run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlrl.models.attention import Segment
from vlrl.models.family import Family, VisionFamily
from vlrl.types import Completion, Media, Prompt


@dataclass(frozen=True)
class Pack:
    """One micro-batch on the device, without padding between its sequences."""

    media: tuple[Media, ...]  # in the order of their slots
    token_ids: Tensor
    positions: Tensor  # 3 x tokens
    segments: tuple[Segment, ...]
    image_slots: Tensor  # a placeholder that the model sampled is an ordinary token
    sources: Tensor  # for each sampled token, the place whose hidden state predicts it
    targets: Tensor


def consecutive_runs(slots: NDArray[Any]) -> tuple[range, ...]:
    """Cut ascending image slots into the spans of their images."""
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    return tuple(range(run[0], run[-1] + 1) for run in runs if len(run))


def is_slot(family: Family, token_ids: NDArray[Any]) -> NDArray[Any]:
    """The mask of the tokens that stand for a part of an image or a clip."""
    assert isinstance(family, VisionFamily)
    return np.isin(token_ids, family.slot_ids)


def build_pack(
    family: Family, groups: Sequence[tuple[Prompt, Sequence[Completion]]], device: torch.device, multiple: int = 1
) -> Pack:
    """Lay out prompts with their completions, padded to a multiple of `multiple` tokens."""
    nothing = np.zeros(0, np.int64)
    ids = []
    positions = []
    slots = [nothing]
    sources = [nothing]
    targets = [nothing]
    segments: list[Segment] = []
    media: tuple[Media, ...] = ()

    def append(tokens: NDArray[Any], places: NDArray[Any], prefix: range = range(0)) -> range:
        start = segments[-1].tokens.stop if segments else 0
        ids.append(tokens)
        positions.append(np.broadcast_to(places, (3, len(tokens))))
        segments.append(Segment(range(start, start + len(tokens)), prefix))
        return segments[-1].tokens

    for prompt, completions in groups:
        prefix = append(prompt.token_ids, family.positions(prompt))
        following = positions[-1].max() + 1
        if prompt.media:
            media += prompt.media
            slots.append(prefix.start + np.flatnonzero(is_slot(family, prompt.token_ids)))
            segments[-1] = replace(segments[-1], images=consecutive_runs(slots[-1]))
        for completion in completions:
            tokens = completion.token_ids
            sampled = completion.sampled
            # The last token predicts nothing, so it is only a target.
            span = append(tokens[:-1], following + family.positions(completion)[:, :-1], prefix)
            sources.append(np.append(prefix.stop - 1, np.arange(span.start, span.stop))[sampled])
            targets.append(tokens[sampled])
            if completion.media:
                media += completion.media
                slots.append(span.start + np.flatnonzero(is_slot(family, tokens) & ~sampled))
                segments[-1] = replace(segments[-1], images=consecutive_runs(slots[-1]))
    padding = -segments[-1].tokens.stop % multiple
    append(np.zeros(padding, np.int64), np.arange(padding))

    def joined(arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.as_tensor(np.concatenate(arrays, axis=-1, dtype=np.int64), device=device)

    return Pack(media, joined(ids), joined(positions), tuple(segments), joined(slots), joined(sources), joined(targets))
