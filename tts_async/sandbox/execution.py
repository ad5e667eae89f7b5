"""Running programs in the sandbox, and collecting their output."""

import asyncio
import atexit
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from io import FileIO
from pathlib import Path
from types import CodeType

from anyio import to_thread

from tts_async.errors import InputError

_REQUIREMENTS = (
    "It needs Linux 5.13 or newer with Landlock enabled (add `landlock` to the kernel's `lsm=` parameter), "
    "and libseccomp (apt: libseccomp2). On macOS or Windows, use a Linux virtual machine."
)
_CHUNK_BYTES = 2**16
_CANCELLATION_POLL_SECONDS = 0.1
# With one arena, each thread does not reserve 64 MB of `memory_mb`.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"}

# Called before programs start, with the most seconds that they can take.
start_callbacks: list[Callable[[float], object]] = []


class SandboxError(InputError):
    """The sandbox is unavailable or has failed. This says nothing about the program."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The resources that one program may use. It cannot start another process."""

    cpu_seconds: float = 10
    wall_seconds: float = 60  # A backstop for a program that sleeps or waits.
    memory_mb: float = 2048
    disk_mb: float = 32
    output_mb: float = 16  # For stdout and stderr together.
    threads: float = 64


@dataclass(frozen=True, slots=True)
class Execution:
    """The result of running a program."""

    stdout: str
    stderr: str
    exit_code: int  # Negative if a signal ended the program.
    exceeded_limit: str | None = None  # The field of `Limits` for which the program was stopped.
    cpu_seconds: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and self.exceeded_limit is None


@dataclass(frozen=True, slots=True)
class Program:
    """Code to run, with its initial global `variables`. It has `channel`, if given, as file descriptor 4."""

    code: Sequence[str | CodeType]  # These parts run in order, in one namespace.
    limits: Limits
    stdin: str = ""
    variables: Mapping[str, object] = field(default_factory=dict)
    channel: FileIO | socket.socket | None = None


def run_code(source: str, stdin: str = "", **limits: float) -> Execution:
    """Run the Python program `source` in the sandbox with the input `stdin`, and wait for it to end.

    `limits` override the fields of `Limits`. Raise InputError if this machine cannot isolate the program.
    """
    return run_programs(Program([source], Limits(**limits), stdin))[0]


async def run_code_async(source: str, stdin: str = "", **limits: float) -> Execution:
    """Like `run_code`, in a thread. At most one program per core runs at a time, and the others wait.

    Cancellation ends the program.
    """
    stop_event = threading.Event()
    run_program = partial(run_programs, Program([source], Limits(**limits), stdin), stop_event=stop_event)
    async with _get_semaphore(asyncio.get_running_loop()):
        try:
            return (await to_thread.run_sync(run_program, abandon_on_cancel=True))[0]
        finally:
            stop_event.set()


