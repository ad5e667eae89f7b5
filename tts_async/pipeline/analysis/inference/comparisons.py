"""Paired comparisons between two experiments, or between a hit rate and its control.

The two things compared are the sides, named `this` and `other`. A difference is `this` minus `other`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from math import inf
from typing import Literal

import numpy as np

from tts_async.config.job import Job
from tts_async.pipeline.analysis.group import Bools, Floats
from tts_async.pipeline.analysis.inference.estimates import (
    CostUnit,
    ExperimentTallies,
    Row,
    TallyMatrix,
    get_cost_after,
    interpolate_at_budget,
)
from tts_async.pipeline.analysis.inference.intervals import Correction, Effect
from tts_async.pipeline.analysis.metrics import METRICS, attractors, outcomes, stuck
from tts_async.pipeline.analysis.metrics.metric import Metric

RELATIVE_COST = "relative_cost"
COVERAGE_BEYOND_CHANCE = "coverage_beyond_chance"
# The unit in which both sides have spent the same. With "nothing", each side is evaluated at its full length.
type MatchedUnit = CostUnit | Literal["nothing"]
_COST_UNITS: tuple[CostUnit, ...] = ("usd", "tokens")


@dataclass(frozen=True)
class Difference:
    """The values of one metric on two sides, over the same problems, and the estimate of their difference."""

    metric: str
    matched: MatchedUnit
    matched_cost: float | None  # The cost per trajectory at which both sides are evaluated, if it is equal.
    value: float
    other_value: float
    effect: Effect
    # The smallest and largest possible difference if no data were missing. None if none is missing.
    missing_bounds: tuple[float, float] | None = None

    def to_row(self, correction: Correction | None = None, *, is_proportion: bool = False) -> Row:
        """Return the columns of the `comparisons` table.

        With a `correction`, the interval and the verdict also hold for the worst case of the missing data.
        `is_proportion` says that the effect is a single proportion, which needs another kind of interval.
        """
        effect = self.effect
        least, most = self.missing_bounds or (None, None)
        possible_values = [effect.value]
        if correction and self.missing_bounds:
            possible_values += self.missing_bounds
        lowest, highest = min(possible_values), max(possible_values)

        correction = correction or Correction()
        alpha = correction.compute_alpha(effect.effective_count)
        if is_proportion:
            low, high = effect.compute_proportion_interval(alpha)
            low, high = max(0, low + lowest - effect.value), min(1, high + highest - effect.value)
        else:
            low, _ = replace(effect, value=lowest).compute_interval(alpha)
            _, high = replace(effect, value=highest).compute_interval(alpha)
        # The p-value is that of the weakest effect which the missing data allows.
        nearest_to_zero = replace(effect, value=min(max(0, lowest), highest))
        return {
            "metric": self.metric,
            "matched": self.matched,
            "at": self.matched_cost,
            "value": self.value,
            "other_value": self.other_value,
            "difference": effect.value,
            "least": least,
            "most": most,
            "low": low,
            "high": high,
            "p": correction.compute_p_value(nearest_to_zero),
            "problems": len(effect.problem_ids),
            "verdict": "higher" if low > 0 else "lower" if high < 0 else "within_noise",
        }


@dataclass(frozen=True)
class Comparison:
    """A difference between two rows of `experiments`. For the kind "single", both rows are the same."""

    kind: str
    this: Row
    other: Row
    difference: Difference


def list_single_estimates(tallies: ExperimentTallies) -> Iterator[Comparison]:
    """Yield each metric of an experiment that is not a curve, as a difference from 0."""
    for metric in METRICS.values():
        if metric.kind in ("curve", "auxiliary"):
            continue
        matrix = tallies[metric]
        if effect := tallies.estimate_effect(matrix):
            difference = Difference(
                metric=metric.name,
                matched="attempts",
                matched_cost=None,
                value=effect.value,
                other_value=0,
                effect=replace(effect, limits=(0, 1)) if metric.kind == "proportion" else effect,
                missing_bounds=matrix.compute_missing_bounds() if matrix.missing.any() else None,
            )
            yield Comparison("single", tallies.row, tallies.row, difference)


def subtract_bounds(this: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    """Return the lowest and highest difference of a value in the range `this` and one in `other`."""
    (this_low, this_high), (other_low, other_high) = this, other
    return this_low - other_high, this_high - other_low


def pool_differences(differences: list[Difference]) -> Difference:
    """Return the mean of `differences` in one metric, weighted by their numbers of trajectories."""
    effects = [difference.effect for difference in differences]
    # `resolution` is 1 / the sum of the denominators. It is 0 for a relative cost or an unbounded mean, which
    # are weighted by their numbers of problems instead.
    weights = [1 / effect.resolution if effect.resolution else len(effect.problem_ids) for effect in effects]

    def compute_mean(values: list[float]) -> float:
        return float(np.average(values, weights=weights))

    missing_bounds = None
    if any(item.missing_bounds for item in differences):
        bounds = [item.missing_bounds or (item.effect.value, item.effect.value) for item in differences]
        missing_bounds = compute_mean([low for low, _ in bounds]), compute_mean([high for _, high in bounds])
    costs = {item.matched_cost for item in differences}
    return replace(
        differences[0],
        matched_cost=costs.pop() if len(costs) == 1 else None,
        value=compute_mean([item.value for item in differences]),
        other_value=compute_mean([item.other_value for item in differences]),
        effect=Effect.from_mean(effects, weights),
        missing_bounds=missing_bounds,
    )


def withhold_unconfirmed_verdict(rows: list[Row]) -> list[Row]:
    """Return one pair's `rows`, without the verdict on `primary_memory` if `memory` has a different one.

    The primary model's answers are further apart in a mix, so even a mix of identical models can lower
    `primary_memory`. It does not lower `memory`.
    """
    verdicts = {row["metric"]: row["verdict"] for row in rows}
    if verdicts.get(stuck.primary_memory.name) in ("within_noise", verdicts.get(stuck.memory.name)):
        return rows
    no_verdict = {"verdict": None, "p": None}
    return [row | no_verdict if row["metric"] == stuck.primary_memory.name else row for row in rows]


def classify_pair(this: Row, other: Row, job: Job) -> str | None:
    """Return the `kind` of comparison between two experiments of one benchmark, or None if there is none.

    `this` and `other` are rows of the `experiments` table, in which only sequential ones have a `rule`.
    """

    def has_primary(mix: Row, primary: Row) -> bool:
        """Return whether the experiment `mix` uses a mix whose primary model is that of `primary`."""
        return mix["model"] in job.mixes and job.get_members(mix["model"])[0] == primary["model"]

    # An experiment that stops on agreement has not made the attempts at which a pair is evaluated.
    if this["stops"] or other["stops"]:
        return None
    if (this["method"], this["variant"]) == (other["method"], other["variant"]):
        return "mix_vs_primary" if has_primary(this, other) else None
    is_related = this["model"] == other["model"] or has_primary(this, other) or has_primary(other, this)
    return "sequential_vs_parallel" if this["rule"] and other["independent"] and is_related else None


def compare_with_controls(tallies: ExperimentTallies) -> Iterator[tuple[str, Difference]]:
    """Yield the name of each control of the hit rate, and the hit rate's difference from it."""
    hit_rate = attractors.hit_by_4
    controls = {"independent": attractors.hit_by_4_independent, "shuffled": attractors.hit_by_4_shuffled}
    for kind, control in controls.items():
        paired = _PairedTallies(
            hit_rate.name, "attempts", tallies.row["attempts"], tallies[hit_rate], tallies[control]
        )
        if difference := paired.compute_difference(tallies, paired.this.has_data):
            yield kind, difference


