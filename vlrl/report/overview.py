"""How a run ended, and the table of its last evaluation."""

from collections import Counter
from dataclasses import dataclass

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
    """A line for each domain and tag. What counts as right comes from the samples, so their badges agree with it."""
    if not (last := run.last_evaluation):
        return []
    summary, lines = run.summaries[last.step], []
    for kind in ("domain", "tag"):
        for name, entry in summary[f"{kind}s"].items():
            if kind == "tag" and summary["domains"].get(name) == entry:
                continue  # it would repeat its domain's line
            rows = [group.outline for group in last.groups if getattr(group.outline, kind) == name]
            results = Counter((row.samples, row.right) for row in rows)
            details = {key: value for key, value in entry.items() if key.startswith(("mean@", "pass@", "coco_"))}
            if unanswered := entry.get("unanswered"):
                results[0, 0] = details["unanswered"] = unanswered
            if rows and f"pass@{entry.get('k')}" in entry:
                details[f"pass@{entry['k']}"] = pass_at_k(results, entry["k"])
            right_share = pass_at_k(results, 1) if rows else None
            lines.append(
                entry | {"kind": kind, "name": name, "right": right_share, "details": details | entry["parts"]}
            )
    return lines
