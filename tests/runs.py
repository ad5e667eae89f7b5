"""Run directories built without generation, for tests and benchmarks of the later stages."""

from contextlib import asynccontextmanager

import polars as pl

from tts_async.messages import split_thinking
from tts_async.methods.method import Method
from tts_async.methods.registry import BUILTIN_METHODS
from tts_async.pipeline.analysis.stage import AnalysisStage
from tts_async.pipeline.grading.outputs import choose_outputs
from tts_async.session.session import open_session
from tts_async.store.manifest import Manifest
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter
from tts_async.utils.hashing import stable_hash


def make_run(directory, *, job, problems, answers, simulated=False):
    """Write a run with `answers`. Each needs only `text`, and defaults to state 1 of the first problem."""
    defaults = {
        "benchmark": problems[0].benchmark,
        "problem": problems[0].id,
        "method": "self_refine",
        "variant": "",
        "model": "m",
        "seed": 0,
        "step": 1,
        "slot": 0,
        "finish_reason": "stop",
    }
    rows = [defaults | answer for answer in answers]
    for row in rows:
        row.setdefault("parents", [row["slot"]] if row["step"] > 1 else [])
        if row.get("text"):  # Generation splits each response in the same way.
            row["text"], row["thinking"] = split_thinking(row["text"])
        row.setdefault("key", stable_hash(*(row[name] for name in (*TRAJECTORY_COLUMNS, "step", "slot"))))
    frame = pl.DataFrame(rows, infer_schema_length=None)
    plan = frame.group_by(TRAJECTORY_COLUMNS, maintain_order=True).agg(
        states=pl.col("step").max(), answers=pl.len()
    )
    methods_with_output = [
        name for name, method_class in BUILTIN_METHODS.items() if method_class.output is not Method.output
    ]
    experiments = (
        experiment.model_copy(update={"own_output": experiment.method in methods_with_output})
        for experiment in job.experiments
    )
    job = job.model_copy(update={"experiments": tuple(experiments)})
    with RunWriter(directory) as writer:
        Manifest(job=job, simulated=simulated).save(directory)
        writer.replace_problems(problems)
        writer.replace_table("plan", plan.with_columns(job=pl.lit(job.name)))
        writer.extend("answers", frame)
    return Run(directory)


@asynccontextmanager
async def open_test_session(directory, display=None):
    """Yield a session for running a single stage. The job's custom code is trusted."""
    with RunWriter(directory) as writer:
        async with open_session(
            writer, display, trusted=Run(directory).manifest.job.get_plugin_files()
        ) as session:
            yield session


async def run_analysis_stage(session, ray_address=None):
    """Analyze the grades that a test wrote directly."""
    session.writer.replace_table(
        "outputs", choose_outputs(session, session.run.open_table("grades").read())[0]
    )
    await AnalysisStage(ray_address).run(session)
    session.run.get_outdated_marker_path("analyze").unlink(missing_ok=True)
