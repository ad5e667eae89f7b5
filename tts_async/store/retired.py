"""Removing rows from a run's tables without deleting them.

Retired rows move to a directory under `retired/`, where their calls still count as spent. A drop's directory
is itself a run, with the settings, problems and plan at the time of the drop, so merging it back undoes it.

Rows are removed in two functions, `retire_rows` and `remove_drop`. Both first make a durable copy of each row
that has none elsewhere in the run, so a caller that selects the wrong rows cannot lose a response.
"""

import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, filterfalse
from pathlib import Path

import polars as pl
import pyarrow as pa

from tts_async.store import layout
from tts_async.store.append_table import AppendTable
from tts_async.store.files import CorruptFileError, create_durable_directory, fsync_path
from tts_async.store.forks import propagate_to_forks
from tts_async.store.manifest import SuspectFilter
from tts_async.store.run import RETIRED, TRAJECTORY_HASH, Run, list_retired_directories
from tts_async.store.schemas import (
    APPEND_TABLES,
    EXPERIMENT_COLUMNS,
    FILE_TABLES,
    GROUP_COLUMNS,
    POSITION_COLUMNS,
)
from tts_async.store.snapshot import Snapshot, to_arrow, to_frame

# The tables whose rows belong to a trajectory.
TRAJECTORY_TABLES = ("calls", "steps", "failures", "ends", "answers")
# The derived tables that are keyed by an answer's key.
_PER_ANSWER_TABLES = ("grades", "outputs", "audit", "embedded")
# Lists the groups of a drop that is not complete. The next writer completes the drop and deletes this file.
_PENDING_GROUPS_FILE = "unfinished.parquet"
_ROW_HASH = pl.struct(pl.all()).hash()


def retire_rows(run: Run, name: str, table: AppendTable, predicate: pl.Expr, destination: Path) -> None:
    """Move the rows of `table` that match `predicate` to `destination/name`, copying before removing.

    The caller must have compacted `table`, because its journal is not searched.
    """
    if name == "answers":
        answer_keys = run.open_table(name).scan().filter(predicate).select("key").collect(engine="streaming")
        if answer_keys.height:
            _delete_derived_rows(run, answer_keys)
    for path in layout.list_parts(run.directory / name):
        if pl.scan_parquet(path, glob=False).select(predicate.any()).collect().item():
            with layout.open_part(path) as part:
                rows = map(create_row_filter(predicate), layout.read_row_groups(part))
                _add_to_part(destination / name / path.name, APPEND_TABLES[name], rows)
            table.rewrite(create_row_filter(~predicate.fill_null(False)), [path])


def retire_suspects(run: Run, tables: Mapping[str, AppendTable], destination: Path) -> int:
    """Retire the calls flagged in the manifest, their answers, and the later states and forks of those.

    Returns the number of answers moved to `destination`.
    """
    is_suspect = pl.any_horizontal(map(_match_suspect_calls, run.manifest.suspects))
    suspect_calls = run.calls().filter(is_suspect, stage="generate")
    positions = suspect_calls.select(POSITION_COLUMNS).collect(engine="streaming")
    if positions.is_empty():
        return 0
    initial_answer_count = run.open_table("answers").count_rows()
    first_steps = propagate_to_forks(run, positions.group_by(TRAJECTORY_HASH).agg(pl.col("step").min()))
    # Maps each row to the first affected step of its trajectory, or to null if it is unaffected.
    first_step = TRAJECTORY_HASH.replace_strict(first_steps["trajectory"], first_steps["step"], default=None)
    # Calls are retired last, so that after a kill they still identify the remaining rows.
    for name in ("ends", "steps", "answers", "calls"):
        if name == "ends":
            predicate = first_step <= pl.col("states")
        else:
            predicate = (first_step < pl.col("step")) | _match_rows(positions, POSITION_COLUMNS)
        tables[name].compact_journal()
        retire_rows(run, name, tables[name], predicate, destination)
    return initial_answer_count - run.open_table("answers").count_rows()


def _match_suspect_calls(suspect: SuspectFilter) -> pl.Expr:
    equalities = [pl.col(name).str.strip_chars() == value.strip() for name, value in suspect.equal.items()]
    return pl.all_horizontal(pl.col("drawn") == suspect.drawn, pl.col("time") >= suspect.since, *equalities)


def create_row_filter(predicate: pl.Expr) -> Callable[[pa.Table], pa.Table]:
    """Return a function that keeps the rows of an Arrow table that match `predicate`."""
    return lambda rows: rows.filter(to_frame(rows).select(predicate).to_series().to_arrow())


def list_drops(run_directory: Path) -> list[Path]:
    """Return the directories of the drops in `run_directory`, oldest first."""
    return sorted((run_directory / RETIRED).glob(f"drop-{'[0-9]' * 4}"))


def list_unfinished_drops(run_directory: Path) -> list[Path]:
    return [path for path in list_drops(run_directory) if (path / _PENDING_GROUPS_FILE).exists()]


def begin_drop(run: Run, groups: pl.DataFrame) -> None:
    """Atomically record that `groups` are dropped from `run`. `finish_drops` then moves their rows."""
    number = max(map(layout.parse_sequence_number, list_drops(run.directory)), default=0) + 1
    drop_directory = run.directory / RETIRED / f"drop-{number:04}"
    temporary_directory = _clear_temporary_directory(run.directory)
    create_durable_directory(temporary_directory)
    plan = run.open_table("plan").read().join(groups, on=GROUP_COLUMNS, how="semi", maintain_order="left")
    problems = run.open_table("problems").read().join(groups, on=["benchmark", "problem"], how="semi")
    _write_file_table(temporary_directory, "plan", plan)
    _write_file_table(temporary_directory, "problems", problems)
    group_rows = groups.select(GROUP_COLUMNS).to_arrow()
    layout.write_file(temporary_directory / _PENDING_GROUPS_FILE, group_rows.schema, [group_rows])
    run.manifest.save(temporary_directory)
    temporary_directory.replace(drop_directory)
    fsync_path(drop_directory.parent)


