"""Whether Qwen2.5-VL's own layers and image code pay, against the general path that any other model takes.

Both sides run the same weights through an update and through a rollout. They take turns.
"""

import tempfile
from functools import partial
from pathlib import Path

from update import make_work, product_pass
from workloads import (
    DEVICE,
    DTYPE,
    ON_GPU,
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


def main() -> None:
    parser = benchmark_parser(__doc__, ["clevr"])
    parser.add_argument("--groups", type=int, default=4, help="of each rollout")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(arguments.model or Path(scratch))
        config = load_config({"model": {"path": str(folder)}, "domains": {"none": {"rewards": ["format"]}}})
        general = GeneralVision(folder, ProcessorOptions())
        general.is_tested = True  # Like a tested type, it may then use CUDA graphs.
        families = {"own": load_family(folder), "general": general}
        models = {side: ModelSpec(folder, PromptFormat(family), DEVICE, DTYPE) for side, family in families.items()}
        backends = {side: make_backend({}, BackendSpec(config, model, trains=True)) for side, model in models.items()}
        engines = {side: EmbeddedEngine(model, LayerRunner(compile=ON_GPU)) for side, model in models.items()}
        prompt_format = models["own"].prompt_format
        for name, workload in chosen_workloads(arguments).items():
            work = make_work(workload, prompt_format, uneven=False)
            requests = make_requests(workload, prompt_format, arguments.groups)
            sampling = Sampling(
                completions_per_prompt=workload.group_size, max_completion_tokens=workload.completion_tokens
            )
            jobs = {
                "update": {side: partial(product_pass, backend, work, "auto") for side, backend in backends.items()},
                "rollout": {side: partial(generate, engine, requests, sampling) for side, engine in engines.items()},
            }
            results[name] = {}
            for job, sides in jobs.items():
                timed = {side: partial(seconds_of, run) for side, run in sides.items()}
                alternate(timed, rounds=1)  # This warms both sides up.
                seconds = alternate(timed, arguments.rounds)
                results[name] |= paired_ratio(f"{job}_vs_general", seconds["general"], seconds["own"])
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
