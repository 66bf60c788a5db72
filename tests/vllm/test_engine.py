"""`rollout.engine: vllm`: every family, whole runs, and what becomes of vLLM's processes."""

import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

import vlrl
from tests.support.adapters import write_adapter
from tests.support.clips import clip_prompts, gap_to_trainer
from tests.support.commands import VLRL, read_metrics, run_cli
from tests.support.engines import (
    DEVICE,
    FEW_STEPS,
    GPUS,
    SHARED_DEVICE,
    TOLERANCE,
    Rig,
    assert_both_towers_moved,
    config_tree,
    converse,
    few_eval_rows,
    generate,
    living,
    mean_gap,
    model_spec,
    noise_in,
    requests_for,
    responses,
    worst_gap,
)
from tests.support.recipes import environment as ray_environment
from tests.support.tiny import mixed_prompts
from vlrl.config import load_config
from vlrl.engines.vllm.engine import VllmEngine
from vlrl.errors import RunError, UserError
from vlrl.training.torch_backend import TorchBackend

pytestmark = pytest.mark.vllm
ON_VLLM = ["rollout.engine=vllm", *SHARED_DEVICE, *FEW_STEPS]


@pytest.mark.parametrize("model_type", ["qwen3_vl", "smolvlm", "qwen3_moe", "qwen3_vl_moe"])
@pytest.mark.usefixtures("forked_vllm")
def test_a_family_matches_transformers_before_and_after_a_sync(model_type, tiny_model, tmp_path, monkeypatch):
    # vLLM starts with random weights, so all that it computes with must come from the sync or from the model's config.
    overrides = ["rollout.engine=vllm", "rollout.vllm.args.load_format=dummy", "data.max_prompt_tokens=700"]
    with closing(Rig(tiny_model(model_type), tmp_path / "weights", overrides)) as rig:
        requests = requests_for(mixed_prompts(rig.prompt_format))
        assert worst_gap(rig.plain, generate(rig.engine, requests)) < TOLERANCE
        rig.update(noise_in("", 0))
        assert worst_gap(rig.plain, generate(rig.engine, requests)) < TOLERANCE
        assert worst_gap(rig.plain, converse(rig.engine, rig.prompt_format, [requests[1].prompt])) < TOLERANCE

        if rig.prompt_format.clip_rule:
            with_clips = generate(rig.engine, requests_for(clip_prompts(rig.prompt_format)))
            assert gap_to_trainer(rig.backend, with_clips) < TOLERANCE

        collapsed = rig.prompt_format.collapsed
        monkeypatch.setattr(rig.prompt_format, "collapsed", lambda *prompt: [*collapsed(*prompt), 0])
        with pytest.raises(RunError, match=r"memory row 1: vLLM expanded the prompt to other tokens"):
            generate(rig.engine, requests[1:2])


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.usefixtures("forked_vllm")
def test_a_recurrent_family_follows_the_trainer_in_bfloat16(model_type, tiny_model, tmp_path):
    """vLLM's kernels for gated DeltaNet take no float32."""
    folder = tiny_model(model_type, linear_key_head_dim=128, linear_value_head_dim=128)
    with closing(Rig(folder, tmp_path / "weights", ["rollout.engine=vllm", "model.dtype=bfloat16"])) as rig:
        requests = requests_for(mixed_prompts(rig.prompt_format))
        before = generate(rig.engine, requests)
        assert mean_gap(rig.plain, before) < 0.05
        rig.update(noise_in("", 0))
        assert mean_gap(rig.plain, generate(rig.engine, requests)) < 0.05 < mean_gap(rig.plain, before) / 5
        assert mean_gap(rig.plain, converse(rig.engine, rig.prompt_format, [requests[1].prompt])) < 0.05
        with_clips = generate(rig.engine, requests_for(clip_prompts(rig.prompt_format)))
        assert gap_to_trainer(rig.backend, with_clips) < 0.2  # This is the worst token, and not the mean.


