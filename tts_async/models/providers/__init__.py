"""Dialects, which describe how each provider's API differs from OpenAI's.

To add a provider, subclass `Dialect` in `hosted` or `self_hosted`, override what differs, and add an instance
to `DIALECTS`.
"""

from collections.abc import Iterable
from urllib.parse import urlsplit

from tts_async.config.endpoint import Endpoint
from tts_async.errors import InputError
from tts_async.models.providers import hosted, self_hosted
from tts_async.models.providers.base import Dialect
from tts_async.models.providers.openrouter import OpenRouter

GENERIC_DIALECT = Dialect()
DIALECTS = (
    GENERIC_DIALECT,
    OpenRouter(),
    hosted.OpenAI(),
    hosted.Azure(),
    hosted.Gemini(),
    hosted.Anthropic(),
    hosted.Mistral(),
    hosted.DeepSeek(),
    hosted.XAI(),
    hosted.Together(),
    hosted.Fireworks(),
    self_hosted.VLLM(),
    self_hosted.SGLang(),
    self_hosted.LlamaCpp(),
    self_hosted.Ollama(),
)


def select_dialect(endpoint_name: str, endpoint: Endpoint, url: str) -> Dialect:
    """Return the dialect that `endpoint` names, else the one for the host of `url`, else the generic one."""
    if endpoint.dialect is None:
        host = f".{urlsplit(url).hostname}"
        for dialect in DIALECTS:
            if any(host.endswith(f".{domain}") for domain in dialect.domains):
                return dialect
        return GENERIC_DIALECT
    dialects = {dialect.name: dialect for dialect in DIALECTS}
    if endpoint.dialect not in dialects:
        raise InputError(
            f"endpoints.{endpoint_name}.dialect is not a known dialect.\nUse one of: {', '.join(dialects)}."
        )
    return dialects[endpoint.dialect]


def detect_dialect(model_owners: Iterable[str]) -> Dialect:
    """Return the dialect of a self-hosted server, given the `owned_by` values in its model list."""
    owners = set(model_owners)
    return next((dialect for dialect in DIALECTS if dialect.model_owner in owners), GENERIC_DIALECT)
