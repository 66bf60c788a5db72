"""A file's rows, copied once into the cache so that any one of them can be read alone.

Layout: per row, its embedded media as they came and then a JSON record; each record's span; a JSON summary; a footer.
"""

import base64
import itertools
import json
import os
import re
import struct
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vlrl.config.sections.data import Source
from vlrl.data.images import ImageRef
from vlrl.data.media import media_kind
from vlrl.data.problems import BadRow
from vlrl.data.read.cache import cache_key, file_stamp, writing
from vlrl.data.read.formats import read_rows
from vlrl.data.read.sources import IMAGE_FOLDER_FILES, DataFile
from vlrl.data.record import ABSENT, DEFAULT_COLUMNS, SEED_COLUMN, CopiedColumns, column_names, lookup, named_columns
from vlrl.data.rows import Row, parse_row
from vlrl.data.videos import ClipSource
from vlrl.errors import RunError, UserError
from vlrl.workers.jobs import reporting

SPAN = struct.Struct("=qq")  # This is a record's offset and length.
FOOTER = struct.Struct("=q8s")  # This is the summary's length, and MAGIC.
MAGIC = b"vlrlrows"
MAX_NESTING = 100  # Pickling a much deeper row, to send it to a reward, overflows the stack.
MAX_SPLITS = 50
BYTES_KEY = "$vlrl.bytes"


@dataclass(frozen=True)
class RowStore:
    """The cached copy of one data file, in which any row costs one small read."""

    file: DataFile
    path: str
    spans_offset: int
    row_count: int
    has_image_paths: bool
    splits: list[str]
    """The values of its `split` column, in lower case."""

    def read(self, row: int) -> Row[ImageRef]:
        """Raises BadRow for a row that could not be parsed."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                offset, length = SPAN.unpack(os.pread(file.fileno(), SPAN.size, self.spans_offset + row * SPAN.size))
                record = _DECODER.decode(os.pread(file.fileno(), length, offset).decode())
        except OSError as error:
            problem = f"The cached copy of {self.file.name} is gone ({error}); start again to remake it"
            raise RunError(problem) from error
        if isinstance(record, str):
            raise BadRow(record)
        images = [self._image_ref(image) for image in record["images"]]
        clips = [ClipSource(**clip).with_files(self._image_ref) for clip in record["clips"]]
        return Row(**record | {"images": images, "clips": clips})

    def image_stamps(self, rows: Iterable[int]) -> str:
        """Changes when an image or a video that these rows point to does."""
        stamp = ""
        for _, row in self._readable(rows):
            stamp = cache_key(stamp, [(ref.path, file_stamp(ref.path)) for ref in row.files if ref.path != self.path])
        return stamp

    def last_modified(self, rows: Iterable[int]) -> float:
        """The latest change to the data file, or to an image or a video that these rows point to."""
        images = (ref.path for _, row in self._readable(rows) for ref in row.files if ref.path != self.path)
        return max(map(os.path.getmtime, itertools.chain(self.file.parts, images)), default=0.0)

    def split_names(self, rows: Iterable[int]) -> dict[int, str]:
        """What each readable row has in its `split` column. It is empty text if the row has nothing there."""
        return {number: _split_name(row) for number, row in self._readable(rows)}

    def _readable(self, rows: Iterable[int]) -> Iterator[tuple[int, Row[ImageRef]]]:
        for number in reporting(rows):
            with suppress(BadRow):
                yield number, self.read(number)

    def _image_ref(self, image: str | list[int]) -> ImageRef:
        if not isinstance(image, str):
            return ImageRef(self.path, *image)
        paths = (os.path.join(folder, name) for folder in self.file.image_folders for name in _spellings(image))
        as_given = os.path.join(self.file.image_folders[0], os.path.expanduser(image))
        return ImageRef(next(filter(os.path.exists, paths), as_given))


def _spellings(path: str) -> Iterator[str]:
    """Windows writes backslashes, and a Mac stores an accent apart from its letter."""
    yield os.path.expanduser(path)
    slashed = path.replace("\\", "/")
    yield slashed
    yield unicodedata.normalize("NFC", slashed)
    yield unicodedata.normalize("NFD", slashed)


def _split_name(row: Row[Any]) -> str:
    name = row.columns.get("split")
    return name.strip().lower() if isinstance(name, str) else ""


def store_path(file: DataFile, source: Source, cache: Path) -> Path:
    paths = map(str, file.labels.files(file.section)) if file.labels else file.parts
    stamps = [(os.path.realpath(path), file_stamp(path)) for path in paths]
    settings = source.model_dump(include={"columns", "template", "decimal_comma"})
    return cache / f"{cache_key(stamps, settings, file.section, file.labels)}.rows"


def open_store(file: DataFile, path: Path) -> RowStore | None:
    """The cached store, or None if it is absent or incomplete."""
    try:
        with path.open("rb") as stored:
            stored.seek(-FOOTER.size, os.SEEK_END)
            summary_bytes, magic = FOOTER.unpack(stored.read())
            if magic != MAGIC:
                return None
            stored.seek(-FOOTER.size - summary_bytes, os.SEEK_END)
            return RowStore(file, str(path), **json.loads(stored.read(summary_bytes)))
    except OSError:
        return None


def build_store(file: DataFile, source: Source, path: Path) -> RowStore:
    with writing(path) as out:
        if not open_store(file, path):  # Another run may have made it while this one waited.
            _write(_records(file, source), source, out)
    store = open_store(file, path)
    assert store
    return store


def _records(file: DataFile, source: Source) -> Iterator[Any]:
    """Yield the file's records. A file is refused if it nowhere has a prompt, or a column that the config names."""
    missing: dict[tuple[str, ...], str] = {}  # Each role needs one of these columns, and none has been seen yet.
    if not source.template:
        missing[column_names(source.columns, "prompt")] = "prompt"
    missing |= {(name,): role for role in DEFAULT_COLUMNS for name in named_columns(source.columns, role)}
    seen: dict[str, None] = {}
    for record in reporting(_read(file, source)):
        if missing and isinstance(record, dict):
            seen |= dict.fromkeys(record)
            missing = {names: role for names, role in missing.items() if not _has_any(record, names)}
            if SEED_COLUMN in record:
                missing.pop(DEFAULT_COLUMNS["prompt"], None)
        yield record
    if missing and seen:
        names, role = next(iter(missing.items()))
        fix = f"Name it in the config: {{path: ..., columns: {{{role}: NAME}}}}"
        if role == "prompt":
            fix += ", or make the prompt with a `template`"
        columns = ", ".join(list(seen)[:30])
        raise UserError(f"{file.name} has no {role} column ({' or '.join(names)}); its columns are {columns}. {fix}")


