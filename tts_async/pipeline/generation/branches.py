"""Identities for the tasks that a method starts, which do not depend on the order in which replies arrive.

A branch is one task of one turn. It is identified by the branch that started it, and it knows only its causal
history: what it did itself, what preceded its start, and the histories of the tasks whose results it read.
"""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from tts_async.methods.method import Reply
from tts_async.utils.hashing import stable_hash

ROOT_ID = 0
# None outside a method's code, so that tasks started by the client are not branches.
current_branch: ContextVar[Branch | None] = ContextVar("current_branch", default=None)


class Branch:
    """The identity and causal history of one task of a turn."""

    __slots__ = ("_event_counts", "awaited_gather", "call_counts", "id", "parents")

    def __init__(self, branch_id: int = ROOT_ID, origin: Branch | None = None) -> None:
        self.id = branch_id
        self.call_counts: dict[int, int] = {branch_id: 0}  # A vector clock, by branch id.
        self.parents: set[int] = set()  # Slots of the previous state.
        # This branch's task, and the `asyncio.gather` future that it was last seen waiting for.
        self.awaited_gather: tuple[asyncio.Task[Any], object] | None = None
        self._event_counts: dict[object, int] = {}
        if origin:
            self.merge_history(origin)

    def count_event(self, event: object) -> int:
        """Return how often `event` has occurred in this branch, including this occurrence."""
        count = self._event_counts[event] = self._event_counts.get(event, 0) + 1
        return count

    def count_call(self) -> int:
        """Add a call to the history, and return the number of calls that causally precede it."""
        preceding = sum(self.call_counts.values())
        self.call_counts[self.id] += 1
        return preceding

    def merge_history(self, other: Branch) -> None:
        """Add the parents and calls in the causal history of `other` to the history of this branch."""
        self.parents |= other.parents
        for branch_id, count in other.call_counts.items():
            if count > self.call_counts.get(branch_id, 0):
                self.call_counts[branch_id] = count


class _BranchTask(asyncio.Task[Any]):
    """A task whose history is merged into the branch that reads its result."""

    branch: Branch

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        finally:
            if self.done() and (reader := current_branch.get()):
                reader.merge_history(self.branch)

    def result(self) -> Any:
        """Return the result, and merge this task's history into the current branch if that is reading it."""
        reader = current_branch.get()
        if reader and self.done() and (asyncio.current_task(self.get_loop()) or self._is_gathered_by(reader)):
            reader.merge_history(self.branch)
        return super().result()

    def add_done_callback(self, fn: Callable[[Any], object], /, *, context: Context | None = None) -> None:
        """Add `fn`, and check in the next loop iteration whether the caller is gathering this task."""
        loop = self.get_loop()
        if (reader := current_branch.get()) and (task := asyncio.current_task(loop)):
            loop.call_soon(self._record_gather, reader, task)
        super().add_done_callback(fn, context=copy_context() if context is None else context)

    def _record_gather(self, reader: Branch, task: asyncio.Task[Any]) -> None:
        # `gather` reads results in a callback. That counts as a read by its caller only if the caller awaited
        # it immediately: a `gather` left in the background finishes at an arbitrary point of its caller.
        # asyncio has no public API for the future that a task is suspended on. `capture_call_graph` does not
        # help: it lists the caller of `gather` as awaiting the children even if it is not suspended on them.
        # If a Python release renames `_fut_waiter` or `_children`, test_key_after_gather_is_pinned fails.
        waiter = getattr(task, "_fut_waiter", None)
        if self in _get_gathered_tasks(waiter):
            reader.awaited_gather = task, waiter

    def _is_gathered_by(self, reader: Branch) -> bool:
        """Return whether `reader` is still suspended on a `gather` that includes this task."""
        task, gather = reader.awaited_gather or (None, None)
        return getattr(task, "_fut_waiter", None) is gather and self in _get_gathered_tasks(gather)


def _get_gathered_tasks(future: object) -> Sequence[object]:
    return getattr(future, "_children", ())


def install_task_factory() -> None:
    """Make each task that a branch starts on the running loop a new branch. Other tasks are unaffected."""
    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _create_task:
        loop.set_task_factory(partial(_create_task, factory))


def _create_task(
    fallback: Callable[..., Any] | None, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> Any:
    """Create a task that is a new branch of the current one. Outside a branch, use `fallback`, if any."""
    if (origin := current_branch.get()) is None:
        if fallback:
            return fallback(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)
    signature = _describe_coroutine(coroutine)
    branch = Branch(stable_hash(origin.id, signature, origin.count_event(signature)), origin)
    context = options.pop("context", None)
    context = copy_context() if context is None else context.copy()
    context.run(current_branch.set, branch)
    task = _BranchTask(coroutine, loop=loop, context=context, **options)
    task.branch = branch
    return task


def _describe_coroutine(coroutine: object) -> int:
    """Hash the function name and the immutable arguments of a coroutine that has not started.

    Start order alone cannot identify a task: `asyncio.as_completed` starts coroutines in the order of a set.
    """
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return 0
    code = frame.f_code
    arguments = tuple(value for name, value in frame.f_locals.items() if name not in code.co_freevars)
    return stable_hash(code.co_name, _describe_argument(arguments))


def _describe_argument(value: object) -> object:
    """Return a form of `value` that is the same in every run, or None for an unsupported type."""
    if isinstance(value, Reply):
        return value.call_key or ascii(value.text)
    if isinstance(value, tuple):
        return [_describe_argument(item) for item in value]
    return ascii(value) if isinstance(value, str | int | float) else None
