import asyncio
import tomllib

import pytest

import tts_async
from tests.harness import PRICE_SETTING
from tests.project.test_docs import ROOT, read_code_blocks


def test_every_export_resolves():
    assert all(getattr(tts_async, name).__name__ == name for name in tts_async.__all__)


async def test_run_raises_halted_inside_running_loop(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0")
    with pytest.raises(tts_async.Halted, match="budget"):
        tts_async.run(harness.job_path, harness.run_directory, quiet=True)
    assert harness.server.requests == []


async def test_cancelled_run_stores_in_flight_reply(harness):
    async def delay_reply(body):
        await asyncio.sleep(0.3)

    harness.server.script = delay_reply
    task = asyncio.create_task(tts_async.run_async(harness.job_path, harness.run_directory, quiet=True))
    while not (harness.server.requests or task.done()):
        await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    stored_calls = tts_async.open_run(harness.run_directory).calls().collect()
    assert stored_calls.height == len(harness.server.requests) < 5


@pytest.mark.slow
async def test_documented_method_policy_and_grader_work_together(harness):
    code = [
        *read_code_blocks(ROOT / "docs/extending.md", "python")[:2],
        read_code_blocks(ROOT / "docs/grading.md", "python")[0],
    ]
    (harness.directory / "mine.py").write_text("\n".join(code))
    harness.write_job(
        models='["mix"]',
        mix='policy = "mine.py:second_model_criticises"',
        experiment='method = ["mine.py:SecondOpinion", "self_refine"]\nstates = 2',
    )
    harness.edit_job("[benchmarks.p]", '[benchmarks.p]\ngrader = "mine.py:within_one_percent"')
    harness.server.script = lambda body: "\\boxed{1.005}"
    run = (await harness.run_job("grade")).run
    drawn = set(run.calls().select("role", "drawn").collect().rows())
    assert drawn == {("answer", "a"), ("aggregate", "a"), ("critique", "b"), ("revise", "a")}
    assert run.answers().collect()["correct"].to_list() == [True] * 4


@pytest.mark.slow
async def test_mapping_and_file_resume_the_same_run(harness, monkeypatch):
    monkeypatch.chdir(harness.directory)
    harness.write_job(experiment='method = "self_refine"\nstates = 2')
    harness.server.script = lambda body: "No final answer."
    await harness.run_job(out=harness.directory / "runs/job")
    assert len(harness.server.requests) == 3

    job = tomllib.loads(harness.job_path.read_text())
    job["experiments"][0]["states"] = 3
    run = await tts_async.run_async(job, quiet=True)
    assert (run.directory.resolve(), len(harness.server.requests)) == (harness.directory / "runs/job", 5)
    assert run.manifest.job.file is None  # Otherwise `grade` would apply the outdated file.

    job["models"]["a"]["temperature"] = 0.3
    with pytest.raises(tts_async.InputError, match=r"(?s)^job: .*temperature"):
        tts_async.run(job, quiet=True)


def test_solve_accepts_mapping_without_experiments(harness):
    harness.server.script = lambda body: "No final answer."
    job = {
        "endpoints": {"server": {"urls": [harness.server.url]}},
        "models": {"a": {"endpoint": "server", "name": "model-a", "max_tokens": 100}},
    }
    solution = tts_async.solve("Why?", job, method="direct", out=harness.run_directory, quiet=True)
    assert (solution.text, solution.calls) == ("No final answer.", 1)
