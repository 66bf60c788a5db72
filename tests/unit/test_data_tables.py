"""Spreadsheets, COCO files and conversations, as people have them."""

import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.support.data import all_prompts, check, encoded, messages_by_row, questions, write_jsonl, write_parquet
from vlrl.config.sections.data import Columns
from vlrl.data.problems import BadRow
from vlrl.data.read.formats import read_rows
from vlrl.data.rows import parse_row
from vlrl.errors import UserError

CLEAN = 'image,question,answer\na.png,"Plate; number, please?",007\nb.png,"Größe ""x""\nin m?",1.50\n'
ROWS = [
    {"image": "a.png", "question": "Plate; number, please?", "answer": "007"},
    {"image": "b.png", "question": 'Größe "x"\nin m?', "answer": "1.50"},
]
SEMICOLONS = 'image;question;answer\na.png;"Plate; number, please?";007\nb.png;"Größe ""x""\nin m?";1.50\n'
SAVED_AS = {
    "clean": CLEAN.encode(),
    "semicolons": SEMICOLONS.encode(),
    "separator line": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs in utf-16": SEMICOLONS.replace(";", "\t").replace("Plate\t", "Plate;").encode("utf-16"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "headers in another case": CLEAN.replace("image,question,answer", " Image , QUESTION,Answer").encode(),
    "title and empty rows": (
        "[Draft] Plates, by Q3, v2, final\n,,\n\n" + CLEAN.replace("007\n", "007\n,,\n\n")
    ).encode(),
    "trailing separators": CLEAN.replace("answer\n", "answer,,\n").replace("007", "007,,").encode(),
    "two files joined": CLEAN.replace("007\n", "007\nimage,question,answer\n").encode(),
}


def rows_of(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(str(path), path.name, **options))


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    assert rows_of(tmp_path / "a.csv", SAVED_AS[form]) == ROWS


def test_a_table_that_is_ambiguous_says_why(tmp_path):
    path = tmp_path / "a.csv"
    assert "line 3 has more cells" in str(rows_of(path, "question,answer\na,1\nb, or c,2\n")[1])
    with pytest.raises(UserError, match="line 2: a quote is not closed"):
        rows_of(path, 'question,answer\n"a,1\nb,2\n')
    with pytest.raises(UserError, match="two columns are called answer"):
        rows_of(path, "question,Answer,answer\na,1,2\n")


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes about the labels"])
    sheet = book.create_sheet("Train")
    shown = {"007": (7, "000"), "008": ("008", "@"), "12": (12.0, "General"), "1.50": (1.5, "0.00")}
    shown |= {"0.3": (0.1 + 0.2, "General"), "1.234": (1.234, "0.0"), "25%": (0.25, "0%"), "TRUE": (True, "General")}
    shown |= {"2026-01-31": (datetime.date(2026, 1, 31), "d/m/yy")}
    for row in (["Labels"], [], [None, "Question", "Label"]):
        sheet.append(row)
    for number, (value, style) in enumerate([*shown.values(), ("#N/A", "General")], 4):
        sheet.cell(number, 3, value).number_format = style
    sheet["B4"] = "Read it."
    sheet.merge_cells("B4:B13")
    path = tmp_path / "a.xlsx"
    book.save(path)
    *rows, last = rows_of(path)
    assert [(row["question"], row["ground_truth"]) for row in rows] == [("Read it.", text) for text in shown]
    assert "cell C13 holds the error #N/A" in str(last)
    book.copy_worksheet(sheet).title = "Test"
    book.save(path)
    with pytest.raises(UserError, match="sheets Train, Test; name one as `split`"):
        rows_of(path)
    assert rows_of(path, sheet="test")[:-1] == rows


def test_a_template_fills_in_text_and_runs_none(tmp_path, tiny_vl):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "a.png").write_bytes(encoded())
    path = tmp_path / "a.csv"
    path.write_text("File Name;Part Name;Hint;Label\na.png;{{ 7*7 }};;007\n")
    source = {"path": path, "image_root": "photos", "template": "<image>Is the {{ part_name }} ok?{{ hint }}"}
    with check(tiny_vl, source) as result:
        (prompt,) = all_prompts(result)
    assert (prompt.messages[0]["content"], prompt.ground_truth) == ("<image>Is the {{ 7*7 }} ok?", "007")
    for template, why in [("{{ prat }}", "'prat' is undefined; the columns"), ("{{ ''.__class__.__mro__ }}", "unsafe")]:
        with pytest.raises(BadRow, match=why):
            parse_row({"part": "x"}, Columns(), template)


