"""OpenAI's chat completions format: the accepted request fields, and the encoding of responses and errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tts_async.messages import Message
from tts_async.pipeline.generation.estimates import CHARACTERS_PER_TOKEN
from tts_async.pipeline.solution import Solution

MAX_REQUEST_BYTES = 4 << 20  # About a million tokens.
_OMISSION_MARKER = "\n[...]\n"
_CHUNK_CHARACTERS = 4096  # Some clients limit the length of a line in a stream.

# Unsupported fields, with the values that are accepted because they have no effect.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "parallel_tool_calls": (True, False),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("logprobs", "store"), (False,)),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}
# Harnesses send one `seed` with every request, and repeated requests must stay independent samples.
_IGNORED_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "seed")
# A speaker's name, and thinking that a client sends back with the history.
_IGNORED_MESSAGE_FIELDS = ("name", "reasoning", "reasoning_content", "reasoning_details")
_UNSUPPORTED_HINTS = {
    "n": "Send the request again for another, independent answer.",
    **dict.fromkeys(("tool_choice", "function_call"), "No response calls a client's tools."),
    "previous_response_id": "Send the earlier messages in input.",
    "store": "Requests are stored if the server was started with --store.",
    "reasoning_effort": "It is set for each model in the server's job.",
}


@dataclass(eq=False)
class ApiError(Exception):
    """An error response. If `retryable` is true, OpenAI's SDK repeats the request, and pays for it again."""

    status: int
    code: str
    message: str
    param: str | None = None
    retryable: bool = False
    extra_fields: Mapping[str, object] = field(default_factory=dict)

    def to_body(self) -> dict[str, object]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            error_type = self.code if self.code == "insufficient_quota" else "rate_limit_error"
        error = {"message": self.message, "type": error_type, "param": self.param, "code": self.code}
        return {"error": error, **self.extra_fields}


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


def _join_text_parts(content: object) -> object:
    """Convert a message's `content` from a list of text parts to one string. Other values are unchanged."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError("only content parts of type text are supported")
    return "\n".join(texts)


def _drop_unused_fields(message: object) -> object:
    """Remove ignored fields, and empty ones such as the `tool_calls` of a response sent back as history."""
    if not isinstance(message, dict):
        return message
    return {
        name: value
        for name, value in message.items()
        if name == "content" or (value and name not in _IGNORED_MESSAGE_FIELDS)
    }


def _wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


class ChatMessage(_StrictModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_text_parts)]


class _StreamOptions(_StrictModel):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ChatRequest(_StrictModel):
    """The supported request fields. `budget_usd` and `deadline_seconds` extend OpenAI's format."""

    model: str
    messages: list[Annotated[ChatMessage, BeforeValidator(_drop_unused_fields)]] = Field(
        min_length=1, max_length=10_000
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[str], BeforeValidator(_wrap_string)] = Field([], max_length=16)
    metadata: dict[str, str] = {}
    # A response need not call the tools that a client offers, and none does.
    tools: list[object] = []
    functions: list[object] = []
    budget_usd: float | None = Field(None, ge=0)
    deadline_seconds: float | None = Field(None, gt=0)

    @property
    def history(self) -> tuple[Message, ...]:
        """The messages before the question."""
        return tuple(
            Message(message.role.replace("developer", "system"), message.content)
            for message in self.messages[:-1]
        )

    @property
    def sampling_settings(self) -> dict[str, object]:
        """The overrides of the job's settings. Temperature 0 has none: a vote needs distinct samples."""
        if self.temperature == 0:
            return {}
        settings = {"temperature": self.temperature, "top_p": self.top_p}
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


def parse_request(body: bytes) -> ChatRequest:
    """Parse a request's `body`. Raise ApiError if it is invalid or uses an unsupported field."""
    return validate_request(parse_document(body))


def parse_document(body: bytes) -> dict[str, Any]:
    """Return the JSON object in `body`, or raise ApiError."""
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return document


def validate_request(document: Mapping[str, Any]) -> ChatRequest:
    """Return the request in `document`. Raise ApiError if a field is invalid or unsupported."""
    fields = {
        name: value
        for name, value in document.items()
        if value is not None and name not in _IGNORED_FIELDS and value not in _NO_OP_VALUES.get(name, ())
    }
    for name in fields:
        if name not in ChatRequest.model_fields:
            raise make_unsupported_error(name[:100], _UNSUPPORTED_HINTS.get(name, ""))
    try:
        request = ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise _translate_validation_error(error) from None
    if request.messages[-1].role != "user" or not request.messages[-1].content.strip():
        message = "The last message is the question, so it must have the role user and contain text."
        raise ApiError(400, "invalid_value", message, "messages")
    return request


