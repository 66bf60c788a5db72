"""Mixtures of experts: their layouts in files, LoRA on them, and their load."""

import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file

from tests.support.backends import (
    TEMPERATURE,
    make_backend,
    make_work,
    on_policy_loss,
    prompt_format_of,
    save_model_files,
    weights_of,
)
from tests.support.commands import read_tensors
from tests.support.ranks import take_steps
from tests.support.tiny import Plain
from vlrl.models.experts import load_metrics
from vlrl.models.tensor_check import check_tensors

FAMILIES = ["qwen3_5_moe", "qwen3_vl_moe", "qwen3_moe"]


def in_layout(weights, layout):
    for name, weight in weights.items():
        if ".experts." not in name or layout == "fused":
            yield name, weight
        elif layout == "transposed":
            yield name, weight.mT
        else:
            kinds = ("gate", "up") if "gate_up" in name else ("down",)
            for number, expert in enumerate(weight):
                for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                    yield f"{name.rpartition('.')[0]}.{number}.{kind}_proj.weight", matrix


def write_source(model, folder, layout):
    """In two shards that cut through the experts, and with a head for multi-token prediction if it is a Qwen3.5."""
    weights = {name: weight.detach() for name, weight in Plain(model).model.named_parameters()}
    tensors = {name: tensor.contiguous().clone() for name, tensor in in_layout(weights, layout)}
    if "qwen3_5" in model.name:
        tensors |= {"mtp.fc.weight": torch.randn(4, 8)}
        tensors |= {f"mtp.layers.0.mlp.experts.{n}.up_proj.weight": torch.randn(4, 8) for n in range(2)}
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return weights, tensors


@pytest.mark.parametrize(
    ("family", "stored", "exported"),
    [
        ("qwen3_5_moe", "fused", "fused"),
        ("qwen3_5_moe", "by expert", "by expert"),
        ("qwen3_moe", "by expert", "by expert"),
        ("qwen3_vl_moe", "transposed", "transposed"),
        ("qwen3_vl_moe", "fused", "transposed"),  # as transformers saves it, which vLLM cannot load
        ("qwen3_5", "fused", "fused"),
    ],
)
def test_a_published_layout_loads_and_is_exported(tiny_model, tmp_path, family, stored, exported):
    source, shape = tmp_path / "source", {"num_experts": 12} if "moe" in family else {}  # 10 sorts before 2 as text
    weights, tensors = write_source(tiny_model(family, **shape), source, stored)
    assert check_tensors(prompt_format_of(source).family, source) == (None, None)
    backend = make_backend(source)
    torch.testing.assert_close(weights_of(backend), weights, atol=0, rtol=0)
    take_steps(backend, source, [0])
    backend.save_weights(tmp_path / "model")
    save_model_files(prompt_format_of(source), tmp_path / "model", "float32")
    expected = dict(in_layout(weights_of(backend), exported)) | {k: v for k, v in tensors.items() if "mtp" in k}
    torch.testing.assert_close(read_tensors(tmp_path / "model"), expected, atol=0, rtol=0)
    torch.testing.assert_close(dict(Plain(tmp_path / "model").model.named_parameters()), weights_of(backend))


@pytest.mark.parametrize("lost", [r"experts\.3\.", r"experts\.3\.up_proj", r"experts\.\d\.gate_proj"])
def test_a_missing_expert_is_refused(tiny_model, tmp_path, lost):
    source = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "source")
    kept = {name: tensor for name, tensor in read_tensors(source).items() if not re.search(lost, name)}
    save_file(kept, source / "model.safetensors")
    assert "mlp.experts." in check_tensors(prompt_format_of(source).family, source).refusal


@pytest.mark.parametrize(
    ("family", "targets"), [*((family, "all-linear") for family in FAMILIES), ("qwen3_vl_moe", "[q_proj,up_proj]")]
)
def test_lora_trains_the_experts_as_peft_and_the_merged_model_compute_them(tiny_model, tmp_path, family, targets):
    source = tiny_model(family)
    work = make_work(tiny_model(family))
    backend = make_backend(source, "model.lora.rank=4", f"model.lora.targets={targets}")
    before = weights_of(backend)
    base = backend.logprobs(work)
    take_steps(backend, source, [0, 1])
    moved = {name for name, weight in weights_of(backend).items() if not weight.equal(before[name])}
    assert any(name.endswith("experts.gate_up_proj") for name in moved)
    assert any(name.endswith("experts.down_proj") for name in moved) == (targets == "all-linear")
    assert not any(name.endswith("mlp.gate.weight") for name in moved), "the router stays"
    backend.save_adapter(tmp_path / "adapter")
    backend.save_weights(tmp_path / "model")
    save_model_files(prompt_format_of(source), tmp_path / "model", "float32")
    adapted = Plain(source)
    found = backend.logprobs(work)
    group = work[1]
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, tmp_path / "adapter")
    key = group.trajectories[0].key
    tokens = group.trajectories[0].completion.token_ids
    for plain in (adapted, Plain(tmp_path / "model")):
        expected = plain.logprobs(group.prompt, tokens, TEMPERATURE, prompt_format_of(source).barred_ids)
        assert found[key][1] == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert np.abs(found[key] - base[key]).max() > 0.01
    assert backend.base_logprobs(work)[key] == pytest.approx(base[key], abs=1e-6)
    resumed = make_backend(source, "model.lora.rank=4", f"model.lora.targets={targets}", adapter=tmp_path / "adapter")
    assert resumed.logprobs(work)[key] == pytest.approx(found[key], abs=1e-6)


def test_the_load_counts_what_transformers_router_chooses(tiny_model):
    folder = tiny_model("qwen3_moe")
    backend = make_backend(folder)
    plain = Plain(folder)
    group = make_work(folder)[0]
    work = [type(group)(group.prompt, group.trajectories[:1])]
    tokens = group.trajectories[0].completion.token_ids
    backend.logprobs(work)
    backend.forward_backward(work, on_policy_loss(backend))
    ids = torch.tensor(np.concatenate([group.prompt.token_ids, tokens[:-1]]))[None]
    by_layer = plain.model(ids, output_router_logits=True).router_logits
    expected = [logits.topk(2).indices.flatten().bincount(minlength=6).tolist() for logits in by_layer]
    assert backend.expert_load().tolist() == expected
    assert not backend.expert_load().any()


def test_the_loads_metrics_add_up_the_ranks():
    by_rank = [np.array([[6, 0, 0, 0], [1, 1, 1, 1]]), np.array([[0, 2, 0, 0], [1, 1, 1, 1]])]
    expected = {"experts/max_load": 3, "experts/mean_max_load": 2, "experts/idle_share": 0.25}
    assert (load_metrics(by_rank), load_metrics([None, None])) == (expected, {})
