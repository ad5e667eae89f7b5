"""Estimates over the fork points of an arm: its rates, and their paired differences from a baseline."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from tts_async.config.job import Experiment
from tts_async.pipeline.analysis.forks.points import RATES, Arm
from tts_async.pipeline.analysis.inference.comparisons import Difference
from tts_async.pipeline.analysis.inference.estimates import Row
from tts_async.pipeline.analysis.inference.intervals import Effect
from tts_async.store.schemas import EXPERIMENT_COLUMNS

GUESSING = "guessing"
POINT_COLUMNS = ["benchmark", "problem", "seed"]


def get_label_row(experiment: Experiment) -> Row:
    return dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True))


def restrict_to_sample(arm: Arm, sample: pl.DataFrame) -> Arm:
    """Return `arm` with only its points in the completed prefix of `sample`, each with its `cluster`."""
    problems = sample.filter("in_prefix", benchmark=arm.experiment.benchmark).select("problem", "cluster")
    return replace(arm, points=arm.points.join(problems, on="problem", maintain_order="left"))


def estimate_ratio(points: pl.DataFrame, numerator: pl.Expr, denominator: pl.Expr | None = None) -> Effect:
    """Return the ratio of two sums over `points`, or a mean, with an error that is clustered by problem."""
    values = points.select(numerator).to_series().to_numpy()
    weights = (
        np.ones(len(values)) if denominator is None else points.select(denominator).to_series().to_numpy()
    )
    return Effect.from_ratio(points["cluster"].to_numpy(), values, weights)


def estimate_rates(points: pl.DataFrame) -> Iterator[Row]:
    """Yield a row of the `metrics` table for each of RATES that is known at one of `points` or more."""
    for name, condition in RATES.items():
        eligible = points.filter(condition)
        if (known := eligible.drop_nulls(name)).height:
            effect = estimate_ratio(known, pl.col(name))
            low, high = effect.compute_proportion_interval()
            count = effect.value * known.height
            row = {"metric": name, "value": effect.value, "low": low, "high": high, "count": count}
            if missing_count := eligible.height - known.height:
                row |= {"least": count / eligible.height, "most": (count + missing_count) / eligible.height}
            yield row | {"n": known.height, "problems": len(effect.problem_ids)}


def estimate_differences(points: pl.DataFrame, baseline: str) -> Iterator[Difference]:
    """Yield each of RATES minus the column of `points` that has its name with the prefix `baseline`."""
    for name, condition in RATES.items():
        if (baseline_name := f"{baseline}_{name}") not in points.columns:
            continue
        eligible = points.filter(condition)
        if (known := eligible.drop_nulls([name, baseline_name])).is_empty():
            continue
        rate, baseline_rate = pl.col(name), pl.col(baseline_name)
        value, baseline_value = known.select(rate.mean(), baseline_rate.mean()).row(0)
        bounds = eligible.select(
            least=(rate.fill_null(0) - baseline_rate.fill_null(1)).mean(),
            most=(rate.fill_null(1) - baseline_rate.fill_null(0)).mean(),
        ).row(0)
        effect = replace(estimate_ratio(known, rate - baseline_rate), has_rare_outcomes=True)
        missing_bounds = bounds if known.height < eligible.height else None
        yield Difference(name, "attempts", None, value, baseline_value, effect, missing_bounds)
