"""The document for one problem: every answer's grade, cluster and attractor, but not its text."""

from collections.abc import Iterator, Sequence

import polars as pl

from tts_async.datasets.problem import Problem
from tts_async.pipeline.report.endings import classify_endings
from tts_async.pipeline.report.explorer.forks import describe_fork, read_fork_outcomes
from tts_async.pipeline.report.explorer.improvements import ATTEMPT_ORDER, find_improvements
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.pipeline.report.explorer.programs import is_bare_program
from tts_async.pipeline.report.formatting import format_method, truncate_middle
from tts_async.pipeline.report.paths import create_path_shortener
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES, GROUP_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.store.snapshot import create_empty_frame

type ProblemId = tuple[str, str]  # Benchmark and id.
type _Tables = dict[str, pl.DataFrame]

PROBLEM_COLUMNS = ("benchmark", "problem")
# A filter on `labels`: the answer left an attractor, and its model wrote none of its parents in there.
IS_BREAKOUT = pl.col("escaped") & pl.col("switched")
_MAX_FINAL_LENGTH = 200
_DISPLAYED_ANSWER_COLUMNS = (
    *("seed", "step", "slot", "parents", "drawn", "final", "final_id", "outcome", "correct"),
    *("cluster", "in_attractor", "is_breakout", "grade_score"),
)
_MAX_MESSAGE_LENGTH = 400


def match_problems(problems: Sequence[ProblemId]) -> pl.Expr:
    """Return a filter for the rows of `problems`, in a form that lets a Parquet scan skip row groups."""
    ids_by_benchmark: dict[str, list[str]] = {}
    for benchmark, problem_id in problems:
        ids_by_benchmark.setdefault(benchmark, []).append(problem_id)
    conditions = [
        (pl.col("benchmark") == benchmark) & pl.col("problem").is_in(ids)
        for benchmark, ids in ids_by_benchmark.items()
    ]
    return pl.any_horizontal(*conditions) if conditions else pl.lit(False)


def match_experiment(label: Sequence[str]) -> pl.Expr:
    """Return a filter for the rows of the experiment `label`."""
    values = zip(EXPERIMENT_COLUMNS, label, strict=True)
    return pl.all_horizontal(pl.col(column) == value for column, value in values)


def describe_experiment(label: ExperimentLabel) -> Row:
    """Return the fields of `label`, with the method's display name as `name`."""
    return label._asdict() | {"name": format_method(label._asdict())}


def read_grades(results: Results, keys: pl.Series, columns: Sequence[str], *filters: pl.Expr) -> pl.DataFrame:
    """Return `key` and `columns` of the grades of the answers `keys` that pass `filters`."""
    with results.scan_table("grades") as grades:
        # The file of an older format lacks some columns.
        all_columns = create_empty_frame(FILE_TABLES["grades"]).schema
        stored_columns = grades.collect_schema()
        nulls = {
            name: pl.lit(None, dtype) for name, dtype in all_columns.items() if name not in stored_columns
        }
        selected = grades.with_columns(**nulls).filter(*filters, pl.col("key").is_in(keys.implode()))
        return selected.select("key", *columns).collect(engine="streaming")


