"""The branches that a GPU takes, run on a CPU with real values, against float32.

Those are bfloat16, CUDA's attention calls (through stand-ins), the padded shapes of CUDA graphs, and compilation. This
checks vlrl's side of each call and its arithmetic. It is not a run on a GPU.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.support.backends import make_backend, make_work, on_policy_loss, plain_pass, prompt_format_of
from tests.support.compiler import graphs_without_code_generation
from tests.support.cuda_kernels import cuda_kernels_on_a_cpu
from tests.support.embedded import RehearsingGraphs, make_engine
from tests.support.engines import converse, mean_gap
from tests.support.parity import (
    RULES,
    assert_parity,
    assert_token_step_matches_dense_attention,
    dense_attention,
    least_bfloat16_similarity,
    random_segments,
)
from tests.support.tiny import Plain, mixed_prompts
from vlrl.models.attention import AttentionPlan, attend
from vlrl.models.layers import LayerRunner

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "idefics3", "qwen3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "internvl"]
CASES = [(family, False) for family in FAMILIES]
CASES += [pytest.param(family, True, marks=pytest.mark.slow) for family in ("qwen3_5_moe", "gemma4")]


@pytest.fixture
def kernel_calls():
    with cuda_kernels_on_a_cpu() as calls:
        yield calls


@pytest.mark.parametrize(
    ("dtype", "head_size", "kernel"),
    [(torch.bfloat16, 16, "flash"), (torch.bfloat16, 264, "efficient"), (torch.float32, 16, "efficient")],
)
@pytest.mark.parametrize("rule", ["plain", "window that cuts images"])
def test_each_kernel_gives_a_dense_masks_outputs_and_gradients(kernel_calls, rule, dtype, head_size, kernel):
    torch.manual_seed(0)
    segments, tokens = random_segments(np.random.default_rng(1))
    heads = [torch.randn(tokens, count, head_size, dtype=dtype, requires_grad=True) for count in (4, 2, 2)]
    output = attend(*heads, AttentionPlan.prefixed(segments, torch.device("cpu")), RULES[rule]).float()
    expected = dense_attention(*(tensor.float() for tensor in heads), segments, RULES[rule])
    mix = torch.randn_like(output)
    results = (output, *torch.autograd.grad(output, heads, mix))
    expected_results = (expected, *torch.autograd.grad(expected, heads, mix))
    tolerance = 1e-5 if dtype == torch.float32 else 0.01
    for result, expected_result in zip(results, expected_results, strict=True):
        assert (result - expected_result).float().norm() < tolerance * expected_result.float().norm()
    assert kernel_calls[f"{kernel} backward"]


@pytest.mark.parametrize("window", [None, 20, 45])
@pytest.mark.parametrize(("head_size", "kernel"), [(16, "flash"), (264, "efficient")])
def test_each_kernel_gives_a_token_step_what_dense_attention_does(kernel_calls, head_size, kernel, window):
    assert_token_step_matches_dense_attention("cpu", torch.bfloat16, head_size, window, prompt_tokens=41)
    assert list(kernel_calls) == [f"{kernel} forward"]


def test_float32_on_cudas_kernel_equals_transformers_under_windows_and_whole_images(tiny_model, kernel_calls):
    assert_parity(tiny_model("gemma4"), "train.max_tokens_per_pack=70")
    assert kernel_calls["efficient backward"]


@pytest.mark.parametrize(("family", "compiles"), CASES)
def test_an_update_stays_near_transformers_in_float32(tiny_model, kernel_calls, family, compiles):
    """The packs are small enough that one group holds its prompt."""
    folder = tiny_model(family)
    work = make_work(folder, tools=True)
    expected_logprobs, expected_gradients = plain_pass(folder, work)
    options = ["model.dtype=bfloat16", f"train.compile={compiles}", "train.max_tokens_per_pack=70"]
    backend = make_backend(folder, *options)
    loss = on_policy_loss(backend)
    gaps = []

    def loss_noting_gaps(scores, trajectories):
        expected = np.concatenate([expected_logprobs[trajectory.key] for trajectory in trajectories])
        gaps.extend(np.abs(scores.logprobs.detach().numpy() - expected))
        return loss(scores, trajectories)

    with graphs_without_code_generation() if compiles else nullcontext():
        backend.forward_backward(work, loss_noting_gaps)
    gradients = backend._optimizer.gradients()
    flat = torch.cat([gradients[name].flatten() for name in expected_gradients])
    expected_flat = torch.cat([gradient.flatten() for gradient in expected_gradients.values()])
    assert np.mean(gaps) < 0.05
    assert torch.cosine_similarity(flat, expected_flat, 0) > least_bfloat16_similarity(family)
    assert kernel_calls["flash backward"]


@pytest.mark.parametrize(("family", "compiles"), CASES)
def test_episodes_stay_near_transformers_in_float32(tiny_model, kernel_calls, family, compiles):
    folder = tiny_model(family)
    described = prompt_format_of(folder)
    engine = make_engine(folder, dtype="bfloat16", runner=LayerRunner(compile=compiles))
    engine._stop_ids = frozenset(range(64))
    engine._decoder.pads = True
    engine._decoder.graphs = RehearsingGraphs()
    with graphs_without_code_generation() if compiles else nullcontext():
        groups = converse(engine, described, mixed_prompts(described), tokens=5)
    assert mean_gap(Plain(folder), groups) < 0.05
    assert kernel_calls["flash forward"]