def test_a_text_model_in_two_shards_and_the_death_of_the_engine(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # as on a GPU
    overrides = ["rollout.engine=vllm", f"rollout.parallel.tensor={min(2, GPUS or 2)}", "rollout.vllm.sleep_level=1"]
    with closing(Rig(tiny_text, tmp_path / "weights", overrides)) as rig:
        requests = requests_for(mixed_prompts(rig.prompt_format))
        with monkeypatch.context() as patch, pytest.raises(RunError, match="left vLLM without the trainer"):
            patch.setattr(VllmEngine, "receive", lambda *_: None)
            rig.update(noise_in("k_norm", 0))
        rig.update(noise_in("", 0))
        assert worst_gap(rig.plain, generate(rig.engine, requests)) < TOLERANCE

        (process,) = psutil.Process(rig.engine._child._guard.pid).children()
        descendants = process.children(recursive=True)
        process.kill()
        with pytest.raises(RunError, match=r"vLLM's process died \(signal 9, Killed\)"):
            generate(rig.engine, requests)
        assert descendants
        assert not living(descendants)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("blok_size=16", r"rollout\.vllm\.args\.blok_size: .* did you mean block_size"),
        ("enable_prefix_caching=often", "vLLM refuses .*enable_prefix_caching"),
    ],
)
@pytest.mark.usefixtures("forked_vllm")
def test_a_wrong_engine_argument_is_refused(tiny_text, argument, message):
    config = load_config(config_tree(tiny_text), ["rollout.engine=vllm", f"rollout.vllm.args.{argument}"])
    with pytest.raises(UserError, match=message):
        VllmEngine(config, model_spec(tiny_text), None)


