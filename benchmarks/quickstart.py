"""Does the quick start learn, and from the images? Exits 1 if a seed misses a target.

Each seed's held-out reward must rise by 0.2 in every domain. In counting and detection, at least half of that gain
must be gone with the images shuffled among the rows; with `--task zoom`, when the tool is not run.
With `--task maze`, the success rate must rise by 0.3, and blank observations must lose half of that.
With `--task video`, the reward must rise by 0.3, and shuffling the clips among the rows must lose half of that.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

import vlrl
from vlrl.runs.checkpoint import by_step


def shuffled_copy(source: Path, target: Path) -> str:
    table = pq.read_table(source)
    order = random.Random(0).sample(range(len(table)), len(table))
    pq.write_table(table.set_column(table.column_names.index("images"), "images", table["images"].take(order)), target)
    return str(target)


def blinding(task: str, folder: Path) -> str:
    """The override that takes away what the model should have learned to look at."""
    if task == "zoom":
        return "domains.zoom.max_turns=1"
    if task == "maze":
        return "domains.maze.environment.blank=true"
    names = ("counting-test.parquet", "detection-test.parquet")
    return "data.eval=" + json.dumps([shuffled_copy(folder / "scenes" / name, folder / name) for name in names])


def measure(arguments: argparse.Namespace, seed: int, folder: Path) -> bool:
    started = time.perf_counter()
    demo = ["demo", str(folder), "--task", arguments.task, f"seed={seed}", *arguments.overrides]
    subprocess.run([*arguments.command.split(), *demo], check=True, cwd=folder)
    seconds = time.perf_counter() - started
    first, *_, last = by_step(folder / "run" / "eval").values()
    before, after = (json.loads((path / "summary.json").read_text())["domains"] for path in (first, last))
    if arguments.task == "video":  # Its config sets `eval.blind`.
        blind = {"video": {"reward": after["video"]["blind_reward"]}}
    else:
        overrides = [f"model.path={folder}/run/model", f"output_dir={folder}/blind", blinding(arguments.task, folder)]
        blind = vlrl.evaluate(folder / "config.yaml", overrides)["domains"]
    met = True
    score = "success_rate" if arguments.task == "maze" else "reward"
    least_gain = 0.3 if arguments.task in ("maze", "video") else 0.2
    for name in after:
        start, end = before[name][score], after[name][score]
        met &= end - start >= least_gain and (name not in blind or end - blind[name][score] >= (end - start) / 2)
        blinded = f", blind {blind[name][score]:.2f}" if name in blind else ""
        print(f"seed {seed} {name}: {start:.2f} -> {end:.2f}{blinded}")
    print(f"seed {seed}: {seconds:.0f} s, targets {'met' if met else 'MISSED'}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    parser.add_argument("--command", default=f"{sys.executable} -m vlrl", help="another installation's vlrl")
    parser.add_argument("--task", choices=["shapes", "zoom", "maze", "video"], default="shapes")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    results = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(arguments, seed, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
