"""Random runs that combine failed calls, early ends, unfinished trajectories and ungraded answers."""

import re
from itertools import product
from random import Random

import polars as pl
import pytest

from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    edit_table,
    make_chain,
    make_population,
    make_samples,
    run_analysis,
)
from tts_async.commands.compare import summarize_comparison
from tts_async.errors import InputError
from tts_async.pipeline.report import contents
from tts_async.pipeline.report.figures.layout import SeriesStyles
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.summary import summarize_run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter


def make_incomplete_run(directory, rng):
    alphabet = rng.choice(["aaabC.", "aaaaaaaaaC", "aaabbbCC.?", "aaaaaaabbbCCCC" * 9 + "~", "_", "."])
    statuses = rng.choice(
        [["complete"] * 9 + ["failed", "ended", "running"], ["ended", "complete"], ["failed", "complete"]]
    )
    states, answers = rng.choice([1, 2, 3, 6, 14]), []
    shapes = {
        make_chain: (states, 1),
        make_population: (min(states, 6), 3),
        make_samples: (1, rng.choice([1, 2 * states])),
    }
    trajectories = product(
        map(str, range(rng.choice([1, 7]))), ("m", "mix"), shapes, range(rng.choice([1, 3]))
    )
    for problem, model, build, seed in trajectories:
        letters = ["".join(rng.choices(alphabet, k=shapes[build][1])) for _ in range(shapes[build][0])]
        rows = build(
            *(letters if build is make_population else ["".join(letters)]),
            problem=problem,
            model=model,
            seed=seed,
        )
        answers += (row | {"drawn": rng.choice(["m", "weak"]) if model == "mix" else "m"} for row in rows)
    run = build_run(directory, answers, answers_per_cluster=3, prices={"m": 1, "weak": rng.choice([2, None])})
    plan = run.open_table("plan").read().to_dicts()
    with RunWriter(directory) as writer:
        for key, row in enumerate(plan, 10**6):
            status = rng.choice(statuses)
            position = {name: row[name] for name in TRAJECTORY_COLUMNS} | {"key": key}
            if status == "ended":
                writer.append("ends", position | {"states": row["states"], "answers": row["answers"]})
            elif status == "failed":
                writer.append("failures", position | {"stage": "generate", "drawn": "m", "cause": "refused"})
            if status != "complete":
                row["answers"] += row["answers"] // row["states"]
                row["states"] += row["states"] > 1
    edit_table(run, "plan", lambda rows: pl.DataFrame(plan, rows.schema))
    return run


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))]
)
async def test_incomplete_run_has_valid_results(tmp_path, seed):
    run = await run_analysis(make_incomplete_run(tmp_path, Random(seed)))

    for name in ("metrics", "curves", "budgets", "comparisons", "claims"):
        rows = run.result(name)
        value = pl.col("difference" if "difference" in rows.columns else "value")
        assert rows.filter(
            ~(value.is_finite() & value.is_between(pl.col("low") - 1e-9, pl.col("high") + 1e-9))
        ).is_empty()
    assert run.result("curves")["value"].is_between(0, 1 + 1e-9).all()
    assert (
        run.metrics()
        .filter(~pl.col("least").is_between(0, pl.col("most")) | (pl.col("most") > 1 + 1e-9))
        .is_empty()
    )
    results, summary = Results(run), summarize_run(run)
    tables = [build(results, PaperValues(results)) for build in contents.TABLE_BUILDERS.values()]
    texts = [
        f"{cell.text} {cell.interval}"
        for table in tables
        for row in table.rows
        for cell in row.values()
        if cell
    ]
    for build_chart in contents.CHART_BUILDERS.values():
        build_chart(results, SeriesStyles(results))
    try:
        texts += map(" ".join, summarize_comparison(run.directory, "mix", "m").table)
    except InputError as error:
        assert "no finished, measured problem in common" in str(error)
    assert not re.search(r"\b(None|nan|inf)\b", " ".join([*texts, *summary.sentences]))
