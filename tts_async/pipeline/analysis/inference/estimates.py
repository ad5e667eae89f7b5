"""Estimates of one experiment's metrics and curves, computed from its groups' tallies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl

from tts_async.config.analysis import AnalysisSettings
from tts_async.pipeline.analysis.group import Bools, Floats, Ints
from tts_async.pipeline.analysis.inference.intervals import Bootstrap, Effect
from tts_async.pipeline.analysis.metrics import METRICS, attractors, outcomes
from tts_async.pipeline.analysis.metrics.metric import Metric
from tts_async.pipeline.analysis.search.group_search import list_variations
from tts_async.store.schemas import EXPERIMENT_COLUMNS

type Row = dict[str, Any]
type CostUnit = Literal["attempts", "tokens", "usd"]
_COST_METRICS = {"tokens": outcomes.tokens_by_attempt, "usd": outcomes.usd_by_attempt}
# A curve over pooled samples has at most this many points beyond one trajectory's attempts.
_MAX_EXTRA_POINTS = 40
# Each point takes a full bootstrap sample, and a tree can have a million attempts.
_MAX_CURVE_POINTS = 2000


def get_label_columns(experiment: Row) -> Row:
    """Return the benchmark, method, variant and model setting of the row `experiment`, by column name."""
    return {column: experiment[column] for column in EXPERIMENT_COLUMNS}


def get_label_tuple(experiment: Row) -> tuple[str, ...]:
    """Return the benchmark, method, variant and model setting of the row `experiment`."""
    return tuple(experiment[column] for column in EXPERIMENT_COLUMNS)


class CostCurve(NamedTuple):
    """A curve of coverage or accuracy whose x axis is tokens or USD instead of attempts."""

    metric: Metric
    unit: CostUnit


COST_CURVES = {
    "coverage_by_tokens": CostCurve(outcomes.coverage, "tokens"),
    "coverage_by_usd": CostCurve(outcomes.coverage, "usd"),
    "accuracy_by_tokens": CostCurve(outcomes.accuracy, "tokens"),
    "accuracy_by_usd": CostCurve(outcomes.accuracy, "usd"),
}


@dataclass(frozen=True)
class TallyMatrix:
    """One metric's tallies, with a row per problem and a column per value of x, beginning at `start`."""

    start: int
    numerator: Floats
    denominator: Floats
    has_data: Bools  # One entry per problem.
    missing: Floats  # One row of `Tally.missing` per problem.
    is_bounded: bool = True  # False for a metric of the kind "mean".

    @classmethod
    def from_arrays(cls, numerator: Floats, denominator: Floats) -> Self:
        """Return a single-column matrix with no missing data, from arrays with one entry per problem."""
        return cls(
            start=0,
            numerator=numerator[:, None],
            denominator=denominator[:, None],
            has_data=denominator > 0,
            missing=np.zeros((len(denominator), 3)),
        )

    @cached_property
    def points(self) -> Ints:
        """The values of x that have data."""
        return np.flatnonzero(self.denominator.any(axis=0)) + self.start

    @property
    def last_point(self) -> int:
        """The largest x that has data, or `start` - 1 if none has."""
        return int(self.points.max(initial=self.start - 1))

    def filter_problems(self, mask: Bools) -> Self:
        """Return the matrix with no data for the problems outside `mask`."""
        if not (self.has_data & ~mask).any():
            return self
        return replace(
            self,
            numerator=np.where(mask[:, None], self.numerator, 0),
            denominator=self.denominator * mask[:, None],
            has_data=self.has_data & mask,
        )

    def sum_range(self, first_x: int, last_x: int) -> Self:
        """Return a single-column matrix with the sums from `first_x` to `last_x` inclusive."""
        columns = slice(max(0, first_x - self.start), max(0, last_x + 1 - self.start))
        numerator = self.numerator[:, columns].sum(axis=1, keepdims=True)
        denominator = self.denominator[:, columns].sum(axis=1, keepdims=True)
        return replace(
            self, start=0, numerator=numerator, denominator=denominator, has_data=denominator[:, 0] > 0
        )

    def select_point(self, x: int) -> Self:
        """Return a single-column matrix with the tallies at `x`."""
        return self.sum_range(x, x)

    def filter_points(self, points: Ints) -> Self:
        """Return the matrix with no data at any x outside `points`."""
        all_points = np.arange(self.denominator.shape[1]) + self.start
        return replace(self, denominator=self.denominator * np.isin(all_points, points))

    def compute_missing_bounds(self) -> tuple[float, float]:
        """Return the smallest and largest value that the proportion could have if no data were missing."""
        missing_count, min_increase, max_increase = self.missing.sum(axis=0)
        numerator, denominator = self.numerator.sum(), self.denominator.sum() + missing_count
        lowest, highest = (numerator + min_increase) / denominator, (numerator + max_increase) / denominator
        return float(lowest), float(highest)


