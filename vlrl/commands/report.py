"""`vlrl report`: a page for one run or for several, or a table of their scores."""

from collections.abc import Sequence
from pathlib import Path

from vlrl.errors import UserError
from vlrl.evaluation.scores import ScoreTable
from vlrl.evaluation.tables import WRITERS
from vlrl.report import render, write_report
from vlrl.runs.folder import model_folders_of
from vlrl.system.atomic import write_file


def report(run_dirs: Sequence[Path], output: Path | None) -> Path:
    """Write the page or the table, and return its path."""
    if output is None:
        first, *others = run_dirs
        if not others and model_folders_of(first) == [first]:
            return _rewrite_own_report(first)
        output = Path("comparison.html") if others else first / "report.html"
    if output.is_dir():
        raise UserError(f"--output {output} is a folder; name a file, such as {output / 'comparison.html'}")
    suffix = output.suffix.lower()
    if suffix in WRITERS:
        text = WRITERS[suffix](ScoreTable.read(run_dirs))
        _require_not_the_users(output, text)
    elif suffix in (".html", ".htm"):
        text = render([inner for folder in run_dirs for inner in model_folders_of(folder)])
    else:
        raise UserError(f"--output {output}: end its name in .html for a page, or in .md, .csv or .tex for a table")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_file(output, text)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; name another file with --output") from error
    return output


def _rewrite_own_report(run_dir: Path) -> Path:
    try:
        return write_report(run_dir)
    except OSError as error:
        raise UserError(f"cannot write to {run_dir}: {error.strerror}; name another file with --output") from error


def _require_not_the_users(output: Path, table: str) -> None:
    """An earlier table may be replaced, but not a paper or a data file. Every table of a form starts alike."""
    opening = table.encode()[: len("| model | step")]
    if output.exists() and output.stat().st_size:
        with output.open("rb") as file:
            if file.read(len(opening)) != opening:
                raise UserError(f"--output {output} exists, and is not a table of scores; name another file")
