"""Classifies a failed attempt by its HTTP status and message, and builds the errors that stop a run.

The classification is only a first guess, because providers reword their messages. `pool.retries` corrects
it from what happens to other requests.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import StrEnum, auto
from typing import Any

import httpx

from tts_async.config.endpoint import Endpoint
from tts_async.errors import Halted, InputError, TtsError
from tts_async.models.types import Usage


class ErrorCause(StrEnum):
    """The reason that an attempt failed. The values are stored as the `cause` of a failure."""

    # The pool waits until these pass.
    RATE_LIMITED = auto()
    OVER_QUOTA = auto()  # A rate limit on some services, and an empty account on others.
    CROWDED = auto()  # Too many concurrent requests.
    UNREACHABLE = auto()
    UNAVAILABLE = auto()
    # These are retried up to the endpoint's `retries`.
    SERVER_ERROR = auto()
    CONNECTION_LOST = auto()
    TIMEOUT = auto()
    BAD_REPLY = auto()
    UNPARSED_OUTPUT = auto()  # The server could not parse the model's output. The same seed would repeat it.
    # These fail the call.
    CONTEXT_OVERFLOW = auto()
    REFUSED = auto()
    FILTERED = auto()  # Content moderation blocked the prompt or the response.
    REPLY_TOO_LARGE = auto()
    OUTPUT_LIMIT = auto()  # A truncated response, reported as an error. It becomes an empty sample.
    TOOL_CALL = auto()  # Not retried: sampling until the model answers would bias the samples.
    # These stop the run.
    BAD_KEY = auto()
    FORBIDDEN = auto()
    UNKNOWN_MODEL = auto()
    NO_HOST = auto()
    WRONG_URL = auto()
    BAD_SETTING = auto()
    NO_CREDIT = auto()


# If a request for a server's model list or metrics fails with one of these, the whole server is down.
OUTAGE_CAUSES = (
    ErrorCause.UNREACHABLE,
    ErrorCause.UNAVAILABLE,
    ErrorCause.CONNECTION_LOST,
    ErrorCause.TIMEOUT,
)


@dataclass(eq=False)
class ProviderError(Exception):
    """One failed attempt. `message` may contain a credential until the pool has redacted it."""

    cause: ErrorCause
    message: str
    _: KW_ONLY
    maybe_billed: bool = False
    retry_after: float = 0.0
    usage: Usage | None = None  # Set if a response arrived but cannot be used.

    @property
    def signature(self) -> str:
        """The message without counts and request IDs, so that repeats of one error compare equal."""
        return re.sub(r"\S*\d\S*", "", self.message[:600])

    @property
    def mentioned_words(self) -> set[str]:
        """The words of the message, which include the names of any request fields that it rejects."""
        return set(re.findall(r"\w+", self.message))


def _compile_any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_INPUT_TOO_LARGE = _compile_any(r"(prompt|input).{0,30}too (long|large)")
_OUTPUT_LIMIT = _compile_any(r"output limit was reached")
_OVERFLOW = _compile_any(
    r"context[ _](length|size|window)",
    r"maximum (model|prompt) length",
    r"kv cache holds",
    _INPUT_TOO_LARGE.pattern,
    r"input token count.{0,30}exceeds",
)
_UNKNOWN_MODEL = _compile_any(
    r"\b(model|deployment)\b.{0,200}(not found|does not exist)",
    r"not a valid model|model not exist|(unknown|invalid|no such) model",
)
_BAD_SETTING = _compile_any(
    r"cannot be greater than max_model_len",
    r"parameter=(temperature|top_p|top_k|min_p|dimensions|reasoning_effort)\b",
    r"reasoning.effort.{0,40}not supported|not support.{0,40}reasoning.effort",
    r"does not support (thinking|matryoshka|parameters)",
    r"unexpected fields|extra_forbidden",
    r"unsupported (parameter|value)",
)
_NO_HOST = _compile_any(r"no (allowed providers|endpoints)")
_BAD_KEY = _compile_any(r"(valid|incorrect) api.key|api.key (is )?(not valid|invalid|expired)")
_NO_CREDIT = _compile_any(
    r"insufficient.(quota|balance|credit)|key limit exceeded",
    r"credit balance|available credits|budget has been exceeded",
)
_MODERATED = _compile_any(r"moderat|flagged|guardrail|content.(policy|filter|management)|blocked|refusal")
_BUSY = _compile_any(r"queue|busy|pending requests|backlog")
_UNPARSED = _compile_any(r"harmony|unexpected tokens? |failed to parse (input|output)")
_MAX_ERROR_DEPTH = 6


def _classify_error(status: int, text: str) -> ErrorCause:
    """Return the likely cause of an error with the HTTP `status` and the message `text`.

    The order of the rules matters: the first match wins.
    """
    if "in_flight_budget_exhausted" in text:
        return ErrorCause.CROWDED
    if status == 429:
        return ErrorCause.OVER_QUOTA if _NO_CREDIT.search(text) else ErrorCause.RATE_LIMITED
    if status == 402 or (status < 500 and _NO_CREDIT.search(text)):
        return ErrorCause.NO_CREDIT
    if status == 400 and _OUTPUT_LIMIT.search(text):
        return ErrorCause.OUTPUT_LIMIT
    if status == 401 or (status == 400 and _BAD_KEY.search(text)):
        return ErrorCause.BAD_KEY
    if status in (400, 403) and _MODERATED.search(text):
        return ErrorCause.FILTERED
    if status == 403:
        return ErrorCause.FORBIDDEN
    if status == 503 and _BUSY.search(text):
        return ErrorCause.RATE_LIMITED
    if status in (502, 503, 504) or status >= 520:
        return ErrorCause.CONTEXT_OVERFLOW if "context_length_exceeded" in text else ErrorCause.UNAVAILABLE
    if status < 500 and _BAD_SETTING.search(text):
        return ErrorCause.BAD_SETTING
    if _UNPARSED.search(text):
        return ErrorCause.UNPARSED_OUTPUT
    if status >= 500 or status in (408, 409):
        if _INPUT_TOO_LARGE.search(text):
            return ErrorCause.CONTEXT_OVERFLOW
        # When its shared cache is full, llama.cpp fails every running request with an overflow message.
        return ErrorCause.CROWDED if _OVERFLOW.search(text) else ErrorCause.SERVER_ERROR
    if status == 404 and _NO_HOST.search(text):
        return ErrorCause.NO_HOST
    if status == 413 or _OVERFLOW.search(text):
        return ErrorCause.CONTEXT_OVERFLOW
    if _UNKNOWN_MODEL.search(text) or (status == 404 and "model" in text.lower()):
        return ErrorCause.UNKNOWN_MODEL
    if status < 400 or status in (404, 405, 407):
        return ErrorCause.WRONG_URL
    return ErrorCause.REFUSED


def _iter_error_strings(error: Any, depth: int = 0) -> Iterator[str]:
    """Yield the strings nested in the JSON value `error`, except the request that a validator echoes."""
    if isinstance(error, str):
        yield error
    elif isinstance(error, dict | list) and depth < _MAX_ERROR_DEPTH:
        for key, value in error.items() if isinstance(error, dict) else enumerate(error):
            if key != "input":
                yield from _iter_error_strings(value, depth + 1)


def is_max_tokens_error(error: Any) -> bool:
    """Return whether a response's `error` field is OpenRouter's way of saying that it reached max_tokens."""
    return "max_tokens_exceeded" in _iter_error_strings(error)


def parse_error_response(status: int, body: Any, retry_after: str | None = None) -> ProviderError:
    """Return the error that `body`, which is parsed JSON or text, describes.

    If `status` is 200, the code inside the body is used instead. `retry_after` is the Retry-After header.
    """
    if isinstance(body, list) and len(body) == 1:  # Gemini wraps its errors in a list.
        body = body[0]
    details = (body.get("error") or body.get("detail") or body) if isinstance(body, dict) else body
    fields = details if isinstance(details, dict) else {}
    text = " ".join(_iter_error_strings(details))[:10_000]
    if status == 200:
        code = str(fields.get("code") or fields.get("http_status"))
        default_status = 400 if _OVERFLOW.search(text) else 500
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else default_status
    message = " ".join(_iter_error_strings(fields.get("message") or details))
    error = ProviderError(
        _classify_error(status, text),
        f"HTTP {status}: {message}",
        maybe_billed=status in (408, 504, 524),  # After a gateway's timeout, the model may still finish.
        retry_after=_parse_retry_after(retry_after or ""),
    )
    _apply_openrouter_fields(error, status, fields, has_retry_header=bool(retry_after))
    return error


def _apply_openrouter_fields(
    error: ProviderError, status: int, fields: dict[str, Any], *, has_retry_header: bool
) -> None:
    """Update `error` from the `metadata` and `availability` that OpenRouter adds to an error's `fields`.

    This applies to every dialect, because those fields also arrive through gateways in front of OpenRouter.
    """
    if isinstance(metadata := fields.get("metadata"), dict):
        if host_error := metadata.get("raw"):
            error.message += f" ({' '.join(_iter_error_strings(host_error))})"
        if status == 403 and metadata.get("limit_source"):  # A guardrail's or a workspace's budget is spent.
            error.cause = ErrorCause.NO_CREDIT
    if isinstance(availability := fields.get("availability"), dict):
        if not has_retry_header:
            error.retry_after = _parse_retry_after(str(availability.get("retry_after")))
        if availability.get("retryable") is True and status not in (402, 429):
            error.cause = ErrorCause.UNAVAILABLE


class OpenFileLimitError(httpx.ConnectError):
    """A connection failed because this machine or process has no free file descriptor."""


def translate_transport_error(error: httpx.RequestError | TimeoutError) -> ProviderError:
    """Return `error` as a ProviderError. Only a failure to connect is certain not to be billed."""
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        cause = ErrorCause.CROWDED if isinstance(error, OpenFileLimitError) else ErrorCause.UNREACHABLE
        return ProviderError(cause, str(error))
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        message = "The request timed out. For slow responses, raise timeout_seconds or idle_timeout_seconds."
        return ProviderError(ErrorCause.TIMEOUT, message, maybe_billed=True)
    return ProviderError(ErrorCause.CONNECTION_LOST, f"The connection was lost: {error}", maybe_billed=True)


def _parse_retry_after(header: str) -> float:
    """Return the seconds to wait for a `header` that is a number or an HTTP date, and otherwise 0."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(header)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return 0.0


