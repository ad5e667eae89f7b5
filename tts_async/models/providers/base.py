"""The OpenAI API as most servers implement it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tts_async.config.endpoint import Model, Price
from tts_async.messages import (
    FILTERED_REASON,
    INTERRUPTED_REASON,
    TOOL_CALL_REASON,
    normalize_finish_reason,
    split_thinking,
)
from tts_async.models.errors import ErrorCause, ProviderError, is_max_tokens_error, parse_error_response
from tts_async.models.providers.billing import (
    DEFAULT_CONTEXT_TOKENS,
    TIER_SURCHARGES,
    CostBound,
    LongPromptSurcharge,
    find_surcharge,
    get_cache_write_factor,
)
from tts_async.models.responses import (
    RawResponse,
    as_amount,
    as_count,
    as_dict,
    as_list,
    as_text,
    repair_surrogates,
)
from tts_async.models.types import Completion, Embeddings, Usage

# An adaptation is a change to a request that does not affect the distribution of samples. It is one of these
# three, or "no FIELD", which omits that field. The strings are stored with each call.
MAX_COMPLETION_TOKENS = "max_completion_tokens"
ENABLE_STREAM = "stream"
DISABLE_STREAM = "no stream"
type Adaptations = tuple[str, ...]

_ADAPTABLE_CAUSES = (ErrorCause.REFUSED, ErrorCause.BAD_SETTING, ErrorCause.NO_HOST)
# Models whose makers do not limit thinking by max_tokens. Other services also route requests to those makers.
_UNLIMITED_THINKING_MODELS = re.compile(r"grok|qwen|qwq", re.IGNORECASE)
# Gemini 3.5 Flash-Lite, 3.6 and later accept sampling settings and ignore them, through any service.
_FIXED_SAMPLING_MODELS = re.compile(r"gemini-(3\.5-flash-lite|3\.[6-9]|[4-9])")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_MAX_CHARACTERS_PER_TOKEN = 128  # A token count that implies longer tokens is discarded as wrong.
_TOOL_CALL_MESSAGE = (
    "The model called a tool instead of answering, but the call offered none. "
    'Remove tools and functions from extra_body. To run tools, set tools = ["python"] or use turn.using.'
)


class Server(Protocol):
    """The access to a server that a dialect needs for requests that are not billed."""

    async def fetch_page(self, path: str, *, from_root: bool = False) -> Any:
        """GET `path` and return the parsed body. Raise ProviderError unless the status is 200.

        `path` is relative to the base URL or, with `from_root`, to that URL without its final /v1.
        """

    async def post_page(self, path: str, body: object, *, from_root: bool = False) -> Any:
        """POST `body` as JSON to `path`. Otherwise the same as `fetch_page`."""


@dataclass(frozen=True)
class ModelInfo:
    """One entry of a server's model list."""

    context_length: int | None = None
    max_output_tokens: int | None = None
    usd_per_million: Price | None = None
    owner: str = ""
    aliases: tuple[str, ...] = ()
    root: str = ""  # The weights that the name refers to, if the server reports them.
    parameters: tuple[str, ...] = ()  # The supported request fields. Empty if they are not listed.
    efforts: tuple[str, ...] = ()  # The distinct values of `reasoning_effort`. Empty if they are not listed.
    has_thinking_cap: bool = False  # Whether the model accepts a token limit for its thinking.
    surcharge: LongPromptSurcharge | None = None  # An upper bound on all the listed ones.


