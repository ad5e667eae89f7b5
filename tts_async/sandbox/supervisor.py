"""A process that forks, confines and watches one program at a time. It exits when its socket closes.

A forked child can read this process's memory, so programs and their input never pass through it: a request
has only the limits and some file descriptors.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import linecache
import marshal
import math
import os
import random
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from tts_async.sandbox.isolation import Isolation

_POLL_SECONDS = 0.02
_WAKEUP_SIGNALS = (signal.SIGCHLD, signal.SIGIO)  # The child has exited, or the socket is readable.
_FILE_OVERHEAD_BYTES = 4096  # Counted for each file, so that empty files are limited too.
_PROGRAM_DESCRIPTOR = 3  # After stdin, stdout and stderr. A channel to another program may follow it.
_PROGRAM_FILE = "<program>"
# A child inherits these. It could not read this package, and programs often import the others.
_PRELOADED_MODULES = (
    "bisect copy datetime decimal heapq json statistics string typing tts_async.sandbox.function_tests"
)
# Unlike `os.fork`, it runs no Python handlers, which would reseed `random` and double the cost of a fork.
# The others only repair the state of threads, and this process has one thread.
_fork = ctypes.PyDLL(None, use_errno=True).fork


def serve_requests(control: socket.socket) -> None:
    """Run the program of each request on `control`, and reply with its result, until `control` closes."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _WAKEUP_SIGNALS)
    fcntl.fcntl(control, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(control, fcntl.F_SETFL, os.O_ASYNC)
    with tempfile.TemporaryDirectory(prefix="tts-async-sandbox-", dir=sys.argv[1]) as directory:
        isolation = Isolation(directory)
        _prepare_interpreter(directory)
        with suppress(ConnectionError):
            control.send(b"ready")
            while (request := socket.recv_fds(control, 4096, 8))[0]:
                message, descriptors, *_ = request
                if descriptors:  # Otherwise it is a request to stop a program that has already ended.
                    result = _supervise_program(control, isolation, marshal.loads(message), descriptors)
                    control.send(marshal.dumps(result))


def _prepare_interpreter(directory: str) -> None:
    """Set the state that every program inherits, with `directory` as its working directory."""
    for name in _PRELOADED_MODULES.split():
        importlib.import_module(name)
    os.environ.clear()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.chdir(directory)
    tempfile.tempdir = directory
    # Like the pipes of a program, this process's standard streams are not seekable.
    for descriptor, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        stream = open(descriptor, mode, encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})
    sys.argv = [_PROGRAM_FILE]
    random.seed(0)  # So that a program has the same grade every time.
    atexit._clear()
    gc.freeze()


def _supervise_program(
    control: socket.socket, isolation: Isolation, limits: dict[str, Any], descriptors: list[int]
) -> tuple[str | None, int, float]:
    """Run a program, and return the name of the limit that it exceeded, its exit code and its CPU seconds."""
    setup_reader, setup_writer = os.pipe()
    if (pid := _fork()) == 0:
        _run_child(isolation, limits, descriptors, setup_writer)
    if pid < 0:
        raise OSError(ctypes.get_errno(), f"fork failed: {os.strerror(ctypes.get_errno())}")
    for descriptor in (*descriptors, setup_writer):
        os.close(descriptor)
    try:
        exceeded = _watch_child(pid, control, limits)
    finally:
        os.kill(pid, signal.SIGKILL)
        _, status, usage = os.wait4(pid, 0)
    if setup_error := os.read(setup_reader, 4096):
        raise OSError(setup_error.decode(errors="replace"))
    os.close(setup_reader)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    file_names = os.listdir()  # noqa: PTH208
    if cpu_seconds > limits["cpu_seconds"]:
        exceeded = "cpu_seconds"
    elif file_names and _is_disk_exceeded(limits):
        exceeded = "disk_mb"
    for name in file_names:
        Path(name).unlink()
    return exceeded, os.waitstatus_to_exitcode(status), cpu_seconds


