"""Moves the unspent budget of merged shards to the merged run, so that only one of them can spend it.

A merge only reads its sources and records where they are. The shards are closed when the merged run is about
to make its first priced call, so until then a shard can be resumed and merged again.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tts_async.errors import InputError
from tts_async.store.files import CorruptFileError, replace_file, translate_write_error
from tts_async.store.manifest import is_run_directory
from tts_async.store.run import Run
from tts_async.store.writer import DirectoryLockedError, RunWriter

# In a merged run: each shard's directory, with its number of reservation rows at the time of the merge.
OPEN_SHARDS_FILE = "open_shards.json"
CLOSED_FILE = "closed.txt"  # In a shard: the directory of the run that took over its budget.
# In a shard: a random id, and the directory in which it last made a priced call. A copy keeps both.
ORIGIN_FILE = "origin.txt"
_OPEN_SHARDS = TypeAdapter(dict[Path, int])


def record_open_shards(directory: Path, open_shards: dict[Path, int]) -> None:
    """Add `open_shards`, from `find_open_shards`, to those of the merged run in `directory`."""
    if open_shards:
        content = _OPEN_SHARDS.dump_json(_read_open_shards(directory) | open_shards)
        replace_file(directory / OPEN_SHARDS_FILE, content)


def find_open_shards(sources: Sequence[Run]) -> dict[Path, int]:
    """Return the directories of the shards that can still spend, among `sources` or merged into them.

    Each has its number of reservation rows, which later shows whether the shard has run again.
    """
    open_shards: dict[Path, int] = {}
    for source in sources:
        open_shards |= _read_open_shards(source.directory)
    for source in sources:
        if source.manifest.shards and not (source.directory / CLOSED_FILE).exists():
            row_count = _count_reservations(source.directory)
            open_shards |= dict.fromkeys(_list_copies(source.directory), row_count)
    return open_shards


def _list_copies(directory: Path) -> Iterator[Path]:
    """Yield the shard's `directory`, and the one that it was copied from if that is on this machine."""
    yield directory.resolve()
    with suppress(OSError, ValueError):
        content = (directory / ORIGIN_FILE).read_bytes()
        origin = Path(os.fsdecode(content.partition(b" ")[2]))
        if (origin / ORIGIN_FILE).read_bytes() == content:
            yield origin


def _record_origin(directory: Path) -> None:
    """Write `ORIGIN_FILE` in the shard's `directory`, unless it already names that directory."""
    path, location = directory / ORIGIN_FILE, os.fsencode(directory.resolve())
    if not path.exists() or path.read_bytes().partition(b" ")[2] != location:
        replace_file(path, b"%b %b" % (secrets.token_hex(8).encode(), location))


def acquire_budget(directory: Path, *, is_shard: bool) -> None:
    """Close the shards that were merged into the run in `directory`, before that run spends anything.

    Raise InputError if that run is itself a closed shard, or if it lacks some of its shards' spend.
    """
    with suppress(FileNotFoundError):
        successor = (directory / CLOSED_FILE).read_text(errors="replace").strip()
        raise InputError(
            f"The shard in {directory} was merged into {successor}, which has since used its budget. "
            f"Continue with --out {successor} and no --shard, or start each shard from a copy of it."
        )
    try:
        _close_shards(directory)
        if is_shard:
            _record_origin(directory)
    except OSError as error:
        raise translate_write_error(directory, error) from error


def _close_shards(directory: Path) -> None:
    """Close all open shards of the merged run in `directory`, or none if one has run since the merge."""
    shards = {
        path: row_count
        for path, row_count in _read_open_shards(directory).items()
        if path != directory.resolve() and is_run_directory(path) and not (path / CLOSED_FILE).exists()
    }
    with ExitStack() as locks:
        for path, row_count in shards.items():
            try:
                locks.enter_context(RunWriter(path))
                is_unchanged = _count_reservations(path) == row_count
            except DirectoryLockedError:
                is_unchanged = False
            if not is_unchanged:
                raise InputError(
                    f"The shard in {path} has run since it was merged into {directory}, so the remaining "
                    f"budget is unknown. Once it has stopped, run: tts-async merge {path} --out {directory}"
                )
        for path in shards:
            replace_file(path / CLOSED_FILE, os.fsencode(directory.resolve()) + b"\n")
    (directory / OPEN_SHARDS_FILE).unlink(missing_ok=True)


def _count_reservations(directory: Path) -> int:
    return Run(directory).open_table("reservations").count_rows()


def _read_open_shards(directory: Path) -> dict[Path, int]:
    path = directory / OPEN_SHARDS_FILE
    try:
        return _OPEN_SHARDS.validate_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise CorruptFileError(path, "Delete it, and merge the shards again.") from None
