"""Stand-ins for CUDA's attention kernels, so that the GPU's branches run on a CPU with real values.

Each computes a plain softmax, asserts what the real kernel demands of its inputs, and lays out its results alike.
"""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from vlrl.models.attention import kernels

calls = Counter()


def scores_of(query, key, bias, is_causal, scale):
    """The tensors are ... x heads x tokens x size."""
    scores = query.float() @ key.float().mT * scale
    if is_causal:
        assert query.shape[-2] == key.shape[-2], "the two kernels would align this mask differently"
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores if bias is None else scores + bias


def forward(query, key, value, bias, is_causal, scale):
    scores = scores_of(query, key, bias, is_causal, scale or query.shape[-1] ** -0.5)
    assert scores.isfinite().any(-1).all(), "a query sees no key"
    return (scores.softmax(-1) @ value.float()).to(query.dtype), scores.logsumexp(-1)


def backward(gradient, query, key, value, output, log_sum, bias, is_causal, scale):
    """Like the kernels, it trusts the output and the log-sum that it is given."""
    scale = scale or query.shape[-1] ** -0.5
    weights = (scores_of(query, key, bias, is_causal, scale) - log_sum[..., None]).exp()
    gradient = gradient.float()
    of_scores = weights * (gradient @ value.float().mT - (gradient * output).sum(-1, keepdim=True)) * scale
    gradients = of_scores @ key.float(), of_scores.mT @ query.float(), weights.mT @ gradient
    return [tensor.to(query.dtype) for tensor in gradients]


def flash_blocks(query, key, value, query_starts, key_starts, max_q, max_k, key_counts=None):
    """Yields each block's rows of the queries and of the keys, and its heads as heads x tokens x size."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert query.ndim == 3
    assert key.shape == value.shape
    assert query.shape[1] % key.shape[1] == 0
    assert query.shape[2] % 8 == 0
    assert query.shape[2] <= 256
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    key_counts = key_starts.diff() if key_counts is None else key_counts
    for bounds in (query_starts, key_starts, key_counts):
        assert bounds.dtype == torch.int32
        assert bounds.is_contiguous()
    assert len(query_starts) == len(key_starts) == len(key_counts) + 1
    assert query_starts[0] == 0
    assert query_starts[-1] == len(query)
    copies = query.shape[1] // key.shape[1]
    for block, key_count in enumerate(key_counts.tolist()):
        queries = slice(*query_starts[block : block + 2].tolist())
        keys = slice(int(key_starts[block]), int(key_starts[block]) + key_count)
        assert 0 < queries.stop - queries.start <= max_q
        assert 0 < key_count <= max_k
        assert keys.start >= 0
        assert keys.stop <= len(key)
        heads = query[queries], key[keys].repeat_interleave(copies, 1), value[keys].repeat_interleave(copies, 1)
        yield queries, keys, [tensor.transpose(0, 1) for tensor in heads]


def flash_forward(
    query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug, *, scale=None, seqused_k=None
):
    calls["flash forward"] += 1
    assert not dropout
    assert not debug
    output = torch.empty_like(query)
    log_sum = torch.empty(query.shape[1], len(query))
    for queries, _, heads in flash_blocks(query, key, value, query_starts, key_starts, max_q, max_k, seqused_k):
        block_output, log_sum[:, queries] = forward(*heads, None, is_causal, scale)
        output[queries] = block_output.transpose(0, 1)
    return output, log_sum, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)


def flash_backward(gradient, query, key, value, output, log_sum, *options, scale=None):
    calls["flash backward"] += 1
    *bounds, dropout, is_causal, _, _ = options
    assert not dropout
    assert bounds[1][-1] == len(key)
    assert gradient.shape == output.shape == query.shape
    assert gradient.dtype == output.dtype == query.dtype
    assert log_sum.shape == (query.shape[1], len(query))
    assert log_sum.dtype == torch.float32
    assert log_sum.is_contiguous()
    of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
    for queries, keys, heads in flash_blocks(query, key, value, *bounds):
        given = gradient[queries].transpose(0, 1), *heads, output[queries].transpose(0, 1), log_sum[:, queries]
        by_head = [tensor.transpose(0, 1) for tensor in backward(*given, None, is_causal, scale)]
        of_query[queries] = by_head[0]
        of_key[keys], of_value[keys] = (tensor.unflatten(1, (key.shape[1], -1)).sum(2) for tensor in by_head[1:])
    return of_query, of_key, of_value


def check_efficient(query, key, value, bias):
    assert query.dtype == key.dtype == value.dtype
    assert query.shape[:2] == key.shape[:2] and key.shape == value.shape, "it has no grouped heads"
    aligned = [query, key, value]
    if bias is not None:
        assert bias.dtype == query.dtype
        assert bias.shape == (*query.shape[:3], key.shape[2])
        aligned.append(bias)
    for tensor in aligned:
        assert tensor.stride(3) == 1
        assert tensor.storage_offset() * tensor.itemsize % 16 == 0
        for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False):
            assert size == 1 or stride * tensor.itemsize % 16 == 0


def efficient_forward(query, key, value, bias, with_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    calls["efficient forward"] += 1
    check_efficient(query, key, value, bias)
    assert with_log_sum
    assert not dropout
    output, log_sum = forward(query, key, value, bias, is_causal, scale)
    padded_log_sum = F.pad(log_sum, (0, -query.shape[2] % 32), value=torch.inf)
    seed = torch.empty((), dtype=torch.long)
    return output.transpose(1, 2).contiguous().transpose(1, 2), padded_log_sum, seed, seed.clone()


def efficient_backward(
    gradient, query, key, value, bias, output, log_sum, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    calls["efficient backward"] += 1
    check_efficient(query, key, value, bias)
    assert not dropout
    assert list(wanted) == [True, True, True, False]
    assert output.transpose(1, 2).is_contiguous()
    query_count = query.shape[2]
    assert log_sum.is_contiguous()
    assert log_sum.shape == (*query.shape[:2], query_count + -query_count % 32)
    gradients = backward(gradient, query, key, value, output, log_sum[:, :, :query_count], bias, is_causal, scale)
    return *gradients, torch.empty(0)


@contextmanager
def cuda_kernels_on_a_cpu():
    """Yields a count of the calls of each kernel."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash_forward, "CPU")
    library.impl("_flash_attention_backward", flash_backward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention", efficient_forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward, "CPU")
    calls.clear()
    try:
        with patch.object(kernels, "has_cuda_kernels", lambda _: True):
            yield calls
    finally:
        library._destroy()
