"""What providers bill beyond the standard price, and the settings that they accept but ignore."""

import httpx
import pytest

from tests.models.mocks import MODEL, MockRequest, make_stream_event, start_in_memory_pool
from tts_async.config.endpoint import Price
from tts_async.datasets.download import Download
from tts_async.errors import InputError
from tts_async.messages import split_thinking
from tts_async.models.probes import check_model_listings, probe_chat
from tts_async.models.providers.billing import DEFAULT_CONTEXT_TOKENS
from tts_async.models.transport import _find_proxy
from tts_async.utils.certificates import CA_VARIABLES

OPENAI = "https://api.openai.com/v1"
OPENROUTER = "https://openrouter.ai/api/v1"
ANTHROPIC = "https://api.anthropic.com/v1"
DEEPSEEK = "https://api.deepseek.com"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
XAI = "https://api.x.ai/v1"
UNLISTED = "http://gpu.test/v1"
THINKS = {"context_length": 5000, "supported_parameters": ["temperature", "top_p", "reasoning"]}
CATALOGUE = [
    {"id": "qwen/uncapped", **THINKS},
    {"id": "qwen/uncapped:batch", **THINKS},
    {"id": "qwen/capped", **THINKS, "reasoning": {"supports_max_tokens": True}},
    {"id": "qwen/instruct", **THINKS, "supported_parameters": ["temperature"]},
    {"id": "lab/levels", "supported_parameters": ["reasoning"], "reasoning": {"supported_efforts": ["high"]}},
    {
        "id": "lab/tiers",
        "pricing": {
            "prompt": "1",
            "completion": "2",
            "overrides": [
                {"min_prompt_tokens": 1000, "completion": "4"},
                {"min_prompt_tokens": 2000, "prompt": "3"},
                {"utc_start": 30, "utc_end": 1630, "prompt": "0.5"},
            ],
        },
    },
]
PAGES = {
    "/api/v1/models": {"data": CATALOGUE},
    "/api/v1/key": {"data": {}},
    "/v1/models?limit=1000": {"data": [{"id": "m"}, {"id": "short", "max_input_tokens": 64}]},
}


def make_model(**settings):
    return MODEL.model_copy(update={"usd_per_million": Price(input=1e6, output=2e6), **settings})


def make_service(details=None, **fields):
    def handle_request(request, body):
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": details}
        return httpx.Response(200, content=make_stream_event("ok", "stop", usage=usage, **fields))

    return handle_request


def open_pool(url, service=None):
    return start_in_memory_pool(service or make_service(), url, PAGES, stream=True)


@pytest.mark.parametrize(
    ("url", "requested_tier", "reported_tier", "written_tokens", "expected_usd", "expected_bound"),
    [
        (OPENAI, "flex", "flex", 0, 60, 325),
        (OPENAI, "flex", "default", 0, None, 325),
        (OPENAI, "fast", "priority", 0, 300, 812.5),
        (OPENAI, None, "default", 80, 140, 325),
        (OPENAI, "flex", "flex", 80, 70, 325),
        (UNLISTED, "flex", "flex", 0, None, 300),  # Not every service discounts that tier.
    ],
)
async def test_cost_follows_reported_tier_and_cache_writes(
    url, requested_tier, reported_tier, written_tokens, expected_usd, expected_bound
):
    model = make_model(extra_body={"service_tier": requested_tier})
    service = make_service({"cache_write_tokens": written_tokens}, service_tier=reported_tier)
    async with open_pool(url, service) as (_, pool):
        assert (await pool.chat(MockRequest(model=model))).billed_usd == expected_usd
    assert pool.replicas[0].dialect.get_cost_bound(model, None).compute_usd(model, 100) == expected_bound


@pytest.mark.parametrize(
    ("name", "input_tokens", "expected_usd"),
    [
        ("gpt-6-sol", 272_000, None),
        ("gpt-6-sol", 300_000, 2 * 300_000 + 1.5 * 200),
        ("gemini-3.1-pro-preview", 200_001, 2 * 200_001 + 1.5 * 200),
        ("grok-4.7", 250_000, 2 * 250_000 + 2 * 200),
        ("gpt-4.1", 300_000, None),
    ],
)
async def test_long_prompt_surcharge_is_reserved_and_recorded(name, input_tokens, expected_usd):
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 100}
    response = httpx.Response(200, content=make_stream_event("ok", "stop", usage=usage))
    model = make_model(name=name)
    async with open_pool(UNLISTED, lambda request, body: response) as (_, pool):
        assert (await pool.chat(MockRequest(model=model))).billed_usd == expected_usd
    bound_usd = pool.get_cost_bounds(model)[0].compute_usd(model, input_tokens)
    assert bound_usd == (expected_usd or input_tokens + 200)


async def test_listed_long_prompt_surcharge_is_reserved():
    model = make_model(name="lab/tiers")
    async with open_pool(OPENROUTER) as (_, pool):
        await pool.list_models()
    (bound,) = pool.get_cost_bounds(model)
    assert bound.compute_usd(model, 1000) == 1.25 * 1000 + 200
    assert bound.compute_usd(model, 1004) == 3 * 1.25 * 1004 + 2 * 200


