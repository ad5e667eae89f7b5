"""Parses the body of a successful response, streamed or not, without trusting its structure."""

import json
import math
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from tts_async.messages import ToolCall
from tts_async.models.errors import ErrorCause, ProviderError

# Streamed fragments are joined at this count, because one string per token takes ten times the memory.
_MAX_FRAGMENTS = 256
_REASONING_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}  # By block type.
_TEXT_FIELD = re.compile(rb'"(content|reasoning|reasoning_content)": ?("(?:[^"\\]|\\.)++")')


def parse_json_or_text(data: bytes) -> Any:
    """Return `data` parsed as JSON, or decoded as text if it is not JSON."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # orjson rejects NaN, lone surrogates and invalid UTF-8. None of those should lose a paid response.
        text = data.decode("utf-8-sig", errors="replace")
        try:
            return json.loads(text, strict=False)
        except ValueError, RecursionError:
            return text


def repair_surrogates(text: str) -> str:
    """Return `text` with split surrogate pairs joined and lone surrogates replaced, so that it encodes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


# Each `as_*` function returns an untrusted JSON value if it is valid, and otherwise an empty value or None.


def as_dict(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def as_list(value: Any) -> list[Any]:
    return value if type(value) is list else []


def as_amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 2**53 else None


def as_count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 2**31 else None


def as_text(value: Any) -> str:
    """Return `value` if it is a string, or the joined text of a list of content parts."""
    if type(value) is list:
        parts = (part.get("text") or part.get("summary") for part in map(as_dict, value))
        return "".join(part for part in parts if type(part) is str)
    return value if type(value) is str else ""


def get_first_dict(value: Any) -> dict[str, Any]:
    """Return the first item of `value` if that is a list that starts with an object, and otherwise {}."""
    return as_dict(value[0]) if as_list(value) else {}


def _is_logprob(value: Any) -> bool:
    if type(value) is float:
        return not math.isnan(value)
    return type(value) is int and abs(value) < 2**53


@dataclass(slots=True)
class _PartialToolCall:
    """The parts of one tool call that have arrived so far."""

    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""
    thought_signature: str = ""


class RawResponse:
    """The parts of one chat response, as the server sent them. A dialect converts it to a Completion."""

    __slots__ = (
        "_content",
        "_earlier_content",
        "_earlier_thinking",
        "_keeps_reasoning_details",
        "_reasoning_details",
        "_thinking",
        "_tool_calls",
        "error",
        "finish_reason",
        "logprobs",
        "metadata",
        "usage",
    )

    def __init__(self, keeps_reasoning_details: bool = True) -> None:
        self.metadata: dict[str, Any] = {}  # The latest "id", "model", "provider" and "service_tier".
        self.usage: Any = None
        self.error: Any = None
        self.finish_reason: Any = None
        self.logprobs: array[float] | None = None
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._earlier_content: list[str] = []  # Each item is many fragments, joined.
        self._earlier_thinking: list[str] = []
        self._tool_calls: list[_PartialToolCall] = []
        self._keeps_reasoning_details = keeps_reasoning_details
        self._reasoning_details: list[dict[str, Any]] = []

    @classmethod
    def from_body(cls, body: Any) -> RawResponse:
        """Return the response in the parsed `body` of a request that was not streamed."""
        response = cls()
        response.add_events([as_dict(body)], "message")
        return response

    def add_events(self, events: list[dict[str, Any]], message_key: str) -> None:
        """Accumulate `events`. `message_key` is "delta" for stream events and "message" for a full body.

        The loop may run once per token, so it checks types inline instead of calling helpers.
        """
        for event in events:
            choices = event.get("choices")
            if choices and type(choices) is list and type(choice := choices[0]) is dict:
                if type(message := choice.get(message_key)) is dict:
                    content = message.get("content")
                    # The fast path, for a message that has only text.
                    if type(content) is str and len(message) == 1:
                        self._content.append(content)
                    else:
                        self._add_message(message, content, is_delta=message_key == "delta")
                if finish_reason := choice.get("finish_reason"):
                    self.finish_reason = finish_reason
                if (logprobs := choice.get("logprobs")) is not None:
                    self._add_logprobs(logprobs)
                if "error" in choice:
                    self.error = choice["error"] or self.error
            if "usage" in event:
                self.usage = event["usage"] or self.usage
            if "error" in event:
                self.error = event["error"] or self.error
        # These fields are empty in Azure's first event and in some servers' last event.
        for event in (events[0], events[-1]):
            for name in ("id", "model", "provider", "service_tier"):
                if value := event.get(name):
                    self.metadata[name] = value
        if len(self._content) + len(self._thinking) > _MAX_FRAGMENTS:
            self._earlier_content.append("".join(self._content))
            self._earlier_thinking.append("".join(self._thinking))
            self._content, self._thinking = [], []

    def _add_message(self, message: dict[str, Any], content: Any, is_delta: bool) -> None:
        """Add the thinking, `content` and tool calls of `message`, a stream fragment if `is_delta`."""
        # Servers that send more than one of these fields repeat the same text in each.
        thinking = (
            message.get("reasoning") or message.get("reasoning_content") or message.get("reasoning_details")
        )
        if thinking:
            self._thinking.append(as_text(thinking))
        elif type(content) is list:  # Mistral sends thinking as parts of the content.
            self._thinking += [as_text(as_dict(part).get("thinking")) for part in content]
        if content:
            self._content.append(as_text(content))
        if calls := message.get("tool_calls") or message.get("function_call"):
            for call in calls if type(calls) is list else [calls]:
                self._add_tool_call(as_dict(call), is_delta)
        if self._keeps_reasoning_details:
            for block in as_list(message.get("reasoning_details")):
                self._add_reasoning_block(as_dict(block), is_delta)

    def _add_tool_call(self, fields: dict[str, Any], is_delta: bool) -> None:
        """Add a tool call. A delta continues the latest call with its index, unless it has another ID."""
        index, call_id = as_count(fields.get("index")), as_text(fields.get("id"))
        call = next((call for call in reversed(self._tool_calls) if call.index == index), None)
        has_other_id = call and call_id and call.id and call_id != call.id
        if not call or not is_delta or has_other_id:
            self._tool_calls.append(call := _PartialToolCall(index))
        function = as_dict(fields.get("function") or fields.get("custom") or fields)
        call.id, call.name = call.id or call_id, call.name or as_text(function.get("name"))
        extra_content = as_dict(as_dict(fields.get("extra_content")).get("google"))
        call.thought_signature = as_text(extra_content.get("thought_signature")) or call.thought_signature
        if arguments := function.get("arguments"):  # Some servers send an object instead of its JSON.
            call.arguments += arguments if type(arguments) is str else json.dumps(arguments)

    def _add_reasoning_block(self, block: dict[str, Any], is_delta: bool) -> None:
        """Add an item of `reasoning_details`. A stream splits its text, and sends its signature last."""
        previous = self._reasoning_details[-1] if self._reasoning_details else {}
        text_field = _REASONING_TEXT_FIELDS.get(as_text(block.get("type")))
        is_same_block = all(previous.get(name) == block.get(name) for name in ("type", "index"))
        if is_delta and text_field and is_same_block and not previous.get("signature"):
            text = as_text(previous.get(text_field)) + as_text(block.get(text_field))
            previous.update((name, value) for name, value in block.items() if value)
            previous[text_field] = text
        elif block:
            self._reasoning_details.append(block)

    def _add_logprobs(self, logprobs: Any) -> None:
        """Append the values of a choice's `logprobs` field, in any provider's format.

        A token whose value is not a number is skipped.
        """
        if type(logprobs) is not dict:  # Together's streams send a bare number.
            values = [logprobs]
        elif type(tokens := logprobs.get("content")) is list and tokens:
            values = [token.get("logprob") for token in tokens if type(token) is dict]
        else:
            values = logprobs.get("token_logprobs") or []
        if type(values) is list and values:
            self.logprobs = self.logprobs or array("d")
            self.logprobs.extend([value for value in values if _is_logprob(value)])

    def build_tool_calls(self) -> tuple[ToolCall, ...]:
        """Return the tool calls, except placeholders with empty fields. A missing ID is generated."""
        calls = []
        for index, call in enumerate(self._tool_calls):
            if call.name or call.arguments:
                fields = (call.id or f"call_{index}", call.name, call.arguments, call.thought_signature)
                calls.append(ToolCall(*map(repair_surrogates, fields)))
        return tuple(calls)

    def encode_reasoning_details(self) -> str | None:
        """Return the `reasoning_details` as JSON, or None if there are none or they cannot be sent back."""
        if self._reasoning_details:
            text = repair_surrogates(json.dumps(self._reasoning_details, ensure_ascii=False))
            with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):  # They contain NaN, for example.
                return orjson.dumps(orjson.loads(text)).decode()
        return None

    def join_texts(self) -> tuple[str, str]:
        """Return the content, and the thinking that the server sent separately from it."""
        content = "".join(self._earlier_content + self._content)
        thinking = "".join(self._earlier_thinking + self._thinking)
        return repair_surrogates(content), repair_surrogates(thinking)


