"""The packed, prefix-sharing pass against plain transformers, one sequence at a time."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.backends import (
    TEMPERATURE,
    make_backend,
    make_work,
    on_policy_loss,
    prompt_format_of,
    save_model_files,
)
from tests.support.commands import read_tensors
from tests.support.parity import assert_parity
from tests.support.tiny import Plain, as_work, cut_by_transformers, make_prompt, noise_image, random_groups
from vlrl.models import head as head_module
from vlrl.models.files import write_weights
from vlrl.models.head import Head
from vlrl.processing.prompts import PromptFormat
from vlrl.training.work import plan_packs

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "idefics3", "qwen2", "qwen3", "llama"]
FAMILIES += ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe", "qwen3_moe"]
FAMILIES += ["internvl", "gemma3", "gemma4", "glm4v", "qwen2_vl", "llava_onevision", "smolvlm"]


@pytest.mark.parametrize("pack_tokens", [4096, 45, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_match_for_any_pack_size(tiny_model, family, pack_tokens):
    folder = tiny_model(family)
    gradients = assert_parity(folder, f"train.max_tokens_per_pack={pack_tokens}")
    prompt_format = prompt_format_of(folder)
    if prompt_format.pixels:
        tower_gradients = [gradient for name, gradient in gradients.items() if prompt_format.family.is_vision(name)]
        assert any(gradient.norm() > 0 for gradient in tower_gradients)
    if pack_tokens < 4096:
        assert plan_packs(make_work(folder), pack_tokens, holds_prompts=True).long_groups


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_moe"])
def test_recomputation_changes_nothing(tiny_model, family, recompute):
    assert_parity(tiny_model(family), f"train.recompute={recompute}")


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_held_prompt_may_be_recomputed(tiny_model, family, recompute):
    assert_parity(tiny_model(family), f"train.recompute={recompute}", "train.max_tokens_per_pack=45")


def test_an_untied_head_gets_its_own_gradient(tiny_model):
    assert "lm_head.weight" in assert_parity(tiny_model("qwen2_5_vl", tied=False))


def test_recomputation_keeps_fewer_activations(tiny_vl):
    def kept_bytes(recompute):
        backend = make_backend(tiny_vl, f"train.recompute={recompute}")
        sizes = []

        def note_size(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
            backend.forward_backward(make_work(tiny_vl), on_policy_loss(backend))
        return sum(sizes)

    assert kept_bytes("full") < kept_bytes("selective") < kept_bytes("none")


def patch_count(work):
    """How many of Qwen2.5-VL's patches the prompts' images have."""
    sizes = [size for group in work for size in group.prompt.resized_sizes]
    return sum(width * height for width, height in sizes) // 14**2


def test_a_group_runs_its_prompt_and_image_once(tiny_vl):
    backend = make_backend(tiny_vl)
    work = make_work(tiny_vl)
    seen = {}
    model = backend.network.model.model
    model.visual.blocks[0].register_forward_hook(lambda _, __, out: seen.update(patches=len(out)))
    model.language_model.layers[0].register_forward_hook(lambda _, __, out: seen.update(tokens=len(out)))
    backend.logprobs(work)
    assert seen["patches"] == patch_count(work)
    assert seen["tokens"] == sum(group.token_count - len(group.trajectories) for group in work)


def test_a_group_too_long_for_a_pack_still_runs_its_prompt_and_image_once(tiny_vl):
    backend = make_backend(tiny_vl, "train.max_tokens_per_pack=1")
    work = make_work(tiny_vl)
    patches = []
    tokens = []
    model = backend.network.model.model
    model.visual.blocks[0].register_forward_hook(lambda _, __, output: patches.append(len(output)))
    model.language_model.embed_tokens.register_forward_hook(lambda _, given, __: tokens.append(given[0].numel()))
    sums = backend.forward_backward(work, on_policy_loss(backend))
    assert sum(patches) == patch_count(work)
    assert sum(tokens) <= sums["packed_tokens"] == sum(group.token_count for group in work)


def test_a_cpu_keeps_a_long_group_whole_by_default(tiny_text):
    prompt = make_prompt(prompt_format_of(tiny_text), "?" * 4000)
    work = as_work(random_groups([prompt], lengths=[100] * 4))
    assert make_backend(tiny_text)._wanted_pack_tokens(work) == work[0].token_count > 4096


def test_a_cpu_cuts_a_long_group_whose_prompt_is_short(tiny_text):
    prompt = make_prompt(prompt_format_of(tiny_text), "?" * 100)
    work = as_work(random_groups([prompt], lengths=[800] * 8))
    assert make_backend(tiny_text)._wanted_pack_tokens(work) == 4096 < work[0].token_count


def test_an_answer_holding_a_placeholder_is_ordinary_tokens(tiny_vl):
    backend = make_backend(tiny_vl)
    _, group, _ = make_work(tiny_vl)
    ids = np.array([5, backend.family.config.image_token_id, 7])
    completion = replace(group.trajectories[0].completion, token_ids=ids, logprobs=np.zeros(3))
    trajectory = replace(group.trajectories[0], completion=completion)
    work = [replace(group, trajectories=(trajectory,))]
    logprobs = backend.logprobs(work)[trajectory.key]
    logits = Plain(tiny_vl).logits(group.prompt, [5, 6]) / TEMPERATURE
    barred = torch.tensor(prompt_format_of(tiny_vl).barred_ids)
    log_totals = logits.index_fill(1, barred, -torch.inf).logsumexp(-1)
    expected = logits[[0, 1], ids[:2].tolist()] - log_totals
    assert logprobs[1, :2] == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert np.isfinite(logprobs).all()
    backend.forward_backward(work, on_policy_loss(backend))
    assert 0 < backend.step(1e-3) < np.inf


def test_chunked_head_matches_whole_logits_with_entropy(monkeypatch):
    monkeypatch.setitem(head_module.CHUNK_CELLS, "cpu", 200)
    torch.manual_seed(0)
    hidden = torch.randn(23, 8, requires_grad=True)
    weight = torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(0, 45, (23,))
    mix = torch.randn(2, 23)

    def gradients_of(scores):
        logprobs_and_entropies = torch.stack(scores[:2])
        return torch.autograd.grad((logprobs_and_entropies * mix).sum(), (hidden, weight))

    barred = torch.arange(50) >= 45
    chunked = Head(barred, 0.6, lambda function: function)(hidden, weight, targets)
    logits = hidden @ weight.T
    policy = torch.distributions.Categorical(logits=logits[:, :45] / 0.6)
    expected = policy.log_prob(targets), policy.entropy(), policy.log_prob(targets).detach()
    torch.testing.assert_close(tuple(chunked), expected)
    torch.testing.assert_close(gradients_of(chunked), gradients_of(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (None, 0.6), (40, 0.8), (5000, 1.0), (None, 0.999)])
def test_the_head_knows_the_distribution_that_top_k_and_top_p_leave(top_k, top_p):
    torch.manual_seed(0)
    hidden = torch.randn(23, 8)
    weight = torch.randn(3000, 8)
    expected = cut_by_transformers(hidden @ weight.T / 2.5, top_k, top_p).log_softmax(1)
    targets = expected.argmax(1)
    head = Head(torch.zeros(3000, dtype=torch.bool), 2.5, lambda function: function, top_k=top_k, top_p=top_p)
    scores = head(hidden, weight, targets)
    # Past the tokens that the head sorts, the kept mass is known to within one token's probability.
    tolerance = 1e-5 if top_k else 1e-3
    torch.testing.assert_close(scores.sampling_logprobs, expected[range(23), targets], atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_resizing_gives_the_processors_own_grid(tiny_model, family):
    folder = tiny_model(family)
    rule = PromptFormat.load(folder, 5000, 40000).pixels
    processor = Plain(folder).processor.image_processor
    for size in [(30, 20), (640, 480), (101, 333), (200, 190)]:
        limits = {"shortest_edge": 5000, "longest_edge": 40000}
        _, rows, columns = processor(images=[noise_image(0, size)], size=limits)["image_grid_thw"][0]
        assert rule.resized_size(size) == (columns * processor.patch_size, rows * processor.patch_size)


@pytest.fixture
def in_older_layout(tiny_vl, tmp_path):
    """Published Qwen2.5-VL has a flat config, `rope_scaling`, and its image template in chat_template.json."""
    folder = shutil.copytree(tiny_vl, tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    for key in ("model_type", "layer_types", "dtype"):
        text.pop(key, None)
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
        "sliding_window": 32768,
        "use_sliding_window": False,
        "torch_dtype": config.pop("dtype"),
    }
    (folder / "config.json").write_text(json.dumps(text | config | older))
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "chat_template.jinja").unlink()
    assert any(name.startswith("visual.") for name in read_tensors(folder))
    return folder


def test_a_model_in_the_hubs_older_layout_loads(in_older_layout):
    assert_parity(in_older_layout)


def test_a_model_in_the_hubs_older_layout_exports(in_older_layout, tmp_path):
    backend = make_backend(in_older_layout)
    backend.save_weights(tmp_path / "exported")
    save_model_files(backend.spec.model.prompt_format, tmp_path / "exported", "float32")
    assert_parity(tmp_path / "exported")


def test_weights_written_in_several_shards_load_in_transformers(tiny_text, tmp_path):
    backend = make_backend(tiny_text)
    write_weights(backend.weights(), tmp_path, shard_bytes=200_000)
    save_model_files(backend.spec.model.prompt_format, tmp_path, "float32")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert_parity(tmp_path)
