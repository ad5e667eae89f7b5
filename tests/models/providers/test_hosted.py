"""Mocks of the hosted services, which reject what their API references say. No socket is opened."""

import asyncio
import gzip
import json

import httpx
import pytest

from tests.models.mocks import MODEL, MockRequest, chat_all, make_stream_event, start_in_memory_pool
from tts_async.config.endpoint import Endpoint
from tts_async.errors import Halted, InputError
from tts_async.models.pool import retries
from tts_async.models.probes import check_model_listings
from tts_async.models.types import CallFailed

KEY = "test-0123456789abcdefghijklmnop"
AZURE = "https://lab.openai.azure.com/openai/deployments/m/chat/completions?api-version=2025-04-01-preview"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai/"
OPENROUTER = "https://openrouter.ai/api/v1"
USAGE = {"prompt_tokens": 10, "completion_tokens": 20}


@pytest.fixture(autouse=True)
def set_api_key(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)


def make_success(body, usage=USAGE, finish="stop", **choice):
    if body.get("stream"):
        return httpx.Response(
            200,
            content=make_stream_event("ok", finish, id="gen-1", model="m-01")
            + make_stream_event(usage=usage),
        )
    choice |= {"message": {"content": "ok"}, "finish_reason": finish}
    return httpx.Response(200, json={"model": "m-01", "choices": [choice], "usage": usage})


def make_rejection(message, status=400):
    return httpx.Response(status, json={"error": {"message": message}})


