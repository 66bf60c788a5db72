"""Two evaluations row by row, and several runs' configs key by key."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePath
from statistics import fmean
from typing import NamedTuple

from vlrl.evaluation.best import COMPARABLE_SETTINGS
from vlrl.evaluation.tally import Mean
from vlrl.report.reading import Run, SampleFile, StoredGroup

BECAME_RIGHT = "became right"
BECAME_WRONG = "became wrong"
FLIPS = (BECAME_RIGHT, BECAME_WRONG)


@dataclass(frozen=True)
class Pair:
    """One held-out row in two evaluations."""

    before: StoredGroup
    after: StoredGroup

    @property
    def change(self) -> float:
        return self.after.outline.mean_reward - self.before.outline.mean_reward

    @property
    def flip(self) -> str | None:
        if self.before.outline.is_mostly_right == self.after.outline.is_mostly_right:
            return None
        return BECAME_RIGHT if self.after.outline.is_mostly_right else BECAME_WRONG


@dataclass(frozen=True)
class Difference:
    """The change in mean reward, on the rows that both evaluations have."""

    rows: int
    before: float
    after: float
    interval: list[float] | None
    flips: dict[str, int]

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Difference":
        change = Mean()
        for pair in pairs:
            change.add(pair.change)
        flips = [pair.flip for pair in pairs]
        return cls(
            rows=len(pairs),
            before=fmean(pair.before.outline.mean_reward for pair in pairs),
            after=fmean(pair.after.outline.mean_reward for pair in pairs),
            interval=change.interval(),
            flips={BECAME_RIGHT: flips.count(BECAME_RIGHT), BECAME_WRONG: flips.count(BECAME_WRONG)},
        )

    @property
    def change(self) -> float:
        return self.after - self.before


class Comparison:
    """Two evaluations, paired on the held-out rows that they share."""

    def __init__(self, name: str, before: SampleFile, after: SampleFile) -> None:
        self.name = name
        self.before = before
        self.after = after
        self.pairs = shared_rows(before, after)
        by_domain = defaultdict(list)
        for pair in self.pairs:
            by_domain[pair.after.outline.domain].append(pair)
        self.domains = {domain: Difference.of(by_domain[domain]) for domain in sorted(by_domain)}
        self.overall = Difference.of(self.pairs) if self.pairs else None
        self.changed_settings = changed_settings(before, after)
        changed_keys = config_differences([before.run, after.run])
        self.changed_rewards = []
        for domain in self.domains:
            if any(key.startswith(f"domains.{domain}.rewards.") for key in changed_keys):
                self.changed_rewards.append(domain)


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """One run's last evaluation against its first; or each run's last against that of the first run that has one."""
    if len(runs) == 1:
        files = list(runs[0].evaluations.values())
        return [Comparison("before and after", files[0], files[-1])] if len(files) > 1 else []
    files = [run.last_evaluation for run in runs if run.last_evaluation]
    return [Comparison(f"{file.run.name} against {files[0].run.name}", files[0], file) for file in files[1:]]


def changed_settings(before: SampleFile, after: SampleFile) -> list[str]:
    """The settings that differ between two evaluations, of those that change a score."""
    earlier = before.run.summaries[before.step]["settings"]
    later = after.run.summaries[after.step]["settings"]
    return [key for key in COMPARABLE_SETTINGS if earlier.get(key) != later.get(key)]


class _DataFile(NamedTuple):
    path: str
    tag: str


def shared_rows(before: SampleFile, after: SampleFile) -> list[Pair]:
    """A data file may have moved between two runs. It is then known by its name and its ground truths."""
    earlier = _rows_by_file(before)
    later = _rows_by_file(after)
    matches = [(old, new) for new, old in product(later, earlier) if _likeness(old, new)]
    matches.sort(key=lambda match: _likeness(*match), reverse=True)
    pairs = []
    for old, new in matches:
        if old not in earlier or new not in later:
            continue  # One of the two has a closer match.
        same_row = [Pair(earlier[old][row], group) for row, group in later[new].items() if row in earlier[old]]
        same_truth = [
            pair for pair in same_row if pair.before.outline.truth_checksum == pair.after.outline.truth_checksum
        ]
        if old == new or len(same_truth) == len(same_row):
            pairs += same_truth
            del earlier[old], later[new]
    return sorted(pairs, key=lambda pair: pair.after.offset_bytes)


def _rows_by_file(samples: SampleFile) -> dict[_DataFile, dict[int, StoredGroup]]:
    files: dict[_DataFile, dict[int, StoredGroup]] = defaultdict(dict)
    for group in samples.groups:
        files[_DataFile(group.outline.file, group.outline.tag)][group.outline.row] = group
    return files


def _likeness(first: _DataFile, second: _DataFile) -> int:
    """How many parts their paths share, from the end. Files of different tags share none."""
    if first.tag != second.tag:
        return 0
    shared_parts = 0
    for ours, theirs in zip(reversed(PurePath(first.path).parts), reversed(PurePath(second.path).parts), strict=False):
        if ours != theirs:
            break
        shared_parts += 1
    return shared_parts


def config_differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value of the keys that differ. A key that a run lacks counts as null."""
    differences = {}
    for key in dict.fromkeys(key for run in runs for key in run.config):
        if any(run.config.get(key) != runs[0].config.get(key) for run in runs):
            differences[key] = [_written(run, key) for run in runs]
    return differences


def _written(run: Run, key: str) -> str:
    value = run.config.get(key, "–")
    return value if isinstance(value, str) else json.dumps(value, default=str)
