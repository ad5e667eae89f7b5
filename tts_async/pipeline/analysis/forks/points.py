"""The outcome of each arm at each fork point, beside the outcomes of its controls at the same point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import scipy

from tts_async.config.forks import find_control_arm
from tts_async.config.job import SCORE_TOLERANCE, Experiment, Job
from tts_async.pipeline.analysis.accounting import PICODOLLARS_PER_USD, build_cost_columns, sum_if_known
from tts_async.score import FAILURE_OUTCOMES
from tts_async.store.run import IN_PLAN, Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS

# The outcomes of a fork point, each with the column that says whether it applies there.
RATES = {
    "escape_rate": "has_final",
    "recovery_rate": "can_recover",
    "regression_rate": "can_regress",
    "solved_rate": "can_recover",
}
_POINT = ["problem", "seed"]
_SKIP_REASONS = ["not_selected", "source_ended"]
_ANSWER_COLUMNS = ("key", "step", "slot", "canonical", "outcome", "correct", "grade_score")


@dataclass(frozen=True)
class Arm:
    """An `experiment` and its `points`, with one row per selected fork point.

    The columns are `benchmark`, `problem`, `seed`, `complete`, `usd`, `tokens`, and the keys and values of
    RATES. Each rate also has a `control_` and a `restart_` column. An unknown value is null.
    """

    experiment: Experiment
    control: Experiment | None
    restart: Experiment | None
    points: pl.DataFrame
    answer_count: int


class _ArmDesign(NamedTuple):
    """An `arm` and the experiments that it is read with. A planted answer is its own `source`."""

    arm: Experiment
    source: Experiment
    control: Experiment | None  # None if it was dropped.
    restart: Experiment | None


def read_arms(run: Run) -> list[Arm]:
    """Return the arms of `run`, in job order."""
    job = run.manifest.job
    if not (designs := [_find_design(item, job) for item in job.experiments if item.origin]):
        return []
    reader = _PointReader(run, {item.label for design in designs for item in design if item})
    return [reader.read_arm(design) for design in designs]


def _find_design(arm: Experiment, job: Job) -> _ArmDesign:
    source = next((item for item in job.experiments if item.label == arm.source), arm)
    control = find_control_arm(arm, job.experiments)
    restart = job.find_control(source if arm.fork else control or arm)
    return _ArmDesign(arm, source, control, restart)


class _PointReader:
    """The planned trajectories, graded answers and call costs of some experiments of a run, without text."""

    def __init__(self, run: Run, labels: set[tuple[str, str, str, str]]) -> None:
        self._job = run.manifest.job
        involved = pl.DataFrame(list(labels), list(EXPERIMENT_COLUMNS), orient="row")
        skipped = run.open_table("ends").read().filter(pl.col("reason").is_in(_SKIP_REASONS))
        failures = run.failures().filter(stage="generate").group_by(TRAJECTORY_COLUMNS).agg(failed=True)
        plan = (
            run.read_plan()
            .join(involved, on=EXPERIMENT_COLUMNS, how="semi")
            .join(skipped, on=TRAJECTORY_COLUMNS, how="anti")
            .join(failures, on=TRAJECTORY_COLUMNS, how="left")
            .select(*TRAJECTORY_COLUMNS, "states", "answers", "population", pl.col("failed").fill_null(False))
        )

        def filter_planned(rows: pl.LazyFrame) -> pl.DataFrame:
            return rows.join(plan.lazy(), on=TRAJECTORY_COLUMNS).filter(IN_PLAN).collect(engine="streaming")

        answers = filter_planned(run.answers().select(*TRAJECTORY_COLUMNS, *_ANSWER_COLUMNS))
        answers = answers.join(run.open_table("outputs").read().select("key", "output"), on="key", how="left")
        is_score_only = pl.col("correct").is_null() & pl.col("grade_score").is_not_null()
        answers = answers.with_columns(
            is_scored=is_score_only.any().over("benchmark"),
            is_graded=pl.col("outcome").fill_null("pending") != "pending",
        ).sort("step", "slot")
        calls = run.calls().filter(stage="generate")
        calls = calls.select(*TRAJECTORY_COLUMNS, "step", "slot", *build_cost_columns(self._job))
        self._tables = {"plan": plan, "answers": answers, "calls": filter_planned(calls)}

    def select_rows(self, table: str, experiment: Experiment) -> pl.DataFrame:
        return self._tables[table].filter(**dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True)))

    def read_arm(self, design: _ArmDesign) -> Arm:
        arm, source, control, restart = design
        start = self.read_start(source, arm.fork_step or 1)
        points = self.read_outcomes(arm, start, arm)
        control_points = self.read_outcomes(control, start, arm) if control else points.clear()
        control_points = control_points.select(*_POINT, pl.col(*RATES, "complete").name.prefix("control_"))
        points = points.join(control_points, on=_POINT, how="left").with_columns(
            complete=pl.col("complete") & pl.col("control_complete").fill_null(True),
            benchmark=pl.lit(arm.benchmark),
        )
        answer_count = self.select_rows("answers", arm).height if arm.fork else 0
        return Arm(arm, control, restart, self.add_restart(points, restart).sort(_POINT), answer_count)

    def read_start(self, source: Experiment, step: int) -> pl.DataFrame:
        """Return the final answer and best score so far of each trajectory of `source` at `step`."""
        answers = self.select_rows("answers", source).filter(pl.col("step") <= step)
        best = pl.col("grade_score").max()
        scale = pl.min_horizontal(best.abs(), best - pl.col("grade_score").min())
        prefixes = answers.group_by(_POINT).agg(
            pl.col("is_scored").any(),
            # A score must exceed this to be a new best one.
            start_best=(best + SCORE_TOLERANCE * scale).fill_null(-np.inf),
            has_start=(pl.col("is_graded") & (pl.col("step") == step)).sum() >= source.population,
        )
        # The most common final answer of the outputs. Ties go to the lowest slot, as in generation.
        votes = pl.col("canonical").count().over(*_POINT, "canonical")
        modes = (
            answers.filter(pl.col("step") == step, _is_output(source))
            .sort(votes, "slot", descending=[True, False])
            .unique(_POINT, keep="first")
            .select(*_POINT, start_final="canonical", start_correct="correct")
        )
        scored = pl.col("is_scored")
        return (
            self.select_rows("plan", source)
            .select(*_POINT, source_failed="failed")
            .join(prefixes, on=_POINT, how="left")
            .join(modes, on=_POINT, how="left")
            .with_columns(pl.col("has_start", "is_scored").fill_null(False))
            .with_columns(
                has_final=pl.col("has_start") & pl.col("start_final").is_not_null(),
                can_recover=(pl.col("has_start") & (scored | ~pl.col("start_correct"))).fill_null(False),
                can_regress=(pl.col("has_start") & ~scored & pl.col("start_correct")).fill_null(False),
            )
        )

    def read_outcomes(self, experiment: Experiment, start: pl.DataFrame, arm: Experiment) -> pl.DataFrame:
        """Return `start` with the outcomes and costs of `experiment` over the states of `arm`."""
        first_step = (arm.fork_step or 1) + 1
        in_range = pl.col("step").is_between(first_step, arm.states)
        last_step = pl.col("states").clip(None, arm.states)
        is_last = (pl.col("step") == last_step) & _is_output(experiment)
        outcomes = (
            self.select_rows("answers", experiment)
            .filter(in_range)
            .join(start.drop("is_scored"), on=_POINT)
            .group_by(_POINT)
            .agg(
                graded_count=pl.col("is_graded").sum(),
                stored_count=pl.len(),
                escaped=_HAS_ESCAPED.filter(is_last).mean(),
                accuracy=pl.col("correct").filter(is_last).mean(),
                solved=_IS_SUCCESS.any(ignore_nulls=False),
            )
        )
        calls = self.select_rows("calls", experiment).filter(in_range)
        costs = calls.group_by(_POINT).agg(sum_if_known("usd") / PICODOLLARS_PER_USD, sum_if_known("tokens"))
        expected_count = ((last_step - first_step + 1) * experiment.population).clip(0)
        is_finished = pl.col("has_start") & (pl.col("graded_count") >= expected_count)
        # A method that ends at once keeps the fork state as its last.
        is_empty = expected_count == 0
        accuracy = pl.when(is_empty).then(pl.col("start_correct").cast(pl.Float64)).otherwise("accuracy")
        solved = pl.when(is_empty).then(False).otherwise("solved").cast(pl.Float64)
        rates = {
            "escape_rate": pl.when(is_empty).then(0.0).otherwise("escaped"),
            "recovery_rate": pl.when("is_scored").then(solved).otherwise(accuracy),
            "regression_rate": 1 - accuracy,
            "solved_rate": solved,
        }
        has_failed = pl.col("failed") | (pl.col("source_failed") & ~pl.col("has_start"))
        return (
            self.select_rows("plan", experiment)
            .select(*_POINT, "states", "failed")
            .join(start, on=_POINT)
            .join(outcomes, on=_POINT, how="left")
            .join(costs, on=_POINT, how="left")
            .with_columns(pl.col("graded_count", "stored_count").fill_null(0))
            .with_columns(
                pl.when(pl.col("stored_count") > 0).then(pl.col("usd", "tokens")).otherwise(0),
                complete=is_finished | has_failed,
                **{name: pl.when(is_finished).then(rate) for name, rate in rates.items()},
            )
        )

    def add_restart(self, points: pl.DataFrame, restart: Experiment | None) -> pl.DataFrame:
        """Return `points` with the rates of the independent samples of `restart`, read like an arm's.

        An arm's last state is compared with one sample. Its success in any state is compared with as many
        samples as cost the same, and is unknown if fewer are stored.
        """
        if restart is None:
            return points.with_columns(pl.lit(None, pl.Float64).alias(f"restart_{name}") for name in RATES)
        samples = self.select_rows("answers", restart)
        rates = (
            points.select(*_POINT, "start_final", "start_best")
            .join(samples.filter("is_graded").drop("seed"), on="problem")
            .group_by(_POINT)
            .agg(
                restart_escape_rate=_HAS_ESCAPED.mean(),
                restart_accuracy=pl.col("correct").mean(),
                sample_count=_IS_SUCCESS.count(),
                success_count=_IS_SUCCESS.sum(),
            )
        )
        points = points.join(rates, on=_POINT, how="left")
        draw_count = _count_affordable_samples(points, self.select_rows("calls", restart), samples.height)
        total, successes = (
            points[name].cast(pl.Float64).to_numpy() for name in ("sample_count", "success_count")
        )
        # The hypergeometric probability is NaN if there are fewer samples than draws.
        coverage = pl.Series(1 - scipy.stats.hypergeom.pmf(0, total, successes, draw_count)).fill_nan(None)
        return points.with_columns(
            restart_recovery_rate=pl.when("is_scored").then(coverage).otherwise("restart_accuracy"),
            restart_regression_rate=1 - pl.col("restart_accuracy"),
            restart_solved_rate=coverage,
        )


def _count_affordable_samples(points: pl.DataFrame, calls: pl.DataFrame, sample_count: int) -> float:
    """Return how many samples cost as much as one of `points`, or NaN if that is unknown.

    `calls` are those that generated `sample_count` independent samples.
    """
    finished = points.drop_nulls("solved_rate")
    for unit, scale in (("usd", PICODOLLARS_PER_USD), ("tokens", 1)):
        arm_cost, restart_cost = (frame.select(sum_if_known(unit)).item() for frame in (finished, calls))
        if arm_cost and restart_cost and sample_count:
            cost_per_point, cost_per_sample = arm_cost / finished.height, restart_cost / scale / sample_count
            return max(1, round(float(cost_per_point / cost_per_sample)))
    return np.nan


def _is_output(experiment: Experiment) -> pl.Expr:
    return pl.col("output").fill_null(not experiment.own_output)


# A reply without a final answer has not changed it.
_HAS_ESCAPED = (pl.col("canonical") != pl.col("start_final")).fill_null(False)
_IS_IMPROVEMENT = pl.col("grade_score") > pl.col("start_best")
# Null if the grader failed. An answer that it graded without a value is not a success.
_IS_SUCCESS = pl.when(~pl.col("outcome").is_in(FAILURE_OUTCOMES)).then(
    pl.when("is_scored").then(_IS_IMPROVEMENT).otherwise("correct").fill_null(False)
)
