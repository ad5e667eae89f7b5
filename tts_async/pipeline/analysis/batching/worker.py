"""The worker's task: computes one batch's rows of the result tables, as a zip archive of Parquet files."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tts_async.pipeline.analysis.accounting import count_answers
from tts_async.pipeline.analysis.batching.batch import ProblemBatch
from tts_async.pipeline.analysis.batching.seed_blocks import split_tallies
from tts_async.pipeline.analysis.group import NONE
from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.analysis.metrics.attractors import count_mixed_clusters
from tts_async.pipeline.analysis.metrics.metric import GroupData, Tally
from tts_async.pipeline.analysis.metrics.outcomes import compute_outcomes
from tts_async.pipeline.analysis.metrics.repetition import find_stalled_answers
from tts_async.pipeline.analysis.metrics.scores import build_score_grid
from tts_async.pipeline.analysis.metrics.stopping import EARLY_STOPPING_METRICS
from tts_async.pipeline.analysis.metrics.stuck import find_endings
from tts_async.pipeline.analysis.search.clustering import configure_clustering
from tts_async.pipeline.analysis.search.group_search import GroupSearcher
from tts_async.pipeline.analysis.search.state_graph import is_early_hit
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.store.schemas import GROUP_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.utils.hashing import stable_hash

# The value columns of the `groups` table, and the columns from which `experiments` is aggregated.
_GROUP_ROW_SCHEMA = {
    **{name: dtype for name, dtype in TABLES["groups"].items() if name not in GROUP_COLUMNS},
    **dict.fromkeys(("population", "parents", "finished"), pl.Int64()),
    **dict.fromkeys(("cut_to_five", "in_blocks", "partly_searched"), pl.Int64()),
    "complete": pl.Boolean(),
}


def analyze_batch(batch: ProblemBatch) -> tuple[str, bytes]:
    """Analyse `batch`, and return the filename and content of its result archive."""
    groups: list[GroupData] = []
    trajectory_rows: list[dict[str, Any]] = []
    tallies, block_tallies, group_rows = [], [], []
    block_count = batch.plan["seed_blocks"][0]
    with configure_clustering(batch.vectors):
        for data in _search_groups(batch):
            groups.append(data)
            metrics = EARLY_STOPPING_METRICS if data.group.stops_on_agreement else METRICS.values()
            by_metric = {metric: tally for metric in metrics if (tally := metric.compute_tally(data))}
            tallies.append({metric.name: tally for metric, tally in by_metric.items()})
            if block_count:
                block_tallies.append(split_tallies(data, by_metric, block_count))
            group_rows.append(_build_group_row(data))
            trajectory_rows += _build_trajectory_rows(data)
    group_names = batch.plan.select(GROUP_COLUMNS).unique(maintain_order=True)
    trajectories = batch.plan.select(*TRAJECTORY_COLUMNS, "usd", "tokens")
    schema = {
        name: dtype for name, dtype in TABLES["trajectories"].items() if name not in trajectories.columns
    }
    tables = {
        "groups": group_names.hstack(pl.DataFrame(group_rows, _GROUP_ROW_SCHEMA)),
        "trajectories": trajectories.hstack(pl.DataFrame(trajectory_rows, schema)),
        "attractors": _build_attractors_table(group_names, groups),
        "counts": count_answers(batch.plan, batch.answers),
        "labels": _build_labels_table(batch, groups),
        "tallies": _build_tallies_table(group_names, tallies),
    }
    if block_count:
        tables["block_tallies"] = pl.concat(
            _build_tallies_table(group_names, list(block)).with_columns(block=index)
            for index, block in enumerate(zip(*block_tallies, strict=True))
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = batch.fingerprint.encode()
        for name, table in tables.items():
            table.write_parquet(content := io.BytesIO(), compression="lz4", statistics=False)
            archive.writestr(name, content.getvalue())
    return get_result_filename(batch.plan), buffer.getvalue()


def get_result_filename(batch_plan: pl.DataFrame) -> str:
    """Return the filename of a batch's result archive, which is a hash of its first problem."""
    return f"{stable_hash(batch_plan['benchmark'][0], batch_plan['problem'][0]):016x}.zip"


