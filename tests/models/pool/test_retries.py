import asyncio
import time
from email.utils import formatdate

import pytest

from tests.models.mocks import (
    DROP_CONNECTION,
    MockRequest,
    MockResponse,
    MockServer,
    chat_all,
    create_pool,
    load_recording,
    make_chat_response,
    make_delayed_script,
    make_error_response,
    make_response_sequence,
    make_stream_event,
    reserve_closed_port,
    start_mock_pool,
    wait_until,
)
from tts_async.errors import Halted, InputError
from tts_async.models import transport
from tts_async.models.errors import parse_error_response
from tts_async.models.pool import replica, retries, routes
from tts_async.models.types import CallFailed


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retries, "_compute_backoff", lambda *_: 0.01)


INTERRUPTED_CHOICE = {
    "message": {"content": "half"},
    "finish_reason": "error",
    "error": {"code": 502, "message": "x"},
}


@pytest.mark.parametrize(
    ("stream", "failure", "maybe_billed"),
    [
        (False, MockResponse({"error": {"code": 502, "message": "x"}}), False),
        (False, MockResponse({"error": {"http_status": 404, "availability": {"retryable": True}}}), False),
        (False, MockResponse({"choices": [INTERRUPTED_CHOICE]}), True),
        (False, make_chat_response("half", "insufficient_system_resource"), True),
        (False, make_chat_response("half", "aborted"), True),
        (False, make_error_response(429, metadata={"provider_error_code": "insufficient_quota"}), False),
        (False, MockResponse(b"  \n \n"), True),
        (False, MockResponse({"choices": []}), True),
        (False, make_chat_response("", usage={"completion_tokens": 0}), True),
        (False, make_chat_response("half", "abort"), True),
        (False, MockResponse({"object": "error", "message": "x", "code": 500}, 500), False),
        (False, MockResponse(b"<html>Bad gateway</html>", 502), False),
        (False, make_error_response(429), False),
        (False, make_error_response(504), True),
        (False, DROP_CONNECTION, True),
        (True, MockResponse(make_stream_event("half")), True),
        (True, MockResponse(make_stream_event("half") + b"data: [DONE]\n\n"), True),
        (
            True,
            MockResponse(make_stream_event("half") + b'data: {"error":{"code":500}}\n\ndata: [DONE]\n\n'),
            True,
        ),
        (True, MockResponse(make_stream_event("half") + b'error: {"code":500,"message":"x"}\n\n'), True),
        (
            True,
            MockResponse(make_stream_event("a") + b'data: {"choi\n\n' + make_stream_event("c", "stop")),
            True,
        ),
        (True, MockResponse({"error": {"code": 429, "message": "x"}}), False),
    ],
)
async def test_failed_attempt_is_retried_with_same_seed(stream, failure, maybe_billed):
    script = make_response_sequence(failure, make_chat_response())
    async with start_mock_pool(script, stream=stream) as (server, pool):
        result = await pool.chat(request := MockRequest())
    assert (result.text, result.attempts, result.resampled) == ("ok", 2, False)
    assert (request.attempt_count, request.billing_flags) == (2, [maybe_billed])
    assert server.bodies[0] == server.bodies[1]


async def test_unparsable_output_is_resampled():
    def handle_request(body):
        return (
            make_error_response(500, "HarmonyError: Unexpected token 200002")
            if body["seed"] == 1
            else make_chat_response()
        )

    async with start_mock_pool(handle_request) as (_, pool):
        result = await pool.chat(MockRequest())
    assert (result.resampled, result.attempts) == (True, 2)


async def test_retries_are_limited():
    async with start_mock_pool(make_error_response(500), retries=2) as (server, pool):
        with pytest.raises(CallFailed) as failure:
            await pool.chat(MockRequest())
    assert (failure.value.cause, len(server.bodies)) == ("server_error", 3)


@pytest.mark.parametrize("status", [429, 502])
async def test_isolated_failure_is_not_an_outage(status):
    async with start_mock_pool(
        lambda body: make_error_response(status) if "always fails" in str(body) else make_chat_response()
    ) as (_, pool):
        failing_calls = asyncio.create_task(pool.chat(MockRequest("always fails")))
        async with asyncio.timeout(20):
            while not failing_calls.done():
                await pool.chat(MockRequest())
    assert isinstance(failing_calls.exception(), CallFailed)


