"""The branch-and-bound search for the `per_cluster` rule. Sets of clusters are integer bit masks.

Each search node has a set of included clusters and a larger set of allowed clusters. The included set grows
only along transitions, so it is always connected. The branch that excludes a cluster is explored before the
one that includes it, so subsets are visited before their supersets.
"""

from fractions import Fraction
from functools import cached_property

import numpy as np

from tts_async.pipeline.analysis.group import Bools, Ints, Transitions
from tts_async.pipeline.analysis.search.basin import BasinChecker
from tts_async.pipeline.analysis.search.candidates import (
    MIN_ANSWERS,
    SearchLimitError,
    compute_max_candidate_size,
    pack_masks,
    unpack_masks,
)

MAX_STEPS = 500_000
MAX_CLUSTERS = 500
# `may_have_attractors` rules out nothing if the transition matrix has more columns than this.
_MAX_SCREENING_WIDTH = 64


def search_per_cluster(
    labels: Ints,
    transitions: Transitions,
    eps0: Fraction,
    eps1: Fraction,
    allowed_clusters: Ints | None = None,
) -> Bools:
    """Return the attractor matrix for the `per_cluster` rule. See `search_attractors`."""
    cluster_count = int(labels.max(initial=-1)) + 1
    if cluster_count > MAX_CLUSTERS:
        raise SearchLimitError(
            f"The per_cluster rule supports at most {MAX_CLUSTERS} clusters, not {cluster_count}."
        )
    if allowed_clusters is None:
        allowed = (1 << cluster_count) - 1
    else:
        allowed = sum(1 << cluster for cluster in allowed_clusters.tolist())
    if cluster_count < 2:  # An attractor needs a cluster outside it.
        return unpack_masks([], cluster_count)
    search = _BranchAndBound(labels, cluster_count, transitions, eps0, eps1)
    return unpack_masks(search.run(allowed), cluster_count)


def may_have_attractors(label_rows: Ints, transitions: Transitions, eps0: Fraction) -> Bools:
    """Return False for each row of `label_rows` that certainly has no attractor.

    This rules out most shuffles without a search. A cluster of an attractor must send nearly all its
    transitions to at most as many clusters as a candidate may have, and the same must hold for all of those.
    """
    width = int(label_rows.max(initial=-1)) + 2  # One index per cluster, and one for NONE.
    if not 2 < width <= _MAX_SCREENING_WIDTH:
        return np.ones(len(label_rows), np.bool_)
    indices = label_rows % width  # NONE becomes the last index.
    row_offsets = (np.arange(len(indices))[:, None] * width + indices[:, transitions.parent]) * width
    cells = (row_offsets + indices[:, transitions.child]).ravel()
    # Transition counts, indexed by row of `label_rows`, source cluster and target cluster.
    counts = np.bincount(cells, minlength=len(indices) * width**2).reshape(-1, width, width)[:, :-1]
    totals, max_size = counts.sum(axis=2), compute_max_candidate_size(width - 1)
    required = totals * (1 - float(eps0)) - 1e-9  # Exact ties pass, and the search decides them.
    allowed = np.ones(totals.shape, np.bool_)
    # Remove the clusters that retain too few transitions even in their best candidate, until none changes.
    while True:
        retained = np.sort(counts[:, :, :-1] * allowed[:, None], axis=2)[:, :, -max_size:].sum(axis=2)
        still_allowed = allowed & (retained > required)
        if np.array_equal(still_allowed, allowed):
            return np.asarray(allowed.any(axis=1))
        allowed = still_allowed


