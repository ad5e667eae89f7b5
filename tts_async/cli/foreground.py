"""Run pipeline stages in the foreground, with an event loop, signal handlers and a progress display."""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import typer
import uvloop

from tts_async.cli.display import open_display
from tts_async.cli.terminal import print_message, print_result
from tts_async.config.job import Job
from tts_async.config.shard import Shard
from tts_async.pipeline.runner import RunOptions, RunResult, get_default_run_directory, run_job, run_stages
from tts_async.session.inputs import read_inputs
from tts_async.session.session import Session
from tts_async.store.run import Run

# The number of garbage-collected objects to allow for each in-flight call.
_GC_OBJECTS_PER_CALL = 200


def execute_job(
    job: Job,
    run_directory: Path | None,
    until: str = "report",
    ray_address: str | None = None,
    shard_text: str | None = None,
) -> Run:
    """Run `job` up to the stage `until`, and print the summary if a report was written.

    `shard_text` is the value of `--shard`. `run_directory` defaults to a directory under `runs/`.
    """
    shard = None if shard_text is None else Shard.parse(shard_text)
    directory = run_directory or get_default_run_directory(job, shard)
    result = run_in_foreground(
        lambda options: run_job(read_inputs(job, shard=shard), directory, until, options), ray_address
    )
    return finish_command(result)


def execute_stages(
    run_directory: Path, until: str, *, use_stored_settings: bool, ray_address: str | None = None
) -> Run:
    """Run the stages after generation on an existing run, up to the stage `until`."""
    result = run_in_foreground(
        lambda options: run_stages(
            run_directory, until, use_stored_settings=use_stored_settings, options=options
        ),
        ray_address,
    )
    run = finish_command(result)
    job_file = run.manifest.job.file
    if not (use_stored_settings or run.manifest.imported_from or (job_file and Path(job_file).is_file())):
        print_message(
            "The stored settings and gold answers were used, because the run was created from a mapping or "
            "with --endpoint, or its job file has moved. To apply edits, run the job again."
        )
    return run


def raise_gc_threshold(job: Job) -> None:
    """Set the garbage collector's threshold above the number of objects that `job`'s in-flight calls hold.

    With the default threshold, the collector would repeatedly scan those live objects.
    """
    max_concurrency = sum(endpoint.max_concurrency for endpoint in job.endpoints.values())
    gc.set_threshold(50_000 + _GC_OBJECTS_PER_CALL * min(max_concurrency, 20_000))


def run_in_foreground(
    run_pipeline: Callable[[RunOptions], Coroutine[Any, Any, RunResult]], ray_address: str | None = None
) -> RunResult:
    """Run the coroutine function `run_pipeline` with a progress display, and return its result.

    The first signal shuts the run down gracefully, then exits with 128 plus the signal number. A second
    signal, or one that arrives before the session has opened, exits immediately. SIGHUP waits for every
    in-flight call, because no user is waiting, and never counts as a second signal, because it often arrives
    twice.
    """
    received_signals: list[int] = []
    sessions: list[tuple[asyncio.AbstractEventLoop, Session]] = []

    def on_session(session: Session) -> None:
        raise_gc_threshold(session.job)
        sessions.append((asyncio.get_running_loop(), session))

    def on_signal(signal_number: int, _: object) -> None:
        if is_hangup := signal_number == signal.SIGHUP:
            for descriptor in terminal_descriptors:  # Writes to the closed terminal would fail.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if received_signals:
                return
        received_signals.append(signal_number)
        if len(received_signals) > 1 or not sessions:
            display.close()
            # This is safe: each reply is journalled on arrival, and child processes exit with their parent.
            os._exit(128 + signal_number)
        loop, session = sessions[0]
        if not loop.is_closed():
            loop.call_soon_threadsafe(session.interrupt, is_hangup)

    terminal_descriptors = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
    gc.freeze()  # Exclude the objects created at start-up from all later collections.
    with open_display() as display:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, keep ignoring it.
            signal.signal(signal.SIGHUP, on_signal)
        result = uvloop.run(run_pipeline(RunOptions(display, on_session, ray_address)))
    if received_signals:
        print_message(str(result.incomplete_error or "Stopped."))
        raise typer.Exit(128 + received_signals[0])
    return result


def finish_command(result: RunResult) -> Run:
    """Print the summary if `result` has a report. Then raise its `incomplete_error`, or return its run."""
    if result.report_path:
        from tts_async.cli.formatting import format_summary
        from tts_async.pipeline.report.summary import summarize_run

        print_result(format_summary(summarize_run(result.run), f"Report: {result.report_path}"))
    if result.incomplete_error:
        raise result.incomplete_error
    return result.run
