"""Metrics of grades and prices: coverage, accuracy, retention and cost, by attempt and at the end."""

from functools import cache, cached_property, lru_cache
from itertools import permutations
from math import factorial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tts_async.pipeline.analysis.group import (
    CORRECT,
    INCORRECT,
    NONE,
    Bools,
    Floats,
    Group,
    Ints,
    is_mostly_incorrect,
)
from tts_async.pipeline.analysis.metrics.metric import (
    GroupData,
    MissingData,
    Tally,
    auxiliary,
    curve,
    make_tally,
    metric,
)

# majority@k is averaged over this many orderings of the samples, which is all of them for up to five samples.
_ORDERING_COUNT = 120


class MaskedValues(NamedTuple):
    """An array of values, and a mask of those that are known."""

    value: NDArray[Any]
    known: Bools


class VerdictCounts(NamedTuple):
    correct: Ints
    graded: Ints


class StateGrid(NamedTuple):
    """Arrays indexed by trajectory and by position within the trajectory."""

    state_index: Ints  # The state's index in the group. Past a trajectory's end, its last state.
    exists: Bools  # The trajectory finished and produced this state.
    included: Bools  # The state exists, or the trajectory ended early and keeps its output until here.
    last_attempt: Ints  # The number of attempts at the end of the state.


class Outcomes:
    """A graded group's outcomes as 2-D arrays, indexed by trajectory and by attempt or state."""

    def __init__(self, group: Group) -> None:
        self.group = group
        spans = group.trajectories
        # These are column vectors with one row per trajectory, so they broadcast over attempts and states.
        self.finished: Bools = np.array([[span.finished] for span in spans])
        self.answer_count: Ints = np.array([[span.answer_count] for span in spans], np.intp)
        self.max_attempts: Ints = np.array([[span.max_attempts] for span in spans], np.intp)
        self._first_row: Ints = np.array([[span.rows.start] for span in spans], np.intp)
        self._first_state: Ints = np.array([[span.states.start] for span in spans], np.intp)
        self._end_state: Ints = np.array([[span.states.stop] for span in spans], np.intp)

        attempt = np.arange(max(self.max_attempts.max(), self.answer_count.max()))
        # The row of each attempt in the group's answers. Past a trajectory's end, its last row.
        self.rows: Ints = self._first_row + np.minimum(attempt, self.answer_count - 1)
        self.exists: Bools = attempt < self.answer_count
        # A trajectory that ended early continues at no cost. One that failed is unknown from there on.
        self.included: Bools = self.exists | (self.finished & (attempt < self.max_attempts))
        # An index that selects each trajectory's last allowed attempt.
        self.last_attempt = np.arange(len(spans)), self.max_attempts[:, 0] - 1

    @cached_property
    def solved(self) -> MaskedValues:
        """By trajectory and attempt: whether any answer so far is correct."""
        verdict = self.group.answers.verdict[self.rows]
        solved = np.logical_or.accumulate((verdict == CORRECT) & self.exists, axis=1)
        incorrect_count = ((verdict == INCORRECT) & self.exists).cumsum(axis=1)
        unsolved = is_mostly_incorrect(incorrect_count, self.exists.cumsum(axis=1))
        return MaskedValues(solved, self.included & (solved | unsolved))

    @cached_property
    def coverage(self) -> MaskedValues:
        """By trajectory and attempt: the probability of a correct answer so far.

        For exchangeable samples, this is pass@k over all seeds.
        """
        if not self.group.exchangeable:
            return MaskedValues(self.solved.value.astype(np.float64), self.solved.known)
        attempt_count = self.rows.shape[1]
        probability, known = self.pass_at_k.value[:attempt_count], self.pass_at_k.known[:attempt_count]
        is_allowed = np.arange(len(known)) < self.max_attempts
        return MaskedValues(np.broadcast_to(probability, self.rows.shape), known & is_allowed)

    @cached_property
    def pass_at_k(self) -> MaskedValues:
        """By k from 1: the probability that k of the graded samples of all seeds include a correct one."""
        group = self.group
        drawn_count = np.arange(max(group.size, self.rows.shape[1]))
        graded_count = int((group.answers.verdict >= INCORRECT).sum())
        incorrect_count = int((group.answers.verdict == INCORRECT).sum())
        # The probability that k samples, drawn without replacement, are all incorrect.
        all_incorrect = np.cumprod(
            np.maximum(incorrect_count - drawn_count, 0) / np.maximum(graded_count - drawn_count, 1)
        )
        # Samples without a verdict limit k, unless the group is finished and they are a minority.
        max_k = group.size if group.finished and 2 * graded_count > group.size else graded_count
        has_correct_sample = graded_count > incorrect_count
        return MaskedValues((1 - all_incorrect) * has_correct_sample, known=drawn_count < max_k)

    @cached_property
    def states(self) -> StateGrid:
        """By trajectory and state: the state's index in the group, its last attempt, and its validity."""
        group, state_count = self.group, self._end_state - self._first_state
        last_size = group.state_sizes[self._end_state - 1]
        # A trajectory that ended early keeps its output, or later points would include only longer ones.
        skipped_states = (self.max_attempts - self.answer_count) // last_size if group.sequential else 0
        max_states = state_count + skipped_states
        position = np.arange(max_states.max())
        state_index = np.minimum(self._first_state + position, self._end_state - 1)
        skipped_attempts = np.maximum(position + 1 - state_count, 0) * last_size
        last_attempt = group.state_offsets[state_index + 1] - self._first_row + skipped_attempts
        included = self.finished & (position < max_states)
        return StateGrid(
            state_index=state_index,
            exists=included & (position < state_count),
            included=included,
            last_attempt=last_attempt if group.sequential else self.max_attempts,
        )

    def count_verdicts_by_state(self, mask: Bools | bool = True) -> VerdictCounts:
        """Count the verdicts of the answers in `mask`, by trajectory and state."""
        verdict = self.group.answers.verdict
        is_counted = np.array([verdict == CORRECT, verdict >= INCORRECT]) & mask
        correct, graded = np.add.reduceat(is_counted, self.group.state_offsets[:-1], axis=1)
        return VerdictCounts(correct[self.states.state_index], graded[self.states.state_index])

    @cached_property
    def accuracy(self) -> MaskedValues:
        """By trajectory and state: the probability that the output is correct."""
        correct_count, graded_count = self.count_verdicts_by_state(self.group.answers.is_output)
        known = self.states.included & (graded_count > 0)
        return MaskedValues(correct_count / np.maximum(graded_count, 1) * known, known)

    @cached_property
    def final_accuracy(self) -> MaskedValues:
        """By trajectory: the accuracy of its last state."""
        state_counts = self.states.included.sum(axis=1)
        last_state = np.arange(len(state_counts)), state_counts - 1
        return MaskedValues(self.accuracy.value[last_state], self.accuracy.known[last_state])


