"""A spreadsheet and a COCO file, from a short config to a trained model."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

import vlrl
from tests.support.commands import read_lines, read_metrics, read_summary
from tests.support.data import questions, write_jsonl
from vlrl.cli import main

SMALL = """
model: {path: MODEL}
rollout: {prompts_per_step: 4, completions_per_prompt: 2, max_completion_tokens: 6}
train: {steps: 2}
"""
TABLE = """
data:
  train:
    - path: labels.csv
      image_root: photos/
      template: "<image>Is the {{ part }} cracked?"
      holdout: 0.2
domains: {cracks: {rewards: [text], workers: 0}}
"""
COCO = """
data:
  train: {path: coco.json, image_root: photos/, holdout: 0.2}
domains: {parts: {rewards: [detection], workers: 0}}
"""


@pytest.fixture
def configure(tmp_path, tiny_vl, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for n in range(10):
        Image.new("RGB", (224, 112), (n, 0, 0)).save(f"photos/{n}.png")
    Path("labels.csv").write_text("Photo,Part,Answer\n" + "".join(f"{n}.png,weld \x1b{n},00{n}\n" for n in range(10)))
    images = [{"id": n, "file_name": f"{n}.png", "width": 224, "height": 112} for n in range(10)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [5, 5, 50, 50]} for n in range(8)]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "weld"}]}
    Path("coco.json").write_text(json.dumps(coco))

    def write(text):
        Path("config.yaml").write_text(SMALL.replace("MODEL", str(tiny_vl)) + text)
        return "config.yaml"

    return write


@pytest.mark.parametrize("text", [TABLE, COCO], ids=["csv", "coco"])
def test_it_trains_and_evaluates_on_its_holdout(configure, text):
    run = vlrl.train(configure(text))
    held = {line["row"] for line in read_lines(run / "eval/step-000002/samples.jsonl")}
    trained = {line["row"] for path in (run / "rollouts").iterdir() for line in read_lines(path)}
    assert (len(read_metrics(run)), len(held), held | trained) == (2, 2, set(range(10)))
    assert (
        vlrl.evaluate("config.yaml", [f"model.path={run}", "output_dir=again"])["domains"]
        == read_summary(run, 2)["domains"]
    )


def test_each_domain_has_its_limits_and_check_shows_its_prompts(configure, capsys):
    source = "path: labels.csv, image_root: photos, template: 'Is the {{ part }} cracked?', limit: 2"
    config = configure(
        f"data: {{train: [{{{source}, tag: a}}, {{{source}, tag: b}}], eval: '${{data.train}}'}}\n"
        "domains:\n"
        "  small: {tags: a, rewards: [format], workers: 0, max_pixels: 6272, max_completion_tokens: 2}\n"
        "  usual: {tags: b, rewards: [format], workers: 0}\n"
    )
    assert main(["check", config, "--show", "1", "--json"]) == 0
    small, usual = json.loads(capsys.readouterr().out)["prompts"]
    assert [p["images"][0]["resized"] for p in (small, usual)] == [[112, 56], [224, 112]]
    assert small["text"].endswith(
        f"<|vision_end|>Is the weld \x1b{small['row']} cracked?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert main(["check", config, "--show", "1"]) == 0
    shown = capsys.readouterr().out
    assert f'224x112, seen at 112x56 (8 tokens)\n--- truth: "00{small["row"]}"' in shown
    assert "\x1b" not in shown
    run = vlrl.train(config)
    for path in ("rollouts/step-000001.jsonl", "eval/step-000002/samples.jsonl"):
        lines = read_lines(run / path)
        assert [max(n["token_count"] for n in lines if n["domain"] == name) for name in ("small", "usual")] == [2, 6]


def test_keep_goes_by_an_evaluations_pass_rates(configure):
    # Row n has n right answers in 4.
    Path("rate.py").write_text("def rate(group): return [i < int(group[0].ground_truth) for i in range(4)]")
    write_jsonl(Path("rows.jsonl"), questions(5))
    config = configure(
        "data: {train: {path: rows.jsonl, keep: {scores: probe/eval/step-000000/samples.jsonl, "
        "min_pass_rate: 0.25, max_pass_rate: 0.5}}}\n"
        "domains: {d: {rewards: [{type: 'rate.py:rate', per: group}], workers: 0}}"
    )
    with pytest.raises(vlrl.UserError, match=r"keep\.scores: cannot read probe"):
        vlrl.train(config)
    vlrl.evaluate(config, ["data.eval=./rows.jsonl", "eval.completions_per_prompt=4", "output_dir=probe"])
    run = vlrl.train(config, ["rollout.completions_per_prompt=4"])
    assert {line["row"] for line in read_lines(run / "rollouts/step-000001.jsonl")} == {1, 2}
    write_jsonl(Path("rows.jsonl"), questions(5)[::-1])
    with pytest.raises(vlrl.UserError, match=r"row 0 of rows.jsonl has changed"):
        vlrl.train(config, ["output_dir=edited"])


def test_a_stored_run_resumes_when_only_the_reader_has_changed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "copy"))
    # Format 1's reader passed over this column, so its run has the same prompts as the stored one.
    write_jsonl(Path("rows.jsonl"), [row | {"system": "Be brief."} for row in read_lines("rows.jsonl")])
    saved = Path("run/checkpoints/step-000002/state.json")
    os.utime(saved, (time.time() - 60,) * 2)
    with pytest.raises(vlrl.UserError, match=r"data\.train: was rows"):  # the file is newer than the checkpoint
        vlrl.train("run/config.yaml", ["train.steps=3"])
    saved.touch()
    with pytest.raises(vlrl.UserError, match=r"data\.train: was rows"):
        vlrl.train("run/config.yaml", ["train.steps=3", "data.train.0.limit=5"])
    assert len(read_metrics(vlrl.train("run/config.yaml", ["train.steps=3"]))) == 3
    assert "reads some of its rows differently" in caplog.text


def test_a_stored_run_keeps_its_prompts_where_this_release_would_read_or_refuse_more(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "copy"))
    passed_over = {"passage": "It wades.", "history": [["Hi", "Hello"]], "A": "yes", "B": "no"}
    rows = [row | passed_over | {"split": ("train", "test")[n % 2]} for n, row in enumerate(read_lines("rows.jsonl"))]
    write_jsonl(Path("rows.jsonl"), rows)
    Path("run/checkpoints/step-000002/state.json").touch()
    third = read_metrics(vlrl.train("run/config.yaml", ["train.steps=3"]))[-1]
    assert third["grad_norm"] == pytest.approx(json.loads(Path("step-3.json").read_text())["grad_norm"], rel=1e-3)
