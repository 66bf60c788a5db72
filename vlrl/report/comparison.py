"""Two evaluations row by row, and several runs' configs key by key."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath
from statistics import fmean

from vlrl.evaluation.best import COMPARABLE_SETTINGS
from vlrl.evaluation.tally import Mean
from vlrl.report.reading import Run, SampleFile, StoredGroup

BECAME_RIGHT, BECAME_WRONG = FLIPS = ("became right", "became wrong")


@dataclass(frozen=True)
class Pair:
    """One held-out row in two evaluations."""

    before: StoredGroup
    after: StoredGroup

    @property
    def flip(self) -> str | None:
        was, now = self.before.outline.mostly_right, self.after.outline.mostly_right
        return None if was == now else BECAME_RIGHT if now else BECAME_WRONG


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
            change.add(pair.after.outline.reward - pair.before.outline.reward)
        return cls(
            rows=len(pairs),
            before=fmean(pair.before.outline.reward for pair in pairs),
            after=fmean(pair.after.outline.reward for pair in pairs),
            interval=change.interval(),
            flips={flip: sum(pair.flip == flip for pair in pairs) for flip in FLIPS},
        )

    @property
    def change(self) -> float:
        return self.after - self.before


class Comparison:
    """Two evaluations, paired on the held-out rows that they share."""

    def __init__(self, name: str, before: SampleFile, after: SampleFile) -> None:
        self.name, self.before, self.after = name, before, after
        self.pairs = _shared_rows(before, after)
        by_domain = defaultdict(list)
        for pair in self.pairs:
            by_domain[pair.after.outline.domain].append(pair)
        self.domains = {domain: Difference.of(by_domain[domain]) for domain in sorted(by_domain)}
        self.overall = Difference.of(self.pairs) if self.pairs else None
        first, second = (file.run.summaries[file.step]["settings"] for file in (before, after))
        self.changed_settings = [key for key in COMPARABLE_SETTINGS if first.get(key) != second.get(key)]
        keys = config_differences([before.run, after.run])
        self.changed_rewards = [
            domain for domain in self.domains if any(key.startswith(f"domains.{domain}.rewards.") for key in keys)
        ]


def comparisons(runs: Sequence[Run]) -> list[Comparison]:
    """One run's last evaluation against its first; or each run's last against that of the first run that has one."""
    if len(runs) == 1:
        files = list(runs[0].evaluations.values())
        return [Comparison("before and after", files[0], files[-1])] if len(files) > 1 else []
    files = [run.last_evaluation for run in runs if run.last_evaluation]
    return [Comparison(f"{file.run.name} against {files[0].run.name}", files[0], file) for file in files[1:]]


def _rows_by_file(samples: SampleFile) -> dict[tuple[str, str], dict[int, StoredGroup]]:
    files: dict[tuple[str, str], dict[int, StoredGroup]] = defaultdict(dict)
    for group in samples.groups:
        files[group.outline.file, group.outline.tag][group.outline.row] = group
    return files


def _shared_rows(before: SampleFile, after: SampleFile) -> list[Pair]:
    """A data file may have moved between two runs. It is then known by its name and its ground truths."""
    earlier, later, pairs = _rows_by_file(before), _rows_by_file(after), []
    matches = [(old, new) for new in later for old in earlier if old[1] == new[1] and _shared_parts(old[0], new[0])]
    for old, new in sorted(matches, key=lambda match: -_shared_parts(match[0][0], match[1][0])):
        if old in earlier and new in later:
            found = [Pair(earlier[old][row], group) for row, group in later[new].items() if row in earlier[old]]
            same = [pair for pair in found if pair.before.outline.truth_checksum == pair.after.outline.truth_checksum]
            if old == new or len(same) == len(found):
                pairs += same
                del earlier[old], later[new]
    return sorted(pairs, key=lambda pair: pair.after.offset_bytes)


def _shared_parts(first: str, second: str) -> int:
    """How many parts two paths share, from the end."""
    return sum(takewhile(bool, map(str.__eq__, reversed(PurePath(first).parts), reversed(PurePath(second).parts))))


def config_differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value of the keys that differ. A key that a run lacks counts as null."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    differing = [key for key in keys if any(run.config.get(key) != runs[0].config.get(key) for run in runs)]
    return {key: [_written(run, key) for run in runs] for key in differing}


def _written(run: Run, key: str) -> str:
    value = run.config.get(key, "–")
    return value if isinstance(value, str) else json.dumps(value, default=str)
