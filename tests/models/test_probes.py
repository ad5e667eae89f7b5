import pytest

from tests.models.mocks import (
    MODEL,
    MockResponse,
    MockServer,
    create_pool,
    load_recording,
    make_chat_response,
    make_error_response,
    reserve_closed_port,
    start_mock_pool,
)
from tts_async.config.endpoint import Price
from tts_async.errors import Halted, InputError
from tts_async.models.probes import check_model_listings, probe_chat, probe_embedder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENROUTER = {
    "/v1/models": MockResponse(
        {"data": [{"id": "m", "context_length": 4096, "pricing": {"prompt": "1e-7", "completion": "5e-7"}}]}
    ),
    "/v1/embeddings/models": MockResponse({"data": [{"id": "e", "pricing": {"prompt": "-1"}}]}),
    "/v1/key": MockResponse({"data": {"limit_remaining": None}}),
}


def make_models(**settings):
    return {"mine": MODEL.model_copy(update=settings)}


def load_listing(server_name):
    return {"/v1/models": load_recording(f"{server_name}/models")}


@pytest.mark.parametrize(
    ("server_name", "name", "context"),
    [
        ("vllm-render", SMOL, 2048),
        ("llama-server", "granite-350m", 2048),
        ("llama-server", "smollm2-360m", None),
        ("transformers-serve", SMOL, None),
    ],
)
async def test_reads_listed_context_length(server_name, name, context):
    async with start_mock_pool(pages=load_listing(server_name)) as (server, pool):
        assert (await pool.list_models())[name].context_length == context
        assert await check_model_listings(pool, make_models(name=name)) == []
    assert server.bodies == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "smol"}, f"models.mine.name is smol(?s:.*){SMOL}"),
        ({"name": SMOL, "max_tokens": 2048}, "models.mine.max_tokens is 2048"),
        ({"name": SMOL, "hosts": ("groq",)}, "only on OpenRouter"),
    ],
)
async def test_invalid_settings_fail_before_any_request(settings, message):
    async with start_mock_pool(pages=load_listing("vllm-render")) as (_, pool):
        with pytest.raises(InputError, match=message):
            await check_model_listings(pool, make_models(**settings))


async def test_every_live_replica_must_list_model():
    async with (
        MockServer(pages=load_listing("llama-server")) as matching_server,
        MockServer(pages=load_listing("vllm-render")) as other_server,
    ):
        async with reserve_closed_port() as closed_url, create_pool(matching_server, closed_url) as pool:
            [warning] = await check_model_listings(pool, make_models(name="granite-350m"))
            assert f"{closed_url} is down" in warning
        async with create_pool(matching_server, other_server) as pool:
            with pytest.raises(InputError, match=other_server.url):
                await check_model_listings(pool, make_models(name="granite-350m"))


@pytest.mark.parametrize(
    "page",
    [
        make_error_response(404),
        make_error_response(500),
        MockResponse(b"<html>"),
        MockResponse({"data": [1, {}]}),
    ],
)
async def test_server_without_model_list_passes(page):
    async with start_mock_pool(pages={"/v1/models": page}) as (_, pool):
        assert await check_model_listings(pool, make_models()) == []


async def test_partial_model_list_only_warns():
    async with start_mock_pool(pages=load_listing("transformers-serve")) as (_, pool):
        [warning] = await check_model_listings(pool, make_models(name="loaded/on-demand"))
    assert "does not list" in warning


async def test_bad_key_or_unreachable_server_is_fatal():
    async with start_mock_pool(pages={"/v1/models": load_recording("vllm-render/bad_key")}) as (_, pool):
        with pytest.raises(InputError, match="api_key_env"):
            await check_model_listings(pool, make_models())
    async with reserve_closed_port() as closed_url, create_pool(closed_url) as pool:
        with pytest.raises(InputError, match="Start the server"):
            await check_model_listings(pool, make_models())


async def test_openrouter_lists_prices_and_embedding_models():
    async with start_mock_pool(pages=OPENROUTER, dialect="openrouter") as (_, pool):
        models = await pool.list_models()
        assert [entry.usd_per_million for entry in models.values()] == [Price(input=0.1, output=0.5), None]
        assert await check_model_listings(pool, make_models(name="e", max_tokens=None)) == []
        [warning] = await check_model_listings(
            pool, make_models(name="m:nitro", usd_per_million=Price(input=0.01))
        )
    assert "below the list price" in warning


@pytest.mark.parametrize(
    ("page", "exception_type"),
    [(make_error_response(401), InputError), (MockResponse({"data": {"limit_remaining": 0}}), Halted)],
)
async def test_openrouter_key_and_credit_are_checked(page, exception_type):
    async with start_mock_pool(pages=OPENROUTER | {"/v1/key": page}, dialect="openrouter") as (_, pool):
        with pytest.raises(exception_type):
            await check_model_listings(pool, make_models())


@pytest.mark.parametrize(
    ("script", "temperature", "expected_problem"),
    [
        (lambda body: make_chat_response(f"story {body['seed']}"), 0.6, None),
        (make_chat_response("the same story"), 0.0, None),
        (make_chat_response("the same story"), 0.6, "ignores temperature"),
        (make_chat_response(None, "length", reasoning="the same thought"), 1.0, "ignores temperature"),
        (make_chat_response(usage={"completion_tokens": 900}), 0.0, "ignores max_tokens"),
        (make_chat_response(None, reasoning="Paris"), 0.0, "--reasoning-parser"),
        (make_chat_response(usage={"completion_tokens": 900, "reasoning_tokens": 880}), 0.0, None),
        (
            lambda body: (
                make_error_response(400, "Over 64") if body["max_tokens"] > 64 else make_chat_response()
            ),
            0.0,
            "Over 64",
        ),
        (load_recording("vllm-render/unknown_model"), 1.0, "has no model"),
    ],
)
async def test_chat_probe_detects_ignored_settings(script, temperature, expected_problem):
    async with start_mock_pool(script) as (server, pool):
        probe_results = await probe_chat(pool, MODEL.model_copy(update={"temperature": temperature}))
    problems = [message for ok, message in probe_results if not ok]
    assert [expected_problem in message for message in problems] == ([True] if expected_problem else [])
    assert server.bodies[0]["max_tokens"] == MODEL.max_tokens  # A server may reject only this value.
    assert sum(body["max_tokens"] for body in server.bodies[1:]) < 300


@pytest.mark.parametrize(
    ("response", "ok", "message"),
    [
        (
            lambda body: MockResponse({"data": [{"embedding": [1, len(body["input"][0])]}]}),
            True,
            "2 dimensions",
        ),
        (load_recording("transformers-serve/embeddings"), False, "does not offer"),
        (MockResponse({"data": [{"embedding": [1]}]}), False, "the same vector"),
    ],
)
async def test_embedding_probe_checks_vectors(response, ok, message):
    async with start_mock_pool(response) as (_, pool):
        [probe_result] = await probe_embedder(pool, MODEL)
    assert (probe_result.ok, message in probe_result.message) == (ok, True)
