"""Layouts, formats and ways to name data."""

import base64
import datetime
import gzip
import json
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.data import all_prompts, check, encoded, messages_by_row, questions, write_jsonl, write_parquet
from tests.support.layouts import LAYOUTS, geometry3k
from vlrl.config.sections.data import Source
from vlrl.data.read import formats
from vlrl.data.read.sources import find_files
from vlrl.errors import UserError


class Expected(NamedTuple):
    """What a published layout gives. The last three fields describe its first row."""

    rows_by_domain: dict[str, int]
    tag: str
    truth: str
    prompt_start: str


EXPECTED = {
    "orsta": Expected(
        {"math": 4, "detection": 4},
        "v3det_train",
        "<answer>\n[{'bbox_2d': [47, 357, 166, 535], 'label': 'Square'}]\n</answer>",
        "<image>\nFind",
    ),
    "clevr": Expected({"counting": 4}, "counting", "<answer> 1 </answer>", "<image>How many"),
    "geometry3k": Expected({"geometry": 4}, "geometry", "2 \\sqrt { 2 }", "<image>Find the radius."),
    "gsm8k": Expected({"gsm8k": 4}, "openai/gsm8k", "1200", "4 crates"),
    "math_lighteval": Expected({"math": 4}, "DigitalLearningGmbH/MATH-lighteval", "\\frac{1}{4}", "Solve $4x=1$"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts_load_with_no_settings(name, tmp_path, tiny_vl):
    expected = EXPECTED[name]
    write_layout = LAYOUTS[name]
    with check(tiny_vl, *write_layout(tmp_path)) as result:
        assert result.as_json()["problems"] == []
        assert result.dataset("train").rows_by_domain == expected.rows_by_domain
        first = all_prompts(result)[0]
    assert first.tag == expected.tag
    assert first.ground_truth == expected.truth
    assert first.messages[0]["content"].startswith(expected.prompt_start)
    image_count = expected.prompt_start.count("<image>")
    assert first.original_sizes == ((84, 56),) * image_count
    assert first.columns.keys().isdisjoint({"prompt", "problem", "image", "images"})


def test_image_and_text_files_with_different_schemas_mix(tmp_path, tiny_vl):
    question = [{"role": "user", "content": "How many?"}]
    with_image = {
        "prompt": question,
        "data_source": "a",
        "images": [{"bytes": encoded(), "path": None}],
        "extra_info": {"id": "x"},
        "reward_model": {"ground_truth": "3"},
    }
    text_only = {
        "prompt": question,
        "data_source": "b",
        "extra_info": {"day": datetime.date(2020, 1, 2), "mask": b"\xff\x00"},
        "reward_model": {"ground_truth": 4},
    }
    files = [
        str(write_parquet(tmp_path / "a.parquet", [with_image])),
        str(write_parquet(tmp_path / "b.parquet", [text_only])),
    ]
    domains = {"count": {"tags": ["a", "b"], "rewards": ["accuracy"]}}
    with check(tiny_vl, files, domains, splits=("train", "eval"), eval=files) as result:
        assert result.refusal is None
        for split in ("train", "eval"):
            prompts = all_prompts(result, split)
            assert [prompt.tag for prompt in prompts] == ["a", "b"]
            assert [prompt.ground_truth for prompt in prompts] == ["3", 4]
            assert [len(prompt.media) for prompt in prompts] == [1, 0]
            assert prompts[0].columns["extra_info"] == {"id": "x"}
            assert prompts[1].columns["extra_info"] == {"day": "2020-01-02", "mask": b"\xff\x00"}


ROWS = [{"prompt": f"Größe\u2028{n}?\n", "answer": n} for n in range(40)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAVED_AS = {
    "bom, crlf and blank lines": ("\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode(),
    "utf-16": "\n".join(LINES).encode("utf-16"),
    "gzip": gzip.compress("\n".join(LINES).encode()),
    "array": json.dumps(ROWS).encode(),
    "indented array": ("\ufeff" + json.dumps(ROWS, indent=2)).replace("\n", "\r\n").encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_json_reads_the_same_however_it_was_saved(form, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "READ_BYTES", 17)  # Values then straddle the buffer's end.
    path = tmp_path / "rows.json"
    path.write_bytes(SAVED_AS[form])
    assert list(formats.read_rows(str(path), "rows.json")) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>\n", "not parquet, Arrow, JSON, Excel or a table"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old or password-protected Excel file"),
        (b"PK\x03\x04 cut short", "not an Excel workbook"),
        ("问题,答案\n".encode("gbk"), "another encoding than UTF-8"),
        (b"PAR1 cut short", "damaged or incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'[\n{"prompt": "a"},\n{"prompt": oops}]', "line 3: not valid JSON"),
        (b'[{"prompt": "a"},', "never closed"),
    ],
)
def test_unreadable_files_say_why(content, message, tmp_path):
    path = tmp_path / "rows"
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(formats.read_rows(str(path), "rows"))


def test_a_broken_line_costs_only_its_row(tmp_path, tiny_text):
    path = tmp_path / "rows.jsonl"
    lines = [
        b'{"prompt": "a"}',
        b"",
        b'{"prompt": ',
        b'{"prompt": "caf\\ud800"}',
        b"3",
        b'{"prompt": " "}',
        b'{"prompt": "z"}',
    ]
    path.write_bytes(b"\n".join(lines))
    with check(tiny_text, path, on_bad_row="skip") as result:
        messages = messages_by_row(result)
        assert [prompt.row for prompt in all_prompts(result)] == [0, 5]
    assert "line 3 is not valid JSON" in messages[1]
    assert "UTF-8" in messages[2]
    assert "must be an object" in messages[3]
    assert "empty" in messages[4]


def test_messages_rows_and_every_way_to_give_an_image(tmp_path, tiny_vl, monkeypatch):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(encoded())
    uri = "data:image/png;base64," + base64.b64encode(encoded()).decode()
    chat = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "red"}]
    parts = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "Colour?"}]
    forms = ["pictures/a.png", [uri], {"bytes": None, "path": "pictures/a.png"}, "pictures\\a.png"]
    rows = [{"messages": chat, "images": form} for form in [*forms, "https://example.invalid/a.png"]]
    rows.insert(0, {"messages": [{"role": "user", "content": parts}], "solution": "red"})
    monkeypatch.chdir(tmp_path.parent)
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    with check(tiny_vl, path.relative_to(tmp_path.parent)) as result:
        assert "URLs are not fetched" in messages_by_row(result)[5]
        prompts = all_prompts(result)
    assert len(prompts) == 5
    for prompt in prompts:
        assert prompt.messages == ({"role": "user", "content": "<image>Colour?"},)
        assert prompt.ground_truth == "red"
        assert (prompt.media[0].frames == (255, 0, 0)).all()