@lru_cache(1)
def compute_outcomes(data: GroupData) -> Outcomes | None:
    """Return the group's outcomes, or None while it is running or being graded, when they would be biased."""
    group = data.group
    return Outcomes(group) if group.size and group.terminated and group.graded else None


def _tally_final_values(data: GroupData, value: Floats, known: Bools, succeeded: Bools) -> Tally:
    """Tally one `value` per trajectory.

    Trajectories that are not `known` count as missing, unless no answer has a verdict (there is no gold
    answer). Those among them that had already `succeeded` raise the lower bound.
    """
    missing_count = int((~known).sum()) if (data.group.answers.verdict >= INCORRECT).any() else 0
    missing = MissingData(
        missing_count,
        min_numerator_increase=int((succeeded & ~known).sum()),
        max_numerator_increase=missing_count,
    )
    return make_tally(float(value @ known), known.sum(), missing)


def _tally_empty_group(data: GroupData) -> Tally | None:
    """Count every trajectory as missing if all of them failed before their first answer."""
    group = data.group
    if group.size or not group.terminated:
        return None
    count = len(group.trajectories)
    return make_tally(0, 0, MissingData(count, max_numerator_increase=count))


@metric("Coverage", "outcomes")
def coverage(data: GroupData) -> Tally | None:
    """The proportion of trajectories with a correct answer among all their attempts."""
    if not (outcomes := compute_outcomes(data)):
        return _tally_empty_group(data)
    probability, known = outcomes.coverage
    last = outcomes.last_attempt
    return _tally_final_values(data, probability[last], known[last], succeeded=outcomes.solved.value[:, -1])


@metric("Accuracy", "outcomes")
def accuracy(data: GroupData) -> Tally | None:
    """The proportion of trajectories whose last output is correct, or its expectation for a random output."""
    if not (outcomes := compute_outcomes(data)):
        return _tally_empty_group(data)
    value, known = outcomes.final_accuracy
    return _tally_final_values(data, value, known, succeeded=np.zeros_like(known))


@metric("Retention", "outcomes")
def retention(data: GroupData) -> Tally | None:
    """The proportion of correct answers among those whose previous state contains a correct answer."""
    by_state = retention_by_state.compute_tally(data)
    return by_state and make_tally(by_state.numerator.sum(), by_state.denominator.sum())


