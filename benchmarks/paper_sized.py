"""A synthetic run directory shaped like the paper's main grid, ready for `analyze`.

At scale 1 it has 539 problems, each with 3 methods × 4 model settings (6,468 groups of 180 answers, a third
of them RSA) and the parallel samples of each setting.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from tts_async.config.job import Experiment, Job
from tts_async.datasets.problem import Problem
from tts_async.pipeline.embedding.stage import compute_recipe_hash
from tts_async.pipeline.grading.answers import StoredAnswers
from tts_async.pipeline.runner import run_stages
from tts_async.session.session import open_session
from tts_async.store.manifest import Manifest
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter

PROBLEMS = {"imo": 400, "amo": 39, "games": 100}
PRICES = {"oss": 0.5, "gemma": 0.1, "granite": 0.1}
METHODS = {
    "self_refine": {"states": 60},
    "reasoning_cache": {"states": 60},
    "rsa": {"states": 5, "population": 12, "parents": 3},
    "parallel": {"states": 1, "population": 60, "independent": True, "own_output": True},
}
SEEDS, DIMENSIONS = 3, 256
# Each answer has one of its problem's topics. The first few are attractors, and some give the gold answer.
_TOPICS, _ATTRACTOR_TOPICS, _LATENT = 24, 3, 8
# Rows are shuffled within a window of problems, as they are when replies arrive.
_WINDOW_PROBLEMS = 32


def build_paper_sized_run(
    directory: Path, scale: float = 1.0, text_length: int = 1000, replies: Sequence[str] = ()
) -> Run:
    """Write a run with `scale` times the paper's problems. Texts are `replies`, or `text_length` long."""
    job, rng = _build_job(), np.random.default_rng(0)
    words = np.array(["let", "so", "the", "sum", "$x^2$", "is", "prime", "by", "induction", "hence", "bound"])
    prose = pl.Series([" ".join(rng.choice(words, text_length))[:text_length] for _ in range(256)])
    prose = pl.Series(replies) if replies else prose
    names = {
        benchmark: [f"{benchmark}-{i}" for i in range(max(1, round(count * scale)))]
        for benchmark, count in PROBLEMS.items()
    }
    plans, grades, row_count = [], [], 0
    with RunWriter(directory) as writer:
        Manifest(job=job, simulated=True).save(directory)
        for benchmark, problems in names.items():
            for start in range(0, len(problems), _WINDOW_PROBLEMS):
                rows, vectors = _generate_window(
                    job, benchmark, problems[start : start + _WINDOW_PROBLEMS], rng
                )
                # An odd multiplier scatters the row numbers over 63 bits without a collision.
                numbers = np.arange(row_count, row_count := row_count + rows.height, dtype=np.uint64)
                rows = rows.with_columns(
                    key=(numbers * np.uint64(0x9E3779B97F4A7C15) & np.uint64(2**63 - 1)).astype(np.int64),
                    text=prose.gather(rng.integers(0, len(prose), rows.height))
                    + (" \\boxed{" + rows["final"] + "}"),
                    finish_reason=pl.Series(["stop", "length"]).gather(
                        (rng.random(rows.height) < 0.01).astype(int)
                    ),
                ).with_columns(call_key="key")
                writer.extend("answers", rows)
                writer.extend("calls", _generate_calls(rows, prose, rng))
                writer.extend("vectors", rows.select("key", vector=pl.Series(vectors).arr.to_list()))
                plans.append(
                    rows.group_by(TRAJECTORY_COLUMNS).agg(states=pl.col("step").max(), answers=pl.len())
                )
                grades.append(rows.select("key", "final", "correct"))
        graded = pl.concat(grades)
        outcome = pl.when("correct").then(pl.lit("correct")).otherwise(pl.lit("wrong"))
        writer.replace_table("grades", graded.with_columns(canonical="final", outcome=outcome))
        writer.replace_table(
            "plan", pl.concat(plans).sort(TRAJECTORY_COLUMNS).with_columns(job=pl.lit(job.name))
        )
        writer.replace_problems(
            Problem(benchmark, problem, f"Synthetic problem {problem}.", "0")
            for benchmark in names
            for problem in names[benchmark]
        )
    # In a thread, since a test may have an event loop running.
    with ThreadPoolExecutor() as thread:
        thread.submit(asyncio.run, _mark_graded_and_embedded(directory)).result()
    return Run(directory)


async def _mark_graded_and_embedded(directory: Path) -> None:
    """Record the grade and embed stages as complete, so that `analyze` skips them."""
    with RunWriter(directory) as writer:
        async with open_session(writer) as session:
            index = StoredAnswers(session).index
            writer.replace_table(
                "grades",
                session.run.open_table("grades").read().drop("basis", "grader").join(index, on="key"),
            )
            writer.replace_table(
                "embedded",
                index.select("key", analysis_seed=0, vector_key="key", recipe=compute_recipe_hash(session)),
            )
    await run_stages(directory, "embed", use_stored_settings=True)