@dataclass(frozen=True)
class _PairedTallies:
    """The per-problem tallies of one metric on both sides, at the point where they are compared."""

    metric: str
    matched: MatchedUnit
    matched_cost: float | None
    this: TallyMatrix
    other: TallyMatrix
    missing_bounds: tuple[float, float] | None = None

    def compute_difference(self, tallies: ExperimentTallies, problem_mask: Bools) -> Difference | None:
        """Compare the sides on the problems in `problem_mask` for which both have data.

        Return None if there are none. `tallies` only supplies the problem ids. For the relative cost, the
        value is the ratio of the two sides, and the effect is that ratio minus 1.
        """
        mask = problem_mask & self.this.has_data & self.other.has_data
        this, other = tallies.estimate_effect(self.this, mask), tallies.estimate_effect(self.other, mask)
        if not (this and other):
            return None
        difference = Difference(
            metric=self.metric,
            matched=self.matched,
            matched_cost=self.matched_cost,
            value=this.value,
            other_value=other.value,
            effect=this - other,
            missing_bounds=self.missing_bounds,
        )
        if self.metric != RELATIVE_COST:
            return difference
        if not other.value:
            return None
        ratio = this.value / other.value
        residuals = (this.residuals - ratio * other.residuals) / other.value  # The delta method for a ratio.
        effect = replace(this, value=ratio - 1, residuals=residuals, resolution=0, limits=(-1, inf))
        return replace(difference, value=ratio, other_value=1.0, effect=effect)


