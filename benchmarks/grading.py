"""How a reward agrees with a benchmark's published verdicts on a model's real answers.

python benchmarks/grading.py FILE [--reward choice] [--show 20]

FILE is JSON Lines of `question`, `options` (a list, perhaps empty), `answer`, `response` and `published_correct`.
Publishers' graders make mistakes too, so read the disagreements. Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlrl import Sample
from vlrl.grading import final_answer
from vlrl.rewards.registry import load_reward

LEAST_OF_CORRECT = 0.95  # The reward should accept at least this share of the answers published as correct.
MOST_OF_WRONG = 0.05  # It should accept at most this share of the others.


def read_answers(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    for number, row in enumerate(rows, 1):
        missing = {"answer", "response", "published_correct"} - set(row)
        if missing:
            raise ValueError(f"record {number} lacks {', '.join(sorted(missing))}")
    return rows


def grade(rows: list[dict[str, Any]], reward: Callable[[Sample], Any]) -> int:
    """Set `accepted` in each row, and return how many rows the reward failed on."""
    error_count = 0
    for row in rows:
        messages = ({"role": "user", "content": row.get("question") or ""},)
        sample = Sample(response=row["response"] or "", ground_truth=row["answer"], messages=messages, row=row)
        try:
            row["accepted"] = reward(sample) == 1
        except (ValueError, TimeoutError):
            row["accepted"] = False
            error_count += 1
    return error_count


def print_disagreements(heading: str, rows: list[dict[str, Any]], limit: int | None) -> None:
    print(f"{len(rows)} {heading}:")
    for row in rows[:limit]:
        options = f" of {row['options']!r:.200}" if row.get("options") else ""
        extracted = final_answer(row["response"] or "")
        print(f"  {row.get('id', '')}: truth {row['answer']!r}{options}, extracted {extracted!r:.120}")


def share_of(count: int, total: int) -> float:
    return count / total if total else 0.0


def acceptance(count: int, total: int) -> str:
    return f"accepted {count} of {total} ({share_of(count, total):.1%})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--reward", choices=("accuracy", "choice", "math"), default="accuracy")
    parser.add_argument("--show", type=int, help="disagreements to print of each kind; default: all")
    arguments = parser.parse_args()
    try:
        rows = read_answers(arguments.file)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{arguments.file}: {error}")

    reward = load_reward(arguments.reward, {})
    started = time.perf_counter()
    error_count = grade(rows, reward)
    seconds = time.perf_counter() - started

    correct = [row for row in rows if row["published_correct"]]
    wrong = [row for row in rows if not row["published_correct"]]
    correct_but_rejected = [row for row in correct if not row["accepted"]]
    wrong_but_accepted = [row for row in wrong if row["accepted"]]
    print_disagreements("published as correct, but rejected", correct_but_rejected, arguments.show)
    print_disagreements("published as wrong, but accepted", wrong_but_accepted, arguments.show)

    accepted_correct = len(correct) - len(correct_but_rejected)
    accepted_wrong = len(wrong_but_accepted)
    print()
    print(f"published as correct: {acceptance(accepted_correct, len(correct))}; target at least {LEAST_OF_CORRECT:.0%}")
    print(f"published as wrong: {acceptance(accepted_wrong, len(wrong))}; target at most {MOST_OF_WRONG:.0%}")
    print(f"{len(rows)} answers in {seconds:.1f} s, with {error_count} errors")
    if correct and share_of(accepted_correct, len(correct)) < LEAST_OF_CORRECT:
        return 1
    if share_of(accepted_wrong, len(wrong)) > MOST_OF_WRONG:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
