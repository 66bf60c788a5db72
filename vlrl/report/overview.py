"""How a run ended, and the table of its last evaluation."""

from collections import Counter
from dataclasses import dataclass

from vlrl.evaluation.scores import surviving_share
from vlrl.evaluation.summaries import details_of, distinct_entries
from vlrl.evaluation.tally import pass_at_k
from vlrl.report.groups import Record
from vlrl.report.reading import Run


@dataclass(frozen=True)
class Ending:
    """How the run ended, or that it still goes on."""

    heading: str
    reason: str | None = None  # None for a run that finished


def ending(run: Run) -> Ending:
    trains = run.about.get("kind", "eval" if run.summaries and not run.last_step else "train") == "train"
    total_steps = run.about.get("total_steps") or run.config.get("train.steps")
    place = f" at step {run.last_step}" + f" of {total_steps}" * bool(total_steps)
    place = place if run.last_step else ". No step has finished"
    if run.status and run.status["state"] == "stopped":
        return Ending(f"Stopped{place}" if trains else "The evaluation stopped", run.status["reason"])
    # Earlier releases wrote no status. Their final model shows that they finished.
    whole = (run.folder / "model").exists() and run.last_step >= (total_steps or 0) if trains else run.summaries
    if run.status or whole:
        return Ending(f"Trained to step {run.last_step}" if trains else "Evaluation")
    reason = "It was still running when this page was written, or it stopped without recording why, as after a kill."
    return Ending(f"Unfinished{place}" if trains else "The evaluation has not finished", reason)


def held_out_table(run: Run) -> list[Record]:
    """A line for each domain, file and tag. The share that is right comes from the samples, as their badges do."""
    if not (last := run.last_evaluation):
        return []
    lines = []
    first_summary = run.summaries[min(run.summaries)] if len(run.summaries) > 1 else {}
    for kind, name, entry in distinct_entries(run.summaries[last.step]):
        rows = [group.outline for group in last.groups if getattr(group.outline, kind) == name]
        results = Counter((row.samples, row.right) for row in rows)
        details = details_of(entry)
        if unanswered := entry.get("unanswered"):
            results[0, 0] = details["unanswered"] = unanswered
        line = {
            "kind": kind,
            "name": name,
            "right": pass_at_k(results, 1) if rows else None,
            "details": details,
            "survives": surviving_share(entry),
            "gain_survives": surviving_share(entry, first_summary.get(f"{kind}s", {}).get(name, {})),
        }
        lines.append(entry | line)
    return lines