class StreamParser:
    """An incremental parser of server-sent events.

    `on_id` receives the response's ID once it is known. `reasoning_details` repeats the thinking and matters
    only for tool calls, so it is kept only if the request `has_tools`.
    """

    def __init__(self, on_id: Callable[[str], None] | None = None, *, has_tools: bool = False) -> None:
        self._response = RawResponse(keeps_reasoning_details=has_tools)
        self._on_id = on_id
        self._partial_line: list[bytes] = []
        self._non_event_lines: list[bytes] = []
        self._has_events = self._has_done_marker = False

    def feed_chunk(self, chunk: bytes) -> bool:
        """Parse `chunk`, which may end anywhere, and return whether it completed any event.

        Keep-alive comments are not events.
        """
        self._partial_line.append(chunk)
        if b"\n" not in chunk:
            return False
        lines, _, remainder = b"".join(self._partial_line).rpartition(b"\n")
        self._partial_line = [remainder] if remainder else []
        events = _parse_uniform_events(lines) or _parse_data_lines(lines) or self._parse_lines(lines)
        if events:
            self._has_events = True
            self._response.add_events(events, "delta")
            if self._on_id and (response_id := as_text(self._response.metadata.get("id"))):
                self._on_id(repair_surrogates(response_id))
                self._on_id = None
        return bool(events)

    def _parse_lines(self, lines: bytes) -> list[dict[str, Any]]:
        """Return the events in `lines`. This is the general case, for input that the fast paths decline."""
        events = []
        for line in lines.split(b"\n"):
            if line.startswith(b"data:"):
                if (data := line[5:].strip()) == b"[DONE]":
                    self._has_done_marker = True
                elif type(event := parse_json_or_text(data)) is dict:
                    events.append(event)
                elif data:
                    message = "The stream contains an event that is not JSON."
                    raise ProviderError(ErrorCause.BAD_REPLY, message, maybe_billed=True)
            elif line.startswith(b"error:"):  # Older versions of llama.cpp.
                events.append({"error": parse_json_or_text(line[6:])})
            elif line and not (self._has_events or events or line.startswith(b":")):
                self._non_event_lines.append(line)
        return events

    @property
    def is_complete(self) -> bool:
        response = self._response
        return bool(response.finish_reason or response.error or (self._has_done_marker and response.usage))

    def finish_response(self) -> RawResponse:
        """Return the response after the last chunk. Raise ProviderError if the stream ended early."""
        self.feed_chunk(b"\n")
        if not self._has_events and as_dict(body := parse_json_or_text(b"\n".join(self._non_event_lines))):
            return RawResponse.from_body(body)  # The server ignored `stream`.
        if not self.is_complete:
            message = "The stream ended before the response was complete."
            raise ProviderError(ErrorCause.CONNECTION_LOST, message, maybe_billed=True)
        return self._response


