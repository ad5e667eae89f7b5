"""Interim results for a run whose analysis is missing or outdated, computed by a low-priority subprocess.

The subprocess works in a mirror: a temporary directory with links to the run's tables, in which it writes its
derived files. Nothing in the run directory is written or locked, so it may be read-only.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import anyio
from anyio import to_thread

from tts_async.errors import TtsError
from tts_async.pipeline.report.results import Results
from tts_async.store.migration import MIGRATION_FILES
from tts_async.store.run import RETIRED, Run
from tts_async.store.schemas import PAID_TABLES
from tts_async.store.status import read_status
from tts_async.utils.subprocesses import run_module
from tts_async.viewer.watcher import FileStats, RunWatcher

# After an analysis, wait PAUSE_FACTOR times as long as it took, within these limits.
PAUSE_FACTOR, MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 20, 10.0, 1800.0
_IDLE_TIMEOUT_SECONDS = 60
_MAX_NICENESS = 19
_INPUT_NAMES = (
    *PAID_TABLES,
    RETIRED,
    "manifest.json",
    "plan.parquet",
    "problems.parquet",
    *MIGRATION_FILES,
)
_DERIVED_FILES = ("grades.parquet", "outputs.parquet", "audit.parquet", "embedded.parquet", "embedded.json")
_DERIVED_DIRECTORIES = ("verdicts", "vectors", "analysis")
_SINGLE_CORE_ENVIRONMENT = dict.fromkeys(("POLARS_MAX_THREADS", "LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS"), "1")


class InterimAnalyzer:
    """Updates the interim results of `watcher` for as long as a page is open."""

    def __init__(self, watcher: RunWatcher) -> None:
        self._watcher = watcher
        self.is_running = False
        self.error: str | None = None
        self._active_until = 0.0

    def record_activity(self) -> None:
        """Note that a page is open, which restarts the idle timeout."""
        self._active_until = time.monotonic() + _IDLE_TIMEOUT_SECONDS

    async def run_forever(self) -> None:
        """While a page is open, update the interim results whenever the run's tables have changed.

        It checks for an open page every 0.2 seconds and for changes every 2 seconds, and pauses longer after
        an analysis. It starts no analysis while the run is in its own analyze or report stage.
        """
        analysed_stats: FileStats = ()
        with TemporaryDirectory(prefix="tts-async-view-", ignore_cleanup_errors=True) as temporary_directory:
            while True:
                start_time, pause_seconds = time.monotonic(), 0.2
                try:
                    if start_time < self._active_until:
                        pause_seconds, stats = 2.0, await to_thread.run_sync(self._watcher.stat_tables)
                        if stats != analysed_stats and not self._is_run_analysing():
                            analysed_stats = stats
                            await self._update_results(Path(temporary_directory))
                            elapsed_seconds = time.monotonic() - start_time
                            pause_seconds = max(MIN_PAUSE_SECONDS, PAUSE_FACTOR * elapsed_seconds)
                except (TtsError, OSError) as error:
                    self.error, pause_seconds = str(error), MIN_PAUSE_SECONDS
                await anyio.sleep(min(pause_seconds, MAX_PAUSE_SECONDS))

    def _is_run_analysing(self) -> bool:
        status = read_status(self._watcher.directory)
        return bool(status and status["state"] == "running" and status["stage"] in ("analyze", "report"))

    async def _update_results(self, temporary_directory: Path) -> None:
        """Analyse the run in a new mirror, unless its stored results already cover all its answers."""
        watcher, start_ns = self._watcher, time.time_ns()
        latest = await to_thread.run_sync(watcher.get_results)
        answer_count = await to_thread.run_sync(
            lambda: Run(watcher.directory).open_table("answers").count_rows()
        )
        is_stored = latest is not watcher.interim_results
        if not answer_count or (
            is_stored and latest.summary and latest.summary["stored_answers"] == answer_count
        ):
            return
        # A request may still be reading the latest mirror, so only older ones are deleted.
        latest_mirror = watcher.interim_results and watcher.interim_results.run.directory
        for old_mirror in set(temporary_directory.iterdir()) - {latest_mirror}:
            await to_thread.run_sync(shutil.rmtree, old_mirror)
        mirror = temporary_directory / str(start_ns)
        await to_thread.run_sync(_create_mirror, watcher.directory, latest.run.directory, mirror)
        self.is_running = True
        try:
            self.error = await _analyze_in_subprocess(
                mirror, (read_status(watcher.directory) or {}).get("state")
            )
        finally:
            self.is_running = False
        if not self.error:
            watcher.interim_results = await to_thread.run_sync(Results, Run(mirror))
            watcher.interim_start_ns = start_ns


def _create_mirror(run_directory: Path, derived_directory: Path, mirror: Path) -> None:
    """Create `mirror`, with links to the inputs in `run_directory` and the outputs in `derived_directory`.

    A stage replaces a file by renaming a new one over it, which replaces the link and not its target.
    """

    def link_file(source: Path, target: Path) -> None:
        with suppress(FileNotFoundError):
            if source.name.endswith(".jsonl"):  # A journal is deleted once its rows have moved into a part.
                shutil.copyfile(source, target)
            elif derived_directory != run_directory:  # An earlier mirror, which will be deleted.
                os.link(source, target, follow_symlinks=False)
            elif source.exists():
                target.symlink_to(source.absolute())

    mirror.mkdir()
    for name in _INPUT_NAMES:
        (mirror / name).symlink_to((run_directory / name).absolute())
    for name in _DERIVED_FILES:
        link_file(derived_directory / name, mirror / name)
    for name in _DERIVED_DIRECTORIES:
        for parent, _, filenames in os.walk(derived_directory / name):
            target_directory = mirror / Path(parent).relative_to(derived_directory)
            target_directory.mkdir()
            for filename in filenames:
                if not filename.startswith("."):
                    link_file(Path(parent, filename), target_directory / filename)


async def _analyze_in_subprocess(mirror: Path, run_state: str | None) -> str | None:
    """Analyse `mirror`, on one core if `run_state` is "running". Return an error message if that fails."""
    environment = _SINGLE_CORE_ENVIRONMENT if run_state == "running" else {}
    with TemporaryFile() as stderr:
        async with run_module(
            __name__, str(mirror), stdout=subprocess.DEVNULL, stderr=stderr, env=environment
        ) as process:
            # The parent sets the priority, because the subprocess's imports take a third of a short analysis.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, _MAX_NICENESS)
                # Linux may schedule by session first, and the subprocess is in a new session.
                Path(f"/proc/{process.pid}/autogroup").write_text(str(_MAX_NICENESS))
            exit_code = await process.wait()
        stderr.seek(0)
        lines = stderr.read().decode(errors="replace").strip().splitlines()
    if not exit_code:
        return None
    return lines[-1] if lines else f"The analysis process exited with code {exit_code}."


def _main(mirror: Path) -> None:
    """Analyse `mirror` in this subprocess, skipping the embed stage if that would need a model."""
    from tts_async.pipeline.runner import RunOptions, run_as_secondary

    settings = Run(mirror).manifest.job.analysis
    needs_model = settings.summarizer or settings.embedder or settings.effective_local_embedder != "words"
    options = RunOptions(skipped_stages=["embed"] if needs_model else [])
    try:
        anyio.run(run_as_secondary, mirror, "analyze", options)
    except TtsError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
