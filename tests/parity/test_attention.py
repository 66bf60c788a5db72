"""Attention in parts, against one dense softmax under a mask."""

import numpy as np
import pytest
import torch

from tests.support.parity import RULES, dense_attention, random_segments
from vlrl.models.attention import AttentionPlan, AttentionRule, Segment, attend, parts

CPU = torch.device("cpu")


def random_heads(tokens):
    return [torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def assert_same_with_gradients(output, expected, heads):
    torch.testing.assert_close(output, expected)
    mix = torch.randn_like(output)
    gradients = torch.autograd.grad(output, heads, mix)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, heads, mix), atol=3e-5, rtol=1e-5)


def one_group(prompt_tokens, completions, completion_tokens):
    prompt = range(prompt_tokens)
    starts = prompt_tokens + completion_tokens * np.arange(completions)
    return [Segment(prompt), *(Segment(range(start, start + completion_tokens), prompt) for start in starts)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", RULES)
def test_outputs_and_gradients_equal_a_dense_masks(rule, seed):
    torch.manual_seed(seed)
    segments, tokens = random_segments(np.random.default_rng(seed))
    heads = random_heads(tokens)
    output = attend(*heads, AttentionPlan.prefixed(segments, CPU), RULES[rule])
    assert_same_with_gradients(output, dense_attention(*heads, segments, RULES[rule]), heads)


@pytest.mark.parametrize("seed", range(3, 5))
@pytest.mark.parametrize("rule", RULES)
def test_a_rank_may_hold_any_slices_of_the_queries_and_the_keys_in_any_order(rule, seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    segments, tokens = random_segments(random)
    query, key, value = heads = random_heads(tokens)
    held = [range(tokens // 8, tokens // 4), range(tokens // 3, tokens // 2), range(tokens - 1, tokens)]
    held_tokens = np.concatenate(held)
    order = random.permutation(tokens)
    plan = AttentionPlan.prefixed(segments, CPU, held, np.argsort(order))
    output = attend(query[held_tokens], key[order], value[order], plan, RULES[rule])
    assert_same_with_gradients(output, dense_attention(*heads, segments, RULES[rule])[held_tokens], heads)


def test_many_small_windows_of_a_few_sizes_each_see_only_themselves():
    sizes = np.array([4, 6, 2] * 10)
    heads = random_heads(sizes.sum())
    segments = [Segment(range(stop - size, stop)) for size, stop in zip(sizes, sizes.cumsum(), strict=True)]
    as_images = [Segment(segment.tokens, images=(segment.tokens,)) for segment in segments]
    expected = dense_attention(*heads, as_images, RULES["whole images"])
    assert_same_with_gradients(attend(*heads, AttentionPlan.windows(sizes, CPU)), expected, heads)


def test_the_backward_pass_keeps_no_copy_of_a_prompts_keys():
    heads = random_heads(400 + 16 * 10)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        output = attend(*heads, AttentionPlan.prefixed(one_group(400, 16, 10), CPU))
    log_sum_bytes = output[..., 0].nbytes
    assert sum(kept) == sum(tensor.nbytes for tensor in heads) + output.nbytes + log_sum_bytes


def test_a_window_that_cuts_nothing_needs_no_mask():
    plan = AttentionPlan.prefixed(one_group(100, 4, 28), CPU)
    assert all(part.seen is None for part in plan.parts(AttentionRule(window=128), has_flash=False))
    assert any(part.seen is not None for part in plan.parts(AttentionRule(window=127), has_flash=False))


def test_a_long_prompts_masks_are_built_a_few_at_a_time():
    plan = AttentionPlan.prefixed(one_group(100_000, 8, 1000), CPU)
    masked = [part for part in plan.parts(AttentionRule(window=1024), has_flash=False) if part.seen is not None]
    assert len(masked) > 1
    for batch in (batch for part in masked for batch in part.batches):
        queries = batch.queries.stop - batch.queries.start
        keys = batch.keys.stop - batch.keys.start
        assert queries * keys / batch.block_count <= parts.MAX_MASK_CELLS


def test_a_cpu_with_more_threads_than_key_heads_gives_the_same_gradients(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    segments = one_group(40, 3, 10)
    heads = random_heads(70)
    output = attend(*heads, AttentionPlan.prefixed(segments, CPU))
    assert_same_with_gradients(output, dense_attention(*heads, segments), heads)
