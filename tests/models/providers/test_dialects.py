import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.mocks import (
    MODEL,
    MockRequest,
    MockResponse,
    load_recording,
    make_chat_response,
    make_error_response,
    make_response_sequence,
    make_stream_event,
    start_mock_pool,
)
from tts_async.config.endpoint import Endpoint, Model
from tts_async.errors import InputError
from tts_async.models.errors import ProviderError
from tts_async.models.providers import GENERIC_DIALECT, select_dialect
from tts_async.models.responses import RawResponse, StreamParser
from tts_async.models.types import CallFailed

PARIS = "The capital of France is Paris."


def parse_response(response):
    return GENERIC_DIALECT.parse_completion(
        response.finish_response() if isinstance(response, StreamParser) else RawResponse.from_body(response),
        MODEL,
    )


def parse_embeddings(response, text_count=1, dimensions=None):
    return GENERIC_DIALECT.parse_embeddings(
        response, text_count, MODEL.model_copy(update={"dimensions": dimensions})
    )


@pytest.mark.parametrize("server_name", ["llama-server", "transformers-serve"])
@pytest.mark.parametrize("name", ["completion", "stream_usage", "bad_parameter", "max_tokens_over_context"])
async def test_parses_recorded_responses(server_name, name):
    script = load_recording(f"{server_name}/{name}")
    async with start_mock_pool(script, stream=name == "stream_usage") as (server, pool):
        result = await pool.chat(MockRequest())
    assert result.text == PARIS
    assert result.finish_reason == "stop"
    assert result.input_tokens == 37
    assert result.output_tokens == 8
    assert result.host == f"127.0.0.1:{server.port}"


@pytest.mark.parametrize("server_name", ["llama-server", "transformers-serve"])
async def test_truncated_response_is_a_sample(server_name):
    async with start_mock_pool(load_recording(f"{server_name}/finish_length")) as (_, pool):
        result = await pool.chat(MockRequest())
    assert result.text == "Title: The Robot Odyssey\n\n"
    assert result.finish_reason == "length"
    assert result.attempts == 1


@pytest.mark.parametrize(
    "name",
    [
        "llama-server/context_overflow",
        "llama-server/context_overflow_stream",
        "transformers-serve/context_overflow",
        "vllm-render/context_overflow",
    ],
)
async def test_context_overflow_fails_only_one_call(name):
    script = make_response_sequence(load_recording(name), make_chat_response())
    async with start_mock_pool(script, stream=name.endswith("stream")) as (_, pool):
        with pytest.raises(CallFailed) as failure:
            await pool.chat(request := MockRequest())
        assert (failure.value.cause, request.billing_flags) == ("context_overflow", [False])
        assert (await pool.chat(MockRequest())).text == "ok"


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("llama-server/bad_key", "api_key_env"),
        ("vllm-render/bad_key", "api_key_env"),
        ("llama-server/unknown_model", "has no model m"),
        ("vllm-render/unknown_model", "has no model m"),
        ("vllm-render/bad_parameter", "Change that setting"),
        ("vllm-render/max_tokens_over_context", "max_model_len=2048"),
        ("transformers-serve/embeddings", "does not offer this API"),
    ],
)
async def test_recorded_configuration_errors_are_fatal(name, fix):
    async with start_mock_pool(load_recording(name)) as (server, pool):
        for _ in range(2):
            with pytest.raises(InputError, match=fix):
                await pool.chat(MockRequest(model=MODEL.model_copy(update={"temperature": 9, "top_p": 0.5})))
    assert len(server.bodies) == 2  # The request, and a probe with a trivial prompt.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "message",
    [
        {"content": r"\boxed{2}", "reasoning": r"\boxed{1}"},
        {"content": r"\boxed{2}", "reasoning_content": r"\boxed{1}"},
        {"content": r"\boxed{2}", "reasoning": r"\boxed{1}", "reasoning_content": r"\boxed{1}"},
        {"content": r"\boxed{2}", "reasoning_details": [{"text": r"\boxed{1}"}, {"data": "sealed"}]},
        {"content": r"\boxed{2}", "reasoning": r"\boxed{1}", "reasoning_details": [{"text": r"\boxed{1}"}]},
        {"content": r"<think>\boxed{1}</think>\boxed{2}"},
        {"content": "\\boxed{1}\n</think>\n\n\\boxed{2}"},
        {"content": r"<think>\boxed{1}</think>\boxed{2}", "reasoning_content": r"\boxed{1}"},
        {"content": [{"type": "text", "text": r"\boxed{2}"}], "reasoning": r"\boxed{1}"},
        {"content": [{"thinking": [{"text": r"\boxed{1}"}]}, {"text": r"\boxed{2}"}]},
    ],
)
def test_thinking_is_separated_without_duplication(message, stream):
    response = make_chat_response(**message).body
    if stream:
        events = StreamParser()
        events.feed_chunk(b"data: " + json.dumps({"choices": [{"delta": message}]}).encode() + b"\n\n")
        events.feed_chunk(make_stream_event(finish="stop"))
        response = events
    result = parse_response(response)
    assert (result.text, result.thinking) == (r"\boxed{2}", r"\boxed{1}")


