"""The attempt loop for one endpoint: acquire a permit, send the request, and retry if that may help."""

import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Self

import anyio
import httpx

from tts_async.config.endpoint import Endpoint, Model
from tts_async.models.credentials import Redactor, read_api_key
from tts_async.models.errors import ErrorCause, ProviderError, build_fatal_error
from tts_async.models.pool.adaptive_limiter import AdaptiveLimiter
from tts_async.models.pool.calls import ChatCall, EmbeddingCall, PendingCall
from tts_async.models.pool.dispatcher import Dispatcher, ModelQueue, Permit
from tts_async.models.pool.queue_monitor import QueueMonitor
from tts_async.models.pool.reasoning import ReasoningDetectors, is_ambiguous
from tts_async.models.pool.replica import Replica, RequestBody
from tts_async.models.pool.retries import RetryPolicy
from tts_async.models.pool.routes import Route
from tts_async.models.pool.swapper import Swapper
from tts_async.models.providers import select_dialect
from tts_async.models.providers.base import ModelInfo
from tts_async.models.providers.billing import CostBound
from tts_async.models.transport import AiohttpTransport, raise_open_file_limit
from tts_async.models.types import (
    Completion,
    Embeddings,
    EventCallback,
    FailedAttempt,
    QueuedChatRequest,
    QueuedRequest,
    RequestAborted,
    Usage,
)

_BYTES_PER_TOKEN = 3  # Low for prose, and about right for mathematics.


