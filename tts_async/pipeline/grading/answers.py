"""The stored answers of a run, each with its problem and grading configuration."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import polars as pl

from tts_async import plugins
from tts_async.config.benchmark import Benchmark
from tts_async.config.prompts import JUDGE_PROMPTS
from tts_async.datasets.problem import Problem
from tts_async.graders.grader import Grader
from tts_async.graders.judge import Judge
from tts_async.graders.registry import FunctionGrader, build_grader, check_grader, compute_grader_version
from tts_async.messages import NON_ANSWER_REASON, TRUNCATED_REASONS
from tts_async.pipeline.grading.isolated_grader import isolate_grader
from tts_async.pipeline.grading.process_pool import BlockingWorker
from tts_async.session.session import Session
from tts_async.utils.hashing import stable_hash

_COLUMNS = ("key", "benchmark", "problem", "text", "finish_reason", "given_correct")
_PROBLEM_COLUMNS = ("benchmark", "problem")
_BATCH_SIZE = 2048
# 1 if the finish reason shows that the response is not an answer, else 0. It is part of a grade's `basis`,
# the hash of what was graded, so that verdicts that older releases gave to such responses are not reused.
_NON_ANSWER = (
    pl.col("finish_reason")
    .str.contains(NON_ANSWER_REASON.pattern)
    .fill_null(False)
    .cast(pl.Int64)
    .alias("non_answer")
)
_HAS_GIVEN_VERDICT = pl.col("given_correct").is_not_null().alias("has_given_verdict")
_FINISH_REASON = pl.col("finish_reason").replace(dict.fromkeys(TRUNCATED_REASONS, "length"))


class GradingConfig:
    """A benchmark's grading settings, with the hashes that detect stale grades.

    The grader is built on first use, so its code does not run unless an answer needs it.
    """

    def __init__(self, session: Session, benchmark: str) -> None:
        self.settings = session.job.benchmarks.get(benchmark) or Benchmark.model_construct()
        self.grader_name = self.settings.grader_name
        self.is_custom = plugins.is_custom(self.grader_name)
        self.is_trusted = session.is_trusted(self.grader_name)
        self.code_version = compute_grader_version(self.grader_name)  # None if the grader's file is missing.
        prompts = [session.prompts.texts[name] for name in JUDGE_PROMPTS]
        # The placeholders that only a custom `Judge.values` can fill.
        self.custom_placeholders = sorted(
            {name for prompt in JUDGE_PROMPTS for name in session.prompts.get_placeholders(prompt)}
            - {"question", "gold", "answer", "fence"}
        )
        self.worker = BlockingWorker()  # It starts on first use, and `StoredAnswers.close` stops it.
        judge, audit_judge = (
            session.job.get_judges(benchmark) if benchmark in session.job.benchmarks else (None, None)
        )

        def hash_model(name: str | None, *inputs: object) -> int | None:
            return stable_hash(session.job.models[name].get_identity(), *inputs) if name else None

        # The last input is whether it is the audit judge, which never shares the first judge's responses.
        self.judge_version = hash_model(judge, prompts, False)
        self.audit_judge_version = hash_model(audit_judge, prompts, True)
        self.extractor_version = hash_model(self.settings.extractor, session.prompts.texts["extract_answer"])
        versions = [self.code_version, self.settings.judge_sees, self.judge_version]
        if self.extractor_version:
            versions.append(self.extractor_version)
        self.version = stable_hash(*versions)

    @cached_property
    def grader(self) -> Grader:
        check_grader(self.grader_name, self.settings.judge)
        grader = build_grader(self.grader_name)
        return isolate_grader(grader, self.grader_name, self.worker) if self.is_custom else grader

    @property
    def judge(self) -> Judge:
        """The grader, for a caller that knows it to be a `Judge`."""
        assert isinstance(self.grader, Judge)
        return self.grader


class ProblemContext:
    """A problem with its benchmark's grading configuration."""

    def __init__(self, problem: Problem, config: GradingConfig, *, benchmark_has_gold: bool) -> None:
        self.problem, self.config = problem, config
        self._benchmark_has_gold = benchmark_has_gold
        self.basis = stable_hash(problem.to_row())  # The problem's contribution to a grade's `basis`.
        # Covers every input of a rule grader's verdict except the final answer.
        self.key = stable_hash(config.code_version, self.basis)

    @cached_property
    def grader(self) -> Grader:
        return self.config.grader.for_problem(self.problem)

    @cached_property
    def is_gradable(self) -> bool:
        """Whether the grader can grade this problem, which by default requires a gold answer.

        A custom function needs none if the whole benchmark has none. If only some problems lack one, the
        function probably compares with it, and would reject every answer to those problems.
        """
        grader = self.config.grader
        if isinstance(grader, FunctionGrader) and not self._benchmark_has_gold:
            return True
        return grader.can_grade(self.problem)


