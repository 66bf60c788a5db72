"""The CUDA paths (`pytest -m gpu`), and compilation, which `make test-slow` also checks on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.backends import GRADIENT_PROBE, make_backend, make_work, on_policy_loss, plain_pass, prompt_format_of
from tests.support.embedded import generate, make_engine, tokens_of
from tests.support.parity import (
    RULES,
    assert_parity,
    assert_token_step_matches_dense_attention,
    dense_attention,
    least_bfloat16_similarity,
    random_segments,
)
from tests.support.tiny import make_prompt, mixed_prompts, noise_image, random_groups
from vlrl.engines.embedded.sampling import Stages, row_settings, sample
from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.layers import LayerRunner
from vlrl.training.work import Trajectory, Work
from vlrl.types import Sampling

DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
BF16 = "model.dtype=bfloat16"


def as_work(groups):
    return [
        Work(g.prompt, tuple(Trajectory((g.slot, i), c, 1.0, 0.1) for i, c in enumerate(g.completions))) for g in groups
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_size"), [(torch.bfloat16, 64), (torch.bfloat16, 512), (torch.float32, 64)])
@pytest.mark.parametrize(("seed", "rule"), list(enumerate(RULES)))
def test_the_flash_call_matches_dense_attention(seed, rule, dtype, head_size):
    """Masks, wide heads and float32 take the memory-efficient kernel."""
    torch.manual_seed(seed)
    segments, tokens = random_segments(np.random.default_rng(seed))
    heads = [torch.randn(tokens, n, head_size, device="cuda", dtype=dtype, requires_grad=True) for n in (4, 2, 2)]
    output = attend(*heads, AttentionPlan.prefixed(segments, torch.device("cuda")), RULES[rule]).float()
    expected = dense_attention(*(part.float() for part in heads), segments, RULES[rule])
    mix = torch.randn_like(output)
    for got, want in zip(*((out, *torch.autograd.grad(out, heads, mix)) for out in (output, expected)), strict=True):
        assert (got - want).float().norm() < 0.02 * want.float().norm() + 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize("head_size", [128, 512])
def test_a_token_step_over_long_keys_matches_dense_attention(head_size, window):
    """With so few sequences, the flash kernel splits their keys."""
    assert_token_step_matches_dense_attention("cuda", torch.bfloat16, head_size, window, prompt_tokens=3000)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "qwen3", "qwen3_5", "qwen3_5_moe", "gemma4"])
def test_bfloat16_on_the_flash_path_stays_near_transformers(tiny_model, family):
    folder = tiny_model(family)
    backend = make_backend(folder, BF16, *GRADIENT_PROBE, device="cuda")
    work = make_work(folder)
    logprobs, gradients = plain_pass(folder, work)
    found = backend.logprobs(work)
    assert np.mean([np.abs(found[key][0] - logprobs[key]).mean() for key in logprobs]) < 0.05
    backend.forward_backward(work, on_policy_loss(backend))
    flat = torch.cat([backend._optimizer.gradients()[name].flatten().cpu() for name in gradients])
    assert torch.cosine_similarity(
        flat, torch.cat([g.flatten() for g in gradients.values()]), 0
    ) > least_bfloat16_similarity(family)


@pytest.mark.parametrize("device", DEVICES)
def test_compiling_changes_no_result_and_new_shapes_compile_nothing(tiny_vl, device):
    from torch._dynamo.utils import counters

    assert_parity(tiny_vl, "train.compile=true", device=device)
    dtype = "bfloat16" if device == "cuda" else "float32"
    backend = make_backend(tiny_vl, "train.compile=true", f"model.dtype={dtype}", device=device)
    compiled = []
    for seed in range(5):
        sizes = np.random.default_rng(seed).integers(60, 300, (1 + seed % 3, 2))
        prompts = [
            make_prompt(prompt_format_of(tiny_vl), "<image>" + "?" * size[0], [noise_image(0, size)]) for size in sizes
        ]
        work = as_work(random_groups(prompts, seed, lengths=(3 + 11 * seed, 40 - seed)))
        backend.logprobs(work)
        backend.forward_backward(work, on_policy_loss(backend))
        compiled.append(counters["stats"]["unique_graphs"])
    assert 0 < compiled[0] == compiled[-1]


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_decoding_gives_the_trainers_logprobs(tiny_vl, device):
    """On a GPU this runs under CUDA graphs, which the second rollout replays."""
    dtype, tolerance = ("bfloat16", 0.05) if device == "cuda" else ("float32", 1e-4)
    engine = make_engine(tiny_vl, device, dtype, LayerRunner(compile=True))
    prompts = mixed_prompts(prompt_format_of(tiny_vl))
    groups = generate(engine, prompts)
    assert tokens_of(generate(engine, prompts)) == tokens_of(groups)
    assert device == "cpu" or engine._decoder.graphs.captured
    backend = make_backend(tiny_vl, f"model.dtype={dtype}", "rollout.temperature=1", device=device)
    found = backend.logprobs(as_work(groups))
    gaps = [np.abs(logprobs[1] - groups[slot].completions[i].logprobs).mean() for (slot, i), logprobs in found.items()]
    assert np.mean(gaps) < tolerance


@pytest.mark.gpu
def test_compiled_sampling_takes_a_real_vocabulary():
    logits = 4 * torch.randn(64, 151_936, device="cuda").bfloat16()
    barred = torch.arange(151_936, device="cuda") >= 151_665
    with_top_k = Sampling(completions_per_prompt=1, max_completion_tokens=1, temperature=0.99, top_k=100, top_p=0.99)
    samplings = [with_top_k, replace(with_top_k, top_k=None, top_p=0.8)] * 32
    settings = torch.tensor(list(map(row_settings, samplings, torch.rand(64).tolist())), device="cuda").T
    plain, fused = (sample(logits, settings, barred, Stages.of(samplings), LayerRunner(compile=on))[0] for on in (0, 1))
    assert (plain == fused).float().mean() > 0.95
