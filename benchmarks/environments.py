"""Do slow steps hold a rollout up, and is memory flat? Exits 1 if a target is missed.

256 episodes of 4 steps run at once, with and without a sleep of 0.2 s in each step. With the sleeps, a rollout may take
1.5 times the longer of the rollout without them and one episode's sleeps.
"""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

import vlrl

TURNS = 4
SLEEP_SECONDS = 0.2
MAX_RATIO = 1.5
MAX_GROWTH = 1.05  # Memory may grow by this factor from the second quarter of a run to its last.


class Sleeper:
    """An environment that takes its time over each step."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def reset(self, row: Mapping[str, Any], seed: int) -> Image.Image:
        return Image.new("RGB", (56, 56), (seed % 256, 0, 0))

    def step(self, text: str) -> vlrl.Step:
        time.sleep(self._seconds)
        return vlrl.Step(Image.new("RGB", (56, 56), (0, len(text), 0)), reward=len(text))


def rollout_seconds(folder: Path, sleep_seconds: float, steps: int) -> list[float]:
    """Each step's time to generate, in a new run."""
    environment = {"type": f"{__file__}:Sleeper", "seconds": sleep_seconds}
    config = {
        "output_dir": tempfile.mkdtemp(dir=folder),
        "model": {"path": folder / "model", "dtype": "float32", "freeze_vision": True, "vision_cache_gib": 0},
        "data": {"train": {"seeds": [0, 10_000]}, "workers": 1},
        "domains": {"sleep": {"environment": environment, "max_turns": TURNS, "max_turn_tokens": 4}},
        "rollout": {"prompts_per_step": 32, "completions_per_prompt": 8},
        "train": {"steps": steps},
        "checkpoint": {"every_steps": 0},
        "tracking": {"tensorboard": False, "rollout_groups_per_step": 0},
    }
    run = vlrl.train(config, ["domains.sleep.rewards=[environment]", "domains.sleep.workers=0"])
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["time/generate"] for line in lines]


def typical_rollout_seconds(folder: Path, sleep_seconds: float) -> float:
    _warm_up, *timed = rollout_seconds(folder, sleep_seconds, steps=4)
    return statistics.median(timed)


def measure_speed(folder: Path, rounds: int) -> bool:
    """Return whether the target is met. The order flips each round, so that a machine's drift falls on both alike."""
    ratios = []
    order = [SLEEP_SECONDS, 0.0]
    for number in range(rounds):
        seconds = {sleep: typical_rollout_seconds(folder, sleep) for sleep in order}
        order.reverse()
        alone = seconds[0.0]
        with_sleeps = seconds[SLEEP_SECONDS]
        ratios.append(with_sleeps / max(alone, TURNS * SLEEP_SECONDS))
        print(f"round {number}: {alone:.2f} s alone, {with_sleeps:.2f} s with sleeps", flush=True)
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    return statistics.median(ratios) <= MAX_RATIO


def measure_memory(folder: Path, steps: int) -> bool:
    """Return whether the resident memory of this process and its workers stays flat. It is sampled once a second."""
    samples_mib = []
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(1):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            samples_mib.append(sum(process.memory_info().rss for process in processes) / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    rollout_seconds(folder, 0.0, steps)
    has_ended.set()
    quarter = len(samples_mib) // 4
    early = statistics.median(samples_mib[quarter : 2 * quarter])
    late = statistics.median(samples_mib[-quarter:])
    print(f"memory over {steps} steps: {early:.0f} MiB in the second quarter, and {late:.0f} MiB in the last")
    return late <= MAX_GROWTH * early


def main() -> int:
    from vlrl.demo.model import write_tiny_model  # The workers import this file too, and need no torch.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-steps", type=int, default=100)
    arguments = parser.parse_args()
    targets_met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model(folder / "model", words=(), seed=0)
        if arguments.rounds:
            targets_met.append(measure_speed(folder, arguments.rounds))
        if arguments.memory_steps:
            targets_met.append(measure_memory(folder, arguments.memory_steps))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
