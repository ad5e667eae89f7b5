"""Metrics of numeric scores: the best and the final score, and whether the best score still improves.

An answer without a score, such as a crash, ranks below every score and is excluded from every mean. After
a grader error or timeout, the score is unknown instead: means use the known scores, and verdicts are bounded.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from tts_async.config.job import SCORE_TOLERANCE
from tts_async.pipeline.analysis.group import Bools, Floats, Group, Ints
from tts_async.pipeline.analysis.metrics.metric import GroupData, Tally, auxiliary, make_tally, metric
from tts_async.pipeline.analysis.metrics.outcomes import Outcomes, compute_outcomes

NO_SCORE = -np.inf
# It propagates through a maximum, because the best of several scores is unknown if one of them is.
UNKNOWN_SCORE = np.inf
# A shorter trajectory has no second half to compare with its first.
_MIN_ATTEMPTS = 4
# The best of k among n samples is below the top 40 n / k of them with a probability under exp(-40).
_TAIL_FACTOR = 40


def get_ranked_scores(group: Group) -> Floats:
    """Return the score of each answer of `group`, with NO_SCORE where it has none."""
    return np.where(np.isnan(group.answers.score), NO_SCORE, group.answers.score)


def compute_tolerance(scores: Floats, group: Group) -> Floats:
    """Return how far a score may be from each of `scores` and still equal it, at the scale of `group`."""
    known = group.answers.score[~np.isnan(group.answers.score)]
    return SCORE_TOLERANCE * np.minimum(np.abs(scores), np.ptp(known) if known.size else 0)


def compute_all_drawn_probability(subset_size: Ints, sample_count: int, draw_count: int | Ints) -> Floats:
    """Return the probability that `draw_count` of `sample_count` samples all lie in a subset of them."""
    log_gamma = scipy.special.gammaln
    log_subset = log_gamma(np.maximum(subset_size, 0) + 1) - log_gamma(
        np.maximum(subset_size - draw_count, 0) + 1
    )
    log_all = log_gamma(sample_count + 1) - log_gamma(sample_count - draw_count + 1)
    return np.asarray(np.exp(log_subset - log_all) * (subset_size >= draw_count))


def compute_best_of_k(sorted_scores: Floats) -> tuple[Floats, Floats]:
    """Return, by k from 1, the exact expected best of k of `sorted_scores`, drawn without replacement.

    The second array is the probability that any of the k has a score. The first is multiplied by it.
    """
    count, has_score = len(sorted_scores), sorted_scores > NO_SCORE
    terms = np.column_stack([np.where(has_score, sorted_scores, 0), has_score])
    blocks = []
    for first_k in (1 << power for power in range(count.bit_length())):
        lowest_rank = max(0, count - _TAIL_FACTOR * count // first_k)
        k = np.arange(first_k, min(2 * first_k, count + 1))[:, None]
        cumulative = compute_all_drawn_probability(np.arange(lowest_rank, count + 1), count, k)
        blocks.append(np.diff(cumulative) @ terms[lowest_rank:])
    expected, probability = np.concatenate(blocks).T
    return expected, probability


class Halves(NamedTuple):
    """A trajectory's number of attempts and its best score, in its first half and in total."""

    early_attempts: int
    attempts: int
    early_best: float
    best: float
    has_improved: bool = False


