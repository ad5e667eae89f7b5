import json
import shutil

import pytest

from tests.harness import PRICE_SETTING
from tts_async import InputError, open_run
from tts_async.pipeline.analysis.stage import AnalysisStage
from tts_async.pipeline.generation.stage import GenerateStage
from tts_async.pipeline.grading.stage import GradeStage
from tts_async.pipeline.runner import run_offline, run_stages

GRADER = "from limits import LIMIT\ndef grade(final, problem):\n    return int(final) {} LIMIT\n"
METHOD = """
from pathlib import Path
from tts_async import Method

Path(__file__).with_name("executed").touch()

class Custom(Method):
    '''{docstring}'''
    sizes = {{"population": 2}}

    async def start(self, turn):
        return (await turn.ask("answer")).with_score(turn.slot)

    async def advance(self, turn, previous):
        raise NotImplementedError

    def output(self, state):
        return [{selector}(state, key=lambda candidate: candidate.score)]
"""


def read_accuracy(run):
    return run.metrics().filter(metric="accuracy")["value"].item()


@pytest.fixture
def grader_harness(harness, monkeypatch):
    """Return a harness whose model answers 5, and whose grader accepts answers below an imported limit."""
    (harness.directory / "custom.py").write_text(GRADER.format("<"))
    (harness.directory / "limits.py").write_text("LIMIT = 9")
    monkeypatch.syspath_prepend(harness.directory)
    monkeypatch.setenv("PYTHONPATH", str(harness.directory), prepend=":")
    harness.edit_job("[benchmarks.p]", '[benchmarks.p]\ngrader = "custom.py:grade"')
    harness.server.script = lambda body: "\\boxed{5}"
    return harness


def write_method_job(harness, docstring="Best of two.", selector="max"):
    (harness.directory / "custom.py").write_text(METHOD.format(docstring=docstring, selector=selector))
    harness.write_job(experiment='method = "custom.py:Custom"', concurrency=1)
    harness.server.script = lambda body: f"\\boxed{{{len(harness.server.requests) - 1}}}"


@pytest.mark.slow
async def test_stage_runs_only_when_stale(harness, monkeypatch):
    await harness.run_job("analyze")
    with monkeypatch.context() as patch:
        for stage in (GenerateStage, GradeStage, AnalysisStage):
            patch.delattr(stage, "run")
        assert (await harness.run_job("analyze")).incomplete_error is None
    (harness.run_directory / "analysis/curves.parquet").unlink()
    monkeypatch.delattr(GradeStage, "run")
    assert (await harness.run_job("analyze")).run.result("curves").height


@pytest.mark.slow
async def test_grader_edit_triggers_regrade(grader_harness):
    harness = grader_harness
    assert read_accuracy((await harness.run_job("analyze")).run) == 1
    (harness.directory / "limits.py").write_text("LIMIT = 1  # Stricter.")
    assert read_accuracy((await run_stages(harness.run_directory, "analyze")).run) == 0
    (harness.directory / "custom.py").write_text(GRADER.format(">"))
    assert read_accuracy((await run_stages(harness.run_directory, "analyze")).run) == 1


@pytest.mark.slow
async def test_new_judge_triggers_regrade(harness):
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "judge"\njudge = "a"')
    verdicts = {"model-a": "VERDICT: CORRECT", "model-b": "VERDICT: INCORRECT"}
    harness.server.script = lambda body: verdicts[body["model"]] if "VERDICT" in str(body) else "\\boxed{7}"
    assert read_accuracy((await harness.run_job("analyze")).run) == 1
    harness.edit_job('judge = "a"', 'judge = "b"')
    assert read_accuracy((await run_stages(harness.run_directory, "analyze")).run) == 0


@pytest.mark.slow
async def test_outdated_metrics_are_rejected(harness):
    await harness.run_job("analyze")
    harness.write_problems(1, gold="2")
    await run_stages(harness.run_directory, "grade")
    with pytest.raises(InputError, match="changed since its analysis"):
        open_run(harness.run_directory).metrics()


@pytest.mark.slow
async def test_docstring_or_output_edit_needs_no_calls(harness):
    write_method_job(harness)
    assert read_accuracy((await harness.run_job("analyze")).run) == 1
    write_method_job(harness, "Worst of two.", "min")
    assert read_accuracy((await harness.run_job("analyze")).run) == 0
    assert harness.server.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("file_exists", [True, False])
