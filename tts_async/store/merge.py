"""Copying the rows of several runs into one target run.

A sample is one run's version of a trajectory, and a live row is one that is not retired.

Each trajectory is taken entirely from one run, because two runs may have different samples at one position.
The other samples are retired, so they still count as spent. Only rows that the target lacks are written,
which makes a merge idempotent and therefore safe to kill.

The merge first builds an index of each table, with a few hashes per row. It decides the outcome of each row
in the index, and then reads the tables again to copy the selected rows.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, product
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from tts_async.errors import Halted
from tts_async.score import FAILURE_OUTCOMES
from tts_async.store import layout
from tts_async.store.append_table import AppendTable
from tts_async.store.files import create_durable_directory
from tts_async.store.forks import read_fork_links
from tts_async.store.retired import TRAJECTORY_TABLES, retire_rows
from tts_async.store.run import RETIRED, TRAJECTORY_HASH, Run, translate_corruption_errors
from tts_async.store.schemas import APPEND_TABLES, TRAJECTORY_COLUMNS
from tts_async.store.snapshot import create_empty_frame, to_arrow, to_frame
from tts_async.store.writer import RunWriter

# Two rows that are equal in these columns are copies of one row. The key alone is not enough: a different
# sample at the same position has the same key, and a sample from format 1 may have a different one.
_IDENTITY_COLUMNS = {
    "ends": ("key", "answers"),
    "answers": ("key", "slot", "checksum", "score", "notes"),
    "steps": ("key", "result"),
    "failures": ("key", "time"),
    "reservations": ("key", "usd", "confirmed"),
    "calls": ("key", "slot", "time"),
    "verdicts": ("key", "outcome"),
    "vectors": ("key",),
}
# A live run writes a call, then its answer, then its end. Tables are read in the opposite order (above) and
# written in this order, so that the target never has an answer without the rows that it depends on.
_WRITE_ORDER = ("reservations", "verdicts", "vectors", *TRAJECTORY_TABLES)
_TRAJECTORY_HASH = pl.when(pl.col("seed").is_not_null()).then(TRAJECTORY_HASH)  # Null for a grading call.
_SAMPLE_COLUMNS = ["trajectory", "run"]
_PROBLEM_HASH = pl.struct("benchmark", "problem").hash().alias("problem")
# The columns that an index is computed from, besides the identity columns.
_INDEX_INPUT_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "checksum", "stage")
_EXTRA_INDEX_COLUMNS = {
    "answers": [_PROBLEM_HASH, pl.col("step"), pl.col("checksum").is_null().alias("is_format_1")],
    "calls": [
        _PROBLEM_HASH,
        (pl.col("stage") == "summarize").alias("is_summary"),
        (pl.col("stage") == "embed").alias("is_embedding"),
    ],
    "verdicts": [pl.col("outcome").is_in(FAILURE_OUTCOMES).alias("is_error")],
}
_IS_LIVE = ~pl.col("is_retired")


class MergeResult(NamedTuple):
    added_call_count: int
    retired_trajectory_count: int  # Trajectories for which a competing sample was retired.


def merge_rows(writer: RunWriter, runs: Sequence[Run], target: int, *, is_undo: bool = False) -> MergeResult:
    """Copy the rows of `runs` into `runs[target]`, which is the run that `writer` has open.

    The longest sample of each trajectory is kept, and ties go to the earlier run. If `is_undo`, the only
    other run is a drop, and its sample is kept whatever its length.
    """
    indexes = {name: _build_index(runs, name) for name in _IDENTITY_COLUMNS}
    samples = _rank_undo_samples(indexes, target) if is_undo else _rank_samples(runs, indexes)
    winners = _select_winners(runs, samples, indexes["answers"])
    for name in _IDENTITY_COLUMNS:
        indexes[name] = _add_decisions(name, indexes, winners, target)

    retired_directory = writer.directory / RETIRED / f"merge-{time.time_ns()}"
    for name in reversed(TRAJECTORY_TABLES):  # Answers first, so that a kill leaves none without its call.
        replaced_ids = indexes[name].filter(~pl.col("is_kept"), _IS_LIVE, run=target)["id"]
        if replaced_ids.len():
            is_replaced = _hash_identity(name).is_in(replaced_ids.implode())
            retire_rows(runs[target], name, writer.get_table(name), is_replaced, retired_directory)
    for name in _WRITE_ORDER:
        index = indexes[name]
        if index["copy_to_table"].any():
            _write_chunks(writer.get_table(name), _read_flagged_rows(runs, name, index, "copy_to_table"))
        if index["copy_to_retired"].any():
            create_durable_directory(retired_directory / name)
            table = AppendTable(retired_directory / name, APPEND_TABLES[name])
            _write_chunks(table, _read_flagged_rows(runs, name, index, "copy_to_retired"))
    return _summarize_merge(indexes, target)


def _summarize_merge(indexes: dict[str, pl.DataFrame], target: int) -> MergeResult:
    """Count the added calls and retired samples in `indexes`, which have the columns of `_add_decisions`."""
    is_moved = pl.col("copy_to_retired") | (pl.col("run") == target)
    is_newly_retired = _IS_LIVE & ~pl.col("is_kept") & is_moved
    trajectories = pl.concat(
        indexes[name].filter(is_newly_retired)["trajectory"] for name in ("calls", "answers")
    )
    return MergeResult(
        added_call_count=int(indexes["calls"]["copy_to_table"].sum()),
        retired_trajectory_count=trajectories.drop_nulls().n_unique(),
    )


def _hash_identity(name: str) -> pl.Expr:
    """Return the `id` column for table `name`: a hash that is equal only for copies of one row."""
    # Answers from format 1 have no checksum, so their text is hashed instead.
    text_hashes = [pl.when(pl.col("checksum").is_null()).then("text").hash()] if name == "answers" else []
    return pl.struct(pl.col(_IDENTITY_COLUMNS[name]).hash(), *text_hashes).hash().alias("id")


def _iter_batches(
    run: Run, name: str, is_retired: bool, columns: Sequence[str] | None = None
) -> Iterator[pl.DataFrame]:
    with translate_corruption_errors(run.directory):
        read_batches = run.iter_retired_batches if is_retired else run.iter_migrated_batches
        yield from read_batches(name, columns)


def _build_index(runs: Sequence[Run], name: str) -> pl.DataFrame:
    """Return one index row per row of table `name` in `runs`, in stored order, with retired rows last."""
    index_columns = [pl.col("key"), _hash_identity(name), *_EXTRA_INDEX_COLUMNS.get(name, [])]
    if name in TRAJECTORY_TABLES:
        index_columns.append(_TRAJECTORY_HASH)
    empty_batch = create_empty_frame(APPEND_TABLES[name])
    required_columns = (*_IDENTITY_COLUMNS[name], *_INDEX_INPUT_COLUMNS)
    columns = [column for column in empty_batch.columns if column in required_columns]
    frames = []
    for (run_index, run), is_retired in product(enumerate(runs), (False, True)):
        # The text is slow to read, and is needed only for answers without a checksum.
        needs_text = name == "answers" and any(
            rows["checksum"].has_nulls() for rows in _iter_batches(run, name, is_retired, ["checksum"])
        )
        batches = _iter_batches(run, name, is_retired, [*columns, "text"] if needs_text else columns)
        for rows in chain([empty_batch], batches):
            with_text = rows if needs_text else rows.with_columns(text=pl.lit(None, pl.String))
            frames.append(
                with_text.select(*index_columns, run=pl.lit(run_index, pl.UInt16), is_retired=is_retired)
            )
    return pl.concat(frames, rechunk=True)


def _rank_samples(runs: Sequence[Run], indexes: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Return the `trajectory` and `run` of each stored sample, with the longest first.

    A finished sample counts at its requested length, even if it stopped early. Preferring the sample that ran
    longer would select for samples whose answers disagree.
    """
    counts = [
        indexes[name]
        .filter(_IS_LIVE)
        .group_by(_SAMPLE_COLUMNS)
        .agg(row_count=pl.len(), answer_count=pl.len() if name == "answers" else pl.lit(0, pl.UInt32))
        for name in TRAJECTORY_TABLES
    ]
    samples = pl.concat(counts).drop_nulls("trajectory").group_by(_SAMPLE_COLUMNS).sum()
    if not samples["trajectory"].is_duplicated().any():
        return samples.select(_SAMPLE_COLUMNS)
    plans = pl.concat(
        run.read_plan().select(_TRAJECTORY_HASH, "answers", "asked_answers", run=pl.lit(run_index, pl.UInt16))
        for run_index, run in enumerate(runs)
    )
    is_finished = (pl.col("answer_count") >= pl.col("answers")).fill_null(False)
    length = pl.max_horizontal("answer_count", pl.when(is_finished).then("asked_answers"))
    unfinished_row_count = pl.when(is_finished).then(0).otherwise("row_count")
    ranked = samples.join(plans, on=_SAMPLE_COLUMNS, how="left").sort(
        length, is_finished, unfinished_row_count, "run", descending=[True, True, True, False]
    )
    return ranked.select(_SAMPLE_COLUMNS)


