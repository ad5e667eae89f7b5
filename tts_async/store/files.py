"""Atomic and durable file writes, and the errors for corrupt files and failed writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tts_async.errors import Halted, InputError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CorruptFileError(InputError):
    """A file in a run directory that cannot be read. `fix` replaces the default advice."""

    def __init__(self, path: Path, fix: str | None = None) -> None:
        fix = fix or (
            "Restore it from a backup. Or move it out of the run directory and repeat the `tts-async run` "
            "command, which rebuilds its contents and pays only for responses that no other file contains."
        )
        super().__init__(f"{path} is damaged. The rest of the run is intact.\n{fix}")


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` reports a full disk, an exhausted quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS


def describe_full_disk(destination: object, error: OSError) -> str:
    return (
        f"Cannot write to {destination}: {os.strerror(error.errno or 0)}. "
        "Stored data is safe. Free some space and run the same command again."
    )


def translate_write_error(run_directory: Path, error: OSError) -> Halted:
    """Return the user-facing error for `error`, which occurred while writing to `run_directory`."""
    if is_disk_full(error):
        return Halted(describe_full_disk(run_directory, error))
    if not run_directory.exists():
        return Halted(
            f"{run_directory} was moved or deleted during the run. If it was moved, its data is safe: "
            "run the same command with --out set to the new path."
        )
    return Halted(
        f"Cannot write to {run_directory}: {error.strerror or error}. "
        "Stored data is safe. Fix the cause and run the same command again."
    )


@contextmanager
def halt_on_full_disk(destination: Path | None = None) -> Iterator[None]:
    """Turn an OSError from a full disk or quota into Halted, naming `destination` or else the error's file.

    Polars reports such a failure without an errno, so it must never write to a file itself: use
    `layout.write_file`, or have it write to memory.
    """
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise Halted(describe_full_disk(destination or error.filename or "the disk", error)) from error


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    If `durable`, the new content also survives a power failure.
    """
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        yield temporary_path
        if durable:
            fsync_path(temporary_path)
        temporary_path.replace(path)
        if durable:
            fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write `content` to `path` atomically. If `durable`, it also survives a power failure."""
    with write_atomically(path, durable=durable) as temporary_path:
        temporary_path.write_bytes(content)


def create_durable_directory(directory: Path) -> None:
    """Create `directory` and its missing parents, and fsync their entries to survive a power failure."""
    if not directory.is_dir():
        create_durable_directory(directory.parent)
        directory.mkdir()
        fsync_path(directory.parent)


def fsync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
