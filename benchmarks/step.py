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
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
OUT_OF_MEMORY = 3  # a side's exit status
STAGES = ("data", "generate", "score", "reference", "update")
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


class Turns:
    """A side's end of the pipes: after each step it reports, and waits for its next turn."""

    def __init__(self) -> None:
        self._results = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._began = time.perf_counter()

    def end_step(self, figures: Callable[[float], dict[str, float]] = lambda _: {}) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._began
        print(json.dumps({"step_seconds": seconds, **figures(seconds)}), file=self._results)
        if not sys.stdin.readline():
            sys.exit()
        self._began = time.perf_counter()


class Side:
    """The other end. Two sides do not fit on one GPU, so there each turn starts a new process."""

    def __init__(self, model: Path, workload: str, name: str) -> None:
        # Ahead of the user's words: after a `--` among those, they would be taken for overrides.
        self._command = [sys.executable, __file__, "--side", workload, name, "--model", str(model), *sys.argv[1:]]
        self._process: subprocess.Popen[str] | None = None

    def step(self) -> dict[str, float]:
        """NaN seconds if it ran out of memory."""
        warm, line = self._process is not None, ""
        if not warm:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            warm = bool(self._process.stdout.readline())
        if warm:
            print(file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
        if ON_GPU or not line:
            self.close()
        return json.loads(line) if line else {"step_seconds": math.nan}

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.communicate()
            if process.returncode not in (0, OUT_OF_MEMORY):
                raise subprocess.CalledProcessError(process.returncode, self._command)


def run_vlrl(
    workload: Workload | Photos, model: Path, scratch: Path, groups: int, steps: int, turns: Turns, overrides: list[str]
) -> None:
    import vlrl
    from vlrl.commands.plan import plan
    from vlrl.config import load_config
    from vlrl.engines.embedded.batch import Batch
    from vlrl.models.attention import AttentionPlan
    from vlrl.monitoring.records import Records
    from vlrl.training.backend import Backend

    def png(row: int) -> bytes:
        workload.image(row).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    rows = [{"prompt": f"<image>{workload.question(n)}", "image": png(n), "answer": ""} for n in range(groups * steps)]
    pq.write_table(pa.Table.from_pylist(rows), scratch / "rows.parquet")
    (scratch / "reward.py").write_text(REWARD)
    seconds = {"logging": 0.0, "packing": 0.0}

    def clock(owner: type, name: str, stage: str) -> None:
        plain = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = plain(*arguments, **options)
            seconds[stage] += time.perf_counter() - started
            return result

        setattr(owner, name, timed)

    def end_step(records: Records, metrics: dict[str, float], *rest: Any) -> None:
        record(records, metrics, *rest)
        assert metrics["length/mean"] == workload.completion_tokens
        stages = {stage: metrics[f"time/{stage}"] for stage in STAGES} | seconds
        on_host = sum(stages[stage] for stage in ("data", "score", "packing", "logging"))
        figures = {f"{stage}_seconds": value for stage, value in stages.items()}
        figures["peak_memory_gib"] = metrics["memory/peak_gib"]
        if ON_GPU:  # `vlrl plan` is of a GPU's memory
            figures |= {"planned_gib": planned_gib, "peak_vs_plan": metrics["memory/peak_gib"] / planned_gib}
        seconds.update(logging=0.0, packing=0.0)
        turns.end_step(lambda step_seconds: figures | {"host_share": on_host / step_seconds})

    clock(Records, "step", "logging")
    clock(Backend, "_build", "packing")
    clock(AttentionPlan, "prefixed", "packing")
    record, Records.step = Records.step, end_step
    model_section: dict[str, Any] = {"path": str(model)}
    limits = {"max_images_per_prompt": 1}
    if isinstance(workload, Photos):
        model_section["processor_args"] = ONE_TILE
        make_batch = Batch.__init__
        Batch.__init__ = lambda batch, decoder, cache, _, paused: make_batch(batch, decoder, cache, frozenset(), paused)
    else:
        limits |= {"max_pixels": math.prod(workload.image_size), "max_prompt_tokens": workload.prompt_tokens}
    outline = {
        "output_dir": str(scratch / "run"),
        "model": model_section,
        "data": {"train": str(scratch / "rows.parquet"), "cache_dir": str(scratch / "cache"), **limits},
        "domains": {"all": {"rewards": [f"{scratch}/reward.py:scatter"]}},
        "rollout": {"prompts_per_step": groups, "max_completion_tokens": workload.completion_tokens},
        "grpo": {"kl_coef": KL_COEF},
        "checkpoint": {"every_steps": 0},
    }
    planned_gib = plan(load_config(outline, overrides), None)["gpu_gib"]
    vlrl.train(outline, overrides)


def run_trl(
    workload: Workload | Photos, model: Path, scratch: Path, groups: int, steps: int, turns: Turns, micro_batch: int
) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from vlrl.demo.model import SPECIAL_TOKENS

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length while generating

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.end_step()

    if isinstance(workload, Photos):
        processor = transformers.AutoProcessor.from_pretrained(model, **ONE_TILE)
        never_sampled = list(processor.tokenizer.added_tokens_decoder)
    else:
        processor = transformers.AutoProcessor.from_pretrained(model)
        processor.tokenizer.eos_token = "<|im_end|>"
        never_sampled = processor.tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS)
    processor.tokenizer.padding_side = "left"
    rows = [
        {"prompt": [{"role": "user", "content": workload.question(n)}], "image": workload.image(n)}
        for n in range(groups * steps)
    ]
    GRPOTrainer(
        model=str(model),
        processing_class=processor,
        reward_funcs=lambda completions, **_: [zlib.crc32(str(text).encode()) / 2**32 for text in completions],
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
        args=GRPOConfig(
            str(scratch / "trl"),
            model_init_kwargs={"dtype": DTYPE},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=groups * GROUP_SIZE // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.completion_tokens,
            generation_kwargs={"suppress_tokens": never_sampled},
            beta=KL_COEF,
            max_steps=steps,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
        ),
    ).train()


