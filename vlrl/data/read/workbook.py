"""An Excel workbook's cells as the text that they show.

openpyxl's ordinary reader builds every cell up to the last formatted one, and its read-only reader knows no merged
cells or formulas. So this uses the parser beneath both, which gives only the cells that the file has.
"""

import datetime
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.drawings import find_images
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from vlrl.config.sections.data import Source
from vlrl.data.media import media_kind
from vlrl.data.problems import BadRow
from vlrl.data.read.cell_formats import moment_text, number_text
from vlrl.data.read.tables import Header, Line, folded
from vlrl.errors import UserError, suggest
from vlrl.workers.jobs import reporting

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


@dataclass
class _Sheet:
    lines: list[Line]
    is_visible: bool
    hidden_rows: set[int]
    pictured_rows: set[int]


class _ReportingFile(io.FileIO):
    """Each read is a sign of progress, so that a large workbook is not taken for a hang."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._reads = reporting(itertools.count())

    def read(self, size: int | None = -1) -> bytes:
        next(self._reads)
        return super().read(size)


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        cell = super().parse_cell(element)
        cell["is_formula"] = element.find(FORMULA_TAG) is not None
        return cell


def excel_rows(path: str, name: str, source: Source, title: str | None) -> Iterator[Any]:
    """Read the sheet that is named, or else the only one that looks like data."""
    try:
        # Given a path, openpyxl would go by its extension.
        with _ReportingFile(path) as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheets = {page.title: _read_sheet(book, page) for page in book.worksheets}
    except Exception as error:  # A zip file, XML and each part of a workbook fail in their own ways.
        problem = f"is not an Excel workbook, or is damaged; save it as .xlsx or CSV ({error})"
        raise UserError(f"{name} {problem}") from error
    header = Header(source)
    sheet = _named_sheet(sheets, title, name) if title else _data_sheet(sheets, header, name)
    for number, record in header.records(header.find(sheet.lines), sheet.lines, name):
        if number in sheet.hidden_rows:
            yield BadRow(f"row {number} of the sheet is hidden or filtered out; show it, or delete it")
        elif number in sheet.pictured_rows and not media_kind(record):
            yield BadRow(f"row {number} of the sheet has a pasted picture; save it as a file, and give its path")
        else:
            yield record


def _named_sheet(sheets: dict[str, _Sheet], wanted: str, name: str) -> _Sheet:
    for title, sheet in sheets.items():
        if folded(title) == folded(wanted):
            return sheet
    raise UserError(f"{name}: `split` names a sheet, and there is none called {wanted}; {suggest(wanted, sheets)}")


def _data_sheet(sheets: dict[str, _Sheet], header: Header, name: str) -> _Sheet:
    """Another sheet holds data too if it has a header like the best one's, or rows of the same shape."""
    visible = {title: sheet for title, sheet in sheets.items() if sheet.is_visible} or sheets
    likeness = {title: header.likeness(header.find(sheet.lines)) for title, sheet in visible.items()}
    best = max(likeness, key=likeness.__getitem__)
    enough_names = max(1, min(2, likeness[best].known_names))
    shape = _usual_shape(visible[best])
    titles = []
    for title, sheet in visible.items():
        has_same_shape = len(shape) > 1 and _usual_shape(sheet) == shape
        if likeness[title].known_names >= enough_names or has_same_shape:
            titles.append(title)
    if len(titles) > 1:
        raise UserError(f"{name} has data in the sheets {', '.join(titles)}; name one as `split`, or list each")
    return visible[best]


def _usual_shape(sheet: _Sheet) -> tuple[int, ...]:
    """The columns that most of a sheet's rows fill."""
    shapes: Counter[tuple[int, ...]] = Counter()
    for line in sheet.lines[:200]:
        shapes[tuple(index for index, cell in enumerate(line.cells) if cell)] += 1
    return max(shapes, key=shapes.__getitem__, default=())


def _read_sheet(book: Any, page: Any) -> _Sheet:
    # XlsxWriter saves 0 for every formula, and asks the spreadsheet to calculate them on opening.
    has_stand_in_zeros = b'fullCalcOnLoad="1"' in book._archive.read("xl/workbook.xml")
    texts_by_row: dict[int, list[str | BadRow]] = {}
    with page._get_source() as xml:
        parser = _Parser(xml, page._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for number, cells in reporting(parser.parse()):
            for cell in cells:
                text = _cell_text(page, cell, has_stand_in_zeros)
                if text:
                    _put(texts_by_row.setdefault(number, []), cell["column"], text)
    if parser.merged_cells:
        for span in parser.merged_cells.mergeCell:
            _fill_merged(texts_by_row, span.ref)
    hidden_rows = {int(row) for row, style in parser.row_dimensions.items() if style.get("hidden") in ("1", "true")}
    lines = [Line(number, texts) for number, texts in sorted(texts_by_row.items())]
    return _Sheet(lines, page.sheet_state == "visible", hidden_rows, _pictured_rows(book._archive, page))


def _put(texts: list[str | BadRow], column: int, text: str | BadRow) -> None:
    texts.extend([""] * (column - len(texts)))
    texts[column - 1] = text


def _fill_merged(texts_by_row: dict[int, list[str | BadRow]], span: str) -> None:
    """Cells that are merged down a column show the top one's value in every row."""
    column, top, _, bottom = range_boundaries(span)
    assert column and top and bottom
    for text in texts_by_row.get(top, [])[column - 1 : column]:
        for number in range(top + 1, bottom + 1):
            if number in texts_by_row:
                _put(texts_by_row[number], column, text)


def _pictured_rows(archive: Any, page: Any) -> set[int]:
    links = get_rels_path(page._worksheet_path)
    if links not in archive.namelist():
        return set()
    rows = set()
    for link in get_dependents(archive, links):
        if link.Type.endswith("/drawing"):
            _, pictures = find_images(archive, link.target)
            rows |= {picture.anchor._from.row + 1 for picture in pictures if hasattr(picture.anchor, "_from")}
    return rows


def _cell_text(page: Any, cell: dict[str, Any], has_stand_in_zeros: bool) -> str | BadRow:
    value = cell["value"]
    try:
        if cell["is_formula"] and cell["data_type"] == "n" and (value is None or (value == 0 and has_stand_in_zeros)):
            raise BadRow("holds a formula with no saved value; open the workbook in a spreadsheet, and save it")
        if cell["data_type"] == "e":
            raise BadRow(f"holds the error {value}")
        if value is None:
            return ""
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, str):
            text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
            return text.replace("\r\n", "\n").strip()
        style = ReadOnlyCell(page, cell["row"], cell["column"], value, style_id=cell["style_id"]).number_format
        if isinstance(value, datetime.datetime | datetime.time | datetime.timedelta):
            return moment_text(value, style)
        return number_text(value, style) if isinstance(value, int | float) else str(value)
    except BadRow as problem:
        return BadRow(f"cell {get_column_letter(cell['column'])}{cell['row']} {problem}")
