"""The data check finds held-out images that training has too."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support.data import check, write_jsonl
from vlrl.data.check.duplicates import look_the_same, nearest_hashes, perceptual_hash
from vlrl.demo.scenes import SHAPES


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((320, 240))


def chart(label):
    image = Image.new("RGB", (400, 300), "white")
    pen = ImageDraw.Draw(image)
    for index, height in enumerate((80, 190, 130)):
        pen.rectangle((50 + 110 * index, 280 - height, 120 + 110 * index, 280), ("red", "blue", "green")[index])
    pen.text((20, 20), label, "black")
    return image


def as_jpeg(image):
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=60)
    return Image.open(encoded)


def write_rows(folder, name, images_by_row):
    rows = []
    for row, images in enumerate(images_by_row):
        paths = [str(folder / f"{name}-{row}-{position}.png") for position in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            image.save(path)
        rows.append({"question": f"{name} {row}?", "answer": "1", "images": paths})
    return write_jsonl(folder / f"{name}.jsonl", rows)


def test_copies_are_named_and_other_images_are_not(tiny_vl, tmp_path):
    blank = Image.new("RGB", (64, 64), "white")
    train = write_rows(tmp_path, "train", [[blank], [photo(1)], [photo(2)], [chart("17")], [photo(3)]])
    held_out = [
        [photo(9), photo(2).resize((200, 150))],
        [blank],
        [as_jpeg(photo(1))],
        [chart("42")],
        [as_jpeg(chart("17").resize((224, 224)))],
        [photo(3)],
    ]
    test = write_rows(tmp_path, "test", held_out)
    for _ in ("fresh", "cached"):
        with check(tiny_vl, [str(train)], splits=("train", "eval"), eval=[str(test)]) as result:
            (warning,) = result.as_json()["warnings"]
        assert "4 rows (0, 2, 4, 5)" in warning
        assert warning.endswith("train.jsonl, row 2")


@pytest.mark.parametrize("tag", ["counting", "detection"])
def test_the_quick_starts_similar_scenes_are_not_copies(tag):
    splits = SHAPES.write_data.splits(tag, 42)
    train, test = ([example.images[0] for example in splits[name]] for name in ("train", "test"))
    hashes = [np.array([list(perceptual_hash(image)) for image in images], np.uint8) for images in (train, test)]
    candidates = nearest_hashes(*hashes)
    assert candidates
    assert not any(look_the_same(test[own], train[other]) for own, other in candidates)


def test_a_close_hash_is_found_among_many():
    random = np.random.default_rng(0)
    known = random.integers(0, 256, (20_000, 32), dtype=np.uint8)
    wanted = known[:200] ^ np.packbits(random.random((200, 256)) < 0.04, axis=1)
    assert nearest_hashes(known, wanted) == [(index, index) for index in range(200)]


def test_hashes_that_are_all_alike_give_only_a_few_candidates_each():
    hashes = np.ones((2000, 32), np.uint8)
    assert len(nearest_hashes(hashes, hashes)) <= 3 * len(hashes)
