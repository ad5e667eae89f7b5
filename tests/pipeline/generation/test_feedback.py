import json
import sys

import pytest

from tests.harness import get_prompt, make_error_response
from tts_async import InputError, open_run
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.session.inputs import read_inputs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def write_row(harness, row):
    (harness.directory / "problems.jsonl").write_text(json.dumps(row))


@pytest.mark.slow
async def test_self_debug_sees_public_tests_and_is_graded_by_hidden_ones(harness):
    tests = {"public_tests": ["assert double(1) == 2"], "tests": ["assert double(4711) == 9422"]}
    write_row(harness, {"question": "Write double.", **tests})
    harness.write_job(experiment='method = "self_debug"\nstates = 4')
    harness.server.script = lambda body: (
        f"```python\ndef double(x): return {2 if 'double(1) returned 3' in get_prompt(body) else 3}\n```"
    )
    await harness.run_job("grade")
    run = open_run(harness.run_directory)
    assert run.answers().sort("step").select("final", "correct").collect().rows() == [
        ("def double(x): return 3", False),
        ("def double(x): return 2", False),
    ]
    assert len(harness.server.requests) == 2 and "4711" not in json.dumps(harness.server.requests)
    assert run.manifest.job.experiments[0].uses_feedback


async def test_resume_does_not_run_code_again(harness):
    (harness.directory / "method.py").write_text("""
from tts_async import Method
class Runs(Method):
    async def start(self, turn):
        execution = await turn.run_code("import os; print(input(), os.urandom(8).hex())", stdin="got")
        return await turn.ask("critique", answer=execution.stdout)
""")
    harness.write_job(experiment='method = "method.py:Runs"\nstates = 1')
    harness.server.script = lambda body: (
        make_error_response(400, "no") if "got " in get_prompt(body) else None
    )
    await harness.run_job()
    first_prompt = get_prompt(harness.server.requests[0])
    harness.server.script = lambda body: None
    await harness.run_job()
    assert "got " in first_prompt and list(map(get_prompt, harness.server.requests)) == [first_prompt]


@pytest.mark.slow
async def test_policy_and_method_see_the_exposed_graders_scores(harness):
    (harness.directory / "task.py").write_text("""
from tts_async import run_code
def score(final, problem):
    return float(run_code(final).stdout)
def policy(draw):
    return [0, 1] if draw.parents and draw.parents[0].score == 2.5 else [1, 0]
""")
    write_row(harness, {"question": "Print a large number."})
    settings = {"models": '["mix"]', "mix": 'policy = "task.py:policy"'}
    harness.write_job(experiment='method = "self_debug"\nstates = 3', **settings)
    harness.edit_job("[[experiments]]", 'grader = "task.py:score"\nexpose_grader = true\n[[experiments]]')
    harness.server.script = lambda body: f"```python\nprint({2.5 if body['model'] == 'model-a' else 7})\n```"
    await harness.run_job("grade")
    answers = open_run(harness.run_directory).answers().sort("step").collect()
    assert answers.select("drawn", "grade_score").rows() == [("a", 2.5), ("b", 7), ("a", 2.5)]
    assert "Score: 7" in get_prompt(harness.server.requests[-1])


async def test_feedback_is_refused_without_public_tests_or_an_exposed_grader(harness):
    harness.write_job(experiment='method = "self_debug"\nstates = 2')
    with pytest.raises(InputError, match="expose_grader = true"):
        await harness.run_job()
    harness.edit_job("[[experiments]]", "expose_grader = true\n[[experiments]]")
    with pytest.raises(InputError, match="would reveal the gold answer"):
        await harness.run_job()
    assert not harness.server.requests


async def test_resume_refuses_other_public_tests_or_limits(harness):
    row = {"question": "Write f.", "public_tests": "assert f() == 1", "tests": "assert f() == 2"}
    write_row(harness, row)
    harness.write_job(experiment='method = "self_debug"\nstates = 2')
    harness.server.script = lambda body: "```python\ndef f(): return 3\n```"
    await harness.run_job()
    write_row(harness, row | {"tests": "assert f() == 3"})
    await harness.run_job()
    write_row(harness, row | {"public_tests": "assert f() == 3"})
    harness.edit_job("[[experiments]]", "limits = { cpu_seconds = 1 }\n[[experiments]]")
    with pytest.raises(InputError, match=r"cpu_seconds was 10, is now 1\n.*the public tests changed"):
        await harness.run_job()


async def test_resume_refuses_a_changed_exposed_grader(harness):
    (grader := harness.directory / "task.py").write_text("def score(final, problem): return 1.0")
    write_row(harness, {"question": "Name a number."})
    harness.write_job(experiment='method = "self_debug"\nstates = 2')
    harness.edit_job("[[experiments]]", 'grader = "task.py:score"\nexpose_grader = true\n[[experiments]]')
    assert not any(read_inputs(load_job(harness.job_path)).notes.values())
    await harness.run_job()
    grader.write_text("def score(final, problem): return 2.0")
    with pytest.raises(InputError, match=r"the code of the exposed grader of \w+ has changed"):
        await harness.run_job()


async def test_plan_detects_the_code_grader(harness):
    write_row(harness, {"question": "Write f.", "tests": "assert f() == 2"})
    harness.write_job(experiment='method = "self_debug"\nstates = 2')
    assert "grader: code" in "".join((await plan_job(load_job(harness.job_path), None)).preview)
