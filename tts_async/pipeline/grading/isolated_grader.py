"""Proxies that call a custom grader's `can_grade` and `Judge` methods in a worker, under its time limits."""

from typing import Any

import orjson

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.graders.grader import Grader
from tts_async.graders.judge import Judge, JudgeQuestion
from tts_async.pipeline.grading.process_pool import (
    PLACEHOLDER_PROBLEM,
    BlockingWorker,
    GraderTask,
    TaskResult,
)
from tts_async.score import FAILURE_OUTCOMES, Score


class GraderCallError(InputError):
    """A method of a custom grader crashed or timed out. `outcome` says which."""

    def __init__(self, message: str, outcome: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class IsolatedGrader(Grader):
    """A proxy for the custom grader `name`. Its verdicts come from the process pool, not from this class."""

    def __init__(self, name: str, worker: BlockingWorker) -> None:
        self._name, self._worker = name, worker
        self._failures: dict[GraderTask, TaskResult] = {}  # So that each timeout is waited for only once.

    def is_correct(self, final: str, problem: Problem) -> bool:
        raise NotImplementedError

    def can_grade(self, problem: Problem) -> bool:
        return bool(self._call("can_grade", problem))

    def _call(self, method: str, problem: Problem, **arguments: object) -> Any:
        """Return the JSON result of `method`, or raise GraderCallError."""
        call_json = orjson.dumps([method, arguments], default=list).decode()
        task = GraderTask(self._name, "call", call_json, problem)
        result = self._failures.get(task) or self._worker.run_task(task)
        if result.outcome in FAILURE_OUTCOMES:
            self._failures[task] = result
            raise GraderCallError(f"{self._name} failed in {method}: {result.detail}", result.outcome)
        return orjson.loads(result.detail or "null")


class IsolatedJudge(IsolatedGrader, Judge):
    def question(
        self, text: str, finish_reason: str | None, problem: Problem, *, whole_reply: bool, audit: bool
    ) -> JudgeQuestion | bool:
        result = self._call(
            "question", problem, text=text, finish_reason=finish_reason, whole_reply=whole_reply, audit=audit
        )
        return result if isinstance(result, bool) else JudgeQuestion(*result)

    def values(self, question: JudgeQuestion, problem: Problem) -> dict[str, str]:
        return dict(self._call("values", problem, question=question))

    def verdict(self, reply: str, finish_reason: str | None) -> bool | Score | None:
        verdict = self._call("verdict", PLACEHOLDER_PROBLEM, reply=reply, finish_reason=finish_reason)
        return verdict if isinstance(verdict, bool | None) else Score(*verdict)


def isolate_grader(grader: Grader, name: str, worker: BlockingWorker) -> Grader:
    """Return a proxy for the custom `grader`, or `grader` itself if the proxy would call no custom code."""
    if isinstance(grader, Judge):
        return IsolatedJudge(name, worker)
    return grader if type(grader).can_grade is Grader.can_grade else IsolatedGrader(name, worker)