class ScoreGrid:
    """A scored group's scores as 2-D arrays, indexed by trajectory and by attempt or state."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.outcomes, self.group = outcomes, outcomes.group
        self.finished: Bools = outcomes.finished[:, 0]
        self.failed_count = int((~self.finished).sum())
        self.scores = get_ranked_scores(self.group)
        # By trajectory and attempt: the best known score so far.
        self.best: Floats = np.maximum.accumulate(
            np.where(outcomes.exists, self.scores[outcomes.rows], NO_SCORE), axis=1
        )
        self.is_unknown = self.group.answers.is_score_unknown
        # By trajectory and attempt: whether any score so far is unknown.
        self.is_best_unknown: Bools = np.logical_or.accumulate(self.is_unknown[outcomes.rows], axis=1)

    @cached_property
    def best_by_attempt(self) -> Tally:
        """The sum of the best scores so far, and their number. Independent samples are pooled over seeds."""
        if self.group.exchangeable:
            expected, probability = compute_best_of_k(np.sort(self.scores))
            return Tally(expected * len(self.finished), probability * len(self.finished), start=1)
        known = self.outcomes.included & self.outcomes.finished & (self.best > NO_SCORE)
        return Tally(np.where(known, self.best, 0).sum(axis=0), known.sum(axis=0), start=1)

    @cached_property
    def output_scores(self) -> Floats:
        """By trajectory and state: the mean score of the outputs, or NaN if there is no output.

        If no output has a score, it is UNKNOWN_SCORE if grading failed for one of them, and else NO_SCORE.
        """
        is_output = self.group.answers.is_output
        is_counted = is_output & (self.scores > NO_SCORE)
        columns = np.array([np.where(is_counted, self.scores, 0), is_counted, is_output])
        first_rows = self.group.state_offsets[:-1]
        total, score_count, output_count = np.add.reduceat(columns, first_rows, axis=1)
        has_unknown = np.logical_or.reduceat(is_output & self.is_unknown, first_rows)
        default_scores = np.where(has_unknown, UNKNOWN_SCORE, NO_SCORE)
        by_state = np.where(score_count > 0, total / np.maximum(score_count, 1), default_scores)
        states = self.outcomes.states
        is_known = states.included & (output_count[states.state_index] > 0)
        return np.asarray(np.where(is_known, by_state[states.state_index], np.nan))

    @cached_property
    def final(self) -> Floats:
        """By trajectory: the last of its `output_scores`."""
        last_state = self.outcomes.states.included.sum(axis=1) - 1
        return np.asarray(self.output_scores[np.arange(len(last_state)), last_state])

    @cached_property
    def halves(self) -> list[Halves]:
        """The halves of each finished trajectory that has enough attempts, a score and no unknown score.

        If trajectories can end early, each one's last state is ignored. A method that ends on success always
        has its best score there, and the states before it are again exchangeable if scores are independent.
        """
        group, halves = self.group, []
        for index, span in enumerate(group.trajectories):
            offsets = group.get_state_offsets(span) - span.rows.start
            state_count = span.state_count - (group.common_state_count is not None)
            is_known = span.finished and not self.is_best_unknown[index, -1]
            if is_known and state_count >= 2 and (total := int(offsets[state_count])) >= _MIN_ATTEMPTS:
                early = int(offsets[state_count // 2])
                halves.append(Halves(early, total, *self.best[index, [early - 1, total - 1]].tolist()))
        tolerances = compute_tolerance(np.array([half.best for half in halves]), group)
        return [
            half._replace(has_improved=bool(half.early_best < half.best - tolerance))
            for half, tolerance in zip(halves, tolerances, strict=True)
            if half.best > NO_SCORE
        ]


@lru_cache(1)
def build_score_grid(data: GroupData) -> ScoreGrid | None:
    """Return the group's scores, or None if its benchmark has only verdicts, or it is still running."""
    outcomes = compute_outcomes(data) if data.group.is_scored else None
    return ScoreGrid(outcomes) if outcomes else None


def _tally_mean(scores: Floats) -> Tally:
    known = np.isfinite(scores)
    return make_tally(float(scores[known].sum()), known.sum())


@metric("Best score", "scores", kind="mean")
def best_score(data: GroupData) -> Tally | None:
    """The mean of each trajectory's best score. Seeds are not pooled, so it is never below their outputs."""
    grid = build_score_grid(data)
    return _tally_mean(grid.best[grid.finished, -1]) if grid else None


@metric("Final score", "scores", kind="mean")
def final_score(data: GroupData) -> Tally | None:
    """The mean score of each trajectory's last output."""
    grid = build_score_grid(data)
    return _tally_mean(grid.final) if grid else None


@metric("Answers without a score (%)", "scores")
def no_score_rate(data: GroupData) -> Tally | None:
    """The proportion of answers that have no score, among those for which grading did not fail."""
    if not (grid := build_score_grid(data)):
        return None
    unknown_count = int(grid.is_unknown.sum())
    no_score_count = int((grid.scores == NO_SCORE).sum()) - unknown_count
    return make_tally(no_score_count, data.group.size - unknown_count, (unknown_count, 0, unknown_count))


@metric("Improved in the second half (%)", "scores")
def late_improvement(data: GroupData) -> Tally | None:
    """The proportion of trajectories whose best score improved in the second half of their states."""
    if not (data.group.sequential and (grid := build_score_grid(data))):
        return None
    improved_count = sum(half.has_improved for half in grid.halves)
    missing_count = int((~grid.finished | grid.is_best_unknown[:, -1]).sum())
    return make_tally(improved_count, len(grid.halves), (missing_count, 0, missing_count))


