"""Writing a run's metrics, rollouts and evaluations, to its folder and its trackers, and its report."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlrl.config import Config
from vlrl.evaluation.samples import sample_records
from vlrl.evaluation.summaries import write_evaluation
from vlrl.monitoring.live_report import LiveReport
from vlrl.monitoring.trackers import Trackers
from vlrl.runs.checkpoint import step_name
from vlrl.runs.status import write_status
from vlrl.runs.thumbnails import TRAINING_SIDE_PIXELS, Thumbnails
from vlrl.system.atomic import naming, write_file
from vlrl.types import ScoredGroup

log = logging.getLogger("vlrl")


class Records:
    """Writes all that a run records: metrics, rollouts, evaluations, trackers and the report."""

    def __init__(self, config: Config, folder: Path, finished_steps: int = 0) -> None:
        self.folder = folder
        self.report = LiveReport(folder)
        self._config = config
        self._thumbnails = Thumbnails(folder)
        self._trackers = Trackers(config, folder, finished_steps)

    def __enter__(self) -> "Records":
        self._trackers.open()
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        try:
            write_status(self.folder, failure)
        except OSError as error:
            log.warning("could not record how the run ended: %s", error)
        try:
            # The report comes first, since a tracker may wait for the network.
            self.report.finish(has_failed=failure is not None)
        finally:
            self._trackers.close(failed=failure is not None)

    def step(
        self,
        metrics: Mapping[str, float],
        groups: Sequence[ScoredGroup],
        advantages: Mapping[tuple[int, int], float],
        drawn: Sequence[ScoredGroup] = (),
    ) -> None:
        """Record a step. A `drawn` group that dynamic sampling dropped is recorded only if it has a reward error."""
        step = int(metrics["step"])
        dropped_with_error = [group for group in drawn if _has_error(group) and group not in groups]
        records = self._rollout_records([*groups, *dropped_with_error], advantages)
        if records:
            (self.folder / "rollouts").mkdir(exist_ok=True)
            lines = "".join(json.dumps(record) + "\n" for record in records)
            write_file(self.folder / "rollouts" / f"{step_name(step)}.jsonl", lines)
        self._append_metrics(metrics)
        self._trackers.step(metrics, records)

    def _rollout_records(
        self, groups: Sequence[ScoredGroup], advantages: Mapping[tuple[int, int], float]
    ) -> list[dict[str, Any]]:
        numbers = _recording_order(groups)
        wanted_count = self._config.tracking.rollout_groups_per_step
        if wanted_count != "all":
            numbers = numbers[:wanted_count]
        records = []
        for number in numbers:
            pictures = self._thumbnails.save_group(groups[number], TRAINING_SIDE_PIXELS)
            for member, record in enumerate(sample_records(groups[number], pictures)):
                advantage = advantages.get((number, member), math.nan)
                records.append({**record, "group": number, "advantage": _finite_or_none(advantage)})
        return records

    def _append_metrics(self, metrics: Mapping[str, float]) -> None:
        line = json.dumps({key: _finite_or_none(value) for key, value in metrics.items()})
        path = self.folder / "metrics.jsonl"
        with naming(path), path.open("a") as file:
            file.write(line + "\n")
            file.flush()
            os.fsync(file.fileno())  # The step must be on disk before a checkpoint can claim it.

    def evaluation_folder(self, step: int) -> Path:
        return self.folder / "eval" / step_name(step)

    def stored_evaluation(self, step: int) -> dict[str, Any] | None:
        path = self.evaluation_folder(step) / "summary.json"
        return json.loads(path.read_text()) if path.exists() else None

    def evaluation(
        self,
        step: int,
        groups: Iterable[ScoredGroup],
        settings: Mapping[str, Any],
        skipped_rows: int,
        identity: str | None = None,
        blind_groups: Iterable[ScoredGroup] = (),
        loss: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        summary = write_evaluation(
            groups,
            self.evaluation_folder(step),
            thumbnails=self._thumbnails,
            settings=settings,
            skipped_rows=skipped_rows,
            loss=loss,
            identity=identity,
            blind_groups=blind_groups,
        )
        self._trackers.evaluation(step, summary)
        return summary


def _finite_or_none(value: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return value if math.isfinite(value) else None


def _has_error(group: ScoredGroup) -> bool:
    return any(outcome.error is not None for outcome in group.outcomes)


def _recording_order(groups: Sequence[ScoredGroup]) -> list[int]:
    """The groups' numbers, with those that have a reward error first. Within both kinds, the domains take turns."""
    seen_counts: Counter[tuple[bool, str]] = Counter()
    sort_keys = []
    for group in groups:
        is_healthy = not _has_error(group)
        sort_keys.append((is_healthy, seen_counts[is_healthy, group.prompt.domain]))
        seen_counts[is_healthy, group.prompt.domain] += 1
    return sorted(range(len(groups)), key=lambda number: sort_keys[number])
