"""A pass over stored answers that extracts their final answers and sends new ones to the workers."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import anyio
import polars as pl
from anyio import to_thread

from tts_async.datasets.problem import Problem
from tts_async.graders.judge import Judge
from tts_async.messages import is_non_answer
from tts_async.pipeline.grading.answers import Answer, ProblemContext, StoredAnswers
from tts_async.pipeline.grading.final_answer_extractor import (
    Extraction,
    FinalAnswerExtractor,
    resolve_canonical_form,
    shorten_for_storage,
)
from tts_async.pipeline.grading.isolated_grader import GraderCallError
from tts_async.pipeline.grading.judging import OUTCOME_BY_VERDICT, JudgeQuery, prepare_judge_query
from tts_async.pipeline.grading.model_extraction import (
    build_extractor_query,
    needs_extractor,
    parse_extractor_reply,
)
from tts_async.pipeline.grading.process_pool import (
    GraderTask,
    ProcessPool,
    TaskResult,
    open_pool,
)
from tts_async.score import FAILURE_OUTCOMES
from tts_async.session.session import Session
from tts_async.utils.hashing import stable_hash
from tts_async.utils.tasks import open_task_group


class _PartialGrade(NamedTuple):
    """What is known about an answer before the workers, the judge and the extractor have responded."""

    key: int
    final: str | None = None
    outcome: str | None = None  # Set only if neither a worker nor the judge is needed.
    canonical_key: int | None = None  # The row of `verdicts` with the canonical form, unless that is `final`.
    verdict_key: int | None = None  # The row of `verdicts` with the verdict.
    question: int | None = None  # The key of the judge's query.
    extractor_question: int | None = None  # The key of the extractor's query, if the answer waits for one.


_PARTIAL_GRADE_SCHEMA = pl.Schema(
    {name: pl.String if name in ("final", "outcome") else pl.Int64 for name in _PartialGrade._fields}
)


class RuleGradingPass:
    """One pass that extracts final answers, runs the rule graders and identifies the model queries needed."""

    def __init__(
        self, session: Session, answers: StoredAnswers, extractor_replies: Mapping[int, str | None] = {}
    ) -> None:
        """`extractor_replies` maps answer keys to the extractor's replies, for a second pass."""
        self._session = session
        self._answers = answers
        self._extractor_replies = extractor_replies
        self._partial_grades = [pl.DataFrame(schema=_PARTIAL_GRADE_SCHEMA)]
        self._known_keys: set[int] = set()  # The rows of `verdicts` that are stored or requested.
        self._new_tasks: list[GraderTask] = []  # Not yet submitted to the workers.
        self.first_failure: str | None = None

    async def run(self, keys: pl.Series) -> pl.DataFrame:
        """Return a partial grade for each answer in `keys`, or for those reached before an interrupt."""
        stored_verdicts = (
            self._session.run.open_table("verdicts").scan().filter(~pl.col("outcome").is_in(FAILURE_OUTCOMES))
        )
        self._known_keys.update((await to_thread.run_sync(stored_verdicts.select("key").collect))["key"])
        async with open_task_group() as task_group, open_pool() as pool:
            task_group.start_soon(self._cancel_if_interrupted, task_group.cancel_scope)
            await self._process_answers(keys, pool)
            task_group.cancel_scope.cancel()
        self._known_keys = set()
        return pl.concat(self._partial_grades)

    async def _cancel_if_interrupted(self, cancel_scope: anyio.CancelScope) -> None:
        while not self._session.interrupted:
            await anyio.sleep(0.1)
        cancel_scope.cancel()

    async def _process_answers(self, keys: pl.Series, pool: ProcessPool) -> None:
        extractor = FinalAnswerExtractor(pool, self._log_failure)
        batches = self._answers.iter_batches(keys)
        with self._session.progress.track_task("Grading", len(keys)) as advance:
            while (batch := await to_thread.run_sync(next, batches, None)) is not None:
                extractions = await self._extract_finals(extractor, batch)
                self._partial_grades.append(await to_thread.run_sync(self._grade_batch, batch, extractions))
                await pool.submit(self._new_tasks, self._store_verdict)
                self._new_tasks = []
                advance(len(batch))
            await pool.drain()

    async def _extract_finals(self, extractor: FinalAnswerExtractor, batch: list[Answer]) -> list[Extraction]:
        """Return the extraction of each answer in `batch`, and log those that failed."""
        tasks = [
            GraderTask(context.config.grader_name, "extract", text, context.problem, finish_reason)
            for _, context, text, finish_reason, _ in batch
        ]
        extractions = await extractor.extract_batch(tasks)
        for task, (_, failure) in zip(tasks, extractions, strict=True):
            if failure:
                self._log_failure(task.problem, failure.detail)
        return extractions

    def _grade_batch(self, batch: list[Answer], extractions: list[Extraction]) -> pl.DataFrame:
        rows = list(map(self._grade_answer, batch, extractions, strict=True))
        return pl.DataFrame(rows, _PARTIAL_GRADE_SCHEMA, orient="row")

    def _grade_answer(self, answer: Answer, extraction: Extraction) -> _PartialGrade:
        """Return the partial grade of `answer`, given the `extraction` by the grader's rules."""
        problem, final = answer.context.problem, extraction.final
        if is_non_answer(answer.finish_reason) and not answer.given_correct:
            cause = f"the stored response is not an answer: its finish_reason is {answer.finish_reason}"
            self._log_failure(problem, cause)
            return _PartialGrade(answer.key, outcome="error")
        outcome = None
        if extraction.failure:
            outcome = extraction.failure.outcome
        elif needs_extractor(answer, final):
            if answer.key not in self._extractor_replies:
                return _PartialGrade(answer.key, extractor_question=build_extractor_query(answer).key)
            if reply := self._extractor_replies[answer.key]:
                final = parse_extractor_reply(reply, answer) or final
            else:
                self._log_failure(
                    problem, "the extractor's reply was empty or truncated. Raise its max_tokens"
                )
                outcome = "error"
        if answer.given_correct is not None:
            outcome = OUTCOME_BY_VERDICT[answer.given_correct]
        canonical_key = self._request_canonical_form(answer.context, final) if final else None
        grade = _PartialGrade(
            answer.key, shorten_for_storage(final) if final else None, outcome, canonical_key
        )
        return grade if outcome else self._request_verdict(grade, answer, final)

    def _request_verdict(self, grade: _PartialGrade, answer: Answer, final: str | None) -> _PartialGrade:
        """Return `grade` with the outcome of `answer`, or with the key of its pending verdict."""
        context = answer.context
        try:
            if not context.is_gradable:
                return grade._replace(outcome="no_gold")
            if isinstance(context.config.grader, Judge):
                if isinstance(query := prepare_judge_query(answer), JudgeQuery):
                    return grade._replace(question=query.key)
                return grade._replace(outcome=OUTCOME_BY_VERDICT[query])
        except GraderCallError as error:
            self._log_failure(context.problem, str(error))
            return grade._replace(outcome=error.outcome)
        if not final:
            return grade._replace(outcome="wrong")
        key = stable_hash(context.key, final)
        self._queue_task(key, "is_correct", final, context)
        return grade._replace(verdict_key=key)

    def _request_canonical_form(self, context: ProblemContext, final: str) -> int | None:
        """Return the key of the `verdicts` row for the canonical form of `final`, if it needs one."""
        if context.config.grader_name == "program":  # A program's digest is already canonical.
            return None
        key = stable_hash(context.config.code_version, final)
        self._queue_task(key, "canonical", final, context)
        return key

    def _queue_task(
        self, key: int, action: Literal["canonical", "is_correct"], final: str, context: ProblemContext
    ) -> None:
        """Queue a worker task for `final`, unless its result is already stored or requested under `key`."""
        if key not in self._known_keys:
            self._known_keys.add(key)
            self._new_tasks.append(
                GraderTask(context.config.grader_name, action, final, context.problem, key=key)
            )

    def _store_verdict(self, task: GraderTask, result: TaskResult) -> None:
        """Append `result` to `verdicts`. A failed `canonical` task stores a fallback canonical form."""
        outcome, detail, score = result
        row: dict[str, object] = {"key": task.key, "outcome": outcome, "detail": detail}
        if task.action == "canonical":
            if outcome in FAILURE_OUTCOMES:
                self._session.log.warning("no canonical form", grader=task.grader, cause=detail)
            row.update(outcome="canonical", detail=resolve_canonical_form(task.text, result))
        elif score is None:
            self._log_failure(task.problem, detail)
        else:
            row.update(
                outcome=OUTCOME_BY_VERDICT[score.passed],
                grade_score=score.value,
                feedback=score.feedback or None,
            )
        self._session.writer.append("verdicts", row)

    def _log_failure(self, problem: Problem, cause: str | None) -> None:
        self._session.log.warning("not graded", benchmark=problem.benchmark, problem=problem.id, cause=cause)
        self.first_failure = self.first_failure or f"{problem.benchmark} {problem.id!r}: {cause!r}"
