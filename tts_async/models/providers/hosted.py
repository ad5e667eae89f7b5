"""The OpenAI-compatible APIs of hosted services. Each is detected from the domain of its URL."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tts_async.config.endpoint import Model
from tts_async.models.providers.base import (
    MAX_COMPLETION_TOKENS,
    Adaptations,
    Dialect,
    ModelInfo,
    Server,
    list_sampling_settings,
)
from tts_async.models.providers.billing import OPENAI_SURCHARGE, TIER_FACTORS_WITH_FLEX, LongPromptSurcharge
from tts_async.models.responses import as_amount, as_dict

_TICKS_PER_USD = 1e10


class OpenAI(Dialect):
    name, domains = "openai.com", ("api.openai.com",)
    required_adaptations = (MAX_COMPLETION_TOKENS,)  # Its reasoning models reject max_tokens.
    truncates_embedding_inputs = False
    tier_factors = TIER_FACTORS_WITH_FLEX


class Azure(Dialect):
    """Azure OpenAI. Older API versions reject max_completion_tokens, so it is sent only on demand."""

    name, domains = "azure", ("openai.azure.com", "services.ai.azure.com", "cognitiveservices.azure.com")
    tier_factors = TIER_FACTORS_WITH_FLEX

    def build_auth_headers(self, key: str) -> dict[str, str]:
        # Routes with an api-version accept a bearer token only from Entra ID, whose tokens are JWTs.
        return super().build_auth_headers(key) if key.count(".") == 2 else {"api-key": key}

    def _get_surcharge(self, model: Model) -> LongPromptSurcharge:
        return OPENAI_SURCHARGE  # A deployment's name need not identify its model.


class Gemini(Dialect):
    name, domains = "gemini", ("generativelanguage.googleapis.com",)
    required_adaptations = ("no seed",)
    server_controlled_settings = ("top_k",)
    tier_factors: ClassVar[Mapping[str, float]] = {"flex": 0.5, "priority": 1.8}

    def _list_name_variants(self, name: str) -> tuple[str, ...]:
        return name, f"models/{name}"


class Anthropic(Dialect):
    name, domains = "anthropic", ("api.anthropic.com",)
    # It ignores the seed, and rejects top_p together with a temperature.
    required_adaptations = ("no seed", "no top_p")

    def build_auth_headers(self, key: str) -> dict[str, str]:
        # The model list belongs to the native API, which needs the additional headers.
        return super().build_auth_headers(key) | {"x-api-key": key, "anthropic-version": "2023-06-01"}

    async def list_models(self, server: Server) -> dict[str, ModelInfo]:
        return self._parse_listing(await server.fetch_page("/models?limit=1000"))  # The default is 20.

    def find_ignored_settings(self, model: Model, info: ModelInfo | None) -> Iterator[str]:
        if model.temperature > 1:
            yield "temperature is above 1, but Anthropic would sample at 1. Set it to 1 or less."
        if model.reasoning_effort:
            yield "reasoning_effort is ignored by Anthropic. Set `thinking` in extra_body."


class Mistral(Dialect):
    """Mistral's API, which rejects every unknown field."""

    name, domains = "mistral", ("mistral.ai",)
    required_adaptations = ("random_seed", "no stream_options")

    def _finalize_body(self, body: dict[str, Any], model: Model, adaptations: Adaptations) -> dict[str, Any]:
        field_names = {"seed": "random_seed", "dimensions": "output_dimension"}
        body = super()._finalize_body(body, model, adaptations)
        return {field_names.get(field, field): value for field, value in body.items()}


class DeepSeek(Dialect):
    name, domains = "deepseek", ("api.deepseek.com",)

    def encode_reasoning(self, message: dict[str, Any]) -> None:
        message["reasoning_content"] = message.pop("reasoning", "")  # Required, even if it is empty.

    def find_ignored_settings(self, model: Model, info: ModelInfo | None) -> Iterator[str]:
        default_mode = "disabled" if model.name == "deepseek-chat" else "enabled"
        mode = as_dict(model.extra_body.get("thinking")).get("type", default_mode)
        if mode != "disabled" and model.reasoning_effort != "none":
            for name in list_sampling_settings(model):
                yield (
                    f"{name} is ignored by DeepSeek while the model thinks. Remove it, or disable thinking "
                    'with extra_body = { thinking = { type = "disabled" } }.'
                )
        if model.reasoning_effort not in (None, "none", "low", "high", "max"):
            yield "reasoning_effort is mapped to another level by DeepSeek. Use low, high or max."


class XAI(Dialect):
    name, domains = "xai", ("api.x.ai",)

    def _has_separate_thinking(self, model: Model, info: ModelInfo) -> bool:
        return model.reasoning_effort != "none" and "non-reasoning" not in model.name

    def _counts_reasoning_separately(self, reasoning_tokens: int, completion_tokens: int) -> bool:
        return True

    def _parse_cost(self, usage: dict[str, Any]) -> float | None:
        return (as_amount(usage.get("cost_in_usd_ticks")) or 0) / _TICKS_PER_USD or None


class Together(Dialect):
    name, domains = "together", ("together.xyz", "together.ai")
    neutral_settings: ClassVar[Mapping[str, float]] = {"min_p": 0.0, "repetition_penalty": 1.0}
    server_controlled_settings = ("top_k",)  # Its API reference gives no value that disables top_k.

    def build_chat_body(
        self, model: Model, seed: int, adaptations: Adaptations, stream: bool
    ) -> dict[str, Any]:
        body = super().build_chat_body(model, seed, adaptations, stream)
        return body | ({"logprobs": 1} if model.logprobs else {})


class Fireworks(Dialect):
    name, domains = "fireworks", ("fireworks.ai",)
    reasoning_field = "reasoning_content"
    neutral_settings: ClassVar[Mapping[str, float]] = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    streams_by_default = True  # Required if max_tokens is above 4,096.
    tier_factors: ClassVar[Mapping[str, float]] = {"priority": 1.5}
