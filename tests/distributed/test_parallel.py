"""Every layout's log-probs, gradients and checkpoints, on real FSDP2 and megatron-core over CPU processes.

Each rank count starts once and runs all its cases (tests/support/ranks.py).
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.backends import make_backend, on_policy_loss, weights_of
from tests.support.commands import read_weights
from tests.support.ranks import take_steps, text_and_clips
from tests.support.recipes import ROOT
from tests.support.tiny import write_model


def megatron(tensor=1, pipeline=1, context=1, sequence=False):
    layout = {"tensor": tensor, "pipeline": pipeline, "context": context, "sequence": sequence}
    return ["train.backend=megatron", f"train.parallel={json.dumps(layout)}"]


SMALL_PACKS, FROZEN = "train.max_tokens_per_pack=70", "model.freeze_vision=true"
PARITY = {
    "fsdp-2": (2, "vl", ["train.recompute=full"], {}),
    "fsdp-4-one-rank-idle": (4, "vl", [], {}),
    "fsdp-text-rank-fewer-packs": (2, "vl", [SMALL_PACKS], {"text_apart": True}),
    "fsdp-frozen-tower": (2, "vl", [FROZEN], {"text_apart": True}),
    "fsdp-one-rank-runs-out-forward": (2, "vl", [], {"text_apart": True, "out_of_memory": "forward"}),
    "fsdp-one-rank-runs-out-backward": (2, "vl", [], {"text_apart": True, "out_of_memory": "backward"}),
    "fsdp-runs-out-with-a-prompt-held": (2, "vl", [SMALL_PACKS], {"out_of_memory": "backward", "only_once": True}),
    "fsdp-qwen3-vl": (2, "qwen3_vl", [SMALL_PACKS], {"text_apart": True}),
    "fsdp-smolvlm": (2, "idefics3", [SMALL_PACKS], {"text_apart": True}),
    "fsdp-gemma4": (2, "gemma4", [SMALL_PACKS, "train.recompute=full"], {"text_apart": True}),
    "fsdp-frozen-onevision": (2, "llava_onevision", [FROZEN], {"text_apart": True}),
    "fsdp-checked-as-it-loads": (2, "mistral3", [], {"text_apart": True}),
    "fsdp-qwen3.5": (2, "qwen3_5", [SMALL_PACKS], {"text_apart": True}),
    "fsdp-qwen3.5-moe": (2, "qwen3_5_moe", [SMALL_PACKS, "train.recompute=full"], {"text_apart": True}),
    "fsdp-qwen3-vl-moe": (2, "qwen3_vl_moe", [SMALL_PACKS], {"text_apart": True}),
    "fsdp-qwen3-moe": (2, "qwen3_moe", ["train.max_tokens_per_pack=45"], {}),
    "tp-sp-qwen3-vl": (2, "qwen3_vl", [*megatron(tensor=2, sequence=True), "train.recompute=full"], {}),
    "tp-frozen-qwen3-vl": (2, "qwen3_vl", [*megatron(tensor=2), FROZEN, SMALL_PACKS], {}),
    "pp-qwen3-vl": (2, "qwen3_vl", [*megatron(pipeline=2), SMALL_PACKS], {}),
    "cp-qwen3-vl": (2, "qwen3_vl", [*megatron(context=2), SMALL_PACKS], {}),
    "tp-pp-sp-qwen3-vl": (4, "qwen3_vl", [*megatron(tensor=2, pipeline=2, sequence=True), SMALL_PACKS], {}),
    "megatron-1": (1, "vl", [*megatron(), SMALL_PACKS], {}),
    "tp": (2, "vl", megatron(tensor=2), {}),
    "tp-sp": (2, "untied", [*megatron(tensor=2, sequence=True), SMALL_PACKS, "train.recompute=full"], {}),
    "tp-frozen-tower": (2, "vl", [*megatron(tensor=2), FROZEN], {}),
    "tp-sp-qwen3": (2, "qwen3", megatron(tensor=2, sequence=True), {}),
    "pp": (2, "vl", [*megatron(pipeline=2), SMALL_PACKS], {}),
    "pp-untied": (2, "untied", [*megatron(pipeline=2), "train.recompute=full"], {}),
    "pp-qwen2": (2, "qwen2", megatron(pipeline=2), {}),
    "cp": (2, "vl", [*megatron(context=2), SMALL_PACKS, "train.recompute=selective"], {}),
    "dp-text-rank-fewer-packs": (2, "vl", [*megatron(), SMALL_PACKS], {"text_apart": True}),
    "dp-4-one-rank-idle": (4, "vl", megatron(), {}),
    "tp-cp-sp": (4, "vl", [*megatron(tensor=2, context=2, sequence=True), SMALL_PACKS], {}),
    "pp-dp": (4, "vl", [*megatron(pipeline=2), SMALL_PACKS], {"text_apart": True}),
    "tp-pp-sp": (4, "vl", [*megatron(tensor=2, pipeline=2, sequence=True), SMALL_PACKS], {}),
}
# Adam's epsilon is large, or rounding noise in a gradient that should be zero would become a full-sized step.
ADAM = ["train.adam_eps=1e-4", "train.weight_decay=0.1", "train.max_grad_norm=0.5"]
BF16 = "model.dtype=bfloat16"
SAVED = {"fsdp": [], "fsdp-bf16": [BF16], "megatron": megatron(tensor=2), "megatron-bf16": [*megatron(), BF16]}
RESUMED = {
    "fsdp-on-1": (1, "fsdp", []),
    "fsdp-on-4": (4, "fsdp", []),
    "megatron-on-1": (1, "megatron", megatron()),
    "megatron-on-4": (4, "megatron", megatron(pipeline=2)),
}
TRAINED = {
    "fsdp": ([], {"rate": 1e-3, "seeds": [0, 1]}),
    "megatron": (megatron(tensor=2), {"rate": 1e-3, "seeds": [0, 1]}),
    "megatron-decay-all": ([*megatron(), "train.decay_norms_and_biases=true"], {"rate": 1e-3, "seeds": [0, 1]}),
    "fsdp-lora": (["model.lora={rank: 4}"], {"rate": 1e-3, "seeds": [0, 1]}),
}
CLIP_MODELS = ["qwen3_vl", "smolvlm"]
TINY_STEPS = {"fsdp": [], "fsdp-compensated": ["train.master_weights=compensated"], "megatron": megatron(tensor=2)}


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    models = {"vl": tiny_model("qwen2_5_vl"), "untied": tiny_model("qwen2_5_vl", tied=False)}
    vl = models["vl"]
    cases = {2: {}, 1: {}, 4: {}}
    for name, (ranks, model, overrides, options) in PARITY.items():
        cases[ranks][name] = "parity", models.get(model) or tiny_model(model), overrides, options
    cases[1]["prompt-passes"] = "prompt_passes", vl, [*megatron(), "train.max_tokens_per_pack=1"], {}
    for name, overrides in SAVED.items():
        cases[2][f"saved-{name}"] = "save", vl, ADAM + overrides, {}
        cases[2][f"{name}-on-2"] = "resume", folder / f"saved-{name}" / "model", ADAM + overrides, {}
    for name, (ranks, saved, overrides) in RESUMED.items():
        cases[ranks][name] = "resume", folder / f"saved-{saved}" / "model", ADAM + overrides, {}
    for name, (overrides, options) in TRAINED.items():
        cases[2][f"trained-{name}"] = "train", vl, ADAM + overrides, options
    for name in CLIP_MODELS:
        cases[2][f"clips-{name}"] = "train_on_clips", tiny_model(name), ADAM, {}
    for name, overrides in TINY_STEPS.items():
        cases[2][f"tiny-steps-{name}"] = "train", vl, [BF16, *overrides], {"rate": 1e-6, "seeds": [0] * 12}
    for name, overrides in {"fsdp": [], "megatron": megatron()}.items():
        cases[2][f"non-finite-{name}"] = "non_finite", vl, overrides, {}
    cases[2]["lora-bytes"] = "weight_bytes", vl, [BF16, "model.lora={rank: 4}"], {}
    cases[2]["threads"] = "polling_threads", vl, [], {}
    return run_ranks(folder, cases)


@pytest.fixture(scope="module")
def slow_results(tiny_vl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow-ranks")
    wide = write_model(folder / "wide", "qwen2", intermediate_size=4096, num_hidden_layers=16)
    cases = {2: {}, 4: {}}
    cases[2]["fsdp-compiled"] = "parity", tiny_vl, ["train.compile=true", SMALL_PACKS], {"text_apart": True}
    for name, overrides in {"fsdp": [], "megatron": megatron()}.items():
        for ranks in (2, 4):
            cases[ranks][f"memory-{name}-{ranks}"] = "save_memory", wide, overrides, {}
    # A fixed threshold makes malloc hand large blocks back, so that the peak measures what was in use.
    return run_ranks(folder, cases, MALLOC_MMAP_THRESHOLD_="1000000")


def run_ranks(folder, cases, **variables):
    """Run all the cases, and return a function that gives one's result by its name."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, "-m", "tests.support.ranks", folder]
    logs = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True).stderr[-4000:]

    def result(name):
        assert (folder / f"{name}.json").exists(), logs
        return json.loads((folder / f"{name}.json").read_text())

    result.folder = folder
    return result


