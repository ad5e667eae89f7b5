"""The `serve` API, as seen through OpenAI's SDK."""

import asyncio
import json

import httpx
import openai
import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, make_error_response
from tests.project.test_docs import ROOT, read_code_blocks
from tests.server.harness import PARALLEL, QUESTION, exercise_serve_command, start_server
from tts_async.server import app, protocol
from tts_async.server.protocol import MAX_REQUEST_BYTES, ApiError, parse_request


@pytest.mark.slow
def test_command_serves_and_stores_chats(harness):
    def script(body):
        return make_error_response(400, "Over the context length.") if len(str(body)) > 4000 else None

    harness.server.script = script
    tokens = exercise_serve_command(harness.directory, harness.server.url, "model-a", context_length=4000)
    assert tokens == (11 * 10, 11 * 50)


async def test_manual_example_runs(harness, capsys):
    harness.write_job(models='["mix"]', experiment='method = "rsa"\nstates = 1')
    harness.server.script = lambda body: "\\boxed{4}"
    async with start_server(harness) as server:
        (code,) = read_code_blocks(ROOT / "docs/serving.md", "py")
        await asyncio.to_thread(exec, code.replace("http://127.0.0.1:8100", server.url), {})
    assert "'votes': 12" in capsys.readouterr().out


@pytest.mark.slow
async def test_response_has_vote_and_total_usage(harness):
    harness.write_job(price=PRICE_SETTING, experiment=PARALLEL.format(6))
    final_answers = ["7", "7", "0.5", "\\frac{1}{2}", "1/2", None]
    harness.server.script = lambda body: (
        f"So \\boxed{{{final}}}" if (final := final_answers.pop(0)) else "No idea"
    )
    async with start_server(harness) as server:
        response = await server.ask_question()
    answer = response.tts_async["answer"]
    assert answer in ("0.5", "\\frac{1}{2}", "1/2")
    choice, usage = response.choices[0], response.usage
    assert (choice.message.content, choice.finish_reason) == (f"So \\boxed{{{answer}}}", "stop")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (60, 300, 360)
    votes = [(support["answer"], support["votes"]) for support in response.tts_async["support"]]
    assert votes == [(answer, 3), ("7", 2), (None, 1)]
    assert (response.tts_async["calls"], response.tts_async["usd"]) == (6, pytest.approx(0.03))


async def test_requests_match_run_except_for_seeds(harness):
    harness.server.script = lambda body: "\\boxed{1}"
    harness.write_job(experiment='method = "rsa"\nstates = 2\npopulation = 3\nparents = 2')
    await harness.run_job(out=harness.directory / "study")
    async with start_server(harness) as server:
        await server.ask_question("Question 0?")
        await server.ask_question("Question 0?")
    seeds = {body.pop("seed") for body in harness.server.requests}
    bodies = [sorted(map(json.dumps, harness.server.requests[start : start + 6])) for start in (0, 6, 12)]
    assert (bodies[1], bodies[2], len(seeds)) == (bodies[0], bodies[0], 18)


async def test_calls_include_history_and_settings(harness):
    harness.write_job(experiment='method = "self_refine"\nstates = 2')
    harness.server.script = lambda body: "Four. END and after"
    async with start_server(harness) as server:
        first = await server.ask_question(max_tokens=10**6)
        assert harness.server.requests.pop()["max_tokens"] == 100
        harness.server.requests.clear()
        messages = [
            {"role": "developer", "content": "Be exact."},
            *QUESTION,
            first.choices[0].message.model_dump(),
            {"role": "user", "content": [{"type": "text", "text": "And twice that?"}]},
        ]
        settings = {"temperature": 0.25, "top_p": 0.5, "max_completion_tokens": 60, "stop": " END"}
        response = await server.ask_question(messages=messages, n=1, tools=[], user="someone", **settings)
    assert response.choices[0].message.content == "Four."
    assert len(harness.server.requests) == 3
    for body in harness.server.requests:
        *history, prompt = body["messages"]
        assert [tuple(message.values()) for message in history] == [
            ("system", "Be exact."),
            ("user", "What is 2 + 2?"),
            ("assistant", "Four. END and after"),
        ]
        assert "And twice that?" in prompt["content"]
        assert (body["temperature"], body["top_p"], body["max_tokens"]) == (0.25, 0.5, 100)


