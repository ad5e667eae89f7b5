"""A pool of worker processes that run grader code.

Tasks are sent in batches, but each has a separate timeout and result. A task that kills its process therefore
does not affect the others.
"""

import asyncio
import signal
import socket
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import cached_property
from threading import Lock
from typing import Literal, NamedTuple

import anyio
import orjson
from anyio.abc import Process, TaskGroup
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tts_async.datasets.problem import Problem
from tts_async.messages import TRUNCATED_REASONS
from tts_async.score import Score
from tts_async.utils.subprocesses import run_module
from tts_async.utils.tasks import open_task_group

# The time limits apply to each task, and the memory limit to each worker process.
CPU_SECONDS = 10.0
WALL_SECONDS = 30.0
MEMORY_BYTES = 2 << 30
_MAX_WORKERS = 32
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 256
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class GraderTask(NamedTuple):
    """One call of the method `action` of `grader` on `text`."""

    grader: str
    action: Literal["extract", "canonical", "is_correct", "run_public_tests", "call"]
    text: str  # For "call", the method and its arguments.
    problem: Problem
    finish_reason: str | None = None
    key: int = 0  # Identifies the task to the callback of `ProcessPool.submit`.

    @property
    def grader_finish_reason(self) -> str | None:
        """`finish_reason` as graders receive it: "length" for every kind of truncation."""
        return "length" if self.finish_reason in TRUNCATED_REASONS else self.finish_reason


class TaskResult(NamedTuple):
    outcome: str  # "error", "timeout", or the name of the action if it succeeded.
    detail: str | None = None  # The text that the grader returned, or the cause of a failure.
    score: Score | None = None  # The result of `is_correct` or `run_public_tests`.


PLACEHOLDER_PROBLEM = Problem("", "", "")  # For the tasks that do not depend on a problem.

type ResultCallback = Callable[[GraderTask, TaskResult], None]