def _has_any(record: dict[str, Any], names: Iterable[str]) -> bool:
    return any(lookup(record, name) is not ABSENT for name in names)


def _read(file: DataFile, source: Source) -> Iterator[Any]:
    if file.labels:
        yield from file.labels.rows(file.section)
        return
    for part in file.parts:
        is_metadata = os.path.basename(part) in IMAGE_FOLDER_FILES
        for record in read_rows(part, file.name, source, file.section):
            yield _with_images_named(record) if is_metadata and isinstance(record, dict) else record


def _with_images_named(record: dict[str, Any]) -> CopiedColumns:
    """In an image folder's metadata, `file_name` is the column `image`, and `scan_file_name` the column `scan`."""
    usual = {"file_name": "image", "file_names": "images"}
    if media_kind(record.get("file_name") or record.get("file_names")) == "video":
        usual = {"file_name": "video", "file_names": "videos"}
    new_names = {key: usual.get(key) or re.sub(r"_file_names?$", "", key) for key in record}
    renamed = {new_names[key]: value for key, value in record.items()}
    old_names = [key for key, name in new_names.items() if key != name]
    return CopiedColumns(record | renamed, (*getattr(record, "read_names", ()), *old_names))


def _write(records: Iterable[Any], source: Source, out: BinaryIO) -> None:
    def stored(file: bytes | str) -> str | tuple[int, int]:
        """A path stays as it is. Bytes are written out, and their span stands for them."""
        return file if isinstance(file, str) else (out.tell(), out.write(file))

    spans = array("q")
    has_image_paths = False
    splits: set[str] = set()
    for record in records:
        try:
            _require_shallow(record)
            row = parse_row(record, source.columns, source.template)
            has_image_paths |= any(isinstance(image, str) for image in row.files)
            if len(splits) < MAX_SPLITS:
                splits.add(_split_name(row))
            images = [stored(image) for image in row.images]
            clips = [vars(clip.with_files(stored)) for clip in row.clips]
            data = _encode(vars(row) | {"images": images, "clips": clips})
        except BadRow as problem:
            data = json.dumps(str(problem)).encode()
        except RecursionError:  # Text in a cell can hold JSON of any depth.
            data = json.dumps(f"is nested beyond the limit of {MAX_NESTING} levels").encode()
        spans.extend((out.tell(), out.write(data)))
    summary = {
        "spans_offset": out.tell(),
        "row_count": len(spans) // 2,
        "has_image_paths": has_image_paths,
        "splits": sorted(splits - {""}),
    }
    out.write(spans)
    summary_bytes = out.write(json.dumps(summary).encode())
    out.write(FOOTER.pack(summary_bytes, MAGIC))


def _require_shallow(record: Any) -> None:
    level = [record]
    for _ in range(MAX_NESTING):
        deeper: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                deeper += value.values()
            elif isinstance(value, list):
                deeper += value
        if not deeper:
            return
        level = deeper
    raise BadRow(f"is nested beyond the limit of {MAX_NESTING} levels")


def _encode(record: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(record).encode()
    except UnicodeEncodeError as error:
        raise BadRow("holds text that is not valid Unicode; save the file as UTF-8") from error
    except (RecursionError, TypeError) as error:
        raise BadRow(f"holds a value that cannot be kept: {error}") from error


def _encode_other(value: Any) -> Any:
    """Bytes come back as bytes; dates and decimals as text."""
    return {BYTES_KEY: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _decode_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[BYTES_KEY]) if BYTES_KEY in value else value


# json.dumps and json.loads would build these anew for every row.
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_encode_other)
_DECODER = json.JSONDecoder(object_hook=_decode_bytes)
