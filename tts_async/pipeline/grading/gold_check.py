"""Grade each gold answer against itself, to find the problems that no reply can answer correctly."""

from collections.abc import Sequence

from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.graders.math import read_gold_answer
from tts_async.graders.notation import strip_box
from tts_async.graders.registry import build_grader
from tts_async.pipeline.grading.process_pool import GraderTask, open_pool, run_tasks

# The other graders accept answers that do not resemble the gold answer, such as programs.
_CHECKED_GRADERS = ("auto", "math", "choice", "amo")
_MAX_WORD_COUNT = 30  # Longer prose is compared word for word, which no reply would pass.


async def check_gold_answers(grader_name: str, problems: Sequence[Problem]) -> str | None:
    """Return a warning that names the `problems` whose boxed gold answer `grader_name` rejects, or None.

    Raise InputError if it rejects all of them.
    """
    labelled = [problem for problem in problems if problem.gold is not None]
    if not (failed := await _find_unanswerable_problems(grader_name, labelled)):
        return None
    failed_ids = format_quoted_list(problem.id for problem in failed)
    message = (
        f"benchmarks.{failed[0].benchmark}: the grader {grader_name} cannot accept a boxed answer to "
        f"{len(failed):,} of {len(labelled):,} problems: {failed_ids}. "
        f"The first has the gold answer {format_quoted_list([failed[0].gold])}. Write only the final value, "
        'with balanced braces, or set grader = "judge".'
    )
    if len(failed) == len(labelled):
        raise InputError(message)
    return message


async def require_answerable_problem(grader_name: str, problems: Sequence[Problem]) -> None:
    """Raise InputError if `grader_name` rejects all gold answers of `problems`.

    If it accepts the first, the others are not graded, so that a run starts quickly.
    """
    labelled = [problem for problem in problems if problem.gold is not None]
    if await _find_unanswerable_problems(grader_name, labelled[:1]):
        await check_gold_answers(grader_name, labelled)


async def _find_unanswerable_problems(grader_name: str, problems: Sequence[Problem]) -> list[Problem]:
    """Return the `problems` for which `grader_name` rejects a reply that boxes the gold answer."""
    if grader_name not in _CHECKED_GRADERS:
        return []
    grader = build_grader(grader_name)
    failed: list[Problem] = []
    tasks = []
    for problem in problems:
        gold = problem.gold or ""
        answer = strip_box(read_gold_answer(gold))
        final = grader.for_problem(problem).extract(f"\\boxed{{{answer}}}", "stop")
        # A plain answer that is extracted unchanged passes, so most files need no worker process.
        is_plain = gold.isalnum() and (problem.choices or grader_name != "choice")
        if not final or (_is_prose(answer) and not problem.is_multiple_choice):
            failed.append(problem)
        elif not (is_plain and final == gold):
            tasks.append(GraderTask(grader_name, "is_correct", final, problem))
    async with open_pool() as pool:
        for task, result in zip(tasks, await run_tasks(pool, tasks), strict=True):
            if not (result.score and result.score.passed):
                failed.append(task.problem)
    return failed


def _is_prose(answer: str) -> bool:
    """Return whether `answer` has too many words for a final answer. The limit is lower for several lines."""
    word_count = sum(word.isalpha() and len(word) > 1 for word in answer.split())
    return word_count > (_MAX_WORD_COUNT // 3 if "\n" in answer else _MAX_WORD_COUNT)
