"""Storing a call's messages without duplicating the texts that they quote.

Most of a prompt is the question and earlier responses, which the run already stores. The `messages` column is
therefore JSON such as `[["user", ["Check this:", ["answer", 42]]]]`. Each message is a role and a list of
pieces, and each piece is either literal text or a `[source, key]` reference to a stored text. A message with
tool calls or a tool result has a third item: an object with those fields.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple
from zlib import crc32

import orjson
import polars as pl

from tts_async.messages import Message
from tts_async.store.run import Run
from tts_async.utils.compact_text import CompactText

_MIN_QUOTE_LENGTH = 48  # A shorter text takes no more space than a reference to it.
_MAX_SEARCHES_PER_QUOTE = 16  # A looping response matches its own prefix at many offsets.
# The table and column that contain the text of each source, except for the question.
_SOURCE_COLUMNS = {
    "answer": ("answers", "text"),
    "text": ("calls", "text"),
    "thinking": ("calls", "thinking"),
}


class Quote(NamedTuple):
    """A stored text that a prompt may contain, with its surrounding whitespace stripped."""

    source: Literal["question", "answer", "text", "thinking"]  # The last two are columns of `calls`.
    key: int | None
    text: str | CompactText


def measure_messages(messages: Iterable[Message]) -> tuple[int, int]:
    """Return the CRC-32 and the size in bytes of the contents and tool fields of `messages`."""
    checksum = byte_count = 0
    for message in messages:
        encoded = message.content.encode(errors="replace")
        if tool_fields := message.get_tool_fields():
            encoded += orjson.dumps(tool_fields)
        checksum, byte_count = crc32(encoded, checksum), byte_count + len(encoded)
    return checksum, byte_count


def compute_checksum(messages: Iterable[Message]) -> int:
    return measure_messages(messages)[0]


def pack_messages(messages: Iterable[Message], quotes: Iterable[Quote]) -> str:
    """Return `messages` as JSON, with each occurrence of one of `quotes` replaced by a reference."""
    long_quotes = [
        (source, key or 0, stripped_text)
        for source, key, stored_text in quotes
        if len(text := str(stored_text)) >= _MIN_QUOTE_LENGTH and (stripped_text := text.strip())
    ]
    packed: list[tuple[object, ...]] = []
    for message in messages:
        pieces, tool_fields = _split_content(message.content, long_quotes), message.get_tool_fields()
        packed.append((message.role, pieces, tool_fields) if tool_fields else (message.role, pieces))
    return orjson.dumps(packed).decode()


def _split_content(content: str, quotes: Sequence[tuple[str, int, str]]) -> list[object]:
    """Split `content` into literal text and references to `quotes`. Earlier, then longer, matches win."""
    matches = []
    for source, key, text in quotes:
        prefix, offset = text[:_MIN_QUOTE_LENGTH], -1
        for _ in range(_MAX_SEARCHES_PER_QUOTE):
            if (offset := content.find(prefix, offset + 1)) < 0:
                break
            if content.startswith(text, offset):
                # The length is negated so that sorting puts the longer match first.
                matches.append((offset, -len(text), source, key))
                offset += len(text) - 1
    pieces: list[object] = []
    end = 0
    for offset, negative_length, source, key in sorted(matches):
        if offset >= end:
            pieces += content[end:offset], (source, key)
            end = offset - negative_length
    return [piece for piece in (*pieces, content[end:]) if piece]


def unpack_messages(
    run: Run, calls: pl.DataFrame, cached_quotes: Iterable[Quote] = ()
) -> list[list[Message] | None]:
    """Return the messages of each row of `calls`, or None if they were not stored or quote a lost text.

    `calls` needs the columns `messages`, `prompt_crc`, `benchmark` and `problem`. Quoted texts are read from
    `run`, unless they are among `cached_quotes`.
    """
    packed_calls = [orjson.loads(packed or "[]") for packed in calls["messages"]]
    texts = _read_quoted_texts(run, packed_calls, cached_quotes)
    problem_ids = calls.select("benchmark", "problem")
    problems = run.open_table("problems").scan().join(problem_ids.lazy(), on=problem_ids.columns, how="semi")
    question_rows = problems.select("benchmark", "problem", "question").collect().iter_rows()
    questions = {(benchmark, problem_id): question for benchmark, problem_id, question in question_rows}

    def unpack_message(role: str, pieces: list[Any], tool_fields: dict[str, Any] | None = None) -> Message:
        content = "".join(
            piece if isinstance(piece, str) else texts.get(tuple(piece), "") for piece in pieces
        )
        return Message.from_dict({"role": role, "content": content} | (tool_fields or {}))

    unpacked: list[list[Message] | None] = []
    for packed, problem_id, crc in zip(
        packed_calls, problem_ids.iter_rows(), calls["prompt_crc"], strict=True
    ):
        texts["question", 0] = questions.get(problem_id, "").strip()
        messages = [unpack_message(*items) for items in packed]
        unpacked.append(messages if packed and compute_checksum(messages) == crc else None)
    return unpacked


def _read_quoted_texts(
    run: Run, packed_calls: list[Any], cached_quotes: Iterable[Quote]
) -> dict[tuple[str, int], str]:
    """Return, by source and key, `cached_quotes` and the responses in `run` that `packed_calls` refer to."""
    texts: dict[tuple[str, int], str] = {
        (source, key or 0): str(text).strip() for source, key, text in cached_quotes
    }
    pieces = (piece for messages in packed_calls for _, pieces, *_ in messages for piece in pieces)
    references = {tuple(piece) for piece in pieces if isinstance(piece, list)} - texts.keys()
    for source, (table, column) in _SOURCE_COLUMNS.items():
        keys = [key for referenced_source, key in references if referenced_source == source]
        rows = run.open_table(table).fetch_rows(keys, ["key", column])
        texts |= {(source, key): (text or "").strip() for key, text in rows.iter_rows()}
    return texts
