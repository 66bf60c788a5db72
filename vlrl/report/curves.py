"""The numbers behind the page's charts, which uPlot draws."""

from collections.abc import Sequence
from itertools import cycle

from vlrl.report.groups import Record
from vlrl.report.reading import HELD_OUT, TRAINING, Run

_COLOURS = (
    *("#1c64c8", "#d9480f", "#0c8f6b", "#9c36b5", "#b08900"),
    *("#1098ad", "#d6336c", "#66a80f", "#7a4b2a", "#868e96", "#1b1f24"),
)
_BY_DOMAIN = {
    "Groups with equal rewards": ("Their share; they teach nothing", "groups/equal_share"),
    "Entropy": ("How varied the sampled tokens are", "entropy"),
}
_HEALTH = {
    "KL": ("Distance from the reference model, per token", ["kl"]),
    "Distillation": ("Distance from the teacher, per token", ["teacher_kl"]),
    "Length": ("Tokens in a completion", ["length/mean", "length/max"]),
    "Truncated": ("Completions that hit the length limit", ["length/truncated_share"]),
    "Clip share": ("Tokens whose probability ratio was clipped", ["clip_share"]),
    "logprob_gap": ("Engine against trainer; should stay small", ["logprob_gap"]),
    "Loss": ("The mean over a step's updates", ["loss"]),
    "Gradient norm": ("Before clipping", ["grad_norm"]),
}
_NAMES = {"time/step": "total", "length/truncated_share": "share", "clip_share": "share", "logprob_gap": "gap"}


def charts(runs: Sequence[Run]) -> list[Record]:
    """With several runs, a colour stands for a run. With one, it stands for a line of the chart."""
    trained = [run for run in runs if run.last_step]
    domains = sorted({domain for run in trained for domain in run.domains})
    found = []

    def add(kind: str, title: str, note: str, lines: Sequence[Record | None], domain: str | None = None) -> None:
        drawn = [line for line in lines if line]
        for line, colour in zip(drawn, cycle(_COLOURS)):
            run = line.pop("run")
            if len(runs) > 1:
                line["name"], colour = f"{run.name} {line['name']}", _COLOURS[runs.index(run) % len(_COLOURS)]
            line["colour"] = colour
            line["best_step"] = run.best.step if run.best and "intervals" in line else None
        if drawn:
            found.append({"kind": kind, "title": title, "note": note, "domain": domain, "lines": drawn})

    def by_domain(prefix: str) -> list[Record | None]:
        lines = (_line(runs[0], f"{prefix}/{domain}", domain, domain) for domain in domains)
        return list(lines) if len(runs) == 1 and len(domains) > 1 else []

    for domain in domains:
        lines = [line for run in runs for line in (_line(run, f"reward/{domain}", TRAINING), _held_out(run, domain))]
        add("rewards", f"Reward: {domain}", "", lines, domain)
    if len(domains) > 1:
        means = [_line(run, "reward/mean", "mean") for run in trained]
        add("health", "Training reward", "Of all domains", [*by_domain("reward"), *means])
    for title, (note, key) in _BY_DOMAIN.items():
        add("health", title, note, [*by_domain(key), *(_line(run, key, "all") for run in trained)])
    stages = ["time/step", *(key for key in runs[0].metrics if key.startswith("time/") and key != "time/step")]
    for title, (note, keys) in (_HEALTH | {"Time by stage": ("Seconds in a step", stages)}).items():
        shown = keys if len(runs) == 1 else keys[:1]
        add(
            "health",
            title,
            note,
            [_line(run, key, _NAMES.get(key, key.split("/")[-1])) for run in trained for key in shown],
        )
    return found


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _line(run: Run, key: str, name: str, domain: str | None = None) -> Record | None:
    if key not in run.metrics:
        return None
    series = run.metrics[key]
    values = list(map(_rounded, series.values))
    return {"run": run, "name": name, "domain": domain, "steps": series.steps.tolist(), "values": values}


def _held_out(run: Run, domain: str) -> Record | None:
    if not (entries := run.held_out(domain)):
        return None
    return {
        "run": run,
        "name": HELD_OUT,
        "steps": list(entries),
        "values": [_rounded(entry["reward"]) for entry in entries.values()],
        "intervals": [entry["reward_ci95"] for entry in entries.values()],
    }
