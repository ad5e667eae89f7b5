"""Curves and comparisons of scores.

Scores can have any scale and heavy tails, so a verdict never uses their mean. It uses the win rate: how often
a trajectory of one side beats a trajectory of the other side on the same problem, with ties split.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
import scipy

from tts_async.pipeline.analysis.group import Bools, Floats
from tts_async.pipeline.analysis.inference.comparisons import (
    Comparison,
    Difference,
    ExperimentPair,
    MatchedUnit,
)
from tts_async.pipeline.analysis.inference.estimates import (
    CostCurve,
    CostUnit,
    ExperimentTallies,
    Row,
    TallyMatrix,
)
from tts_async.pipeline.analysis.inference.intervals import ALPHA, MIN_PROBLEMS, Bootstrap, Effect
from tts_async.pipeline.analysis.metrics import scores
from tts_async.pipeline.analysis.metrics.metric import Metric

BEST_SCORE_WINS, FINAL_SCORE_WINS = "best_score_wins", "final_score_wins"
# The kinds of comparison: a trajectory's second half against chance, and any two experiments' scores.
PLATEAU_KIND, PAIR_KIND = "plateau", "score_pair"
_CURVE_TALLIES = {
    scores.best_score: scores.best_score_by_attempt,
    scores.final_score: scores.final_score_by_attempt,
}
_UNITS: tuple[CostUnit, ...] = ("attempts", "tokens", "usd")
SCORE_CURVES = {
    f"{metric.name}_by_{unit.replace('attempts', 'attempt')}": CostCurve(metric, unit)
    for metric in _CURVE_TALLIES
    for unit in _UNITS
}
_MAX_CURVE_POINTS = 500


class _Distribution(NamedTuple):
    """The scores that one side's trajectory can have on one problem."""

    scores: Floats
    probabilities: Floats
    trajectory_count: float  # Excluding failed ones.
    graded_share: float = 1  # The probability of a known score, on which `probabilities` are conditional.

    def compute_known_share(self, failed_count: float) -> float:
        """Return the share of all trajectories, including `failed_count` failed ones, with a known score."""
        return self.graded_share * self.trajectory_count / (self.trajectory_count + failed_count)

    def drop_unknown_scores(self) -> _Distribution | None:
        """Return the distribution conditional on a known score, or None if the score is never known."""
        if (is_known := self.scores < scores.UNKNOWN_SCORE).all():
            return self
        probabilities = self.probabilities[is_known]
        if not (share := float(probabilities.sum())):
            return None
        return _Distribution(self.scores[is_known], probabilities / share, self.trajectory_count, share)

    def compute_win_rate(self, other: _Distribution) -> float:
        """Return the probability that this side's score is above that of `other`, plus half that of a tie."""
        order = other.scores.argsort()
        cumulative = np.cumulative_sum(other.probabilities[order], include_initial=True)
        below, at_most = (other.scores[order].searchsorted(self.scores, side) for side in ("left", "right"))
        return float(self.probabilities @ (cumulative[below] + cumulative[at_most]) / 2)

    def compute_mean(self) -> float:
        """Return the mean of the scores that exist, or NaN if there is none."""
        weights = self.probabilities * (self.scores > scores.NO_SCORE)
        return (
            float(weights[weights > 0] @ self.scores[weights > 0] / weights.sum())
            if weights.any()
            else np.nan
        )


# Both sides' distributions, by the index of the problem.
type _ProblemPairs = dict[int, tuple[_Distribution, _Distribution]]


def has_scores(tallies: ExperimentTallies) -> bool:
    return bool(tallies[scores.score_records].has_data.any())


def estimate_score_curves(tallies: ExperimentTallies, bootstrap: Bootstrap) -> Iterator[Row]:
    """Yield the experiment's rows of the `curves` table for SCORE_CURVES. `bootstrap` has the clusters."""
    for metric, curve_tally in _CURVE_TALLIES.items():
        curve = tallies[curve_tally]
        points = curve.points[curve.points <= _count_available_attempts(tallies)]
        if not points.size:
            continue
        evenly_spaced = np.linspace(0, points.size - 1, _MAX_CURVE_POINTS).round().astype(int)
        points = points[np.unique(evenly_spaced)]
        numerator, denominator = (
            bootstrap.sum_clusters(values[:, points - curve.start])
            for values in (curve.numerator, curve.denominator)
        )
        rows = _estimate_means(numerator, denominator)
        for name, (curve_metric, unit) in SCORE_CURVES.items():
            if curve_metric is metric and (cost := _compute_cost(tallies, unit, curve.has_data)) is not None:
                yield from (
                    row | {"curve": name, "x": cost[x]}
                    for row, x in zip(rows, points.tolist(), strict=True)
                    if x < len(cost)
                )


