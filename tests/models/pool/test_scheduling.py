import asyncio
import heapq
import json
import random
import time
import tracemalloc

import anyio
import pytest

from tests.models.mocks import (
    MODEL,
    MockRequest,
    MockResponse,
    MockServer,
    chat_all,
    create_pool,
    load_recording,
    make_chat_response,
    make_delayed_script,
    make_error_response,
    start_mock_pool,
    wait_until,
)
from tts_async.config.endpoint import Endpoint
from tts_async.messages import Message
from tts_async.models.pool import queue_monitor
from tts_async.models.pool.replica import Replica
from tts_async.models.pool.routes import Route, choose_route
from tts_async.models.pool.server_metrics import parse_queue_metrics
from tts_async.models.providers import GENERIC_DIALECT
from tts_async.models.types import RequestAborted


def make_blocking_script():
    """Return a script, and the event that it waits for before responding."""
    release = asyncio.Event()

    async def handle_request(body):
        await release.wait()
        return make_chat_response()

    return handle_request, release


async def test_opening_a_pool_sends_no_request():
    async with start_mock_pool() as (server, pool):
        await asyncio.sleep(0.12)
        assert json.loads(json.dumps(pool.get_status()))["limit"] == 256
    assert server.header_blocks == []


async def test_requests_are_sent_by_priority_across_models():
    models = [MODEL, MODEL.model_copy(update={"name": "other"})]
    order = [5, 2, 9, 0, 7, 1, 8]
    async with start_mock_pool(max_concurrency=1) as (server, pool):
        await chat_all(pool, [MockRequest(str(index), models[index % 2], priority=index) for index in order])
    assert server.prompts == sorted(map(str, order))


async def test_released_slot_goes_to_same_chain():
    async def run_chain():
        for step in range(3):
            await pool.chat(MockRequest(f"step {step}"))
            for _ in range(3):
                await asyncio.sleep(0)

    async with start_mock_pool(max_concurrency=1) as (server, pool):
        await asyncio.gather(run_chain(), pool.chat(MockRequest("later", priority=9)))
    assert server.prompts == ["step 0", "step 1", "step 2", "later"]


async def test_concurrency_reaches_max_concurrency():
    script, release = make_blocking_script()
    async with start_mock_pool(script, max_concurrency=300) as (server, pool):
        calls = chat_all(pool, [MockRequest() for _ in range(350)])
        await wait_until(lambda: server.open == 300)
        release.set()
        await calls
    assert server.peak_open == 300


@pytest.mark.parametrize("method", ["render_messages", "start_attempt"])
async def test_callback_exception_propagates_and_releases_slot(method):
    request = MockRequest()
    setattr(request, method, lambda: 1 / 0)
    async with start_mock_pool(max_concurrency=1) as (_, pool), asyncio.timeout(10):
        with pytest.raises(ZeroDivisionError):
            await pool.chat(request)
        await pool.chat(MockRequest())
    assert request.billing_flags == []


async def test_cancellation_releases_slots_and_bills_only_sent_requests():
    async with (
        start_mock_pool(make_delayed_script(60), max_concurrency=2) as (server, pool),
        asyncio.timeout(10),
    ):
        requests = [MockRequest() for _ in range(4)]
        calls = chat_all(pool, requests)
        await wait_until(lambda: server.open == 2)
        calls.cancel()
        await asyncio.gather(calls, return_exceptions=True)
        server.script = make_chat_response()
        await pool.chat(MockRequest())
    assert [request.billing_flags for request in requests] == [[True], [True], [], []]


async def test_stop_finishes_only_requests_in_flight():
    blocking_script, release = make_blocking_script()

    async def handle_request(body):
        if body["seed"] == 0:
            return make_error_response(429, headers={"retry-after": "30"})
        response = await blocking_script(body)
        return response if body["seed"] == 1 else make_error_response(500)

    async with start_mock_pool(handle_request, max_concurrency=2) as (server, pool), asyncio.timeout(10):
        calls = [
            asyncio.create_task(pool.chat(MockRequest(seed=index, priority=index))) for index in range(4)
        ]
        await wait_until(lambda: len(server.bodies) == 3)
        pool.stop()
        release.set()
        calls.append(pool.chat(MockRequest(model=MODEL.model_copy(update={"name": "new"}))))
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert [isinstance(result, RequestAborted) for result in results] == [True, False, True, True, True]
    assert (results[1].text, len(server.bodies)) == ("ok", 3)