class ExperimentTallies:
    """One experiment's row of the `experiments` table, and a `TallyMatrix` for each metric."""

    def __init__(self, row: Row, tallies: pl.DataFrame, problem_ids: Ints) -> None:
        """Index `tallies`, the experiment's rows of the table of that name, by metric.

        Their additional column `problem_index` is an index into `problem_ids`, which has the id of each
        problem's cluster.
        """
        self.row, self.problem_ids = row, problem_ids
        tallies = tallies.sort("name")
        # After the sort, each metric's tallies are consecutive rows, which one slice selects.
        names, row_counts = tallies["name"].rle().struct.unnest().select("value", "len")
        self._rows_by_metric = {
            name: slice(stop - row_count, stop)
            for name, row_count, stop in zip(names, row_counts, row_counts.cum_sum(), strict=True)
        }
        # These arrays have one entry per tally.
        self._problem_indices = tallies["problem_index"].to_numpy()
        self._first_x = tallies["start"].to_numpy()
        self._missing = tallies.select("absent", "least", "most").to_numpy()
        # These have the points of all tallies, end to end. Tally i begins at `_offsets[i]`.
        self._numerators = tallies["count"].explode().drop_nulls().to_numpy()
        self._denominators = tallies["n"].explode().drop_nulls().to_numpy()
        lengths = tallies["n"].list.len().to_numpy()
        self._offsets = np.cumulative_sum(lengths, dtype=np.intp, include_initial=True)
        self._matrices: dict[str, TallyMatrix] = {}

    def __getitem__(self, metric: Metric) -> TallyMatrix:
        if metric.name not in self._matrices:
            self._matrices[metric.name] = self._build_matrix(metric)
        return self._matrices[metric.name]

    def _build_matrix(self, metric: Metric) -> TallyMatrix:
        """Scatter the stored tallies of `metric` into a dense matrix, indexed by problem and x."""
        rows = self._rows_by_metric.get(metric.name, slice(0, 0))
        problem_indices, offsets = self._problem_indices[rows], self._offsets[rows.start : rows.stop + 1]
        lengths = np.diff(offsets)
        # The index of each of the metric's points in the flat arrays, and its x.
        points = np.arange(offsets[0], offsets[-1])
        x = points + np.repeat(self._first_x[rows] - offsets[:-1], lengths)
        first_x, last_x = (int(x.min()), int(x.max())) if x.size else (0, 0)

        numerator, denominator = np.zeros((2, len(self.problem_ids), last_x - first_x + 1))
        cells = np.repeat(problem_indices, lengths), x - first_x
        numerator[cells], denominator[cells] = self._numerators[points], self._denominators[points]
        if metric.cumulative:  # Extend each problem's last value and its denominator over all x.
            numerator = np.maximum.accumulate(numerator, axis=1)
            denominator[:] = denominator.max(axis=1, keepdims=True)

        has_data = np.asarray(denominator.any(axis=1))
        # If independent samples always agree, an excess has denominator 0, but its numerator still counts.
        has_data[problem_indices] |= metric.kind == "excess"
        missing = np.zeros((len(self.problem_ids), 3))
        missing[problem_indices] = self._missing[rows]
        return TallyMatrix(first_x, numerator, denominator, has_data, missing, metric.kind != "mean")

    @cached_property
    def is_majority_vote(self) -> bool:
        """Whether the method's output always equals a majority vote over independent samples."""
        differing = self[outcomes.own_choice]
        return bool(differing.denominator.any() and not differing.numerator.any())

    def get_scaling_curve(self, metric: Metric) -> TallyMatrix:
        """Return `metric` (coverage or accuracy) by attempt, pooling the samples of all seeds if possible."""
        if metric is outcomes.coverage:
            pooled = self[outcomes.pass_at_k]
            return (
                self.trim_pooled_curve(pooled)
                if pooled.has_data.any()
                else self[outcomes.coverage_by_attempt]
            )
        if self.is_majority_vote:
            return self.trim_pooled_curve(self[outcomes.majority_at_k])
        return self[outcomes.accuracy_by_attempt]

    def trim_pooled_curve(self, pooled: TallyMatrix) -> TallyMatrix:
        """Cut `pooled`, a curve over the samples of all seeds, where some problem has no more samples.

        The points up to one trajectory's number of attempts are always kept.
        """
        is_complete = pooled.denominator[pooled.has_data].all(axis=0)
        width = max(int(np.logical_and.accumulate(is_complete).sum()), self.row["attempts"])
        return replace(
            pooled, numerator=pooled.numerator[:, :width], denominator=pooled.denominator[:, :width]
        )

    def compute_cumulative_cost(self, unit: CostUnit, problem_mask: Bools) -> Floats | None:
        """Return the mean cost in `unit` of a trajectory after 0, 1, 2, ... attempts.

        The mean is over the problems in `problem_mask`. Return None if a cost is unknown, or all are 0.
        """
        if unit == "attempts":
            return np.arange(1.0 + self.get_scaling_curve(outcomes.coverage).denominator.shape[1])
        costs = self[_COST_METRICS[unit]]
        totals, counts = problem_mask @ costs.numerator, problem_mask @ costs.denominator
        if costs.missing[problem_mask].any() or not totals.any():
            return None
        return np.cumulative_sum(totals / np.maximum(counts, 1), include_initial=True)

    def estimate_effect(self, matrix: TallyMatrix, problem_mask: Bools | None = None) -> Effect | None:
        """Return the ratio of the sums of the single-column `matrix`, or None if its denominator is 0.

        The sums are over the problems in `problem_mask`, or by default over all that have data.
        """
        mask = matrix.has_data if problem_mask is None else problem_mask
        numerator, denominator = matrix.numerator[mask, 0], matrix.denominator[mask, 0]
        if not denominator.any():
            return None
        return Effect.from_ratio(self.problem_ids[mask], numerator, denominator, is_bounded=matrix.is_bounded)


