"""Jobs with a custom method or mixing policy."""

from pathlib import Path

import polars as pl
import pytest

import tts_async
from tests.harness import get_prompt, read_answer_texts
from tests.pipeline.generation.helpers import (
    fail_requests_after,
    write_custom_method,
)
from tts_async import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
async def test_debate_example_runs_inside_running_event_loop(tmp_path):
    run = tts_async.run(EXAMPLES / "debate.toml", tmp_path, quiet=True)
    answers = run.answers().collect()
    assert answers.height == 4 * 2 * 3 * 6 * 3
    assert answers.filter(step=2)["parents"].to_list() == [[0, 1, 2]] * 72
    assert {"hit_by_4", "accuracy"} <= set(run.metrics().filter(method="Debate", model="mix")["metric"])
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("advance_body", "expected_message"),
    [
        ("return await turn.ask('critiqeu')", "no prompt 'critiqeu'"),
        ("return await turn.ask('critique')", "{{answer}}"),
        ("return answr", "mine.py, line 8: NameError"),
        ("return answer.text", "must return a Reply"),
        ("return (", "SyntaxError"),
    ],
)
async def test_method_error_is_reported_before_any_request(harness, advance_body, expected_message):
    write_custom_method(harness, advance_body)
    with pytest.raises(InputError) as raised:
        await harness.run_job()
    assert expected_message in str(raised.value)
    assert harness.server.requests == []


async def test_crashing_method_fails_trajectory_and_can_be_fixed(harness):
    write_custom_method(harness, "return answer.with_score(float(answer.text))")
    failures = (await harness.run_job()).run.failures()
    assert failures["cause"].to_list() == ["method_error"]
    assert "mine.py, line 8: ValueError" in failures["message"][0]

    write_custom_method(harness, "return await turn.ask('critique', answer=answer)")
    fixed = await harness.run_job()
    assert (fixed.incomplete_error, len(harness.server.requests)) == (None, 2)
    assert fixed.run.failures().is_empty()
    write_custom_method(
        harness, "return await turn.ask('critique', answer=answer)  # A comment changes nothing."
    )
    assert (await harness.run_job()).incomplete_error is None
    write_custom_method(harness, "return await turn.ask('answer')")
    with pytest.raises(InputError, match="code of the method Mine has changed"):
        await harness.run_job()


async def test_gathered_calls_keep_their_order(harness):
    write_custom_method(
        harness, "return (await asyncio.gather(turn.ask('answer'), turn.ask('critique', answer=answer)))[1]"
    )
    calls = (await harness.run_job()).run.calls().filter(step=2).sort("call").collect()
    assert calls["role"].to_list() == ["answer", "critique"]


async def test_custom_policy_reads_role_and_ancestors(harness):
    (harness.directory / "mine.py").write_text(
        "def alternate(draw):\n"
        "    after_a = draw.parents and draw.parents[0].drawn == 'a'\n"
        "    return [0, 1] if after_a and draw.role == 'revise' else [1, 0]"
    )
    harness.write_job(models='["mix"]', mix='policy = "mine.py:alternate"')
    answers = (await harness.run_job()).run.answers().sort("step").collect()
    assert answers["drawn"].to_list() == ["a", "b", "a"]


BRANCHING_BODY = """async def branch(name):
            first = await turn.ask('critique', answer=name)
            return await turn.ask('revise', answer=name, critique=first)
        left, right = await asyncio.gather(branch('LEFT'), branch('RIGHT'))
        return await turn.ask('aggregate', candidates=f'{left} {right}')"""


async def test_concurrent_branches_resume_with_their_replies(harness):
    write_custom_method(harness, BRANCHING_BODY)
    harness.write_job(models='["mix"]')
    uninterrupted = await harness.run_job(out=harness.directory / "uninterrupted")
    fail_requests_after(harness, 5)
    await harness.run_job()
    harness.server.script = lambda body: None
    assert read_answer_texts((await harness.run_job()).run) == read_answer_texts(uninterrupted.run)
    assert len(harness.server.requests) == 11 - 5


async def test_changed_prompt_invalidates_stored_reply(harness):
    harness.server.script = get_prompt
    write_custom_method(
        harness, "return answer.with_score(float((await turn.ask('critique', answer='OLD')).text))"
    )
    await harness.run_job()
    write_custom_method(harness, "return await turn.ask('critique', answer='NEW')")
    later_answers = (await harness.run_job()).run.answers().filter(pl.col("step") > 1).collect()
    assert later_answers["text"].str.contains("NEW").to_list() == [True, True]


@pytest.mark.parametrize("reply", ["Reply(7)", "Reply(answer)", "Reply('x', score='high')"])
async def test_invalid_reply_fails_only_its_trajectory(harness, reply):
    condition = "turn.step == 3 and 'Question' in turn.question"  # False in the dry run.
    write_custom_method(harness, f"from tts_async import Reply; return {reply} if {condition} else answer")
    run = (await harness.run_job()).run
    assert (run.answers().collect().height, run.failures()["cause"].to_list()) == (2, ["method_error"])


async def test_only_changes_to_used_code_are_refused(harness):
    code = "\nROLE = '{}'\ndef role(): return ROLE\ndef unused(): return {}"
    advance_body = "return await turn.ask(role(), answer=answer)"
    for unused in (1, 2):
        write_custom_method(harness, advance_body + code.format("critique", unused))
        assert (await harness.run_job()).incomplete_error is None
    write_custom_method(harness, advance_body + code.format("answer", 2))
    with pytest.raises(InputError, match="code of the method Mine has changed"):
        await harness.run_job()


async def test_policy_may_be_any_callable(harness):
    code = "from functools import partial\nfixed = partial(lambda weights, draw: weights, [0, 1])"
    (harness.directory / "mine.py").write_text(code)
    harness.write_job(models='["mix"]', mix='policy = "mine.py:fixed"')
    assert set((await harness.run_job()).run.answers().collect()["drawn"]) == {"b"}


async def test_fallback_after_failed_call_is_not_stored(harness):
    write_custom_method(
        harness,
        "result, = await asyncio.gather(turn.ask('critique', answer=answer), return_exceptions=True)\n"
        "        return answer if isinstance(result, Exception) else result",
    )
    fail_requests_after(harness, 1)
    result = await harness.run_job()
    assert (result.run.answers().collect().height, result.incomplete_error.exit_code) == (1, 3)
    harness.server.script = lambda body: None
    assert (await harness.run_job()).run.answers().collect()["text"].n_unique() == 3


async def test_change_to_imported_helper_is_refused(harness, monkeypatch):
    monkeypatch.syspath_prepend(harness.directory)
    write_custom_method(
        harness,
        "from custom_roles import role as get_role\n        return await turn.ask(get_role(), answer=answer)",
    )
    for unused in (1, 2):
        (harness.directory / "custom_roles.py").write_text(
            f"def role(): return 'critique'\nUNUSED = {unused}"
        )
        assert (await harness.run_job()).incomplete_error is None
    (harness.directory / "custom_roles.py").write_text("def role(): return 'answer'")
    with pytest.raises(InputError, match="code of the method Mine has changed"):
        await harness.run_job()
