"""Restoring consistency between a run's tables after a kill, a power failure or the loss of a file.

Each table has a separate journal, so the tables can lose different rows. Every repair is idempotent.
"""

import time
from collections.abc import Mapping

import polars as pl
import pyarrow as pa

from tts_async.store import layout
from tts_async.store.append_table import AppendTable
from tts_async.store.forks import read_fork_links
from tts_async.store.retired import create_row_filter, retire_rows
from tts_async.store.run import RETIRED, TRAJECTORY_HASH, Run
from tts_async.store.schemas import APPEND_TABLES, PAID_TABLES, TRAJECTORY_COLUMNS
from tts_async.store.snapshot import create_empty_frame, to_arrow
from tts_async.utils.text import format_count

_NODE_COLUMNS = ["trajectory", "step", "slot"]  # These identify an answer in the graph of parents.


def reconcile_tables(run: Run, tables: Mapping[str, AppendTable]) -> list[str]:
    """Repair the paid `tables` of `run`, and return messages for the user about what changed.

    Afterwards no row is duplicated, and every answer has its parents and its call.
    """
    for name, unique_columns in PAID_TABLES.items():
        _remove_duplicates(run, name, tables[name], unique_columns)
    if run.manifest.imported_from:  # Imported answers have no calls, and their parents may be absent.
        return []
    notes = []
    answers = _read_lineage(run)
    if (orphan_keys := _find_orphan_keys(answers, read_fork_links(run))).len():
        destination = run.directory / RETIRED / f"recovery-{time.time_ns()}"
        is_orphan = pl.col("key").is_in(orphan_keys.implode())
        retire_rows(run, "answers", tables["answers"], is_orphan, destination)
        answers = answers.filter(~is_orphan)
        notes.append(
            f"{format_count(orphan_keys.len(), 'answer')} had lost an ancestor and will be regenerated, "
            f"at no cost where the stored calls can be reused. The old rows are in {destination}."
        )
    _remove_invalid_ends(run, tables["ends"], answers)
    if restored_count := _restore_calls(run, tables["calls"], answers):
        notes.append(
            f"{format_count(restored_count, 'answer')} had no stored call. The answers are kept, and the "
            "amount reserved for those calls counts as spent."
        )
    return notes


def _remove_duplicates(run: Run, name: str, table: AppendTable, unique_columns: tuple[str, ...]) -> None:
    """Keep only the first of the rows of `table` that are equal in `unique_columns`."""
    rows = run.open_table(name).scan().select(unique_columns).collect()
    if not rows["key"].is_duplicated().any():
        return
    is_first = rows.select(pl.struct(unique_columns).is_first_distinct()).to_series()
    offset = 0

    def filter_row_group(row_group: pa.Table) -> pa.Table:
        """Filter `row_group` with its slice of `is_first`. Row groups must arrive in stored order."""
        nonlocal offset
        offset += row_group.num_rows
        return row_group.filter(is_first[offset - row_group.num_rows : offset].to_arrow())

    for path in layout.list_parts(run.directory / name):
        with layout.open_part(path) as part:
            row_count = part.metadata.num_rows
        if is_first.slice(offset, row_count).all():
            offset += row_count
        else:
            table.rewrite(filter_row_group, [path])


def _read_lineage(run: Run) -> pl.DataFrame:
    """Return each answer's key, position, parents and call key, with the trajectory as a single hash."""
    columns = [*TRAJECTORY_COLUMNS, "key", "step", "slot", "parents", "call_key"]
    projection = (TRAJECTORY_HASH, pl.exclude(TRAJECTORY_COLUMNS))
    empty_batch = create_empty_frame(APPEND_TABLES["answers"]).select(columns)
    batches = run.open_table("answers").iter_batches(columns)
    return pl.concat([empty_batch.select(projection), *(batch.select(projection) for batch in batches)])


def _find_orphan_keys(answers: pl.DataFrame, fork_links: pl.DataFrame) -> pl.Series:
    """Return the keys of the `answers` that descend from a missing answer.

    They are invalid because the regenerated ancestor may have another text.
    """
    edges = _build_parent_edges(answers, fork_links)
    # Start from the edges whose parent is missing, and follow their descendants one step per iteration.
    generations = [edges.join(answers, on=_NODE_COLUMNS, how="anti")]
    affected_trajectories = pl.concat([generations[0]["child_trajectory"], fork_links["trajectory"]])
    edges = edges.filter(pl.col("child_trajectory").is_in(affected_trajectories.implode()))
    while generations[-1].height:
        orphan_positions = generations[-1].select(
            pl.col("step") + 1, trajectory="child_trajectory", slot="child_slot"
        )
        generations.append(edges.join(orphan_positions, on=_NODE_COLUMNS, how="semi"))
        edges = edges.join(generations[-1], on="key", how="anti")
    return pl.concat(generations)["key"].unique()


def _build_parent_edges(answers: pl.DataFrame, fork_links: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each parent of each of `answers`. `fork_links` is from `read_fork_links`.

    `trajectory`, `step` and `slot` locate the parent. The other columns describe the child.
    """
    edges = answers.select(
        "key",
        "trajectory",
        step=pl.col("step") - 1,
        slot="parents",
        child_trajectory="trajectory",
        child_slot="slot",
    )
    edges = edges.explode("slot").drop_nulls("slot")
    # The parents of a fork's first state belong to its source trajectory.
    edges = edges.join(fork_links.rename({"fork_step": "step"}), on=["trajectory", "step"], how="left")
    return edges.with_columns(trajectory=pl.coalesce("source", "trajectory"))


def _remove_invalid_ends(run: Run, table: AppendTable, answers: pl.DataFrame) -> None:
    """Delete each `ends` row that counts more answers than are stored, so that the stop is decided again."""
    answer_counts = answers.group_by("trajectory").agg(stored_answers=pl.len())
    ends = run.open_table("ends").read().with_columns(TRAJECTORY_HASH)
    ends = ends.join(answer_counts, on="trajectory", how="left")
    invalid_keys = ends.filter(pl.col("stored_answers").fill_null(0) < pl.col("answers"))["key"]
    if invalid_keys.len():
        table.rewrite(create_row_filter(~pl.col("key").is_in(invalid_keys.implode())))


def _restore_calls(run: Run, table: AppendTable, answers: pl.DataFrame) -> int:
    """Rebuild each lost call from its answer, with unknown tokens and cost. Return how many were rebuilt."""
    call_keys = run.open_table("calls").read_keys()
    without_call = answers.drop_nulls("call_key").filter(~pl.col("call_key").is_in(call_keys.implode()))
    answer_keys = without_call.sort("step").unique("call_key", keep="first")["key"]
    if answer_keys.is_empty():
        return 0
    for rows in run.open_table("answers").iter_batches():
        calls = rows.filter(pl.col("key").is_in(answer_keys.implode())).with_columns(
            key="call_key", stage=pl.lit("generate"), role=pl.lit("restored"), thinking=pl.lit("")
        )
        table.extend(to_arrow(calls, APPEND_TABLES["calls"]))
    return answer_keys.len()
