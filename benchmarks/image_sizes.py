"""How long `vlrl check` takes when the images all differ in size, against when they have one size.

    python benchmarks/image_sizes.py MODEL     # a vision model's folder or hub name; its weights are not read

Each check is a whole command with an empty cache. The two files have the same number of pixels on average.
"""

import argparse
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from workloads import alternate, paired_ratio, print_results

MEAN_SIZE = (640, 480)
SPREAD_PIXELS = 300


def random_size(generator: random.Random) -> tuple[int, int]:
    width, height = MEAN_SIZE
    width += generator.randint(-SPREAD_PIXELS, SPREAD_PIXELS)
    height += generator.randint(-SPREAD_PIXELS, SPREAD_PIXELS)
    return width, height


def write_config(model: str, sizes: list[tuple[int, int]], folder: Path) -> Path:
    """Write a row for each size, and return the path of a config that trains on those rows."""
    rows = []
    for index, size in enumerate(sizes):
        jpeg = io.BytesIO()
        Image.new("RGB", size, color=index).save(jpeg, "JPEG")
        rows.append({"image": jpeg.getvalue(), "problem": f"<image>What is in picture {index}?", "answer": str(index)})
    folder.mkdir()
    rows_path = folder / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(rows), rows_path)
    config = {
        "model": {"path": model},
        "data": {"train": str(rows_path), "max_prompt_tokens": 4096},
        "domains": {"all": {"rewards": ["gsm8k"]}},
    }
    config_path = folder / "config.yaml"
    config_path.write_text(json.dumps(config))
    return config_path


def check_seconds(config_path: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "vlrl", "check", str(config_path), f"data.cache_dir={cache}"]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    generator = random.Random(0)
    sizes = {
        "one_size": [MEAN_SIZE] * arguments.rows,
        "many_sizes": [random_size(generator) for _ in range(arguments.rows)],
    }
    with tempfile.TemporaryDirectory() as scratch:
        sides = {}
        for name, side_sizes in sizes.items():
            config_path = write_config(arguments.model, side_sizes, Path(scratch, name))
            sides[name] = partial(check_seconds, config_path)
        seconds = alternate(sides, arguments.rounds)
    result = {f"{name}_seconds": statistics.median(rounds) for name, rounds in seconds.items()}
    result |= paired_ratio("many_vs_one", seconds["many_sizes"], seconds["one_size"])
    print_results({"check": result}, arguments.json)


if __name__ == "__main__":
    main()
