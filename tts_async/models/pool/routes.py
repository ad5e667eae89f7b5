"""Load balancing. A route is one model on one replica, with its load, speed and health."""

import math
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.pool.adaptive_limiter import FailureStreak
from tts_async.models.pool.replica import Replica
from tts_async.models.pool.server_metrics import QueueLimit
from tts_async.models.pool.truncation import EmbeddingLimit
from tts_async.models.providers.base import Adaptations
from tts_async.models.types import EventCallback

_MIN_COOLDOWN_SECONDS, _MAX_COOLDOWN_SECONDS = 0.1, 5.0
# After a cooldown: the additional requests that may be in flight, and the time in which they must not fail.
_TRIAL_REQUESTS, _TRIAL_SECONDS = 2, 1.0
_SPEED_DECAY = 0.95  # A route's speed reflects about its last 20 responses.
_MIN_SPEED_SAMPLES = 4
_SLOWDOWN_THRESHOLD = 1.5  # A smaller ratio between two routes' speeds is treated as noise.


class Route:
    """One model on one replica, with a circuit breaker.

    A failing route is marked down. After a cooldown it gets a few trial requests, and it is marked up again
    if they do not fail.
    """

    def __init__(
        self,
        replica: Replica,
        model_name: str,
        tasks: TaskGroup,
        on_change: Callable[[], None],
        on_event: EventCallback,
    ) -> None:
        self.replica = replica
        self.in_flight = 0
        self.has_succeeded = False
        self.is_down = False
        self.outage_reason = ""
        self.adaptations: Adaptations = ()  # Those that this server was found to need.
        self.failure_streak = FailureStreak()
        self.queue_limit = QueueLimit()  # Used if the server has a separate queue for each model.
        self.speed = SpeedEstimator()
        self.embedding_limit = EmbeddingLimit()
        self._sent_count = 0
        self._breaker_limit = math.inf  # Concurrency: 0 during a cooldown, and small during a trial.
        self._cooldown_seconds = _MIN_COOLDOWN_SECONDS
        self._down_since = self._earlier_outage_seconds = 0.0
        self._recovery_scope: anyio.CancelScope | None = None
        self._tasks, self._on_change, self._on_event = tasks, on_change, on_event
        self._event_fields = {"url": replica.url, "model": model_name}

    @property
    def limit(self) -> float:
        """The current maximum number of requests in flight."""
        replica_limit = self.replica.queue_limit
        return min(self._breaker_limit, self.queue_limit.max_in_flight, replica_limit.max_in_flight)

    @property
    def queued_at_server(self) -> float:
        """The estimated number of this route's requests that wait in the server's queue."""
        replica_limit = self.replica.queue_limit
        return self.in_flight * max(self.queue_limit.waiting_fraction, replica_limit.waiting_fraction)

    def has_capacity(self) -> bool:
        return (
            self.in_flight < self._breaker_limit
            and self.in_flight < self.queue_limit.max_in_flight
            and self.replica.in_flight < self.replica.queue_limit.max_in_flight
        )

    @property
    def outage_seconds(self) -> float:
        """The total time that the route has been down since its last successful response."""
        return self._earlier_outage_seconds + (time.monotonic() - self._down_since if self.is_down else 0.0)

    def acquire_slot(self) -> int:
        """Count one more request in flight, and return its serial number."""
        self.in_flight += 1
        self.replica.in_flight += 1
        self._sent_count += 1
        return self._sent_count

    def release_slot(self) -> None:
        self.in_flight -= 1
        self.replica.in_flight -= 1

    async def check_health(self) -> ProviderError | None:
        return await self.replica.check_health(self._tasks)

    def add_adaptations(self, adaptations: Adaptations) -> None:
        """Apply `adaptations` to all later requests on this route."""
        if new_adaptations := tuple(name for name in adaptations if name not in self.adaptations):
            self.adaptations += new_adaptations
            self._on_event("adapted", self._event_fields | {"changes": list(new_adaptations)})

    def record_success(self, sent_at: float) -> None:
        """Record that a request sent at `sent_at` succeeded, which ends an outage that began before then."""
        if self.is_down:
            if sent_at < self._down_since:  # A server that is shutting down still finishes earlier requests.
                return
            self.end_outage()
        self.has_succeeded = True
        self._earlier_outage_seconds = 0.0
        self._cooldown_seconds = _MIN_COOLDOWN_SECONDS

    def end_outage(self) -> None:
        if self.is_down:
            self.cancel_recovery()
            self._mark_up()

    def mark_down(self, reason: str) -> None:
        """Stop sending requests on this route and start a cooldown, unless one is in progress."""
        if self._breaker_limit == 0:
            return
        if not self.is_down:
            self.is_down = True
            self._down_since = time.monotonic()
            self._on_event("replica_down", self._event_fields | {"reason": reason})
        self.cancel_recovery()
        self._breaker_limit = 0
        self.outage_reason = reason
        self._recovery_scope = anyio.CancelScope()
        self._tasks.start_soon(self._run_recovery, self._recovery_scope)

    async def _run_recovery(self, scope: anyio.CancelScope) -> None:
        """Wait until the server is healthy, allow trial requests, and mark the route up unless cancelled."""
        with scope:
            while self._breaker_limit == 0:
                await anyio.sleep(self._cooldown_seconds)
                self._cooldown_seconds = min(self._cooldown_seconds * 1.5, _MAX_COOLDOWN_SECONDS)
                outage = await self.check_health()
                if scope.cancel_called:
                    return
                # A gateway's status says little about the model behind it, so real requests decide.
                if outage is None or outage.cause is ErrorCause.UNAVAILABLE:
                    self._breaker_limit = self.in_flight + _TRIAL_REQUESTS
                self._on_change()
            # A long generation returns nothing for minutes, so a trial passes if it does not fail quickly.
            initial_sent_count = self._sent_count
            while self._sent_count == initial_sent_count:
                await anyio.sleep(_TRIAL_SECONDS)
            await anyio.sleep(_TRIAL_SECONDS)
            if not scope.cancel_called:
                self._mark_up()

    def _mark_up(self) -> None:
        self._on_event("replica_up", self._event_fields | {"outage_seconds": round(self.outage_seconds, 1)})
        self._earlier_outage_seconds = self.outage_seconds
        self.is_down = False
        self._breaker_limit = math.inf
        self._on_change()

    def cancel_recovery(self) -> None:
        if self._recovery_scope:
            self._recovery_scope.cancel()


