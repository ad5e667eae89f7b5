"""Stream the rows of a JSONL, JSON, CSV, TSV or Parquet file, preserving every value as it was typed."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any, TextIO

from tts_async.datasets.cells import get_nested_value
from tts_async.datasets.columns import ColumnSpec, format_quoted_list
from tts_async.errors import InputError

# In characters. At most this much of a row is buffered, so an invalid file of any size is rejected quickly.
MAX_ROW_LENGTH = 64_000_000

# A row as stored in its file: its location for error messages, its column names, and its values.
type Record = tuple[str, tuple[str, ...], Sequence[Any]]
# A row's location, and its values by field name.
type Row = tuple[str, dict[str, Any]]


def read_rows(path: Path, spec: ColumnSpec, fix_line: Callable[[str], str] = str) -> Iterator[Row]:
    """Yield the location and the fields of `spec` for each row of `path`.

    `fix_line` is applied to each line of a CSV file before it is parsed.
    """
    for (location, _, values), field_indexes in read_records(path, spec, fix_line):
        yield location, {field: values[index] for field, index in field_indexes.items()}


def read_records(
    path: Path, spec: ColumnSpec, fix_line: Callable[[str], str] = str
) -> Iterator[tuple[Record, dict[str, int]]]:
    """Yield each record of `path`, and the index in it of each field of `spec`.

    The values of `spec.nested_names` are appended to the record as extra columns. If there are no nested
    names, only the fields' columns are read from a Parquet file.
    """
    indexes_by_header: dict[tuple[str, ...], dict[str, int]] = {}
    nested_names = [(name, *name.split(".", 1)) for name in spec.nested_names]
    try:
        for location, header, values in _parse_file(path, spec, fix_line):
            for name, column, keys in nested_names:  # Such as "extra.split", "extra" and "split".
                value = get_nested_value(values[header.index(column)], keys) if column in header else None
                if value is not None and name not in header:
                    header, values = (*header, name), (*values, value)
            if (field_indexes := indexes_by_header.get(header)) is None:
                field_indexes = indexes_by_header[header] = spec.locate_fields(header, location)
            yield (location, header, values), field_indexes
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be decompressed: {error}. Download it again.") from None
    except UnicodeDecodeError as error:
        excerpt = error.object[max(0, error.start - 20) : error.end + 20].decode(errors="replace")
        raise InputError(
            f'{path} is not UTF-8 text (near {excerpt!r}). Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    if not indexes_by_header:
        raise InputError(f"{path} contains no rows. Add rows that have {format_quoted_list(spec.required)}.")
    for field, column in spec.overrides.items():
        if column and not any(field in field_indexes for field_indexes in indexes_by_header.values()):
            header = next(iter(indexes_by_header))
            raise InputError(
                f"{path}: there is no {column!r} for the {field}. Choose from {format_quoted_list(header)}."
            )


def _parse_file(path: Path, spec: ColumnSpec, fix_line: Callable[[str], str]) -> Iterator[Record]:
    """Yield the records of `path`, using the parser for its file extension."""
    is_compressed = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_compressed else path).suffix.lower()
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        if suffix == ".parquet":
            yield from _parse_parquet(path, spec)
            return
        if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
            raise InputError(
                f"{path} has an unsupported file type. Save it as .jsonl, .json, .csv, .tsv or .parquet."
            )
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
            if "json" in suffix:
                yield from _parse_json(text, path, spec)
            else:
                yield from _parse_csv(map(fix_line, _read_lines(text, path)), path, spec)


def _make_row_length_error(location: str) -> InputError:
    return InputError(
        f"{location} does not end within {MAX_ROW_LENGTH:,} characters. "
        "Check that this is the intended file, and that it has one line or item per row."
    )


# CSV and TSV. The delimiter and the position of the header are detected.

_HEADER_SEARCH_LINES = 30
_MAX_HEADER_LENGTH = 100_000
# A question, a number or a sentence, none of which is likely to be a column name.
_DATA_CELL = re.compile(r"\?|^-?[\d.,]+$|(?: [^ ]+){5}")


def _read_lines(text: TextIO, path: Path) -> Iterator[str]:
    for line_number, line in enumerate(iter(partial(text.readline, MAX_ROW_LENGTH), ""), 1):
        if len(line) == MAX_ROW_LENGTH:
            raise _make_row_length_error(f"{path}, line {line_number}")
        yield line


def _read_head(lines: Iterator[str]) -> list[str]:
    """Consume and return the first `lines`, among which the header is searched for."""
    head: list[str] = []
    for line in islice(lines, _HEADER_SEARCH_LINES):
        head.append(line)
        if sum(map(len, head)) >= MAX_ROW_LENGTH:
            break
    return head


def _detect_header(lines: list[str], spec: ColumnSpec) -> tuple[int, str]:
    """Return the index in `lines` and the delimiter that together give the most fields of `spec`."""

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        """Return a sort key that prefers more recognised fields, then an earlier line, then more cells."""
        index, delimiter = candidate
        line = lines[index][:_MAX_HEADER_LENGTH]
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return spec.count_fields(cells), -index, len(cells)

    candidates = ((index, delimiter) for index in range(len(lines)) for delimiter in ",\t;|")
    return max(candidates, key=score_candidate)


def _check_header(header: tuple[str, ...], spec: ColumnSpec, path: Path, line_number: int) -> None:
    """Raise InputError if `header` lacks a required field of `spec`, or is a row of data."""
    if not spec.has_required_fields(header) and any(map(_DATA_CELL.search, header)):
        raise InputError(
            f"{path} seems to have no header: line {line_number} contains "
            f"{format_quoted_list(header, 3)}. Add a line of column names above it, including "
            f"{format_quoted_list(spec.required)}."
        )
    # A field that is a key inside a column can be located only in a row.
    if not any("." in spec.overrides.get(field, "") for field in spec.required):
        spec.locate_fields(header, f"{path}, line {line_number}")


def _parse_csv(lines: Iterator[str], path: Path, spec: ColumnSpec) -> Iterator[Record]:
    """Yield a record for each data row of `lines`, skipping empty rows and repeated headers."""
    csv.field_size_limit(MAX_ROW_LENGTH)
    if not (head := _read_head(lines)):
        return
    header_index, delimiter = _detect_header(head, spec)
    line_number = header_index + 1
    if len(head[header_index]) > _MAX_HEADER_LENGTH:
        raise InputError(
            f"{path}, line {line_number} is too long to be a header. Add a line of column names above it."
        )
    reader = csv.reader(
        chain(head[header_index:], lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    location_prefix = f"{path}, line "
    try:
        header = tuple(next(reader))
        _check_header(header, spec, path, line_number)
        # Trailing columns without a name must be empty.
        column_count = max((number for number, name in enumerate(header, 1) if name.strip()), default=1)
        ignored_rows = (list(header), ["```"])
        line_number = header_index + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells not in ignored_rows:
                if not column_count <= len(cells) <= len(header) or any(cells[column_count:]):
                    raise InputError(
                        f"{path}, line {line_number} does not match the header's {column_count} columns: "
                        f"{format_quoted_list(cells)}. Write one cell per column, and quote any cell that "
                        f"contains {delimiter!r}."
                    )
                yield f"{location_prefix}{line_number}", header, cells
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number}: a quoted cell does not end properly ({error}). "
            "Close the quote, and double any quote character inside a cell."
        ) from None


# JSONL and JSON. The format is detected from the content, because the file extension is often wrong.

# Floats, and integers that may exceed 64 bits, are kept as bytes to preserve spellings such as 1.50 and 1e3.
_JSON_DECODER = json.JSONDecoder(
    parse_float=str.encode,
    parse_int=lambda digits: int(digits) if len(digits) < 19 else digits.encode(),
    strict=False,
)
# Text that may separate values: commas, comments, code fences, and byte-order marks of concatenated files.
_SEPARATOR = re.compile(r"(?:[\s\ufeff,]+|(?:#|//|```).*)*+")
_CHUNK_LENGTH = 1 << 20


class _JsonStream:
    """An incremental reader of the JSON values in a text file, which buffers only part of the file."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path = text, str(path)
        self._buffer, self._offset, self._line_number = "", 0, 1

    @property
    def location(self) -> str:
        return f"{self._path}, line {self._line_number}"

    def peek(self) -> str:
        """Skip separators and return the next character, or the empty string at the end of the file."""
        # Three characters of lookahead are needed to recognise a code fence.
        while (match := _SEPARATOR.match(self._buffer, self._offset)) and match.end() + 3 > len(self._buffer):
            if not self._fill_buffer():
                break
        self._advance_to(match.end() if match else self._offset)
        return self._buffer[self._offset : self._offset + 1]

    def consume_bracket(self, bracket: str) -> bool:
        """Consume the next character if it is `bracket`, and return whether it was."""
        if is_next := self.peek() == bracket:
            self._offset += 1
        return is_next

    def read_value(self) -> Any:
        """Parse and consume the next JSON value, reading more of the file as needed."""
        while True:
            try:
                value, end = _JSON_DECODER.raw_decode(self._buffer, self._offset)
            except RecursionError:
                raise self._make_syntax_error("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                # An error in the last few characters may be a token that the buffer's end cut off.
                may_be_truncated = error.pos > len(self._buffer) - 10 or error.msg.startswith("Unterminated")
                if may_be_truncated and self._fill_buffer():
                    continue
                # An unclosed JSONL row fails to parse only on the next line. Report the row's line instead.
                next_row_offset = self._buffer.find("\n{", self._offset, error.pos + 1)
                self._advance_to(error.pos if next_row_offset < 0 else next_row_offset)
                raise self._make_syntax_error(error.msg) from None
            self._advance_to(end)
            return value

    def read_buffered_lines(self) -> Iterator[tuple[str, Any]]:
        """Yield the location and value of each consecutive buffered object that starts a line.

        This is the fast path for JSONL. It stops at anything else, which `read_value` then reads or reports.
        """
        buffer, decode = self._buffer, _JSON_DECODER.raw_decode
        with suppress(ValueError, RecursionError):
            while buffer.startswith("\n{", start := self._offset):
                value, self._offset = decode(buffer, start + 1)
                location = f"{self._path}, line {self._line_number + 1}"
                self._line_number += buffer.count("\n", start, self._offset)
                yield location, value

    def _make_syntax_error(self, cause: str) -> InputError:
        excerpt = self._buffer[max(0, self._offset - 20) : self._offset + 20]
        return InputError(
            f"{self.location} is not valid JSON near {excerpt!r}: {cause}. "
            "Correct the syntax. In JSON, every backslash must be doubled."
        )

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _fill_buffer(self) -> bool:
        """Read more of the file into the buffer. Return False at the end of the file."""
        unread_length = len(self._buffer) - self._offset
        if unread_length >= MAX_ROW_LENGTH:
            raise _make_row_length_error(self.location)
        # Double the buffer, so that a long row is parsed only a logarithmic number of times.
        if chunk := self._text.read(min(max(unread_length, _CHUNK_LENGTH), MAX_ROW_LENGTH - unread_length)):
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)


