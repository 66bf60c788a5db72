"""The embedded engine: a token step against the memory-bandwidth limit, its KV cache, and uneven lengths."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from workloads import (
    DEVICE,
    DTYPE,
    GROUP_SIZE,
    ON_GPU,
    Workload,
    alternate,
    benchmark_parser,
    chosen_workloads,
    completion_tokens_in,
    generate,
    make_requests,
    paired_ratio,
    print_results,
    seconds_of,
    seconds_since,
    write_model,
)

from vlrl.engines.embedded.batch import Batch
from vlrl.engines.embedded.cache import cache_bytes_per_token
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.models.layers import LayerRunner
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.types import Request, Sampling

_STEPS_PER_ROUND = 8
_COPY_BYTES = 2**31 if ON_GPU else 2**28  # A copy of this size measures the bandwidth of the memory.


def sampling_to(tokens: int) -> Sampling:
    return Sampling(completions_per_prompt=GROUP_SIZE, max_completion_tokens=tokens)


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(seconds_of(work) for _ in range(_STEPS_PER_ROUND))


def advance_halfway(engine: EmbeddedEngine, sequence_count: int, tokens: int) -> Batch:
    """Let the engine work until every sequence is in its batch, and has half of its tokens."""
    engine._work()
    batch = engine._batch
    halfway = max(2, tokens // 2)
    while len(batch.sequences) < sequence_count or len(batch.sequences[-1].tokens) <= halfway:
        finished_groups = engine._work()
        assert not finished_groups, "the cache cannot hold all sequences at once"
    return batch


def decoder_bytes(engine: EmbeddedEngine, spec: ModelSpec) -> int:
    parameters = engine._network.model.named_parameters()
    return sum(weight.nbytes for name, weight in parameters if not spec.family.is_vision(name))


@torch.no_grad()
def token_step(
    engine: EmbeddedEngine, spec: ModelSpec, requests: list[Request], tokens: int, rounds: int
) -> dict[str, float]:
    """Time a step halfway through the completions, against reading the weights and the KV cache in use once."""
    engine.abort()
    enough_for_all_rounds = 2 * _STEPS_PER_ROUND * (rounds + 2)
    engine.submit(requests, sampling_to(max(tokens, enough_for_all_rounds)))
    sequence_count = len(requests) * GROUP_SIZE
    batch = advance_halfway(engine, sequence_count, tokens)

    prompt_tokens = sum(job.prompt_tokens for job in batch.jobs)
    cached_tokens = prompt_tokens + sequence_count * (tokens // 2)
    read_bytes = decoder_bytes(engine, spec) + cached_tokens * cache_bytes_per_token(spec.family, spec.dtype)
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8, device=DEVICE)
    target = source.clone()

    def limit_seconds() -> float:
        copy_seconds = median_seconds(partial(target.copy_, source))
        bytes_per_second = 2 * _COPY_BYTES / copy_seconds  # A copy reads each byte and writes it.
        return read_bytes / bytes_per_second

    seconds = alternate({"step": partial(median_seconds, batch.advance), "limit": limit_seconds}, rounds)
    engine.abort()
    return {
        "step_ms": 1000 * statistics.median(seconds["step"]),
        "limit_ms": 1000 * statistics.median(seconds["limit"]),
        **paired_ratio("times_limit", seconds["step"], seconds["limit"]),
    }


@torch.no_grad()
def cache_share(engine: EmbeddedEngine, spec: ModelSpec, request: Request, tokens: int) -> float:
    """What the engine allocates for one group, against a copy of the prompt for each completion."""
    engine.abort()
    engine.submit([request], sampling_to(tokens))
    engine._work()
    held_bytes = engine._held_bytes
    engine.abort()
    copied_tokens = GROUP_SIZE * (len(request.prompt.token_ids) + tokens)
    return held_bytes / (copied_tokens * cache_bytes_per_token(spec.family, spec.dtype))


def rollout_seconds(engine: EmbeddedEngine, requests: list[Request], max_tokens: int, lengths: np.ndarray) -> float:
    """Time a rollout in which completion j of group i ends after `lengths[i, j]` tokens."""
    extend = Batch._extend

    def extend_to_given_length(batch: Batch, first_row: int, picked: torch.Tensor) -> object:
        # A sequence ends when its random numbers run out, so those of a new one are cut to its length.
        are_new = not batch.sequences[first_row].tokens
        if are_new:
            for sequence in batch.sequences[first_row:]:
                length = lengths[sequence.job.request.slot, sequence.index]
                sequence.uniforms = sequence.uniforms[:length]
        return extend(batch, first_row, picked)

    Batch._extend = extend_to_given_length
    started = time.perf_counter()
    groups = generate(engine, requests, sampling_to(max_tokens))
    seconds = seconds_since(started)
    Batch._extend = extend
    assert completion_tokens_in(groups) == lengths.sum()
    return seconds


def uneven_lengths(engine: EmbeddedEngine, requests: list[Request], tokens: int, rounds: int) -> dict[str, float]:
    """Time whole rollouts with the same tokens in all. Lengths are scattered over and within the groups."""
    # The lengths run from 0.1 to 2 times `tokens`. They are skewed a little, so that their mean is `tokens`.
    spread = np.linspace(0, 1, len(requests) * GROUP_SIZE) ** (1 / 0.9)
    rising_lengths = np.ceil(tokens * (0.1 + 1.9 * spread)).astype(int)
    uneven = np.random.default_rng(0).permutation(rising_lengths).reshape(-1, GROUP_SIZE)
    even = np.full_like(uneven, uneven.sum() // uneven.size)
    rollout = partial(rollout_seconds, engine, requests, 2 * tokens)
    if ON_GPU:
        rollout(uneven)  # This captures the CUDA graphs.
    seconds = alternate({"even": partial(rollout, even), "uneven": partial(rollout, uneven)}, rounds)
    return {
        "even_seconds": statistics.median(seconds["even"]),
        **paired_ratio("uneven_vs_even", seconds["uneven"], seconds["even"]),
    }


def measure(engine: EmbeddedEngine, spec: ModelSpec, workload: Workload, groups: int, rounds: int) -> dict[str, float]:
    requests = make_requests(workload, spec.prompt_format, groups)
    tokens = workload.completion_tokens
    return {
        "cache_vs_copies": cache_share(engine, spec, requests[0], tokens),
        **token_step(engine, spec, requests, tokens, rounds),
        **uneven_lengths(engine, requests, tokens, rounds),
    }


def main() -> None:
    parser = benchmark_parser(__doc__, ["clevr", "detection"])
    parser.add_argument("--groups", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch))
        spec = ModelSpec(folder, PromptFormat.load(folder), DEVICE, DTYPE)
        engine = EmbeddedEngine(spec, LayerRunner(compile=ON_GPU))
    results = {}
    for name, workload in chosen_workloads(arguments).items():
        results[name] = measure(engine, spec, workload, arguments.groups, arguments.rounds)
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
