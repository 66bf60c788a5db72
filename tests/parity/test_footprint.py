"""The model of memory against real allocations, and what happens when memory runs out all the same."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch

from tests.support.backends import (
    GRADIENT_PROBE,
    make_backend,
    make_work,
    on_policy_loss,
    plain_pass,
    probed_gradients,
    prompt_format_of,
    weights_of,
    worst_gradient_error,
)
from tests.support.memory import run_out_of_memory
from tests.support.ranks import take_steps
from tests.support.tiny import make_prompt, noise_image, random_groups
from vlrl.errors import RunError
from vlrl.models import head
from vlrl.system import device_memory as memory
from vlrl.training.work import Trajectory, Work

BF16 = "model.dtype=bfloat16"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Deep, and with an MLP several times as wide as the model, like the published ones.
PROPORTIONS = {"num_hidden_layers": 6, "intermediate_size": 512}


def peak_bytes_of(job, device="cpu"):
    """The most that torch's allocator held during the job, beyond what it held before."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        job()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.nbytes())
    return max(itertools.accumulate(size for _, size in events))


def work_of(folder, groups, text_tokens, completions, completion_tokens):
    described = prompt_format_of(folder)
    images = [noise_image(0, (224, 224))] if described.pixels else []
    prompts = [make_prompt(described, "<image>" * len(images) + "?" * text_tokens, images)] * groups
    return [
        Work(group.prompt, tuple(Trajectory((group.slot, i), c, 1.0, 0.1) for i, c in enumerate(group.completions)))
        for group in random_groups(prompts, lengths=[completion_tokens] * completions)
    ]


def update(backend, work):
    backend.forward_backward(work, on_policy_loss(backend))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "overrides", "lengths"),
    [
        ("qwen2_5_vl", "", (40, 4, 150)),
        ("qwen2_5_vl", "", (300, 16, 8)),
        ("qwen2_5_vl", "train.recompute=selective", (300, 16, 8)),
        ("qwen2_5_vl", "train.recompute=full", (40, 4, 300)),
        ("qwen2_5_vl", "model.freeze_vision=true model.lora.rank=8", (40, 4, 150)),
        ("qwen2_5_vl", "train.backend=megatron", (40, 4, 150)),
        ("qwen3", "", (40, 4, 150)),
        ("qwen3_5", "", (40, 4, 150)),
        ("qwen3_5", "train.recompute=selective", (40, 4, 150)),
        ("qwen3_5_moe", "", (40, 4, 150)),
        ("qwen3_vl_moe", "", (40, 4, 150)),
        ("qwen3_vl", BF16, (40, 4, 60)),
        pytest.param("qwen2_5_vl", "train.compile=true", (40, 4, 150), marks=pytest.mark.slow),
    ],
)
def test_an_updates_peak_is_predicted(tiny_model, family, overrides, lengths, device, monkeypatch):
    monkeypatch.setitem(head.CHUNK_CELLS, device, 1 << 14)  # as small a share of the peak as in a real pack
    folder = tiny_model(family, **PROPORTIONS)
    options = [*overrides.split(), *[BF16] * (device == "cuda")]
    backend = make_backend(folder, *options, device=device)
    work = work_of(folder, 1, *lengths)
    try:
        update(backend, work)  # so that the gradients are in place
        measured = peak_bytes_of(lambda: update(backend, work), device)
    finally:
        getattr(backend, "close", lambda: None)()
    footprint = backend.footprint
    piece = work[0].size
    predicted = footprint.activation_bytes(piece, True) + footprint.workspace_bytes(True, piece.tokens)
    assert 0.9 < predicted / measured < 1.25


@pytest.mark.parametrize(("recompute", "most_ratio"), [("none", 1.25), ("full", 1.5)])
def test_the_peak_with_a_held_prompt_is_predicted(tiny_model, recompute, most_ratio, monkeypatch):
    """The model recomputes a layer for the prompt and a piece at once. They really take turns, so it errs upwards."""
    monkeypatch.setitem(head.CHUNK_CELLS, "cpu", 1 << 14)
    folder = tiny_model("qwen3", **PROPORTIONS)
    work = work_of(folder, 1, 400, 8, 100)
    prompt_tokens = len(work[0].prompt.token_ids)
    piece = Work(work[0].prompt, work[0].trajectories[:2]).size
    backend = make_backend(folder, f"train.recompute={recompute}", f"train.max_tokens_per_pack={piece.tokens}")
    update(backend, work)
    measured = peak_bytes_of(lambda: update(backend, work))
    footprint = backend.footprint
    predicted = footprint.activation_bytes(piece, True) + footprint.workspace_bytes(True, piece.tokens)
    predicted += footprint.held_prompt_bytes(prompt_tokens, True)
    assert 0.9 < predicted / measured < most_ratio


@pytest.mark.parametrize("learning", [False, True])
def test_the_peak_of_a_wide_vocabulary_is_predicted(tiny_model, learning):
    folder = tiny_model("qwen3", vocab_size=30_000)
    backend = make_backend(folder)
    work = work_of(folder, 1, 10, 2, 50)
    update(backend, work)
    measured = peak_bytes_of(lambda: update(backend, work) if learning else backend.logprobs(work))
    footprint = backend.footprint
    piece = work[0].size
    predicted = footprint.activation_bytes(piece, learning) + footprint.workspace_bytes(
        learning, piece.completion_tokens
    )
    assert 0.9 < predicted / measured < 1.25