class Pool:
    """The scheduler of all requests to one endpoint, across its replicas and models.

    Enter and exit it in the same task, because it owns a task group. Each request runs in its caller's task
    and ends if that task is cancelled. `chat` and `embed` raise CallFailed, RequestAborted, InputError,
    Halted, or any exception from the request's callbacks. If `transport` is given, the caller must close it.

    A `persistent` pool is for `tts-async serve`: an error that would stop a model permanently fails only the
    current requests.
    """

    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        urls: Sequence[str],
        on_event: EventCallback | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        persistent: bool = False,
    ) -> None:
        self.name, self.endpoint, self._persistent = name, endpoint, persistent
        key = read_api_key(name, endpoint)
        self._urls, self._on_event = urls, on_event
        self._transport = transport or AiohttpTransport(urls)
        self._owns_transport = transport is None
        self.replicas = [
            Replica(url, endpoint, select_dialect(name, endpoint, url), key, self._transport) for url in urls
        ]
        self._redactor = Redactor(key, urls)
        self._retry_policy = RetryPolicy(name, endpoint)
        self._reasoning_detectors = ReasoningDetectors()
        self._retry_count = 0

    async def __aenter__(self) -> Self:
        endpoint = self.endpoint
        capacity = raise_open_file_limit(endpoint.max_concurrency)
        if capacity < endpoint.max_concurrency:
            self._emit_event("open_file_limit", {"limit": capacity, "fix": "Raise `ulimit -Hn`."})
        self._tasks = await anyio.create_task_group().__aenter__()
        self._dispatcher = Dispatcher(endpoint, capacity, self._tasks)
        self._swapper = Swapper(
            self.name, endpoint, self._dispatcher, self.replicas, self._redactor, self._emit_event
        )
        self._swap_lock = anyio.Lock() if endpoint.swap else nullcontext()
        if endpoint.swap:
            self._tasks.start_soon(self._swapper.run_forever)
        for replica in self.replicas:
            if endpoint.adaptive and not replica.dialect.is_hosted:  # A hosted service has no queue metrics.
                replica.queue_limit.set_initial_limit()
                self._tasks.start_soon(QueueMonitor(replica, self._dispatcher).poll_metrics)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        self._tasks.cancel_scope.cancel()
        try:
            # The block's exception is not passed on, because the group would wrap it in an ExceptionGroup.
            await self._tasks.__aexit__(None, None, None)
        finally:
            if self._owns_transport:
                with anyio.CancelScope(shield=True):
                    await self._transport.aclose()

    async def chat(
        self, request: QueuedChatRequest, on_wait: Callable[[Completion], None] | None = None
    ) -> Completion:
        """Send `request`, with retries, and return its completion with credentials redacted.

        A truncated response may have to wait for other responses, which show whether its text is thinking.
        `on_wait` receives the completion before that wait.
        """
        detector = self._reasoning_detectors.get_detector(request.model)
        call = ChatCall(request, self.endpoint.stream, detector)
        result = await self._send_with_retries(call)
        self._redactor.redact_completion(result)
        if is_ambiguous(result) and not call.non_chat_messages:
            try:
                await detector.classify_text(result, call.observation, on_wait)
            except BaseException:  # The task was cancelled while it waited for other responses.
                request.finish_attempt(FailedAttempt(maybe_billed=True, usage=result))
                raise
        return result

    async def classify_held_response(self, model: Model, result: Completion) -> Completion:
        """Decide whether the text of `result`, which an earlier session received, is thinking. Return it."""
        await anyio.sleep(min(result.latency, 1.0))  # The requests that it waited for are being sent again.
        await self._reasoning_detectors.get_detector(model).classify_text(result)
        return result

    async def embed(self, request: QueuedRequest, texts: Sequence[str]) -> Embeddings:
        """Return one vector for each of `texts`. See `EmbeddingCall` for when the caller must split them."""
        return await self._send_with_retries(EmbeddingCall(request, texts))

    async def _send_with_retries[Result: Usage](self, call: PendingCall[Result]) -> Result:
        """Attempt `call` until it succeeds or the retry policy raises, with a new permit each time."""
        model, group = call.request.model, call.request.group
        self._redactor.add_extra_body(model.extra_body)
        queue = self._dispatcher.queues.get(model.name) or self._create_queue(model.name)
        delay = 0.0
        failed_route = None
        queue.groups.add_request(group)
        try:
            while True:
                permit = await self._dispatcher.acquire_permit(queue, call, delay, failed_route)
                try:
                    return await self._make_attempt(call, permit)
                except ProviderError as error:
                    failed_route = permit.route
                    delay = await self._handle_error(error, permit, call)
                finally:
                    self._dispatcher.release_permit(permit)
        finally:
            queue.groups.remove_request(group)

    async def _handle_error(self, error: ProviderError, permit: Permit, call: PendingCall[Any]) -> float:
        """Apply the retry policy to `error` and report the retry. Return the seconds to wait before it."""
        error.message = self.redact_message(error.message)
        error.__traceback__ = None  # Its frames would keep the unusable response in memory.
        delay = await self._retry_policy.handle_error(error, permit, call)
        if not permit.queue.error:
            self._retry_count += 1
            details = {
                "model": permit.queue.name,
                "url": permit.route.replica.url,
                "cause": error.cause.value,
                "message": error.message,
                "delay": round(delay, 2),
            }
            self._emit_event("retry", details)
        return delay

    async def _make_attempt[Result: Usage](self, call: PendingCall[Result], permit: Permit) -> Result:
        """Send `call` once on the route of `permit`, and return its result or raise ProviderError."""
        body = await self._prepare_attempt(call, permit)
        start_time = time.monotonic()
        try:
            result = await call.send_body(permit.route, body)
            if call.probed_error:  # Only the trivial prompt succeeded, so the original error stands.
                permit.queue.record_probe_success(permit)
                raise call.finish_probe(call.probed_error, result)
        except ProviderError as error:
            if error.maybe_billed:
                call.request.finish_attempt(FailedAttempt(maybe_billed=True, usage=error.usage))
            else:
                self._dispatcher.charge_tokens(permit, 0)
                call.request.finish_attempt(FailedAttempt(maybe_billed=False))
            raise
        except BaseException:  # Such as a cancellation, after which the server may still generate.
            call.request.finish_attempt(FailedAttempt(maybe_billed=True))
            raise
        result.latency = time.monotonic() - start_time
        self._record_success(call, permit, result)
        return result

    async def _prepare_attempt(self, call: PendingCall[Any], permit: Permit) -> RequestBody:
        """Return the body of the next attempt of `call`, once its tokens and cost are reserved."""
        queue, route, request = permit.queue, permit.route, call.request
        if not route.replica.is_identified and not queue.error:
            outage = await route.check_health()  # This also detects the dialect, which the body depends on.
            if outage and not route.replica.is_identified:
                raise ProviderError(outage.cause, outage.message)
        queue.raise_if_closed()
        body = call.build_body(route)
        output_tokens = queue.mean_output_tokens
        if output_tokens is None:
            output_tokens = request.model.max_tokens or 0
        self._dispatcher.charge_tokens(permit, body.size / _BYTES_PER_TOKEN + output_tokens)
        await request.start_attempt()
        if queue.error:  # The queue was closed while the request waited for budget.
            request.finish_attempt(FailedAttempt(maybe_billed=False))
            queue.raise_if_closed()
        return body

    def _record_success(self, call: PendingCall[Any], permit: Permit, result: Usage) -> None:
        """Set the host and attempt count of `result`, and report it to the quota, route and queue."""
        queue, route = permit.queue, permit.route
        result.attempts = 1 + call.retry_count + call.server_failure_count
        result.host = self._redactor.redact_name(result.host) if result.host else route.replica.host
        if result.input_tokens is not None:
            self._dispatcher.charge_tokens(permit, result.input_tokens + (result.output_tokens or 0))
        if call.trial_adaptations:
            route.add_adaptations(call.trial_adaptations)
        queue.groups.record_success(call.request.group, is_retry=result.attempts > 1)
        queue.record_success(permit, result.latency, result.output_tokens)

    def _create_queue(self, model_name: str) -> ModelQueue:
        """Create and register the queue of `model_name`, with one route for each replica."""

        def handle_route_change() -> None:
            self._retry_policy.check_outage(queue)
            self._dispatcher.schedule_dispatch()

        routes = [
            Route(replica, model_name, self._tasks, handle_route_change, self._emit_event)
            for replica in self.replicas
        ]
        limiter = AdaptiveLimiter(enabled=self.endpoint.adaptive)
        queue = ModelQueue(model_name, routes, limiter, persistent=self._persistent)
        self._dispatcher.queues[model_name] = queue
        if self._dispatcher.is_closed:
            queue.close(RequestAborted())
        return queue

    async def list_models(self) -> dict[str, ModelInfo]:
        """Return the models of all replicas that are up. For a shared name, the first replica's is used."""
        models: dict[str, ModelInfo] = {}
        for listing in (await self.fetch_listings()).values():
            if not isinstance(listing, ProviderError):
                models |= {name: info for name, info in listing.items() if name not in models}
        return models

    async def fetch_listings(self) -> dict[Replica, dict[str, ModelInfo] | ProviderError]:
        """Return each replica's model list, or the error if it is down.

        Raise InputError if the API key is rejected or no replica can be reached.
        """
        listings: dict[Replica, dict[str, ModelInfo] | ProviderError] = {
            replica: {} for replica in self.replicas
        }
        if isinstance(self.endpoint.swap, tuple):  # There may be no server until the swap command has run.
            return listings

        async def fetch_listing(replica: Replica) -> None:
            try:
                listings[replica] = await replica.fetch_listing()
            except ProviderError as error:
                # A busy server may be slow to list its models, so these two do not show that it is down.
                if error.cause not in (ErrorCause.TIMEOUT, ErrorCause.CONNECTION_LOST):
                    listings[replica] = ProviderError(error.cause, self.redact_message(error.message))

        async with anyio.create_task_group() as tasks:
            for replica in self.replicas:
                tasks.start_soon(fetch_listing, replica)
        errors = {replica: error for replica, error in listings.items() if isinstance(error, ProviderError)}
        unreachable_count = sum(error.cause is ErrorCause.UNREACHABLE for error in errors.values())
        for replica, error in errors.items():
            if unreachable_count == len(listings) or error.cause is ErrorCause.BAD_KEY:
                raise build_fatal_error(self.name, self.endpoint, replica.url, model_name="", error=error)
        return listings

    async def fetch_cost(self, response_id: str) -> float | None:
        """Return the USD billed for the attempt `response_id`, or None if the provider cannot say yet."""
        replica = self.replicas[0]
        with suppress(ProviderError):
            return await replica.dialect.fetch_cost(replica, response_id)
        return None

    def add_stored_responses(self, model: Model, thinking_flags: Iterable[bool]) -> None:
        """Record whether the first finished responses of `model` in a resumed run have thinking."""
        self._reasoning_detectors.get_detector(model).add_stored_responses(thinking_flags)

    @asynccontextmanager
    async def isolate_replica(self, replica: Replica, **settings: object) -> AsyncIterator[Pool]:
        """Open a separate pool for `replica`, with `settings` overriding those of the endpoint.

        If the endpoint swaps models, only one such pool is open at a time.
        """
        endpoint = self.endpoint.model_copy(update=settings)
        url = self._urls[self.replicas.index(replica)]
        async with self._swap_lock, Pool(self.name, endpoint, [url], transport=self._transport) as pool:
            yield pool

    def stop(self) -> None:
        """Make waiting and future requests raise RequestAborted. Those in flight finish without retries."""
        self._reasoning_detectors.stop_waiting()
        self._dispatcher.close()

    def get_status(self) -> dict[str, Any]:
        """Return the pool's state as JSON-compatible data, for the progress display and `status`."""
        dispatcher, queues = self._dispatcher, self._dispatcher.queues.values()
        routes = [route for queue in queues for route in queue.routes]
        down_replicas = {route.replica for route in routes if route.is_down}
        limit = sum(
            min(queue.limiter.concurrency, sum(route.limit for route in queue.routes)) for queue in queues
        )
        outages = [
            self._describe_outage(queue) for queue in queues if all(route.is_down for route in queue.routes)
        ]
        status = {
            "limit": int(min(limit, dispatcher.capacity)) if queues else dispatcher.capacity,
            "in_flight": dispatcher.in_flight,
            "waiting": sum(queue.backlog for queue in queues),
            "queued_at_server": round(sum(route.queued_at_server for route in routes)),
            "replicas_up": len(self.replicas) - len(down_replicas),
            "replicas_down": len(down_replicas),
            "urls_down": sorted(replica.url for replica in down_replicas),
            "outage_seconds": max((outage["seconds"] for outage in outages), default=0.0),
            "outages": outages,
            "retries": self._retry_count,
            "limits": {queue.name: queue.limiter.state.value for queue in queues},
            "paced_per_minute": {
                queue.name: rate for queue in queues if (rate := queue.limiter.requests_per_minute)
            },
        }
        if self.endpoint.swap:
            swapper = self._swapper
            status.update(
                loaded=dispatcher.loaded_model, loading=swapper.loading_model, swaps=swapper.swap_count
            )
        return status

    def _describe_outage(self, queue: ModelQueue) -> dict[str, Any]:
        """Return the status entry for a `queue` whose routes are all down."""
        latest = min(queue.routes, key=lambda route: route.outage_seconds)
        start_time = time.time() - latest.outage_seconds
        return {
            "endpoint": self.name,
            "model": queue.name,
            "urls": [route.replica.url for route in queue.routes],
            "reason": latest.outage_reason,
            "seconds": round(latest.outage_seconds, 1),
            "since": start_time,  # Unix time.
            "gives_up_at": start_time + self.endpoint.outage_seconds,
        }

    def get_cost_bounds(self, model: Model) -> list[CostBound]:
        """Return the limit on what each replica can bill for one call to `model`."""
        return [
            replica.dialect.get_cost_bound(model, replica.dialect.find_model(replica.listing, model.name))
            for replica in self.replicas
        ]

    def find_isolated_groups(self) -> list[Hashable]:
        """Return the groups whose requests to some model are failing while no other group's are."""
        queues = self._dispatcher.queues.values()
        return [group for queue in queues for group in queue.groups.find_isolated_groups()]

    def redact_name(self, name: str) -> str:
        """Return a model or host `name` from the server, redacted as it would be in a Completion."""
        return self._redactor.redact_name(name)

    def redact_message(self, message: str) -> str:
        return self._redactor.redact_message(message)

    def _emit_event(self, name: str, details: dict[str, Any]) -> None:
        if self._on_event:
            self._on_event(name, {"endpoint": self.name} | details)
