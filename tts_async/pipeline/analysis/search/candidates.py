"""Code that both attractor rules share: the size limits of a candidate set, and bit masks of clusters."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from tts_async.pipeline.analysis.group import Bools

Rule = Literal["per_cluster", "pooled"]

# A candidate is a set of clusters that is tested as an attractor. It must have at least this many answers.
MIN_ANSWERS = 10


class SearchLimitError(RuntimeError):
    """The exact search would exceed its work limit, so the group's attractors are unknown."""


def compute_max_candidate_size(cluster_count: int) -> int:
    """Return the largest integer that is less than 60% of `cluster_count`."""
    return (3 * cluster_count - 1) // 5


def to_exact_fraction(threshold: float) -> Fraction:
    """Return the fraction that the decimal form of `threshold` denotes.

    The float 0.1 is slightly more than 1/10, so 1 exit in 10 would incorrectly be below it.
    """
    return Fraction(str(threshold))


def unpack_masks(masks: Sequence[int], width: int) -> Bools:
    """Convert each integer bit mask in `masks` to a row of `width` booleans."""
    byte_count = width // 8 + 1
    packed = np.frombuffer(b"".join(mask.to_bytes(byte_count, "little") for mask in masks), np.uint8)
    return np.unpackbits(packed.reshape(-1, byte_count), axis=1, count=width, bitorder="little").view(
        np.bool_
    )


def pack_masks(rows: Bools) -> list[int]:
    """Convert each row of booleans in `rows` to an integer bit mask."""
    packed = np.packbits(rows, axis=1, bitorder="little")
    data, size = packed.tobytes(), packed.shape[1]
    return [int.from_bytes(data[start : start + size], "little") for start in range(0, len(data), size)]
