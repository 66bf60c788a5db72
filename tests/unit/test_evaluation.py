"""The evaluation's files and numbers, and thumbnails."""

import itertools
import json
import random
import weakref

import numpy as np
import pytest
from PIL import Image

from tests.support.boxes import random_scene, reference_ap
from tests.support.scored import group, outcome
from vlrl.evaluation.samples import sample_records
from vlrl.evaluation.summaries import format_summary, write_evaluation
from vlrl.runs.thumbnails import Thumbnails
from vlrl.types import Box


def write(groups, folder, **options):
    return write_evaluation(groups, folder, **{"thumbnails": None, "settings": {}, "skipped_rows": 0, **options})


def read_samples(folder):
    lines = (folder / "samples.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_summary_by_domain_and_tag(tmp_path):
    rewards = [1, 0, 1, 1, 0.5]
    groups = [group(outcome(r), row=i, tag="ab"[i % 2], truncated=i == 0) for i, r in enumerate(rewards)]
    groups += [group(outcome(0, parts={}, error="boom"), row=5, tag="b"), group(outcome(1), domain="e", tag="e")]
    settings = {"model": "m", "sampling": {"temperature": 0.0, "top_k": None}}
    summary = write(iter(groups), tmp_path / "step-0", settings=settings, skipped_rows=2)

    margin = 1.959964 * np.std([*rewards, 0], ddof=1) / np.sqrt(6)
    assert summary == json.loads((tmp_path / "step-0/summary.json").read_text())
    assert summary["domains"]["d"] == {
        "rows": 6,
        "samples": 6,
        "reward": pytest.approx(3.5 / 6),
        "reward_ci95": pytest.approx([3.5 / 6 - margin, 3.5 / 6 + margin]),
        "errors": 1,
        "truncation_rate": pytest.approx(1 / 6),
        "mean_tokens": 3,
        "parts": {"math": pytest.approx(3.5 / 6)},
    }
    assert summary["domains"]["e"]["reward_ci95"] is None
    assert {name: tag["reward"] for name, tag in summary["tags"].items()} == pytest.approx(
        {"a": 2.5 / 3, "b": 1 / 3, "e": 1}
    )
    assert (summary["rows"], summary["errors"], summary["skipped_rows"], summary["settings"]) == (7, 1, 2, settings)
    assert [line["error"] for line in read_samples(tmp_path / "step-0")] == [None] * 5 + ["boom", None]

    lines = [" ".join(line.split()) for line in format_summary(summary).splitlines()]
    assert lines[1] == "domain d 6 0.583 0.190 to 0.977 16.7% 1 math 0.583"
    assert lines[-1] == "rows: 7, samples: 7, skipped rows: 2, errors: 1"
    assert [line.split()[1] for line in lines[1:-1]] == ["d", "e", "data/test.parquet", "a", "b"]


def test_a_failed_reward_never_raises_a_score(tmp_path):
    failed = outcome(0, parts={}, error="the judge is away", masked=True)
    entry = write([group(failed), group(outcome(-1)), group(outcome(-3))], tmp_path / "e")["domains"]["d"]
    assert entry["reward"] == entry["parts"]["math"] == pytest.approx(-7 / 3)
    assert [line["reward"] for line in read_samples(tmp_path / "e")] == [-3, -1, -3]


def test_a_domain_whose_rewards_all_failed_has_no_score(tmp_path):
    summary = write([group(outcome(0, parts={}, error="boom"))], tmp_path / "e")
    assert summary["domains"]["d"]["reward"] is None
    assert format_summary(summary).splitlines()[1].split()[:4] == ["domain", "d", "1", "-"]


def test_unanswered_rows_count_in_every_figure_and_have_no_sample(tmp_path):
    unanswered = outcome(0, response=None, parts={}, masked=True)
    summary = write([group(outcome(1), outcome(1)), *[group(unanswered)] * 3], tmp_path / "e")
    entry = summary["domains"]["d"]
    assert (entry["rows"], entry["unanswered"], entry["samples"]) == (4, 3, 2)
    assert entry["reward"] == entry["parts"]["math"] == entry["pass@2"] == 0.25
    assert len(read_samples(tmp_path / "e")) == 2
    assert format_summary(summary).endswith("unanswered rows: 3")


def test_there_is_no_pass_at_k_where_nothing_grades_the_answer(tmp_path):
    entry = write([group(outcome(1, correct=None), outcome(1, correct=None))], tmp_path / "e")["domains"]["d"]
    assert "mean@2" in entry
    assert "pass@2" not in entry


def test_pass_at_k_over_groups_of_different_sizes(tmp_path):
    rows = [[1, 0, 0, 0, 0], [0, 0, 0], [1, 1, 0, 0], [0, 1, 0]]
    summary = write([group(*map(outcome, row)) for row in rows], tmp_path / "e")["domains"]["d"]
    every_draw = [np.mean([any(draw) for draw in itertools.combinations(row, 3)]) for row in rows]
    assert (summary["rows"], summary["samples"], summary["k"]) == (4, 15, 3)
    assert summary["pass@3"] == pytest.approx(np.mean(every_draw))
    assert summary["mean@3"] == summary["reward"] == pytest.approx(np.mean([np.mean(row) for row in rows]))


@pytest.mark.parametrize(
    ("answers", "majority"),
    [
        (["0.5", "1/2", r"\frac{1}{2}", "3", "3"], 1),
        (["0.5", "Three", "three", None, None, None], 0),
        (["0.5", "3"], 0.5),
        ([None, None], 0),
    ],
)
def test_maj_at_k_goes_by_the_commonest_answer(tmp_path, answers, majority):
    outcomes = [outcome(int(answer in ("0.5", "1/2", r"\frac{1}{2}")), answer=answer) for answer in answers]
    assert write([group(*outcomes)], tmp_path / "e")["domains"]["d"][f"maj@{len(answers)}"] == majority


def test_mixed_share_counts_the_rows_whose_rewards_differ(tmp_path):
    failed = outcome(0, error="boom")
    rows = [[outcome(1), outcome(0)], [outcome(1), outcome(1)], [outcome(0), outcome(0)], [outcome(1), failed]]
    assert write([group(*row) for row in rows], tmp_path / "e")["domains"]["d"]["mixed_share"] == 0.25


def test_untagged_files_of_one_domain_have_their_own_scores(tmp_path):
    summary = write([group(outcome(1), file="a.csv"), group(outcome(0), file="b.csv")], tmp_path / "e")
    assert {name: entry["reward"] for name, entry in summary["files"].items()} == {"a.csv": 1, "b.csv": 0}


def test_data_set_ap_matches_pycocotools(tmp_path, capsys):
    rng = random.Random(0)
    scenes = [random_scene(rng) for _ in range(40)]
    scenes += [(scenes[0][0], []), ([], scenes[0][1]), ([{"bbox_2d": [0, 0, 9, 9], "label": "rare"}], [])]

    def boxes(items):
        return tuple(Box(item["label"], tuple(item["bbox_2d"])) for item in items)

    groups = [
        group(outcome(0, true_boxes=boxes(true), predicted_boxes=boxes(predicted)), tag="ab"[index % 2])
        for index, (true, predicted) in enumerate(scenes)
    ]
    summary = write(groups, tmp_path / "e")
    for entry, images in [(summary["domains"]["d"], scenes), (summary["tags"]["b"], scenes[1::2])]:
        assert [entry["coco_ap"], entry["coco_ap50"], entry["coco_ap75"]] == pytest.approx(reference_ap(images))
        assert 0 < entry["coco_ap"] < entry["coco_ap50"] < 1
    assert capsys.readouterr().out == ""
    first = scenes[0][0][0]
    assert read_samples(tmp_path / "e")[0]["true_boxes"][0] == {"label": first["label"], "corners": first["bbox_2d"]}


def test_records_are_strict_json_with_a_bounded_prompt(tmp_path):
    messages = ({"role": "user", "content": "start" + "x" * 10**6 + "end"},)
    truth = {"a": float("nan"), "b": np.arange(2), "c": b"\xff"}
    scored = group(outcome(1), outcome(0, response="\ud800\u2028猫"), messages=messages, ground_truth=truth, row=7)
    write([scored], tmp_path / "e")
    records = read_samples(tmp_path / "e")
    assert records == sample_records(scored, [])
    assert [(line["row"], line["sample"], line["correct"]) for line in records] == [(7, 0, True), (7, 1, False)]
    assert records[0]["ground_truth"] == {"a": "nan", "b": [0, 1], "c": r"b'\xff'"}
    text = records[0]["prompt"]
    assert len(text) <= 4000
    assert text.startswith("user: start")
    assert text.endswith("end")


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def failing():
        yield group(outcome(0))
        raise KeyboardInterrupt

    write([group(outcome(1))], tmp_path / "e")
    with pytest.raises(KeyboardInterrupt):
        write(failing(), tmp_path / "e")
    assert [line["reward"] for line in read_samples(tmp_path / "e")] == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["e"]
    (tmp_path / ".e.partial").mkdir()  # as a killed run leaves it
    assert "rows: 0" in format_summary(write([], tmp_path / "e"))
    assert read_samples(tmp_path / "e") == []
    assert [path.name for path in tmp_path.iterdir()] == ["e"]


def test_prompts_are_not_kept(tmp_path):
    alive = weakref.WeakSet()

    def stream():
        for row in range(50):
            scored = group(outcome(1), row=row)
            alive.add(scored.prompt)
            assert len(alive) <= 2
            yield scored

    assert write(stream(), tmp_path / "e")["rows"] == 50


def test_the_first_rows_of_each_tag_and_all_wrong_rows_get_thumbnails(tmp_path):
    images = (np.zeros((8, 8, 3), np.uint8),)
    groups = [group(outcome(int(row != 205)), row=row, tag="ab"[row >= 210], images=images) for row in range(212)]
    write(groups, tmp_path / "eval/step-0", thumbnails=Thumbnails(tmp_path))
    records = read_samples(tmp_path / "eval/step-0")
    assert [line["row"] for line in records if line["images"]] == [*range(200), 205, 210, 211]
    written = {path.name for path in (tmp_path / "images").iterdir()}
    assert written == {name for line in records for name in line["images"]}


def test_thumbnails_are_small_distinct_and_written_once(tmp_path):
    red, blue = (np.full((560, 1120, 3), colour, np.uint8) for colour in ([255, 0, 0], [0, 0, 255]))
    prompt = group(images=(red, blue), file="a/test.parquet").prompt
    names = Thumbnails(tmp_path).save(prompt, 384)
    with Image.open(tmp_path / "images" / names[1]) as image:
        assert (image.format, image.size) == ("JPEG", (384, 192))
        assert image.getpixel((5, 5)) == pytest.approx((0, 0, 255), abs=3)
    inode = (tmp_path / "images" / names[0]).stat().st_ino
    assert Thumbnails(tmp_path).save(prompt, 384) == names
    assert (tmp_path / "images" / names[0]).stat().st_ino == inode
    assert Thumbnails(tmp_path).save(group(images=(blue,), file="b/test.parquet").prompt, 384)[0] not in names
