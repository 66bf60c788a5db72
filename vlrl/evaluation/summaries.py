"""From a stream of scored groups to samples.jsonl and summary.json."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vlrl.evaluation.samples import Record, plain_json, sample_records
from vlrl.evaluation.tally import Floor, Tally
from vlrl.runs.thumbnails import HELD_OUT_SIDE_PIXELS, Thumbnails
from vlrl.system.atomic import new_folder
from vlrl.system.tables import table_lines
from vlrl.types import ScoredGroup

log = logging.getLogger("vlrl")
PICTURED_ROWS_PER_TAG = 200  # and every later row that has a sample that is not correct


def write_evaluation(
    groups: Iterable[ScoredGroup],
    folder: Path,
    *,
    thumbnails: Thumbnails | None,
    settings: Mapping[str, Any],
    skipped_rows: int,
) -> dict[str, Any]:
    """Write samples.jsonl and summary.json, and return the summary. `folder` appears whole or not at all."""
    with new_folder(folder) as partial:
        # What a failed sample counts as depends on all the others, so the rows are summed up in a second pass.
        journal = partial / "rows.jsonl"
        with journal.open("w") as file:
            for row in _row_records(groups, thumbnails):
                file.write(json.dumps(row, allow_nan=False) + "\n")
        summary = _summarise(journal, partial / "samples.jsonl")
        journal.unlink()
        summary = plain_json(summary | {"skipped_rows": skipped_rows, "settings": settings})
        (partial / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")
    return summary


def _row_records(groups: Iterable[ScoredGroup], thumbnails: Thumbnails | None) -> Iterator[list[Record]]:
    """Each group's records, in which a sample with no score has a reward of None."""
    rows_by_tag: Counter[str] = Counter()
    domains_with_errors: set[str] = set()
    for group in groups:
        prompt = group.prompt
        if not group.outcomes:
            raise ValueError(f"{prompt.file}, row {prompt.row}: the group has no samples")
        errors = [outcome.error for outcome in group.outcomes if outcome.error]
        if errors and prompt.domain not in domains_with_errors:
            domains_with_errors.add(prompt.domain)
            log.warning("first reward error of %s, at %s row %d: %s", prompt.domain, prompt.file, prompt.row, errors[0])

        image_names: list[list[str]] = []
        if thumbnails and group.outcomes[0].response is not None:
            rows_by_tag[prompt.tag] += 1
            has_miss = any(outcome.correct is False for outcome in group.outcomes)
            if has_miss or rows_by_tag[prompt.tag] <= PICTURED_ROWS_PER_TAG:
                image_names = thumbnails.save_group(group, HELD_OUT_SIDE_PIXELS)
        records = sample_records(group, image_names)
        for record, outcome in zip(records, group.outcomes, strict=True):
            if not outcome.has_score:
                record["reward"] = None
        yield records


def _read_rows(journal: Path) -> Iterator[list[Record]]:
    with journal.open() as file:
        yield from map(json.loads, file)


def _summarise(journal: Path, samples_path: Path) -> dict[str, Any]:
    floors: dict[str, Floor] = defaultdict(Floor)
    for row in _read_rows(journal):
        for record in row:
            floors[record["domain"]].lower_to(record)

    tallies: dict[str, dict[str, Tally]] = {kind: defaultdict(Tally) for kind in ("domain", "tag")}
    with samples_path.open("w") as samples:
        for row in _read_rows(journal):
            floor = floors[row[0]["domain"]]
            for kind, by_name in tallies.items():
                by_name[row[0][kind]].add(row, floor)
            for record in row:
                if record["reward"] is None:
                    record["reward"] = floor.reward or 0.0
                if record["response"] is not None:
                    samples.write(json.dumps(record, allow_nan=False) + "\n")

    summary: dict[str, Any] = {}
    for kind, by_name in tallies.items():
        summary[f"{kind}s"] = {name: by_name[name].summary() for name in sorted(by_name)}
    for total in ("rows", "samples", "errors", "unanswered"):
        summary[total] = sum(entry.get(total, 0) for entry in summary["domains"].values())
    return summary


def evaluation_numbers(summary: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's numbers, by the names that trackers and `checkpoint.keep_best` know them by."""
    values = {"eval/errors": summary["errors"], "eval/skipped_rows": summary["skipped_rows"]}
    for prefix, entries in (("eval", summary["domains"]), ("eval_tags", summary["tags"])):
        for name, entry in entries.items():
            values |= {f"{prefix}/{name}/{key}": value for key, value in entry.items()}
            values |= {f"{prefix}/{name}/parts/{part}": value for part, value in entry["parts"].items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def format_summary(summary: Mapping[str, Any]) -> str:
    """The summary as a plain-text table."""
    table = [["", "rows", "reward", "95% interval", "truncated", "errors", "details"]]
    for kind in ("domain", "tag"):
        for name, entry in summary[f"{kind}s"].items():
            repeats_domain = kind == "tag" and summary["domains"].get(name) == entry
            if not repeats_domain:
                table.append([f"{kind} {name or '(none)'}", *_cells(entry)])
    counts = "rows: {rows}, samples: {samples}, skipped rows: {skipped_rows}, reward errors: {errors}"
    if summary["unanswered"]:
        counts += ", unanswered rows: {unanswered}"
    return "\n".join([*table_lines(table, "<>>>>><"), counts.format_map(summary)])


def _cells(entry: Mapping[str, Any]) -> list[str]:
    details = {key: value for key, value in entry.items() if key.startswith(("mean@", "pass@", "coco_", "mean_turns"))}
    interval = "{:.3f} to {:.3f}".format(*entry["reward_ci95"]) if entry["reward_ci95"] else "-"
    return [
        str(entry["rows"]),
        format_score(entry["reward"]),
        interval,
        f"{entry['truncation_rate']:.1%}",
        str(entry["errors"]),
        ", ".join(f"{key} {value:.3f}" for key, value in (details | entry["parts"]).items()),
    ]
