"""Runs the trajectory of one request, and selects its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import anyio

from tts_async import plugins
from tts_async.datasets.problem import Problem
from tts_async.messages import Message
from tts_async.methods.method import Candidate, Reply
from tts_async.models.client.budget import Budget, RowSink, compute_max_cost
from tts_async.models.client.call import Request
from tts_async.models.client.client import Client
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.early_stopping import get_trajectory_class
from tts_async.pipeline.generation.stage import run_step
from tts_async.pipeline.grading.final_answer_extractor import FinalAnswerExtractor, resolve_canonical_form
from tts_async.pipeline.solution import IncompleteReason, Vote, build_solution
from tts_async.server.fair_queueing import FairQueueing
from tts_async.server.models import ServedModel
from tts_async.server.protocol import ApiError, ChatRequest, ChatResult
from tts_async.server.request_records import CLIENT_ERROR_CODES, RequestRecords
from tts_async.utils.tasks import open_task_group
from tts_async.utils.text import format_usd

VOTE_TIMEOUT_SECONDS = 30.0  # The grader's time limit for all final answers of one request.
VOTE_GRACE_SECONDS = 2.0  # How long the grader may continue after the request's deadline.


@dataclass(frozen=True)
class ServerContext:
    """The resources that all requests to a server share."""

    client: Client
    sink: RowSink
    stores_calls: bool
    extractor: FinalAnswerExtractor
    fair_queue: FairQueueing
    log: Callable[[str, str], None]  # Reports a problem to the server's operator, given its kind and message.


class RequestHandler:
    """One HTTP request in progress, with its own client and budget.

    It is the `TrajectoryBackend` of the request's trajectory. A parameter named `request` is one model call
    of that trajectory, not the HTTP request.
    """

    def __init__(
        self,
        context: ServerContext,
        model: ServedModel,
        chat_request: ChatRequest,
        problem: Problem,
        budget_usd: float | None,
    ) -> None:
        self.problem = problem
        self.records = RequestRecords(model, context.sink, context.log)
        self._context = context
        self._model = model
        self._prepared = model.prepared
        self._sampling_settings = chat_request.sampling_settings
        self._budget_usd = budget_usd
        self._budget = Budget(budget_usd, parent=context.client.budget)
        self._prompt_length = sum(len(message.content) for message in chat_request.messages)
        client = context.client.create_child(self._budget, self.records, stores_messages=context.stores_calls)
        self._client = client
        # These four implement methods of `TrajectoryBackend`.
        self.store_row = client.store_row
        self.record_failure = client.record_failure
        self.stop_run = client.stop
        self.run_step = run_step
        # The number and estimated cost of the unfinished calls that `_send_within_budget` has admitted.
        self._admitted_count = 0
        self._admitted_usd = 0.0
        self._admission_lock = asyncio.Lock()
        self._call_ended = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._deadline_reason: IncompleteReason | None = None
        self._last_rounds: dict[str, int] = {}  # The fair-queueing round of the latest call to each model.

    def shorten_deadline(self, seconds: float, reason: IncompleteReason) -> None:
        """End the request within `seconds`, for `reason`, unless it already has an earlier deadline."""
        if (deadline := anyio.current_time() + seconds) < self._scope.deadline:
            self._scope.deadline, self._deadline_reason = deadline, reason

    async def run(self) -> ChatResult:
        """Run the trajectory and return its result. Raise ApiError if it produces no answer.

        Cancelling this coroutine cancels the request's calls.
        """
        trajectory_class = get_trajectory_class(self._prepared.experiment)
        seed = 0  # The problem's id makes each request's calls distinct.
        trajectory = trajectory_class(
            self._prepared, self.problem, seed, self, self._context.extractor, states=self.records.state_count
        )
        try:
            with self._scope:
                async with open_task_group() as tasks:
                    trajectory.start(tasks)
                await self._client.drain()
        finally:
            self._client.stop()
        return await self._build_result()

    def send_request(self, request: Request) -> Awaitable[Reply]:
        if self._sampling_settings:
            request.settings = {**self._sampling_settings, **request.settings}
        return self._send_fairly(request) if self._budget_usd is None else self._send_within_budget(request)

    async def _send_within_budget(self, request: Request) -> Reply:
        """Send `request` once its reservation should fit in the request's budget.

        A call that waited in `Budget.reserve` instead would hold a connection that other requests need.
        """
        budget = self._budget
        model = self._prepared.models[request.model]
        max_tokens = cast(int, request.settings.get("max_tokens") or model.max_tokens)
        estimated_usd = compute_max_cost(model, self._prompt_length, max_tokens)
        async with self._admission_lock:
            while True:
                usd = max(estimated_usd, budget.last_reservation_usd)
                # With no other call to wait for, admit this one, and let the budget accept or refuse it.
                if not self._admitted_count or self._admitted_usd + usd <= budget.remaining_usd:
                    break
                self._call_ended.clear()
                await self._call_ended.wait()
        self._admitted_count += 1
        self._admitted_usd += usd
        try:
            return await self._send_fairly(request)
        finally:
            self._admitted_count -= 1
            self._admitted_usd -= usd
            self._call_ended.set()

    async def _send_fairly(self, request: Request) -> Reply:
        """Send `request` with the priority that the fair queue assigns."""
        self._require_active()
        queue = self._context.fair_queue
        model = request.model
        render = request.messages
        is_queued = True
        call_round = queue.enqueue_call(model, self._last_rounds.get(model, 0))
        request.priority = self._last_rounds[model] = call_round

        def dequeue_and_render() -> Sequence[Message]:  # The pool calls this when a connection is free.
            nonlocal is_queued
            if is_queued:
                is_queued = False
                queue.dequeue_call(model, call_round)
            self._require_active()
            return render()

        request.messages = dequeue_and_render
        try:
            return await self._client.chat(request)
        finally:
            if is_queued:
                is_queued = False
                queue.dequeue_call(model)

    async def load_chat(self, call: int) -> None:
        """Return None: every chat that can be continued is already in memory."""

    def _require_active(self) -> None:
        """Raise RequestAborted if the request has stopped, or if its budget has refused a call."""
        if self._client.stopped or self._budget.refusal_count:
            raise RequestAborted

    def _get_interruption_reason(self) -> IncompleteReason | None:
        """Return why the trajectory was stopped before its end, or None if it was not."""
        if self._context.client.stopped:
            return "shutdown"
        if self._scope.cancelled_caught:
            return self._deadline_reason
        if self._budget.refusal_count:
            return "server_budget" if self._budget.parent_refused else "budget"
        return "failed_calls" if self._client.error else None

    async def _build_result(self) -> ChatResult:
        """Select the answer by a vote, and return it with its usage. Raise ApiError if there is none."""
        records = self.records
        experiment = self._prepared.experiment
        interruption = self._get_interruption_reason()
        # If the method ended the trajectory early, ignore any answers after its last state.
        answers = {row["key"]: row for row in records.answers if row["step"] <= records.state_count}
        votes, is_vote_complete = await self._read_votes(answers)

        def select_output_slots(state: Sequence[Vote]) -> Collection[int]:
            nonlocal is_vote_complete
            candidates = [Candidate(vote.slot, vote.canonical, answers[vote.key]["score"]) for vote in state]
            try:
                return {output.slot for output in self._prepared.method.output(candidates)}
            except Exception as error:
                records.record_failure("method_error", plugins.describe_exception(error, experiment.method))
                is_vote_complete = False
                return ()

        solution, best = build_solution(
            self.problem,
            votes,
            records.totals,
            select_output_slots,
            population=experiment.population,
            planned_count=records.planned_answer_count,
            interruption=interruption,
            simulated=records.is_simulated,
        )
        sums = records.totals.sums
        unconfirmed_usd = self._budget.unconfirmed_usd if self._model.is_priced else None
        result = ChatResult(solution, sums["reasoning_tokens"], sums["cached_tokens"], unconfirmed_usd)
        if not best:
            raise replace(self._build_error(solution.incomplete), extra_fields=result.build_extension())
        incomplete = solution.incomplete or (None if is_vote_complete else "vote")
        solution = replace(solution, text=answers[best.key]["text"], incomplete=incomplete)
        text_tokens = records.get_text_tokens(answers[best.key])
        return replace(result, solution=solution, finish_reason=best.finish_reason, text_tokens=text_tokens)

    async def _read_votes(self, answers: Mapping[int, Mapping[str, Any]]) -> tuple[list[Vote], bool]:
        """Return the votes of `answers`, and whether the grader finished in time.

        After a timeout, the remaining final answers are compared as text.
        """
        extractor = self._context.extractor
        grader = self._prepared.grader_name
        now = anyio.current_time()
        final_answers: dict[int, str | None] = {}
        canonical_forms: dict[str, str] = {}
        grace_deadline = max(now, self._scope.deadline) + VOTE_GRACE_SECONDS
        deadline = min(now + VOTE_TIMEOUT_SECONDS, grace_deadline)
        with anyio.CancelScope(deadline=deadline) as timeout_scope:
            for key, row in answers.items():
                final_answers[key] = await extractor.extract_final_answer(
                    grader, self.problem, row["text"], row["finish_reason"]
                )
            distinct_answers = dict.fromkeys(filter(None, final_answers.values()))
            # Built-in methods only compare canonical forms, so a unanimous vote does not need them.
            if len(distinct_answers) > 1 or plugins.is_custom(self._prepared.experiment.method):
                for answer in distinct_answers:
                    canonical_forms[answer] = await extractor.canonicalize_answer(grader, answer)
        votes = []
        for key, row in answers.items():
            final = final_answers.get(key)
            canonical = final
            if final:
                canonical = canonical_forms.get(final) or resolve_canonical_form(final)
            votes.append(Vote(row["step"], row["slot"], key, final, canonical, row["finish_reason"]))
        return votes, not timeout_scope.cancelled_caught

    def _build_error(self, reason: IncompleteReason | None) -> ApiError:
        """Return the error for a request that produced no answer because of `reason`."""
        cause, message = self.records.first_failure or ("upstream_error", "")
        if reason == "server_budget":
            self._context.log(
                reason, "The server's budget does not cover a call. Restart with a higher --budget."
            )
            return ApiError(429, "insufficient_quota", "The server's budget does not cover this request.")
        if reason == "budget":
            budget = self._budget
            costs = f"a call may cost {format_usd(budget.last_reservation_usd)}"
            message = (
                f"A budget of {format_usd(budget.limit_usd or 0)} does not cover one answer: {costs}. "
                "Raise the budget, or lower max_tokens in the server's job."
            )
            return ApiError(400, "budget_too_small", message, "budget_usd")
        if reason == "deadline":
            return ApiError(504, "deadline_exceeded", "No answer was ready by the deadline.")
        if reason == "shutdown":
            return make_shutdown_error()
        if cause in CLIENT_ERROR_CODES:
            return ApiError(400, CLIENT_ERROR_CODES[cause], message)
        if cause == "method_error":
            return ApiError(500, cause, "The method failed. See the server's log for the cause.")
        return ApiError(502, cause, "No model responded. See the server's log for the cause.")


def make_shutdown_error() -> ApiError:
    return ApiError(503, "shutting_down", "The server has stopped accepting requests.", retryable=True)
