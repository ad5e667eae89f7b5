"""The `report` command: update the stages that need no model, then write the report."""

from dataclasses import replace
from pathlib import Path

from anyio import to_thread

from tts_async.pipeline.report.writer import write_report
from tts_async.pipeline.runner import RunOptions, RunResult, run_offline


async def update_report(run_directory: Path, problem_id: str | None, options: RunOptions) -> RunResult:
    """Write the run's report, or the page of `problem_id` if it is given.

    An incomplete run is not an error, because the report states what is missing.
    """
    result = await run_offline(run_directory, "report" if problem_id is None else "analyze", options)
    if problem_id is not None and not result.interrupted:
        result = replace(result, report_path=await to_thread.run_sync(write_report, result.run, problem_id))
    return result if result.interrupted else replace(result, incomplete_error=None)
