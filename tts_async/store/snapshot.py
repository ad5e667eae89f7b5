"""Reading a table consistently while another process may be writing to it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tts_async.store import layout
from tts_async.store.files import CorruptFileError
from tts_async.store.schemas import APPEND_TABLES, FILE_TABLES, PAID_TABLES


def to_frame(rows: pa.Table) -> pl.DataFrame:
    return cast(pl.DataFrame, pl.from_arrow(rows, rechunk=False))


def create_empty_frame(schema: pa.Schema) -> pl.DataFrame:
    return pl.DataFrame(schema=_convert_schema(schema))


@cache
def _convert_schema(schema: pa.Schema) -> pl.Schema:
    return to_frame(schema.empty_table()).schema


def to_arrow(frame: pl.DataFrame, schema: pa.Schema) -> pa.Table:
    """Convert `frame` to an Arrow table with `schema`, filling missing columns with nulls."""
    dtypes = _convert_schema(schema)
    missing = [pl.lit(None, dtype).alias(name) for name, dtype in dtypes.items() if name not in frame.columns]
    complete_frame = frame.with_columns(missing) if frame.width else pl.DataFrame(schema=dtypes)
    return complete_frame.select(schema.names).cast(dtypes).to_arrow().cast(schema)


class RowGroup(NamedTuple):
    """A range of a table's rows. `read(columns)` loads only the given columns."""

    row_count: int
    read: Callable[[Sequence[str]], pl.DataFrame]


