"""A tool call is returned if the request offered tools. Otherwise it is a failure, never an answer."""

import json

import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, get_prompt
from tests.models.mocks import (
    MODEL,
    MockRequest,
    MockResponse,
    make_chat_response,
    make_stream_event,
    start_mock_pool,
)
from tts_async.messages import Message, ToolCall
from tts_async.models.probes import probe_chat
from tts_async.models.providers import base
from tts_async.models.types import CallFailed
from tts_async.store.run import Run

FUNCTION = {"name": "calculate", "arguments": "{}"}
TOOL_CALLS = {"tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]}


def build_response(content, finish, fields, *, stream):
    if not stream:
        return make_chat_response(content, finish, **fields)
    delta = f"data: {json.dumps({'choices': [{'delta': fields}]})}\n\n".encode()
    return MockResponse(
        make_stream_event(content) + delta + make_stream_event(finish=finish) + b"data: [DONE]\n\n"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "finish", "fields"),
    [
        (None, "tool_calls", TOOL_CALLS),
        ("Let me calculate that.", "stop", TOOL_CALLS),
        ("Let me calculate that.", "length", TOOL_CALLS),
        (None, "stop", {"function_call": FUNCTION}),
        ("Let me search.", "tool_use", {}),
        (None, "MALFORMED_FUNCTION_CALL", {}),
    ],
)
async def test_tool_call_is_a_billed_failure_without_retry(content, finish, fields, stream):
    script = build_response(content, finish, fields, stream=stream)
    async with start_mock_pool(script, stream=stream) as (server, pool):
        with pytest.raises(CallFailed, match="extra_body") as failure:
            await pool.chat(request := MockRequest())
    assert (failure.value.cause, request.billing_flags, len(server.bodies)) == ("tool_call", [True], 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields", [{"tool_calls": []}, {"tool_calls": None}, {"function_call": {"name": "", "arguments": ""}}]
)
async def test_empty_tool_call_fields_are_ignored(fields, stream):
    script = build_response("42", "stop", fields, stream=stream)
    async with start_mock_pool(script, stream=stream) as (_, pool):
        assert (await pool.chat(MockRequest())).text == "42"


async def test_repetition_finish_reason_is_truncation():
    async with start_mock_pool(make_chat_response("58 58 58", "repetition")) as (_, pool):
        assert (await pool.chat(MockRequest())).finish_reason == "length"


async def test_check_reports_tool_call():
    async with start_mock_pool(make_chat_response(None, "tool_calls", **TOOL_CALLS)) as (_, pool):
        ((is_ok, message),) = await probe_chat(pool, MODEL)
    assert not is_ok
    assert "called a tool" in message


def respond_with_tool_call(body):
    choice = {"message": {"content": None, **TOOL_CALLS}, "finish_reason": "tool_calls"}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 50}})


async def test_run_bills_tool_call_and_stores_no_answer(harness):
    harness.write_job(experiment='method = "direct"', price=PRICE_SETTING, top="budget_usd = 1")
    harness.server.script = respond_with_tool_call
    outcome = await harness.run_job()
    first_requests = harness.server.requests
    assert (outcome.incomplete_error.exit_code, outcome.run.answers().collect().height) == (3, 0)
    assert "tool_call" in str(outcome.incomplete_error)
    assert outcome.run.open_table("reservations").scan().collect()["usd"].sum() == pytest.approx(0.005)
    await harness.run_job()
    assert harness.server.requests == first_requests


async def test_constant_tool_calls_stop_run(harness):
    harness.write_job(experiment='method = "parallel"\npopulation = 100', concurrency=1)
    harness.server.script = respond_with_tool_call
    error = (await harness.run_job()).incomplete_error
    assert error.exit_code == 2
    assert "returns only tool calls from model-a" in str(error)
    assert len(harness.server.requests) < 20


async def test_resume_ignores_tool_call_stored_as_response(harness, monkeypatch):
    def respond(body):
        if len(harness.server.requests) == 3:
            return web.json_response({"error": "Maximum context length exceeded."}, status=400)
        return respond_with_tool_call(body) if len(harness.server.requests) == 2 else None

    harness.write_job(experiment='method = "self_refine"\nstates = 2')
    harness.server.script = respond
    with monkeypatch.context() as patch:
        patch.setattr(base.Dialect, "_check_tool_call", lambda *_: None)
        await harness.run_job()
    assert Run(harness.run_directory).calls().collect()["finish_reason"].to_list() == ["stop", "tool_calls"]
    harness.server.script = lambda body: "A critique"
    assert (await harness.run_job()).incomplete_error is None
    assert ["A critique" in get_prompt(body) for body in harness.server.requests] == [False, True]


