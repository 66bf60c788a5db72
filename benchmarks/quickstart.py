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
from typing import Any

import pyarrow.parquet as pq

import vlrl
from vlrl.runs.checkpoint import by_step


def shuffled_copy(source: Path, target: Path) -> str:
    """Copy a file with its images shuffled among the rows, and return the copy's path."""
    table = pq.read_table(source)
    order = random.Random(0).sample(range(len(table)), len(table))
    position = table.column_names.index("images")
    shuffled = table.set_column(position, "images", table["images"].take(order))
    pq.write_table(shuffled, target)
    return str(target)


def blinding(task: str, folder: Path) -> str:
    """The override that takes away what the model should have learned to look at."""
    if task == "zoom":
        return "domains.zoom.max_turns=1"
    if task == "maze":
        return "domains.maze.environment.blank=true"
    names = ("counting-test.parquet", "detection-test.parquet")
    copies = [shuffled_copy(folder / "scenes" / name, folder / name) for name in names]
    return "data.eval=" + json.dumps(copies)


def domain_summaries(evaluation: Path) -> dict[str, Any]:
    return json.loads((evaluation / "summary.json").read_text())["domains"]


def blind_summaries(task: str, folder: Path, after: dict[str, Any]) -> dict[str, Any]:
    """The trained model's scores when it cannot see. Domains that have nothing to look at are left out."""
    if task == "video":  # Its config sets `eval.blind`, so the run has measured this already.
        return {"video": {"reward": after["video"]["blind_reward"]}}
    overrides = [f"model.path={folder}/run/model", f"output_dir={folder}/blind", blinding(task, folder)]
    return vlrl.evaluate(folder / "config.yaml", overrides)["domains"]


def measure(arguments: argparse.Namespace, seed: int, folder: Path) -> bool:
    """Run the quick start with one seed, and return whether it met every target."""
    task = arguments.task
    started = time.perf_counter()
    demo = ["demo", str(folder), "--task", task, f"seed={seed}", *arguments.overrides]
    subprocess.run([*arguments.command.split(), *demo], check=True, cwd=folder)
    seconds = time.perf_counter() - started

    first_evaluation, *_, last_evaluation = by_step(folder / "run" / "eval").values()
    before = domain_summaries(first_evaluation)
    after = domain_summaries(last_evaluation)
    blind = blind_summaries(task, folder, after)
    score = "success_rate" if task == "maze" else "reward"
    least_gain = 0.3 if task in ("maze", "video") else 0.2
    targets_met = []
    for domain in after:
        start = before[domain][score]
        end = after[domain][score]
        gain = end - start
        targets_met.append(gain >= least_gain)
        line = f"seed {seed} {domain}: {start:.2f} -> {end:.2f}"
        if domain in blind:
            lost_when_blind = end - blind[domain][score]
            targets_met.append(lost_when_blind >= gain / 2)
            line += f", blind {blind[domain][score]:.2f}"
        print(line)
    verdict = "met" if all(targets_met) else "MISSED"
    print(f"seed {seed}: {seconds:.0f} s, targets {verdict}", flush=True)
    return all(targets_met)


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
