"""The paths of a group's trajectories through its attractors."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tts_async.config.analysis import AnalysisSettings
from tts_async.pipeline.analysis.group import (
    CORRECT,
    EARLY_STATES,
    INCORRECT,
    NONE,
    PENDING,
    Bools,
    Floats,
    Group,
    Ints,
    Transitions,
    is_mostly_incorrect,
)
from tts_async.pipeline.analysis.search.attractors import (
    compute_escape_rates,
    compute_membership,
    search_attractors,
    select_rule,
)
from tts_async.pipeline.analysis.search.candidates import SearchLimitError, to_exact_fraction
from tts_async.pipeline.analysis.search.per_cluster import may_have_attractors

# A search that exceeds its work limit is repeated on this many of the largest clusters.
FALLBACK_CLUSTER_COUNT = 16


class SearchOutcome(NamedTuple):
    attractors: Bools  # One row per attractor and one column per cluster.
    is_complete: bool  # If not, it misses the attractors that contain a small cluster.


def _select_transitions(transitions: Transitions, rows: slice) -> Transitions:
    """Return the `transitions` within `rows`, which has whole trajectories, renumbered from its first row."""
    start, stop = transitions.child.searchsorted([rows.start, rows.stop])
    return Transitions(
        transitions.parent[start:stop] - rows.start, transitions.child[start:stop] - rows.start
    )


class StateGraph:
    """A group's states and parent links, which can be searched with any assignment of cluster labels.

    A group that is too large for one search is split into `block_count` blocks of seeds, which share no
    clusters.
    """

    def __init__(self, group: Group, settings: AnalysisSettings, block_count: int = 1) -> None:
        self.group = group
        self._rule, self._eps0 = select_rule(group.population_size, group.parent_count, settings.eps0)
        self._eps1 = to_exact_fraction(settings.eps1)
        self._state_sizes = group.state_sizes
        self._state_indices = np.repeat(np.arange(len(self._state_sizes)), self._state_sizes)
        self._finished_states = [span.states for span in group.trajectories if span.finished]

        # The block of each trajectory, and the rows and transitions of each block.
        seed_count = len(group.trajectories)
        self.block_indices = [index * block_count // seed_count for index in range(seed_count)]
        first_spans = [group.trajectories[self.block_indices.index(block)] for block in range(block_count)]
        row_offsets = [*(span.rows.start for span in first_spans), group.size]
        self.blocks = [slice(start, stop) for start, stop in pairwise(row_offsets)]
        self._block_transitions = [_select_transitions(group.transitions, rows) for rows in self.blocks]

    def search_whole_group(self, labels: Ints) -> Bools:
        """Return all attractors of the group as one block, or raise `SearchLimitError`."""
        return search_attractors(labels, self.group.transitions, self._rule, self._eps0, self._eps1)

    def search_blocks(self, labels: Ints) -> SearchOutcome:
        """Return the attractors of all blocks, given each answer's cluster in `labels`."""
        if len(self.blocks) == 1:
            return self._search_with_fallback(labels, self._block_transitions[0])
        cluster_count = labels.max() + 1
        matrices, is_complete = [], True
        for rows, transitions in zip(self.blocks, self._block_transitions, strict=True):
            # Renumber the block's clusters from 0, and afterwards pad its matrix back to all clusters.
            has_label = labels[rows] != NONE
            offset = int(labels[rows][has_label].min()) if has_label.any() else 0
            block = self._search_with_fallback(np.where(has_label, labels[rows] - offset, NONE), transitions)
            later_count = cluster_count - offset - block.attractors.shape[1]
            matrices.append(np.pad(block.attractors, ((0, 0), (offset, later_count))))
            is_complete &= block.is_complete
        return SearchOutcome(np.concatenate(matrices), is_complete)

    def _search_with_fallback(self, labels: Ints, transitions: Transitions) -> SearchOutcome:
        """Search all clusters in `labels`, or only the largest ones if that exceeds the work limit."""
        search = partial(search_attractors, labels, transitions, self._rule, self._eps0, self._eps1)
        try:
            return SearchOutcome(search(), is_complete=True)
        except SearchLimitError:
            cluster_sizes = np.bincount(labels[labels != NONE])
            largest = np.argsort(-cluster_sizes, kind="stable")[:FALLBACK_CLUSTER_COUNT]
            return SearchOutcome(search(allowed_clusters=largest), is_complete=False)

    def compute_occupancy(self, attractors: Bools, labels: Ints) -> Floats:
        """Return how many answers of each state (column) are in each attractor (row).

        An entry is 0 if that is less than half of the state, so a nonzero entry means that the state is in
        the attractor.
        """
        state_count = len(self._state_sizes)
        # Count the answers by cluster and state. Adding 1 puts NONE in a first row, which is then dropped.
        cells = (labels + 1) * state_count + self._state_indices
        counts = np.bincount(cells, minlength=(attractors.shape[1] + 1) * state_count)
        occupancy: Floats = attractors.astype(np.float64) @ counts.reshape(-1, state_count)[1:]
        return occupancy * (2 * occupancy >= self._state_sizes)

    def find_entries(self, occupancy: Floats) -> list[int | None]:
        """Return the 0-based index of each trajectory's first state in an attractor, or None."""
        in_attractor = np.asarray(occupancy.any(axis=0))
        masks = (in_attractor[span.states] for span in self.group.trajectories)
        return [int(mask.argmax()) if mask.any() else None for mask in masks]

    def count_shuffled_hits(self, labels: Ints, shuffle_count: int, rng: np.random.Generator) -> float:
        """Return the mean of `count_hits` over `shuffle_count` permutations of each block's labels."""
        shuffles = np.array(
            [
                np.concatenate([rng.permutation(labels[rows]) for rows in self.blocks])
                for _ in range(shuffle_count)
            ]
        )
        if self._rule == "per_cluster":  # Skip the shuffles that certainly have no hits.
            shuffles = shuffles[may_have_attractors(shuffles, self.group.transitions, self._eps0)]
        return sum(map(self.count_hits, shuffles)) / shuffle_count

    def count_hits(self, labels: Ints) -> int:
        """Count the finished trajectories that have an early state in an attractor of `labels`."""
        attractors = self.search_blocks(labels).attractors
        if not len(attractors):
            return 0
        occupancy = self.compute_occupancy(attractors, labels).max(axis=0).tolist()
        return sum(any(occupancy[states][:EARLY_STATES]) for states in self._finished_states)


