"""Accuracy at a common budget, and the comparison of the most accurate configuration with its rivals."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import copysign
from statistics import median_low
from typing import NamedTuple, Self

import numpy as np

from tts_async.pipeline.analysis.group import Floats, Ints
from tts_async.pipeline.analysis.inference.comparisons import Comparison, Difference, subtract_bounds
from tts_async.pipeline.analysis.inference.estimates import (
    CostUnit,
    ExperimentTallies,
    Row,
    get_cost_after,
    interpolate_at_budget,
)
from tts_async.pipeline.analysis.inference.intervals import Correction, Effect
from tts_async.pipeline.analysis.metrics import outcomes
from tts_async.store.schemas import EXPERIMENT_COLUMNS

# An experiment's method, variant and model setting.
type Configuration = tuple[str, ...]
# Each configuration's accuracy at the common budget, by benchmark.
type BudgetAccuracies = dict[Configuration, dict[str, BudgetAccuracy]]


@dataclass(frozen=True)
class BudgetAccuracy:
    """An experiment's accuracy on each problem, at its benchmark's common budget."""

    problem_ids: Ints
    numerator: Floats
    denominator: Floats  # It is 0 for a problem without data.
    missing_count: float  # Trajectories whose accuracy is unknown.

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        """Return the accuracy on the problems of all `parts`."""
        return cls(
            problem_ids=np.concatenate([part.problem_ids for part in parts]),
            numerator=np.concatenate([part.numerator for part in parts]),
            denominator=np.concatenate([part.denominator for part in parts]),
            missing_count=sum(part.missing_count for part in parts),
        )

    @property
    def value(self) -> float:
        return float(self.numerator.sum() / self.denominator.sum())

    @property
    def measured_ids(self) -> Ints:
        """The ids of the problems that have data."""
        return self.problem_ids[self.denominator > 0]

    def compute_missing_bounds(self) -> tuple[float, float]:
        """Return the accuracy if all missing trajectories were incorrect, and if all were correct."""
        correct_count, total = float(self.numerator.sum()), float(self.denominator.sum()) + self.missing_count
        return correct_count / total, (correct_count + self.missing_count) / total

    def estimate_effect(self, problem_ids: Ints) -> Effect:
        """Return the accuracy on the problems with `problem_ids`."""
        mask = np.isin(self.problem_ids, problem_ids)
        return Effect.from_ratio(self.problem_ids[mask], self.numerator[mask], self.denominator[mask])


class BudgetResult(NamedTuple):
    accuracy: BudgetAccuracy
    spent: float  # The part of the budget that a trajectory uses on average.


@dataclass(frozen=True)
class TrajectoryCost:
    """An experiment's mean cost per trajectory, up to its first output and in total."""

    first_output: float
    total: float
    has_multiple_attempts: bool


def choose_cost_unit(experiments: list[Row]) -> CostUnit:
    """Return the first of USD, tokens and attempts that is known for all `experiments` with answers."""
    started = [experiment for experiment in experiments if experiment["answers"]]
    units: tuple[CostUnit, ...] = ("usd", "tokens")
    return next((unit for unit in units if all(experiment[unit] for experiment in started)), "attempts")


def compute_trajectory_cost(tallies: ExperimentTallies, unit: CostUnit) -> TrajectoryCost | None:
    """Return the experiment's mean cost in `unit`, or None if it is unknown or 0, or there is no accuracy."""
    curve, attempts = tallies.get_scaling_curve(outcomes.accuracy), tallies.row["attempts"]
    cost = tallies.compute_cumulative_cost(unit, curve.has_data)
    if cost is None or not curve.points.size or not (total := get_cost_after(cost, attempts)):
        return None
    return TrajectoryCost(
        first_output=get_cost_after(cost, curve.points[0]), total=total, has_multiple_attempts=attempts > 1
    )


def choose_common_budget(costs: list[TrajectoryCost]) -> float | None:
    """Return the median total cost, raised if necessary until two experiments have an output.

    The median ignores single-attempt experiments if there are others. The budget does not depend on any
    accuracy, so it favours no experiment.
    """
    if len(costs) < 2:
        return None
    totals = [cost.total for cost in costs if cost.has_multiple_attempts] or [cost.total for cost in costs]
    second_cheapest_output = sorted(cost.first_output for cost in costs)[1]
    return max(median_low(totals), second_cheapest_output)


