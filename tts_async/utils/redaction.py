"""Detection and redaction of credentials in job settings, so that they reach no file or message."""

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from tts_async.utils.hashing import stable_hash

REDACTED = "[key]"
# Shorter values, such as EMPTY, are placeholders. Redacting them would also redact ordinary words.
_MIN_SECRET_LENGTH = 6
# Setting names that suggest a credential. Tokenizer settings, such as `eos_token`, are excluded.
_SECRET_NAME = re.compile(
    r"secret|passw|credential|authoriz|cookie|api.?key|(?:^|[_-])(?:key|auth|pwd)$"
    r"|^(?!(?:.*[_-])?(?:[be]os|pad|stop|start|end|think\w*)[_-])(?:.*[_-]|access|auth|api)?token$",
    re.IGNORECASE,
)
# Names that ordinary settings also use, such as `score_key` and `wait_token`. For these, the value decides.
_AMBIGUOUS_NAME = re.compile(
    r"(?!.*(?:secret|passw|credential|auth|api|access|bearer))(?:(?:.*[_-])?key|.*[_-]token)", re.IGNORECASE
)
_GENERATED_TOKEN = re.compile(r"(?=\S*\d)\S{12,}")  # At least 12 non-space characters, with a digit.
_PLACEHOLDER = re.compile(r"\[key(?: \w{8})?\]")
# An API key with a provider's known prefix, such as `sk-` or `hf_`.
_PROVIDER_KEY = re.compile(
    r"(?<![\w-])(?:sk|pk|rk|hf|gsk|ghp|xai|fw|nvapi|pplx)[_-](?=[\w-]{0,99}[\dA-Z])[\w-]{12,}+"
)
# A long alphanumeric string may be an API key, or a model revision that affects sampling.
_OPAQUE_TOKEN = re.compile(r"(?<![\w-])(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z\d]{32,}+", re.ASCII)
# A URL path segment that is too short, or too much like words, to be a token.
_PLAIN_PATH_SEGMENT = re.compile(r".{0,11}|[a-z-]{12,19}")


def find_secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield the strings in the JSON-like `value` whose key or content looks like a credential.

    `name` is the key under which `value` is stored.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            # Everything below a secret name is secret, whatever its own key is.
            yield from find_secrets(item, name if _SECRET_NAME.search(name) else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, name)
    elif isinstance(value, str) and len(value) >= _MIN_SECRET_LENGTH:
        if _SECRET_NAME.search(name):
            yield value
        else:
            yield from _PROVIDER_KEY.findall(value) + _OPAQUE_TOKEN.findall(value)


def find_url_secrets(url: str) -> list[str]:
    """Return the long path segments of `url`, since gateways accept a token as an unnamed segment."""
    return [
        segment for segment in urlsplit(url).path.split("/") if not _PLAIN_PATH_SEGMENT.fullmatch(segment)
    ]


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """Return `text` with each of `secrets` replaced by a placeholder."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def redact_settings(value: Any, name: str = "") -> Any:
    """Return a copy of the JSON-like `value`, stored under key `name`, with placeholders for credentials.

    If it is uncertain whether a string is a credential, its placeholder includes a short hash, so that a
    change to the string is still detected.
    """
    if isinstance(value, dict):
        has_secret_name = _SECRET_NAME.search(name)
        return {
            key: redact_settings(item, name if has_secret_name else str(key)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_settings(item, name) for item in value]
    if not isinstance(value, str) or len(value) < _MIN_SECRET_LENGTH:
        return value
    if not _SECRET_NAME.search(name):  # Only the parts that look like credentials are replaced.
        without_keys = _PROVIDER_KEY.sub(REDACTED, value)
        return _OPAQUE_TOKEN.sub(lambda match: _format_digest(match[0]), without_keys)
    if _PLACEHOLDER.fullmatch(value):
        return value
    looks_generated = _GENERATED_TOKEN.fullmatch(value) or _PROVIDER_KEY.search(value)
    is_uncertain = _AMBIGUOUS_NAME.fullmatch(name) and not looks_generated
    return _format_digest(value) if is_uncertain else REDACTED


def _format_digest(text: str) -> str:
    return f"[key {stable_hash(text) % 16**8:08x}]"


def is_redacted(value: Any) -> bool:
    """Return whether `value` contains a credential placeholder, as settings read from a manifest do."""
    return bool(_PLACEHOLDER.search(str(value)))


def redact_url(url: str) -> str:
    return redact_text(url, find_url_secrets(url))
