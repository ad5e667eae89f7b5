"""Decides which trajectories are running, and which of their calls are sent first.

Each model setting has a queue, so a slow model delays only the settings that use it. All queues process the
problems in one seeded order, and the calls of an earlier problem have priority, so an interrupted run has
complete problems to report. The last problems (the tail) share one rank, within which the longest remaining
chain has priority: that keeps the servers saturated until the end.

A fork joins the front of its queue once its source has stored the prefix.

If an endpoint loads one model at a time (`swap`), its queue starts as many trajectories as fit in memory,
because each batch that starts later needs additional model switches.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from tts_async.pipeline.generation.admission import AdmissionController, estimate_concurrency
from tts_async.pipeline.generation.backlog import Backlog, PendingTrajectory
from tts_async.pipeline.generation.early_stopping import get_trajectory_class
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.trajectory import RecordedTrajectory, Trajectory, TrajectoryBackend
from tts_async.pipeline.grading.final_answer_extractor import FinalAnswerExtractor
from tts_async.session.session import Session
from tts_async.session.time_estimates import PendingChains
from tts_async.utils.hashing import stable_hash
from tts_async.utils.tasks import open_task_group

# The number of calls to keep queued, as a multiple of the endpoints' capacity: normally, and in the tail.
QUEUE_FACTOR, TAIL_QUEUE_FACTOR = 2, 11
# Queued calls use memory, so their number does not grow with the capacity beyond this.
MAX_SCALED_CAPACITY = 1024
# The memory for queued calls, each of which holds about two replies. A quarter of the capacity is queued
# even if it does not fit.
QUEUE_MEMORY_BYTES = 96 << 20
BYTES_PER_TOKEN = 4
SWAP_QUEUE_MEMORY_BYTES = 1 << 30  # Replaces QUEUE_MEMORY_BYTES for a `swap` endpoint.
TURN_OVERHEAD_BYTES = 16 << 10  # The memory of a waiting turn, apart from its replies.
# The number of stored rows to fetch at a time when resuming.
LOAD_BATCH_ROWS = 2000
UPDATE_INTERVAL_SECONDS = 0.5


class _RankedTrajectory(NamedTuple):
    rank: int  # The index of its problem in the seeded order.
    pending: PendingTrajectory


class _TrajectoryQueue:
    """The unstarted trajectories of one model setting, and the concurrency of its running ones."""

    def __init__(
        self, trajectories: list[_RankedTrajectory], models: Sequence[str], capacity: int, swaps_models: bool
    ) -> None:
        # A fork is added once its prefix is complete.
        self.unstarted = deque(item for item in trajectories if not item.pending.missing_prefix_count)
        self.prefetched: dict[int, RecordedTrajectory] = {}  # By the id of the pending trajectory.
        self.models = models
        self.capacity = capacity
        self.swaps_models = swaps_models
        self.unstarted_counts = Counter(pending.prepared for _, pending in trajectories)
        # Concurrency counts both the calls in flight and the queued calls.
        self.target_concurrency = capacity + QUEUE_FACTOR * min(capacity, MAX_SCALED_CAPACITY)
        self._tail_concurrency = capacity + TAIL_QUEUE_FACTOR * min(capacity, MAX_SCALED_CAPACITY)
        self.max_concurrency = capacity  # The limit that memory imposes.
        self.concurrency = 0
        self.isolated_concurrency = 0  # The part of it that belongs to problems whose calls keep failing.
        self.wakeup = asyncio.Event()
        self.tail_rank = self._find_tail_rank(trajectories)

    def has_capacity(self) -> bool:
        """Return whether the concurrency limits allow the next trajectory to start."""
        concurrency = self.concurrency - self.isolated_concurrency
        # In the tail and with a `swap` endpoint, only memory limits the concurrency.
        ignores_target = self.swaps_models or self.unstarted[0].rank > self.tail_rank
        return concurrency < self.max_concurrency and (
            ignores_target or concurrency < self.target_concurrency
        )

    def needs_prefetch(self, pending: PendingTrajectory) -> bool:
        """Return whether `pending` has stored rows that are not loaded yet."""
        return pending.stored_row_count > 0 and id(pending) not in self.prefetched

    def select_prefetch_batch(self) -> list[PendingTrajectory]:
        """Return the next trajectories whose stored rows must be loaded, up to one batch of rows."""
        batch, row_count = [], 0
        for _, pending in self.unstarted:
            if self.needs_prefetch(pending):
                batch.append(pending)
                row_count += pending.stored_row_count
                if row_count >= min(LOAD_BATCH_ROWS, self.max_concurrency // 2):
                    break
        return batch

    def _find_tail_rank(self, trajectories: list[_RankedTrajectory]) -> int:
        """Return the rank at which the tail of `trajectories` starts.

        The tail is the fewest last problems whose calls keep the endpoints busy for as long as the longest
        chain takes. It is shorter if its concurrency would exceed `_tail_concurrency`.
        """
        longest_chain = max(
            pending.state_count * pending.prepared.calls_per_step for _, pending in trajectories
        )
        call_count = concurrency = 0
        for rank, pending in reversed(trajectories):
            call_count += pending.missing_count * pending.prepared.calls_per_step
            concurrency += estimate_concurrency(pending.prepared)
            if call_count >= self.target_concurrency * longest_chain or concurrency >= self._tail_concurrency:
                return rank
        return trajectories[0].rank


class Scheduler:
    """Starts the trajectories of a backlog as endpoint capacity, memory and the budget allow."""

    def __init__(
        self,
        session: Session,
        backlog: Backlog,
        experiments: Sequence[PreparedExperiment],
        backend: TrajectoryBackend,
        extractor: FinalAnswerExtractor,
    ) -> None:
        self._progress, self._extractor = session.progress, extractor
        self._job, self._client = session.job, session.client
        self._backlog = backlog
        self._experiments = experiments
        self._backend = backend
        problem_groups = _group_and_shuffle_by_problem(backlog.trajectories)
        self._problem_count = len(problem_groups)
        self._admission = AdmissionController(
            self._job, self._client, experiments, problem_groups, backlog.stored_count
        )
        by_setting: dict[str, list[_RankedTrajectory]] = {}
        for rank, group in enumerate(problem_groups):
            for pending in group:
                by_setting.setdefault(pending.prepared.experiment.model, []).append(
                    _RankedTrajectory(rank, pending)
                )
        self._queues = {setting: self._create_queue(setting, items) for setting, items in by_setting.items()}
        self._tail_rank = min(queue.tail_rank for queue in self._queues.values())
        # The forks whose prefix is incomplete, by the key of their source.
        self._waiting_forks: dict[int | None, list[_RankedTrajectory]] = {}
        self._ready_forks: list[_RankedTrajectory] = []
        for item in chain.from_iterable(by_setting.values()):
            if item.pending.missing_prefix_count:
                self._waiting_forks.setdefault(item.pending.source_key, []).append(item)
        self._running: dict[Trajectory, tuple[_TrajectoryQueue, PendingTrajectory]] = {}
        self._finished_answer_counts: Counter[PreparedExperiment] = Counter()  # Of finished trajectories.
        self._idle = asyncio.Event()
        self._is_done = False
        self.any_ended_early = False

    def count_generated_answers(self) -> Counter[PreparedExperiment]:
        counts = self._finished_answer_counts.copy()
        for trajectory in self._running:
            counts[trajectory.prepared] += trajectory.generated_count
        return counts

    def get_pending_chains(self) -> list[PendingChains]:
        """Return a summary of the remaining sequential calls for each unfinished experiment."""
        remaining: dict[PreparedExperiment, list[float]] = {prepared: [] for prepared in self._experiments}
        for trajectory, (_, pending) in self._running.items():
            answer_count = pending.missing_count - trajectory.generated_count
            in_progress_count = min(answer_count, pending.prepared.experiment.population)
            # On average, an answer in progress is half complete.
            remaining[pending.prepared].append(answer_count - in_progress_count / 2)
        unstarted = sum(
            (queue.unstarted_counts for queue in self._queues.values()), Counter[PreparedExperiment]()
        )
        chains = []
        for prepared, answer_counts in remaining.items():
            if unstarted[prepared]:
                answer_counts.append(prepared.experiment.answer_count)
            if answer_counts:
                chains.append(_summarize_chains(prepared, answer_counts))
        return chains

    def has_unstarted_trajectories(self) -> bool:
        return any(queue.unstarted for queue in self._queues.values())

    def get_budget_backlog(self) -> tuple[int, float | None]:
        admission = self._admission
        return self._problem_count - admission.admitted_count, admission.unconstrained_budget_usd

    async def run(self) -> None:
        """Run trajectories until all have finished, the budget is exhausted or the client is stopped."""
        client = self._client
        with self._progress.track_schedule(self), client.budget.hold_funds() as hold:
            async with open_task_group() as tasks:
                for queue in self._queues.values():
                    tasks.start_soon(self._start_trajectories, queue, tasks)
                while not self._is_done:
                    self._idle.clear()
                    self._enqueue_ready_forks()
                    self._update_measurements()
                    self._update_isolated_concurrency()
                    if client.budget.limit_usd is not None:
                        self._admission.admit_problems(self.count_generated_answers(), self._has_work(), hold)
                    self._is_done = client.stopped or not self._has_work()
                    for queue in self._queues.values():
                        queue.wakeup.set()
                    with anyio.move_on_after(0 if self._is_done else UPDATE_INTERVAL_SECONDS):
                        await self._idle.wait()
            await client.drain()
        if self._admission.admitted_count < self._problem_count and not client.stopped:
            client.budget.record_refusal()

    def _create_queue(self, setting: str, trajectories: list[_RankedTrajectory]) -> _TrajectoryQueue:
        job = self._job
        models = job.get_members(setting)
        endpoints = {job.models[model].endpoint for model in models}
        capacity = sum(job.endpoints[name].max_concurrency for name in endpoints)
        experiments = {pending.prepared for _, pending in trajectories}
        named_models = {name for prepared in experiments for name in prepared.named_models}
        swaps_models = any(job.endpoints[job.models[name].endpoint].swap for name in {*models, *named_models})
        return _TrajectoryQueue(trajectories, models, capacity, swaps_models)

    def _update_measurements(self) -> None:
        """Update the experiments' relative latencies and the queues' memory limits from completed calls."""
        totals = self._client.totals
        total_usage = totals.sum_usage(stage="generate")
        usage_by_model = {
            model: totals.sum_usage(stage="generate", model=model)
            for model in self._job.get_generation_models()
        }
        if total_usage.seconds:
            mean_latency = total_usage.seconds / total_usage.call_count
            relative_latencies = {
                model: usage.seconds / usage.call_count / mean_latency
                for model, usage in usage_by_model.items()
                if usage.call_count
            }
            for prepared in self._experiments:
                prepared.set_relative_latencies(relative_latencies)

        def estimate_reply_tokens(model: str) -> float:
            usage = usage_by_model[model]
            if usage.output_tokens:
                return usage.output_tokens / usage.call_count
            return self._job.models[model].max_tokens or 1

        for queue in self._queues.values():
            reply_tokens = max(map(estimate_reply_tokens, queue.models))
            max_queued_calls = compute_max_queued_calls(reply_tokens, swaps=queue.swaps_models)
            queue.max_concurrency = queue.capacity + max(max_queued_calls, queue.capacity // 4)

    def _update_isolated_concurrency(self) -> None:
        """Count the trajectories that only wait for retries, so that others can start in their place."""
        for queue in self._queues.values():
            queue.isolated_concurrency = 0
        if groups := self._client.find_isolated_groups():
            for queue, pending in self._running.values():
                if (pending.problem.benchmark, pending.problem.id) in groups:
                    queue.isolated_concurrency += estimate_concurrency(pending.prepared)

    def _has_work(self) -> bool:
        return bool(self._running) or any(map(self._can_start_next, self._queues.values()))

    def _can_start_next(self, queue: _TrajectoryQueue) -> bool:
        """Return whether the next trajectory of `queue` is admitted and the client still sends requests."""
        halted = self._client.stopped or self._client.budget.refusal_count
        return (
            bool(queue.unstarted) and queue.unstarted[0].rank < self._admission.admitted_count and not halted
        )

    async def _start_trajectories(self, queue: _TrajectoryQueue, tasks: TaskGroup) -> None:
        """Start the trajectories of `queue` in order, waiting whenever a concurrency limit is reached."""
        while not self._is_done:
            if not (self._can_start_next(queue) and queue.has_capacity()):
                queue.wakeup.clear()
                await queue.wakeup.wait()
            elif queue.needs_prefetch(queue.unstarted[0].pending):
                batch = queue.select_prefetch_batch()
                recorded = await to_thread.run_sync(self._backlog.load_recorded, batch)
                queue.prefetched.update(zip(map(id, batch), recorded, strict=True))
            else:
                self._start_next(queue, tasks)

    def _start_next(self, queue: _TrajectoryQueue, tasks: TaskGroup) -> None:
        rank, pending = queue.unstarted.popleft()
        queue.unstarted_counts[pending.prepared] -= 1
        queue.concurrency += estimate_concurrency(pending.prepared)
        trajectory = get_trajectory_class(pending.prepared.experiment)(
            pending.prepared,
            pending.problem,
            pending.seed,
            self._backend,
            self._extractor,
            states=pending.state_count,
            rank=min(rank, self._tail_rank),
            recorded=queue.prefetched.pop(id(pending), None),
        )
        self._running[trajectory] = queue, pending
        if trajectory.key in self._waiting_forks:
            trajectory.on_answer = partial(self._count_prefix_answer, trajectory.key)
        trajectory.start(tasks, self._handle_finish)

    def _count_prefix_answer(self, source_key: int, step: int) -> None:
        """Record a new answer of the trajectory `source_key` at `step`, which may complete a prefix."""
        for fork in self._waiting_forks[source_key]:
            if step <= fork.pending.prepared.experiment.fork_step:
                fork.pending.missing_prefix_count -= 1
                if not fork.pending.missing_prefix_count:
                    self._ready_forks.append(fork)

    def _enqueue_ready_forks(self) -> None:
        """Queue the forks whose prefixes are complete. Queuing them together lets one read load them all."""
        for fork in sorted(self._ready_forks, key=lambda fork: fork.rank, reverse=True):
            self._queues[fork.pending.prepared.experiment.model].unstarted.appendleft(fork)
        self._ready_forks.clear()

    def _handle_finish(self, trajectory: Trajectory) -> None:
        queue, pending = self._running.pop(trajectory)
        prepared = pending.prepared
        self._finished_answer_counts[prepared] += trajectory.generated_count
        for fork in self._waiting_forks.pop(trajectory.key, ()):
            ended_before_fork = trajectory.state_count < fork.pending.prepared.experiment.fork_step
            if fork.pending.missing_prefix_count and ended_before_fork:
                self._ready_forks.append(fork)  # It starts only to record that its source ended.
        if trajectory.ended_early:
            self.any_ended_early = True
            skipped_count = pending.missing_count - trajectory.generated_count
            self._admission.release_answers(prepared, skipped_count)
            self._progress.remove_planned_work(skipped_count, prepared.estimate_call_counts(skipped_count))
        queue.concurrency -= estimate_concurrency(prepared)
        queue.wakeup.set()
        if not self._running:
            self._idle.set()


def compute_max_queued_calls(reply_tokens: float, *, swaps: bool) -> int:
    """Return how many queued calls fit in memory. `swaps` selects the limit for a `swap` endpoint."""
    bytes_per_call = 2 * reply_tokens * BYTES_PER_TOKEN
    if swaps:
        return int(SWAP_QUEUE_MEMORY_BYTES / (bytes_per_call + TURN_OVERHEAD_BYTES))
    return int(QUEUE_MEMORY_BYTES / bytes_per_call)


def _summarize_chains(prepared: PreparedExperiment, answer_counts: Sequence[float]) -> PendingChains:
    """Convert the remaining `answer_counts` of an experiment's trajectories to lengths of call chains."""
    experiment = prepared.experiment
    depth_per_answer = prepared.calls_per_step / experiment.population
    max_length = max(answer_counts) * depth_per_answer
    mean_length = sum(answer_counts) / len(answer_counts) * depth_per_answer
    calls = prepared.estimate_call_counts(1) if prepared.advance_calls else prepared.mixer.compute_shares()
    shares = {model: count / sum(calls.values()) for model, count in calls.items() if count}
    parent_count = 1 if experiment.states == 1 else experiment.parents or experiment.population
    chain_count = len(answer_counts) * experiment.population // parent_count
    return PendingChains(shares, max_length, mean_length, chain_count, parent_count)


def _group_and_shuffle_by_problem(trajectories: Iterable[PendingTrajectory]) -> list[list[PendingTrajectory]]:
    """Group `trajectories` by problem, in a pseudorandom order that is the same in every run."""
    groups: dict[tuple[str, str], list[PendingTrajectory]] = {}
    for pending in trajectories:
        groups.setdefault((pending.problem.benchmark, pending.problem.id), []).append(pending)
    return [groups[key] for key in sorted(groups, key=lambda key: stable_hash("order", *key))]
