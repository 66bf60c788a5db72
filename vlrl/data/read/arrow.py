"""Parquet and Arrow files as rows of plain Python values."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vlrl.data.problems import BadRow
from vlrl.data.record import DEFAULT_COLUMNS
from vlrl.errors import UserError

ROWS_PER_READ = 32  # Arrow cannot build one nested column of over 2 GiB, and images are large.
READ_BYTES = 1 << 20
_FREE_FORM_FIELDS = ("tools", "arguments")

Mend = Callable[[Any], Any]


def arrow_rows(path: str, name: str, magic: bytes, wanted: Collection[str]) -> Iterator[Any]:
    """`wanted` are the columns that the config names."""
    try:
        with pa.OSFile(path) as file:  # It is not mapped, since touched pages would count as the process's memory.
            schema, batches = _batches(file, magic)
            mend = _as_written(pa.struct(schema))
            features = _typed_features(schema, name)
            read_columns = {*wanted, *DEFAULT_COLUMNS["ground_truth"], "data_source", "tag", "split"}
            for batch in batches:
                for start in range(0, len(batch), ROWS_PER_READ):
                    for row in _rows(batch.slice(start, ROWS_PER_READ)):
                        yield _finished(row, mend, features, read_columns)
    except pa.ArrowException as error:
        raise UserError(f"{name} is damaged or incomplete; copy or download it again ({error})") from error


def _batches(file: Any, magic: bytes) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if magic.startswith(b"PAR1"):
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=READ_BYTES)
        return parquet.schema_arrow, parquet.iter_batches(ROWS_PER_READ, use_threads=False)
    if magic.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)
    return stream.schema, stream


def _typed_features(schema: pa.Schema, name: str) -> Any:
    """The `datasets` features of a file that has Json or ClassLabel columns. Other files are spared its import."""
    metadata = (schema.metadata or {}).get(b"huggingface", b"")
    if not re.search(rb'"_type":\s*"(Json|ClassLabel)"', metadata) and "arrow.json" not in str(pa.struct(schema)):
        return None
    import datasets

    try:
        return datasets.Features.from_arrow_schema(schema)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{name} has a column type that this `datasets` does not know; upgrade it ({error})") from error


def _finished(row: Any, mend: Mend | None, features: Any, read_columns: Collection[str]) -> Any:
    if isinstance(row, BadRow):
        return row
    if mend:
        row = mend(row)
    try:
        return _decoded(features, row, "", read_columns) if features else row
    except ValueError as error:
        return BadRow(f"a value does not fit its column's type: {error}")


def _decoded(feature: Any, value: Any, column: str, read_columns: Collection[str]) -> Any:
    """Parse Json, and name each ClassLabel that vlrl reads. In other columns, rewards get the class's number."""
    import datasets

    if value is None:
        return None
    if isinstance(feature, dict):
        prefix = f"{column}." if column else ""
        return {key: _decoded(feature[key], inner, prefix + key, read_columns) for key, inner in value.items()}
    if isinstance(feature, datasets.List | datasets.LargeList):
        return [_decoded(feature.feature, item, column, read_columns) for item in value]
    if isinstance(feature, datasets.ClassLabel):
        if column not in read_columns and column.partition(".")[0] not in read_columns:
            return value
        return None if value < 0 else feature.int2str(value)  # An unlabelled row has -1.
    if type(feature).__name__ == "Json":  # Older releases of `datasets` have no such class.
        return type(feature)().decode_example(value)
    return value


def _rows(batch: pa.RecordBatch) -> list[Any]:
    try:
        return batch.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError):  # A date may lie beyond Python's range.
        return [_row(batch, index) for index in range(len(batch))]


def _row(batch: pa.RecordBatch, index: int) -> Any:
    row = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            row[name] = column[index].as_py(maps_as_pydicts="lossy")
        except (OverflowError, ValueError) as error:
            if not pa.types.is_temporal(column.type):
                return BadRow(f"its column {name} cannot be read: {error}")
            row[name] = str(column[index].value)
    return row


def _as_written(kind: pa.DataType, is_free_form: bool = False) -> Mend | None:
    """A function that undoes what storing a value of this type did to it, or None if it did nothing.

    Python would read a 32-bit 0.1 as 0.10000000149. And among tools and their arguments, each mapping has been given
    the keys of all the others, as nulls.
    """
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        return partial(_short_float, np.float32 if pa.types.is_float32(kind) else np.float16)
    if pa.types.is_struct(kind):
        mends = {}
        for field in kind:
            mend = _as_written(field.type, is_free_form or field.name in _FREE_FORM_FIELDS)
            if mend:
                mends[field.name] = mend
        return partial(_mended_struct, mends, is_free_form) if mends or is_free_form else None
    if pa.types.is_dictionary(kind):
        return _as_written(kind.value_type, is_free_form)
    item_kind = kind.item_type if pa.types.is_map(kind) else getattr(kind, "value_type", None)
    mend = _as_written(item_kind, is_free_form) if item_kind is not None else None
    return partial(_mended_items, mend) if mend else None


def _short_float(kind: Any, value: float | None) -> float | None:
    return None if value is None else float(str(kind(value)))


def _mended_struct(mends: dict[str, Mend], drops_nulls: bool, value: Any) -> Any:
    if value is None:
        return None
    value = value | {name: mend(value[name]) for name, mend in mends.items()}
    if drops_nulls:
        return {name: inner for name, inner in value.items() if inner is not None}
    return value


def _mended_items(mend: Mend, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mend(item) for key, item in value.items()}
    return value and list(map(mend, value))