def _rank_undo_samples(indexes: dict[str, pl.DataFrame], target: int) -> pl.DataFrame:
    """Rank the samples for an undo: the drop's is first if it has a row that the target lacks.

    Otherwise the target holds the same sample or a continuation of it, or the drop holds only failures.
    """
    in_target = pl.col("run") == target
    rows = pl.concat(
        indexes[name]
        .filter(_IS_LIVE)
        .select("trajectory", "run", restores=~_has_copy_among(in_target) & (name != "failures"))
        for name in TRAJECTORY_TABLES
    )
    ranked = rows.drop_nulls("trajectory").sort("restores", in_target, descending=True)
    return ranked.select("trajectory", "run")


def _select_winners(runs: Sequence[Run], samples: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
    """Return each `trajectory` and its `winner`: the run that has the first of its ranked `samples`.

    A fork's sample is skipped if it continues an answer, in the index `answers`, that will not be kept.
    """
    forks = pl.concat(
        read_fork_links(run).with_columns(run=pl.lit(run_index, pl.UInt16))
        for run_index, run in enumerate(runs)
    )
    answers = answers.filter(_IS_LIVE)
    # A fork's prefix is the answers of its source up to `fork_step`.
    prefixes = forks.join(answers, left_on=["source", "run"], right_on=_SAMPLE_COLUMNS)
    prefixes = prefixes.filter(pl.col("step") <= pl.col("fork_step"))
    # A killed merge may have retired a whole prefix but not its fork. That fork gets a null `id` here.
    prefixes = forks.select(_SAMPLE_COLUMNS).join(prefixes, on=_SAMPLE_COLUMNS, how="left")
    while True:  # Skipping a fork can detach the forks that continue it.
        winners = samples.unique("trajectory", keep="first")
        kept_answers = answers.join(winners, on=_SAMPLE_COLUMNS, how="semi")
        detached_forks = prefixes.join(kept_answers, on="id", how="anti").join(
            winners, on=_SAMPLE_COLUMNS, how="semi"
        )
        if detached_forks.is_empty():
            return winners.rename({"run": "winner"})
        samples = samples.join(detached_forks, on=_SAMPLE_COLUMNS, how="anti", maintain_order="left")


def _add_decisions(
    name: str, indexes: dict[str, pl.DataFrame], winners: pl.DataFrame, target: int
) -> pl.DataFrame:
    """Return the index of table `name`, with boolean columns for what happens to each row.

    `is_kept` is true if the row or a copy of it will be in the target's table. `copy_to_table` and
    `copy_to_retired` mark one copy of each row that must be written there.
    """
    index, in_target = indexes[name], pl.col("run") == target
    is_selected = _IS_LIVE
    if name in TRAJECTORY_TABLES:
        index = index.join(winners, on="trajectory", how="left", maintain_order="left")
        is_selected &= pl.col("trajectory").is_null() | pl.col("run").eq_missing(pl.col("winner"))
    if name == "verdicts":  # Another run's grader errors are not copied, so those answers are graded again.
        is_selected &= in_target | ~pl.col("is_error")
    index = index.with_columns(is_selected=is_selected)
    if name == "calls":
        index = _deduplicate_evaluation_calls(index, indexes["answers"], target)

    index = index.with_columns(is_kept=_has_copy_among(pl.col("is_selected")))
    is_missing_from_table = pl.col("is_selected") & ~_has_copy_among(in_target & _IS_LIVE)
    is_missing_from_retired = ~pl.col("is_kept") & ~_has_copy_among(in_target)
    return index.with_columns(
        copy_to_table=_is_first_copy(is_missing_from_table),
        copy_to_retired=_is_first_copy(is_missing_from_retired) & (name in TRAJECTORY_TABLES),
    )


def _has_copy_among(predicate: pl.Expr) -> pl.Expr:
    """Return whether each index row, or a copy of it, matches `predicate`."""
    return pl.col("id").is_in(pl.col("id").filter(predicate).implode())


def _is_first_copy(predicate: pl.Expr) -> pl.Expr:
    """Return whether each index row is the first of its copies to match `predicate`."""
    return predicate & pl.when(predicate).then("id").is_first_distinct()


def _deduplicate_evaluation_calls(calls: pl.DataFrame, answers: pl.DataFrame, target: int) -> pl.DataFrame:
    """Select one of the verdict or summary `calls` that share a key: the target's, or else the first."""
    # A format 1 summary is keyed only by its answer's position, so it would be reused for the new sample.
    replaced = answers.filter("is_format_1", ~pl.col("is_kept"), _IS_LIVE).select("run", "problem")
    is_stale = pl.col("is_summary") & pl.struct("run", "problem").is_in(replaced.to_struct().implode())
    calls = calls.with_columns(pl.col("is_selected") & ~is_stale.fill_null(False))

    is_evaluation = pl.col("is_selected") & pl.col("trajectory").is_null() & ~pl.col("is_embedding")
    ranked = calls.filter(is_evaluation).sort(pl.col("run") != target, maintain_order=True)
    preferred_ids = ranked.unique("key", keep="first")["id"]
    return calls.with_columns(
        pl.col("is_selected") & (~is_evaluation | pl.col("id").is_in(preferred_ids.implode()))
    )


def _write_chunks(table: AppendTable, chunks: Iterator[pa.Table | bytes]) -> None:
    """Append `chunks` to `table`. A chunk of bytes is the content of a whole part file."""
    for is_part_file, group in groupby(chunks, lambda chunk: isinstance(chunk, bytes)):
        if is_part_file:
            for content in group:
                table.add_part(content)
        else:
            table.extend_all(group)


def _read_flagged_rows(
    runs: Sequence[Run], name: str, index: pl.DataFrame, flag: str
) -> Iterator[pa.Table | bytes]:
    """Yield the rows of table `name` for which the column `flag` of `index` is true.

    A part whose rows are all flagged is yielded as the content of its file.
    """
    flags = index.select("run", "is_retired", "key", is_flagged=flag)
    for (run_index, is_retired), run_flags in flags.group_by("run", "is_retired", maintain_order=True):
        if run_flags["is_flagged"].any():
            with translate_corruption_errors(runs[run_index].directory):
                yield from _read_flagged_run_rows(runs[run_index], name, is_retired, run_flags)


def _read_flagged_run_rows(
    run: Run, name: str, is_retired: bool, flags: pl.DataFrame
) -> Iterator[pa.Table | bytes]:
    """Yield the flagged rows of one `run`. `flags` has a row for each indexed row, in stored order."""
    schema = APPEND_TABLES[name]

    def consume_flags(keys: pl.Series) -> pl.Series:
        """Return the flags of the next rows. Rows that a live run added after indexing have none."""
        nonlocal flags
        batch_flags, flags = flags.head(keys.len()), flags.slice(keys.len())
        if not keys.head(batch_flags.height).equals(batch_flags["key"]):
            raise _create_source_changed_error(run)
        return batch_flags["is_flagged"]

    batches = _iter_batches(run, name, is_retired)
    if not (is_retired or run.needs_migration):  # Whole parts can be copied without being recompressed.
        snapshot = run.open_table(name)
        for path in snapshot.pop_sealed_parts():
            with layout.open_part(content := path.read_bytes()) as part:
                mask = consume_flags(to_frame(part.read(["key"])).to_series())
                if mask.sum() == part.metadata.num_rows and part.schema_arrow == schema:
                    layout.verify_file(path, schema)
                    yield content
                elif mask.any():
                    yield to_arrow(to_frame(part.read()).head(mask.len()).filter(mask), schema)
        batches = snapshot.iter_batches()
    for rows in batches:
        mask = consume_flags(rows["key"])
        yield to_arrow(rows.head(mask.len()).filter(mask), schema)
    if flags["is_flagged"].any():
        raise _create_source_changed_error(run)


def _create_source_changed_error(run: Run) -> Halted:
    return Halted(f"Rows were removed from {run.directory} during the merge. Repeat the command.")