@pytest.mark.parametrize("message", [{"content": None, "reasoning": "So"}, {"content": "<think>So"}])
def test_truncation_during_thinking_gives_empty_text(message):
    result = parse_response(make_chat_response(finish="length", **message).body)
    assert result.text == ""
    assert result.thinking == "So"
    assert result.finish_reason == "length"
    assert result.output_tokens == 7


@pytest.mark.parametrize(
    ("content", "text"),
    [(rb"a\ud83d b", "a\ufffd b"), (b"a\xff b", "a\ufffd b"), (b"a\tb", "a\tb"), (rb"\u0000", "\0")],
)
async def test_malformed_text_and_numbers_are_tolerated(content, text):
    body = b'{"choices":[{"message":{"content":"%s"},"finish_reason":"stop"}],' % content
    body += b'"usage":{"prompt_tokens":NaN,"completion_tokens":3,"cost":Infinity}}'
    async with start_mock_pool(MockResponse(body)) as (server, pool):
        result = await pool.chat(MockRequest("half a pair: \ud83d"))
    assert result.text == text
    assert result.input_tokens is None
    assert result.output_tokens == 3
    assert result.billed_usd is None
    assert server.prompts == ["half a pair: \ufffd"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(min_size=1), st.integers(1, 40), st.sampled_from([b"\n", b"\r\n"]))
def test_stream_parsing_ignores_chunk_boundaries(text, size, newline):
    encoded = text.encode("utf-16-le")  # An event for each code unit, so that pairs are split.
    units = [
        encoded[offset : offset + 2].decode("utf-16-le", "surrogatepass")
        for offset in range(0, len(encoded), 2)
    ]
    stream_bytes = (
        b": ping\n\n"
        + b"".join(map(make_stream_event, units))
        + make_stream_event(finish="stop")
        + b"data: [DONE]"
    )
    stream_bytes, stream = stream_bytes.replace(b"\n", newline), StreamParser()
    for offset in range(0, len(stream_bytes), size):
        stream.feed_chunk(stream_bytes[offset : offset + size])
    assert parse_response(stream).text == text


_DELTAS = st.builds(
    lambda names, text: dict.fromkeys(names, text),
    st.sampled_from([["content"], ["content"], ["reasoning"], ["reasoning", "reasoning_content"]]),
    st.sampled_from(["a", "a", "", None, '","', "\\", "é\n\n", 'data: {"content":"x"}']),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(_DELTAS, max_size=4), st.sampled_from([None, -0.5]))
def test_batched_events_parse_like_single_events(deltas, logprobs):
    events = [{"choices": [{"delta": item, "logprobs": logprobs}]} for item in deltas]
    stream_bytes = [f"data: {json.dumps(item)}\n\n".encode() for item in events]
    parsed = []
    for chunks in (stream_bytes, [b"".join(stream_bytes)]):
        stream = StreamParser()
        for chunk in [*chunks, make_stream_event(finish="stop")]:
            stream.feed_chunk(chunk)
        parsed.append((stream.finish_response().join_texts(), stream.finish_response().logprobs))
    assert parsed[0] == parsed[1]


_NAMES = [
    "choices",
    "message",
    "delta",
    "content",
    "reasoning",
    "usage",
    "cost",
    "error",
    "code",
    "logprobs",
    "tool_calls",
    "function",
    "arguments",
    "reasoning_details",
    "embedding",
]
_ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_NAMES), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(_ANY_JSON)
def test_arbitrary_json_gives_result_or_provider_error(value):
    def parse_streamed(response):
        stream = StreamParser()
        stream.feed_chunk(
            b"data: " + json.dumps(response).encode() + b"\n\n" + make_stream_event("x", "stop")
        )
        return parse_response(stream)

    choice = {"message": value, "delta": value, "finish_reason": value, "logprobs": value}
    for response in (value, {"choices": [choice], "usage": value, "data": [value]}, {"error": value}):
        for parse in (parse_response, parse_streamed, parse_embeddings):
            try:
                assert isinstance(parse(response).host, str)
            except ProviderError as error:
                assert error.message


