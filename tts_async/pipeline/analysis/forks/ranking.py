"""The ranking of arms that share their fork points, by recoveries beyond the control's per cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import copysign, inf
from typing import Literal

import polars as pl

from tts_async.config.job import Experiment
from tts_async.pipeline.analysis.forks.points import Arm
from tts_async.pipeline.analysis.forks.rates import GUESSING, POINT_COLUMNS, estimate_ratio, get_label_row
from tts_async.pipeline.analysis.inference.comparisons import Comparison, Difference

GAIN = "recovery_gain"  # The recoveries beyond the control's, per USD or per million output tokens.
type _CostUnit = Literal["usd", "tokens"]
_COST_SCALES: dict[_CostUnit, float] = {"usd": 1, "tokens": 1e6}  # In order of preference.


def rank_arms(arms: Sequence[Arm], control: Experiment) -> Iterator[Comparison]:
    """Yield the gain of each of `arms` over `control`, and the leader's margin if there are several arms.

    The margin is over the alternative that is hardest to rule out: another arm, the control or guessing. A
    two-sided test of that one difference verifies the leader's rank without a correction for selecting it
    (Hung and Fithian, 2019). A one-sided test would double the error rate if two arms are tied.
    """
    frames = _select_common_points(arms)
    unit = next((unit for unit in _COST_SCALES if all(_has_cost(frame, unit) for frame in frames)), None)
    if unit is None:
        return
    control_row, rows = get_label_row(control), [get_label_row(arm.experiment) for arm in arms]
    if frames[0]["benchmark"].n_unique() > 1:
        rows = [row | {"benchmark": None} for row in rows]
    values = [
        Comparison("fork_value", row, control_row, _estimate_gain(frame, "control", unit))
        for row, frame in zip(rows, frames, strict=True)
    ]
    yield from values
    if len(arms) == 1:
        return
    leader, leader_points = max(zip(values, frames, strict=True), key=lambda pair: pair[0].difference.value)
    margins = [
        (control_row, leader.difference),
        (control_row | {"model": GUESSING}, _estimate_gain(leader_points, GUESSING, unit)),
    ]
    margins += [
        (rival.this, _subtract_gains(leader.difference, rival.difference))
        for rival in values
        if rival is not leader
    ]
    alternative, margin = min(margins, key=lambda pair: _compute_worst_statistic(pair[1]))
    yield Comparison("fork_leader", leader.this, alternative, margin)


def _select_common_points(arms: Sequence[Arm]) -> list[pl.DataFrame]:
    """Return the points of each of `arms` at which all of them can recover."""
    eligible = [arm.points.filter("can_recover") for arm in arms]
    arm_counts = pl.concat(points.select(POINT_COLUMNS) for points in eligible).group_by(POINT_COLUMNS).len()
    common = arm_counts.filter(len=len(arms))
    return [points.join(common, on=POINT_COLUMNS, how="semi").sort(POINT_COLUMNS) for points in eligible]


def _has_cost(points: pl.DataFrame, unit: _CostUnit) -> bool:
    return not points[unit].has_nulls() and bool(points[unit].sum())


def _estimate_gain(points: pl.DataFrame, baseline: str, unit: _CostUnit) -> Difference:
    """Return the recoveries at `points` beyond those of `baseline`, per cost in `unit`."""
    gain = pl.col("recovery_rate") - pl.col(f"{baseline}_recovery_rate")
    effect = estimate_ratio(points, gain.fill_null(0), pl.col(unit) / _COST_SCALES[unit])
    # `resolution` is the change that one recovery causes, and each unknown outcome could be one.
    uncertainty = points.select(gain.null_count()).item() * effect.resolution
    bounds = (effect.value - uncertainty, effect.value + uncertainty) if uncertainty else None
    return Difference(GAIN, unit, None, effect.value, 0, replace(effect, limits=(-inf, inf)), bounds)


def _subtract_gains(gain: Difference, other: Difference) -> Difference:
    (low, high), (other_low, other_high) = (item.missing_bounds or [item.value] * 2 for item in (gain, other))
    bounds = (low - other_high, high - other_low) if gain.missing_bounds or other.missing_bounds else None
    return replace(gain, other_value=other.value, effect=gain.effect - other.effect, missing_bounds=bounds)


def _compute_worst_statistic(margin: Difference) -> float:
    """Return the signed t statistic of `margin`, with all missing outcomes against the leader."""
    effect = replace(margin.effect, value=min(margin.missing_bounds or [margin.effect.value]))
    return copysign(effect.t_statistic, effect.value)
