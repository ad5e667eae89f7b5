"""The client through which every stage and command calls a model."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from tts_async.config.job import Job
from tts_async.errors import TtsError
from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.models.client.budget import Budget, RowSink, discard_row
from tts_async.models.client.call import Call, CallContext, Request
from tts_async.models.client.cost_control import CostController
from tts_async.models.client.cost_reconciliation import CostReconciler
from tts_async.models.client.endpoints import EndpointPools, make_redacted_setting_error
from tts_async.models.client.held_responses import HeldResponses
from tts_async.models.client.recorder import CallRecorder
from tts_async.models.client.usage_totals import UsageTotals
from tts_async.models.client.write_off_limiter import WriteOffLimiter
from tts_async.models.pool.pool import Pool
from tts_async.models.types import CallFailed, Completion, EventCallback, RequestAborted, Usage
from tts_async.utils.tasks import open_task_group

_REQUEST_BATCH_SIZE = 512
_COST_LOOKUP_TIMEOUT_SECONDS = 3

type ResponseCallback = Callable[[Call, Completion], None]


class Client:
    """The dispatcher of requests to `endpoints`. Each is charged to `budget`, and `recorder` stores it.

    A call without a response raises CallFailed if it failed, or RequestAborted if it was not sent or was
    abandoned. Events: `call_failed`, `stopped`, `simulated`, `overrun`, `server_starting`, and the pools'.
    """

    def __init__(
        self,
        job: Job,
        endpoints: EndpointPools,
        budget: Budget,
        costs: CostController,
        recorder: CallRecorder,
        reconciler: CostReconciler,
        on_event: EventCallback,
        *,
        held_responses: HeldResponses | None = None,
        is_child: bool = False,
        stores_messages: bool = True,
    ) -> None:
        self.endpoints = endpoints
        self.budget = budget
        self.costs = costs
        self.reconciler = reconciler
        self.totals = recorder.totals
        self.stopped = False
        self.error: TtsError | None = None  # The error that stopped the client, if any.
        self._job = job
        self._recorder = recorder
        self._on_event = on_event
        self._held_responses = held_responses  # None if no call is ever resumed.
        write_offs = WriteOffLimiter(budget.root_limit_usd)
        self._context = CallContext(
            budget, costs, reconciler, write_offs, is_child=is_child, stores_messages=stores_messages
        )
        self._active_count = 0
        self._idle = asyncio.Event()

    def create_child(self, budget: Budget, sink: RowSink, *, stores_messages: bool) -> Client:
        """Return a client that spends from `budget`, and writes its rows to `sink`.

        It shares this client's connections, totals and overrun factors. Stopping it stops no other client.
        """
        return Client(
            self._job,
            self.endpoints,
            budget,
            self.costs,
            self._recorder.with_sink(sink),
            self.reconciler,
            self._on_event,
            is_child=True,
            stores_messages=stores_messages,
        )

    async def chat(self, request: Request, on_response: ResponseCallback | None = None) -> Reply:
        """Send `request`, record its response and return it. `on_response` sees the response first.

        If an earlier session received the response but was killed before storing it, nothing is sent.
        """
        call = Call(request, self._job.models[request.model], self._context, is_chat=True)
        held_responses = self._held_responses
        held = held_responses.load_response(call) if held_responses else None

        def fetch_completion(pool: Pool) -> Awaitable[Completion]:
            if held:
                return pool.classify_held_response(call.model, held.completion)
            on_wait = partial(held_responses.save_response, call) if held_responses else None
            return pool.chat(call, on_wait)

        completion = await self._execute_call(call, fetch_completion)
        if on_response:
            on_response(call, completion)
        cost = call.settle_attempt(completion)
        if held:  # The stored row names the earlier reservation, so that it no longer counts as a write-off.
            call.reservation = held.reservation
        try:
            reply = self._recorder.record_completion(call, completion, cost)
        except TtsError as error:
            self._abort(error)
        if held_responses:
            held_responses.delete_response(call)
        return reply

    async def chat_all(self, requests: Iterable[Request]) -> None:
        """Send `requests` in order, until the budget refuses one. The responses go only to the sink.

        `requests` is iterated in a worker thread, so it may read from disk.
        """
        await self.reconciler.reconcile_write_offs()
        remaining = iter(requests)
        initial_refusal_count = self.budget.refusal_count
        priorities = count(1)
        semaphores: dict[str, asyncio.Semaphore] = {}

        async def send_request(request: Request) -> None:
            with suppress(CallFailed, RequestAborted):
                await self.chat(request)
            semaphores[request.model].release()

        async with open_task_group() as tasks:
            while batch := await to_thread.run_sync(list, islice(remaining, _REQUEST_BATCH_SIZE)):
                for request in batch:
                    if (model := request.model) not in semaphores:
                        # Twice the concurrency, so that a request is queued whenever a slot is released.
                        semaphores[model] = asyncio.Semaphore(2 * self.get_max_concurrency(model))
                    await semaphores[model].acquire()
                    if self.stopped or self.budget.refusal_count > initial_refusal_count:
                        return
                    request.priority = next(priorities)
                    tasks.start_soon(send_request, request)

    async def embed(self, key: int, model: str, texts: list[str]) -> list[list[float]]:
        """Return a vector from `model` for each of `texts`, and record the call under `key`."""
        messages = [Message("user", text) for text in texts]
        request = Request(key=key, stage="embed", role="embed", model=model, messages=lambda: messages)
        call = Call(request, self._job.models[model], self._context, is_chat=False)
        embeddings = await self._execute_call(call, lambda pool: pool.embed(call, texts))
        cost = call.settle_attempt(embeddings)
        try:
            self._recorder.record_usage(call, embeddings, cost)
        except TtsError as error:
            self._abort(error)
        return embeddings.vectors

    def get_max_concurrency(self, model: str) -> int:
        return self._job.endpoints[self._job.models[model].endpoint].max_concurrency

    def find_isolated_groups(self) -> set[Hashable]:
        """Return the failure groups whose requests are failing while no other group's are."""
        return {group for pool in self.endpoints.open_pools.values() for group in pool.find_isolated_groups()}

    def stop(self, error: TtsError | None = None) -> None:
        """Stop sending, optionally because of `error`.

        Calls in flight are billed anyway, so they continue until their tasks are cancelled.
        """
        self.stopped = True
        if not self._context.is_child:
            self.endpoints.stop()
            self.reconciler.cancel_lookups()
        self.budget.stop()
        if error and not self.error:
            self.error = type(error)(self._recorder.redact_message(str(error)))
            self._on_event("stopped", {"reason": str(self.error)})

    async def drain(self) -> None:
        """Wait for calls that outlived their caller, and then briefly for pending cost lookups.

        A call outlives its caller if, for example, one of several gathered calls fails.
        """
        while self._active_count:
            self._idle.clear()
            await self._idle.wait()
        with anyio.move_on_after(_COST_LOOKUP_TIMEOUT_SECONDS):
            while self.reconciler.pending_count and not (self.stopped or self._context.is_child):
                await anyio.sleep(0.05)

    async def close(self) -> None:
        """Cancel the cost lookups, and close all connections and local servers."""
        self.reconciler.cancel_lookups()
        await self.endpoints.close()

    def store_row(self, table: str, row: Mapping[str, object]) -> None:
        """Write `row` to the sink. If that fails, stop the client and raise RequestAborted."""
        try:
            self._recorder.sink(table, row)
        except TtsError as error:
            self._abort(error)

    def record_failure(self, columns: Mapping[str, object], cause: str, message: str) -> None:
        """Record the failure of the call or answer that `columns` identifies."""
        try:
            self._recorder.record_failure(columns, cause, message)
        except TtsError as error:
            self._abort(error)

    def _abort(self, error: TtsError) -> NoReturn:
        self.stop(error)
        raise RequestAborted from error

    async def _execute_call[U: Usage](self, call: Call, send: Callable[[Pool], Awaitable[U]]) -> U:
        """Return the result of `send` on the pool of `call`.

        A CallFailed is recorded and propagates. Any other TtsError stops the client.
        """
        if self.stopped:
            raise RequestAborted
        self._active_count += 1
        try:
            if call.request.model in self.endpoints.redacted_models:
                raise make_redacted_setting_error(f"models.{call.request.model}.extra_body")
            endpoint = call.model.endpoint
            pool = self.endpoints.open_pools.get(endpoint) or await self.endpoints.get_pool(endpoint)
            return await send(pool)
        except CallFailed as failure:
            self.record_failure(call.request.to_columns(), failure.cause, str(failure))
            raise
        except TtsError as error:
            self._abort(error)
        finally:
            self._active_count -= 1
            if not self._active_count:
                self._idle.set()