async def generate_chunks(chunk, interval, count, end=b""):
    for _ in range(count):
        yield chunk
        await asyncio.sleep(interval)
    yield end


async def test_active_stream_never_times_out():
    def handle_request(body):
        return MockResponse(
            generate_chunks(make_stream_event("x" * 1000), 0.03, 40, make_stream_event(finish="stop"))
        )

    async with start_mock_pool(
        handle_request, stream=True, timeout_seconds=0.7, idle_timeout_seconds=0.7
    ) as (
        _,
        pool,
    ):
        result = await pool.chat(MockRequest())
    assert (len(result.text), result.attempts) == (40_000, 1)


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (make_delayed_script(60), {"timeout_seconds": 0.15}),
        (make_delayed_script(60), {"stream": True, "idle_timeout_seconds": 0.15}),
        (
            lambda _: MockResponse(generate_chunks(make_stream_event("x"), 60, 1)),
            {"stream": True, "idle_timeout_seconds": 0.15},
        ),
        (
            lambda _: MockResponse(generate_chunks(b": wait\n\n" * 300, 0.01, 9999)),
            {"stream": True, "timeout_seconds": 0.15},
        ),
        (lambda _: MockResponse(generate_chunks(b" ", 0.01, 9999)), {"timeout_seconds": 0.15}),
    ],
)
async def test_silent_request_times_out(script, settings):
    async with start_mock_pool(script, retries=1, **settings) as (_, pool):
        with pytest.raises(CallFailed) as failure:
            await pool.chat(request := MockRequest())
    assert (failure.value.cause, request.billing_flags) == ("timeout", [True, True])


async def test_blocked_event_loop_causes_no_connect_timeout():
    async with start_mock_pool(connect_timeout_seconds=0.3) as (_, pool):
        calls = chat_all(pool, [MockRequest() for _ in range(50)])
        await wait_until(lambda: pool.get_status()["in_flight"])
        time.sleep(0.5)
        assert {result.attempts for result in await calls} == {1}


@pytest.mark.parametrize("stream", [False, True])
async def test_oversized_response_fails(monkeypatch, stream):
    monkeypatch.setattr(replica, "MAX_RESPONSE_BYTES", 1 << 20)
    monkeypatch.setattr(replica, "MAX_STREAM_BYTES", 1 << 20)
    async with start_mock_pool(
        lambda _: MockResponse(generate_chunks(b"x" * 65536, 0, 10**6)), stream=stream
    ) as (_, pool):
        with pytest.raises(CallFailed, match="over 1 MB"):
            await pool.chat(MockRequest())


async def test_empty_account_halts_without_lowering_max_tokens():
    async with start_mock_pool(make_error_response(402, "You can only afford 12 tokens")) as (server, pool):
        with pytest.raises(Halted, match="Add credit"):
            await pool.chat(MockRequest())
    assert [body["max_tokens"] for body in server.bodies] == [100, 100]  # The second is a probe.


async def test_no_host_error_mentions_price_limit():
    script = make_error_response(404, "No endpoints found for m")
    async with start_mock_pool(script, dialect="openrouter") as (_, pool):
        with pytest.raises(InputError, match="usd_per_million"):
            await pool.chat(MockRequest())


async def test_moderation_fails_call_but_denied_key_stops_run():
    script = make_response_sequence(
        make_error_response(403, "Input was flagged"), make_error_response(403, "Not in your region")
    )
    async with start_mock_pool(script) as (_, pool):
        with pytest.raises(CallFailed):
            await pool.chat(MockRequest())
        with pytest.raises(InputError, match="denies access"):
            await pool.chat(MockRequest())


@pytest.mark.parametrize(
    "rejection",
    [
        make_error_response(500, "Context size has been exceeded."),
        make_error_response(402, "Too much reserved", metadata={"reason": "in_flight_budget_exhausted"}),
    ],
)
async def test_overload_lowers_concurrency_without_failures(rejection):
    async def handle_request(body):
        return rejection if server.open > 2 else await make_delayed_script(0.01)(body)

    async with start_mock_pool(handle_request, retries=0) as (server, pool):
        result = await chat_all(pool, [MockRequest() for _ in range(40)])
        assert pool.get_status()["limit"] <= 4
    assert [response.text for response in result] == ["ok"] * 40


