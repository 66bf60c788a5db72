"""`vlrl train` and `vlrl eval` on real Ray, rehearsed on CPU processes in a loopback-only network."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

import vlrl
from tests.support.commands import (
    OFFLINE,
    QUICK_REWARDS,
    THREE_STEPS,
    VLRL,
    free_port,
    read_lines,
    read_metrics,
    read_summary,
    run_cli,
)
from tests.support.recipes import ROOT
from tests.support.tiny import noise_image
from tests.support.tools import ZOOMING

MEGATRON = "train.backend=megatron train.ranks=2 rollout.replicas=1"
LAYOUTS = {
    "megatron-1-beside-a-torch-reference": "train.backend=megatron reference.backend=torch train.offload=all",
    "tp-sp-with-a-reference-in-another-layout": f"{MEGATRON} train.parallel.tensor=2 train.parallel.sequence=true "
    "reference.ranks=1 reference.parallel.tensor=1 reference.offload=all",
    "pp": f"{MEGATRON} train.parallel.pipeline=2",
    "cp": f"{MEGATRON} train.parallel.context=2",
    "torch-beside-a-megatron-reference": "train.ranks=2 reference.backend=megatron reference.parallel.tensor=2",
}
# Starts a head and a worker with a CPU each through the shipped launcher, and trains on them: too many ranks, then two.
TWO_NODES = """
cluster=$1 address=127.0.0.1:$2 python=$3
shift 3
export WAIT_SECONDS=90 PYTHON=$python
"$cluster" head "$address" --num-cpus 1 --object-store-memory 100000000 & head=$!
"$cluster" worker "$address" --num-cpus 1 --object-store-memory 100000000 & worker=$!
trap 'kill $worker $head; wait' EXIT
"$cluster" train "$address" 2 "$@" train.ranks=3
[ $? = 2 ] && "$cluster" train "$address" 2 "$@" train.ranks=2
"""


@pytest.fixture
def environment(tmp_path):
    """Marks every process of the run, so that none can be left behind unseen."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then looks for no cloud
    mark = uuid.uuid4().hex
    yield {**os.environ, "HOME": str(tmp_path), "VLRL_TEST_RUN": mark}
    deadline = time.monotonic() + 20
    while (left := marked(mark)) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in left:
        process.kill()
    assert not left


def marked(mark):
    described = psutil.process_iter(["environ", "status"])
    return [
        p for p in described if (p.info["environ"] or {}).get("VLRL_TEST_RUN") == mark and p.info["status"] != "zombie"
    ]


@pytest.fixture(scope="module")
def one_process(demo_config, tmp_path_factory):
    return read_metrics(vlrl.train(demo_config, [*THREE_STEPS, f"output_dir={tmp_path_factory.mktemp('one')}"]))


def arguments(demo_config, tmp_path, *overrides):
    return ["train", str(demo_config), *THREE_STEPS, "placement.device=cpu", f"output_dir={tmp_path}/run", *overrides]