def mock_reasoning_model(request, body):
    if "max_tokens" in body:
        return make_rejection("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "top_p" in body:
        return make_rejection("Unsupported parameter: 'top_p' is not supported with this model.")
    if body.get("temperature", 1) != 1:
        return make_rejection("Unsupported value: 'temperature' does not support that with this model.")
    return make_success(body)


def mock_azure(request, body):
    assert (request.url.path, request.url.query) == (httpx.URL(AZURE).path, httpx.URL(AZURE).query)
    return (
        mock_reasoning_model(request, body)
        if request.headers.get("api-key") == KEY
        else make_rejection("No", 401)
    )


def mock_gemini(request, body):
    unknown = [{"error": {"code": 400, "message": 'Invalid JSON payload received. Unknown name "seed"'}}]
    return httpx.Response(400, json=unknown) if "seed" in body else make_success(body)


def mock_anthropic(request, body):
    has_both = "temperature" in body and "top_p" in body
    return (
        make_rejection("`temperature` and `top_p` cannot both be specified for this model.")
        if has_both
        else make_success(body)
    )


def mock_mistral(request, body):
    extra = body.keys() - {"model", "messages", "max_tokens", "temperature", "top_p", "random_seed", "stream"}
    detail = [{"type": "extra_forbidden", "loc": ["body", name], "input": "top_p"} for name in extra]
    return (
        httpx.Response(422, json={"object": "error", "message": {"detail": detail}})
        if extra
        else make_success(body)
    )


def mock_fireworks(request, body):
    return (
        make_success(body)
        if body.get("stream")
        else make_rejection("Requests with max_tokens > 4096 must have stream=true")
    )


def mock_litellm(request, body):
    if "seed" in body:
        return make_rejection(
            "litellm.UnsupportedParamsError: anthropic does not support parameters: ['seed']"
        )
    return mock_anthropic(request, body)


def mock_openrouter(request, body):
    return (
        make_rejection("No endpoints found that can handle the parameters.", 404)
        if "seed" in body
        else make_success(body)
    )


GATEWAY = "http://gateway.test/v1"


@pytest.mark.parametrize(
    ("url", "service", "adaptations", "rejection_count"),
    [
        ("https://api.openai.com/v1", mock_reasoning_model, ("max_completion_tokens", "no top_p"), 1),
        (AZURE, mock_azure, ("max_completion_tokens", "no top_p"), 2),
        (GEMINI, mock_gemini, ("no seed",), 0),
        ("https://api.anthropic.com/v1/", mock_anthropic, ("no seed", "no top_p"), 0),
        ("https://api.mistral.ai/v1", mock_mistral, ("random_seed", "no stream_options"), 0),
        ("https://api.fireworks.ai/inference/v1", mock_fireworks, (), 0),
        (OPENROUTER, mock_openrouter, ("no seed",), 1),
        # Behind a gateway, the same services can be recognized only by what they reject.
        (GATEWAY, mock_litellm, ("no seed", "no top_p"), 2),
        (GATEWAY, mock_gemini, ("no seed",), 1),
        (GATEWAY, mock_mistral, ("no seed",), 1),
        (GATEWAY, mock_fireworks, ("stream",), 1),
    ],
)
async def test_url_and_key_are_sufficient(url, service, adaptations, rejection_count):
    async with start_in_memory_pool(service, url, api_key_env="MY_KEY", retries=0) as (bodies, pool):
        results = [await pool.chat(request := MockRequest()), await pool.chat(MockRequest())]
    assert {(item.text, item.adaptations, item.served_model) for item in results} == {
        ("ok", adaptations, "m-01")
    }
    assert (len(bodies), request.billing_flags) == (2 + rejection_count, [False] * rejection_count)
    assert all(100 in (body.get("max_tokens"), body.get("max_completion_tokens")) for body in bodies)


async def test_sampling_setting_is_never_dropped_implicitly():
    low_temperature_model = MODEL.model_copy(update={"temperature": 0.6})
    async with start_in_memory_pool(mock_reasoning_model) as (_, pool):
        assert await pool.chat(
            MockRequest(model=low_temperature_model.model_copy(update={"omit": ("temperature",)}))
        )
        with pytest.raises(InputError, match="omit"):
            await pool.chat(MockRequest(model=low_temperature_model))


async def test_adaptation_applies_only_where_it_preserves_sampling():
    async with start_in_memory_pool(mock_anthropic) as (bodies, pool):
        await pool.chat(MockRequest())
        await pool.chat(MockRequest(model=MODEL.model_copy(update={"top_p": 0.9})))
    assert (bodies[-1]["top_p"], "temperature" in bodies[-1]) == (0.9, False)


async def test_unsuccessful_adaptation_is_discarded():
    def handle_request(request, body):
        return make_rejection("Your seed of doubt") if "doubt" in str(body) else make_success(body)

    async with start_in_memory_pool(handle_request) as (bodies, pool):
        with pytest.raises(CallFailed):
            await pool.chat(MockRequest("doubt"))
        assert (await pool.chat(MockRequest())).adaptations == ()
    assert "seed" in bodies[-1]


async def test_custom_transport_receives_complete_request():
    def handle_request(request, body):
        requests.append(request)
        return httpx.Response(
            200, content=gzip.compress(make_success({}).content), headers={"content-encoding": "gzip"}
        )

    requests, timeouts = [], {"connect_timeout_seconds": 3, "idle_timeout_seconds": 7}
    async with start_in_memory_pool(handle_request, api_key_env="MY_KEY", stream=True, **timeouts) as (
        _,
        pool,
    ):
        assert (await pool.chat(MockRequest())).text == "ok"
    [request] = requests
    assert (request.headers["authorization"], request.headers["host"]) == (f"Bearer {KEY}", "gpu.test")
    assert int(request.headers["content-length"]) == len(request.content)
    assert (request.extensions["timeout"]["connect"], request.extensions["timeout"]["read"]) == (3, 7)


def make_upstream_cost(cost):
    return {"cost_details": {"upstream_inference_cost": cost}}


@pytest.mark.parametrize(
    ("url", "usage", "expected"),
    [
        (GEMINI, USAGE | {"total_tokens": 930}, (10, 920, 900, None)),
        (GEMINI, {"prompt_tokens": 10, "total_tokens": 110}, (10, 100, None, None)),
        (GATEWAY, USAGE | {"completion_tokens_details": {"reasoning_tokens": 900}}, (10, 920, 900, None)),
        (GATEWAY, USAGE | {"reasoning_tokens": 15, "total_tokens": 30}, (10, 20, 15, None)),
        ("https://api.x.ai/v1", USAGE | {"reasoning_tokens": 5, "cost_in_usd_ticks": 5e9}, (10, 25, 5, 0.5)),
        (GATEWAY, dict.fromkeys([*USAGE, "total_tokens", "cost"], 0), (None, None, None, None)),
        (OPENROUTER, USAGE | {"cost": 0}, (10, 20, None, None)),
        (OPENROUTER, USAGE | {"cost": 0} | make_upstream_cost(2), (10, 20, None, 2)),
        (OPENROUTER, USAGE | {"cost": 0.125, "is_byok": True} | make_upstream_cost(2), (10, 20, None, 2.125)),
        (OPENROUTER, USAGE | {"cost": 0.125, "is_byok": True}, (10, 20, None, None)),
        (OPENROUTER, USAGE | {"cost": 2, "is_byok": False} | make_upstream_cost(2), (10, 20, None, 2)),
    ],
)
async def test_usage_takes_higher_count_or_is_unknown(url, usage, expected):
    async with start_in_memory_pool(lambda request, body: make_success(body, usage), url) as (_, pool):
        result = await pool.chat(MockRequest())
    assert (result.input_tokens, result.output_tokens, result.reasoning_tokens, result.billed_usd) == expected


@pytest.mark.parametrize("finish", ["content_filter", "content_filter: RECITATION", "refusal"])
async def test_filtered_response_fails_and_reports_usage(finish):
    async with start_in_memory_pool(lambda request, body: make_success(body, finish=finish)) as (_, pool):
        with pytest.raises(CallFailed) as failure:
            await pool.chat(request := MockRequest())
    assert (failure.value.cause, request.billing_flags) == ("filtered", [True])
    assert [(usage.input_tokens, usage.output_tokens) for usage in request.wasted_usages] == [(10, 20)]


@pytest.mark.parametrize(("tokens", "finish"), [(20, "unknown"), (100, "length")])
async def test_stream_with_usage_needs_no_finish_reason(tokens, finish):
    stream_bytes = (
        make_stream_event("ok")
        + make_stream_event(usage=USAGE | {"completion_tokens": tokens})
        + b"data: [DONE]\n\n"
    )
    async with start_in_memory_pool(lambda *_: httpx.Response(200, content=stream_bytes), stream=True) as (
        _,
        pool,
    ):
        result = await pool.chat(MockRequest())
    assert (result.text, result.finish_reason, result.attempts) == ("ok", finish, 1)


async def test_openrouter_stream_error_is_free():
    stream_bytes = make_stream_event("half") + make_stream_event(
        None, "error", error={"code": 502, "message": "Host went away"}
    )
    async with start_in_memory_pool(
        lambda *_: httpx.Response(200, content=stream_bytes), OPENROUTER, retries=0
    ) as (_, pool):
        with pytest.raises(CallFailed):
            await pool.chat(request := MockRequest())
    assert request.billing_flags == [False]


async def test_openrouter_reports_cost_of_lost_response():
    pages = {"/api/v1/generation?id=gen-1": {"data": {"total_cost": 0.25}}}
    incomplete_response = httpx.Response(200, content=make_stream_event("half", id="gen-1"))
    async with start_in_memory_pool(lambda *_: incomplete_response, OPENROUTER, pages, retries=0) as (
        _,
        pool,
    ):
        with pytest.raises(CallFailed):
            await pool.chat(request := MockRequest())
        pool.stop()
        assert (request.billing_flags, request.response_ids) == ([True], ["gen-1"])
        assert [await pool.fetch_cost(item) for item in ("gen-1", "gen-2")] == [0.25, None]


@pytest.mark.parametrize(
    ("response", "exception_type", "fix"),
    [
        (
            httpx.Response(400, json=[{"error": {"message": "Please pass a valid API key"}}]),
            InputError,
            "MY_KEY",
        ),
        (make_rejection("Your credit balance is too low to access the API."), Halted, "Add credit"),
        (make_rejection("Budget has been exceeded! Current cost: 5.1"), Halted, "Add credit"),
        (make_rejection("Nobody has seen this wording, request 4f1a"), InputError, "refuses every request"),
        (
            make_rejection("The maximum context length is 64 tokens, and you asked for 109"),
            InputError,
            "64 tokens",
        ),
        (make_rejection("Your account is blocked"), InputError, "account is blocked"),
        (httpx.Response(200, json={"choices": [{"message": {"content": ""}}]}), Halted, "only empty"),
    ],
)
async def test_error_on_every_request_stops_model(response, exception_type, fix):
    async def capture_error(seed):
        try:
            await pool.chat(MockRequest(seed=seed))
        except (CallFailed, exception_type) as error:
            return error

    async with start_in_memory_pool(
        lambda *_: response, api_key_env="MY_KEY", max_concurrency=8, retries=0
    ) as (bodies, pool):
        errors = await asyncio.gather(*map(capture_error, range(200)))
    assert len(bodies) < 40
    assert sum(isinstance(error, exception_type) and fix in str(error) for error in errors) > 160


@pytest.mark.parametrize("message", ["Nobody has seen this wording", "The prompt is too long"])
async def test_prompt_specific_errors_do_not_stop_model(message):
    def handle_request(request, body):
        return make_rejection(message) if "always fails" in str(body) else make_success(body)

    requests = [MockRequest("always fails") for _ in range(100)]
    async with start_in_memory_pool(handle_request, max_concurrency=4) as (bodies, pool):
        errors = await asyncio.gather(*map(pool.chat, requests), return_exceptions=True)
    assert {(type(error), message in str(error)) for error in errors} == {(CallFailed, True)}
    assert 0 < len(bodies) - 100 == sum(len(request.wasted_usages) for request in requests) <= 2


async def test_embedder_that_rejects_every_text_is_stopped():
    async with start_in_memory_pool(lambda *_: make_rejection("No such luck"), max_concurrency=4) as (
        bodies,
        pool,
    ):
        calls = (pool.embed(MockRequest(), ["text"]) for _ in range(100))
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert (len(bodies) < 30, "refuses every request" in str(errors[-1])) == (True, True)


async def test_errors_on_one_problem_do_not_stop_model():
    async def handle_request(request, body):
        if "always fails" in str(body):
            return make_rejection("Nobody has seen this wording")
        await asyncio.sleep(0.05)
        return make_success(body)

    async with start_in_memory_pool(handle_request, adaptive=False, max_concurrency=16) as (_, pool):
        failing_calls = asyncio.gather(
            *(pool.chat(MockRequest("always fails")) for _ in range(24)), return_exceptions=True
        )
        assert len(await chat_all(pool, [MockRequest(priority=1) for _ in range(120)])) == 120
        assert {type(error) for error in await failing_calls} == {CallFailed}


@pytest.mark.slow
async def test_persistent_quota_error_means_no_credit(monkeypatch):
    monkeypatch.setattr(retries, "_INITIAL_QUOTA_TIMEOUT_SECONDS", 0.05)
    quota_response = httpx.Response(
        429, json={"error": {"message": "Check your plan.", "code": "insufficient_quota"}}
    )
    async with (
        start_in_memory_pool(lambda *_: quota_response, "https://api.openai.com/v1") as (_, pool),
        asyncio.timeout(20),
    ):
        errors = await asyncio.gather(*(pool.chat(MockRequest()) for _ in range(20)), return_exceptions=True)
    assert all(isinstance(error, Halted) and "Add credit" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("owner", "expected_fields", "expected_unset"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}, ()),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}, ()),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}, ()),
        ("library", {"presence_penalty": 0}, ("top_k", "min_p", "repeat_penalty")),
    ],
)
async def test_server_sampling_defaults_are_disabled_or_reported(owner, expected_fields, expected_unset):
    pages = {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}}
    async with start_in_memory_pool(lambda request, body: make_success(body), pages=pages) as (bodies, pool):
        result = await pool.chat(MockRequest())
        non_neutral = await pool.chat(MockRequest(model=MODEL.model_copy(update={"neutral_sampling": False})))
        await pool.chat(MockRequest(model=MODEL.model_copy(update={"extra_body": {"top_k": 20}})))
    assert (expected_fields.items() <= bodies[0].items(), result.unset_settings) == (True, expected_unset)
    assert bodies[1].keys() == {"model", "messages", "max_tokens", "temperature", "top_p", "seed"}
    assert (set(expected_fields) <= set(non_neutral.unset_settings), bodies[2]["top_k"]) == (True, 20)


