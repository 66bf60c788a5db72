"""All that needs a GPU, most informative first: the tests, the benchmarks, and `vlrl plan` against measured peaks.

A stage that fails or takes too long does not stop the others. The results go into one file, which is rewritten after
each stage and can be attached to a bug report. Without a GPU this is a dry run, of the same commands in miniature.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
STAGE_SECONDS = 570
_LOG_CHARACTERS = 20_000  # So much of the end of a stage's output is kept.
_PACKAGES = ("vlrl", "torch", "triton", "transformers", "vllm", "ray", "megatron-core", "peft", "trl", "fla-core")
_OFFLINE = str(ROOT / "scripts" / "offline.sh")
_MEMORY_SETTINGS = {
    "full": [],
    "recompute": ["train.recompute=full", "model.freeze_vision=true", "train.max_tokens_per_pack=8192"],
    "lora": ["model.lora.rank=32"],
}


class Stage(NamedTuple):
    """One command of the check."""

    name: str
    command: list[str]
    needs: tuple[str, ...] = ()
    """The stage is skipped if one of these modules is not installed."""


def stages(models: Path, dry_run: bool) -> Iterator[Stage]:
    def tests(marks: str, *paths: str) -> list[str]:
        only_list = ["--collect-only"] if dry_run else []
        return [_OFFLINE, sys.executable, "-m", "pytest", "-q", "--tb=short", *only_list, "-m", marks, *paths]

    def benchmark(name: str, workloads: str, *words: str, family: str = "qwen2_5_vl") -> list[str]:
        workload_names = workloads.split()
        miniature = []
        if dry_run:
            workload_names = ["clevr"]
            miniature = ["--rounds=1", "--completion-tokens=4"]
            if name != "update":
                miniature.append("--groups=1")
        options = ["--workloads", *workload_names, f"--model={models / family}", "--json", *miniature]
        return [_OFFLINE, sys.executable, f"benchmarks/{name}.py", *options, *words]

    yield Stage("tests-kernels", tests("gpu and not vllm", "tests/gpu/test_cuda.py"))
    yield Stage("tests-memory", tests("gpu and not vllm", "--ignore=tests/gpu"))
    yield Stage("tests-runs", tests("gpu and not vllm", "tests/gpu", "--ignore=tests/gpu/test_cuda.py"))
    yield Stage("tests-weight-transfer", tests("gpu and vllm"), ("vllm",))
    yield Stage("update", benchmark("update", "clevr detection math", "--no-stock"))
    yield Stage("decode", benchmark("decode", "clevr detection"))
    yield Stage("step", benchmark("step", "clevr", "--rounds=1", "--trl-micro-batches=8"), ("trl",))
    yield Stage("update-qwen3.5", benchmark("update", "clevr", "--no-stock", "--family=qwen3_5", family="qwen3_5"))
    if not dry_run:  # In a dry run, these would only repeat the stage `update`.
        yield Stage("update-zoom", benchmark("update", "zoom", "--no-stock"))
        yield Stage("update-long-prompt", benchmark("update", "long_prompt", "--no-stock", "--pack-tokens=4352"))
    yield Stage("engines", benchmark("engines", "clevr"), ("vllm",))
    memory_settings = ["full"] if dry_run else list(_MEMORY_SETTINGS)
    for name in memory_settings:
        command = benchmark("step", "detection", "--rounds=1", "--trl-micro-batches", "--", *_MEMORY_SETTINGS[name])
        needs = ("peft",) if name == "lora" else ()
        yield Stage(f"plan-{name}", command, needs)
    yield Stage("tests-vllm-engine", tests("vllm", "tests/vllm/test_engine.py"), ("vllm", "ray"))
    yield Stage("tests-vllm-server", tests("vllm", "tests/vllm/test_server.py"), ("vllm",))


def run_stage(stage: Stage, limit_seconds: float) -> dict[str, Any]:
    absent = [module for module in stage.needs if not importlib.util.find_spec(module)]
    if absent:
        return {"status": "skipped", "log": f"needs {', '.join(absent)}"}
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen(stage.command, cwd=ROOT, stdout=out, stderr=err, start_new_session=True)
        try:
            exit_status = process.wait(limit_seconds)
            status = "passed" if exit_status == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:  # Whatever it left running would hold the GPU during the next stage.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        err.seek(0)
        printed = out.read()
        log = err.read()
    result: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - started)}
    with suppress(ValueError):  # Benchmarks print JSON. What the tests print goes into the log.
        result["figures"] = json.loads(printed)
        printed = ""
    return result | {"command": " ".join(stage.command), "log": (log + printed)[-_LOG_CHARACTERS:]}


def describe_machine() -> dict[str, Any]:
    """List the versions and the GPUs without torch, which would take some of a GPU's memory from the stages."""
    machine: dict[str, Any] = {"platform": platform.platform(), "python": platform.python_version(), "gpus": []}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        machine["gpus"] = subprocess.check_output(query, text=True, timeout=60).splitlines()
    return machine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=[stage.name for stage in stages(ROOT, False)], metavar="STAGE")
    parser.add_argument("--stage-seconds", type=float, default=STAGE_SECONDS)
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, even if there is a GPU")
    arguments = parser.parse_args()
    machine = describe_machine()
    dry_run = arguments.dry_run or not machine["gpus"]
    if dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print("A dry run on the CPU: the GPU tests are only listed, and the figures mean nothing.")
    results: dict[str, Any] = {}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as models:
        for stage in stages(Path(models), dry_run):
            if arguments.only and stage.name not in arguments.only:
                continue
            print(f"{stage.name:24}", end="", flush=True)
            results[stage.name] = run_stage(stage, arguments.stage_seconds)
            print(results[stage.name]["status"])
            report = {"dry_run": dry_run, "machine": machine, "stages": results}
            arguments.output.write_text(json.dumps(report, indent=1))
    print(f"Results: {arguments.output}")
    has_failed = any(result["status"] in ("failed", "timed out") for result in results.values())
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