def create_client(
    job: Job,
    tasks: TaskGroup,
    log_directory: Path,
    *,
    budget: Budget,
    totals: UsageTotals,
    sink: RowSink,
    on_event: EventCallback,
    overrun_factors: Mapping[str, float],
    persistent: bool = False,
) -> Client:
    """Return a client for `job`, whose background work runs in `tasks`. The caller must close it.

    `log_directory` gets the logs of local model servers, and `HeldResponses`. For `persistent`, see `Pool`.
    """
    endpoints = EndpointPools(job, tasks, log_directory, on_event, persistent=persistent)
    return Client(
        job,
        endpoints,
        budget,
        CostController(job, endpoints, overrun_factors, on_event),
        CallRecorder(sink, totals, job.find_secrets(), on_event),
        CostReconciler(job, endpoints, budget, totals, sink, tasks),
        on_event,
        held_responses=HeldResponses(log_directory),
    )


@asynccontextmanager
async def open_client(job: Job, *, sink: RowSink = discard_row) -> AsyncIterator[Client]:
    """Yield a client that needs no run directory, and may spend the whole budget of `job`."""
    async with open_task_group() as tasks:
        with TemporaryDirectory() as log_directory:
            client = create_client(
                job,
                tasks,
                Path(log_directory),
                budget=Budget(job.budget_usd, sink),
                totals=UsageTotals(),
                sink=sink,
                on_event=lambda event, details: None,
                overrun_factors={},
            )
            try:
                yield client
            finally:
                await client.close()
