"""The request and response formats of an OpenAI-compatible server."""

import math
from dataclasses import dataclass
from itertools import pairwise, takewhile
from random import Random
from typing import Any, Self

import orjson
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from tts_async.config.simulator import SIMULATOR_HOST

CHARS_PER_TOKEN = 4
DONE_EVENT = b"data: [DONE]\n\n"


class _ContentPart(BaseModel):
    text: str


class _Message(BaseModel):
    role: str = "user"
    content: str | list[_ContentPart] | None  # A message with tool calls may have none.


class _Function(BaseModel):
    name: str
    parameters: dict[str, Any] = Field(default_factory=dict)


class _Tool(BaseModel):
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    model: str
    messages: list[_Message] = Field(min_length=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: NonNegativeFloat = 1.0
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Any = None

    def build_tool_call(self, round_count: int) -> dict[str, Any] | None:
        """Return a call of the first tool, unless `round_count` results follow the last user message."""
        if not self.tools or self.tool_choice == "none":
            return None
        recent = takewhile(lambda message: message.role != "user", reversed(self.messages))
        if (index := sum(message.role == "tool" for message in recent)) >= round_count:
            return None
        function = self.tools[0].function
        values = {"string": f"print({index} + 1)", "integer": index, "number": index, "boolean": True}
        arguments = {
            name: values.get(str(schema.get("type")))
            for name, schema in function.parameters.get("properties", {}).items()
        }
        called = {"name": function.name, "arguments": orjson.dumps(arguments).decode()}
        return {"index": 0, "id": f"call_{index}", "type": "function", "function": called}

    def get_texts(self) -> list[str]:
        """Return the text of all messages, joined into a single prompt."""
        contents = (message.content or "" for message in self.messages)
        texts = (
            content if isinstance(content, str) else "".join(part.text for part in content)
            for content in contents
        )
        return ["\n\n".join(texts)]


class CompletionRequest(BaseModel):
    model: str
    prompt: str
    seed: int | None = None
    temperature: NonNegativeFloat = 1.0
    max_tokens: PositiveInt = 16

    def get_texts(self) -> list[str]:
        return [self.prompt]


class EmbeddingRequest(BaseModel):
    model: str
    input: str | list[str] = Field(min_length=1)
    dimensions: int = Field(256, ge=1, le=8192)

    def get_texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


def count_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARS_PER_TOKEN)


def build_usage(input_tokens: int, output_tokens: int, usd_per_million: float | None) -> dict[str, Any]:
    """Return the `usage` object of a response, with a cost if `usd_per_million` is set."""
    total = input_tokens + output_tokens
    counts = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": total}
    return counts if usd_per_million is None else {**counts, "cost": total * usd_per_million / 1e6}


def encode_error(code: int, message: str) -> bytes:
    return orjson.dumps({"error": {"code": code, "message": message}, "provider": SIMULATOR_HOST})


def encode_event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def encode_embeddings(model: str, vectors: list[list[float]], usage: dict[str, Any]) -> bytes:
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    return orjson.dumps({**_build_envelope("list", model), "data": data, "usage": usage})


def encode_result(model: str, usage: dict[str, Any], **fields: object) -> bytes:
    """Return the response of a text completion or a classification, which has `fields`."""
    return orjson.dumps({**_build_envelope("result", model), **fields, "usage": usage})


@dataclass(frozen=True, slots=True)
class GeneratedReply:
    """A generated reply, which can be encoded as one response body or as stream events."""

    model: str
    thinking: str
    text: str
    finish_reason: str
    tool_call: dict[str, Any] | None = None

    @classmethod
    def from_token_limit(cls, max_tokens: int, model: str, thinking: str, text: str) -> Self:
        """Return a reply whose `thinking` and `text` are truncated to `max_tokens` in total."""
        thinking = thinking[: max_tokens * CHARS_PER_TOKEN]
        max_chars = (max_tokens - count_tokens(thinking)) * CHARS_PER_TOKEN
        return cls(model, thinking, text[:max_chars], "length" if len(text) > max_chars else "stop")

    def sample_logprobs(self, key: int) -> list[dict[str, Any]]:
        """Return random logprobs in vLLM's format, seeded by `key`. They are unrelated to correctness."""
        text, rng = self.thinking + self.text, Random(key)
        token_texts = (
            text[start : start + CHARS_PER_TOKEN] for start in range(0, len(text), CHARS_PER_TOKEN)
        )
        return [
            {
                "token": token,
                "logprob": -rng.gammavariate(0.3, 1.5),
                "bytes": [*token.encode()],
                "top_logprobs": [],
            }
            for token in token_texts
        ]

    def encode_body(self, usage: dict[str, Any], logprobs: list[dict[str, Any]] | None = None) -> bytes:
        message: dict[str, Any] = {"role": "assistant", "content": self.text or None}
        message["reasoning"] = self.thinking or None
        if self.tool_call:
            message["tool_calls"] = [self.tool_call]
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        choice |= {"logprobs": {"content": logprobs}} if logprobs else {}
        return orjson.dumps(
            {**_build_envelope("chat.completion", self.model), "choices": [choice], "usage": usage}
        )

    def encode_deltas(self, chunk_chars: int) -> list[bytes]:
        """Return the stream events for the thinking and the text, with `chunk_chars` characters each."""
        events = []
        for field, text in (("reasoning", self.thinking), ("content", self.text)):
            # Encode the event once around a placeholder, which is faster than once per chunk.
            prefix, _, suffix = self._encode_chunk({field: "\0"}, None).rpartition(orjson.dumps("\0"))
            events += [
                prefix + orjson.dumps(text[start : start + chunk_chars]) + suffix
                for start in range(0, len(text), chunk_chars)
            ]
        return events

    def attach_logprobs(self, deltas: list[bytes], logprobs: list[dict[str, Any]]) -> list[bytes]:
        """Return the events `deltas` with `logprobs` divided evenly among them."""
        boundaries = (len(logprobs) * index // max(1, len(deltas)) for index in range(len(deltas) + 1))
        portions = (orjson.dumps({"content": logprobs[start:end]}) for start, end in pairwise(boundaries))
        return [
            delta.replace(b'"finish_reason":', b'"logprobs":%b,"finish_reason":' % portion)
            for delta, portion in zip(deltas, portions, strict=True)
        ]

    def encode_closing_events(self, usage: dict[str, Any] | None) -> list[bytes]:
        """Return the last events of a stream: the finish reason, `usage` if given, and `[DONE]`."""
        last_delta = {"tool_calls": [self.tool_call]} if self.tool_call else {}
        events = [self._encode_chunk(last_delta, self.finish_reason)]
        if usage:
            chunk = {**_build_envelope("chat.completion.chunk", self.model), "choices": [], "usage": usage}
            events.append(encode_event(orjson.dumps(chunk)))
        return [*events, DONE_EVENT]

    def _encode_chunk(self, delta: dict[str, Any], finish_reason: str | None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return encode_event(
            orjson.dumps({**_build_envelope("chat.completion.chunk", self.model), "choices": [choice]})
        )


def _build_envelope(object_type: str, model: str) -> dict[str, Any]:
    return {
        "id": "simulated",
        "object": object_type,
        "created": 0,
        "model": model,
        "provider": SIMULATOR_HOST,
    }
