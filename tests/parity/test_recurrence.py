"""Gated DeltaNet with the prompt run once. test_packed_pass.py holds whole models against transformers."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.backends import make_backend, make_work
from tests.support.parity import assert_parity, random_segments
from tests.support.tiny import Plain
from vlrl.models import recurrence
from vlrl.models.fla_kernels import uses_fla
from vlrl.models.recurrence import Carry, recur, recur_once
from vlrl.models.recurrence_plan import RecurrencePlan

IN_TRITONS_INTERPRETER = pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="make test-fla runs it")
FAULTS = {
    "state dropped": lambda tails, states: (tails, 0 * states),
    "tail dropped": lambda tails, states: (0 * tails, states),
    "state detached": lambda tails, states: (tails, states.detach()),
    "tail detached": lambda tails, states: (tails.detach(), states),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_comparison_with_transformers_catches_a_faulty_fork(tiny_model, monkeypatch, fault):
    fork = recurrence.fork
    monkeypatch.setattr(recurrence, "fork", lambda *given: Carry(*FAULTS[fault](*fork(*given))))
    with pytest.raises(AssertionError):
        assert_parity(tiny_model("qwen3_5"))


def test_a_group_runs_its_prompt_through_the_recurrence_once(tiny_model, monkeypatch):
    folder = tiny_model("qwen3_5")
    rule = recurrence._delta_rule
    seen = []
    monkeypatch.setattr(recurrence, "_delta_rule", lambda query, *rest: seen.append(len(query)) or rule(query, *rest))
    backend = make_backend(folder)
    work = make_work(folder)
    backend.logprobs(work)
    tokens = sum(group.token_count - len(group.trajectories) for group in work)
    assert sum(seen) == tokens * len(backend.family.recurrent_layers)


def as_it_is(function):
    return function


def mixer_inputs(mixer, hidden):
    log_decay = -mixer.A_log.float().exp() * torch.nn.functional.softplus(mixer.in_proj_a(hidden) + mixer.dt_bias)
    return mixer.in_proj_qkv(hidden), log_decay, mixer.in_proj_b(hidden).sigmoid()


def mixer_output(mixer, hidden, recalled):
    gate = mixer.in_proj_z(hidden).view_as(recalled)
    return mixer.out_proj(mixer.norm(recalled, gate).flatten(1))


def packed_output(mixer, hidden, segments):
    recalled, _ = recur(mixer, *mixer_inputs(mixer, hidden), RecurrencePlan(segments, hidden.device), as_it_is)
    return mixer_output(mixer, hidden, recalled)


def stepped_output(mixer, hidden, carry, commits):
    flag = torch.tensor(commits, device=hidden.device)
    recalled = recur_once(mixer, *mixer_inputs(mixer, hidden), carry, flag, as_it_is)
    return mixer_output(mixer, hidden, recalled)


@pytest.mark.parametrize("seed", range(4))
def test_packs_of_any_lengths_match_transformers_layer_on_whole_sequences(tiny_model, seed):
    """Segments here are up to several chunks long."""
    mixer = Plain(tiny_model("qwen3_5_text")).model.model.layers[0].linear_attn
    segments, tokens = random_segments(np.random.default_rng(seed))
    torch.manual_seed(seed)
    hidden = torch.randn(tokens, 128, requires_grad=True)
    whole = [mixer(hidden[None, [*s.prefix, *s.tokens]])[0, len(s.prefix) :] for s in segments]
    found = packed_output(mixer, hidden, segments)
    expected = torch.cat(whole)
    mix = torch.randn(tokens, 128)
    results = [(output, *torch.autograd.grad(output, hidden, mix)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_flash_linear_attention_matches_the_torch_path(tiny_model, monkeypatch):
    pytest.importorskip("fla")
    mixer = Plain(tiny_model("qwen3_5_text")).model.model.layers[0].linear_attn.to("cuda", torch.bfloat16)
    segments, tokens = random_segments(np.random.default_rng(0))
    hidden, mix = torch.randn(2, tokens, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    results = []
    for with_fla in (True, False):
        monkeypatch.setattr(recurrence, "uses_fla", lambda *_, answer=with_fla: answer)
        results.append((output := packed_output(mixer, hidden, segments), *torch.autograd.grad(output, hidden, mix)))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).float().norm() < 0.03 * expected.float().norm()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=IN_TRITONS_INTERPRETER), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@torch.inference_mode()
def test_flash_linear_attentions_token_steps_match_transformers(tiny_model, monkeypatch, device):
    if device == "cuda":
        pytest.importorskip("fla")
    monkeypatch.setattr(recurrence, "uses_fla", lambda *_: True)
    mixer = Plain(tiny_model("qwen3_5_text")).model.model.layers[0].linear_attn
    torch.manual_seed(0)
    hidden = torch.randn(2, 5, 128)
    expected = mixer(hidden)

    mixer.to(device)
    tails = torch.zeros(2, mixer.conv_kernel_size - 1, mixer.conv_dim, device=device)
    states = torch.zeros(2, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim, device=device)
    carry = Carry(tails, states)
    outputs = []
    for token in hidden.to(device).unbind(1):
        stepped_output(mixer, token, carry, commits=False)  # The trial run of a CUDA graph must leave no trace.
        outputs.append(stepped_output(mixer, token, carry, commits=True))
    torch.testing.assert_close(torch.stack(outputs, 1).cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("fla", "capability", "triton", "expected"),
    [
        ("0.6.1", (9, 0), "3.7.0", False),
        ("0.6.1", (9, 0), "3.7.1", True),
        ("0.6.1", (8, 0), "3.6.0", True),
        ("0.6.0", (8, 0), "3.6.0", False),
    ],
)
def test_the_fused_kernels_are_left_out_where_they_would_raise(monkeypatch, fla, capability, triton, expected):
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__="installed", __version__=fla))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert uses_fla.__wrapped__("cuda", torch.bfloat16) == expected