class Answer(NamedTuple):
    """A stored answer. `given_correct` is its imported verdict, if it has one."""

    key: int
    context: ProblemContext
    text: str
    finish_reason: str | None
    given_correct: bool | None


class StoredAnswers:
    """The answers of a run: an in-memory `index` of all of them, with texts read on demand."""

    def __init__(self, session: Session) -> None:
        self._table = session.run.open_table("answers")
        rows = self._table.scan().select(
            "key", *_PROBLEM_COLUMNS, "checksum", _NON_ANSWER, _HAS_GIVEN_VERDICT
        )
        index = rows.collect(engine="streaming")
        problem_keys = index.select(_PROBLEM_COLUMNS).unique().sort(_PROBLEM_COLUMNS).rows()
        benchmarks = dict.fromkeys(benchmark for benchmark, _ in problem_keys)
        self.configs = {benchmark: GradingConfig(session, benchmark) for benchmark in benchmarks}
        problems = session.run.read_problems()
        benchmarks_with_gold = {
            problem.benchmark for problem in problems.values() if problem.gold is not None
        }
        self._contexts = {
            (benchmark, problem_id): ProblemContext(
                problems.get((benchmark, problem_id)) or Problem(benchmark, problem_id, question=""),
                self.configs[benchmark],
                benchmark_has_gold=benchmark in benchmarks_with_gold,
            )
            for benchmark, problem_id in problem_keys
        }
        self.index = self._add_expected_hashes(index)

    def _add_expected_hashes(self, index: pl.DataFrame) -> pl.DataFrame:
        """Return the answers of `index` with the two hashes that an up-to-date grade must have.

        `basis` hashes the problem and the answer, and `grader` hashes the grader's code and settings.
        """
        rows = [
            (*problem_key, context.basis, context.config.version, context.config.is_trusted)
            for problem_key, context in self._contexts.items()
        ]
        schema = {"basis": pl.Int64, "grader": pl.Int64, "is_trusted": pl.Boolean}
        hashes = pl.DataFrame(rows, dict.fromkeys(_PROBLEM_COLUMNS, pl.String) | schema, orient="row")
        basis = pl.col("basis") ^ pl.col("checksum").fill_null(0) ^ pl.col("non_answer")
        return index.join(hashes, on=_PROBLEM_COLUMNS, maintain_order="left").select(
            "key", "benchmark", "grader", "is_trusted", "has_given_verdict", basis=basis
        )

    def close(self) -> None:
        for config in self.configs.values():
            config.worker.close()

    def iter_batches(self, keys: pl.Series) -> Iterator[list[Answer]]:
        """Yield the answers with `keys` in small batches, holding one stored part in memory at a time."""
        if len(keys) <= _BATCH_SIZE:
            parts = iter([self._table.fetch_rows(keys.to_list(), _COLUMNS)])
        else:
            parts = (
                part.filter(pl.col("key").is_in(keys.implode()))
                for part in self._table.iter_batches(_COLUMNS)
            )
        for part in parts:
            for batch in part.with_columns(_FINISH_REASON).iter_slices(_BATCH_SIZE):
                yield [
                    Answer(key, self._contexts[benchmark, problem], text or "", finish_reason, given_correct)
                    for key, benchmark, problem, text, finish_reason, given_correct in batch.iter_rows()
                ]

    def iter_answers(self, keys: pl.Series) -> Iterator[Answer]:
        return chain.from_iterable(self.iter_batches(keys))
