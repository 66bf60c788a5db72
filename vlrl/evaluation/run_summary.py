"""What a finished run prints."""

import json
from pathlib import Path

from vlrl.evaluation.best import best_checkpoints
from vlrl.evaluation.summaries import format_score
from vlrl.runs.checkpoint import by_step
from vlrl.system.tables import table_lines


def run_summary(folder: Path) -> str:
    """Held-out reward by domain, at the first and the last evaluation, and where the results are."""
    evaluations = by_step(folder / "eval")
    steps = sorted({min(evaluations), max(evaluations)}) if evaluations else []
    found = [json.loads((evaluations[step] / "summary.json").read_text())["domains"] for step in steps]
    lines = []
    if found:
        rows = [["held-out reward", *(f"after step {step}" if step else "before" for step in steps)]]
        for domain in found[-1]:
            rows.append([domain, *(format_score(each.get(domain, {}).get("reward")) for each in found)])
        lines += [*table_lines(rows), ""]
    for best in best_checkpoints(folder)[:1]:
        lines.append(f"Best:   {best.folder} (step {best.step}, {best.score['metric']} {best.score['value']:.3f})")
    return "\n".join([*lines, f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"])
