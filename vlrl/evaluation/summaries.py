"""From a stream of scored groups to samples.jsonl and summary.json."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vlrl.evaluation.journal import Journal
from vlrl.evaluation.samples import Record, plain_json, sample_records
from vlrl.evaluation.tally import Floor, Tally
from vlrl.runs.thumbnails import HELD_OUT_SIDE_PIXELS, Thumbnails
from vlrl.system.atomic import new_folder
from vlrl.system.tables import printable, table_lines
from vlrl.types import ScoredGroup

log = logging.getLogger("vlrl")
PICTURED_ROWS_PER_TAG = 200  # A later row is pictured too if one of its samples is not correct.
TIMING_FILE = "timing.json"  # It is a file of its own, so that the same evaluation writes the same summary.
KINDS = ("domain", "file", "tag")  # A summary divides the rows in these ways.


def write_evaluation(
    groups: Iterable[ScoredGroup],
    folder: Path,
    *,
    thumbnails: Thumbnails | None,
    settings: Mapping[str, Any],
    skipped_rows: int,
    identity: str | None = None,
    blind_groups: Iterable[ScoredGroup] = (),
    loss: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Write samples.jsonl and summary.json, and return the summary. `folder` appears whole or not at all.

    `loss` holds the summary's figures for a held-out loss.
    With an `identity`, the groups follow those that an interrupted evaluation of that identity has finished.
    """
    with Journal(folder, identity) as journal:
        journal.extend("rows", _row_records(groups, thumbnails, journal.read("rows")))
        journal.extend("blind", map(_blind_record, blind_groups))
        with new_folder(folder) as partial:
            summary = _summarise(journal, partial / "samples.jsonl")
            summary.update(loss or {})
            summary = plain_json(summary | {"skipped_rows": skipped_rows, "settings": settings})
            (partial / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")
            (partial / TIMING_FILE).write_text(json.dumps({"seconds": round(journal.seconds(), 3)}) + "\n")
    return summary


def _row_records(
    groups: Iterable[ScoredGroup], thumbnails: Thumbnails | None, earlier_rows: Iterable[list[Record]]
) -> Iterator[list[Record]]:
    """Each group's records, in which a sample with no score has a reward of None."""
    rows_by_tag = Counter(row[0]["tag"] for row in earlier_rows)
    domains_with_errors: set[str] = set()
    for group in groups:
        prompt = group.prompt
        if not group.outcomes:
            raise ValueError(f"{prompt.file}, row {prompt.row}: the group has no samples")
        errors = [outcome.error for outcome in group.outcomes if outcome.error]
        if errors and prompt.domain not in domains_with_errors:
            domains_with_errors.add(prompt.domain)
            log.warning("first error of %s, at %s row %d: %s", prompt.domain, prompt.file, prompt.row, errors[0])

        image_names: list[list[str]] = []
        if thumbnails and group.outcomes[0].response is not None:
            rows_by_tag[prompt.tag] += 1
            has_miss = any(outcome.correct is False for outcome in group.outcomes)
            if has_miss or rows_by_tag[prompt.tag] <= PICTURED_ROWS_PER_TAG:
                image_names = thumbnails.save_group(group, HELD_OUT_SIDE_PIXELS)
        records = sample_records(group, image_names)
        for record, reward in zip(records, _rewards(group), strict=True):
            record["reward"] = reward
        yield records


def _rewards(group: ScoredGroup) -> list[float | None]:
    return [outcome.reward if outcome.has_score else None for outcome in group.outcomes]


def _blind_record(group: ScoredGroup) -> Record:
    return {"index": group.slot, "rewards": _rewards(group)}


def _summarise(journal: Journal, samples_path: Path) -> dict[str, Any]:
    # What a failed sample counts as, and which k all rows reach, depend on every row. So there are two passes.
    floors: dict[str, Floor] = defaultdict(Floor)
    tallies: dict[str, dict[str, Tally]] = {kind: defaultdict(Tally) for kind in KINDS}
    for row in journal.read("rows"):
        for record in row:
            floors[record["domain"]].lower_to(record)
        for kind, by_name in tallies.items():
            by_name[row[0][kind]].preview(row)

    tokens = 0
    with samples_path.open("w") as samples:
        for row, blind_rewards in _with_blind_rewards(journal):
            floor = floors[row[0]["domain"]]
            for kind, by_name in tallies.items():
                by_name[row[0][kind]].add(row, floor, blind_rewards)
            for record in row:
                tokens += record["token_count"]
                if record["reward"] is None:
                    record["reward"] = floor.reward or 0.0
                if record["response"] is not None:
                    samples.write(json.dumps(record, allow_nan=False) + "\n")

    summary: dict[str, Any] = {}
    for kind, by_name in tallies.items():
        summary[f"{kind}s"] = {name: by_name[name].summary() for name in sorted(by_name)}
    for total in ("rows", "samples", "errors", "unanswered"):
        summary[total] = sum(entry.get(total, 0) for entry in summary["domains"].values())
    return summary | {"tokens": tokens}


def _with_blind_rewards(journal: Journal) -> Iterator[tuple[list[Record], list[float | None] | None]]:
    """Each row, with its rewards from the blind pass if that had it. Both passes are in row order."""
    blind_rows = journal.read("blind")
    blind = next(blind_rows, None)
    for index, row in enumerate(journal.read("rows")):
        if blind and blind["index"] == index:
            yield row, blind["rewards"]
            blind = next(blind_rows, None)
        else:
            yield row, None


def evaluation_numbers(summary: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's numbers, by the names that trackers and `checkpoint.keep_best` know them by."""
    values = {f"eval/{total}": summary.get(total) for total in ("errors", "skipped_rows", "tokens", "loss")}
    for prefix, entries in (("eval", summary["domains"]), ("eval_tags", summary["tags"])):
        for name, entry in entries.items():
            values |= {f"{prefix}/{name}/{key}": value for key, value in entry.items()}
            values |= {f"{prefix}/{name}/parts/{part}": value for part, value in entry["parts"].items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def distinct_entries(summary: Mapping[str, Any]) -> Iterator[tuple[str, str, Record]]:
    """The kind, name and entry of each domain, and of each file and tag that is not simply a domain again."""
    domains = summary["domains"]
    for kind in KINDS:
        entries = summary.get(f"{kind}s", {})
        for name, entry in entries.items():
            same_domains = [domains.get(name)] if kind == "tag" else list(domains.values())
            is_a_domain = entry in same_domains
            if kind == "domain" or not is_a_domain:
                yield kind, name, entry


def details_of(entry: Mapping[str, Any]) -> dict[str, float]:
    """The figures that only some entries have, and then the reward's parts."""
    prefixes = ("mean@", "pass@", "maj@", "mixed_share", "blind_reward", "coco_", "success_rate", "mean_turns")
    return {key: value for key, value in entry.items() if key.startswith(prefixes)} | entry["parts"]


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def format_summary(summary: Mapping[str, Any]) -> str:
    """The summary as a plain-text table."""
    table = [["", "rows", "reward", "95% interval", "truncated", "errors", "details"]]
    for kind, name, entry in distinct_entries(summary):
        table.append([f"{kind} {printable(name) or '(none)'}", *_cells(entry)])
    counts = "rows: {rows}, samples: {samples}, skipped rows: {skipped_rows}, errors: {errors}"
    if summary["unanswered"]:
        counts += ", unanswered rows: {unanswered}"
    return "\n".join([*table_lines(table, "<>>>>><"), counts.format_map(summary)])


def _cells(entry: Mapping[str, Any]) -> list[str]:
    interval = "{:.3f} to {:.3f}".format(*entry["reward_ci95"]) if entry["reward_ci95"] else "-"
    details = [f"{printable(key)} {value:.3f}" for key, value in details_of(entry).items()]
    if entry.get("blind_reward") is not None and entry["reward"] > 0:
        details.append(f"({entry['blind_reward'] / entry['reward']:.0%} of the reward survives blind)")
    return [
        str(entry["rows"]),
        format_score(entry["reward"]),
        interval,
        f"{entry['truncation_rate']:.1%}",
        str(entry["errors"]),
        ", ".join(details),
    ]