def _estimate_means(numerator: Floats, denominator: Floats) -> list[Row]:
    """Return a row per column, with the mean over clusters, and its t interval if there are enough."""
    total, problem_count = denominator.sum(axis=0), (denominator > 0).sum(axis=0)
    value, weights = numerator.sum(axis=0) / total, denominator / total
    effective_count = np.where(problem_count >= MIN_PROBLEMS, 1 / (weights**2).sum(axis=0), np.nan)
    degrees_of_freedom = np.where(effective_count >= 2, effective_count - 1, np.nan)
    variance = ((numerator / total - value * weights) ** 2).sum(axis=0) * effective_count / degrees_of_freedom
    margin = np.sqrt(variance) * scipy.special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2)
    return [
        {"value": mean, "count": mean * size, "n": round(size), "problems": count}
        | ({} if np.isnan(width) else {"low": mean - width, "high": mean + width})
        for mean, width, size, count in zip(
            *(column.tolist() for column in (value, margin, total, problem_count)), strict=True
        )
    ]


def _count_available_attempts(tallies: ExperimentTallies) -> int:
    """Return a trajectory's attempts, or for independent samples as many as every problem has in total."""
    sample_counts = (
        tallies[scores.score_records].denominator[tallies[scores.pooled_samples].has_data].sum(axis=1)
    )
    sample_counts = sample_counts[sample_counts > 0]
    return int(max(tallies.row["attempts"], sample_counts.min() if sample_counts.size else 0))


def _compute_cost(tallies: ExperimentTallies, unit: CostUnit, problem_mask: Bools) -> Floats | None:
    """Return the mean cost in `unit` after 0, 1, 2, ... available attempts, or None if it is unknown."""
    attempts = np.arange(1.0 + _count_available_attempts(tallies))
    cost = attempts if unit == "attempts" else tallies.compute_cumulative_cost(unit, problem_mask)
    return None if cost is None else cost[: len(attempts)]


def list_plateau_estimates(tallies: ExperimentTallies) -> Iterator[Comparison]:
    """Yield the experiment's `late_improvement` against its chance control, if it has one."""
    matrix = tallies[scores.late_improvement]
    observed = tallies.estimate_effect(matrix)
    if observed and (chance := tallies.estimate_effect(tallies[scores.late_improvement_chance])):
        low, high = (bound - chance.value for bound in matrix.compute_missing_bounds())
        bounds = (low, high) if matrix.missing.any() else None
        difference = Difference(
            scores.late_improvement.name,
            "attempts",
            None,
            observed.value,
            chance.value,
            observed - chance,
            bounds,
        )
        yield Comparison(PLATEAU_KIND, tallies.row, tallies.row, difference)


class ScoredPair(ExperimentPair):
    """A pair of experiments that is also compared on its scores, if it has any."""

    def __init__(self, this: ExperimentTallies, other: ExperimentTallies) -> None:
        self._scored_sides = this, other
        self._attempts = [int(side.row["attempts"]) for side in (this, other)]
        super().__init__(this, other)

    @override
    def compare_at_equal_cost(self, problem_mask: Bools | None = None) -> Iterator[Difference]:
        yield from super().compare_at_equal_cost(problem_mask)
        if problem_mask is None:
            yield from self._score_differences

    @override
    def compare_at_full_length(self) -> Iterator[Difference]:
        yield from super().compare_at_full_length()
        for metric in _CURVE_TALLIES:
            yield from _compare_distributions(self._scored_sides, metric, self._attempts, "nothing", None)

    @cached_property
    def _score_differences(self) -> list[Difference]:
        sides, attempts = self._scored_sides, self._attempts
        differences = list(_compare_best_scores(sides))
        if attempts[0] == attempts[1]:
            differences += _compare_distributions(
                sides, scores.final_score, attempts, "attempts", attempts[0]
            )
        return differences


def compare_best_scores_pairwise(this: ExperimentTallies, other: ExperimentTallies) -> Iterator[Comparison]:
    """Yield two experiments' difference in best score in both directions, unless one has one attempt."""
    if min(this.row["attempts"], other.row["attempts"]) > 1:
        for item in _compare_best_scores((this, other)):
            yield Comparison(PAIR_KIND, this.row, other.row, item)
            reverse = replace(
                item,
                value=item.other_value,
                other_value=item.value,
                effect=replace(item.effect, value=-item.effect.value, residuals=-item.effect.residuals),
                missing_bounds=item.missing_bounds and (-item.missing_bounds[1], -item.missing_bounds[0]),
            )
            yield Comparison(PAIR_KIND, other.row, this.row, reverse)


def _compare_best_scores(sides: tuple[ExperimentTallies, ExperimentTallies]) -> Iterator[Difference]:
    """Yield the differences in best score at the cheaper side's total attempts, tokens and USD."""
    mask = sides[0][scores.score_records].has_data & sides[1][scores.score_records].has_data
    for unit in _UNITS if mask.any() else ():
        # Only against a sequential opponent may independent samples exceed one trajectory's attempts.
        costs = [
            cost if opponent.row["rule"] else cost[: side.row["attempts"] + 1]
            for side, opponent in (sides, sides[::-1])
            if (cost := _compute_cost(side, unit, mask)) is not None
        ]
        if len(costs) == 2:
            budget = float(min(cost[-1] for cost in costs))
            # Rounding keeps equal costs from becoming a fraction of an attempt.
            attempts = [round(float(np.interp(budget, cost, np.arange(len(cost)))), 9) for cost in costs]
            if min(attempts) >= 1:
                yield from _compare_distributions(sides, scores.best_score, attempts, unit, budget)


