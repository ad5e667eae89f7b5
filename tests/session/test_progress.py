"""The progress display and the time estimates of a run."""

import asyncio
import itertools
import re
import time
from random import Random
from types import SimpleNamespace

import pytest

from tests.harness import PRICE_SETTING
from tests.models.mocks import MockServer, make_chat_response, wait_until
from tts_async.cli.status_text import format_status, format_status_line
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.models.client.usage_totals import UsageSums, UsageTotals
from tts_async.pipeline.runner import RunOptions
from tts_async.session.progress import Progress
from tts_async.session.time_estimates import LatencyStats, PendingChains, estimate_chain_seconds


class RecordingDisplay:
    def __init__(self):
        self.statuses, self.sessions = [], []
        self.options = RunOptions(self, self.sessions.append)

    def show_status(self, status):
        self.statuses.append(status)

    def show_message(self, text):
        pass

    def is_showing(self, text):
        return self.statuses and text in format_status(self.statuses[-1])


@pytest.fixture
def display(monkeypatch):
    monkeypatch.setattr("tts_async.session.session.HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("tts_async.pipeline.generation.scheduler.UPDATE_INTERVAL_SECONDS", 0.01)
    return RecordingDisplay()


async def test_status_reports_outage_without_speed_or_time_estimate(harness, display):
    async def script(body):
        await asyncio.sleep(0.01 if len(server.bodies) < 5 else 60)
        return make_chat_response(f"\\boxed{{{body['seed']}}}")

    async with MockServer(script) as server:
        harness.write_job(url=server.url, experiment='method = "self_refine"\nstates = 9')
        run_task = asyncio.ensure_future(harness.run_job(options=display.options))
        await wait_until(lambda: len(server.bodies) == 5 and display.statuses[-1]["seconds_left"])
    await wait_until(lambda: display.is_showing("has not served"))
    status = display.statuses[-1]
    display.sessions[0].interrupt()
    await run_task
    for text in format_status(status), format_status_line(status):
        assert re.search(
            rf"Endpoint e \({server.url}\) has not served model-a since \d\d:.* 30 min more", text
        )
    assert (status["seconds_left"], status["models"]["a"]["tokens_per_second"]) == (None, 0)


async def test_status_and_plan_suggest_unconstrained_budget(harness, display):
    harness.write_problems(8)
    # `plan` contacts no server, so it needs the dialect to reserve what the run does.
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.21", concurrency='64\ndialect = "vllm"')
    harness.server.script = lambda body: asyncio.sleep(0.03)
    assert (await harness.run_job(options=display.options)).incomplete_error is None
    matches = [
        re.search(r"is delaying .* about \$(\S+) would remove", format_status(status))
        for status in display.statuses
    ]
    suggested_usd = list(filter(None, matches))[-1][1]

    async def read_plan_notes():
        return " ".join((await plan_job(load_job(harness.job_path), harness.run_directory)).notes)

    assert re.search(r"limits the calls in flight.* times as long.* about \$0\.5", await read_plan_notes())
    assert 0.45 < float(suggested_usd) < 0.65
    harness.write_job(top="budget_usd = 0.54")
    assert "limits the calls" not in await read_plan_notes()


@pytest.mark.parametrize(("chains", "population", "parents", "states"), [(30, 1, 1, 40), (10, 12, 3, 8)])
def test_chain_estimate_accounts_for_stragglers(chains, population, parents, states):
    generator, usage, finish_times = Random(0), UsageSums(), []
    for _ in range(chains):
        state = [0.0] * population
        for _ in range(states):
            seconds = [generator.lognormvariate(0, 0.8) for _ in state]
            usage.add(
                UsageSums(len(state), seconds=sum(seconds), squared_seconds=sum(s * s for s in seconds))
            )
            state = [max(generator.sample(state, parents)) + latency for latency in seconds]
        finish_times += state
    expected = estimate_chain_seconds(
        PendingChains({"m": 1}, states, states, chains, parents), {"m": LatencyStats.from_usage(usage, usage)}
    )
    assert expected == pytest.approx(max(finish_times), rel=0.25)


async def test_plan_bounds_model_swaps(harness):
    harness.write_problems(60)
    harness.write_job(models='["a", "mix"]', concurrency=2, experiment='method = "self_refine"\nstates = 2')
    harness.edit_job("max_concurrency", "swap = true\nmax_concurrency")
    assert "at most about 3 swaps" in " ".join((await plan_job(load_job(harness.job_path), None)).notes)
    assert (await harness.run_job()).incomplete_error is None
    assert len(list(itertools.groupby(body["model"] for body in harness.server.requests))) <= 4


async def test_chain_estimate_ignores_latency_of_earlier_load(harness, monkeypatch):
    run, clock, totals = (await harness.run_job()).run, [0.0], UsageTotals()
    monkeypatch.setattr(
        "tts_async.session.progress.time", SimpleNamespace(monotonic=lambda: clock[0], time=time.time)
    )
    progress = Progress(run, totals)
    progress.set_remaining_calls({"a": 3000})
    schedule = SimpleNamespace(
        get_pending_chains=lambda: [PendingChains({"a": 1}, 40, 40, 30, 1)], has_unstarted_trajectories=bool
    )
    call = SimpleNamespace(request=SimpleNamespace(model="a"))
    # 300 calls in flight take 6 s each. They all finish within a second, and the 30 that follow take 2 s.
    for in_flight_count, completed_count, latency in (
        [(300, 50, 6)] * 18 + [(300, 300, 6)] + [(30, 15, 2)] * 8
    ):
        clock[0] += 1
        totals.get_sums("generate", "a", "").add(
            UsageSums(
                completed_count,
                seconds=completed_count * latency,
                squared_seconds=completed_count * latency**2,
            )
        )
        with progress.track_schedule(schedule):
            statuses = progress._build_model_statuses([call] * in_flight_count, True, {})
    assert statuses["a"]["seconds_left"] == pytest.approx(40 * 2, rel=0.1)
