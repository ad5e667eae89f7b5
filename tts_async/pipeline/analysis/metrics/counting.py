"""Functions that count equal final answers, shared by the metrics of repetition and memory."""

from collections import Counter

import numpy as np

from tts_async.pipeline.analysis.group import NONE, Ints


def find_most_common(finals: list[int]) -> int:
    """Return the most common final answer in `finals`, the earliest on a tie, or NONE if there is none."""
    if len(finals) == 1:  # The state of a chain needs no count.
        return max(finals[0], NONE)
    votes = Counter(final for final in finals if final > NONE)
    return max(votes, key=votes.__getitem__, default=NONE)


def count_equal(values: Ints, *, queries: Ints) -> Ints:
    """Return the number of `values` that are equal to each of `queries`."""
    values = np.sort(values)
    return values.searchsorted(queries, "right") - values.searchsorted(queries, "left")


def count_equal_pairs(pairs: tuple[Ints, Ints], *, queries: tuple[Ints, Ints]) -> Ints:
    """Return the number of `pairs` that are equal to each pair in `queries`.

    Both arguments are two parallel arrays of non-negative 32-bit values, such as steps and final answers.
    """

    def encode_pairs(first: Ints, second: Ints) -> Ints:
        return (first.astype(np.intp) << 32) + second

    return count_equal(encode_pairs(*pairs), queries=encode_pairs(*queries))