def get_cost_after(cumulative_cost: Floats, attempts: int) -> float:
    """Return the entry of `cumulative_cost` for `attempts`, or its last one if it has fewer attempts."""
    return float(cumulative_cost[min(attempts, len(cumulative_cost) - 1)])


def interpolate_at_budget(
    curve: TallyMatrix, cumulative_cost: Floats, budget: float, *, starts_at_zero: bool
) -> TallyMatrix | None:
    """Return the value of `curve` at the point where `cumulative_cost` reaches `budget`.

    Between two points, interpolate linearly, as if a fraction of the trajectories continued to the next one.
    After the last point, the value is constant. Before the first point, the result is None, unless
    `starts_at_zero` says that the curve begins at 0.
    """
    points = curve.points[curve.points < len(cumulative_cost)]
    if not points.size:
        return None
    costs = cumulative_cost[points]
    # The number of points within the budget. The factor allows for rounding errors in the costs.
    affordable_count = int(costs.searchsorted(budget * (1 + 1e-9), "right"))
    if not affordable_count:
        first = curve.select_point(points[0])
        return replace(first, numerator=budget / costs[0] * first.numerator) if starts_at_zero else None
    before, cost_before = curve.select_point(points[affordable_count - 1]), costs[affordable_count - 1]
    if affordable_count == len(points) or budget <= cost_before:
        return before
    after, cost_after = curve.select_point(points[affordable_count]), costs[affordable_count]
    fraction = (budget - cost_before) / (cost_after - cost_before)
    # Rescale the earlier numerator to the later point's denominator, which the result uses.
    numerator_before = before.numerator / np.maximum(before.denominator, 1) * after.denominator
    return replace(after, numerator=(1 - fraction) * numerator_before + fraction * after.numerator)


