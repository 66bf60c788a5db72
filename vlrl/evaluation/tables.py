"""Writing the table of scores for a terminal, Markdown, a spreadsheet or LaTeX. In each, names stay plain text."""

import csv
import io
import re
from collections.abc import Callable

from vlrl.evaluation.scores import Column, Figure, ScoreTable
from vlrl.system.tables import printable, table_lines

_MARKDOWN_MARKS = re.compile(r"[\\`*_|<>\[\]&~$#!@:]")
_LATEX_SPELLINGS = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, it would be an argument of the line break before it.
    "*": "{*}",
    "±": r"$\pm$",
}
# A spreadsheet would take these for a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(r"\s*[=+\-@].*|[\d\s.,:/eE%+-]+|true|false", re.IGNORECASE | re.DOTALL)


def as_text(table: ScoreTable) -> str:
    return "\n".join(table_lines(_cells(table)))


def as_markdown(table: ScoreTable) -> str:
    header, *rows = _cells(table)
    lines = [_markdown_row(header), "|---|" + "---:|" * (len(header) - 1), *map(_markdown_row, rows)]
    return "\n".join(lines) + "\n"


def _markdown_row(cells: list[str]) -> str:
    escaped = [_MARKDOWN_MARKS.sub(r"\\\g<0>", cell) for cell in cells]
    return f"| {' | '.join(escaped)} |"


def as_latex(table: ScoreTable) -> str:
    """A bare `tabular`, which needs no package."""
    header, *rows = _cells(table)
    opening = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    lines = [opening, r"\hline", _latex_row(header), r"\hline", *map(_latex_row, rows), r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _latex_row(cells: list[str]) -> str:
    spellings = str.maketrans(_LATEX_SPELLINGS)
    return " & ".join(cell.translate(spellings) for cell in cells) + r" \\"


def as_csv(table: ScoreTable) -> str:
    """Every number has a column of its own, unrounded."""
    header = ["model", "step"]
    for column in table.columns:
        suffixes = ["", " low", " high", " rows", " unscored"] if column.is_reward else [""]
        header += [spreadsheet_text(column.title + suffix) for suffix in suffixes]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*header, "tokens", "seconds"])
    for index, model in enumerate(table.models):
        row: list[object] = [spreadsheet_text(model.name), model.step]
        for column in table.columns:
            figure = column.cells[index]
            row.append(figure.value)
            if column.is_reward:
                row += [*(figure.interval or (None, None)), figure.rows, figure.unscored]
        writer.writerow([*row, model.summary.get("tokens"), model.seconds])
    return "\ufeff" + text.getvalue()  # Without this mark, Excel does not read the file as UTF-8.


def spreadsheet_text(name: str) -> str:
    name = printable(name)
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name


def _cells(table: ScoreTable) -> list[list[str]]:
    rows = [["model", "step", *(printable(column.title) for column in table.columns)]]
    for index, model in enumerate(table.models):
        step = "-" if model.step is None else str(model.step)
        rows.append([printable(model.name), step, *(_cell(column, column.cells[index]) for column in table.columns)])
    return rows


def _cell(column: Column, figure: Figure) -> str:
    text = "-"
    if figure.value is not None:
        text = format(figure.value, ".0%" if column.is_share else ".3f")
    if figure.interval:
        low, high = figure.interval
        text += f" ± {(high - low) / 2:.3f}"
    if figure.unscored:
        text += f" (n={figure.rows}, {figure.unscored} unscored)"
    elif figure.rows is not None:
        text += f" (n={figure.rows})"
    return text


WRITERS: dict[str, Callable[[ScoreTable], str]] = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
