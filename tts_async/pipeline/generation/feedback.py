"""What a method learns by running code: `turn.run_code` and `turn.evaluate_answer`. Both are journalled."""

from collections.abc import Awaitable
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

from tts_async.errors import InputError
from tts_async.methods.method import Reply
from tts_async.pipeline.generation.steps import journal_step
from tts_async.sandbox.execution import Execution, check_sandbox, run_code_async
from tts_async.score import Score

if TYPE_CHECKING:
    from tts_async.pipeline.generation.turn import MethodTurn

_SCORE_NOTE = "grade_score"
_NO_ANSWER_SCORE = Score(None, False, "The reply has no complete program or final answer.")
_DRY_RUN_SCORE = Score(0.0, False, "The feedback on this answer. " * 10)


async def _decode_result[T](result_type: type[T], step: Awaitable[Any]) -> T:
    return result_type(*await step)


def run_code(turn: MethodTurn, source: str, stdin: str) -> Awaitable[Execution]:
    """Return an awaitable for the result of the program `source`, under the benchmark's limits."""
    check_sandbox()  # The dry run gets here, but skips the step.
    limits = turn.trajectory.prepared.benchmark.limits

    async def execute_program(source: str, stdin: str) -> tuple[object, ...]:
        return astuple(await run_code_async(source, stdin, **limits))

    step = journal_step(turn, "run_code", execute_program, (source, stdin), placeholder=("0\n", "", 0))
    return _decode_result(Execution, step)


def evaluate_answer(turn: MethodTurn, reply: Reply) -> Awaitable[Score]:
    """Return an awaitable for the score of `reply` from the public tests or the exposed grader."""
    trajectory = turn.trajectory
    prepared = trajectory.prepared
    if not prepared.benchmark.has_feedback:
        raise InputError(
            f"{prepared.experiment.method_name} calls turn.evaluate_answer, but benchmarks."
            f"{prepared.experiment.benchmark} gives methods no feedback. Use code problems, or set "
            "expose_grader = true if the score of your own grader is the objective."
        )
    prepared.uses_feedback = True
    public_tests_only = not prepared.benchmark.expose_grader

    async def compute_score(text: str, finish_reason: str) -> tuple[object, ...]:
        answer = Reply(text, finish_reason=finish_reason)
        score = await trajectory.extractor.score_reply(
            prepared.grader_name, trajectory.problem, answer, public_tests_only=public_tests_only
        )
        return astuple(score or _NO_ANSWER_SCORE)

    arguments = (reply.text, reply.finish_reason)
    step = journal_step(
        turn, "evaluate_answer", compute_score, arguments, placeholder=astuple(_DRY_RUN_SCORE)
    )
    return _decode_result(Score, step)


async def attach_score(turn: MethodTurn, reply: Reply) -> Reply:
    """Return `reply` with its score as a note, which is stored, so that a resumed policy sees it again."""
    score = await evaluate_answer(turn, reply)
    return replace(
        reply, notes={**reply.notes, _SCORE_NOTE: "" if score.value is None else repr(score.value)}
    )


def get_attached_score(reply: Reply) -> float | None:
    return float(note) if (note := reply.notes.get(_SCORE_NOTE)) else None