@metric("Solved by one verdict", "lone_verdicts")
def lone_verdict(data: GroupData) -> Tally | None:
    """The proportion of trajectories with exactly one correct answer, which one judge error could explain."""
    if not (outcomes := compute_outcomes(data)):
        return None
    correct_count = ((data.group.answers.verdict[outcomes.rows] == CORRECT) & outcomes.exists).sum(axis=1)
    known = outcomes.solved.known[outcomes.last_attempt]
    return make_tally(((correct_count == 1) & known).sum(), known.sum())


@curve("Coverage", "Attempts")
def coverage_by_attempt(data: GroupData) -> Tally | None:
    """By attempt: the proportion of trajectories with a correct answer so far."""
    if not (outcomes := compute_outcomes(data)):
        return None
    probability, known = outcomes.coverage
    return Tally((probability * known).sum(axis=0), known.sum(axis=0), start=1)


@curve("Accuracy", "Attempts")
def accuracy_by_attempt(data: GroupData) -> Tally | None:
    """Accuracy at each attempt that completes a state."""
    if not (outcomes := compute_outcomes(data)):
        return None
    value, known = outcomes.accuracy
    attempt_index = outcomes.states.last_attempt[known] - 1
    return Tally(np.bincount(attempt_index, value[known]), np.bincount(attempt_index), start=1)


@curve("Accuracy", "State")
def accuracy_by_state(data: GroupData) -> Tally | None:
    """By state: the proportion of trajectories whose output at that state is correct."""
    if not (outcomes := compute_outcomes(data)):
        return None
    value, known = outcomes.accuracy
    return Tally(value.sum(axis=0), known.sum(axis=0), start=1)


@curve("Retention", "State")
def retention_by_state(data: GroupData) -> Tally | None:
    """By state from 2: the proportion of correct answers, if the previous state has a correct one."""
    if not (data.group.sequential and (outcomes := compute_outcomes(data))):
        return None
    correct_count, graded_count = outcomes.count_verdicts_by_state()
    follows_correct = (correct_count[:, :-1] > 0) & outcomes.states.exists[:, 1:]
    numerator = (correct_count[:, 1:] * follows_correct).sum(axis=0)
    return Tally(numerator, (graded_count[:, 1:] * follows_correct).sum(axis=0), start=2)


@curve("Correct", "Samples")
def pass_at_k(data: GroupData) -> Tally | None:
    """The probability that k independent samples, drawn from those of all seeds, include a correct one."""
    if not (data.group.exchangeable and (outcomes := compute_outcomes(data))):
        return None
    probability, known = outcomes.pass_at_k
    denominator = known * len(data.group.trajectories)
    return Tally(probability * denominator, denominator, start=1)


@curve("Correct", "Samples")
def majority_at_k(data: GroupData) -> Tally | None:
    """The probability that a majority vote of k independent samples is correct. Ties split the vote."""
    group = data.group
    if not (group.exchangeable and (outcomes := compute_outcomes(data))):
        return None
    graded = group.answers.verdict >= INCORRECT
    if not graded.any():
        return None
    probability = _compute_majority_accuracy(
        group.answers.final[graded], group.answers.verdict[graded] == CORRECT
    )
    denominator = outcomes.pass_at_k.known * len(group.trajectories)
    # Beyond the number of graded samples, the curve keeps its last value.
    k_index = np.minimum(np.arange(len(denominator)), len(probability) - 1)
    return Tally(probability[k_index] * denominator, denominator, start=1)


def _compute_majority_accuracy(finals: Ints, correct: Bools) -> Floats:
    """Return majority@k for k from 1 to the number of samples, given their `finals` and which are `correct`.

    For each ordering of the samples, it counts the votes cumulatively. After k votes, the winners are the
    final answers that have reached the current maximum count.
    """
    if correct.all() or not correct.any():
        return np.full(len(finals), float(correct[0]))
    # These arrays are indexed by ordering, and by position in that ordering.
    orderings = _generate_orderings(len(finals))
    running_count = _number_votes(finals, orderings)
    running_max = np.maximum.accumulate(running_count, axis=1)
    reaches_max = running_count == running_max
    raises_max = np.ones_like(reaches_max)
    raises_max[:, 1:] = running_max[:, 1:] > running_max[:, :-1]

    def count_winners(mask: Bools) -> Ints:
        """Count the votes in `mask` since the maximum last increased."""
        cumulative = mask.cumsum(axis=1, dtype=np.int32)
        count: Ints = cumulative - np.maximum.accumulate((cumulative - mask) * raises_max, axis=1)
        return count

    correct_winners = count_winners(reaches_max & correct[orderings])
    probability: Floats = (correct_winners / count_winners(reaches_max)).mean(axis=0)
    # majority@1 is the mean accuracy, which needs no sampled orderings.
    probability[0] = correct.mean()
    return probability