@pytest.mark.parametrize("indent", [None, 1])
def test_a_coco_file_has_the_boxes_that_pycocotools_finds(tmp_path, tiny_vl, indent):
    images = [{"id": 10 * n, "file_name": f"{n}.png", "width": 84, "height": 56} for n in range(5)]
    for image in images:
        Image.new("RGB", (84, 56) if image["id"] < 40 else (56, 84)).save(tmp_path / image["file_name"])
    rng = np.random.default_rng(0)
    annotations = [
        {"id": n, "image_id": n % 3 * 10, "category_id": 3 + n % 2, "iscrowd": int(n % 3 == 2 or n == 0)}
        | {"bbox": (rng.integers(4, 100, 4) / 4).tolist()}
        for n in range(12)
    ]
    categories = [{"id": 3, "name": "cat"}, {"id": 4, "name": "dog"}]
    path = tmp_path / "coco.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}, indent=indent))
    with check(tiny_vl, path, {"main": {"rewards": ["detection"]}}) as result:
        prompts = all_prompts(result)
        problems = messages_by_row(result)
    assert list(problems) == [4]
    assert "for an image of 84x56, but upright it is 56x84" in problems[4]
    coco = COCO(path)
    for prompt, image in zip(prompts, images[:4], strict=True):
        true_annotations = coco.loadAnns(coco.getAnnIds(image["id"], iscrowd=False))
        boxes = [(*entry["bbox"], coco.cats[entry["category_id"]]["name"]) for entry in true_annotations]
        assert prompt.ground_truth == [{"bbox_2d": [x, y, x + w, y + h], "label": name} for x, y, w, h, name in boxes]
    assert [len(prompt.ground_truth) for prompt in prompts] == [3, 4, 0, 0]
    assert "cat, dog" in prompts[0].messages[0]["content"]


def test_a_coco_size_may_be_text_and_a_class_needs_a_name(tmp_path, tiny_vl):
    Image.new("RGB", (84, 56)).save(tmp_path / "a.png")
    images = [{"id": n, "file_name": "a.png", "width": w, "height": 56} for n, w in enumerate(["84.0", None, "n/a"])]
    coco = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    path = tmp_path / "coco.json"
    path.write_text(json.dumps(coco))
    with check(tiny_vl, path, {"main": {"rewards": ["detection"]}}) as result:
        assert messages_by_row(result) == {2: "the image with id 2 has a width or height that is not a number"}
    path.write_text(json.dumps(coco | {"categories": [{"id": 1, "name": None}]}))
    with pytest.raises(UserError, match="id 1 has no name"):
        list(read_rows(str(path), "coco.json"))


CHAT = [{"role": "user", "content": "Capital of Peru?"}, {"role": "assistant", "content": "Lima"}]
TURNS = [{"from": "human", "value": "Capital of Peru?"}, {"from": "gpt", "value": "Lima"}]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": json.dumps(CHAT)},
        {"question": json.dumps(CHAT, indent=2)},
        {"prompt": json.dumps(json.dumps(CHAT))},
        {"prompt": json.dumps({"messages": CHAT})},
        {"prompt": repr(CHAT)},
        {"prompt": str(np.array(CHAT))},
        {"prompt": "<|im_start|>user\nCapital of Peru?<|im_end|>\n<|im_start|>assistant\nLima<|im_end|>\n"},
        {"conversations": TURNS},
        {"conversations": json.dumps(TURNS)},
        {"conversations": {"from": ["human", "gpt"], "value": ["Capital of Peru?", "Lima"]}},
        {"query": "Capital of Peru?", "response": "Lima", "answer": "Lima"},
    ],
)
def test_no_form_of_a_conversation_shows_its_answer(record):
    row = parse_row(record | {"system": "Be brief."}, Columns())
    assert row.messages == [{"role": "system", "content": "Be brief."}, CHAT[0]]
    assert (row.ground_truth, row.response) == ("Lima", "Lima")


@pytest.mark.parametrize("content", [None, "Closer."])
@pytest.mark.parametrize("arguments", ['{"bbox_2d": [1, 2, 3, 4]}', {"bbox_2d": [1, 2, 3, 4]}])
def test_a_messages_tool_calls_are_kept_as_the_model_writes_them(content, arguments):
    def response(calls):
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        return parse_row({"messages": [CHAT[0], reply], "answer": "1"}, Columns()).response

    written = '<tool_call>\n{"name": "zoom", "arguments": {"bbox_2d": [1, 2, 3, 4]}}\n</tool_call>'
    reply = response([{"type": "function", "function": {"name": "zoom", "arguments": arguments}}])
    assert reply == (f"{content}\n{written}" if content else written)
    with pytest.raises(BadRow, match="needs a function's `name`"):
        response(["zoom"])


def test_text_that_only_looks_like_messages():
    text = '[{"role": "admin"}, {"role": "guest"}]'
    assert parse_row({"prompt": text}, Columns()).messages[0]["content"] == text
    with pytest.raises(BadRow, match="not valid JSON"):
        parse_row({"prompt": json.dumps(CHAT).replace('"Lima"', "Lima")}, Columns())