def _compare_distributions(
    sides: tuple[ExperimentTallies, ExperimentTallies],
    metric: Metric,
    attempts: Sequence[float],
    matched: MatchedUnit,
    matched_cost: float | None,
) -> Iterator[Difference]:
    """Yield the differences in win rate and in the mean of `metric`, after each side's `attempts`."""
    source = scores.score_records if metric is scores.best_score else scores.final_scores
    matrices = [side[source] for side in sides]
    pairs: _ProblemPairs = {}
    for index in np.flatnonzero(matrices[0].has_data & matrices[1].has_data).tolist():
        this, other = (
            _build_distribution(side, source, index, count)
            for side, count in zip(sides, attempts, strict=True)
        )
        if this and other:
            pairs[index] = this, other
    if not pairs:
        return
    problem_ids = sides[0].problem_ids[list(pairs)]

    net_win_rates = np.array([2 * this.compute_win_rate(other) - 1 for this, other in pairs.values()])
    # Each problem has equal weight. One trajectory can move the net win rate by 2 / their total number.
    smaller_counts = [min(this.trajectory_count, other.trajectory_count) for this, other in pairs.values()]
    weights = np.full(len(pairs), np.mean(smaller_counts) / 2)
    effect = Effect.from_ratio(problem_ids, net_win_rates.round(12) * weights, weights)
    bounds = _compute_missing_bounds(matrices, pairs, net_win_rates)
    win_rate = (1 + effect.value) / 2
    yield Difference(f"{metric.name}_wins", matched, matched_cost, win_rate, 1 - win_rate, effect, bounds)

    means = np.array([[side.compute_mean() for side in pair] for pair in pairs.values()])
    if (is_known := ~np.isnan(means).any(axis=1)).any():
        this_mean, other_mean = (
            Effect.from_ratio(problem_ids[is_known], values, np.ones(len(values)), is_bounded=False)
            for values in means[is_known].T
        )
        yield Difference(
            metric.name, matched, matched_cost, this_mean.value, other_mean.value, this_mean - other_mean
        )


def _compute_missing_bounds(
    matrices: list[TallyMatrix], pairs: _ProblemPairs, net_win_rates: Floats
) -> tuple[float, float] | None:
    """Return the net win rate if all unknown pairings are lost and if all are won, or None if there are none.

    A pairing is unknown if a trajectory failed or its score is unknown. `matrices` has each side's tally, and
    `net_win_rates` the result of the known pairings of each of `pairs`.
    """
    failed_counts = np.array([matrix.missing[:, 0] for matrix in matrices])  # By side and problem.
    is_paired = (np.array([matrix.has_data for matrix in matrices]) | (failed_counts > 0)).all(axis=0)
    has_unknown_score = any(
        (matrix.numerator[is_paired] == scores.UNKNOWN_SCORE).any() for matrix in matrices
    )
    if not (has_unknown_score or failed_counts[:, is_paired].any()):
        return None
    known_shares = np.array(
        [
            this.compute_known_share(failed_counts[0, index])
            * other.compute_known_share(failed_counts[1, index])
            for index, (this, other) in pairs.items()
        ]
    )
    known_result = known_shares @ net_win_rates / is_paired.sum()
    unknown_share = 1 - known_shares.sum() / is_paired.sum()
    return float(known_result - unknown_share), float(known_result + unknown_share)


def _build_distribution(
    tallies: ExperimentTallies, source: Metric, problem_index: int, attempts: float
) -> _Distribution | None:
    """Return the distribution in the tally `source` after `attempts`, or None if too few scores are known.

    A fractional number of attempts is a mixture of its two neighbours.
    """
    matrix, pooled = tallies[source], tallies[scores.pooled_samples]
    reached_at = matrix.denominator[problem_index]
    values, reached_at = matrix.numerator[problem_index, reached_at > 0], reached_at[reached_at > 0]
    lower = int(attempts)
    mixture = [
        (count, weight)
        for count, weight in ((lower, lower + 1 - attempts), (lower + 1, attempts - lower))
        if weight
    ]
    if source is scores.score_records and pooled.has_data[problem_index]:
        if mixture[-1][0] > len(values):
            return None
        ranks = np.arange(len(values) + 1)
        cumulative = sum(
            weight * scores.compute_all_drawn_probability(ranks, len(values), count)
            for count, weight in mixture
        )
        return _Distribution(
            values, np.diff(cumulative), pooled.denominator[problem_index, 0]
        ).drop_unknown_scores()
    # A record holds until the next one, unless that is the first of another trajectory.
    is_first = reached_at == 1
    replaced_at = np.where(np.roll(is_first, -1), np.inf, np.roll(reached_at, -1))
    is_current = sum(weight * ((reached_at <= count) & (count < replaced_at)) for count, weight in mixture)
    return _Distribution(values, is_current / is_first.sum(), is_first.sum()).drop_unknown_scores()
