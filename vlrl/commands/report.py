"""`vlrl report`: one run's page, or one page that compares several."""

from collections.abc import Sequence
from pathlib import Path

from vlrl.errors import UserError
from vlrl.report import render
from vlrl.system.atomic import write_file


def report(run_dirs: Sequence[Path], output: Path | None) -> Path:
    output = output or (run_dirs[0] / "report.html" if len(run_dirs) == 1 else Path("comparison.html"))
    if output.is_dir():
        raise UserError(f"--output {output} is a folder; name a file, such as {output / 'comparison.html'}")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {output} exists and is not an .html file; name another")
    page = render(run_dirs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_file(output, page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; name another file with --output") from None
    return output
