"""The extraction of final answers, shared by generation, the server and the grade stage.

A custom `extract` may hang or crash, so it runs only in a worker process, under the pool's time limits. The
built-in rules take linear time and run in this process: in a thread, unless there is little text.
"""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from functools import cache
from typing import NamedTuple

from anyio import to_thread

from tts_async import plugins
from tts_async.datasets.problem import Problem
from tts_async.graders.grader import Grader
from tts_async.graders.layout import normalize_layout
from tts_async.graders.registry import FunctionGrader, build_grader
from tts_async.methods.method import Reply
from tts_async.pipeline.grading.evaluator import Evaluator
from tts_async.pipeline.grading.process_pool import (
    PLACEHOLDER_PROBLEM,
    BlockingWorker,
    GraderTask,
    ProcessPool,
    TaskResult,
    open_pool,
    run_tasks,
)
from tts_async.score import FAILURE_OUTCOMES, Score
from tts_async.utils.hashing import stable_hash

# Longer final answers, such as grids, are stored as a prefix and a hash, so that `grades` fits in memory.
MAX_STORED_LENGTH = 200
# In characters. The built-in rules read this much in at most about a millisecond, usually in far less.
_MAX_INLINE_LENGTH = 10_000
_WORKER_COUNT = 4
_MAX_CACHED_FORMS = 10_000
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # Already canonical for every built-in grader.

# Takes the problem and the cause of a failed extraction.
type FailureCallback = Callable[[Problem, str | None], None]


class GraderError(Exception):
    """A grader crashed or timed out during generation."""


class Extraction(NamedTuple):
    """The `final` answer of a reply, if it has one, or the `failure` of a custom grader that read it."""

    final: str | None
    failure: TaskResult | None = None


