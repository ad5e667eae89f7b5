"""OpenRouter, which routes each request to one of a model's hosts."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from tts_async.config.endpoint import Model
from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.providers.base import (
    Adaptations,
    Dialect,
    ModelInfo,
    Server,
    compute_total_cost,
    list_sampling_settings,
)
from tts_async.models.responses import as_amount, as_count, as_dict
from tts_async.models.types import Usage


class OpenRouter(Dialect):
    """A dialect that restricts each request's hosts and price, and forbids silent changes to the request."""

    name, domains = "openrouter", ("openrouter.ai",)
    # An abandoned stream is stopped, but an abandoned non-streaming request is billed in full.
    streams_by_default = True
    # Sending one of these would exclude the hosts that do not support it.
    server_controlled_settings = ("top_k", "min_p", "repetition_penalty")
    lists_every_model = supports_hosts = supports_cost_lookup = True
    reasoning_field = "reasoning"

    def build_chat_body(
        self, model: Model, seed: int, adaptations: Adaptations, stream: bool
    ) -> dict[str, Any]:
        body = super().build_chat_body(model, seed, adaptations, stream)
        # By default, OpenRouter removes the middle of a long prompt and drops settings that a host lacks.
        if "plugins" not in model.omit:
            body.setdefault("plugins", [{"id": "context-compression", "enabled": False}])
        return body | {"provider": {"require_parameters": True} | _build_routing(model)}

    def _get_thinking_cap(self, model: Model, info: ModelInfo) -> int | None:
        # An effort is converted to a cap that is a fraction of max_tokens.
        explicit_cap = as_count(as_dict(model.extra_body.get("reasoning")).get("max_tokens"))
        return (explicit_cap or model.max_tokens) if info.has_thinking_cap else None

    def build_thinking_cap(self, model: Model, info: ModelInfo | None) -> dict[str, Any]:
        if not (info and info.has_thinking_cap and self._has_separate_thinking(model, info)):
            return {}
        reasoning = as_dict(model.extra_body.get("reasoning"))
        if model.reasoning_effort or "effort" in reasoning or reasoning.get("enabled") is False:
            return {}  # The job's own setting already limits the thinking.
        return {"reasoning": reasoning | {"max_tokens": self._get_thinking_cap(model, info)}}

    def find_ignored_settings(self, model: Model, info: ModelInfo | None) -> Iterator[str]:
        yield from super().find_ignored_settings(model, info)
        if not (info and info.parameters):
            return
        for name in list_sampling_settings(model):
            if name.removeprefix("extra_body.") not in info.parameters:
                yield f"{name} is not supported by any host of {model.name}. Remove it."
        if (effort := model.reasoning_effort) in (None, "none"):
            return
        if info.efforts and effort not in info.efforts:
            yield f"reasoning_effort is not a level of {model.name}. Use one of: {', '.join(info.efforts)}."
        elif not (info.efforts or info.has_thinking_cap or "reasoning_effort" in info.parameters):
            yield f"reasoning_effort has no levels for {model.name}. Remove it."

    def build_embeddings_body(self, model: Model, adaptations: Adaptations) -> dict[str, Any]:
        return super().build_embeddings_body(model, adaptations) | {"provider": _build_routing(model)}

    def parse_error(self, status: int, body: Any, retry_after: str | None = None) -> ProviderError:
        error = super().parse_error(status, body, retry_after)
        # The quota is a host's, not the user's: an empty account is always HTTP 402.
        if error.cause is ErrorCause.OVER_QUOTA:
            error.cause = ErrorCause.RATE_LIMITED
        return error

    def _may_bill_error(self, usage: Usage, has_output: bool) -> bool:
        return bool(usage.billed_usd)

    async def list_models(self, server: Server) -> dict[str, ModelInfo]:
        listing = await super().list_models(server)
        with suppress(ProviderError):
            listing |= self._parse_listing(await server.fetch_page("/embeddings/models"))
        return listing

    def _list_name_variants(self, name: str) -> tuple[str, ...]:
        return name, name.partition(":")[0]  # A suffix such as :nitro selects among one model's hosts.

    async def check_health(self, server: Server) -> None:
        await server.fetch_page("/key")

    async def check_account(self, server: Server) -> None:
        # The model list is public, so only this request shows whether the key is valid.
        data = as_dict(as_dict(await server.fetch_page("/key")).get("data"))
        for remaining in (
            data.get("limit_remaining"),
            as_dict(data.get("effective_budget")).get("remaining_usd"),
        ):
            if isinstance(remaining, int | float) and remaining <= 0:
                raise ProviderError(ErrorCause.NO_CREDIT, "the key has reached its spending limit")

    async def fetch_cost(self, server: Server, response_id: str) -> float | None:
        body = await server.fetch_page(f"/generation?id={quote(response_id, safe='')}")
        data = as_dict(as_dict(body).get("data"))
        if (cost := as_amount(data.get("total_cost"))) is None:
            return None
        return compute_total_cost(cost, as_amount(data.get("upstream_inference_cost")), data.get("is_byok"))


def _build_routing(model: Model) -> dict[str, Any]:
    """Return the request's `provider` field, with the allowed hosts and maximum price of `model`."""
    routing = dict(model.extra_body.get("provider", {}))
    if model.hosts:
        routing |= {"order": model.hosts, "only": model.hosts, "allow_fallbacks": False}
    if price := model.usd_per_million:
        routing["max_price"] = {
            "prompt": price.input * model.price_margin,
            "completion": price.output * model.price_margin,
        }
    return routing