@pytest.fixture(scope="module")
def trained(demo_config, tmp_path_factory):
    """A run from a script with no `__main__` guard: its folder, and what the script printed."""
    work = tmp_path_factory.mktemp("trained")
    overrides = [*ON_VLLM, *few_eval_rows(demo_config), "eval.every_steps=null", f"output_dir={work / 'run'}"]
    (work / "script.py").write_text(f"import vlrl\nprint('once')\nvlrl.train({str(demo_config)!r}, {overrides!r})\n")
    environment = os.environ | {"VLLM_LOGGING_LEVEL": "INFO"}
    done = subprocess.run([sys.executable, work / "script.py"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-5000:]
    return work / "run", done


def test_training_keeps_the_engine_on_the_trainers_weights(trained, demo_config):
    run, _ = trained
    gaps = [step["logprob_gap"] for step in read_metrics(run)]
    assert len(gaps) == 4
    assert 0 < max(gaps) < TOLERANCE
    assert_both_towers_moved(demo_config, run)
    assert not (run / ".weight-transfer").exists()


def test_vllm_logs_to_standard_error_and_does_not_rerun_the_script(trained):
    _, done = trained
    assert done.stdout == "once\n"
    assert "Initializing a V1 LLM engine" in done.stderr


@pytest.mark.usefixtures("forked_vllm")
def test_a_trained_model_gives_the_embedded_engines_greedy_answers(trained, demo_config, tmp_path):
    run, _ = trained
    for engine in ("embedded", "vllm"):
        overrides = [f"rollout.engine={engine}", f"model.path={run / 'model'}", f"output_dir={tmp_path / engine}"]
        vlrl.evaluate(demo_config, [*SHARED_DEVICE, *few_eval_rows(demo_config), *overrides])
    assert responses(tmp_path / "vllm") == responses(tmp_path / "embedded") == responses(run, 4) != responses(run, 0)


@pytest.mark.usefixtures("forked_vllm")
def test_the_gap_stays_level_across_sleeps_and_stops_the_run_once_the_sync_is_off(demo_config, tmp_path, monkeypatch):
    backends = []
    held_bytes = []
    build = TorchBackend.__init__
    real_generate = VllmEngine.submit

    def built(backend, *arguments):
        build(backend, *arguments)
        backends.append(backend)

    def generating(engine, *arguments):
        tensors = [t for backend in backends for t in (*backend.network.parameters(), *backend._optimizer.tensors())]
        held_bytes.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
        if len(held_bytes) == 4:
            for method in ("begin_update", "receive", "finish_update"):
                monkeypatch.setattr(VllmEngine, method, lambda *_: None)
        return real_generate(engine, *arguments)

    monkeypatch.setattr(TorchBackend, "__init__", built)
    monkeypatch.setattr(VllmEngine, "submit", generating)
    overrides = [*ON_VLLM, "train.steps=20", "rollout.vllm.sleep_level=1", f"output_dir={tmp_path}"]
    with pytest.raises(RunError, match=r"stopped at step 7: .*logprob_gap .* stale or wrong weights"):
        vlrl.train(demo_config, overrides)
    gaps = [step["logprob_gap"] for step in read_metrics(tmp_path)]
    assert max(gaps[:4]) < TOLERANCE
    assert min(gaps[4:]) > 0.01
    # The policy, its optimizer and the reference were off the device whenever vLLM generated.
    assert len(backends) == 2
    assert held_bytes == [0] * 7


@pytest.mark.usefixtures("forked_vllm")
def test_an_adapter_is_evaluated_as_in_the_embedded_engine(demo_config, tmp_path):
    base = load_config(demo_config).model.path
    adapter = write_adapter(base, tmp_path / "adapter", size=0.3)
    for name, path, engine in (("base", base, "embedded"), ("ours", adapter, "embedded"), ("theirs", adapter, "vllm")):
        overrides = [f"model.path={path}", f"rollout.engine={engine}", f"output_dir={tmp_path / name}"]
        if engine == "vllm":  # A training config may skip loading the weights, but its evaluation must not.
            overrides.append("rollout.vllm.args.load_format=dummy")
        vlrl.evaluate(demo_config, [*SHARED_DEVICE, *few_eval_rows(demo_config), *overrides, "eval.temperature=0"])
    assert responses(tmp_path / "theirs") == responses(tmp_path / "ours") != responses(tmp_path / "base")
    assert not (tmp_path / "theirs/.merged-model").exists()


def test_a_lora_run_syncs_and_leaves_no_process_when_killed(demo_config, tmp_path):
    lora = ["model.lora.rank=4", "model.lora.targets=[q_proj,v_proj]", "train.learning_rate=0.01", "train.steps=10000"]
    command = [*VLRL, "train", demo_config, *ON_VLLM, *lora, f"output_dir={tmp_path}"]
    metrics = tmp_path / "metrics.jsonl"
    with subprocess.Popen(command) as process:
        try:
            while not metrics.exists() or metrics.read_text().count("\n") < 4:
                assert process.poll() is None
                time.sleep(0.2)
            descendants = psutil.Process(process.pid).children(recursive=True)
            assert any("vllm" in " ".join(child.cmdline()).lower() for child in descendants)
        finally:
            process.kill()
    assert not living(descendants)
    steps = read_metrics(tmp_path)
    assert steps[3]["kl"] > 1e-3
    assert max(step["logprob_gap"] for step in steps) < TOLERANCE


@pytest.mark.skipif(0 < GPUS < 4, reason="takes four devices")
def test_two_replicas_on_devices_of_their_own_train_with_lag_in_bfloat16(demo_config, tmp_path):
    apart = ["rollout.colocate=false", "rollout.replicas=2", "rollout.max_lag_steps=1", "reference.colocate=false"]
    options = [*ON_VLLM, *apart, "model.dtype=bfloat16", "train.learning_rate=4e-4", "guards.patience=1"]
    result = run_cli(
        "train",
        demo_config,
        *options,
        f"placement.device={DEVICE}",
        f"output_dir={tmp_path}/run",
        env=ray_environment(tmp_path),
    )
    assert result.returncode == 0, result.stderr[-5000:]
    steps = read_metrics(tmp_path / "run")
    assert steps[0]["lag_steps"] == 0 < max(step["lag_steps"] for step in steps) == 1
    assert 1e-4 < steps[0]["logprob_gap"] < 0.02, "rounding alone, which the guard lets pass"
    assert steps[0]["kl"] == 0 < steps[-1]["kl"]


@pytest.mark.parametrize("model_type", ["internvl", "gemma4", "glm4v", "qwen2_vl", "llava_onevision"])
@pytest.mark.usefixtures("forked_vllm")
def test_a_model_with_no_code_of_its_own_matches_transformers_after_a_sync(
    model_type, tiny_model, tmp_path, monkeypatch
):
    """Gemma 4 is set up as its small models are, whose images are causal."""
    shape = {"use_bidirectional_attention": None} if model_type == "gemma4" else {}
    with closing(Rig(tiny_model(model_type, **shape), tmp_path / "weights", ["rollout.engine=vllm"])) as rig:
        prompts = mixed_prompts(rig.prompt_format)
        rig.update(noise_in("", 0))
        assert worst_gap(rig.plain, generate(rig.engine, requests_for(prompts))) < TOLERANCE
        assert worst_gap(rig.plain, converse(rig.engine, rig.prompt_format, [prompts[1]])) < TOLERANCE