def _translate_validation_error(error: ValidationError) -> ApiError:
    """Return the first unsupported field in `error`, or else the first invalid value, as an ApiError."""
    unsupported = [details for details in error.errors() if details["type"] == "extra_forbidden"]
    details = (unsupported or error.errors())[0]
    location = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    param = location.removeprefix(".")[:100]  # Such as "messages[0].role".
    if unsupported:
        return make_unsupported_error(param)
    return ApiError(400, "invalid_value", f"{param}: {details['msg'].removeprefix('Value error, ')}.", param)


def make_unsupported_error(param: str, hint: str = "") -> ApiError:
    message = f"This server does not support {param}. Omit it. {hint}".strip()
    return ApiError(400, "unsupported_parameter", message, param)


@dataclass(frozen=True)
class ChatResult:
    """The result of a request. Token counts are sums over its calls, or None if any call lacked them."""

    solution: Solution
    reasoning_tokens: int | None
    cached_tokens: int | None
    unconfirmed_usd: float | None  # The maximum cost of calls whose cost is unknown, such as cancelled ones.
    finish_reason: str | None = None  # Of the selected response.
    text_tokens: int | None = None  # In the selected response's text, if its model reported them.

    def build_extension(self) -> dict[str, object]:
        """Return the response's `tts_async` field."""
        names = ("answer", "state", "support", "incomplete", "calls", "usd", "simulated")
        fields = {name: getattr(self.solution, name) for name in names}
        return {"tts_async": fields | {"unconfirmed_usd": self.unconfirmed_usd}}

    def build_usage(self) -> dict[str, object] | None:
        input_tokens, output_tokens = self.solution.input_tokens, self.solution.output_tokens
        if input_tokens is None or output_tokens is None:
            return None
        return {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


@dataclass(frozen=True)
class ChatResponse:
    """The encoder of the response to `request`, as one JSON body or as server-sent events."""

    request: ChatRequest
    id: str
    created: int

    def encode_body(self, result: ChatResult) -> bytes:
        text, finish_reason = self._finalize_text(result)
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}
        body = {**self._build_envelope("chat.completion"), "choices": [choice], "usage": result.build_usage()}
        return orjson.dumps(body | result.build_extension())

    def encode_first_event(self) -> bytes:
        return self._encode_chunk({"role": "assistant", "content": ""})

    def encode_final_events(self, result: ChatResult) -> Iterator[bytes]:
        text, finish_reason = self._finalize_text(result)
        for content in split_text(text):
            yield self._encode_chunk({"content": content})
        yield self._encode_chunk({}, finish_reason, **result.build_extension())
        if self.request.stream_options.include_usage:
            yield self._encode_chunk({}, choices=[], usage=result.build_usage(), **result.build_extension())
        yield b"data: [DONE]\n\n"

    def encode_error_event(self, error: ApiError) -> bytes:
        return encode_event(error.to_body())

    def _finalize_text(self, result: ChatResult) -> tuple[str, str]:
        """Return the text of `result`, up to the first stop sequence or the token limit, and why it ends.

        The server has no tokenizer, so it assumes that the text's tokens are equally long.
        """
        text = result.solution.text or ""
        characters_per_token = len(text) / result.text_tokens if result.text_tokens else CHARACTERS_PER_TOKEN
        stop_indices = [
            text.find(sequence) for sequence in self.request.stop if sequence and sequence in text
        ]
        if stop_indices:
            text = text[: min(stop_indices)]
        limit = self.request.token_limit
        if limit and (max_length := round(limit * characters_per_token)) < len(text):
            ends_with_answer = not stop_indices and result.solution.answer is not None
            shortened = _omit_middle(text, max_length) if ends_with_answer else text[:max_length]
            return shortened, "length"
        if result.solution.incomplete:
            return text, "length"
        if not stop_indices and result.finish_reason in ("length", "content_filter"):
            return text, result.finish_reason
        return text, "stop"

    def _build_envelope(self, object_type: str) -> dict[str, object]:
        return {"id": self.id, "object": object_type, "created": self.created, "model": self.request.model}

    def _encode_chunk(
        self, delta: Mapping[str, str], finish_reason: str | None = None, /, **fields: Any
    ) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return encode_event({**self._build_envelope("chat.completion.chunk"), "choices": [choice], **fields})


def _omit_middle(text: str, max_length: int) -> str:
    """Return `max_length` characters of `text`: its end, where a final answer usually is, and its start."""
    start_length = max_length // 4 - len(_OMISSION_MARKER)
    start = text[:start_length] + _OMISSION_MARKER if start_length > 0 else ""
    end_length = max_length - len(start)
    return start + text[len(text) - end_length :]


def split_text(text: str) -> Iterator[str]:
    """Yield `text` in parts that each fit in one event of a stream."""
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        yield text[start : start + _CHUNK_CHARACTERS]


def encode_event(data: Mapping[str, object]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)
