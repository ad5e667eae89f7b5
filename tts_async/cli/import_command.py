"""The `import` command: create a run from other tools' files, and report on it."""

import glob
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tts_async.cli.foreground import execute_stages
from tts_async.cli.terminal import print_message
from tts_async.config.analysis import AnalysisSettings
from tts_async.config.overrides import apply_overrides
from tts_async.errors import InputError
from tts_async.pipeline.importing.experiments import describe_import
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.utils.text import escape_unprintable, format_count


def import_and_report(
    paths: list[Path],
    out: Path | None,
    *,
    column_pairs: list[str],
    assignments: Sequence[str],
    primary: str | None,
    write_report: bool,
) -> None:
    """Import `paths` into `out` and print the notes. With `write_report`, also print the findings."""
    if any("=" not in pair for pair in column_pairs):
        raise InputError("Write --column as FIELD=COLUMN, such as --column text=response.")
    columns = dict(pair.split("=", 1) for pair in column_pairs)
    # The default handlers would exit without removing the temporary directory.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)
    run = import_trajectories(
        paths,
        out or _get_default_directory(paths[0]),
        columns,
        primary=primary,
        analysis=_parse_analysis_settings(assignments),
    )
    print_message(f"Imported {format_count(int(run.read_plan()['answers'].sum()), 'answer')}.")
    if write_report:
        execute_stages(run.directory, "report", use_stored_settings=True)
    else:
        for note in describe_import(run.manifest):
            print_message(escape_unprintable(note))
        print_message(f"Next: tts-async report {shlex.quote(str(run.directory))}")


def _parse_analysis_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Return the `[analysis]` settings in the `--set` values `assignments`. Raises InputError."""
    tables = apply_overrides({}, assignments)
    settings = tables.pop("analysis", {})
    if tables or not isinstance(settings, dict) or settings.keys() & {"summarizer", "embedder"}:
        raise InputError(
            "--set: An imported run has no models, and only its [analysis] table can be set. "
            "Write a key such as analysis.group_by=final_answer."
        )
    try:
        AnalysisSettings.model_validate(settings)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        keys = ", ".join(AnalysisSettings.model_fields)
        raise InputError(f"--set analysis.{key}: {details['msg']}. The keys are {keys}.") from None
    return settings


def _get_default_directory(path: Path) -> Path:
    """Return a directory under `runs`, named after the last component of `path` that is not a pattern."""
    names = (item.stem for item in (path.resolve(), *path.resolve().parents))
    return Path("runs", next((name for name in names if name and glob.escape(name) == name), "imported"))
