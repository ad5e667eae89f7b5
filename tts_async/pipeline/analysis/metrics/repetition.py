"""Metrics that detect stuck trajectories from final answers alone, without clusters or thresholds."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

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
    TrajectorySpan,
)
from tts_async.pipeline.analysis.metrics.counting import find_most_common
from tts_async.pipeline.analysis.metrics.late_repetition import (
    LateAgreement,
    StatePositions,
    locate_states,
    sum_late_agreement,
)
from tts_async.pipeline.analysis.metrics.metric import GroupData, MissingData, Tally, make_tally, metric


class _Agreement(NamedTuple):
    """Probabilities that two answers agree. Each is a pair: on any final answer, and on a correct one."""

    within: Floats  # W: the answers are from different states in the second half of one trajectory.
    between: Floats | None  # B: they are from the second halves of two trajectories.
    independent: Floats  # I: they are independent samples.
    weight: float  # The number of trajectories, plus the weight of their late states.
    # The smallest and largest change in `weight` × (W − I) if the answers without a final answer had one.
    missing_range: tuple[float, float]


class _PairCounts(NamedTuple):
    """Numbers of ordered pairs of answers."""

    agreeing: Floats  # Those with the same final answer, and those of them that are correct.
    total: float

    def subtract(self, other: _PairCounts) -> _PairCounts:
        return _PairCounts(self.agreeing - other.agreeing, self.total - other.total)

    @property
    def agreement(self) -> Floats | None:
        """The two probabilities of agreeing, or None if there are no pairs."""
        return self.agreeing / self.total if self.total else None


class _Baseline(NamedTuple):
    """The agreement of independent samples."""

    agreement: Floats
    known_share: float  # The share of their pairs in which both have a final answer.
    control: Group | None  # The source of the samples, or None if they are the group's own first states.


@lru_cache(1)
def _compute_agreement(data: GroupData) -> _Agreement | None:
    """Return the group's agreement probabilities, or None if its data cannot give both W and I."""
    group = data.group
    # The late answers of a tree may be only those that survived selection, which are more alike.
    if group.is_tree or not (group.sequential and group.terminated and group.graded and group.size):
        return None
    positions = locate_states(group)
    if not (baseline := _find_baseline(data, positions)):
        return None
    common = _compute_common_agreement(group, positions, baseline)
    return _add_late_states(common, sum_late_agreement(group, baseline.control, positions), group)


def _find_baseline(data: GroupData, positions: StatePositions) -> _Baseline | None:
    """Return the agreement within the group's control, or else within its first states, or else None."""
    group, control = data.group, data.control
    sources: list[tuple[Group, Bools]] = [(group, np.repeat(positions.position == 1, group.state_sizes))]
    # Short replies arrive first, so the samples of a control that is still running are biased.
    if control and control.graded and control.terminated:
        sources.insert(0, (control, np.ones(control.size, np.bool_)))
    for source, is_sample in sources:
        rows = np.flatnonzero(is_sample & (source.answers.final > NONE))
        # A part for each row contains only that row's pair with itself.
        self_pairs, all_pairs = _count_pairs(source, rows, np.arange(len(rows)), np.zeros_like(rows))
        pairs = all_pairs.subtract(self_pairs)
        if (agreement := pairs.agreement) is not None:
            sample_count = int(is_sample.sum())
            known_share = pairs.total / (sample_count * (sample_count - 1))
            return _Baseline(agreement, known_share, None if source is group else source)
    return None


def _compute_common_agreement(group: Group, positions: StatePositions, baseline: _Baseline) -> _Agreement:
    """Return the agreement in the second half of the states that all trajectories of the experiment reach.

    Its weight is 0 if no finished trajectory has final answers in two of those states.
    """
    state_counts = np.array([span.state_count * span.finished for span in group.trajectories])
    length = np.minimum(state_counts, group.common_state_count or state_counts)[positions.trajectory]
    in_second_half = (2 * positions.position > length) & (positions.position <= length)
    state = np.repeat(np.arange(len(length)), group.state_sizes)
    rows = np.flatnonzero(in_second_half[state] & (group.answers.final > NONE))
    same_state, same_trajectory, all_pairs = _count_pairs(
        group, rows, state[rows], positions.trajectory[state[rows]], np.zeros_like(rows)
    )
    within_pairs = same_trajectory.subtract(same_state)
    if (within := within_pairs.agreement) is None:
        return _Agreement(np.zeros(2), np.zeros(2), np.zeros(2), weight=0, missing_range=(0, 0))

    # Count the pairs again, including those that lack a final answer. Each of those could agree or not.
    state_sizes = group.state_sizes * in_second_half
    trajectory_sizes = np.bincount(positions.trajectory, state_sizes)
    pair_count = trajectory_sizes @ trajectory_sizes - state_sizes @ state_sizes
    within_missing, independent_missing = 1 - within_pairs.total / pair_count, 1 - baseline.known_share
    # The change in W − I if none of those pairs agreed.
    change = independent_missing * baseline.agreement[0] - within_missing * within[0]
    seed_count = len(group.trajectories)
    return _Agreement(
        within=within,
        between=all_pairs.subtract(same_trajectory).agreement,
        independent=baseline.agreement,
        weight=seed_count,
        missing_range=(seed_count * (change - independent_missing), seed_count * (change + within_missing)),
    )


