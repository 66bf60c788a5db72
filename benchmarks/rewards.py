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
from typing import NamedTuple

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


Groups = dict[str, list[list[Sample]]]  # These are the groups of samples of each domain.


class Scoring(NamedTuple):
    """How long one side took over one round, and the scores that it gave."""

    seconds: float
    scores: list[float]


def reasoning(rng: random.Random) -> str:
    lines = []
    for _ in range(rng.randint(8, 40)):
        a = rng.randint(2, 99)
        b = rng.randint(2, 99)
        lines.append(f"Taking {a} together with {b}, we get ${a} + {b} = {a + b}$.")
    return "\n".join(lines)


def math_truths(a: int, b: int, root: int) -> dict[str, str]:
    """A truth of each kind."""
    return {
        "fraction": rf"\frac{{{a}}}{{{b}}}",
        "root": rf"{a}\sqrt{{{root}}}",
        "polynomial": f"x^2 + {a + b}x + {a * b}",
        "pi": rf"\frac{{{a}\pi}}{{{b}}}",
        "length": str(a * b),
    }


def math_answers(a: int, b: int, root: int, factor: int) -> dict[str, str]:
    """The same values as in `math_truths`, each in another form. `factor` expands the fractions."""
    return {
        "fraction": rf"\dfrac{{{a * factor}}}{{{b * factor}}}",
        "root": rf"\frac{{\sqrt{{{(a * factor) ** 2 * root}}}}}{{{factor}}}",
        "polynomial": f"(x + {a})(x + {b})",
        "pi": rf"{Fraction(a, b)} \cdot \pi",
        "length": rf"{a * b}\text{{ cm}}",
    }


def math_group(rng: random.Random) -> list[Sample]:
    """A third of the answers are wrong, and a quarter are not boxed."""
    a = rng.randint(2, 60)
    b = rng.randint(2, 60)
    root = rng.choice([2, 3, 5, 7])
    truths = math_truths(a, b, root)
    kind = rng.choice(list(truths))
    answers = []
    for _ in range(GROUP_SIZE):
        mistake = rng.choice([0, 0, rng.randint(1, 9)])
        factor = rng.randint(1, 4)
        answers.append(math_answers(a + mistake, b, root, factor)[kind])
    endings = []
    for answer in answers:
        boxed = rf"Hence $\boxed{{{answer}}}$."
        endings.append(rng.choice([boxed, boxed, boxed, f"The answer is ${answer}$."]))
    responses = [f"<think>{reasoning(rng)}</think>\n{ending}" for ending in endings]
    return [Sample(response=response, ground_truth=truths[kind]) for response in responses]


def detection_group(rng: random.Random) -> list[Sample]:
    """The truth is on a grid of 1000, and the answers are in the pixels of an image that is 840 wide and high."""
    squares = []
    for _ in range(rng.randint(1, 15)):
        x = rng.randint(20, 700)
        y = rng.randint(20, 700)
        side = rng.randint(60, 280)
        squares.append([x, y, x + side, y + side])
    truth = [{"bbox_2d": square, "label": rng.choice(["cat", "kettle", "stool"])} for square in squares]
    sizes = ((840, 840),)
    samples = []
    for _ in range(GROUP_SIZE):
        boxes = []
        for box in truth:
            corners = [round(value * 0.84) + rng.randint(-9, 9) for value in box["bbox_2d"]]
            boxes.append(box | {"bbox_2d": corners})
        thoughts = reasoning(rng)
        missed_count = rng.randint(0, 1)
        sample = Sample(
            response=f"<think>{thoughts}</think>\n<answer>\n{boxes[missed_count:]}\n</answer>",
            ground_truth=f"<answer>\n{truth}\n</answer>",
            original_sizes=sizes,
            resized_sizes=sizes,
        )
        samples.append(sample)
    return samples


def number_group(rng: random.Random, largest: int, layout: str) -> list[Sample]:
    """Half of the answers are wrong. `layout` has a place for the reasoning, and then one for the answer."""
    truth = rng.randint(1, largest)
    samples = []
    for _ in range(GROUP_SIZE):
        thoughts = reasoning(rng)
        answer = truth + rng.choice([0, 0, 1, 2])
        samples.append(Sample(response=layout.format(thoughts, answer), ground_truth=str(truth)))
    return samples


