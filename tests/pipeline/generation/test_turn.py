"""The `Turn` API, including its behaviour across a resume and in `show` and `plan`."""

import json

import pytest
from aiohttp import web

from tests.harness import get_prompt, read_answer_texts
from tests.pipeline.generation.helpers import (
    fail_requests_after,
    write_custom_method,
)
from tts_async import InputError, open_run
from tts_async.commands.plan import plan_job
from tts_async.commands.show import find_trajectory
from tts_async.config.loader import load_job

QUOTABLE_REPLY = "A reply that is long enough for stored prompts to refer to it by key, number {}."


def send_quotable_replies(harness, success_count=99):
    fail_requests_after(harness, success_count, script=lambda body: QUOTABLE_REPLY.format(body["seed"]))


async def test_using_overrides_model_and_settings(harness):
    write_custom_method(
        harness,
        "return await turn.using(model='b', temperature=0).using(max_tokens=7).ask('answer')",
    )
    run = (await harness.run_job()).run
    request_settings = [
        (body["model"], body["temperature"], body["max_tokens"]) for body in harness.server.requests
    ]
    assert request_settings == [("model-a", 1, 100), ("model-b", 0, 7), ("model-b", 0, 7)]
    assert json.loads(run.calls().collect()["settings"][1]) == {"temperature": 0, "max_tokens": 7}
    plan = await plan_job(load_job(harness.job_path), None)
    assert {line.model: line.calls for line in plan.lines} == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("advance_body", "expected_pattern"),
    [
        ("return await turn.ask('answer', model='b')", r"turn.using\(model="),
        ("return await turn.using(model='c').ask('answer')", "'c' is not under"),
        ("return await turn.using(temprature=1).ask('answer')", "Did you mean temperature"),
        ("return await turn.using(top_p=2).ask('answer')", "top_p"),
    ],
)
async def test_invalid_call_options_fail_in_dry_run(harness, advance_body, expected_pattern):
    write_custom_method(harness, advance_body)
    with pytest.raises(InputError, match=expected_pattern):
        await harness.run_job()
    assert harness.server.requests == []


async def test_after_continues_chat_across_resume(harness):
    write_custom_method(harness, "return await turn.after(answer).ask('format_boxed')")
    harness.edit_job('"model-a",', '"model-a", system = "Be exact.", prompt_suffix = " /quick",')
    send_quotable_replies(harness)
    await harness.run_job(out=harness.directory / "uninterrupted")
    expected_messages = [body["messages"] for body in harness.server.requests]
    assert [message["role"] for message in expected_messages[2]] == [
        "system",
        *["user", "assistant"] * 2,
        "user",
    ]
    assert str(expected_messages[2]).count(" /quick") == 1

    send_quotable_replies(harness, 2)
    await harness.run_job()
    send_quotable_replies(harness)
    await harness.run_job()
    assert [body["messages"] for body in harness.server.requests] == expected_messages[2:]
    (harness.directory / "mine.py").unlink()
    trajectory = await find_trajectory(harness.run_directory, {}, None)
    assert [
        [message.to_dict() for message in call["messages"]] for call in trajectory.calls
    ] == expected_messages
    stored_messages = open_run(harness.directory / "uninterrupted").calls().collect()["messages"]
    assert not stored_messages.str.contains("long enough").any()


async def test_once_runs_exactly_once_per_turn(harness):
    write_custom_method(
        harness,
        "tool_result = await turn.once(tool, answer)\n"
        "        return await turn.ask('critique', answer=tool_result['words'][0])\n"
        "def tool(reply):\n"
        "    import os\n"
        "    with open(__file__ + '.log', 'a') as log: print(reply, file=log)\n"
        "    return {'words': (os.urandom(8).hex(),)}",
    )
    send_quotable_replies(harness, 1)
    await harness.run_job()
    failed_prompt = get_prompt(harness.server.requests[-1])
    send_quotable_replies(harness)
    assert (await harness.run_job()).incomplete_error is None
    assert get_prompt(harness.server.requests[0]) == failed_prompt
    assert (harness.directory / "mine.py.log").read_text().count("long enough") == 2
    assert len((harness.directory / "mine.py.log").read_text().splitlines()) == 2


@pytest.mark.slow
async def test_end_finishes_trajectory_and_keeps_output(harness):
    write_custom_method(harness, "return turn.end() if '0?' in turn.question else await turn.ask('answer')")
    harness.write_problems(2)
    harness.server.script = lambda body: "\\boxed{1}" if "0?" in get_prompt(body) else "\\boxed{2}"
    result = await harness.run_job("analyze")
    assert (result.incomplete_error, len(harness.server.requests)) == (None, 4)
    status = json.loads((harness.run_directory / "status.json").read_text())
    assert status["answers"] == {"done": 4, "planned": 4}
    assert result.run.result("curves").filter(curve="accuracy_by_state")["value"].to_list() == [0.5] * 3
    harness.edit_job("states = 3", "states = 4")
    assert ((await harness.run_job()).incomplete_error, len(harness.server.requests)) == (None, 1)


