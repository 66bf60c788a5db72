"""Checkpoints, and runs that are killed, interrupted, short of disk or in one another's way."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

import vlrl
from tests.support.commands import BRIEF, VLRL, read_lines, read_metrics, read_summary, read_weights
from tests.support.forks import forked_cli
from vlrl.cli import main
from vlrl.errors import ProcessDied
from vlrl.runs.checkpoint import by_step
from vlrl.training.learner import Learner
from vlrl.training.torch_backend import TorchBackend

STORED = Path(__file__).parents[1] / "stored"


def wait_until(condition, process):
    while not condition():
        assert process.is_alive(), "the run ended early"
        time.sleep(0.001)


def logged_steps(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def assert_all_end(processes):
    psutil.wait_procs(processes, timeout=20)
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def assert_same_run(run, unbroken):
    torch.testing.assert_close(read_weights(run / "model"), read_weights(unbroken / "model"), atol=0, rtol=0)
    found, expected = (
        [(m["step"], m["loss"], m["grad_norm"]) for m in read_metrics(folder)] for folder in (run, unbroken)
    )
    assert found == expected
    assert list(by_step(run / "eval")) == list(by_step(unbroken / "eval")) == [0, 10, 20, 30]
    assert read_summary(run, 20) == read_summary(unbroken, 20)


@pytest.fixture(scope="module")
def long_run(demo_config, tmp_path_factory):
    """The arguments of a 30-step run, less its folder, and that run unbroken, in a new interpreter."""
    rows = f"data.eval=[{{path: {demo_config.parent}/scenes/detection-test.parquet, limit: 8}}]"
    options = [*BRIEF, "train.steps=30", rows, "eval.every_steps=10", "checkpoint.every_steps=3", "checkpoint.keep=1"]
    arguments = ["train", str(demo_config), *options]
    unbroken = tmp_path_factory.mktemp("unbroken")
    subprocess.run([*VLRL, *arguments, f"output_dir={unbroken}"], check=True)
    return arguments, unbroken


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_with_the_same_weights(long_run, tmp_path):
    arguments, unbroken = long_run
    chance = random.Random(0)
    killed_mid_save = 0
    arguments = [*arguments, f"output_dir={(run := tmp_path / 'run')}"]

    def saving():
        return any((run / "checkpoints").glob(".step-??????.partial/model"))

    for step, mid_save in [(1, False), (5, True), (10, False), (16, True), (24, False)]:
        with forked_cli(arguments, tmp_path / "stderr") as process:
            wait_until(lambda: logged_steps(run) >= step, process)  # noqa: B023
            children = psutil.Process(process.pid).children(recursive=True)
            if mid_save:
                wait_until(saving, process)
            else:
                time.sleep(chance.uniform(0, 0.15))
            process.kill()
        killed_mid_save += saving()
        assert children
        assert_all_end(children)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert main(arguments) == 0
    assert killed_mid_save
    assert_same_run(run, unbroken)
    assert [path.name for path in (run / "checkpoints").iterdir() if path.is_dir()] == ["step-000030"]


@pytest.mark.slow
def test_a_signal_saves_and_a_second_process_is_kept_out(long_run, tmp_path, capsys):
    arguments, unbroken = long_run
    run = tmp_path / "run"
    arguments = [*arguments, f"output_dir={run}", "checkpoint.every_steps=null"]
    for number, step in ((signal.SIGINT, 4), (signal.SIGTERM, 10), (signal.SIGHUP, 16), (signal.SIGUSR1, 22)):
        with forked_cli(arguments, tmp_path / "stderr") as process:
            wait_until(lambda: logged_steps(run) >= step, process)  # noqa: B023
            children = psutil.Process(process.pid).children(recursive=True)
            os.kill(process.pid, signal.SIGSTOP)
            assert main(arguments) == 2
            assert "in use by another vlrl process" in capsys.readouterr().err
            os.killpg(process.pid, number)  # as a terminal or a scheduler does
            os.kill(process.pid, signal.SIGCONT)
        errors = (tmp_path / "stderr").read_text()
        assert process.exitcode == 1
        assert "stopped by a signal" in errors
        assert "Traceback" not in errors
        assert list(by_step(run / "checkpoints")) == [logged_steps(run)]
        assert_all_end(children)
    assert main(arguments) == 0
    assert_same_run(run, unbroken)


@pytest.fixture
def train(demo_config, tmp_path):
    base = [*BRIEF, "train.schedule=constant", f"output_dir={tmp_path}/run"]
    return lambda *overrides: vlrl.train(demo_config, [*base, *overrides])


def test_a_save_that_fills_the_disk_leaves_the_last_checkpoint(train, tmp_path, monkeypatch):
    plain = TorchBackend.save_optimizer
    options = ["checkpoint.every_steps=1", "checkpoint.keep=1"]
    folder = tmp_path / "run/checkpoints"

    def failing(backend, target):
        plain(backend, target)
        if "step-000002" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "save_optimizer", failing)
        with pytest.raises(vlrl.RunError, match="No space left"):
            train(*options)
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["step-000001"]
    assert [line["step"] for line in read_metrics(train(*options))] == [1, 2, 3]
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["step-000003"]


def test_an_engine_that_runs_out_of_memory_costs_no_finished_step(train, tmp_path, monkeypatch):
    from vlrl.engines.embedded.engine import EmbeddedEngine

    def failing(engine, *arguments):
        if engine._version == 2:
            raise torch.OutOfMemoryError
        return plain(engine, *arguments)

    plain = EmbeddedEngine.poll
    monkeypatch.setattr(EmbeddedEngine, "poll", failing)
    with pytest.raises(torch.OutOfMemoryError):
        train()
    assert list(by_step(tmp_path / "run" / "checkpoints")) == [2]


def test_a_run_restarts_a_bounded_number_of_times(train, tmp_path, monkeypatch, caplog):
    def dying(learner, groups, step):
        if deaths and deaths[0] == step:
            raise ProcessDied(f"policy rank 1 died in step {deaths.pop(0)}")
        return plain(learner, groups, step)

    options = ["checkpoint.every_steps=2", "checkpoint.resume=never", "placement.max_restarts=2"]
    unbroken = train(*options, f"output_dir={tmp_path}/unbroken")
    plain = Learner.train
    monkeypatch.setattr(Learner, "train", dying)
    deaths = [2, 3]  # before the first checkpoint, and after it
    run = train(*options)
    assert "died in step 3\nRestarting from the last checkpoint (restart 2 of 2)" in caplog.text
    assert [line["step"] for line in read_metrics(run)] == [1, 2, 3]
    torch.testing.assert_close(read_weights(run / "model"), read_weights(unbroken / "model"), atol=0, rtol=0)
    deaths = [1] * 5
    with pytest.raises(vlrl.RunError, match="Gave up after 2 restarts"):
        train(*options, f"output_dir={tmp_path}/doomed")
    assert len(deaths) == 2


@pytest.mark.parametrize("place", ["saved", "run/checkpoints", "linked", "saved by format 1"])
def test_a_copied_run_leaves_the_originals_checkpoints_and_a_moved_one_keeps_them(train, tmp_path, place):
    saved = tmp_path / place
    run = tmp_path / "run"
    options = ["checkpoint.keep=2", "checkpoint.every_steps=1", f"checkpoint.dir={saved}"]
    if place == "linked":
        saved.mkdir(), run.mkdir(), (run / "checkpoints").symlink_to(saved), options.pop()
    history = read_metrics(train(*options, "train.steps=1"))
    shutil.copytree(run, tmp_path / "copy", symlinks=True)
    train(*options, "train.steps=2")
    if place.endswith("format 1"):
        (saved / ".run-folder").unlink()
    with pytest.raises(vlrl.UserError, match=r"checkpoint\.dir: .* is a copy of that run"):
        train(*options, f"output_dir={tmp_path}/copy")
    copied = read_metrics(train(*options, f"output_dir={tmp_path}/copy", f"checkpoint.dir={tmp_path}/elsewhere"))
    assert (copied[:1], [line["step"] for line in copied], list(by_step(saved))) == (history, [1, 2, 3], [1, 2])
    if place != "run/checkpoints":
        train(*options, f"output_dir={run.rename(tmp_path / 'moved')}")
        assert list(by_step(saved)) == [2, 3]


def test_too_little_space_is_found_at_the_start(train):
    with pytest.raises(vlrl.UserError, match=r"GB free, and this run needs.*checkpoint\.keep"):
        train("checkpoint.keep=1000000000")


def test_a_run_is_never_overwritten_and_differences_are_named(train, tmp_path, demo_config):
    run = train("train.steps=2")
    before = (run / "metrics.jsonl").read_text(), (run / "config.yaml").read_text()
    checkpoint = run / "checkpoints" / "step-000002"
    scenes = demo_config.parent / "scenes"
    fewer = f"data.train=[{{path: '{scenes}/*-train.parquet', limit: 300}}]"
    for overrides, message in [
        (["checkpoint.resume=never"], "holds a run"),
        (["seed=1"], "seed: was 42, is now 1"),
        (["train.learning_rate=0.5"], r"train.learning_rate: was 0.0004, is now 0.5"),
        ([fewer], "data.train: was rows"),
        ([f"model.path={run}/model"], "model.path: was content"),
        (["train.steps=1"], "past train.steps"),
        (
            [f"checkpoint.resume={checkpoint}", f"output_dir={tmp_path}/b", "model.freeze_vision=true"],
            "model.freeze_vision",
        ),
        ([f"checkpoint.dir={checkpoint.parent}", f"output_dir={tmp_path}/c", "train.steps=4"], "of another run"),
        ([f"checkpoint.resume={checkpoint}", "seed=1"], "seed: was 42"),
        ([f"checkpoint.resume={tmp_path}", f"output_dir={tmp_path}/d"], "state.json"),
    ]:
        with pytest.raises(vlrl.UserError, match=message):
            train(*overrides)
    assert ((run / "metrics.jsonl").read_text(), (run / "config.yaml").read_text()) == before
    branch = train(f"checkpoint.resume={checkpoint}", f"output_dir={tmp_path}/branch", "train.learning_rate=1e-5")
    assert [(line["step"], line["learning_rate"]) for line in read_metrics(branch)] == [(3, pytest.approx(3e-6))]


def test_a_users_copies_of_checkpoints_are_neither_resumed_nor_removed(train):
    options = ["checkpoint.every_steps=1", "checkpoint.keep=1"]
    folder = train(*options, "train.steps=1") / "checkpoints"
    shutil.copytree(folder / "step-000001", folder / "step-000001.best")
    (folder / "step-000002.tar").write_text("mine")
    train(*options)
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-000001.best", "step-000002.tar", "step-000003"]


def test_values_from_the_environment_count_and_secrets_do_not(train, tmp_path, monkeypatch):
    (tmp_path / "judge.py").write_text("def judge(sample, key): return len(sample.response)")
    options = [
        "seed=${oc.env:SEED}",
        f"domains.math.rewards=[{{type: '{tmp_path}/judge.py:judge', key: '${{oc.env:KEY}}'}}]",
    ]
    monkeypatch.setenv("SEED", "1")
    for steps in (1, 2):
        monkeypatch.setenv("KEY", f"hunter{steps}")
        run = train(*options, f"train.steps={steps}")
    assert not any("hunter" in path.read_text() for path in run.rglob("*.json"))
    monkeypatch.setenv("SEED", "2")
    with pytest.raises(vlrl.UserError, match="seed: was 1, is now 2"):
        train(*options)


def test_a_run_follows_its_checkpoints_from_folder_to_folder(train, tmp_path):
    places = ["null", tmp_path / "a", tmp_path / "b", "null"]
    history = []
    for steps, place in enumerate(places, 1):
        metrics = read_metrics(train(f"train.steps={steps}", f"checkpoint.dir={place}"))
        assert metrics[:-1] == history, "earlier steps keep their timings, so they were not taken again"
        history = metrics
    assert [list(by_step(tmp_path / name)) for name in ("run/checkpoints", "a", "b")] == [[1, 4], [2], [3]]


def test_a_branch_restarts_by_the_same_command_once_its_origin_is_gone(train, tmp_path):
    origin = train("train.steps=1") / "checkpoints" / "step-000001"
    branch = [f"checkpoint.resume={origin}", f"output_dir={tmp_path}/branch"]
    train(*branch, "train.steps=2")
    with pytest.raises(vlrl.UserError, match="would overwrite the run"):
        train(f"checkpoint.resume={tmp_path}/branch/checkpoints/step-000002")
    shutil.rmtree(origin)
    assert [line["step"] for line in read_metrics(train(*branch))] == [2, 3]


def test_damaged_state_is_named(train):
    run = train("train.steps=1")
    (metrics := run / "metrics.jsonl").write_text((whole := metrics.read_text()) + "oops\n")
    with pytest.raises(vlrl.UserError, match=r"metrics\.jsonl has a damaged line"):
        train()
    metrics.write_text(whole + "\n")
    for name in ("__0_0.distcp", ".metadata"):
        os.truncate(run / "checkpoints" / "step-000001" / "optimizer" / name, 100)
        with pytest.raises(vlrl.UserError, match="optimizer cannot be read"):
            train()


def test_a_finished_run_says_when_its_evaluation_is_of_other_rows(train, demo_config, caplog):
    for limit in (2, 2, 3):
        assert "keeps its evaluation" not in caplog.text
        rows = f"data.eval=[{{path: {demo_config.parent}/scenes/counting-test.parquet, limit: {limit}}}]"
        run = train("train.steps=1", "eval.every_steps=null", rows)
    assert "step 1 keeps its evaluation" in caplog.text
    assert read_summary(run, 1)["rows"] == 2


@pytest.mark.parametrize("kind", ["float32", "compensated"])
def test_resuming_in_bfloat16_is_exact(train, tmp_path, kind):
    options = ["model.dtype=bfloat16", f"train.master_weights={kind}", "train.learning_rate=1e-4"]
    unbroken = train(*options, f"output_dir={tmp_path}/unbroken")
    train(*options, "train.steps=1")
    torch.testing.assert_close(
        read_weights(train(*options) / "model"), read_weights(unbroken / "model"), atol=0, rtol=0
    )


def test_a_checkpoint_without_optimizer_state_resumes_and_says_so(train, caplog):
    run = train("checkpoint.optimizer=false", "train.steps=2")
    assert sorted(path.name for path in (run / "checkpoints" / "step-000002").iterdir()) == ["model", "state.json"]
    assert len(read_metrics(train("checkpoint.optimizer=false"))) == 3
    assert "no optimizer state" in caplog.text


def test_a_stored_run_of_format_1_resumes_evaluates_and_exports(tmp_path, monkeypatch):
    """tests/stored/format-1 is never rewritten: it stands for what users have on disk."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    expected = json.loads(Path("step-3.json").read_text())
    *earlier, third, fourth = read_metrics(vlrl.train("run/config.yaml", ["train.steps=4"]))
    assert len(earlier) == 2
    # The fourth step's KL depends on the third's update, and so on the stored moments.
    assert [third["grad_norm"], fourth["kl"]] == pytest.approx([expected["grad_norm"], expected["next_kl"]], rel=1e-3)
    checkpoint = "run/checkpoints/step-000002"
    shutil.rmtree(f"{checkpoint}/optimizer")  # its only pickles, which evaluation and export must not need
    assert {path.suffix for path in Path(checkpoint).rglob("*.*")} == {".json", ".jinja", ".safetensors"}
    assert (
        vlrl.evaluate("run/config.yaml", [f"model.path={checkpoint}", "output_dir=eval"])["domains"]
        == read_summary("run", 2)["domains"]
    )
    assert main(["export", checkpoint, "exported"]) == main(["report", "run"]) == 0
    state = Path(checkpoint, "state.json")
    state.write_text(state.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(vlrl.UserError, match="format version 99"):
        vlrl.evaluate("run/config.yaml", [f"model.path={checkpoint}", "output_dir=eval"])


@pytest.mark.parametrize(
    ("stored", "config"),
    [
        ("format-1-defaults", "config.yaml"),
        ("format-1-defaults", "run/config.yaml"),
        ("format-2", "config.yaml"),
        ("format-2-smolvlm", "run/config.yaml"),
        ("format-3", "config.yaml"),
    ],
)
def test_a_stored_run_resumes_with_the_defaults_that_it_began_with(tmp_path, monkeypatch, stored, config):
    """Under format 1, its rows depend on its seed, it skips large images, and it trains on failed rewards as 0.

    Under format 2, SmolVLM sees one tile of each image.
    """
    monkeypatch.chdir(shutil.copytree(STORED / stored, tmp_path / "copy"))
    unbroken = json.loads(Path("unbroken.json").read_text())
    vlrl.train(config, ["train.steps=3"])
    metrics = read_metrics(vlrl.train(config, ["train.steps=4"]))  # from a checkpoint of today's format
    for line, expected in zip(metrics, unbroken["steps"], strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    samples = read_lines("run/eval/step-000004/samples.jsonl")
    assert [[sample["row"], sample["response"]] for sample in samples] == unbroken["held_out"]
    assert main(["report", "run"]) == main(["export", "run", "exported"]) == 0