@pytest.mark.parametrize("status", [429, 503])
async def test_rejected_model_does_not_delay_others(status):
    rejected_model = MODEL.model_copy(update={"name": "refused"})

    def handle_request(body):
        return (
            make_error_response(status, headers={"retry-after": "30"})
            if body["model"] == "refused"
            else make_chat_response()
        )

    async with start_mock_pool(handle_request, max_concurrency=4) as (_, pool), asyncio.timeout(10):
        rejected_calls = asyncio.gather(
            *(pool.chat(MockRequest(model=rejected_model)) for _ in range(50)), return_exceptions=True
        )
        result = await chat_all(pool, [MockRequest(priority=9) for _ in range(50)])
        pool.stop()
        await rejected_calls
    assert {response.attempts for response in result} == {1}


async def test_affinity_holds_until_replica_is_busier():
    script, release = make_blocking_script()
    async with MockServer() as first, MockServer() as second, create_pool(first, second) as pool:
        for _ in range(5):
            await pool.chat(MockRequest(affinity=1))
        assert (len(first.bodies), len(second.bodies)) == (0, 5)
        first.script = second.script = script
        calls = chat_all(pool, [MockRequest(affinity=1) for _ in range(40)])
        await wait_until(lambda: first.open + second.open == 40)
        assert 17 <= first.open <= 20
        release.set()
        await calls


async def test_requests_per_minute_allows_no_initial_burst():
    async with start_mock_pool(requests_per_minute=6000) as (_, pool):
        start_time = time.monotonic()
        await chat_all(pool, [MockRequest() for _ in range(60)])
    assert time.monotonic() - start_time > 0.4


async def test_oversized_request_is_sent_in_order_and_charged():
    def handle_request(body):
        arrival_times.append(time.monotonic())
        return make_chat_response(
            usage={"prompt_tokens": len(body["messages"][0]["content"]) // 3, "completion_tokens": 1}
        )

    arrival_times, sizes = [], [30, 30, 15_000, 30, 30]
    async with start_mock_pool(handle_request, tokens_per_minute=600_000, max_concurrency=1) as (
        server,
        pool,
    ):
        await chat_all(pool, [MockRequest("x" * size, priority=index) for index, size in enumerate(sizes)])
    assert list(map(len, server.prompts)) == sizes
    assert arrival_times[3] - arrival_times[2] > 0.25


@pytest.mark.slow
@pytest.mark.parametrize("labels", ['{engine="0",model_name="m"}', ""])
async def test_server_queue_stays_short(labels):
    slots, depths = asyncio.Semaphore(16), []

    async def handle_request(body):
        async with slots:
            depths.append(server.open - 16)
            return await make_delayed_script(0.04)(body)

    def get_metrics():
        running = min(server.open, 16)
        gauges = {"running": running, "waiting": server.open - running}
        return MockResponse(
            "".join(
                f"vllm:num_requests_{name}{labels} {count}.0\n" for name, count in gauges.items()
            ).encode()
        )

    async with start_mock_pool(handle_request, {"/metrics": get_metrics}, max_concurrency=100) as (
        server,
        pool,
    ):
        await chat_all(pool, [MockRequest() for _ in range(500)])
    assert sorted(depths[250:400])[75] < 40  # Without a limit, 84 would wait.
    # On a busy machine the queue may be empty at times, but the limit must allow for one.
    assert 16 + 2 <= pool.replicas[0].queue_limit.max_in_flight < 100


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "max_expected"), [(8, 64), (100, 150), (1000, 400)])
async def test_initial_requests_do_not_flood_server(slots, max_expected, monkeypatch):
    def get_metrics():
        polled_counts.append(server.open)
        gauges = min(server.open, slots), max(0, server.open - slots)
        return MockResponse(b"vllm:num_requests_running %d\nvllm:num_requests_waiting %d\n" % gauges)

    monkeypatch.setattr(queue_monitor, "_MAX_POLL_SECONDS", 0.05)
    (script, release), polled_counts = make_blocking_script(), []
    async with start_mock_pool(script, {"/metrics": get_metrics}, max_concurrency=400) as (server, pool):
        calls = chat_all(pool, [MockRequest() for _ in range(400)])
        await wait_until(
            lambda: len(polled_counts) > 4 and polled_counts[-4] == polled_counts[-1] >= min(slots, 400)
        )
        assert pool.get_status()["queued_at_server"] == max(0, polled_counts[-1] - slots)
        release.set()
        await calls
    assert max(polled_counts) <= max_expected


