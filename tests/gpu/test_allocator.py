"""Tensors that come back at their old addresses, and the CUDA graphs that last because of it."""

import pytest
import torch

from tests.support.backends import prompt_format_of
from tests.support.embedded import RehearsingGraphs, generate, make_engine, tokens_of
from tests.support.tiny import mixed_prompts
from vlrl.engines.embedded import engine as engine_module
from vlrl.system import allocator


@pytest.mark.parametrize(
    ("given", "enabled", "expected"),
    [
        ("", True, ["expandable_segments:True", "expandable_segments:False"]),
        ("", False, []),
        ("expandable_segments:False", True, []),
        ("expandable_segments: True", True, []),
        (
            "max_split_size_mb:64",
            True,
            ["max_split_size_mb:64,expandable_segments:True", "max_split_size_mb:64,expandable_segments:False"],
        ),
        (
            "max_split_size_mb:64,expandable_segments:True",
            False,
            ["max_split_size_mb:64,expandable_segments:False", "max_split_size_mb:64,expandable_segments:True"],
        ),
    ],
)
def test_expandable_segments_are_switched_and_the_users_settings_put_back(monkeypatch, given, enabled, expected):
    settings = []
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    with allocator._expandable_segments(enabled):
        assert settings == expected[:1]
    assert settings == expected


class ShapeNotingGraphs(RehearsingGraphs):
    def bind(self, tensors):
        self.shapes = [tensor.shape for tensor in tensors]


@pytest.mark.parametrize(("memory_share", "keeps_shape"), [(0.97, True), (1.03, True), (0.6, False), (2, False)])
def test_the_cache_keeps_its_shape_unless_the_free_memory_has_changed_much(tiny_vl, memory_share, keeps_shape):
    engine = make_engine(tiny_vl)
    graphs = engine._decoder.graphs = ShapeNotingGraphs()
    prompts = mixed_prompts(prompt_format_of(tiny_vl)) * 4
    engine.cache_bytes = 1500 * engine._token_bytes
    generate(engine, prompts)
    first_shapes = graphs.shapes
    engine.sleep()
    engine.cache_bytes *= memory_share
    generate(engine, prompts)
    assert (graphs.shapes == first_shapes) == keeps_shape


def test_with_memory_to_spare_the_cache_grows_for_even_one_more_prompt(tiny_vl):
    engine = make_engine(tiny_vl)
    graphs = engine._decoder.graphs = ShapeNotingGraphs()
    prompts = mixed_prompts(prompt_format_of(tiny_vl)) * 4
    generate(engine, prompts[1:])
    first_shapes = graphs.shapes
    engine.sleep()
    generate(engine, prompts)
    assert graphs.shapes != first_shapes


@pytest.mark.gpu
def test_a_range_hands_its_memory_back_and_repeats_its_addresses():
    device = torch.device("cuda")
    addresses = allocator.AddressRange(device)

    def allocate():
        with addresses.allocating():
            return [torch.zeros(size, dtype=torch.uint8, device=device) for size in (1 << 30, 100, 3 << 20)]

    first_pointers = [tensor.data_ptr() for tensor in allocate()]
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved_bytes - (1 << 29)
    in_between = torch.zeros(1 << 30, dtype=torch.uint8, device=device)
    assert [tensor.data_ptr() for tensor in allocate()] == first_pointers
    assert in_between.data_ptr() not in first_pointers


@pytest.mark.gpu
def test_cuda_graphs_outlive_a_sleep_that_frees_the_cache_and_the_weights(tiny_vl, monkeypatch):
    monkeypatch.setattr(engine_module, "KEPT_CACHE_SHARE", 0)
    engine = make_engine(tiny_vl, "cuda", "bfloat16")
    prompts = mixed_prompts(prompt_format_of(tiny_vl))

    def rollout_after_sleep():
        engine.sleep()
        engine.wake()
        return tokens_of(generate(engine, prompts))

    first_tokens = rollout_after_sleep()
    first_graphs = dict(engine._decoder.graphs.captured)
    assert rollout_after_sleep() == first_tokens
    assert first_graphs
    assert all(engine._decoder.graphs.captured[key] is graph for key, graph in first_graphs.items())
