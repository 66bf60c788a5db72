"""Labels that are probably wrong: rows on which a model that is otherwise right keeps giving one other answer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

from vlrl.errors import counted
from vlrl.evaluation.votes import ballot
from vlrl.report.diagnosis.finding import Finding, SuspectLabel
from vlrl.report.diagnosis.history import History, right_share, samples_of
from vlrl.report.outlines import ERROR, SUSPECT_LABEL, WRONG, equals_truth
from vlrl.report.reading import StoredGroup

REVIEW_FILE = "suspect-labels.csv"
_MAX_STEPS = 200  # The training rows are judged on the later half of the run, up to this many steps.
_MAX_EVALUATIONS = 10
_ABLE_SHARE = 0.8  # Answers count only from a time at which the model got this share right.
_MIN_ROWS = 20
_MIN_VOTES = 3
_VOTE_SHARE = 0.85  # This share of a row's samples must give the same other answer.
_OTHERWISE_RIGHT_SHARE = 0.95  # This share of the samples of the other rows must be right.
_WAVERING_SHARE = 0.7  # A row that is right less often than this, and is not suspect, wavers.
_MIN_CONFUSED_ROWS = 3
_SHOWN_ROWS = 200


def suspect_labels(history: History) -> Finding | None:
    suspects = [*_suspects(_training_groups(history)), *_suspects(_held_out_groups(history))]
    if not suspects:
        return None
    by_source = Counter(suspect.group.file.source for suspect in suspects)
    rows = " and ".join(counted(count, f"{source} row") for source, count in by_source.items())
    first = suspects[0]
    outline = first.group.outline
    return Finding(
        run=history.run,
        domains=[history.domain],
        title="Labels that are probably wrong",
        facts=(
            f"On {rows}, the model keeps giving one other answer, though it is right on nearly all the rest. "
            f"For example, {outline.file} row {outline.row} is labelled {outline.truth!r}, and {first.votes} of "
            f"{first.samples} answers were {first.answer!r}."
        ),
        advice="Review these rows in `{}`, and mend the labels that are wrong. Some may be the model's own mistakes.",
        keys=[str(history.run.folder / REVIEW_FILE)],
        filters={"symptom": SUSPECT_LABEL},
        evidence=[suspect.group for suspect in suspects],
        shown_count=_SHOWN_ROWS,
        suspects=suspects,
    )


def _is_able(groups: Sequence[StoredGroup]) -> bool:
    return (right_share(groups) or 0.0) >= _ABLE_SHARE


def _training_groups(history: History) -> list[StoredGroup]:
    # While the model still learns, a row that it is firmly wrong on may be one that it has yet to learn.
    if history.is_learning or not _is_able(history.recent_groups):
        return []
    last_step = history.run.last_step
    first_step = max(last_step // 2, last_step - _MAX_STEPS) + 1
    return history.run.recorded(history.domain, range(first_step, last_step + 1))


def _held_out_groups(history: History) -> list[StoredGroup]:
    if not _is_able(history.last_rows):
        return []
    groups = []
    for evaluation in list(reversed(history.run.evaluations.values()))[:_MAX_EVALUATIONS]:
        rows = evaluation.of(history.domain)
        if _is_able(rows):
            groups += rows
    return groups


def _suspects(groups: Sequence[StoredGroup]) -> list[SuspectLabel]:
    """The groups come latest first. The suspects with the most votes come first."""
    by_row = defaultdict(list)
    for group in groups:
        outline = group.outline
        by_row[outline.file, outline.row, outline.tag, outline.truth_checksum].append(group)
    if len(by_row) < _MIN_ROWS:
        return []

    suspects = []
    other_shares = []
    for row_groups in by_row.values():
        share = right_share(row_groups)
        suspect = _suspect(row_groups)
        if suspect:
            suspects.append(suspect)
        elif share is not None:
            other_shares.append(share)
    # A model that often wavers will also be firmly wrong now and then, through no fault of the labels.
    wavering_rows = sum(share < _WAVERING_SHARE for share in other_shares)
    if not other_shares or fmean(other_shares) < _OTHERWISE_RIGHT_SHARE or wavering_rows >= len(suspects):
        return []
    rows_by_truth = Counter(row_groups[0].outline.truth_checksum for row_groups in by_row.values())
    return sorted(_without_blind_spots(suspects, rows_by_truth), key=lambda suspect: -suspect.votes)


def _suspect(row_groups: Sequence[StoredGroup]) -> SuspectLabel | None:
    outline = row_groups[0].outline
    if outline.has_boxes or outline.truth in (None, "null"):
        return None
    votes: dict[Hashable, list[tuple[StoredGroup, str]]] = defaultdict(list)
    for group in row_groups:
        for sample in group.outline.samples:
            if sample.result == WRONG and sample.answer and not equals_truth(sample.answer, outline.truth):
                votes[ballot(sample.answer)].append((group, sample.answer))
    commonest = max(votes.values(), key=len, default=[])
    sample_count = sum(sample.result != ERROR for sample in samples_of(row_groups))
    if len(commonest) < max(_MIN_VOTES, _VOTE_SHARE * sample_count):
        return None
    group, answer = commonest[0]
    return SuspectLabel(group, answer, len(commonest), sample_count)


def _without_blind_spots(suspects: Sequence[SuspectLabel], rows_by_truth: Counter[int]) -> list[SuspectLabel]:
    """If most rows with one label are suspects, then the model has not learned that label."""
    suspects_by_truth = Counter(suspect.group.outline.truth_checksum for suspect in suspects)
    blind_spots = set()
    for truth, count in suspects_by_truth.items():
        if count >= _MIN_CONFUSED_ROWS and 2 * count > rows_by_truth[truth]:
            blind_spots.add(truth)
    return [suspect for suspect in suspects if suspect.group.outline.truth_checksum not in blind_spots]
