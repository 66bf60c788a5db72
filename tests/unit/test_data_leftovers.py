"""Whatever a row holds is used, listed, or refused until the config settles it."""

import base64

import datasets
import pytest
from PIL import Image

from tests.support.data import all_prompts, check, encoded, messages_by_row, questions, write_jsonl, write_parquet
from vlrl.config import load_config
from vlrl.config.sections.data import Columns, Source
from vlrl.data.problems import BadRow
from vlrl.data.read.formats import read_rows
from vlrl.data.read.sources import find_files
from vlrl.data.rows import parse_row
from vlrl.errors import UserError

ROW = {"question": "Which bird?", "answer": "B"}
USER = {"role": "user", "content": "Which bird?"}
HERON = {"role": "assistant", "content": "heron"}


def question(record, **columns):
    row = parse_row(record, Columns(**columns))
    assert not row.objections
    return row.messages[-1]["content"] + row.option_lines


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"Hint": "It wades."}, "Hint"),
        ({"input": "A long neck."}, "input"),
        ({"retrievedPassages": ["It wades."]}, "retrievedPassages"),
        ({"history": "Seen at dawn."}, "history"),
        ({"clip": "a.MP4"}, "clip"),
        ({"recording": {"bytes": b"RIFF1234WAVEfmt ", "path": None}}, "recording"),
        ({"scan": "a.dcm"}, "scan"),
        ({"test_image": "a.png"}, "test_image"),
        ({"image": "a.png", "image2": "b.png"}, "image2"),
        ({"image": "a.png", "after": encoded()}, "after"),
        ({"images": [], "image": "b.png"}, "image"),
        ({"images": [{"image": "a.png", "max_pixels": 1000}]}, "max_pixels"),
        ({"candidates": ["wren", "heron"]}, "candidates"),
        ({"options": "wren|heron"}, "options"),
        ({"option_1": "wren", "option_2": "heron", "answer": "2"}, "option_1"),
        ({"tools": ["binoculars"]}, "tools"),
        ({"prompt": "Answer briefly."}, "question"),
        ({"question": "<video>Which bird?"}, "<video>"),
        ({"question": "Find the <ref-object>.", "objects": {"ref": ["kite"]}}, "objects"),
        ({"messages": [USER | {"images": ["a.png"]}]}, "images"),
        ({"messages": [USER, HERON | {"loss": False}], "answer": None}, "loss"),
    ],
)
def test_what_looks_meant_for_the_model_is_refused_until_it_is_listed_as_unused(extra, name):
    (objection,) = parse_row(ROW | extra, Columns()).objections
    assert name in objection
    assert not parse_row(ROW | extra, Columns(unused=[name])).objections


@pytest.mark.parametrize(
    "extra",
    [
        {"id": 7, "level": "hard", "weight": 3.5, "tests": ["assert f(1)"], "judge_context": "Be strict."},
        {"image": encoded(), "image_path": "a.png", "mask": encoded(kind="BMP"), "video_id": "v1"},
        {"a": 3, "b": 0, "answer": "3"},
        {"hint": None, "context": "", "videos": [], "history": [], "options": "[]"},
        {"query": "Hint: be brief. Which bird?", "instruction": "Which bird"},
    ],
)
def test_columns_for_rewards_and_columns_that_add_nothing_change_nothing(extra):
    assert question(ROW | extra).removeprefix("<image>") == "Which bird?"


@pytest.mark.parametrize(
    "options",
    [
        {"A": "wren", "B": "heron", "C": None},
        {"option_a": "wren", "option_b": "heron"},
        {"choices": {"text": ["wren", "heron"], "label": ["A", "B"]}},
        {"options": "['wren' 'heron']"},
    ],
)
def test_options_are_shown_in_each_of_their_layouts(options):
    assert question(ROW | options) == "Which bird?\nA. wren\nB. heron"


def test_a_reply_that_looks_like_content_parts_stays_text():
    layout = '[{"type": "text", "text": "Title"}]'
    records = [ROW | {"response": layout}, {"messages": [USER, HERON | {"content": layout}]}]
    assert [parse_row(record, Columns()).response for record in records] == [layout, layout]


def test_a_gap_among_option_columns_is_refused():
    with pytest.raises(BadRow, match="option B is empty"):
        parse_row(ROW | {"A": "wren", "B": None, "C": "heron"}, Columns())


def test_mapped_context_and_images_are_shown():
    record = ROW | {"notes": "It wades.", "left": "a.png", "right": "b.png"}
    assert question(record, context="notes", images=["left", "right"]) == "<image><image>It wades.\n\nWhich bird?"


def test_a_history_of_pairs_becomes_earlier_turns():
    row = parse_row(ROW | {"history": [["Hi", "Hello"]], "system": "Be brief."}, Columns())
    assert [message["content"] for message in row.messages] == ["Be brief.", "Hi", "Hello", "Which bird?"]


def test_a_template_reads_a_column_called_items():
    row = parse_row({"items": "nuts", "hint": "few"}, Columns(), "How many {{ row.items }}? {{ row['hint'] }}")
    assert (row.messages[0]["content"], row.unused) == ("How many nuts? few", [])


def test_the_check_lists_unused_columns_and_skipping_bad_rows_settles_nothing(tmp_path, tiny_text):
    path = write_jsonl(tmp_path / "a.jsonl", questions(2, id=1, passage="It wades."))
    with check(tiny_text, path, on_bad_row="skip") as result:
        assert result.as_json()["unused_columns"] == {str(path): ["id", "passage"]}
        assert "columns: {context: passage}" in result.refusal


