"""The custom code files that a user has agreed to execute for a run directory.

A manifest can name any file, and may come from someone else. The list is therefore stored outside the run, in
the user's state directory. `run`, `generate`, `solve` and `grade` add to it; other commands only read it.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import orjson
from platformdirs import user_state_path

from tts_async import plugins
from tts_async.store.files import replace_file
from tts_async.utils.hashing import stable_hash


def read_trusted_files(run_directory: Path) -> set[str]:
    """Return the files trusted for `run_directory`. Trusting a job file also trusts its Python files."""
    with suppress(OSError, ValueError, TypeError):
        return set(orjson.loads(_get_record_path(run_directory).read_bytes()))
    return set()


def trust_files(run_directory: Path, files: Iterable[str]) -> set[str]:
    """Add `files` to those trusted for `run_directory`, and return the complete set."""
    previous_files = read_trusted_files(run_directory)
    if (trusted_files := previous_files.union(files)) != previous_files:
        with suppress(OSError):  # Without a home directory, the files are trusted only for this command.
            path = _get_record_path(run_directory)
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, orjson.dumps(sorted(trusted_files)), durable=False)
    return trusted_files


def is_trusted(reference: str, trusted_files: Collection[str]) -> bool:
    """Return whether the method or grader `reference` is built in, or is in an existing trusted file."""
    path = plugins.get_file_path(reference)
    return not plugins.is_custom(reference) or (str(path) in trusted_files and path.is_file())


def describe_untrusted_code(reference: str) -> str:
    path = plugins.get_file_path(reference)
    return (
        f"{path} is missing, or is not trusted for this run. If the file exists, `tts-async grade` runs it."
    )


def _get_record_path(run_directory: Path) -> Path:
    digest = stable_hash(ascii(run_directory.resolve()))
    return user_state_path("tts-async") / "trusted" / f"{digest:016x}.json"
