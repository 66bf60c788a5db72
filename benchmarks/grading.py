"""How a reward agrees with a benchmark's published verdicts on a model's real answers.

python benchmarks/grading.py FILE [--reward choice] [--show 20]

FILE is JSON Lines of `question`, `options` (a list, perhaps empty), `answer`, `response` and `published_correct`.
Publishers' graders make mistakes too, so read the disagreements. Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from vlrl import Sample
from vlrl.grading import final_answer
from vlrl.rewards.registry import load_reward

LEAST_OF_CORRECT, MOST_OF_THE_REST = 0.95, 0.05


def read_answers(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    for number, row in enumerate(rows, 1):
        if missing := {"answer", "response", "published_correct"} - {*row}:
            raise ValueError(f"record {number} lacks {', '.join(sorted(missing))}")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--reward", choices=("accuracy", "choice", "math"), default="accuracy")
    parser.add_argument("--show", type=int, help="disagreements to print of each kind; default: all")
    args = parser.parse_args()
    try:
        rows = read_answers(args.file)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{args.file}: {error}")

    reward = load_reward(args.reward, {})
    errors = 0
    started = time.perf_counter()
    for row in rows:
        messages = ({"role": "user", "content": row.get("question") or ""},)
        try:
            sample = Sample(response=row["response"] or "", ground_truth=row["answer"], messages=messages, row=row)
            row["accepted"] = reward(sample) == 1
        except (ValueError, TimeoutError):
            row["accepted"] = False
            errors += 1
    seconds = time.perf_counter() - started

    shares = {}
    figures = []
    for verdict, name in ((True, "published as correct"), (False, "published as wrong")):
        judged = [row for row in rows if bool(row["published_correct"]) == verdict]
        differing = [row for row in judged if row["accepted"] != verdict]
        print(f"{len(differing)} {name}, but {'rejected' if verdict else 'accepted'}:")
        for row in differing[: args.show]:
            options = f" of {row['options']!r:.200}" if row.get("options") else ""
            extracted = final_answer(row["response"] or "")
            print(f"  {row.get('id', '')}: truth {row['answer']!r}{options}, extracted {extracted!r:.120}")
        accepted = sum(row["accepted"] for row in judged)
        shares[verdict] = accepted / len(judged) if judged else float(verdict)
        figures.append(f"{name}: accepted {accepted} of {len(judged)} ({accepted / max(len(judged), 1):.1%})")
    print(
        f"\n{figures[0]}; target at least {LEAST_OF_CORRECT:.0%}\n{figures[1]}; target at most {MOST_OF_THE_REST:.0%}"
    )
    print(f"{len(rows)} answers in {seconds:.1f} s, with {errors} errors")
    return int(shares[True] < LEAST_OF_CORRECT or shares[False] > MOST_OF_THE_REST)


if __name__ == "__main__":
    sys.exit(main())
