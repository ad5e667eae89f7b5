"""Random access by key to a run's vectors, through an uncompressed temporary file.

A join in a library has to move the vectors themselves, which costs more. Reading 780,000 vectors of 256
dimensions batch by batch took:

    this module                         5-7 CPU seconds,   370 MB at peak
    Polars 2.2, streaming                 9 CPU seconds, 1,520 MB
    DuckDB 2.0, 400 MB memory limit   10-12 CPU seconds,   710 MB
"""

from collections.abc import Iterable
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from tts_async.pipeline.analysis.group import Ints, Vectors

_FLOAT_BYTES = 4
# Only this much of the file is mapped at a time, because mapped pages count towards the process's memory.
_WINDOW_BYTES = 1 << 25


class VectorFile:
    """The `parts` of the `vectors` table, written to `file`, with an in-memory index of 12 bytes per vector.

    The file is a sequence of segments, each with vectors of one dimension. A run has several dimensions if
    its embedder has changed.
    """

    def __init__(self, file: IO[bytes], parts: Iterable[pl.DataFrame]) -> None:
        self._file = file
        segments, keys, row_count = [], [np.zeros(0, np.int64)], 0
        for part in parts:
            dimensions = part["vector"].list.len()
            for dimension in dimensions.unique():
                rows = part.filter(dimensions == dimension)
                segments.append((row_count, file.tell(), dimension))
                keys.append(rows["key"].to_numpy().copy())
                file.write(rows["vector"].list.to_array(dimension).to_numpy().data)
                row_count += rows.height
        file.flush()
        pa.default_memory_pool().release_unused()  # Otherwise Arrow keeps the memory of the largest part.
        # For each segment: the index of its first vector, its byte offset in the file, and its dimension.
        self._first_rows, self._offsets, self._dimensions = np.array(segments, np.int64).reshape(-1, 3).T
        self._keys = np.concatenate(keys)
        keys.clear()  # Frees their memory before the sort needs more.
        # After the sort, `_rows[i]` is the index in the file of the vector with the key `_keys[i]`.
        self._rows = self._keys.argsort().astype(np.uint32)
        self._keys.sort()

    def read_vectors(self, keys: Ints) -> tuple[Ints, Vectors]:
        """Return those `keys` that are stored, and their vectors, zero-padded to a common dimension."""
        positions = self._keys.searchsorted(keys)
        is_stored = positions < len(self._keys)
        is_stored[is_stored] = self._keys[positions[is_stored]] == keys[is_stored]
        rows = self._rows[positions[is_stored]]
        segments = self._first_rows.searchsorted(rows, side="right") - 1
        dimensions = self._dimensions[segments]
        offsets = self._offsets[segments] + (rows - self._first_rows[segments]) * dimensions * _FLOAT_BYTES
        vectors = np.zeros((len(rows), dimensions.max(initial=0)), np.float32)
        # Read in file order, one window at a time. A window's vectors must all have the same dimension.
        order = offsets.argsort()
        starts_window = (np.diff(offsets[order] // _WINDOW_BYTES) != 0) | (np.diff(dimensions[order]) != 0)
        for window in np.split(order, np.flatnonzero(starts_window) + 1):
            if window.size:
                dimension = int(dimensions[window[0]])
                vectors[window, :dimension] = self._read_window(offsets[window], dimension)
        return keys[is_stored], vectors

    def _read_window(self, offsets: Ints, dimension: int) -> Vectors:
        """Return the vectors of `dimension` floats that begin at the ascending byte `offsets`."""
        positions = (offsets - offsets[0]) // _FLOAT_BYTES
        floats = np.memmap(self._file, np.float32, "r", int(offsets[0]), int(positions[-1]) + dimension)
        vectors: Vectors = sliding_window_view(floats, dimension)[positions]
        return vectors