OTHER_COLUMNS = {"prompt": "ask", "images": "photo", "ground_truth": "meta.gold", "tag": "kind"}


@pytest.fixture
def oddly_named(tmp_path):
    """A file in which no column has a name that vlrl knows."""
    return write_parquet(tmp_path / "a.parquet", [{"ask": "Hi", "photo": encoded(), "meta": {"gold": 7}, "kind": "k"}])


def test_other_column_names_are_mapped(oddly_named, tiny_vl):
    with check(tiny_vl, {"path": oddly_named, "columns": OTHER_COLUMNS}) as result:
        (prompt,) = all_prompts(result)
    assert prompt.tag == "k"
    assert prompt.ground_truth == 7
    assert len(prompt.media) == 1
    assert prompt.columns == {"meta": {"gold": 7}, "kind": "k"}


def test_a_file_with_no_prompt_column_is_refused_with_its_columns_names(oddly_named, tiny_vl):
    with pytest.raises(UserError, match=r"no prompt column.*ask, photo, meta, kind.*columns: \{prompt: NAME\}"):
        check(tiny_vl, oddly_named)


def test_a_mapping_to_an_absent_column_is_refused(oddly_named, tiny_vl):
    with pytest.raises(UserError, match=r"no images column \(foto\)"):
        check(tiny_vl, {"path": oddly_named, "columns": OTHER_COLUMNS | {"images": "foto"}})


def splits_read(role, path, **options):
    """The split of each file that a source gives, from names such as data/train-00000-of-00001.parquet."""
    files = find_files(Source(path=str(path), **options), role)
    return [Path(file.name).name.partition("-")[0] for file in files]


def test_a_published_folder_keeps_its_splits_apart(tmp_path):
    geometry3k(tmp_path)
    assert splits_read("train", tmp_path) == ["train"]
    assert splits_read("eval", tmp_path) == ["validation"]
    assert splits_read("eval", tmp_path, split="test") == ["test"]


def test_a_glob_takes_the_files_of_every_split(tmp_path):
    geometry3k(tmp_path)
    assert splits_read("train", tmp_path / "**") == ["test", "train", "validation"]


@pytest.mark.parametrize(
    ("role", "path", "options", "message"),
    [
        ("eval", ".", {"split": "dev"}, "has no split dev.*choose from test, train, validation"),
        ("train", "dat", {}, "did you mean data"),
        ("train", "*.jsonl", {}, "no data file matches"),
    ],
)
def test_a_source_that_gives_no_file_says_why(tmp_path, role, path, options, message):
    geometry3k(tmp_path)
    with pytest.raises(UserError, match=message):
        splits_read(role, tmp_path / path, **options)


