"""The answers of one group as NumPy arrays, ordered by seed, step and slot.

A tree is a sequence of states of one answer each, in the order of generation. Only its transitions branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Ints = NDArray[np.intp]
type Bools = NDArray[np.bool_]
type Floats = NDArray[np.float64]
type Vectors = NDArray[np.float32]

# A hit is early if it is within this many states. A trajectory can only count as stalled after them.
EARLY_STATES = 4
# Marks a value that does not exist, such as the cluster of an empty reply. As an index, it selects the last
# entry of an array, so lookup tables get one extra entry for it.
NONE = -1
# Marks a vector, final answer or verdict that has not been computed yet.
PENDING = -2
CORRECT, INCORRECT = 1, 0


@dataclass(frozen=True, slots=True)
class Transitions:
    """Parent-to-child edges between answers, as two arrays of row indices sorted by child."""

    parent: Ints
    child: Ints


@dataclass(frozen=True, slots=True)
class AnswerArrays:
    """Parallel arrays with one entry per answer. Strings are encoded as integers, with NONE for null."""

    step: Ints  # In a tree, the position in the order of generation, from 1.
    depth: Ints  # The stored step, which differs from `step` only in a tree.
    final: Ints  # The canonical final answer, NONE or PENDING.
    verdict: Ints  # CORRECT, INCORRECT, NONE or PENDING.
    score: Floats  # The `grade_score`, or NaN if there is none.
    is_score_unknown: Bools  # It has no score because of a grader error or timeout.
    randomized: Bools  # Whether its model was drawn independently of its parents.
    drawn: Ints  # The model that wrote the answer.
    is_primary: Bools  # Whether that is the first model of its model setting.
    member: Ints  # Its index among the models of its mix, or NONE without a mix.
    given_cluster: Ints
    vector: Ints  # A row index into the batch's vectors, NONE or PENDING.
    reseeded_vector: Ints  # The same for the next analysis seed.
    is_output: Bools  # Whether the method may return the answer as its state's output.
    usd: Floats  # The total over the calls that produced the answer.
    tokens: Floats

    def __getitem__(self, rows: slice | Ints) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})


@dataclass(frozen=True, slots=True)
class TrajectorySpan:
    """One trajectory's ranges within its group's answers and states, with its status and cost."""

    rows: slice
    states: slice
    finished: bool
    # One of its calls failed, so it cannot continue until the run is resumed.
    failed: bool
    # A trajectory that ended before this many attempts keeps its coverage and its output up to it.
    max_attempts: int
    # Totals over all its calls, or None if unknown.
    usd: float | None
    tokens: int | None

    @property
    def answer_count(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def state_count(self) -> int:
        return int(self.states.stop - self.states.start)


@dataclass(frozen=True)
class Group:
    """The trajectories (one per seed) of one experiment on one problem."""

    name: tuple[str, ...]
    sequential: bool
    # Its answers are independent samples of the model.
    independent: bool
    # The name of the group whose independent samples are its control.
    control_name: tuple[str, ...] | None
    # The number of states that all trajectories of the experiment reach. None if no trajectory ended early.
    common_state_count: int | None
    answers: AnswerArrays
    # The first row of each state, followed by the total number of rows.
    state_offsets: Ints
    transitions: Transitions
    trajectories: list[TrajectorySpan]
    stops_on_agreement: bool = False
    is_tree: bool = False
    is_scored: bool = False  # Its benchmark has a score that is not merely a verdict as 0 or 1.

    @property
    def size(self) -> int:
        """The number of answers."""
        return int(self.state_offsets[-1])

    @cached_property
    def finished(self) -> bool:
        return all(trajectory.finished for trajectory in self.trajectories)

    @cached_property
    def terminated(self) -> bool:
        """Whether every trajectory has either finished or failed."""
        return all(trajectory.finished or trajectory.failed for trajectory in self.trajectories)

    @property
    def exchangeable(self) -> bool:
        """Whether the answers of all seeds can be pooled as independent samples.

        False if a trajectory ended early, because the number of samples then depends on their values.
        """
        return self.independent and self.common_state_count is None

    @cached_property
    def state_sizes(self) -> Ints:
        return np.diff(self.state_offsets)

    @cached_property
    def max_state_count(self) -> int:
        return max(trajectory.state_count for trajectory in self.trajectories)

    @cached_property
    def population_size(self) -> int:
        """N: the largest number of answers in a state."""
        return int(self.state_sizes.max(initial=0))

    @cached_property
    def parent_count(self) -> int:
        """K: the largest number of parents of an answer."""
        return int(np.bincount(self.transitions.child).max(initial=0))

    @cached_property
    def graded(self) -> bool:
        """Whether no verdict is pending. Partial verdicts are biased, because exact matches come first."""
        return not (self.answers.verdict == PENDING).any()

    def get_state_offsets(self, trajectory: TrajectorySpan) -> Ints:
        """Return the first row of each state of `trajectory`, followed by the end of its last state."""
        return self.state_offsets[trajectory.states.start : trajectory.states.stop + 1]

    def select_trajectories(self, mask: Bools) -> Group:
        """Return the group with only the trajectories in `mask`."""
        spans = zip(self.trajectories, mask.tolist(), strict=True)
        group, _ = self.truncate_trajectories([span.state_count if keep else 0 for span, keep in spans])
        return replace(group, trajectories=list(compress(group.trajectories, mask)))

    def truncate_trajectories(self, state_counts: Sequence[int]) -> tuple[Group, Ints]:
        """Keep the first `state_counts[i]` states of trajectory i.

        Return the truncated group, and the indices of its answers in this group.
        """
        limits = list(zip(self.trajectories, state_counts, strict=True))
        if all(trajectory.state_count <= limit for trajectory, limit in limits):
            return self, np.arange(self.size)
        keep_row, trajectories, new_offsets = np.zeros(self.size, np.bool_), [], [0]
        for trajectory, limit in limits:
            old_offsets = self.get_state_offsets(trajectory)[: limit + 1]
            keep_row[old_offsets[0] : old_offsets[-1]] = True
            first_row, first_state = new_offsets[-1], len(new_offsets) - 1
            new_offsets += (old_offsets[1:] - old_offsets[0] + first_row).tolist()
            new_rows, new_states = slice(first_row, new_offsets[-1]), slice(first_state, len(new_offsets) - 1)
            trajectories.append(replace(trajectory, rows=new_rows, states=new_states))
        rows, new_row_indices = np.flatnonzero(keep_row), keep_row.cumsum() - 1
        parent, child = self.transitions.parent, self.transitions.child
        keep_edge = keep_row[child]
        truncated = replace(
            self,
            answers=self.answers[rows],
            state_offsets=np.array(new_offsets),
            transitions=Transitions(new_row_indices[parent[keep_edge]], new_row_indices[child[keep_edge]]),
            trajectories=trajectories,
        )
        return truncated, rows


def is_mostly_incorrect(incorrect_count: Ints, answer_count: Ints) -> Bools:
    """Return whether a set of answers with no correct one counts as unsolved, despite missing verdicts.

    If a single grader error made the set unknown, errors would remove unsolved sets but never solved ones,
    which would inflate coverage. So answers without a verdict are ignored while they are a minority.
    """
    return 2 * incorrect_count > answer_count