class SpeedEstimator:
    """A route's recent time per token, and the number of concurrent requests that this implies it can run."""

    def __init__(self) -> None:
        self.seconds_per_token = math.inf
        # The requests that the route can run, plus a few to queue. Infinite until the route has been slow.
        self.capacity = math.inf
        self._response_count = 0
        self._seconds = self._tokens = self._weighted_concurrency = 0.0  # Exponentially decaying sums.

    def record_response(self, latency: float, tokens: int, concurrency: int, fastest: float) -> None:
        """Record a response of `tokens` tokens that was sent with `concurrency` requests in flight.

        `fastest` is the lowest `seconds_per_token` of any route.
        """
        self._response_count += 1
        self._seconds = self._seconds * _SPEED_DECAY + latency
        self._tokens = self._tokens * _SPEED_DECAY + tokens
        self._weighted_concurrency = self._weighted_concurrency * _SPEED_DECAY + concurrency * tokens
        if self._response_count < _MIN_SPEED_SAMPLES or not self._seconds:
            return
        self.seconds_per_token = self._seconds / self._tokens
        mean_concurrency = self._weighted_concurrency / self._tokens
        # By Little's law, this many requests at the fastest route's speed give the same throughput.
        running = mean_concurrency * min(1, fastest / self.seconds_per_token)
        capacity = 1.25 * running + 2  # The margin keeps the server's queue from emptying.
        is_slow = self.seconds_per_token > _SLOWDOWN_THRESHOLD * fastest and concurrency >= _MIN_SPEED_SAMPLES
        if is_slow or capacity > self.capacity:
            self.capacity = capacity


def choose_route(routes: list[Route], affinity: int, failed_route: Route | None) -> Route:
    """Return the least loaded route with capacity, or the route for `affinity` if its load is similar.

    `failed_route` is chosen only if no other route has capacity.
    """
    if len(routes) == 1:
        return routes[0]
    candidates = [route for route in routes if route.has_capacity()]
    candidates = [route for route in candidates if route is not failed_route] or candidates
    # A server without queue metrics is assumed to queue requests if it is slower than the others. If every
    # route is at its estimated capacity, the fastest takes the excess.
    unsaturated = [
        route for route in candidates if route.limit < math.inf or route.in_flight < route.speed.capacity
    ]
    candidates = unsaturated or [min(candidates, key=lambda route: route.speed.seconds_per_token)]
    least_loaded = min(candidates, key=lambda route: route.replica.in_flight)
    preferred = routes[affinity % len(routes)]
    # At most an eighth more requests than the least loaded replica, plus one.
    has_similar_load = preferred.replica.in_flight <= least_loaded.replica.in_flight * 1.125 + 1
    return preferred if preferred in candidates and has_similar_load else least_loaded