TOOLS = ({"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}},)
CALLS = (ToolCall("a", "add", '{"x": 1}'), ToolCall("b", "add", '{"x": 2}'))
REASONING = [
    {"type": "reasoning.text", "text": "Add them.", "index": 0, "signature": "signed"},
    {"type": "reasoning.encrypted", "data": "opaque", "index": 1},
]


def build_stream(deltas, finish="tool_calls"):
    events = (f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode() for delta in deltas)
    return MockResponse(b"".join(events) + make_stream_event(finish=finish))


def build_delta(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


async def request_with_tools(response, *, stream, **settings):
    async with start_mock_pool(response, stream=stream, **settings) as (_, pool):
        return await pool.chat(MockRequest(tools=TOOLS))


async def test_tool_calls_are_returned_and_sent_back():
    fields = {"tool_calls": [call.to_dict() for call in CALLS], "reasoning_details": REASONING}
    async with start_mock_pool(make_chat_response(None, "stop", **fields)) as (server, pool):
        result = await pool.chat(MockRequest(tools=TOOLS))
        assistant = Message("assistant", result.text, result.tool_calls, result.reasoning_details)
        messages = assistant, Message("tool", "2", tool_call_id="a")
        await pool.chat(MockRequest(tools=TOOLS, later_messages=messages))
    assert (result.tool_calls, result.finish_reason, result.thinking) == (CALLS, "tool_calls", "Add them.")
    assert server.bodies[0]["tools"] == list(TOOLS)
    assert server.bodies[1]["messages"] == [
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": "", **fields},
        {"role": "tool", "content": "2", "tool_call_id": "a"},
    ]


@pytest.mark.parametrize(
    "deltas",
    [
        pytest.param(
            [
                build_delta("", "add", index=0, id="a"),
                build_delta('{"x"', "add", index=1, id="b"),
                build_delta('{"x": 1}', index=0),
                build_delta(": 2}", index=1),
            ],
            id="interleaved",
        ),
        pytest.param(
            [build_delta(call.arguments, "add", index=0, id=call.id) for call in CALLS], id="one index"
        ),
        pytest.param(
            [
                build_delta('{"x"', "add", id="a"),
                build_delta(": 1}", "add", id="a"),
                build_delta({"x": 2}, "add", id="b"),
            ],
            id="no index",
        ),
    ],
)
async def test_streamed_tool_calls_are_assembled(deltas):
    assert (await request_with_tools(build_stream(deltas), stream=True)).tool_calls == CALLS


async def test_streamed_reasoning_details_are_assembled():
    fragments = [{"text": "Add "}, {"text": "them.", "signature": None}, {"signature": "signed"}]
    blocks = [*({"type": "reasoning.text", "index": 0} | fields for fields in fragments), REASONING[1]]
    deltas = [*({"reasoning_details": [block]} for block in blocks), build_delta("{}", "add")]
    result = await request_with_tools(build_stream(deltas), stream=True)
    assert json.loads(result.reasoning_details) == REASONING
    assert result.tool_calls == (ToolCall("call_0", "add", "{}"),)


async def test_truncated_tool_call_is_discarded():
    result = await request_with_tools(build_stream([build_delta('{"x', "add")], "length"), stream=True)
    assert (result.tool_calls, result.finish_reason) == ((), "length")


@pytest.mark.parametrize(("finish", "fields"), [("malformed_function_call", {}), ("stop", build_delta("{}"))])
async def test_malformed_tool_call_fails(finish, fields):
    with pytest.raises(CallFailed, match="malformed tool call"):
        await request_with_tools(make_chat_response(None, finish, **fields), stream=False)


async def test_key_is_redacted_from_tool_calls(monkeypatch):
    monkeypatch.setenv("MY_KEY", key := "sk-test-0123456789")
    response = make_chat_response(None, reasoning_details=[{"data": key}], **build_delta(key, "add"))
    result = await request_with_tools(response, stream=False, api_key_env="MY_KEY")
    assert (result.tool_calls[0].arguments, result.reasoning_details) == ("[key]", '[{"data":"[key]"}]')
