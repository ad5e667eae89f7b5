"""Whether a truncated response without markers counts as thinking or as an answer."""

import asyncio
import itertools

import pytest

from tests.harness import PRICE_SETTING
from tests.models.mocks import (
    MODEL,
    MockRequest,
    MockServer,
    make_chat_response,
    make_error_response,
    make_response_sequence,
    start_mock_pool,
    wait_until,
)
from tts_async.models.pool import reasoning

TRUNCATED = make_chat_response("So", "length")
WITH_THINKING, WITHOUT_THINKING = make_chat_response("Hm</think>12"), make_chat_response("12")


@pytest.mark.parametrize(("earlier_content", "expected"), [("Hm</think>12", ("", "So")), ("12", ("So", ""))])
async def test_truncated_thinking_is_inferred_from_other_responses(earlier_content, expected):
    script = make_response_sequence(make_chat_response(earlier_content), make_chat_response("So", "length"))
    async with start_mock_pool(script) as (_, pool):
        await pool.chat(MockRequest())
        truncated = await pool.chat(MockRequest())
        non_thinking = await pool.chat(
            MockRequest(model=MODEL.model_copy(update={"prompt_suffix": " /no_think"}))
        )
    assert ((truncated.text, truncated.thinking), non_thinking.text) == (expected, "So")


async def test_stored_thinking_is_known_after_resume():
    async with start_mock_pool(make_chat_response("So", "length")) as (_, pool):
        pool.add_stored_responses(MODEL, [True])
        assert (await pool.chat(MockRequest())).thinking == "So"


async def start_requests(server, pool, responses):
    """Send a request per response. Return the requests, their tasks, and the events that release each."""

    async def handle_request(body):
        await releases[body["seed"]].wait()
        return responses[body["seed"]]

    server.script, releases = handle_request, [asyncio.Event() for _ in responses]
    requests = [MockRequest(seed=index, priority=index) for index in range(len(responses))]
    tasks = [asyncio.create_task(pool.chat(request)) for request in requests]
    await wait_until(lambda: server.open == len(responses))
    return requests, tasks, releases


async def release_response(pool, release):
    in_flight = pool.get_status()["in_flight"]
    release.set()
    await wait_until(lambda: pool.get_status()["in_flight"] < in_flight)


@pytest.mark.parametrize("arrival_order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(
    ("third_response", "expected_thinking"),
    [(WITH_THINKING, "So"), (WITHOUT_THINKING, ""), (make_error_response(400), "So")],
)
async def test_result_is_independent_of_arrival_order(arrival_order, third_response, expected_thinking):
    async with start_mock_pool() as (server, pool), asyncio.timeout(20):
        _, tasks, releases = await start_requests(server, pool, [TRUNCATED, WITH_THINKING, third_response])
        for index in arrival_order:
            await release_response(pool, releases[index])
        result, *_ = await asyncio.gather(*tasks, return_exceptions=True)
    assert result.thinking == expected_thinking


@pytest.mark.parametrize(("plain_count", "expected_thinking"), [(2, "So"), (3, "")])
async def test_90_percent_of_the_first_20_responses_decide(plain_count, expected_thinking):
    async with start_mock_pool(TRUNCATED) as (_, pool):
        pool.add_stored_responses(MODEL, [False] * plain_count + [True] * 100)
        assert (await pool.chat(MockRequest())).thinking == expected_thinking


async def test_failed_attempts_do_not_use_up_observations(monkeypatch):
    monkeypatch.setattr(reasoning, "MAX_OBSERVATIONS", 1)
    script = make_response_sequence(make_error_response(429), WITH_THINKING, TRUNCATED)
    async with start_mock_pool(script) as (_, pool):
        await pool.chat(MockRequest())
        assert (await pool.chat(MockRequest())).thinking == "So"


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_no_wait_once_decided_or_stopped(is_stopped):
    async with start_mock_pool() as (server, pool), asyncio.timeout(20):
        pool.add_stored_responses(MODEL, [] if is_stopped else [False] * 3)
        _, tasks, releases = await start_requests(server, pool, [WITH_THINKING, TRUNCATED])
        await release_response(pool, releases[1])
        if is_stopped:
            pool.stop()
        assert (await tasks[1]).text == "So"
        releases[0].set()
        await tasks[0]


async def test_cancellation_during_the_wait_reports_usage():
    async with start_mock_pool() as (server, pool), asyncio.timeout(20):
        requests, tasks, releases = await start_requests(server, pool, [WITH_THINKING, TRUNCATED])
        await release_response(pool, releases[1])
        tasks[1].cancel()
        releases[0].set()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert [usage.output_tokens for usage in requests[1].wasted_usages] == [7]
    assert tasks[0].result().text == "12"


@pytest.mark.slow
async def test_kill_during_the_wait_loses_no_response(harness):
    async def handle_request(body):
        if len(server.bodies) == 1:
            await wait_until(lambda: len(server.bodies) == 2)
            return TRUNCATED
        await is_killed.wait()
        return WITH_THINKING

    is_killed = asyncio.Event()
    async with MockServer(handle_request) as server:
        settings = {"top": "budget_usd = 1", "experiment": 'method = "parallel"\npopulation = 2'}
        harness.write_job(url=server.url, price=PRICE_SETTING, **settings)
        process = harness.start_command("generate", harness.job_path, "--out", harness.run_directory)
        await wait_until(lambda: any(harness.run_directory.glob("held/*.json")))
        process.kill()
        await asyncio.to_thread(process.wait)
        is_killed.set()
        run = (await harness.run_job()).run
    assert len(server.bodies) == 3
    assert sorted(run.calls().select("text", "thinking").collect().rows()) == [("", "So"), ("12", "Hm")]
    assert run.compute_unconfirmed_usd() == pytest.approx(0.04)  # Only the call that was in flight.
    assert not (harness.run_directory / "held").exists()


async def test_detectors_of_unused_variants_are_discarded(monkeypatch):
    monkeypatch.setattr(reasoning, "MAX_DETECTORS", 2)
    detectors = reasoning.ReasoningDetectors()
    first, second, third = (MODEL.model_copy(update={"system": text}) for text in "abc")
    kept, discarded = detectors.get_detector(first), detectors.get_detector(second)
    detectors.get_detector(first)
    detectors.get_detector(third)
    assert detectors.get_detector(first) is kept and detectors.get_detector(second) is not discarded
