"""Comparisons with plain transformers and dense attention, for the CPU and the GPU."""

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
from vlrl.models.attention import AttentionRule, Segment

RULES = {
    "plain": AttentionRule(),
    "window": AttentionRule(scale=0.2, window=50),
    "window of one": AttentionRule(window=1),
    "whole images": AttentionRule(sees_whole_image=True),
    "window that cuts images": AttentionRule(window=20, sees_whole_image=True),
    "window that spares images": AttentionRule(window=20, sees_whole_image=True, window_cuts_images=False),
}


def assert_parity(folder, *overrides, device="cpu"):
    work, backend = make_work(folder, tools=True), make_backend(folder, *GRADIENT_PROBE, *overrides, device=device)
    logprobs, gradients = plain_pass(folder, work)
    found = backend.logprobs(work)
    assert found.keys() == logprobs.keys()
    assert max(np.abs(found[key][0] - logprobs[key]).max() for key in logprobs) < 1e-4
    found_gradients, norm = probed_gradients(backend, work)
    assert worst_gradient_error(found_gradients, gradients) < 1e-4
    assert norm == pytest.approx(float(torch.cat([g.flatten() for g in gradients.values()]).norm()), rel=1e-4)
    return gradients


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
        if not rule.window_cuts_images:
            visible |= same_image & (distance >= 0)
        own = slice(len(segment.prefix), None)
        seen[sequence[own, None], sequence] = visible[own]
    return seen


def dense_attention(query, key, value, segments, rule=None):
    rule = rule or AttentionRule()
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (rule.scale or query.shape[2] ** -0.5)
    unseen = ~seen_keys(segments, rule).to(query.device)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), value)