_NO_HOST_FIX = (
    "To keep the bill within the budget, a request accepts only an OpenRouter host that supports all its "
    "settings, is in the model's hosts, and charges at most usd_per_million. Raise usd_per_million, lower "
    "max_tokens or change hosts. To accept hosts that ignore a setting, set "
    "extra_body = { provider = { require_parameters = false } }."
)


class AuthenticationError(InputError):
    """The API key is missing, or the server rejected it."""


def build_fatal_error(
    endpoint_name: str, endpoint: Endpoint, url: str, model_name: str, error: ProviderError
) -> TtsError:
    """Return the exception that stops a run because of `error`, with a message that explains the fix."""
    section = f"endpoints.{endpoint_name}"
    key_fix = f"Check the key in {endpoint.api_key_env}"
    if not endpoint.api_key_env:
        key_fix = f"Set {section}.api_key_env to the name of the environment variable that contains the key"
    problem, fix = {
        ErrorCause.BAD_KEY: ("requires a valid API key", f"{key_fix}."),
        ErrorCause.FORBIDDEN: (
            "denies access",
            f"{key_fix}, and make sure that the key may use this model from your location.",
        ),
        ErrorCause.UNKNOWN_MODEL: (
            f"has no model {model_name}",
            f"Set the model's name to one that {url}/models lists.",
        ),
        ErrorCause.NO_HOST: (f"has no host for {model_name}", _NO_HOST_FIX),
        ErrorCause.WRONG_URL: ("does not offer this API", f"Check {section}.urls. Most URLs end in /v1."),
        ErrorCause.BAD_SETTING: (
            f"rejects a setting of {model_name}",
            "Change that setting under [models], or leave it out with omit = [...].",
        ),
        ErrorCause.REFUSED: (
            f"refuses every request to {model_name}",
            "Fix what the server's message names: the key, the account, or a setting under [models]. "
            "Then run this command again.",
        ),
        ErrorCause.BAD_REPLY: (
            f"returns only empty or unusable responses from {model_name}",
            "Check that server and any gateway in front of it, then run this command again.",
        ),
        ErrorCause.TOOL_CALL: (
            f"returns only tool calls from {model_name}",
            "Change that setting, then run this command again.",
        ),
        ErrorCause.NO_CREDIT: (
            "reports insufficient credit",
            "Add credit or raise the key's limit, then run this command again.",
        ),
        ErrorCause.UNREACHABLE: (
            "cannot be reached",
            f"Start the server, or correct {section}.urls. If you use a proxy or a private certificate, "
            "check HTTPS_PROXY, NO_PROXY and SSL_CERT_FILE.",
        ),
    }[error.cause]
    exception_types: dict[ErrorCause, type[TtsError]] = {
        ErrorCause.BAD_KEY: AuthenticationError,
        ErrorCause.NO_CREDIT: Halted,
        ErrorCause.BAD_REPLY: Halted,
    }
    exception_type = exception_types.get(error.cause, InputError)
    return exception_type(f"{section}: {url} {problem} ({error.message}).\n{fix}")


def build_outage_error(endpoint_name: str, endpoint: Endpoint, model_name: str, reason: str) -> Halted:
    section = f"endpoints.{endpoint_name}"
    return Halted(
        f"{section} has not served {model_name} for over {endpoint.outage_seconds:g} seconds ({reason}).\n"
        f"Run this command again when the server is back, or raise {section}.outage_seconds to wait longer."
    )
