"""OpenAI's Responses format, for text. A request is translated to the chat completions format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import orjson

from tts_async.server.protocol import (
    ApiError,
    ChatMessage,
    ChatRequest,
    ChatResponse,
    ChatResult,
    encode_event,
    parse_document,
    split_text,
    validate_request,
)

# Fields that have no effect with these values, because no reasoning or stored response is returned.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "include": ([], ["reasoning.encrypted_content"]),
    "reasoning": ({}, *({"summary": detail} for detail in ("auto", "concise", "detailed"))),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation": ("disabled",),
    "background": (False,),
}
_CHAT_NAMES = {"input": "messages", "max_output_tokens": "max_completion_tokens"}


def parse_responses_request(body: bytes) -> ChatRequest:
    """Parse a request's `body`. Raise ApiError if it is invalid or uses an unsupported field."""
    fields = {
        _CHAT_NAMES.get(name, name): value
        for name, value in parse_document(body).items()
        if value not in _NO_OP_VALUES.get(name, ())
    }
    items = fields.get("messages")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    instructions = fields.pop("instructions", None)
    if not isinstance(instructions, str | None):
        raise ApiError(400, "invalid_value", "instructions must be a string.", "instructions")
    if isinstance(items, list):
        fields["messages"] = list(map(_convert_item, items))
    try:
        request = validate_request(fields)
    except ApiError as error:
        for name, chat_name in _CHAT_NAMES.items():  # The error must name the field as the client did.
            if error.param and error.param.startswith(chat_name):
                error.param = error.param.replace(chat_name, name, 1)
                error.message = error.message.replace(chat_name, name, 1)
        raise
    if instructions:
        request.messages.insert(0, ChatMessage(role="system", content=instructions))
    return request


def _convert_item(item: object) -> object:
    """Return an input `item` as a chat message. Other items are unchanged, and fail validation."""
    if not isinstance(item, dict) or item.get("type", "message") != "message":
        return item
    return {name: value for name, value in item.items() if name not in ("type", "id", "status", "phase")}


@dataclass(frozen=True)
class ResponsesEncoder(ChatResponse):
    """The encoder of a response in the Responses format."""

    _sequence_numbers: Iterator[int] = field(default_factory=count, init=False)

    def encode_body(self, result: ChatResult) -> bytes:
        return orjson.dumps(self._build_final_response(result))

    def encode_first_event(self) -> bytes:
        return self._encode_typed_event("response.created", response=self._build_response("in_progress"))

    def encode_final_events(self, result: ChatResult) -> Iterator[bytes]:
        response = self._build_final_response(result)
        [item] = response["output"]
        [part] = item["content"]
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        encode = self._encode_typed_event
        empty_item = item | {"status": "in_progress", "content": []}
        yield encode("response.output_item.added", output_index=0, item=empty_item)
        yield encode("response.content_part.added", **position, part=part | {"text": ""})
        for delta in split_text(part["text"]):
            yield encode("response.output_text.delta", **position, delta=delta, logprobs=[])
        yield encode("response.output_text.done", **position, text=part["text"], logprobs=[])
        yield encode("response.content_part.done", **position, part=part)
        yield encode("response.output_item.done", output_index=0, item=item)
        yield encode(f"response.{response['status']}", response=response)

    def encode_error_event(self, error: ApiError) -> bytes:
        # OpenAI's SDK raises an exception only for an event that has an `error` field.
        details = {"code": error.code, "message": error.message, "param": error.param}
        return self._encode_typed_event("error", **details, **error.to_body())

    def _build_response(self, status: str) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.request.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "tools": [],
            "tool_choice": "none",
            "parallel_tool_calls": False,
        }

    def _build_final_response(self, result: ChatResult) -> dict[str, Any]:
        text, finish_reason = self._finalize_text(result)
        status = "completed" if finish_reason == "stop" else "incomplete"
        response = self._build_response(status) | result.build_extension()
        part = {"type": "output_text", "text": text, "annotations": []}
        item = {"type": "message", "id": f"msg_{self.id}", "role": "assistant", "status": status}
        response["output"] = [item | {"content": [part]}]
        if finish_reason != "stop":
            reason = "max_output_tokens" if finish_reason == "length" else finish_reason
            response["incomplete_details"] = {"reason": reason}
        usage = result.build_usage()
        # For example, prompt_tokens becomes input_tokens.
        response["usage"] = usage and {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in usage.items()
        }
        return response

    def _encode_typed_event(self, event_type: str, /, **fields: object) -> bytes:
        event = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
        return b"event: %b\n%b" % (event_type.encode(), encode_event(event))
