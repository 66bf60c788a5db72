"""Whole GRPO steps by stage, with a KL reference, beside TRL's GRPOTrainer generating with transformers.

Each side runs in a process of its own, whose first step warms up and is not counted. The sides then take turns.
With `--bccd`, the pretrained SmolVLM describes that data set's photos, in place of the random model and its workloads.
"""

import argparse
import io
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image
from workloads import (
    DTYPE,
    GROUP_SIZE,
    ON_GPU,
    ONE_TURN,
    WORKLOADS,
    Workload,
    alternate,
    benchmark_parser,
    chosen_workloads,
    paired_ratio,
    print_results,
    write_model,
)

KL_COEF = 0.001
OUT_OF_MEMORY = 3  # A side that runs out of memory exits with this status.
STAGES = ("data", "generate", "score", "reference", "update")
HOST_STAGES = ("data", "score", "packing", "logging")  # A GPU has nothing to do during these.
REWARD = "import zlib\n\n\ndef scatter(sample):\n    return zlib.crc32(sample.response.encode()) / 2**32\n"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


@dataclass(frozen=True)
class Photos:
    """Real photos for a pretrained model, each seen as one tile. Neither side may stop a completion early."""

    folder: Path
    completion_tokens: int

    def image(self, row: int) -> Image.Image:
        paths = sorted((self.folder / "JPEGImages").glob("*.jpg"))
        return Image.open(paths[row % len(paths)]).convert("RGB")

    def question(self, row: int) -> str:
        return "Which kinds of blood cell are in this photo, and how many of each?"


class Job(NamedTuple):
    """What each side trains on, and for how long."""

    workload: Workload | Photos
    model: Path
    scratch: Path
    groups_per_step: int
    steps: int

    @property
    def row_count(self) -> int:
        return self.groups_per_step * self.steps


class Turns:
    """A side's end of the pipes: after each step it reports, and waits for its next turn."""

    def __init__(self) -> None:
        # The reports keep the standard output to themselves. Whatever the trainer prints goes to the standard error.
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._began = time.perf_counter()

    def step_seconds(self) -> float:
        """How long the step that is now ending has taken."""
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - self._began

    def report_and_wait(self, figures: dict[str, float]) -> None:
        print(json.dumps(figures), file=self._reports)
        if not sys.stdin.readline():  # The other end has closed the pipe, so there are no more turns.
            sys.exit()
        self._began = time.perf_counter()


class Side:
    """The other end of the pipes. Two sides do not fit on one GPU, so there each turn starts a new process.

    A side's name is "vlrl", or else the size of TRL's micro-batches.
    """

    def __init__(self, model: Path, workload: str, name: str) -> None:
        # These options go ahead of the user's words, because after a `--` they would be taken for overrides.
        self._command = [sys.executable, __file__, "--side", workload, name, "--model", str(model), *sys.argv[1:]]
        self._process: subprocess.Popen[str] | None = None

    def step(self) -> dict[str, float]:
        """Let the side take one step, and return its figures. The seconds are NaN if it ran out of memory."""
        report = self._next_report()
        if ON_GPU or not report:
            self.close()
        if not report:
            return {"step_seconds": math.nan}
        return json.loads(report)

    def _next_report(self) -> str:
        """The line that the side prints after its next step. It is empty if the side has exited."""
        if self._process is None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            warm_up_report = self._process.stdout.readline()
            if not warm_up_report:
                return ""
        print(file=self._process.stdin, flush=True)  # An empty line gives the side its turn.
        return self._process.stdout.readline()

    def close(self) -> None:
        process = self._process
        if process is None:
            return
        self._process = None
        process.communicate()
        if process.returncode not in (0, OUT_OF_MEMORY):
            raise subprocess.CalledProcessError(process.returncode, self._command)


class Stopwatch:
    """Adds up the time spent in methods of vlrl that have no `time/` metric of their own."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def watch(self, owner: type, method_name: str, stage: str) -> None:
        method = getattr(owner, method_name)
        self._seconds[stage] = 0.0

        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **options)
            self._seconds[stage] += time.perf_counter() - started
            return result

        setattr(owner, method_name, timed)

    def lap(self) -> dict[str, float]:
        """Return each stage's seconds since the last lap."""
        seconds = self._seconds
        self._seconds = dict.fromkeys(seconds, 0.0)
        return seconds


def write_rows(job: Job, path: Path) -> None:
    rows = []
    for row in range(job.row_count):
        png = io.BytesIO()
        job.workload.image(row).save(png, "PNG")
        rows.append({"prompt": f"<image>{job.workload.question(row)}", "image": png.getvalue(), "answer": ""})
    pq.write_table(pa.Table.from_pylist(rows), path)