def assert_parity(errors):
    assert max(errors["logprobs"], errors["gradients"], errors["norm"]) < 1e-4, errors
    assert errors["frozen_tensors_that_moved"] == 0


@pytest.mark.parametrize("name", PARITY)
def test_logprobs_and_each_gradient_match_transformers(results, name):
    assert_parity(results(name))


@pytest.mark.slow
def test_compiled_layers_match_transformers_under_fsdp(slow_results):
    assert_parity(slow_results("fsdp-compiled"))


def test_megatron_does_not_repeat_the_prompt_in_each_piece_of_a_long_group(results):
    passes = results("prompt-passes")
    assert passes["scoring"] == [True, False, False, False, False]
    assert passes["update"] == [True, False, False, False, True]


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_on_another_rank_count_or_layout_continues_the_run(results, name):
    assert results(name)["error"] < 1e-3


@pytest.mark.parametrize("name", SAVED)
def test_resuming_in_the_same_layout_is_exact(results, name):
    assert results(f"{name}-on-2")["error"] == 0


@pytest.mark.parametrize("name", TRAINED)
def test_clipping_decay_and_lora_match_one_process(results, tiny_vl, name):
    results(f"trained-{name}")
    overrides, options = TRAINED[name]
    alone = make_backend(
        tiny_vl, *ADAM, *(o for o in overrides if not o.startswith(("train.backend", "train.parallel")))
    )
    take_steps(alone, tiny_vl, **options)
    torch.testing.assert_close(read_weights(results.folder / f"trained-{name}"), weights_of(alone), atol=5e-6, rtol=0)


