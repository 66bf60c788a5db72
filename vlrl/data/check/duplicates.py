"""Held-out images that training has too, as they are, resized or saved again, and exact copies of clips.

A perceptual hash finds each held-out image's few nearest training images. Their pixels are then compared, since charts
or pages that share a layout have nearly the same hash.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from vlrl.data.images import decode
from vlrl.data.read.cache import cache_key, writing
from vlrl.data.read.store import RowStore
from vlrl.data.verdicts import HASH_BYTES, CheckedFile, Verdict
from vlrl.errors import counted
from vlrl.types import Size
from vlrl.workers.jobs import WorkerPool, reporting

_HASH_SIDE = 16  # The hash has this many bits squared.
_HASHED_SIDE_PIXELS = 4 * _HASH_SIDE  # This is the size to which ImageHash shrinks an image.
_MAX_DIFFERING_BITS = 48
_NEIGHBOURS = 2  # So many are compared on each side of a hash, in each sorted order.
_CANDIDATES = 3  # Each held-out image is compared with at most so many training images.
_COMPARED_SIDE_PIXELS = 128
_MAX_DIFFERENCE = 40  # This is out of 255, and holds for every pixel of the two shrunken images.
_MAX_MEAN_DIFFERENCE = 6
_MAX_COMPRESSION_NOISE = 24  # This is the root mean square over the values that differ.
_MAX_ASPECT_CHANGE = 2.0  # Datasets often stretch photos to a square.
_PAIRS_PER_TASK = 32


class _Place(NamedTuple):
    """One image of one row."""

    file: CheckedFile
    picture: Any
    """Its PICTURE_FIELDS."""

    @property
    def address(self) -> tuple[RowStore, int, int]:
        return self.file.store, int(self.picture["row"]), int(self.picture["position"])


class _Pictures:
    """The images of a split's usable rows, but for blank ones, which are placeholders."""

    def __init__(self, files: Sequence[CheckedFile], ignored_questions: Any = ()) -> None:
        self._files = files
        by_file = []
        for file in files:
            usable = file.having(Verdict.USABLE)
            rows = usable["row"][~np.isin(usable["question"], ignored_questions)]
            by_file.append(file.pictures[np.isin(file.pictures["row"], rows) & file.pictures["hash"].any(axis=1)])
        self.table = np.concatenate(by_file)
        self._file_numbers = np.repeat(np.arange(len(files)), [len(pictures) for pictures in by_file])

    def place(self, index: int) -> _Place:
        return _Place(self._files[self._file_numbers[index]], self.table[index])

    def first_of_each_image(self) -> NDArray[np.intp]:
        return np.unique(self.table["digest"], return_index=True)[1]


