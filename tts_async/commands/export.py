"""The `export` command: write a run's selected answers, or its calls, to one JSONL or Parquet file."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tts_async.commands.show import filter_plan
from tts_async.datasets.file_readers import MAX_ROW_LENGTH
from tts_async.errors import InputError
from tts_async.messages import Message, ToolCall
from tts_async.pipeline.generation.replay import load_messages
from tts_async.store.files import halt_on_full_disk, write_atomically
from tts_async.store.run import Run, translate_corruption_errors
from tts_async.store.schemas import APPEND_TABLES, EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS

_POSITION_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "slot")
_MESSAGE_FIELDS = [("role", pa.string()), ("content", pa.string())]
_MESSAGES_TYPE = pa.list_(pa.struct(_MESSAGE_FIELDS))
_FUNCTION_TYPE = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_TOOL_CALL_TYPE = pa.struct([("id", pa.string()), ("type", pa.string()), ("function", _FUNCTION_TYPE)])
# Replaces `_MESSAGES_TYPE` in an export of calls, if the run has tool calls.
_TOOL_MESSAGES_TYPE = pa.list_(
    pa.struct([*_MESSAGE_FIELDS, ("tool_calls", pa.list_(_TOOL_CALL_TYPE)), ("tool_call_id", pa.string())])
)
_GRADE_FIELDS = [("final", pa.string()), ("correct", pa.bool_())]
# The approximate number of tokens of text to hold in memory at a time.
_BATCH_TOKENS = 4_000_000
# The size assumed for a row without token counts.
_DEFAULT_ROW_TOKENS = 4000


def _build_schema(
    table: str, stored_columns: tuple[str, ...], added_fields: list[tuple[str, pa.DataType]]
) -> pa.Schema:
    """Return an export's schema: the position and `stored_columns` from `table`, then the added columns."""
    fields = map(APPEND_TABLES[table].field, (*_POSITION_COLUMNS, *stored_columns))
    return pa.schema([*fields, *added_fields, ("messages", _MESSAGES_TYPE), ("simulated", pa.bool_())])


ANSWERS_SCHEMA = _build_schema(
    "answers",
    ("drawn", "text", "thinking", "finish_reason", "score"),
    [("question", pa.string()), ("gold", pa.string()), *_GRADE_FIELDS],
)
CALLS_SCHEMA = _build_schema(
    "calls",
    (
        "call",
        "role",
        "drawn",
        "thinking",
        "finish_reason",
        "input_tokens",
        "output_tokens",
        "cost",
        "settings",
    ),
    _GRADE_FIELDS,
)


@dataclass
class ExportResult:
    row_count: int = 0
    skipped_count: int = 0  # Trajectories without a selected answer, or calls whose messages are unavailable.
    simulated: bool = False


async def export_run(
    run_directory: Path,
    output_path: Path,
    filters: Mapping[str, object] = {},
    *,
    calls: bool = False,
    correct: bool = False,
) -> ExportResult:
    """Write the selected answer of each finished trajectory to `output_path`, or with `calls`, every call.

    `filters` maps trajectory columns to their required values. With `correct`, only correct rows are written.
    """
    run = Run(run_directory)
    _check_output_path(output_path, run_directory)
    run.pin_tables()
    result = ExportResult(simulated=run.manifest.simulated)
    read_batches = _read_call_batches if calls else _read_answer_batches
    try:
        with (
            translate_corruption_errors(run_directory),
            halt_on_full_disk(output_path),
            TemporaryDirectory(prefix=".export-", dir=output_path.parent) as temporary_directory,
        ):
            parquet_path = Path(temporary_directory, "rows.parquet")
            schema = _get_calls_schema(run) if calls else ANSWERS_SCHEMA
            with pq.ParquetWriter(parquet_path, schema, compression="zstd") as writer:
                async for batch in read_batches(run, filter_plan(run, filters), correct, result):
                    rows = [row | {"simulated": result.simulated} for row in batch]
                    writer.write(pa.Table.from_pylist(rows, schema))
                    result.row_count += len(batch)
            if not result.row_count:
                raise InputError(
                    f"{run_directory} has no matching {'calls' if calls else 'answers'} to export. "
                    f"If it is not graded yet, run: tts-async grade {run_directory}"
                )
            if output_path.suffix.lower() == ".parquet":
                parquet_path.replace(output_path)
            else:
                _convert_to_jsonl(parquet_path, output_path)
    except OSError as error:
        raise InputError(f"Cannot write {output_path}: {error.strerror or error}.") from None
    return result


def _get_calls_schema(run: Run) -> pa.Schema:
    """Return the schema for the calls of `run`. Its messages have tool fields only if the run used tools."""
    if not run.calls().select(pl.col("tool_calls").count()).collect().item():
        return CALLS_SCHEMA
    return CALLS_SCHEMA.set(CALLS_SCHEMA.names.index("messages"), pa.field("messages", _TOOL_MESSAGES_TYPE))


