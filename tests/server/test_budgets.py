"""The server's budget and the per-request budget of `serve`."""

import asyncio
import errno
from contextlib import suppress

import openai
import pytest

from tests.harness import PRICE_SETTING, get_prompt
from tests.models.client.test_billing import USD_PER_TOKEN, BillingProvider, make_usage, write_priced_job
from tests.models.mocks import DROP_CONNECTION, MockServer, make_chat_response
from tests.server.harness import (
    DIRECT,
    PARALLEL,
    BlockingScript,
    read_spend_file,
    start_server,
    wait_in_thread,
)
from tts_async import InputError
from tts_async.config.loader import load_job
from tts_async.models.client import cost_reconciliation
from tts_async.server.spend_file import open_spend_file


def make_reasoning_server(get_token_count):
    """Return a server that bills `get_token_count(body)` tokens ($0.01 per 100), ignoring max_tokens."""

    def script(body):
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 10 + get_token_count(body)}
        return make_chat_response(f"\\boxed{{{body['seed']}}}", usage=usage)

    return MockServer(script)


async def test_request_budget_returns_last_complete_state(harness):
    harness.write_job(price=PRICE_SETTING, experiment='method = "rsa"\npopulation = 4')
    async with start_server(harness, request_budget_usd=0.058) as server:
        response = await server.ask_question(extra_body={"budget_usd": 5})
        extension = response.tts_async
        assert (extension["incomplete"], extension["calls"]) == ("budget", 10)
        assert response.choices[0].finish_reason == "length"
        assert len(harness.server.requests) == 10
        assert sum(support["votes"] for support in extension["support"]) == 4
        with pytest.raises(openai.BadRequestError, match=r"a call may cost \$0.010"):
            await server.ask_question(extra_body={"budget_usd": 0.009})
    assert read_spend_file(harness)["usd"] == pytest.approx(0.05)


async def test_server_budget_holds_across_concurrency_and_restarts(harness):
    harness.write_job(price=PRICE_SETTING, experiment=PARALLEL.format(8))
    async with start_server(harness, budget_usd=0.102) as server:
        responses = await asyncio.gather(*(server.ask_question() for _ in range(6)), return_exceptions=True)
    extensions = [
        response.tts_async for response in responses if not isinstance(response, openai.RateLimitError)
    ]
    assert len(harness.server.requests) == sum(extension["calls"] for extension in extensions) == 19
    assert "server_budget" in {extension["incomplete"] for extension in extensions}

    async with start_server(harness, store=True) as server:  # The stored budget still applies.
        with pytest.raises(openai.RateLimitError) as raised:
            await server.ask_question()
    assert raised.value.code == "insufficient_quota"
    assert raised.value.response.headers["x-should-retry"] == "false"
    async with start_server(harness, budget_usd=1) as server:
        assert (await server.ask_question()).tts_async["incomplete"] is None
    assert len(harness.server.requests) == 27


async def test_overrun_is_remembered_after_restart(harness):
    async with make_reasoning_server(lambda body: 1000) as upstream:
        harness.write_job(url=upstream.url, price=PRICE_SETTING, experiment='method = "direct"')
        for _ in range(6):
            async with start_server(harness, budget_usd=0.45) as server:
                with suppress(openai.RateLimitError):
                    await server.ask_question()
    assert 0.2 <= 0.1 * len(upstream.bodies) <= 0.45


async def test_overruns_are_saved_per_model_setting(harness):
    async with make_reasoning_server(
        lambda body: int(get_prompt(body).partition("Think for ")[2][:4])
    ) as upstream:
        harness.write_job(
            url=upstream.url, price=PRICE_SETTING, models='["a", "b"]', experiment='method = "direct"'
        )
        harness.edit_job("model-b", "model-a")
        async with start_server(harness) as server:
            await server.ask_question("Think for 1000", model="direct/a")
            await server.ask_question("Think for 0500", model="direct/b")
    with open_spend_file(harness.run_directory, None) as spend_file:
        factors = spend_file.get_overrun_factors(load_job(harness.job_path).models)
    assert factors == pytest.approx({"a": 20, "b": 10})


async def test_startup_fails_if_budget_cannot_be_enforced(harness):
    async def assert_startup_fails(match, **settings):
        with pytest.raises(InputError, match=match):
            async with start_server(harness, **settings):
                pass

    await assert_startup_fails("usd_per_million", request_budget_usd=1)
    await assert_startup_fails("--budget", budget_usd=float("nan"))
    async with start_server(harness):
        await assert_startup_fails("Another tts-async")
    (harness.run_directory / "spend.json").write_text("")
    await assert_startup_fails("is damaged")
    (harness.run_directory / "spend.json").rename(harness.run_directory / "manifest.json")
    await assert_startup_fails("contains a run")


async def test_no_call_is_sent_if_spend_cannot_be_saved(harness, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    harness.write_job(price=PRICE_SETTING)
    async with start_server(harness, budget_usd=1) as server:
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr("os.pwrite", raise_disk_full)
            await server.ask_question()
        assert (harness.server.requests, "No space" in server.log_messages[-1]) == ([], True)
        assert (await server.ask_question()).tts_async["calls"] == 5


async def test_calls_waiting_for_request_budget_hold_no_connection(harness):
    harness.write_job(price=PRICE_SETTING, concurrency=2, experiment=PARALLEL.format(10) + DIRECT)
    harness.server.script = script = BlockingScript(lambda body: "Capped?" in get_prompt(body))
    async with start_server(harness) as server:
        capped = asyncio.create_task(server.ask_question("Capped?", extra_body={"budget_usd": 0.019}))
        await wait_in_thread(lambda: script.blocked_count)
        assert (await server.ask_question(model="direct/a", timeout=30)).tts_async["calls"] == 1
        script.unblock.set()
        assert (await capped).tts_async["calls"] == 2


async def test_unaffordable_request_blocks_no_other(harness):
    harness.write_job(price=", usd_per_million = { input = 100, output = 1 }", experiment=PARALLEL.format(2))
    harness.server.script = script = BlockingScript(lambda body: "Slow?" in get_prompt(body))
    async with start_server(harness, budget_usd=1) as server:
        slow = asyncio.create_task(server.ask_question("Slow?"))
        await wait_in_thread(lambda: script.blocked_count == 2)
        with pytest.raises(openai.RateLimitError, match="does not cover"):
            await server.ask_question("Long? " * 2000, timeout=30)
        assert (await server.ask_question(timeout=30)).tts_async["calls"] == 2
        script.unblock.set()
        assert (await slow).tts_async["incomplete"] is None


async def test_dropped_stream_is_charged_to_the_server_at_its_reported_cost(harness, monkeypatch):
    monkeypatch.setattr(cost_reconciliation, "LOOKUP_DELAYS_SECONDS", [0.01])
    async with BillingProvider(5, make_usage(5, cost=5 * USD_PER_TOKEN)) as provider:
        write_priced_job(harness, provider, 1, population=1, dialect="openrouter")
        drops = [DROP_CONNECTION]
        provider.get_last_event = lambda: drops and drops.pop()
        async with start_server(harness) as server:
            await server.ask_question()
            await wait_in_thread(lambda: server.service.get_status()["usd"] == pytest.approx(provider.bill))
    assert (len(provider.bodies), read_spend_file(harness)["unconfirmed_usd"]) == (2, 0)
