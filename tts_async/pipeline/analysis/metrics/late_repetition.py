"""The terms of `repeat` for the states that only the longer trajectories of an experiment reach."""

from typing import NamedTuple

import numpy as np

from tts_async.pipeline.analysis.group import CORRECT, NONE, Bools, Floats, Group, Ints
from tts_async.pipeline.analysis.metrics.counting import count_equal, count_equal_pairs


class LateAgreement(NamedTuple):
    """Sums over the late states. Each array is a pair: for any final answer, and for a correct one."""

    state_count: float
    within: Floats
    between: Floats  # NaN if there is no other trajectory to compare with.
    independent: Floats
    missing_share: float  # The sum of each late state's share of pairs that lack a final answer.


class StatePositions(NamedTuple):
    """Arrays with one entry per state of a group."""

    trajectory: Ints  # The index of its trajectory.
    position: Ints  # Its number in that trajectory, from 1.


def locate_states(group: Group) -> StatePositions:
    state_counts = np.array([span.state_count for span in group.trajectories])
    trajectory = np.repeat(np.arange(len(state_counts)), state_counts)
    first_states = state_counts.cumsum() - state_counts
    return StatePositions(trajectory, position=np.arange(len(trajectory)) - first_states[trajectory] + 1)


def sum_late_agreement(group: Group, control: Group | None, states: StatePositions) -> LateAgreement | None:
    """Return the sums over the states after `group.common_state_count`, or None if there are none.

    The window of the state at position t is its trajectory's states after t / 2 and before t. `within` is the
    agreement of that window with the state, and `independent` is its agreement with `control`, or else with
    the other seeds' first states. Without memory, both have the same expectation given the earlier states, so
    their difference has mean 0 even if a trajectory's length depends on its answers.
    """
    if group.common_state_count is None:
        return None
    state_indices = np.arange(len(states.position))
    window_starts = state_indices + 1 - (states.position + 1) // 2
    is_finished = np.array([span.finished for span in group.trajectories])[states.trajectory]
    is_late = is_finished & (states.position > group.common_state_count) & (window_starts < state_indices)
    if not is_late.any():
        return None

    # These arrays have one entry per answer that has a final answer.
    has_final = group.answers.final > NONE
    state, final = np.repeat(state_indices, group.state_sizes)[has_final], group.answers.final[has_final]
    trajectory, position = states.trajectory[state], states.position[state]
    # Multiplying by a row of this gives the pair of values that `LateAgreement` uses.
    any_and_correct = np.column_stack([np.ones(len(final)), group.answers.verdict[has_final] == CORRECT])
    if control:
        samples = control.answers.final[control.answers.final > NONE]
        independent = count_equal(samples, queries=final) / len(samples)
    else:
        independent = _compute_frequency_in_others(final, trajectory, position == 1)
    between = _compute_frequency_in_others(final, trajectory, 2 * position > group.common_state_count)

    # Select the answers of the late states, each with the range of the answers in its window.
    offsets = state.searchsorted(np.arange(len(state_indices) + 1))
    start, stop = offsets[window_starts[state]], offsets[state]
    rows = np.flatnonzero(is_late[state] & (start < stop) & ~np.isnan(independent))
    start, stop = start[rows], stop[rows]
    answer_weight = 1 / np.diff(offsets)[state[rows]]  # Each state has a total weight of 1.
    pair_weight = answer_weight / (stop - start)

    def sum_windows(frequency: Floats) -> Floats:
        """Return the weighted sum, over the late answers, of the mean `frequency` in their windows."""
        values = np.nan_to_num(frequency)[:, None] * any_and_correct
        totals = np.cumulative_sum(values, axis=0, include_initial=True)
        return np.asarray(pair_weight @ (totals[stop] - totals[start]))

    known_pair_counts = _count_window_pairs(offsets, window_starts)[is_late]
    all_pair_counts = _count_window_pairs(group.state_offsets, window_starts)[is_late]
    return LateAgreement(
        state_count=float(answer_weight.sum()),
        within=(pair_weight * _count_in_ranges(final, final[rows], start, stop)) @ any_and_correct[rows],
        between=np.full(2, np.nan) if np.isnan(between[rows]).any() else sum_windows(between),
        independent=sum_windows(independent),
        missing_share=float((1 - known_pair_counts / all_pair_counts).sum()),
    )


def _count_window_pairs(offsets: Ints, window_starts: Ints) -> Ints:
    """Return, for each state, its number of answers times the number in its window.

    `offsets` has the index of each state's first answer, followed by the total. A window extends from its
    state in `window_starts` to just before the state itself.
    """
    return np.diff(offsets) * (offsets[:-1] - offsets[window_starts])


def _count_in_ranges(values: Ints, queries: Ints, starts: Ints, stops: Ints) -> Ints:
    """Return, for each i, how often `queries[i]` occurs in `values[starts[i] : stops[i]]`."""
    # Sorting by value and then by index makes each query a contiguous range.
    keys = np.sort(values.astype(np.int64) * len(values) + np.arange(len(values)))
    query_keys = queries.astype(np.int64) * len(values)
    return keys.searchsorted(query_keys + stops) - keys.searchsorted(query_keys + starts)


def _compute_frequency_in_others(final: Ints, trajectory: Ints, mask: Bools) -> Floats:
    """Return the frequency of each `final` among the other trajectories' answers in `mask`, or NaN."""
    own_match_counts = count_equal_pairs((trajectory[mask], final[mask]), queries=(trajectory, final))
    match_counts = count_equal(final[mask], queries=final) - own_match_counts
    totals = mask.sum() - count_equal(trajectory[mask], queries=trajectory)
    return np.asarray(match_counts / np.where(totals, totals, np.nan))