def build_problem_documents(run: Run, results: Results, problems: Sequence[ProblemId]) -> Iterator[Row]:
    """Yield the document of each of `problems`, with all its answers in `run`.

    Answers that are newer than `results` have no grade or cluster.
    """
    is_selected = match_problems(problems)
    answers = _read_answers(run, results, is_selected)
    # A verdict is stored as the score 0 or 1.
    score, verdict = pl.col("grade_score"), pl.col("correct").cast(pl.Float64)
    is_scored = (score.is_not_null() & score.ne_missing(verdict)).any().over(PROBLEM_COLUMNS)
    tables = {
        "answers": answers,
        "improvements": find_improvements(answers.filter(is_scored)),
        "trajectories": classify_endings(results, is_selected),
        "fork_outcomes": read_fork_outcomes(results).filter(is_selected),
    }
    for name in ("groups", "attractors"):
        with results.scan_table(name) as rows:
            tables[name] = rows.filter(is_selected).collect()
    tables["plan"] = run.open_table("plan").scan().filter(is_selected).select(TRAJECTORY_COLUMNS).collect()
    tables["failures"] = run.failures().filter(is_selected, stage="generate").sort("seed", "step", "slot")
    shorten_paths = create_path_shortener(run.manifest)
    messages = [message and shorten_paths(message) for message in tables["failures"]["message"]]
    tables["failures"] = tables["failures"].with_columns(message=pl.Series(messages, dtype=pl.String))
    partitions = {name: table.partition_by(PROBLEM_COLUMNS, as_dict=True) for name, table in tables.items()}
    problem_rows = run.open_table("problems").scan().filter(is_selected).collect().iter_rows(named=True)
    stored_problems = {
        (problem.benchmark, problem.id): problem for problem in map(Problem.from_row, problem_rows)
    }
    for problem_id in problems:
        # `serve` stores a request's question shortly after its first answers, so it may be missing.
        problem = stored_problems.get(problem_id) or Problem(*problem_id, "")
        problem_tables = {
            name: partitions[name].get(problem_id, table.clear()) for name, table in tables.items()
        }
        yield _build_problem_document(results, problem, problem_tables)


def read_graded_answers(
    run: Run, results: Results, row_filter: pl.Expr, grade_columns: Sequence[str] = ()
) -> pl.DataFrame:
    """Read the answers that match `row_filter` in `ATTEMPT_ORDER`, with no text.

    Each has its verdict `correct`, its `grade_score` and any further `grade_columns`.
    """
    columns = ("key", *GROUP_COLUMNS, *ATTEMPT_ORDER, "parents", "drawn", "given_correct", "given_score")
    answers = run.open_table("answers").scan().filter(row_filter).select(columns).collect()
    grades = read_grades(results, answers["key"], ["correct", "grade_score", *grade_columns])
    return (
        answers.join(grades, on="key", how="left")
        .sort(ATTEMPT_ORDER)
        .with_columns(
            pl.coalesce("correct", "given_correct"), grade_score=pl.coalesce("given_score", "grade_score")
        )
    )


def _read_answers(run: Run, results: Results, problem_filter: pl.Expr) -> pl.DataFrame:
    """Read the answers that match `problem_filter`, joined with their grades and cluster labels."""
    answers = read_graded_answers(run, results, problem_filter, ["final", "canonical", "outcome"])
    with results.scan_table("labels") as all_labels:
        labels = (
            all_labels.filter(problem_filter)
            .select("key", "cluster", "in_attractor", is_breakout=IS_BREAKOUT)
            .collect()
        )
    answers = answers.join(labels, on="key", how="left", maintain_order="left").with_columns(
        # Equivalent final answers to one problem get the same id.
        final_id=pl.coalesce("canonical", "final").rank("dense").over(PROBLEM_COLUMNS),
    )
    # The start of a program would not distinguish it from others, so it is shown by number.
    multiline_finals = answers.filter(pl.col("final").str.contains("\n"))["final"].unique()
    programs = pl.Series([final for final in multiline_finals if is_bare_program(final)], dtype=pl.String)
    return answers.with_columns(
        final=pl.when(pl.col("final").is_in(programs.implode()))
        .then(pl.format("program {}", "final_id"))
        .otherwise(pl.col("final").str.head(_MAX_FINAL_LENGTH))
    )


