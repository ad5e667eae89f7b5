"""Deadlines, overload and fairness in `serve`, and the isolation between requests."""

import asyncio
import gc
from itertools import accumulate

import openai
import pytest

from tests.harness import PRICE_SETTING, get_prompt, make_error_response
from tests.server.harness import (
    DIRECT,
    PARALLEL,
    BlockingScript,
    read_spend_file,
    start_server,
    wait_in_thread,
)
from tts_async.graders.registry import build_grader
from tts_async.pipeline.generation.trajectory import Trajectory
from tts_async.server import app, request_handler, service
from tts_async.server.fair_queueing import FairQueueing
from tts_async.server.request_handler import RequestHandler


async def test_deadline_cancels_calls_and_returns_partial_answer(harness):
    harness.write_job(price=PRICE_SETTING)
    harness.server.script = script = BlockingScript(lambda body: len(harness.server.requests) > 1)
    async with start_server(harness, deadline_seconds=600) as server:
        pending = asyncio.create_task(server.ask_question())
        await wait_in_thread(lambda: script.blocked_count)
        (handler,) = server.service._handlers
        handler.shorten_deadline(0, "deadline")
        extension = (await pending).tts_async
        assert (extension["incomplete"], extension["state"], extension["unconfirmed_usd"]) == (
            "deadline",
            1,
            0.01,
        )
        await wait_in_thread(lambda: script.cancelled_count)
        with pytest.raises(openai.APIStatusError) as raised:
            await server.ask_question(extra_body={"deadline_seconds": 0.05})
    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (504, "false")


@pytest.mark.parametrize("stream", [False, True])
async def test_disconnect_cancels_calls(harness, monkeypatch, stream):
    harness.write_job(price=PRICE_SETTING, concurrency=2, experiment=PARALLEL.format(10))
    harness.server.script = script = BlockingScript()
    monkeypatch.setattr(app, "FIRST_KEEPALIVE_SECONDS", 0.01)
    async with start_server(harness) as server:
        pending = asyncio.create_task(server.ask_question(stream=stream))
        await wait_in_thread(lambda: script.blocked_count == 2)
        if stream:
            await (await pending).close()
        else:
            pending.cancel()
        await wait_in_thread(
            lambda: script.cancelled_count == 2 and not server.service.get_status()["open_requests"]
        )
        script.unblock.set()
        assert (await server.ask_question()).tts_async["calls"] == 10
    assert len(harness.server.requests) == 12
    assert read_spend_file(harness) == pytest.approx(
        {"usd": 0.05, "unconfirmed_usd": 0.02, "budget_usd": None}
    )


async def test_shutdown_keeps_responses_in_flight(harness):
    harness.server.script = script = BlockingScript()
    async with start_server(harness) as server:
        pending = asyncio.create_task(server.ask_question())
        await wait_in_thread(lambda: script.blocked_count)
        server.service.stop()
        script.unblock.set()
        assert (await pending).tts_async["incomplete"] == "shutdown"
        with pytest.raises(openai.APIStatusError, match="503"):
            await server.ask_question()
    assert len(harness.server.requests) == 1


async def test_large_request_does_not_starve_small_one(harness):
    harness.write_job(concurrency=2, experiment=PARALLEL.format(50) + DIRECT)
    harness.server.script = script = BlockingScript(lambda body: len(harness.server.requests) > 20)
    async with start_server(harness) as server:
        large = asyncio.create_task(server.ask_question("Large?"))
        await wait_in_thread(lambda: script.blocked_count == 2)
        small = asyncio.create_task(server.ask_question("Small?", model="direct/a"))
        await wait_in_thread(lambda: server.service.get_status()["open_requests"] == 2)
        script.unblock.set()
        await asyncio.gather(large, small)
    assert ["Small?" in get_prompt(body) for body in harness.server.requests].index(True) <= 20 + 5


def test_small_requests_do_not_starve_large_one():
    queue, sent = FairQueueing(), []
    large = accumulate(range(30), lambda previous, _: queue.enqueue_call("m", previous), initial=0)
    waiting = [(call_round, 0, "large") for call_round in list(large)[1:]]
    for arrival in range(1, 150):
        if sum(name == "small" for *_, name in waiting) < 2:
            waiting.append((queue.enqueue_call("m", 0), arrival, "small"))
        waiting.sort()
        call_round, _, name = waiting.pop(0)
        queue.dequeue_call("m", call_round)
        sent.append(name)
    assert sent.count("large") == 30
    assert sent[:60].count("small") >= 25


