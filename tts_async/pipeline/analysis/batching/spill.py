"""On-disk partitioning of rows, so that a run larger than memory can be joined and read batch by batch.

The libraries were no better at joining 7.8 million answers to their grades and partitioning them by batch:

    this module                        20-23 CPU seconds,   500 MB at peak
    Polars 2.2, streaming                 15 CPU seconds, 1,360 MB, which grows with the run
    DuckDB 2.0, 400 MB memory limit       22 CPU seconds,   630 MB
    DuckDB 2.0, 200 MB memory limit       26 CPU seconds,   440 MB

DuckDB is close, but would add a 66 MB runtime dependency.
"""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO

import polars as pl

_MIN_CHUNK_ROWS = 250_000


class Spill:
    """Rows on disk, partitioned by the integer expression `bucket`. Several spills may share one `file`."""

    def __init__(self, file: IO[bytes], bucket: pl.Expr) -> None:
        self._file, self._bucket = file, bucket
        # The offset and size of each bucket's segments in the file.
        self._segments: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._empty_frame = pl.DataFrame()

    def extend(self, frames: Iterable[pl.DataFrame]) -> None:
        for frame in combine_frames(frames):
            self._empty_frame = frame.clear()
            partitions = frame.with_columns(_bucket=self._bucket).partition_by(
                "_bucket", as_dict=True, include_key=False
            )
            for (bucket,), partition in partitions.items():
                partition.write_ipc_stream(buffer := io.BytesIO(), compression="lz4")
                self._segments[bucket].append((self._file.tell(), self._file.write(buffer.getbuffer())))
        self._file.flush()

    def __getitem__(self, bucket: int) -> pl.DataFrame:
        segments = (os.pread(self._file.fileno(), size, offset) for offset, size in self._segments[bucket])
        return pl.concat([self._empty_frame, *map(pl.read_ipc_stream, segments)]).rechunk()


def combine_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Concatenate consecutive `frames` until they are large enough to amortise a join or a write."""
    buffered, row_count = [], 0
    for frame in frames:
        buffered.append(frame)
        if (row_count := row_count + frame.height) >= _MIN_CHUNK_ROWS:
            yield pl.concat(buffered).rechunk()
            buffered, row_count = [], 0
    if buffered:
        yield pl.concat(buffered).rechunk()
