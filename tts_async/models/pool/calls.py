"""Chat and embedding calls: how each attempt is built and sent, and how its result is validated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from tts_async.errors import InputError
from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.pool.continuation import fetch_continuation
from tts_async.models.pool.reasoning import Observation, ReasoningDetector
from tts_async.models.pool.replica import CHAT_PATH, EMBEDDINGS_PATH, Replica, RequestBody
from tts_async.models.pool.rewards import fetch_reward
from tts_async.models.pool.routes import Route
from tts_async.models.pool.truncation import check_chat_truncation
from tts_async.models.providers.base import DISABLE_STREAM, ENABLE_STREAM, Adaptations, Dialect
from tts_async.models.responses import RawResponse, StreamParser, repair_surrogates
from tts_async.models.types import CallFailed, Completion, Embeddings, QueuedChatRequest, QueuedRequest, Usage
from tts_async.utils.hashing import stable_hash

SHORT_PROMPT = "What is the capital of France? Answer in one word."
_RESEED_AFTER_FAILURES = 4  # Consecutive identical failures.
# Errors that a particular request, or the model's output for it, can cause on every attempt.
_REPRODUCIBLE_CAUSES = (
    ErrorCause.SERVER_ERROR,
    ErrorCause.BAD_REPLY,
    ErrorCause.UNAVAILABLE,
    ErrorCause.UNPARSED_OUTPUT,
)
# Errors that usually come from one prompt, but may come from a setting or from the account.
_POSSIBLY_SYSTEMATIC_CAUSES = (
    ErrorCause.REFUSED,
    ErrorCause.FILTERED,
    ErrorCause.CONTEXT_OVERFLOW,
    ErrorCause.BAD_REPLY,
    ErrorCause.TOOL_CALL,
)


class PendingCall[Result: Usage](ABC):
    """The state of one request across all its attempts.

    An adaptation is a change to the request body that a server requires: see `providers.base`. A probe is an
    attempt that sends SHORT_PROMPT instead of the real text.
    """

    # Most calls never fail, so these defaults are class attributes, which cost nothing per call.
    retry_count = 0  # Failures attributed to this request. They count against the endpoint's `retries`.
    server_failure_count = 0  # Failures attributed to the server.
    suspicious_failure_count = 0  # Failures that may have been billed, or while later requests succeeded.
    unshared_failure_count = 0  # The part of `server_failure_count` during which no other group was failing.
    has_later_success = False  # Between its last two failures, a request that was sent later succeeded.
    first_failure_time = last_failure_time = math.inf
    is_deferred = False  # It keeps failing while other groups do not, so their requests go first.
    repeat_count = 0  # Consecutive occurrences of the latest error.
    trial_adaptations: Adaptations = ()  # Adaptations that no successful response has confirmed yet.
    # While this is set, attempts send SHORT_PROMPT instead, to test whether every prompt gets this error.
    probed_error: ProviderError | None = None
    probe_succeeded = False
    is_testing_outage = False  # Whether `probed_error` is one that is normally retried.
    _last_signature = ""

    def __init__(self, request: QueuedRequest) -> None:
        self.request = request
        self._fields: dict[str, Any] = {}  # The latest request body, without its texts.

    @abstractmethod
    def build_body(self, route: Route) -> RequestBody:
        """Return the request body for the next attempt on `route`."""

    @abstractmethod
    async def send_body(self, route: Route, body: RequestBody) -> Result:
        """Send `body` on `route` and return the validated result, or raise ProviderError."""

    @abstractmethod
    def may_affect_all_requests(self, error: ProviderError) -> bool:
        """Return whether `error` could come from a setting or the account instead of this request's text."""

    def finish_probe(self, original_error: ProviderError, usage: Usage) -> ProviderError:
        """End a probe that succeeded, and return `original_error` with the probe's `usage` attached."""
        self.probed_error = None
        self.probe_succeeded = True
        return replace(original_error, maybe_billed=True, usage=usage)

    def _select_adaptations(self, route: Route) -> Adaptations:
        """Return the adaptations for an attempt on `route`, except any that would change the sampling."""
        dialect, model = route.replica.dialect, self.request.model
        if not (adaptations := dialect.required_adaptations + route.adaptations + self.trial_adaptations):
            return ()
        return tuple(name for name in dict.fromkeys(adaptations) if dialect.preserves_sampling(name, model))

    def try_adaptation(self, error: ProviderError, route: Route) -> bool:
        """Add an untried adaptation that may avoid `error`, and return whether there was one."""
        if error.cause is ErrorCause.SERVER_ERROR and not route.has_succeeded:
            error = replace(error, cause=ErrorCause.REFUSED)  # Some proxies reject a field with HTTP 500.
        for adaptation in route.replica.dialect.suggest_adaptations(error, self._fields, self.request.model):
            if adaptation not in self.trial_adaptations and self._allows_adaptation(adaptation):
                self.trial_adaptations += (adaptation,)
                self.server_failure_count += 1
                return True
        return False

    def _allows_adaptation(self, adaptation: str) -> bool:
        return True

    def record_failure(self, error: ProviderError, last_success_sent_at: float, now: float) -> None:
        """Record `error`. `last_success_sent_at` is the latest send time of the model's successes."""
        self.has_later_success = last_success_sent_at > self.last_failure_time
        if error.maybe_billed or self.has_later_success:
            self.suspicious_failure_count += 1
        self.repeat_count = self.repeat_count + 1 if error.signature == self._last_signature else 1
        self.first_failure_time = min(self.first_failure_time, now)
        self.last_failure_time = now
        self._last_signature = error.signature

    def record_server_failure(self, error: ProviderError) -> None:
        """Attribute `error` to the server, so that it uses none of the retries."""
        self.server_failure_count += 1

    def record_request_failure(self, error: ProviderError, route: Route, max_retries: int) -> None:
        """Attribute `error` to this request. Raise CallFailed if it must not be sent again."""
        self.retry_count += 1
        if self.retry_count > max_retries:
            raise CallFailed(error.cause.value, error.message)


