"""Helpers that store small runs and grade them."""

from tests.runs import make_run, open_test_session
from tts_async.config.benchmark import Benchmark
from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.pipeline.grading.stage import GradeStage
from tts_async.store.run import Run


def make_job(tables=None, **benchmark):
    """Return a job with one benchmark, `b`, that has the settings in `benchmark`, and any other `tables`."""
    return Job(name="test", benchmarks={"b": Benchmark(path="problems.jsonl", **benchmark)}, **(tables or {}))


def store_replies(run_directory, replies, gold="1/2", job=None):
    """Append `replies` to a single chain on a single problem, and return the run.

    Each reply is a text or a dict of columns. A later call replaces the job and the gold answer.
    """
    first_step = (
        Run(run_directory).answers().collect().height + 1 if (run_directory / "manifest.json").exists() else 1
    )
    answers = [
        {"step": step} | (reply if isinstance(reply, dict) else {"text": reply})
        for step, reply in enumerate(replies, first_step)
    ]
    return make_run(
        run_directory, job=job or make_job(), problems=[Problem("b", "1", "How much?", gold)], answers=answers
    )


async def run_grade_stage(run_directory):
    """Grade the run in `run_directory`, and return its answers in step order."""
    async with open_test_session(run_directory) as session:
        await GradeStage().run(session)
    return Run(run_directory).answers().sort("step").collect()