class ExperimentPair:
    """Two experiments of one benchmark, compared on the problems that both finished."""

    def __init__(self, this: ExperimentTallies, other: ExperimentTallies) -> None:
        self._this, self._other = this, other
        self._common_mask = this[outcomes.finished].has_data & other[outcomes.finished].has_data
        self._paired_tallies = [*self._pair_at_equal_attempts(), *self._pair_at_equal_cost()]
        self._full_length_differences = {item.metric: item for item in self.compare_at_full_length()}

    def compare_at_equal_cost(self, problem_mask: Bools | None = None) -> Iterator[Difference]:
        """Yield the differences at equal attempts, USD and tokens.

        With a `problem_mask`, they cover only those problems, and have no bounds for missing data.
        """
        for paired in self._paired_tallies:
            if problem_mask is None:
                if difference := paired.compute_difference(self._this, self._common_mask):
                    yield self._add_missing_bounds(difference)
            elif difference := paired.compute_difference(self._this, self._common_mask & problem_mask):
                yield replace(difference, missing_bounds=None)

    def compare_at_full_length(self) -> Iterator[Difference]:
        """Yield the differences in accuracy and coverage at each side's last attempt, regardless of cost."""
        for metric in (outcomes.accuracy, outcomes.coverage):
            this, other = self._get_common_tallies(metric)
            bounds = self._compute_missing_bounds(metric)
            paired = _PairedTallies(metric.name, "nothing", None, this, other, bounds)
            if difference := paired.compute_difference(self._this, self._common_mask):
                yield difference

    def compare_with_guessing(self, compute_guess_coverage: Callable[[Floats], Floats]) -> Difference | None:
        """Compare a mix's coverage with that of its primary model's independent samples plus guesses.

        The control gets all the mix's attempts as samples, and one guess for each answer of the mix's other
        models. `compute_guess_coverage` maps each problem's number of guesses to their coverage, or to NaN.
        """
        by_attempts = {item.metric: item for item in self._paired_tallies if item.matched == "attempts"}
        coverage = by_attempts.get(outcomes.coverage.name)
        if not (coverage and (attempts := coverage.matched_cost)):
            return None
        other_answers = self._this[stuck.other_model_share]
        other_model_share = (other_answers.numerator / np.maximum(other_answers.denominator, 1))[:, 0]
        guess_coverage = compute_guess_coverage(attempts * other_model_share)
        # The guesses can solve the trajectories that the samples leave unsolved.
        samples = coverage.other
        solved_by_guess = (samples.denominator - samples.numerator) * np.nan_to_num(guess_coverage)[:, None]
        control = replace(samples, numerator=samples.numerator + solved_by_guess)
        paired = replace(coverage, other=control, missing_bounds=None)
        difference = paired.compute_difference(self._this, self._common_mask & ~np.isnan(guess_coverage))
        return difference and replace(self._add_missing_bounds(difference), metric=COVERAGE_BEYOND_CHANCE)

    def count_solved(self, problem_names: Sequence[str]) -> Iterator[Row]:
        """Yield the pair's row of the `solved` table, if it has data.

        Seeds are paired in order, and each pair of trajectories is evaluated at the shorter one's attempts.
        """
        # In these tallies, the numerators are numbers of attempts, indexed by problem and seed.
        this_needed, other_needed = self._get_common_tallies(outcomes.attempts_needed)
        this_allowed, other_allowed = self._get_common_tallies(outcomes.attempts_allowed)
        seeds = np.s_[:, : min(this_allowed.last_point, other_allowed.last_point) + 1]
        attempts = np.minimum(this_allowed.numerator[seeds], other_allowed.numerator[seeds])
        is_known = attempts > 0
        if not is_known.any():
            return
        this_solved = (is_known & (this_needed.numerator[seeds] <= attempts)).any(axis=1)
        other_solved = (is_known & (other_needed.numerator[seeds] <= attempts)).any(axis=1)
        only_this, only_other = this_solved & ~other_solved, other_solved & ~this_solved
        yield {
            "attempts": int(attempts.max()),
            "both": int((this_solved & other_solved).sum()),
            "only_this": int(only_this.sum()),
            "only_other": int(only_other.sum()),
            "neither": int((is_known.any(axis=1) & ~this_solved & ~other_solved).sum()),
            "only_this_ids": list(compress(problem_names, only_this)),
            "only_other_ids": list(compress(problem_names, only_other)),
        }

    def _pair_at_equal_attempts(self) -> Iterator[_PairedTallies]:
        """Yield both sides' tallies at equal attempts, for each paired metric and for the relative cost."""
        this_planned, other_planned = self._this.row["attempts"], self._other.row["attempts"]
        planned_attempts = this_planned if this_planned == other_planned else None
        max_attempts = min(self._count_available_attempts(outcomes.coverage))
        for metric in (outcomes.coverage, outcomes.accuracy):
            this, other = (self._get_common_curve(side, metric) for side in (self._this, self._other))
            # A population has an output only at the end of a state, so use the last point common to both.
            points = np.intersect1d(this.points, other.points)
            if attempts := int(points[points <= max_attempts].max(initial=0)):
                this, other = this.select_point(attempts), other.select_point(attempts)
                bounds = self._compute_missing_bounds(metric) if attempts == planned_attempts else None
                yield _PairedTallies(metric.name, "attempts", attempts, this, other, bounds)
        yield self._pair_retention_tallies(max_attempts)
        for metric in METRICS.values():
            if metric.paired:
                this, other = self._this[metric], self._other[metric]
                bounds = self._compute_missing_bounds(metric)
                yield _PairedTallies(metric.name, "attempts", planned_attempts, this, other, bounds)
        if relative_cost := self._pair_cost_tallies(max_attempts):
            yield relative_cost

    def _pair_retention_tallies(self, attempts: int) -> _PairedTallies:
        """Return both sides' retention over the states that both reach, labelled as at `attempts`."""
        this, other = self._get_common_tallies(outcomes.retention_by_state)
        last_state = min(this.last_point, other.last_point)
        # The first state has no previous one from which to retain an answer.
        this, other = this.sum_range(2, last_state), other.sum_range(2, last_state)
        return _PairedTallies(outcomes.retention.name, "attempts", attempts, this, other)

    def _pair_cost_tallies(self, attempts: int) -> _PairedTallies | None:
        """Return both sides' USD per trajectory for the first `attempts`, or None if a price is unknown.

        The ratio of the two sides is the metric `relative_cost`.
        """
        totals = []
        for side in (self._this, self._other):
            usd = side[outcomes.usd_by_attempt]
            if usd.missing.any():
                return None
            trajectory_counts = usd.select_point(1).denominator  # Every trajectory has a first attempt.
            totals.append(replace(usd.sum_range(1, attempts), denominator=trajectory_counts))
        this, other = totals
        return _PairedTallies(RELATIVE_COST, "attempts", attempts, this, other)

    def _pair_at_equal_cost(self) -> Iterator[_PairedTallies]:
        """Yield both sides' coverage and accuracy at the cheaper side's total cost, in USD and in tokens."""
        for unit in _COST_UNITS:
            this_cost = self._this.compute_cumulative_cost(unit, self._common_mask)
            other_cost = self._other.compute_cumulative_cost(unit, self._common_mask)
            if this_cost is None or other_cost is None:
                continue
            for metric in (outcomes.coverage, outcomes.accuracy):
                this_attempts, other_attempts = self._count_available_attempts(metric)
                budget = min(
                    get_cost_after(this_cost, this_attempts), get_cost_after(other_cost, other_attempts)
                )
                interpolate = partial(
                    interpolate_at_budget, budget=budget, starts_at_zero=metric is outcomes.coverage
                )
                this = interpolate(self._get_common_curve(self._this, metric), this_cost)
                other = interpolate(self._get_common_curve(self._other, metric), other_cost)
                if this and other:
                    yield _PairedTallies(metric.name, unit, budget, this, other)

    def _count_available_attempts(self, metric: Metric) -> list[int]:
        """Return, for each side, the largest number of attempts at which `metric` can be evaluated.

        Against a sequential opponent, independent samples are pooled over all seeds, so the result can exceed
        one trajectory's attempts.
        """
        counts = []
        for side, opponent in ((self._this, self._other), (self._other, self._this)):
            last_point = max(0, self._get_common_curve(side, metric).last_point)
            is_opponent_sequential = bool(opponent.row["rule"])
            counts.append(last_point if is_opponent_sequential else min(last_point, side.row["attempts"]))
        return counts

    def _compute_missing_bounds(self, metric: Metric) -> tuple[float, float] | None:
        """Return the lowest and highest difference in `metric` that the missing data allows.

        Return None if nothing is missing, or if a side has no data.
        """
        this, other = self._this[metric], self._other[metric]
        if (this.missing.any() or other.missing.any()) and this.denominator.any() and other.denominator.any():
            return subtract_bounds(this.compute_missing_bounds(), other.compute_missing_bounds())
        return None

    def _add_missing_bounds(self, difference: Difference) -> Difference:
        """Return `difference` with bounds for missing data, if it has none and the full-length one has.

        Missing data is tallied only at full length. It is assumed to move an earlier point just as far.
        """
        at_full_length = self._full_length_differences.get(difference.metric)
        if difference.missing_bounds or not (at_full_length and at_full_length.missing_bounds):
            return difference
        lowest, highest = at_full_length.missing_bounds
        shift = difference.effect.value - at_full_length.effect.value
        return replace(difference, missing_bounds=(max(-1, lowest + shift), min(1, highest + shift)))

    def _get_common_tallies(self, metric: Metric) -> list[TallyMatrix]:
        """Return each side's tallies of `metric`, on the problems that both finished."""
        return [side[metric].filter_problems(self._common_mask) for side in (self._this, self._other)]

    def _get_common_curve(self, side: ExperimentTallies, metric: Metric) -> TallyMatrix:
        """Return the curve of `metric` by attempt for `side`, on the problems that both sides finished."""
        return side.get_scaling_curve(metric).filter_problems(self._common_mask)
