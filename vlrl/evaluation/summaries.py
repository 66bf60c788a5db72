"""From a stream of scored groups to samples.jsonl and summary.json."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from vlrl.rewards.coco import CocoBoxes
from vlrl.runs.thumbnails import HELD_OUT_SIDE_PIXELS, Thumbnails
from vlrl.system.atomic import new_folder
from vlrl.system.tables import table_lines
from vlrl.types import Box, Prompt, ScoredGroup, Turn, tool_counts

log = logging.getLogger("vlrl")
PICTURED_ROWS_PER_TAG = 200  # and every later row that has a sample that is not correct
MAX_PROMPT_CHARS = 4000
_Z_95 = NormalDist().inv_cdf(0.975)


def sample_records(group: ScoredGroup, image_names: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """One record of strict JSON for each completion. `image_names` is what `save_group` gave, or is empty."""
    prompt = group.prompt
    of_prompt, *of_episodes = image_names or [[]] * (1 + len(group.completions))
    text, truth = _prompt_text(prompt), plain_json(prompt.ground_truth)
    return [
        {
            "file": prompt.file,
            "row": int(prompt.row),
            "tag": prompt.tag,
            "domain": prompt.domain,
            "sample": index,
            "response": outcome.response,
            "turns": _turn_records(completion.turns or (Turn(text=outcome.response),), iter(of_episodes[index])),
            "reward": outcome.reward,
            "parts": dict(outcome.parts),
            "error": outcome.error,
            "correct": outcome.correct,
            "answer": outcome.answer,
            "finish_reason": completion.finish_reason,
            "token_count": completion.sampled_count,
            "prompt": text,
            "images": list(of_prompt),
            "ground_truth": truth,
            "true_boxes": _box_records(outcome.true_boxes),
            "predicted_boxes": _box_records(outcome.predicted_boxes),
        }
        for index, (completion, outcome) in enumerate(zip(group.completions, group.outcomes, strict=True))
    ]


def _turn_records(turns: Sequence[Turn], image_names: Iterator[str]) -> list[dict[str, Any]]:
    return [
        {
            "text": turn.text,
            "calls": [
                plain_json(vars(call)) | {"images": list(islice(image_names, call.image_count))} for call in turn.calls
            ],
        }
        for turn in turns
    ]


def _prompt_text(prompt: Prompt) -> str:
    text = "\n\n".join(f"{message['role']}: {message['content']}" for message in prompt.messages)
    half = MAX_PROMPT_CHARS // 2 - 2
    return text if len(text) <= MAX_PROMPT_CHARS else f"{text[:half]} … {text[-half:]}"


def _box_records(boxes: tuple[Box, ...] | None) -> list[dict[str, Any]] | None:
    return None if boxes is None else [{"label": box.label, "corners": list(box.corners)} for box in boxes]


def plain_json(value: Any) -> Any:
    """What strict JSON cannot hold becomes text."""
    if isinstance(value, Mapping):
        return {str(key): plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if hasattr(value, "tolist"):
        return plain_json(value.tolist())
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


class Mean:
    """A running mean and its confidence interval (Welford's method)."""

    def __init__(self) -> None:
        self.count, self.mean, self._squares = 0, 0.0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        before = value - self.mean
        self.mean += before / self.count
        self._squares += before * (value - self.mean)

    def interval(self) -> list[float] | None:
        if self.count < 2:
            return None
        margin = _Z_95 * math.sqrt(self._squares / (self.count - 1) / self.count)
        return [self.mean - margin, self.mean + margin]


def pass_at_k(rows_by_result: Counter[tuple[int, int]], k: int) -> float:
    """The mean pass@k, given how many rows have each count of samples and of correct samples."""
    missed = sum(n * math.comb(size - hits, k) / math.comb(size, k) for (size, hits), n in rows_by_result.items())
    return 1 - missed / rows_by_result.total()


class _Tally:
    """The statistics of one domain or tag. A row weighs the same however many samples it has."""

    def __init__(self) -> None:
        self.reward, self.truncated, self.tokens, self.turns = Mean(), Mean(), Mean(), Mean()
        self.tool_counts: Counter[str] = Counter()
        self.parts: dict[str, Mean] = defaultdict(Mean)
        self.samples = self.errors = 0
        self.rows_by_result: Counter[tuple[int, int]] = Counter()  # by samples and correct samples
        self.boxes = CocoBoxes()
        self.has_area: set[bool] = set()  # among the predicted boxes; a point has none, and no AP

    def add(self, group: ScoredGroup) -> None:
        outcomes = group.outcomes
        self.samples += len(outcomes)
        self.errors += sum(outcome.error is not None for outcome in outcomes)
        self.reward.add(fmean(outcome.reward for outcome in outcomes))
        self.truncated.add(fmean(completion.finish_reason == "length" for completion in group.completions))
        self.tokens.add(fmean(completion.sampled_count for completion in group.completions))
        self.turns.add(fmean(len(completion.turns) or 1 for completion in group.completions))
        self.tool_counts.update(tool_counts([group]))
        self.rows_by_result[len(outcomes), sum(outcome.correct for outcome in outcomes)] += 1
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome.parts):
            self.parts[name].add(fmean(outcome.parts[name] for outcome in outcomes if name in outcome.parts))
        for outcome in outcomes:
            self.has_area |= {box.corners[:2] != box.corners[2:] for box in outcome.predicted_boxes or ()}
            if outcome.true_boxes is not None:
                self.boxes.add(
                    ((box.label, box.corners) for box in outcome.true_boxes),
                    ((box.label, box.corners) for box in outcome.predicted_boxes or ()),
                )

    def summary(self) -> dict[str, Any]:
        rows = self.reward.count
        result = {
            "rows": rows,
            "samples": self.samples,
            "reward": self.reward.mean,
            "reward_ci95": self.reward.interval(),
            "errors": self.errors,
            "truncation_rate": self.truncated.mean,
            "mean_tokens": self.tokens.mean,
            "parts": {name: part.mean for name, part in self.parts.items()},
        }
        if self.tool_counts["calls"]:
            result |= {"mean_turns": self.turns.mean} | {f"tool_{name}": n for name, n in self.tool_counts.items()}
        if self.samples > rows:
            k = min(size for size, _ in self.rows_by_result)
            result |= {"k": k, f"mean@{k}": self.reward.mean, f"pass@{k}": pass_at_k(self.rows_by_result, k)}
        if self.boxes.images and self.has_area != {False}:
            result |= {f"coco_{name}": value for name, value in self.boxes.precision()._asdict().items()}
        return result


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
        summary = _write_samples(groups, partial / "samples.jsonl", thumbnails)
        summary = plain_json(summary | {"skipped_rows": skipped_rows, "settings": settings})
        (partial / "summary.json").write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n")
    return summary


