"""The statistics of a set of evaluated rows, such as one domain's, from their sample records."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import Any

from vlrl.evaluation.samples import Record
from vlrl.evaluation.votes import majority_is_correct
from vlrl.rewards.coco import CocoBoxes

_Z_95 = NormalDist().inv_cdf(0.975)


class Mean:
    """A running mean and its confidence interval, by Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self._total = 0.0
        self._squares = 0.0

    def add(self, value: float) -> None:
        before = value - self.mean
        self.count += 1
        self._total += value
        self.mean = self._total / self.count
        self._squares = max(0.0, self._squares + before * (value - self.mean))

    def interval(self) -> list[float] | None:
        if self.count < 2:
            return None
        margin = _Z_95 * math.sqrt(self._squares / (self.count - 1) / self.count)
        return [self.mean - margin, self.mean + margin]


def pass_at_k(rows_by_result: Counter[tuple[int, int]], k: int) -> float:
    """The mean pass@k, given how many rows have each count of samples and of correct samples."""
    missed = 0.0
    for (samples, correct), rows in rows_by_result.items():
        chance_of_none = math.comb(samples - correct, k) / math.comb(samples, k) if correct else 1.0
        missed += rows * chance_of_none
    return 1 - missed / rows_by_result.total()


@dataclass
class Floor:
    """What a sample with no score counts as: 0, or its domain's lowest value if that is lower.

    A failed reward or a missing response can then never raise a mean, even where rewards are negative.
    """

    reward: float | None = None  # None until some sample of the domain has a score
    parts: dict[str, float] = field(default_factory=dict)

    def lower_to(self, record: Record) -> None:
        if record["reward"] is None:
            return
        self.reward = min(self.reward or 0.0, record["reward"])
        for name, value in record["parts"].items():
            self.parts[name] = min(self.parts.get(name, 0.0), value)


