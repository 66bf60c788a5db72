"""How a run ended, and the table of its last evaluation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vlrl.evaluation.samples import Record
from vlrl.evaluation.scores import surviving_share
from vlrl.evaluation.summaries import details_of, distinct_entries
from vlrl.evaluation.tally import pass_at_k
from vlrl.report.outlines import RIGHT, WRONG, Outline
from vlrl.report.reading import Run

_NO_STATUS = "It was still running when this page was written, or it stopped without recording why, as after a kill."


@dataclass(frozen=True)
class Ending:
    """How the run ended, or that it still goes on."""

    heading: str
    reason: str | None = None
    """Why the run did not finish."""


def ending(run: Run) -> Ending:
    likely_kind = "eval" if run.summaries and not run.last_step else "train"
    if run.about.get("kind", likely_kind) == "train":
        return _ending_of_training(run)
    return _ending_of_evaluation(run)


def _ending_of_training(run: Run) -> Ending:
    total_steps = run.about.get("total_steps") or run.config.get("train.steps")
    place = f" at step {run.last_step}"
    if total_steps:
        place += f" of {total_steps}"
    if run.is_running:
        return Ending(f"Still running{place} when this page was written")
    if not run.last_step:
        place = ". No step has finished"
    if run.status and run.status["state"] == "stopped":
        return Ending(f"Stopped{place}", run.status["reason"])
    # Earlier releases wrote no status. Their final model shows that they finished.
    has_final_model = (run.folder / "model").exists() and run.last_step >= (total_steps or 0)
    if run.status or has_final_model:
        return Ending(f"Trained to step {run.last_step}")
    return Ending(f"Unfinished{place}", _NO_STATUS)


def _ending_of_evaluation(run: Run) -> Ending:
    if run.status and run.status["state"] == "stopped":
        return Ending("The evaluation stopped", run.status["reason"])
    if run.status or run.summaries:
        return Ending("Evaluation")
    return Ending("The evaluation has not finished", _NO_STATUS)


def held_out_table(run: Run) -> list[Record]:
    """A line for each domain, file and tag."""
    last = run.last_evaluation
    if not last:
        return []
    first_summary = run.summaries[min(run.summaries)] if len(run.summaries) > 1 else {}
    lines = []
    for kind, name, entry in distinct_entries(run.summaries[last.step]):
        rows = [group.outline for group in last.groups if getattr(group.outline, kind) == name]
        first_entry = first_summary.get(f"{kind}s", {}).get(name, {})
        line = {
            "kind": kind,
            "name": name,
            "unanswered": entry.get("unanswered", 0),
            "right": _right_share(rows, entry.get("unanswered", 0)),
            "details": details_of(entry),
            "survives": surviving_share(entry),
            "gain_survives": surviving_share(entry, first_entry),
        }
        lines.append(entry | line)
    return lines


def _right_share(rows: Sequence[Outline], unanswered_rows: int) -> float | None:
    """This comes from the samples, as their badges do. It is None if no reward graded them."""
    if not any(row.count(RIGHT) or row.count(WRONG) for row in rows):
        return None
    rows_by_result = Counter((len(row.samples), row.count(RIGHT)) for row in rows)
    rows_by_result[0, 0] = unanswered_rows
    return pass_at_k(rows_by_result, 1)