def vlrl_config(job: Job) -> dict[str, Any]:
    """Write the rows and the reward into the scratch folder, and return a config that trains on them."""
    workload = job.workload
    rows_path = job.scratch / "rows.parquet"
    write_rows(job, rows_path)
    reward_path = job.scratch / "reward.py"
    reward_path.write_text(REWARD)
    model: dict[str, Any] = {"path": str(job.model)}
    data = {"train": str(rows_path), "cache_dir": str(job.scratch / "cache"), "max_images_per_prompt": 1}
    if isinstance(workload, Photos):
        model["processor_args"] = ONE_TILE
    else:
        data["max_pixels"] = math.prod(workload.image_size)
        data["max_prompt_tokens"] = workload.prompt_tokens
    return {
        "output_dir": str(job.scratch / "run"),
        "model": model,
        "data": data,
        "domains": {"all": {"rewards": [f"{reward_path}:scatter"]}},
        "rollout": {"prompts_per_step": job.groups_per_step, "max_completion_tokens": workload.completion_tokens},
        "grpo": {"kl_coef": KL_COEF},
        "checkpoint": {"every_steps": 0},
    }


def ignore_stop_tokens() -> None:
    """Make the embedded engine sample every completion to its full length."""
    from vlrl.engines.embedded.batch import Batch

    make_batch = Batch.__init__

    def without_stop_tokens(batch: Batch, decoder: Any, cache: Any, stop_tokens: Any, paused: Any) -> None:
        make_batch(batch, decoder, cache, frozenset(), paused)

    Batch.__init__ = without_stop_tokens


def report_each_vlrl_step(job: Job, turns: Turns, planned_gib: float) -> None:
    """Hook into the place where a run records a step, since that is where the step ends."""
    from vlrl.models.attention import AttentionPlan
    from vlrl.monitoring.records import Records
    from vlrl.training.backend import Backend

    stopwatch = Stopwatch()
    stopwatch.watch(Records, "step", "logging")
    stopwatch.watch(Backend, "_build", "packing")
    stopwatch.watch(AttentionPlan, "prefixed", "packing")
    record = Records.step

    def record_and_report(records: Records, metrics: dict[str, float], *rest: Any) -> None:
        record(records, metrics, *rest)
        assert metrics["length/mean"] == job.workload.completion_tokens
        step_seconds = turns.step_seconds()
        stage_seconds = {stage: metrics[f"time/{stage}"] for stage in STAGES}
        stage_seconds |= stopwatch.lap()
        figures = {"step_seconds": step_seconds}
        for stage, seconds in stage_seconds.items():
            figures[f"{stage}_seconds"] = seconds
        figures["peak_memory_gib"] = metrics["memory/peak_gib"]
        if ON_GPU:  # `vlrl plan` estimates only a GPU's memory.
            figures["planned_gib"] = planned_gib
            figures["peak_vs_plan"] = metrics["memory/peak_gib"] / planned_gib
        figures["host_share"] = sum(stage_seconds[stage] for stage in HOST_STAGES) / step_seconds
        turns.report_and_wait(figures)

    Records.step = record_and_report


def run_vlrl(job: Job, turns: Turns, overrides: list[str]) -> None:
    import vlrl
    from vlrl.commands.plan import plan
    from vlrl.config import load_config

    config = vlrl_config(job)
    if isinstance(job.workload, Photos):
        ignore_stop_tokens()
    planned_gib = plan(load_config(config, overrides), None)["gpu_gib"]
    report_each_vlrl_step(job, turns, planned_gib)
    vlrl.train(config, overrides)


