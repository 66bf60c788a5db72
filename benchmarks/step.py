"""Whole GRPO steps by stage, with a KL reference, beside TRL's GRPOTrainer generating with transformers.

Each side runs in a process of its own. The first step warms up and is not counted.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from workloads import DTYPE, GROUP_SIZE, ON_GPU, WORKLOADS, Workload, print_results, write_model

KL_COEF = 0.001
REWARD = "import zlib\n\n\ndef scatter(sample):\n    return zlib.crc32(sample.response.encode()) / 2**32\n"


def run_vlrl(
    workload: Workload, model: Path, scratch: Path, groups: int, steps: int, overrides: list[str]
) -> dict[str, float]:
    import vlrl
    from vlrl.models.attention import AttentionPlan
    from vlrl.runs.records import Records
    from vlrl.training.backend import Backend

    def png(row: int) -> bytes:
        workload.image(row).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    rows = [{"prompt": f"<image>{workload.question(n)}", "image": png(n), "answer": ""} for n in range(groups * steps)]
    pq.write_table(pa.Table.from_pylist(rows), scratch / "rows.parquet")
    (scratch / "reward.py").write_text(REWARD)
    calls: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def clock(owner: type, name: str, stage: str) -> None:
        plain = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            started, result = time.perf_counter(), plain(*arguments, **options)
            calls[stage].append((started, time.perf_counter()))
            return result

        setattr(owner, name, timed)

    clock(Records, "step", "logging")
    clock(Backend, "_build", "packing")
    clock(AttentionPlan, "prefixed", "packing")
    run = vlrl.train(
        {
            "output_dir": str(scratch / "run"),
            "model": {"path": str(model)},
            "data": {"train": str(scratch / "rows.parquet"), "cache_dir": str(scratch / "cache")},
            "domains": {"all": {"rewards": [f"{scratch}/reward.py:scatter"]}},
            "rollout": {"prompts_per_step": groups, "max_completion_tokens": workload.completion_tokens},
            "grpo": {"kl_coef": KL_COEF},
            "checkpoint": {"every_steps": 0},
        },
        overrides,
    )
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][1:]
    assert all(line["length/mean"] == workload.completion_tokens for line in lines)
    warm, end = calls["logging"][0][1], calls["logging"][-1][1]
    seconds = {
        key: statistics.fmean(line[f"time/{key}"] for line in lines)
        for key in ("data", "generate", "score", "reference", "update")
    }
    seconds |= {stage: sum(b - a for a, b in spans if a > warm) / len(lines) for stage, spans in calls.items()}
    step = (end - warm) / len(lines)
    return {
        "step_seconds": step,
        **{f"{stage}_seconds": value for stage, value in seconds.items()},
        "host_share": sum(seconds[stage] for stage in ("data", "score", "packing", "logging")) / step,
        "peak_memory_gib": lines[-1]["memory/peak_gib"],
    }


def run_trl(
    workload: Workload, model: Path, scratch: Path, groups: int, steps: int, micro_batch: int
) -> dict[str, float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from vlrl.demo.model import SPECIAL_TOKENS

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length while generating
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    processor = transformers.AutoProcessor.from_pretrained(model)
    processor.tokenizer.eos_token, processor.tokenizer.padding_side = "<|im_end|>", "left"
    rows = [
        {"prompt": [{"role": "user", "content": workload.question(n)}], "image": workload.image(n)}
        for n in range(groups * steps)
    ]
    GRPOTrainer(
        model=str(model),
        processing_class=processor,
        reward_funcs=lambda completions, **_: [zlib.crc32(str(own).encode()) / 2**32 for own in completions],
        train_dataset=Dataset.from_list(rows),
        callbacks=[Clock()],
        args=GRPOConfig(
            str(scratch / "trl"),
            model_init_kwargs={"dtype": DTYPE},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=groups * GROUP_SIZE // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.completion_tokens,
            generation_kwargs={"suppress_tokens": processor.tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS)},
            beta=KL_COEF,
            max_steps=steps,
            bf16=ON_GPU,
            use_cpu=not ON_GPU,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
        ),
    ).train()
    return {"step_seconds": (ends[-1] - ends[0]) / (steps - 1)}


def in_own_process(name: str, model: Path, side: str) -> dict[str, float] | None:
    """None if it ran out of memory."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            __file__,
            *sys.argv[1:],
            "--model",
            str(model),
            "--workloads",
            name,
            "--one",
            side,
            scratch,
        ]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return json.loads((Path(scratch) / "result.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for vlrl's side")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--groups", type=int, default=16 if ON_GPU else 2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--completion-tokens", type=int, help="in place of the workload's")
    parser.add_argument(
        "--trl-micro-batches", type=int, nargs="*", default=[2, 4, 8], help="the best counts; none skips TRL"
    )
    parser.add_argument("--model", type=Path, help="a folder in which to keep the random model between runs")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        (side, scratch), workload = arguments.one, WORKLOADS[arguments.workloads[0]]
        workload = replace(workload, completion_tokens=arguments.completion_tokens or workload.completion_tokens)
        given = workload, arguments.model, Path(scratch), arguments.groups, arguments.steps
        try:
            result = run_vlrl(*given, arguments.overrides) if side == "vlrl" else run_trl(*given, int(side))
        except torch.OutOfMemoryError:
            result = None
        (Path(scratch) / "result.json").write_text(json.dumps(result))
        return
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(arguments.model or Path(scratch))
        torch.cuda.empty_cache()
        for name in arguments.workloads:
            own = in_own_process(name, model, "vlrl") or sys.exit(f"vlrl ran out of memory on {name}")
            tried = (in_own_process(name, model, str(size)) for size in arguments.trl_micro_batches)
            trl = min((found["step_seconds"] for found in tried if found), default=None)
            results[name] = {**own, "trl_step_seconds": trl, "vs_trl": trl and trl / own["step_seconds"]}
    print_results(results, arguments.json)


if __name__ == "__main__":
    main()