class Dialect:
    """A stateless description of a server's API: its requests, responses, usage fields and errors.

    This class handles any OpenAI-compatible server, such as LiteLLM. A subclass overrides what differs for
    one provider. It need not list the fields that the provider rejects: `suggest_adaptations` finds those.
    """

    name = "openai"  # The value of an endpoint's `dialect` key.
    domains: tuple[str, ...] = ()  # The domains of a hosted service.
    model_owner: str | None = None  # The `owned_by` value in a self-hosted server's model list.
    required_adaptations: Adaptations = ()
    # The values that disable the server's default sampling settings.
    neutral_settings: ClassVar[Mapping[str, float]] = {}
    server_controlled_settings: tuple[str, ...] = ()  # Sampling settings that cannot be disabled safely.
    streams_by_default = False
    lists_every_model = False  # Other servers load models on demand, or ignore the model name.
    supports_hosts = False  # Whether a model's `hosts` key applies.
    supports_cost_lookup = False  # Whether `fetch_cost` is implemented.
    supports_prefill = False  # Whether `render_chat` is implemented.
    reasoning_field: str | None = None  # The field that returns the thinking before a tool call.
    # Whether the server may truncate a long input without returning an error.
    truncates_prompts = False
    truncates_embedding_inputs = True
    tier_factors: ClassVar[Mapping[str, float]] = TIER_SURCHARGES  # Multiples of a price, by service tier.

    @property
    def is_hosted(self) -> bool:
        """Whether this is a known commercial service, and not a server that the user may run."""
        return bool(self.domains)

    def get_cost_bound(self, model: Model, info: ModelInfo | None) -> CostBound:
        """Return the worst case of a request to `model`, whose entry in the model list is `info`."""
        info = info or ModelInfo()
        output_tokens = model.max_tokens or 0
        if output_tokens and self._has_separate_thinking(model, info):
            context_length = info.context_length or model.context_length or DEFAULT_CONTEXT_TOKENS
            cap = self._get_thinking_cap(model, info)
            output_tokens = output_tokens + cap if cap else max(output_tokens, context_length)
        # A request for a cheaper tier may be served, and billed, in the standard one.
        tier_factor = max(1.0, self.tier_factors.get(as_text(model.extra_body.get("service_tier")), 1.0))
        may_write_cache = self.is_hosted and model.max_tokens  # An embedding model has no max_tokens.
        return CostBound(
            output_tokens,
            is_assumed=type(self) is Dialect,
            input_factor=get_cache_write_factor(model) if may_write_cache else 1.0,
            tier_factor=tier_factor,
            surcharge=info.surcharge or self._get_surcharge(model),
        )

    def _get_surcharge(self, model: Model) -> LongPromptSurcharge:
        return find_surcharge(model.name)

    def _has_separate_thinking(self, model: Model, info: ModelInfo) -> bool:
        """Return whether `model` is known to think without counting that towards `max_tokens`."""
        lacks_reasoning = info.parameters and "reasoning" not in info.parameters
        if lacks_reasoning or model.reasoning_effort == "none":
            return False
        return self.is_hosted and bool(_UNLIMITED_THINKING_MODELS.search(model.name))

    def _get_thinking_cap(self, model: Model, info: ModelInfo) -> int | None:
        """Return the token limit that requests set on the thinking of `model`, or None if there is none."""
        return None

    def find_ignored_settings(self, model: Model, info: ModelInfo | None) -> Iterator[str]:
        """Yield a message for each setting of `model` that the provider would silently ignore or replace.

        `info` is the model's entry in the model list. Each message starts with the setting's name.
        """
        if _FIXED_SAMPLING_MODELS.search(model.name):
            for name in list_sampling_settings(model):
                yield f"{name} is ignored by {model.name}. Remove it."

    # Requests

    def build_auth_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    def build_chat_body(
        self, model: Model, seed: int, adaptations: Adaptations, stream: bool
    ) -> dict[str, Any]:
        """Return the body of a chat request, without its `messages`."""
        body: dict[str, Any] = {
            "model": model.name,
            # "max_tokens" is the default because Ollama ignores the newer name and would have no limit.
            MAX_COMPLETION_TOKENS if MAX_COMPLETION_TOKENS in adaptations else "max_tokens": model.max_tokens,
            "temperature": model.temperature,
            "top_p": model.top_p,
            "seed": seed % 2**31,
        }
        if model.neutral_sampling:
            body |= self.neutral_settings
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if model.reasoning_effort:
            body["reasoning_effort"] = model.reasoning_effort
        if model.logprobs:
            body["logprobs"] = True
        return self._finalize_body(body, model, adaptations)

    def build_thinking_cap(self, model: Model, info: ModelInfo | None) -> dict[str, Any]:
        """Return the request fields that limit thinking that `max_tokens` would not."""
        return {}

    def encode_reasoning(self, message: dict[str, Any]) -> None:
        """Move the thinking of `message`, which has tool calls, to the field that the server reads."""
        thinking = message.pop("reasoning", "")
        if self.reasoning_field and thinking and "reasoning_details" not in message:
            message[self.reasoning_field] = thinking

    async def render_chat(self, server: Server, body: dict[str, Any]) -> Any:
        """Return a response whose `prompt` is the chat template applied to the messages in `body`."""
        raise NotImplementedError

    async def tokenize_text(self, server: Server, model: Model, text: str) -> Any:
        """Return a response whose `tokens` are those of `text`, without a start token."""
        raise NotImplementedError

    def build_completion_fields(self, markers: Sequence[str]) -> dict[str, Any]:
        """Return the fields that make /completions take a rendered prompt and keep the thinking `markers`."""
        return {}

    def build_embeddings_body(self, model: Model, adaptations: Adaptations) -> dict[str, Any]:
        """Return the body of an embedding request, without its `input`."""
        dimensions = {"dimensions": model.dimensions} if model.dimensions else {}
        body = {"model": model.name, "encoding_format": "float", **dimensions}
        return self._finalize_body(body, model, adaptations)

    def _finalize_body(self, body: dict[str, Any], model: Model, adaptations: Adaptations) -> dict[str, Any]:
        """Return `body` without the fields that `model` and `adaptations` omit, and with `extra_body`."""
        for field in model.omit:
            body.pop(field, None)
        for adaptation in adaptations:
            if adaptation.startswith("no "):
                body.pop(adaptation.removeprefix("no "), None)
        body |= model.extra_body
        return body

    def preserves_sampling(self, adaptation: str, model: Model) -> bool:
        """Return whether `adaptation` leaves the distribution of the samples of `model` unchanged.

        A server that rejects `top_p` or `temperature` uses the value 1, so only that value may be omitted.
        """
        if adaptation == "no top_p":
            return model.top_p == 1
        return adaptation != "no temperature" or model.temperature == 1

    def suggest_adaptations(
        self, error: ProviderError, body: Mapping[str, Any], model: Model
    ) -> Iterator[str]:
        """Yield the adaptations of `body` that may avoid `error`, most likely first."""
        if error.maybe_billed or error.cause not in _ADAPTABLE_CAUSES:
            return
        mentioned = error.mentioned_words
        if error.cause is ErrorCause.NO_HOST:  # OpenRouter does not say which setting no host supports.
            mentioned = {"seed", "top_p", "temperature"}
        if MAX_COMPLETION_TOKENS in mentioned and "max_tokens" in body:
            yield MAX_COMPLETION_TOKENS
        optional_fields = ("seed", "top_p", "temperature", "stream_options", "encoding_format")
        for field in (*optional_fields, *self.neutral_settings):
            is_removable = field in body and field not in model.extra_body
            if is_removable and field in mentioned and self.preserves_sampling(f"no {field}", model):
                yield f"no {field}"
        is_chat = "input" not in body
        if is_chat and mentioned & {"stream", "streaming"}:
            yield DISABLE_STREAM if "stream" in body else ENABLE_STREAM

    def list_unset_settings(self, body: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the sampling settings that the request `body` leaves at the server's defaults."""
        settings = (*self.server_controlled_settings, *self.neutral_settings)
        return tuple([field for field in settings if field not in body])

    # Responses

    def parse_error(self, status: int, body: Any, retry_after: str | None = None) -> ProviderError:
        return parse_error_response(status, body, retry_after)

    def parse_completion(self, response: RawResponse, model: Model, *, has_tools: bool = False) -> Completion:
        """Convert `response` to a Completion. Raise ProviderError if it is an error or has no answer.

        A tool call is an error unless the request `has_tools`.
        """
        content, separate_thinking = response.join_texts()
        text, thinking = split_thinking(content, separate_thinking, model.thinking_markers)
        finish_reason = normalize_finish_reason(repair_surrogates(as_text(response.finish_reason)))
        result = Completion(text=text, thinking=thinking, finish_reason=finish_reason or "unknown")
        self.read_usage(as_dict(response.usage), response.metadata, result)
        result.served_model = repair_surrogates(as_text(response.metadata.get("model"))) or None
        if _is_output_undercounted(result.output_tokens or 0, content, separate_thinking):
            result.output_tokens = None
        if not finish_reason and model.max_tokens and (result.output_tokens or 0) >= model.max_tokens:
            result.finish_reason = "length"
        if model.logprobs and response.logprobs:
            result.logprobs = response.logprobs.tolist()
        if result.billed_usd is None:
            result.billed_usd = self._compute_adjusted_cost(response, model, result)
        has_output = bool(content or separate_thinking or result.output_tokens)
        if response.error or finish_reason not in ("stop", "length"):
            self._check_finish_reason(response.error, result, has_output=has_output)
        if has_tools:
            self._read_tool_calls(response, result)
        else:
            self._check_tool_call(response, result)
        if not (has_output or result.tool_calls) and finish_reason != "length":
            raise ProviderError(
                ErrorCause.BAD_REPLY, "The response contains no answer.", maybe_billed=True, usage=result
            )
        if model.logprobs and model.guard and text and response.logprobs is None:
            message = "logprobs is true, but the server sends no logprobs."
            raise ProviderError(ErrorCause.BAD_SETTING, message, maybe_billed=True, usage=result)
        return result

    def _compute_adjusted_cost(self, response: RawResponse, model: Model, usage: Usage) -> float | None:
        """Return the cost of `usage` for its prompt's length, and the tier and cache writes in `response`.

        Return None if the standard price applies, or if the price or a token count is unknown.
        """
        if not (price := model.usd_per_million) or usage.input_tokens is None or usage.output_tokens is None:
            return None
        tier_factor = self.tier_factors.get(as_text(response.metadata.get("service_tier")), 1.0)
        details = as_dict(as_dict(response.usage).get("prompt_tokens_details"))
        written_tokens = min(as_count(details.get("cache_write_tokens")) or 0, usage.input_tokens)
        input_factor, output_factor = self._get_surcharge(model).get_factors(usage.input_tokens)
        if tier_factor == input_factor == output_factor == 1 and not written_tokens:
            return None
        input_tokens = usage.input_tokens + written_tokens * (get_cache_write_factor(model) - 1)
        return tier_factor * price.compute_cost(
            input_tokens * input_factor, usage.output_tokens * output_factor
        )

    def _read_tool_calls(self, response: RawResponse, result: Completion) -> None:
        """Add the tool calls of `response` to `result`. Raise ProviderError if they are malformed."""
        if result.finish_reason == "length":  # The arguments may be incomplete, so it is only a truncation.
            return
        calls = response.build_tool_calls()
        if calls and all(call.name for call in calls):
            result.tool_calls, result.finish_reason = calls, "tool_calls"
            result.reasoning_details = response.encode_reasoning_details()
        elif calls or TOOL_CALL_REASON.search(result.finish_reason):
            message = f"The response has a malformed tool call (finish_reason {result.finish_reason})."
            raise ProviderError(ErrorCause.TOOL_CALL, message, maybe_billed=True, usage=result)

    def _check_tool_call(self, response: RawResponse, result: Completion) -> None:
        """Raise ProviderError if `response` has a tool call. This is for requests that offered no tools."""
        if response.build_tool_calls() or TOOL_CALL_REASON.search(result.finish_reason):
            raise ProviderError(ErrorCause.TOOL_CALL, _TOOL_CALL_MESSAGE, maybe_billed=True, usage=result)

    def _check_finish_reason(self, error_field: Any, result: Completion, *, has_output: bool) -> None:
        """Raise ProviderError if `result` was interrupted or filtered, or has an `error_field`."""
        message = f"The response ended with finish_reason {result.finish_reason}."
        if has_output and is_max_tokens_error(error_field):
            result.finish_reason = "length"
        elif error_field or INTERRUPTED_REASON.search(result.finish_reason):
            if error_field:
                error = self.parse_error(200, {"error": error_field})
            else:
                error = ProviderError(ErrorCause.SERVER_ERROR, message)
            error.maybe_billed, error.usage = self._may_bill_error(result, has_output), result
            if has_output and error.cause is ErrorCause.UNAVAILABLE:  # The output shows that it is available.
                error.cause = ErrorCause.SERVER_ERROR
            raise error
        elif FILTERED_REASON.search(result.finish_reason):
            raise ProviderError(ErrorCause.FILTERED, message, maybe_billed=True, usage=result)

    def _may_bill_error(self, usage: Usage, has_output: bool) -> bool:
        """Return whether the provider may bill a response that ended with an error."""
        return has_output or bool(usage.billed_usd)

    def parse_embeddings(self, body: Any, text_count: int, model: Model) -> Embeddings:
        """Return the `text_count` vectors in `body`, in input order. Raise ProviderError if any is bad."""
        if as_dict(body).get("error"):
            raise self.parse_error(200, body)
        result = Embeddings(vectors=[])
        self.read_usage(as_dict(as_dict(body).get("usage")), as_dict(body), result)
        rows = [as_dict(row) for row in as_list(as_dict(body).get("data"))]
        vectors = _sort_vectors(rows)
        if vectors is None or len(vectors) != text_count:
            # Some servers always return one vector per request. REFUSED makes the caller split the batch.
            cause = ErrorCause.REFUSED if len(rows) == 1 and text_count > 1 else ErrorCause.BAD_REPLY
            message = f"Expected one vector for each of {text_count} texts, but received {len(rows)}."
            raise ProviderError(cause, message, maybe_billed=True, usage=result)
        if not all(map(_is_vector, vectors)) or len(set(map(len, vectors))) > 1:
            message = "The vectors are not equally long lists of finite numbers."
            raise ProviderError(ErrorCause.BAD_REPLY, message, maybe_billed=True, usage=result)
        if model.dimensions and len(vectors[0]) != model.dimensions:
            message = f"dimensions is {model.dimensions}, but the vectors have {len(vectors[0])}."
            raise ProviderError(ErrorCause.BAD_SETTING, message, maybe_billed=True, usage=result)
        result.vectors = vectors
        return result

    def read_usage(self, usage: dict[str, Any], metadata: dict[str, Any], result: Usage) -> None:
        """Fill in the host, token counts and cost of `result`.

        Providers count thinking in different fields, so an ambiguous count takes the higher value.
        """
        result.host = repair_surrogates(as_text(metadata.get("provider")))
        # No prompt is empty, so a count of 0 means unknown.
        input_tokens = result.input_tokens = as_count(usage.get("prompt_tokens")) or None
        completion_tokens = as_count(usage.get("completion_tokens"))
        total_tokens = as_count(usage.get("total_tokens"))
        # SGLang reports reasoning tokens at the top level.
        details = as_dict(usage.get("completion_tokens_details")) or usage
        reasoning_tokens = as_count(details.get("reasoning_tokens"))
        output_tokens = completion_tokens
        if reasoning_tokens and self._counts_reasoning_separately(reasoning_tokens, completion_tokens or 0):
            output_tokens = reasoning_tokens + (completion_tokens or 0)
        # Some providers include the thinking only in the total.
        if input_tokens and total_tokens and total_tokens - input_tokens > (output_tokens or 0):
            output_tokens = total_tokens - input_tokens
            if not reasoning_tokens:
                reasoning_tokens = None if completion_tokens is None else output_tokens - completion_tokens
        result.output_tokens, result.reasoning_tokens = output_tokens, reasoning_tokens
        result.cached_tokens = as_count(as_dict(usage.get("prompt_tokens_details")).get("cached_tokens"))
        result.billed_usd = self._parse_cost(usage)

    def _counts_reasoning_separately(self, reasoning_tokens: int, completion_tokens: int) -> bool:
        """Return whether `completion_tokens` excludes `reasoning_tokens`, so that the two must be added."""
        return reasoning_tokens > completion_tokens

    def _parse_cost(self, usage: dict[str, Any]) -> float | None:
        """Return the USD billed according to `usage`, or None to compute the cost from the token counts.

        A cost of 0 is treated as missing, because gateways report 0 when they do not know the price.
        """
        if not (cost := as_amount(usage.get("cost"))) and "cost_details" not in usage:
            return None
        upstream_cost = as_amount(as_dict(usage.get("cost_details")).get("upstream_inference_cost"))
        return compute_total_cost(cost or 0.0, upstream_cost, usage.get("is_byok")) or None

    # Server information

    async def list_models(self, server: Server) -> dict[str, ModelInfo]:
        return self._parse_listing(await server.fetch_page("/models"))

    def _parse_listing(self, body: Any) -> dict[str, ModelInfo]:
        data = body if isinstance(body, list) else as_dict(body).get("data")  # Together sends a bare array.
        rows = map(as_dict, as_list(data))
        return {
            name: _parse_model_info(row)
            for row in rows
            if (name := repair_surrogates(as_text(row.get("id"))))
        }

    def find_model(self, listing: Mapping[str, ModelInfo], name: str) -> ModelInfo | None:
        """Return the entry of `listing` for `name`, a variant of `name` or an alias, or else None."""
        for variant in self._list_name_variants(name):
            if variant in listing:
                return listing[variant]
        return next((info for info in listing.values() if name in info.aliases), None)

    def _list_name_variants(self, name: str) -> tuple[str, ...]:
        return name, f"{name}:latest"  # Ollama's default tag.

    async def check_health(self, server: Server) -> None:
        """Raise ProviderError if `server` is down.

        The check must be free of charge. Some gateways make paid requests to answer /health.
        """
        if self.is_hosted:  # For a self-hosted server, the caller has just fetched the model list.
            await server.fetch_page("/models")

    async def check_account(self, server: Server) -> None:
        """Raise ProviderError for an invalid key or empty account that listing the models does not reveal."""

    async def fetch_context_length(self, server: Server, name: str) -> int | None:
        """Return the context length of the loaded model `name`, if the model list lacks it."""
        return None

    async def fetch_cost(self, server: Server, response_id: str) -> float | None:
        """Return the USD billed for the response `response_id`, or None if that is unknown."""
        return None


def list_sampling_settings(model: Model) -> list[str]:
    """Return the names of the sampling settings that requests to `model` send with a non-default value."""
    names = [
        name for name in ("temperature", "top_p") if getattr(model, name) != 1 and name not in model.omit
    ]
    return names + [
        f"extra_body.{name}" for name in ("top_k", "min_p", *_PENALTIES) if name in model.extra_body
    ]


def limit_probe_tokens(model: Model, token_count: int) -> int:
    """Return the `max_tokens` of a test request to `model` that needs `token_count` tokens of output.

    Anthropic requires `max_tokens` to exceed an explicit thinking budget, also through OpenRouter.
    """
    thinking, reasoning = (as_dict(model.extra_body.get(name)) for name in ("thinking", "reasoning"))
    token_count += as_count(thinking.get("budget_tokens") or reasoning.get("max_tokens")) or 0
    return min(model.max_tokens or token_count, token_count)


def compute_total_cost(cost: float, upstream_cost: float | None, is_byok: object) -> float | None:
    """Return OpenRouter's `cost`, plus `upstream_cost` if the host bills the user directly.

    With the user's key for a host (`is_byok`), `cost` is at most a fee. Without that flag, a `cost` far
    below `upstream_cost` is taken to mean the same.
    """
    if is_byok is True:
        return cost + upstream_cost if upstream_cost else None
    return cost + upstream_cost if upstream_cost and cost < upstream_cost / 2 else cost


def _is_output_undercounted(token_count: int, content: str, thinking: str) -> bool:
    """Return whether `token_count` is too low to include both `content` and `thinking`."""
    if token_count * _MAX_CHARACTERS_PER_TOKEN < len(content) + len(thinking):
        return True
    # A word takes at least one token. The length test avoids splitting the text if the count is plausible.
    return len(thinking) > 1024 + 8 * token_count and len(thinking.split()) > 2 * token_count


def _sort_vectors(rows: list[dict[str, Any]]) -> list[Any] | None:
    """Return the vectors of `rows` in the order of their `index`, or None if the indexes are invalid."""
    indexes = [as_count(row.get("index", position)) for position, row in enumerate(rows)]
    if len(set(indexes)) == len(rows) - 1:  # Google omits an index of 0, which need not be the first row's.
        indexes = [as_count(row.get("index", 0)) for row in rows]
    if set(indexes) != set(range(len(rows))):
        return None
    rows_by_index = dict(zip(indexes, rows, strict=True))
    return [rows_by_index[index].get("embedding") for index in range(len(rows))]


def _is_vector(value: Any) -> bool:
    try:
        return isinstance(value, list) and bool(value) and math.isfinite(sum(value))
    except TypeError, OverflowError:
        return False


def _parse_model_info(row: dict[str, Any]) -> ModelInfo:
    owner, reasoning = as_text(row.get("owned_by")), as_dict(row.get("reasoning"))
    # llama.cpp's context_length is the training context, not the limit of one request.
    context = as_dict(row.get("meta")).get("n_ctx") if owner == "llamacpp" else row.get("context_length")
    context = (
        row.get("max_model_len") or context or row.get("max_context_length") or row.get("max_input_tokens")
    )
    return ModelInfo(
        context_length=as_count(context) or None,
        max_output_tokens=as_count(as_dict(row.get("top_provider")).get("max_completion_tokens")) or None,
        usd_per_million=_parse_price(as_dict(row.get("pricing"))),
        owner=owner,
        aliases=_parse_names(row.get("aliases")),
        root=repair_surrogates(as_text(row.get("root"))),
        parameters=_parse_names(row.get("supported_parameters")),
        efforts=_parse_names(reasoning.get("supported_efforts")),
        has_thinking_cap=reasoning.get("supports_max_tokens") is True,
        surcharge=_parse_surcharge(as_dict(row.get("pricing"))),
    )


def _parse_surcharge(pricing: dict[str, Any]) -> LongPromptSurcharge | None:
    """Return the lowest threshold and highest factors among the `overrides` in `pricing`, or None."""
    base_price = _parse_price(pricing)
    if not (base_price and base_price.input and base_price.output):
        return None
    prices_by_threshold = [
        (threshold, price)
        for override in map(as_dict, as_list(pricing.get("overrides")))
        if (threshold := as_count(override.get("min_prompt_tokens") or override.get("min_unit_index")))
        and (price := _parse_price(pricing | override))
    ]
    if not prices_by_threshold:
        return None
    return LongPromptSurcharge(
        threshold_tokens=min(threshold for threshold, _ in prices_by_threshold),
        input_factor=max(1.0, *(price.input / base_price.input for _, price in prices_by_threshold)),
        output_factor=max(1.0, *(price.output / base_price.output for _, price in prices_by_threshold)),
    )


def _parse_names(value: Any) -> tuple[str, ...]:
    return tuple(map(as_text, as_list(value)))


def _parse_price(pricing: dict[str, Any]) -> Price | None:
    """Convert the `pricing` of a model list, in USD per token, to a Price. Return None if it is invalid."""
    with suppress(KeyError, TypeError, ValueError):  # Routers that choose a model list a price of -1.
        input_price, output_price = float(pricing["prompt"]), float(pricing.get("completion", 0))
        return Price(input=round(input_price * 1e6, 9), output=round(output_price * 1e6, 9))
    return None
