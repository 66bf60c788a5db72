"""report.html: one run or several, in one file that needs no network. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlencode

import jinja2

from vlrl.report import groups
from vlrl.report.comparison import FLIPS, comparisons, config_differences
from vlrl.report.curves import charts
from vlrl.report.diagnosis import diagnose
from vlrl.report.overview import ending, held_out_table
from vlrl.report.reading import Run
from vlrl.report.selection import Selection
from vlrl.system.atomic import write_file


def write_report(run_dir: Path) -> Path:
    write_file(path := run_dir / "report.html", render([run_dir]))
    return path


def render(run_dirs: Sequence[Path]) -> str:
    runs = [Run(folder) for folder in run_dirs]
    _name_apart(runs)
    findings = [finding for run in runs for finding in diagnose(run)]
    compared = comparisons(runs)
    samples = Selection(runs, findings, compared)

    loader = jinja2.PackageLoader("vlrl", "report")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # A reward's parts stay in their order.
    templates.policies["json.dumps_kwargs"] = {"sort_keys": False, "separators": (",", ":")}
    return templates.get_template("page.html").render(
        runs=runs,
        findings=findings,
        comparisons=compared,
        config_differences=config_differences(runs),
        data=samples.page_data() | {"charts": charts(runs), "symptoms": groups.SYMPTOMS, "flips": FLIPS},
        counts=samples.counts(),
        limits=groups,
        ending=ending,
        held_out_table=held_out_table,
        address=_address,
        source=lambda name: loader.get_source(templates, name)[0],
    )


def _name_apart(runs: Sequence[Run]) -> None:
    """Runs that share a name go by the shortest ends of their paths that differ."""
    paths = [run.folder.resolve().parts for run in runs]
    choices = [[run.name for run in runs]]
    choices += [[str(Path(*parts[-count:])) for parts in paths] for count in range(1, max(map(len, paths)) + 1)]
    choices.append([f"{run.name} ({number})" for number, run in enumerate(runs, 1)])
    for run, name in zip(runs, next(names for names in choices if len(set(names)) == len(runs)), strict=True):
        run.name = name


def _address(**filters: object) -> str:
    """A link to the samples that match."""
    return "#" + urlencode({name: value for name, value in filters.items() if value is not None}, errors="replace")