def _add_late_states(common: _Agreement, late: LateAgreement | None, group: Group) -> _Agreement | None:
    """Return the weighted mean of `common` and `late`, or None if neither has any weight.

    A late state weighs as much as a state in the second half of the common states of `group`.
    """
    if not (late and late.state_count and group.common_state_count):
        return common if common.weight else None
    state_weight = 1 / ((group.common_state_count + 1) // 2)
    weight = common.weight + state_weight * late.state_count

    def compute_mean(common_mean: Floats, late_sum: Floats) -> Floats:
        return (common.weight * common_mean + state_weight * late_sum) / weight

    between = None
    if common.between is not None and not np.isnan(late.between).any():
        between = compute_mean(common.between, late.between)
    lowest, highest = common.missing_range
    margin = state_weight * late.missing_share
    return _Agreement(
        within=compute_mean(common.within, late.within),
        between=between,
        independent=compute_mean(common.independent, late.independent),
        weight=weight,
        missing_range=(lowest - margin, highest + margin),
    )


def _count_pairs(group: Group, rows: Ints, *partitions: Ints) -> list[_PairCounts]:
    """Count, for each of `partitions`, the ordered pairs of `rows` that are in one part, with self-pairs.

    A partition has the id of a part for each of `rows`, which index the answers of `group`.
    """
    distinct_finals, answer_ids = np.unique(group.answers.final[rows], return_inverse=True)
    is_correct = group.answers.verdict[rows] == CORRECT

    def count_equal_ids(ids: Ints) -> float:
        histogram = np.bincount(ids)
        return float(histogram @ histogram)

    counts = []
    for part_ids in partitions:
        part_and_answer_ids = part_ids * len(distinct_finals) + answer_ids
        agreeing = [count_equal_ids(part_and_answer_ids), count_equal_ids(part_and_answer_ids[is_correct])]
        counts.append(_PairCounts(np.array(agreeing), total=count_equal_ids(part_ids)))
    return counts


def _tally_excess(agreement: _Agreement, excess: float) -> Tally:
    """Tally `excess` relative to 1 − I, the largest possible increase over independent samples."""
    return make_tally(agreement.weight * excess, agreement.weight * (1 - agreement.independent[0]))


@metric("Repeat", "repetition", kind="excess", paired=True)
def repeat(data: GroupData) -> Tally | None:
    """How much more two late answers of one trajectory agree (W) than two independent samples do (I).

    It is Σ(W − I) / Σ(1 − I). At 0, answers vary as much as independent samples; at 1, they never change.
    """
    if not (agreement := _compute_agreement(data)):
        return None
    tally = _tally_excess(agreement, agreement.within[0] - agreement.independent[0])
    return tally._replace(missing=MissingData(0, *agreement.missing_range))


@metric("Repeat: incorrect part", "repetition", kind="excess", paired=True)
def repeat_wrong(data: GroupData) -> Tally | None:
    """The part of `repeat` that comes from incorrect answers."""
    total, correct = repeat.compute_tally(data), repeat_right.compute_tally(data)
    return total and correct and Tally(total.numerator - correct.numerator, total.denominator)


@metric("Repeat: correct part", "repetition", kind="excess", paired=True)
def repeat_right(data: GroupData) -> Tally | None:
    """The part of `repeat` that comes from correct answers."""
    agreement = _compute_agreement(data) if (data.group.answers.verdict >= INCORRECT).any() else None
    return agreement and _tally_excess(agreement, agreement.within[1] - agreement.independent[1])


@metric("Specific to one seed", "repetition", kind="excess")
def repeat_one_seed(data: GroupData) -> Tally | None:
    """The part of `repeat` that is not due to an answer on which all seeds agree: Σ(W − B) / Σ(1 − I)."""
    agreement = _compute_agreement(data)
    if not agreement or agreement.between is None:
        return None
    return _tally_excess(agreement, agreement.within[0] - agreement.between[0])


@lru_cache(1)
def find_stalled_answers(data: GroupData) -> list[int | None]:
    """Return each trajectory's constant final answer from state 4 on: NONE if it changes, None if unknown."""
    group, answers = data.group, data.group.answers
    if group.stops_on_agreement or not (group.sequential and group.terminated):
        return [None] * len(group.trajectories)
    finals = np.where(answers.is_output | (answers.final == PENDING), answers.final, NONE).tolist()
    return [
        _find_stalled_answer(group, span, finals) if span.finished else None for span in group.trajectories
    ]


def _find_stalled_answer(group: Group, trajectory: TrajectorySpan, finals: list[int]) -> int | None:
    """Return the entry of `find_stalled_answers` for the finished `trajectory`.

    `finals` has the final answer of each row of `group`, with NONE for rows that are not outputs. The result
    is None if a final answer is pending, or fewer than two states from state 4 on have one.
    """
    offsets = group.get_state_offsets(trajectory).tolist()
    # A trajectory that ended early keeps its output through the states that it skipped.
    last_state_size = offsets[-1] - offsets[-2]
    skipped_states = (trajectory.max_attempts - trajectory.answer_count) // last_state_size
    if trajectory.state_count + skipped_states <= EARLY_STATES:
        return None
    offsets = offsets[min(EARLY_STATES, trajectory.state_count) - 1 :]
    outputs = finals[offsets[0] : offsets[-1]]
    if PENDING in outputs:
        return None
    state_count = len(offsets) - 1
    if len(outputs) > state_count:  # A population: reduce each state to its most common final answer.
        outputs = [find_most_common(finals[start:stop]) for start, stop in pairwise(offsets)]
    outputs = [final for final in outputs if final != NONE]
    if not outputs or len(outputs) + skipped_states < 2:
        return None
    return outputs[0] if len(set(outputs)) == 1 else NONE


@metric("Stalled", "repetition", paired=True)
def stalled(data: GroupData) -> Tally | None:
    """The proportion of trajectories with one final answer from state 4 to the end. It has no control."""
    known = [final for final in find_stalled_answers(data) if final is not None]
    return make_tally(sum(final != NONE for final in known), len(known)) if known else None


class _Escapes(NamedTuple):
    """Masks over the answers whose parents all have one final answer, which a model has just repeated."""

    escaped: Bools  # The answer has a different final answer.
    switched: Bools  # Its model is not the one that repeated.


@lru_cache(1)
def _find_escapes(data: GroupData) -> _Escapes | None:
    """Return the group's `_Escapes`, or None unless it has ended, is graded and has several models."""
    group, edges = data.group, data.group.transitions
    final, drawn = group.answers.final, group.answers.drawn
    if not (edges.child.size and group.terminated and group.graded):
        return None
    if drawn.min() == NONE or drawn.min() == drawn.max():  # A model is unknown, or there is only one.
        return None
    children, first_edges = np.unique(edges.child, return_index=True)
    parent_final, same_model = final[edges.parent], drawn[edges.parent] == drawn[edges.child]
    # An answer is a repeat if it has the same model and the same final answer as one of its parents.
    is_repeat = np.zeros(group.size, np.bool_)
    is_repeat[edges.child[same_model & (parent_final == final[edges.child]) & (parent_final > NONE)]] = True
    # `reduceat` aggregates over each child's parents. They all agree if their minimum equals their maximum.
    shared_final = np.minimum.reduceat(parent_final, first_edges)
    eligible = (shared_final == np.maximum.reduceat(parent_final, first_edges)) & (final[children] > NONE)
    eligible &= np.logical_or.reduceat(is_repeat[edges.parent], first_edges)
    switched = ~np.logical_or.reduceat(is_repeat[edges.parent] & same_model, first_edges)
    return _Escapes((final[children] != shared_final)[eligible], switched[eligible])


@metric("After a model switch", "escapes")
def escape_after_switch(data: GroupData) -> Tally | None:
    """The proportion of answers that change a final answer which another model has just repeated."""
    escapes = _find_escapes(data)
    return escapes and make_tally((escapes.escaped & escapes.switched).sum(), escapes.switched.sum())


@metric("Without a switch", "escapes")
def escape_without_switch(data: GroupData) -> Tally | None:
    """The proportion of answers that change a final answer which the same model has just repeated."""
    escapes = _find_escapes(data)
    return escapes and make_tally((escapes.escaped & ~escapes.switched).sum(), (~escapes.switched).sum())
