"""What a provider can charge for a request beyond `max_tokens` at the model's standard price."""

import re
from typing import NamedTuple

from tts_async.config.endpoint import Model
from tts_async.models.responses import as_dict

# The bound on thinking that no request field limits, if neither the server nor the job states the context.
DEFAULT_CONTEXT_TOKENS = 262_144
# Multiples of the standard price, by `service_tier`. Priority prices vary by model: these are the highest.
TIER_SURCHARGES = {"priority": 2.5, "fast": 2.5, "ultrafast": 6.0}
TIER_FACTORS_WITH_FLEX = TIER_SURCHARGES | {"flex": 0.5}


class LongPromptSurcharge(NamedTuple):
    """The multiples of a model's prices for a request with more than `threshold_tokens` of input."""

    threshold_tokens: int = 0
    input_factor: float = 1.0
    output_factor: float = 1.0

    def get_factors(self, input_tokens: int) -> tuple[float, float]:
        """Return the multiples of the input and output prices for a prompt of `input_tokens`."""
        return (self.input_factor, self.output_factor) if input_tokens > self.threshold_tokens else (1.0, 1.0)


NO_SURCHARGE = LongPromptSurcharge()
OPENAI_SURCHARGE = LongPromptSurcharge(272_000, 2.0, 1.5)
_SURCHARGES_BY_MODEL = (
    (re.compile(r"gpt-(5\.[4-9]|[6-9])"), OPENAI_SURCHARGE),
    (re.compile(r"gemini-.*pro"), LongPromptSurcharge(200_000, 2.0, 1.5)),
    (re.compile(r"grok"), LongPromptSurcharge(200_000, 2.0, 2.0)),
    (re.compile(r"claude-haiku-[5-9]"), LongPromptSurcharge(100_000, 5.0, 5.0)),
)


class CostBound(NamedTuple):
    """The most that one request can be billed for."""

    output_tokens: int  # Including thinking.
    is_assumed: bool = False  # The server is unlisted, so it may exceed `output_tokens`.
    input_factor: float = 1.0  # The multiple of the input price if the whole prompt is written to a cache.
    tier_factor: float = 1.0  # The multiple of both prices in the requested service tier.
    surcharge: LongPromptSurcharge = NO_SURCHARGE

    def compute_usd(self, model: Model, input_tokens: int) -> float:
        """Return the maximum cost of a request to `model` with `input_tokens`, or 0 if it has no price."""
        if not (price := model.usd_per_million):
            return 0.0
        input_factor, output_factor = self.surcharge.get_factors(input_tokens)
        usd = price.compute_cost(
            input_tokens * self.input_factor * input_factor, self.output_tokens * output_factor
        )
        return usd * self.tier_factor * model.price_margin


def find_surcharge(model_name: str) -> LongPromptSurcharge:
    """Return the surcharge that the maker of `model_name` applies to long prompts."""
    matches = (surcharge for pattern, surcharge in _SURCHARGES_BY_MODEL if pattern.search(model_name))
    return next(matches, NO_SURCHARGE)


def get_cache_write_factor(model: Model) -> float:
    """Return the multiple of the input price that `model` costs for a token written to the prompt cache."""
    return 2.5 if as_dict(model.extra_body.get("prompt_cache_options")).get("ttl") == "12h" else 1.25
