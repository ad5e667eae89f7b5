"""Combines the batches' results into the tables in the run's `analysis/` directory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from tts_async.datasets.problem import Problem
from tts_async.pipeline.analysis.accounting import (
    build_experiments_table,
    build_hosts_table,
    build_usage_table,
)
from tts_async.pipeline.analysis.batching.reader import PROBLEM_COLUMNS, InterruptCheck, PartitionedRows
from tts_async.pipeline.analysis.batching.spill import Spill
from tts_async.pipeline.analysis.batching.worker import read_result
from tts_async.pipeline.analysis.forks.effects import ForkEffects, estimate_fork_effects
from tts_async.pipeline.analysis.forks.points import read_arms
from tts_async.pipeline.analysis.inference.estimate_tables import (
    Breakdown,
    EstimateTableBuilder,
    build_agreement_table,
)
from tts_async.pipeline.analysis.inference.sample import build_sample_table
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.store.files import write_atomically
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, GROUP_COLUMNS

# A breakdown has one level for each of this many most common values, and one level for all the others.
_MAX_LEVELS = 50
# These tables are plain concatenations of the batches' results.
_CONCATENATED_TABLES = ("groups", "trajectories", "attractors", "labels", "tallies")


def publish_tables(
    run: Run,
    plan: pl.DataFrame,
    rows: PartitionedRows,
    result_paths: list[Path],
    spill_file: IO[bytes],
    check_interrupted: InterruptCheck,
) -> None:
    """Write every result table of `run` from the batch archives in `result_paths`.

    `spill_file` is a temporary file in which the tallies are partitioned by experiment.
    """
    settings, directory = run.manifest.job.analysis, run.analysis_directory
    block_count = plan["seed_blocks"][0] if plan.height else 0
    arms = read_arms(run)
    answer_counts = list(_iter_results(result_paths, "counts"))
    # Until the summary is written again, its absence signals that old and new tables may be mixed.
    (directory / "summary.parquet").unlink(missing_ok=True)
    tables = {
        "usage": build_usage_table(rows.usage, run.failures()),
        "hosts": build_hosts_table(rows.usage, run.manifest.job),
    }
    # The large tables need no computation, so a thread writes them while the estimates are computed.
    with ThreadPoolExecutor(1) as executor:
        writes = [
            executor.submit(_write_table, directory, name, _iter_results(result_paths, name))
            for name in _CONCATENATED_TABLES
        ]
        if result_paths:
            groups = pl.concat(_iter_results(result_paths, "groups"))
            experiments = build_experiments_table(plan, answer_counts, groups, settings.eps0)
            # A problem is complete only once its arms are, too.
            parts = (groups, *(arm.points for arm in arms))
            completeness = pl.concat(part.select(*PROBLEM_COLUMNS, "complete") for part in parts)
            tables |= {"experiments": experiments, "sample": build_sample_table(run, completeness)}
            forks = estimate_fork_effects(arms, tables["sample"])
            sample, tallies = tables["sample"], _iter_results(result_paths, "tallies")
            if block_count:  # Each block of seeds takes the place of a problem.
                sample = sample[[0] * block_count].with_columns(cluster=np.arange(block_count))
                tallies = _iter_results(result_paths, "block_tallies")
            with threadpool_limits(1):  # The number of threads could change the rounding.
                tables |= _build_estimate_tables(
                    run, sample, experiments, tallies, forks, spill_file, check_interrupted
                )
                tables["claims"] = tables["claims"].with_columns(over_seeds=block_count > 0)
    for write in writes:
        write.result()
    summary = {
        "settings": settings.model_dump_json(),
        "seed_blocks": block_count,
        "stored_answers": rows.stored_answer_count,
        "analysed_answers": sum(counts["answers"].sum() for counts in answer_counts)
        + sum(arm.answer_count for arm in arms),
    }
    for name in TABLES.keys() - {"summary", *_CONCATENATED_TABLES}:
        _write_table(directory, name, [tables[name]] if name in tables else [])
    _write_table(directory, "summary", [pl.DataFrame([summary])])


def _iter_results(result_paths: list[Path], table_name: str) -> Iterator[pl.DataFrame]:
    return (read_result(path, table_name) for path in result_paths)


def _build_estimate_tables(
    run: Run,
    sample: pl.DataFrame,
    experiments: pl.DataFrame,
    tallies: Iterable[pl.DataFrame],
    forks: ForkEffects,
    spill_file: IO[bytes],
    check_interrupted: InterruptCheck,
) -> dict[str, pl.DataFrame]:
    """Return the estimate and judge tables by name. `tallies` is partitioned through `spill_file`."""
    experiments = experiments.with_row_index("experiment_index")
    experiment_indices = experiments.select(*EXPERIMENT_COLUMNS, "experiment_index")
    all_problems = sample.with_columns(problem_index=pl.int_range(pl.len()).over("benchmark"))
    tallies_by_experiment = Spill(spill_file, pl.col("experiment_index"))
    tallies_by_experiment.extend(
        frame.join(experiment_indices, on=EXPERIMENT_COLUMNS)
        .join(all_problems.select(*PROBLEM_COLUMNS, "problem_index", "in_prefix"), on=PROBLEM_COLUMNS)
        .filter(pl.col("block") == pl.col("problem_index") if "block" in frame.columns else True)
        .drop(GROUP_COLUMNS)
        for frame in tallies
    )
    experiments_by_benchmark = experiments.partition_by("benchmark", as_dict=True)
    builder = EstimateTableBuilder(
        run.manifest.job,
        experiments.to_dicts(),
        tallies_by_experiment.__getitem__,
        is_interim=not sample["in_prefix"].all(),
    )
    for problems in all_problems.partition_by("benchmark"):
        check_interrupted()
        builder.add_benchmark(
            experiments_by_benchmark[problems["benchmark"][0],].to_dicts(),
            problems,
            _build_breakdown(run, problems),
        )
    audit = run.open_table("audit").read()
    audited_answers = run.open_table("answers").fetch_rows(
        audit["key"].to_list(), ["key", "method", "problem"]
    )
    audit = audit.join(audited_answers, on="key")
    return builder.build_tables(forks) | {
        "judges": build_agreement_table(audit, ["benchmark"]),
        "judges_by_method": build_agreement_table(audit, ["benchmark", "method"]),
    }


def _build_breakdown(run: Run, problems: pl.DataFrame) -> Breakdown:
    """Return a mask over one benchmark's `problems` for each value of each of its `by` columns."""
    benchmark = run.manifest.job.benchmarks.get(problems["benchmark"][0])
    if not (benchmark and benchmark.by):
        return {}
    stored = problems.join(run.open_table("problems").read(), on=PROBLEM_COLUMNS, maintain_order="left")
    records = [Problem.from_row(row).columns for row in stored.iter_rows(named=True)]
    breakdown = {}
    for column in benchmark.by:
        level_sets = [_parse_levels(record.get(column)) for record in records]
        counts = Counter(level for levels in level_sets for level in sorted(levels))
        common_levels = {level for level, _ in counts.most_common(_MAX_LEVELS)}
        # Integers come first, sorted by length and so in numeric order. 99 sorts all other levels last.
        for level in sorted(common_levels, key=lambda level: (len(level) if level.isdigit() else 99, level)):
            breakdown[column, level] = np.array([level in levels for levels in level_sets])
        if len(counts) > len(common_levels):
            breakdown[column, "(other)"] = np.array([not levels <= common_levels for levels in level_sets])
    return breakdown


def _parse_levels(cell: object) -> set[str]:
    """Return the breakdown levels of a problem's `cell`. A list has one level per item."""
    items = cell if isinstance(cell, list) and cell else [cell]
    return {"(none)" if item in (None, "", []) else str(item) for item in items}


def _write_table(directory: Path, name: str, frames: Iterable[pl.DataFrame]) -> None:
    """Write `frames` to the result table `name`, keeping and casting the columns of its schema."""
    schema = pl.DataFrame(schema=TABLES[name]).to_arrow().schema
    columns = [pl.col(column).cast(dtype) for column, dtype in TABLES[name].items()]
    with (
        write_atomically(directory / f"{name}.parquet") as temporary_path,
        pq.ParquetWriter(temporary_path, schema, compression="zstd") as writer,
    ):
        for frame in frames:
            writer.write_table(frame.select(columns).to_arrow())