def _write_samples(groups: Iterable[ScoredGroup], path: Path, thumbnails: Thumbnails | None) -> dict[str, Any]:
    domains: dict[str, _Tally] = defaultdict(_Tally)
    tags: dict[str, _Tally] = defaultdict(_Tally)
    with path.open("w") as file:
        for group in groups:
            prompt = group.prompt
            if not group.outcomes:
                raise ValueError(f"{prompt.file}, row {prompt.row}: the group has no samples")
            error = next((outcome.error for outcome in group.outcomes if outcome.error), None)
            if error and not domains[prompt.domain].errors:
                log.warning("first reward error of %s, at %s row %d: %s", prompt.domain, prompt.file, prompt.row, error)
            domains[prompt.domain].add(group)
            tags[prompt.tag].add(group)
            early = tags[prompt.tag].reward.count <= PICTURED_ROWS_PER_TAG
            pictured = early or not all(outcome.correct for outcome in group.outcomes)
            names = thumbnails.save_group(group, HELD_OUT_SIDE_PIXELS) if thumbnails and pictured else []
            file.writelines(json.dumps(record, allow_nan=False) + "\n" for record in sample_records(group, names))
    by_domain = {name: domains[name].summary() for name in sorted(domains)}
    totals = {key: sum(entry[key] for entry in by_domain.values()) for key in ("rows", "samples", "errors")}
    return {"domains": by_domain, "tags": {name: tags[name].summary() for name in sorted(tags)}, **totals}


def evaluation_numbers(summary: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's numbers, by the names that trackers and `checkpoint.keep_best` know them by."""
    values = {"eval/errors": summary["errors"], "eval/skipped_rows": summary["skipped_rows"]}
    for prefix, entries in (("eval", summary["domains"]), ("eval_tags", summary["tags"])):
        for name, entry in entries.items():
            values |= {f"{prefix}/{name}/{key}": value for key, value in entry.items()}
            values |= {f"{prefix}/{name}/parts/{part}": value for part, value in entry["parts"].items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def format_summary(summary: Mapping[str, Any]) -> str:
    """The summary as a plain-text table."""
    table = [["", "rows", "reward", "95% interval", "truncated", "errors", "details"]]
    for kind in ("domain", "tag"):
        for name, entry in summary[f"{kind}s"].items():
            if kind == "tag" and summary["domains"].get(name) == entry:
                continue  # it would repeat its domain's line
            details = {
                key: value for key, value in entry.items() if key.startswith(("mean@", "pass@", "coco_", "mean_turns"))
            }
            table.append(
                [
                    f"{kind} {name or '(none)'}",
                    str(entry["rows"]),
                    f"{entry['reward']:.3f}",
                    "{:.3f} to {:.3f}".format(*entry["reward_ci95"]) if entry["reward_ci95"] else "-",
                    f"{entry['truncation_rate']:.1%}",
                    str(entry["errors"]),
                    ", ".join(f"{key} {value:.3f}" for key, value in (details | entry["parts"]).items()),
                ]
            )
    lines = table_lines(table, "<>>>>><")
    counts = "rows: {rows}, samples: {samples}, skipped rows: {skipped_rows}, reward errors: {errors}"
    return "\n".join([*lines, counts.format_map(summary)])