@metric("… by chance (%)", "scores")
def late_improvement_chance(data: GroupData) -> Tally | None:
    """The control of `late_improvement`: its expectation if the scores were independent.

    That is the second half's share of the attempts, or less if scores tie. How often they tie is known only
    from enough independent samples, which must be comparable with trajectories of a fixed length.
    """
    if not (data.group.sequential and (grid := build_score_grid(data))):
        return None
    samples = data.control if data.group.common_state_count is None else None
    sample_count = int((~samples.answers.is_score_unknown).sum()) if samples else 0

    @lru_cache
    def compute_chance(early: int, total: int) -> float:
        if samples and samples.graded and sample_count >= total and np.isfinite(samples.answers.score).any():
            return compute_late_improvement_probability(samples, early, total)
        return 1 - early / total

    return make_tally(
        sum(compute_chance(half.early_attempts, half.attempts) for half in grid.halves), len(grid.halves)
    )


@metric("Gain in the second half", "scores", kind="mean")
def late_gain(data: GroupData) -> Tally | None:
    """The mean increase of the best score in the second half, over trajectories with a score before it."""
    if not (data.group.sequential and (grid := build_score_grid(data))):
        return None
    return _tally_mean(np.array([half.best - half.early_best for half in grid.halves]))


@metric("Attempt of the best score", "scores", kind="mean")
def best_score_attempt(data: GroupData) -> Tally | None:
    """The mean attempt at which a trajectory first reached its best score, if that is known."""
    if not (data.group.sequential and (grid := build_score_grid(data))):
        return None
    best = grid.best[grid.finished & ~grid.is_best_unknown[:, -1] & (grid.best[:, -1] > NO_SCORE)]
    is_reached = best >= best[:, -1:] - compute_tolerance(best[:, -1:], data.group)
    return _tally_mean(is_reached.argmax(axis=1) + 1.0)


def compute_late_improvement_probability(samples: Group, early: int, total: int) -> float:
    """Return the probability that the best of `total` random `samples` improves on that of the first `early`.

    It is conditional on one of them having a score. Samples whose score is unknown are excluded.
    """
    scores = np.sort(get_ranked_scores(samples)[~samples.answers.is_score_unknown])
    count = len(scores)
    values = np.unique(scores[scores > NO_SCORE])
    is_early_worse = compute_all_drawn_probability(
        scores.searchsorted(values - compute_tolerance(values, samples)), count, early
    )
    at_most, below = (
        compute_all_drawn_probability(scores.searchsorted(values, side) - early, count - early, total - early)
        for side in ("right", "left")
    )
    has_no_score = compute_all_drawn_probability(np.asarray((scores == NO_SCORE).sum()), count, total)
    return float(is_early_worse @ (at_most - below) / (1 - has_no_score))


@auxiliary
def best_score_by_attempt(data: GroupData) -> Tally | None:
    """By attempt: the mean best score so far."""
    grid = build_score_grid(data)
    return grid.best_by_attempt if grid else None


@auxiliary
def final_score_by_attempt(data: GroupData) -> Tally | None:
    """The mean score of the output, at each attempt that completes a state."""
    if not (grid := build_score_grid(data)):
        return None
    known = np.isfinite(grid.output_scores)
    attempt_index = grid.outcomes.states.last_attempt[known] - 1
    return Tally(np.bincount(attempt_index, grid.output_scores[known]), np.bincount(attempt_index), start=1)


@auxiliary
def score_records(data: GroupData) -> Tally | None:
    """The scores that comparisons need, each with the attempt that reached it as its denominator.

    For each finished trajectory in turn, they are the first score and each new best one. For independent
    samples, they are all scores in ascending order. Failed trajectories count as missing. A score can be
    UNKNOWN_SCORE, which is then its trajectory's last record.
    """
    if not (data.group.is_scored and data.group.terminated):
        return None
    if not (grid := build_score_grid(data)):
        return None if data.group.size else make_tally(0, 0, (len(data.group.trajectories), 0, 0))
    if data.group.exchangeable:
        return Tally(np.sort(np.where(grid.is_unknown, UNKNOWN_SCORE, grid.scores)), np.ones(data.group.size))
    best = np.where(grid.is_best_unknown, UNKNOWN_SCORE, grid.best)[grid.finished]
    is_record = np.ones(best.shape, np.bool_)
    is_record[:, 1:] = best[:, 1:] > best[:, :-1]
    return Tally(best[is_record], is_record.nonzero()[1] + 1, missing=(grid.failed_count, 0, 0))


@auxiliary
def final_scores(data: GroupData) -> Tally | None:
    """The final score of each trajectory that has an output."""
    if not (grid := build_score_grid(data)):
        return None
    scores = grid.final[~np.isnan(grid.final)]
    return Tally(scores, np.ones(len(scores)), missing=(grid.failed_count, 0, 0))


@auxiliary
def pooled_samples(data: GroupData) -> Tally | None:
    """A tally that exists only if the group's `score_records` are independent samples."""
    return (
        make_tally(1, len(data.group.trajectories))
        if data.group.is_scored and data.group.exchangeable
        else None
    )
