"""Stored and imported responses that are not answers."""

import polars as pl
import pytest
from aiohttp import web

from tests.models.test_tool_calls import TOOL_CALLS
from tests.pipeline.grading.stored_runs import run_grade_stage, store_replies
from tts_async import messages
from tts_async.models.providers import base
from tts_async.pipeline.grading import answers, rule_grading


@pytest.mark.slow
async def test_stored_non_answer_is_regraded_as_error(tmp_path, monkeypatch):
    replies = [
        {"text": "", "finish_reason": "tool_calls"},
        {"text": "Checking \\boxed{3}", "finish_reason": "function_call", "given_correct": False},
        {"text": "", "finish_reason": "content_filter"},
        {"text": "", "finish_reason": "length"},
    ]
    store_replies(tmp_path, replies)
    with monkeypatch.context() as patch:
        patch.setattr(rule_grading, "is_non_answer", lambda reason: False)
        patch.setattr(answers, "_NON_ANSWER", pl.lit(0, pl.Int64).alias("non_answer"))
        assert (await run_grade_stage(tmp_path))["correct"].to_list() == [False] * 4
    assert (await run_grade_stage(tmp_path))["outcome"].to_list() == ["error", "error", "error", "wrong"]


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [False, True], ids=["failed", "stored by an older release"])
@pytest.mark.parametrize(
    ("setting", "tool_call_text", "reply_text"),
    [
        ('grader = "judge"\njudge = "b"', "VERDICT: INCORRECT", "VERDICT: CORRECT"),
        ('extractor = "b"', "<answer>NONE</answer>", "<quote>a half</quote> <answer>1/2</answer>"),
    ],
    ids=["judge", "extractor"],
)
async def test_tool_call_from_judge_or_extractor_is_retried(
    harness, monkeypatch, setting, tool_call_text, reply_text, is_stored
):
    harness.write_problems(1, gold="0.5")
    harness.write_job(experiment='method = "direct"')
    harness.edit_job('path = "problems.jsonl"', f'path = "problems.jsonl"\n{setting}')
    harness.server.script = lambda body: "It comes to a half, I think"
    await harness.run_job()

    choice = {"message": {"content": tool_call_text, **TOOL_CALLS}, "finish_reason": "tool_calls"}
    harness.server.script = lambda body: web.json_response({"choices": [choice]})
    with monkeypatch.context() as patch:
        if is_stored:
            patch.setattr(base.Dialect, "_check_tool_call", lambda *_: None)
        run = (await harness.run_job("grade")).run
    assert run.answers().collect()["correct"].to_list() == [None]

    harness.server.script = lambda body: reply_text
    run = (await harness.run_job("grade")).run
    assert (len(harness.server.requests), run.answers().collect()["correct"].to_list()) == (1, [True])


async def test_stored_repetition_counts_as_truncated(harness, monkeypatch):
    choice = {"message": {"content": "58"}, "finish_reason": "repetition"}
    harness.write_problems(1, gold="58")
    harness.write_job(experiment='method = "direct"')
    harness.server.script = lambda body: web.json_response({"choices": [choice]})
    expected = (await harness.run_job("analyze", out=harness.directory / "expected")).run
    with monkeypatch.context() as patch:
        patch.delitem(messages._FINISH_REASON_SYNONYMS, "repetition")
        await harness.run_job()
    actual = (await harness.run_job("analyze")).run
    assert actual.answers().select("finish_reason", "correct").collect().rows() == [("repetition", False)]
    assert actual.result("usage")["truncated"].to_list() == [1]
    assert actual.result("experiments").equals(expected.result("experiments"))
