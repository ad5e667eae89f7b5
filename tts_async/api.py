"""The Python API for running jobs and answering questions."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import uvloop

from tts_async.cli.notebook import create_display
from tts_async.commands.questions import build_questions
from tts_async.commands.solve import (
    SolveConfig,
    build_solve_inputs,
    load_models,
    read_solutions,
    run_solve_job,
)
from tts_async.config.loader import JobLike, load_job
from tts_async.errors import Halted
from tts_async.pipeline.runner import RunOptions, get_default_run_directory, run_job
from tts_async.pipeline.solution import Solution
from tts_async.session.inputs import read_inputs
from tts_async.session.session import Session
from tts_async.store.run import Run


def run(job: JobLike, out: str | Path | None = None, *, quiet: bool = False) -> Run:
    """Run `job`, as `tts-async run` does, and return the stored run.

    `job` is the path of a job file, or a mapping with the same keys. `out` is the run directory, by default
    `runs/<job name>`. `quiet` suppresses the progress lines. This function also works inside a running event
    loop, as in a notebook.

    Raise InputError if the job is invalid, and Halted if the run is incomplete and can be resumed.
    """
    return _create_run_task(job, out, quiet).run()


async def run_async(job: JobLike, out: str | Path | None = None, *, quiet: bool = False) -> Run:
    """Run `job` like `run`, without blocking the event loop. Cancellation stops the run as Ctrl-C does."""
    return await _create_run_task(job, out, quiet).run_async()


class SolveOptions(TypedDict, total=False):
    """The keyword arguments of `solve`. The first six correspond to the fields of `SolveConfig`."""

    method: str
    model: str
    states: int
    population: int
    parents: int
    budget_usd: float
    out: str | Path  # The run directory.
    quiet: bool  # Suppress the progress lines.
    partial: bool  # Return the best answers so far instead of raising Halted.


@overload
def solve(questions: str, job: JobLike = ..., **options: Unpack[SolveOptions]) -> Solution: ...
@overload
def solve(
    questions: Path | list[str], job: JobLike = ..., **options: Unpack[SolveOptions]
) -> list[Solution]: ...
def solve(
    questions: str | Path | list[str], job: JobLike = "job.toml", **options: Unpack[SolveOptions]
) -> Solution | list[Solution]:
    """Answer `questions` with the models of `job`, a job file or a mapping, as `tts-async solve` does.

    Return one `Solution` for a string, and a list for a list of questions or the `Path` of a problem file.
    """
    return _create_solve_task(questions, job, **options).run()


@overload
async def solve_async(questions: str, job: JobLike = ..., **options: Unpack[SolveOptions]) -> Solution: ...
@overload
async def solve_async(
    questions: Path | list[str], job: JobLike = ..., **options: Unpack[SolveOptions]
) -> list[Solution]: ...
async def solve_async(
    questions: str | Path | list[str], job: JobLike = "job.toml", **options: Unpack[SolveOptions]
) -> Solution | list[Solution]:
    """Answer `questions` like `solve`, without blocking the event loop."""
    return await _create_solve_task(questions, job, **options).run_async()


class _ThreadedTask[T]:
    """A coroutine function that runs in a separate thread and event loop, independent of the caller's loop.

    KeyboardInterrupt or cancellation in the caller shuts the session down gracefully before it propagates.
    """

    def __init__(self, function: Callable[[RunOptions], Coroutine[Any, Any, T]], quiet: bool) -> None:
        self._function = function
        self._options = RunOptions(display=None if quiet else create_display(), on_session=self._on_session)
        self._loop_and_session: tuple[asyncio.AbstractEventLoop, Session] | None = None
        self._is_interrupted = False

    def run(self) -> T:
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._run_event_loop)
            try:
                return future.result()
            except KeyboardInterrupt:
                self._interrupt_session()
                raise

    async def run_async(self) -> T:
        future = asyncio.ensure_future(asyncio.to_thread(self._run_event_loop))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._interrupt_session()
            await asyncio.gather(future, return_exceptions=True)
            raise

    def _run_event_loop(self) -> T:
        return uvloop.run(self._function(self._options))

    def _interrupt_session(self) -> None:
        """Interrupt the session from the caller's thread. If it is not open yet, `_on_session` does so."""
        self._is_interrupted = True
        if self._loop_and_session:
            loop, session = self._loop_and_session
            with suppress(RuntimeError):  # The loop is closed if the run has already ended.
                loop.call_soon_threadsafe(session.interrupt)

    def _on_session(self, session: Session) -> None:
        self._loop_and_session = asyncio.get_running_loop(), session
        if self._is_interrupted:
            session.interrupt()


def _create_run_task(job_source: JobLike, out: str | Path | None, quiet: bool) -> _ThreadedTask[Run]:
    async def execute_job(options: RunOptions) -> Run:
        job = load_job(job_source)
        result = await run_job(read_inputs(job), Path(out or get_default_run_directory(job)), options=options)
        if result.incomplete_error:
            raise result.incomplete_error
        return result.run

    return _ThreadedTask(execute_job, quiet)


def _create_solve_task(
    question_source: str | Path | list[str],
    job: JobLike,
    out: str | Path | None = None,
    quiet: bool = False,
    partial: bool = False,
    **config: Any,
) -> _ThreadedTask[Solution | list[Solution]]:
    """Return the task that `solve` and `solve_async` run. `config` has the fields of `SolveConfig`."""

    async def solve_questions(options: RunOptions) -> Solution | list[Solution]:
        questions = build_questions(question_source)
        inputs = build_solve_inputs(load_models(job), questions, SolveConfig(**config))
        result = await run_solve_job(inputs, questions, Path(out) if out else None, options)
        if result.incomplete_error and not (partial and isinstance(result.incomplete_error, Halted)):
            raise result.incomplete_error
        solutions = read_solutions(result, inputs.job, questions)
        return solutions if questions.is_batch else solutions[0]

    return _ThreadedTask(solve_questions, quiet)
