import asyncio
from random import Random

import pytest
from scipy.stats import ttest_rel

import tts_async
from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    make_chain,
    make_population,
    make_samples,
    make_seeds,
    mark_imported,
    run_analysis,
)
from tts_async.commands.compare import summarize_comparison
from tts_async.errors import InputError
from tts_async.pipeline.analysis.inference.named_pairs import find_pairs, format_experiment_name
from tts_async.pipeline.analysis.inference.power import estimate_sample_sizes

ACCURACIES = {
    (make_chain, "m"): 0.8,
    (make_chain, "weak"): 0.3,
    (make_population, "m"): 0.8,
    (make_population, "weak"): 0.3,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, answers = Random(0), []
    for problem in map(str, range(20)):
        for (make_trajectory, model), accuracy in ACCURACIES.items():
            letters = ["".join(rng.choices("Ca", [accuracy, 1 - accuracy], k=2)) for _ in range(3)]
            answers += make_seeds(make_trajectory, *letters, problem=problem, model=model, drawn=model)
    return asyncio.run(
        run_analysis(build_run(tmp_path_factory.mktemp("compare"), answers, prices={"m": 2, "weak": 1}))
    )


def test_comparison_matches_paired_t_test(run):
    rows = tts_async.compare(run.directory, "self_refine/m", "self_refine/weak")

    (row,) = rows.filter(metric="accuracy", matched="attempts").to_dicts()
    trajectories = run.result("trajectories").filter(method="self_refine").sort("model", "problem")
    reference = ttest_rel(*trajectories["accuracy"].to_numpy().reshape(2, 20, 3).mean(axis=2))
    assert (row["verdict"], row["problems"], row["pairs"]) == ("higher", 20, 1)
    corrected = reference.confidence_interval(1 - 0.04 / rows["verdict"].count())
    assert (row["low"], row["high"]) == pytest.approx(corrected, abs=0.01)
    assert rows.filter(metric="relative_cost")["value"].item() == 2


@pytest.mark.parametrize(
    ("a", "b", "pairs"),
    [
        ("m", "weak", ["b/rsa/m b/rsa/weak", "b/self_refine/m b/self_refine/weak"]),
        ("rsa", "self_refine", ["b/rsa/m b/self_refine/m", "b/rsa/weak b/self_refine/weak"]),
        ("rsa/m", "weak", ["b/rsa/m b/rsa/weak"]),
        ("rsa/m", "rsa", ["b/rsa/m b/rsa/weak"]),
        ("b/rsa/m", "weak/self_refine", ["b/rsa/m b/self_refine/weak"]),
    ],
)
def test_names_pair_most_similar_experiments(run, a, b, pairs):
    assert [" ".join(map(format_experiment_name, pair)) for pair in find_pairs(run, a, b)] == pairs


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("rsa", "tot", "no experiment 'tot'.* b/rsa/m,"),
        ("m", "b/m", "same experiments"),
        ("rsa", "m", "more specific names"),
    ],
)
def test_unknown_or_ambiguous_name_is_rejected(run, a, b, message):
    with pytest.raises(InputError, match=message):
        tts_async.compare(run, a, b)


def test_summary_names_higher_side(run):
    assert (
        "A is higher than B in accuracy at 2 attempts"
        in summarize_comparison(run.directory, "m", "weak").sentences[2]
    )
    assert (
        summarize_comparison(run.directory, "rsa", "self_refine").sentences[2]
        == "A and B are within noise of each other."
    )


def test_sample_size_matches_textbook_formula(run):
    sizes = estimate_sample_sizes(
        run, "self_refine/m", "self_refine/weak", 0.1, claim_count=1, seed_counts=[1, 8]
    )

    # (1.96 + 0.84)² (0.8 × 0.2 + 0.3 × 0.7) / 0.1² is 290.
    assert sizes[0].seed_count == 1 and 260 < sizes[0].problem_count < 390
    assert sizes[0].usd == 6 * sizes[0].problem_count
    assert 290 / 8 < sizes[1].problem_count < sizes[0].problem_count / 3


async def test_unequal_methods_are_compared_at_full_length(tmp_path):
    answers = [
        row
        for problem in map(str, range(12))
        for row in (*make_chain("aaC", problem=problem), *make_chain("a", problem=problem, method="direct"))
    ]
    run = await run_analysis(build_run(tmp_path, answers))
    rows = tts_async.compare(run, "self_refine", "direct").filter(metric="accuracy")
    assert rows.select("matched", "difference").rows()[:2] == [("nothing", 1), ("attempts", 0)]
    sentence = summarize_comparison(tmp_path, "self_refine", "direct").sentences[2]
    assert sentence == "A is higher than B in accuracy as run and coverage as run."


async def test_early_ending_method_is_compared_only_by_cost(tmp_path):
    answers = [
        row
        for problem in range(12)
        for row in (
            *make_chain("aaaa" if problem else "a" * 8, problem=str(problem)),
            *make_samples("aaaaaaaC", problem=str(problem)),
        )
    ]
    claims = (await run_analysis(mark_imported(build_run(tmp_path, answers)))).result("claims")["claim"]
    assert "vs_parallel_by_cost" in claims and "single_vs_parallel" not in claims


@pytest.mark.parametrize(
    "overrides", [{"prompts": "/terse"}, {"method": "/mine.py:best_of", "uses": ("weak",)}]
)
async def test_claims_prefer_plain_parallel_baseline(tmp_path, overrides):
    answers = [*make_chain("aaaC"), *make_samples("aaaC"), *make_population("aaaa", method="best_of")]
    job = (run := build_run(tmp_path, answers)).manifest.job
    changed = (
        experiment.model_copy(update=overrides) if experiment.method == "best_of" else experiment
        for experiment in job.experiments
    )
    run.manifest.model_copy(update={"job": job.model_copy(update={"experiments": tuple(changed)})}).save(
        tmp_path
    )
    claims = (await run_analysis(run)).result("claims")
    for name in ("single_vs_parallel", "vs_parallel_by_cost"):
        assert claims.filter(claim=name).select("other_method", "difference").rows() == [("parallel", 0)]


async def test_budget_rises_until_two_experiments_have_output(tmp_path):
    answers = [*make_samples("aa"), *make_population("CCab", method="best_of")]
    claims = (await run_analysis(build_run(tmp_path, answers))).result("claims").filter(claim="best_value")
    assert claims.select("method", "other_method", "difference").rows() == [("best_of", "parallel", 0.5)]