async def test_request_contains_all_sampling_settings():
    model = MODEL.model_copy(update={"reasoning_effort": "low", "extra_body": {"top_k": 20}})
    async with start_mock_pool() as (server, pool):
        await pool.chat(MockRequest("Why {x}?", model, seed=2**31 + 5))
    sampling = {"max_tokens": 100, "temperature": 1.0, "top_p": 1.0, "seed": 5, "top_k": 20}
    messages = [{"role": "user", "content": "Why {x}?"}]
    assert server.bodies == [{"model": "m", "messages": messages, "reasoning_effort": "low", **sampling}]


async def test_openrouter_request_routing_and_billing():
    model = Model(
        **MODEL.model_dump(exclude_defaults=True),
        hosts=["groq"],
        usd_per_million={"input": 0.1, "output": 0.5},
        extra_body={"provider": {"quantizations": ["fp8"], "max_price": {"prompt": 9}}},
    )
    usage = {"cost": 0.002, "completion_tokens_details": {"reasoning_tokens": 4}}
    stream_bytes = (
        b": OPENROUTER PROCESSING\n\n"
        + make_stream_event("hi", "stop", provider="Groq")
        + make_stream_event(usage=usage)
    )
    async with start_mock_pool(MockResponse(stream_bytes), dialect="openrouter") as (server, pool):
        result = await pool.chat(MockRequest(model=model))
    assert (result.text, result.host, result.billed_usd, result.reasoning_tokens) == ("hi", "Groq", 0.002, 4)
    assert server.bodies[0]["stream_options"] == {"include_usage": True}
    assert server.bodies[0]["provider"] == {
        "require_parameters": True,
        "quantizations": ["fp8"],
        "order": ["groq"],
        "only": ["groq"],
        "allow_fallbacks": False,
        "max_price": {"prompt": 0.1, "completion": 0.5},
    }


@pytest.mark.parametrize(
    ("url", "name"),
    [("https://openrouter.ai/api/v1", "openrouter"), ("https://notopenrouter.ai/openrouter.ai/v1", "openai")],
)
def test_dialect_is_selected_by_host_name(url, name):
    assert select_dialect("api", Endpoint(urls=[url]), url).name == name


def test_unknown_dialect_error_lists_known_dialects():
    with pytest.raises(InputError, match=r"endpoints\.api\.dialect(?s:.*)ollama"):
        select_dialect("api", Endpoint(urls=["http://gpu/v1"], dialect="olama"), "http://gpu/v1")


async def test_truncated_prompt_is_context_overflow():
    script = make_chat_response(usage={"prompt_tokens": 4096, "completion_tokens": 3})
    async with start_mock_pool(script) as (_, pool):
        with pytest.raises(CallFailed, match="truncated the prompt"):
            await pool.chat(request := MockRequest(model=MODEL.model_copy(update={"context_length": 4096})))
    assert request.billing_flags == [True]


async def test_parses_recorded_embeddings():
    async with start_mock_pool(load_recording("llama-server/embeddings")) as (server, pool):
        result = await pool.embed(MockRequest(), ["a", "b"])
    assert ([len(vector) for vector in result.vectors], result.input_tokens) == ([384, 384], 13)
    assert server.bodies == [{"model": "m", "input": ["a", "b"], "encoding_format": "float"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"embedding": [1]}, {"embedding": [2]}],
        [{"embedding": [2], "index": 1}, {"embedding": [1], "index": 0}],
        [{"embedding": [2], "index": 1}, {"embedding": [1]}],
    ],
)
def test_vectors_are_in_input_order(rows):
    assert parse_embeddings({"data": rows}, 2, 1).vectors == [[1], [2]]


@pytest.mark.parametrize(
    "vectors", [[[1]], [[1], [1, 2]], [[1], [float("nan")]], [[1], "AAAA"], [[1, 2]] * 2]
)
def test_invalid_vectors_are_a_billed_error(vectors):
    with pytest.raises(ProviderError) as error:
        parse_embeddings({"data": [{"embedding": vector} for vector in vectors]}, 2, 1)
    assert error.value.maybe_billed


async def test_unsupported_reasoning_effort_stops_run():
    script = make_error_response(400, "reasoning_effort='none' is not supported by Harmony.")
    async with start_mock_pool(script) as (server, pool):
        with pytest.raises(InputError, match="Change that setting"):
            await pool.chat(MockRequest())
    assert len(server.bodies) == 2  # The request, and a probe with a trivial prompt.


def test_max_tokens_error_is_a_truncated_sample():
    limit_error = {"error": {"code": 400, "metadata": {"error_type": "max_tokens_exceeded"}}}
    result = parse_response(make_chat_response("half", "error").body | limit_error)
    assert (result.text, result.finish_reason) == ("half", "length")