def _parse_uniform_events(lines: bytes) -> list[dict[str, Any]] | None:
    """Return the events in `lines` merged into one if they differ only in their token, and otherwise None.

    This is the usual case. Each event is then `prefix + token + suffix`, where the token is a JSON string.
    So only the first event is parsed in full, and the tokens of all events are parsed as one array.
    """
    first_event, separator, _ = lines.partition(b"\n\n")
    if not (separator and first_event.startswith(b"data: {") and (match := _TEXT_FIELD.search(first_event))):
        return None
    prefix, suffix = first_event[: match.start(2)], first_event[match.end(2) :]
    if not lines.endswith(suffix + b"\n"):
        return None
    # A JSON string cannot contain a line break, so this splits only between events. An event with another
    # prefix or suffix makes the result invalid JSON.
    between_tokens = b"%b\n\n%b" % (suffix, prefix)
    encoded_tokens = lines[len(prefix) : -len(suffix) - 1].split(between_tokens)
    try:
        event = orjson.loads(first_event.removeprefix(b"data: "))
        tokens = orjson.loads(b"[%b]" % b",".join(encoded_tokens))
        choice, field = event["choices"][0], match[1].decode()
        delta = {name: value for name, value in choice["delta"].items() if value and name != "role"}
        # Anything else in the first event would be lost from the others.
        if delta != {field: tokens[0]} or choice.get("logprobs") is not None:
            return None
        choice["delta"][field] = "".join(tokens)
    except ValueError, LookupError, TypeError, AttributeError:
        return None
    return [event]


def _parse_data_lines(lines: bytes) -> list[dict[str, Any]] | None:
    """Return the events in `lines` if every line is a `data:` object, and otherwise None.

    Parsing them as one JSON array saves a third of the time.
    """
    if not lines.startswith(b"data: {"):
        return None
    try:
        events = orjson.loads(b"[%b]" % lines[6:].replace(b"\n\ndata: {", b",{"))
    except orjson.JSONDecodeError:
        return None
    return events if set(map(type, events)) == {dict} else None
