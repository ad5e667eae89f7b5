"""The `grade` stage, which writes the `grades`, `outputs` and `audit` tables."""

from collections.abc import Iterator
from contextlib import closing

import polars as pl
from anyio import to_thread

from tts_async.pipeline.grading.answers import GradingConfig, StoredAnswers
from tts_async.pipeline.grading.judging import judge_answers, run_audit
from tts_async.pipeline.grading.model_extraction import run_extractor
from tts_async.pipeline.grading.outputs import choose_outputs, compute_output_version
from tts_async.pipeline.grading.rejudging import rejudge_decisive_verdicts
from tts_async.pipeline.grading.rule_grading import RuleGradingPass
from tts_async.score import FAILURE_OUTCOMES
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput, compute_package_digest
from tts_async.session.trust import describe_untrusted_code
from tts_async.store.run import Run
from tts_async.store.schemas import FILE_TABLES
from tts_async.utils.text import format_count

_HAS_FINAL_OUTCOME = pl.col("outcome").is_in(["correct", "wrong", "scored", "no_gold"])
_CORRECT = pl.col("outcome").replace_strict({"correct": True, "wrong": False}, default=None)


class GradeStage:
    """The stage that grades the answers that are new, or whose problem or grader has changed."""

    name = "grade"
    tables = ("verdicts",)
    outputs = ("grades.parquet", "outputs.parquet", "audit.parquet")

    def compute_fingerprint(self, session: Session) -> object:
        job = session.job
        configs = [GradingConfig(session, name) for name in job.benchmarks]
        return (
            compute_package_digest(__file__),
            session.run.compute_fingerprint("answers", "ends", "plan", "problems"),
            [
                (config.version, config.is_trusted, config.audit_judge_version, config.settings.audit_sample)
                for config in configs
            ],
            [
                compute_output_version(session, experiment)
                for experiment in job.experiments
                if experiment.own_output
            ],
        )

    async def run(self, session: Session) -> list[MissingOutput]:
        with closing(await to_thread.run_sync(StoredAnswers, session)) as answers:
            return await self._grade_answers(session, answers)

    async def _grade_answers(self, session: Session, answers: StoredAnswers) -> list[MissingOutput]:
        grades, first_failure = await _update_grades(session, answers)
        if any(config.is_custom for config in answers.configs.values()):
            grades = await to_thread.run_sync(_grade_missing_final_answers, grades, answers.index)
        rejudged_grades, unconfirmed_count = await rejudge_decisive_verdicts(session, answers, grades)
        await to_thread.run_sync(session.writer.replace_table, "grades", rejudged_grades)
        outputs, missing = await to_thread.run_sync(choose_outputs, session, grades)
        session.writer.replace_table("outputs", outputs)
        # The audit measures the first judge, so it uses `grades`, which excludes the rejudged verdicts.
        audit_rows = await _update_audit(session, answers, grades)

        had_failed_requests = bool(session.client.budget.refusal_count or session.client.totals.failures)
        audit_gaps = _describe_audit_gaps(audit_rows, unconfirmed_count)
        missing += (MissingOutput(message, fails_run=had_failed_requests) for message in audit_gaps)
        return [*_describe_ungraded(answers, grades, first_failure), *missing]


def _describe_audit_gaps(audit_rows: pl.DataFrame, unconfirmed_count: int) -> Iterator[str]:
    """Yield a message for each kind of verdict that the audit judge has not given yet."""
    if unaudited_count := audit_rows["audit_correct"].null_count():
        yield (
            f"The audit judge has not given a readable verdict on {unaudited_count} of "
            f"{audit_rows.height} answers yet."
        )
    if unconfirmed_count:
        yield (
            f"The audit judge has not yet confirmed {format_count(unconfirmed_count, 'verdict')} that "
            "coverage depends on. The first judge's verdicts apply until it does."
        )