class ChatCall(PendingCall[Completion]):
    """A chat completion. It gets a new seed if one error keeps recurring while the server is up."""

    request: QueuedChatRequest
    observation: Observation | None = None  # Whether the latest attempt's response has thinking.
    # The messages of a reward request or a prefill, neither of which uses the chat route.
    non_chat_messages: list[dict[str, Any]] | None = None
    _reseed_count = 0
    _should_test_seed = False

    def __init__(self, request: QueuedChatRequest, stream: bool | None, detector: ReasoningDetector) -> None:
        super().__init__(request)
        self._stream, self._detector = stream, detector

    def may_affect_all_requests(self, error: ProviderError) -> bool:
        return error.cause in _POSSIBLY_SYSTEMATIC_CAUSES

    def build_body(self, route: Route) -> RequestBody:
        self._fields = self._build_fields(route)
        messages = self._encode_messages(route.replica.dialect)
        self._prompt_length = sum([len(message["content"]) for message in messages])
        if messages[-1]["role"] == "assistant":  # A prefill or a reward request, which builds its own body.
            self.non_chat_messages = _repair_messages(messages)
            return RequestBody(b"")
        try:
            return RequestBody(orjson.dumps(self._fields | {"messages": messages}))
        except TypeError:  # A message contains a lone surrogate.
            return RequestBody(orjson.dumps(self._fields | {"messages": _repair_messages(messages)}))

    def _build_fields(self, route: Route) -> dict[str, Any]:
        """Return the request body for `route`, without its messages."""
        model, dialect = self.request.model, route.replica.dialect
        info = dialect.find_model(route.replica.listing, model.name)
        # The checks before a run do not see the settings that a method passes to `turn.using`.
        if model.guard and (problem := next(dialect.find_ignored_settings(model, info), None)):
            raise InputError(f"A request to {model.name} was not sent: {problem}")
        self._adaptations = adaptations = self._select_adaptations(route)
        stream = dialect.streams_by_default if self._stream is None else self._stream
        stream = (stream or ENABLE_STREAM in adaptations) and DISABLE_STREAM not in adaptations
        fields = dialect.build_chat_body(model, self._select_seed(route), adaptations, stream)
        fields |= dialect.build_thinking_cap(model, info)
        if self.request.tools:
            fields["tools"] = self.request.tools
        return fields

    def _select_seed(self, route: Route) -> int:
        """Return the request's seed, or one derived from it if the original seed may be causing failures."""
        self._seed_index = self._reseed_count
        # If all remaining requests fail because of their seeds, that looks like an outage. So some attempts
        # during an outage use another seed.
        if self._should_test_seed and route.is_down:
            self._seed_index += self.repeat_count
        return stable_hash(self.request.seed, self._seed_index) if self._seed_index else self.request.seed

    def _encode_messages(self, dialect: Dialect) -> list[dict[str, Any]]:
        """Render the request's messages, and return them as the JSON objects that `dialect` expects."""
        messages = []
        for message in self.request.render_messages():
            fields = message.to_dict()
            if self.probed_error:  # A probe keeps the roles, because a chat template may reject one of them.
                fields["content"] = SHORT_PROMPT
            if message.tool_calls:
                dialect.encode_reasoning(fields)
            messages.append(fields)
        return messages

    async def send_body(self, route: Route, body: RequestBody) -> Completion:
        """Return the completion, and tell the reasoning detector whether it has thinking."""
        self.observation = None if self.non_chat_messages else self._detector.start_observation()
        result = None
        try:
            result = await self._fetch_completion(route, body)
            return result
        except ProviderError as error:
            if error.cause is not ErrorCause.OUTPUT_LIMIT:
                raise
            # This error means a response of max_tokens without text, which is a valid truncated sample.
            # Its input tokens are unknown, so the call's whole reservation counts as spent.
            return Completion(
                text="",
                finish_reason="length",
                output_tokens=self.request.model.max_tokens,
                adaptations=self._adaptations,
                resampled=self._seed_index > 0,
            )
        finally:
            if self.observation:
                self._detector.finish_observation(self.observation, result)

    async def _fetch_completion(self, route: Route, body: RequestBody) -> Completion:
        """Send `body`, and return the parsed completion. Raise ProviderError if the prompt was truncated."""
        replica, model = route.replica, self.request.model
        dialect = replica.dialect
        if not self.non_chat_messages:
            response = await self._post_chat(replica, body)
            result = dialect.parse_completion(response, model, has_tools=bool(self.request.tools))
        elif model.reward_route:
            return await fetch_reward(replica, model, self.non_chat_messages)
        else:
            result = await fetch_continuation(replica, model, self._fields, self.non_chat_messages)
        context_length = model.context_length
        if dialect.truncates_prompts:
            context_length = await replica.fetch_context_length(model.name) or context_length
        if dialect.truncates_prompts or context_length:
            check_chat_truncation(result, self._prompt_length, context_length)
        if (info := replica.listing.get(model.name)) and info.root:
            result.served_model = info.root  # vLLM's response only echoes the requested name.
        result.adaptations = self._adaptations
        result.unset_settings = dialect.list_unset_settings(self._fields)
        result.resampled = self._seed_index > 0
        return result

    async def _post_chat(self, replica: Replica, body: RequestBody) -> RawResponse:
        if "stream" not in self._fields:
            return RawResponse.from_body(await replica.post_json(CHAT_PATH, body))
        on_id = self.request.record_response_id if replica.dialect.supports_cost_lookup else None
        return await replica.stream_chat(body, StreamParser(on_id, has_tools=bool(self.request.tools)))

    def _allows_adaptation(self, adaptation: str) -> bool:
        """Forbid turning streaming on or off if the endpoint sets `stream` explicitly."""
        return self._stream is None or adaptation not in (ENABLE_STREAM, DISABLE_STREAM)

    def record_server_failure(self, error: ProviderError) -> None:
        """Also try another seed, during an outage, after every `_RESEED_AFTER_FAILURES` identical errors."""
        super().record_server_failure(error)
        self._should_test_seed = _is_seed_related(error) and self.repeat_count % _RESEED_AFTER_FAILURES == 0

    def record_request_failure(self, error: ProviderError, route: Route, max_retries: int) -> None:
        """Also change the seed if `error` keeps recurring, or if the same seed would repeat it."""
        super().record_request_failure(error, route, max_retries)
        threshold = max(2, min(_RESEED_AFTER_FAILURES, max_retries))
        is_recurring = _is_seed_related(error) and self.repeat_count >= threshold
        if is_recurring or error.cause is ErrorCause.UNPARSED_OUTPUT:
            self._reseed_count += 1


