"""`status.json`, in which a running process reports its progress. This module imports nothing heavy."""

import os
import socket
import time
from pathlib import Path
from typing import Any

import orjson

from tts_async.store.files import replace_file

type Status = dict[str, Any]

STATUS_FILE = "status.json"
# A writer that has not updated its status for this long is assumed to be dead.
HEARTBEAT_TIMEOUT_SECONDS = 30
_KILLED_ENDING = {
    "cause": "killed",
    "message": "The run's process was killed, or has stopped responding. The stored responses are kept; "
    "the command that started the run resumes it.",
}


def write_status(run_directory: Path, status: Status) -> None:
    """Write `status` to `run_directory`, with this process's ID, its host name and the current time."""
    heartbeat = {"pid": os.getpid(), "machine": socket.gethostname(), "updated": time.time()}
    content = orjson.dumps(status | heartbeat, option=orjson.OPT_INDENT_2)
    replace_file(run_directory / STATUS_FILE, content, durable=False)


def read_status(run_directory: Path) -> Status | None:
    """Return the status in `run_directory`, or None if it is missing, unreadable or left by a dead writer."""
    status = _read_status_file(run_directory)
    return status if status and not _is_abandoned(status) else None


def is_writer_dead(run_directory: Path) -> bool:
    """Return whether the last process that wrote to `run_directory` died without writing a final status."""
    status = _read_status_file(run_directory)
    return bool(status and _is_abandoned(status))


def read_ending(run_directory: Path) -> dict[str, str] | None:
    """Return the `cause` and `message` with which the last writer left the run incomplete, if it did."""
    if is_writer_dead(run_directory):
        return _KILLED_ENDING
    return (_read_status_file(run_directory) or {}).get("ending")


def _read_status_file(run_directory: Path) -> Status | None:
    try:
        status: Status = orjson.loads((run_directory / STATUS_FILE).read_bytes())
    except OSError, orjson.JSONDecodeError:
        return None
    return status


def _is_abandoned(status: Status) -> bool:
    """Return whether `status` says "running", but is too old or names a local process that has ended."""
    if status["state"] != "running":
        return False
    try:
        if status["machine"] == socket.gethostname():
            os.kill(status["pid"], 0)  # Signal 0 only checks that the process exists.
    except ProcessLookupError:
        return True
    except PermissionError:  # The process exists, and belongs to another user.
        pass
    return bool(time.time() - status["updated"] >= HEARTBEAT_TIMEOUT_SECONDS)
