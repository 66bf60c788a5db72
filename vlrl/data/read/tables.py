"""Tables as rows of text, and CSV files. Nothing is converted, so a label such as 007 stays as it was typed."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from vlrl.config.sections.data import Source
from vlrl.data.media import media_kind
from vlrl.data.problems import BadRow
from vlrl.data.record import DEFAULT_COLUMNS, SEED_COLUMN, CopiedColumns, column_names, named_columns
from vlrl.data.template import template_columns
from vlrl.errors import UserError
from vlrl.workers.jobs import reporting

SEPARATORS = ",\t;|"
MAX_ROWS_ABOVE_HEADER = 50
_MAX_CELL_CHARS = 2**31 - 1
_MAX_INDEX_CHARS = 64
# People give these headers to the columns in spreadsheets. Each counts where a table has none of the usual names.
_IMAGE_HEADERS = ("image_path", "image_file", "image_name", "file_name", "filename", "file", "path", "photo", "img")
_TRUTH_HEADERS = ("label", "target")
_MEDIA_HEADERS = (*_IMAGE_HEADERS, "video_path", "video_file", "video_name", "clip")
_TABLE_ROLES = ("prompt", "images", "videos", "ground_truth", "tag", "options", "system")
_USUAL_HEADERS = [name for role in _TABLE_ROLES for name in DEFAULT_COLUMNS[role]]
KNOWN_HEADERS = (*_USUAL_HEADERS, *_MEDIA_HEADERS, *_TRUTH_HEADERS, "response", "split", "tag", SEED_COLUMN)
_COMMA_NUMBER = re.compile(r"(?P<whole>[-+−]?\d+(?:[. \u00a0\u202f]\d{3})*),(?P<rest>\d+[^\d,]*)")


class Line(NamedTuple):
    number: int
    """The row's number in its file, counted from 1."""
    cells: Sequence[str | BadRow]


class Likeness(NamedTuple):
    """How much a line looks like the header, which has the most known names, then the most cells, and comes first."""

    known_names: int
    filled_cells: int
    earliness: int


def folded(name: object) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", str(name)).casefold()


def wanted_columns(source: Source) -> set[str]:
    """The columns that a source names, in its `columns` or in its template."""
    names = {name for role in DEFAULT_COLUMNS for name in named_columns(source.columns, role)}
    return names | (template_columns(source.template or "") - {"row"})


class Header:
    """Finds a table's header, and spells its names as the config or vlrl does."""

    def __init__(self, source: Source) -> None:
        self._unused = source.columns.unused
        self._wanted = wanted_columns(source)
        self._spellings = {folded(name): name for name in (*KNOWN_HEADERS, *self._unused, *sorted(self._wanted))}

    def likeness(self, line: Line) -> Likeness:
        known = {folded(cell) for cell in line.cells} & self._spellings.keys()
        return Likeness(len(known), sum(map(bool, line.cells)), -line.number)

    def find(self, lines: Iterable[Line]) -> Line:
        return max(itertools.islice(lines, MAX_ROWS_ABOVE_HEADER), key=self.likeness, default=Line(0, []))

    def records(self, header: Line, lines: Iterable[Line], file_name: str) -> Iterator[tuple[int, Any]]:
        """Yield each row below the header, with its line's number."""
        names = [self._spelling(str(cell)) for cell in header.cells]
        while names and not names[-1]:
            names.pop()
        for name in names:
            if name and names.count(name) > 1:
                raise UserError(f"{file_name}, line {header.number}: two columns are called {name}; rename one")
        folded_header = [folded(cell) for cell in header.cells]
        for number, cells in lines:
            # Files that were joined repeat the header. The lengths spare the folding of a large first cell.
            repeats_header = len(str(cells[0])) < 200 and all(
                folded(cell) == name for cell, name in itertools.zip_longest(cells, folded_header, fillvalue="")
            )
            if number > header.number and not repeats_header:
                yield number, self._record(names, cells, number)

    def _spelling(self, typed: str) -> str:
        return typed if typed in self._wanted else self._spellings.get(folded(typed), typed)

    def _record(self, names: list[str], cells: Sequence[str | BadRow], number: int) -> Any:
        if any(cells[len(names) :]):
            return BadRow(
                f"line {number} has more cells than the header's {len(names)}; name the column, or put quotes around "
                "a cell that holds the separator"
            )
        record: dict[str, Any] = {}
        for name, cell in itertools.zip_longest(names, cells):
            if isinstance(cell, BadRow) and name not in self._unused:
                return cell
            if name:
                record[name] = cell if cell and isinstance(cell, str) else None
        return self._with_usual_names(record)

    def _with_usual_names(self, record: dict[str, Any]) -> CopiedColumns:
        usable = [name for name in (*_MEDIA_HEADERS, *_TRUTH_HEADERS) if name in record and name not in self._unused]
        copies: dict[str, str] = {}
        for kind in ("image", "video"):
            if record.keys().isdisjoint(DEFAULT_COLUMNS[f"{kind}s"]):
                for name in usable:
                    if name in _MEDIA_HEADERS and media_kind(record[name]) == kind:
                        copies.setdefault(kind, name)
        if record.keys().isdisjoint(DEFAULT_COLUMNS["ground_truth"]):
            for name in usable:
                if name in _TRUTH_HEADERS:
                    copies.setdefault("ground_truth", name)
        copied = {usual: record[name] for usual, name in copies.items()}
        return CopiedColumns(record | copied, (*copies, *copies.values()))


