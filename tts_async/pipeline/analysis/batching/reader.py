"""Splits a run's plan into batches of whole problems, and collects each batch's stored rows.

Rows are stored in arrival order. One pass over each table partitions them on disk: first by key, to join
answers with their grades and vector keys, and then by batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import polars as pl
import pyarrow.parquet as pq

from tts_async.messages import TRUNCATED_REASONS
from tts_async.pipeline.analysis.accounting import (
    CALL_COLUMNS,
    IMPORTED_CALL_COLUMNS,
    PICODOLLARS_PER_USD,
    build_cost_columns,
    count_usage,
    describe_imported_calls,
    sum_if_known,
)
from tts_async.pipeline.analysis.batching.seed_blocks import count_seed_blocks
from tts_async.pipeline.analysis.batching.spill import Spill, combine_frames
from tts_async.store.run import IN_PLAN, Run
from tts_async.store.schemas import APPEND_TABLES, EXPERIMENT_COLUMNS, FILE_TABLES, TRAJECTORY_COLUMNS
from tts_async.store.snapshot import to_frame
from tts_async.utils.hashing import stable_hash

# A batch of this size is about 0.25 s of work and 16 MB of vectors.
ANSWERS_PER_BATCH = 16_000
PROBLEM_COLUMNS = ("benchmark", "problem")
_ROWS_PER_BUCKET = 250_000
_SLOT_COLUMNS = ("trajectory", "step", "slot")
_ANSWER_COLUMNS = (
    "key",
    "parents",
    "drawn",
    "given_correct",
    "given_cluster",
    "given_score",
    "randomized",
    "generation_index",
)

# A function that is called between units of work, and raises an exception to stop the analysis.
type InterruptCheck = Callable[[], None]


def plan_batches(run: Run) -> pl.DataFrame:
    """Return the run's plan with each trajectory's `batch`, its experiment's properties and its `control`.

    Each problem is in exactly one batch. `control` is the label of the experiment that provides the
    independent samples. `in_sweep` marks the `sweep_problems` pseudo-random problems of each benchmark that
    are also searched with other settings. `trajectory` is the row index, and `members` lists a mix's models.
    In a tree, each answer is one of the `states`.
    """
    job, plan = run.manifest.job, run.read_plan().sort(*PROBLEM_COLUMNS, *EXPERIMENT_COLUMNS[1:], "seed")
    plan = plan.filter(pl.col("fork_step").is_null())  # A fork is not a whole trajectory.
    problems = plan.group_by(PROBLEM_COLUMNS, maintain_order=True).agg(pl.col("answers").cast(pl.Int64).sum())
    hashes = [stable_hash("sweep", *problem) for problem in problems.select(PROBLEM_COLUMNS).iter_rows()]
    problems = problems.with_columns(sweep_hash=pl.Series(hashes, dtype=pl.Int64)).select(
        *PROBLEM_COLUMNS,
        batch=((pl.col("answers").cum_sum() - pl.col("answers")) // ANSWERS_PER_BATCH).rle_id(),
        in_sweep=pl.col("sweep_hash").rank("ordinal").over("benchmark") <= job.analysis.sweep_problems,
    )
    experiments = pl.DataFrame(
        [
            (
                *experiment.label,
                experiment.independent,
                experiment.own_output,
                bool(experiment.stop),
                experiment.is_tree,
                bool((mix := job.mixes.get(experiment.model)) and not mix.policy),
                (control := job.find_control(experiment)) and list(control.label),
                list(job.get_members(experiment.model)) if experiment.model in job.mixes else None,
            )
            for experiment in job.experiments
        ],
        dict.fromkeys(EXPERIMENT_COLUMNS, pl.String)
        | dict.fromkeys(("independent", "own_output", "stops", "is_tree", "is_random_mix"), pl.Boolean)
        | {"control": pl.List(pl.String), "members": pl.List(pl.String)},
        orient="row",
    ).unique(EXPERIMENT_COLUMNS, keep="last")
    failures = run.failures().filter(stage="generate").group_by(TRAJECTORY_COLUMNS).agg(failed_calls=pl.len())
    sequential = (pl.col("states").max() > 1).over(EXPERIMENT_COLUMNS)
    # A shorter imported trajectory counts as having ended early. A shorter generated one may have been
    # planned with fewer answers.
    is_imported = sequential & pl.lit(run.manifest.imported_from is not None)
    longest = pl.col("answers").max().over(EXPERIMENT_COLUMNS)
    # If trajectories end early, only the states that all of them reach are unbiased by the stopping rule.
    ended_early = pl.col("answers") < pl.col("max_attempts")
    return (
        plan.join(problems, on=PROBLEM_COLUMNS, maintain_order="left")
        .join(experiments, on=EXPERIMENT_COLUMNS, how="left", maintain_order="left")
        .join(failures, on=TRAJECTORY_COLUMNS, how="left", maintain_order="left")
        .with_columns(
            pl.col("failed_calls").fill_null(0),
            pl.col("independent", "own_output", "stops", "is_tree").fill_null(False),
            # An imported mix may have chosen its models by any rule.
            pl.col("is_random_mix").fill_null(False) & pl.lit(run.manifest.imported_from is None),
            states=pl.when("is_tree").then("answers").otherwise("states"),
            seed_blocks=count_seed_blocks(plan),
        )
        .with_columns(
            sequential=sequential,
            is_scored=pl.col("benchmark").is_in(_find_scored_benchmarks(run)),
            max_attempts=pl.when(is_imported).then(longest).otherwise("asked_answers"),
        )
        .with_columns(common_state_count=pl.col("states").filter(ended_early).min().over(EXPERIMENT_COLUMNS))
        .with_row_index("trajectory")
    )


@dataclass(frozen=True)
class PartitionedRows:
    """A run's planned answers and call costs, stored on disk by batch, and totals over all stored rows.

    `usage` has one result of `count_usage` for each chunk of calls.
    """

    answers: Spill
    costs: Spill
    stored_answer_count: int
    usage: list[pl.DataFrame]

    def read_batch(self, plan: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return one batch's `plan` with each trajectory's cost added, and the batch's answers.

        The answers' `trajectory` column is a row index into the returned plan. Neither frame depends on the
        batch's position in the run, so changes to other batches do not change its fingerprint.
        """
        batch, local_trajectory = plan["batch"][0], pl.col("trajectory") - plan["trajectory"][0]
        costs, answers = self.costs[batch], self.answers[batch]
        trajectory_costs = costs.group_by("trajectory").agg(
            sum_if_known("usd") / PICODOLLARS_PER_USD, sum_if_known("tokens")
        )
        # A trajectory that has not started has cost 0.
        started = pl.concat([costs["trajectory"], answers["trajectory"]])
        has_started = pl.col("trajectory").is_in(started.implode())
        plan = (
            plan.join(trajectory_costs, on="trajectory", how="left", maintain_order="left")
            .with_columns(pl.when(has_started).then(pl.col("usd", "tokens")).otherwise(0))
            .drop("trajectory", "batch")
        )
        answer_costs = costs.group_by(_SLOT_COLUMNS).agg(
            pl.col("usd").sum() / PICODOLLARS_PER_USD, pl.col("tokens").sum()
        )
        answers = answers.join(answer_costs, on=_SLOT_COLUMNS, how="left").sort(_SLOT_COLUMNS)
        answers = answers.with_columns(local_trajectory)
        settings = plan.select("own_output", "is_tree", "is_random_mix")[answers["trajectory"]]
        # A tree whose order of generation is unknown stays in the order of depth.
        tree_position = pl.coalesce("generation_index", pl.int_range(pl.len()).over("trajectory")) + 1
        # If a method selects its output and that selection is not stored, no answer counts as the output.
        output = pl.col("output").fill_null(~settings["own_output"]) & ~settings["is_tree"]
        answers = answers.with_columns(
            pl.col("randomized").fill_null(settings["is_random_mix"]),
            output=output,
            position=pl.when(settings["is_tree"]).then(tree_position).otherwise("step").cast(pl.Int32),
        )
        return plan, answers.sort("trajectory", "position", "slot").drop("batch")


