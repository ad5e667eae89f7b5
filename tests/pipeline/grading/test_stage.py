import asyncio
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipeline.grading.stored_runs import make_job, run_grade_stage, store_replies
from tests.runs import open_test_session
from tts_async.pipeline.grading import process_pool
from tts_async.pipeline.grading.final_answer_extractor import MAX_STORED_LENGTH
from tts_async.pipeline.grading.stage import GradeStage

CUSTOM_GRADER = """
import os, time
from pathlib import Path

def grade(final, problem):
    with Path(__file__).with_name("graded.txt").open("a") as log:
        print(final, file=log)
    print("Printed output is discarded.", flush=True)
    if not Path(__file__).with_name("fixed").exists():
        if final == "spin":
            sum(range(10**12))
        if final == "sleep":
            time.sleep(1000)
        if final == "allocate":
            bytearray(8 << 30)
        if final == "exit":
            os._exit(7)
        if final == "raise":
            1 / 0
        if final == "text":
            return "yes"
    return final == problem.gold
"""


@pytest.fixture
def custom_job(tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM_GRADER)
    return make_job(grader=f"{tmp_path}/custom.py:grade")


def make_boxed_replies(*finals):
    return [rf"\boxed{{{final}}}" for final in finals]


def read_graded_finals(tmp_path):
    """Return the final answers that the custom grader was called with."""
    return sorted((tmp_path / "graded.txt").read_text().split())


@pytest.mark.slow
async def test_grade_has_final_answer_canonical_form_and_outcome(tmp_path):
    replies = [
        r"<think>\boxed{1}</think>\boxed{0.5}",
        "The answer is 1/2.",
        r"\boxed{\frac{1}{3}}",
        {"text": "so far 1 / 2 = 0.5", "finish_reason": "length"},
        {"text": None, "finish_reason": "length"},
        {"text": r"\boxed{\frac12}", "given_correct": False},
    ]
    store_replies(tmp_path, replies)
    assert (await run_grade_stage(tmp_path)).select("final", "canonical", "outcome", "correct").rows() == [
        ("0.5", "1/2", "correct", True),
        ("1/2", "1/2", "correct", True),
        (r"\frac{1}{3}", "1/3", "wrong", False),
        (None, None, "wrong", False),
        (None, None, "wrong", False),
        (r"\frac12", "1/2", "wrong", False),
    ]


@pytest.mark.slow
async def test_new_worker_can_simplify_under_sympy_guard(tmp_path):
    store_replies(tmp_path, make_boxed_replies("x^2 + 2x + 1"), gold="(x+1)^2")
    assert (await run_grade_stage(tmp_path))["outcome"].to_list() == ["correct"]


@pytest.mark.slow
async def test_answers_are_graded_once_gold_is_added(tmp_path):
    store_replies(tmp_path, [*make_boxed_replies(r"7.41\%", "0.0741"), "No idea."], gold=None)
    assert (await run_grade_stage(tmp_path)).select("canonical", "outcome", "correct").rows() == [
        ("741/10000", "no_gold", None),
        ("741/10000", "no_gold", None),
        (None, "no_gold", None),
    ]
    store_replies(tmp_path, make_boxed_replies("7"), gold=r"7.41\%")
    assert (await run_grade_stage(tmp_path))["correct"].to_list() == [True, True, False, False]


@pytest.mark.slow
async def test_distinct_answer_is_graded_once_across_runs(tmp_path, custom_job, monkeypatch):
    store_replies(tmp_path, make_boxed_replies("a", "b") * 1500, gold="a", job=custom_job)
    assert (await run_grade_stage(tmp_path))["correct"].to_list() == [True, False] * 1500
    store_replies(tmp_path, make_boxed_replies("a", "c"), gold="a", job=custom_job)
    await run_grade_stage(tmp_path)
    assert read_graded_finals(tmp_path) == ["a", "b", "c"]

    monkeypatch.setattr(process_pool, "run_module", None)  # Starting a worker would now fail.
    store_replies(tmp_path, make_boxed_replies("c"), gold="a", job=custom_job)
    before = await run_grade_stage(tmp_path)
    assert before["correct"].to_list()[-3:] == [True, False, False]
    monkeypatch.setattr("tts_async.pipeline.grading.answers.StoredAnswers.iter_batches", None)
    assert (await run_grade_stage(tmp_path)).equals(before)