def test_typed_columns_are_read_as_datasets_means_them(tmp_path):
    birds = datasets.ClassLabel(names=["heron", "wren"])
    features = datasets.Features({"messages": datasets.List(datasets.Json()), "answer": datasets.List(birds)})
    written = {"messages": [USER], "answer": ["wren"]}
    datasets.Dataset.from_list([written], features).to_parquet(tmp_path / "a.parquet")
    assert list(read_rows(str(tmp_path / "a.parquet"), "a")) == [written]


def test_parquets_padding_is_no_part_of_a_calls_arguments(tmp_path):
    calls = [{"name": "tide", "arguments": {"port": "Brest"}}, {"name": "moon", "arguments": {"day": 3}}]
    path = write_parquet(tmp_path / "a.parquet", [{"calls": calls}])
    assert list(read_rows(str(path), "a")) == [{"calls": calls}]


def test_rows_under_a_data_key_are_read_with_the_text_beside_them(tmp_path):
    path = write_jsonl(tmp_path / "a.json", [{"system": "Be brief.", "data": questions(2)}])
    assert list(read_rows(str(path), "a")) == questions(2, system="Be brief.")


def test_vlmevalkits_table_gives_hints_options_and_shared_images(tmp_path):
    picture = base64.b64encode(encoded()).decode()
    lines = ["index\tquestion\thint\tA\tB\tanswer\timage", f"7\tWhich?\tIt wades.\twren\theron\tB\t{picture}"]
    (tmp_path / "a.tsv").write_text("\n".join([*lines, "1007\tWhich?\tIt wades.\twren\theron\tB\t7"]))
    records = list(read_rows(str(tmp_path / "a.tsv"), "a"))
    assert [question(record) for record in records] == ["<image>It wades.\n\nWhich?\nA. wren\nB. heron"] * 2
    assert [parse_row(record, Columns()).images for record in records] == [[encoded()]] * 2


def test_a_decimal_comma_is_refused_until_the_source_says_what_it_is(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question;answer\nHow long?;1.012,5\n")

    def truth(**keys):
        return next(read_rows(str(path), "a", Source(path="a", **keys)))["answer"]

    assert (truth(decimal_comma=True), truth(decimal_comma=False)) == ("1012.5", "1.012,5")
    with pytest.raises(UserError, match=r"line 2.*decimal_comma"):
        truth()


def test_a_file_with_training_and_test_rows_keeps_them_apart(tmp_path, tiny_text):
    path = str(write_jsonl(tmp_path / "all.jsonl", [*questions(2, split="train"), *questions(1, split="test")]))
    with check(tiny_text, path, splits=("train", "eval"), eval=path) as result:
        assert [[prompt.row for prompt in all_prompts(result, split)] for split in ("train", "eval")] == [[0, 1], [2]]


@pytest.mark.parametrize("name", ["more.jsonl", "train.csv"])
def test_a_folders_rows_are_not_left_out_in_silence(tmp_path, name):
    for file_name in ("train.jsonl", "test.jsonl", name):
        write_jsonl(tmp_path / file_name, questions(1))
    with pytest.raises(UserError, match=name):
        find_files(Source(path=str(tmp_path)), "train")


def test_an_exact_tag_wins_over_a_pattern_and_a_narrow_pattern_over_a_wide_one(tmp_path, tiny_text):
    rows = [{"prompt": "Hi", "data_source": tag} for tag in ("coco_val", "coco_train", "math", None)]
    tags = {"rest": "*", "boxes": "coco*", "held": "coco_val"}
    domains = {name: {"tags": tag, "rewards": ["format"]} for name, tag in tags.items()}
    with check(tiny_text, write_jsonl(tmp_path / "a.jsonl", rows), domains) as result:
        assert [prompt.domain for prompt in all_prompts(result)] == ["held", "boxes", "rest", "rest"]


def test_a_backslash_that_yaml_has_eaten_is_refused():
    config = {"model": {"path": "m"}, "domains": {"all": {"rewards": ["math"], "prompt_suffix": "Use \boxed{}."}}}
    with pytest.raises(UserError, match="single quotes"):
        load_config(config)


def test_an_animation_is_refused_until_it_is_listed_as_unused(tmp_path, tiny_vl):
    later_frames = [Image.new("RGB", (56, 56), "blue")]
    (tmp_path / "a.gif").write_bytes(encoded(kind="GIF", save_all=True, append_images=later_frames))
    path = write_jsonl(tmp_path / "rows.jsonl", [ROW | {"image": "a.gif"}])
    with check(tiny_vl, path) as result:
        assert "unused: [animation]" in result.refusal
    with check(tiny_vl, {"path": path, "columns": {"unused": ["animation"]}}) as result:
        assert not result.refusal


def test_the_check_finds_an_environments_bad_seeds_under_any_spelling_of_the_header(tmp_path, tiny_vl):
    (tmp_path / "levels.csv").write_text("My levels\nSeed;level\n7;easy\n8.0;easy\nnine;hard\n;hard\n")
    domains = {"game": {"environment": "game.py:Game", "rewards": ["environment"]}}
    with check(tiny_vl, tmp_path / "levels.csv", domains) as result:
        problems = messages_by_row(result)
    assert problems.keys() == {2, 3}
    assert "whole number" in problems[2]
    assert "neither a seed nor a prompt" in problems[3]
