"""The basin condition: from which clusters a set is reached with a probability above 1 - eps1."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from math import lcm

import numpy as np

from tts_async.pipeline.analysis.group import Bools, Floats, Ints
from tts_async.pipeline.analysis.search.candidates import compute_max_candidate_size, pack_masks, unpack_masks

# Every power from 1 to 1000 is the product of one of 25 low powers (1 to 25) and one of 40 high powers
# (0, 25, ..., 975).
_LOW_POWER_COUNT, _HIGH_POWER_COUNT = 25, 40
# Far above the rounding error of these products. A smaller margin is decided with exact integer arithmetic.
_TOLERANCE = 1e-10
# After this many checks, computing the pruning bound saves more time than it costs.
_CHECKS_BEFORE_BOUND = 100
# The pruning bound holds all 1000 powers in memory, so it is used only up to this matrix size.
_MAX_SIZE_FOR_BOUND = 64
# Consecutive powers share one upper bound until their rows have changed by this much in total.
_MERGE_DISTANCE = 0.02


class BasinChecker:
    """Tests the basin condition for sets of clusters, using the powers of one group's transition matrix."""

    def __init__(self, counts: Ints, eps1: Fraction, record_work: Callable[[int], None]) -> None:
        """Precompute the powers of the transition matrix.

        `counts` is a square matrix of transition counts with no zero row. Its last row and column stand for
        answers without a cluster. `record_work` is called with the work done, measured in search steps.
        """
        self._counts, self._record_work = counts, record_work
        self._exact_threshold, self._threshold = 1 - eps1, float(1 - eps1)
        self._max_candidate_size = compute_max_candidate_size(len(counts) - 1)
        self._check_count = 0
        matrix = counts / counts.sum(axis=1, keepdims=True)
        self._low_powers = _compute_powers(matrix, _LOW_POWER_COUNT + 1)[1:]
        self._high_powers = _compute_powers(self._low_powers[-1], _HIGH_POWER_COUNT)

    def has_basin(self, members: int, target: int) -> bool:
        """Return whether every cluster in `members`, and at least one other cluster, reaches `target`.

        Both are bit masks, and `target` includes `members`. The result may also be False if no candidate
        between the two sets has a basin.

        A cluster reaches a set if, for some number of steps up to 1000, it leads into that set with a
        probability above 1 - eps1.
        """
        size = len(self._counts)
        self._check_count += 1
        uses_bound = self._check_count > _CHECKS_BEFORE_BOUND and size <= _MAX_SIZE_FOR_BOUND
        if uses_bound and self._is_unreachable(members, target):
            return False
        self._record_work(8 + size * size // 100)
        target_mask = unpack_masks([target], size)[0]
        # margins[i, c, j] is the probability minus the threshold, from cluster c after 1 + i + 25 j steps.
        margins = self._low_powers @ (self._high_powers @ target_mask.astype(np.float64)).T - self._threshold
        best_margins = margins.max(axis=0)[:-1].max(axis=1)
        # Bit masks of the clusters that reach `target` despite any rounding error, and of those that might.
        certain, possible = pack_masks(best_margins > np.array([[_TOLERANCE], [-_TOLERANCE]]))

        def is_basin(sources: int) -> bool:
            """Return whether the bit mask `sources` is a proper superset of `members`."""
            return not members & ~sources and bool(sources & ~members)

        if is_basin(certain) == is_basin(possible):
            return is_basin(certain)
        borderline = np.flatnonzero(unpack_masks([possible & ~certain], size))
        # Recompute the borderline clusters exactly, up to the last step at which one of them might pass.
        low_powers, _, high_powers = np.nonzero(margins[:, borderline] > -_TOLERANCE)
        max_steps = int((1 + low_powers + _LOW_POWER_COUNT * high_powers).max())
        return is_basin(certain | self._find_sources_exactly(target_mask, borderline.tolist(), max_steps))

    def _is_unreachable(self, members: int, target: int) -> bool:
        """Return whether no other cluster reaches any candidate between `members` and `target`."""
        sources, bounds = self._probability_bounds
        self._record_work(2 + bounds.size // 2000)
        required, optional = unpack_masks([members, target & ~members], len(self._counts))
        # For each bound, the best candidate adds the most probable optional clusters to `members`.
        best = bounds @ required
        free_slots = min(self._max_candidate_size - members.bit_count(), (target & ~members).bit_count())
        if free_slots:
            best += np.sort(bounds[:, optional])[:, -free_slots:].sum(axis=1)
        return not ((best > self._threshold - _TOLERANCE) & ~required[sources]).any()

    @cached_property
    def _probability_bounds(self) -> tuple[Ints, Floats]:
        """Upper bounds on the rows of the matrix powers, as a pair: source clusters, and one row for each.

        Only the rows in which some candidate could exceed the threshold are kept. There are few: most rows
        spread their probability over too many clusters, and consecutive powers that barely differ share a
        bound.
        """
        cluster_count = len(self._counts) - 1
        self._record_work(cluster_count**2 * 3)
        powers = _compute_powers(self._low_powers[0], _LOW_POWER_COUNT * _HIGH_POWER_COUNT + 1)[1:, :-1]
        # Divide the powers into segments in which no row changes much, and take each segment's maximum.
        largest_row_changes = np.abs(np.diff(powers, axis=0, prepend=0)).sum(axis=2).max(axis=1)
        _, segment_starts = np.unique(largest_row_changes.cumsum() // _MERGE_DISTANCE, return_index=True)
        bounds = np.maximum.reduceat(powers, segment_starts)
        # The source must be outside the candidate, so its probability of returning to itself never counts.
        bounds *= 1 - np.eye(cluster_count, cluster_count + 1)
        best_totals = np.sort(bounds)[..., -self._max_candidate_size :].sum(axis=2)
        segments, sources = np.nonzero(best_totals > self._threshold - _TOLERANCE)
        return sources, bounds[segments, sources]

    def _find_sources_exactly(self, target_mask: Bools, clusters: list[int], max_steps: int) -> int:
        """Return a bit mask of those `clusters` that reach `target_mask` within `max_steps`.

        After k steps, every probability is an integer over `scale ** k`, so there is no rounding.
        """
        totals = self._counts.sum(axis=1).tolist()
        scale = lcm(*totals)
        sparse_rows = [
            [(column, count * (scale // total)) for column, count in enumerate(row) if count]
            for row, total in zip(self._counts.tolist(), totals, strict=True)
        ]
        self._record_work(max_steps * sum(map(len, sparse_rows)) // 10)
        threshold = self._exact_threshold
        numerators, denominator, sources = [int(flag) for flag in target_mask], 1, 0
        for _ in range(max_steps):
            numerators = [sum(weight * numerators[column] for column, weight in row) for row in sparse_rows]
            denominator *= scale
            for cluster in clusters:
                if numerators[cluster] * threshold.denominator > denominator * threshold.numerator:
                    sources |= 1 << cluster
        return sources


def _compute_powers(matrix: Floats, count: int) -> Floats:
    """Return the powers 0 to `count` - 1 of `matrix`, computed by repeated doubling."""
    powers = np.stack([np.eye(len(matrix)), matrix])
    while len(powers) < count:
        powers = np.concatenate([powers, powers[1 : count - len(powers) + 1] @ powers[-1]])
    return powers
