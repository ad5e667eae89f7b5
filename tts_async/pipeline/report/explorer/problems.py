"""The document for the problem table: each problem's columns, and its outcomes in each experiment."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import orjson
import polars as pl

from tts_async.pipeline.report.endings import classify_endings
from tts_async.pipeline.report.explorer.forks import read_fork_outcomes
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.pipeline.report.explorer.trajectories import (
    IS_BREAKOUT,
    PROBLEM_COLUMNS,
    ProblemId,
    describe_experiment,
    match_problems,
)
from tts_async.pipeline.report.formatting import truncate_middle
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row, get_label, get_other_side
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, GROUP_COLUMNS

# The columns of the `solved` table that count the problems solved by only one side.
EXCLUSIVE_COLUMNS = ("only_this", "only_other")
_QUESTION_PREVIEW_LENGTH = 280
_MAX_CUSTOM_COLUMNS = 8
# A column with longer values, such as worked solutions, is not useful in a table.
_MAX_MEDIAN_VALUE_LENGTH = 60
_MAX_LIST_ITEMS = 20


def build_problem_table(run: Run, results: Results, problem_ids: Sequence[ProblemId] | None = None) -> Row:
    """Return the document for the problems in `problem_ids`, or for all problems if it is None.

    `problems` and `cells` are stored by column. Each of `cells` has the counts of one group, and refers to
    its problem (`row`) and its `experiment` by index.
    """
    is_listed = pl.lit(True) if problem_ids is None else match_problems(problem_ids)
    question = pl.col("question")
    ellipsis = (
        pl.when(question.str.len_chars() > _QUESTION_PREVIEW_LENGTH).then(pl.lit("…")).otherwise(pl.lit(""))
    )
    preview = question.str.head(_QUESTION_PREVIEW_LENGTH) + ellipsis
    problems = (
        run.open_table("problems")
        .scan()
        .filter(is_listed)
        .select(*PROBLEM_COLUMNS, preview, "columns")
        .collect()
    )
    plan = run.open_table("plan").scan().filter(is_listed, pl.col("fork_step").is_null())
    seed_counts = plan.group_by(GROUP_COLUMNS).agg(seeds=pl.n_unique("seed")).collect()
    groups = pl.concat([seed_counts, _count_fork_outcomes(results, is_listed)], how="diagonal")
    labels = results.sort_labels(
        map(ExperimentLabel._make, groups.select(EXPERIMENT_COLUMNS).unique().rows())
    )
    experiments = pl.DataFrame(labels, dict.fromkeys(EXPERIMENT_COLUMNS, pl.String), orient="row")
    cells = (
        groups.join(_count_outcomes(results, is_listed), on=GROUP_COLUMNS, how="left")
        .join(problems.select(PROBLEM_COLUMNS).with_row_index("row"), on=PROBLEM_COLUMNS)
        .join(experiments.with_row_index("experiment"), on=EXPERIMENT_COLUMNS)
        .drop(GROUP_COLUMNS)
        .with_columns(pl.exclude("best_score").fill_null(0))
        .sort("row", "experiment")
    )
    texts = TextTable()
    return {
        "experiments": list(map(describe_experiment, labels)),
        "problems": {
            "benchmark": problems["benchmark"].to_list(),
            "id": problems["problem"].to_list(),
            "question": [texts.add_text(" ".join((text or "").split())) for text in problems["question"]],
        },
        "columns": _select_custom_columns(results, problems["columns"]),
        "cells": cells.to_dict(as_series=False),
        "pairs": list(_iter_compared_pairs(results, {label: index for index, label in enumerate(labels)})),
    } | texts.to_document()


def find_long_questions(run: Run, text: str) -> list[ProblemId]:
    """Return the problems whose question contains `text`, ignoring case, among those with a cut preview."""
    has_match = pl.col("question").str.contains(f"(?i){pl.escape_regex(text)}")
    return (
        _scan_long_questions(run).filter(has_match).select(PROBLEM_COLUMNS).collect(engine="streaming").rows()
    )


def build_questions_document(run: Run, problem_ids: Sequence[ProblemId] | None, max_characters: int) -> Row:
    """Return the questions that an offline page needs to do what `find_long_questions` does.

    If they have more than `max_characters` in total, each keeps only its first `max_length` characters.
    """
    is_listed = pl.lit(True) if problem_ids is None else match_problems(problem_ids)
    questions = _scan_long_questions(run).filter(is_listed).collect()
    max_length = None
    if questions["question"].str.len_chars().cast(pl.Int64).sum() > max_characters:
        max_length = max(_QUESTION_PREVIEW_LENGTH, max_characters // questions.height)
        questions = questions.with_columns(pl.col("question").str.head(max_length))
    return {"questions": questions.rows(), "max_length": max_length}


def _scan_long_questions(run: Run) -> pl.LazyFrame:
    """Return the questions that are longer than their previews, each on one line as in its preview."""
    question = pl.col("question")
    problems = run.open_table("problems").scan().filter(question.str.len_chars() > _QUESTION_PREVIEW_LENGTH)
    return problems.select(*PROBLEM_COLUMNS, question.str.replace_all(r"\s+", " "))


def _count_outcomes(results: Results, problem_filter: pl.Expr) -> pl.DataFrame:
    """Return one row per group in `problem_filter`, with its best score and its trajectory counts by ending.

    `classify_endings` defines the endings. `regressed` counts the trajectories that had a correct answer but
    ended incorrect. `breakouts` counts answers: those that left an attractor after a switch of model.
    `switches` counts the answers in the numerator of the metric `escape_after_switch`.
    """
    ending, solved = pl.col("ending"), pl.col("solved")
    is_finished = ending != "unfinished"
    counts = (
        classify_endings(results, problem_filter)
        .group_by(GROUP_COLUMNS)
        .agg(
            finished=is_finished.sum(),
            sequential=(is_finished & pl.col("sequential")).sum(),
            graded=ending.is_in(["correct", "stuck", "incorrect"]).sum(),
            solved=(solved & is_finished).sum(),
            correct=(ending == "correct").sum(),
            stuck=ending.is_in(["stuck", "stuck_ungraded"]).sum(),
            regressed=(solved & ending.is_in(["stuck", "incorrect"])).sum(),
            best_score=pl.max("best_score"),
        )
    )
    with results.scan_table("labels") as labels:
        breakouts = labels.filter(problem_filter, IS_BREAKOUT).group_by(GROUP_COLUMNS).len("breakouts")
        counts = counts.join(breakouts.collect(engine="streaming"), on=GROUP_COLUMNS, how="left")
    with results.scan_table("tallies") as tallies:
        switches = tallies.filter(problem_filter, name="escape_after_switch").select(
            *GROUP_COLUMNS, switches=pl.col("count").list.sum().cast(pl.Int64)
        )
        return counts.join(switches.collect(engine="streaming"), on=GROUP_COLUMNS, how="left")


def _count_fork_outcomes(results: Results, problem_filter: pl.Expr) -> pl.DataFrame:
    """Return one row per group of a fork in `problem_filter`, with its trajectory counts by outcome."""
    outcome = pl.col("outcome")
    return (
        read_fork_outcomes(results)
        .filter(problem_filter)
        .group_by(GROUP_COLUMNS)
        .agg(
            forked=pl.len(),
            recoverable=outcome.is_in(["recovered", "not_recovered"]).sum(),
            recovered=(outcome == "recovered").sum(),
        )
    )


def _select_custom_columns(results: Results, json_rows: pl.Series) -> list[tuple[str, list[object]]]:
    """Return the name and per-problem values of each column of the problem file that the table shows.

    `json_rows` has each problem's columns as a JSON object. The columns in a benchmark's `by` setting come
    first. Other columns are shown only if their values are short.
    """
    columns: dict[str, list[object]] = defaultdict(lambda: [None] * len(json_rows))
    for row_index, json_row in enumerate(json_rows):
        for name, value in orjson.loads(json_row or "{}").items():
            columns[name][row_index] = value
    breakdown_names = {name for benchmark in results.job.benchmarks.values() for name in benchmark.by}
    names = []
    for name, values in columns.items():
        lengths = [len(str(value)) for value in values if value is not None]
        if lengths and (name in breakdown_names or median(lengths) <= _MAX_MEDIAN_VALUE_LENGTH):
            names.append(name)
    names.sort(key=lambda name: name not in breakdown_names)
    return [(name, list(map(_convert_to_items, columns[name]))) for name in names[:_MAX_CUSTOM_COLUMNS]]


def _convert_to_items(value: object) -> list[object]:
    """Return `value` as a list of numbers and short strings. A filter on any item matches the problem."""
    items = value if isinstance(value, list) else [value]
    return [
        item if type(item) in (int, float) else truncate_middle(str(item), 2 * _MAX_MEDIAN_VALUE_LENGTH)
        for item in items[:_MAX_LIST_ITEMS]
        if item not in (None, "")
    ]


def _iter_compared_pairs(results: Results, indices: Mapping[ExperimentLabel, int]) -> Iterator[Row]:
    """Yield the experiment indices of each row of `solved`, and the problems that only one side solved."""
    for row in results.get_rows("solved"):
        index, other_index = indices.get(get_label(row)), indices.get(get_label(get_other_side(row)))
        if index is not None and other_index is not None:
            problem_ids = {column: row.get(f"{column}_ids") or [] for column in EXCLUSIVE_COLUMNS}
            yield {"experiment": index, "other": other_index, "kind": row["kind"]} | problem_ids
