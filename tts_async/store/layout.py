"""The on-disk layout of an append-only table.

Rows are appended to numbered journal segments, one JSON object per line, and later compacted into numbered
Parquet parts. The last part is replaced by a longer copy until it is full. No part is ever deleted and no row
is in two parts, so a plain glob is safe to read at any time. Each part's metadata records the last segment
that it has absorbed, that is, whose rows are in this part or an earlier one.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from tts_async.store.files import CorruptFileError, write_atomically

ROW_GROUP_BYTES = 4 << 20
# Longer lines are compressed. Uncompressed, the journal alone would write over 3 bytes per byte retained.
_MAX_PLAIN_LINE_BYTES = 8192
_ZSTD = pa.Codec("zstd", 1)
_ABSORBED_SEGMENT_KEY = b"absorbed_segment"
_MEMORY_BYTES_KEY = b"bytes_in_memory"
# For these columns, Parquet statistics and dictionaries cost time and speed up no query.
_HIGH_CARDINALITY_COLUMNS = {
    *("text", "thinking", "notes", "message", "messages", "result", "vector"),
    *("key", "call_key", "reservation", "checksum", "prompt_crc", "time", "latency"),
}


def get_part_path(table_directory: Path, number: int) -> Path:
    return table_directory / f"part-{number:06}.parquet"


def get_segment_path(table_directory: Path, number: int) -> Path:
    return table_directory / f"journal-{number:09}.jsonl"


def list_parts(table_directory: Path) -> list[Path]:
    return sorted(table_directory.glob(f"part-{'[0-9]' * 6}.parquet"))


def list_segments(table_directory: Path) -> list[Path]:
    return sorted(table_directory.glob(f"journal-{'[0-9]' * 9}.jsonl"))


def parse_sequence_number(path: Path) -> int:
    """Return the number in the name of `path`, such as 3 for `part-000003.parquet`."""
    return int(path.stem.rpartition("-")[2])


def encode_journal_line(row: Mapping[str, object]) -> tuple[bytes, int]:
    """Return the journal line for `row`, and its length in bytes before compression."""
    line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
    if len(line) <= _MAX_PLAIN_LINE_BYTES:
        return line, len(line)
    return b'{"bytes":%d,"zstd":"%b"}\n' % (len(line), b64encode(_ZSTD.compress(line))), len(line)


class Segment(NamedTuple):
    """A parsed journal segment."""

    rows: pa.Table
    is_corrupt: bool  # Whether it lost more than the partial last line that a kill can leave.


def parse_segment(data: bytes, schema: pa.Schema, path: Path) -> Segment:
    """Parse the intact lines of `data`, the content of the journal segment at `path`.

    A power failure can leave runs of zero bytes anywhere in a segment. Raises CorruptFileError if an intact
    line does not fit `schema`.
    """
    if data.endswith(b"\n") and b"\0" not in data:
        # Fast path. PyArrow rejects compressed lines, corrupt lines, and lines over a megabyte.
        with suppress(pa.ArrowException):
            read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            parse_options = pyarrow.json.ParseOptions(
                explicit_schema=schema, unexpected_field_behavior="error"
            )
            table = pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)
            return Segment(table, is_corrupt=False)
    *lines, partial_line = data.split(b"\n")
    rows = [row for line in lines if (row := _parse_line(line))]
    try:
        batch = pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(schema)))
    except pa.ArrowException, OverflowError:
        raise CorruptFileError(path) from None
    return Segment(pa.Table.from_batches([batch]), is_corrupt=len(rows) < len(lines) or b"\0" in partial_line)


def _parse_line(line: bytes) -> dict[str, Any] | None:
    """Return the row encoded after the last zero byte of `line`, or None if it is corrupt."""
    try:
        row = orjson.loads(line.rpartition(b"\0")[2])
        if "zstd" in row:
            row = orjson.loads(_ZSTD.decompress(b64decode(row["zstd"]), row["bytes"], asbytes=True))
        return row if row["key"] is not None else None
    except ValueError, TypeError, KeyError, OSError:
        return None


def open_part(source: Path | bytes) -> pq.ParquetFile:
    """Open the Parquet file with path or content `source`, verifying page checksums as it is read."""
    file = pa.BufferReader(source) if isinstance(source, bytes) else source
    return pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


def read_row_groups(part: pq.ParquetFile) -> Iterator[pa.Table]:
    return (part.read_row_group(index, use_threads=False) for index in range(part.num_row_groups))


def add_missing_columns(rows: pa.Table, schema: pa.Schema, columns: Sequence[str] | None = None) -> pa.Table:
    """Return `rows` with nulls for those of `columns` (default: all in `schema`) that it lacks.

    A file that was written in an older format lacks the columns that were added since.
    """
    names = columns or schema.names
    if rows.num_columns >= len(names):
        return rows
    for name in set(names) - set(rows.column_names):
        field = schema.field(name)
        rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
    return rows.select(names)


def get_absorbed_segment(part: pq.ParquetFile) -> int:
    """Return the number of the last journal segment whose rows are in `part` or an earlier part."""
    return int(part.metadata.metadata[_ABSORBED_SEGMENT_KEY])


def get_memory_bytes(part: pq.ParquetFile) -> int:
    """Return the uncompressed size of the rows of `part`."""
    return int(part.metadata.metadata.get(_MEMORY_BYTES_KEY, 0))


def verify_file(path: Path, schema: pa.Schema | None = None) -> None:
    """Read the whole Parquet file at `path`, and raise CorruptFileError if a checksum fails.

    With `schema`, the file must also be a part of a table with that schema.
    """
    try:
        with open_part(path) as part:
            is_intact = sum(rows.num_rows for rows in read_row_groups(part)) == part.metadata.num_rows
            if schema is not None:
                types_match = all(schema.field(field.name).type == field.type for field in part.schema_arrow)
                has_metadata = get_absorbed_segment(part) >= 0 and get_memory_bytes(part) >= 0
                is_intact = is_intact and types_match and has_metadata
    except pa.ArrowException, OSError, ValueError, KeyError, TypeError:
        is_intact = False
    if not is_intact:
        raise CorruptFileError(path)


class PartWriter:
    """A writer of one Parquet file with page checksums. It buffers at most one row group."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        low_cardinality_columns = [name for name in schema.names if name not in _HIGH_CARDINALITY_COLUMNS]
        self._file = pq.ParquetWriter(
            path,
            schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=[*low_cardinality_columns, "logprobs.list.element"],
            write_statistics=low_cardinality_columns,
            write_page_checksum=True,
        )
        self._schema = schema
        self._buffer: list[pa.Table] = []
        self._buffered_bytes = 0
        self.memory_bytes = 0
        self.absorbed_segment = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._file:
            if error_type is None:
                self._flush()
                self._file.add_key_value_metadata(
                    {
                        _ABSORBED_SEGMENT_KEY: str(self.absorbed_segment),
                        _MEMORY_BYTES_KEY: str(self.memory_bytes),
                    }
                )

    def write(self, tables: Iterable[pa.Table]) -> None:
        """Write the rows of `tables`. Columns that they lack are null."""
        for table in tables:
            for rows in split_table(add_missing_columns(table, self._schema), ROW_GROUP_BYTES):
                byte_count = rows.nbytes
                self._buffer.append(rows)
                self._buffered_bytes += byte_count
                self.memory_bytes += byte_count
                # Flush at half the target size, because `split_table` can yield slices below it.
                if 2 * self._buffered_bytes >= ROW_GROUP_BYTES:
                    self._flush()

    def _flush(self) -> None:
        if self._buffer:
            self._file.write_table(pa.concat_tables(self._buffer))
        self._buffer, self._buffered_bytes = [], 0


def write_file(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Replace the Parquet file at `path` atomically with the rows of `tables`."""
    with write_atomically(path) as temporary_path, PartWriter(temporary_path, schema) as writer:
        writer.write(tables)


def split_table(rows: pa.Table, target_bytes: int) -> Iterator[pa.Table]:
    """Split `rows` evenly into slices of about `target_bytes`, so that no small remainder is left."""
    slice_count = max(1, round(rows.nbytes / target_bytes))
    rows_per_slice = max(1, math.ceil(rows.num_rows / slice_count))
    return (rows.slice(start, rows_per_slice) for start in range(0, rows.num_rows, rows_per_slice))
