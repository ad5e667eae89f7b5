"""The progress of a run, as plain data for the display and the `status` command."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import polars as pl

from tts_async.config.endpoint import Model
from tts_async.models.client.call import Call
from tts_async.models.client.client import Client
from tts_async.models.client.usage_totals import UsageSums, UsageTotals
from tts_async.models.pool.adaptive_limiter import LimiterState
from tts_async.session.time_estimates import (
    LatencyStats,
    PendingChains,
    combine_estimates,
    estimate_chain_seconds,
    estimate_throughput_seconds,
)
from tts_async.store.run import Run
from tts_async.store.status import Status

_MIN_WINDOW_CALLS = 64  # The calls per model that are needed to estimate its speed.
_RATE_WINDOW_SECONDS = 120
_MAX_SAMPLES_PER_WINDOW = 240  # Bounds the memory of a long window.


class Display(Protocol):
    def show_status(self, status: Status) -> None: ...
    def show_message(self, text: str) -> None: ...


class Schedule(Protocol):
    """The scheduler's view of the remaining work."""

    def get_pending_chains(self) -> list[PendingChains]: ...
    def has_unstarted_trajectories(self) -> bool: ...
    def get_budget_backlog(self) -> tuple[int, float | None]:
        """Return how many problems wait for funds, and roughly the budget at which none would wait."""


class _UsageSample(NamedTuple):
    time: float
    usage: dict[str, UsageSums]  # Cumulative, by model.


class _UsageWindow:
    """Each model's usage over the recent part of a stage, from which its current speed is estimated.

    The window is the last quarter of the stage, extended to at most two minutes if it has too few calls.
    """

    def __init__(self) -> None:
        self._start_time = self._last_update_time = time.monotonic()
        self._busy_seconds: defaultdict[str, float] = defaultdict(float)  # Time serving calls, by model.
        self._usage: dict[str, UsageSums] = {}
        self._samples: deque[_UsageSample] = deque()  # The oldest is the start of the window.

    @property
    def seconds(self) -> float:
        return self._last_update_time - self._samples[0].time

    def get_recent_usage(self, model: str) -> UsageSums:
        """Return the usage of `model` within the window. Its `seconds` includes unfinished calls."""
        return self._subtract_sample(model, self._samples[0])

    def update(
        self,
        usage: Mapping[str, UsageSums],
        active_calls: Mapping[str, float],
        pending_models: Collection[str],
    ) -> None:
        """Record each model's cumulative `usage`, and the `active_calls` that it is serving now.

        Old samples are then dropped, as long as the window keeps enough calls of each of `pending_models`.
        """
        now, samples = time.monotonic(), self._samples
        for name, count in active_calls.items():
            self._busy_seconds[name] += count * (now - self._last_update_time)
        self._last_update_time = now
        self._usage = {name: replace(sums, seconds=self._busy_seconds[name]) for name, sums in usage.items()}
        min_seconds = (now - self._start_time) / 4
        max_seconds = max(_RATE_WINDOW_SECONDS, min_seconds)
        if not samples or now - samples[-1].time >= max_seconds / _MAX_SAMPLES_PER_WINDOW:
            samples.append(_UsageSample(now, self._usage))

        def can_start_window(sample: _UsageSample) -> bool:
            """Return whether a window that starts at `sample` is long enough and has enough calls."""
            call_counts = (self._subtract_sample(name, sample).call_count for name in pending_models)
            return now - sample.time > min_seconds and all(
                count >= _MIN_WINDOW_CALLS for count in call_counts
            )

        while len(samples) > 1 and (self.seconds > max_seconds or can_start_window(samples[1])):
            samples.popleft()

    def _subtract_sample(self, model: str, sample: _UsageSample) -> UsageSums:
        return self._usage[model] - sample.usage.get(model, UsageSums())