class Snapshot:
    """A table's rows at one point in time. Each row appears once, whatever a writer does meanwhile."""

    def __init__(self, directory: Path, schema: pa.Schema, unique_columns: Sequence[str] = ()) -> None:
        """Open the table in `directory`, omitting journal rows that are duplicates in `unique_columns`."""
        self._schema = schema
        # Read the journal before the parts: a segment is deleted only after its rows are in a part.
        segments = {}
        for path in layout.list_segments(directory):
            with suppress(FileNotFoundError):
                segments[path] = path.read_bytes()
        parts = layout.list_parts(directory)
        # A sealed part no longer grows. The last part is read now, because a writer may replace it.
        self._sealed_parts = parts[:-1]
        self._last_part = parts[-1].read_bytes() if parts else None
        absorbed_segment = 0
        if self._last_part is not None:
            try:
                absorbed_segment = layout.get_absorbed_segment(layout.open_part(self._last_part))
            except pa.ArrowException, OSError, ValueError, KeyError, TypeError:
                raise CorruptFileError(parts[-1]) from None
        unabsorbed_rows = [
            layout.parse_segment(segments.pop(path), schema, path).rows
            for path in list(segments)
            if layout.parse_sequence_number(path) > absorbed_segment
        ]
        self._journal = pa.concat_tables([schema.empty_table(), *unabsorbed_rows])
        if unique_columns and self._journal.num_rows:
            self._deduplicate_journal(unique_columns)

    @classmethod
    def from_run(cls, run_directory: Path, name: str) -> Self:
        """Open the table `name` in `run_directory`. A table that has not been written yet is empty."""
        if name in APPEND_TABLES:
            return cls(run_directory / name, APPEND_TABLES[name], PAID_TABLES.get(name, ()))
        path = run_directory / f"{name}.parquet"
        snapshot = cls(path, FILE_TABLES[name])  # It is empty, because `path` is not a directory.
        with suppress(FileNotFoundError):
            snapshot._last_part = path.read_bytes()  # Kept in memory, because a writer may replace the file.
        return snapshot

    def pop_sealed_parts(self) -> list[Path]:
        """Remove the parts that no longer grow from this snapshot, and return their paths."""
        sealed_parts, self._sealed_parts = self._sealed_parts, []
        return sealed_parts

    def exclude_parts(self, is_excluded: Callable[[Path], bool]) -> Self:
        """Return a copy of this snapshot without the sealed parts for which `is_excluded` is true."""
        snapshot = copy(self)
        snapshot._sealed_parts = [path for path in self._sealed_parts if not is_excluded(path)]
        return snapshot

    def read(self) -> pl.DataFrame:
        return self.scan().collect()

    def scan(self) -> pl.LazyFrame:
        sources, schema = [], create_empty_frame(self._schema).schema
        if self._sealed_parts:  # Older parts may lack a column.
            sources.append(
                pl.scan_parquet(self._sealed_parts, glob=False, schema=schema, missing_columns="insert")
            )
        if self._last_part is not None:
            sources.append(pl.scan_parquet(self._last_part))
        rows = pl.concat([*sources, to_frame(self._journal).lazy()], how="diagonal")
        return rows.select(self._schema.names)

    def count_rows(self) -> int:
        return int(self.scan().select(pl.len()).collect().item())

    def read_keys(self) -> pl.Series:
        return self.scan().select("key").collect().to_series()

    def iter_batches(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield `columns` (default: all) in insertion order, one part at a time to bound memory use."""
        for part in self._open_parts():
            yield self._to_frame(part.read(columns), columns)
        if self._journal.num_rows:
            yield to_frame(self._journal.select(columns or self._journal.column_names))

    def iter_row_groups(self) -> Iterator[RowGroup]:
        """Yield the row groups in insertion order. The journal is the last one."""

        def read_row_group(part: pq.ParquetFile, index: int, columns: Sequence[str]) -> pl.DataFrame:
            return self._to_frame(part.read_row_group(index, columns, use_threads=False), columns)

        for part in self._open_parts():
            for index in range(part.num_row_groups):
                yield RowGroup(part.metadata.row_group(index).num_rows, partial(read_row_group, part, index))
        yield RowGroup(self._journal.num_rows, lambda columns: to_frame(self._journal.select(columns)))

    def fetch_rows(self, keys: Collection[int], columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Return `columns` (default: all) of the rows with `keys`, reading only matching row groups."""
        key_list = pl.Series(np.fromiter(keys, np.int64, len(keys))).implode()

        def match_keys(rows: pa.Table) -> pl.Series:
            return to_frame(rows.select(["key"]))["key"].is_in(key_list)

        journal = self._journal.select(columns or self._journal.column_names)
        frames = [to_frame(journal.filter(match_keys(self._journal).to_arrow()))]
        if len(keys):
            for part in self._open_parts():
                matches = _filter_part(part, match_keys(part.read(["key"])), columns)
                frames += [self._to_frame(rows, columns) for rows in matches]
        return pl.concat(frames)

    def _to_frame(self, rows: pa.Table, columns: Sequence[str] | None) -> pl.DataFrame:
        return to_frame(layout.add_missing_columns(rows, self._schema, columns))

    def _open_parts(self) -> Iterator[pq.ParquetFile]:
        yield from map(layout.open_part, self._sealed_parts)
        if self._last_part is not None:
            yield layout.open_part(self._last_part)

    def _deduplicate_journal(self, unique_columns: Sequence[str]) -> None:
        """Remove the journal rows that repeat an earlier row of the journal or of the last part."""
        part_rows = [layout.open_part(self._last_part).read(unique_columns)] if self._last_part else []
        tables = [*part_rows, self._journal.select(unique_columns)]
        rows = pl.concat(self._to_frame(table, unique_columns) for table in tables)
        is_first = rows.select(pl.struct(unique_columns).is_first_distinct()).to_series()
        journal_mask = is_first.tail(self._journal.num_rows)
        if not journal_mask.all():
            self._journal = self._journal.filter(journal_mask.to_arrow())


def _filter_part(part: pq.ParquetFile, mask: pl.Series, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    """Yield `columns` of the rows of `part` that `mask` selects. Row groups without any are not read."""
    for index in range(part.num_row_groups):
        if not mask.any():
            return
        row_count = part.metadata.row_group(index).num_rows
        group_mask, mask = mask.head(row_count), mask.slice(row_count)
        if group_mask.any():
            yield part.read_row_group(index, columns).filter(group_mask.to_arrow())
