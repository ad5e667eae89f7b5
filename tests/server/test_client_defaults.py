"""The requests that evaluation harnesses and chat interfaces send to `serve` by default."""

import json

import openai
import pytest

from tests.server.harness import PARALLEL, QUESTION, start_server
from tts_async.server.protocol import ApiError
from tts_async.server.responses_api import parse_responses_request

TEXT = "x" * 91 + "\\boxed{4}"  # 100 characters, which the mock server reports as 50 tokens.


async def test_harness_defaults_leave_calls_unchanged(harness):
    harness.write_job(experiment=PARALLEL.format(2))
    harness.server.script = lambda body: TEXT
    messages = [
        {"role": "assistant", "content": "Hi", "reasoning_content": "Greet."},
        QUESTION[0] | {"name": "a"},
    ]
    tools = [{"type": "function", "function": {"name": "search"}}]
    fields = {"messages": messages, "temperature": 0, "top_p": 0.1, "seed": 1234, "tools": tools}
    async with start_server(harness) as server:
        responses = [await server.ask_question(max_completion_tokens=limit, **fields) for limit in (50, 10)]
    choices = [
        (response.choices[0].message.content, response.choices[0].finish_reason) for response in responses
    ]
    assert choices == [(TEXT, "stop"), (TEXT[-20:], "length")]
    assert [response.tts_async["answer"] for response in responses] == ["4", "4"]
    bodies = harness.server.requests
    assert {(body["temperature"], body["top_p"], body["max_tokens"], "tools" in body) for body in bodies} == {
        (1, 1, 100, False)
    }
    assert len({body["seed"] for body in bodies}) == 4
    assert "offered tools" in server.log_messages[-1]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        (TEXT, [], ("x" * 8 + "\n[...]\n" + TEXT[-45:], "length")),
        ("a" * 60 + " b" * 20, [], ("a" * 60, "length")),  # It has no final answer.
        ("a" * 70 + "END" + TEXT[-27:], ["END"], ("a" * 60, "length")),
        ("a" * 60 + "END" + TEXT[-37:], ["END"], ("a" * 60, "stop")),
    ],
)
async def test_token_limit_keeps_final_answer(harness, text, stop, expected):
    harness.write_job(experiment='method = "direct"')
    harness.server.script = lambda body: text
    async with start_server(harness) as server:
        choice = (await server.ask_question(model="direct/a", max_tokens=30, stop=stop)).choices[0]
    assert (choice.message.content, choice.finish_reason) == expected


async def test_setting_that_provider_ignores_is_rejected(harness):
    harness.edit_job("max_concurrency = 16", 'dialect = "deepseek"')
    async with start_server(harness) as server:
        with pytest.raises(openai.BadRequestError, match="does not support temperature"):
            await server.ask_question(temperature=0.5)
    assert harness.server.requests == []


async def test_responses_route_returns_and_streams_text(harness):
    harness.write_job(experiment='method = "direct"')
    harness.server.script = lambda body: TEXT
    async with start_server(harness) as server:
        first = await server.sdk.responses.create(model="direct/a", input="Two?", store=False, include=[])
        question = {"role": "user", "content": [{"type": "input_text", "text": "Twice that?"}]}
        fields = {"model": "direct/a", "input": [*first.output, question], "instructions": "Be exact."}
        async with server.sdk.responses.stream(**fields) as stream:
            deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            second = await stream.get_final_response()
        short = await server.sdk.responses.create(model="direct/a", input="Two?", max_output_tokens=10)
    assert (first.output_text, first.status, first.tts_async["answer"]) == (TEXT, "completed", "4")
    assert ("".join(deltas), second.output_text, second.usage.output_tokens) == (TEXT, TEXT, 50)
    assert (short.output_text, short.incomplete_details.reason) == (TEXT[-20:], "max_output_tokens")
    history = [tuple(message.values()) for message in harness.server.requests[1]["messages"][:-1]]
    assert history == [("system", "Be exact."), ("assistant", TEXT)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "a"}, "previous_response_id"),
        ({"reasoning": {"effort": "high"}}, "reasoning"),
        ({"text": {"format": {"type": "json_object"}}}, "text"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": None}, "input"),
        ({"instructions": 1}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_responses_route_names_unsupported_field(fields, param):
    with pytest.raises(ApiError) as raised:
        parse_responses_request(json.dumps({"model": "m", "input": "Two?"} | fields).encode())
    assert (raised.value.status, raised.value.param) == (400, param)