async def _update_grades(session: Session, answers: StoredAnswers) -> tuple[pl.DataFrame, str | None]:
    """Return a grade for each of `answers`, reusing valid stored grades, and the first grader failure."""
    valid_grades = _select_valid_grades(session.run.open_table("grades").read(), answers.index)
    ungraded = answers.index.join(valid_grades, on="key", how="anti", maintain_order="left")
    if ungraded.is_empty():
        return valid_grades, None
    trusted_keys = ungraded.filter("is_trusted")["key"]
    partial_grades, first_failure = await _run_rule_grading(session, answers, trusted_keys)
    judged = await judge_answers(session, answers, partial_grades.select("key", "question").drop_nulls())
    partial_grades = partial_grades.join(judged, on="question", how="left")
    partial_grades = ungraded.join(partial_grades, on="key", how="left", maintain_order="left")
    new_grades = await to_thread.run_sync(_assemble_grades, session.run, partial_grades)
    return pl.concat([valid_grades, new_grades]), first_failure


async def _update_audit(session: Session, answers: StoredAnswers, grades: pl.DataFrame) -> pl.DataFrame:
    """Audit `grades`, write the `audit` table, and return the sample, including answers without a verdict.

    Benchmarks with an untrusted grader keep their stored rows.
    """
    audit_rows = await run_audit(session, answers, grades)
    untrusted_benchmarks = [name for name, config in answers.configs.items() if not config.is_trusted]
    stored_rows = session.run.open_table("audit").read()
    stored_rows = stored_rows.filter(pl.col("benchmark").is_in(untrusted_benchmarks))
    session.writer.replace_table("audit", pl.concat([stored_rows, audit_rows.drop_nulls("audit_correct")]))
    return audit_rows


async def _run_rule_grading(
    session: Session, answers: StoredAnswers, keys: pl.Series
) -> tuple[pl.DataFrame, str | None]:
    """Return the partial grades of the answers with `keys`, and a description of the first failure.

    Answers that need the extractor get a second pass once it has responded.
    """
    first_pass = RuleGradingPass(session, answers)
    partial_grades = await first_pass.run(keys)
    questions = partial_grades.select("key", question="extractor_question").drop_nulls()
    if not (extractor_replies := await run_extractor(session, answers, questions)):
        return partial_grades, first_pass.first_failure
    second_pass = RuleGradingPass(session, answers, extractor_replies)
    extracted = await second_pass.run(pl.Series(list(extractor_replies)))
    partial_grades = pl.concat([partial_grades.filter(pl.col("extractor_question").is_null()), extracted])
    return partial_grades, first_pass.first_failure or second_pass.first_failure


def _select_valid_grades(grades: pl.DataFrame, index: pl.DataFrame) -> pl.DataFrame:
    """Return the stored `grades` that are still valid for the answers in `index`.

    An untrusted grader cannot regrade, so its grades stay valid while the problem and answer are unchanged.
    """
    rows = grades.join(index, on="key", suffix="_now", maintain_order="left")
    has_same_basis = pl.col("basis") == pl.col("basis_now")
    is_current = has_same_basis & (pl.col("grader") == pl.col("grader_now")) & _HAS_FINAL_OUTCOME
    is_usable = has_same_basis.fill_null(True) & (pl.col("outcome") != "pending")
    return rows.filter(pl.when("is_trusted").then(is_current).otherwise(is_usable)).select(grades.columns)


