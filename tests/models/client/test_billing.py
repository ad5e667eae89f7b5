"""The budget, tested against a provider that tracks its bill and charges in full for abandoned calls."""

import asyncio
import json
import os
import pty
import signal
from itertools import count

import pytest

from tests.harness import PRICE_SETTING
from tests.models.mocks import (
    DROP_CONNECTION,
    MockResponse,
    MockServer,
    make_chat_response,
    make_error_response,
    make_stream_event,
    wait_until,
)
from tts_async import open_run
from tts_async.commands.status import get_run_status
from tts_async.models.client import cost_reconciliation
from tts_async.pipeline.runner import RunOptions

USD_PER_TOKEN = 1e-4  # At PRICE_SETTING.
PARALLEL = 'method = "parallel"\npopulation = {}'


def make_usage(completion, total=None, **fields):
    return {
        "prompt_tokens": 10,
        "completion_tokens": completion,
        "total_tokens": 10 + (total or completion),
        **fields,
    }


# The tokens that are billed, and the usage that the provider reports.
USAGE_CASES = {
    "plain": (60, make_usage(60)),
    "thinking only in the total": (90, make_usage(5, 90)),
    "thinking beside the completion": (90, make_usage(5, completion_tokens_details={"reasoning_tokens": 85})),
    "bring your own key": (
        90,
        make_usage(9, cost=0, is_byok=True, cost_details={"upstream_inference_cost": 0.009}),
    ),
    "a cost of 0": (90, make_usage(90, cost=0)),
    "all zero": (90, {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}),
    "thinking over max_tokens": (400, make_usage(20, 400)),
    "a price that is too low": (500, make_usage(60, cost=0.05)),
}


class BillingProvider(MockServer):
    """A server that billed_tokens each call on arrival, and responds only while `responding` is set."""

    def __init__(self, tokens, usage):
        super().__init__(self._handle_chat, self)
        self.tokens, self.usage, self.bill = tokens, usage, 0.0
        self.responding, self.reports_costs, self.get_last_event = asyncio.Event(), True, None
        self.responding.set()
        self._ids = count()

    def get(self, path, default):
        if path.startswith("/v1/generation") and self.reports_costs:
            return MockResponse({"data": {"total_cost": self.tokens * USD_PER_TOKEN}})
        return MockResponse({"data": {}}) if path == "/v1/key" else default

    async def _handle_chat(self, body):
        self.bill += self.tokens * USD_PER_TOKEN
        text = f"\\boxed{{{body['seed']}}}"
        if body.get("stream"):
            return MockResponse(self._generate_events(text))
        await self.responding.wait()
        return make_chat_response(text, usage=self.usage)

    async def _generate_events(self, text):
        yield make_stream_event(text, id=f"gen-{next(self._ids)}")
        await self.responding.wait()
        normal_ending = make_stream_event(finish="stop", usage=self.usage) + b"data: [DONE]\n\n"
        yield (self.get_last_event and self.get_last_event()) or normal_ending


def write_priced_job(harness, provider, budget_usd, problem_count=1, population=40, dialect=None):
    harness.write_problems(problem_count)
    settings = {"concurrency": 32, "experiment": PARALLEL.format(population)}
    harness.write_job(url=provider.url, price=PRICE_SETTING, top=f"budget_usd = {budget_usd}", **settings)
    if dialect:
        harness.edit_job("max_concurrency", f'dialect = "{dialect}"\nmax_concurrency')


def read_spend(harness):
    spend = get_run_status(harness.run_directory)["spend"]
    return pytest.approx(spend["usd"]), pytest.approx(spend["unconfirmed_usd"])


async def wait_for_exit(process):
    stderr = (await asyncio.to_thread(process.communicate, timeout=60))[1]
    return process.returncode, stderr


async def wait_for_interrupt(harness):
    await wait_until(
        lambda: "interrupted" in (harness.run_directory / "log.jsonl").read_text().rpartition('"stage"')[2]
    )


@pytest.mark.parametrize("case", USAGE_CASES)
async def test_bill_stays_within_budget(harness, case):
    async with BillingProvider(*USAGE_CASES[case]) as provider:
        write_priced_job(harness, provider, 0.3, problem_count=50, population=4)
        assert "budget_usd" in str((await harness.run_job()).incomplete_error)
        # Without token counts, each call counts at its worst case on an unlisted server.
        assert (0.05 if case == "all zero" else 0.15) < provider.bill <= 0.3
        if "too low" in case:  # A later run remembers the overrun.
            write_priced_job(harness, provider, 0.5, problem_count=50, population=4)
            await harness.run_job()
            assert 0.3 < provider.bill <= 0.5


