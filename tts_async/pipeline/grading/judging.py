"""Verdicts from the judge model, and the audit of a sample of them by a second judge."""

from typing import NamedTuple

import polars as pl
from anyio import to_thread

from tts_async.graders.judge import Judge, JudgeQuestion
from tts_async.pipeline.grading.answers import Answer, StoredAnswers
from tts_async.pipeline.grading.model_queries import ModelQuery, run_queries
from tts_async.score import to_score
from tts_async.session.session import Session
from tts_async.store.schemas import FILE_TABLES
from tts_async.store.snapshot import create_empty_frame
from tts_async.utils.hashing import stable_hash

OUTCOME_BY_VERDICT = {True: "correct", False: "wrong", None: "scored"}
# `judge_feedback` is null exactly if the verdict is boolean or unreadable.
JUDGED_SCHEMA = pl.Schema(
    {"question": pl.Int64, "judge_outcome": pl.String, "judge_score": pl.Float64, "judge_feedback": pl.String}
)


class JudgeQuery(NamedTuple):
    """A question for the judge `model`."""

    key: int  # A hash of everything that the verdict depends on.
    model: str
    question: JudgeQuestion


def prepare_judge_query(answer: Answer, *, audit: bool = False) -> JudgeQuery | bool:
    """Return the query about `answer` for the judge or the `audit` judge, or a verdict that needs none."""
    problem, config = answer.context.problem, answer.context.config
    sees_whole_reply = config.settings.judge_sees == "whole_reply"
    question = config.judge.question(
        answer.text, answer.finish_reason, problem, whole_reply=sees_whole_reply, audit=audit
    )
    if isinstance(question, bool):
        return question
    model = config.settings.audit_judge if audit else config.settings.judge
    version = config.audit_judge_version if audit else config.judge_version
    assert model is not None
    inputs = [
        problem.benchmark,
        problem.id,
        problem.question,
        problem.gold,
        question.same_as,
        *problem.accepted,
    ]
    if config.custom_placeholders:
        inputs += map(config.judge.values(question, problem).get, config.custom_placeholders)
    return JudgeQuery(stable_hash(version, question.prompt, inputs), model, question)


async def judge_answers(
    session: Session, answers: StoredAnswers, questions: pl.DataFrame, *, audit: bool = False
) -> pl.DataFrame:
    """Judge the answers in `questions`, and return a row of `JUDGED_SCHEMA` for each response.

    `questions` has two integer columns: `key` identifies an answer, and `question` is the key of its
    `JudgeQuery`.
    """

    def build_query(answer: Answer) -> ModelQuery:
        judge_query = prepare_judge_query(answer, audit=audit)
        assert isinstance(judge_query, JudgeQuery)
        values = answer.context.config.judge.values(judge_query.question, answer.context.problem)
        return ModelQuery(judge_query.key, judge_query.model, judge_query.question.prompt, values)

    def parse_reply(benchmark: str, reply: str, finish_reason: str | None) -> tuple[object, ...] | None:
        if (verdict := answers.configs[benchmark].judge.verdict(reply, finish_reason)) is None:
            return None
        score = to_score(verdict)
        feedback = None if isinstance(verdict, bool) else score.feedback
        return OUTCOME_BY_VERDICT[score.passed], score.value, feedback

    results = await run_queries(session, answers, questions, build_query, parse_reply)
    rows = [(question, *(result or ("error", None, None))) for question, result in results.items()]
    return pl.DataFrame(rows, JUDGED_SCHEMA, orient="row")


def list_audited_benchmarks(answers: StoredAnswers) -> list[str]:
    """Return the benchmarks that have an audit judge and a trusted `Judge` grader."""
    return [
        name
        for name, config in answers.configs.items()
        if config.audit_judge_version and config.is_trusted and isinstance(config.grader, Judge)
    ]


async def run_audit(session: Session, answers: StoredAnswers, grades: pl.DataFrame) -> pl.DataFrame:
    """Audit a sample of `grades`, and return the rows of the `audit` table.

    `audit_correct` is null where the audit judge has not given a readable verdict yet.
    """
    sample_sizes = {
        name: answers.configs[name].settings.audit_sample for name in list_audited_benchmarks(answers)
    }
    if not sample_sizes:
        return create_empty_frame(FILE_TABLES["audit"])
    sample_size = pl.col("benchmark").replace_strict(sample_sizes, default=0, return_dtype=pl.Int64)
    graded = answers.index.filter(sample_size > 0).join(grades.drop_nulls("correct"), on="key")
    # Keys are hashes, so the lowest keys are a random sample that changes little as the run grows.
    sample = graded.filter(pl.col("key").rank("ordinal").over("benchmark") <= sample_size).sort("key")
    questions = await to_thread.run_sync(_build_audit_questions, answers, sample["key"])
    judged = await judge_answers(session, answers, questions.drop_nulls("question"), audit=True)
    verdict = pl.col("judge_outcome").replace_strict({"correct": True, "wrong": False}, default=None)
    return (
        sample.join(questions, on="key", maintain_order="left")
        .join(judged, on="question", how="left", maintain_order="left")
        .select("key", "benchmark", "correct", audit_correct=pl.coalesce("direct_verdict", verdict))
    )


def _build_audit_questions(answers: StoredAnswers, keys: pl.Series) -> pl.DataFrame:
    """Return one row per answer in `keys` that is gradable and has a `Judge` as its grader.

    `question` is the key of the answer's audit query. If the verdict needs no query, `question` is null and
    `direct_verdict` has the verdict.
    """
    rows: list[tuple[int, int | None, bool | None]] = []
    for answer in answers.iter_answers(keys):
        if answer.context.is_gradable and isinstance(answer.context.config.grader, Judge):
            if isinstance(query := prepare_judge_query(answer, audit=True), JudgeQuery):
                rows.append((answer.key, query.key, None))
            else:
                rows.append((answer.key, None, query))
    return pl.DataFrame(
        rows, {"key": pl.Int64, "question": pl.Int64, "direct_verdict": pl.Boolean}, orient="row"
    )