async def test_edited_grader_regrades_without_requests(tmp_path, custom_job):
    run = store_replies(tmp_path, make_boxed_replies("a", "b"), gold="a", job=custom_job)
    assert (await run_grade_stage(tmp_path))["correct"].to_list() == [True, False]
    (tmp_path / "custom.py").write_text(CUSTOM_GRADER.replace("== problem.gold", "!= problem.gold"))
    assert (await run_grade_stage(tmp_path))["correct"].to_list() == [False, True]
    assert run.calls().collect().is_empty()


@pytest.mark.slow
async def test_grader_failures_are_isolated_and_retried(tmp_path, custom_job, monkeypatch):
    monkeypatch.setattr(process_pool, "CPU_SECONDS", 0.2)
    monkeypatch.setattr(process_pool, "WALL_SECONDS", 1.5)
    run = store_replies(
        tmp_path,
        make_boxed_replies("spin", "a", "sleep", "allocate", "exit", "b", "raise", "text"),
        gold="a",
        job=custom_job,
    )
    answers = await run_grade_stage(tmp_path)
    outcomes = ["timeout", "correct", "timeout", "error", "error", "wrong", "error", "error"]
    assert answers["outcome"].to_list() == outcomes
    assert answers["correct"].null_count() == 6
    causes = " ".join(run.open_table("verdicts").scan().collect()["detail"].drop_nulls())
    assert "custom.py, line 19: ZeroDivisionError" in causes and "MemoryError" in causes

    (tmp_path / "fixed").touch()
    assert (await run_grade_stage(tmp_path))["correct"].to_list() == [False, True, *[False] * 6]
    assert read_graded_finals(tmp_path).count("a") == 1


@pytest.mark.slow
async def test_huge_power_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(process_pool, "CPU_SECONDS", 0.3)
    store_replies(tmp_path, make_boxed_replies("9^{9^{9^{9}}}", "3", "7" * 50_000), gold="3")
    answers = await run_grade_stage(tmp_path)
    assert answers["outcome"].to_list() == ["timeout", "correct", "wrong"]
    assert answers["canonical"][0] == "9^{9^{9^{9}}}"
    assert len(answers["final"][2]) <= MAX_STORED_LENGTH


async def test_interrupt_leaves_answers_pending(tmp_path, custom_job):
    run = store_replies(tmp_path, make_boxed_replies("spin"), gold="a", job=custom_job)
    async with open_test_session(tmp_path) as session:
        grading = asyncio.create_task(GradeStage().run(session))
        while not (tmp_path / "graded.txt").exists():
            await asyncio.sleep(0.02)
        session.interrupt()
        await grading
    assert run.open_table("grades").read().select("outcome", "correct").rows() == [("pending", None)]
    (tmp_path / "fixed").touch()
    assert (await run_grade_stage(tmp_path))["outcome"].to_list() == ["wrong"]


@pytest.mark.slow
async def test_grader_subclass_controls_extraction_and_grouping(tmp_path):
    (tmp_path / "custom.py").write_text("""
from tts_async.graders.grader import Grader

class Even(Grader):
    def extract(self, text, finish_reason):
        return text.split("PICK ")[1]
    def canonical(self, final):
        return str(int(final))
    def can_grade(self, problem):
        return True
    def is_correct(self, final, problem):
        return int(final) % 2 == 0
""")
    replies = ["<think>PICK 1</think>PICK 02", "PICK 3", "Nothing"]
    store_replies(tmp_path, replies, gold=None, job=make_job(grader=f"{tmp_path}/custom.py:Even"))
    rows = (await run_grade_stage(tmp_path)).select("final", "canonical", "outcome").rows()
    assert rows == [("02", "2", "correct"), ("3", "3", "wrong"), (None, None, "error")]


@pytest.mark.slow
def test_workers_exit_when_parent_is_killed(tmp_path):
    # The worker holds this pipe open, so end-of-file shows that the worker has exited.
    os.mkfifo(tmp_path / "pipe")
    code = f"""
import os, time
def grade(final, problem):
    os.write(os.open("{tmp_path}/pipe", os.O_WRONLY), b"x")
    time.sleep(25)
"""
    (tmp_path / "custom.py").write_text(code)
    store_replies(tmp_path, make_boxed_replies("a"), job=make_job(grader=f"{tmp_path}/custom.py:grade"))
    script = (
        "import asyncio, pathlib; from tests.pipeline.grading.stored_runs import run_grade_stage\n"
        f"asyncio.run(run_grade_stage(pathlib.{tmp_path!r}))"
    )
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) as parent:
        assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 1) == b"x"
        parent.kill()
    assert select.select([pipe], [], [], 10)[0] and os.read(pipe, 1) == b""
    os.close(pipe)
