"""`eval.blind`: the held-out rows again, each with the images and clips of another row of its domain."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlrl.data import Dataset
from vlrl.types import Media, Prompt, Size


def choose_donors(rows: Dataset, seed: int) -> dict[int, int]:
    """For each row that has images or clips, in order, the row whose own it is shown.

    A domain's distinct images are shuffled into a ring, and each gives way to the next. So no row keeps its own, even
    where several questions share one.
    """
    image_keys = rows.image_keys()
    donors: dict[int, int] = {}
    for domain, indices in rows.indices_by_domain.items():
        pictured = [index for index in indices.tolist() if image_keys[index]]
        row_with = {image_keys[index]: index for index in pictured}
        if len(row_with) < 2:
            continue
        ring = list(row_with)
        np.random.default_rng([seed, zlib.crc32(domain.encode())]).shuffle(ring)
        next_key = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
        donors |= {index: row_with[next_key[image_keys[index]]] for index in pictured}
    return dict(sorted(donors.items()))


def blinded_batches(
    rows: Dataset, indices: Sequence[int], donors: dict[int, int], rows_per_batch: int
) -> Iterator[list[Prompt]]:
    own_batches = rows.batches(rows_per_batch, indices)
    donor_batches = rows.batches(rows_per_batch, [donors[index] for index in indices])
    for own, others in zip(own_batches, donor_batches, strict=True):
        yield [_blinded(prompt, donor) for prompt, donor in zip(own, others, strict=True)]


def _blinded(prompt: Prompt, donor: Prompt) -> Prompt:
    """The donor's pixels take the shapes of the row's own, so that its tokens and its frame for boxes stay the same."""
    given = {is_clip: itertools.cycle(_of_kind(donor.media, is_clip)) for is_clip in (False, True)}
    media = tuple(_in_place_of(item, next(given[item.is_clip])) for item in prompt.media)
    load_images = donor.load_images
    if not donor.original_sizes:
        load_images = partial(_as_images, [item.frames[0] for item in media if not item.is_clip])
    return replace(
        prompt,
        media=media,
        load_images=partial(_load_at_sizes, load_images, prompt.original_sizes),  # A tool is blind too.
        original=prompt,
    )


def _of_kind(media: Sequence[Media], is_clip: bool) -> Sequence[Media]:
    """The clips or the images. A donor that lacks that kind gives what it has."""
    return [item for item in media if item.is_clip == is_clip] or media


def _in_place_of(own: Media, other: Media) -> Media:
    """The other's frames, spread evenly over as many frames as `own` has, and at its size."""
    chosen = np.linspace(0, len(other.frames) - 1, len(own.frames)).round().astype(int)
    frames = [np.asarray(Image.fromarray(other.frames[index]).resize(own.size)) for index in chosen]
    return replace(own, frames=np.stack(frames))


def _as_images(frames: Sequence[NDArray[Any]]) -> list[Image.Image]:
    return [Image.fromarray(frame) for frame in frames]


def _at_sizes(images: Sequence[Image.Image], sizes: Sequence[Size]) -> list[Image.Image]:
    """One image for each size. A donor with too few repeats them."""
    return [image.resize(size) for size, image in zip(sizes, itertools.cycle(images))]


def _load_at_sizes(load_images: Callable[[], list[Image.Image]], sizes: Sequence[Size]) -> list[Image.Image]:
    return _at_sizes(load_images(), sizes)
