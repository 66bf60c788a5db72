"""A frozen tower sees each image once, until the cache's bound or new tower weights say otherwise."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.backends import make_backend, make_work, on_policy_loss, prompt_format_of
from tests.support.embedded import generate, make_engine, tokens_of
from tests.support.tiny import mixed_prompts
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.models.layers import LayerRunner
from vlrl.types import Media


@pytest.fixture
def encoded(tiny_vl, monkeypatch):
    """Every image that reaches a tower."""
    family = prompt_format_of(tiny_vl).family
    images = []
    plain = family.image_features
    monkeypatch.setattr(family, "image_features", lambda *given: images.extend(given[1]) or plain(*given))
    return images


def train_one_step(backend, work):
    backend.forward_backward(work, on_policy_loss(backend))
    backend.step(1e-3)
    backend.end_step()


def test_rollouts_and_updates_share_features_across_steps(tiny_vl, encoded):
    backend = make_backend(tiny_vl, "model.freeze_vision=true")
    work = make_work(tiny_vl)
    engine = EmbeddedEngine(backend.spec.model, LayerRunner(), backend.network)
    for step in range(2):
        generate(engine, [replace(group.prompt, file=f"copy-{step}") for group in work])
        train_one_step(backend, work)
    assert len(encoded) == 3


def test_megatron_keeps_features_across_steps(tiny_vl, encoded):
    with closing(make_backend(tiny_vl, "model.freeze_vision=true", "train.backend=megatron")) as backend:
        for _ in range(2):
            train_one_step(backend, make_work(tiny_vl))
    assert len(encoded) == 3


def test_one_row_with_other_pixels_gets_other_features(tiny_vl):
    cached = make_backend(tiny_vl, "model.freeze_vision=true")
    plain = make_backend(tiny_vl)
    group = make_work(tiny_vl)[1]
    (image,) = group.prompt.media[0].frames
    for pixels in (image, 255 - image, image.reshape(image.shape[1], -1, 3)):
        work = [replace(group, prompt=replace(group.prompt, media=(Media.of_image(pixels),)))]
        torch.testing.assert_close(cached.logprobs(work), plain.logprobs(work))


def test_the_bound_holds_and_the_least_recently_used_go_first(tiny_vl, encoded):
    image_bytes = 6 * 128 * 4
    backend = make_backend(tiny_vl, f"model.vision_cache_gib={2.5 * image_bytes / 2**30}", trains=False)
    counts = []
    for seed in (0, 1, 0, 2, 0, 1):
        backend.logprobs(make_work(tiny_vl, seed)[1:2])
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 3, 4]
    assert backend.network.frozen_features.held_bytes == 2 * image_bytes


@pytest.mark.parametrize("frozen", [True, False])
def test_an_engine_keeps_features_until_a_sync_changes_the_tower(tiny_vl, encoded, frozen):
    backend = make_backend(tiny_vl, f"model.freeze_vision={frozen}")
    prompts = mixed_prompts(prompt_format_of(tiny_vl))
    train_one_step(backend, make_work(tiny_vl))
    used = make_engine(tiny_vl)
    fresh = make_engine(tiny_vl)
    generate(used, prompts)
    for engine in (used, fresh):
        engine.receive([{"tensors": dict(backend.weights())}])
    encoded.clear()
    found = tokens_of(generate(used, prompts))
    assert len(encoded) == (0 if frozen else 3)
    assert found == tokens_of(generate(fresh, prompts))