class ProcessPool:
    """Worker processes, one per available core. Each starts when it receives its first task."""

    def __init__(self, task_group: TaskGroup, max_workers: int) -> None:
        self._task_group, self._max_workers = task_group, max_workers

    @cached_property
    def _worker_count(self) -> int:
        import joblib  # It takes 70 ms to import, and most runs generate without using their pool.

        return int(min(joblib.cpu_count(), self._max_workers))  # joblib respects container CPU quotas.

    @cached_property
    def _batches(self) -> asyncio.Queue[tuple[deque[GraderTask], ResultCallback]]:
        """The queue of batches. The tasks that consume it start on first access."""
        for _ in range(self._worker_count):
            self._task_group.start_soon(self._run_worker)
        return asyncio.Queue(2 * self._worker_count)

    async def submit(self, tasks: Sequence[GraderTask], on_result: ResultCallback) -> None:
        """Queue `tasks`, waiting for space if necessary. `on_result` is later called once per task."""
        # Aim for four batches per worker, so that a slow batch does not leave the others idle.
        batch_size = min(max(len(tasks) // (4 * self._worker_count), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        for start in range(0, len(tasks), batch_size):
            await self._batches.put((deque(tasks[start : start + batch_size]), on_result))

    async def drain(self) -> None:
        """Wait until all submitted tasks have a result."""
        await self._batches.join()

    async def _run_worker(self) -> None:
        """Send batches to one worker process, and replace the process whenever a task kills it."""
        tasks, on_result = await self._batches.get()
        while True:
            async with _start_worker() as (process, reader, writer):
                while await self._run_batch(reader, writer, tasks, on_result):
                    self._batches.task_done()
                    tasks, on_result = await self._batches.get()
                exit_code = await process.wait()
            on_result(tasks.popleft(), _describe_worker_exit(exit_code))
            if not tasks:
                self._batches.task_done()
                tasks, on_result = await self._batches.get()

    async def _run_batch(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        tasks: deque[GraderTask],
        on_result: ResultCallback,
    ) -> bool:
        """Send `tasks` to a worker, and remove each from the deque as its result arrives.

        Return False if the worker died, in which case the first remaining task is the one that killed it.
        """
        writer.write(_encode_batch(tasks))
        with suppress(ConnectionError):
            while tasks and (line := await reader.readline()).endswith(b"\n"):
                (outcome, detail, score_fields), was_slow = orjson.loads(line)
                on_result(tasks.popleft(), TaskResult(outcome, detail, score_fields and Score(*score_fields)))
                if was_slow:
                    self._share_tasks(tasks, on_result)
                    writer.write(b"%d\n" % len(tasks))
        return not tasks

    def _share_tasks(self, tasks: deque[GraderTask], on_result: ResultCallback) -> None:
        """Move the second half of `tasks` to the queue if that is empty, so that no worker stays idle."""
        if len(tasks) > 1 and self._batches.empty():
            shared_tasks = [tasks.pop() for _ in range(len(tasks) // 2)]
            self._batches.put_nowait((deque(reversed(shared_tasks)), on_result))


def _describe_worker_exit(exit_code: int) -> TaskResult:
    """Return the result of the task during which its worker exited with `exit_code`."""
    # A negative exit code is a signal number. These two come from the worker's timers.
    if -exit_code in (signal.SIGPROF, signal.SIGALRM):
        return TaskResult("timeout", "the grader exceeded its time limit")
    return TaskResult("error", f"the grading process exited with code {exit_code}")


@asynccontextmanager
async def open_pool(max_workers: int = _MAX_WORKERS) -> AsyncIterator[ProcessPool]:
    """Yield a pool of at most `max_workers` processes, which are killed when the context exits."""
    async with open_task_group() as task_group:
        yield ProcessPool(task_group, max_workers)
        task_group.cancel_scope.cancel()


@asynccontextmanager
async def _start_worker() -> AsyncIterator[tuple[Process, asyncio.StreamReader, asyncio.StreamWriter]]:
    """Start a worker, and yield the process with the reader and writer of its socket."""
    parent_socket, child_socket = socket.socketpair()
    limits = orjson.dumps([CPU_SECONDS, WALL_SECONDS, MEMORY_BYTES]).decode()
    with parent_socket, child_socket:
        async with run_module(
            "tts_async.pipeline.grading.worker",
            limits,
            stdout=child_socket.fileno(),
            stderr=subprocess.DEVNULL,
            env=_ENVIRONMENT,
        ) as process:
            child_socket.close()
            reader, writer = await asyncio.open_connection(sock=parent_socket.dup(), limit=MEMORY_BYTES)
            with closing(writer):
                yield process, reader, writer


def _encode_batch(tasks: Sequence[GraderTask]) -> bytes:
    """Return `tasks` as one JSON line. Each problem is sent once, and its tasks refer to it by index."""
    problems = dict.fromkeys(task.problem for task in tasks)
    indices = {problem: index for index, problem in enumerate(problems)}
    rows = [
        (task.grader, task.action, task.text, task.grader_finish_reason, indices[task.problem])
        for task in tasks
    ]
    return orjson.dumps(([problem.to_row() for problem in problems], rows), option=orjson.OPT_APPEND_NEWLINE)


class BlockingWorker:
    """A worker process for synchronous callers. A separate event loop, in another thread, serves it."""

    def __init__(self) -> None:
        self._lock, self._exit_stack = Lock(), ExitStack()
        self._connection: tuple[BlockingPortal, ProcessPool] | None = None

    def run_task(self, task: GraderTask) -> TaskResult:
        with self._lock:  # A `turn.once` step may call this from its thread.
            if self._connection is None:
                portal = self._exit_stack.enter_context(start_blocking_portal())
                pool = self._exit_stack.enter_context(portal.wrap_async_context_manager(open_pool(1)))
                self._connection = portal, pool
            portal, pool = self._connection
            return portal.call(run_tasks, pool, [task])[0]

    def close(self) -> None:
        with self._lock:
            self._exit_stack.close()


async def run_tasks(pool: ProcessPool, tasks: Sequence[GraderTask]) -> list[TaskResult]:
    """Return the results of `tasks` in order, without waiting for other tasks in `pool`."""
    if not tasks:
        return []
    results: dict[int, TaskResult] = {}
    done = anyio.Event()

    def store_result(task: GraderTask, result: TaskResult) -> None:
        results[task.key] = result
        if len(results) == len(tasks):
            done.set()

    await pool.submit([task._replace(key=index) for index, task in enumerate(tasks)], store_result)
    await done.wait()
    return [results[index] for index in range(len(tasks))]
