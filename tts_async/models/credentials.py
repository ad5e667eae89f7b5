"""Reads an endpoint's API key, and redacts credentials from everything that a server returns."""

import os
import re
from collections.abc import Iterable
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import orjson

from tts_async.config.endpoint import Endpoint
from tts_async.errors import InputError
from tts_async.messages import ToolCall
from tts_async.models.types import Completion
from tts_async.utils.redaction import REDACTED, find_secrets, find_url_secrets, redact_text

_MAX_MESSAGE_LENGTH = 600


def read_api_key(endpoint_name: str, endpoint: Endpoint) -> str | None:
    """Return the value of the variable `endpoint.api_key_env`, or None if the endpoint needs no key."""
    if endpoint.api_key_env is None:
        return None
    key = os.environ.get(endpoint.api_key_env, "").strip()
    setting = f"endpoints.{endpoint_name}.api_key_env names {endpoint.api_key_env}"
    if not key:
        raise InputError(f"{setting}, which is not set.\nRun: export {endpoint.api_key_env}=<your key>")
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{setting}, which contains a line break or another invalid character.\nCopy the key again."
        )
    return key


class Redactor:
    """A filter for an endpoint's credentials: its key, and those in its URLs and its models' `extra_body`."""

    def __init__(self, key: str | None, urls: Iterable[str]) -> None:
        self._secrets: set[str] = set()
        self._distinctive_secrets: set[str] = set()  # Those that a model would not write by chance.
        self._seen_bodies: set[bytes] = set()
        # Cached, because the same few model and host names arrive with every response.
        self.redact_name = lru_cache(64)(self.redact_message)
        self._add_secrets([key] if key else [])
        self._add_secrets(secret for url in urls for secret in find_url_secrets(url))

    def add_extra_body(self, extra_body: dict[str, Any]) -> None:
        """Redact the credentials in `extra_body` from now on."""
        if extra_body and (serialized := orjson.dumps(extra_body)) not in self._seen_bodies:
            self._seen_bodies.add(serialized)
            self._add_secrets(find_secrets(extra_body))
            self.redact_name.cache_clear()

    def _add_secrets(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            self._secrets.add(secret)
            # A word such as EMPTY, or a short number, may occur in a response by chance.
            if len(secret) >= (16 if secret.isalpha() or secret.isdigit() else 8):
                self._distinctive_secrets.add(secret)

    def redact_completion(self, result: Completion) -> None:
        """Remove credentials from every field of `result` that the server wrote."""
        result.text = self._redact_output(result.text)
        result.thinking = self._redact_output(result.thinking)
        result.finish_reason = self.redact_name(result.finish_reason)
        if result.served_model:
            result.served_model = self.redact_name(result.served_model)
        if result.tool_calls:
            result.tool_calls = tuple(
                ToolCall(*map(self._redact_output, astuple(call))) for call in result.tool_calls
            )
        if result.reasoning_details:
            result.reasoning_details = self._redact_output(result.reasoning_details)

    def _redact_output(self, text: str) -> str:
        """Return the generated `text` without credentials, except those that could be there by chance."""
        return redact_text(text, self._distinctive_secrets) if self._distinctive_secrets else text

    def redact_message(self, message: str) -> str:
        """Return a server's `message` as one short printable line, without credentials or proxy passwords."""
        message = redact_text(message, self._secrets)
        for secret in self._secrets:
            if len(secret) >= 24 and secret[:16] in message:  # Some servers quote only the start of a key.
                message = re.sub(re.escape(secret[:16]) + r"[\w-]*", REDACTED, message)
        if "://" in message:
            message = re.sub(r"://[^/@\s]{1,200}@", "://", message)
        message = message[:_MAX_MESSAGE_LENGTH]
        if not message.isprintable():
            message = "".join(character if character.isprintable() else " " for character in message)
        return " ".join(message.split())
