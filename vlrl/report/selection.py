"""Choosing the samples that fit the page. docs/report.md gives the order."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from jinja2.utils import htmlsafe_json_dumps

from vlrl.evaluation.samples import Record
from vlrl.report.comparison import FLIPS, Comparison, Pair
from vlrl.report.diagnosis import Finding
from vlrl.report.groups import alternate, picture_names, shown_group
from vlrl.report.outlines import ERROR, FAILED_CALL
from vlrl.report.pictures import Pictures
from vlrl.report.reading import TRAINING, Run, SampleFile, StoredGroup

_WRONG_ROWS_BYTES = 12_000_000
_FLIPPED_ROWS_BYTES = 4_000_000
_OTHER_BYTES = 7_000_000
_ERRORS_BYTES = 0.2 * _OTHER_BYTES
_PAIRS_BYTES = 0.3 * _OTHER_BYTES
_ENLARGED_BYTES = 5_000_000
_MIN_FILE_SHARE = 0.025  # A few groups from each of fewer steps say more than one from each of many.
_STEPS_PER_EVALUATION = 3
_STRIP_ROWS = 8
T = TypeVar("T")
Choice = list[StoredGroup]  # One group, or one row in two evaluations. It is never split.


class Selection:
    """Chooses the groups that the page shows, within its limits of size."""

    def __init__(self, runs: Sequence[Run], findings: Sequence[Finding], comparisons: Sequence[Comparison]) -> None:
        self._runs = runs
        self._comparisons = comparisons
        self._latest = [run.last_evaluation for run in runs if run.last_evaluation]
        self._missed_rows = [group for file in self._latest for group in file.groups if group.outline.has_miss]
        self._diagnosed_symptoms = _diagnosed_symptoms(findings)
        self._groups: dict[StoredGroup, Record] = {}
        self._pictures = Pictures()
        self._bytes = 0
        self._strip = self._strip_columns()
        self._choose(findings)

    def _choose(self, findings: Sequence[Finding]) -> None:
        self._take(self._strip, _OTHER_BYTES)
        evidence = alternate(finding.evidence[: finding.shown_count] for finding in findings)
        self._take(_singly(evidence), _OTHER_BYTES)
        self._take(_in_turns(_singly(self._missed_rows)), _WRONG_ROWS_BYTES)

        pairs = [pair for comparison in self._comparisons for pair in comparison.pairs]
        flipped = []
        for flip in FLIPS:
            flipped.append(_in_turns(_halves(pair) for pair in pairs if pair.flip == flip))
        self._take(alternate(flipped), _FLIPPED_ROWS_BYTES)

        limit_bytes = self._bytes + _OTHER_BYTES
        self._spread(_ERRORS_BYTES, only_errors=True)
        self._take(_in_turns(map(_halves, pairs)), _PAIRS_BYTES)
        self._spread(limit_bytes - self._bytes, only_errors=False)

        names = (name for shown in self._groups.values() for name in picture_names(shown))
        self._pictures.enlarge(names, _ENLARGED_BYTES)

    def page_data(self) -> Record:
        """Pairs and the strip refer to groups by their index."""
        ordered = sorted(self._groups, key=lambda group: (-group.file.step, group.file.source, group.offset_bytes))
        index = {group: number for number, group in enumerate(ordered)}
        pairs = []
        for comparison in self._comparisons:
            for pair in comparison.pairs:
                if pair.before in index and pair.after in index:
                    self._share_pictures(pair)
                    halves = [index[pair.before], index[pair.after]]
                    pairs.append({"name": comparison.name, "flip": pair.flip, "groups": halves})
        strip = []
        for column in self._strip:
            if all(group in index for group in column):
                strip.append([index[group] for group in column])
        groups = [self._groups[group] for group in ordered]
        return {"groups": groups, "pairs": pairs, "strip": strip, "images": self._pictures.embedded}

    def counts(self) -> dict[str, int]:
        """What the page holds, and what there is."""
        training_files = [group.file for group in self._groups if group.file.source == TRAINING]
        summaries = [summary for run in self._runs for summary in run.summaries.values()]
        recorded_steps = sum(len(run.rollouts) for run in self._runs)
        return {
            "groups": len(training_files),
            "steps": len(set(training_files)),
            "recorded_steps": recorded_steps,
            "rows": len(self._groups) - len(training_files),
            "held_out_rows": sum(summary["rows"] for summary in summaries),
            "wrong_rows": len(self._missed_rows),
            "wrong_rows_held": sum(group in self._groups for group in self._missed_rows),
        }

    def _share_pictures(self, pair: Pair) -> None:
        """An evaluation saves no picture for most rows that it got right, but the other one may have."""
        before = self._groups[pair.before]
        after = self._groups[pair.after]
        before["images"] = before["images"] or after["images"]
        after["images"] = after["images"] or before["images"]

    def _strip_columns(self) -> list[Choice]:
        """The first held-out rows with boxes, whatever their scores."""
        columns = []
        if self._comparisons and self._comparisons[0].pairs:
            columns = [_halves(pair) for pair in self._comparisons[0].pairs]
        elif self._latest:
            columns = _singly(self._latest[0].groups)
        return _in_turns(column for column in columns if column[0].outline.has_boxes)[:_STRIP_ROWS]

    def _spread(self, budget_bytes: float, only_errors: bool) -> None:
        """Take groups from all over the runs. Files that come too late for the budget are never read."""
        files = alternate(_files(run, only_errors) for run in self._runs)
        limit_bytes = self._bytes + budget_bytes
        for _ in range(2):  # The second round spends what the first left.
            for files_done, file in enumerate(files):
                left_bytes = limit_bytes - self._bytes
                if left_bytes <= 0:
                    return
                share_bytes = max(left_bytes / (len(files) - files_done), _MIN_FILE_SHARE * budget_bytes)
                groups = list(filter(_has_error, file.groups)) if only_errors else file.groups
                self._take(_in_turns(_singly(groups)), min(share_bytes, left_bytes))

    def _take(self, choices: Iterable[Choice], budget_bytes: float) -> None:
        """Add choices to the page while they fit."""
        limit_bytes = self._bytes + budget_bytes
        for choice in choices:
            if self._bytes >= limit_bytes:
                return
            for group in choice:
                if group not in self._groups:
                    self._add(group)

    def _add(self, group: StoredGroup) -> None:
        records = group.records()
        if not records:  # The run has resumed, and removed the file.
            return
        file = group.file
        shown = shown_group(records, [*group.outline.symptoms, *self._diagnosed_symptoms.get(group, ())])
        shown |= {"run": file.run.name, "source": file.source, "step": file.step}
        self._groups[group] = shown
        self._bytes += len(htmlsafe_json_dumps(shown))
        for name in picture_names(shown):
            self._bytes += self._pictures.add(file.run.folder / "images", name)


def _diagnosed_symptoms(findings: Sequence[Finding]) -> dict[StoredGroup, list[str]]:
    """The symptoms that no group shows by itself, such as a suspect label, for the groups that findings name."""
    symptoms = defaultdict(list)
    for finding in findings:
        symptom = finding.filters.get("symptom")
        for group in finding.evidence:
            if symptom and symptom not in group.outline.symptoms:
                symptoms[group].append(symptom)
    return symptoms


def _has_error(group: StoredGroup) -> bool:
    return group.outline.count(ERROR) > 0 or FAILED_CALL in group.outline.symptoms


def _halves(pair: Pair) -> Choice:
    return [pair.before, pair.after]


def _singly(groups: Iterable[StoredGroup]) -> list[Choice]:
    return [[group] for group in groups]


def _files(run: Run, only_errors: bool) -> list[SampleFile]:
    """Sample files from all over the run, with three steps of training for each evaluation."""
    training = list(run.rollouts.values())
    held_out = list(run.evaluations.values())
    if only_errors:
        failed_steps = {*run.series("reward/errors").nonzero_steps(), *run.series("tools/errors").nonzero_steps()}
        training = [file for file in training if file.step in failed_steps]
        held_out = [file for file in held_out if _reports_errors(run.summaries[file.step])]
    ranks = {file: rank for rank, file in enumerate(_coarse_to_fine(training))}
    ranks |= {file: rank * _STEPS_PER_EVALUATION for rank, file in enumerate(_coarse_to_fine(held_out))}
    return sorted(ranks, key=ranks.__getitem__)


def _reports_errors(summary: Record) -> bool:
    return any(entry["errors"] or entry.get("tool_errors") for entry in summary["domains"].values())


def _in_turns(choices: Iterable[Choice]) -> list[Choice]:
    """Runs, domains and tags take turns, so that none is crowded out."""
    kinds = defaultdict(list)
    for choice in choices:
        last = choice[-1]
        kinds[last.file.run, last.outline.domain, last.outline.tag].append(choice)
    return alternate(kinds.values())


def _coarse_to_fine(items: Sequence[T]) -> Iterator[T]:
    """The last, the first, the middle, the quarters and so on: wherever it is cut off, it spans the whole."""
    if items:
        yield items[-1]
    if len(items) > 1:
        yield items[0]
    spans = deque([(0, len(items) - 1)])
    while spans:
        low, high = spans.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield items[middle]
            spans += [(low, middle), (middle, high)]
