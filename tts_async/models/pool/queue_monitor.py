"""Polls a replica's queue metrics, and applies them to its concurrency limits."""

from collections import Counter
from contextlib import suppress

import anyio

from tts_async.models.errors import ProviderError
from tts_async.models.pool.dispatcher import Dispatcher
from tts_async.models.pool.replica import Replica
from tts_async.models.pool.server_metrics import QueueMetrics

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.05, 0.5


class QueueMonitor:
    """The poller that limits the requests of `dispatcher` to what `replica` can run, plus a short queue."""

    def __init__(self, replica: Replica, dispatcher: Dispatcher) -> None:
        self._replica, self._dispatcher = replica, dispatcher
        self._model_names: list[str] = []  # Those in the latest metrics.

    async def poll_metrics(self) -> None:
        """Update the limits while requests are in flight. Return if the server has no queue metrics."""
        interval = _MIN_POLL_SECONDS
        has_metrics = False
        previous_running = 0
        while not self._dispatcher.is_closed:
            await anyio.sleep(interval)
            if not self._replica.in_flight:
                continue
            interval = min(interval * 1.5, _MAX_POLL_SECONDS)
            if (metrics := await self._fetch_metrics()) is None:
                self._assume_empty_queues()
                continue
            self._model_names = list(metrics.waiting)
            self._update_limits(metrics)
            has_metrics = has_metrics or bool(metrics.waiting)
            if not has_metrics:
                return
            running = metrics.running.total()
            # Poll quickly while the running requests grow by over 20%, and by more than two.
            if running > previous_running + max(2, previous_running // 5):
                interval = _MIN_POLL_SECONDS
            previous_running = running

    async def _fetch_metrics(self) -> QueueMetrics | None:
        """Return the metrics, or None if the request fails. While it is slow, the limits keep growing."""

        async def raise_limits_periodically() -> None:
            while True:
                await anyio.sleep(_MAX_POLL_SECONDS)
                self._assume_empty_queues()

        metrics = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(raise_limits_periodically)
            with suppress(ProviderError):
                metrics = await self._replica.fetch_queue_metrics()
            tasks.cancel_scope.cancel()
        return metrics

    def _assume_empty_queues(self) -> None:
        """Raise the limits as if nothing were waiting, because a proxy may fail or delay only /metrics."""
        waiting = Counter(dict.fromkeys(self._model_names, 0))
        self._update_limits(QueueMetrics(waiting, running=Counter()))

    def _update_limits(self, metrics: QueueMetrics) -> None:
        """Adjust the limits of the replica and of its routes to the request counts in `metrics`."""
        replica, (waiting, running) = self._replica, metrics
        if len(waiting) == 1:  # The server has one queue for all its models.
            replica.queue_limit.update_limit(waiting.total(), running.total(), replica.in_flight)
        else:
            replica.queue_limit.remove_limit()
        for name, queue in self._dispatcher.queues.items():
            route = next(route for route in queue.routes if route.replica is replica)
            if name in waiting:
                route.queue_limit.update_limit(waiting[name], running[name], route.in_flight)
            else:
                route.queue_limit.remove_limit()
        self._dispatcher.schedule_dispatch()
