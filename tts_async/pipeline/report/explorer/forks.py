"""What the explorer shows of forks: where each arm starts, and its outcome at each fork point."""

from functools import lru_cache

import polars as pl

from tts_async.config.forks import find_control_arm
from tts_async.config.job import Experiment, Job
from tts_async.pipeline.analysis.forks.points import read_arms
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row
from tts_async.store.schemas import GROUP_COLUMNS

_OUTCOME_SCHEMA = {
    **dict.fromkeys(GROUP_COLUMNS, pl.String()),
    "seed": pl.Int32(),
    "outcome": pl.String(),
    "control_outcome": pl.String(),
    "start_best": pl.Float64(),  # The score that an answer must exceed to improve on the prefix.
}


def describe_fork(job: Job, arm: Experiment) -> Row | None:
    """Return the fork point, source and control of `arm`, or None if it is no fork.

    Arms with the same `origin` share their prefix.
    """
    if not (arm.fork and arm.source):
        return None
    control = find_control_arm(arm, job.experiments)
    return {
        "origin": arm.origin,
        "step": arm.fork.state,
        "where": arm.fork.where,
        "source": ExperimentLabel(*arm.source)._asdict(),
        "control": control and ExperimentLabel(*control.label)._asdict(),
    }


@lru_cache(1)
def read_fork_outcomes(results: Results) -> pl.DataFrame:
    """Return a row for each selected trajectory of each fork, with its `outcome` and its control's.

    An outcome is recovered, not_recovered, regressed, stayed_correct, or null if it is unknown.
    """
    frames = [
        arm.points.with_columns(
            *build_label_columns(arm.experiment),
            outcome=_classify_outcome(""),
            control_outcome=_classify_outcome("control_"),
        ).select(*_OUTCOME_SCHEMA)
        for arm in read_arms(results.run)
        if arm.experiment.fork
    ]
    return pl.concat([pl.DataFrame(schema=_OUTCOME_SCHEMA), *frames], how="vertical_relaxed")


def build_label_columns(experiment: Experiment) -> list[pl.Expr]:
    """Return the label of `experiment` as constant columns."""
    label = ExperimentLabel(*experiment.label)
    return [pl.lit(value).alias(name) for name, value in label._asdict().items()]


def _classify_outcome(column_prefix: str) -> pl.Expr:
    """Return the outcome from the rates with `column_prefix`. In a population, half of the outputs decide."""
    recovery, regression = (pl.col(f"{column_prefix}{name}_rate") for name in ("recovery", "regression"))
    return (
        pl.when("can_recover", recovery >= 0.5)
        .then(pl.lit("recovered"))
        .when("can_recover", recovery < 0.5)
        .then(pl.lit("not_recovered"))
        .when("can_regress", regression > 0.5)
        .then(pl.lit("regressed"))
        .when("can_regress", regression <= 0.5)
        .then(pl.lit("stayed_correct"))
    )
