"""The problems that claims use: the completed prefix, clusters, and the chance of guessing."""

import shutil
from math import comb
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import tts_async
from benchmarks import finding_designs
from benchmarks.array_runs import build_analyzed_run
from tts_async.commands.status import describe_stored_decision, get_run_status
from tts_async.datasets.problem import Problem
from tts_async.pipeline.analysis.inference.power import estimate_sample_sizes
from tts_async.pipeline.analysis.inference.sample import compute_guess_coverage
from tts_async.pipeline.generation.scheduler import _group_and_shuffle_by_problem
from tts_async.pipeline.report.summary import summarize_run
from tts_async.pipeline.runner import RunOptions, run_offline
from tts_async.store.status import write_status
from tts_async.utils.text import format_usd

PROBLEM_COUNT, PREFIX_LENGTH = 60, 40


def make_problem(index):
    """Problems 0 and 1 differ only in whitespace, and 1 and 2 have the same source."""
    question = {0: "What is  it?", 1: "What is it? "}.get(index, f"{index}?")
    return Problem("b", str(index), question, str(index), columns={"source": {1: 7, 2: 7}.get(index)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run in which two problems are unfinished, with 4,000 output tokens per problem at $1 per million."""
    study = finding_designs.draw_accuracies(
        np.random.default_rng(0), {"primary": 0.1, "mix": 0.9}, PROBLEM_COUNT, seeds=1
    )
    is_finished = ~np.isin(finding_designs.get_start_ranks(PROBLEM_COUNT), [PREFIX_LENGTH, PREFIX_LENGTH + 5])
    study = finding_designs.interrupt_study(study, is_finished)
    return build_analyzed_run(
        tmp_path_factory.mktemp("run"), study, make_problem=make_problem, cluster_by="source"
    )


def test_prefix_follows_the_schedulers_order(run):
    pending = [SimpleNamespace(problem=make_problem(index)) for index in range(PROBLEM_COUNT)]
    order = [group[0].problem.id for group in _group_and_shuffle_by_problem(pending)]

    assert run.result("sample").filter("in_prefix").sort("rank")["problem"].to_list() == order[:PREFIX_LENGTH]


def test_claims_and_compare_count_the_clusters_of_the_prefix(run):
    sample = run.result("sample")

    assert sample["cluster"].n_unique() == PROBLEM_COUNT - 2
    assert sample.filter(pl.col("problem").is_in(["0", "1", "2"]))["cluster"].n_unique() == 1
    for rows in (run.result("claims"), tts_async.compare(run, "mix", "primary")):
        assert set(rows.filter(metric="accuracy")["problems"]) == {
            sample.filter("in_prefix")["cluster"].n_unique()
        }


def test_status_and_summary_say_what_is_decided(run):
    sentence = summarize_run(run).sentences[2]

    assert sentence.startswith("The main comparison is already decided. Accuracy, mix minus primary model: +")
    assert (
        f"first 40 of 60 problems. Finishing the generation would cost about {format_usd(0.008)}" in sentence
    )
    assert describe_stored_decision(run.directory, get_run_status(run.directory)).endswith(sentence)


async def test_later_stages_keep_the_reason_that_generation_ended(run, tmp_path):
    directory = shutil.copytree(run.directory, tmp_path / "run")
    ending = {"cause": "out of budget", "message": "Raise budget_usd to continue."}
    write_status(directory, {"state": "incomplete", "ending": ending})

    await run_offline(directory, "analyze", RunOptions(skipped_stages=["grade", "embed"]))

    status = get_run_status(directory)
    assert status["ending"] == ending and status["answers"]["done"]


def test_summary_omits_numbers_that_favor_fast_problems(run):
    assert summarize_run(run).table == []


def test_sample_size_counts_repeated_questions_once(tmp_path):
    is_odd = np.arange(20)[:, None, None, None] % 2
    study = finding_designs.draw_accuracies(
        np.random.default_rng(0), {"primary": is_odd, "mix": 1 - is_odd}, 20
    )
    run = build_analyzed_run(
        tmp_path, study, make_problem=lambda index: Problem("b", str(index), f"{index % 10}?", "1")
    )
    (size,) = estimate_sample_sizes(run, "mix", "primary", 0.2, claim_count=1, seed_counts=[3])

    # Ten differences of ±1 bound the variance by 10 / 5.38, and each question has two ids.
    assert size.problem_count == pytest.approx(2 * 10 / 5.38 * ((2.054 + 0.842) / 0.2) ** 2, rel=0.02)
    assert size.tokens == pytest.approx(size.problem_count * 3 * 4000)


def test_guess_coverage_uses_options_or_other_gold_answers():
    problems = pl.DataFrame({"option_count": [4, 0, 0, 0, 0, 0], "same_gold_count": [0, 0, 2, 4, 5, None]})

    coverage = compute_guess_coverage(problems, np.full(6, 2.0))

    assert coverage == pytest.approx([7 / 16, 0, 1 - comb(3, 2) / comb(5, 2), 1, 1, np.nan], nan_ok=True)