async def test_untrusted_method_is_not_executed(harness, file_exists):
    write_method_job(harness)
    await harness.run_job("grade")
    copied_directory = shutil.copytree(harness.run_directory, harness.directory / "copied_directory")
    (harness.directory / "executed").unlink()
    write_method_job(harness, "Edited, so that no cached module is used.", "min")
    if not file_exists:
        (harness.directory / "custom.py").unlink()
    for result in (
        await run_stages(copied_directory, "analyze"),
        await run_offline(copied_directory, "analyze"),
    ):
        assert (result.incomplete_error, read_accuracy(result.run)) == (None, 1)
    assert not (harness.directory / "executed").exists()


async def test_untrusted_grader_runs_only_under_grade(grader_harness):
    harness = grader_harness
    await harness.run_job()
    copied_directory = shutil.copytree(harness.run_directory, harness.directory / "copied_directory")
    assert "`tts-async grade` runs it" in str(
        (await run_stages(copied_directory, "analyze")).incomplete_error
    )
    assert open_run(copied_directory).answers().collect()["correct"].null_count() == 3
    assert (await run_stages(copied_directory, "grade")).run.answers().collect()["correct"].all()


async def test_failing_grader_leaves_run_incomplete(grader_harness):
    grader_harness.server.script = lambda body: "\\boxed{five}"
    error = (await grader_harness.run_job("grade")).incomplete_error
    assert (error.exit_code, "custom.py, line 3: ValueError" in str(error)) == (3, True)


async def test_budget_persists_across_jobs(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.03")
    await harness.run_job()
    harness.write_job(top='name = "second"', seeds=9)
    assert "budget of $0.030" in str((await harness.run_job()).incomplete_error)
    assert len(harness.server.requests) <= 1
    harness.write_job(price="")
    with pytest.raises(InputError, match="keeps the budget of an earlier job"):
        await harness.run_job()


async def test_oversized_sweep_is_rejected(harness):
    sizes = list(range(1, 1001))
    harness.write_job(
        experiment=f'method = "rsa"\npopulation = {sizes}\nparents = [1]\ntemperature = {sizes}'
    )
    with pytest.raises(InputError, match="over 10,000 experiments"):
        await harness.run_job()


CRITIQUE_METHOD = """
from tts_async import Method

{}

class Custom(Method):
    "Be {}."
    async def advance(self, turn, previous):
        return await turn.ask("critique", answer={})
"""


@pytest.mark.parametrize(
    ("module_code", "value"),
    [
        ("HINTS = []\nHINTS.append('brief')", "HINTS[0]"),
        ("HINTS = {'a': []}\nfor _ in 'a':\n    HINTS['a'].append('brief')", "HINTS['a'][0]"),
        ("try:\n    from absent import HINT\nexcept ImportError:\n    HINT = 'brief'", "HINT"),
        ("", "self.__doc__"),
    ],
)
async def test_indirect_method_edit_is_rejected(harness, module_code, value):
    (file := harness.directory / "custom.py").write_text(CRITIQUE_METHOD.format(module_code, "brief", value))
    harness.write_job(experiment='method = "custom.py:Custom"\nstates = 2')
    assert (await harness.run_job()).incomplete_error is None
    file.write_text(file.read_text().replace("brief", "long"))
    with pytest.raises(InputError, match="code of the method Custom"):
        await harness.run_job()


@pytest.mark.parametrize(
    ("value", "reads_by_name"),
    [
        ("turn.columns['style']", True),
        ("turn.columns.get('style')", True),
        ("str(dict(turn.columns))", False),
    ],
)
async def test_edit_to_used_column_is_rejected(harness, value, reads_by_name):
    async def run_with_columns(**columns):
        row = {"id": "p0", "question": "Question?", "answer": "1", "style": "odd", "topic": "sums"} | columns
        (harness.directory / "problems.jsonl").write_text(json.dumps(row))
        return await harness.run_job()

    (harness.directory / "custom.py").write_text(CRITIQUE_METHOD.format("", "brief", value))
    harness.write_job(experiment='method = "custom.py:Custom"\nstates = 2')
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\nexpose_columns = ["style", "topic"]')
    await run_with_columns()
    await run_with_columns(answer="2", **{"topic": "algebra"} if reads_by_name else {})
    assert harness.server.requests == []
    with pytest.raises(InputError, match="column style, which Custom reads: 'odd' is now 'even'"):
        await run_with_columns(style="even")