async def test_overload_returns_retryable_429(harness, monkeypatch):
    monkeypatch.setattr(service, "MAX_OPEN_ANSWERS", 5)
    harness.write_job(experiment=PARALLEL.format(3) + DIRECT)
    harness.server.script = script = BlockingScript()
    async with start_server(harness, max_requests=2) as server:
        pending = []
        for model, call_count in ("parallel/a", 3), ("direct/a", 4):
            pending.append(asyncio.create_task(server.ask_question(model=model)))
            await wait_in_thread(lambda expected=call_count: script.blocked_count == expected)
            with pytest.raises(openai.RateLimitError) as raised:
                await server.ask_question(model=model)
            assert raised.value.response.headers["retry-after"] == "1"
        script.unblock.set()
        await asyncio.gather(*pending)
        assert (await server.ask_question()).tts_async["calls"] == 3


@pytest.mark.parametrize(
    ("status", "upstream_message", "expected_status"),
    [
        (400, "Over the context length.", 400),
        (400, "Invalid request.", 400),
        (400, "Unsupported value: temperature.", 400),
        (401, "Wrong key.", 502),
        (402, "No credit.", 502),
        (404, "The model does not exist.", 502),
    ],
)
async def test_upstream_error_fails_one_request_without_leaking_key(
    harness, monkeypatch, status, upstream_message, expected_status
):
    monkeypatch.setenv("UPSTREAM_KEY", key := "upstream-secret-0123456789")
    harness.write_job(concurrency='2\napi_key_env = "UPSTREAM_KEY"', experiment=PARALLEL.format(20))
    harness.server.script = lambda body: (
        make_error_response(status, f"{upstream_message} {key}") if "Bad?" in get_prompt(body) else key
    )
    async with start_server(harness) as server:
        with pytest.raises(openai.APIStatusError) as raised:
            await server.ask_question("Bad?")
        _, good = await asyncio.gather(
            server.ask_question("Bad?"), server.ask_question(), return_exceptions=True
        )
    assert (raised.value.status_code, good.tts_async["calls"]) == (expected_status, 20)
    assert key not in raised.value.response.text + good.model_dump_json() + "".join(server.log_messages)


async def test_server_recovers_after_long_outage(harness):
    harness.write_job(concurrency="4\noutage_seconds = 0.1", experiment=PARALLEL.format(8))
    async with start_server(harness) as server:
        await server.ask_question()
        harness.server.script = lambda body: make_error_response(503, "Unavailable.")
        with pytest.raises(openai.InternalServerError):
            await server.ask_question()
        harness.server.script = lambda body: None
        pool = server.service._context.client.endpoints.open_pools["e"]
        while pool.get_status()["replicas_down"]:
            await asyncio.gather(server.ask_question(), return_exceptions=True)
        assert (await server.ask_question()).tts_async["calls"] == 8
    assert any("is down" in message for message in server.log_messages)


async def test_grader_timeout_marks_vote_incomplete(harness, monkeypatch):
    monkeypatch.setattr(request_handler, "VOTE_TIMEOUT_SECONDS", 0.05)
    (harness.directory / "custom.py").write_text(
        "import time, tts_async\nclass Slow(tts_async.Grader):\n"
        "    is_correct = None\n    def canonical(self, final): time.sleep(60)"
    )
    harness.write_job(experiment=PARALLEL.format(3))
    harness.edit_job("[benchmarks.p]", '[benchmarks.p]\ngrader = "custom.py:Slow"')
    final_answers = ["x", "y", "$y$"]
    harness.server.script = lambda body: f"<answer>{final_answers.pop()}</answer>"
    async with start_server(harness) as server:
        extension = (await server.ask_question()).tts_async
    assert (extension["incomplete"], extension["support"][0]["votes"]) == ("vote", 2)


@pytest.mark.parametrize("name", ["auto", "math", "choice", "judge", "amo", "games", "arc"])
def test_integer_is_its_own_canonical_form(name):
    numbers = ["0", "7", "-12", "1000", "9" * 18]
    assert [build_grader(name).canonical(number) for number in numbers] == numbers


async def test_finished_request_has_no_reference_cycle(harness):
    harness.write_job(price=PRICE_SETTING, experiment='method = "rsa"\nstates = 2\npopulation = 3')
    async with start_server(harness) as server:
        gc.collect()
        gc.disable()
        try:
            await server.ask_question()
            await server.sdk.models.list()
            assert not [item for item in gc.get_objects() if type(item) in (RequestHandler, Trajectory)]
        finally:
            gc.enable()
