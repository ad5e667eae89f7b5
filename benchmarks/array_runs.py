"""Analyzed run directories built from arrays of final answers, with no model and no grader."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from tts_async.config.job import Experiment, Job
from tts_async.datasets.problem import Problem
from tts_async.pipeline.analysis.stage import AnalysisStage
from tts_async.pipeline.grading.outputs import choose_outputs
from tts_async.session.session import open_session
from tts_async.store.manifest import Manifest
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter

GOLD, NO_FINAL = 0, -1
SETTINGS = ("primary", "mix")


@dataclass(frozen=True)
class AnswerArrays:
    """One experiment's answers, indexed by problem, seed, state and slot. A fork's exclude its prefix."""

    experiment: Experiment
    finals: np.ndarray
    parents: np.ndarray | None = None  # Has one more axis, of size K. If None, the parent has the same slot.
    vectors: np.ndarray | None = None  # If None, answers are grouped by final answer.
    tokens: np.ndarray | None = None
    scores: np.ndarray | None = (
        None  # With scores there are no verdicts. NaN is a crash, and inf a grader error.
    )
    is_other: np.ndarray | None = None  # The answers that the mix's second model wrote.
    is_stored: np.ndarray | None = None  # The other answers are planned but missing.
    # Why a trajectory's answers are missing, unless it is still running.
    fails: bool = False
    ends_early: bool = False


def make_experiment(benchmark: str, method: str, model: str, seeds: int, attempts: int) -> Experiment:
    sizes = {
        "rsa": {"states": attempts // 12, "population": 12, "parents": 3},
        "parallel": {"states": 1, "population": attempts, "independent": True, "own_output": True},
    }
    return Experiment(
        benchmark=benchmark,
        method=method,
        model=model,
        seeds=seeds,
        **sizes.get(method, {"states": attempts}),
    )


def get_shape(experiment: Experiment, problems: int) -> tuple[int, int, int, int]:
    return problems, experiment.seeds, experiment.states, experiment.population


def draw_parents(experiment: Experiment, problems: int, rng: np.random.Generator) -> np.ndarray:
    if not experiment.parents:
        return np.zeros((*get_shape(experiment, problems), 1), np.intp)
    return rng.random((*get_shape(experiment, problems), experiment.population)).argsort()[
        ..., : experiment.parents
    ]


def build_analyzed_run(
    directory: Path,
    experiments: Sequence[AnswerArrays],
    settings: Mapping[str, object] = {},
    *,
    make_problem: Callable[[int], Problem] | None = None,
    cluster_by: str | None = None,
) -> Run:
    """Write and analyze a run, with one call per answer. Shuffles and sweeps are off: no claim uses them.

    `make_problem` returns the problem with a given index. By default, all questions and gold answers differ.
    """
    model = {"endpoint": "none", "usd_per_million": {"input": 0, "output": 1}}
    has_vectors = experiments[0].vectors is not None
    model_names = {"primary", "other", *(arrays.experiment.model for arrays in experiments)}
    job = Job.model_validate(
        {
            "name": "calibration",
            "endpoints": {"none": {"serve": "simulator"}},
            "models": {name: model | {"name": name} for name in sorted(model_names - {"mix"})},
            "mixes": {"mix": {"models": ["primary", "other"]}},
            "benchmarks": {
                arrays.experiment.benchmark: {"path": "unread.jsonl", "cluster_by": cluster_by}
                for arrays in experiments
            },
            "experiments": [arrays.experiment for arrays in experiments],
            "analysis": {
                "shuffles": 0,
                "sweep_problems": 0,
                "group_by": "embedding" if has_vectors else "final_answer",
            }
            | dict(settings),
        }
    )
    rows = pl.concat(map(_build_rows, experiments)).with_columns(key=pl.int_range(pl.len()), text=pl.lit(""))
    plan = rows.group_by(TRAJECTORY_COLUMNS).agg(
        states=pl.col("step").max(),
        answers=pl.len(),
        job=pl.lit(job.name),
        fork_step=pl.col("fork_step").first(),
    )
    interruptions = rows.filter(~pl.col("is_stored")).unique(TRAJECTORY_COLUMNS, keep="first")
    rows = rows.filter("is_stored")
    problems = [
        make_problem(int(name)) if make_problem else Problem(benchmark, name, f"{benchmark} {name}?", name)
        for benchmark, name in plan.select("benchmark", "problem").unique().rows()
    ]
    correct = pl.col("final") == GOLD
    grades = rows.select(
        "key",
        canonical=pl.col("final").replace(NO_FINAL, None).cast(pl.String),
        correct=correct,
        outcome=pl.when(correct).then(pl.lit("correct")).otherwise(pl.lit("wrong")),
    )
    if experiments[0].scores is not None:
        scores = pl.lit(rows["grade_score"])
        grades = grades.with_columns(
            correct=pl.lit(None, pl.Boolean),
            outcome=pl.when(scores == np.inf).then(pl.lit("error")).otherwise(pl.lit("scored")),
            grade_score=pl.when(scores.is_finite()).then(scores),
        )
    with RunWriter(directory) as writer:
        Manifest(job=job, simulated=True).save(directory)
        writer.replace_table("plan", plan)
        writer.replace_table("problems", pl.DataFrame([problem.to_row() for problem in problems]))
        writer.replace_table("grades", grades)
        if (failures := interruptions.filter("fails")).height:
            writer.extend(
                "failures", failures.with_columns(stage=pl.lit("generate"), cause=pl.lit("refused"))
            )
        if (ends := interruptions.filter("ends_early")).height:
            answer_count = pl.col("step") - 1 - pl.col("fork_step").fill_null(0)
            reason = pl.when(pl.col("fork_step") == pl.col("step") - 1).then(pl.lit("not_selected"))
            writer.extend(
                "ends", ends.with_columns(states=pl.col("step") - 1, answers=answer_count, reason=reason)
            )
        writer.extend("answers", rows)
        writer.extend("calls", rows.with_columns(stage=pl.lit("generate"), input_tokens=0))
        if has_vectors:
            vectors = np.concatenate(
                [arrays.vectors.reshape(arrays.finals.size, -1) for arrays in experiments]
            )
            writer.extend(
                "vectors", rows.select("key", vector=pl.Series(vectors.astype(np.float32)).arr.to_list())
            )
            writer.replace_table("embedded", rows.select("key", analysis_seed=0, vector_key="key"))
        asyncio.run(_run_analysis(writer, grades))
    return Run(directory)


async def _run_analysis(writer: RunWriter, grades: pl.DataFrame) -> None:
    async with open_session(writer) as session:
        writer.replace_table("outputs", choose_outputs(session, grades)[0])
        await AnalysisStage().run(session)


def _build_rows(answers: AnswerArrays) -> pl.DataFrame:
    problem, seed, state, slot = np.indices(answers.finals.shape).reshape(4, -1)
    parents = slot[:, None] if answers.parents is None else answers.parents.reshape(len(slot), -1)
    tokens = np.full(len(slot), 1000) if answers.tokens is None else answers.tokens.ravel()
    columns = {"problem": problem, "seed": seed, "step": state + 1, "slot": slot, "output_tokens": tokens}
    if answers.scores is not None:
        columns["grade_score"] = answers.scores.astype(np.float64).ravel()
    for name, mask in (("is_other", answers.is_other), ("is_stored", answers.is_stored)):
        columns[name] = np.full(len(slot), name == "is_stored") if mask is None else mask.flatten()
    is_other = pl.col("is_other") | (answers.experiment.model == "other")
    return pl.DataFrame(columns | {"final": answers.finals.ravel().astype(np.int64)}).with_columns(
        pl.col("problem").cast(pl.String),
        **{
            name: pl.lit(value)
            for name, value in zip(EXPERIMENT_COLUMNS, answers.experiment.label, strict=True)
        },
        drawn=pl.when(is_other).then(pl.lit("other")).otherwise(pl.lit("primary")),
        step=pl.col("step") + answers.experiment.fork_step,
        fork_step=pl.lit(answers.experiment.fork_step or None, pl.Int32),
        fails=answers.fails,
        ends_early=answers.ends_early,
        parents=pl.lit(pl.Series(parents.copy()).arr.to_list()).list.head(
            (pl.col("step") + answers.experiment.fork_step > 1) * parents.shape[1]
        ),
    )
