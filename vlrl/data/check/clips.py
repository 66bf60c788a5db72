"""Samples a row's clips so that its prompt fits. Its clips and images share the room under one cap on their tokens."""

import bisect
from functools import cache
from typing import NamedTuple

from vlrl.data.check.rows import Inspection
from vlrl.data.clip_table import SampledClip
from vlrl.data.prompts import Loader
from vlrl.processing.video import ClipSampler
from vlrl.types import MediaShape


class Fit(NamedTuple):
    """The most that fits. If nothing does, it is the least that the settings allow."""

    tokens: int
    token_cap: int
    """It is 0 if the prompt fits as it is."""
    clips: list[SampledClip]


def fit_clips(row: Inspection, loader: Loader) -> Fit:
    """Raises ValueError if a clip cannot be sampled."""
    samplers = [_sampler(row, index, loader) for index in range(len(row.videos))]

    def shapes_under(token_cap: int) -> tuple[MediaShape, ...]:
        clips = [sampler.shape(token_cap) for sampler in samplers]
        return tuple(row.chat.in_order(image_shapes(row, token_cap, loader), clips))

    @cache  # Many caps give the same shapes.
    def prompt_tokens(shapes: tuple[MediaShape, ...]) -> int:
        return len(loader.encode(row.chat, shapes, row.domain))

    limit = loader.rules.max_prompt_tokens
    token_cap = 0
    if prompt_tokens(shapes_under(0)) > limit:
        caps = range(1, limit + 1)
        highest_fitting = bisect.bisect_right(caps, limit, key=lambda cap: prompt_tokens(shapes_under(cap)))
        token_cap = max(1, highest_fitting)
    shapes = shapes_under(token_cap)
    clips = [SampledClip(shape, loader.prompt_format.media_token_count(shape)) for shape in shapes if shape.is_clip]
    return Fit(prompt_tokens(shapes), token_cap, clips)


def image_shapes(row: Inspection, token_cap: int, loader: Loader) -> list[MediaShape]:
    if not loader.rules.routing.domains[row.domain].fits_images:
        token_cap = 0
    return [MediaShape(loader.rules.pixels[row.domain].resized_size(size, token_cap)) for size in row.original_sizes]


def _sampler(row: Inspection, index: int, loader: Loader) -> ClipSampler:
    rule = loader.prompt_format.clip_rule
    assert rule
    try:
        return ClipSampler(row.videos[index], rule, loader.rules.routing.domains[row.domain].video)
    except ValueError as error:
        raise ValueError(f"video {index} {error}") from error
