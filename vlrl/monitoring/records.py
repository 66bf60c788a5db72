"""Writing a run's metrics, rollouts and evaluations, to its folder and its trackers, and its report."""

import json
import logging
import math
import os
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
            self.report.finish(has_failed=failure is not None)  # first, since a tracker may wait for the network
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
        wanted = self._config.tracking.rollout_groups_per_step
        groups = [*groups, *(group for group in drawn if _has_error(group) and group not in groups)]
        records = []
        for number in _recording_order(groups)[: None if wanted == "all" else wanted]:
            pictures = self._thumbnails.save_group(groups[number], TRAINING_SIDE_PIXELS)
            found = sample_records(groups[number], pictures)
            for index, record in enumerate(found):
                advantage = advantages.get((number, index), math.nan)
                records.append(
                    {**record, "group": number, "advantage": advantage if math.isfinite(advantage) else None}
                )
        if records:
            (self.folder / "rollouts").mkdir(exist_ok=True)
            lines = "".join(json.dumps(record) + "\n" for record in records)
            write_file(self.folder / "rollouts" / f"{step_name(step)}.jsonl", lines)
        with naming(path := self.folder / "metrics.jsonl"), path.open("a") as file:
            file.write(
                json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}) + "\n"
            )
            file.flush()
            os.fsync(file.fileno())  # on disk before a checkpoint can claim this step
        self._trackers.step(metrics, records)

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


def _has_error(group: ScoredGroup) -> bool:
    return any(outcome.error is not None for outcome in group.outcomes)


def _recording_order(groups: Sequence[ScoredGroup]) -> list[int]:
    """Groups with a reward error, then the others. Within both, the domains take turns."""
    kinds = [(not _has_error(group), group.prompt.domain) for group in groups]
    return sorted(range(len(groups)), key=lambda number: (kinds[number][0], kinds[:number].count(kinds[number])))