def _build_job() -> Job:
    model = {"endpoint": "none", "max_tokens": 4096}
    return Job.model_validate(
        {
            "name": "paper-sized",
            "endpoints": {"none": {"serve": "simulator"}},
            "models": {
                name: model | {"name": name, "usd_per_million": {"input": price / 5, "output": price}}
                for name, price in PRICES.items()
            }
            | {"embed": {"endpoint": "none", "name": "embed", "dimensions": DIMENSIONS}},
            "mixes": {"mix": {"models": list(PRICES)}},
            "benchmarks": {name: {"path": f"/{name}.jsonl"} for name in PROBLEMS},
            "experiments": [
                {"benchmark": benchmark, "method": method, "model": setting, "seeds": SEEDS, **sizes}
                for benchmark in PROBLEMS
                for method, sizes in METHODS.items()
                for setting in (*PRICES, "mix")
            ],
            "analysis": {"embedder": "embed"},
        }
    )


def _generate_window(
    job: Job, benchmark: str, problems: list[str], rng: np.random.Generator
) -> tuple[pl.DataFrame, np.ndarray]:
    experiments = [experiment for experiment in job.experiments if experiment.benchmark == benchmark]
    rows = pl.concat(
        _generate_trajectories(experiment, job.get_members(experiment.model), len(problems), rng)
        for experiment in experiments
    )
    rows = rows[rng.permutation(rows.height)]
    problem, topic = rows["problem"].to_numpy(), rows["topic"].to_numpy()
    is_correct = rng.random((len(problems), _TOPICS)) < rng.beta(0.5, 2, (len(problems), 1))
    finals = pl.Series(np.where(is_correct[problem, topic], 0, topic + 1)).cast(pl.String)
    centres = rng.standard_normal((len(problems), _TOPICS, _LATENT), np.float32)
    latent = centres[problem, topic] + 0.3 * rng.standard_normal((rows.height, _LATENT), np.float32)
    vectors = latent @ rng.standard_normal((_LATENT, DIMENSIONS), np.float32)
    vectors += 0.5 * rng.standard_normal(vectors.shape, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    answers = rows.with_columns(
        problem=pl.Series(problems).gather(problem), final=finals, correct=finals == "0"
    )
    return answers, vectors


def _generate_trajectories(
    experiment: Experiment, models: tuple[str, ...], problems: int, rng: np.random.Generator
) -> pl.DataFrame:
    shape = (problems, SEEDS, experiment.states, experiment.population)
    topics = rng.integers(0, _TOPICS, shape)
    parents = rng.random((*shape, experiment.population)).argsort()[..., : experiment.parents or 1]
    retention = 0.99 if len(models) == 1 else 0.95
    for step in range(1, experiment.states):
        previous_topics = topics[:, :, step - 1, None, :]
        parent_topics = np.take_along_axis(previous_topics, parents[:, :, step], axis=-1).min(axis=-1)
        new_topics = np.where(
            rng.random(parent_topics.shape) < 0.15, parent_topics % _ATTRACTOR_TOPICS, topics[:, :, step]
        )
        topics[:, :, step] = np.where(
            (parent_topics < _ATTRACTOR_TOPICS) & (rng.random(parent_topics.shape) < retention),
            parent_topics,
            new_topics,
        )
    problem, seed, state, slot = np.indices(shape).reshape(4, -1)
    rows = pl.DataFrame({"problem": problem, "seed": seed, "step": state + 1, "slot": slot})
    labels = zip(("benchmark", "method", "variant", "model"), experiment.label, strict=True)
    return rows.with_columns(
        **{name: pl.lit(value) for name, value in labels},
        topic=topics.ravel(),
        drawn=pl.Series(models).gather(rng.integers(0, len(models), rows.height)),
        parents=pl.Series(parents.reshape(rows.height, -1).copy()).arr.to_list(),
    ).with_columns(pl.col("parents").list.head(pl.when(pl.col("step") > 1).then(99).otherwise(0)))


def _generate_calls(answers: pl.DataFrame, prose: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    two_calls = (pl.col("step") > 1) & pl.col("method").is_in(["self_refine", "reasoning_cache"])
    replies = answers.with_columns(call=two_calls.cast(pl.Int32), role=pl.lit("answer"))
    critiques = replies.filter(two_calls).with_columns(pl.col("key") ^ 1, call=0, role=pl.lit("critique"))
    # By key, so that the draws of the rows that follow do not depend on the texts.
    critiques = critiques.with_columns(text=prose.gather(critiques["key"] % len(prose)))
    calls = pl.concat([replies, critiques])
    price = pl.col("drawn").replace_strict(PRICES) / 1e6
    return calls.with_columns(
        stage=pl.lit("generate"),
        input_tokens=rng.integers(200, 3000, calls.height),
        output_tokens=rng.integers(200, 4000, calls.height),
        latency=rng.lognormal(2, 1, calls.height),
        attempts=1,
        resampled=False,
    ).with_columns(cost=price * (pl.col("input_tokens") / 5 + pl.col("output_tokens")))
