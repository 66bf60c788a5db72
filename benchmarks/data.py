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

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIZES = (5_000, 50_000)
IMAGE_SIDE = 168
STEPS = 100
MAX_MEMORY_RATIO = 1.25
MAX_TIME_PER_ROW_RATIO = 1.25


def write_rows(path: Path, count: int) -> None:
    """One row group of distinct images: the hardest layout for a reader."""
    random = np.random.default_rng(0)

    def row(index: int) -> dict:
        noise = Image.fromarray(random.integers(0, 256, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8))
        noise.save(buffer := io.BytesIO(), "JPEG")
        image = {"bytes": buffer.getvalue(), "path": f"{index}.jpg"}
        return {"images": [image], "problem": f"<image>What is in picture {index}?", "answer": str(index)}

    batches = [pa.RecordBatch.from_pylist([row(start + n) for n in range(1000)]) for start in range(0, count, 1000)]
    pq.write_table(pa.Table.from_batches(batches), path, row_group_size=count)


def read_rows(model: str, path: Path) -> dict[str, float]:
    from vlrl.config import Config
    from vlrl.data import Sampler, check_data
    from vlrl.processing.prompts import PromptFormat

    data = {"train": str(path), "workers": 2, "cache_dir": str(path.parent)}
    config = Config.model_validate({"model": {"path": model}, "data": data, "domains": {"all": {"rewards": ["gsm8k"]}}})
    prompt_format = PromptFormat.load(model, None, IMAGE_SIDE**2)
    times = [time.perf_counter()]
    with check_data(config, prompt_format, ["train"]) as check:
        times.append(time.perf_counter())
        rows = sum(map(len, check.dataset("train").batches(256)))
        assert rows == pq.read_metadata(path).num_rows
        times.append(time.perf_counter())
        sampler = Sampler(check.dataset("train"), config)
        for step in range(1, STEPS + 1):
            sampler.prompts(step)
        times.append(time.perf_counter())
    check_data(config, prompt_format, ["train"]).close()
    times.append(time.perf_counter())
    return dict(zip(("check", "pass", "steps", "cached"), np.diff(times).tolist(), strict=True))


def measure(model: str, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(path := Path(folder) / "rows.parquet", count)
        child = psutil.Popen([sys.executable, __file__, model, "--read", path], stdout=subprocess.PIPE)
        peak_bytes = workers_peak_bytes = 0
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # A child that has not yet started its own program still shares its parent's memory.
                workers = [worker for worker in child.children(recursive=True) if worker.cmdline() != child.cmdline()]
                workers_bytes = sum(worker.memory_info().rss for worker in workers)
                peak_bytes = max(peak_bytes, workers_bytes + child.memory_info().rss)
                workers_peak_bytes = max(workers_peak_bytes, workers_bytes)
            time.sleep(0.02)
        if child.returncode:
            sys.exit(f"reading {count} rows failed")
        sizes = {"file": path.stat().st_size, "peak": peak_bytes, "workers": workers_peak_bytes}
        return json.load(child.stdout) | {name: size / 2**20 for name, size in sizes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        print(json.dumps(read_rows(args.model, args.read)))
        return
    small, large = results = [measure(args.model, count) for count in SIZES]
    print("  rows  file MiB  peak MiB  in workers  check s  pass s  ms per step  cached check s")
    for count, r in zip(SIZES, results, strict=True):
        print(
            f"{count:6}  {r['file']:8.0f}  {r['peak']:8.0f}  {r['workers']:10.0f}  {r['check']:7.1f}  {r['pass']:6.1f}"
            f"  {1000 * r['steps'] / STEPS:11.1f}  {r['cached']:14.3f}"
        )
    memory_ratio = large["peak"] / small["peak"]
    time_ratio = (large["check"] + large["pass"]) / (small["check"] + small["pass"]) * SIZES[0] / SIZES[1]
    print(f"peak memory: x{memory_ratio:.2f} (at most {MAX_MEMORY_RATIO})")
    print(f"time per row: x{time_ratio:.2f} (at most {MAX_TIME_PER_ROW_RATIO})")
    sys.exit(memory_ratio > MAX_MEMORY_RATIO or time_ratio > MAX_TIME_PER_ROW_RATIO)


if __name__ == "__main__":
    main()