def finish_drops(run_directory: Path, tables: Mapping[str, AppendTable]) -> None:
    """Complete each drop that `begin_drop` recorded. This is safe to repeat after a kill.

    The caller must hold the writer lock of `run_directory`, and must have compacted `tables`.
    """
    for drop_directory in list_unfinished_drops(run_directory):
        run = Run(run_directory)
        groups = pl.read_parquet((drop_directory / _PENDING_GROUPS_FILE).read_bytes())
        plan = run.open_table("plan").read().join(groups, on=GROUP_COLUMNS, how="anti", maintain_order="left")
        _write_file_table(run_directory, "plan", plan)

        remaining_labels, job = set(plan.select(EXPERIMENT_COLUMNS).unique().rows()), run.manifest.job
        experiments = tuple(
            experiment for experiment in job.experiments if experiment.label in remaining_labels
        )
        run.manifest.job = job.model_copy(update={"experiments": experiments})
        run.manifest.save(run_directory)

        for name in reversed(TRAJECTORY_TABLES):
            predicate = _match_rows(groups, GROUP_COLUMNS)
            if name == "failures":  # A failed verdict or summary could never be resolved without its answer.
                predicate |= (pl.col("stage") != "generate") & _match_rows(groups, ("benchmark", "problem"))
            retire_rows(run, name, tables[name], predicate, drop_directory)
        (drop_directory / _PENDING_GROUPS_FILE).unlink()
        fsync_path(drop_directory)


def remove_drop(run_directory: Path, drop_directory: Path) -> None:
    """Delete `drop_directory` once `drop --undo` has merged its rows back into the run.

    A row that has no identical copy elsewhere in the run is first moved to `retired/undo-*`. Copies are
    compared on all columns, so a bug in the merge cannot lose a row.
    """
    sources = [drop_directory, *list_retired_directories(drop_directory)]
    other_directories = [path for path in list_retired_directories(run_directory) if path != drop_directory]
    undo_directory = run_directory / RETIRED / f"undo-{time.time_ns()}"
    for name, schema in APPEND_TABLES.items():
        snapshots = [Snapshot.from_run(source, name) for source in sources]
        keys = pl.concat(snapshot.read_keys() for snapshot in snapshots)
        if keys.is_empty():
            continue
        stored_hashes = _hash_rows([run_directory, *other_directories], name, keys)
        batches = (batch for snapshot in snapshots for batch in snapshot.iter_batches())
        unstored = (batch.filter(~_ROW_HASH.is_in(stored_hashes.implode())) for batch in batches)
        for number, rows in enumerate(filterfalse(pl.DataFrame.is_empty, unstored)):
            part_path = layout.get_part_path(undo_directory / name, number)
            _add_to_part(part_path, schema, [to_arrow(rows, schema)])
    # Renamed first, so that a kill cannot leave a partial drop.
    shutil.rmtree(drop_directory.replace(_clear_temporary_directory(run_directory)))


def _hash_rows(directories: Iterable[Path], name: str, keys: pl.Series) -> pl.Series:
    """Return the content hashes of table `name` in `directories`, for the row groups that hold any `keys`."""
    hashes = [pl.Series(dtype=pl.UInt64)]
    for directory in directories:
        for row_group in Snapshot.from_run(directory, name).iter_row_groups():
            if keys.is_in(row_group.read(["key"])["key"].implode()).any():
                hashes.append(row_group.read(APPEND_TABLES[name].names).select(_ROW_HASH).to_series())
    return pl.concat(hashes)


def _add_to_part(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write `tables` to the retired part at `path`. If it exists, keep its rows and add only new ones."""
    create_durable_directory(path.parent)
    if path.exists():
        with layout.open_part(path) as part:
            stored_rows = layout.add_missing_columns(part.read(), schema)
        stored_hashes = to_frame(stored_rows).select(_ROW_HASH).to_series()
        keep_new_rows = create_row_filter(~_ROW_HASH.is_in(stored_hashes.implode()))
        tables = chain([stored_rows], map(keep_new_rows, tables))
    layout.write_file(path, schema, tables)


def _clear_temporary_directory(run_directory: Path) -> Path:
    """Delete the temporary directory that a killed drop or undo may have left, and return its path."""
    path = run_directory / RETIRED / ".scratch"
    shutil.rmtree(path, ignore_errors=True)
    return path


def _match_rows(rows: pl.DataFrame, columns: tuple[str, ...]) -> pl.Expr:
    """Return a predicate that is true where `columns` equal those of any of `rows`."""
    column_hash = pl.struct(columns).hash()
    return column_hash.is_in(rows.select(column_hash).to_series().implode())


def _delete_derived_rows(run: Run, answer_keys: pl.DataFrame) -> None:
    """Delete the grades and other derived rows of `answer_keys`, which regenerated answers would inherit."""
    for name in _PER_ANSWER_TABLES:
        try:
            layout.verify_file(run.get_table_path(name))
        except CorruptFileError:  # The file is corrupt or missing, and its stage will rebuild it.
            run.get_table_path(name).unlink(missing_ok=True)
        else:
            remaining_rows = run.open_table(name).read().join(answer_keys, on="key", how="anti")
            _write_file_table(run.directory, name, remaining_rows)


def _write_file_table(directory: Path, name: str, rows: pl.DataFrame) -> None:
    schema = FILE_TABLES[name]
    layout.write_file(directory / f"{name}.parquet", schema, [to_arrow(rows, schema)])