@pytest.mark.parametrize(
    ("url", "settings", "expected_tokens", "expected_reasoning"),
    [
        (OPENROUTER, {"name": "qwen/uncapped"}, 5000, None),
        (OPENROUTER, {"name": "qwen/instruct"}, 100, None),
        (OPENROUTER, {"name": "qwen/capped"}, 200, {"max_tokens": 100}),
        (OPENROUTER, {"name": "qwen/capped", "reasoning_effort": "low"}, 200, None),
        (
            OPENROUTER,
            {"name": "qwen/capped", "extra_body": {"reasoning": {"max_tokens": 7}}},
            107,
            {"max_tokens": 7},
        ),
        (OPENROUTER, {"name": "lab/levels"}, 100, None),
        (XAI, {"name": "grok"}, DEFAULT_CONTEXT_TOKENS, None),
        (XAI, {"name": "grok", "context_length": 9000}, 9000, None),
        (XAI, {"name": "grok", "reasoning_effort": "none"}, 100, None),
    ],
)
async def test_thinking_is_capped_or_bounded_by_context(url, settings, expected_tokens, expected_reasoning):
    model = make_model(**settings)
    async with open_pool(url) as (bodies, pool):
        await pool.fetch_listings()
        await pool.chat(MockRequest(model=model))
    [replica] = pool.replicas
    bound = replica.dialect.get_cost_bound(model, replica.listing.get(model.name))
    assert (bound.output_tokens, bodies[0].get("reasoning")) == (expected_tokens, expected_reasoning)


@pytest.mark.parametrize(
    ("url", "settings", "ignored_setting"),
    [
        (DEEPSEEK, {"temperature": 0.6}, "temperature"),
        (DEEPSEEK, {"reasoning_effort": "medium"}, "reasoning_effort"),
        (DEEPSEEK, {"temperature": 0.6, "extra_body": {"thinking": {"type": "disabled"}}}, None),
        (DEEPSEEK, {}, None),
        (GEMINI, {"name": "gemini-3.6-flash", "top_p": 0.9}, "top_p"),
        (UNLISTED, {"name": "gemini-3.5-flash-lite", "extra_body": {"top_k": 5}}, "extra_body.top_k"),
        (GEMINI, {"name": "gemini-3.5-flash", "temperature": 0.6}, None),
        (ANTHROPIC, {"temperature": 1.2}, "temperature"),
        (ANTHROPIC, {"reasoning_effort": "low"}, "reasoning_effort"),
        (OPENROUTER, {"name": "lab/levels", "temperature": 0.6}, "temperature"),
        (OPENROUTER, {"name": "lab/levels", "reasoning_effort": "medium"}, "reasoning_effort"),
        (OPENROUTER, {"name": "qwen/uncapped", "reasoning_effort": "medium"}, "reasoning_effort"),
        (OPENROUTER, {"name": "lab/levels", "reasoning_effort": "high"}, None),
    ],
)
async def test_ignored_setting_is_refused_before_any_request(url, settings, ignored_setting):
    model = MODEL.model_copy(update=settings)
    async with open_pool(url) as (bodies, pool):
        if ignored_setting:
            with pytest.raises(InputError, match=f"^models.a.{ignored_setting} "):
                await check_model_listings(pool, {"a": model})
            with pytest.raises(InputError, match=f"not sent: {ignored_setting} "):
                await pool.chat(MockRequest(model=model))
            assert not bodies
            model = model.model_copy(update={"guard": False})
        assert len(await check_model_listings(pool, {"a": model})) == bool(ignored_setting)
        assert (await pool.chat(MockRequest(model=model))).text == "ok"


async def test_delisted_model_gets_closest_names():
    async with open_pool(OPENROUTER) as (_, pool):
        with pytest.raises(InputError, match="closest listed names are: qwen/uncapped, qwen/capped, "):
            await check_model_listings(pool, {"a": make_model(name="qwen/uncapped-2507")})


async def test_anthropic_model_list_is_complete_and_has_context():
    async with open_pool(ANTHROPIC) as (_, pool):
        with pytest.raises(InputError, match="is 64 tokens"):
            await check_model_listings(pool, {"a": make_model(name="short")})


async def test_probes_leave_room_for_thinking_budget():
    model = make_model(max_tokens=4096, extra_body={"thinking": {"type": "enabled", "budget_tokens": 1024}})
    async with open_pool(ANTHROPIC) as (bodies, pool):
        await probe_chat(pool, model)
    assert {body["max_tokens"] for body in bodies} == {4096, 1024 + 48}


async def test_server_without_logprobs_stops_at_first_response():
    async with open_pool(UNLISTED) as (bodies, pool):
        with pytest.raises(InputError, match="sends no logprobs"):
            await pool.chat(MockRequest(model=make_model(logprobs=True)))
    assert len(bodies) == 1


def test_thought_tags_are_thinking():
    assert split_thinking("<thought>Try 3.</thought>4") == ("4", "Try 3.")


def test_no_proxy_matches_address_ranges(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("no_proxy", "example.test, 192.0.2.0/25")
    hosts = ("192.0.2.5", "192.0.2.200", "gpu.test")
    assert [bool(_find_proxy(httpx.URL(f"http://{host}:8000"))) for host in hosts] == [False, True, True]


def test_download_trusts_ssl_cert_file(monkeypatch):
    for name in CA_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", "site.pem")
    monkeypatch.setattr("pooch.retrieve", lambda *_, downloader: downloader.kwargs["verify"])
    assert Download("https://data.test/a", "a", None).fetch().name == "site.pem"