def is_early_hit(entry: int | None) -> bool:
    """Return whether `entry`, the index of a trajectory's first state in an attractor, counts as a hit."""
    return entry is not None and entry < EARLY_STATES


@dataclass(frozen=True)
class Dynamics:
    """A group's attractors, and the positions of its trajectories and answers relative to them."""

    # One entry per attractor, in tie-breaking order.
    attractors: Bools
    answer_counts: Ints
    escape_rates: Floats
    verdicts: Ints  # CORRECT if the attractor contains a correct answer, otherwise INCORRECT or NONE.
    # One entry per trajectory.
    entries: list[int | None]  # The index of its first state in an attractor.
    final_attractors: list[int | None]  # The index of the attractor that contains its last state.
    # One entry per answer. These are the columns of the same names in the `labels` table.
    in_attractor: Bools
    escaped: Bools
    switched: Bools


def trace_dynamics(graph: StateGraph, labels: Ints, attractors: Bools) -> Dynamics:
    """Locate the trajectories and answers of `graph` in `attractors`. `labels` has each answer's cluster."""
    group = graph.group
    escape_rates = compute_escape_rates(attractors, labels, group.transitions)
    membership = compute_membership(attractors, labels)
    # Sort by escape rate, then size, then answer indices. Labels are numbered in order of first appearance,
    # so the attractor with the lower label has the lower answer indices.
    order = np.lexsort((*~attractors.T[::-1], membership.sum(axis=1), escape_rates))
    attractors, membership = attractors[order], membership[order]
    occupancy = graph.compute_occupancy(attractors, labels)
    final_occupancies = (occupancy[:, span.states.stop - 1] * span.finished for span in group.trajectories)
    movements = _classify_movements(group, labels, attractors)
    return Dynamics(
        attractors=attractors,
        answer_counts=membership.sum(axis=1),
        escape_rates=escape_rates[order],
        verdicts=_grade_attractors(membership, group.answers.verdict),
        entries=graph.find_entries(occupancy),
        final_attractors=[int(counts.argmax()) if counts.any() else None for counts in final_occupancies],
        in_attractor=movements.in_attractor,
        escaped=movements.escaped,
        switched=movements.switched,
    )


def _grade_attractors(membership: Bools, verdicts: Ints) -> Ints:
    """Return the verdict of each attractor, given which answers it contains and their `verdicts`."""
    has_correct = membership[:, verdicts == CORRECT].any(axis=1)
    has_pending = membership[:, verdicts == PENDING].any(axis=1)
    incorrect_counts = membership[:, verdicts == INCORRECT].sum(axis=1)
    is_incorrect = is_mostly_incorrect(incorrect_counts, membership.sum(axis=1)) & ~has_pending
    return np.where(has_correct, CORRECT, np.where(is_incorrect, INCORRECT, NONE))


class _Movements(NamedTuple):
    """Masks over the answers of a group."""

    in_attractor: Bools
    escaped: Bools  # It has a parent in an attractor, but shares an attractor with no parent.
    switched: Bools  # It has parents in an attractor, and other models wrote all of those.


def _classify_movements(group: Group, labels: Ints, attractors: Bools) -> _Movements:
    """Return how each answer of `group`, whose cluster is in `labels`, relates to `attractors`."""
    # Whether two clusters are in a common attractor. The extra row and column are for NONE.
    share_attractor = np.zeros((attractors.shape[1] + 1,) * 2, np.bool_)
    share_attractor[:-1, :-1] = attractors.T.astype(np.float32) @ attractors > 0
    in_attractor = share_attractor[labels, labels]
    # Only the transitions from an attractor matter.
    starts_inside = in_attractor[group.transitions.parent]
    parent, child = group.transitions.parent[starts_inside], group.transitions.child[starts_inside]
    drawn = group.answers.drawn
    stays_inside = share_attractor[labels[parent], labels[child]]
    may_be_same_model = (drawn[parent] == drawn[child]) | (drawn[parent] == NONE) | (drawn[child] == NONE)

    def make_mask(rows: Ints) -> Bools:
        return np.bincount(rows, minlength=group.size) > 0

    has_parent_inside = make_mask(child)
    return _Movements(
        in_attractor,
        escaped=has_parent_inside & ~make_mask(child[stays_inside]),
        switched=has_parent_inside & ~make_mask(child[may_be_same_model]),
    )
