"""Assigns an endpoint's concurrency slots to waiting requests, in priority order."""

import asyncio
import heapq
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
from aiolimiter import AsyncLimiter
from anyio.abc import TaskGroup

from tts_async.config.endpoint import Endpoint
from tts_async.models.pool.adaptive_limiter import AdaptiveLimiter, LimiterState
from tts_async.models.pool.calls import PendingCall
from tts_async.models.pool.failure_groups import FailureGroups
from tts_async.models.pool.routes import Route, choose_route
from tts_async.models.types import RequestAborted

# A released slot is held for this many event loop iterations, so that the next request of the same chain has
# time to join the queue and compete for it.
_RELEASE_DELAY_ITERATIONS = 4
_QUOTA_STEP_SECONDS = 0.05  # A `_Quota` repays its debt in steps of this duration.
_MAX_CREDIT_STEPS = 60  # Refunds can make a quota's debt negative by at most this many steps.


@dataclass(slots=True)
class Permit:
    """Permission to send one request attempt on `route`."""

    queue: ModelQueue
    route: Route
    serial: int  # The attempt's sequence number among those of its model.
    route_serial: int  # The same, among those of its route.
    concurrent_count: int  # The model's other requests in flight when the permit was granted.
    route_concurrent_count: int  # The same, for its route.
    granted_at: float
    charged_tokens: float = 0.0  # Charged to the `tokens_per_minute` quota so far.


class _Waiter(NamedTuple):
    priority: float
    arrival: int  # A sequence number, which breaks ties.
    future: asyncio.Future[Permit]
    affinity: int
    failed_route: Route | None  # The route of the previous attempt, which is avoided if possible.


class ModelQueue:
    """The requests for one model at one endpoint. With a queue each, a throttled model delays no other."""

    def __init__(self, name: str, routes: list[Route], limiter: AdaptiveLimiter, *, persistent: bool) -> None:
        self.name = name
        self.routes = routes
        self.limiter = limiter
        self.persistent = persistent
        self.groups = FailureGroups(self._reset_limits)
        self.in_flight = 0
        self.success_count = 0
        self.last_success_sent_at = 0.0  # The latest send time of any successful request.
        self.mean_output_tokens: float | None = None  # A moving average.
        self.error: Exception | None = None  # Set once the queue is closed.
        self.waiters: list[_Waiter] = []  # A heap.
        self._retry_timers: dict[asyncio.Future[Permit], asyncio.TimerHandle] = {}

    @property
    def backlog(self) -> int:
        """The number of requests that wait for a slot or for a retry."""
        return len(self.waiters) + len(self._retry_timers)

    def add_waiter(self, waiter: _Waiter) -> None:
        if self._retry_timers:
            self._retry_timers.pop(waiter.future, None)
        heapq.heappush(self.waiters, waiter)

    def add_retry_timer(self, waiter: _Waiter, timer: asyncio.TimerHandle) -> None:
        self._retry_timers[waiter.future] = timer

    def find_first_arrival(self) -> float:
        """Return the arrival number of the request that has waited longest, or infinity if none waits."""
        return min((waiter.arrival for waiter in self.waiters if not waiter.future.done()), default=math.inf)

    def has_capacity(self) -> bool:
        if self.in_flight < self.limiter.concurrency:
            for route in self.routes:
                if route.has_capacity():
                    return True
        return False

    def grant_permit(self, now: float) -> Permit | None:
        """Give the next waiter a permit and return it. Return None if that waiter was cancelled."""
        route = choose_route(self.routes, self.waiters[0].affinity, self.waiters[0].failed_route)
        # A model that fails every request is tested with random ones. In priority order, a few requests that
        # always fail could keep it down forever.
        if route.is_down or self.limiter.state is LimiterState.SHUT:
            waiter = self.waiters.pop(random.randrange(len(self.waiters)))
            heapq.heapify(self.waiters)
        else:
            waiter = heapq.heappop(self.waiters)
        if waiter.future.done():
            return None
        permit = Permit(
            self,
            route,
            concurrent_count=self.in_flight,
            route_concurrent_count=route.in_flight,
            serial=self.limiter.record_send(now),
            route_serial=route.acquire_slot(),
            granted_at=now,
        )
        self.in_flight += 1
        waiter.future.set_result(permit)
        return permit

    def release_permit(self, permit: Permit) -> None:
        self.in_flight -= 1
        permit.route.release_slot()

    def record_success(self, permit: Permit, latency: float, output_tokens: int | None) -> None:
        """Report a response to the limiter and the route, and update the speed and length estimates."""
        self.success_count += 1
        self.limiter.record_success()
        self.last_success_sent_at = max(self.last_success_sent_at, permit.granted_at)
        permit.route.record_success(permit.granted_at)
        if len(self.routes) > 1:
            fastest = min(route.speed.seconds_per_token for route in self.routes)
            concurrency = permit.route_concurrent_count + 1
            permit.route.speed.record_response(latency, output_tokens or 1, concurrency, fastest)
        if output_tokens is not None:
            mean = self.mean_output_tokens or 0.0
            # The exact mean of the first 50 responses, and then an exponential moving average.
            self.mean_output_tokens = mean + (output_tokens - mean) / min(self.success_count, 50)

    def record_probe_success(self, permit: Permit) -> None:
        self.last_success_sent_at = max(self.last_success_sent_at, permit.granted_at)
        permit.route.end_outage()

    def _reset_limits(self) -> None:
        """Discard the rate limits and outages that were inferred from failed requests."""
        self.limiter.reset_estimates()
        for route in self.routes:
            route.end_outage()

    def close(self, error: Exception) -> None:
        """Make waiting requests raise `error`, and future ones too unless the queue is persistent.

        If the queue is already closed, the first error is kept. RequestAborted closes any queue.
        """
        if not self.persistent or isinstance(error, RequestAborted):
            self.error = error = self.error or error
            for route in self.routes:
                route.cancel_recovery()
        for timer in self._retry_timers.values():
            timer.cancel()
        for future in [*self._retry_timers, *(waiter.future for waiter in self.waiters)]:
            if not future.done():
                future.set_exception(copy(error))
        self.waiters.clear()
        self._retry_timers.clear()

    def raise_if_closed(self) -> None:
        if self.error:
            raise copy(self.error)  # One instance raised by every request would accumulate tracebacks.


