"""With no pixel limit set, images are sized to fit the prompt."""

import random

from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from tests.support.data import all_prompts, check, encoded, questions, write_jsonl, write_parquet
from vlrl.models.pixels import PixelRule

PHOTO = encoded(Image.new("RGB", (1920, 1080)))


def test_each_rows_images_take_the_room_that_its_text_leaves(tmp_path, tiny_vl):
    rows = [
        {"prompt": "Hi", "images": [PHOTO]},
        {"prompt": "Hi " * 100, "images": [PHOTO]},
        {"prompt": "Hi", "images": [PHOTO, encoded(), PHOTO]},
    ]
    with check(tiny_vl, write_parquet(tmp_path / "a.parquet", rows), max_prompt_tokens=1000) as result:
        prompts = all_prompts(result)
        longest = result.as_json()["files"][0]["max_prompt_tokens"]
    lengths = [len(prompt.token_ids) for prompt in prompts]
    assert len(lengths) == 3
    assert 900 < min(lengths) <= max(lengths) == longest <= 1000
    assert prompts[2].resized_sizes[1] == (56, 56)


def test_a_row_that_fits_keeps_the_models_own_size(tmp_path, tiny_vl):
    path = write_parquet(tmp_path / "a.parquet", questions(1, image=PHOTO))
    with check(tiny_vl, path, max_prompt_tokens=3000) as result:
        assert all_prompts(result)[0].resized_sizes == ((1932, 1092),)


def test_nothing_is_fitted_under_a_pixel_limit(tmp_path, tiny_vl):
    path = write_parquet(tmp_path / "a.parquet", questions(1, image=PHOTO))
    with check(tiny_vl, path, {"main": {"rewards": ["format"], "max_pixels": 4_000_000}}) as result:
        assert "or lower data.max_pixels" in result.refusal


def test_a_row_whose_text_is_too_long_stops_the_run(tmp_path, tiny_vl):
    path = write_parquet(tmp_path / "a.parquet", [{"prompt": "Hi " * 300, "image": PHOTO}])
    with check(tiny_vl, path, max_prompt_tokens=200) as result:
        assert "at the smallest size), above data.max_prompt_tokens (200)" in result.refusal


def test_the_models_processor_leaves_a_fitted_image_as_it_is():
    rule = PixelRule(factor=32, min_pixels=256 * 256, max_pixels=4096 * 4096)
    chance = random.Random(0)
    for _ in range(500):
        sizes = [(round(40 * 150 ** chance.random()), round(40 * 150 ** chance.random())) for _ in range(2)]
        budget = chance.randint(1, 2000)
        cap = rule.fitting_cap(sizes, budget)
        fitted = [rule.resized_size(size, cap) for size in sizes]
        assert cap == 1 or sum(map(rule.token_count, fitted)) <= budget
        for width, height in fitted:
            assert smart_resize(height, width, 32, rule.min_pixels, rule.max_pixels) == (height, width)


def test_the_runs_seed_does_not_change_the_subsets(tmp_path, tiny_text):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", questions(40)), "limit": 20, "holdout": 0.25}
    fingerprints = set()
    for seed in (1, 2):
        with check(tiny_text, source, top={"seed": seed}) as result:
            fingerprints.add(result.dataset("train").fingerprint)
    assert len(fingerprints) == 1


def test_a_tag_picks_among_the_listings_of_one_file(tmp_path, tiny_text):
    path = str(write_jsonl(tmp_path / "a.jsonl", questions(1)))
    with check(tiny_text, [{"path": path, "tag": tag} for tag in "ab"]) as result:
        dataset = result.dataset("train")
        assert [dataset.find(path, 0, tag).tag for tag in (None, "a", "b")] == ["a", "a", "b"]
