"""`eval.blind`: the held-out rows again, each with the images of another row of its domain."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from vlrl.data import Dataset
from vlrl.types import Media, Prompt, Size


def choose_donors(rows: Dataset, seed: int) -> dict[int, int]:
    """For each row that has images, in order, the row whose images it is shown.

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
    """The donor's images take the sizes of the row's own, so that its tokens and its frame for boxes stay the same."""
    resized = _at_sizes([Image.fromarray(item.frames[0]) for item in donor.media], prompt.resized_sizes)
    return replace(
        prompt,
        media=tuple(map(Media.of_image, resized, prompt.original_sizes)),
        load_images=partial(_load_at_sizes, donor.load_images, prompt.original_sizes),  # so that a tool is blind too
        original=prompt,
    )


def _at_sizes(images: Sequence[Image.Image], sizes: Sequence[Size]) -> list[Image.Image]:
    """One image for each size. A donor with too few repeats them."""
    return [image.resize(size) for size, image in zip(sizes, itertools.cycle(images))]


def _load_at_sizes(load_images: Callable[[], list[Image.Image]], sizes: Sequence[Size]) -> list[Image.Image]:
    return _at_sizes(load_images(), sizes)