def _parse_json(text: TextIO, path: Path, spec: ColumnSpec) -> Iterator[Record]:
    for location, value in _read_json_rows(_JsonStream(text, path), path, spec):
        if not isinstance(value, dict):
            raise InputError(f'{location} is not a JSON object. Write it as {{"name": value, ...}}.')
        yield location, tuple(value), tuple(value.values())


def _read_json_rows(stream: _JsonStream, path: Path, spec: ColumnSpec) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each row in a JSON array, in JSONL, or in one wrapper object."""
    value_count = 0
    if stream.consume_bracket("["):
        while not stream.consume_bracket("]"):
            value_count += 1
            yield f"{path}, item {value_count}", stream.read_value()
    while stream.peek():
        location, value = stream.location, stream.read_value()
        value_count += 1
        if value_count == 1 and not stream.peek() and (rows := _unwrap_rows(value, spec)):
            yield from ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))
        else:
            yield location, value
            yield from stream.read_buffered_lines()


def _unwrap_rows(value: Any, spec: ColumnSpec) -> list[Any] | None:
    """Return the rows inside a `value` such as `{"problems": [...]}` or `{"p1": {...}}`.

    Return None if `value` is itself a row.
    """
    if not isinstance(value, dict):
        return None
    resembles_row = spec.has_required_fields(tuple(value))
    is_keyed_by_id = all(isinstance(row, dict) for row in value.values()) and not resembles_row
    if is_keyed_by_id and value and spec.has_required_fields(tuple(next(iter(value.values())))):
        return [{"id": key} | row for key, row in value.items()]
    tables = [item for item in value.values() if isinstance(item, list) and item and type(item[0]) is dict]
    if resembles_row:  # Its chat messages have a role, and its test cases have fewer fields than it has.
        tables = [
            rows
            for rows in tables
            if spec.has_required_fields(tuple(rows[0]))
            and spec.count_fields(tuple(rows[0])) >= spec.count_fields(tuple(value))
            and "role" not in rows[0]
        ]
    return tables[0] if len(tables) == 1 else None


# Parquet.


def _parse_parquet(path: Path, spec: ColumnSpec) -> Iterator[Record]:
    """Yield a record per row of `path`, with only the columns of `spec` unless it has nested names."""
    import polars as pl  # These are slow to import, and most files are text.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        header = file.schema_arrow.names
        indexes = range(len(header)) if spec.nested_names else spec.locate_fields(header, str(path)).values()
        columns = list(dict.fromkeys(header[index] for index in indexes))
        # A small file can decompress to any size, so check the row sizes in its metadata first.
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        if row_bytes > MAX_ROW_LENGTH:
            raise _make_row_length_error(f"{path}: a row")
        batches = file.iter_batches(min(1024, MAX_ROW_LENGTH // max(row_bytes, 1)), columns=columns)
        rows = chain.from_iterable(pl.DataFrame(batch.select(columns)).iter_rows() for batch in batches)
        prefix = f"{path}, row "
        locations = (f"{prefix}{number}" for number in count(1))
        yield from zip(locations, repeat(tuple(columns)), rows)
    except pa.ArrowException as error:
        raise InputError(
            f"{path} is not a valid Parquet file ({error}). Write or download it again."
        ) from None
