"""Graders that return numbers and `Score` objects."""

from itertools import cycle

import polars as pl
import pytest

from tests.pipeline.grading.stored_runs import make_job, run_grade_stage, store_replies

GRADER = """
from tts_async import Score

def grade(final, problem):
    match final.split():
        case ["crash"]:
            return Score(None, feedback="crashed")
        case ["invalid"]:
            return Score(None, passed=False)
        case ["verbose"]:
            return Score(1, feedback="\\ud800" + "x" * 5000)
        case ["valid", value]:
            return Score(float(value), passed=True, feedback="valid")
        case ["yes" | "no"]:
            return final == "yes"
    return float(final)
"""
GRADE_COLUMNS = ("outcome", "correct", "grade_score", "feedback")
NO_ANSWER = "I give up."


@pytest.fixture
def grade_replies(tmp_path):
    """A function that appends replies to a run, grades it, and returns the grades of all its replies."""
    (tmp_path / "custom.py").write_text(GRADER)

    async def grade_replies(*replies):
        store_replies(tmp_path, replies, job=make_job(grader=f"{tmp_path}/custom.py:grade"))
        return (await run_grade_stage(tmp_path)).select(GRADE_COLUMNS).rows()

    return grade_replies


def box_answer(final):
    return rf"\boxed{{{final}}}"


async def test_scores_are_stored(grade_replies):
    finals = ("yes", "no", "-2.5", "0", "1", "valid 7", "invalid", "crash", "nan", "inf")
    assert await grade_replies(*map(box_answer, finals)) == [
        ("correct", True, 1.0, None),
        ("wrong", False, 0.0, None),
        ("scored", None, -2.5, None),
        ("scored", None, 0.0, None),
        ("scored", None, 1.0, None),
        ("correct", True, 7.0, "valid"),
        ("wrong", False, None, None),
        ("scored", None, None, "crashed"),
        ("error", None, None, None),
        ("error", None, None, None),
    ]


async def test_feedback_is_truncated(grade_replies):
    assert await grade_replies(box_answer("verbose")) == [("scored", None, 1.0, "?" + "x" * 1999)]


async def test_scores_are_reused(grade_replies, monkeypatch, tmp_path):
    grades = await grade_replies(box_answer("-2.5"), box_answer("crash"), NO_ANSWER)
    monkeypatch.setattr("tts_async.pipeline.grading.answers.StoredAnswers.iter_batches", None)
    assert (await run_grade_stage(tmp_path)).select(GRADE_COLUMNS).rows() == grades


@pytest.mark.slow
async def test_missing_final_answer_is_graded_on_the_graders_scale(grade_replies):
    imported = {"text": NO_ANSWER, "given_correct": False}
    incorrect = ("wrong", False, 0.0, None)
    assert (await grade_replies(NO_ANSWER, imported, box_answer("yes")))[:2] == [incorrect, incorrect]
    assert (await grade_replies(box_answer("valid -3")))[:2] == [("wrong", False, None, None), incorrect]
    assert (await grade_replies(box_answer("-3")))[:2] == [("scored", None, None, None), incorrect]


async def test_built_in_grader_scores_zero_or_one(tmp_path):
    store_replies(tmp_path, [box_answer("0.5"), box_answer("3"), NO_ANSWER])
    assert (await run_grade_stage(tmp_path))["grade_score"].to_list() == [1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("failed_reply", [NO_ANSWER, box_answer("invalid")], ids=["no answer", "invalid"])
async def test_score_only_run_has_unknown_accuracy(harness, failed_reply):
    (harness.directory / "custom.py").write_text(GRADER)
    replies = cycle([box_answer("-1"), box_answer("2.5"), failed_reply])
    harness.server.script = lambda body: next(replies)
    harness.write_problems(6)
    harness.write_job(experiment='method = "self_refine"\nstates = 4', concurrency=1)
    harness.edit_job('path = "problems.jsonl"', 'path = "problems.jsonl"\ngrader = "custom.py:grade"')

    result = await harness.run_job("report")

    assert result.incomplete_error is None
    assert set(result.run.answers().collect()["grade_score"]) == {-1, 2.5, None}
    assert result.run.result("experiments").select("grader_errors", "pending").rows() == [(0, 0)]
    metrics = result.run.metrics().filter(pl.col("metric").is_in(["accuracy", "coverage"]))
    assert metrics["value"].drop_nulls().to_list() == []


async def test_function_grader_scores_benchmark_without_gold_answers(tmp_path):
    (tmp_path / "custom.py").write_text(GRADER)
    job = make_job(grader=f"{tmp_path}/custom.py:grade")
    store_replies(tmp_path, [r"\boxed{2.5}"], gold=None, job=job)
    assert (await run_grade_stage(tmp_path)).select("outcome", "grade_score").rows() == [("scored", 2.5)]
