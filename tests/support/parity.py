"""Comparisons with plain transformers and dense attention, for the CPU and the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.backends import (
    GRADIENT_PROBE,
    make_backend,
    make_work,
    plain_pass,
    probed_gradients,
    worst_gradient_error,
)
from vlrl.engines.embedded.cache import CacheShape, KVCache
from vlrl.engines.embedded.token_step import Groups, Sequences, TokenStep, Widths
from vlrl.models.attention import AttentionLayer, AttentionRule, Segment

RULES = {
    "plain": AttentionRule(),
    "window": AttentionRule(scale=0.2, window=50),
    "window of one": AttentionRule(window=1),
    "whole images": AttentionRule(sees_whole_image=True),
    "window that cuts images": AttentionRule(window=20, sees_whole_image=True),
}


def assert_parity(folder, *overrides, device="cpu"):
    work = make_work(folder, tools=True)
    backend = make_backend(folder, *GRADIENT_PROBE, *overrides, device=device)
    logprobs, gradients = plain_pass(folder, work)
    found = backend.logprobs(work)
    assert found.keys() == logprobs.keys()
    assert max(np.abs(found[key][0] - logprobs[key]).max() for key in logprobs) < 1e-4
    found_gradients, norm = probed_gradients(backend, work)
    assert worst_gradient_error(found_gradients, gradients) < 1e-4
    assert norm == pytest.approx(float(torch.cat([g.flatten() for g in gradients.values()]).norm()), rel=1e-4)
    return gradients


def least_bfloat16_similarity(family):
    """The cosine that a gradient in bfloat16 must keep with that in float32.

    Gemma 4 does not scale its scores, so a random one is far more sensitive: plain transformers keeps only 0.94.
    """
    return 0.94 if family == "gemma4" else 0.99


def random_segments(random):
    """Prompts and completions of uneven lengths, some with images. Also returns the count of tokens."""
    segments = []

    def append(length, prefix=range(0)):
        start = segments[-1].tokens.stop if segments else 0
        edges = start + np.unique(random.integers(0, length + 1, random.integers(0, 6)))
        images = tuple(map(range, edges[::2], edges[1::2]))
        segments.append(Segment(range(start, start + length), prefix, images))
        return segments[-1].tokens

    for _ in range(random.integers(1, 4)):
        prompt = append(int(random.integers(1, 400)))
        for _ in range(random.integers(0, 5)):
            append(int(random.integers(0, 200)), prompt)
    return segments, segments[-1].tokens.stop


def seen_keys(segments, rule):
    """Queries x keys, written out from the definition of a rule."""
    tokens = segments[-1].tokens.stop
    seen = torch.zeros(tokens, tokens, dtype=torch.bool)
    for segment in segments:
        sequence = torch.tensor([*segment.prefix, *segment.tokens], dtype=torch.long)
        distance = torch.arange(len(sequence))[:, None] - torch.arange(len(sequence))
        same_image = torch.zeros_like(distance, dtype=torch.bool)
        for image in segment.images:
            inside = (sequence >= image.start) & (sequence < image.stop)
            same_image |= inside[:, None] & inside
        visible = (distance >= 0) & (distance < (rule.window or tokens))
        if rule.sees_whole_image:
            visible |= same_image & (distance < 0)
        own = slice(len(segment.prefix), None)
        seen[sequence[own, None], sequence] = visible[own]
    return seen


def dense_attention(query, key, value, segments, rule=None):
    rule = rule or AttentionRule()
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (rule.scale or query.shape[2] ** -0.5)
    unseen = ~seen_keys(segments, rule).to(query.device)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), value)


def assert_token_step_matches_dense_attention(device, dtype, head_size, window, prompt_tokens):
    """Three sequences of two prompts, over a cache of noise whose two layers differ in shape."""
    torch.manual_seed(0)
    layers = [AttentionLayer(2, 1, 16), AttentionLayer(4, 2, head_size)]
    family = SimpleNamespace(recurrent_layers=[])
    network = SimpleNamespace(attention_layers=layers, family=family, dtype=dtype, device=torch.device(device))
    cache = KVCache(network, CacheShape(2, prompt_tokens, 4, prompt_tokens))
    for tensor in cache.tensors:
        tensor.normal_()

    def on_device(values):
        return torch.tensor(values, device=device)

    lengths = on_device([prompt_tokens // 3, prompt_tokens])
    cached_tokens = on_device([0, prompt_tokens - 1, 5])
    prompt_rows = on_device([1, 0, 1])
    sequences = Sequences(cached_tokens, cached_tokens, cached_tokens, prompt_rows)
    groups = Groups(on_device([[1, 0], [0, 2]]), prompt_rows, on_device([0, 0, 1]))
    widths = Widths(prompt_tokens, prompt_tokens)
    step = TokenStep(cache, sequences, groups, lengths, widths, on_device(True), lambda function: function)
    query, key, value = (torch.randn(3, count, head_size, device=device, dtype=dtype) for count in (4, 2, 2))
    rule = AttentionRule(scale=2 * head_size**-0.5, window=window)
    output = step.attention(1, query, key, value, rule)

    for row, prompt_row in enumerate(prompt_rows):
        of_prompt = cache.prompts.table(1)[:, prompt_row, :, : lengths[prompt_row]]
        of_completion = cache.completions.table(1)[:, row, :, : cached_tokens[row]]
        newest = torch.stack([key[row], value[row]])[:, :, None]
        seen = torch.cat([of_prompt, of_completion, newest], 2)[:, :, -(window or 2 * prompt_tokens) :]
        keys, values = seen.float().repeat_interleave(2, 1)
        expected = ((query[row, :, None].float() @ keys.mT * rule.scale).softmax(-1) @ values)[:, 0]
        assert (output[row] - expected).norm() < 0.02 * expected.norm()