class Tally:
    """A row weighs the same however many samples it has."""

    def __init__(self) -> None:
        self._rows = 0
        self._counts: Counter[str] = Counter()
        self._reward = Mean()
        self._parts: dict[str, Mean] = defaultdict(Mean)
        self._scored_parts: set[str] = set()
        self._truncated = Mean()
        self._tokens = Mean()
        self._turns = Mean()
        self._rows_by_result: Counter[tuple[int, int]] = Counter()  # A key is (samples, correct samples).
        self._is_graded = False
        self._k: int | None = None  # This is the fewest samples that an answered row has.
        self._majority = Mean()
        self._mixed = Mean()
        self._blind_reward = Mean()
        self._has_blind_rows = False
        self._boxes = CocoBoxes()
        self._box_has_area: set[bool] = set()  # A predicted point has no area, and so no AP.

    def preview(self, row: Sequence[Record]) -> None:
        """See each row once, before any is added."""
        if row[0]["response"] is not None:
            self._k = min(self._k or len(row), len(row))

    def add(self, row: Sequence[Record], floor: Floor, blind_rewards: Sequence[float | None] | None = None) -> None:
        """Count one row, given the records of its samples, and its rewards with shuffled images if it has some."""
        self._rows += 1
        samples = [record for record in row if record["response"] is not None]
        correct_samples = [record for record in samples if record["correct"]]
        self._rows_by_result[len(samples), len(correct_samples)] += 1
        self._is_graded |= any(record["correct"] is not None for record in samples)
        self._majority.add(majority_is_correct(samples[: self._k]))
        distinct_rewards = {record["reward"] for record in samples} - {None}
        self._mixed.add(len(distinct_rewards) > 1)
        self._add_scores(row, floor)
        self._add_blind_score(row, floor, blind_rewards)
        self._add_boxes(row)
        if samples:
            self._add_samples(samples)
        else:
            self._counts["unanswered"] += 1

    def summary(self) -> dict[str, Any]:
        """This tally's entry in summary.json."""
        reward = self._reward.mean if self._reward.count else None
        entry = {
            "rows": self._rows,
            "samples": self._counts["samples"],
            "reward": reward,
            "reward_ci95": self._reward.interval(),
            "errors": self._counts["errors"],
            "truncation_rate": self._truncated.mean,
            "mean_tokens": self._tokens.mean,
            "parts": {name: part.mean for name, part in self._parts.items() if name in self._scored_parts},
        }
        if self._counts["unanswered"]:
            entry["unanswered"] = self._counts["unanswered"]
        if self._counts["episodes"]:
            entry["mean_turns"] = self._turns.mean
            entry["out_of_turns_rate"] = self._counts["out_of_turns"] / self._counts["samples"]
        if self._counts["verdicts"]:
            entry["success_rate"] = self._counts["successes"] / self._counts["samples"]
        if self._counts["tool_calls"]:
            entry |= {name: self._counts[name] for name in ("tool_calls", "tool_errors", "tool_failures")}
        if self._has_blind_rows:
            entry["blind_reward"] = self._blind_reward.mean
        has_several_samples = any(samples > 1 for samples, _ in self._rows_by_result)
        if has_several_samples and self._k and reward is not None:
            k = self._k
            entry |= {"k": k, f"mean@{k}": reward, "mixed_share": self._mixed.mean}
            if self._is_graded:
                entry[f"pass@{k}"] = pass_at_k(self._rows_by_result, k)
                entry[f"maj@{k}"] = self._majority.mean
        if self._boxes.images and self._box_has_area != {False}:
            entry |= {f"coco_{name}": value for name, value in self._boxes.precision()._asdict().items()}
        return entry

    def _add_scores(self, row: Sequence[Record], floor: Floor) -> None:
        if floor.reward is None:
            return
        rewards = []
        parts: dict[str, list[float]] = defaultdict(list)
        for record in row:
            if record["reward"] is None:
                reward = floor.reward
                own_parts = floor.parts
            else:
                reward = record["reward"]
                own_parts = record["parts"]
                self._scored_parts.update(own_parts)
            rewards.append(reward)
            for name, value in own_parts.items():
                parts[name].append(value)
        self._reward.add(fmean(rewards))
        for name, values in parts.items():
            self._parts[name].add(fmean(values))

    def _add_blind_score(self, row: Sequence[Record], floor: Floor, rewards: Sequence[float | None] | None) -> None:
        """A row with no image to exchange keeps its own reward, so that both means are over the same rows."""
        if floor.reward is None:
            return
        if rewards is None:
            rewards = [record["reward"] for record in row]
        else:
            self._has_blind_rows = True
        self._blind_reward.add(fmean(floor.reward if reward is None else reward for reward in rewards))

    def _add_samples(self, samples: Sequence[Record]) -> None:
        self._truncated.add(fmean(record["finish_reason"] == "length" for record in samples))
        self._tokens.add(fmean(record["token_count"] for record in samples))
        self._turns.add(fmean(len(record["turns"]) for record in samples))
        turns = [turn for record in samples for turn in record["turns"]]
        calls = [call for turn in turns for call in turn["calls"]]
        self._counts["samples"] += len(samples)
        self._counts["errors"] += sum(record["error"] is not None for record in samples)
        for record in samples:
            verdicts = [turn["success"] for turn in record["turns"] if turn.get("success") is not None]
            if record["ending"] is not None:
                self._counts["episodes"] += 1
            if record["ending"] == "max_turns":
                self._counts["out_of_turns"] += 1
            if verdicts:
                self._counts["verdicts"] += 1
                if verdicts[-1] and record["error"] is None:
                    self._counts["successes"] += 1
        self._counts["tool_calls"] += len(calls)
        self._counts["tool_errors"] += sum(call["error"] is not None for call in calls)
        self._counts["tool_failures"] += sum(call["tool_failed"] for call in calls)

    def _add_boxes(self, row: Sequence[Record]) -> None:
        for record in row:
            predicted = [(box["label"], box["corners"]) for box in record["predicted_boxes"] or ()]
            self._box_has_area |= {corners[:2] != corners[2:] for _, corners in predicted}
            if record["true_boxes"] is not None:
                true = [(box["label"], box["corners"]) for box in record["true_boxes"]]
                crowds = [(box["label"], box["corners"]) for box in record.get("crowd_boxes", ())]
                self._boxes.add(true, predicted, crowds)
