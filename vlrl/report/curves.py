"""The numbers behind the page's charts, which uPlot draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlrl.evaluation.samples import Record
from vlrl.report.reading import HELD_OUT, TRAINING, Run

_COLOURS = (
    *("#1c64c8", "#d9480f", "#0c8f6b", "#9c36b5", "#b08900"),
    *("#1098ad", "#d6336c", "#66a80f", "#7a4b2a", "#868e96", "#1b1f24"),
)
# Each of these tables has a chart's title, its note, and the metric that it draws.
_OF_EPISODES = (
    ("Successes", "The share of episodes that succeeded", "success"),
    ("Turns", "In an episode", "turns"),
    ("Out of turns", "The share of episodes that reached max_turns", "out_of_turns"),
)
_OF_DOMAINS = (
    ("Groups with equal rewards", "Their share; they teach nothing", "groups/equal_share"),
    ("Entropy", "How varied the sampled tokens are", "entropy"),
)
# These have the name of each line, by its metric.
_OF_THE_RUN = (
    ("KL", "Distance from the reference model, per token", {"kl": "kl"}),
    ("Distillation", "Distance from the teacher, per token", {"teacher_kl": "teacher_kl"}),
    ("Length", "Tokens in a completion", {"length/mean": "mean", "length/max": "max"}),
    ("Truncated", "Completions that hit the length limit", {"length/truncated_share": "share"}),
    ("Clip share", "Tokens whose probability ratio was clipped", {"clip_share": "share"}),
    ("logprob_gap", "Engine against trainer; should stay small", {"logprob_gap": "gap"}),
    ("Loss", "The mean over a step's updates", {"loss": "loss"}),
    ("Gradient norm", "Before clipping", {"grad_norm": "grad_norm"}),
)


@dataclass(frozen=True)
class _Line:
    run: Run
    name: str
    steps: list[int]
    values: Sequence[float]
    domain: str | None = None
    intervals: list[list[float] | None] | None = None
    """The 95% interval at each step. Only a held-out line has them."""


@dataclass(frozen=True)
class _Chart:
    title: str
    note: str = ""
    lines: list[_Line] = field(default_factory=list)
    domain: str | None = None
    """The domain of a reward chart. The other charts are drawn smaller."""

    def add_metric(self, run: Run, key: str, name: str, domain: str | None = None) -> None:
        if key in run.metrics:
            series = run.metrics[key]
            self.lines.append(_Line(run, name, series.steps.tolist(), series.values, domain))

    def add_held_out(self, run: Run, domain: str) -> None:
        entries = run.held_out(domain)
        if entries:
            rewards = [entry["reward"] for entry in entries.values()]
            intervals = [entry["reward_ci95"] for entry in entries.values()]
            self.lines.append(_Line(run, HELD_OUT, list(entries), rewards, intervals=intervals))


def charts(runs: Sequence[Run]) -> list[Record]:
    trained = [run for run in runs if run.last_step]
    domains = sorted({domain for run in trained for domain in run.domains})
    every_chart = [_reward_chart(runs, domain) for domain in domains]
    every_chart += _episode_charts(runs, domains)
    if len(domains) > 1:
        every_chart.append(_by_domain(runs, "Training reward", "Of all domains", "reward"))
        for run in runs:
            every_chart[-1].add_metric(run, "reward/mean", "mean")
    for title, note, key in _OF_DOMAINS:
        every_chart.append(_by_domain(runs, title, note, key))
        for run in runs:
            every_chart[-1].add_metric(run, key, "all")
    for title, note, names in _OF_THE_RUN:
        every_chart.append(_of_the_run(runs, title, note, names))
    every_chart.append(_of_the_run(runs, "Time by stage", "Seconds in a step", _stage_names(runs[0])))
    return [_chart_data(chart, runs) for chart in every_chart if chart.lines]


def _reward_chart(runs: Sequence[Run], domain: str) -> _Chart:
    chart = _Chart(f"Reward: {domain}", domain=domain)
    for run in runs:
        chart.add_metric(run, f"reward/{domain}", TRAINING)
        chart.add_held_out(run, domain)
    return chart


def _episode_charts(runs: Sequence[Run], domains: Sequence[str]) -> list[_Chart]:
    episode_charts = []
    for title, note, prefix in _OF_EPISODES:
        chart = _Chart(title, note)
        for run in runs:
            for domain in domains:
                chart.add_metric(run, f"{prefix}/{domain}", domain, domain)
        episode_charts.append(chart)
    return episode_charts


def _by_domain(runs: Sequence[Run], title: str, note: str, prefix: str) -> _Chart:
    """A line for each domain, if there is one run and it has several."""
    chart = _Chart(title, note)
    if len(runs) == 1 and len(runs[0].domains) > 1:
        for domain in runs[0].domains:
            chart.add_metric(runs[0], f"{prefix}/{domain}", domain, domain)
    return chart


def _of_the_run(runs: Sequence[Run], title: str, note: str, names: dict[str, str]) -> _Chart:
    """Several runs are compared on the first metric alone."""
    keys = list(names) if len(runs) == 1 else list(names)[:1]
    chart = _Chart(title, note)
    for run in runs:
        for key in keys:
            chart.add_metric(run, key, names[key])
    return chart


def _stage_names(run: Run) -> dict[str, str]:
    names = {"time/step": "total"}
    for key in run.metrics:
        if key.startswith("time/"):
            names.setdefault(key, key.removeprefix("time/"))
    return names


def _chart_data(chart: _Chart, runs: Sequence[Run]) -> Record:
    """With several runs, a colour stands for a run. With one, it stands for a line of the chart."""
    lines = []
    for number, line in enumerate(chart.lines):
        name = line.name
        colour_number = number
        if len(runs) > 1:
            name = f"{line.run.name} {name}"
            colour_number = runs.index(line.run)
        best_step = None
        if line.intervals and line.run.best:  # Only a held-out line marks the best checkpoint.
            best_step = line.run.best.step
        lines.append(
            {
                "name": name,
                "colour": _COLOURS[colour_number % len(_COLOURS)],
                "domain": line.domain,
                "steps": line.steps,
                "values": [float(f"{value:.6g}") for value in line.values],
                "intervals": line.intervals,
                "best_step": best_step,
            }
        )
    kind = "health" if chart.domain is None else "rewards"
    return {"kind": kind, "title": chart.title, "note": chart.note, "domain": chart.domain, "lines": lines}