class Dispatcher:
    """The source of permits, granted while the endpoint, its quotas, the model and a route have capacity.

    It runs in event loop callbacks, with one future per waiting request. One callback handles all requests
    that arrived or finished in the same loop iteration.
    """

    def __init__(self, endpoint: Endpoint, capacity: int, tasks: TaskGroup) -> None:
        self.queues: dict[str, ModelQueue] = {}
        self.capacity = capacity
        self.is_closed = False
        self.in_flight = 0
        self.loaded_model: str | None = None  # If the endpoint swaps models, only this one gets permits.
        self._swaps_models = bool(endpoint.swap)
        requests, tokens = endpoint.requests_per_minute, endpoint.tokens_per_minute
        self._request_quota = _Quota(requests, tasks, self.schedule_dispatch) if requests else None
        self._token_quota = _Quota(tokens, tasks, self.schedule_dispatch) if tokens else None
        self._quotas = [quota for quota in (self._request_quota, self._token_quota) if quota]
        self._last_token_estimate = self._token_quota.step if self._token_quota else 0.0
        self._loop = asyncio.get_running_loop()
        self._arrivals = itertools.count()
        # The permits released in each of the latest loop iterations, oldest first.
        self._released: deque[list[Permit]] = deque([] for _ in range(_RELEASE_DELAY_ITERATIONS))
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None

    def set_loaded_model(self, model_name: str | None) -> None:
        self.loaded_model = model_name
        self.schedule_dispatch()

    async def acquire_permit(
        self,
        queue: ModelQueue,
        call: PendingCall[Any],
        delay: float,
        failed_route: Route | None,
    ) -> Permit:
        """Join `queue` after `delay` seconds, and wait for a permit to send `call`.

        `failed_route` is the route of the previous attempt, which is avoided if possible.
        """
        queue.raise_if_closed()
        future: asyncio.Future[Permit] = self._loop.create_future()
        request = call.request
        priority: float = request.priority
        if call.probed_error:  # A probe goes first, because it decides whether the model must stop.
            priority = -math.inf
        elif call.is_deferred:
            priority = max([priority, *(waiter.priority for waiter in queue.waiters)])
        waiter = _Waiter(priority, next(self._arrivals), future, request.affinity, failed_route)
        if delay:
            queue.add_retry_timer(waiter, self._loop.call_later(delay, self._enqueue_waiter, queue, waiter))
        else:
            self._enqueue_waiter(queue, waiter)
        try:
            return await future
        except asyncio.CancelledError:
            # The permit may have been granted just before the cancellation.
            if future.done() and not future.cancelled() and not future.exception():
                self.release_permit(future.result())
            raise

    def _enqueue_waiter(self, queue: ModelQueue, waiter: _Waiter) -> None:
        queue.add_waiter(waiter)
        self.schedule_dispatch()

    def release_permit(self, permit: Permit) -> None:
        """Free the slot of `permit` after `_RELEASE_DELAY_ITERATIONS` event loop iterations."""
        self._released[-1].append(permit)
        self.schedule_dispatch()

    def charge_tokens(self, permit: Permit, tokens: float) -> None:
        """Charge `tokens` to the token quota, replacing the earlier estimate for `permit`."""
        if self._token_quota:
            self._token_quota.add_charge(tokens - permit.charged_tokens)
            permit.charged_tokens = tokens
            self._last_token_estimate = tokens or self._last_token_estimate

    def schedule_dispatch(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._dispatch_permits)

    def _dispatch_permits(self) -> None:
        """Free the slots whose release delay has passed, and grant as many permits as the limits allow."""
        self._is_scheduled = False
        self._released.append([])
        for released in self._released.popleft():
            self.in_flight -= 1
            released.queue.release_permit(released)
        if any(self._released):
            self.schedule_dispatch()
        now = time.monotonic()
        while self.in_flight < self.capacity and (queue := self._select_queue(now)):
            if permit := queue.grant_permit(now):
                self.in_flight += 1
                if self._request_quota:
                    self._request_quota.add_charge(1)
                self.charge_tokens(permit, self._last_token_estimate)  # Its prompt is not rendered yet.

    def _select_queue(self, now: float) -> ModelQueue | None:
        """Return the queue with the most urgent request that may be sent `now`, or None.

        If only rate limiters hold requests back, set a timer for the earliest of them.
        """
        for quota in self._quotas:
            if not quota.is_available:
                return None
        best = None
        next_send_time = math.inf
        for queue in self.queues.values():
            is_loaded = not self._swaps_models or queue.name == self.loaded_model
            if not (queue.waiters and is_loaded and queue.has_capacity()):
                continue
            if queue.limiter.next_send_time > now:
                next_send_time = min(next_send_time, queue.limiter.next_send_time)
            elif best is None or queue.waiters[0] < best.waiters[0]:
                best = queue
        if best is None and next_send_time < math.inf:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(max(next_send_time - now, 0.001), self.schedule_dispatch)
        return best

    def close(self) -> None:
        """Make the waiting and future requests of every queue raise RequestAborted."""
        self.is_closed = True
        if self._timer:
            self._timer.cancel()
        for queue in self.queues.values():
            queue.close(RequestAborted())


