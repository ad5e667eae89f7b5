"""Tools, prefill and reward models, from a method to the requests that a server receives."""

import json

import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, make_error_response
from tts_async import InputError
from tts_async.cli.formatting import format_trajectory
from tts_async.commands.export import export_run
from tts_async.commands.plan import plan_job
from tts_async.commands.show import find_trajectory
from tts_async.config.loader import load_job
from tts_async.sandbox import execution

SOURCE = '''
import asyncio
from pathlib import Path
from tts_async import Method

def divide(a: int, b: int = 1) -> float:
    """Divide a by b."""
    with Path(__file__).with_name("executions").open("a") as file:
        file.write(f"{a} ")
    return a / b

class Mine(Method):
    async def start(self, turn):
        START

    async def advance(self, turn, previous):
        return await turn.continue_reply(await previous[0], "Wait")
'''
USE_TOOL = "return await turn.using(tools=[divide], max_tool_rounds=3).ask('answer')"
SIGNATURE = {"google": {"thought_signature": "c2ln"}}


def write_method(harness, start, states=1, endpoint="", **settings):
    (harness.directory / "mine.py").write_text(SOURCE.replace("START", start))
    harness.write_job(experiment=f'method = "mine.py:Mine"\nstates = {states}', **settings)
    harness.edit_job("max_concurrency", f"{endpoint}\nmax_concurrency")


def call_tools(*calls, **fields):
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    tool_calls = [
        {"id": f"c{index}", "function": function} | fields for index, function in enumerate(functions)
    ]
    return {"content": None, "reasoning": "I need a tool.", "tool_calls": tool_calls}


