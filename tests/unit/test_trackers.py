"""TensorBoard and Weights & Biases, read back from what their real clients wrote."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from tests.support.commands import OFFLINE, read_metrics
from tests.support.scored import group, make_config, outcome
from vlrl import RunError
from vlrl.monitoring import trackers
from vlrl.monitoring.records import Records

RESPONSE = "<answer>\n\n# *4*\r</answer>\ud800"


def take_steps(config, folder, steps, reward=0.25):
    """A run that starts, or resumes, at the first of `steps`, and is evaluated after the last."""
    with Records(config, Path(folder), steps[0] - 1) as records:
        for step in steps:
            groups = [group(outcome(1, response=RESPONSE), outcome(0, error="boom"))]
            records.step({"step": step, "reward/mean": reward, "grad_norm": float("nan")}, groups, {(0, 0): 0.5})
        records.evaluation(steps[-1], [group(outcome(reward))], {"model": config.model.path}, 0)


def read_events(folder):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)] for tag in tags
    }


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlrl"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vlrl"), "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_tensorboard_gets_metrics_completions_and_evaluations(tmp_path, capfd, warnings):
    take_steps(make_config(), tmp_path, [1, 2])
    events = read_events(tmp_path / "tensorboard")
    assert events["reward/mean"] == [(1, 0.25), (2, 0.25)]
    assert events["eval/d/reward"] == events["eval/d/parts/math"] == events["eval_tags/t/reward"] == [(2, 0.25)]
    assert "grad_norm" not in events
    assert [step for step, _ in events["completions"]] == [1, 2]
    shown = markdown_to_safe_html(events["completions"][0][1])
    assert "reward 1.000, advantage +0.500\n&lt;answer&gt;\n\n# *4*\n&lt;/answer&gt;" in shown
    assert "error: boom" in shown
    assert (capfd.readouterr().out, warnings()) == ("", [])


@pytest.mark.parametrize(
    ("again", "expected"), [([3, 4], [(1, 0.25), (2, 0.25), (3, 0.75), (4, 0.75)]), ([1], [(1, 0.75)])]
)
def test_tensorboard_drops_the_steps_that_are_taken_again(tmp_path, again, expected):
    take_steps(make_config(), tmp_path, [1, 2, 3, 4, 5])
    take_steps(make_config(), tmp_path, again, reward=0.75)
    events = read_events(tmp_path / "tensorboard")
    assert events["reward/mean"] == expected
    assert events["eval/d/reward"] == expected[-1:]


def test_runs_can_share_a_tensorboard_folder_or_have_none(tmp_path):
    config = make_config(tracking={"tensorboard": str(tmp_path / "board")})
    for name, steps in (("a", [1]), ("b", [1]), ("a", [2])):
        (tmp_path / name).mkdir(exist_ok=True)
        take_steps(config, tmp_path / name, steps)
    take_steps(make_config(tracking={"tensorboard": False}), tmp_path / "b", [2])
    logged = [
        (folder.name[:2], len(read_events(folder)["reward/mean"])) for folder in sorted((tmp_path / "board").iterdir())
    ]
    assert logged == [("a-", 2), ("b-", 1)]
    assert not list(tmp_path.glob("*/tensorboard"))


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_tracker_is_dropped_with_one_warning(tmp_path, monkeypatch, warnings, method):
    def fail(*_, **__):
        raise OSError("disk full")

    monkeypatch.setattr(trackers.TensorBoard, method, fail)
    take_steps(make_config(), tmp_path, [1, 2, 3])
    assert warnings() == ["TensorBoard failed, and the run goes on without it: OSError: disk full"]
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3]
    assert "Trained to step 3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("failure", [RunError, KeyboardInterrupt])
def test_a_run_that_fails_before_its_first_step_still_gets_a_report(tmp_path, failure):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(failure, match="the cause"), Records(make_config(), tmp_path):
        raise failure("the cause")
    assert "No step has finished" in (tmp_path / "report.html").read_text()


def test_a_failing_report_neither_fails_a_run_nor_hides_its_failure(tmp_path, warnings):
    (tmp_path / "report.html").mkdir()
    take_steps(make_config(), tmp_path, [1])
    with pytest.raises(RunError, match="the cause"), Records(make_config(), tmp_path, 1):
        raise RunError("the cause")
    assert [text.startswith("could not write the report") for text in warnings()] == [True, True]


def read_wandb(path):
    """The records of an offline run: blocks of 32 KiB, cut into pieces that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    pending = b""
    while position + 7 <= len(content):
        size = int.from_bytes(content[position + 4 : position + 6], "little")
        kind = content[position + 6]
        start = position + 7
        position = start + size
        pending += content[start:position]
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""
        left = -position % 32768
        if left < 7:
            position += left


def test_wandb_offline_with_a_resume(tmp_path):
    pytest.importorskip("wandb")
    code = """
import sys
from tests.unit.test_trackers import make_config, take_steps
secret = "${oc.env:HIDDEN}"
config = make_config(model={"path": secret}, name=secret, tracking={"wandb": {"project": "scenes"}})
take_steps(config, sys.argv[1], [1, 2, 3])
take_steps(config, sys.argv[1], [4])
"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
    environment |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HIDDEN": "hunter2"}
    command = [OFFLINE, sys.executable, "-c", code, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "failed" not in done.stderr

    records = [record for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in read_wandb(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert {(run.project, run.run_id) for run in runs} == {("scenes", (tmp_path / "tracking-id").read_text())}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]
    config = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert config["model"]["path"] == "${oc.env:HIDDEN}"
    assert not [path for path in tmp_path.glob("wandb/**/*") if path.is_file() and b"hunter2" in path.read_bytes()]

    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    assert [(line["step"], line["reward/mean"]) for line in history if "reward/mean" in line] == [
        (step, 0.25) for step in (1, 2, 3, 4)
    ]
    assert [line["step"] for line in history if "eval/d/reward" in line] == [3, 4]
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/*.json")]
    rows = [dict(zip(table["columns"], row, strict=True)) for table in tables for row in table["data"]]
    logged = {row["step"]: (row["response"], row["advantage"]) for row in rows if row["reward"]}
    assert logged[1] == logged[3] == logged[4] == (RESPONSE.replace("\ud800", "?"), 0.5)