def perceptual_hash(image: Image.Image) -> bytes:
    """All zeros for an image of one colour."""
    # Whole-number shrinking is many times faster than the filter that ImageHash would run over the full image.
    factors = [max(1, side // _HASHED_SIDE_PIXELS) for side in image.size]
    grey = image.reduce((factors[0], factors[1])).convert("L")
    darkest, lightest = grey.getextrema()
    if darkest == lightest:
        return bytes(HASH_BYTES)
    return np.packbits(imagehash.phash(grey, _HASH_SIDE).hash).tobytes()


def duplicate_warnings(
    train: Sequence[CheckedFile], held_out: Sequence[CheckedFile], pool: WorkerPool, cache: Path
) -> Iterator[str]:
    """One warning for each held-out file that has such images."""
    if not train or not held_out:
        return
    trained = _Pictures(train)
    # A row whose whole prompt is in training has a warning of its own.
    questions = np.concatenate([file.having(Verdict.USABLE)["question"] for file in train])
    tested = _Pictures(held_out, questions)
    originals = _find_originals(trained, tested, pool, cache)
    copies: dict[str, list[_Place]] = {}
    for index, digest in enumerate(tested.table["digest"].tolist()):
        if digest in originals:
            place = tested.place(index)
            copies.setdefault(place.file.name, []).append(place)
    for name, places in copies.items():
        rows = sorted({int(place.picture["row"]) for place in places})
        example = places[0].picture
        original = originals[int(example["digest"])]
        listed = ", ".join(map(str, rows[:20])) + (", ..." if len(rows) > 20 else "")
        kind = "image or clip" if len(places[0].file.clips.clips) else "image"
        yield (
            f"data.eval: {name} has {counted(len(rows), 'row')} ({listed}) with a duplicate or near-duplicate of a "
            f"training {kind}, so its score may be too high. Row {example['row']} has the {kind} of "
            f"{original.file.name}, row {original.picture['row']}"
        )


def _find_originals(trained: _Pictures, tested: _Pictures, pool: WorkerPool, cache: Path) -> dict[int, _Place]:
    """The training image that each held-out image copies, by the held-out image's digest."""
    trained_indices = trained.first_of_each_image()
    tested_indices = tested.first_of_each_image()
    digests = tested.table["digest"][tested_indices]
    _, same_trained, same_tested = np.intersect1d(trained.table["digest"], digests, return_indices=True)
    originals = {int(digests[own]): trained.place(other) for own, other in zip(same_tested, same_trained, strict=True)}

    tested_indices = np.delete(tested_indices, same_tested)
    near = nearest_hashes(trained.table["hash"][trained_indices], tested.table["hash"][tested_indices])
    pairs = [(tested.place(tested_indices[own]), trained.place(trained_indices[other])) for own, other in near]
    for (copy, original), is_alike in zip(pairs, _compare(pairs, pool, cache), strict=True):
        if is_alike:
            originals.setdefault(int(copy.picture["digest"]), original)
    return originals


def nearest_hashes(known: NDArray[np.uint8], wanted: NDArray[np.uint8]) -> list[tuple[int, int]]:
    """Pairs of an index into `wanted` and one into `known`, for the few closest hashes that differ in few bits.

    Hashes that begin alike are neighbours once sorted. They are sorted from each of their bytes in turn, so a close
    pair is missed only if every long run of bits differs somewhere. This takes n log n time, however alike they are.
    """
    if not len(known) or not len(wanted):
        return []
    distances: dict[int, dict[int, int]] = {}
    for start in range(HASH_BYTES):
        known_keys = _sorting_keys(known, start)
        order = np.argsort(known_keys)
        positions = np.searchsorted(known_keys[order], _sorting_keys(wanted, start))
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS):
            neighbours = order[np.clip(positions + offset, 0, len(known) - 1)]
            differing_bits = np.bitwise_count(known[neighbours] ^ wanted).sum(axis=1)
            for index in np.flatnonzero(differing_bits <= _MAX_DIFFERING_BITS).tolist():
                distances.setdefault(index, {})[int(neighbours[index])] = int(differing_bits[index])
    pairs = []
    for index, by_neighbour in sorted(distances.items()):
        closest = sorted(by_neighbour, key=by_neighbour.__getitem__)[:_CANDIDATES]
        pairs += [(index, neighbour) for neighbour in closest]
    return pairs


def _sorting_keys(hashes: NDArray[np.uint8], start: int) -> NDArray[np.uint64]:
    eight_bytes = hashes.take(range(start, start + 8), axis=1, mode="wrap")
    return np.ascontiguousarray(eight_bytes).view(">u8").ravel().astype(np.uint64)


def _compare(pairs: list[tuple[_Place, _Place]], pool: WorkerPool, cache: Path) -> list[bool]:
    """Whether each pair shows the same picture. The answers are cached, like the rest of the check."""
    if not pairs:
        return []
    digests = [(int(first.picture["digest"]), int(second.picture["digest"])) for first, second in pairs]
    path = cache / f"{cache_key('duplicates', digests)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    addresses = [(first.address, second.address) for first, second in pairs]
    tasks = ((addresses[start : start + _PAIRS_PER_TASK],) for start in range(0, len(pairs), _PAIRS_PER_TASK))
    verdicts = [verdict for task in pool.map(compare_images, tasks) for verdict in task]
    with writing(path) as file:
        file.write(json.dumps(verdicts).encode())
    return verdicts


def compare_images(pairs: Sequence[Sequence[tuple[RowStore, int, int]]]) -> list[bool]:
    """This runs in a worker. An image's address is its store, its row, and its position in the row."""
    verdicts = []
    for pair in reporting(pairs):
        first, second = (decode(store.read(row).images[position].read()) for store, row, position in pair)
        verdicts.append(look_the_same(first, second))
    return verdicts


def look_the_same(first: Image.Image, second: Image.Image) -> bool:
    """Resizing and compression change every pixel a little. Other content changes some pixels a lot."""
    aspect_change = (first.width / first.height) / (second.width / second.height)
    if not 1 / _MAX_ASPECT_CHANGE <= aspect_change <= _MAX_ASPECT_CHANGE:
        return False
    if first.size == second.size and _is_edited(first, second):
        return False
    # At half the smaller image's size, it no longer matters which filter resized it.
    width = min(_COMPARED_SIDE_PIXELS, (min(first.width, second.width) + 1) // 2)
    height = min(_COMPARED_SIDE_PIXELS, (min(first.height, second.height) + 1) // 2)
    if not _are_close(first.convert("L"), second.convert("L"), (width, height)):
        return False
    # JPEG keeps colour at half the resolution of brightness.
    return _are_close(first, second, ((width + 1) // 2, (height + 1) // 2))


def _are_close(first: Image.Image, second: Image.Image, size: Size) -> bool:
    shrunken = [image.resize(size, Image.Resampling.BILINEAR) for image in (first, second)]
    difference = np.asarray(ImageChops.difference(*shrunken))
    return bool(difference.max() <= _MAX_DIFFERENCE and difference.mean() <= _MAX_MEAN_DIFFERENCE)


def _is_edited(first: Image.Image, second: Image.Image) -> bool:
    """At full size, a moved shape or another digit shows, though shrinking would hide it."""
    counts = np.reshape(ImageChops.difference(first, second).histogram(), (-1, 256)).sum(axis=0)[1:]
    squares = np.arange(1, 256) ** 2
    return bool(counts @ squares > counts.sum() * _MAX_COMPRESSION_NOISE**2)