class _Quota:
    """A configured limit on requests or tokens per minute.

    A request is sent first and creates a debt, which is repaid in steps before the next request is sent. So
    a request of any size gets its turn. With aiolimiter alone, small requests would starve a large one.
    """

    def __init__(self, per_minute: float, tasks: TaskGroup, on_available: Callable[[], None]) -> None:
        self.step = per_minute / 60 * _QUOTA_STEP_SECONDS
        # The second step of capacity compensates for late timers.
        self._limiter = AsyncLimiter(2 * self.step, 2 * _QUOTA_STEP_SECONDS)
        self._debt = 0.0
        self._in_debt = anyio.Event()
        self._on_available = on_available
        tasks.start_soon(self._repay_debt)

    @property
    def is_available(self) -> bool:
        return self._debt < self.step

    def add_charge(self, amount: float) -> None:
        """Add `amount` to the debt. A negative amount refunds an overestimate."""
        self._debt = max(self._debt + amount, -_MAX_CREDIT_STEPS * self.step)
        if self.is_available:
            self._on_available()
        else:
            self._in_debt.set()

    async def _repay_debt(self) -> None:
        while True:
            await self._in_debt.wait()
            while not self.is_available:
                await self._limiter.acquire(self.step)
                self._debt -= self.step
            self._in_debt = anyio.Event()
            self._on_available()
