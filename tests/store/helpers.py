"""Helpers for tests that create, interrupt and inspect run directories."""

import os
import shutil
from itertools import count
from pathlib import Path

import polars as pl

from tests.harness import make_error_response
from tts_async import open_run
from tts_async.commands.status import get_run_status
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter
from tts_async.utils.hashing import compute_trajectory_key, stable_hash

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
CONTEXT_OVERFLOW_MESSAGE = "This model's maximum context length is 2048 tokens."


class SimulatedKill(BaseException):
    pass


def kill_at_each_step(operation, monkeypatch):
    """Call `operation(step_count)` for 0, 1, 2... until it completes, and yield `step_count` after each kill.

    Each call is killed after it has replaced `step_count` files.
    """
    replace = os.replace
    for step_count in count():
        remaining_steps = iter(range(step_count))

        def replace_or_kill(source, target, remaining_steps=remaining_steps):
            if not str(target).endswith("parts.json") and next(remaining_steps, None) is None:
                raise SimulatedKill
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_kill)
            try:
                return operation(step_count)
            except SimulatedKill:
                pass
        yield step_count


async def generate_tagged_run(harness, tag, until="generate", *, max_calls=99):
    """Run the job in the directory `tag`, with responses that start with `tag`, and return the directory.

    Requests after the first `max_calls` fail.
    """
    harness.server.script = lambda _: (
        f"{tag} {len(harness.server.requests)} \\boxed{{7}}"
        if len(harness.server.requests) <= max_calls
        else make_error_response(400, CONTEXT_OVERFLOW_MESSAGE)
    )
    return (await harness.run_job(until, out=harness.directory / tag)).run.directory


def read_answer_tags(run_directory):
    """Return the tag that `generate_tagged_run` put in each answer."""
    answers = open_run(run_directory).answers().sort("problem", "step").collect()
    return [text.split()[0] for text in answers["text"]]


def read_spend(run_directory):
    """Return the call count, the USD spent and the unconfirmed USD."""
    status = get_run_status(run_directory)
    return status["calls"], round(status["spend"]["usd"], 9), round(status["spend"]["unconfirmed_usd"], 9)


def snapshot_files(*directories):
    """Return the content and mtime of everything under `directories`."""
    paths = (path for directory in directories for path in directory.rglob("*"))
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def copy_fixture(name, destination):
    """Copy the frozen job and run in formats/`name` to `destination`, and return it."""
    return shutil.copytree(FORMATS_DIRECTORY / str(name), destination)


def read_run_contents(run_directory):
    """Return the rows of the answers, calls and plan, in a canonical order."""
    run = open_run(run_directory)
    calls = run.calls().drop("key").sort("time").collect()
    return run.answers().sort("key").collect().rows(), calls.rows(), run.read_plan().sort(pl.all()).rows()


def open_writer(run_directory):
    """Open and close a writer, which migrates and repairs the run."""
    with RunWriter(run_directory):
        pass


def add_fork(run_directory, variant, *, fork_step, source_variant=""):
    """Store a fork with one answer, which continues state `fork_step` of the only `source_variant` chain."""
    run = open_run(run_directory)
    plan = run.open_table("plan").read()
    source = plan.filter(variant=source_variant)
    source_key = compute_trajectory_key(*source.select(TRAJECTORY_COLUMNS).row(0))
    fork = source.with_columns(
        variant=pl.lit(variant),
        states=fork_step + 1,
        answers=1,
        source_trajectory=source_key,
        fork_step=fork_step,
    )
    row = fork.select(TRAJECTORY_COLUMNS).row(0, named=True) | {
        "step": fork_step + 1,
        "slot": 0,
        "drawn": "a",
    }
    row |= {"key": stable_hash(source_key, variant), "text": f"{variant} answer"}
    with RunWriter(run_directory) as writer:
        writer.replace_table("plan", pl.concat([plan, fork], how="vertical_relaxed"))
        writer.append("calls", row | {"stage": "generate", "call": 0, "time": 0.0})
        writer.append("answers", row | {"parents": [0], "call_key": row["key"], "checksum": row["key"]})