def _watch_child(pid: int, control: socket.socket, limits: dict[str, Any]) -> str | None:
    """Wait until process `pid` exits, `control` is readable, or a limit is exceeded. Return that limit."""
    deadline = time.monotonic() + limits["wall_seconds"]
    while not select.select([control], [], [], 0)[0]:
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        if signal.sigtimedwait(_WAKEUP_SIGNALS, _POLL_SECONDS):
            continue
        if time.clock_gettime(_get_cpu_clock(pid)) > limits["cpu_seconds"]:
            return "cpu_seconds"
        if (overdue_seconds := time.monotonic() - deadline) > 0 and overdue_seconds > _read_queue_seconds(
            pid
        ):
            return "wall_seconds"
        # A directory has two links, and one more for each subdirectory.
        if Path(f"/proc/{pid}/task").stat().st_nlink - 2 > limits["threads"]:
            return "threads"
        if _is_disk_exceeded(limits, _measure_deleted_files(pid, limits["disk_mb"] * 2**20)):
            return "disk_mb"
    return None


def _get_cpu_clock(pid: int) -> int:
    """Return the id of the CPU-time clock of process `pid`, as clock_getcpuclockid(3) does."""
    return ~pid << 3 | 2


def _read_queue_seconds(pid: int) -> float:
    """Return how long process `pid` has waited for a core. A busy machine must not change its result."""
    with suppress(OSError):  # The kernel keeps no such statistics.
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return 0


def _measure_deleted_files(pid: int, max_file_bytes: float) -> float:
    """Return the size of the temporary files that process `pid` has deleted, but keeps open or mapped.

    The size of a file that is only mapped cannot be read, so it counts as `max_file_bytes`.
    """
    prefix, sizes_by_inode = bytes(Path.cwd()) + b"/", dict[int, float]()
    try:
        for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
            if line.endswith(b" (deleted)") and prefix in line:
                sizes_by_inode[int(line.split()[4])] = max_file_bytes
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if (status := link.stat()).st_nlink == 0 and bytes(link.readlink()).startswith(prefix):
                    sizes_by_inode[status.st_ino] = status.st_size
    except OSError:  # The process is exiting.
        return 0
    return sum(sizes_by_inode.values())


def _is_disk_exceeded(limits: dict[str, Any], deleted_bytes: float = 0) -> bool:
    remaining_bytes: float = limits["disk_mb"] * 2**20 - deleted_bytes
    with os.scandir() as files:
        for file in files:
            with suppress(FileNotFoundError):
                remaining_bytes -= file.stat().st_size + _FILE_OVERHEAD_BYTES
            if remaining_bytes < 0:
                break
    return remaining_bytes < 0


def _run_child(
    isolation: Isolation, limits: dict[str, Any], descriptors: list[int], setup_writer: int
) -> NoReturn:
    """Confine this forked process, run the program, and exit. A failure to confine goes to `setup_writer`."""
    exit_code = 1
    try:
        try:
            # The kernel's limit is only a backstop for the supervisor's. It counts timer ticks, which can
            # overstate the CPU time by 20% on a busy machine.
            cpu_seconds = math.ceil(3 * limits["cpu_seconds"]) + 1
            isolation.confine(cpu_seconds, int(limits["memory_mb"] * 2**20), int(limits["disk_mb"] * 2**20))
        except Exception as error:
            os.write(setup_writer, str(error).encode() or b"unknown error")
            raise
        os.close(setup_writer)
        # The descriptors are in ascending order and above 2, so none is overwritten before it is copied.
        for target, descriptor in enumerate(descriptors):
            os.dup2(descriptor, target)
        os.closerange(len(descriptors), 1024)
        exit_code = _run_program()
    finally:
        os._exit(exit_code)


def _run_program() -> int:
    """Run the program as `python program.py` would, and return its exit code."""
    with open(_PROGRAM_DESCRIPTOR, "rb", buffering=0) as pipe:
        code, variables = marshal.loads(pipe.readall())
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module).update(variables, __file__=_PROGRAM_FILE)
    sys.modules[module.__name__] = module  # Dataclasses look up their module, which `variables` may rename.
    exit_code = _execute_code(code, vars(module))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    vars(module).clear()  # Flushes the program's own files.
    return exit_code


def _execute_code(parts: list[str | CodeType], namespace: dict[str, Any]) -> int:
    try:
        for code in parts:
            if isinstance(code, str):
                linecache.cache[_PROGRAM_FILE] = (len(code), None, code.splitlines(True), _PROGRAM_FILE)
                code = compile(code, _PROGRAM_FILE, "exec")
            exec(code, namespace)
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        # The first frame is this function's.
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0


if __name__ == "__main__":
    serve_requests(socket.socket(fileno=0))