def scatter(completions: list[Any], **columns: Any) -> list[float]:
    """`REWARD` as TRL takes it: a number that costs no time, and that differs within a group."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def run_trl(job: Job, turns: Turns, micro_batch: int) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from vlrl.demo.model import SPECIAL_TOKENS

    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would plan anew for every length while generating.

    class ReportEachStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.report_and_wait({"step_seconds": turns.step_seconds()})

    workload = job.workload
    if isinstance(workload, Photos):
        processor = transformers.AutoProcessor.from_pretrained(job.model, **ONE_TILE)
        never_sampled = list(processor.tokenizer.added_tokens_decoder)
    else:
        processor = transformers.AutoProcessor.from_pretrained(job.model)
        processor.tokenizer.eos_token = "<|im_end|>"
        never_sampled = processor.tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS)
    processor.tokenizer.padding_side = "left"
    rows = []
    for row in range(job.row_count):
        prompt = [{"role": "user", "content": workload.question(row)}]
        rows.append({"prompt": prompt, "image": workload.image(row)})
    config = GRPOConfig(
        str(job.scratch / "trl"),
        model_init_kwargs={"dtype": DTYPE},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.groups_per_step * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.completion_tokens,
        generation_kwargs={"suppress_tokens": never_sampled},
        beta=KL_COEF,
        max_steps=job.steps,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model=str(job.model),
        processing_class=processor,
        reward_funcs=scatter,
        train_dataset=Dataset.from_list(rows),
        callbacks=[ReportEachStep()],
        args=config,
    )
    trainer.train()


def run_side(arguments: argparse.Namespace) -> None:
    """This is what the process of one side runs."""
    workload_name, side_name = arguments.side
    turns = Turns()
    if arguments.bccd:
        completion_tokens = arguments.completion_tokens or WORKLOADS["clevr"].completion_tokens
        workload = Photos(arguments.bccd, completion_tokens)
    else:
        workload = chosen_workloads(arguments)[workload_name]
    steps = arguments.rounds + 2  # One step warms up, and the last is never reached.
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(workload, arguments.model, Path(scratch), arguments.groups, steps)
        try:
            if side_name == "vlrl":
                run_vlrl(job, turns, arguments.overrides)
            else:
                run_trl(job, turns, micro_batch=int(side_name))
        except torch.OutOfMemoryError:
            sys.exit(OUT_OF_MEMORY)


def fastest_trl_side(first_round: dict[str, dict[str, float]]) -> str | None:
    """The name of TRL's fastest side. It is None if TRL was skipped, or if every side ran out of memory."""
    seconds = {}
    for name, figures in first_round.items():
        if name != "vlrl" and not math.isnan(figures["step_seconds"]):
            seconds[name] = figures["step_seconds"]
    return min(seconds, key=seconds.get, default=None)


def measure(model: Path, workload: str, micro_batches: list[int], rounds: int) -> dict[str, float | None]:
    """Every side takes part in the first round. After that, only TRL's fastest takes turns with vlrl."""
    with ExitStack() as stack:
        sides = {}
        for name in [*map(str, micro_batches), "vlrl"]:
            sides[name] = stack.enter_context(closing(Side(model, workload, name)))
        first_round = {name: side.step() for name, side in sides.items()}
        trl_name = fastest_trl_side(first_round)
        remaining = {"vlrl": sides["vlrl"].step}
        if trl_name:
            remaining[trl_name] = sides[trl_name].step
        later_rounds = alternate(remaining, rounds - 1)

    vlrl_steps = [first_round["vlrl"], *later_rounds["vlrl"]]
    vlrl_seconds = [step["step_seconds"] for step in vlrl_steps]
    if any(map(math.isnan, vlrl_seconds)):
        sys.exit(f"vlrl ran out of memory on {workload}")
    result = {}
    for key in vlrl_steps[0]:
        result[key] = statistics.median(step[key] for step in vlrl_steps)
    if not trl_name:
        return result | {"trl_step_seconds": None, "vs_trl": None}

    trl_steps = [first_round[trl_name], *later_rounds[trl_name]]
    trl_seconds = [step["step_seconds"] for step in trl_steps]
    result["trl_micro_batch"] = int(trl_name)
    result["trl_step_seconds"] = statistics.median(trl_seconds)
    return result | paired_ratio("vs_trl", trl_seconds, vlrl_seconds)


def rounds_in(steps: str) -> int:
    """The first step warms up, and each of the others is a round."""
    return max(1, int(steps) - 1)


def main() -> None:
    parser = benchmark_parser(__doc__, ONE_TURN)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for vlrl's side")
    parser.add_argument("--groups", type=int, default=16 if ON_GPU else 2)
    parser.add_argument("--steps", type=rounds_in, dest="rounds", help="the rounds plus one step to warm up")
    parser.add_argument(
        "--trl-micro-batches",
        type=int,
        nargs="*",
        default=[2, 4, 8],
        help="the sizes to try, of which the fastest in the first round counts; with no size, TRL is skipped",
    )
    parser.add_argument("--bccd", type=Path, help="the folder of the BCCD data set that holds JPEGImages")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        run_side(arguments)
        return
    results = {}
    if arguments.bccd:
        from vlrl.models.folders import model_folder

        model = arguments.model or model_folder(SMOLVLM)
        results["bccd"] = measure(model, "bccd", arguments.trl_micro_batches, arguments.rounds)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            model = write_model(arguments.model or Path(scratch))
            torch.cuda.empty_cache()
            for name in arguments.workloads:
                results[name] = measure(model, name, arguments.trl_micro_batches, arguments.rounds)
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