async def test_failing_metrics_do_not_freeze_initial_limit(monkeypatch):
    monkeypatch.setattr(queue_monitor, "_MAX_POLL_SECONDS", 0.05)
    pages = [MockResponse(b"vllm:num_requests_running 64\nvllm:num_requests_waiting 0\n")]
    script, release = make_blocking_script()
    metrics = {"/metrics": lambda: pages.pop() if pages else make_error_response(503)}
    async with start_mock_pool(script, metrics, max_concurrency=200) as (server, pool):
        calls = chat_all(pool, [MockRequest() for _ in range(200)])
        await wait_until(lambda: server.open == 200)
        release.set()
        await calls


def test_parses_recorded_queue_metrics():
    metrics = load_recording("llama-server/metrics").body.decode().replace("deferred 0", "deferred 7")
    assert parse_queue_metrics(metrics).waiting == {"": 7}


async def test_missing_metrics_are_requested_once():
    script = make_delayed_script(0.4)
    async with start_mock_pool(script, {"/metrics": load_recording("transformers-serve/metrics")}) as (
        server,
        pool,
    ):
        await pool.chat(MockRequest())
    assert sum(head.startswith("GET /metrics") for head in server.header_blocks) == 1


async def test_metrics_behind_load_balancer_do_not_limit_all_servers(monkeypatch):
    def get_metrics():
        running = min(server.open // 8, 4)
        waiting = 0 if pool.replicas[0].queue_limit.max_in_flight < 32 else 1
        return MockResponse(
            b"vllm:num_requests_running %d\nvllm:num_requests_waiting %d\n" % (running, waiting)
        )

    monkeypatch.setattr(queue_monitor, "_MAX_POLL_SECONDS", 0.02)
    script, release = make_blocking_script()
    async with start_mock_pool(script, {"/metrics": get_metrics}, max_concurrency=32) as (server, pool):
        first = chat_all(pool, [MockRequest() for _ in range(8)])
        await wait_until(lambda: pool.replicas[0].queue_limit.max_in_flight < 32)
        remaining_calls = chat_all(pool, [MockRequest() for _ in range(24)])
        await wait_until(lambda: server.open == 32)
        release.set()
        assert len(await first + await remaining_calls) == 32


async def test_anyio_cancellation_leaves_no_task():
    initial_tasks = asyncio.all_tasks()
    async with start_mock_pool(make_delayed_script(60), requests_per_minute=600, swap=True) as (server, pool):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.chat, request := MockRequest())
            await wait_until(lambda: server.open)
            tasks.cancel_scope.cancel()
        await wait_until(lambda: not pool.get_status()["in_flight"])
    assert (request.billing_flags, asyncio.all_tasks()) == ([True], initial_tasks)


async def test_prompt_is_freed_during_generation():
    class LongRequest(MockRequest):
        def render_messages(self):
            return [Message("user", "x" * 200_000)]

    async def handle_request(body):
        body.clear()
        return await blocking_script(body)

    blocking_script, release = make_blocking_script()
    async with start_mock_pool(handle_request) as (server, pool):
        tracemalloc.start()
        calls = chat_all(pool, [LongRequest() for _ in range(20)])
        await wait_until(lambda: server.open == 20)
        held_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        release.set()
        await calls
    assert held_bytes < 20 * 200_000 / 2


@pytest.mark.parametrize(
    ("slots", "min_expected", "max_expected"), [(8, 8, 20), (64, 60, 110), (256, 110, 146)]
)
def test_slow_replica_is_limited_to_its_capacity(slots, min_expected, max_expected):
    """Simulate 256 concurrent requests of about one second. The other replica has 256 slots."""
    endpoint, rng = Endpoint(urls=["http://a/v1", "http://b/v1"]), random.Random(0)
    routes = [
        Route(Replica(url, endpoint, GENERIC_DIALECT, None, None), "m", None, None, None)
        for url in endpoint.urls
    ]
    free_at = dict(zip(routes, ([0.0] * slots, [0.0] * 256), strict=True))
    now, in_flight, small_replica_loads = 0.0, [], []
    for index in range(7000):
        if len(in_flight) == 256:
            now, _, route, *timing = heapq.heappop(in_flight)
            route.release_slot()
            route.speed.record_response(*timing, min(other.speed.seconds_per_token for other in routes))
        route, tokens = choose_route(routes, index, None), int(1000 * rng.lognormvariate(0, 0.5))
        route.acquire_slot()
        end_time = max(now, free_at[route][0]) + tokens / 1000
        heapq.heapreplace(free_at[route], end_time)
        heapq.heappush(in_flight, (end_time, index, route, end_time - now, tokens, route.in_flight))
        small_replica_loads.append(routes[0].in_flight)
    assert (
        min_expected <= sum(small_replica_loads[5000:]) / 2000 <= max_expected
    )  # An even split would leave 128 there.
