"""A file's rows, copied once into the cache so that any one of them can be read alone.

Layout: per row, its embedded images as they came and then a JSON record; each record's span; a footer.
"""

import base64
import itertools
import json
import os
import re
import struct
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vlrl.config.sections.data import Source
from vlrl.data.images import ImageRef
from vlrl.data.problems import BadRow
from vlrl.data.read.cache import cache_key, file_stamp, writing
from vlrl.data.read.formats import read_rows
from vlrl.data.read.sources import IMAGE_FOLDER_FILES, DataFile
from vlrl.data.rows import ABSENT, DEFAULT_COLUMNS, Row, column_names, lookup, parse_row
from vlrl.data.template import template_columns
from vlrl.errors import RunError, UserError
from vlrl.workers.jobs import reporting

SPAN = struct.Struct("=qq")  # a record's offset and length
FOOTER = struct.Struct("=qq?8s")  # where the spans start, rows, whether any image is a path, MAGIC
MAGIC = b"vlrlrows"
MAX_NESTING = 100  # pickling a much deeper row, to send it to a reward, overflows the stack
BYTES_KEY = "$vlrl.bytes"


@dataclass(frozen=True)
class RowStore:
    """The cached copy of one data file, in which any row costs one small read."""

    file: DataFile
    path: str
    spans_offset: int
    row_count: int
    has_image_paths: bool

    def read(self, row: int) -> Row[ImageRef]:
        """Raises BadRow for a row that could not be parsed."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                offset, length = SPAN.unpack(os.pread(file.fileno(), SPAN.size, self.spans_offset + row * SPAN.size))
                record = json.loads(os.pread(file.fileno(), length, offset), object_hook=_decode_bytes)
        except OSError as error:
            raise RunError(f"The cached copy of {self.file.name} is gone ({error}); start again to remake it") from None
        if isinstance(record, str):
            raise BadRow(record)
        return Row(**record | {"images": [self._image_ref(image) for image in record["images"]]})

    def image_stamps(self, rows: Iterable[int]) -> str:
        """Changes when an image file that these rows point to does."""
        stamp = ""
        for _, row in self._readable(rows):
            stamp = cache_key(stamp, [(ref.path, file_stamp(ref.path)) for ref in row.images if ref.path != self.path])
        return stamp

    def last_modified(self, rows: Iterable[int]) -> float:
        """The latest change to the data file, or to an image file that these rows point to."""
        images = (ref.path for _, row in self._readable(rows) for ref in row.images if ref.path != self.path)
        return max(map(os.path.getmtime, itertools.chain(self.file.parts, images)))

    def split_names(self, rows: Iterable[int]) -> dict[int, str]:
        """What each row has in its `split` column, in lower case."""
        names = ((number, row.columns.get("split")) for number, row in self._readable(rows))
        return {number: name.strip().lower() for number, name in names if isinstance(name, str)}

    def _readable(self, rows: Iterable[int]) -> Iterator[tuple[int, Row[ImageRef]]]:
        for number in reporting(rows):
            with suppress(BadRow):
                yield number, self.read(number)

    def _image_ref(self, image: str | list[int]) -> ImageRef:
        if not isinstance(image, str):
            return ImageRef(self.path, *image)
        spellings = dict.fromkeys([os.path.expanduser(image), image.replace("\\", "/")])
        paths = [os.path.join(folder, spelling) for folder in self.file.image_folders for spelling in spellings]
        return ImageRef(next(filter(os.path.exists, paths), paths[0]))


def store_path(file: DataFile, source: Source, cache: Path) -> Path:
    parts = [(os.path.realpath(part), file_stamp(part)) for part in file.parts]
    return cache / f"{cache_key(parts, source.columns.model_dump(), source.template, file.sheet)}.rows"


def open_store(file: DataFile, path: Path) -> RowStore | None:
    """The cached store, or None if it is absent or incomplete."""
    try:
        with path.open("rb") as stored:
            stored.seek(-FOOTER.size, os.SEEK_END)
            spans_offset, row_count, has_image_paths, magic = FOOTER.unpack(stored.read())
    except OSError:
        return None
    return RowStore(file, str(path), spans_offset, row_count, has_image_paths) if magic == MAGIC else None


def build_store(file: DataFile, source: Source, path: Path) -> RowStore:
    with writing(path) as out:
        if not open_store(file, path):  # another run may have made it while this one waited
            _write(_records(file, source), source, out)
    store = open_store(file, path)
    assert store
    return store


def _records(file: DataFile, source: Source) -> Iterator[Any]:
    """Refuses a file that nowhere has a prompt, or a column that the config names."""
    columns = source.columns
    missing = {role for role in DEFAULT_COLUMNS if getattr(columns, role) or (role == "prompt" and not source.template)}
    wanted = {*filter(None, columns.model_dump().values()), *template_columns(source.template or "")}
    seen: dict[str, None] = {}
    for part in file.parts:
        for record in reporting(read_rows(part, file.name, wanted, file.sheet)):
            if os.path.basename(part) in IMAGE_FOLDER_FILES and isinstance(record, dict):
                record = _with_images_named(record)
            if missing and isinstance(record, dict):
                seen |= dict.fromkeys(record)
                missing -= {
                    r for r in missing if any(lookup(record, n) is not ABSENT for n in column_names(columns, r))
                }
            yield record
    if missing and seen:
        role = "prompt" if "prompt" in missing else min(missing)
        raise UserError(
            f"{file.name} has no {role} column ({' or '.join(column_names(columns, role))}); its columns are "
            f"{', '.join(list(seen)[:30])}. Name it in the config: {{path: ..., columns: {{{role}: NAME}}}}"
            + ", or make the prompt with a `template`"
            * (role == "prompt")
        )


def _with_images_named(record: dict[str, Any]) -> dict[str, Any]:
    """In an image folder's metadata, `file_name` is the column `image`, and `scan_file_name` the column `scan`."""
    usual = {"file_name": "image", "file_names": "images"}
    return record | {usual.get(key) or re.sub(r"_file_names?$", "", key): value for key, value in record.items()}


def _write(records: Iterable[Any], source: Source, out: BinaryIO) -> None:
    spans = array("q")
    has_image_paths = False
    for record in records:
        try:
            row = parse_row(_shallow(record), source.columns, source.template)
            has_image_paths |= any(isinstance(image, str) for image in row.images)
            images = [image if isinstance(image, str) else (out.tell(), out.write(image)) for image in row.images]
            data = _encode(vars(row) | {"images": images})
        except BadRow as problem:
            data = json.dumps(str(problem)).encode()
        spans.extend((out.tell(), out.write(data)))
    spans_offset = out.tell()
    out.write(spans)
    out.write(FOOTER.pack(spans_offset, len(spans) // 2, has_image_paths, MAGIC))


def _shallow(record: Any) -> Any:
    level = [record]
    for _ in range(MAX_NESTING):
        inner = (
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        )
        if not (level := list(itertools.chain.from_iterable(inner))):
            return record
    raise BadRow(f"is nested beyond the limit of {MAX_NESTING} levels")


def _encode(record: dict[str, Any]) -> bytes:
    try:
        return json.dumps(record, ensure_ascii=False, default=_encode_other).encode()
    except UnicodeEncodeError:
        raise BadRow("holds text that is not valid Unicode; save the file as UTF-8") from None
    except (RecursionError, TypeError) as error:
        raise BadRow(f"holds a value that cannot be kept: {error}") from None


def _encode_other(value: Any) -> Any:
    """Bytes come back as bytes; dates and decimals as text."""
    return {BYTES_KEY: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _decode_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[BYTES_KEY]) if BYTES_KEY in value else value
