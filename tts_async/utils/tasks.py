"""Task groups that raise plain exceptions instead of exception groups."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Yield an anyio task group that raises its first exception unwrapped, so `except TtsError` works."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as group:
        error = get_first_exception(group)
    else:
        return
    raise error  # Outside the `except` block, so that the traceback does not show the group as its context.


def get_first_exception(error: BaseException) -> BaseException:
    """Return the first leaf of the exception group `error`, or `error` itself if it is not a group."""
    return get_first_exception(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