def assert_same_training(run, expected):
    found = read_metrics(run)
    for line, alone, tolerance in zip(found, expected, (1e-3, 1e-2, 1e-2), strict=True):
        assert [line["grad_norm"], line["kl"]] == pytest.approx(
            [alone["grad_norm"], alone["kl"]], rel=tolerance, abs=1e-9
        )
        assert line["logprob_gap"] < 1e-4
    assert found[-1]["kl"] > 1e-5
    assert (run / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.slow] * ("train.ranks=2" in keys)) for name, keys in LAYOUTS.items()],
)
def test_a_layout_trains_as_one_process_does(demo_config, tmp_path, environment, one_process, layout):
    overrides = LAYOUTS[layout].split()
    result = run_cli(*arguments(demo_config, tmp_path, *overrides), offline=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Model:")
    assert_same_training(tmp_path / "run", one_process)


@pytest.mark.slow
def test_fsdp_resumes_a_single_process_run_on_two_nodes(demo_config, tmp_path, environment, one_process):
    # A guard that always trips stops the single process after its first step, with a checkpoint.
    with pytest.raises(vlrl.RunError, match="Saved"):
        vlrl.train(
            demo_config, [*THREE_STEPS, f"output_dir={tmp_path}/run", "guards={patience: 1, max_logprob_gap: 1e-12}"]
        )
    launcher = [ROOT / "pipelines" / "ray_cluster.sh", str(free_port()), sys.executable]
    _, *words = arguments(demo_config, tmp_path, "domains.counting.workers=2")
    result = subprocess.run(
        [OFFLINE, "bash", "-c", TWO_NODES, "bash", *launcher, *words],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "needs 3 CPUs, and the Ray cluster has 2" in result.stderr
    assert_same_training(tmp_path / "run", one_process)


@pytest.mark.slow
def test_episodes_train_under_lag(tiny_model, tmp_path, environment):
    noise_image(0, (300, 200)).save(tmp_path / "0.png")
    (tmp_path / "rows.csv").write_text("prompt,image,answer\n" + "How many?,0.png,1\n" * 4)
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(tiny_model("qwen2_5_vl", replies=ZOOMING))},
        "data": {"train": str(tmp_path / "rows.csv"), "max_pixels": 112 * 84, "workers": 1},
        "domains": {"look": {"tools": ["zoom"], "max_turns": 3, "rewards": ["text", "tool_use"], "workers": 0}},
        "rollout": {"prompts_per_step": 2, "max_completion_tokens": 400, "colocate": False, "max_lag_steps": 1},
        "train": {"steps": 4, "learning_rate": 1e-3},
        "placement": {"device": "cpu"},
        "tracking": {"tensorboard": False},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = run_cli("train", tmp_path / "config.yaml", offline=True, env=environment)
    assert result.returncode == 0, result.stderr
    lines = read_metrics(tmp_path / "run")
    assert max(line["lag_steps"] for line in lines) == 1
    assert all(line["tools/calls"] for line in lines)
    assert all((line["logprob_gap"] > 1e-5) == (line["lag_steps"] > 0) for line in lines)


@pytest.mark.slow
def test_lag_overlaps_generation_and_a_dead_worker_ends_the_run(demo_config, tmp_path, environment):
    overrides = ["train.steps=100000", "rollout.colocate=false", "rollout.max_lag_steps=2", "checkpoint.every_steps=0"]
    overrides += QUICK_REWARDS
    command = [OFFLINE, *VLRL, *arguments(demo_config, tmp_path, *overrides)]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not metrics.exists() or metrics.read_text().count("\n") < 8:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            family = psutil.Process(process.pid).children(recursive=True)
            host = next(child for child in family if "HostActor" in " ".join(child.cmdline()))
            assert host.nice() == psutil.Process().nice()
            host.kill()
            errors = process.communicate(timeout=90)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    assert "rank 0 on" in errors
    assert "died" in errors
    assert not psutil.wait_procs(family, timeout=20)[1]
    lines = read_metrics(tmp_path / "run")
    assert 1 <= max(line["lag_steps"] for line in lines) <= 2
    assert all((line["logprob_gap"] > 1e-5) == (line["lag_steps"] > 0) for line in lines)


@pytest.mark.slow
def test_two_replicas_evaluate_as_one_does(demo_config, tmp_path, environment):
    files = [
        {"path": f"{demo_config.parent}/scenes/{tag}-test.parquet", "limit": n}
        for tag, n in (("math", 6), ("detection", 7))
    ]
    options = [
        f"data.eval={json.dumps(files)}",
        "eval.temperature=1",
        "eval.completions_per_prompt=2",
        "placement.device=cpu",
    ]
    alone = vlrl.evaluate(demo_config, [*options, f"output_dir={tmp_path}/one"])
    result = run_cli(
        "eval", demo_config, *options, "rollout.replicas=2", f"output_dir={tmp_path}/two", offline=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert read_summary(tmp_path / "two") == alone
    one, two = (read_lines(tmp_path / name / "eval" / "step-000000" / "samples.jsonl") for name in ("one", "two"))
    assert one == two
    assert len(one) == 26


def test_a_path_that_a_node_cannot_see_is_refused(demo_config, environment):
    script = f"""
from vlrl.config import load_config
from vlrl.placement.cluster import RayPlacement
from vlrl.placement.layout import plan_layout
config = load_config({str(demo_config)!r}, ["train.ranks=2", "placement.device=cpu"])
RayPlacement(config, plan_layout(config, True), ["/only/on/the/driver"])
"""
    result = subprocess.run(
        [OFFLINE, sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
    )
    assert "cannot see /only/on/the/driver" in result.stderr
    assert "shared file system" in result.stderr


def test_a_prompt_is_stored_once_and_results_travel_by_reference(environment):
    script = """
import numpy as np, ray
from vlrl.placement.actors import Serializer
from vlrl.protocols import Handle
from vlrl.types import Prompt
ray.init("local", num_cpus=1, include_dashboard=False)
from vlrl.types import Media
image = Media.of_image(np.ones((512, 512, 3), np.uint8))
prompt = Prompt(file="", row=0, tag="", domain="", token_ids=np.zeros(2), media=(image,))
serializer, result = Serializer(), Handle(ray.put(np.ones(100_000)), None)
first, second = serializer.pack([prompt, result]), serializer.pack([[prompt, prompt]])
assert len(first[0]) < 200 > len(second[0])
assert len({*first[1], *second[1]}) == 2
arrived, array = Serializer.unpack(first)
assert (arrived.media[0].frames.sum(), array.sum()) == (512 * 512 * 3, 100_000)
"""
    subprocess.run([OFFLINE, sys.executable, "-c", script], env=environment, check=True)


def test_an_absent_cluster_is_refused_before_the_data_is_read(demo_config, tmp_path, environment):
    overrides = ["placement.ray_address=127.0.0.1:1", "data.train=absent.parquet"]
    result = run_cli(*arguments(demo_config, tmp_path, *overrides), offline=True, env=environment)
    assert result.returncode == 2
    assert "no Ray cluster at 127.0.0.1:1" in result.stderr


@pytest.mark.slow
def test_a_killed_rank_restarts_the_run_and_a_hangup_saves_it(demo_config, tmp_path, environment):
    overrides = ["train.steps=100000", "train.ranks=2", "checkpoint.every_steps=2", *QUICK_REWARDS]
    command = [OFFLINE, *VLRL, *arguments(demo_config, tmp_path, *overrides)]
    run = tmp_path / "run"
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}

    def wait_for(steps):
        while not (run / "metrics.jsonl").exists() or (run / "metrics.jsonl").read_text().count("\n") < steps:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            wait_for(3)
            family = psutil.Process(process.pid).children(recursive=True)
            next(child for child in family if "HostActor" in " ".join(child.cmdline())).kill()
            wait_for(7)
            os.killpg(process.pid, signal.SIGHUP)
            errors = process.communicate(timeout=90)[1]
        finally:
            process.kill()
    steps = [line["step"] for line in read_metrics(run)]
    assert "Restarting from the last checkpoint (restart 1 of 3)" in errors
    assert steps == list(range(1, len(steps) + 1))
    assert f"stopped by a signal\nSaved {run}/checkpoints/step-{len(steps):06d}" in errors