async def test_retry_after_is_honoured():
    script = make_response_sequence(
        make_error_response(429, headers={"retry-after": "0.3"}), make_chat_response()
    )
    async with start_mock_pool(script) as (_, pool):
        start_time = time.monotonic()
        await pool.chat(MockRequest())
    assert time.monotonic() - start_time >= 0.29


def test_retry_after_parses_dates_and_ignores_invalid_values(monkeypatch):
    assert 55 < parse_error_response(429, "", formatdate(time.time() + 60, usegmt=True)).retry_after <= 60
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        without_timezone = parse_error_response(
            429, "", time.asctime(time.gmtime(time.time() + 60))
        ).retry_after
    time.tzset()
    assert 55 < without_timezone <= 60
    assert [parse_error_response(429, "", text).retry_after for text in ("soon", "-3", "nan")] == [0, 0, 0]


async def test_very_long_retry_after_halts():
    async with start_mock_pool(make_error_response(429, headers={"retry-after": "86400"})) as (_, pool):
        with pytest.raises(Halted, match="86400 seconds"):
            await pool.chat(MockRequest())


async def test_restart_uses_no_retries():
    events, server = [], MockServer(make_response_sequence(make_chat_response()))
    await server.__aenter__()
    async with create_pool(server, retries=0, on_event=lambda name, _: events.append(name)) as pool:
        await pool.chat(MockRequest())
        server.script = make_delayed_script(60)
        requests = [MockRequest() for _ in range(10)]
        calls = chat_all(pool, requests)
        await wait_until(lambda: server.open == 10)
        await server.__aexit__()
        await wait_until(lambda: pool.get_status()["outage_seconds"] > 0.3)
        assert pool.get_status()["replicas_down"] == 1
        server.script = make_chat_response()
        async with server:
            await calls
    assert [request.billing_flags for request in requests] == [[True]] * 10
    assert [name for name in events if name != "retry"] == ["replica_down", "replica_up"]


@pytest.mark.parametrize("calls", [1, 20])
async def test_gateway_outage_uses_no_retries(calls):
    async with start_mock_pool(make_error_response(503), retries=0) as (server, pool):
        pending = chat_all(pool, [MockRequest() for _ in range(calls)])
        await wait_until(lambda: pool.get_status()["outage_seconds"] > 0.3)
        assert len(server.bodies) < 2 * calls + 10
        server.script = make_chat_response()
        assert len(await pending) == calls


@pytest.mark.parametrize("status", [503, 429])
async def test_outage_timeout_halts(status):
    async with start_mock_pool(make_error_response(status), outage_seconds=0.2) as (_, pool):
        with pytest.raises(Halted, match="outage_seconds"):
            await pool.chat(MockRequest())


async def test_unreachable_endpoint_is_an_input_error():
    async with (
        reserve_closed_port() as first,
        reserve_closed_port() as second,
        create_pool(first, second) as pool,
    ):
        with pytest.raises(InputError, match="Start the server"):
            await pool.chat(request := MockRequest())
    assert request.attempt_count == 0


async def test_down_replica_is_skipped_until_it_recovers():
    async with MockServer() as late_server:
        pass
    async with (
        MockServer(make_delayed_script(0.01)) as healthy_server,
        create_pool(late_server, healthy_server, retries=0) as pool,
    ):
        await chat_all(pool, [MockRequest(affinity=index) for index in range(20)])
        assert (len(healthy_server.bodies), pool.get_status()["replicas_down"]) == (20, 1)
        async with late_server, asyncio.timeout(20):
            while pool.get_status()["replicas_down"]:
                await chat_all(pool, [MockRequest(affinity=index) for index in range(4)])
    assert late_server.bodies


async def test_fast_failing_replica_does_not_attract_requests():
    broken, healthy_server = MockServer(make_error_response(500)), MockServer(make_delayed_script(0.01))
    async with broken, healthy_server, create_pool(broken, healthy_server, max_concurrency=8) as pool:
        await chat_all(pool, [MockRequest(affinity=index) for index in range(100)])
    assert len(healthy_server.bodies) == 100
    assert len(broken.bodies) < 40


