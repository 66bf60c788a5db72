"""Clips give the tokens, log-probs and gradients that each model's own processor and plain transformers give."""

from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

from tests.support.backends import (
    GRADIENT_PROBE,
    TEMPERATURE,
    make_backend,
    probed_gradients,
    prompt_format_of,
    worst_gradient_error,
)
from tests.support.clips import as_work, clip_prompts, gap_to_trainer, plain_inputs, plain_logprobs
from tests.support.engines import generate, requests_for
from tests.support.tiny import Plain, random_groups
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.models.layers import LayerRunner

needs_oracle = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.25"),
    reason="earlier releases wrap Qwen3-VL's clips twice, and misplace the text after Qwen2.5-VL's",
)


def clip_work(folder):
    """SmolVLM2's processor takes neither an image beside a clip nor clips of different lengths, so it gets one clip."""
    prompt_format = prompt_format_of(folder)
    prompts = clip_prompts(prompt_format)
    return as_work(random_groups(prompts[:1] if prompt_format.family.frame_tokens else prompts, lengths=(5, 2)))


def plain_pass(folder, work):
    """Log-probs by key and gradients by name."""
    plain = Plain(folder)
    logprobs = {}
    for group in work:
        resizes_itself = bool(prompt_format_of(folder).family.frame_tokens)
        inputs = plain_inputs(plain.processor, group.prompt, do_resize=resizes_itself)
        assert inputs["input_ids"][0].tolist() == group.prompt.token_ids.tolist()
        for trajectory in group.trajectories:
            barred = prompt_format_of(folder).barred_ids
            sampled = plain_logprobs(plain.model, inputs, trajectory.completion.token_ids, barred, TEMPERATURE)
            (-sampled.sum()).backward()
            logprobs[trajectory.key] = sampled.detach().numpy()
    return logprobs, {name: weight.grad for name, weight in plain.model.named_parameters()}


@needs_oracle
@pytest.mark.parametrize(
    ("model_type", "backend_name"),
    [
        ("qwen2_5_vl", "torch"),
        ("qwen3_vl", "torch"),
        ("qwen3_5", "torch"),
        ("smolvlm", "torch"),
        ("qwen3_vl", "megatron"),
    ],
)
def test_tokens_logprobs_and_gradients_match_transformers(tiny_model, model_type, backend_name):
    folder = tiny_model(model_type)
    work = clip_work(folder)
    expected_logprobs, expected_gradients = plain_pass(folder, work)
    backend = make_backend(folder, f"train.backend={backend_name}", *GRADIENT_PROBE)
    with closing(backend) if backend_name == "megatron" else nullcontext():
        logprobs = backend.logprobs(work)
        gradients, _ = probed_gradients(backend, work)
    for key, expected in expected_logprobs.items():
        np.testing.assert_allclose(logprobs[key][0], expected, atol=1e-4)
    assert worst_gradient_error(gradients, expected_gradients) < 1e-3


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5", "smolvlm"])
def test_the_embedded_engine_agrees_with_the_trainer(tiny_model, model_type):
    backend = make_backend(tiny_model(model_type))
    engine = EmbeddedEngine(backend.spec.model, LayerRunner(), backend.network)
    requests = requests_for(clip_prompts(backend.spec.model.prompt_format))
    assert gap_to_trainer(backend, generate(engine, requests, temperature=TEMPERATURE)) < 1e-4


def test_smolvlm2_gives_clips_and_images_the_same_features_together_as_alone(tiny_model):
    network = make_backend(tiny_model("smolvlm")).network
    media = clip_prompts(prompt_format_of(tiny_model("smolvlm")))[1].media
    together = network.family.image_features(network.model, media, network.device)
    alone = [network.family.image_features(network.model, [item], network.device) for item in media]
    assert [len(features) for features in alone] == [network.family.slot_count(item.shape) for item in media]
    torch.testing.assert_close(together, torch.cat(alone))


def test_a_frozen_tower_runs_once_on_each_clip(tiny_vl, monkeypatch):
    family = prompt_format_of(tiny_vl).family
    seen = []
    plain = family.image_features
    monkeypatch.setattr(family, "image_features", lambda *given: seen.extend(given[1]) or plain(*given))
    work = clip_work(tiny_vl)
    backend = make_backend(tiny_vl, "model.freeze_vision=true")
    first = backend.logprobs(work)
    torch.testing.assert_close(backend.logprobs(work), first)
    assert sorted(item.shape.frame_count for item in seen) == [1, 4, 12]

    (clip,) = work[0].prompt.media
    backwards = replace(work[0].prompt, media=(replace(clip, frames=clip.frames[::-1].copy()),))
    assert np.abs(backend.logprobs([replace(work[0], prompt=backwards)])[0, 0] - first[0, 0]).max() > 1e-3