async def test_short_first_problem_does_not_lower_reservations(harness):
    billed_tokens = []

    async def script(body):
        billed_tokens.append(tokens := 25 if len(billed_tokens) < 20 else 400)
        await asyncio.sleep(0.01)
        return make_chat_response(f"\\boxed{{{body['seed']}}}", usage=make_usage(5, tokens))

    async with MockServer(script) as provider:
        write_priced_job(harness, provider, 1, problem_count=20, population=20)
        assert "budget_usd" in str((await harness.run_job()).incomplete_error)
    assert 0.8 < sum(billed_tokens) * USD_PER_TOKEN <= 1


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all zero", "a price that is too low"])  # Random trials have neither.
async def test_bill_stays_within_budget_across_kills(harness, case):
    async with BillingProvider(*USAGE_CASES[case]) as provider:
        write_priced_job(harness, provider, 2, problem_count=200, population=4)
        for response_count, signals in (0, ["KILL"]), (3, ["INT"]), (3, ["INT", "INT"]), (3, ["KILL"]):
            initial_count = len(provider.bodies)
            provider.responding.set() if response_count else provider.responding.clear()
            process = harness.start_command("generate", harness.job_path, "--out", harness.run_directory)
            await wait_until(lambda: len(provider.bodies) > initial_count + response_count or process.poll())  # noqa: B023
            provider.responding.clear()
            for name in signals:
                await asyncio.sleep(0.2)
                process.send_signal(signal.Signals[f"SIG{name}"])
            await asyncio.sleep(0.2)
            provider.responding.set()
            await wait_for_exit(process)
        assert "budget_usd" in str((await harness.run_job()).incomplete_error)
        # Without token counts, each call counts as four times max_tokens.
        assert (0.25 if case == "all zero" else 1) < provider.bill <= 2


async def test_interrupt_does_not_waste_budget(harness, monkeypatch):
    monkeypatch.setattr("tts_async.session.session.SHUTDOWN_GRACE_SECONDS", 0)
    monkeypatch.setattr("tts_async.session.session.HEARTBEAT_SECONDS", 0.01)
    sessions, messages = [], []

    class Display:
        show_message, show_status = messages.append, lambda *_: None

    async with BillingProvider(50, make_usage(50)) as provider:
        write_priced_job(harness, provider, 1.3, dialect="openai.com")
        provider.responding.clear()
        run_task = asyncio.ensure_future(harness.run_job(options=RunOptions(Display(), sessions.append)))
        await wait_until(lambda: provider.open == 32)
        sessions[0].interrupt()
        await asyncio.sleep(0.1)
        provider.responding.set()
        assert (await run_task).interrupted
        assert "32 paid calls" in messages[-1] and "$0.32" in messages[-1]
        assert (await harness.run_job()).incomplete_error is None
    assert (provider.bill, 0) == read_spend(harness)
    assert len(provider.bodies) == 40


@pytest.mark.slow
async def test_lost_calls_are_reconciled_after_kill(harness):
    async with BillingProvider(5, make_usage(5, cost=5 * USD_PER_TOKEN)) as provider:
        write_priced_job(harness, provider, 0.325, dialect="openrouter")
        provider.responding.clear()
        process = harness.start_command("generate", harness.job_path, "--out", harness.run_directory)
        journal = harness.run_directory / "reservations"
        await wait_until(
            lambda: sum(path.read_text().count("gen-") for path in journal.glob("*.jsonl")) == 32
        )
        process.kill()
        await wait_for_exit(process)
        provider.responding.set()
        provider.reports_costs = False
        message = str((await harness.run_job()).incomplete_error)
        assert "$0.32 is unconfirmed" in message and "looks up their cost" in message
        provider.reports_costs = True
        assert (await harness.run_job()).incomplete_error is None
    assert len(provider.bodies) == 32 + 40
    assert (provider.bill, 0) == read_spend(harness)


async def test_dropped_stream_is_charged_at_reported_cost(harness, monkeypatch):
    monkeypatch.setattr(cost_reconciliation, "LOOKUP_DELAYS_SECONDS", [0.01])
    async with BillingProvider(5, make_usage(5, cost=5 * USD_PER_TOKEN)) as provider:
        write_priced_job(harness, provider, 0.1, population=10, dialect="openrouter")
        drops = [DROP_CONNECTION] * 10
        provider.get_last_event = lambda: drops and drops.pop()
        assert (await harness.run_job()).incomplete_error is None
    assert len(provider.bodies) == 20
    assert (provider.bill, 0) == read_spend(harness)


async def test_openrouter_stream_error_is_free(harness):
    async with BillingProvider(5, make_usage(5, cost=5 * USD_PER_TOKEN)) as provider:
        write_priced_job(harness, provider, 0.025, population=2, dialect="openrouter")
        errors = [make_stream_event(finish="error", **make_error_response(502).body)] * 2
        provider.get_last_event = lambda: errors and errors.pop()
        assert (await harness.run_job()).incomplete_error is None
    assert read_spend(harness) == (2 * 5 * USD_PER_TOKEN, 0)


async def test_filtered_response_is_charged_at_its_usage(harness):
    async with MockServer(make_chat_response("no", "content_filter", make_usage(7))) as provider:
        write_priced_job(harness, provider, 1, population=2)
        assert "filtered" in str((await harness.run_job()).incomplete_error)
    assert read_spend(harness) == (2 * 7 * USD_PER_TOKEN, 0)


@pytest.mark.slow
async def test_closed_terminal_loses_no_responses(harness):
    async with BillingProvider(50, make_usage(50)) as provider:
        write_priced_job(harness, provider, 1.3, dialect="openai.com")
        provider.responding.clear()
        master_fd, terminal_fd = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
        process = harness.start_command("run", harness.job_path, "--out", harness.run_directory, **streams)
        os.close(terminal_fd)
        await wait_until(lambda: provider.open == 32)
        os.close(master_fd)
        process.send_signal(signal.SIGHUP)
        await wait_for_interrupt(harness)
        process.send_signal(signal.SIGHUP)  # From the shell, and then from the kernel.
        await asyncio.sleep(0.05)
        provider.responding.set()
        assert (await wait_for_exit(process))[0] == 129
    assert open_run(harness.run_directory).answers().collect().height == 32
    assert json.loads((harness.run_directory / "status.json").read_text())["spend"]["unconfirmed_usd"] == 0