def _repair_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [message | {"content": repair_surrogates(message["content"])} for message in messages]


def _is_seed_related(error: ProviderError) -> bool:
    """Return whether retrying with a different seed could avoid `error`.

    Lost responses are excluded: long responses are lost more often, so reseeding would favour short ones.
    """
    is_lost = error.maybe_billed and error.usage is None
    return error.cause in _REPRODUCIBLE_CAUSES and not is_lost


class EmbeddingCall(PendingCall[Embeddings]):
    """An embedding request for a batch of texts.

    A batch that cannot succeed fails with REFUSED or CONTEXT_OVERFLOW, which tells the caller to halve the
    batch. For a single text, CONTEXT_OVERFLOW tells the caller to halve the text.
    """

    # The result for the longest text, if it was sent separately to check it for truncation.
    _longest_result: Embeddings | None = None

    def __init__(self, request: QueuedRequest, texts: Sequence[str]) -> None:
        super().__init__(request)
        self._texts = texts

    @property
    def is_batch(self) -> bool:
        return len(self._texts) > 1

    def may_affect_all_requests(self, error: ProviderError) -> bool:
        return error.cause is ErrorCause.REFUSED and not self.is_batch

    def build_body(self, route: Route) -> RequestBody:
        """Return the request body. Raise CallFailed if it is already known that the batch must be split."""
        model = self.request.model
        replica = route.replica
        limit = route.embedding_limit
        dialect = replica.dialect
        self._fields = dialect.build_embeddings_body(model, self._select_adaptations(route)) | {"input": ()}
        context_length = model.context_length or replica.get_context_length(model.name)
        max_length = max(map(len, self._texts))
        self._may_truncate = dialect.truncates_embedding_inputs and limit.may_truncate(
            max_length, context_length
        )
        if self.is_batch and limit.merges_batches:
            raise CallFailed(ErrorCause.REFUSED.value, "This embedding model accepts one text per request.")
        if self.is_batch and self._may_truncate and limit.is_known(context_length):
            message = f"An input of {max_length:,} characters may exceed the context. Use batch size 1."
            raise CallFailed(ErrorCause.CONTEXT_OVERFLOW.value, message)
        return self._encode_body([SHORT_PROMPT] if self.probed_error else self._texts)

    def _encode_body(self, texts: Sequence[str]) -> RequestBody:
        return RequestBody(orjson.dumps(self._fields | {"input": list(map(repair_surrogates, texts))}))

    async def send_body(self, route: Route, body: RequestBody) -> Embeddings:
        if self.probed_error:
            return await self._embed_texts(route, [SHORT_PROMPT], body)
        if self._longest_result or (self.is_batch and self._may_truncate):
            return await self._embed_longest_separately(route)
        return await self._embed_texts(route, self._texts, body)

    async def _embed_longest_separately(self, route: Route) -> Embeddings:
        """Return the vectors of all texts, from one request for the longest text and one for the others.

        Only the token count of a single text reveals that the server truncated it.
        """
        other_texts = list(self._texts)
        index = other_texts.index(max(other_texts, key=len))
        longest_text = other_texts.pop(index)
        if not self._longest_result:  # A retry does not pay for it again.
            self._longest_result = await self._embed_texts(route, [longest_text])
        longest = self._longest_result
        try:
            result = await self._embed_texts(route, other_texts)
        except ProviderError as error:
            # These errors end the call, so no later attempt would report the longest text's usage.
            if error.cause in (ErrorCause.REFUSED, ErrorCause.CONTEXT_OVERFLOW):
                if error.usage:
                    _add_usage(error.usage, longest)
                elif not error.maybe_billed:
                    error.usage = longest
                error.maybe_billed = True
            raise
        result.vectors.insert(index, longest.vectors[0])
        _add_usage(result, longest)
        return result

    async def _embed_texts(
        self, route: Route, texts: Sequence[str], body: RequestBody | None = None
    ) -> Embeddings:
        """Send one request for `texts`, using `body` if given, and check the result for truncation."""
        model = self.request.model
        replica = route.replica
        limit = route.embedding_limit
        try:
            response = await replica.post_json(EMBEDDINGS_PATH, body or self._encode_body(texts))
            result = replica.dialect.parse_embeddings(response, len(texts), model)
        except ProviderError as error:
            if error.cause is ErrorCause.REFUSED and error.usage:  # The server returned one vector in all.
                limit.merges_batches = True
            elif error.cause is ErrorCause.FILTERED:  # Splitting the batch isolates the blocked text.
                error.cause = ErrorCause.REFUSED
            raise
        if replica.dialect.truncates_embedding_inputs:
            context_length = model.context_length or await replica.fetch_context_length(model.name)
            if len(texts) == 1:
                limit.check_truncation(result, len(texts[0]), context_length)
            elif limit.may_truncate(max(map(len, texts)), context_length) and limit.is_known(context_length):
                message = "An input of this batch may have been truncated. Use batch size 1."
                raise ProviderError(ErrorCause.CONTEXT_OVERFLOW, message, maybe_billed=True, usage=result)
        return result

    def record_request_failure(self, error: ProviderError, route: Route, max_retries: int) -> None:
        """Fail early if `error` recurs, with the cause that makes the caller halve the batch or the text."""
        is_reproducible = error.cause in _REPRODUCIBLE_CAUSES or error.cause is ErrorCause.TIMEOUT
        if self.is_batch and is_reproducible and (self.repeat_count >= 2 or self.retry_count >= max_retries):
            raise CallFailed(ErrorCause.REFUSED.value, error.message)
        if error.cause is ErrorCause.SERVER_ERROR and route.has_succeeded and self.repeat_count >= 3:
            # Other texts succeed, and length is the usual reason that an embedding server fails on a text.
            raise CallFailed(ErrorCause.CONTEXT_OVERFLOW.value, error.message)
        super().record_request_failure(error, route, max_retries)


def _add_usage(total: Usage, other: Usage) -> None:
    """Add the input tokens and cost of `other` to `total`. If either value is unknown, so is the sum."""
    for name in ("input_tokens", "billed_usd"):
        values = getattr(total, name), getattr(other, name)
        setattr(total, name, None if None in values else sum(values))