async def test_persistent_gateway_errors_do_not_block_other_requests(monkeypatch):
    monkeypatch.setattr(routes, "_MAX_COOLDOWN_SECONDS", 0.01)
    monkeypatch.setattr(routes, "_MIN_COOLDOWN_SECONDS", 0.01)
    async with start_mock_pool(
        lambda body: make_error_response(502) if "always fails" in str(body) else make_chat_response(),
        max_concurrency=4,
    ) as (_, pool):
        failing_calls = asyncio.gather(
            *(pool.chat(MockRequest("always fails")) for _ in range(40)), return_exceptions=True
        )
        async with asyncio.timeout(20):
            result = await chat_all(pool, [MockRequest(priority=1) for _ in range(20)])
        pool.stop()
        await failing_calls
    assert {response.attempts for response in result} == {1}


async def test_sudden_server_errors_are_an_outage():
    async with start_mock_pool(max_concurrency=8) as (server, pool):
        await pool.chat(MockRequest())
        server.script = make_error_response(500, "Connection error.")
        calls = chat_all(pool, [MockRequest(seed=index) for index in range(100)])
        await wait_until(lambda: calls.done() or pool.get_status()["outage_seconds"] > 0.3)
        server.script = make_chat_response()
        assert len(await calls) == 100


async def test_crashed_vllm_engine_uses_no_retries():
    pages = {"/v1/models": load_recording("vllm-render/models"), "/health": MockResponse(b"", 503)}
    script = make_error_response(500, "EngineCore encountered an issue.")
    async with start_mock_pool(script, pages, retries=0) as (server, pool):
        call = asyncio.create_task(pool.chat(MockRequest()))
        await wait_until(lambda: call.done() or pool.get_status()["outage_seconds"] > 0.3)
        server.script = make_chat_response()
        assert (await call).text == "ok"


async def test_disconnect_after_last_event_is_not_retried():
    async def generate_stream():
        yield make_stream_event("ok", "stop") + b"data: [DONE]\n\n"
        yield DROP_CONNECTION

    async with start_mock_pool(lambda body: MockResponse(generate_stream()), stream=True) as (server, pool):
        assert (await pool.chat(MockRequest())).text == "ok"
    assert len(server.bodies) == 1


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("has_other_traffic", [False, True])
async def test_seed_dependent_failure_is_resampled(status, has_other_traffic):
    async with start_mock_pool(
        lambda body: make_error_response(status) if body["seed"] == 0 else make_chat_response()
    ) as (_, pool):
        failing_call = asyncio.create_task(pool.chat(MockRequest(seed=0)))
        async with asyncio.timeout(20):
            while has_other_traffic and not failing_call.done():
                await pool.chat(MockRequest())
            assert (await failing_call).resampled


@pytest.mark.parametrize("failure", [DROP_CONNECTION, make_error_response(408)])
async def test_lost_response_keeps_its_seed(failure):
    async with start_mock_pool(failure) as (server, pool):
        with pytest.raises(CallFailed):
            await pool.chat(MockRequest())
    assert [body["seed"] for body in server.bodies] == [1] * 7


async def test_status_describes_outage():
    async with start_mock_pool(make_error_response(503, "No model"), outage_seconds=600) as (server, pool):
        start_time, call = time.time(), asyncio.create_task(pool.chat(MockRequest()))
        await wait_until(lambda: pool.get_status()["outages"])
        [outage] = pool.get_status()["outages"]
        assert (outage["endpoint"], outage["model"], outage["urls"]) == ("gpu", "m", [server.url])
        assert start_time <= outage["since"] <= time.time()
        assert (outage["gives_up_at"] - outage["since"], outage["reason"]) == (600, "HTTP 503: No model")
        server.script = make_chat_response()
        await call
        assert pool.get_status()["outages"] == []


async def test_batched_stream_is_read_completely(monkeypatch):
    monkeypatch.setattr(transport, "_STREAMS_FOR_FULL_DELAY", 1)

    def handle_request(body):
        async def generate_stream():
            await asyncio.sleep(0.35)  # Long enough for reads to be batched.
            for chunk in [
                make_stream_event("a"),
                make_stream_event("b"),
                make_stream_event("c" * 1000) * 1500,
                make_stream_event("d"),
                make_stream_event(finish="stop"),
            ]:
                yield chunk
                await asyncio.sleep(0.002)

        return MockResponse(generate_stream())

    async with start_mock_pool(handle_request, stream=True) as (_, pool), asyncio.timeout(20):
        assert (await pool.chat(MockRequest())).text == "ab" + "c" * 1_500_000 + "d"