@lru_cache(maxsize=1)
def _get_semaphore(_loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(os.process_cpu_count() or 1)


@lru_cache(maxsize=1)  # A failure is not cached.
def check_sandbox() -> None:
    """Raise SandboxError, with the requirements, unless this machine can run programs in the sandbox."""
    run_code("")


def run_programs(*programs: Program, stop_event: threading.Event | None = None) -> list[Execution]:
    """Run `programs` concurrently until the first one ends or `stop_event` is set. Return each one's result.

    A program's `channel` is closed in this process, so that its peer sees when the program ends.
    """
    for callback in start_callbacks:
        callback(programs[0].limits.wall_seconds)
    with ExitStack() as stack, selectors.PollSelector() as selector:
        processes = [_Process(program, selector, stack) for program in programs]
        while selector.get_map():
            for key, _ in selector.select(_CANCELLATION_POLL_SECONDS):
                key.data()
            if processes[0].result is not None or (stop_event and stop_event.is_set()):
                for process in processes:
                    process.stop()
        return [process.get_execution() for process in processes]


class _Supervisor:
    """The connection to a supervisor process."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise SandboxError(f"The sandbox for generated code is unavailable. {_REQUIREMENTS}")
        self.socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        import_root = str(Path(__file__).parents[2])
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-sPm", "tts_async.sandbox.supervisor", tempfile.gettempdir()],
                stdin=child_socket.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_ENVIRONMENT | {"PYTHONPATH": import_root},
                start_new_session=True,
            )
        self.receive()

    def receive(self) -> bytes:
        """Return the supervisor's next message. Raise SandboxError if it has exited."""
        with suppress(ConnectionError):
            if message := self.socket.recv(4096):
                return message
        cause = self.close().strip().rpartition("\n")[2] or "its supervisor was killed"
        raise SandboxError(f"The sandbox for generated code failed: {cause}\n{_REQUIREMENTS}")

    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> str:
        """End the supervisor and its program, and return the supervisor's error output."""
        if self.socket.fileno() < 0:
            return ""
        self.socket.close()
        return self._process.communicate()[1].decode(errors="replace")


_idle_supervisors: list[_Supervisor] = []
os.register_at_fork(after_in_child=_idle_supervisors.clear)


@atexit.register
def _close_idle_supervisors() -> None:
    while _idle_supervisors:
        _idle_supervisors.pop().close()


def _acquire_supervisor() -> _Supervisor:
    with suppress(IndexError):
        while not (supervisor := _idle_supervisors.pop()).is_running():
            supervisor.close()
        return supervisor
    return _Supervisor()


class _Process:
    """A running `program`. It registers its pipes in `selector`, each with the function that serves it."""

    def __init__(self, program: Program, selector: selectors.BaseSelector, stack: ExitStack) -> None:
        self._selector = selector
        self._outputs = (bytearray(), bytearray())
        self._remaining_bytes = int(program.limits.output_mb * 2**20)
        self._is_stopped = False
        self.result: tuple[str | None, int, float] | None = None
        self._supervisor = _acquire_supervisor()
        stack.callback(self._release_supervisor)
        with ExitStack() as child_files:
            child_stdin, stdin = _open_pipe(child_files, stack)
            stdout, child_stdout = _open_pipe(stack, child_files)
            stderr, child_stderr = _open_pipe(stack, child_files)
            child_code, code = _open_pipe(child_files, stack)
            descriptors = [file.fileno() for file in (child_stdin, child_stdout, child_stderr, child_code)]
            if program.channel:
                descriptors.append(program.channel.fileno())
                child_files.callback(program.channel.close)
            self._send_input(code, marshal.dumps((list(program.code), dict(program.variables))))
            self._send_input(stdin, program.stdin.encode(errors="replace"))
            limits = {name: float(getattr(program.limits, name)) for name in Limits.__slots__}
            socket.send_fds(self._supervisor.socket, [marshal.dumps(limits)], descriptors)
        selector.register(stdout, selectors.EVENT_READ, lambda: self._read_output(stdout, self._outputs[0]))
        selector.register(stderr, selectors.EVENT_READ, lambda: self._read_output(stderr, self._outputs[1]))
        selector.register(self._supervisor.socket, selectors.EVENT_READ, self._read_result)

    def stop(self) -> None:
        if self.result is None and not self._is_stopped:
            self._is_stopped = True
            with suppress(ConnectionError):  # `_read_result` reports a supervisor that has exited.
                self._supervisor.socket.send(b"stop")

    def get_execution(self) -> Execution:
        assert self.result is not None
        exceeded_limit, exit_code, cpu_seconds = self.result
        stdout, stderr = (output.decode(errors="replace") for output in self._outputs)
        exceeded_limit = "output_mb" if self._remaining_bytes < 0 else exceeded_limit
        return Execution(stdout, stderr, exit_code, exceeded_limit, cpu_seconds)

    def _send_input(self, pipe: FileIO, data: bytes) -> None:
        """Write `data` to `pipe` and close it. Whatever does not fit is written as the program reads."""
        remaining = memoryview(data)

        def write_available() -> None:
            nonlocal remaining
            try:
                remaining = remaining[pipe.write(remaining) or 0 :]
            except BrokenPipeError:
                remaining = remaining[:0]
            if not remaining:
                self._selector.unregister(pipe)
                pipe.close()

        os.set_blocking(pipe.fileno(), False)
        self._selector.register(pipe, selectors.EVENT_WRITE, write_available)
        write_available()

    def _read_output(self, pipe: FileIO, output: bytearray) -> None:
        chunk = pipe.read(_CHUNK_BYTES)
        output += chunk[: max(self._remaining_bytes, 0)]
        self._remaining_bytes -= len(chunk)
        if self._remaining_bytes < 0:
            self.stop()
        if not chunk:
            self._selector.unregister(pipe)

    def _read_result(self) -> None:
        self._selector.unregister(self._supervisor.socket)
        self.result = exceeded_limit, exit_code, _ = marshal.loads(self._supervisor.receive())
        # A program cannot send signals, so this one came from outside, such as from the out-of-memory killer.
        if exit_code == -signal.SIGKILL and not (exceeded_limit or self._is_stopped):
            raise SandboxError(
                "A sandboxed program was killed from outside. The machine may be out of memory."
            )

    def _release_supervisor(self) -> None:
        if self.result is None:  # An exception interrupted the program.
            self._supervisor.close()
        else:
            _idle_supervisors.append(self._supervisor)


def _open_pipe(reader_owner: ExitStack, writer_owner: ExitStack) -> tuple[FileIO, FileIO]:
    """Return the read and write ends of a new pipe. Each is closed when its owner exits."""
    reader, writer = os.pipe()
    return reader_owner.enter_context(FileIO(reader, "r")), writer_owner.enter_context(FileIO(writer, "w"))
