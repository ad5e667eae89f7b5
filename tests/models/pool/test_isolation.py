"""An error that only some requests get fails those requests, and neither slows nor stops the others."""

import asyncio

import pytest

from tests.models.mocks import (
    MockRequest,
    MockResponse,
    chat_all,
    make_chat_response,
    make_delayed_script,
    make_error_response,
    start_mock_pool,
    wait_until,
)
from tts_async.errors import Halted
from tts_async.models.pool import retries
from tts_async.models.types import CallFailed

ERRORS = [make_error_response(status) for status in (400, 401, 402, 403, 404, 408, 429, 500, 502, 503)] + [
    make_error_response(429, "insufficient_quota"),
    make_error_response(429, headers={"retry-after": "86400"}),
    make_error_response(500, "Context size has been exceeded."),
]


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(retries, "_compute_backoff", lambda *_: 0.02)
    monkeypatch.setattr(retries, "REJECTION_TIMEOUT_SECONDS", 0.1)


def reject_bad_prompts(error):
    return lambda body: error if "bad" in body["messages"][0]["content"] else make_chat_response()


@pytest.mark.parametrize("error", ERRORS)
async def test_failing_group_leaves_no_limit_on_later_requests(error):
    async with start_mock_pool(reject_bad_prompts(error)) as (server, pool), asyncio.timeout(20):
        failing = asyncio.gather(*(pool.chat(MockRequest("bad")) for _ in range(8)), return_exceptions=True)
        await wait_until(lambda: len(server.bodies) >= 8)
        while not failing.done():
            await chat_all(pool, [MockRequest(f"good {index}", priority=1) for index in range(4)])
            status = pool.get_status()
            assert (status["limits"], status["replicas_down"]) == ({"m": "open"}, 0)
            await asyncio.sleep(0.01)
    assert {type(result) for result in failing.result()} == {CallFailed}


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("group_count", [1, 3])
@pytest.mark.slow
async def test_failing_groups_end_without_other_traffic(status, group_count):
    script = reject_bad_prompts(make_error_response(status))
    async with start_mock_pool(script) as (_, pool), asyncio.timeout(30):
        calls = [pool.chat(MockRequest(f"bad {index % group_count}")) for index in range(6)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert (await pool.chat(MockRequest())).attempts == 1
    assert {type(result) for result in results} == {CallFailed}


async def test_outage_of_all_groups_outlasts_the_probes():
    async with start_mock_pool(make_error_response(503), retries=0) as (server, pool):
        calls = chat_all(pool, [MockRequest(f"question {index}") for index in range(10)])
        await wait_until(lambda: calls.done() or pool.get_status()["outage_seconds"] > 0.5)
        server.script = make_chat_response()
        assert len(await calls) == 10


async def test_scheduler_starts_other_problems_while_the_first_waits_for_retries(harness, monkeypatch):
    monkeypatch.setattr(retries, "REJECTION_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr("tts_async.pipeline.generation.scheduler.UPDATE_INTERVAL_SECONDS", 0.02)

    async with start_mock_pool() as (server, _):
        server.script = lambda body: (
            make_error_response(429)
            if body["messages"] == server.bodies[0]["messages"]
            else make_chat_response()
        )
        harness.write_problems(8)
        harness.write_job(url=server.url, concurrency=1, experiment='method = "parallel"\npopulation = 4')
        harness.edit_job("max_tokens", "guard = false, max_tokens")
        run_task = asyncio.ensure_future(harness.run_job())
        await wait_until(
            lambda: (
                len(server.prompts) - server.prompts.count(server.prompts[0] if server.bodies else "") == 28
            )
        )
        server.script = make_chat_response()
        assert (await run_task).incomplete_error is None


async def test_seed_rejected_with_http_500_is_omitted():
    def handle_request(body):
        return make_error_response(500, "Unknown field: seed") if "seed" in body else make_chat_response()

    async with start_mock_pool(handle_request) as (_, pool):
        assert (await pool.chat(MockRequest())).adaptations == ("no seed",)


async def test_output_limit_error_is_a_truncated_sample():
    message = "Could not finish the message because max_tokens or model output limit was reached."
    async with start_mock_pool(make_error_response(400, message)) as (_, pool):
        result = await pool.chat(MockRequest())
    assert (result.text, result.finish_reason, result.output_tokens) == ("", "length", 100)


async def test_openrouter_403_is_a_refusal_or_a_spent_budget():
    refusal = make_error_response(403, "No", metadata={"error_type": "refusal"})
    async with start_mock_pool(refusal) as (server, pool):
        with pytest.raises(CallFailed) as failure:
            await pool.chat(MockRequest())
        assert failure.value.cause == "filtered"
        server.script = make_error_response(403, "Guardrail", metadata={"limit_source": "workspace"})
        with pytest.raises(Halted, match="Add credit"):
            await pool.chat(MockRequest())


async def test_hanging_metrics_page_does_not_limit_concurrency():
    async def hang_forever():
        await asyncio.sleep(60)
        yield b""

    pages = {"/metrics": lambda: MockResponse(hang_forever())}
    async with start_mock_pool(make_delayed_script(60), pages) as (server, pool), asyncio.timeout(8):
        calls = [asyncio.create_task(pool.chat(MockRequest())) for _ in range(100)]
        await wait_until(lambda: server.open == 100)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