def _assemble_grades(run: Run, partial_grades: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `grades`, by joining `partial_grades` with the stored verdicts of `run`."""
    verdicts = run.open_table("verdicts").scan().unique("key", keep="last")
    canonical_forms = verdicts.select(canonical_key="key", canonical="detail")
    rule_results = verdicts.select(
        "feedback", verdict_key="key", rule_outcome="outcome", rule_score="grade_score"
    )
    # After an interrupt, an answer may have a verdict but no canonical form. It then stays pending.
    has_canonical_form = pl.col("final").is_null() | pl.col("canonical").is_not_null()
    outcome = pl.when(has_canonical_form).then(pl.coalesce("outcome", "rule_outcome", "judge_outcome"))
    score = (
        pl.when(pl.col("judge_outcome").is_not_null())
        .then("judge_score")
        .when(pl.col("verdict_key").is_not_null())
        .then("rule_score")
        .otherwise(_CORRECT.cast(pl.Float64))  # A verdict that needed no worker, such as an imported one.
    )
    return (
        partial_grades.lazy()
        .join(canonical_forms, on="canonical_key", how="left", maintain_order="left")
        .join(rule_results, on="verdict_key", how="left", maintain_order="left")
        .with_columns(
            canonical=pl.when(pl.col("canonical_key").is_null()).then("final").otherwise("canonical")
        )
        .with_columns(outcome=outcome.fill_null("pending"))
        .with_columns(
            correct=_CORRECT,
            grade_score=pl.when(has_canonical_form).then(score),
            feedback=pl.when(has_canonical_form).then(pl.coalesce("feedback", "judge_feedback")),
        )
        .select(FILE_TABLES["grades"].names)
        .collect()
    )


def _grade_missing_final_answers(grades: pl.DataFrame, index: pl.DataFrame) -> pl.DataFrame:
    """Return `grades` with each reply that has no final answer graded on its benchmark's scale.

    The grader never sees such a reply, so its grade depends on what the grader returns for other replies:

    - Booleans: it is incorrect, with the score 0.
    - Scores with verdicts: it is incorrect. It has no score, because 0 could be the best one.
    - Scores without verdicts: it has neither, because an accuracy over only these replies would be 0.

    New results can change which case applies, so reused grades are updated too.
    """
    rows = grades.join(
        index.select("key", "benchmark", "has_given_verdict"), on="key", how="left", maintain_order="left"
    )
    is_graded = pl.col("outcome").is_in(["correct", "wrong", "scored"]) & ~pl.col("has_given_verdict")
    # A judge can score a whole reply that has no final answer. Its score always has feedback.
    was_read = pl.col("final").is_not_null() | pl.col("feedback").is_not_null()
    is_grader_result = is_graded & was_read
    is_missing = is_graded & ~was_read & (pl.col("outcome") != "correct")
    is_not_boolean = pl.col("grade_score").ne_missing(pl.col("correct").cast(pl.Float64))
    is_score_only = pl.col("correct").is_null() & pl.col("grade_score").is_not_null()
    lacks_verdicts = (is_grader_result & is_score_only).any().over("benchmark")
    is_boolean = ~(is_grader_result & is_not_boolean).any().over("benchmark")
    missing_outcome = pl.when(lacks_verdicts).then(pl.lit("scored")).otherwise(pl.lit("wrong"))
    return (
        rows.with_columns(
            outcome=pl.when(is_missing).then(missing_outcome).otherwise("outcome"),
            grade_score=pl.when(is_missing).then(pl.when(is_boolean).then(0.0)).otherwise("grade_score"),
        )
        .with_columns(correct=_CORRECT)
        .select(grades.columns)
    )


def _describe_ungraded(
    answers: StoredAnswers, grades: pl.DataFrame, first_failure: str | None
) -> Iterator[MissingOutput]:
    """Yield a message for each benchmark with pending, failed or outdated `grades`."""
    is_failed = pl.col("outcome").is_in(FAILURE_OUTCOMES)
    counts = (
        grades.join(answers.index, on="key", suffix="_now")
        .group_by("benchmark")
        .agg(
            pending=(pl.col("outcome") == "pending").sum(),
            failed=is_failed.sum(),
            attempted=(is_failed | pl.col("final").is_not_null()).sum(),
            outdated=pl.col("grader").abs().ne_missing(pl.col("grader_now")).any(),
        )
        .sort("benchmark")
    )
    for benchmark, pending_count, failed_count, attempted_count, is_outdated in counts.rows():
        config = answers.configs[benchmark]
        if not config.is_trusted:
            advice = describe_untrusted_code(config.grader_name)
            if pending_count:
                yield MissingOutput(f"{pending_count:,} answers of {benchmark} have no grade: {advice}")
            elif is_outdated and config.code_version is not None:
                message = f"The grades of {benchmark} are from an earlier grader: {advice}"
                yield MissingOutput(message, fails_run=False)
            continue
        if pending_count:
            yield MissingOutput(f"{pending_count:,} answers of {benchmark} have no grade yet.")
        if failed_count:
            cause = (
                f"The first failure was on {first_failure}"
                if first_failure
                else "The judge gave no readable verdict. If it was truncated, raise its max_tokens."
            )
            message = (
                f"{failed_count:,} answers of {benchmark} could not be graded. They do not count as "
                f"incorrect, and the next run retries them. {cause}"
            )
            # The run fails only if more than half of the attempted answers failed.
            yield MissingOutput(message, fails_run=2 * failed_count > attempted_count)
