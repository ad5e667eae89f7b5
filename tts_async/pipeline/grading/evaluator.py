"""Grading during generation, for the methods and policies that may see its result."""

import asyncio

from tts_async.pipeline.grading.process_pool import GraderTask, ProcessPool, TaskResult
from tts_async.score import FAILURE_OUTCOMES
from tts_async.utils.hashing import stable_hash

_MAX_CACHED_RESULTS = 10_000


class Evaluator:
    """Runs grader tasks in `pool`. Equal tasks share one result, because a stuck loop repeats its program."""

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._results: dict[int, asyncio.Future[TaskResult]] = {}

    async def run_task(self, task: GraderTask) -> TaskResult:
        # With the action in the key, a verdict of the hidden tests is never returned as public feedback.
        problem = task.problem
        key = stable_hash(task.action, problem.benchmark, problem.id, problem.question, task.text)
        if (future := self._results.get(key)) is None:
            if len(self._results) >= _MAX_CACHED_RESULTS:
                del self._results[next(iter(self._results))]
            future = self._results[key] = asyncio.Future()
            # Other callers may wait for this result, so cancelling this one must not cancel the submission.
            await asyncio.shield(self._pool.submit([task], lambda _, result: future.set_result(result)))
        result = await asyncio.shield(future)
        if result.outcome in FAILURE_OUTCOMES:
            self._results.pop(key, None)
        return result
