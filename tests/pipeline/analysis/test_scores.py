"""Scores and model switches: exact baselines, invariance, the report's sentences, and recorded runs."""

from dataclasses import replace
from itertools import combinations, permutations
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import tts_async
from benchmarks import score_designs
from benchmarks.array_runs import build_analyzed_run
from benchmarks.score_designs import SHAPE, import_analyzed_run, make_scored_arrays
from tts_async.commands.compare import summarize_comparison
from tts_async.commands.sample_size import TargetGain, describe_sample_sizes
from tts_async.pipeline.analysis.metrics.scores import (
    NO_SCORE,
    compute_best_of_k,
    compute_late_improvement_probability,
)
from tts_async.pipeline.report.artifacts import ReportArtifacts
from tts_async.pipeline.report.caveats import describe_feedback
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.score_overview import build_score_panels
from tts_async.pipeline.report.summary import summarize_run

SAMPLES = [NO_SCORE, NO_SCORE, -3.0, -1.0, -1.0, 2.5, 2.5]


def get_claims(run):
    return {row["claim"]: row for row in run.result("claims").to_dicts()}


def test_best_of_k_equals_the_mean_over_all_subsets():
    expected, probability = compute_best_of_k(np.array(SAMPLES))

    for k in range(1, len(SAMPLES) + 1):
        best = np.array([max(subset) for subset in combinations(SAMPLES, k)])
        assert probability[k - 1] == pytest.approx(np.isfinite(best).mean())
        assert expected[k - 1] / probability[k - 1] == pytest.approx(best[np.isfinite(best)].mean())


def test_best_of_k_is_exact_for_many_samples():
    k = np.arange(1, 1001)

    assert compute_best_of_k(k.astype(float))[0] == pytest.approx(k * 1001 / (k + 1))


def test_late_improvement_probability_equals_the_share_of_orderings():
    scores = np.array([*SAMPLES, np.inf])  # The last one is a grader error.
    answers = SimpleNamespace(
        score=np.where(np.isfinite(scores), scores, np.nan), is_score_unknown=scores == np.inf
    )
    samples = SimpleNamespace(answers=answers)
    improves = [max(order[2:]) > max(order[:2]) for order in permutations(SAMPLES, 4)]

    assert compute_late_improvement_probability(samples, 2, 4) == pytest.approx(np.mean(improves))


@pytest.fixture(scope="module")
def study():
    """Chains with negative scores and crashes. Those of the mix rise, and cost twice as much."""
    rng = np.random.default_rng(0)
    primary, mix, samples = np.where(rng.random((3, *SHAPE)) < 0.2, np.nan, rng.normal(-50, 1, (3, *SHAPE)))
    primary[0, 0] = np.nan
    mix += np.arange(SHAPE[2])[:, None]
    return [
        make_scored_arrays("self_refine", "primary", primary),
        make_scored_arrays(
            "self_refine", "mix", mix, tokens=np.full(SHAPE, 2000), is_other=rng.random(SHAPE) < 0.5
        ),
        make_scored_arrays("parallel", "primary", samples),
    ]


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    return build_analyzed_run(tmp_path_factory.mktemp("scores"), study)


def test_means_and_curves_ignore_crashes(study, run):
    scores, labels = study[0].scores[..., 0], {"method": "self_refine", "model": "primary"}
    best = np.fmax.accumulate(scores, axis=2)
    metrics = dict(run.result("metrics").filter(**labels).select("metric", "value").iter_rows())
    curves = run.result("curves").filter(**labels)

    assert metrics["best_score"] == pytest.approx(np.nanmean(best[:, :, -1]))
    assert metrics["final_score"] == pytest.approx(np.nanmean(scores[:, :, -1]))
    assert metrics["late_gain"] == pytest.approx(np.nanmean(best[:, :, -1] - best[:, :, 9]))
    assert metrics["no_score_rate"] == pytest.approx(np.isnan(scores).mean())
    for name, values in (("best_score", best), ("final_score", scores)):
        for unit, step in (("attempt", 1), ("tokens", 1000), ("usd", 0.001)):
            curve = curves.filter(curve=f"{name}_by_{unit}")
            assert curve["value"].to_numpy() == pytest.approx(np.nanmean(values, axis=(0, 1)))
            assert curve["x"].to_numpy() == pytest.approx(step * np.arange(1, 21))