class FinalAnswerExtractor:
    """Extracts final answers and their canonical forms. Graders are identified by their names in the job.

    `resolve_final` passes failures to `on_failure`. If that is None, failures are discarded: a custom grader
    cannot be expected to handle the mock replies of a dry run.
    """

    def __init__(
        self, pool: ProcessPool, on_failure: FailureCallback | None, feedback_pool: ProcessPool | None = None
    ) -> None:
        self._pool, self._on_failure = pool, on_failure
        self._evaluator = Evaluator(feedback_pool or pool)
        self._get_grader = cache(build_grader)
        self._blocking_worker = BlockingWorker()
        self._canonical_forms: dict[int, str] = {}

    def close(self) -> None:
        self._blocking_worker.close()

    async def start_workers(self, grader: str) -> None:
        """Start the processes for `grader` now. That takes seconds, which a later deadline may not allow."""
        for _ in range(_WORKER_COUNT):
            task = GraderTask(grader, "canonical", "x", PLACEHOLDER_PROBLEM)
            await self._pool.submit([task], lambda *_: None)

    def can_extract_inline(self, grader: str, text: str) -> bool:
        """Return whether `extract_blocking` is fast enough for the event loop."""
        return len(text) <= _MAX_INLINE_LENGTH and not self._needs_worker(grader)

    async def extract_batch(self, tasks: Sequence[GraderTask]) -> list[Extraction]:
        """Return the result of each of `tasks`, whose action must be `extract`."""
        if len(tasks) == 1 and self.can_extract_inline(tasks[0].grader, tasks[0].text):
            return self._apply_builtin_rules(tasks)
        custom_graders = set(filter(self._needs_worker, {task.grader for task in tasks}))
        worker_tasks = [task for task in tasks if task.grader in custom_graders]
        local_tasks = [task for task in tasks if task.grader not in custom_graders]
        worker_results = map(self._parse_result, await run_tasks(self._pool, worker_tasks))
        local_results = iter(
            await to_thread.run_sync(self._apply_builtin_rules, local_tasks) if local_tasks else ()
        )
        # Merge the two sequences back into the order of `tasks`.
        return [next(worker_results if task.grader in custom_graders else local_results) for task in tasks]

    def extract_blocking(self, task: GraderTask) -> Extraction:
        """Return the result of `task`, for a caller that cannot await. It may block up to the time limit."""
        if self._needs_worker(task.grader):
            return self._parse_result(self._blocking_worker.run_task(task))
        return self._apply_builtin_rules([task])[0]

    def resolve_final(self, problem: Problem, extraction: Extraction) -> str | None:
        """Return the final answer of `extraction`. If it failed, report that and return None."""
        if extraction.failure and self._on_failure:
            self._on_failure(problem, extraction.failure.detail)
        return extraction.final

    async def extract_final_answer(
        self, grader: str, problem: Problem, text: str, finish_reason: str | None
    ) -> str | None:
        """Return the final answer that `grader` finds in `text`, or None if it finds none or fails."""
        task = GraderTask(grader, "extract", text, problem, finish_reason)
        (extraction,) = await self.extract_batch([task])
        return self.resolve_final(problem, extraction)

    async def canonicalize_answer(self, grader: str, final: str) -> str:
        """Return the canonical form of `final` under `grader`."""
        if _INTEGER.fullmatch(final) and not plugins.is_custom(grader):
            return final
        if (key := stable_hash(grader, final)) in self._canonical_forms:
            return self._canonical_forms[key]
        (result,) = await run_tasks(self._pool, [GraderTask(grader, "canonical", final, PLACEHOLDER_PROBLEM)])
        if len(self._canonical_forms) >= _MAX_CACHED_FORMS:
            self._canonical_forms.clear()
        form = self._canonical_forms[key] = resolve_canonical_form(final, result)
        return form

    async def read_vote(self, grader: str, problem: Problem, reply: Reply) -> str | None:
        """Return the canonical final answer of `reply`, so that 0.5 and 1/2 are the same vote."""
        final = await self.extract_final_answer(grader, problem, reply.text, reply.finish_reason)
        return final and await self.canonicalize_answer(grader, final)

    async def score_reply(
        self, grader: str, problem: Problem, reply: Reply, *, public_tests_only: bool = False
    ) -> Score | None:
        """Return the score that `grader` gives to `reply`, or None if `reply` has no final answer.

        Raise GraderError if the grader crashes or times out.
        """
        if not (final := await self.extract_final_answer(grader, problem, reply.text, reply.finish_reason)):
            return None
        task = GraderTask(grader, "run_public_tests" if public_tests_only else "is_correct", final, problem)
        result = await self._evaluator.run_task(task)
        if result.score is None:
            raise GraderError(result.detail)
        return result.score

    def _needs_worker(self, grader: str) -> bool:
        """Return whether extraction with `grader` runs custom code."""
        if not plugins.is_custom(grader):
            return False
        if (grader_class := type(self._get_grader(grader))) is FunctionGrader:
            return False
        return grader_class.extract != Grader.extract or grader_class.for_problem != Grader.for_problem

    def _apply_builtin_rules(self, tasks: Sequence[GraderTask]) -> list[Extraction]:
        """Run the extraction `tasks` in this process. No task's grader may have custom extraction code."""
        graders: dict[int, Grader] = {}  # By the id of the problem, whose benchmark determines the grader.
        extractions = []
        for task in tasks:
            if (grader := graders.get(id(task.problem))) is None:
                grader = graders[id(task.problem)] = self._get_grader(task.grader).for_problem(task.problem)
            extractions.append(Extraction(grader.extract(task.text, task.grader_finish_reason) or None))
        return extractions

    def _parse_result(self, result: TaskResult) -> Extraction:
        if result.outcome in FAILURE_OUTCOMES:
            return Extraction(None, result if self._on_failure else None)
        return Extraction(result.detail or None)


@asynccontextmanager
async def open_extractor(on_failure: FailureCallback | None) -> AsyncIterator[FinalAnswerExtractor]:
    """Yield an extractor whose worker processes start on demand and end with the context."""
    async with open_pool(_WORKER_COUNT) as pool, open_pool() as feedback_pool:
        with closing(FinalAnswerExtractor(pool, on_failure, feedback_pool)) as extractor:
            yield extractor


def resolve_canonical_form(final: str, result: TaskResult | None = None) -> str:
    """Return the canonical form to store for `final`, given the `result` of its `canonical` task.

    If that task failed or did not run, only the layout of `final` is normalised. Its verdict is not affected.
    """
    form = result.detail if result and result.outcome not in FAILURE_OUTCOMES else None
    return shorten_for_storage(form or normalize_layout(final))


def shorten_for_storage(final: str) -> str:
    """Return `final`, or a prefix and a hash of it if it is longer than MAX_STORED_LENGTH."""
    if len(final) <= MAX_STORED_LENGTH:
        return final
    return f"{final[: MAX_STORED_LENGTH - 20]}… #{stable_hash(final):016x}"
