"""Appending rows to a journal: a directory of numbered segment files. `layout` describes their format."""

import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from tts_async.store import layout

SEGMENT_BYTES = 4 << 20
_APPEND_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class JournalWriter:
    """A thread-safe writer of new segments in `directory`, numbered after all existing ones."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._segment_descriptor: int | None = None
        self._segment_bytes = 0
        segments = layout.list_segments(directory)
        self._segment_number = 1 + max(map(layout.parse_sequence_number, segments), default=0)
        # Segments are opened relative to this descriptor, so appends still work if the directory is moved.
        self._directory_descriptor = os.open(directory, os.O_RDONLY)
        weakref.finalize(self, os.close, self._directory_descriptor)

    def append(self, row: Mapping[str, object]) -> None:
        """Append `row`. Once this returns, the row survives a kill."""
        line, uncompressed_bytes = layout.encode_journal_line(row)
        with self._lock:
            if self._segment_descriptor is None:
                path = layout.get_segment_path(self._directory, self._segment_number)
                self._segment_descriptor = os.open(
                    path.name, _APPEND_FLAGS, 0o666, dir_fd=self._directory_descriptor
                )
            try:
                written_bytes = os.write(self._segment_descriptor, line)
                while written_bytes < len(line):
                    written_bytes += os.write(self._segment_descriptor, line[written_bytes:])
            except OSError:
                self._close_segment()  # A partial line may be on disk, and would corrupt the next one.
                raise
            self._segment_bytes += uncompressed_bytes
            if self._segment_bytes >= SEGMENT_BYTES:
                self._close_segment()

    def close_segments(self) -> list[Path]:
        """Close the current segment, and return all segments. Later rows go to a new one."""
        with self._lock:
            self._close_segment()
            segments = layout.list_segments(self._directory)
            return [path for path in segments if layout.parse_sequence_number(path) < self._segment_number]

    def skip_segments(self, last_number: int) -> None:
        """Number the next new segment above `last_number`. No segment may be open."""
        self._segment_number = max(self._segment_number, last_number + 1)

    def _close_segment(self) -> None:
        if self._segment_descriptor is not None:
            os.close(self._segment_descriptor)
            self._segment_descriptor, self._segment_bytes = None, 0
            self._segment_number += 1