@pytest.mark.parametrize(("matched", "mix_attempts"), [("attempts", 20), ("tokens", 10)])
def test_win_rate_counts_all_pairings_with_crashes_last(study, run, matched, mix_attempts):
    primary, mix = (np.nan_to_num(arrays.scores[..., 0], nan=-np.inf) for arrays in study[:2])
    wins = mix[:, :, None, :mix_attempts].max(axis=3) > primary[:, None].max(axis=3)

    rows = tts_async.compare(run, "self_refine/mix", "self_refine/primary")

    assert rows.filter(metric="best_score_wins", matched=matched)["value"].item() == pytest.approx(
        wins.mean()
    )


def test_best_score_of_samples_is_each_seeds_own(study, run):
    row = run.result("metrics").filter(method="parallel", metric="best_score")

    assert row["value"].item() == pytest.approx(np.nanmax(study[2].scores, axis=3).mean())


def test_verdicts_do_not_depend_on_the_scale(study, run, tmp_path):
    scales = score_designs.draw_scales(np.random.default_rng(0))
    scaled = build_analyzed_run(tmp_path, [replace(item, scores=item.scores * scales) for item in study])

    expected, actual = (item.result("claims").drop_nulls("verdict")["p"].to_list() for item in (run, scaled))
    assert actual == pytest.approx(expected)


def test_failed_trajectories_cannot_create_a_win(tmp_path):
    scores = np.random.default_rng(0).random((2, 40, 3, 4, 1))
    fails = (scores[1].max(axis=2, keepdims=True) < 0.9) & (np.arange(4)[:, None] == 3)
    primary = make_scored_arrays("self_refine", "primary", scores[0])
    mix = make_scored_arrays("self_refine", "mix", scores[1], is_stored=~fails, fails=True)

    claim = get_claims(build_analyzed_run(tmp_path, [primary, mix]))["mix_best_score"]

    assert claim["difference"] > 0.4 and claim["verdict"] == "within_noise"


def test_grader_errors_do_not_lose_pairings(tmp_path):
    """All scores tie. In two of three seeds, the grader fails on the mix's answers and on one sample."""
    primary, mix, samples = np.full((3, 20, 3, 4, 1), 0.5)
    mix[:, :2], samples[:, :2, 0] = np.inf, np.inf
    study = [
        make_scored_arrays("self_refine", "primary", primary),
        make_scored_arrays("self_refine", "mix", mix),
        make_scored_arrays("parallel", "primary", samples),
    ]

    run = build_analyzed_run(tmp_path, study)

    claims = get_claims(run)
    # Four of the 12 samples avoid both errors with the probability C(10, 4) / C(12, 4) = 14 / 33.
    unknown_shares = {"mix_best_score": 2 / 3, "mix_final_score": 2 / 3, "best_score_vs_parallel": 19 / 33}
    for name, share in unknown_shares.items():
        assert claims[name]["verdict"] == "within_noise"
        actual = [claims[name][column] for column in ("least", "difference", "most")]
        assert actual == pytest.approx([-share, 0, share])
    assert run.result("metrics").filter(metric="no_score_rate")["value"].to_list() == [0] * 3


def test_grader_errors_do_not_create_a_plateau(tmp_path):
    scores = np.random.default_rng(0).random((20, 3, 8, 1))
    scores[:, :2, 4:] = np.inf

    run = build_analyzed_run(tmp_path, [make_scored_arrays("self_refine", "primary", scores)])

    assert get_claims(run)["late_improvement"]["verdict"] == "within_noise"


def test_single_problem_is_tested_over_its_seeds(tmp_path):
    scores = np.random.default_rng(0).random((2, 1, 12, 8, 1))
    rising = make_scored_arrays("self_refine", "primary", scores[0] + np.arange(8)[:, None])

    claims = get_claims(
        build_analyzed_run(tmp_path, [rising, make_scored_arrays("parallel", "primary", scores[1])])
    )

    assert [claims[name]["verdict"] for name in ("late_improvement", "best_score_vs_parallel")] == [
        "higher"
    ] * 2