def _build_problem_document(results: Results, problem: Problem, tables: _Tables) -> Row:
    """Return the document of `problem`, with a group per experiment. `tables` has only its rows."""
    texts = TextTable()
    # Replace each final answer with its index in `texts`.
    finals = tables["answers"]["final"].drop_nulls().unique(maintain_order=True)
    text_indices = pl.Series([texts.add_text(final, syntax="formula") for final in finals], dtype=pl.Int32)
    tables["answers"] = tables["answers"].with_columns(
        pl.col("final").replace_strict(finals, text_indices, default=None, return_dtype=pl.Int32)
    )
    partitions = {
        name: table.partition_by(EXPERIMENT_COLUMNS, as_dict=True) for name, table in tables.items()
    }
    groups = []
    for label in results.sort_labels(
        map(ExperimentLabel._make, (*partitions["plan"], *partitions["answers"]))
    ):
        group_tables = {
            name: partitions[name].get(label, table.clear()).drop(GROUP_COLUMNS)
            for name, table in tables.items()
        }
        groups.append(_build_group(results, label, group_tables))
    return {
        "benchmark": problem.benchmark,
        "id": problem.id,
        "question": texts.add_text(problem.question),
        "history": [(message.role, texts.add_text(message.content)) for message in problem.history],
        "gold": None if problem.gold is None else texts.add_text(problem.gold, syntax="formula"),
        "groups": groups,
    } | texts.to_document()


def _build_group(results: Results, label: ExperimentLabel, tables: _Tables) -> Row:
    """Return the trajectories, attractors and answers of the experiment `label` on one problem.

    `tables` has only that group's rows. A seed that has not been analysed is listed as unfinished.
    """
    trajectories = {row["seed"]: row for row in tables["trajectories"].to_dicts()}
    seeds = sorted({*tables["plan"]["seed"], *tables["answers"]["seed"].unique()})
    analysis = next(iter(tables["groups"].to_dicts()), {"status": "not_analysed", "attractors": 0})
    experiment = next((item for item in results.job.experiments if item.label == label), None)
    if fork := experiment and describe_fork(results.job, experiment):
        analysis["status"] = "fork"
        seeds = sorted({*tables["answers"]["seed"], *tables["failures"]["seed"]})  # Only the selected ones.
        outcomes = {row["seed"]: row for row in tables["fork_outcomes"].to_dicts()}
        trajectories = {
            seed: {"seed": seed, "ending": "fork", "ends_in": None} | outcomes.get(seed, {}) for seed in seeds
        }
    return {
        **describe_experiment(label),
        **analysis,
        "fork": fork,
        "is_tree": bool(experiment and experiment.is_tree),
        "has_generation_order": not tables["answers"]["generation_index"].has_nulls(),
        "improvements": tables["improvements"].to_dicts(),
        "members": results.job.get_members(label.model),
        "short": results.experiments.get(label, {}).get("short"),
        "trajectories": [trajectories.get(seed, {"seed": seed, "ending": "unfinished"}) for seed in seeds],
        "lettered_attractors": _select_lettered_attractors(
            tables["attractors"].to_dicts(), list(trajectories.values())
        ),
        "failures": [
            {name: row[name] for name in ("seed", "step", "slot", "role", "drawn", "cause")}
            | {"message": truncate_middle(row["message"] or "", _MAX_MESSAGE_LENGTH)}
            for row in tables["failures"].to_dicts()
        ],
        "answers": tables["answers"].select(_DISPLAYED_ANSWER_COLUMNS).to_dict(as_series=False),
    }


def _select_lettered_attractors(attractors: list[Row], trajectories: list[Row]) -> list[Row]:
    """Select the `attractors` that get a letter on the page, because hundreds can overlap.

    These are the attractors in which a trajectory ends, then any that share no cluster with those selected.
    """
    final_ids = {trajectory["ends_in"] for trajectory in trajectories}
    selected: list[Row] = []
    used_clusters: set[int] = set()
    for row in sorted(attractors, key=lambda row: (row["attractor"] not in final_ids, row["attractor"])):
        if row["attractor"] in final_ids or used_clusters.isdisjoint(row["clusters"]):
            selected.append(row)
            used_clusters.update(row["clusters"])
    return selected
