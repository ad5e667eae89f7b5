"""A fast, seeded subset of `make bench ONLY=calibration`."""

import numpy as np
import polars as pl
import pytest

from benchmarks import calibration, finding_designs
from benchmarks.array_runs import build_analyzed_run
from tts_async.commands.compare import summarize_comparison
from tts_async.pipeline.report import overview


@pytest.mark.slow
def test_memoryless_models_give_no_claim(tmp_path):
    study = calibration.generate_synthetic_study(
        np.random.default_rng(0), {"b": 16}, identical_models=False, methods=["rsa", "parallel"]
    )
    run = build_analyzed_run(tmp_path, study)

    claims = dict(run.result("claims").select("claim", "verdict").iter_rows())
    assert {claims[name] for name in ("memory", "repeat", "mix_memory", "mix_vs_parallel")} == {
        "within_noise"
    }
    assert {claims[name] for name in ("hits", "mix_repeat", "mix_hits")} == {None}
    assert (
        run.result("comparisons").filter(kind="mix_vs_primary", metric="hit_by_4")["verdict"].item()
        != "within_noise"
    )


def test_stuck_chains_are_detected_on_eight_problems():
    assert calibration.compute_verdicts(calibration.generate_stuck_chains, 0, 0)["memory"] == "higher"


@pytest.mark.slow
def test_paired_intervals_match_paired_t_coverage_and_width():
    coverage, _, width = calibration.measure_intervals("an uneven gain of 4.5 points", seeds=3, trials=12)

    assert coverage >= 10 / 12 and 1 < width < 1.1


@pytest.mark.slow
def test_recorded_samples_rarely_give_false_claims(shared):
    name = "Recorded AIME: identical models, no memory"

    assert sum(calibration.has_false_claim(name, trial) for trial in range(4)) <= 1


FAST_DESIGNS = ("picks one of four", "favour the modal", "Interrupted")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if any(part in name for part in FAST_DESIGNS) else pytest.mark.slow)
        for name in finding_designs.DESIGNS
        if "20 times" not in name
    ],
)
def test_misleading_design_gets_a_true_report(name):
    is_false, has_expected_sentence = finding_designs.run_trial(name, 0)

    assert not is_false and has_expected_sentence


@pytest.mark.parametrize(
    "text",
    [
        "Did mixing models help? Yes.",
        "The primary model's memory is 3% and 60%: −57.0 points (−70.0 to −40.0).",
    ],
)
def test_false_sentences_are_detected(text):
    assert finding_designs.is_false_report(
        finding_designs.DESIGNS["The second model emits random integers"], text
    )


def test_copy_of_the_primary_model_lowers_primary_memory_but_gets_no_verdict(tmp_path):
    (study,) = finding_designs.generate_mix_with_fading_memory(np.random.default_rng(0))
    run = build_analyzed_run(tmp_path, study)

    stored = run.result("comparisons").filter(metric="primary_memory").row(0, named=True)
    assert stored["high"] < 0 and (stored["verdict"], stored["p"]) == (None, None)
    assert run.result("claims").filter(claim="mix_memory").select("metric", "verdict").row(0) == (
        "memory",
        "within_noise",
    )
    for names in (("self_refine/mix", "self_refine/primary"), ("self_refine/primary", "self_refine/mix")):
        summary = summarize_comparison(tmp_path, *names)
        assert "A and B are within noise of each other." in summary.sentences
        assert any(note.startswith("primary_memory has no verdict") for note in summary.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Interrupted, with gains on fast problems only", "Referee: the second model only causes restarts"],
)
def test_checks_of_a_null_design_reject_the_report_of_a_true_gain(name):
    study = finding_designs.draw_accuracies(np.random.default_rng(0), {"primary": 0.2, "mix": 0.8}, 30)
    design = finding_designs.DESIGNS[name]

    assert finding_designs.is_false_report(design, finding_designs.read_study(study, design))


@pytest.mark.slow
@pytest.mark.parametrize("change", [pl.lit("correct").alias("ending"), pl.col("accuracy") * 0.9])
def test_chart_that_differs_from_the_findings_is_detected(monkeypatch, change):
    name = "60% stuck on the answer of 95% of samples"
    classify_endings = overview.classify_endings
    monkeypatch.setattr(
        overview,
        "classify_endings",
        lambda results: classify_endings(results).with_columns(change),
    )

    assert finding_designs.run_trial(name, 0)[0]


def test_repeated_readings_rarely_give_a_verdict():
    assert sum(calibration.has_false_reading(trial, 100, 5) for trial in range(60)) <= 6