def estimate_proportions(matrix: TallyMatrix, bootstrap: Bootstrap) -> list[Row]:
    """Return one row with the proportion and its interval for each x of `matrix` that has data."""
    if not matrix.points.size:
        return []
    # A long curve is thinned. The stride counts back from the last point, so that it is kept.
    stride = ceil(matrix.points.size / _MAX_CURVE_POINTS)
    points = matrix.points[::-stride][::-1]
    column_indices = points - matrix.start
    numerator, denominator = matrix.numerator[:, column_indices], matrix.denominator[:, column_indices]
    draws = bootstrap.draw_proportion(numerator, denominator)
    low, high = draws.compute_interval()
    columns = {
        "x": points,
        "value": draws.value,
        "low": low,
        "high": high,
        "count": numerator.sum(axis=0),
        "n": denominator.sum(axis=0).astype(int),
        "problems": (bootstrap.sum_clusters(denominator) > 0).sum(axis=0),
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def estimate_metrics(tallies: ExperimentTallies, bootstrap: Bootstrap, problem_mask: Bools) -> Iterator[Row]:
    """Yield the experiment's rows of the `metrics` table, over the problems in `problem_mask`."""
    for metric in METRICS.values():
        if metric.kind in ("curve", "auxiliary"):
            continue
        matrix = tallies[metric].filter_problems(problem_mask)
        if metric.kind == "proportion":
            matrix = replace(matrix, missing=matrix.missing * problem_mask[:, None])
            for row in estimate_proportions(matrix, bootstrap):
                if matrix.missing.any():
                    row["least"], row["most"] = matrix.compute_missing_bounds()
                yield row | {"metric": metric.name}
        elif effect := tallies.estimate_effect(matrix):
            yield _build_effect_row(effect) | {"metric": metric.name}


def _build_effect_row(effect: Effect) -> Row:
    """Return the estimate columns of an excess or a mean, for which `n` is the number of problems."""
    low, high = effect.compute_interval()
    problem_count = len(effect.problem_ids)
    return {
        "value": effect.value,
        "low": low,
        "high": high,
        "count": effect.value * problem_count,
        "n": problem_count,
        "problems": problem_count,
    }


def estimate_curves(tallies: ExperimentTallies, bootstrap: Bootstrap) -> Iterator[Row]:
    """Yield the experiment's rows of the `curves` table."""
    curves = {
        name: estimate_proportions(_select_curve_points(tallies, metric), bootstrap)
        for name, metric in METRICS.items()
        if metric.kind == "curve"
    }
    if tallies.is_majority_vote:
        curves[outcomes.accuracy_by_attempt.name] = curves[outcomes.majority_at_k.name]
    by_attempt = {
        outcomes.coverage: curves[outcomes.pass_at_k.name] or curves[outcomes.coverage_by_attempt.name],
        outcomes.accuracy: curves[outcomes.accuracy_by_attempt.name],
    }
    # A cost curve has the points of the curve by attempt, each with the mean cost of that many attempts as x.
    for name, (metric, unit) in COST_CURVES.items():
        cost = tallies.compute_cumulative_cost(unit, tallies.get_scaling_curve(metric).has_data)
        if cost is not None:
            curves[name] = [row | {"x": cost[row["x"]]} for row in by_attempt[metric] if row["x"] < len(cost)]
    return (row | {"curve": name} for name, rows in curves.items() for row in rows)


def _select_curve_points(tallies: ExperimentTallies, metric: Metric) -> TallyMatrix:
    """Return the tallies of the curve `metric`.

    A curve over the samples of all seeds can be long, so it is thinned beyond one trajectory's attempts.
    """
    if metric not in (outcomes.pass_at_k, outcomes.majority_at_k):
        return tallies[metric]
    pooled, attempts = tallies.trim_pooled_curve(tallies[metric]), tallies.row["attempts"]
    extra_points = np.linspace(attempts, max(attempts, pooled.last_point), _MAX_EXTRA_POINTS + 1).round()
    return pooled.filter_points(np.append(np.arange(1, attempts), extra_points))


def estimate_stability(
    tallies: ExperimentTallies, bootstrap: Bootstrap, settings: AnalysisSettings
) -> Iterator[Row]:
    """Yield the experiment's rows of the `stability` table: its hit rate under variations of `settings`."""
    varied, variations = tallies[attractors.hit_by_4_varied], list_variations(settings)
    for row in estimate_proportions(varied, bootstrap):
        variation_index = row["x"]
        # The hit rate with unchanged settings, on the problems on which this variation was tried.
        problem_mask = varied.select_point(variation_index).has_data
        unchanged = tallies[attractors.hit_by_4].filter_problems(problem_mask)
        base = unchanged.numerator.sum() / unchanged.denominator.sum()
        comparison = {"base": base, "mean": (row["value"] + base) / 2, "spread": abs(row["value"] - base) / 2}
        yield row | comparison | variations[variation_index]._asdict()
