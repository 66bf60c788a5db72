"""The embedded engine: a token step against the memory-bandwidth limit, its KV cache, and uneven lengths."""

import statistics
import tempfile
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
    generate,
    make_requests,
    paired_ratio,
    print_results,
    seconds_of,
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


def sampling_to(tokens: int) -> Sampling:
    return Sampling(completions_per_prompt=GROUP_SIZE, max_completion_tokens=tokens)


@torch.no_grad()
def token_step(
    engine: EmbeddedEngine, spec: ModelSpec, requests: list[Request], tokens: int, rounds: int
) -> dict[str, float]:
    """Halfway through the completions, against the time to read the weights and the KV cache in use once."""
    engine.abort()
    engine.submit(requests, sampling_to(max(tokens, 2 * _STEPS_PER_ROUND * (rounds + 2))))
    sequences = len(requests) * GROUP_SIZE
    token_bytes = cache_bytes_per_token(spec.family, spec.dtype)
    engine._work()
    batch = engine._batch
    while len(batch.sequences) < sequences or len(batch.sequences[-1].tokens) <= max(2, tokens // 2):
        assert not engine._work(), "the cache cannot hold all sequences at once"
    prompt_tokens = sum(job.prompt_tokens for job in batch.jobs)
    weights = [w for name, w in engine._network.model.named_parameters() if not spec.family.is_vision(name)]
    read_bytes = sum(weight.nbytes for weight in weights) + token_bytes * (prompt_tokens + sequences * (tokens // 2))
    source = torch.ones(1 << (31 if ON_GPU else 28), dtype=torch.uint8, device=DEVICE)
    target = source.clone()

    def median_seconds(work: Callable[[], object], scale: float = 1) -> float:
        return scale * statistics.median(seconds_of(work) for _ in range(_STEPS_PER_ROUND))

    limit = partial(median_seconds, lambda: target.copy_(source), read_bytes / (2 * source.nbytes))
    seconds = alternate({"step": partial(median_seconds, batch.advance), "limit": limit}, rounds)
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


def uneven_lengths(engine: EmbeddedEngine, requests: list[Request], tokens: int, rounds: int) -> dict[str, float]:
    """Whole rollouts with the same tokens in all. Lengths are scattered over and within the groups."""
    spread = np.linspace(0, 1, len(requests) * GROUP_SIZE) ** (1 / 0.9)  # skewed a little, so that the mean is 1
    uneven = (
        np.random.default_rng(0).permutation(np.ceil(tokens * (0.1 + 1.9 * spread))).astype(int).reshape(-1, GROUP_SIZE)
    )
    even = np.full_like(uneven, uneven.sum() // uneven.size)
    extend = Batch._extend

    def rollout(lengths: np.ndarray) -> float:
        def ending_there(batch: Batch, first_row: int, picked: torch.Tensor) -> object:
            for sequence in batch.sequences[first_row:] if not batch.sequences[first_row].tokens else ():
                sequence.uniforms = sequence.uniforms[: lengths[sequence.job.request.slot, sequence.index]]
            return extend(batch, first_row, picked)

        Batch._extend = ending_there
        groups = []
        seconds = seconds_of(lambda: groups.extend(generate(engine, requests, sampling_to(2 * tokens))))
        Batch._extend = extend
        assert sum(len(completion.token_ids) for group in groups for completion in group.completions) == lengths.sum()
        return seconds

    if ON_GPU:
        rollout(uneven)  # captures the graphs
    seconds = alternate({"even": partial(rollout, even), "uneven": partial(rollout, uneven)}, rounds)
    return {
        "even_seconds": statistics.median(seconds["even"]),
        **paired_ratio("uneven_vs_even", seconds["uneven"], seconds["even"]),
    }


def measure(engine: EmbeddedEngine, spec: ModelSpec, workload: Workload, groups: int, rounds: int) -> dict[str, float]:
    requests, tokens = make_requests(workload, spec.prompt_format, groups), workload.completion_tokens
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
    given = arguments.groups, arguments.rounds
    workloads = chosen_workloads(arguments)
    print_results(
        {name: measure(engine, spec, workload, *given) for name, workload in workloads.items()}, arguments.json
    )


if __name__ == "__main__":
    main()
