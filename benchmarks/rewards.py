"""Scoring speed: the same mixed responses in this process, then through two workers per domain.

python benchmarks/rewards.py [--responses 2048] [--workers 2] [--rounds 3]

Domains are scored one after another, so that no more than `--workers` processes are busy at once. Loading the rewards
is not timed on either side. The sides alternate, and each round has new responses, since formulas are cached.
Exits with 1 if the scores differ or two workers miss the target.
"""

import argparse
import gc
import json
import os
import random
import statistics
import sys
import time
from fractions import Fraction
from functools import partial

from workloads import alternate, paired_ratio

from vlrl import Sample, Score
from vlrl.config.sections.domains import DomainConfig
from vlrl.rewards import Router
from vlrl.rewards.registry import load_reward

GROUP_SIZE = 8
TARGET_SPEEDUP = 1.6
REWARDS = {
    "math": [{"type": "math"}],
    "detection": [{"type": "detection", "truth_frame": "grid_1000"}],
    "counting": [{"type": "accuracy"}, {"type": "format"}],
    "gsm8k": [{"type": "gsm8k"}],
}
MIX = ["math"] * 4 + ["detection"] * 2 + ["counting", "gsm8k"]


def reasoning(rng: random.Random) -> str:
    pairs = [(rng.randint(2, 99), rng.randint(2, 99)) for _ in range(rng.randint(8, 40))]
    return "\n".join(f"Taking {a} together with {b}, we get ${a} + {b} = {a + b}$." for a, b in pairs)


def math_group(rng: random.Random) -> list[Sample]:
    a = rng.randint(2, 60)
    b = rng.randint(2, 60)
    root = rng.choice([2, 3, 5, 7])
    # Each kind of truth comes with a function that writes an answer of that kind in another form.
    truth, write = rng.choice(
        [
            (rf"\frac{{{a}}}{{{b}}}", lambda n, m: rf"\dfrac{{{n * m}}}{{{b * m}}}"),
            (rf"{a}\sqrt{{{root}}}", lambda n, m: rf"\frac{{\sqrt{{{n * n * m * m * root}}}}}{{{m}}}"),
            (f"x^2 + {a + b}x + {a * b}", lambda n, m: f"(x + {n})(x + {b})"),
            (rf"\frac{{{a}\pi}}{{{b}}}", lambda n, m: rf"{Fraction(n, b)} \cdot \pi"),
            (str(a * b), lambda n, m: rf"{n * b}\text{{ cm}}"),
        ]
    )
    answers = [write(a + rng.choice([0, 0, rng.randint(1, 9)]), rng.randint(1, 4)) for _ in range(GROUP_SIZE)]
    endings = [rng.choice([rf"Hence $\boxed{{{answer}}}$."] * 3 + [f"The answer is ${answer}$."]) for answer in answers]
    return [Sample(response=f"<think>{reasoning(rng)}</think>\n{ending}", ground_truth=truth) for ending in endings]


def detection_group(rng: random.Random) -> list[Sample]:
    places = [(rng.randint(20, 700), rng.randint(20, 700), rng.randint(60, 280)) for _ in range(rng.randint(1, 15))]
    truth = [{"bbox_2d": [x, y, x + s, y + s], "label": rng.choice(["cat", "kettle", "stool"])} for x, y, s in places]
    sizes = ((840, 840),)

    def response() -> str:
        boxes = [box | {"bbox_2d": [round(v * 0.84) + rng.randint(-9, 9) for v in box["bbox_2d"]]} for box in truth]
        return f"<think>{reasoning(rng)}</think>\n<answer>\n{boxes[rng.randint(0, 1) :]}\n</answer>"

    shared = {"ground_truth": f"<answer>\n{truth}\n</answer>", "original_sizes": sizes, "resized_sizes": sizes}
    return [Sample(response=response(), **shared) for _ in range(GROUP_SIZE)]


def number_group(rng: random.Random, largest: int, layout: str) -> list[Sample]:
    truth = rng.randint(1, largest)
    responses = [layout.format(reasoning(rng), truth + rng.choice([0, 0, 1, 2])) for _ in range(GROUP_SIZE)]
    return [Sample(response=response, ground_truth=str(truth)) for response in responses]


def make_groups(responses: int, seed: int) -> dict[str, list[list[Sample]]]:
    makers = {
        "math": math_group,
        "detection": detection_group,
        "counting": lambda rng: number_group(rng, 10, "<think>{}</think> <answer>There are {} objects.</answer>"),
        "gsm8k": lambda rng: number_group(rng, 5000, "{}\n#### {}"),
    }
    rng = random.Random(seed)
    groups: dict[str, list[list[Sample]]] = {name: [] for name in REWARDS}
    for index in range(responses // GROUP_SIZE):
        name = MIX[index % len(MIX)]
        groups[name].append(makers[name](rng))
    return groups


def in_process(domains: dict[str, DomainConfig], groups: dict[str, list[list[Sample]]]) -> tuple[float, list[float]]:
    rewards = {name: [load_reward(r.type, r.options) for r in domain.rewards] for name, domain in domains.items()}
    start, scores = time.perf_counter(), []
    for name in domains:
        for sample in (sample for group in groups[name] for sample in group):
            results = [reward(sample) for reward in rewards[name]]
            scores.append(sum(result.value if isinstance(result, Score) else result for result in results))
    return time.perf_counter() - start, scores


def in_workers(router: Router, groups: dict[str, list[list[Sample]]]) -> tuple[float, list[float]]:
    start, scores = time.perf_counter(), []
    for name, of_domain in groups.items():
        futures = [router.submit(name, group) for group in of_domain]
        scores += [outcome.reward for future in futures for outcome in future.result()]
    return time.perf_counter() - start, scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--responses", type=int, default=2048)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.responses < GROUP_SIZE or min(args.workers, args.rounds) < 1:
        parser.error(f"needs at least {GROUP_SIZE} responses, 1 worker and 1 round")
    domains = {name: DomainConfig(rewards=rewards, workers=args.workers) for name, rewards in REWARDS.items()}
    rounds = [make_groups(args.responses, seed) for seed in range(args.rounds)]
    gc.freeze()  # the workers' collector does not walk torch's objects either
    with Router(domains) as router:
        router.wait_ready()
        sides = {"in_process": partial(in_process, domains), "in_workers": partial(in_workers, router)}
        found = alternate({name: map(side, rounds).__next__ for name, side in sides.items()}, args.rounds)
    one_seconds, expected = zip(*found["in_process"], strict=True)
    pool_seconds, scores = zip(*found["in_workers"], strict=True)
    speedup = paired_ratio("speedup", one_seconds, pool_seconds)
    result = {
        "responses": len(scores[0]),
        "workers": args.workers,
        "cores": os.cpu_count(),
        "mean_reward": round(statistics.mean(scores[0]), 3),
        "scores_agree": scores == expected,
        "one_process_seconds": round(statistics.median(one_seconds), 2),
        "workers_seconds": round(statistics.median(pool_seconds), 2),
        **{name: round(ratio, 2) for name, ratio in speedup.items()},
        "target": TARGET_SPEEDUP,
    }
    print(json.dumps(result, indent=2))
    return int(scores != expected or (args.workers > 1 and speedup["speedup"] < TARGET_SPEEDUP))


if __name__ == "__main__":
    sys.exit(main())
