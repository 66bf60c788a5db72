"""Choosing the samples that fit the page. docs/report.md gives the order."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

from jinja2.utils import htmlsafe_json_dumps

from vlrl.report.comparison import FLIPS, Comparison, Pair
from vlrl.report.diagnosis import Finding
from vlrl.report.groups import Record, picture_names, shown_group
from vlrl.report.pictures import Pictures
from vlrl.report.reading import HELD_OUT, TRAINING, Run, SampleFile, StoredGroup

_WRONG_ROWS_BYTES = 12_000_000
_FLIPPED_ROWS_BYTES = 4_000_000
_OTHER_BYTES = 7_000_000
_ENLARGED_BYTES = 5_000_000
_ERRORS_SHARE, _PAIRS_SHARE = 0.2, 0.3  # of the other bytes
_MIN_FILE_SHARE = 0.025  # a few groups from each of fewer steps say more than one from each of many
_EVIDENCE_GROUPS = 3
_STRIP_ROWS = 8
T = TypeVar("T")


class Selection:
    """Chooses the groups that the page shows, within its limits of size."""

    def __init__(self, runs: Sequence[Run], findings: Sequence[Finding], comparisons: Sequence[Comparison]) -> None:
        self._runs, self._comparisons = runs, comparisons
        self._groups: dict[StoredGroup, Record] = {}
        self._pictures = Pictures()
        self._bytes = 0

        latest = [run.last_evaluation for run in runs if run.last_evaluation]
        self._strip = self._strip_columns(latest)
        self._take(self._strip, _OTHER_BYTES)
        evidence = _alternate([found.evidence[:_EVIDENCE_GROUPS] for found in findings])
        self._take(([group] for group in evidence), _OTHER_BYTES)
        wrong = (group for file in latest for group in file.groups if group.outline.right < group.outline.samples)
        self._take(_in_turns([group] for group in wrong), _WRONG_ROWS_BYTES)
        pairs = [pair for comparison in comparisons for pair in comparison.pairs]
        flipped = [_in_turns(_halves(pair) for pair in pairs if pair.flip == flip) for flip in FLIPS]
        self._take(_alternate(flipped), _FLIPPED_ROWS_BYTES)

        limit_bytes = self._bytes + _OTHER_BYTES
        self._spread([_files(run, only_errors=True) for run in runs], _ERRORS_SHARE * _OTHER_BYTES, only_errors=True)
        self._take(_in_turns(map(_halves, pairs)), _PAIRS_SHARE * _OTHER_BYTES)
        self._spread([_files(run, only_errors=False) for run in runs], limit_bytes - self._bytes, only_errors=False)
        self._pictures.enlarge(
            (name for shown in self._groups.values() for name in picture_names(shown)), _ENLARGED_BYTES
        )

    def page_data(self) -> Record:
        """Pairs and the strip refer to groups by their index."""
        ordered = sorted(self._groups, key=lambda group: (-group.file.step, group.file.source, group.offset_bytes))
        index = {group: number for number, group in enumerate(ordered)}
        pairs = []
        for comparison in self._comparisons:
            for pair in comparison.pairs:
                if pair.before in index and pair.after in index:
                    pairs.append(
                        {"name": comparison.name, "flip": pair.flip, "groups": [index[half] for half in _halves(pair)]}
                    )
                    # An evaluation saves no picture for most rows that it got right.
                    before, after = self._groups[pair.before], self._groups[pair.after]
                    before["images"], after["images"] = (
                        before["images"] or after["images"],
                        after["images"] or before["images"],
                    )
        return {
            "groups": [self._groups[group] for group in ordered],
            "pairs": pairs,
            "strip": [[index[group] for group in column] for column in self._strip if set(column) <= index.keys()],
            "images": self._pictures.embedded,
        }

    def counts(self) -> dict[str, int]:
        """What the page holds, and what there is."""
        training = [group.file for group in self._groups if group.file.source == TRAINING]
        latest = [group for run in self._runs if run.last_evaluation for group in run.last_evaluation.groups]
        wrong = [group for group in latest if group.outline.right < group.outline.samples]
        return {
            "groups": len(training),
            "steps": len(set(training)),
            "recorded_steps": sum(len(run.rollouts) for run in self._runs),
            "rows": len(self._groups) - len(training),
            "held_out_rows": sum(summary["rows"] for run in self._runs for summary in run.summaries.values()),
            "wrong_rows": len(wrong),
            "wrong_rows_held": sum(group in self._groups for group in wrong),
        }

    def _strip_columns(self, latest: Sequence[SampleFile]) -> list[list[StoredGroup]]:
        """The first held-out rows with boxes, whatever their scores."""
        columns = [_halves(pair) for comparison in self._comparisons[:1] for pair in comparison.pairs]
        columns = columns or [[group] for file in latest[:1] for group in file.groups]
        return _in_turns(column for column in columns if column[0].outline.has_boxes)[:_STRIP_ROWS]

    def _spread(self, files_by_run: Sequence[Sequence[SampleFile]], budget_bytes: float, only_errors: bool) -> None:
        """Files that come too late for the budget are never read."""
        files, limit_bytes = _alternate(files_by_run), self._bytes + budget_bytes
        for done, file in chain(enumerate(files), enumerate(files)):  # the second round spends what the first left
            if (left := limit_bytes - self._bytes) <= 0:
                break
            share = min(left, max(left / (len(files) - done), _MIN_FILE_SHARE * budget_bytes))
            self._take(_in_turns([group] for group in file.groups if group.outline.errors or not only_errors), share)

    def _take(self, choices: Iterable[Sequence[StoredGroup]], budget_bytes: float) -> None:
        """Add choices to the page while they fit. A choice is one group or a pair, and is never split."""
        limit_bytes = self._bytes + budget_bytes
        for choice in choices:
            if self._bytes >= limit_bytes:
                break
            for group in choice:
                if group not in self._groups and (records := group.records()):
                    file = group.file
                    place: Record = {"run": file.run.name, "source": file.source, "step": file.step}
                    self._groups[group] = shown = shown_group(records) | place
                    shown["symptoms"] = group.outline.symptoms
                    self._bytes += len(htmlsafe_json_dumps(shown))
                    for name in picture_names(shown):
                        self._bytes += self._pictures.add(file.run.folder / "images", name)


def _halves(pair: Pair) -> list[StoredGroup]:
    return [pair.before, pair.after]


def _files(run: Run, only_errors: bool) -> list[SampleFile]:
    """Sample files from all over the run, with three steps of training for each evaluation."""
    errors = run.series("reward/errors")
    failed = {step for step, count in zip(errors.steps, errors.values, strict=True) if count}
    training = [file for step, file in run.rollouts.items() if step in failed or not only_errors]
    held_out = [file for step, file in run.evaluations.items() if run.summaries[step]["errors"] or not only_errors]
    ranked = [pair for files in (training, held_out) for pair in enumerate(_coarse_to_fine(files))]
    return [file for _, file in sorted(ranked, key=lambda pair: pair[0] * (3 if pair[1].source == HELD_OUT else 1))]


def _alternate(lists: Iterable[Sequence[T]]) -> list[T]:
    """Each list's first item, then each one's second, and so on."""
    return [item for turn in zip_longest(*lists) for item in turn if item is not None]


def _in_turns(choices: Iterable[list[StoredGroup]]) -> list[list[StoredGroup]]:
    """Runs, domains and tags take turns, so that none is crowded out."""
    kinds = defaultdict(list)
    for choice in choices:
        last = choice[-1]
        kinds[last.file.run, last.outline.domain, last.outline.tag].append(choice)
    return _alternate(kinds.values())


def _coarse_to_fine(items: Sequence[T]) -> Iterator[T]:
    """The last, the first, the middle, the quarters and so on: wherever it is cut off, it spans the whole."""
    yield from items[-1:]
    yield from items[:-1][:1]
    spans = deque([(0, len(items) - 1)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            yield items[middle := (low + high) // 2]
            spans += [(low, middle), (middle, high)]
