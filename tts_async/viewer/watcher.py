"""Cached read access to a run directory that another process may be writing to."""

import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import polars as pl

from tts_async.pipeline.report.explorer.trajectories import PROBLEM_COLUMNS, ProblemId
from tts_async.pipeline.report.results import Results
from tts_async.store import manifest
from tts_async.store.run import Run
from tts_async.store.snapshot import Snapshot
from tts_async.store.status import read_status

# `calls` is opened last, so that its snapshot includes the calls of every answer.
_LARGE_TABLES = ("answers", "calls")
# Each snapshot parses a live run's journals again, so it is reused for this many times as long as that took.
_SNAPSHOT_REUSE_FACTOR = 30
# The path, size and modification time of each file.
type FileStats = tuple[tuple[str, int, int], ...]


def stat_files(*paths: Path) -> FileStats:
    """Return a value that changes whenever one of `paths` is created, modified or deleted."""
    stats = []
    for path in paths:
        with suppress(FileNotFoundError):
            stat = path.stat()
            stats.append((str(path), stat.st_size, stat.st_mtime_ns))
    return tuple(stats)


class RunWatcher:
    """Thread-safe access to recent snapshots of a run and to its latest results."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.interim_results: Results | None = None
        self.interim_start_ns = 0  # Comparable with a file's `st_mtime_ns`.
        self._run, self._snapshots = Run(directory), dict[str, Snapshot]()
        self._snapshot_stats: FileStats = ()
        self._snapshot_expiry = 0.0
        self._snapshot_lock, self._index_lock = threading.Lock(), threading.Lock()
        self._get_part_problems = lru_cache(None)(_read_part_problems)
        self._get_stored_results = lru_cache(1)(lambda _stats: Results(Run(directory)))

    def stat_tables(self) -> FileStats:
        """Return the stats of the manifest and of all files of `answers` and `calls`."""
        paths = (path for name in _LARGE_TABLES for path in sorted((self.directory / name).glob("*-[0-9]*")))
        visible_paths = (path for path in paths if not path.name.startswith("."))
        return stat_files(self.directory / manifest.MANIFEST_FILE, *visible_paths)

    def get_run(self, *, refresh: bool = False) -> Run:
        """Return the run with cached snapshots of its large tables. `refresh` ignores their expiry time."""
        with self._snapshot_lock:
            # The page stops polling for answers when the run ends, so the last snapshot must be complete.
            refresh = refresh or (read_status(self.directory) or {}).get("state") != "running"
            start_time = time.monotonic()
            is_expired = refresh or start_time > self._snapshot_expiry
            if is_expired and (stats := self.stat_tables()) != self._snapshot_stats:
                run = Run(self.directory)
                self._run, self._snapshots = run, {name: run.open_table(name) for name in _LARGE_TABLES}
                self._snapshot_stats = stats
                self._snapshot_expiry = start_time + _SNAPSHOT_REUSE_FACTOR * (time.monotonic() - start_time)
            return self._run.with_snapshots(self._snapshots)

    def get_problem_view(self, problem: ProblemId, *, refresh: bool = False) -> Run:
        """Return the run with only those Parquet parts of its large tables that have rows of `problem`."""
        run = self.get_run(refresh=refresh)

        def lacks_problem(part: Path) -> bool:
            return problem not in self._get_part_problems(stat_files(part))

        with self._index_lock:
            snapshots = {name: run.open_table(name).exclude_parts(lacks_problem) for name in _LARGE_TABLES}
            return run.with_snapshots(snapshots)

    def get_results(self) -> Results:
        """Return the run's stored results, or the interim results if their analysis started later."""
        summary_path = self._run.analysis_directory / "summary.parquet"
        dependencies = (
            self._run.get_outdated_marker_path("analyze"),
            self._run.get_table_path("grades"),
            self.directory / manifest.MANIFEST_FILE,
        )
        stored: Results = self._get_stored_results(stat_files(summary_path, *dependencies))
        stored_ns = (
            max((mtime_ns for *_, mtime_ns in stat_files(summary_path)), default=0) if stored.summary else 0
        )
        return self.interim_results if self.interim_results and self.interim_start_ns > stored_ns else stored


def _read_part_problems(part_stats: FileStats) -> frozenset[ProblemId]:
    if not (paths := [path for path, *_ in part_stats]):
        return frozenset()
    return frozenset(pl.scan_parquet(paths, glob=False).select(PROBLEM_COLUMNS).unique().collect().rows())
