"""What the check finds, and what its cache remembers."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.data import (
    all_prompts,
    check,
    encoded,
    messages_by_row,
    prompt_format,
    questions,
    write_jsonl,
    write_parquet,
)
from vlrl.errors import UserError


def tagged(**tags_by_domain):
    return {name: {"tags": list(tags), "rewards": ["format"]} for name, tags in tags_by_domain.items()}


def image_tokens(model, prompt):
    return int((prompt.token_ids == prompt_format(model).tokenizer.convert_tokens_to_ids("<|image_pad|>")).sum())


def test_a_damaged_image_is_named_and_can_be_skipped(tmp_path, tiny_vl, caplog, monkeypatch):
    whole = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 56, 3), np.uint8)), "JPEG")
    rows = questions(20, image=whole)
    rows[7]["image"] = whole[: len(whole) // 2]
    path = write_parquet(tmp_path / "a.parquet", rows)
    with check(tiny_vl, path, workers=2) as result:
        assert f"{path}, row 7: image 0 is damaged" in result.refusal
        assert "data.on_bad_row=skip" in result.refusal
        assert f"{path}, row 7" in result.table()
    with check(tiny_vl, path, on_bad_row="skip", workers=2) as result:
        dataset = result.dataset("train")
        report = result.as_json()
        assert (result.refusal, len(dataset), dataset.skipped_rows) == (None, 19, 1)
        assert [prompt.row for prompt in all_prompts(result)] == [*range(7), *range(8, 20)]
        assert (report["files"][0]["rows"], report["files"][0]["usable"]) == (20, 19)
        assert report["files"][0]["max_prompt_tokens"] == max(len(p.token_ids) for p in all_prompts(result))
        assert [(problem["file"], problem["row"]) for problem in report["problems"]] == [(str(path), 7)]
        assert f"skipped 1 bad row of 20 in {path}, leaving 19" in caplog.text

        monkeypatch.chdir(tmp_path)
        assert dataset.find("./a.parquet", 8).ground_truth == "8"
        for file, row, why in [
            ("a.parquet", 7, "skipped.*damaged"),
            ("a.parquet", 20, "no row 20"),
            ("b", 0, "not among"),
        ]:
            with pytest.raises(UserError, match=why):
                dataset.find(file, row)


def test_a_huge_image_is_bounded_and_a_row_of_thirty_is_named(tmp_path, tiny_vl):
    huge = encoded(Image.new("1", (8000, 8000)))
    medium = encoded(Image.new("RGB", (280, 280)))
    rows = [{"prompt": "Hi", "images": images} for images in ([encoded()], [huge], [medium] * 30)]
    path = write_parquet(tmp_path / "a.parquet", rows)
    with check(tiny_vl, path, max_pixels=602112) as result:
        assert "30 images, above data.max_images_per_prompt (16)" in result.refusal
        assert "(3000 from 30 images)" in messages_by_row(result)[2]
        assert image_tokens(tiny_vl, all_prompts(result)[1]) == 27 * 27 <= 768
    with check(tiny_vl, write_parquet(path, rows[::2]), max_pixels=602112, max_images_per_prompt=32) as result:
        assert "data.on_overlong=skip" in result.refusal
        assert "(3000 from 30 images), above data.max_prompt_tokens (2048)" in messages_by_row(result)[1]


def test_placeholders_must_match_the_images_or_be_absent(tmp_path, tiny_vl):
    cases = [("<image><image>A", 1), ("<image>B", 0), ("C", 1), ("<|image_pad|>D<|im_end|>", 1), ("<image>E", 2)]
    rows = [{"prompt": text, "images": [encoded()] * count} for text, count in cases]
    with check(tiny_vl, write_parquet(tmp_path / "a.parquet", rows)) as result:
        found = messages_by_row(result)
        prompts = all_prompts(result)
    assert "2 <image> placeholders but 1 image" in found[0]
    assert "1 <image> placeholder but 0 images" in found[1]
    assert found.keys() == {0, 1, 4}
    assert prompts[0].messages[0]["content"] == "<image>C"
    assert [image_tokens(tiny_vl, prompt) for prompt in prompts] == [4, 4]


def test_an_overlong_prompt_is_never_cut_and_gives_the_limit_needed(tmp_path, tiny_vl, caplog):
    rows = [{"prompt": "Hi", "image": encoded(Image.new("RGB", (side, side)))} for side in (56, 672)]
    path = write_parquet(tmp_path / "a.parquet", rows)
    with check(tiny_vl, path, max_pixels=602112) as result:
        long = all_prompts(result)[1]
    needed = len(long.token_ids)
    assert image_tokens(tiny_vl, long) == 576
    with check(tiny_vl, path, max_pixels=602112, max_prompt_tokens=512, on_overlong="skip") as result:
        assert result.refusal is None
        assert [prompt.row for prompt in all_prompts(result)] == [0]
        assert "skipped 1 overlong row of 2" in caplog.text
        assert f"raise it to {needed}" in caplog.text
    for limit in (needed - 1, needed):
        with check(tiny_vl, path, max_pixels=602112, max_prompt_tokens=limit) as result:
            assert (f"raise it to {needed}" in (result.refusal or "")) == (limit < needed)
    with check(tiny_vl, path, max_pixels=602112, max_prompt_tokens=5, on_overlong="skip") as result:
        assert "domains.main is empty" in result.refusal
        assert "max_prompt_tokens (5)" in result.refusal
    room = prompt_format(tiny_vl).context_tokens - needed
    with check(tiny_vl, path, max_pixels=602112, top={"rollout": {"max_completion_tokens": room + 1}}) as result:
        assert "row 1" in result.refusal
        assert "exceed the model's context" in result.refusal


def test_tags_and_domains(tmp_path, tiny_text):
    path = write_jsonl(tmp_path / "a.jsonl", questions(2, data_source="a") + questions(50, data_source="b"))

    def refusal(domains, **options):
        with check(tiny_text, path, domains, **options) as result:
            return result.refusal

    assert "row 2 and 49 more: no domain takes the tag 'b'" in refusal(tagged(x="a"))
    assert refusal(tagged(x="a"), on_bad_row="skip") is None
    assert "'b' is listed by the domains x and y" in refusal(tagged(x="ab", y="b"), on_bad_row="skip")
    domains = tagged(x="ab", y="c")
    assert "domains.y is empty" in refusal(domains)
    assert refusal(domains, splits=["eval"], eval=str(path)) is None
    assert "data.eval is empty" in refusal(domains, splits=["eval"])
    domains["y"]["probability"] = 0
    assert refusal(domains) is None


def test_truths_and_images_that_cannot_be_used(tmp_path, tiny_text):
    boxes = "<answer>[{'bbox_2d': [1, 2, 3, 4], 'label': 'a'}]</answer>"
    (tmp_path / "a.png").write_bytes(encoded())
    rows = [{"answer": "12"}, {"answer": boxes}, {}, {"answer": "12", "image": "a.png"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi"} | row for row in rows])
    with check(tiny_text, path, {"main": {"rewards": ["gsm8k"]}}) as result:
        found = messages_by_row(result)
    assert found.keys() == {1, 2, 3}
    assert "columns: {ground_truth: NAME}" in found[2]
    assert "the model reads only text" in found[3]


def test_a_domain_overrides_the_run_s_prompt_settings(tmp_path, tiny_text):
    (system := tmp_path / "system.txt").write_bytes(b"\xef\xbb\xbfBe\r\nbrief.\r\n")
    (other := tmp_path / "other.txt").write_text("Be slow.")
    path = write_jsonl(tmp_path / "a.jsonl", questions(1, data_source="a") + questions(1, data_source="b"))
    domains = tagged(x="a", y="b")
    domains["y"] |= {"system_prompt_file": str(other), "prompt_suffix": "", "chat_template_args": {}}
    run = {"system_prompt_file": str(system), "prompt_suffix": "Go.", "chat_template_args": {"enable_thinking": False}}
    with check(tiny_text, path, domains, **run) as result:
        first, second = all_prompts(result)
    assert [message["content"] for message in first.messages] == ["Be\nbrief.", "Question 0? Go."]
    assert [message["content"] for message in second.messages] == ["Be slow.", "Question 0?"]
    tokenizer = prompt_format(tiny_text).tokenizer
    for prompt, args in ((first, {"enable_thinking": False}), (second, {})):
        text = tokenizer.apply_chat_template(list(prompt.messages), tokenize=False, add_generation_prompt=True, **args)
        assert prompt.token_ids.tolist() == tokenizer.encode(text, add_special_tokens=False)


def test_the_cache_is_used_until_something_changes(tmp_path, tiny_vl):
    (picture := tmp_path / "a.png").write_bytes(encoded())
    (system := tmp_path / "system.txt").write_text("Short.")
    path = write_jsonl(tmp_path / "a.jsonl", questions(3, image="a.png"))
    cache = tmp_path / "cache"

    def results():
        return {entry: entry.stat().st_mtime_ns for entry in cache.glob("data/*.npz")}

    def run():
        earlier = results()
        with check(tiny_vl, path, system_prompt_file=str(system), cache_dir=str(cache)) as result:
            return results() != earlier, result.as_json()

    checked, report = run()
    again = run()
    assert checked
    assert again == (False, report)
    system.write_text("Short." + "x" * 100)
    assert run()[1]["files"][0]["max_prompt_tokens"] > report["files"][0]["max_prompt_tokens"]
    picture.unlink()
    assert "No such file" in run()[1]["problems"][0]["message"]
    before = path.stat()
    write_jsonl(path, questions(3, other="a.txt"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    _, report = run()
    assert report["problems"] == []
    for entry in cache.glob("data/*"):
        entry.write_bytes(entry.read_bytes()[:40])
    assert run() == (True, report)


def test_runs_share_a_cache_and_the_fingerprint_follows_content(tmp_path, tiny_vl):
    rows = questions(5, image="a.png")
    write_jsonl(tmp_path / "here" / "a.jsonl", rows)
    (tmp_path / "here" / "a.png").write_bytes(encoded())

    def fingerprint(folder):
        with check(tiny_vl, tmp_path / folder) as result:
            return result.dataset("train").fingerprint

    with ThreadPoolExecutor() as threads:
        (original,) = set(threads.map(fingerprint, ["here"] * 2))
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert fingerprint("there") == original
    write_jsonl(moved / "a.jsonl", rows[::-1])
    assert (reordered := fingerprint("there")) != original
    (moved / "a.png").write_bytes(encoded(Image.new("RGB", (56, 56), "blue")))
    assert fingerprint("there") not in (original, reordered)
