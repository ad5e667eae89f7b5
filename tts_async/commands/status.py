"""The `status` command: read the progress of a live or stopped run."""

from pathlib import Path

from tts_async.store.status import Status, read_ending, read_status

_ANALYZE_HINT = "To see whether the main comparison is already decided, add --analyze."


def get_run_status(run_directory: Path) -> Status:
    """Return the run's status from its status file, or from its tables if the file is missing or stale."""
    if status := read_status(run_directory):
        return status
    # The writing process was killed, or the run never had one. These imports are slow, so they are deferred.
    from tts_async.models.client.usage_totals import read_usage_totals
    from tts_async.session.progress import Progress
    from tts_async.store.run import Run, translate_corruption_errors

    run = Run(run_directory)
    state = "imported" if run.manifest.imported_from else "stopped"
    with translate_corruption_errors(run_directory):
        status = Progress(run, read_usage_totals(run)).build_status(state)
    return status | {"ending": ending} if (ending := read_ending(run_directory)) else status


def describe_stored_decision(run_directory: Path, status: Status) -> str | None:
    """Return what the stored analysis of an unfinished run says about its main comparison, if anything."""
    remaining_count = status["answers"]["planned"] - status["answers"]["done"]
    if remaining_count <= 0 or not status["answers"]["done"]:
        return None
    if not (run_directory / "analysis" / "summary.parquet").exists():
        return _ANALYZE_HINT
    from tts_async.pipeline.report.decision import describe_decision
    from tts_async.pipeline.report.results import Results
    from tts_async.store.run import Run

    if not (results := Results(Run(run_directory))).summary:
        return _ANALYZE_HINT
    decision = describe_decision(results, remaining_count)
    return decision and f"From the last analysis, which --analyze updates: {decision}"