def csv_rows(file: TextIO, name: str, source: Source, is_named_csv: bool) -> Iterator[Any]:
    """The separator is the one under which a header appears."""
    header = Header(source)
    csv.field_size_limit(_MAX_CELL_CHARS)
    candidates = {separator: header.find(_lines(file, name, separator, strict=False)) for separator in SEPARATORS}
    separator = max(candidates, key=lambda separator: header.likeness(candidates[separator]))
    header_line = candidates[separator]
    if not is_named_csv and not header.likeness(header_line).known_names:
        file.seek(0)
        formats = "parquet, Arrow, JSON, Excel or a table with a header"
        raise UserError(f"{name} is not {formats}; it starts with {file.read(20)!a}")

    def records() -> Iterator[tuple[int, Any]]:
        return header.records(header_line, _lines(file, name, separator, strict=True), name)

    shared_images = _shared_images(records) if {"index", "image"} <= set(header_line.cells) else {}
    for number, record in records():
        if isinstance(record, dict):
            if record.get("image") in shared_images:
                record["image"] = shared_images[record["image"]]
            if source.decimal_comma or (source.decimal_comma is None and separator == ";"):
                _settle_decimal_comma(record, source, f"{name}, line {number}")
        yield record


def _lines(file: TextIO, name: str, separator: str, strict: bool) -> Iterator[Line]:
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for written in reporting(reader):
            cells = [cell.strip() for cell in written]
            if any(cells):
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {number}: a quote is not closed, or is in the wrong place ({error}). Within a quoted "
            'cell, write a quote as ""'
        ) from error


def _shared_images(records: Callable[[], Iterator[tuple[int, Any]]]) -> dict[str, str]:
    """VLMEvalKit stores an image once, and the other rows that show it give that row's `index` in its place."""
    references = set()
    for _, record in records():
        image = record.get("image") if isinstance(record, dict) else None
        if image and len(image) <= _MAX_INDEX_CHARS and not media_kind(image):
            references.add(image)
    if not references:
        return {}
    rows = (record for _, record in records() if isinstance(record, dict))
    return {row["index"]: row["image"] for row in rows if row.get("index") in references}


def _settle_decimal_comma(record: dict[str, Any], source: Source, where: str) -> None:
    """Spreadsheets separate cells by semicolons where the comma is the decimal mark, so 12,5 may be one number."""
    for name in column_names(source.columns, "ground_truth"):
        number = _COMMA_NUMBER.fullmatch(record.get(name) or "")
        if not number:
            continue
        if not source.decimal_comma:
            raise UserError(
                f"{where}: the truth {number[0]} may be a number with a decimal comma, or text such as a list; set "
                "`decimal_comma` to true or false on this source"
            )
        record[name] = re.sub(r"[.\s]", "", number["whole"]) + "." + number["rest"]