def is_result_current(path: Path, fingerprint: str) -> bool:
    """Return whether `path` is an intact result archive of the batch with `fingerprint`."""
    try:
        with zipfile.ZipFile(path) as archive:
            return (
                archive.comment == fingerprint.encode() and bool(archive.namelist()) and not archive.testzip()
            )
    except OSError, EOFError, ValueError, zipfile.BadZipFile:
        return False


def read_result(path: Path, table_name: str) -> pl.DataFrame:
    with zipfile.ZipFile(path) as archive:
        return pl.read_parquet(archive.read(table_name))


def _search_groups(batch: ProblemBatch) -> Iterator[GroupData]:
    """Search each group of `batch` for attractors, and yield it with its control and the result.

    A group's name begins with its benchmark and ends with its problem.
    """
    sweep_problems = set(batch.plan.filter("in_sweep").select("benchmark", "problem").iter_rows())
    for problem, members in groupby(batch.iter_groups(), lambda group: (group.name[0], group.name[-1])):
        groups = {group.name: group for group in members}
        searcher = GroupSearcher(batch.vectors, batch.settings, in_sweep=problem in sweep_problems)
        for group in groups.values():
            samples = groups.get(group.control_name or ())
            control = samples if samples and samples.exchangeable and samples.terminated else None
            yield GroupData(
                group, control, searcher.search_group(group, control), batch.settings, batch.vectors
            )


def _build_group_row(data: GroupData) -> dict[str, Any]:
    """Return the group's values for the columns of `_GROUP_ROW_SCHEMA`, omitting unknown ones."""
    group, search = data.group, data.search
    row: dict[str, Any] = {
        "status": search.status,
        "mixed_clusters": count_mixed_clusters(data),
        "population": group.population_size,
        "parents": group.parent_count,
        "finished": int(group.finished),
        "complete": group.terminated and group.graded,
    }
    if search.labels is not None:
        row["clusters"] = int(search.labels.max(initial=NONE)) + 1
    if search.graph and search.dynamics:
        state_count = search.graph.group.max_state_count
        row |= {
            "states_searched": state_count,
            "attractors": len(search.dynamics.attractors),
            "cut_to_five": int(state_count < group.max_state_count),
            "in_blocks": int(len(search.graph.blocks) > 1),
            "partly_searched": int(not search.complete),
        }
    return row


def _build_trajectory_rows(data: GroupData) -> Iterator[dict[str, Any]]:
    """Yield the group's rows of the `trajectories` table. An unknown value is omitted or None."""
    group = data.group
    dynamics = data.search.dynamics
    outcomes = compute_outcomes(data)
    stalled_answers = find_stalled_answers(data)
    for index, (span, stalled_answer) in enumerate(zip(group.trajectories, stalled_answers, strict=True)):
        row: dict[str, Any] = {
            "finished": span.finished,
            "ended": span.finished and span.answer_count < span.max_attempts,
            "answers": span.answer_count,
            "stalled": None if stalled_answer is None else stalled_answer != NONE,
        }
        if ending := find_endings(data)[index]:
            row["ended_stalled"] = ending.stalled
            row["stuck"] = ending.stuck if (group.answers.verdict[span.rows] > NONE).any() else None
        if outcomes:
            solved, known = (array[index] for array in outcomes.solved)
            if solved[-1]:
                row |= {"solved": True, "solved_step": int(group.answers.depth[span.rows][solved.argmax()])}
            elif known[span.max_attempts - 1]:
                row["solved"] = False
            if outcomes.final_accuracy.known[index]:
                row["accuracy"] = float(outcomes.final_accuracy.value[index])
        if grid := build_score_grid(data):
            scores = {"best_score": grid.best[index, -1], "final_score": grid.final[index]}
            row |= {name: float(score) for name, score in scores.items() if np.isfinite(score)}
        if dynamics:
            entry = dynamics.entries[index]
            hit = is_early_hit(entry)
            row["hit_by_4"] = hit if hit or span.finished else None
            row["ends_in"] = dynamics.final_attractors[index]
            if entry is not None:
                row["entry_step"] = int(group.answers.depth[group.state_offsets[span.states.start + entry]])
        yield row


