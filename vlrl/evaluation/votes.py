"""Majority voting among a row's samples, for maj@k."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from statistics import fmean

from vlrl.evaluation.samples import Record
from vlrl.grading.spelling import plain_text

_NUMBER = re.compile(r"-?\d{1,30}(\.\d{1,30}|/[1-9]\d{0,29})?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def majority_is_correct(samples: Sequence[Record]) -> float:
    """1 if the commonest answer is correct, and otherwise 0. A tie is broken at random, so it gives that chance."""
    votes: dict[Hashable, list[bool]] = defaultdict(list)
    for record in samples:
        if record["answer"] is not None and record["error"] is None:
            votes[ballot(record["answer"])].append(bool(record["correct"]))
    if not votes:
        return 0.0
    most = max(map(len, votes.values()))
    return fmean(fmean(verdicts) for verdicts in votes.values() if len(verdicts) == most)


def ballot(answer: str) -> Hashable:
    """Answers vote together if they are the same text apart from case and spacing, or the same plain number."""
    compact = "".join(_LATEX_FRACTION.sub(r"\1/\2", answer).split()).strip("$")
    if _NUMBER.fullmatch(compact):
        return Fraction(compact)
    return "".join(plain_text(answer).casefold().split())
