"""The `generate` stage."""

import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl
from anyio import to_thread

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.models.client.client import ResponseCallback
from tts_async.models.pool import reasoning
from tts_async.models.pool.continuation import check_prefill_support
from tts_async.pipeline.generation.backlog import Backlog, load_chats
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.scheduler import Scheduler
from tts_async.pipeline.grading.final_answer_extractor import open_extractor
from tts_async.session.guards import guard_responses
from tts_async.session.inputs import JobInputs
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput
from tts_async.store.run import Run
from tts_async.utils.text import format_count, format_usd


class GenerateStage:
    """The stage that generates a job's missing answers. If there are any, it awaits `preflight` first."""

    name = "generate"
    tables = outputs = ()

    def __init__(
        self,
        inputs: JobInputs,
        experiments: Sequence[PreparedExperiment],
        preflight: Callable[[Session], Awaitable[None]],
    ) -> None:
        self.job = inputs.job
        self._inputs, self._experiments = inputs, experiments
        self._preflight = preflight
        self._has_shown_grader_failure = False
        self._may_stop_early = any(
            prepared.experiment.stop or prepared.experiment.fork for prepared in experiments
        )

    def compute_fingerprint(self, session: Session) -> object:
        return self.job.name, session.run.compute_fingerprint("plan", "answers", "ends")

    async def run(self, session: Session) -> list[MissingOutput]:
        backlog = await to_thread.run_sync(self._read_backlog, session)
        missing_count = backlog.missing_count
        if backlog.trajectories:
            await self._prepare_generation(session, backlog)
        if missing_count and not session.client.stopped:
            missing_count = await self._generate_answers(session, backlog)
        # `session.job` also covers the judges of earlier jobs in this run directory.
        later_endpoints = {session.job.models[name].endpoint for name in session.job.get_evaluation_models()}
        await session.client.endpoints.close(keep=later_endpoints)
        if not missing_count:
            return []
        qualifier = "Up to " if self._may_stop_early else ""
        return [MissingOutput(f"{qualifier}{missing_count:,} answers are still missing.")]

    async def _prepare_generation(self, session: Session, backlog: Backlog) -> None:
        """Announce the work, run the preflight checks, and restore what earlier sessions learned."""
        client, progress = session.client, session.progress
        call_counts = _estimate_remaining_calls(backlog)
        for note in self._inputs.format_notes(*self._inputs.problems):
            progress.show_message(note)
        progress.show_message(
            self._format_start_message(session, backlog.stored_count, sum(call_counts.values()))
        )
        await self._preflight(session)
        await self._check_prefill_support(session)
        if released_usd := await client.reconciler.reconcile_write_offs():
            progress.show_message(
                "The provider has reported the cost of calls whose responses were lost. "
                f"This returns {format_usd(released_usd)} to the budget."
            )
        if backlog.stored_count:
            for name, flags in (await to_thread.run_sync(_read_thinking_flags, session.run)).items():
                model = session.job.models.get(name)
                if model and (pool := client.endpoints.open_pools.get(model.endpoint)):
                    pool.add_stored_responses(model, flags)
        progress.set_remaining_calls(call_counts)

    async def _check_prefill_support(self, session: Session) -> None:
        """Stop the run if a server cannot continue the messages that the dry run sent to its model."""
        prefilled_models = {name for prepared in self._experiments for name in prepared.prefilled_models}
        try:
            for name in sorted(prefilled_models):
                model = session.job.models[name]
                if pool := session.client.endpoints.open_pools.get(model.endpoint):
                    await check_prefill_support(pool.replicas, model)
        except InputError as error:
            session.client.stop(error)

    async def _generate_answers(self, session: Session, backlog: Backlog) -> int:
        """Run the trajectories of `backlog`, and return the number of answers that are still missing."""
        client = session.client
        had_failures = bool(client.totals.failures)
        # The reply to a turn's only call is its answer.
        answer_roles = {
            calls[0].role
            for prepared in self._experiments
            for calls in (prepared.start_calls, prepared.advance_calls)
            if len(calls) == 1
        }
        problem_count = sum(map(len, self._inputs.problems.values()))
        async with (
            guard_responses(session, answer_roles, problem_count) as check_response,
            open_extractor(partial(self._report_grader_failure, session)) as extractor,
        ):
            backend = _SessionBackend(session, check_response)
            scheduler = Scheduler(session, backlog, self._experiments, backend, extractor)
            await scheduler.run()
        missing_count = backlog.missing_count - scheduler.count_generated_answers().total()
        if scheduler.any_ended_early:  # Those trajectories need fewer answers than the backlog counted.
            missing_count = (await to_thread.run_sync(self._read_backlog, session)).missing_count
            await to_thread.run_sync(session.progress.recount_answers)
        if had_failures or client.totals.failures:
            await to_thread.run_sync(client.totals.load_failures, session.run)
        return missing_count

    def _report_grader_failure(self, session: Session, problem: Problem, cause: str | None) -> None:
        """Log a failed extraction for a mixing policy or a stopping rule, and display the first one."""
        session.log.warning("no final answer", benchmark=problem.benchmark, problem=problem.id, cause=cause)
        if not self._has_shown_grader_failure:
            self._has_shown_grader_failure = True
            session.progress.show_message(
                f"The grader failed on an answer to {problem.benchmark} {problem.id!r}: {cause!r}. Mixing "
                "policies and early stopping treat such an answer as having no final answer."
            )

    def _read_backlog(self, session: Session) -> Backlog:
        plan = session.run.read_plan(self.job.name)
        return Backlog(session.run, plan, self._experiments, self._inputs.index_problems())

    def _format_start_message(self, session: Session, stored_count: int, call_count: float) -> str:
        inputs = self._inputs
        directory = session.run.directory
        shards = session.run.manifest.shards
        methods = ", ".join(dict.fromkeys(experiment.method_name for experiment in inputs.job.experiments))
        settings = ", ".join(dict.fromkeys(experiment.model for experiment in inputs.job.experiments))
        problem_count = sum(len(inputs.select_problem_ids(name, shards)) for name in inputs.problems)
        action = f"Starting {directory}"
        if stored_count:
            action = f"Resuming {directory}, which holds {stored_count:,} answers"
        qualifier = "At most " if self._may_stop_early else ""
        return (
            f"{action}: {methods} with {settings} on {format_count(problem_count, 'problem')}. "
            f"{qualifier}{format_count(round(call_count), 'generation call')} to make."
        )


