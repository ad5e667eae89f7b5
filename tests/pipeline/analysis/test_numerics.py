from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.cluster import vq
from scipy.stats import binomtest, ttest_1samp
from sklearn.cluster import KMeans

from tts_async.pipeline.analysis.inference.intervals import Bootstrap, Correction, Effect
from tts_async.pipeline.analysis.search.clustering import configure_clustering, run_kmeans


def test_cluster_count_is_at_most_distinct_vectors():
    labels = run_kmeans(np.tile(np.eye(3, dtype=np.float32), (20, 1)), 5, np.random.default_rng(0))
    assert labels.tolist() == [0, 1, 2] * 20


@pytest.mark.parametrize("seed", range(5))
def test_kmeans_matches_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(
        "tts_async.pipeline.analysis.search.clustering._choose_initial_centres", lambda *_: list(range(15))
    )
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(150, 8)).astype(np.float32)
    points = np.concatenate([points, points[rng.integers(10, size=30)]])
    expected = KMeans(15, init=points[:15], n_init=1).fit(points).labels_
    assert run_kmeans(points, 15, rng).tolist() == expected.tolist()


def test_nearly_equal_vectors_are_separated():
    rng = np.random.default_rng(0)
    points = 1 + 1e-4 * np.tile(np.eye(2), (30, 1)) + rng.normal(0, 1e-6, (60, 2))
    labels = run_kmeans(points.astype(np.float32), 2, rng)
    assert len(set(labels[::2])) == len(set(labels[1::2])) == 1 < len(set(labels))


def test_near_duplicates_converge_quickly(monkeypatch):
    monkeypatch.setattr(vq, "kmeans2", kmeans_step := Mock(wraps=vq.kmeans2))
    rng = np.random.default_rng(0)
    source = rng.integers(4, size=180)
    points = rng.normal(size=(4, 256))[source] + rng.normal(0, 1e-5, (180, 256))
    with configure_clustering(points):
        labels = run_kmeans(points.astype(np.float32), 15, rng)
    assert len(set(zip(labels, source, strict=True))) == len(set(labels))
    assert 0 < kmeans_step.call_count < 10


@pytest.mark.parametrize(("hits", "problems"), [(0, 1), (0, 5), (5, 5), (3, 10), (200, 400), (0, 9000)])
def test_binary_outcomes_give_clopper_pearson_interval(hits, problems):
    count = (np.arange(problems) < hits)[:, None].astype(float)
    (low,), (high,) = (
        Bootstrap("b", np.arange(problems)).draw_proportion(count, np.ones_like(count)).compute_interval()
    )
    exact = binomtest(hits, problems).proportion_ci()
    if problems < 1000:
        assert (low, high) == pytest.approx(exact, abs=0.05 * (exact.high - exact.low))
    else:
        assert (low, high) == pytest.approx(exact, abs=0.001)


@pytest.mark.parametrize(("problems", "rate"), [(3, 0.5), (8, 0.05), (39, 0.3), (39, 0.97)])
def test_intervals_cover_truth_with_correlated_seeds(problems, rate):
    rng = np.random.default_rng(0)
    count = rng.binomial(3, rng.beta(rate, 1 - rate, (problems, 400))).astype(float)
    low, high = (
        Bootstrap("b", np.arange(problems)).draw_proportion(count, np.full_like(count, 3)).compute_interval()
    )
    assert ((low <= rate) & (rate <= high)).mean() > 0.93  # 95% minus the sampling error of 400 trials.


def make_effect(differences, seeds=1):
    count = np.array(differences, float) * seeds
    return Effect.from_ratio(np.arange(len(count)), count, np.full(len(count), float(seeds)))


def test_paired_interval_matches_t_test():
    differences = np.random.default_rng(0).normal(0.05, 0.1, 30)
    reference = ttest_1samp(differences, 0)
    assert make_effect(differences, seeds=10**6).compute_interval() == pytest.approx(
        reference.confidence_interval()
    )
    assert make_effect(differences, seeds=10**6).p_value == pytest.approx(reference.pvalue)
    assert make_effect([0] * 30).compute_interval() == pytest.approx((-0.0693, 0.0693), abs=1e-4)


def test_five_problems_give_no_significant_difference():
    assert (make_effect([1] * 5, 128).compute_interval(), make_effect([1] * 5, 128).p_value) == ((-1, 1), 1)
    assert make_effect([1] * 6, 128).compute_interval()[0] > 0


def test_mean_effect_averages_within_problems():
    first, second = np.random.default_rng(0).normal([[0.1], [-0.05]], 0.1, (2, 30))
    mean = Effect.from_mean([make_effect(first, 10**6), make_effect(second, 10**6)], [1, 1])
    assert mean.compute_interval() == pytest.approx(
        ttest_1samp((first + second) / 2, 0).confidence_interval()
    )
    twice = Effect.from_mean([make_effect(first, 10**6)] * 2, [1, 1])
    assert twice.compute_interval() == pytest.approx(make_effect(first, 10**6).compute_interval())


@pytest.mark.parametrize("mean", [1.1, -1.5])
def test_interval_beyond_one_is_not_clipped(mean):
    values = mean + np.linspace(-0.5, 0.5, 10)
    effect = Effect.from_ratio(np.arange(10), 1000 * values, np.full(10, 1000.0))
    assert effect.compute_interval() == pytest.approx(ttest_1samp(values, 0).confidence_interval(), abs=1e-4)


@pytest.mark.parametrize(("hits", "problems"), [(0, 1), (0, 5), (5, 5), (3, 10), (200, 400)])
def test_proportion_claim_gives_clopper_pearson_interval(hits, problems):
    effect = make_effect((np.arange(problems) < hits).astype(float), 1)

    assert effect.compute_proportion_interval(0.01) == pytest.approx(
        tuple(binomtest(hits, problems).proportion_ci(0.99))
    )


@pytest.mark.parametrize("problem_count", [12, 80, 500])
def test_sequential_p_value_agrees_with_its_interval(problem_count):
    effect = make_effect(np.random.default_rng(0).integers(0, 2, problem_count) * 0.1, 1)
    correction = Correction.for_run(5, is_interim=True)
    low, _ = effect.compute_interval(correction.compute_alpha(problem_count))

    assert correction.compute_p_value(replace(effect, value=effect.value - low)) == pytest.approx(0.05)


def test_unbounded_effect_scales_with_its_values():
    values = np.random.default_rng(0).normal(1, 1, 20)

    small, large = (
        np.array(
            Effect.from_ratio(np.arange(20), scale * values, np.ones(20), is_bounded=False).compute_interval()
        )
        for scale in (0.01, 100)
    )

    assert large == pytest.approx(10_000 * small)