def compute_budget_accuracy(tallies: ExperimentTallies, unit: CostUnit, budget: float) -> BudgetResult | None:
    """Return the experiment's result within `budget`, in `unit`, or None if it has no output by then.

    An experiment that costs less than `budget` is evaluated at its last attempt.
    """
    curve = tallies.get_scaling_curve(outcomes.accuracy)
    cost = tallies.compute_cumulative_cost(unit, curve.has_data)
    if cost is None or not (point := interpolate_at_budget(curve, cost, budget, starts_at_zero=False)):
        return None
    accuracy = BudgetAccuracy(
        problem_ids=tallies.problem_ids,
        numerator=point.numerator[:, 0] * point.has_data,
        denominator=point.denominator[:, 0] * point.has_data,
        missing_count=float(tallies[outcomes.accuracy].missing[:, 0].sum()),
    )
    return BudgetResult(accuracy, spent=min(budget, get_cost_after(cost, curve.last_point)))


def _choose_common_benchmarks(accuracies: BudgetAccuracies) -> set[str]:
    """Return all benchmarks if two configurations ran on all of them, or else the one with the most data."""
    benchmarks = {benchmark for by_benchmark in accuracies.values() for benchmark in by_benchmark}
    if sum(by_benchmark.keys() == benchmarks for by_benchmark in accuracies.values()) >= 2:
        return benchmarks
    sizes = dict.fromkeys(sorted(benchmarks), 0)
    for by_benchmark in accuracies.values():
        for benchmark, accuracy in by_benchmark.items():
            sizes[benchmark] += len(accuracy.measured_ids)
    return set(sorted(sizes, key=sizes.__getitem__)[-1:])


def select_leader_and_rival(
    leads: Mapping[Configuration, Mapping[Configuration, Difference]],
) -> tuple[Configuration, Configuration]:
    """Return the candidate whose least certain lead is the most certain, and the rival of that lead.

    `leads` has each candidate's difference from each of its rivals. A two-sided test of the leader against
    every rival needs no correction for having selected the leader.
    """

    def rank_lead(pair: tuple[Configuration, Configuration]) -> tuple[float, float]:
        row = leads[pair[0]][pair[1]].to_row(Correction())  # Its p-value allows for missing data.
        return copysign(1 - row["p"], row["difference"]), row["difference"]

    closest_pairs = (
        min(((candidate, rival) for rival in rivals), key=rank_lead) for candidate, rivals in leads.items()
    )
    return max(closest_pairs, key=rank_lead)


def find_best_value(accuracies: BudgetAccuracies, unit: CostUnit) -> Comparison | None:
    """Compare the most accurate configuration with the rival over which its lead is least certain."""
    benchmarks = sorted(_choose_common_benchmarks(accuracies))
    candidates = {
        configuration: BudgetAccuracy.from_parts([by_benchmark[benchmark] for benchmark in benchmarks])
        for configuration, by_benchmark in accuracies.items()
        if by_benchmark.keys() >= set(benchmarks)
    }
    if len(candidates) < 2:
        return None
    leader = max(candidates, key=lambda configuration: candidates[configuration].value)
    leads = {
        rival: lead
        for rival in sorted(candidates.keys() - {leader})
        if (lead := _compute_lead(candidates[leader], candidates[rival], unit))
    }
    if not leads:
        return None
    _, rival = select_leader_and_rival({leader: leads})
    benchmark = benchmarks[0] if len(benchmarks) == 1 else None
    leader_row = dict(zip(EXPERIMENT_COLUMNS, (benchmark, *leader), strict=True))
    rival_row = dict(zip(EXPERIMENT_COLUMNS, (benchmark, *rival), strict=True))
    return Comparison("best_value", leader_row, rival_row, leads[rival])


def _compute_lead(leader: BudgetAccuracy, rival: BudgetAccuracy, unit: CostUnit) -> Difference | None:
    """Return `leader` minus `rival` on the problems that both have, or None if there are none."""
    shared_ids = np.intersect1d(leader.measured_ids, rival.measured_ids)
    if not shared_ids.size:
        return None
    leader_effect, rival_effect = leader.estimate_effect(shared_ids), rival.estimate_effect(shared_ids)
    bounds = subtract_bounds(leader.compute_missing_bounds(), rival.compute_missing_bounds())
    return Difference(
        metric=outcomes.accuracy.name,
        matched=unit,
        matched_cost=None,
        value=leader_effect.value,
        other_value=rival_effect.value,
        effect=leader_effect - rival_effect,
        missing_bounds=bounds if leader.missing_count or rival.missing_count else None,
    )
