"""Writing to an append-only table. `layout` describes its files."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import orjson
import pyarrow as pa

from tts_async.store import layout
from tts_async.store.files import fsync_path, replace_file, write_atomically
from tts_async.store.journal import JournalWriter

PART_BYTES = 16 << 20
# Each part's size and mtime when it was written. A part that differs is verified when the table is opened.
# The underscore makes PyArrow and pandas skip this file when they read the whole directory.
_PART_STATS_FILE = "_parts.json"


class _Chunk(NamedTuple):
    rows: pa.Table
    absorbed_segment: int  # The last journal segment that is absorbed once `rows` are written.


class AppendTable:
    """A table that appends rows to a journal, and compacts the journal into Parquet parts.

    A journal segment is absorbed once its rows are in a part.
    """

    def __init__(self, directory: Path, schema: pa.Schema) -> None:
        """Open or create the table in `directory`. Raises CorruptFileError if a part cannot be read."""
        self._directory, self._schema = directory, schema
        self._parts_lock = threading.Lock()
        self._first_unsynced_segment = 0
        self.corrupt_segments: list[Path] = []

        directory.mkdir(exist_ok=True)
        parts = layout.list_parts(directory)
        saved_stats = self._load_part_stats()
        self._part_stats = {part.name: _get_size_and_mtime(part) for part in parts}
        # Whether the table was not closed cleanly, or its files have changed since.
        self.needs_recovery = bool(layout.list_segments(directory)) or saved_stats != self._part_stats
        for part in parts:
            if saved_stats is None or saved_stats.get(part.name) != self._part_stats[part.name]:
                layout.verify_file(part, schema)

        self._part_number = self._part_bytes = self._absorbed_segment = 0
        if parts:
            with layout.open_part(parts[-1]) as last_part:
                self._part_number = layout.parse_sequence_number(parts[-1])
                self._part_bytes = layout.get_memory_bytes(last_part)
                self._absorbed_segment = layout.get_absorbed_segment(last_part)
        self._journal = JournalWriter(directory)
        self._journal.skip_segments(self._absorbed_segment)

    def append(self, row: Mapping[str, object]) -> None:
        """Append `row` to the journal, where it survives a kill. Omitted columns are null."""
        self._journal.append(row)

    def extend(self, rows: pa.Table) -> None:
        """Write `rows` directly to Parquet, bypassing the journal."""
        self.extend_all([rows])

    def extend_all(self, tables: Iterable[pa.Table]) -> None:
        """Write the rows of `tables` directly to Parquet, rewriting the last part only once."""
        self.compact_journal()
        with self._parts_lock:
            chunks = (chunk for rows in tables for chunk in layout.split_table(rows, layout.ROW_GROUP_BYTES))
            self._append_to_parts(_Chunk(chunk, self._absorbed_segment) for chunk in chunks)

    def add_part(self, content: bytes) -> None:
        """Add `content`, a part file of a table with the same schema, without recompressing its rows."""
        self.compact_journal()
        with self._parts_lock, layout.open_part(content) as part:
            if self._last_part.exists():
                self._part_number += 1
            replace_file(self._last_part, content)
            self._part_bytes = layout.get_memory_bytes(part)
            self._absorbed_segment = layout.get_absorbed_segment(part)
            self._journal.skip_segments(self._absorbed_segment)
            self._part_stats[self._last_part.name] = _get_size_and_mtime(self._last_part)
            self._save_part_stats()

    def make_durable(self) -> None:
        """Make the rows appended so far survive a power failure.

        Compaction rewrites the last part, so the journal is only fsynced until it is 4 times as large.
        This bounds write amplification, however slowly rows arrive.
        """
        with self._parts_lock:
            if not (segments := layout.list_segments(self._directory)):
                return
            journal_bytes = sum(segment.stat().st_size for segment in segments)
            last_part_bytes, _ = self._part_stats.get(self._last_part.name, (0, 0))
            if journal_bytes < 4 * last_part_bytes and not self._is_part_full(self._part_bytes):
                self._sync_segments(segments)
                return
        self.compact_journal()

    def _sync_segments(self, segments: list[Path]) -> None:
        """Fsync those of the journal's `segments` that may have changed since the previous call."""
        for segment in segments:
            if layout.parse_sequence_number(segment) >= self._first_unsynced_segment:
                fsync_path(segment)
        fsync_path(self._directory)
        self._first_unsynced_segment = layout.parse_sequence_number(segments[-1])

    def compact_journal(self) -> None:
        """Move all rows from the journal into Parquet parts."""
        with self._parts_lock:
            closed_segments = self._journal.close_segments()
            self._append_to_parts(
                self._read_segment(path)
                for path in closed_segments
                if layout.parse_sequence_number(path) > self._absorbed_segment
            )
            for path in closed_segments:
                path.unlink()
            if closed_segments:
                pa.default_memory_pool().release_unused()

    def rewrite(self, transform: Callable[[pa.Table], pa.Table], parts: Iterable[Path] | None = None) -> None:
        """Apply `transform` to each row group of `parts` (default: all). Each part is replaced atomically."""
        with self._parts_lock:
            for path in layout.list_parts(self._directory) if parts is None else parts:
                with layout.open_part(path) as old_part, self._replace_part(path) as new_part:
                    new_part.absorbed_segment = layout.get_absorbed_segment(old_part)
                    new_part.write(map(transform, layout.read_row_groups(old_part)))

    def close(self) -> None:
        self.compact_journal()
        if self.needs_recovery:
            self._save_part_stats()

    @property
    def _last_part(self) -> Path:
        return layout.get_part_path(self._directory, self._part_number)

    def _is_part_full(self, byte_count: int) -> bool:
        """Return whether the last part is full if its rows take `byte_count` bytes in memory."""
        # The limit rises by PART_BYTES every 50 parts, which keeps a 100 GB run under 1,000 files.
        return byte_count >= PART_BYTES * min(8, 1 + self._part_number // 50)

    def _read_segment(self, path: Path) -> _Chunk:
        """Return the intact rows of the segment at `path`, and record the path if some were lost."""
        segment = layout.parse_segment(path.read_bytes(), self._schema, path)
        if segment.is_corrupt:
            self.corrupt_segments.append(path)
        return _Chunk(segment.rows, layout.parse_sequence_number(path))

    def _append_to_parts(self, chunks: Iterator[_Chunk]) -> None:
        """Append `chunks` to the last part, starting a new part whenever it is full.

        A Parquet file cannot be extended, so the existing rows of the last part are copied first.
        """
        for first_chunk in chunks:  # One iteration per part. The inner loop consumes further chunks.
            if self._is_part_full(self._part_bytes):
                self._part_number, self._part_bytes = self._part_number + 1, 0
            with self._replace_part(self._last_part) as new_part:
                if self._last_part.exists():
                    with layout.open_part(self._last_part) as old_part:
                        new_part.write(layout.read_row_groups(old_part))
                for chunk in chain([first_chunk], chunks):
                    new_part.write([chunk.rows])
                    new_part.absorbed_segment = chunk.absorbed_segment
                    if self._is_part_full(new_part.memory_bytes):
                        break

    @contextmanager
    def _replace_part(self, path: Path) -> Iterator[layout.PartWriter]:
        """Yield a writer whose output atomically replaces the part at `path`."""
        with (
            write_atomically(path) as temporary_path,
            layout.PartWriter(temporary_path, self._schema) as part,
        ):
            yield part
        if path == self._last_part:
            self._part_bytes, self._absorbed_segment = part.memory_bytes, part.absorbed_segment
        self._part_stats[path.name] = _get_size_and_mtime(path)
        self._save_part_stats()

    def _load_part_stats(self) -> dict[str, list[int]] | None:
        try:
            return dict(orjson.loads((self._directory / _PART_STATS_FILE).read_bytes()))
        except OSError, ValueError, TypeError:
            return None

    def _save_part_stats(self) -> None:
        replace_file(self._directory / _PART_STATS_FILE, orjson.dumps(self._part_stats), durable=False)


def _get_size_and_mtime(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]