def _check_output_path(output_path: Path, run_directory: Path) -> None:
    """Raise InputError if `output_path` has an unknown suffix, or if writing it could destroy data."""
    suffix = output_path.suffix.lower()
    if suffix not in (".jsonl", ".parquet"):
        raise InputError(f"{output_path}: the filename must end with .jsonl or .parquet.")
    if suffix == ".parquet" and output_path.resolve().is_relative_to(run_directory.resolve()):
        raise InputError(
            f"{output_path} could be mistaken for a table of the run. Choose a path outside {run_directory}."
        )
    # Problem files and a run's journals have the same suffixes, and must not be overwritten.
    if output_path.is_file() and output_path.stat().st_size and not _is_export_file(output_path):
        raise InputError(
            f"{output_path} exists and is not an earlier export. Remove it, or choose another path."
        )


def _is_export_file(path: Path) -> bool:
    """Return whether the file at `path` has the columns of an export."""
    try:
        with path.open("rb") as file:
            is_parquet = path.suffix.lower() == ".parquet"
            names = pq.read_schema(file).names if is_parquet else orjson.loads(file.readline(MAX_ROW_LENGTH))
        return list(names) in (ANSWERS_SCHEMA.names, CALLS_SCHEMA.names)
    except OSError, ValueError, TypeError:
        return False


def _select_outputs(run: Run, plan: pl.DataFrame) -> pl.DataFrame:
    """Return one random output of the last state of each finished trajectory in `plan`, with its grade."""
    # The experiments whose method defines `output`. In the others, every answer of a state is an output.
    selecting_labels = [
        experiment.label for experiment in run.manifest.job.experiments if experiment.own_output
    ]
    selecting = pl.DataFrame(selecting_labels, dict.fromkeys(EXPERIMENT_COLUMNS, pl.String), orient="row")
    trajectories = plan.with_row_index().join(
        selecting.with_columns(selects_output=True), on=EXPERIMENT_COLUMNS, how="left"
    )
    outputs = run.open_table("outputs").read().select("key", "output")
    return (
        run.read_planned_rows("answers", plan, ["call_key", "given_correct"])
        .join(
            trajectories.select("index", "states", "answers", "selects_output"),
            on="index",
            maintain_order="left",
        )
        # Keep the last state of the finished trajectories. `index` identifies a trajectory.
        .filter(pl.len().over("index") >= pl.col("answers"), pl.col("step") == pl.col("states"))
        .join(_read_grades(run), on="key", how="left", maintain_order="left")
        .join(outputs, on="key", how="left", maintain_order="left")
        .with_columns(pl.coalesce("correct", "given_correct"))
        # The result of a vote is unknown until every final answer in it has been extracted.
        .filter(
            pl.col("selects_output").is_null()
            | (pl.col("output") & pl.col("is_extracted").fill_null(False).all().over("index"))
        )
        # Keys are hashes, so the smallest key is a uniform random choice that is the same in every export.
        .filter(pl.col("key") == pl.col("key").min().over("index"))
    )