async def test_named_experiments_use_separate_prompts(harness):
    (harness.directory / "terse").mkdir()
    (harness.directory / "terse/answer.txt").write_text("Briefly: {{question}}")
    named_experiment = '[[experiments]]\nname = "terse"\nprompts = "terse"\nbenchmarks = "p"\nmodels = "a"'
    harness.write_job(experiment=f'method = "direct"\n{named_experiment}\nmethod = "direct"')
    assert set((await harness.run_job()).run.answers().collect()["variant"]) == {"", "terse"}
    assert sorted(get_prompt(body).startswith("Briefly") for body in harness.server.requests) == [False, True]
    (harness.directory / "terse/answer.txt").write_text("Shortly: {{question}}")
    with pytest.raises(InputError, match=r"prompt answer\.txt of terse"):
        await harness.run_job()


@pytest.mark.slow
async def test_larger_population_reuses_independent_samples(harness):
    (harness.directory / "mine.py").write_text(
        "from tts_async.methods.sampling import Parallel\nclass Mine(Parallel):\n    pass"
    )
    for population, request_count in [(3, 6), (5, 4), (2, 0)]:
        harness.write_job(experiment=f'method = ["parallel", "mine.py:Mine"]\npopulation = {population}')
        result = await harness.run_job("analyze")
        assert (result.incomplete_error, len(harness.server.requests)) == (None, request_count)
        assert result.run.result("experiments")["answers"].to_list() == [population] * 2
    assert len(read_answer_texts(result.run)) == 10


async def test_confidence_is_identical_after_resume(harness):
    write_custom_method(harness, "return (await turn.ask('answer')).with_score(answer.confidence)")
    harness.edit_job('"model-a",', '"model-a", logprobs = true,')
    tokens = {"content": [{"token": "x", "logprob": value} for value in (-0.12345, -1.2)]}
    reply = {"choices": [{"message": {"content": "x"}, "finish_reason": "stop", "logprobs": tokens}]}
    harness.server.script = lambda body: web.json_response(reply)
    await harness.run_job()
    harness.edit_job("states = 3", "states = 4")
    scores = (await harness.run_job()).run.answers().collect()["score"].drop_nulls()
    assert (scores.len(), scores.n_unique(), scores[0]) == (3, 1, pytest.approx(0.516, abs=0.001))


@pytest.mark.parametrize(
    ("advance_body", "expected_pattern"),
    [
        ("return await turn.ask('critique', answer=turn.columns['Weg'])", "expose_columns = .*Weg"),
        ("return await turn.ask('critique', answer=turn.columns['levle'])", "no column 'levle'.*level"),
        ("return answer.with_score(answer.confidence)", "Set logprobs = true"),
        ("return answer if answer.confidence > 0.5 else turn.end()", "Set logprobs = true"),
        ("return await turn.using(model='e').ask('answer')", "models.e needs max_tokens"),
    ],
)
async def test_dry_run_detects_invalid_columns_and_settings(harness, advance_body, expected_pattern):
    write_custom_method(harness, advance_body)
    harness.edit_job("[models]", '[models]\ne = { endpoint = "e", name = "model-b" }')
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\nexpose_columns = ["level"]')
    row = {"question": "?", "answer": "7", "level": 1, "Weg": "It makes 7."}
    (harness.directory / "problems.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=expected_pattern):
        await harness.run_job()
    assert harness.server.requests == []


async def test_plan_counts_calls_for_disagreeing_replies(harness):
    write_custom_method(
        harness,
        "retry = await turn.using(model='b', max_tokens=8).ask('critique', answer=turn.columns['level'])\n"
        "        return turn.end() if turn.final(retry) == turn.final(answer) else await turn.ask('answer')",
    )
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\nexpose_columns = ["level"]')
    (harness.directory / "problems.jsonl").write_text(
        json.dumps({"question": "?", "answer": "7", "level": 1})
    )
    plan = await plan_job(load_job(harness.job_path), None)
    assert {line.model: (line.calls, line.output_tokens) for line in plan.lines} == {
        "a": (3, 75),
        "b": (2, 4),
    }
    assert any("depend on the replies" in note for note in plan.notes)


async def test_plan_estimates_growing_chat(harness):
    write_custom_method(harness, "return await turn.after(answer).ask('format_boxed')")
    harness.edit_job("states = 3", "states = 11")
    harness.edit_job('"model-a", max_tokens = 100', '"model-a", max_tokens = 40000')
    (line,) = (await plan_job(load_job(harness.job_path), None)).lines
    assert line.input_tokens == pytest.approx(sum(range(11)) * 10_000, rel=0.01)