class _BranchAndBound:
    """The state of one search: transition counts as bit masks, the attractors so far, and the work done."""

    def __init__(
        self, labels: Ints, cluster_count: int, transitions: Transitions, eps0: Fraction, eps1: Fraction
    ) -> None:
        # The last row and column stand for answers without a cluster.
        width = self._width = cluster_count + 1
        indices = labels % width
        cells = indices[transitions.parent] * width + indices[transitions.child]
        counts = np.bincount(cells, minlength=width * width).reshape(width, width)
        # A cluster with no outgoing transition gets one to itself, so that no row is zero.
        sinks = np.flatnonzero(~counts.any(axis=1))
        counts[sinks, sinks] = 1
        self._counts, self._eps1 = counts, eps1
        self._max_size = compute_max_candidate_size(cluster_count)
        self._cluster_sizes: list[int] = np.bincount(indices).tolist()
        numerator, denominator = eps0.as_integer_ratio()
        # For each cluster, the largest number of exits that is still below eps0.
        self._max_exits = [
            (total * numerator - 1) // denominator for total in counts[:-1].sum(axis=1).tolist()
        ]
        # Each cluster's row of counts is stored in unary, as lanes of `width` bits. Lane j marks the clusters
        # to which it has more than j transitions, so one AND and one bit count give its transitions into a
        # set. Counts are capped at one more than the largest allowed number of exits.
        lane_count = max(self._max_exits) + 1
        self._rows = pack_masks(
            (counts[:-1, None] > np.arange(lane_count)[:, None]).reshape(cluster_count, -1)
        )
        # Multiplying a set's mask by this copies it into every lane.
        self._lane_multiplier = sum(1 << width * lane for lane in range(lane_count))
        self._attractors: list[int] = []
        # For each cluster, a bit mask of the entries of `_attractors` that contain it.
        self._attractors_by_cluster = [0] * cluster_count
        self._step_count = 0

    def run(self, allowed: int) -> list[int]:
        """Return the bit masks of all attractors that are subsets of `allowed`.

        An exit is a transition from a member to a cluster outside the set. A member's slack is how many more
        exits it may have, beyond those to clusters that are no longer allowed.
        """
        rows = self._rows
        max_exits = self._max_exits
        lane_multiplier = self._lane_multiplier
        max_size = self._max_size
        stack: list[tuple[tuple[int, ...], int, int]] = [((), 0, self._prune_allowed(allowed, 0))]
        while stack:
            members, included, allowed = stack.pop()  # `members` lists the clusters in `included`.
            self._record_work(1 + len(members) // 8)
            undecided = allowed & ~included
            disallowed, outside = ~(allowed * lane_multiplier), ~(included * lane_multiplier)
            # `violating_row` belongs to the member with the least slack among those with too many exits.
            targets, total_slack, min_slack, violating_row = 0, 0, 0, 0
            for cluster in members:
                row = rows[cluster]
                slack = max_exits[cluster] - (row & disallowed).bit_count()
                if (row & outside).bit_count() > max_exits[cluster] and (
                    not violating_row or slack < min_slack
                ):
                    min_slack, violating_row = slack, row
                targets |= row
                total_slack += slack
            # Each target that is not included uses at least one unit of slack.
            if len(members) + max(0, (targets & undecided).bit_count() - total_slack) > max_size:
                continue
            # Choose the cluster to branch on: a target of the violating member if there is one, or else a
            # neighbour of the set, or any allowed cluster if the set is empty.
            if violating_row:
                choices = violating_row & undecided * lane_multiplier
            elif members:
                choices = self._visit_retained_set(members, included, allowed)
            else:
                choices = undecided
            if choices and len(members) < max_size:
                # The highest lane has the targets with the most transitions.
                cluster = (choices.bit_length() - 1) % self._width
                stack.append(((*members, cluster), included | 1 << cluster, allowed))
                if remaining := self._prune_allowed(allowed & ~(1 << cluster), included):
                    stack.append((members, included, remaining))
        return self._attractors

    def _prune_allowed(self, allowed: int, included: int) -> int:
        """Return the largest subset of `allowed` in which no cluster has more than its `_max_exits` exits.

        Return 0 if that subset lacks a cluster of `included`.
        """
        previous = None
        while allowed != previous:
            previous = unchecked = allowed
            disallowed = ~(allowed * self._lane_multiplier)
            self._step_count += unchecked.bit_count() // 16
            while unchecked:
                cluster = unchecked.bit_length() - 1
                unchecked ^= 1 << cluster
                if (self._rows[cluster] & disallowed).bit_count() > self._max_exits[cluster]:
                    if included >> cluster & 1:
                        return 0
                    allowed ^= 1 << cluster
        return allowed

    def _visit_retained_set(self, members: tuple[int, ...], included: int, allowed: int) -> int:
        """Record the set `included` if it is an attractor, or return the neighbours that may make it one.

        The set satisfies the retention condition, and `members` lists its clusters. The result is a bit mask
        within `allowed`, and is 0 if no superset needs to be searched.
        """
        if self._contains_attractor(included):
            return 0
        answer_count = sum(self._cluster_sizes[cluster] for cluster in members)
        if answer_count >= MIN_ANSWERS and self._basin_checker.has_basin(included, included):
            for cluster in members:
                self._attractors_by_cluster[cluster] |= 1 << len(self._attractors)
            self._attractors.append(included)
            return 0
        if len(members) >= self._max_size:
            return 0
        neighbours = 0
        for cluster in members:
            neighbours |= self._neighbours[cluster]
        neighbours &= allowed & ~included
        # No subset of `allowed` is reached with a higher probability than `allowed` itself.
        return neighbours if neighbours and self._basin_checker.has_basin(included, allowed) else 0

    def _contains_attractor(self, included: int) -> bool:
        """Return whether the cluster mask `included` is a superset of any attractor recorded so far."""
        self._record_work(len(self._attractors) // 4096)
        not_contained = 0  # A bit mask of the attractors that have a cluster outside `included`.
        for cluster, attractors in enumerate(self._attractors_by_cluster):
            if not included >> cluster & 1:
                not_contained |= attractors
        return not_contained.bit_count() < len(self._attractors)

    def _record_work(self, step_count: int) -> None:
        """Add `step_count` to the work done. Callers scale it so that all steps take about equally long."""
        self._step_count += step_count
        if self._step_count > MAX_STEPS:
            raise SearchLimitError(f"The attractor search exceeded its limit of {MAX_STEPS:,} steps.")

    @cached_property
    def _neighbours(self) -> list[int]:
        """For each cluster, a bit mask of the clusters that have a transition to or from it."""
        return pack_masks(self._counts + self._counts.T > 0)

    @cached_property
    def _basin_checker(self) -> BasinChecker:
        return BasinChecker(self._counts, self._eps1, self._record_work)