def test_report_describes_scores_and_not_accuracy(run):
    summary, artifacts = summarize_run(run), ReportArtifacts(Results(run))
    text = " ".join([*summary.sentences, *summary.notes])

    assert "is still improving for Self-refine with mix" in text
    assert "It raised the best score and raised the final score." in text
    assert not {"accuracy", "coverage", "stuck?"} & set(text.lower().split())
    assert summary.table[0][-3:] == ["best_score", "final_score", "cost"]
    assert artifacts.sections["Scores"] == ["best_score", "scores", "score_comparisons", "final_score"]
    assert list(artifacts.sections) == ["Scores", "Comparisons", "Accounting"]
    (panel,) = build_score_panels(Results(run))
    assert [line.label for line in panel.lines][1:] == [
        "Self-refine with mix",
        "Best of k samples with primary",
    ]


def test_chart_starts_once_most_trajectories_have_a_score(tmp_path):
    scores = np.array([[9, 9, 9, 9], [np.nan, np.nan, 1, 2]]).reshape(2, 1, 4, 1)
    run = build_analyzed_run(tmp_path, [make_scored_arrays("self_refine", "primary", scores)])

    (panel,) = build_score_panels(Results(run))

    first_y, last_y = (float(point.split(",")[1]) for point in panel.lines[0].points.split())
    assert last_y < first_y  # The y axis of an SVG points down.


@pytest.mark.parametrize("methods", [["self_refine"], ["self_refine", "parallel"]])
def test_feedback_and_a_baseline_without_it_are_reported(run, methods):
    results = Results(run)
    assert describe_feedback(results) is None
    experiments = [
        item.model_copy(update={"uses_feedback": item.method in methods and item.model == "primary"})
        for item in results.job.experiments
    ]
    results.job = results.job.model_copy(update={"experiments": experiments})

    notice = describe_feedback(results)

    assert "Self-refine with primary" in notice and "with mix" not in notice
    assert ("No parallel samples select" in notice) == ("parallel" not in methods)


def test_compare_and_plan_use_scores(run):
    comparison = summarize_comparison(run.directory, "self_refine/mix", "self_refine/primary")
    small, large = (describe_sample_sizes(run, TargetGain(points), 1000)[0] for points in (10, 40))

    assert "A is higher than B in best_score_wins at 20 attempts" in " ".join(comparison.sentences)
    assert "10 points of net win rate" in small and small.split("has ")[1] != large.split("has ")[1]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name.endswith(("lognormal scores", "stays")) else pytest.mark.slow)
        for name in score_designs.DESIGNS
    ],
)
def test_scored_design_gets_a_true_report(name):
    assert score_designs.run_trial(name, 0) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("planted_share", [0, 0.1])
def test_switch_effect_on_recorded_trees(shared, tmp_path, planted_share):
    """With `planted_share`, that share of the switches becomes an improvement."""
    answers = pl.read_parquet(shared / "data/codeevolve/codeevolve_gemini_mix_scores.parquet")
    parents = answers.select(parent="id", parent_model="model", parent_fitness="fitness")
    is_randomized = (pl.col("inspirations") > 0) & (pl.col("parent_fitness") > 0)
    is_planted = (pl.col("model") != pl.col("parent_model")) & pl.Series(
        np.random.default_rng(0).random(answers.height) < planted_share
    )
    answers = answers.join(parents, on="parent", how="left", maintain_order="left").select(
        "problem",
        "id",
        seed=pl.concat_str("group", "run").rank("dense").over("problem"),
        parent_id="parent",
        step="epoch",
        drawn="model",
        score=pl.when(is_planted & is_randomized).then(pl.col("parent_fitness") + 0.001).otherwise("fitness"),
        randomized=is_randomized.fill_null(False),
    )

    claims = get_claims(import_analyzed_run(tmp_path, answers))

    if planted_share:
        assert claims["switch_improvement"]["verdict"] == "higher"
    else:
        # The references average each problem's own estimate.
        assert claims["switch_score_repeat"]["difference"] == pytest.approx(0.002, abs=0.005)
        assert claims["switch_improvement"]["difference"] == pytest.approx(-0.008, abs=0.005)


@pytest.mark.slow
def test_recorded_lineages_are_compared_with_samples_by_tokens(shared, tmp_path):
    answers = pl.read_parquet(shared / "data/codeevolve/codeevolve_qwen_lineages_and_parallel.parquet")

    run = import_analyzed_run(tmp_path, answers.drop("text", "correct"))

    claim = get_claims(run)["best_score_vs_parallel_by_cost"]
    assert (claim["matched"], claim["problems"]) == ("tokens", 9)
    assert set(run.result("curves").filter(curve="best_score_by_tokens")["method"]) == {"lineage", "parallel"}
