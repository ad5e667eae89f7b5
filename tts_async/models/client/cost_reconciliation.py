"""Replaces the reservation of an attempt without a usable response with the amount that was billed."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from tts_async.config.job import Job
from tts_async.errors import TtsError
from tts_async.models.client.budget import Budget, Reservation, RowSink
from tts_async.models.client.endpoints import EndpointPools
from tts_async.models.client.usage_totals import UNANSWERED_STAGE, UsageTotals
from tts_async.models.types import RequestAborted
from tts_async.utils.tasks import open_task_group

# A provider reports the cost only some seconds after the call has ended.
LOOKUP_DELAYS_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 16)
_MAX_CONCURRENT_LOOKUPS = 16


class CostReconciler:
    """Records the provider's id for each attempt, and looks up the attempt's cost if no response arrives."""

    def __init__(
        self,
        job: Job,
        endpoints: EndpointPools,
        budget: Budget,
        totals: UsageTotals,
        sink: RowSink,
        tasks: TaskGroup,
    ) -> None:
        self._job, self._endpoints, self._budget = job, endpoints, budget
        self._totals, self._sink, self._tasks = totals, sink, tasks
        self._write_offs = totals.write_offs
        self._lookup_scopes: set[anyio.CancelScope] = set()
        self._semaphore = anyio.Semaphore(_MAX_CONCURRENT_LOOKUPS)

    @property
    def pending_count(self) -> int:
        return len(self._lookup_scopes)

    def record_response_id(self, reservation: Reservation, model: str, response_id: str) -> None:
        """Store `response_id` with `reservation`, so that the next run can look up the cost after a kill."""
        row = {"key": reservation.key, "usd": 0.0, "drawn": model, "call_id": response_id}
        self._sink("reservations", row)

    def start_lookup(self, reservation: Reservation, model: str, response_id: str) -> None:
        """Look up the cost of `response_id` in the background, and then close `reservation`.

        The reservation stays open until then, so other calls wait for its funds instead of being refused.
        """
        self._lookup_scopes.add(scope := anyio.CancelScope())
        self._tasks.start_soon(self._poll_cost, reservation, model, response_id, scope)

    def cancel_lookups(self) -> None:
        """Cancel the pending lookups. The next run repeats them."""
        for scope in self._lookup_scopes:
            scope.cancel()

    async def reconcile_write_offs(self) -> float:
        """Look up the cost of the attempts that earlier runs wrote off. Return the USD that this frees."""
        initial_remaining_usd = self._budget.remaining_usd
        write_offs, self._write_offs = self._write_offs, []

        async def reconcile_write_off(reservation: Reservation, model: str, response_id: str) -> None:
            if (cost := await self._fetch_cost(model, response_id)) is not None:
                self._budget.correct_write_off(reservation.usd, cost)
                self.record_cost(reservation, model, cost)

        async with open_task_group() as tasks:
            for key, usd, model, response_id in write_offs:
                tasks.start_soon(reconcile_write_off, Reservation(key, usd), model, response_id)
        return 0.0 if self._budget.limit_usd is None else self._budget.remaining_usd - initial_remaining_usd

    async def _poll_cost(
        self, reservation: Reservation, model: str, response_id: str, scope: anyio.CancelScope
    ) -> None:
        """Poll for the cost of `response_id`, and then settle `reservation`.

        If it stays unknown, or `scope` is cancelled, the whole reservation becomes unconfirmed spend.
        """
        cost = None
        with scope:
            for delay in LOOKUP_DELAYS_SECONDS:
                await anyio.sleep(delay)
                while self._has_outage(model):
                    await anyio.sleep(1)
                if (cost := await self._fetch_cost(model, response_id)) is not None:
                    break
        self._lookup_scopes.remove(scope)
        self._budget.settle(reservation, cost)
        if cost is not None:
            self.record_cost(reservation, model, cost)

    def _has_outage(self, model: str) -> bool:
        pool = self._endpoints.open_pools.get(self._job.models[model].endpoint)
        return bool(pool and pool.get_status()["outages"])

    async def _fetch_cost(self, model: str, response_id: str) -> float | None:
        with suppress(KeyError, RequestAborted, TtsError):
            async with self._semaphore:
                pool = await self._endpoints.get_pool(self._job.models[model].endpoint)
                return await pool.fetch_cost(response_id)
        return None

    def record_cost(self, reservation: Reservation, model: str, cost: float) -> None:
        """Add `cost` to the totals, and store a row that corrects the amount of `reservation` to `cost`."""
        self._totals.get_sums(UNANSWERED_STAGE, model, role="").usd += cost
        row = {"key": reservation.key, "usd": cost - reservation.usd, "drawn": model, "confirmed": True}
        # If the disk is full, the stored reservation still counts, and the next call reports the error.
        with suppress(TtsError):
            self._sink("reservations", row)