def list_results(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def script_rounds(round_count):
    def respond(body):
        index = len(list_results(body))
        return call_tools(("divide", f'{{"a": {index}}}')) if index < round_count else None

    return respond


async def test_tool_results_and_errors_return_to_model(harness):
    write_method(harness, USE_TOOL)
    calls = [("divide", '{"a": 6, "b": 4}'), ("divide", '{"a": 1, "b": 0}'), ("divide", '{"b": 1}')]
    calls += [("divide", "{"), ("multiply", "{}")]
    harness.server.script = lambda body: None if list_results(body) else call_tools(*calls)
    run = (await harness.run_job()).run
    first, second = harness.server.requests
    function = first["tools"][0]["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Divide a by b.", ["a"])
    expected = [
        "1.5",
        "Error: ZeroDivision",
        "Error: a: Missing",
        "Error: arguments: Invalid",
        "Error: there is",
    ]
    assert [
        text[: len(start)] for text, start in zip(list_results(second), expected, strict=True)
    ] == expected
    assert 'calls divide({"a": 6, "b": 4})' in format_trajectory(
        await find_trajectory(run.directory, {}, None)
    )
    await export_run(run.directory, path := harness.directory / "calls.jsonl", calls=True)
    request, answer = (json.loads(line)["messages"] for line in path.read_text().splitlines())
    assert request[-1]["tool_calls"][0]["function"]["name"] == "divide"
    assert (answer[2]["tool_call_id"], answer[2]["content"]) == ("c0", "1.5")


@pytest.mark.parametrize("is_gathered", [False, True])
async def test_resume_repeats_no_request_or_tool_call(harness, is_gathered):
    gathered = "return (await asyncio.gather(turn.using(tools=[divide]).ask('answer')))[0]"
    write_method(harness, gathered if is_gathered else USE_TOOL)
    respond = script_rounds(3)
    harness.server.script = lambda body: (
        make_error_response(400, "maximum context length") if len(list_results(body)) == 2 else respond(body)
    )
    assert (await harness.run_job()).incomplete_error
    harness.server.script = respond
    assert (await harness.run_job()).incomplete_error is None
    assert [len(list_results(body)) for body in harness.server.requests] == [2, 3]
    assert (harness.directory / "executions").read_text() == "0 1 2 "


async def test_round_limit_ends_loop_and_every_round_is_charged(harness):
    write_method(harness, USE_TOOL, price=PRICE_SETTING)
    assert "3 more requests" in " ".join((await plan_job(load_job(harness.job_path), None)).notes)
    harness.server.script = script_rounds(100)
    run = (await harness.run_job()).run
    assert [body.get("tool_choice") for body in harness.server.requests] == [None, None, None, "none"]
    assert run.answers().collect()["finish_reason"].to_list() == ["length"]
    assert run.calls().collect()["cost"].sum() == pytest.approx(0.02)


async def test_python_tool_has_the_benchmarks_limits(harness):
    write_method(harness, "return await turn.using(tools=['python']).ask('answer')")
    harness.edit_job("[[experiments]]", "limits = { output_mb = 0.001 }\n[[experiments]]")
    call = call_tools(("python", json.dumps({"code": "print('x' * 2000)"})))
    harness.server.script = lambda body: None if list_results(body) else call
    await harness.run_job()
    assert list_results(harness.server.requests[1])[0].endswith("exceeded its limit output_mb.")
    harness.edit_job("0.001", "1")
    with pytest.raises(InputError, match=r"output_mb was 0\.001"):
        await harness.run_job()


async def test_tool_calls_without_text_do_not_trigger_guard(harness):
    write_method(harness, USE_TOOL)
    harness.write_problems(40)
    harness.server.script = script_rounds(2)
    assert (await harness.run_job()).incomplete_error is None


async def test_changed_tool_docstring_is_changed_code(harness):
    write_method(harness, USE_TOOL)
    await harness.run_job()
    path = harness.directory / "mine.py"
    path.write_text(path.read_text().replace("Divide a by b.", "Never call this."))
    with pytest.raises(InputError, match="Mine"):
        await harness.run_job()


@pytest.mark.parametrize(
    ("dialect", "field"), [("vllm", "reasoning"), ("deepseek", "reasoning_content"), ("gemini", None)]
)
async def test_reasoning_and_signature_are_returned(harness, dialect, field):
    write_method(harness, USE_TOOL, endpoint=f'dialect = "{dialect}"')

    def respond(body):
        body["seed"] = 0
        return None if list_results(body) else call_tools(("divide", '{"a": 1}'), extra_content=SIGNATURE)

    harness.server.script = respond
    await harness.run_job()
    message = harness.server.requests[1]["messages"][1]
    assert message["tool_calls"][0]["extra_content"] == SIGNATURE
    thinking = {name: value for name, value in message.items() if name.startswith("reasoning")}
    assert thinking == ({field: "I need a tool."} if field else {})


def script_completions(template_ending, text, marker_token="</think>"):
    """Return a script for vLLM's routes, whose chat template ends with `template_ending`."""

    def respond(body):
        if "tokens" in body:
            return web.json_response({"prompt": body["tokens"][0] + template_ending})
        if "seed" not in body and "prompt" in body:
            return web.json_response({"tokens": [1] if body["prompt"] == marker_token else [2, 3]})
        if "seed" not in body:
            return web.json_response({"tokens": [f"[{len(body['messages'])} messages]"]})
        if "prompt" in body:
            usage = {"prompt_tokens": 10, "completion_tokens": 5}
            return web.json_response({"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage})
        return {"content": "Old answer.", "reasoning": "First."}

    return respond


@pytest.mark.parametrize("template_ending", ["", "<think>\n"])
async def test_thinking_is_continued_across_resume(harness, template_ending):
    harness.server.script = script_completions(template_ending, ", no.</think>New answer.")
    for states in (2, 3):
        write_method(harness, "return await turn.ask('answer')", states)
        run = (await harness.run_job()).run
    prompts = [body["prompt"] for body in harness.server.requests if {"prompt", "seed"} <= body.keys()]
    assert prompts == ["[1 messages]<think>\nFirst.\nWait, no.\nWait"]
    last_call = run.calls().filter(step=3).select("thinking", "text").collect().row(0)
    assert last_call == ("First.\nWait, no.\nWait, no.", "New answer.")


async def test_wrong_thinking_markers_are_refused_before_any_generation(harness):
    harness.server.script = script_completions("", ", no.[/THINK]New answer.", "[/THINK]")
    write_method(harness, "return await turn.ask('answer')", 2)
    setting = 'thinking_markers = ["[THINK]", "[/THINK]"]'
    assert setting in str((await harness.run_job()).incomplete_error)
    assert not any("max_tokens" in body for body in harness.server.requests)
    harness.edit_job('"model-a",', f'"model-a", {setting},')
    run = (await harness.run_job()).run
    assert harness.server.requests[-1]["prompt"] == "[1 messages][THINK]\nFirst.\nWait"
    assert run.answers().filter(step=2).collect()["text"].to_list() == ["New answer."]


@pytest.mark.parametrize("statement", ["turn.run_code('')", "turn.using(tools=['python']).ask('answer')"])
async def test_unavailable_sandbox_is_refused_before_any_request(harness, monkeypatch, statement):
    def raise_error(source):
        raise execution.SandboxError("no Landlock")

    monkeypatch.setattr(execution, "run_code", raise_error)
    execution.check_sandbox.cache_clear()
    write_method(harness, f"reply = await turn.ask('answer'); await {statement}; return reply")
    with pytest.raises(InputError, match="no Landlock"):
        await harness.run_job()
    assert harness.server.requests == []


async def test_reply_starts_with_prefill(harness):
    write_method(harness, "return await turn.using(prefill='It is').ask('answer')")
    harness.server.script = script_completions("", " 7.")
    assert (await harness.run_job()).run.answers().collect()["text"].to_list() == ["It is 7."]


@pytest.mark.parametrize("server_kind", ["deepseek", "gpt-oss", "gateway"])
async def test_unsupported_continuation_is_refused_before_any_generation(harness, server_kind):
    endpoint = 'dialect = "deepseek"' if server_kind == "deepseek" else ""
    write_method(harness, "return await turn.ask('answer')", 2, endpoint)
    if server_kind == "gpt-oss":
        harness.server.models[0] = "openai/gpt-oss-20b"
        harness.edit_job("model-a", "openai/gpt-oss-20b")
    harness.server.script = lambda body: make_error_response(404, "Not Found")
    assert "prefill" in str((await harness.run_job()).incomplete_error)
    assert not any("max_tokens" in body for body in harness.server.requests)


@pytest.mark.parametrize(
    ("route", "row", "expected"),
    [
        ("classify", {"probs": [0.25, 0.75]}, 0.75),
        ("pooling", {"data": [[0.5], [-3.5]]}, -3.5),
        ("score", {"score": 2}, 2),
        ("pooling", {"data": [0.1, 0.2, 0.3]}, None),
        ("score", {"score": None}, None),
    ],
)
async def test_reward_is_retried_validated_and_charged(harness, route, row, expected):
    start = "a = await turn.ask('answer'); return a.with_score(await turn.score_reply(a, model='b'))"
    write_method(harness, start, endpoint="retries = 1")
    harness.edit_job(
        '"model-b", max_tokens = 100', f'"model-b", reward_route = "{route}", usd_per_million.input = 2'
    )
    failures = [make_error_response(503, "busy")]

    def respond(body):
        if body["model"] == "model-b":
            result = {"data": [row], "usage": {"prompt_tokens": 500}}
            return failures.pop() if failures else web.json_response(result)
        return "Seven."

    harness.server.script = respond
    run = (await harness.run_job()).run
    assert run.answers().collect()["score"].to_list() == ([] if expected is None else [expected])
    if expected is not None:
        assert "Seven." in json.dumps(harness.server.requests[-1])
        assert run.calls().filter(role="reward").select("cost", "attempts").collect().rows() == [(0.001, 2)]


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("await turn.using(tools=[lambda: 1]).ask('answer')", "not a named function"),
        ("await turn.using(tools=divide).ask('answer')", "must be a list"),
        ("await turn.using(tools=[divide], prefill='A').ask('answer')", "both tools and a prefill"),
        ("await turn.score_reply(await turn.ask('answer'), model='b')", "not a reward model"),
    ],
)
async def test_misuse_is_refused_in_dry_run(harness, start, message):
    write_method(harness, start)
    with pytest.raises(InputError, match=message):
        await harness.run_job()
    assert harness.server.requests == []
