"""Taking part of a source's checked rows: `holdout` and `keep`."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from vlrl.config.sections.data import Keep
from vlrl.data.verdicts import CheckedFile, Verdict
from vlrl.errors import UserError, counted

Place = tuple[int, int, int]  # These number an entry of the config, one of its files, and a row.


def held_out(entries: Sequence[tuple[float, Sequence[CheckedFile]]], seed: int) -> set[Place]:
    """The rows that `holdout` moves to evaluation. Rows that share an image, or a text-only prompt, stay together."""
    groups = _groups([files for _, files in entries])
    totals = Counter(entry for group in groups.values() for entry, _, _ in group)
    wanted = {entry: max(1, round(entries[entry][0] * total)) for entry, total in totals.items()}
    taken: Counter[int] = Counter()
    held: set[Place] = set()
    # In an order that follows from content, so that rows which are added or moved leave most choices as they were.
    for key in sorted(groups, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest()):
        sizes = Counter(entry for entry, _, _ in groups[key])
        is_wanted = any(taken[entry] + size / 2 <= wanted[entry] or not taken[entry] for entry, size in sizes.items())
        leaves_training_rows = all(taken[entry] + size < totals[entry] for entry, size in sizes.items())
        if is_wanted and leaves_training_rows:
            taken += sizes
            held.update(groups[key])
    return held


def _groups(entries: Sequence[Sequence[CheckedFile]]) -> dict[int, list[Place]]:
    """The rows that must stay together, keyed by the smallest digest among their images."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while parents.setdefault(key, key) != key:
            grandparent = parents[parents[key]]
            parents[key] = grandparent  # This shortens the path for the next search.
            key = grandparent
        return key

    keys: dict[Place, int] = {}
    for entry, files in enumerate(entries):
        for number, file in enumerate(files):
            readable = file.rows[file.rows["verdict"] != Verdict.BAD]
            questions: dict[int, int] = dict(zip(readable["row"].tolist(), readable["question"].tolist(), strict=True))
            firsts: dict[int, int] = {}
            for row, digest in file.pictures[["row", "digest"]].tolist():
                low, high = sorted((root(firsts.setdefault(row, digest)), root(digest)))
                parents[high] = low
            keys |= {(entry, number, row): firsts.get(row, question) for row, question in questions.items()}
    groups = defaultdict(list)
    for place, key in keys.items():
        groups[root(key)].append(place)
    return groups


def within_pass_rates(files: Sequence[CheckedFile], keep: Keep, say: Callable[[str], None]) -> list[CheckedFile]:
    """Apply a source's `keep` filter. A row with no score is kept."""
    scores = _read_scores(keep.scores)
    kept = []
    if not any(_same_file(name, file.name) for name in scores for file in files):
        raise UserError(
            f"keep.scores: {keep.scores} has no row of {files[0].name}, only of {', '.join(list(scores)[:5]) or 'none'}"
            "; evaluate this source under the path that it has here"
        )
    for file in files:
        samples = next((rows for name, rows in scores.items() if _same_file(name, file.name)), {})
        _require_same_rows(file, samples, keep.scores)
        rates = {row: fmean(right) for row, (_, right) in samples.items() if right}
        rows = file.rows["row"].tolist()
        easy = {row for row in rows if rates.get(row, 0) > keep.max_pass_rate}
        hard = {row for row in rows if rates.get(row, 1) < keep.min_pass_rate}
        unscored = sum(row not in rates for row in rows)
        report = (
            f"`keep` leaves {len(rows) - len(easy) - len(hard):,} of {counted(len(rows), 'row')} in {file.name}: "
            f"{len(easy):,} are too easy and {len(hard):,} too hard"
        )
        say(f"{report}; {unscored:,} stay with no score" if unscored else report)
        kept.append(file.only(set(rows) - easy - hard))
    return kept


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _read_scores(written: str) -> dict[str, dict[int, tuple[Any, list[bool]]]]:
    """The truth and each sample's correctness, by file and row. Samples with a reward error are left out."""
    path = os.path.expanduser(written)
    path = os.path.join(path, "samples.jsonl") if os.path.isdir(path) else path
    scores: dict[str, dict[int, tuple[Any, list[bool]]]] = defaultdict(dict)
    number = 0
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                if line.strip():
                    sample = json.loads(line)
                    row = scores[str(sample["file"])].setdefault(int(sample["row"]), (sample.get("ground_truth"), []))
                    if not sample.get("error"):
                        row[1].append(bool(sample["correct"]) if "correct" in sample else sample["reward"] >= 1)
    except OSError as error:
        raise UserError(f"keep.scores: cannot read {path}: {error.strerror}; `vlrl eval` writes it") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"keep.scores: {path}, line {number} is not a line of samples.jsonl ({error!r})") from error
    return scores


def _require_same_rows(file: CheckedFile, samples: dict[int, tuple[Any, list[bool]]], scores: str) -> None:
    """Refuse scores from before an edit of the file, since they go by row number. It compares some rows' truths."""
    scored = [row for row in file.having(Verdict.USABLE)["row"].tolist() if row in samples]
    changed = [row for row in samples if row >= file.store.row_count]
    for row in scored[:: len(scored) // 200 + 1]:
        then = samples[row][0]
        now = file.store.read(row).ground_truth
        if isinstance(then, str | int) and isinstance(now, str | int) and str(then) != str(now):
            changed.append(row)
    if changed:
        raise UserError(f"keep.scores: row {changed[0]} of {file.name} has changed since {scores}; evaluate it again")
