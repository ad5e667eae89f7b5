import asyncio
import json
import statistics
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

from tts_async.config.simulator import SIMULATOR_HOST, ModelBehaviour, SimulatorSettings
from tts_async.simulator.app import simulate
from tts_async.simulator.model import SimulatedModel
from tts_async.simulator.server import serve_simulator


def create_client(url):
    return httpx.AsyncClient(base_url=url, trust_env=False)


@asynccontextmanager
async def start_simulator(**settings):
    async with (
        simulate(SimulatorSettings(**settings), ["a"]) as simulator,
        create_client(simulator.url) as client,
    ):
        yield client, simulator


def post_chat(client, prompt="What is 2 + 2?", headers=None, **fields):
    body = {"model": "a", "messages": [{"role": "user", "content": prompt}], "seed": 1, **fields}
    return client.post("/chat/completions", json=body, headers=headers)


def parse_events(response):
    lines = response.text.split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def join_deltas(response, field):
    return "".join(
        choice["delta"].get(field, "") for event in parse_events(response) for choice in event["choices"]
    )


async def test_stream_matches_plain_response():
    behaviour = {"thinking_chars": 50, "reply_chars": 1000, "usd_per_million": 2}
    async with start_simulator(default=behaviour, chunk_chars=7) as (client, simulator):
        plain = (await post_chat(client)).json()
        stream = await post_chat(client, stream=True, stream_options={"include_usage": True})

    message = plain["choices"][0]["message"]
    assert (len(message["content"]), len(message["reasoning"])) == (1000, 50)
    assert (join_deltas(stream, "content"), join_deltas(stream, "reasoning")) == (
        message["content"],
        message["reasoning"],
    )
    assert parse_events(stream)[-1]["usage"] == plain["usage"]
    assert {item["provider"] for item in [plain, *parse_events(stream)]} == {SIMULATOR_HOST}
    assert (simulator.stats.answered, simulator.stats.repeats) == (2, 1)
    assert simulator.stats.usd == pytest.approx(2 * plain["usage"]["total_tokens"] * 2e-6)


async def test_reply_truncated_while_thinking_has_no_content():
    async with start_simulator(default={"thinking_chars": 400}) as (client, _):
        reply = (await post_chat(client, max_tokens=10)).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["choices"][0]["message"]["content"] is None
    assert reply["usage"]["completion_tokens"] == 10


async def test_invalid_requests_get_standard_errors():
    key = {"Authorization": "Bearer k"}
    async with start_simulator(api_key="k", default={"context_length": 100}) as (client, _):
        assert (await post_chat(client)).status_code == 401
        assert (await client.get("/models")).status_code == 401
        assert (await post_chat(client, headers=key, model="b")).status_code == 404
        assert (await post_chat(client, headers=key, messages=[])).status_code == 400
        assert (await client.post("/chat/completions", content=b"{", headers=key)).status_code == 400
        overflow = await post_chat(client, "word " * 100, headers=key)
        assert (overflow.status_code, "maximum context length" in overflow.text) == (400, True)
        assert (await post_chat(client, headers=key)).status_code == 200


async def test_embeddings_keep_order_and_dimensions():
    async with start_simulator() as (client, _):
        body = {"model": "a", "input": ["one text", "another", "one text"], "dimensions": 32}
        vectors = [item["embedding"] for item in (await client.post("/embeddings", json=body)).json()["data"]]
    assert vectors[0] == vectors[2] != vectors[1]
    assert len(vectors[0]) == 32


async def test_queued_requests_are_freed_on_disconnect():
    async with start_simulator(capacity=2, default={"latency": 60}) as (client, simulator):
        request_tasks = [asyncio.create_task(post_chat(client, seed=seed)) for seed in range(5)]
        async with asyncio.timeout(20):
            while simulator.stats.peak_concurrency < 5:
                await asyncio.sleep(0.01)
            metrics = await client.get(simulator.url.replace("/v1", "/metrics"))
            for task in request_tasks:
                task.cancel()
            while simulator.stats.running or simulator.stats.waiting:
                await asyncio.sleep(0.01)
    assert metrics.text.splitlines() == ["vllm:num_requests_running 2", "vllm:num_requests_waiting 3"]
    assert simulator.stats.answered == 0


async def test_rate_limit_has_no_headers():
    async with start_simulator(requests_per_second=0.01) as (client, simulator):
        first, second = await post_chat(client), await post_chat(client)
    assert (first.status_code, second.status_code, simulator.stats.rejected) == (200, 429, 1)
    assert not [name for name in second.headers if "retry" in name or "limit" in name]


def test_latency_is_log_normal():
    model = SimulatedModel("a", ModelBehaviour(latency=2, latency_sigma=1))
    lower, median, upper = statistics.quantiles([model.sample_latency(seed) for seed in range(4000)])
    assert (lower, median, upper) == pytest.approx((1.019, 2, 3.926), rel=0.07)


@pytest.mark.parametrize("stream", [False, True])
async def test_retry_after_any_fault_gets_same_reply(stream):
    observed_faults = set()
    async with start_simulator(fault_rate=0.6) as (client, simulator):
        for seed in range(30):
            while True:
                try:
                    response = await post_chat(client, seed=seed, stream=stream)
                except httpx.RemoteProtocolError as error:
                    observed_faults.add("dropped" if "without sending a response" in str(error) else "cut")
                    continue
                if '"error"' not in response.text:
                    break
                observed_faults.add(response.status_code)
            text = (
                join_deltas(response, "content")
                if stream
                else response.json()["choices"][0]["message"]["content"]
            )
            assert text == SimulatedModel("a", ModelBehaviour()).generate_reply("What is 2 + 2?", seed, 1.0)
    assert observed_faults == {200, 429, 500, 503, "dropped", "cut"}
    assert simulator.stats.received - simulator.stats.faults == simulator.stats.answered == 30


async def test_child_process_serves_until_context_exits():
    settings = SimulatorSettings(models={"org/b": {"context_length": 99}})
    async with serve_simulator(settings, ["a", "org/b"]) as url, create_client(url) as client:
        models = (await client.get("/models")).json()["data"]
        await post_chat(client)
        stats = (await client.get(url.replace("/v1", "/stats"))).json()
    assert {item["id"]: item["max_model_len"] for item in models} == {"a": 131_072, "org/b": 99}
    assert stats["answered"] == 1
    with pytest.raises(httpx.ConnectError):
        async with create_client(url) as client:
            await client.get("/models")


def test_command_names_invalid_setting():
    command = [sys.executable, "-m", "tts_async.simulator", "--settings", '{"default": {"hit_by_4": 2}}']
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "default.hit_by_4" in result.stderr