class _SessionBackend:
    """The `TrajectoryBackend` that uses a session's client and run directory."""

    def __init__(self, session: Session, on_response: ResponseCallback) -> None:
        self._session = session
        self.send_request = partial(session.client.chat, on_response=on_response)
        self.record_failure = session.client.record_failure
        self.stop_run = session.client.stop
        self.run_step = run_step

    def store_row(self, table: str, row: Mapping[str, object]) -> None:
        self._session.client.store_row(table, row)
        if table == "answers":
            self._session.progress.record_answer()

    async def load_chat(self, call_key: int) -> Chat | None:
        return (await to_thread.run_sync(load_chats, self._session.run, [call_key])).get(call_key)


async def run_step(function: Callable[..., Any], arguments: Sequence[object]) -> tuple[Any, float]:
    """Return the result of `function` and the seconds elapsed. A synchronous function runs in a thread."""
    start_time = time.monotonic()
    if inspect.iscoroutinefunction(function):
        result = function(*arguments)
    else:
        result = await to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
    if inspect.isawaitable(result):
        result = await result
    return result, time.monotonic() - start_time
    result = await to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
    return await result if inspect.isawaitable(result) else result, time.monotonic() - start_time


def _read_thinking_flags(run: Run) -> dict[str, list[bool]]:
    """Return whether each model's first finished replies have thinking, in the order of their requests."""
    has_overrides = pl.col("settings").str.contains("reasoning_effort|extra_body|system|prompt_suffix")
    calls = run.calls().filter(~has_overrides.fill_null(False), stage="generate", finish_reason="stop")
    first_calls = (
        calls.select("drawn", "key", sent_at=pl.col("time") - pl.col("latency"))
        .group_by("drawn")
        .head(reasoning.MAX_OBSERVATIONS)
        .sort("sent_at")
        .group_by("drawn")
        .head(reasoning.SAMPLE_SIZE)
        .collect(engine="streaming")
    )
    replies = run.open_table("calls").fetch_rows(first_calls["key"].to_list(), ["drawn", "thinking"])
    return dict(replies.group_by("drawn").agg(pl.col("thinking").fill_null("") != "").rows())


def _estimate_remaining_calls(backlog: Backlog) -> dict[str, float]:
    """Return the number of calls that `backlog` requires, by model. For a mix, it is the expected value."""
    start_answers: Counter[PreparedExperiment] = Counter()
    advance_answers: Counter[PreparedExperiment] = Counter()
    stored_calls: Counter[PreparedExperiment] = Counter()
    for pending in backlog.trajectories:
        prepared = pending.prepared
        advance_count = min(pending.missing_count, (pending.state_count - 1) * prepared.experiment.population)
        advance_answers[prepared] += advance_count
        start_answers[prepared] += pending.missing_count - advance_count
        stored_calls[prepared] += len(pending.call_keys)
    call_counts: dict[str, float] = {}
    for prepared in advance_answers:
        profile_counts = [(call, start_answers[prepared]) for call in prepared.start_calls]
        profile_counts += [(call, advance_answers[prepared]) for call in prepared.advance_calls]
        total_count = sum(count for _, count in profile_counts)
        unsent_fraction = max(0.0, 1 - stored_calls[prepared] / max(1, total_count))
        for call, count in profile_counts:
            for model, share in prepared.compute_model_shares(call).items():
                call_counts[model] = call_counts.get(model, 0.0) + count * unsent_fraction * share
    return call_counts
