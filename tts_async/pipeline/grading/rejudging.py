"""Rejudging of each verdict that alone decides whether a trajectory is solved (the paper's Appendix B.3).

A judge's errors accumulate over the attempts, because one false "correct" marks a trajectory as solved.
"""

import polars as pl
from anyio import to_thread

from tts_async.pipeline.grading.answers import StoredAnswers
from tts_async.pipeline.grading.judging import (
    JUDGED_SCHEMA,
    JudgeQuery,
    judge_answers,
    list_audited_benchmarks,
    prepare_judge_query,
)
from tts_async.session.session import Session
from tts_async.store.schemas import TRAJECTORY_COLUMNS


async def rejudge_decisive_verdicts(
    session: Session, answers: StoredAnswers, grades: pl.DataFrame
) -> tuple[pl.DataFrame, int]:
    """Ask the audit judge about each verdict that is the only "correct" in its trajectory.

    Return `grades` with the verdicts that it overturned, and the number that it has not yet decided.
    """
    if not list_audited_benchmarks(answers):
        return grades, 0
    correct_answers = await to_thread.run_sync(_read_correct_answers, session, answers, grades)
    asked: set[int] = set()  # The keys of the audit judge's queries.
    judged = pl.DataFrame(schema=JUDGED_SCHEMA)
    # Answers share verdicts, so overturning one can leave another trajectory with only one.
    while True:
        rejections = judged.filter(judge_outcome="wrong")
        decisive = _select_decisive(
            correct_answers.join(rejections, on="question", how="anti", maintain_order="left")
        )
        if (pending := decisive.filter(~pl.col("question").is_in(asked))).is_empty():
            break
        asked.update(pending["question"])
        judged = pl.concat([judged, await judge_answers(session, answers, pending, audit=True)])
    session.log.info("judged again", verdicts=len(asked), overturned=rejections.height)
    undecided_count = len(asked) - rejections.height - judged.filter(judge_outcome="correct").height
    return _overturn_grades(grades, correct_answers.join(rejections, on="question")), undecided_count


def _overturn_grades(grades: pl.DataFrame, rejected: pl.DataFrame) -> pl.DataFrame:
    """Return `grades` with the audit judge's verdicts for the `rejected` answers.

    Their `grader` hash is negated, so they are never reused. The next run recomputes them from the stored
    responses, which makes the result independent of the order in which the run grew.
    """
    changes = rejected.join(grades.select("key", "grader"), on="key").select(
        "key",
        outcome="judge_outcome",
        correct=False,
        grade_score="judge_score",
        feedback="judge_feedback",
        grader=-pl.col("grader"),
    )
    return grades.update(changes, on="key", include_nulls=True)


def _select_decisive(correct_answers: pl.DataFrame) -> pl.DataFrame:
    """Return the answers whose verdict is the only correct one in their trajectory."""
    is_only_verdict = pl.col("question").n_unique().over(TRAJECTORY_COLUMNS) == 1
    return correct_answers.filter("is_eligible", is_only_verdict).select("key", "question").drop_nulls()


def _read_correct_answers(session: Session, answers: StoredAnswers, grades: pl.DataFrame) -> pl.DataFrame:
    """Return the correct answers of audited benchmarks, each with its `question` for the audit judge.

    `question` is null if the verdict did not come from the judge. `is_eligible` marks fully graded
    trajectories with more than one answer.
    """
    has_pending = (pl.col("outcome") == "pending").any()
    correct_answers = (
        session.run.open_table("answers")
        .scan()
        .select("key", *TRAJECTORY_COLUMNS)
        .filter(pl.col("benchmark").is_in(list_audited_benchmarks(answers)))
        .join(grades.lazy().select("key", "outcome"), on="key")
        .with_columns(is_eligible=((pl.len() > 1) & ~has_pending).over(TRAJECTORY_COLUMNS))
        .filter(outcome="correct")
        .collect()
    )
    rows = []
    for answer in answers.iter_answers(correct_answers["key"]):
        was_judged = answer.given_correct is None and isinstance(prepare_judge_query(answer), JudgeQuery)
        if was_judged and isinstance(query := prepare_judge_query(answer, audit=True), JudgeQuery):
            rows.append((answer.key, query.key))
    questions = pl.DataFrame(rows, {"key": pl.Int64, "question": pl.Int64}, orient="row")
    return correct_answers.join(questions, on="key", how="left").sort("key")
