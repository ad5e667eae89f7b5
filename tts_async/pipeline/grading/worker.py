"""A grading worker process. It reads batches of tasks and writes one result line per finished task.

After a slow task, it reads a line with the number of remaining tasks to keep. Other workers get the rest.
"""

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any

import orjson

from tts_async.datasets.problem import Problem
from tts_async.graders.grader import Grader
from tts_async.graders.judge import Judge, JudgeQuestion
from tts_async.graders.registry import build_grader
from tts_async.plugins import describe_exception
from tts_async.sandbox.execution import start_callbacks
from tts_async.score import Score, to_score

_SLOW_TASK_SECONDS = 0.2
_MAX_MESSAGE_LENGTH = 500
_MAX_FEEDBACK_LENGTH = 2000  # Every answer has a copy in `grades`, which must fit in memory.


def serve_tasks(cpu_seconds: float, wall_seconds: float, memory_bytes: int) -> None:
    """Run tasks until the parent closes the socket. The time limits apply to each task."""
    # Standard output is a socket to the parent. Redirect it so that a grader's prints cannot reach it.
    requests, results = os.fdopen(os.dup(1), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # A lower limit is already in force.
        # Only the soft limit, because a sandboxed program may have a higher `memory_mb`.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    # The time that a grader waits for the sandbox is limited there.
    start_callbacks.append(lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds + wall_seconds))
    for line in requests:
        problems, tasks = orjson.loads(line)
        while tasks:
            grader_name, action, text, finish_reason, problem_index = tasks.pop(0)
            start_time = time.monotonic()
            try:
                grader = _load_grader(grader_name)
                start_time = time.monotonic()  # Loading the grader does not make a task slow.
                _set_timers(cpu_seconds, wall_seconds)
                problem = Problem.from_row(problems[problem_index])
                result = orjson.dumps(_run_action(grader, action, text, finish_reason, problem))
            except (Exception, SystemExit) as error:
                message = describe_exception(error, grader_name)
                result = orjson.dumps(("error", _truncate_text(message, _MAX_MESSAGE_LENGTH), None))
            _set_timers(0, 0)
            is_slow = time.monotonic() - start_time > _SLOW_TASK_SECONDS
            results.write(orjson.dumps((orjson.Fragment(result), is_slow), option=orjson.OPT_APPEND_NEWLINE))
            results.flush()
            if is_slow:
                del tasks[int(requests.readline() or 0) :]


def _set_timers(cpu_seconds: float, wall_seconds: float) -> None:
    """Set the time limits, or clear them with 0.

    The signals have no handler, so they kill the process even if the grader catches every exception.
    """
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, wall_seconds)


@cache
def _load_grader(name: str) -> Grader:
    grader = build_grader(name)
    grader.prepare()
    return grader


def _run_action(
    grader: Grader, action: str, text: str, finish_reason: str | None, problem: Problem
) -> tuple[str, str | None, tuple[float | None, bool | None, str] | None]:
    """Call the method `action` of `grader`, and return the fields of a `TaskResult` as JSON values."""
    if action in ("is_correct", "run_public_tests"):
        score = to_score(getattr(grader, action)(text, problem))
        return action, None, (score.value, score.passed, _truncate_text(score.feedback, _MAX_FEEDBACK_LENGTH))
    if action == "call":
        method, arguments = orjson.loads(text)
        return (
            action,
            orjson.dumps(_call_method(grader, problem, method, arguments), default=list).decode(),
            None,
        )
    if action == "extract":
        result = grader.for_problem(problem).extract(text, finish_reason)
    else:
        result = grader.canonical(text)
    if not isinstance(result, str | None):
        raise TypeError(f"{action} must return a string or None, not {result!r}")
    return action, result, None


def _call_method(grader: Grader, problem: Problem, method: str, arguments: dict[str, Any]) -> object:
    """Return the result of `can_grade`, or of a `method` of `Judge` with the JSON `arguments`."""
    if method == "can_grade":
        return bool(grader.can_grade(problem))
    assert isinstance(grader, Judge)
    if method == "question":
        return grader.question(arguments.pop("text"), arguments.pop("finish_reason"), problem, **arguments)
    if method == "values":
        values = grader.values(JudgeQuestion(*arguments["question"]), problem)
        return {name: str(value) for name, value in values.items()}
    return _read_verdict(grader, **arguments)


def _read_verdict(judge: Judge, reply: str, finish_reason: str | None) -> object:
    """Return the verdict in `reply`: a bool, the fields of a `Score`, or None if unreadable."""
    if (verdict := judge.verdict(reply, finish_reason)) is None:
        return None
    score = to_score(verdict)
    if not isinstance(verdict, Score) and score.passed is not None:
        return score.passed
    return score.value, score.passed, _truncate_text(score.feedback or reply, _MAX_FEEDBACK_LENGTH)


def _truncate_text(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text`, without lone surrogates, which JSON rejects."""
    return text[:max_length].encode(errors="replace").decode()


if __name__ == "__main__":
    serve_tasks(*orjson.loads(sys.argv[1]))
