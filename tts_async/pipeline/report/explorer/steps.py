"""The documents for the answer panel: answers, and the calls behind them with their prompts and thinking."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import anyio
import orjson
import polars as pl

from tts_async.messages import TRUNCATED_REASONS, Message, ToolCall
from tts_async.pipeline.report.explorer.forks import build_label_columns
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.pipeline.report.explorer.programs import Highlighter, diff_programs, find_program
from tts_async.pipeline.report.explorer.trajectories import match_experiment, read_grades
from tts_async.pipeline.report.results import Results, Row
from tts_async.store.message_packing import Quote, pack_messages, unpack_messages
from tts_async.store.run import Run
from tts_async.store.schemas import APPEND_TABLES, TRAJECTORY_COLUMNS

IS_GENERATION_CALL = pl.col("stage") == "generate"
_FETCHED_CALL_COLUMNS = [name for name in APPEND_TABLES["calls"].names if name != "logprobs"]
_DISPLAYED_CALL_COLUMNS = (
    "role",
    "drawn",
    "input_tokens",
    "output_tokens",
    "cost",
    "latency",
    "settings",
)
_MAX_DIFFED_PARENTS = 4

type _Position = tuple[int, int, int]  # Seed, step and slot.


@dataclass(frozen=True)
class StepRows:
    answers: list[Row]  # Each has its grade's `feedback`.
    calls: list[Row]  # Each has its exact `messages`, or None if they cannot be recovered.
    once_results: list[Row]  # Rows of the `steps` table, which stores the results of `turn.once`.
    fork_parents: list[Row]  # The source's answers that a fork continues, with the arm's experiment columns.


def read_steps(
    run: Run, results: Results, trajectory_filter: pl.Expr, position: tuple[int, int] | None = None
) -> StepRows:
    """Read the rows of the trajectories that match `trajectory_filter`.

    If `position` is given as (step, slot), the filter must match one trajectory. Then only the rows at that
    position are read, together with the parent answers.
    """
    is_selected = pl.lit(True)
    answer_keys = _read_keys(run, "answers", trajectory_filter, "parents")
    if position:
        step, slot = position
        is_selected = (pl.col("step") == step) & (pl.col("slot") == slot)
        parent_slots = answer_keys.filter(is_selected)["parents"].explode().drop_nulls().implode()
        is_parent = (pl.col("step") == step - 1) & pl.col("slot").is_in(parent_slots)
        answer_keys = answer_keys.filter(is_selected | is_parent)
    answers = run.open_table("answers").fetch_rows(answer_keys["key"].to_list())
    call_keys = _read_keys(run, "calls", trajectory_filter & IS_GENERATION_CALL)
    calls = run.open_table("calls").fetch_rows(
        call_keys.filter(is_selected)["key"].to_list(), _FETCHED_CALL_COLUMNS
    )
    # A call with a prompt checksum but no stored messages needs a replay of its whole trajectory.
    if calls.filter(pl.col("messages").is_null(), pl.col("prompt_crc").is_not_null()).height:
        messages = _replay_messages(run, run.open_table("calls").fetch_rows(call_keys["key"].to_list()))
    else:
        # Stored messages refer to the replies that they quote. Pass those already read, to avoid a reread.
        loaded_texts = [Quote("answer", *row) for row in answers.select("key", "text").drop_nulls().rows()]
        loaded_texts += (Quote("text", *row) for row in calls.select("key", "text").drop_nulls().rows())
        messages = dict(zip(calls["key"], unpack_messages(run, calls, loaded_texts), strict=True))
    has_feedback = pl.col("feedback").is_not_null()
    feedback = read_grades(results, answers["key"], ["feedback"], has_feedback)
    answers = answers.join(feedback, on="key", how="left")
    sort_columns = [*TRAJECTORY_COLUMNS, "step", "slot"]
    return StepRows(
        answers.sort(sort_columns).to_dicts(),
        [
            row | {"messages": messages[row["key"]]}
            for row in calls.sort(*sort_columns, "call", "time").to_dicts()
        ],
        run.open_table("steps").scan().filter(trajectory_filter, is_selected).collect().to_dicts(),
        list(_iter_fork_parents(run, answers)),
    )


def _iter_fork_parents(run: Run, answers: pl.DataFrame) -> Iterator[Row]:
    """Yield the fork state of each fork whose first own state is among `answers`, labelled as its arm."""
    for arm in run.manifest.job.experiments:
        if not arm.source:
            continue
        points = answers.filter(match_experiment(arm.label), step=arm.fork_step + 1).select("problem", "seed")
        if points.is_empty():
            continue
        is_fork_state = match_experiment(arm.source) & (pl.col("step") == arm.fork_step)
        keys = _read_keys(run, "answers", is_fork_state, "problem", "seed")
        keys = keys.join(points, on=points.columns, how="semi")
        parents = run.open_table("answers").fetch_rows(keys["key"].to_list())
        yield from parents.with_columns(build_label_columns(arm)).to_dicts()


def _read_keys(run: Run, table_name: str, row_filter: pl.Expr, *extra_columns: str) -> pl.DataFrame:
    rows = run.open_table(table_name).scan().filter(row_filter)
    return rows.select("key", "step", "slot", *extra_columns).collect()


def _replay_messages(run: Run, calls: pl.DataFrame) -> dict[int, list[Message] | None]:
    """Rebuild the messages of `calls` by key, by replaying the method. Format 1 did not store them."""
    from tts_async.pipeline.generation.replay import load_messages

    # The replay needs a new thread, because the caller's thread may already be running an event loop.
    with ThreadPoolExecutor(1) as executor:
        messages = executor.submit(
            anyio.run, lambda: load_messages(run, calls, allow_custom_code=False)
        ).result()
    return dict(zip(calls["key"], messages, strict=True))


def build_steps_document(
    steps: StepRows, highlighter: Highlighter, max_text_length: int | None = None
) -> Row:
    """Return the document for the `steps` of one group, keyed by "seed step slot".

    A text longer than `max_text_length` loses its middle, because the final answer is at its end.
    """
    encoder = _TextEncoder(highlighter, max_text_length)
    answers = {_get_position(row): row for row in steps.answers}
    entries: dict[_Position, Row] = defaultdict(lambda: {"answer": None, "calls": [], "once_results": []})
    texts = {_get_position(row): row["text"] or "" for row in (*steps.fork_parents, *steps.answers)}
    programs = {position: find_program(text) for position, text in texts.items()}
    for position in map(_get_position, steps.fork_parents):
        entries[position]["fork_parent_text"] = encoder.texts.add_text(encoder.truncate_text(texts[position]))
    for position, row in answers.items():
        entries[position]["answer"] = encoder.encode_reply(row) | {
            "id": row["given_id"],
            "score": row["score"],
            "notes": row["notes"] and encoder.truncate_text(row["notes"]),
            "feedback": row["feedback"] and encoder.truncate_text(row["feedback"]),
            "diffs": [
                (slot, encoder.truncate_text(diff))
                for slot, diff in _diff_with_parents(programs, position, row["parents"] or [])
            ],
        }
    tool_results = _collect_tool_results(steps.calls)
    # The texts and thinking of each position's calls so far. A prompt may quote these or a parent answer.
    earlier_replies: dict[_Position, list[str]] = defaultdict(list)
    for row in steps.calls:
        seed, step, _ = position = _get_position(row)
        answer = answers.get(position, {})
        parent_texts = [texts.get((seed, step - 1, slot)) for slot in answer.get("parents") or ()]
        quotable_texts = [text for text in (*parent_texts, *earlier_replies[position]) if text]
        call = encoder.encode_reply(row) | {column: row[column] for column in _DISPLAYED_CALL_COLUMNS}
        call["prompt"] = row["messages"] and encoder.encode_prompt(row["messages"], quotable_texts)
        call["is_answer"] = (row["key"], row["text"]) == (answer.get("call_key"), answer.get("text"))
        if row["tool_calls"]:
            call["tool_calls"] = [
                encoder.encode_tool_call(tool_call, tool_results[position, tool_call])
                for tool_call in map(ToolCall.from_dict, orjson.loads(row["tool_calls"]))
            ]
        entries[position]["calls"].append(call)
        earlier_replies[position] += row["text"], row["thinking"]
    for row in steps.once_results:
        result = {"name": row["name"], "result": encoder.truncate_text(row["result"])}
        entries[_get_position(row)]["once_results"].append(result)
    keyed_entries = {" ".join(map(str, position)): entry for position, entry in entries.items()}
    return {"steps": keyed_entries} | encoder.texts.to_document()


def _diff_with_parents(
    programs: dict[_Position, str | None], position: _Position, parent_slots: list[int]
) -> Iterator[tuple[int, str]]:
    """Yield a parent's slot and the diff from its program to the one at `position`, if both have one."""
    seed, step, _ = position
    for slot in parent_slots[:_MAX_DIFFED_PARENTS]:
        parent, child = programs.get((seed, step - 1, slot)), programs[position]
        if parent and child and (diff := diff_programs(parent, child)) is not None:
            yield slot, diff


