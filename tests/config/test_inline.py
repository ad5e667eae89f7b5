"""Code, prompts and problems that a job contains."""

import functools
import os.path
import re
import threading

import pytest

import tts_async
from tts_async import InputError, Method
from tts_async.config.loader import build_job
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs

BOX = re.compile(r"\d+")
LIMITS = {"digits": (1, 2.5, float("inf")), "names": {"b", "a"}}


@functools.cache
def find_number(text):
    return BOX.findall(os.path.normcase(text))[-1]


def grade_parity(final, problem):
    return int(find_number(final)) % 2 == LIMITS["digits"][0]


def choose_last(draw):
    return draw.models[-1]


def define_method(prompt):
    class Base(Method):
        async def start(self, turn):
            return await turn.ask(prompt)

    class Inline(Base):
        pass

    return Inline


def build_mapping(harness, method="direct", **changes):
    return {
        "seeds": 1,
        "prompts": {"first": "One: {{question}}", "second": "Two: {{question}}"},
        "endpoints": {"e": {"urls": [harness.server.url]}},
        "models": {"a": {"endpoint": "e", "name": "model-a", "max_tokens": 100}},
        "benchmarks": {"p": {"problems": [{"question": "Q?", "answer": 2}], "grader": grade_parity}},
        "experiments": [{"benchmarks": "p", "models": "a", "method": method, "states": 1}],
        "analysis": {"group_by": "final_answer"},
    } | changes


async def test_inline_job_runs_resumes_and_detects_changed_variable(harness):
    async def run_method(prompt, until):
        job = build_job(build_mapping(harness, define_method(prompt)))
        return (await run_job(read_inputs(job), harness.run_directory, until)).run

    harness.server.script = lambda body: r"\boxed{7}"
    run = await run_method("first", "grade")
    assert run.answers().select("method", "correct").collect().rows() == [("Inline", True)]
    await run_method("first", "generate")
    assert [body["messages"][0]["content"] for body in harness.server.requests] == ["One: Q?"]
    with pytest.raises(InputError, match="Inline"):
        await run_method("second", "generate")


def test_policy_may_be_function(harness):
    job = build_job(build_mapping(harness, mixes={"m": {"models": ["a"], "policy": choose_last}}))
    assert job.mixes["m"].policy.endswith(".py:choose_last")


def define_grader(value):
    def grade(final, problem):
        return final == value

    return grade


@pytest.mark.parametrize(
    ("benchmark", "message"),
    [
        ({"grader": lambda final, problem: True}, "grader: .*not a lambda"),
        ({"grader": define_grader(threading.Lock())}, "grader: .*value, whose lock cannot be saved"),
        ({"grader": define_grader("sk-or-v1-0123456789abcdef")}, "grader: .*credential"),
        ({"problems": []}, "problems: Give a list"),
        ({"problems": [{"question": object()}]}, "problems: Each value"),
        ({"path": "p.csv"}, "problems: Give only one"),
    ],
)
def test_invalid_inline_value_names_key(harness, benchmark, message):
    with pytest.raises(InputError, match=rf"^job: benchmarks\.p\.{message}"):
        build_job(build_mapping(harness, benchmarks={"p": {"problems": ["Q?"]} | benchmark}))


def test_prompt_name_cannot_be_path(harness):
    with pytest.raises(InputError, match=r"prompts: '\.\./x' must be a name"):
        build_job(build_mapping(harness, prompts={"../x": "{{question}}"}))


async def test_unanalysed_run_displays_next_step(harness):
    await harness.run_job()
    assert "tts-async" in tts_async.open_run(harness.run_directory)._repr_html_()