class Progress:
    """Counts of a run's answers, calls and tasks, and the display that shows them."""

    def __init__(self, run: Run, totals: UsageTotals, display: Display | None = None) -> None:
        self._run, self._totals, self._display = run, totals, display
        self._stage = ""
        self._is_stopping = False
        self._schedule: Schedule | None = None
        self._target_calls: dict[str, float] = {}  # Each model's call count at the end of the stage.
        self._tasks: dict[str, dict[str, int]] = {}
        self._window = _UsageWindow()
        self.recount_answers()

    def recount_answers(self) -> None:
        """Read the numbers of planned and finished answers from the store."""
        plan = self._run.read_plan()
        self.answers_planned = int(plan["answers"].cast(pl.Int64).sum())
        self.answers_done = self._run.read_planned_rows("answers", plan).height

    @contextmanager
    def track_schedule(self, schedule: Schedule) -> Iterator[None]:
        """Base the time estimates and the budget notice on `schedule` within this context."""
        self._schedule = schedule
        try:
            yield
        finally:
            self._schedule = None

    def add_planned_answers(self, answer_count: int) -> None:
        self.answers_planned += answer_count

    def mark_stopping(self) -> None:
        self._is_stopping = True

    def record_answer(self) -> None:
        self.answers_done += 1

    @property
    def has_every_answer(self) -> bool:
        return self.answers_done >= self.answers_planned

    def start_stage(self, stage: str) -> None:
        self._stage = stage
        self._target_calls = {}

    def show_message(self, text: str) -> None:
        """Show `text` on the display, if any. A closed pipe, as in `| tee`, must not crash the run."""
        with suppress(OSError):
            if self._display:
                self._display.show_message(text)

    def show_status(self, status: Status) -> None:
        """Show `status` on the display, if any. A closed terminal or pipe must not crash the run."""
        with suppress(OSError):
            if self._display:
                self._display.show_status(status)

    @contextmanager
    def track_task(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a task of `total` items under `label`, and yield a function that counts finished items."""
        task = self._tasks[label] = {"done": 0, "total": total}

        def advance(count: int = 1) -> None:
            task["done"] += count

        try:
            yield advance
        finally:
            self._tasks.pop(label, None)

    def set_remaining_calls(self, calls_by_model: dict[str, float]) -> None:
        """Set the number of calls that each model still has to make, and restart the time estimate."""
        self._target_calls = {
            model: self._totals.sum_usage(model=model).call_count + count
            for model, count in calls_by_model.items()
        }
        self._window = _UsageWindow()
        usage = {model: self._totals.sum_usage(model=model) for model in self._totals.list_models()}
        self._window.update(usage, active_calls={}, pending_models=())

    def remove_planned_work(self, answer_count: int, calls_by_model: dict[str, float]) -> None:
        """Subtract the answers and calls that a trajectory no longer needs because it ended early."""
        self.answers_planned -= answer_count
        for model in calls_by_model.keys() & self._target_calls:
            self._target_calls[model] -= calls_by_model[model]

    def summarize_failures(self) -> dict[str, dict[str, Any]]:
        """Return the number of failed calls and an example message for each cause."""
        counts = Counter(cause for cause, _ in self._totals.failures.values())
        examples = dict(self._totals.failures.values())
        return {cause: {"calls": count, "example": examples[cause]} for cause, count in counts.items()}

    def build_status(self, state: str, client: Client | None = None) -> Status:
        """Return the contents of the status file. Without `client`, the status describes only stored data."""
        manifest = self._run.manifest
        is_running = state == "running"
        in_flight = list(client.costs.in_flight) if client else []
        pools = client.endpoints.open_pools if client else {}
        endpoints = {name: pool.get_status() for name, pool in pools.items()}
        models = self._build_model_statuses(in_flight, is_running, endpoints)
        estimates = [models[name]["seconds_left"] for name in models if self._count_remaining_calls(name)]
        total = self._totals.sum_usage()
        oldest_call = None
        if in_flight:
            oldest_call = in_flight[0].request.to_columns() | {"seconds": time.time() - in_flight[0].sent_at}
        return {
            "name": manifest.job.name,
            "state": state,
            "stage": self._stage,
            "stopping": is_running and self._is_stopping,
            "simulated": manifest.simulated,
            "answers": {"done": self.answers_done, "planned": self.answers_planned},
            "calls": total.call_count,
            "seconds_left": None if None in estimates else max(estimates, default=None),
            "spend": {
                "usd": total.usd,
                "unconfirmed_usd": client.budget.unconfirmed_usd if client else self._totals.unconfirmed_usd,
                "reserved_usd": client.budget.reserved_usd if client else 0.0,
                "budget_usd": manifest.budget_usd,
                "held_back": self._describe_backlog(client, endpoints) if client and is_running else None,
            },
            "models": models,
            "failures": self.summarize_failures(),
            "oldest_call": oldest_call,
            "tasks": {label: dict(task) for label, task in list(self._tasks.items())},
            "endpoints": endpoints,
        }

    def _describe_backlog(self, client: Client, endpoints: Mapping[str, Status]) -> dict[str, Any] | None:
        """Return the work that waits for the budget although the servers have capacity, if there is any."""
        problem_count, sufficient_usd = self._schedule.get_budget_backlog() if self._schedule else (0, None)
        if any(endpoint["waiting"] for endpoint in endpoints.values()):  # More problems would only queue.
            problem_count = 0
        call_count = client.budget.waiting_count
        if client.stopped or not (problem_count or call_count):
            return None
        return {"calls": call_count, "problems": problem_count, "ample_budget_usd": sufficient_usd}

    def _count_remaining_calls(self, model: str) -> float:
        return max(0.0, self._target_calls.get(model, 0.0) - self._totals.sum_usage(model=model).call_count)

    def _update_window(
        self,
        usage: Mapping[str, UsageSums],
        in_flight_counts: Mapping[str, int],
        endpoints: Mapping[str, Status],
    ) -> None:
        """Add each model's current `usage` and `in_flight_counts` to the window of recent usage."""
        models = self._run.manifest.job.models
        active_calls = {
            name: count * _compute_active_fraction(endpoints.get(models[name].endpoint))
            for name, count in in_flight_counts.items()
        }
        pending_models = [name for name in usage if self._count_remaining_calls(name)]
        self._window.update(usage, active_calls, pending_models or list(usage))

    def _build_model_statuses(
        self, in_flight: Sequence[Call], is_running: bool, endpoints: Mapping[str, Status]
    ) -> dict[str, dict[str, Any]]:
        """Return each model's entry in the status: its calls, tokens, cost, speed and remaining time."""
        models = self._run.manifest.job.models
        in_flight_counts = Counter(call.request.model for call in in_flight)
        names = dict.fromkeys([*self._target_calls, *self._totals.list_models(), *in_flight_counts])
        usage = {name: self._totals.sum_usage(model=name) for name in names}
        self._update_window(usage, in_flight_counts, endpoints)
        window = self._window
        has_rates = is_running and window.seconds > 0
        unavailable = {name for name, model in models.items() if _is_unavailable(model, endpoints)}
        estimates = {}
        if has_rates and not (unavailable or self._is_stopping):
            estimates = self._estimate_seconds_left(usage, endpoints)
        statuses = {}
        for name, sums in usage.items():
            rate = window.get_recent_usage(name).output_tokens / window.seconds if has_rates else None
            has_price = name in models and models[name].usd_per_million
            statuses[name] = {
                "done": sums.call_count,
                "in_flight": in_flight_counts[name],
                "input_tokens": sums.input_tokens,
                "output_tokens": sums.output_tokens,
                "tokens_per_second": 0.0 if name in unavailable else rate,
                "usd": sums.usd if sums.usd or has_price else None,
                "seconds_left": estimates.get(name),
            }
        return statuses

    def _estimate_seconds_left(
        self, usage: Mapping[str, UsageSums], endpoints: Mapping[str, Status]
    ) -> dict[str, float | None]:
        """Return each model's remaining seconds, or None if unknown, from throughput and chain lengths."""
        models, window = self._run.manifest.job.models, self._window
        latencies = {
            name: LatencyStats.from_usage(window.get_recent_usage(name), usage[name]) for name in usage
        }
        chain_estimates: defaultdict[str, list[float | None]] = defaultdict(list)  # By model.
        for chains in self._schedule.get_pending_chains() if self._schedule else []:
            seconds = estimate_chain_seconds(chains, latencies)
            for name in chains.model_shares:
                chain_estimates[name].append(seconds)
        remaining_calls: defaultdict[str, dict[str, float]] = defaultdict(dict)  # By endpoint and model.
        for name in self._target_calls:
            remaining_calls[models[name].endpoint][name] = self._count_remaining_calls(name)
        has_unstarted = bool(self._schedule and self._schedule.has_unstarted_trajectories())
        estimates: dict[str, float | None] = {}
        for endpoint, call_counts in remaining_calls.items():
            throughput_seconds = estimate_throughput_seconds(call_counts, latencies, window.seconds)
            is_queued = has_unstarted or bool(endpoints.get(endpoint, {}).get("waiting"))
            for name, call_count in call_counts.items():
                seconds = combine_estimates(throughput_seconds, chain_estimates[name], is_queued=is_queued)
                estimates[name] = seconds if call_count else 0.0
        return estimates


def _is_unavailable(model: Model, endpoints: Mapping[str, Status]) -> bool:
    """Return whether the status of its endpoint shows that `model` is down, or rejects every request."""
    if not (endpoint := endpoints.get(model.endpoint)):
        return False
    is_down = any(outage["model"] == model.name for outage in endpoint["outages"])
    return is_down or endpoint["limits"].get(model.name) == LimiterState.SHUT


def _compute_active_fraction(endpoint: Status | None) -> float:
    """Return the fraction of the calls in flight at `endpoint` that are not waiting in the server's queue."""
    if not endpoint or not endpoint["in_flight"]:
        return 1.0
    return float(1 - endpoint["queued_at_server"] / endpoint["in_flight"])