@pytest.mark.parametrize("experiment", [PARALLEL.format(30), 'method = "self_refine"\nstates = 30'])
async def test_early_stopping_matches_run(harness, experiment):
    harness.write_job(experiment=f'{experiment}\nstop = "agreement"')
    harness.server.script = lambda body: "\\boxed{1}"
    await harness.run_job(out=harness.directory / "study")
    calls = len(harness.server.requests)
    async with start_server(harness) as server:
        response = await server.ask_question()
    assert response.tts_async["calls"] == calls < 30
    assert (response.tts_async["incomplete"], response.choices[0].finish_reason) == (None, "stop")


async def test_duplicate_model_names_get_suffixes(harness):
    table = '\n[[experiments]]\nbenchmarks = "p"\nmodels = ["a", "mix"]\nmethod = "rsa"\npopulation = 4'
    harness.write_job(experiment='method = "rsa"' + table)
    async with start_server(harness) as server:
        names = [model.id async for model in server.sdk.models.list()]
        assert names == ["rsa/a", "rsa/a/N=12,K=3", "rsa/a/N=4,K=3", "rsa/mix"]
        assert (await server.sdk.models.retrieve(names[2])).id == names[2]
        assert (await server.ask_question(model=names[2])).tts_async["calls"] == 20
        with pytest.raises(openai.NotFoundError, match="rsa/mix") as raised:
            await server.ask_question(model="rsa/mixx")
    assert raised.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"top_k": 5}, "top_k"),
        ({"temperature": "hot"}, "temperature"),
        ({"budget_usd": -1}, "budget_usd"),
        ({"messages": []}, "messages"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "text": "a"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}, *QUESTION]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "tool", "content": "4"}, *QUESTION]}, "messages[0].role"),
    ],
)
def test_unsupported_field_is_named(fields, param):
    with pytest.raises(ApiError) as raised:
        parse_request(json.dumps({"model": "m", "messages": QUESTION} | fields).encode())
    assert (raised.value.status, raised.value.param) == (400, param)


async def test_errors_use_openai_format(harness):
    harness.edit_job('name = "model-a"', 'name = "model-a", omit = ["top_p"]')
    async with (
        start_server(harness, key="the-servers-key") as server,
        httpx.AsyncClient(verify=False) as http,
    ):

        async def post_invalid(content, path="chat/completions", key="the-servers-key"):
            headers = {"Authorization": f"Bearer {key}"}
            response = await http.post(f"{server.url}/v1/{path}", content=content, headers=headers)
            assert list(response.json()["error"]) == ["message", "type", "param", "code"]
            return response.status_code, response.json()["error"]["code"]

        for body in (b"", b"[]", b"\xff", b'{"model": "\\ud800"}', b"[" * 100_000):
            assert await post_invalid(body) == (400, "invalid_json")
        assert await post_invalid(b" " * (MAX_REQUEST_BYTES + 1)) == (413, "request_too_large")
        assert await post_invalid(b"{}", key="another") == (401, "invalid_api_key")
        assert await post_invalid(b"{}", "completions") == (404, "unknown_url")
        # The model omits top_p, and has no price.
        for fields in ({"top_p": 0.5}, {"extra_body": {"budget_usd": 1}}):
            with pytest.raises(openai.BadRequestError, match="does not support"):
                await server.ask_question(**fields)
    assert harness.server.requests == []


