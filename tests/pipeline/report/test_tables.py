"""Tables and summaries of runs that go through the real analysis stage."""

import polars as pl
import pytest

from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    make_chain,
    make_samples,
    run_analysis,
)
from tts_async.pipeline.report.contents import TABLE_BUILDERS
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.summary import summarize_run
from tts_async.store.writer import RunWriter


def build_table(run, name):
    results = Results(run)
    return TABLE_BUILDERS[name](results, PaperValues(results))


def get_cell_texts(run, name, *columns):
    return [tuple(row[column].text for column in columns) for row in build_table(run, name).rows]


async def test_missing_final_answers_lead_summary(tmp_path):
    answers = [row | {"text": "Let me think. " * 20 + "\nA: 18\x1b[2J"} for row in make_chain("a...")]

    statement, example, *_ = summarize_run(await run_analysis(build_run(tmp_path, answers))).sentences

    assert statement.startswith("No final answer was found in 75% of the answers")
    assert example.startswith("  …") and example.endswith(r"think. A: 18\x1b[2J")


@pytest.mark.slow
@pytest.mark.parametrize(("cheap_call_count", "expect_warning"), [(50, False), (90, True)])
async def test_unequal_hosts_warning(tmp_path, cheap_call_count, expect_warning):
    run = build_run(tmp_path, [*make_chain("aC"), *make_samples("aC")])
    call = {"benchmark": "b", "variant": "", "model": "m", "drawn": "m", "stage": "generate"}
    calls = [
        call | {"method": method, "host": "Cheap" if index < cheap_count else "10.1.2.3:8000"}
        for method, cheap_count in (("self_refine", 50), ("parallel", cheap_call_count))
        for index in range(100)
    ]
    with RunWriter(tmp_path) as writer:
        writer.extend("calls", pl.DataFrame(calls).with_columns(key=1000 + pl.int_range(pl.len())))

    assert (
        any("Unequal hosts" in sentence for sentence in summarize_run(await run_analysis(run)).sentences)
        == expect_warning
    )
    assert get_cell_texts(run, "hosts", "host", "share")[:2] == [("server 1", "50.0"), ("Cheap", "50.0")]


async def test_only_mix_table(tmp_path):
    outcomes = {
        "mix only": ("aC", "aa", "aa"),
        "sampled": ("aC", "aa", "aC"),
        "single only": ("aa", "aC", "aa"),
    }
    answers = [
        row
        for name, (mix, single, sampled) in outcomes.items()
        for row in (
            *make_chain(mix, problem=name, model="mix"),
            *make_chain(single, problem=name),
            *make_samples(sampled, problem=name),
        )
    ]
    run = await run_analysis(build_run(tmp_path, answers))

    assert get_cell_texts(run, "only_mix", "problem", "solvers") == [("mix only", "Self-refine with mix")]
    assert "only single models solved 1 of 3 problems" in build_table(run, "only_mix").caption


async def test_best_value_uses_common_budget(tmp_path):
    # The chain ends correct, but each attempt costs as much as four samples. The vote is correct for less.
    answers = [
        row
        for index in range(8)
        for row in (
            *make_chain("aaC", problem=str(index), drawn="weak"),
            *make_samples("CCCC", problem=str(index)),
        )
    ]
    run = await run_analysis(build_run(tmp_path, answers, prices={"m": 1, "weak": 4}))

    assert (
        summarize_run(run).sentences[-1].startswith("Within $4.00 per problem, Parallel with m is the most")
    )
    assert get_cell_texts(run, "best_value", "method", "accuracy") == [
        ("Parallel", "100.0"),
        ("Self-refine", "0.0"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"group_by": "final_answer"}, "Each distinct final answer is a cluster"),
        ({"summarizer": "weak", "embedder": "m"}, "a summary of each answer by weak, embedded by m."),
        ({"local_embedder": "minilm"}, "each answer's full text, embedded by the local"),
        ({}, "word pairs in each answer's full text"),
    ],
)
async def test_caption_describes_vectors(tmp_path, settings, expected):
    run = await run_analysis(build_run(tmp_path, make_chain("x" + "a" * 12), **settings))

    assert expected in build_table(run, "attractors").caption


async def test_usage_includes_unconfirmed_spend(tmp_path):
    run = build_run(tmp_path, make_chain("aC"))
    with RunWriter(tmp_path) as writer:
        writer.extend("reservations", pl.DataFrame({"key": [1, 2, 2], "usd": [4.32, 1, -1]}, strict=False))

    assert build_table(await run_analysis(run), "usage").rows[-1]["usd"].text == "$4.32"
