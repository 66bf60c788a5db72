"""Whether Qwen2.5-VL's own layers and image code pay, against the general path that any other model takes.

Both sides run the same weights through an update and through a rollout. They take turns.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from update import make_work, product_pass
from workloads import (
    DEVICE,
    DTYPE,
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

from vlrl.build import make_backend
from vlrl.config import load_config
from vlrl.engines.embedded.engine import EmbeddedEngine
from vlrl.models.families import load_family
from vlrl.models.families.general import GeneralVision
from vlrl.models.family import ProcessorOptions
from vlrl.models.layers import LayerRunner
from vlrl.processing.prompts import PromptFormat
from vlrl.processing.spec import ModelSpec
from vlrl.training.backend import BackendSpec
from vlrl.types import Sampling


class Side(NamedTuple):
    """The trainer and the engine that take one of the two paths."""

    backend: Any
    engine: EmbeddedEngine


def make_side(folder: Path, prompt_format: PromptFormat) -> Side:
    config = load_config({"model": {"path": str(folder)}, "domains": {"none": {"rewards": ["format"]}}})
    model = ModelSpec(folder, prompt_format, DEVICE, DTYPE)
    backend = make_backend({}, BackendSpec(config, model, trains=True))
    return Side(backend, EmbeddedEngine(model, LayerRunner(compile=ON_GPU)))


def speedup(name: str, job: Callable[[Side], object], sides: dict[str, Side], rounds: int) -> dict[str, float]:
    """How many times faster the family's own code does this job than the general path."""
    timers = {}
    for path, side in sides.items():
        timers[path] = partial(seconds_of, partial(job, side))
    alternate(timers, rounds=1)  # This warms both sides up.
    seconds = alternate(timers, rounds)
    return paired_ratio(f"{name}_vs_general", seconds["general"], seconds["own"])


def measure(
    sides: dict[str, Side], prompt_format: PromptFormat, workload: Workload, groups: int, rounds: int
) -> dict[str, float]:
    work = make_work(workload, prompt_format, uneven=False)
    requests = make_requests(workload, prompt_format, groups)
    sampling = Sampling(completions_per_prompt=workload.group_size, max_completion_tokens=workload.completion_tokens)

    def update(side: Side) -> None:
        product_pass(side.backend, work, "auto")

    def rollout(side: Side) -> None:
        generate(side.engine, requests, sampling)

    return speedup("update", update, sides, rounds) | speedup("rollout", rollout, sides, rounds)


def main() -> None:
    parser = benchmark_parser(__doc__, ["clevr"])
    parser.add_argument("--groups", type=int, default=4, help="how many groups each rollout has")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch))
        general_family = GeneralVision(folder, ProcessorOptions())
        general_family.is_tested = True  # Like a tested type, it may then use CUDA graphs.
        own_format = PromptFormat(load_family(folder))
        sides = {"own": make_side(folder, own_format), "general": make_side(folder, PromptFormat(general_family))}
        for name, workload in chosen_workloads(arguments).items():
            results[name] = measure(sides, own_format, workload, arguments.groups, arguments.rounds)
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
