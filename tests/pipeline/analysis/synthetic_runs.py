"""Builders for small runs with known clusters, grades and prices.

Answers are written as letters. A letter is both the cluster and the final answer, and `.` is an empty reply.
The letters in OUTCOMES have that grading outcome, and all others are incorrect.
"""

import numpy as np
import polars as pl

from tests.runs import make_run, open_test_session, run_analysis_stage
from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.store.run import Run
from tts_async.store.writer import RunWriter

OUTCOMES = {"C": "correct", "?": "error", "~": "pending", "_": "no_gold"}


def make_chain(letters, **position):
    """Return the answer rows of a chain with one state per letter."""
    return [{"letter": letter, "step": step, **position} for step, letter in enumerate(letters, 1)]


def make_population(*states, **position):
    """Return the answer rows of a population. Each answer's parent is the same slot of the previous state."""
    return [
        {"letter": letter, "step": step, "slot": slot, "method": "rsa", **position}
        for step, letters in enumerate(states, 1)
        for slot, letter in enumerate(letters)
    ]


def make_samples(letters, **position):
    return make_population(letters, method="parallel", **position)


def build_run(directory, answers, *, prices=None, columns=None, **analysis):
    """Write a graded and embedded run with `answers` and the `analysis` settings.

    Each answer has one call of a million output tokens, so `prices` are in USD per answer. Each letter has a
    distinct vector. `columns` maps problems to the values of their breakdown columns.
    """
    models = {
        name: {"endpoint": "e", "name": name, "usd_per_million": price and {"input": 0, "output": price}}
        for name, price in (prices or {"m": 1, "weak": 1}).items()
    }
    defaults = {"text": "", "drawn": "m", "problem": "p", "method": "self_refine", "model": "m"}
    rows = [defaults | {"key": key} | row for key, row in enumerate(answers)]
    states = {(row["method"], row["model"]): row["step"] for row in sorted(rows, key=lambda row: row["step"])}
    job = Job.model_validate(
        {
            "name": "test",
            "endpoints": {"e": {"serve": "simulator"}},
            "models": models,
            "mixes": {"mix": {"models": ["m", "weak"]}},
            "benchmarks": {
                "b": {"path": "/b.jsonl", "by": list(columns[next(iter(columns))]) if columns else []}
            },
            "experiments": [
                {"benchmark": "b", "method": method, "model": model, "seeds": 1, "states": count}
                | {"independent": method in ("parallel", "best_of")}
                for (method, model), count in states.items()
            ],
            "analysis": {"shuffles": 2, "sweep_problems": 0} | analysis,
        }
    )
    problems = [
        Problem("b", name, f"{name}?", columns=(columns or {}).get(name, {}))
        for name in dict.fromkeys(row["problem"] for row in rows)
    ]
    run = make_run(directory, job=job, problems=problems, answers=rows)
    letter = pl.col("letter").replace(".", None)
    letters = pl.DataFrame({name: [row[name] for row in rows] for name in ("key", "letter")})
    outcome = pl.col("letter").replace_strict(OUTCOMES, default="wrong")
    correct = outcome.replace_strict({"correct": True, "wrong": False}, default=None)
    vector_key = letter.replace_strict({chr(n): n for n in range(128)}, default=None)
    calls = run.open_table("answers").scan().collect()
    with RunWriter(directory) as writer:
        writer.replace_table(
            "grades", letters.with_columns(canonical=letter, outcome=outcome, correct=correct)
        )
        writer.replace_table("embedded", letters.with_columns(analysis_seed=0, vector_key=vector_key))
        writer.extend("vectors", pl.DataFrame({"key": range(128), "vector": np.eye(128).tolist()}))
        writer.extend(
            "calls", calls.with_columns(stage=pl.lit("generate"), input_tokens=0, output_tokens=10**6)
        )
    return run


def edit_table(run, table_name, transform):
    with RunWriter(run.directory) as writer:
        writer.replace_table(table_name, transform(run.open_table(table_name).read()))


def fail_trajectory(run, *, states, answers, problem="p", method="self_refine", seed=0):
    """Plan the trajectory with `states` and `answers`, and record a failed call for it."""
    filters = {"problem": problem, "method": method, "seed": seed}
    is_selected = pl.all_horizontal(pl.col(name) == value for name, value in filters.items())
    sizes = {"states": states, "answers": answers}
    edit_table(
        run,
        "plan",
        lambda rows: rows.with_columns(
            pl.when(is_selected).then(size).otherwise(column).alias(column) for column, size in sizes.items()
        ),
    )
    position = {"key": -1 - run.failures().height, "benchmark": "b", "variant": "", "model": "m"} | filters
    with RunWriter(run.directory) as writer:
        writer.append("failures", position | {"stage": "generate", "drawn": "m", "cause": "refused"})


def mark_imported(run):
    """Mark `run` as imported, so that its shorter trajectories count as having ended early."""
    run.manifest.model_copy(update={"imported_from": "file.csv"}).save(run.directory)
    return run


def make_seeds(make_trajectory, *trajectories, **position):
    return [
        row
        for seed, letters in enumerate(trajectories)
        for row in make_trajectory(letters, seed=seed, **position)
    ]


async def run_analysis(run, ray_address=None):
    async with open_test_session(run.directory) as session:
        await run_analysis_stage(session, ray_address)
    return Run(run.directory)


def get_counts(run, **filters):
    """Return each metric's numerator and denominator."""
    return {
        row["metric"]: (row["count"], row["n"]) for row in run.metrics().filter(True, **filters).to_dicts()
    }


def get_curve(run, name, **filters):
    return dict(run.result("curves").filter(curve=name, **filters).select("x", "value").iter_rows())


def get_single_row(run, table, **filters):
    (row,) = run.result(table).filter(True, **filters).to_dicts()
    return row