def test_what_would_be_misread_is_named(tmp_path, tiny_text):
    rows = [
        {"messages": [CHAT[0], {"role": "assistant", "content": "Let me think.\n<think>"}]},
        {"messages": CHAT, "target": "Lima, Peru"},
        {"prompt": "[INST] Hi [/INST]"},
        {"prompt": "Half?", "answer": "\frac{1}{2}"},
        {"prompt": "Deep", "extra": json.loads("[" * 600 + "]" * 600)},
        {"prompt": "many words " * 500_000},
    ]
    write_jsonl(tmp_path / "data" / "train.jsonl", rows)
    for name in ("train-1.jsonl", "stats.csv"):
        (tmp_path / "data" / name).touch()
    write_jsonl(tmp_path / "data" / "testmini.jsonl", questions(1))
    copy = {"path": str(write_jsonl(tmp_path / "test.jsonl", rows[1:2])), "split": "test", "image_root": str(tmp_path)}
    options = {"eval": [copy], "max_pixels": 5000, "chat_template_args": {"enable_thinkng": False}}
    top = {"reference": {"ranks": 1}, "train": {"min_learning_rate": 1e-7}}
    with check(tiny_text, tmp_path / "data", top=top, splits=("train", "eval"), **options) as result:
        report = result.as_json()
    warnings = "\n".join(report["warnings"])
    problems = {bad["row"]: bad["message"] for bad in report["problems"] if bad["file"].endswith("train.jsonl")}
    for part in [
        "train-1.jsonl holds no rows",
        "stats.csv is left out",
        "not testmini.jsonl",
        "test.jsonl has 1 prompt that data.train has too",
        "`split` has no effect",
        "image_root has no effect",
        "data.max_pixels: no effect",
        "enable_thinkng: no effect",
        "reference.ranks: no effect",
        "train.min_learning_rate: no effect",
    ]:
        assert part in warnings
    causes = ["prefill", "not the column target", "already in a chat template", "a control character", "nested beyond"]
    for row, cause in enumerate([*causes, "beyond the model's context"]):
        assert cause in problems[row]


def test_arrow_values_come_as_they_were_written(tmp_path):
    nested = pa.array([{"box": [0.1, None]}], pa.struct({"box": pa.list_(pa.float32())}))
    made = pa.array([2**62], pa.timestamp("us"))
    pq.write_table(pa.table({"answer": pa.array([1234.56], pa.float32()), "in": nested, "made": made}), tmp_path / "a")
    assert rows_of(tmp_path / "a") == [{"answer": 1234.56, "in": {"box": [0.1, None]}, "made": str(2**62)}]


def test_image_folders_working_directory_paths_and_columns_that_select(tmp_path, tiny_vl, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled = write_parquet(tmp_path / "plates" / "x.parquet", questions(1, image="plates/a.png", tag="b"))
    (tmp_path / "plates" / "a.png").write_bytes(encoded())
    (tmp_path / "plates" / "metadata.csv").write_text("file_name,question,answer,tag\na.png,Read it.,007,a\n")
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [*questions(2, split="test"), *questions(1, split="Train")])
    sources = ["plates", labelled, {"path": mixed, "split": "train", "tag": "b"}]
    with check(tiny_vl, sources, {name: {"tags": [name], "rewards": ["format"]} for name in "ab"}) as result:
        read = [(p.file, p.row, p.domain, p.ground_truth, len(p.media)) for p in all_prompts(result)]
    assert read == [("plates/train", 0, "a", "007", 1), (str(labelled), 0, "b", "0", 1), (str(mixed), 2, "b", "0", 0)]


def test_holdout_is_seeded_and_keeps_an_images_rows_together(tmp_path, tiny_vl):
    def picture(number):
        return encoded(Image.new("RGB", (56, 56), (number, 0, 0)))

    rows = [{"prompt": f"Q{n}", "images": [picture(n % 20)]} for n in range(60)]
    pairs = [{"prompt": "Same?", "images": [picture(n), picture(n + 1)]} for n in range(0, 20, 2)]
    sources = [
        {"path": write_parquet(tmp_path / f"{n}.parquet", r), "holdout": 0.2} for n, r in enumerate((rows, pairs))
    ]

    def first_pixels(prompts):
        return [item.frames.flat[0] for prompt in prompts for item in prompt.media]

    def colours(seed, splits=("train", "eval")):
        with check(tiny_vl, sources, seed=seed, splits=splits) as result:
            return [first_pixels(all_prompts(result, split)) for split in splits]

    trained, held = colours(1)
    assert set(trained).isdisjoint(held)
    assert (len(trained), len(held)) == (64, 16)
    assert [[trained], [held]] == [colours(1, ("train",)), colours(1, ("eval",))]
    assert held != colours(2)[1]
    one_image = write_parquet(tmp_path / "one.parquet", questions(5, image=picture(0)))
    with pytest.raises(UserError, match="holdout cannot divide"):
        check(tiny_vl, {"path": one_image, "holdout": 0.2})


@pytest.mark.parametrize(("size", "message"), [((3000, 10), "aspect-ratio"), ((700, 700), "data.max_prompt_tokens")])
def test_an_image_that_is_replaced_after_the_check_is_named(tmp_path, tiny_vl, size, message):
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    with check(
        tiny_vl, write_jsonl(tmp_path / "a.jsonl", questions(1, image="a.png")), max_prompt_tokens=200
    ) as result:
        Image.new("RGB", size).save(tmp_path / "a.png")
        with pytest.raises(UserError, match=rf"a\.jsonl, row 0: since the check.*{message}"):
            all_prompts(result)
