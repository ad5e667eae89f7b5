"""Child processes that exit with their parent, even when the parent is killed with SIGKILL.

A child watches a pipe whose write end only its parent holds. Linux and macOS both close that end when the
parent exits for any reason.
"""

import fcntl
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import wait
from typing import IO

import anyio
from anyio.abc import Process


@asynccontextmanager
async def run_module(
    module: str,
    *arguments: str,
    stdout: int | IO[bytes] | None = subprocess.PIPE,
    stderr: int | IO[bytes] | None = None,
    env: Mapping[str, str] | None = None,
) -> AsyncIterator[Process]:
    """Run `python -m module arguments` until the context exits or this process dies, then kill it.

    The child has its own session, so Ctrl-C does not reach it and a server can respond during the shutdown
    grace period. Its stdin is the watched pipe, which `module` must not read. `env` extends the environment.
    """
    process = await anyio.open_process(
        # -P stops a file in the working directory, such as random.py, from shadowing a library.
        [sys.executable, "-P", "-m", __name__, module, *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, **(env or {})},
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    # Also stop grandchildren. multiprocessing's resource tracker ignores this and cleans up.
                    os.killpg(process.pid, signal.SIGTERM)
                    process.kill()
            await process.aclose()


def exit_with_parent() -> None:
    """Initialize a joblib or multiprocessing worker to exit with its parent, and to ignore Ctrl-C."""
    parent = multiprocessing.parent_process()
    if parent is None:  # The pool runs its work in the calling process.
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent.sentinel is None:  # joblib's workers are given no pipe.
        _exit_after_call(lambda: _wait_until_orphaned(parent.pid))
    else:
        _exit_when_closed(parent.sentinel)


def _wait_until_orphaned(parent_pid: int | None) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)


def _exit_when_closed(pipe: int) -> None:
    """Make this process exit when the write end of the file descriptor `pipe` is closed."""
    if sys.platform == "linux":
        # The kernel sends SIGKILL, which also stops a child that never releases the GIL.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    _exit_after_call(lambda: wait([pipe]))


def _exit_after_call(blocking_call: Callable[[], object]) -> None:
    """Run `blocking_call` in a daemon thread, and exit this process when it returns."""

    def wait_and_exit() -> None:
        blocking_call()
        os._exit(1)

    threading.Thread(target=wait_and_exit, name="parent-watch", daemon=True).start()


if __name__ == "__main__":
    _exit_when_closed(sys.stdin.fileno())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
