"""Writing to a run directory."""

import errno
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from itertools import batched, chain
from pathlib import Path
from typing import Self

import polars as pl
import pyarrow as pa
from filelock import FileLock, Timeout

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError, TtsError
from tts_async.store import layout
from tts_async.store.append_table import AppendTable
from tts_async.store.files import halt_on_full_disk, is_disk_full, replace_file, translate_write_error
from tts_async.store.manifest import is_run_directory, read_raw_manifest
from tts_async.store.migration import Migration
from tts_async.store.recovery import reconcile_tables
from tts_async.store.retired import finish_drops
from tts_async.store.run import Run
from tts_async.store.schemas import APPEND_TABLES, FILE_TABLES, PAID_TABLES
from tts_async.store.snapshot import to_arrow

SYNC_SECONDS = 5.0
# Exists from a writer's start until its clean exit, so that a kill during recovery is detected too.
_WRITING_MARKER = ".writing"
_MERGING_MARKER = ".merging"  # Exists during a merge, and contains its kind and its command line.


class MergeKind(StrEnum):
    """The operations that copy rows into a run."""

    MERGE = "merge"
    UNDO = "undo"


class DirectoryLockedError(InputError):
    """Another process holds the required lock."""


@contextmanager
def hold_lock(directory: Path, name: str) -> Iterator[None]:
    """Hold the lock `name` in `directory`, creating the directory if needed. Raises DirectoryLockedError."""
    lock = FileLock(directory / f"{name}.lock", blocking=False, thread_local=False)
    try:
        with halt_on_full_disk(directory):
            lock.acquire()
    except Timeout:
        raise DirectoryLockedError(
            f"Another tts-async process is writing to {directory}. Wait for it, or choose another --out.\n"
            f"If that process was killed on another machine, delete {lock.lock_file}."
        ) from None
    except OSError as error:
        raise InputError(f"{directory} cannot be written: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def check_no_unfinished_merge(directory: Path, resumed_merge: MergeKind | None = None) -> None:
    """Raise InputError if `directory` has an unfinished merge, unless it is of the kind `resumed_merge`."""
    if not (marker_path := directory / _MERGING_MARKER).exists():
        return
    content = marker_path.read_text("utf-8")
    try:
        kind, command_line = json.loads(content)
    except ValueError:  # Format 2 stored only the command line.
        kind = MergeKind.UNDO if content.startswith("tts-async drop ") else MergeKind.MERGE
        command_line = content
    if kind != resumed_merge:
        raise InputError(f"A merge into {directory} is unfinished. First repeat it: {command_line}")


class RunWriter:
    """A run directory opened for writing. Use it as a context manager, which compacts the journals on exit.

    On entry it takes the writer lock, which covers the manifest and the paid tables, and migrates and repairs
    them. Each later stage's files have a separate lock, so a writer with `is_secondary` can skip the writer
    lock and write those files while another process is generating.
    """

    def __init__(
        self, directory: Path, *, is_secondary: bool = False, resumed_merge: MergeKind | None = None
    ) -> None:
        """`resumed_merge` is the kind of unfinished merge that the caller completes. Any other is refused."""
        self.directory = directory
        self.is_secondary = is_secondary
        self._resumed_merge = resumed_merge
        self.notes: list[str] = []  # Messages for the user about what was repaired.
        # Why rows can no longer be made durable. Appending may still work.
        self.sync_error: TtsError | None = None
        self._tables: dict[str, AppendTable] = {}
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as self._exit_stack:
            if not self.is_secondary:
                self._exit_stack.enter_context(hold_lock(self.directory, "writer"))
                self._exit_stack.enter_context(self._translate_write_errors())
                self._migrate_and_recover()
            sync_thread = threading.Thread(target=self._sync_periodically, name="journal", daemon=True)
            sync_thread.start()
            self._exit_stack.callback(self._close, sync_thread)
            # Entry succeeded, so defer the cleanup to `__exit__`.
            self._exit_stack = self._exit_stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._exit_stack.close()
        # This also covers the files that stages write without going through this class.
        if isinstance(error, OSError) and (is_disk_full(error) or not self.directory.exists()):
            raise translate_write_error(self.directory, error) from error

    @contextmanager
    def lock_stage(self, stage: str, tables: Iterable[str]) -> Iterator[None]:
        """Hold the lock of `stage`, which permits writing to its `tables`. Raises DirectoryLockedError."""
        (self.directory / "stages").mkdir(exist_ok=True)
        with hold_lock(self.directory, f"stages/{stage}"):
            stage_tables = [name for name in tables if name in APPEND_TABLES and name not in PAID_TABLES]
            try:
                for name in stage_tables:
                    self.get_table(name).compact_journal()
                yield
            finally:
                with self._translate_write_errors():
                    for name in self._tables.keys() & stage_tables:
                        self._tables.pop(name).close()

    @contextmanager
    def track_merge(self, kind: MergeKind, command_line: str) -> Iterator[None]:
        """Mark the run as partly merged until the block succeeds. `command_line` repeats the merge.

        Other commands refuse a marked run, because they would pay again for calls not yet copied.
        """
        replace_file(self.directory / _MERGING_MARKER, json.dumps([kind, command_line]).encode())
        yield
        # A source may have been running, or may have lost rows in a power failure.
        paid_tables = {name: self.get_table(name) for name in PAID_TABLES}
        self.notes += reconcile_tables(Run(self.directory), paid_tables)
        (self.directory / _MERGING_MARKER).unlink()

    def get_table(self, name: str) -> AppendTable:
        """Return the append-only table `name`, opening it on first use."""
        if name not in self._tables:
            assert not (self.is_secondary and name in PAID_TABLES)
            self._tables[name] = AppendTable(self.directory / name, APPEND_TABLES[name])
        return self._tables[name]

    def append(self, name: str, row: Mapping[str, object]) -> None:
        """Append `row` to the journal of table `name`. Omitted columns are null."""
        try:
            self.get_table(name).append(row)
        except OSError as error:
            raise translate_write_error(self.directory, error) from error

    def extend(self, name: str, frame: pl.DataFrame) -> None:
        """Append `frame` to table `name`. Each call rewrites the last part, so pass large frames."""
        self.get_table(name).extend(to_arrow(frame, APPEND_TABLES[name]))

    def replace_table(self, name: str, frame: pl.DataFrame) -> None:
        """Replace the single-file table `name` with `frame`."""
        self._write_file_table(name, [to_arrow(frame, FILE_TABLES[name])])

    def replace_problems(self, problems: Iterable[Problem]) -> None:
        """Replace the problems table, in batches so that a large file's questions are not all copied."""
        batches = batched(map(Problem.to_row, problems), 1024, strict=False)
        schema = FILE_TABLES["problems"]
        self._write_file_table("problems", (pa.Table.from_pylist(batch, schema) for batch in batches))

    def extend_file_table(self, name: str, tables: Iterable[pa.Table]) -> None:
        """Append `tables` to the single-file table `name`, by rewriting it one row group at a time."""
        with self._translate_write_errors(), ExitStack() as stack:
            if (path := self.directory / f"{name}.parquet").exists():
                tables = chain(layout.read_row_groups(stack.enter_context(layout.open_part(path))), tables)
            self._write_file_table(name, tables)

    def compact_journals(self) -> None:
        """Move the journals of all open tables into Parquet."""
        with self._translate_write_errors():
            for table in list(self._tables.values()):
                table.compact_journal()

    def _write_file_table(self, name: str, tables: Iterable[pa.Table]) -> None:
        layout.write_file(self.directory / f"{name}.parquet", FILE_TABLES[name], tables)

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise translate_write_error(self.directory, error) from error

    def _migrate_and_recover(self) -> None:
        """Upgrade an older format, complete any interrupted drop, and repair the tables after a crash."""
        is_existing_run = is_run_directory(self.directory)
        check_no_unfinished_merge(self.directory, self._resumed_merge)
        raw_manifest = None
        if is_existing_run:
            # Read first, because it rejects a newer format, whose tables would look damaged.
            raw_manifest = read_raw_manifest(self.directory)
            for name in ("plan", "problems"):
                if (path := self.directory / f"{name}.parquet").exists():
                    layout.verify_file(path)
        was_killed = (self.directory / _WRITING_MARKER).exists()
        (self.directory / _WRITING_MARKER).touch()
        tables = {name: self.get_table(name) for name in PAID_TABLES}
        if raw_manifest and (migration := Migration.detect(self.directory, raw_manifest)):
            with self.lock_stage("grade", tables=()):  # The migration also rewrites that stage's tables.
                migration.apply(tables)
        self.compact_journals()
        for table in tables.values():
            for path in table.corrupt_segments:
                self.notes.append(f"{path} was damaged. The run continues from its intact lines.")
        finish_drops(self.directory, tables)
        is_merging = (self.directory / _MERGING_MARKER).exists()
        needs_recovery = was_killed or any(table.needs_recovery for table in tables.values())
        if is_existing_run and needs_recovery and not is_merging:  # A merge does its own repair at the end.
            self.notes += reconcile_tables(Run(self.directory), tables)

    def _close(self, sync_thread: threading.Thread) -> None:
        self._closing.set()
        sync_thread.join()
        for table in self._tables.values():
            table.close()
        if not self.is_secondary:
            (self.directory / _WRITING_MARKER).unlink(missing_ok=True)

    def _sync_periodically(self) -> None:
        """Make all tables durable every SYNC_SECONDS until closing, or until a failure sets `sync_error`."""
        while not self._closing.wait(SYNC_SECONDS):
            try:
                with self._translate_write_errors():
                    if not self.directory.exists():
                        raise FileNotFoundError(errno.ENOENT, "The run directory no longer exists")
                    for table in list(self._tables.values()):
                        table.make_durable()
            except TtsError as error:
                self.sync_error = error
                return