def _number_votes(finals: Ints, orderings: Ints) -> NDArray[np.int32]:
    """Return, for each sample in each of `orderings`, how many votes its final answer has had so far.

    A sample without a final answer casts no vote, and gets 0.
    """
    size = len(finals)
    _, answer_ids, totals = np.unique(np.maximum(finals, NONE), return_inverse=True, return_counts=True)
    # A stable sort by final answer keeps each answer's votes in the order in which they are cast. The
    # smallest integer type sorts fastest.
    ordered_ids = answer_ids.astype(np.min_scalar_type(size))[orderings]
    sorted_positions = np.argsort(ordered_ids, axis=1, kind="stable")
    # After that sort, every ordering has the same vote numbers: 1, 2, ... for each final answer in turn.
    sorted_numbers = np.arange(size) + 1 - np.repeat(totals.cumsum() - totals, totals)
    numbers = np.empty(orderings.shape, np.int32)
    np.put_along_axis(numbers, sorted_positions, sorted_numbers * (np.sort(finals) > NONE), axis=1)
    return numbers


@cache
def _generate_orderings(size: int) -> Ints:
    """Return all permutations of `size` items if there are few, and otherwise a fixed random sample."""
    # The first condition avoids computing a large factorial.
    if size < 10 and factorial(size) <= _ORDERING_COUNT:
        return np.array(list(permutations(range(size))))
    return np.random.default_rng(size).permuted(np.tile(np.arange(size), (_ORDERING_COUNT, 1)), axis=1)


def mark_majority(finals: Ints) -> Bools:
    """Return a mask of the answers that win a majority vote over `finals`. If none votes, all are marked."""
    finals = np.maximum(finals, NONE)
    # The number of votes for each answer's final answer. Adding 1 makes NONE a valid index.
    votes = np.bincount(finals + 1)[finals + 1] * (finals != NONE)
    is_winner: Bools = votes == votes.max()
    return is_winner


@auxiliary
def own_choice(data: GroupData) -> Tally | None:
    """The proportion of independent-sample trajectories whose output differs from a majority vote's."""
    group, answers = data.group, data.group.answers
    if not (group.exchangeable and compute_outcomes(data)):
        return None
    differing_count = sum(
        not np.array_equal(mark_majority(answers.final[span.rows]), answers.is_output[span.rows])
        for span in group.trajectories
        if span.finished
    )
    return make_tally(differing_count, len(group.trajectories))


@auxiliary
def usd_by_attempt(data: GroupData) -> Tally | None:
    """The cost that each attempt adds to a trajectory."""
    return _tally_cost(data, data.group.answers.usd, [span.usd for span in data.group.trajectories])


@auxiliary
def tokens_by_attempt(data: GroupData) -> Tally | None:
    """The output tokens that each attempt adds to a trajectory."""
    return _tally_cost(data, data.group.answers.tokens, [span.tokens for span in data.group.trajectories])


def _tally_cost(data: GroupData, answer_costs: Floats, trajectory_costs: list[float | None]) -> Tally | None:
    """Tally the cost of each attempt, given the costs per answer and the totals per trajectory.

    If any total is unknown, the tally has no points and counts those trajectories as missing. For
    exchangeable samples, every attempt has the mean cost.
    """
    if not (outcomes := compute_outcomes(data)):
        return None
    if None in trajectory_costs:
        return Tally(np.zeros(0), np.zeros(0), start=1, missing=MissingData(trajectory_costs.count(None)))
    if data.group.exchangeable:
        denominator = np.full(len(outcomes.pass_at_k.value), len(trajectory_costs))
        return Tally(answer_costs.mean() * denominator, denominator, start=1)
    numerator = (answer_costs[outcomes.rows] * outcomes.exists).sum(axis=0)
    return Tally(numerator, outcomes.included.sum(axis=0), start=1)


@auxiliary
def finished(data: GroupData) -> Tally | None:
    """A tally that exists only if all the group's trajectories finished."""
    return make_tally(1, 1) if data.group.finished else None


@auxiliary
def attempts_needed(data: GroupData) -> Tally | None:
    """For each seed, the attempt at which it was first correct, or infinity."""
    if not (outcomes := compute_outcomes(data)):
        return None
    solved, known = outcomes.solved
    return Tally(np.where(solved[:, -1], solved.argmax(axis=1) + 1, np.inf), known[outcomes.last_attempt])


@auxiliary
def attempts_allowed(data: GroupData) -> Tally | None:
    """For each seed, its maximum number of attempts."""
    if not (outcomes := compute_outcomes(data)):
        return None
    known = outcomes.solved.known[outcomes.last_attempt]
    return Tally(outcomes.max_attempts[:, 0] * known, known)