def run_side(arguments: argparse.Namespace) -> None:
    workload_name, name = arguments.side
    turns = Turns()
    if arguments.bccd:
        workload = Photos(arguments.bccd, arguments.completion_tokens or WORKLOADS["clevr"].completion_tokens)
    else:
        workload = chosen_workloads(arguments)[workload_name]
    with tempfile.TemporaryDirectory() as scratch:
        steps = arguments.rounds + 2  # with the warm-up, and one that is never reached
        given = workload, arguments.model, Path(scratch), arguments.groups, steps, turns
        try:
            run_vlrl(*given, arguments.overrides) if name == "vlrl" else run_trl(*given, int(name))
        except torch.OutOfMemoryError:
            sys.exit(OUT_OF_MEMORY)


def measure(model: Path, workload: str, micro_batches: list[int], rounds: int) -> dict[str, float | None]:
    with ExitStack() as stack:
        sides = {
            str(name): stack.enter_context(closing(Side(model, workload, str(name))))
            for name in [*micro_batches, "vlrl"]
        }
        first = {name: side.step() for name, side in sides.items()}
        fitted = [name for name in first if name != "vlrl" and not math.isnan(first[name]["step_seconds"])]
        trl = min(fitted, key=lambda name: first[name]["step_seconds"], default=None)
        later = alternate({name: sides[name].step for name in ("vlrl", trl) if name}, rounds - 1)
    ours, theirs = ([first[name], *later[name]] if name else [] for name in ("vlrl", trl))
    our_seconds, their_seconds = ([step["step_seconds"] for step in steps] for steps in (ours, theirs))
    if any(map(math.isnan, our_seconds)):
        sys.exit(f"vlrl ran out of memory on {workload}")
    result = {key: statistics.median(step[key] for step in ours) for key in ours[0]}
    if not trl:
        return {**result, "trl_step_seconds": None, "vs_trl": None}
    result |= {"trl_micro_batch": int(trl), "trl_step_seconds": statistics.median(their_seconds)}
    return {**result, **paired_ratio("vs_trl", their_seconds, our_seconds)}


def main() -> None:
    parser = benchmark_parser(__doc__, ONE_TURN)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for vlrl's side")
    parser.add_argument("--groups", type=int, default=16 if ON_GPU else 2)
    parser.add_argument(
        "--steps", type=lambda text: max(1, int(text) - 1), dest="rounds", help="rounds and the warm-up"
    )
    parser.add_argument(
        "--trl-micro-batches",
        type=int,
        nargs="*",
        default=[2, 4, 8],
        help="the first round's best counts; none skips TRL",
    )
    parser.add_argument("--bccd", type=Path, help="the folder of the BCCD data set that holds JPEGImages")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return run_side(arguments)
    given = arguments.trl_micro_batches, arguments.rounds
    if arguments.bccd:
        from vlrl.models.folders import model_folder

        model = arguments.model or model_folder(SMOLVLM)
        return print_results({"bccd": measure(model, "bccd", *given)}, arguments.json)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(arguments.model or Path(scratch))
        torch.cuda.empty_cache()
        print_results({name: measure(model, name, *given) for name in arguments.workloads}, arguments.json)


if __name__ == "__main__":
    main()