def _build_attractors_table(group_names: pl.DataFrame, groups: list[GroupData]) -> pl.DataFrame:
    """Return one row per attractor of `groups`. `group_names` has one row per group, in the same order."""
    group_indices = [index for index, data in enumerate(groups) if data.search.dynamics]
    all_dynamics = [data.search.dynamics for data in groups if data.search.dynamics]
    if not all_dynamics:
        return pl.DataFrame(schema=TABLES["attractors"])
    matrices = [dynamics.attractors for dynamics in all_dynamics]
    verdicts = pl.Series(np.concatenate([dynamics.verdicts for dynamics in all_dynamics]))
    return group_names[np.repeat(group_indices, [len(matrix) for matrix in matrices])].with_columns(
        attractor=np.concatenate([np.arange(len(matrix)) for matrix in matrices]),
        clusters=_to_list_series(
            [np.nonzero(matrix)[1] for matrix in matrices],
            np.concatenate([matrix.sum(axis=1) for matrix in matrices]),
        ),
        answers=np.concatenate([dynamics.answer_counts for dynamics in all_dynamics]),
        escape=np.concatenate([dynamics.escape_rates for dynamics in all_dynamics]),
        holds_correct=verdicts.replace(NONE, None).cast(pl.Boolean),
    )


def _build_labels_table(batch: ProblemBatch, groups: list[GroupData]) -> pl.DataFrame:
    """Return one row per answer of `batch`. Its search columns are null if it was not searched."""
    # The four rows of `columns` are cluster, in_attractor, escaped and switched.
    columns, group_offset = np.full((4, batch.answers.height), NONE, np.int32), 0
    for data in groups:
        search = data.search
        if search.labels is not None:
            columns[0, group_offset + search.rows] = search.labels
        if dynamics := search.dynamics:
            columns[1:, group_offset + search.rows] = (
                dynamics.in_attractor,
                dynamics.escaped,
                dynamics.switched,
            )
        group_offset += data.group.size
    labels = pl.DataFrame(dict(zip(("cluster", "in_attractor", "escaped", "switched"), columns, strict=True)))
    return (
        batch.plan.select(TRAJECTORY_COLUMNS)[batch.answers["trajectory"]]
        .hstack(batch.answers.select("step", "slot", "key", "parents", "drawn", "correct"))
        .hstack(labels.select(pl.all().replace(NONE, None)))
    )


def _build_tallies_table(group_names: pl.DataFrame, tallies_by_group: list[dict[str, Tally]]) -> pl.DataFrame:
    """Return one row per group and metric. The three values of `Tally.missing` become separate columns."""
    tallies = [tally for by_metric in tallies_by_group for tally in by_metric.values()]
    lengths = [len(tally.denominator) for tally in tallies]
    missing = np.array([tally.missing for tally in tallies], np.float64).reshape(-1, 3)
    group_indices = np.repeat(np.arange(len(tallies_by_group)), list(map(len, tallies_by_group)))
    return group_names[group_indices].with_columns(
        name=pl.Series([name for by_metric in tallies_by_group for name in by_metric], dtype=pl.String),
        start=pl.Series([tally.start for tally in tallies], dtype=pl.Int64),
        count=_to_list_series([tally.numerator for tally in tallies], lengths),
        n=_to_list_series([tally.denominator for tally in tallies], lengths),
        **dict(zip(("absent", "least", "most"), missing.T, strict=True)),
    )


def _to_list_series(arrays: list[NDArray[Any]], lengths: Sequence[int] | NDArray[Any]) -> pl.Series:
    """Concatenate `arrays`, and split the values into a series of lists with the given `lengths`."""
    offsets = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    return pl.Series(pa.LargeListArray.from_arrays(offsets, np.concatenate([np.zeros(0), *arrays])))
