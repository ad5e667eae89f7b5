import pytest

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.pipeline.grading.gold_check import check_gold_answers

SOLUTION = "Each of the rows has seven jars in it.\nSo the shelf holds all of those jars together."


async def test_unanswerable_problems_are_named():
    golds = {"integer": "7", "latex": r"$\frac{1}{2}$.", "brace": r"\frac{1}{2", "prose": SOLUTION}
    golds |= {"solution": f"{SOLUTION}\nA: 42", "unlabelled": None}
    problems = [Problem("b", name, "?", gold) for name, gold in golds.items()]
    assert "2 of 5 problems: 'prose', 'brace'." in await check_gold_answers("auto", problems)
    assert await check_gold_answers("auto", problems[:1]) is None
    assert await check_gold_answers("judge", problems) is None


async def test_file_without_answerable_problem_is_refused():
    with pytest.raises(InputError, match="1 of 1 problems: 'p'"):
        await check_gold_answers("choice", [Problem("b", "p", "What is 6 * 7?", "42")])


async def test_run_refuses_unanswerable_file_before_any_request(harness):
    harness.write_problems(2, gold=SOLUTION)
    with pytest.raises(InputError, match="2 of 2 problems"):
        await harness.run_job()
    assert harness.server.requests == []
    assert not harness.run_directory.exists()
