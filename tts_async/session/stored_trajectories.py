"""Copying the trajectories of another run, usually an imported one, for the method `stored`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from zlib import crc32

import polars as pl

from tts_async.config.experiment_names import format_label, match_labels
from tts_async.config.job import Experiment, Job
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter
from tts_async.utils.hashing import compute_answer_key, compute_trajectory_key

_BATCH_SIZE = 10_000  # The number of answers whose text is in memory at once.
_COPIED_COLUMNS = ["key", "parents", "text", "thinking", "finish_reason", "drawn", "randomized"]


def check_stored_answers(job: Job, experiment: Experiment, problems: Sequence[Problem]) -> None:
    """Raise InputError unless the run that `experiment` copies has its trajectories for `problems`.

    Equal ids are not enough, because many benchmarks number their problems alike or shuffle their options.
    """
    _index_answers(job, experiment, [problem.id for problem in problems])
    run = Run(Path(experiment.options["run"]))
    benchmark, originals = _find_original(job, experiment, run).benchmark, run.read_problems()
    pairs = [(problem, originals[benchmark, problem.id]) for problem in problems]
    pairs = [(problem, original) for problem, original in pairs if problem.gold and original.gold]
    different_ids = [
        problem.id
        for problem, original in pairs
        if problem.question != original.question and original.gold not in problem.golds
    ]
    # A minority may differ, because a gold answer can be corrected or written in another way.
    if len(different_ids) > len(pairs) / 2:
        raise _create_error(
            job,
            experiment,
            f"{len(different_ids)} problems, such as {different_ids[0]!r}, have another question and gold "
            f"answer there. Set benchmarks.{experiment.benchmark}.path to that run's problems.parquet.",
        )


def _index_answers(job: Job, experiment: Experiment, problem_ids: Sequence[str]) -> pl.DataFrame:
    """Return the `problem`, `seed`, `step`, `slot` and `original_key` of each answer to copy.

    Each problem's seeds are renumbered from 0. Raises InputError if the other run lacks a trajectory that
    `experiment` needs for `problem_ids`.
    """
    run = Run(Path(experiment.options["run"]))
    original = _find_original(job, experiment, run)
    answers = (
        run.answers()
        .filter(**dict(zip(EXPERIMENT_COLUMNS, original.label, strict=True)))
        .filter(pl.col("problem").is_in(problem_ids), pl.col("step") <= experiment.states)
        .filter(pl.col("text").fill_null("").ne("").any().over("problem", "seed"))
        .select("problem", "seed", "step", "slot", original_key="key")
        .collect(engine="streaming")
        .filter(pl.len().over("problem", "seed", "step") == experiment.population)
        # A state after an incomplete one cannot be continued.
        .filter(pl.col("step") == pl.col("step").rank("dense").over("problem", "seed"))
        .with_columns(seed=pl.col("seed").rank("dense").over("problem").cast(pl.Int32) - 1)
    )
    seed_counts = dict(answers.group_by("problem").agg(pl.col("seed").n_unique()).rows())
    for problem_id in problem_ids:
        if (seed_count := seed_counts.get(problem_id, 0)) < experiment.seeds:
            raise _create_error(
                job,
                experiment,
                f"seeds is {experiment.seeds}, but {format_label(original.label)} has {seed_count} "
                f"trajectories with text for problem {problem_id!r}. Lower seeds, or give "
                f"benchmarks.{experiment.benchmark} only the problem ids that the run has.",
            )
    return answers.filter(pl.col("seed") < experiment.seeds)


def copy_stored_answers(writer: RunWriter, job: Job) -> None:
    """Add to the run of `writer` the answers that the `stored` experiments of `job` plan and do not have yet.

    Raises InputError if an answer that was copied earlier now has another text in the other run.
    """
    for experiment in job.experiments:
        if not experiment.is_stored:
            continue
        run, label = Run(writer.directory), dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True))
        problem_ids = run.read_plan(job.name).filter(**label)["problem"].unique().to_list()
        copies = run.answers().filter(**label).select("key", copied_checksum="checksum").collect()
        for rows in _iter_answer_rows(job, experiment, problem_ids):
            rows = rows.join(copies, on="key", how="left", maintain_order="left")
            if (changed := rows.filter(pl.col("checksum") != pl.col("copied_checksum"))).height:
                raise _create_error(
                    job,
                    experiment,
                    f"Its answers to problem {changed['problem'][0]!r} differ from those that were copied to "
                    f"{run.directory}. Restore the options, or give this experiment a new name.",
                )
            if (new_rows := rows.filter(pl.col("copied_checksum").is_null())).height:
                writer.extend("answers", new_rows)


def _find_original(job: Job, experiment: Experiment, run: Run) -> Experiment:
    """Return the experiment of `run` that the options of `experiment` name. Raises InputError."""
    candidates = {item.label: item for item in run.manifest.job.experiments if not item.fork}
    name = experiment.options.get("experiment")
    labels = match_labels(candidates, name) if name else list(candidates)
    if len(labels) != 1:
        names = ", ".join(map(format_label, labels or candidates))
        raise _create_error(job, experiment, f"options.experiment must name one of: {names}.")
    original, name = candidates[labels[0]], format_label(labels[0])
    if original.is_tree:
        raise _create_error(job, experiment, f"{name} is a tree. Choose a chain or a population.")
    if original.population != experiment.population:
        raise _create_error(job, experiment, f"Set population = {original.population}, as in {name}.")
    return original


def _iter_answer_rows(job: Job, experiment: Experiment, problem_ids: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield the rows of the `answers` table that `experiment` has for `problem_ids`, in batches."""
    originals = Run(Path(experiment.options["run"])).open_table("answers")
    label = dict(zip(EXPERIMENT_COLUMNS, map(pl.lit, experiment.label), strict=True))
    positions = _index_answers(job, experiment, problem_ids).sort("problem", "seed", "step", "slot")
    members = job.get_members(experiment.model)
    # The other run may have its own names for the models.
    drawn = pl.lit(members[0]) if len(members) == 1 else pl.when(pl.col("drawn").is_in(members)).then("drawn")
    for batch in positions.with_columns(**label).iter_slices(_BATCH_SIZE):
        contents = originals.fetch_rows(batch["original_key"].to_list(), _COPIED_COLUMNS)
        rows = batch.join(contents, left_on="original_key", right_on="key", maintain_order="left")
        rows = rows.with_columns(
            pl.col("text").fill_null(""),
            pl.col("finish_reason").fill_null("stop"),
            pl.col("randomized").fill_null(False),
            drawn=drawn,
        )
        keys = [
            compute_answer_key(compute_trajectory_key(*trajectory), step, slot)
            for *trajectory, step, slot in rows.select(*TRAJECTORY_COLUMNS, "step", "slot").iter_rows()
        ]
        checksums = [crc32(text.encode()) for text in rows["text"]]
        yield rows.with_columns(key=pl.Series(keys, dtype=pl.Int64), checksum=pl.Series(checksums))


def _create_error(job: Job, experiment: Experiment, message: str) -> InputError:
    name, run_directory = format_label(experiment.label), experiment.options["run"]
    return InputError(f"{job.file or job.name}: {name}, which copies {run_directory}: {message}")
