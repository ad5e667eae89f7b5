"""Sample runs for the report's tests, either analysed by the real stage or given hand-written results."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import polars as pl

from tests.runs import make_run, open_test_session, run_analysis_stage
from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.store.manifest import Manifest
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS
from tts_async.store.writer import RunWriter

# Text that the page must display literally.
MARKUP = '</script><script>window.ran = 1</script><img src="x" onerror="window.ran = 1"><!-- {{ 7 }} &amp;'
STATE_COUNT = 24
BREAKOUT_STATE = 20
MIXES = {"mix": {"models": ["a", "b"]}}
_SEED_COUNT = 3
_CORRECT_CLUSTER = 6
_METHOD_SETTINGS = {
    "self_refine": {"states": STATE_COUNT},
    "rsa": {"states": 3, "population": 4, "parents": 2},
    "parallel": {"states": 1, "population": STATE_COUNT, "independent": True},
    "direct": {"states": 1},
}


def make_job(
    settings, methods=("self_refine",), *, benchmarks=("sums",), models=None, mixes=None, name="test"
):
    """Return a job with an experiment for each benchmark, method and model setting in `settings`."""
    mixes, models = mixes or {}, models or {}
    model_names = [setting for setting in settings if setting not in mixes]
    model_names += (member for mix in mixes.values() for member in mix["models"])
    return Job.model_validate(
        {
            "name": name,
            "endpoints": {"server": {"urls": ["http://127.0.0.1:9/private"]}},
            "models": {
                model: {"endpoint": "server", "name": model, "max_tokens": 64} | models.get(model, {})
                for model in model_names
            },
            "mixes": mixes,
            "benchmarks": {benchmark: {"path": "/problems.jsonl"} for benchmark in benchmarks},
            "experiments": [
                {"benchmark": benchmark, "method": method, "model": setting, "seeds": _SEED_COUNT}
                | _METHOD_SETTINGS[method]
                for benchmark, method, setting in product(benchmarks, methods, settings)
            ],
            "analysis": {"shuffles": 1},
        }
    )


def make_analysed_run(
    directory,
    job,
    *,
    ids=("1", "2"),
    gold=True,
    text="A reply",
    simulated=False,
    is_stored=lambda answer: True,
    before_analysis=None,
):
    """Write and analyse a run of `job` on the problems `ids`, with the clusters of `_choose_cluster`.

    An answer for which `is_stored` returns False is planned but missing. `before_analysis(writer, answers)`
    may write more to the run, and returns the answers to store.
    """
    problems = [
        Problem(benchmark, problem_id, f"{text}{'?' * (1 + ids.index(problem_id))}", text if gold else None)
        for benchmark, problem_id in product(job.benchmarks, ids)
    ]
    rows = [
        row
        for experiment, problem_id in product(job.experiments, ids)
        for row in _iter_answers(job, experiment, problem_id, text, gold)
    ]
    complete_run = make_run(
        directory / "complete", job=job, problems=problems, answers=rows, simulated=simulated
    )
    answers = complete_run.open_table("answers").scan().collect()
    answers = answers.filter(pl.Series([is_stored(row) for row in answers.to_dicts()]))
    with RunWriter(directory / "run") as writer:
        complete_run.manifest.save(writer.directory)
        for name in ("problems", "plan"):
            writer.replace_table(name, complete_run.open_table(name).read())
        if before_analysis:
            answers = before_analysis(writer, answers)
        writer.replace_table("grades", _make_grades(answers))
        if answers.height:
            writer.extend("answers", answers)
    # Use a new thread, because Playwright keeps an event loop running in the test's thread.
    with ThreadPoolExecutor() as executor:
        executor.submit(asyncio.run, _analyse_run(directory / "run")).result()
    return Run(directory / "run")


def _iter_answers(job, experiment, problem_id, text, has_gold):
    members, population = job.get_members(experiment.model), experiment.population
    for seed, step, slot in product(range(_SEED_COUNT), range(1, experiment.states + 1), range(population)):
        cluster = _choose_cluster(experiment.method, len(members) > 1, seed, step, slot)
        parents = [(slot + offset) % population for offset in range(experiment.parents or 1)]
        yield _get_label_columns(experiment) | {
            "problem": problem_id,
            "seed": seed,
            "step": step,
            "slot": slot,
            "parents": parents if step > 1 else [],
            "drawn": members[-1 if step >= BREAKOUT_STATE else 0],
            "text": f"{text} {seed}.{step}",
            "given_cluster": str(cluster),
            "given_correct": cluster == _CORRECT_CLUSTER if has_gold else None,
        }


def _choose_cluster(method, is_mix, seed, step, slot):
    """Return an answer's cluster. Answers cycle through the clusters, except in `self_refine`.

    There, seeds 0 and 1 get stuck in the incorrect cluster 2, and in a mix, seed 0 later leaves it.
    """
    if method != "self_refine":
        return (seed + step + slot) % 7
    if seed == 2 or (is_mix and seed == 0 and step >= BREAKOUT_STATE):
        return 3 + step % 6
    return min(2, step - 1)


def _get_label_columns(experiment):
    return dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True))


def _make_grades(answers):
    outcome = pl.col("given_correct").replace_strict({True: "correct", False: "wrong"}, default="no_gold")
    return answers.select(
        "key", final="given_cluster", canonical="given_cluster", correct="given_correct", outcome=outcome
    )


async def _analyse_run(run_directory):
    async with open_test_session(run_directory) as session:
        await run_analysis_stage(session)


def make_run_with_results(
    directory, job, *, group_count=400, simulated=False, experiment_columns=None, **tables
):
    """Write a run whose analysis tables contain the rows in `tables`.

    A row belongs to the job's first experiment by default. `experiment_columns` overrides values in every row
    of the `experiments` table.
    """
    directory.mkdir(exist_ok=True)
    Manifest(job=job, simulated=simulated).save(directory)
    tables["summary"] = [
        {"settings": job.analysis.model_dump_json(), "stored_answers": 0, "analysed_answers": 0}
    ]
    tables["experiments"] = [
        {
            **_get_label_columns(experiment),
            **experiment.model_dump(include={"states", "seeds", "population", "independent"}),
            **dict.fromkeys(("groups", "finished", "searched"), group_count),
            "rule": "per_cluster" if experiment.states > 1 else None,
            "attempts": experiment.states * experiment.population,
            "short": False,
            **(experiment_columns or {}),
        }
        for experiment in job.experiments
    ]
    default_label = _get_label_columns(job.experiments[0])
    (directory / "analysis").mkdir()
    for name, schema in TABLES.items():
        rows = [default_label | row for row in tables.get(name, [])]
        pl.DataFrame(rows, schema=schema).write_parquet(directory / "analysis" / f"{name}.parquet")
    return Run(directory)


def make_metric(name, value, **columns):
    interval = {"low": value / 2, "high": (1 + value) / 2}
    return {"metric": name, "value": value, **interval, "n": 30, "problems": 10} | columns


def make_claim(name, difference, verdict, **columns):
    pool = {"experiments": 1, "among": 1, "opposite": 0, "models": ["mix"], "other_models": ["a"]}
    metric = name.removeprefix("mix_")
    return make_comparison("", metric, difference, 0, verdict, claim=name, p=0.01, **pool) | columns


def make_comparison(kind, metric, value, other_value, verdict, **columns):
    """Return a row of `comparisons` whose interval contains zero if `verdict` is "within_noise"."""
    difference = value - other_value
    margin = 2 * abs(difference) + 0.01 if verdict == "within_noise" else abs(difference) / 2
    return (
        {"kind": kind, "metric": metric, "matched": "attempts", "at": 60, "problems": 10, "verdict": verdict}
        | {"value": value, "other_value": other_value, "difference": difference}
        | {"low": difference - margin, "high": difference + margin}
        | {"other_method": "self_refine", "other_variant": "", "other_model": "a"}
        | columns
    )