async def test_stream_sends_keepalives(harness, monkeypatch):
    monkeypatch.setattr(app, "FIRST_KEEPALIVE_SECONDS", 0.01)
    monkeypatch.setattr(app, "STREAM_KEEPALIVE_SECONDS", 0.01)
    monkeypatch.setattr(protocol, "_CHUNK_CHARACTERS", 7)
    harness.write_job(experiment='method = "direct"')
    text, released = "é\n\n" * 10 + "\\boxed{4}", []

    async def script(body):
        while not released:
            await asyncio.sleep(0.005)
        return make_error_response(400, "Over the context length.") if "Long" in str(body) else text

    harness.server.script = script
    async with start_server(harness) as server:
        failing = await server.ask_question("Long?", stream=True)
        fields = {"model": "direct/a", "messages": QUESTION, "stream_options": {"include_usage": True}}
        async with server.sdk.chat.completions.with_streaming_response.create(stream=True, **fields) as raw:
            lines = []
            async for line in raw.iter_lines():
                lines += filter(None, [line])
                released += [True] * (lines.count(": 0 of 1 answers") == 3)
        assert lines[-1] == "data: [DONE]"
        async with server.sdk.chat.completions.stream(**fields) as stream:
            completion = await stream.get_final_completion()
        with pytest.raises(openai.APIError, match="context length"):
            _ = [chunk async for chunk in failing]
    choice = completion.choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", text, "stop")
    assert completion.usage.total_tokens == 60


async def test_json_response_sends_keepalives_after_first_answer(harness, monkeypatch):
    monkeypatch.setattr(app, "JSON_KEEPALIVE_SECONDS", 0.01)
    harness.write_job(experiment='method = "self_refine"\nstates = 2')
    released = []

    async def script(body):
        while len(harness.server.requests) > 1 and not released:
            await asyncio.sleep(0.005)

    harness.server.script = script
    async with start_server(harness) as server:
        create = server.sdk.chat.completions.with_streaming_response.create
        async with create(model="self_refine/a", messages=QUESTION) as raw:
            released.append(True)
            assert (await raw.read()).startswith(b"\n")
            assert (await raw.parse()).tts_async["calls"] == 3


async def test_missing_token_counts_are_null(harness):
    choice = {"message": {"content": "\\boxed{1}"}, "finish_reason": "length"}
    harness.server.script = lambda body: web.json_response({"choices": [choice]})
    harness.write_job(price=PRICE_SETTING, experiment='method = "direct"')
    async with start_server(harness) as server:
        response = await server.ask_question()
    assert (response.usage, response.choices[0].finish_reason) == (None, "length")
    assert (response.tts_async["usd"], response.tts_async["unconfirmed_usd"]) == (None, pytest.approx(0.01))


@pytest.mark.slow
async def test_custom_method_crash_fails_one_request(harness):
    (harness.directory / "custom.py").write_text("""
from tts_async import Grader, Method

class Late(Method):
    async def advance(self, turn, previous):
        latest = await previous[0]
        if turn.step == 4 and turn.columns.get("mood") == "brief":
            return turn.end()
        await turn.once(len, turn.question)
        return await (turn.after(latest) if turn.step > 2 else turn).ask("answer")

    async def start(self, turn):
        1 / (turn.question != "Crash?")
        return await turn.ask("answer")

class LastWord(Grader):
    def extract(self, text, finish_reason):
        return text.split()[-1]

    def is_correct(self, final, problem):
        return True
""")
    harness.write_job(experiment='method = "custom.py:Late"\nstates = 5')
    harness.edit_job("[benchmarks.p]", '[benchmarks.p]\ngrader = "custom.py:LastWord"')
    harness.server.script = lambda body: f"Messages: {len(body['messages'])}"
    async with start_server(harness) as server:
        with pytest.raises(openai.InternalServerError) as raised:
            await server.ask_question("Crash?")
        extension = (await server.ask_question(model="Late/a", metadata={"mood": "brief"})).tts_async
    assert (extension["answer"], extension["state"], extension["incomplete"]) == ("3", 3, None)
    assert "custom.py" not in str(raised.value)
    assert "custom.py, line 13: ZeroDivisionError" in server.log_messages[-1]