def counting_group(rng: random.Random) -> list[Sample]:
    return number_group(rng, 10, "<think>{}</think> <answer>There are {} objects.</answer>")


def gsm8k_group(rng: random.Random) -> list[Sample]:
    return number_group(rng, 5000, "{}\n#### {}")


def make_groups(responses: int, seed: int) -> Groups:
    makers = {"math": math_group, "detection": detection_group, "counting": counting_group, "gsm8k": gsm8k_group}
    rng = random.Random(seed)
    groups: Groups = {name: [] for name in REWARDS}
    for index in range(responses // GROUP_SIZE):
        name = MIX[index % len(MIX)]
        groups[name].append(makers[name](rng))
    return groups


def value_of(result: Score | float) -> float:
    return result.value if isinstance(result, Score) else result


def score_in_process(domains: dict[str, DomainConfig], groups: Groups) -> Scoring:
    rewards = {}
    for name, domain in domains.items():
        rewards[name] = [load_reward(reward.type, reward.options) for reward in domain.rewards]
    scores = []
    started = time.perf_counter()
    for name, domain_groups in groups.items():
        for group in domain_groups:
            for sample in group:
                scores.append(sum(value_of(reward(sample)) for reward in rewards[name]))
    return Scoring(time.perf_counter() - started, scores)


def score_in_workers(router: Router, groups: Groups) -> Scoring:
    scores = []
    started = time.perf_counter()
    for name, domain_groups in groups.items():
        futures = [router.submit(name, group) for group in domain_groups]
        for future in futures:
            scores += [outcome.reward for outcome in future.result()]
    return Scoring(time.perf_counter() - started, scores)


def take_turns(domains: dict[str, DomainConfig], rounds: list[Groups]) -> dict[str, list[Scoring]]:
    """Let both sides score the groups of each round."""
    rounds_in_process = iter(rounds)
    rounds_in_workers = iter(rounds)
    with Router(domains) as router:
        router.wait_ready()
        sides = {
            "in_process": lambda: score_in_process(domains, next(rounds_in_process)),
            "in_workers": lambda: score_in_workers(router, next(rounds_in_workers)),
        }
        return alternate(sides, len(rounds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--responses", type=int, default=2048)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.responses < GROUP_SIZE or arguments.workers < 1 or arguments.rounds < 1:
        parser.error(f"needs at least {GROUP_SIZE} responses, 1 worker and 1 round")
    domains = {name: DomainConfig(rewards=rewards, workers=arguments.workers) for name, rewards in REWARDS.items()}
    rounds = [make_groups(arguments.responses, seed) for seed in range(arguments.rounds)]
    gc.freeze()  # The workers' garbage collector does not have to walk torch's objects either.
    scorings = take_turns(domains, rounds)

    process_seconds = [scoring.seconds for scoring in scorings["in_process"]]
    workers_seconds = [scoring.seconds for scoring in scorings["in_workers"]]
    process_scores = [scoring.scores for scoring in scorings["in_process"]]
    workers_scores = [scoring.scores for scoring in scorings["in_workers"]]
    scores_agree = workers_scores == process_scores
    speedup = paired_ratio("speedup", process_seconds, workers_seconds)
    result = {
        "responses": len(workers_scores[0]),
        "workers": arguments.workers,
        "cores": os.cpu_count(),
        "mean_reward": round(statistics.mean(workers_scores[0]), 3),
        "scores_agree": scores_agree,
        "one_process_seconds": round(statistics.median(process_seconds), 2),
        "workers_seconds": round(statistics.median(workers_seconds), 2),
        **{name: round(ratio, 2) for name, ratio in speedup.items()},
        "target": TARGET_SPEEDUP,
    }
    print(json.dumps(result, indent=2))
    is_too_slow = arguments.workers > 1 and speedup["speedup"] < TARGET_SPEEDUP
    return 1 if is_too_slow or not scores_agree else 0


if __name__ == "__main__":
    sys.exit(main())