@pytest.mark.parametrize("name", CLIP_MODELS)
def test_a_step_with_clips_on_one_rank_only_matches_one_process(results, tiny_model, name):
    results(f"clips-{name}")
    alone = make_backend(tiny_model(name), *ADAM)
    alone.forward_backward(text_and_clips(tiny_model(name)), on_policy_loss(alone))
    alone.step(1e-3)
    torch.testing.assert_close(read_weights(results.folder / f"clips-{name}"), weights_of(alone), atol=5e-6, rtol=0)


@pytest.mark.parametrize("name", TINY_STEPS)
def test_bfloat16_keeps_updates_of_a_millionth(results, tiny_vl, name):
    results(f"tiny-steps-{name}")
    key = "model.language_model.layers.0.mlp.up_proj.weight"
    before = weights_of(make_backend(tiny_vl, BF16))[key]
    moved = read_weights(results.folder / f"tiny-steps-{name}")[key] != before
    # Here bfloat16's spacing is 1.5e-5: one step of 1e-6 rounds away, and twelve in one direction do not.
    assert moved[(before.abs() > 2**-9) & (before.abs() < 2**-8)].float().mean() > 0.9


def test_closed_megatron_backends_leave_no_threads_that_poll(results):
    # Each of the twenty backends before this case made twenty process groups. Megatron keeps two of the last one's.
    assert 1 <= results("threads")["count"] <= 3


def test_loras_frozen_base_is_sharded_in_bfloat16(results, tiny_vl):
    sizes = results("lora-bytes")
    float32_base_bytes = sum(weight.nbytes for weight in read_weights(tiny_vl).values())
    assert sizes["moved"]
    assert sizes["held"] < 0.75 * float32_base_bytes / 2
    assert sizes["held"] == pytest.approx(sizes["predicted"], rel=0.01)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_one_ranks_infinite_gradient_stops_the_update_on_all(results, backend):
    assert results(f"non-finite-{backend}") == {"skipped": True, "unchanged": True, "finite": True}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_saving_takes_about_one_copy_of_the_state_over_all_ranks(slow_results, backend, ranks):
    assert slow_results(f"memory-{backend}-{ranks}")["copies"] < 1.25