def _collect_tool_results(calls: list[Row]) -> dict[tuple[_Position, ToolCall], list[str]]:
    """Return the results of each tool call, in order. Some servers give equal calls the same id.

    The results of a response's tool calls are the last messages in the prompt of the call that follows it.
    """
    results: dict[tuple[_Position, ToolCall], list[str]] = defaultdict(list)
    for row in calls:
        messages = row["messages"] or []
        result_count = len(list(takewhile(lambda message: message.role == "tool", reversed(messages))))
        if 0 < result_count < len(messages):
            request, *result_messages = messages[-result_count - 1 :]
            for tool_call, message in zip(request.tool_calls, result_messages, strict=False):
                results[_get_position(row), tool_call].append(message.content)
    return results


class _TextEncoder:
    """Stores replies in a `TextTable`, and encodes the prompts that quote them as references."""

    def __init__(self, highlighter: Highlighter, max_length: int | None) -> None:
        self.texts = TextTable(highlighter)
        self._max_length = max_length

    def truncate_text(self, text: str) -> str:
        if self._max_length is None or len(text) <= self._max_length:
            return text
        half = self._max_length // 2
        marker = f"\n\n[… {len(text) - self._max_length:,} characters omitted from this page …]\n\n"
        return text[:half] + marker + text[len(text) - half :]

    def encode_reply(self, row: Row) -> Row:
        """Add the text and thinking of `row` to `texts`, and return their indices with a truncation flag."""
        thinking = self.texts.add_text(self.truncate_text(row["thinking"])) if row["thinking"] else None
        return {
            "text": self.texts.add_text(self.truncate_text(row["text"] or "")),
            "thinking": thinking,
            "truncated": row["finish_reason"] in TRUNCATED_REASONS,
        }

    def encode_tool_call(self, tool_call: ToolCall, pending_results: list[str]) -> Row:
        """Return `tool_call` with its arguments as (name, text index), and pop its result, if any."""
        arguments = {"": tool_call.arguments}  # Anything but a JSON object is shown as written.
        with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
            if isinstance(parsed := orjson.loads(tool_call.arguments), dict):
                arguments = {
                    name: value if isinstance(value, str) else orjson.dumps(value).decode()
                    for name, value in parsed.items()
                }
        return {
            "name": tool_call.name,
            "arguments": [
                (name, self.texts.add_text(self.truncate_text(value), syntax="code"))
                for name, value in arguments.items()
            ],
            "result": self.truncate_text(pending_results.pop(0)) if pending_results else None,
        }

    def encode_prompt(
        self, messages: list[Message], quotable_texts: Sequence[str]
    ) -> list[tuple[str, list[object]]]:
        """Return each message as (role, parts). A part is literal text or a reference to a quoted text."""

        def encode_part(part: str | list[int]) -> object:
            if isinstance(part, str):
                return self.truncate_text(part)
            text = self.truncate_text(quotable_texts[part[1]])  # A reference is ["text", index].
            # Prompts quote a stripped text, so the reference has the white space to drop at each end.
            return self.texts.add_text(text), len(text) - len(text.lstrip()), len(text) - len(text.rstrip())

        quotes = [Quote("text", index, text) for index, text in enumerate(quotable_texts)]
        packed_messages = orjson.loads(pack_messages(messages, quotes))
        return [
            (
                role,
                [
                    *map(encode_part, parts),
                    *(encode_part(f"\n{call.name}({call.arguments})") for call in message.tool_calls),
                ],
            )
            for (role, parts, *_), message in zip(packed_messages, messages, strict=True)
        ]


def _get_position(row: Row) -> _Position:
    return row["seed"], row["step"], row["slot"]