def partition_rows(
    run: Run, plan: pl.DataFrame, spill_file: IO[bytes], check_interrupted: InterruptCheck
) -> PartitionedRows:
    """Read all rows of `run` once, and write those in `plan` to `spill_file`, partitioned by batch."""
    job = run.manifest.job
    bucket_count = 1 + int(plan["answers"].cast(pl.Int64).sum()) // _ROWS_PER_BUCKET
    trajectories = plan.select(*TRAJECTORY_COLUMNS, "trajectory", "batch", "states", "population", "ended")

    def iter_checked(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for frame in frames:
            check_interrupted()
            yield frame

    def filter_planned(rows: pl.DataFrame, *, are_calls: bool = False) -> pl.DataFrame:
        rows = rows.join(trajectories, on=TRAJECTORY_COLUMNS)
        if are_calls:  # The calls with which a method decided to end count towards its last state.
            step = pl.when("ended").then(pl.min_horizontal("step", "states")).otherwise("step")
            rows = rows.with_columns(step=step)
        return rows.filter(IN_PLAN)

    # First pass: partition the tables by a hash of `key`, so that they can be joined one bucket at a time.
    answers, grades, outputs, embedded = (
        Spill(spill_file, pl.col("key").hash() % bucket_count) for _ in range(4)
    )
    stored_answer_count, truncated = 0, pl.col("finish_reason").is_in(TRUNCATED_REASONS).fill_null(False)
    score_only = pl.col("benchmark").is_in(_find_score_only_benchmarks(run))
    for rows in combine_frames(
        iter_checked(_iter_append_table(run, "answers", [*_ANSWER_COLUMNS, "finish_reason"]))
    ):
        stored_answer_count += rows.height
        planned_rows = filter_planned(rows).with_columns(truncated=truncated, score_only=score_only)
        answers.extend(
            [planned_rows.select(*_SLOT_COLUMNS, *_ANSWER_COLUMNS, "batch", "truncated", "score_only")]
        )
    grades.extend(
        iter_checked(
            _iter_file_table(run, "grades", ["key", "canonical", "outcome", "correct", "grade_score"])
        )
    )
    outputs.extend(iter_checked(_iter_file_table(run, "outputs", ["key", "output"])))
    embedded.extend(iter_checked(_iter_file_table(run, "embedded", ["key", "analysis_seed", "vector_key"])))

    def join_bucket(bucket: int) -> pl.DataFrame:
        bucket_grades = grades[bucket].join(outputs[bucket], on="key", how="left")
        return _join_answers(answers[bucket], bucket_grades, embedded[bucket], job.analysis.seed)

    # Second pass: partition the joined answers and the calls' costs by batch.
    joined = Spill(spill_file, pl.col("batch"))
    costs = Spill(spill_file, pl.col("batch"))
    usage = []
    joined.extend(iter_checked(map(join_bucket, range(bucket_count))))
    call_chunks = _iter_append_table(run, "calls", CALL_COLUMNS)
    if run.manifest.imported_from and not run.open_table("calls").count_rows():
        imported = _iter_append_table(run, "answers", IMPORTED_CALL_COLUMNS)
        no_calls = next(call_chunks)
        call_chunks = (describe_imported_calls(rows, no_calls) for rows in imported)
    for calls in combine_frames(iter_checked(call_chunks)):
        usage.append(count_usage(calls))
        planned_calls = filter_planned(calls.filter(stage="generate"), are_calls=True)
        costs.extend([planned_calls.select(*_SLOT_COLUMNS, "batch", *build_cost_columns(job))])
    usage.append(count_usage(run.read_retired_calls([*EXPERIMENT_COLUMNS, *CALL_COLUMNS])))
    return PartitionedRows(joined, costs, stored_answer_count, usage)


def _find_score_only_benchmarks(run: Run) -> list[str]:
    """Return the benchmarks in which a grader gave some answer a score without a verdict.

    The analysis ignores all their verdicts. The answers with one are not a random sample: if the grader
    returns False for invalid answers and a number otherwise, their accuracy is always 0.
    """
    return _find_benchmarks_by_grade(run, pl.col("correct").is_null() & pl.col("grade_score").is_not_null())


def _find_scored_benchmarks(run: Run) -> list[str]:
    """Return the benchmarks in which some answer's score is not its verdict as 0 or 1."""

    def differs(score: str, verdict: str) -> pl.Expr:
        return pl.col(score).is_not_null() & pl.col(score).ne_missing(pl.col(verdict).cast(pl.Float64))

    benchmarks = _find_benchmarks_by_grade(run, differs("grade_score", "correct"))
    if run.manifest.imported_from:
        answers = run.open_table("answers").scan().filter(differs("given_score", "given_correct"))
        benchmarks += answers.select("benchmark").unique().collect(engine="streaming")["benchmark"].to_list()
    return benchmarks


def _find_benchmarks_by_grade(run: Run, condition: pl.Expr) -> list[str]:
    """Return the benchmarks in which the grade of some answer meets `condition`."""
    keys = run.open_table("grades").scan().filter(condition).select("key").collect()["key"]
    if keys.is_empty():
        return []
    answers = run.open_table("answers").scan().filter(pl.col("key").is_in(keys.implode()))
    return answers.select("benchmark").unique().collect()["benchmark"].to_list()


def _join_answers(
    answers: pl.DataFrame, grades: pl.DataFrame, embedded: pl.DataFrame, seed: int
) -> pl.DataFrame:
    """Add to `answers` their grades, and their vector keys for the analysis seeds `seed` and `seed + 1`."""
    answers = answers.join(grades, on="key", how="left")
    for offset, prefix in enumerate(("", "reseeded_")):
        vector_keys = embedded.filter(analysis_seed=seed + offset).select(
            "key", pl.col("vector_key").name.prefix(prefix), pl.lit(True).alias(f"{prefix}embedded")
        )
        answers = answers.join(vector_keys, on="key", how="left")
    correct = pl.coalesce("correct", "given_correct")
    return answers.with_columns(
        pl.col("embedded", "reseeded_embedded").fill_null(False),
        correct=pl.when(~pl.col("score_only")).then(correct),
        pending=correct.is_null() & (pl.col("outcome").fill_null("pending") == "pending"),
        grade_score=pl.coalesce("given_score", "grade_score", correct.cast(pl.Float64)),
    ).drop("given_correct", "given_score", "score_only")


def _iter_append_table(run: Run, name: str, extra_columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield the table's rows in chunks. The first is empty, so that an empty table still has a schema."""
    columns = [*TRAJECTORY_COLUMNS, "step", "slot", *extra_columns]
    yield to_frame(APPEND_TABLES[name].empty_table()).select(columns)
    yield from run.open_table(name).iter_batches(columns)


def _iter_file_table(run: Run, name: str, columns: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the table's rows in chunks, starting with an empty one like `_iter_append_table`."""
    yield to_frame(FILE_TABLES[name].empty_table()).select(columns)
    if (path := run.get_table_path(name)).exists():
        with pq.ParquetFile(path, pre_buffer=False) as file:
            yield from map(to_frame, file.iter_batches(columns=columns))
