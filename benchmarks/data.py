"""Peak memory and time to check and read 5,000 and 50,000 image rows.

    python benchmarks/data.py MODEL     # a vision model's folder or hub name; only its tokenizer is read

Each size runs in a fresh process with an empty cache: the check, one pass over every row, then 100 random steps.
Memory is the resident size of that process and its workers together, sampled every 20 ms.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIZES = (5_000, 50_000)
IMAGE_SIDE = 168
STEPS = 100
ROWS_PER_BATCH = 1000
MAX_MEMORY_RATIO = 1.25
MAX_TIME_PER_ROW_RATIO = 1.25


def noise_row(index: int, random: np.random.Generator) -> dict[str, Any]:
    pixels = random.integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG")
    image = {"bytes": jpeg.getvalue(), "path": f"{index}.jpg"}
    return {"images": [image], "problem": f"<image>What is in picture {index}?", "answer": str(index)}


def write_rows(path: Path, count: int) -> None:
    """Write distinct images as one row group, which is the hardest layout for a reader."""
    random = np.random.default_rng(0)
    batches = []
    for start in range(0, count, ROWS_PER_BATCH):
        rows = [noise_row(index, random) for index in range(start, start + ROWS_PER_BATCH)]
        batches.append(pa.RecordBatch.from_pylist(rows))
    pq.write_table(pa.Table.from_batches(batches), path, row_group_size=count)


def read_rows(model: str, path: Path) -> dict[str, float]:
    """Return the seconds of each phase. This is what the measured process runs."""
    from vlrl.config import Config
    from vlrl.data import Sampler, check_data
    from vlrl.processing.prompts import PromptFormat

    data = {"train": str(path), "workers": 2, "cache_dir": str(path.parent)}
    config = Config.model_validate({"model": {"path": model}, "data": data, "domains": {"all": {"rewards": ["gsm8k"]}}})
    prompt_format = PromptFormat.load(model, None, IMAGE_SIDE**2)
    seconds = {}
    started = time.perf_counter()
    with check_data(config, prompt_format, ["train"]) as check:
        seconds["check"] = time.perf_counter() - started

        started = time.perf_counter()
        row_count = sum(len(batch) for batch in check.dataset("train").batches(256))
        assert row_count == pq.read_metadata(path).num_rows
        seconds["pass"] = time.perf_counter() - started

        started = time.perf_counter()
        sampler = Sampler(check.dataset("train"), config)
        for step in range(1, STEPS + 1):
            sampler.prompts(step)
        seconds["steps"] = time.perf_counter() - started
        started = time.perf_counter()
    check_data(config, prompt_format, ["train"]).close()
    seconds["cached"] = time.perf_counter() - started
    return seconds


def watch_memory(reader: psutil.Popen) -> dict[str, float]:
    """Wait for the reader to end, and return the peak of its memory with its workers', and of theirs alone."""
    peak_bytes = 0
    workers_peak_bytes = 0
    while reader.poll() is None:
        with suppress(psutil.NoSuchProcess):
            # A child that has not yet started its own program still shares its parent's memory.
            workers = [child for child in reader.children(recursive=True) if child.cmdline() != reader.cmdline()]
            workers_bytes = sum(worker.memory_info().rss for worker in workers)
            peak_bytes = max(peak_bytes, workers_bytes + reader.memory_info().rss)
            workers_peak_bytes = max(workers_peak_bytes, workers_bytes)
        time.sleep(0.02)
    return {"peak_mib": peak_bytes / 2**20, "workers_mib": workers_peak_bytes / 2**20}


def measure(model: str, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.parquet"
        write_rows(path, count)
        reader = psutil.Popen([sys.executable, __file__, model, "--read", path], stdout=subprocess.PIPE)
        memory = watch_memory(reader)
        if reader.returncode:
            sys.exit(f"reading {count} rows failed")
        seconds = json.load(reader.stdout)
        return {**seconds, **memory, "file_mib": path.stat().st_size / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        print(json.dumps(read_rows(arguments.model, arguments.read)))
        return
    results = {count: measure(arguments.model, count) for count in SIZES}
    print("  rows  file MiB  peak MiB  in workers  check s  pass s  ms per step  cached check s")
    seconds_per_row = {}
    for count, result in results.items():
        step_ms = 1000 * result["steps"] / STEPS
        print(
            f"{count:6}  {result['file_mib']:8.0f}  {result['peak_mib']:8.0f}  {result['workers_mib']:10.0f}"
            f"  {result['check']:7.1f}  {result['pass']:6.1f}  {step_ms:11.1f}  {result['cached']:14.3f}"
        )
        seconds_per_row[count] = (result["check"] + result["pass"]) / count
    few, many = SIZES
    memory_ratio = results[many]["peak_mib"] / results[few]["peak_mib"]
    time_ratio = seconds_per_row[many] / seconds_per_row[few]
    print(f"peak memory: x{memory_ratio:.2f} (at most {MAX_MEMORY_RATIO})")
    print(f"time per row: x{time_ratio:.2f} (at most {MAX_TIME_PER_ROW_RATIO})")
    sys.exit(memory_ratio > MAX_MEMORY_RATIO or time_ratio > MAX_TIME_PER_ROW_RATIO)


if __name__ == "__main__":
    main()