async def _read_answer_batches(
    run: Run, plan: pl.DataFrame, correct_only: bool, result: ExportResult
) -> AsyncIterator[list[dict[str, Any]]]:
    """Yield the rows of the answers that `_select_outputs` selects, in batches.

    Set `result.skipped_count` to the number of trajectories that have no output yet.
    """
    selected = _select_outputs(run, plan)
    # A fork that `where` did not select has no answers, and none is missing.
    result.skipped_count = plan.filter(pl.col("answers") > 0).height - selected.height
    if correct_only:
        selected = selected.filter("correct")
    problems = run.read_problems()
    for batch in selected.iter_slices(_BATCH_TOKENS // _DEFAULT_ROW_TOKENS):
        call_keys = batch["call_key"].drop_nulls().to_list()
        thinking_by_call = dict(
            run.open_table("calls").fetch_rows(call_keys, ["key", "thinking"]).iter_rows()
        )
        answers = run.open_table("answers").fetch_rows(batch["key"].to_list())
        rows = (
            batch.select("key", "final", "correct").join(answers, on="key", maintain_order="left").to_dicts()
        )
        for row in rows:
            problem = problems[row["benchmark"], row["problem"]]
            row |= {"question": problem.question, "gold": problem.gold}
            row["thinking"] = row["thinking"] or thinking_by_call.get(row["call_key"])
            chat = [
                *problem.history,
                Message("user", problem.question),
                Message("assistant", row["text"] or ""),
            ]
            row["messages"] = [message.to_dict() for message in chat]
        yield rows


def _assign_call_batches(run: Run, plan: pl.DataFrame) -> pl.DataFrame:
    """Return the `key`, the grade and the `batch` number of each call of the trajectories in `plan`.

    Trajectories are ordered by their first call, so that a batch's rows are close together on disk.
    """
    # A method that ends a trajectory early may make calls in the state after its last answer.
    calls = run.read_planned_rows(
        "calls",
        plan.with_columns(pl.col("states") + pl.col("ended")),
        ["call", "input_tokens", "output_tokens"],
    ).with_row_index("row")
    answers = run.read_planned_rows("answers", plan, ["call_key"]).join(_read_grades(run), on="key")
    grades = answers.unique("call_key").select("final", "correct", key="call_key")
    tokens = pl.col("input_tokens").cast(pl.Int64) + pl.col("output_tokens")
    # In tokens, with an allowance for the other columns.
    row_size = tokens.fill_null(_DEFAULT_ROW_TOKENS) + 200
    return (
        calls.sort(pl.col("row").min().over("index"), "step", "slot", "call")
        .with_columns(offset=row_size.cum_sum() - row_size)
        # All calls of a trajectory (`index`) go in the batch in which its first call falls.
        .select("key", batch=pl.col("offset").min().over("index") // _BATCH_TOKENS)
        .join(grades, on="key", how="left", maintain_order="left")
    )


async def _read_call_batches(
    run: Run, plan: pl.DataFrame, correct_only: bool, result: ExportResult
) -> AsyncIterator[list[dict[str, Any]]]:
    """Yield the calls of the trajectories in `plan`, in batches of whole trajectories.

    Calls whose messages are unavailable are counted in `result.skipped_count`.
    """
    columns = [name for name in APPEND_TABLES["calls"].names if name != "logprobs"]
    for _, batch in _assign_call_batches(run, plan).group_by("batch", maintain_order=True):
        stored = run.open_table("calls").fetch_rows(batch["key"].to_list(), columns)
        stored = batch.join(stored, on="key", maintain_order="left").with_columns(logprobs=None)
        rows = []
        for row, messages in zip(stored.iter_rows(named=True), await load_messages(run, stored), strict=True):
            if correct_only and not row["correct"]:
                continue
            if messages is None:
                result.skipped_count += 1
            elif messages:
                rows.append(row | {"messages": _build_call_chat(run, row, messages)})
        yield rows


def _read_grades(run: Run) -> pl.DataFrame:
    """Return each graded answer's `final` and `correct`, and whether its extraction is complete."""
    is_extracted = pl.col("final").is_not_null() | (pl.col("outcome") != "pending")
    return run.open_table("grades").read().select("key", "final", "correct", is_extracted=is_extracted)


def _build_call_chat(run: Run, call: Mapping[str, Any], messages: list[Message]) -> list[dict[str, Any]]:
    """Return the `messages` of `call`, followed by its reply, or by its score with the role "reward"."""
    role = "assistant"
    if (model := run.manifest.job.models.get(call["drawn"])) and model.reward_route:
        role = "reward"
    elif messages[-1].role == "assistant":  # A prefill, which the reply includes.
        messages = messages[:-1]
    tool_calls = tuple(map(ToolCall.from_dict, orjson.loads(call["tool_calls"] or "[]")))
    return [message.to_dict() for message in (*messages, Message(role, call["text"] or "", tool_calls))]


def _convert_to_jsonl(parquet_path: Path, output_path: Path) -> None:
    """Write the rows of `parquet_path` to `output_path`, starting with the first non-null row of each column.

    JSONL readers infer a column's type from the first rows, and fail later if those were all null.
    """
    source = pq.ParquetFile(parquet_path)
    leading_indices = _find_first_non_null_rows(source)
    with write_atomically(output_path) as jsonl_path, jsonl_path.open("wb") as file:
        for group, indices in leading_indices.items():
            rows = source.read_row_group(group).take(sorted(indices)).to_pylist()
            file.writelines(orjson.dumps(row) + b"\n" for row in rows)
        # Iterating over the whole file at once would keep every row group in memory.
        for group in range(source.num_row_groups):
            for index, row in enumerate(source.read_row_group(group).to_pylist()):
                if index not in leading_indices.get(group, ()):
                    file.write(orjson.dumps(row) + b"\n")


def _find_first_non_null_rows(source: pq.ParquetFile) -> dict[int, set[int]]:
    """Return, by row group, the indices of the rows in which a column of `source` first has a value."""
    indices: dict[int, set[int]] = {}
    null_columns = set(source.schema_arrow.names)
    for group in range(source.num_row_groups):
        columns = source.read_row_group(group, sorted(null_columns))
        for name in columns.column_names:
            if (index := columns[name].is_valid().index(True).as_py()) >= 0:
                null_columns.remove(name)
                indices.setdefault(group, set()).add(index)
    return indices
