"""What a command prints when it has finished: the scores, and where the results are."""

import json
from pathlib import Path

from vlrl.evaluation.best import best_checkpoints
from vlrl.evaluation.scores import ModelScores, ScoreTable
from vlrl.evaluation.summaries import format_score, format_summary
from vlrl.evaluation.tables import as_text
from vlrl.runs.checkpoint import by_step
from vlrl.system.tables import table_lines


def run_summary(folder: Path) -> str:
    """Held-out reward by domain, at a run's first evaluation and at its last."""
    lines = []
    evaluations = by_step(folder / "eval")
    if evaluations:
        steps = sorted({min(evaluations), max(evaluations)})
        summaries = [json.loads((evaluations[step] / "summary.json").read_text()) for step in steps]
        headings = [f"after step {step}" if step else "before" for step in steps]
        rows = [["held-out reward", *headings]]
        for domain in summaries[-1]["domains"]:
            rewards = [summary["domains"].get(domain, {}).get("reward") for summary in summaries]
            rows.append([domain, *map(format_score, rewards)])
        if "loss" in summaries[-1]:
            rows.append(["held-out loss", *(format_score(summary.get("loss")) for summary in summaries)])
        lines += [*table_lines(rows), ""]
    for best in best_checkpoints(folder)[:1]:
        lines.append(f"Best:   {best.folder} (step {best.step}, {best.score['metric']} {best.score['value']:.3f})")
    return "\n".join([*lines, f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"])


def evaluation_summary(folder: Path) -> str:
    scores = ModelScores.read(folder, folder.name)
    results = by_step(folder / "eval")[0]
    lines = [format_summary(scores.summary), _cost([scores]), ""]
    return "\n".join([*lines, f"Results: {results}", f"Report:  {folder / 'report.html'}"])


def models_summary(folder: Path) -> str:
    table = ScoreTable.read([folder])
    lines = [as_text(table), _cost(table.models), ""]
    return "\n".join([*lines, f"Results: {folder}", f"Table:   vlrl report {folder} --output scores.md"])


def _cost(models: list[ModelScores]) -> str:
    tokens = sum(model.summary["tokens"] for model in models)
    seconds = sum(model.seconds or 0 for model in models)
    return f"{tokens:,} completion tokens, in {seconds:,.1f} s"
