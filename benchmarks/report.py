"""How long the report of a long run takes to write and to open. Exits 1 if opening takes 3 seconds or more.

The run has 2,000 steps, 10 domains with 200 held-out rows each, an evaluation every 200 steps, and pictures that
compress like photos, so that every part of the page's budget is spent. Opening ends when the charts and the first
samples are painted.

With --against, it also opens another page of the same run, such as one that an earlier release wrote, by turns.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))  # This makes the helpers in tests/ importable.

from tests.support.browser import open_browser
from tests.support.reports import CAT, FAR, NEAR, make_run
from tests.support.scored import group, outcome
from vlrl.report import write_report
from vlrl.runs.checkpoint import step_name
from vlrl.types import ScoredGroup

STEPS = 2000
DOMAINS = [f"domain-{number}" for number in range(10)]
ROWS = 200
EVAL_EVERY_STEPS = 200
TARGET_SECONDS = 3
HEALTH = "kl entropy loss grad_norm clip_share logprob_gap length/mean length/max length/truncated_share reward/mean"
STAGES = "sync data generate score reference update step"
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def make_photos(rng: np.random.Generator) -> list[np.ndarray]:
    """One picture for each row. Noise that is enlarged compresses about as well as a photo."""
    photos = []
    for _ in range(ROWS):
        noise = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8))
        photos.append(np.asarray(noise.resize((640, 480), Image.Resampling.BICUBIC)))
    return photos


def write_metrics(path: Path, rng: np.random.Generator) -> None:
    """Write noisy curves that rise over the run."""
    keys = HEALTH.split()
    keys += [f"time/{stage}" for stage in STAGES.split()]
    keys += [f"reward/{domain}" for domain in DOMAINS]
    keys += [f"groups/equal_share/{domain}" for domain in DOMAINS]
    with path.open("w") as file:
        for step in range(1, STEPS + 1):
            metrics = {key: step / STEPS / 2 + rng.random() / 4 for key in keys}
            file.write(json.dumps({"step": step, **metrics}) + "\n")


def write_run(folder: Path) -> None:
    rng = np.random.default_rng(0)
    photos = make_photos(rng)

    def scored(domain: str, row: int, completions: int) -> ScoredGroup:
        fields = {"response": "<think>" + "step by step " * 100, "answer": "7", "true_boxes": (CAT,)}
        outcomes = []
        for reward in rng.integers(0, 2, completions).tolist():
            box = NEAR if reward else FAR
            outcomes.append(outcome(reward, predicted_boxes=(box,), **fields))
        return group(*outcomes, domain=domain, tag=domain, file=f"{domain}.parquet", row=row, images=(photos[row],))

    records = make_run(folder, train={"steps": STEPS})
    for step in range(0, STEPS + 1, EVAL_EVERY_STEPS):
        held_out = (scored(domain, row, completions=1) for domain in DOMAINS for row in range(ROWS))
        records.evaluation(step, held_out, {}, 0)

    # Every step has the same rollout, so the later steps' files are links to the first.
    rollout = [scored(DOMAINS[row % len(DOMAINS)], row, completions=8) for row in range(16)]
    records.step({"step": 1}, rollout, {})
    first_rollout = folder / "rollouts" / f"{step_name(1)}.jsonl"
    for step in range(2, STEPS + 1):
        os.link(first_rollout, first_rollout.with_stem(step_name(step)))
    write_metrics(folder / "metrics.jsonl", rng)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def seconds_to_open(path: Path) -> float:
    with open_browser() as browser:  # It is a new browser each time, so that nothing is cached.
        page = browser.pages[0]
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.evaluate(PAINTED)
        seconds = time.perf_counter() - started
        assert page.locator("#rewards canvas").count() == len(DOMAINS)
        assert page.locator(".group").count() > 0
        return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dir", type=Path, help="keep the run here, or use the one that is here")
    parser.add_argument("--against", type=Path, help="another page of the run in --dir")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.dir or Path(scratch)).absolute()
        if not (folder / "metrics.jsonl").exists():
            write_run(folder)
        started = time.perf_counter()
        path = write_report(folder)
        print(f"written in {time.perf_counter() - started:.1f} s, {path.stat().st_size / 1e6:.1f} MB")
        times = []
        other_times = []
        for _ in range(arguments.repeats):
            times.append(seconds_to_open(path))
            if arguments.against:
                other_times.append(seconds_to_open(arguments.against.absolute()))
    print(f"seconds to open: {spread(times)}; the target is under {TARGET_SECONDS}")
    if other_times:
        ratios = [ours / theirs for ours, theirs in zip(times, other_times, strict=True)]
        print(f"the other page: {spread(other_times)}; this one's time over that one's: {spread(ratios)}")
    return 0 if statistics.median(times) < TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
