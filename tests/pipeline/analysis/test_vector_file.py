from tempfile import TemporaryFile

import numpy as np
import polars as pl
import pytest

from tts_async.pipeline.analysis.batching import vector_file


def read_vectors(parts, keys):
    """Store `parts`, which map keys to vectors, and return the result for `keys` as lists."""
    schema = {"key": pl.Int64, "vector": pl.List(pl.Float32)}
    frames = [pl.DataFrame(list(part.items()), schema, orient="row") for part in parts]
    with TemporaryFile() as file:
        stored_keys, vectors = vector_file.VectorFile(file, frames).read_vectors(np.array(keys))
    return stored_keys.tolist(), vectors.tolist()


@pytest.mark.parametrize("window_bytes", [8, 1 << 25])
def test_vectors_of_different_dimensions_are_padded(monkeypatch, window_bytes):
    monkeypatch.setattr(vector_file, "_WINDOW_BYTES", window_bytes)
    parts = [{5: [5, 5], -2: [2, 2, 2], 3: [3, 3]}, {4: [4, 4], 1: [1]}]

    assert read_vectors(parts, [-2, 1, 3, 4]) == ([-2, 1, 3, 4], [[2, 2, 2], [1, 0, 0], [3, 3, 0], [4, 4, 0]])
    assert read_vectors(parts, [3, 5]) == ([3, 5], [[3, 3], [5, 5]])


def test_missing_keys_are_omitted():
    assert read_vectors([{2: [2], 4: [4]}], [1, 3, 4, 5]) == ([4], [[4]])
    assert read_vectors([{2: [2]}], [1]) == read_vectors([], [1]) == ([], [])
