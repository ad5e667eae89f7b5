"""The requests that a pool accepts, and the results and exceptions that it returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tts_async.config.endpoint import Model
from tts_async.messages import Message, ToolCall

type EventCallback = Callable[[str, dict[str, Any]], None]


class QueuedRequest(Protocol):
    """A request as a pool sees it: its scheduling attributes, and callbacks for each attempt to send it."""

    model: Model
    priority: int  # Lower values are sent first.
    affinity: int  # Requests with the same value prefer the same replica.
    group: Hashable  # Requests with the same value are likely to fail together. See `failure_groups`.

    async def start_attempt(self) -> None:
        """Prepare for an attempt that has a slot and is about to be sent. May wait for budget, or raise."""

    def finish_attempt(self, outcome: FailedAttempt) -> None:
        """End a started attempt that failed or was cancelled. A successful one ends by returning a result."""


class QueuedChatRequest(QueuedRequest, Protocol):
    seed: int
    tools: Sequence[Mapping[str, Any]]  # OpenAI tool definitions. Without any, a tool call is a failure.

    def render_messages(self) -> Sequence[Message]:
        """Return the prompt. It is rendered only once a slot is free, so waiting requests hold no text."""

    def record_response_id(self, response_id: str) -> None:
        """Record the provider's ID of the current attempt, which `Pool.fetch_cost` accepts.

        This is called during the response, so that the ID can be stored before the process is killed.
        """


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """The billing information of an attempt that returned no result."""

    maybe_billed: bool  # False only if the request was certainly not sent, or the server rejected it.
    usage: Usage | None = None  # Set if a billable response arrived but could not be used.


@dataclass(slots=True, kw_only=True)
class Usage:
    """The tokens, money and time that a call used. A count is None if it is missing or impossible."""

    input_tokens: int | None = None
    output_tokens: int | None = None  # Includes reasoning tokens, and may exceed `max_tokens`.
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    billed_usd: float | None = None
    host: str = ""
    latency: float = 0.0  # The duration of the successful attempt, in seconds.
    attempts: int = 1


@dataclass(slots=True, kw_only=True)
class Completion(Usage):
    """The result of a chat request."""

    text: str  # Excludes the thinking. Empty if the response was truncated during thinking.
    thinking: str = ""
    finish_reason: str = "stop"
    tool_calls: tuple[ToolCall, ...] = ()  # If there are any, `finish_reason` is "tool_calls".
    reasoning_details: str | None = None  # As in `Message`. Set only together with `tool_calls`.
    served_model: str | None = None  # The model that produced the response, according to the server.
    logprobs: list[float] | None = None  # One per sampled token, if the model has `logprobs = true`.
    adaptations: tuple[str, ...] = ()  # Changes that the request needed for this server.
    unset_settings: tuple[str, ...] = ()  # Sampling settings that were left at the server's defaults.
    resampled: bool = False  # The seed was replaced because the request kept failing with the original one.


@dataclass(slots=True, kw_only=True)
class Embeddings(Usage):
    """The result of an embedding request: one vector per input text."""

    vectors: list[list[float]]


class CallFailed(Exception):
    """One call failed, but others may succeed. It is tried again when the run is resumed."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause  # A stable identifier, such as "context_overflow" or "timeout".


class RequestAborted(Exception):
    """The pool was stopped while the request waited for a slot or for a retry."""
