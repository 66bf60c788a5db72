"""Options that a prompt lacks, and the check's warnings about truths that are probably mistakes."""

import pytest

from tests.support.data import all_prompts, check, encoded, write_jsonl, write_parquet


def warnings_for(model, path, reward):
    with check(model, path, {"main": {"rewards": [reward]}}, on_bad_row="skip") as result:
        report = result.as_json()
    return "\n".join([*report["warnings"], *(f"row {bad['row']}: {bad['message']}" for bad in report["problems"])])


def test_options_are_shown_once_as_lettered_lines(tmp_path, tiny_text):
    rows = [
        {"prompt": "Which?", "options": ["cat", "dog"]},
        {"prompt": "Which?", "choices": "['cat', 'dog']"},
        {"prompt": "Which?\nA. cat\nB. dog", "options": ["cat", "dog"]},
        {"prompt": "Which?", "options": ["A. cat", "B. dog"]},
    ]
    named = {"path": write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Which?", "pick": ["cat", "dog"]}])}
    sources = [write_jsonl(tmp_path / "a.jsonl", rows), named | {"columns": {"options": "pick"}}]
    with check(tiny_text, sources, prompt_suffix="Give the letter.") as result:
        prompts = [prompt.messages[0]["content"].split() for prompt in all_prompts(result)]
    assert prompts == [["Which?", "A.", "cat", "B.", "dog", "Give", "the", "letter."]] * 5


@pytest.mark.parametrize("kind", ["detection", "grounding"])
def test_boxes_in_another_convention_are_named(tmp_path, tiny_vl, kind):
    boxes = [[5, 5, 30, 40], [30, 30, 10, 10], [5, 5, 300, 40], [0.1, 0.1, 0.5, 0.5]]  # in an image of 56 x 56
    boxes.append([9, 9, 9, 30])
    truths = [str([{"bbox_2d": box, "label": "a"}] if kind == "detection" else box) for box in boxes]
    path = write_parquet(tmp_path / "a.parquet", [{"prompt": "Find", "image": encoded(), "answer": t} for t in truths])
    lines = warnings_for(tiny_vl, path, {"type": kind, "truth_frame": "pixels"}).splitlines()
    for row, sign in [(1, "x, y, width, height"), (2, "outside the image"), (3, "from 0 to 1"), (4, "no area")]:
        assert [line for line in lines if f"row {row}:" in line and sign in line], lines
    assert not [line for line in lines if "row 0" in line]


def test_rows_that_can_never_score_are_named(tmp_path, tiny_text):
    truths = ["B", "dog", "E", "bird"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "?", "options": ["cat", "dog"], "answer": t} for t in truths])
    assert "rows 2, 3: under the accuracy reward" in warnings_for(tiny_text, path, "accuracy")
    path = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "?", "answer": t} for t in ["4", "a</think>b</think>"]])
    assert "row 1: under the math reward, its own truth" in warnings_for(tiny_text, path, "math")
