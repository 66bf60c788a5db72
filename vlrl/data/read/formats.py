"""Streams a file's rows, a few at a time. The format is told from the content, since extensions mislead."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from vlrl.config.sections.data import Source
from vlrl.data.problems import BadRow
from vlrl.data.read.coco import coco_rows, is_coco
from vlrl.data.read.tables import csv_rows, wanted_columns
from vlrl.data.record import DEFAULT_COLUMNS
from vlrl.errors import UserError

CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
READ_BYTES = 1 << 20
SEPARATORS = re.compile(r"[\s,]*")
_BINARY_SUFFIXES = (".parquet", ".pq", ".arrow", ".xlsx", ".xlsm", ".gz")
_ROW_KEYS = ("data", "rows", "records", "examples", "questions", "samples", "items", "annotations")


def read_rows(path: str, name: str, source: Source | None = None, sheet: str | None = None) -> Iterator[Any]:
    """Yield each row as it is stored, or a BadRow in the place of one that cannot be parsed."""
    source = source or Source(path=path)
    try:
        with open(path, "rb") as file:
            magic = file.read(6)
        # pyarrow and openpyxl are slow to import, so each is imported only for its own files.
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            from vlrl.data.read.arrow import arrow_rows

            yield from arrow_rows(path, name, magic, wanted_columns(source))
        elif magic.startswith(b"PK\x03\x04"):
            from vlrl.data.read.workbook import excel_rows

            yield from excel_rows(path, name, source, sheet)
        elif magic.startswith(b"\xd0\xcf\x11\xe0"):
            raise UserError(f"{name} is an old or password-protected Excel file; save it as .xlsx or CSV")
        elif not magic and path.lower().endswith(_BINARY_SUFFIXES):
            raise UserError(f"{name} is empty, so it is damaged or incomplete; copy or download it again")
        else:
            yield from _text_rows(path, name, source, is_compressed=magic.startswith(b"\x1f\x8b"))
    except UnicodeError as error:
        raise UserError(f"{name} is in another encoding than UTF-8; save it as UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} cannot be read: {error}") from error


def _text_rows(path: str, name: str, source: Source, is_compressed: bool) -> Iterator[Any]:
    opener: Any = gzip.open if is_compressed else open
    with opener(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with opener(path, "rt", encoding=encoding) as file:
        head = file.read(READ_BYTES).lstrip()
        file.seek(0)
        is_named_csv = path.lower().endswith(CSV_SUFFIXES)
        if head.startswith("version https://git-lfs"):
            raise UserError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull` in its repository")
        if is_named_csv and not re.match(r'(\[\s*)?\{\s*"', head):
            yield from csv_rows(file, name, source, is_named_csv)
        elif head.startswith("[") or _is_spread(head):
            yield from _unpacked(_json_values(file, name, in_array=head.startswith("[")), name, source)
        elif head.startswith("{") or not head or "\n{" in head:
            yield from _unpacked(_json_lines(file), name, source)
        else:
            yield from csv_rows(file, name, source, is_named_csv)


def _unpacked(values: Iterator[Any], name: str, source: Source) -> Iterator[Any]:
    """A JSON file's values are its rows, unless they are COCO annotations, or one object that lists the rows."""
    first_values = list(itertools.islice(values, 2))
    if len(first_values) == 1 and not is_coco(first_values[0]):
        first_values = _listed_rows(first_values[0], source) or first_values
    for value in itertools.chain(first_values, values):
        if is_coco(value):
            yield from coco_rows(value, name)
        else:
            yield value


def _listed_rows(document: Any, source: Source) -> list[Any] | None:
    """The rows under a key such as `data`. Text beside that key, such as a system prompt, is a column of each."""
    if not isinstance(document, dict):
        return None
    wanted = {name.partition(".")[0] for name in wanted_columns(source)}
    prompt_names = wanted | set(DEFAULT_COLUMNS["prompt"])
    shared = {key: value for key, value in document.items() if isinstance(value, str)}
    for key in _ROW_KEYS:
        rows = document.get(key)
        if not rows or not isinstance(rows, list) or key in wanted:
            continue
        names = document.get("columns")
        if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            rows = [dict(zip(map(str, names), row, strict=True)) for row in rows]  # pandas calls this form `split`.
        if isinstance(rows[0], dict) and (prompt_names & rows[0].keys() or not prompt_names & document.keys()):
            return [shared | row if isinstance(row, dict) else row for row in rows]
    return None


def _is_spread(head: str) -> bool:
    """Whether the first object goes on in the next line, as it would not in JSON Lines."""
    return bool(re.match(r'\{[ \t]*\n|\{.*[\[{,][ \t]*\n\s*"|\{.*\[[ \t]*\n', head))


def _json_lines(file: TextIO) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        text = line.strip()
        if text:
            try:
                yield json.loads(text.removesuffix(","), strict=False)
            except (ValueError, RecursionError) as error:
                yield BadRow(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}")


def _json_values(file: TextIO, name: str, in_array: bool) -> Iterator[Any]:
    """The items of an array, or objects that each span several lines."""
    decoder = json.JSONDecoder(strict=False)
    text = ""
    position = 0
    lines_dropped = 0
    expected = "[" if in_array else ""  # This is the bracket still to come.

    def read_more() -> bool:
        nonlocal text, position, lines_dropped
        more = file.read(max(READ_BYTES, len(text) - position))
        if more:
            lines_dropped += text.count("\n", 0, position)
            text = text[position:] + more
            position = 0
        return bool(more)

    while True:
        position = SEPARATORS.match(text, position).end()  # type: ignore[union-attr]
        if position == len(text):
            if not read_more():
                break
        elif text[position] == expected:
            position += 1
            expected = "]" if expected == "[" else "["
        else:
            try:
                value, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                if read_more():  # The value may only have been cut by the end of the buffer.
                    continue
                line = lines_dropped + getattr(error, "lineno", 1)
                raise UserError(f"{name}, line {line}: not valid JSON: {getattr(error, 'msg', error)}") from error
            yield value
    if expected == "]":
        raise UserError(f"{name} is incomplete: its JSON array is never closed")