async def test_vllm_served_model_is_root():
    pages = {"/v1/models": {"data": [{"id": name, "owned_by": "vllm", "root": "org/big"} for name in "mn"]}}
    async with start_in_memory_pool(lambda request, body: make_success(body), pages=pages) as (_, pool):
        assert (await pool.chat(MockRequest())).served_model == "org/big"
        [warning] = await check_model_listings(
            pool, {"a": MODEL, "b": MODEL.model_copy(update={"name": "n"})}
        )
    assert "m and n are one model" in warning


@pytest.mark.parametrize(
    ("url", "listing"),
    [
        ("https://api.together.xyz/v1", [{"id": "m", "context_length": 64}]),
        (GEMINI, {"data": [{"id": "models/m", "context_length": 64}]}),
        ("https://api.mistral.ai/v1", {"data": [{"id": "m-1", "aliases": ["m"], "max_context_length": 64}]}),
    ],
)
async def test_parses_each_model_list_format(url, listing):
    async with start_in_memory_pool(None, url, {httpx.URL(url).path.rstrip("/") + "/models": listing}) as (
        _,
        pool,
    ):
        with pytest.raises(InputError, match="is 64 tokens, including the prompt"):
            await check_model_listings(pool, {"mine": MODEL})


@pytest.mark.parametrize(
    ("stream", "logprobs"),
    [
        (False, [{"content": [{"logprob": -0.5}, {"logprob": 0}]}]),
        (False, [{"token_logprobs": [-0.5, 0]}]),
        (True, [{"content": [{"logprob": -0.5}]}, None, {"content": [{"logprob": 0}]}]),
        (True, [-0.5, 0]),
        (False, [{"content": [{"logprob": -0.5}, {"logprob": None}, {}, {"logprob": 0}]}]),
        (False, [{"token_logprobs": [None, -0.5, "x", 0]}]),
        (True, [-0.5, float("nan"), 0]),
    ],
)
async def test_parses_each_logprobs_format(stream, logprobs):
    def handle_request(request, body):
        if not stream:
            return make_success(body, logprobs=logprobs[0])
        events = ({"choices": [{"delta": {"content": "x"}, "logprobs": item}]} for item in logprobs)
        stream_bytes = "".join(f"data: {json.dumps(item)}\n\n" for item in events).encode()
        return httpx.Response(200, content=stream_bytes + make_stream_event(finish="stop"))

    async with start_in_memory_pool(handle_request, stream=stream) as (bodies, pool):
        result = await pool.chat(MockRequest(model=MODEL.model_copy(update={"logprobs": True})))
    assert (bodies[0]["logprobs"], result.logprobs) == (True, [-0.5, 0.0])


def test_url_query_may_only_be_api_version():
    with pytest.raises(ValueError, match="may hold no key"):
        Endpoint(urls=[f"{AZURE}&key=abc"])
