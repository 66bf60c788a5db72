"""report.html: one run or several, in one file that needs no network. Nothing here imports torch."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import jinja2

from vlrl.evaluation.scores import distinct_endings
from vlrl.report import groups, outlines
from vlrl.report.comparison import FLIPS, comparisons, config_differences
from vlrl.report.curves import charts
from vlrl.report.diagnosis import Finding, clear_domains, diagnose
from vlrl.report.overview import ending, held_out_table
from vlrl.report.reading import Run
from vlrl.report.review_file import write_review_file
from vlrl.report.selection import Selection
from vlrl.system.atomic import write_file

_LOADER = jinja2.PackageLoader("vlrl", "report")

REPORT_FILE = "report.html"


def write_report(run_dir: Path) -> Path:
    run = Run(run_dir)
    write_files(run, diagnose(run))
    return run_dir / REPORT_FILE


def write_files(run: Run, findings: Sequence[Finding]) -> None:
    """Write the page and the file of suspect labels to the run's folder."""
    write_file(run.folder / REPORT_FILE, _page([run], findings))
    write_review_file(run.folder, findings)


def render(run_dirs: Sequence[Path]) -> str:
    """The page of one run or several. Nothing is written to their folders."""
    runs = [Run(folder) for folder in run_dirs]
    for run, name in zip(runs, _distinct_names(runs), strict=True):
        run.name = name
    findings = [finding for run in runs for finding in diagnose(run)]
    return _page(runs, findings)


def _page(runs: Sequence[Run], findings: Sequence[Finding]) -> str:
    compared = comparisons(runs)
    samples = Selection(runs, findings, compared)
    return (
        _templates()
        .get_template("page.html")
        .render(
            runs=runs,
            findings=findings,
            comparisons=compared,
            config_differences=config_differences(runs),
            data=samples.page_data() | {"charts": charts(runs), "symptoms": outlines.SYMPTOMS, "flips": FLIPS},
            counts=samples.counts(),
            limits=groups,
            clear_domains=clear_domains,
            ending=ending,
            held_out_table=held_out_table,
            address=_address,
            source=_source,
        )
    )


@cache  # A run rewrites its page after each evaluation, and need not compile the templates each time.
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # A reward's parts stay in their order.
    templates.policies["json.dumps_kwargs"] = {"sort_keys": False, "separators": (",", ":")}
    return templates


def _source(name: str) -> str:
    text, _, _ = _LOADER.get_source(_templates(), name)
    return text


def _distinct_names(runs: Sequence[Run]) -> list[str]:
    """Runs that share a name go by the shortest ends of their paths that differ, or else by number."""
    names = [run.name for run in runs]
    if len(set(names)) == len(runs):
        return names
    path_endings = distinct_endings([str(run.folder.resolve()) for run in runs])
    if len(set(path_endings)) == len(runs):
        return path_endings
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _address(**filters: object) -> str:
    """A link to the samples that match."""
    chosen = {name: value for name, value in filters.items() if value is not None}
    return "#" + urlencode(chosen, errors="replace")