@pytest.mark.parametrize("names", [("shard-0", "shard-1", "test"), ("training", "test"), ("Train", "Test")])
def test_a_folders_test_file_is_never_trained_on(tmp_path, names):
    paths = [str(write_jsonl(tmp_path / f"{name}.jsonl", questions(1))) for name in names]
    for role, expected in (("train", paths[:-1]), ("eval", paths[-1:])):
        assert [file.name for file in find_files(Source(path=str(tmp_path)), role)] == expected


def test_a_held_out_row_counts_once_and_one_that_is_trained_on_is_pointed_out(tmp_path, tiny_text, caplog):
    path = str(write_jsonl(tmp_path / "rows.jsonl", questions(12)))
    listed = [{"path": path, "limit": 5}, path, str(tmp_path / "row*.jsonl")]
    with check(tiny_text, [path, path], splits=("train", "eval"), eval=listed) as result:
        assert sorted(prompt.row for prompt in all_prompts(result, "eval")) == list(range(12))
        assert len(result.dataset("train")) == 24
    assert "rows are not held out" in caplog.text


def test_images_that_the_model_would_not_see_are_pointed_out(tmp_path, tiny_vl, caplog):
    unmapped = write_parquet(tmp_path / "a.parquet", questions(2, img={"bytes": encoded(), "path": None}))
    holed = write_parquet(tmp_path / "b.parquet", [*questions(2, image=encoded()), *questions(1, image=None)])
    with check(tiny_vl, [unmapped, holed]) as result:
        _header, unmapped_line, holed_line, *_ = result.table().splitlines()
        images_column = 6
        assert unmapped_line.split()[images_column] == "0"
        assert holed_line.split()[images_column] == "2"
        assert "set columns: {images: img}" in result.refusal
    assert "b.parquet has images, but not in 1 row, such as row 2" in caplog.text


def test_limit_is_a_seeded_subset_of_all_the_entry_s_files(tmp_path, tiny_text):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", questions(30))

    def kept(seed):
        with check(tiny_text, {"path": tmp_path, "limit": 20, "tag": "t"}, seed=seed) as result:
            return [(prompt.file, prompt.row, prompt.ground_truth) for prompt in all_prompts(result)]

    first = kept(1)
    assert len(set(first)) == 20
    assert len({file for file, _, _ in first}) == 2
    assert all(str(row) == truth for _, row, truth in first)
    assert kept(1) == first
    assert kept(2) != first


def test_saved_folders_and_datasets_names(tmp_path, tiny_vl, monkeypatch):
    red = Image.new("RGB", (56, 56), "red")
    saved = datasets.Dataset.from_list(questions(4, image=red))
    datasets.DatasetDict(train=saved, test=saved.select([3])).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    write_jsonl(tmp_path / "pictures" / "train" / "metadata.jsonl", questions(1, file_name="a.png"))
    red.save(tmp_path / "pictures" / "train" / "a.png")
    load = datasets.load_dataset
    asked = []

    def load_locally(name, subset):
        asked.append((name, subset))
        return load(str(tmp_path / "pictures"), cache_dir=str(tmp_path / "hf"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    sources = [tmp_path / "saved", tmp_path / "pictures", "someone/pictures:main"]
    with check(tiny_vl, sources, splits=("train", "eval"), eval=str(tmp_path / "saved")) as result:
        prompts = all_prompts(result)
        assert [prompt.ground_truth for prompt in all_prompts(result, "eval")] == ["3"]
    assert [prompt.row for prompt in prompts] == [0, 1, 2, 3, 0, 0]
    assert all((prompt.media[0].frames == (255, 0, 0)).all() for prompt in prompts)
    assert asked[0] == ("someone/pictures", "main")
    assert prompts[-1].file == "someone/pictures:main/train"


@pytest.mark.slow
def test_a_row_group_of_over_two_gibibytes(tmp_path, tiny_vl):
    def noise(row):
        return Image.fromarray(np.random.default_rng(row).integers(0, 256, (600, 600, 3), np.uint8))

    def batch(start):
        rows = [
            {"prompt": "Hi", "images": [{"bytes": encoded(noise(start + n), "BMP"), "path": "a"}]} for n in range(100)
        ]
        return pa.RecordBatch.from_pylist(rows)

    path = tmp_path / "big.parquet"
    pq.write_table(pa.Table.from_batches(map(batch, range(0, 2100, 100))), path, row_group_size=2100)
    metadata = pq.read_metadata(path)
    assert metadata.num_row_groups == 1
    assert metadata.row_group(0).total_byte_size > 2**31
    with check(tiny_vl, path, max_pixels=3136, cache_dir=str(tmp_path), workers=2) as result:
        assert len(result.dataset("train")) == 2100
        assert result.dataset("train").find(str(path), 2099).load_images()[0].tobytes() == noise(2099).tobytes()