@pytest.mark.parametrize(
    "overrides", ["", BF16, f"{BF16} train.master_weights=compensated", f"{BF16} model.lora.rank=8"]
)
def test_weights_gradients_and_optimizer_state_are_predicted(tiny_vl, overrides):
    backend = make_backend(tiny_vl, *overrides.split())
    compensated = "compensated" in overrides
    update(backend, make_work(tiny_vl))
    held = [backend._weight_tensors(), backend._optimizer.gradients().values(), backend._optimizer_tensors()]
    model = backend.footprint
    predicted = [model.weight_bytes(compensated), model.gradient_bytes(), model.optimizer_bytes(compensated)]
    assert [sum(tensor.nbytes for tensor in part) for part in held] == predicted


@pytest.mark.parametrize("lengths", [(40, 4, 100), (300, 16, 8)])
def test_automatic_packs_use_the_free_memory_and_stay_within_it(tiny_model, monkeypatch, lengths):
    monkeypatch.setitem(head.CHUNK_CELLS, "cpu", 1 << 16)
    folder = tiny_model("qwen2_5_vl", **PROPORTIONS)
    free = 150 << 20
    work = work_of(folder, 4, *lengths)
    tokens = make_backend(folder).tokens_that_fit(work, free)
    backend = make_backend(folder, f"train.max_tokens_per_pack={tokens}")
    assert 0.4 * free < peak_bytes_of(lambda: update(backend, work)) < free


@pytest.mark.parametrize("backend_name", ["torch", "megatron"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_pack_that_runs_out_of_memory_is_split_and_the_gradient_is_whole(tiny_vl, backend_name, when, caplog):
    backend = make_backend(tiny_vl, *GRADIENT_PROBE, f"train.backend={backend_name}")
    work = make_work(tiny_vl)
    logprobs, expected = plain_pass(tiny_vl, work)
    failures = run_out_of_memory(backend, when, above_tokens=110)
    found = backend.logprobs(work)
    gradients, _ = probed_gradients(backend, work)
    failed = len(failures)
    update(backend, work)
    getattr(backend, "close", lambda: None)()
    assert max(np.abs(found[key][0] - logprobs[key]).max() for key in logprobs) < 1e-4
    assert worst_gradient_error(gradients, expected) < 1e-4
    assert 0 < failed == len(failures), "the size that fits should be remembered"
    assert "a pack ran out of memory" in caplog.text


def test_a_prompt_is_repeated_if_there_is_no_memory_to_hold_it(tiny_vl, caplog):
    backend = make_backend(tiny_vl, *GRADIENT_PROBE, "train.max_tokens_per_pack=1")
    work = make_work(tiny_vl)
    run_out_of_memory(backend, "backward", above_tokens=0, times=1)
    gradients, _ = probed_gradients(backend, work)
    assert worst_gradient_error(gradients, plain_pass(tiny_vl, work)[1]) < 1e-4
    assert "a long prompt repeated for each completion" in caplog.text


def test_a_sequence_that_cannot_fit_ends_the_run_with_advice(tiny_vl):
    backend = make_backend(tiny_vl)
    run_out_of_memory(backend, "forward", above_tokens=5)
    with pytest.raises(RunError, match=r"one sequence in each pack; vlrl plan"):
        update(backend, make_work(tiny_vl))


@pytest.mark.parametrize("overrides", ["", BF16, f"{BF16} model.lora.rank=4"])
def test_a_backend_that_is_dropped_is_freed(tiny_vl, overrides):
    backend = make_backend(tiny_vl, *overrides.split())
    take_steps(backend, tiny_vl, [0])
    tensors = [weakref.ref(tensor) for tensor in (*backend.network.parameters(), *backend._optimizer_tensors())]
    del backend
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors)


@pytest.mark.parametrize("overrides", ["", f"{BF16} train.master_weights=compensated"])
def test_the_optimizers_buckets_change_no_weight(tiny_vl, monkeypatch, overrides):
    found = []
    for bucket_weights in (1 << 26, 4096):
        monkeypatch.setattr("vlrl.training.optimizer.BUCKET_WEIGHTS", bucket_weights)
        backend = make_backend(tiny_vl, "train.weight_decay=0.1", *overrides.split())
        take_steps(backend, tiny_vl, [0, 1])
        found.append(weights_of(backend))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_parking_wastes_less_than_a_block_and_keeps_every_byte(monkeypatch, device):
    monkeypatch.setattr(memory, "PARKING_BLOCK_BYTES", 4096)
    # Each just past a power of two, to which torch rounds pinned memory up.
    tensors = [
        torch.randn(size, device=device).to(dtype) for size in (33, 1025, 4097) for dtype in (torch.half, torch.float)
    ]
    tensors.append(tensors[-1][7:])
    expected = [tensor.clone() for tensor in tensors]
    parking = memory.Parking()
    parking.park(tensors)
    assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    blocks = {place.untyped_storage() for _, places in parking._parked for place in places}
    pinned_bytes = sum(1 << (block.nbytes() - 1).bit_length() for block in blocks)
    assert pinned_bytes < sum(tensor.nbytes for tensor in expected[:-1]) + 4096
    parking.restore()
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
