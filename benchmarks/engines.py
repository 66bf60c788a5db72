"""Whole rollouts by the embedded engine and by vLLM, on the same model and groups, in tokens per second.

Run it where vLLM is installed. Every round has new prompts, so that neither engine has them cached.
"""

import itertools
import os
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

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
    seconds_since,
    write_model,
)

from vlrl.config import load_config
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.engines.vllm.engine import VllmEngine
from vlrl.models.layers import LayerRunner
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.protocols import Engine
from vlrl.types import Sampling

MAX_PIXELS = 896 * 672  # This is the largest image of any workload here.


def measure(
    engines: dict[str, Engine], spec: ModelSpec, workload: Workload, groups: int, rounds: int
) -> dict[str, float]:
    sampling = Sampling(completions_per_prompt=GROUP_SIZE, max_completion_tokens=workload.completion_tokens)
    first_rows = {name: itertools.count(0, groups) for name in engines}

    def tokens_per_second(name: str, count: int = groups) -> float:
        requests = make_requests(workload, spec.prompt_format, count, next(first_rows[name]))
        started = time.perf_counter()
        finished = generate(engines[name], requests, sampling)
        seconds = seconds_since(started)
        return completion_tokens_in(finished) / seconds

    warm_up_groups = groups if ON_GPU else 1
    for name in engines:
        tokens_per_second(name, warm_up_groups)
    sides = {name: partial(tokens_per_second, name) for name in engines}
    rates = alternate(sides, rounds)
    medians = {f"{name}_tokens_per_second": statistics.median(rates[name]) for name in engines}
    return medians | paired_ratio("vs_vllm", rates["embedded"], rates["vllm"])


def main() -> None:
    parser = benchmark_parser(__doc__, ["clevr", "detection"])
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for vLLM's side")
    parser.add_argument("--groups", type=int, default=16)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # On a CPU, vlrl would give vLLM one thread.
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch))
        outline = {
            "model": {"path": str(folder)},
            "data": {"max_images_per_prompt": 1, "max_pixels": MAX_PIXELS},
            "domains": {"none": {"rewards": ["format"]}},
            "rollout": {"engine": "vllm", "vllm": {"gpu_memory_utilization": 0.45}},
        }
        spec = ModelSpec(folder, PromptFormat.load(folder, None, MAX_PIXELS), DEVICE, DTYPE)
        with closing(VllmEngine(load_config(outline, arguments.overrides), spec, None)) as vllm:
            engines = {"embedded": EmbeddedEngine(spec, LayerRunner(compile=ON_GPU)), "vllm": vllm}
            for name, workload in chosen_workloads(arguments).items():
                results[name] = measure(engines, spec, workload, arguments.groups, arguments.rounds)
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
