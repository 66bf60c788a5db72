"""`checkpoint.keep_best`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import vlrl
from tests.support.commands import read_weights
from tests.support.scored import make_config
from vlrl.evaluation.run_summary import run_summary

STORED = Path(__file__).parents[1] / "stored/format-1"
# The held-out reward of each step is whatever the test has put in scores.json.
REWARD = """
import json, pathlib, zlib

def scripted(sample):
    if sample.tag == "train":
        return zlib.crc32(sample.response.encode()) % 7 / 7
    scores = json.loads(pathlib.Path(__file__).with_name("scores.json").read_text())
    return scores[round(sample.progress * (len(scores) - 1))]
"""


def test_the_best_step_is_kept_across_resumes(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    rows = str(STORED / "rows.jsonl")
    checkpoints = tmp_path / "run/checkpoints"
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(STORED / "base")},
        "data": {"train": [{"path": rows, "tag": "train"}], "eval": [{"path": rows, "tag": "test"}], "workers": 1},
        "domains": {"d": {"rewards": [f"{tmp_path}/reward.py:scripted"], "workers": 1}},
        "rollout": {"prompts_per_step": 2, "completions_per_prompt": 4, "max_completion_tokens": 4},
        "train": {"learning_rate": 0.01},
        "eval": {"every_steps": 1},
        "checkpoint": {"keep_best": "eval/d/reward", "every_steps": 1, "keep": 2},
        "tracking": {"tensorboard": False},
    }

    def train(scores, *overrides):
        (tmp_path / "scores.json").write_text(json.dumps(scores))
        vlrl.train(config, [f"train.steps={len(scores) - 1}", *overrides])
        return json.loads((checkpoints / "best/state.json").read_text())["step"]

    def same_weights(first, second):
        first, second = (read_weights(checkpoints / name / "model") for name in (first, second))
        return all(torch.equal(first[name], second[name]) for name in first)

    scores = [0.1, 0.2, 0.6, 0.3]
    assert train(scores) == 2
    assert same_weights("best", "step-000002")
    assert not same_weights("best", "step-000003")
    assert train(scores := [*scores, 0.5, 0.6]) == 2  # a tie goes to the earlier step
    assert not (checkpoints / "step-000002").exists()
    assert train(scores := [*scores, 0.7], "checkpoint.every_steps=0") == 6
    assert "step 6, eval/d/reward 0.700" in run_summary(tmp_path / "run")
    assert "Best checkpoint: step 6" in (tmp_path / "run/report.html").read_text()

    # Scores from other settings cannot be compared, and their checkpoint is not lost.
    assert train([*scores[:-1], 0.2], "eval.max_completion_tokens=2") == 6
    assert json.loads((checkpoints / "best-earlier-1/state.json").read_text())["score"]["value"] == pytest.approx(0.7)

    shutil.copytree(checkpoints / "best", tmp_path / "shared/best")
    elsewhere = [f"output_dir={tmp_path}/other", "train.steps=1"]
    with pytest.raises(vlrl.UserError, match="best belongs to another run"):
        vlrl.train(config, [*elsewhere, f"checkpoint.dir={tmp_path}/shared"])
    with pytest.raises(vlrl.UserError, match="step 0 has no eval/d/parts/script; did you mean eval/d/parts/scripted"):
        vlrl.train(config, [*elsewhere, "checkpoint.keep_best=eval/d/parts/script"])


@pytest.mark.parametrize(
    ("metric", "held_out", "message"),
    [
        ("eval/dd/reward", ["x"], "no domain dd; did you mean d?"),
        ("reward/mean", ["x"], "as in eval/d/reward"),
        ("eval/d/errors", ["x"], "is not a held-out score"),
        ("eval/d/reward", [], "needs data.eval"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_with_the_config(metric, held_out, message):
    with pytest.raises(vlrl.UserError, match=re.escape(message)):
        make_config(data={"train": ["x"], "eval": held_out}, checkpoint={"keep_best": metric})
