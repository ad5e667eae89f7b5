"""Power analysis: estimates from a pilot run how many problems and seeds are needed to detect a gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Literal, NamedTuple

import polars as pl
from scipy.special import chdtri, ndtri, stdtrit

from tts_async.errors import InputError
from tts_async.pipeline.analysis.accounting import sum_if_known
from tts_async.pipeline.analysis.inference.estimates import Row, get_label_columns
from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS, Correction
from tts_async.pipeline.analysis.inference.named_pairs import find_pairs
from tts_async.store.run import Run

# The column of the `trajectories` table that holds each metric.
_METRIC_COLUMNS = {"accuracy": "accuracy", "coverage": "solved", "best_score": "best_score"}


@dataclass(frozen=True)
class SampleSize:
    """The size of a job that detects the gain, and its generation cost for both sides (None if unknown)."""

    problem_count: int
    seed_count: int
    usd: float | None
    tokens: float | None


class _Variances(NamedTuple):
    """The two components of the variance of one problem's difference, with one seed."""

    between_problems: float
    between_seeds: float


def estimate_sample_sizes(
    pilot: Run,
    this: str,
    other: str,
    gain: float,
    metric: Literal["accuracy", "coverage", "best_score"] = "accuracy",
    *,
    power: float = 0.8,
    claim_count: int | None = None,
    seed_counts: Sequence[int] = (1, 2, 3, 5, 8, 16, 32, 64, 128),
) -> list[SampleSize]:
    """Return the fewest problems that detect `gain` (0.05 for 5 points) for each of `seed_counts`.

    `this` and `other` name experiments as in `compare`. The test is corrected for `claim_count` claims, by
    default as many as the pilot's report makes. The result is sorted by cost, cheapest first. A pilot with
    one seed cannot estimate the variance between seeds, so the result then has only that seed count. For
    "best_score", `gain` is the net win rate, on which its claims are tested. Additional problems are
    assumed to form clusters like the pilot's.
    """
    if not (0 < gain < 1 and 0 < power < 1):
        raise InputError(
            f"gain and power must be between 0 and 1, such as 0.05 and 0.8, not {gain} and {power}."
        )
    claim_count = claim_count or max(pilot.result("claims")["among"], default=1)
    clusters = _summarize_clusters(pilot, this, other, _METRIC_COLUMNS[metric])
    if clusters.height < MIN_PROBLEMS:
        raise InputError(
            f"A pilot needs {metric} for both experiments on at least {MIN_PROBLEMS} distinct problems, "
            f"but {pilot.directory} has it on {clusters.height}."
        )
    if clusters["seed_variance"].null_count() == clusters.height:
        seed_counts = [1]
    alpha = Correction.for_run(claim_count, is_interim=False).compute_alpha(clusters.height)
    problem_variance, seed_variance = _estimate_variances(clusters)
    mean_size, mean_usd, mean_tokens = clusters.select(
        pl.mean("size"), sum_if_known("usd") / pl.len(), sum_if_known("tokens") / pl.len()
    ).row(0)
    sizes = []
    for seed_count in seed_counts:
        resolution, seed_term = 1 / seed_count, seed_variance / seed_count
        if metric == "best_score":
            # One trajectory moves a net win rate twice as far as a proportion, and the variance of a rank
            # statistic has a second-order term that matters with few seeds.
            resolution, seed_term = 2 * resolution, (1 + 0.5 / seed_count) * seed_term
        # If the two sides never differ in the pilot, its variance is 0, but the gain itself adds variance.
        variance = max(problem_variance + seed_term, gain * (1 - gain) / seed_count)
        cluster_count = _count_required_problems(
            gain, variance=variance, resolution=resolution, alpha=alpha, power=power
        )
        sizes.append(
            SampleSize(
                problem_count=ceil(cluster_count * mean_size),
                seed_count=seed_count,
                usd=mean_usd and mean_usd * cluster_count * seed_count,
                tokens=mean_tokens and mean_tokens * cluster_count * seed_count,
            )
        )
    return sorted(sizes, key=lambda size: size.problem_count * size.seed_count)


def _estimate_variances(clusters: pl.DataFrame) -> _Variances:
    """Split the variance of the differences in `clusters`, the result of `_summarize_clusters`."""
    # The claims weight a cluster by its number of problems.
    weight, difference = pl.col("size") / pl.mean("size"), pl.col("difference")
    seed_variance, mean_variance, total_variance = clusters.select(
        (pl.col("seed_variance", "mean_variance") * weight**2).mean().fill_null(0),
        total_variance=(weight * (difference - (weight * difference).mean())).var(),
    ).row(0)
    # A small pilot usually underestimates the variance, so use its upper 80% confidence bound. A total
    # variance below the part that the seeds alone cause is due to chance.
    degrees_of_freedom = clusters.height - 1
    upper_bound = max(total_variance, mean_variance) * degrees_of_freedom / chdtri(degrees_of_freedom, 0.8)
    return _Variances(between_problems=upper_bound - mean_variance, between_seeds=seed_variance)


def _summarize_clusters(pilot: Run, this: str, other: str, column: str) -> pl.DataFrame:
    """Return one row per cluster of the problems that the experiments `this` and `other` both finished.

    Its columns are its `size` in problems, the `difference` in `column`, its variance with one seed
    (`seed_variance`) and with the pilot's seeds (`mean_variance`), and the `usd` and `tokens` of one seed.
    """
    trajectories = pilot.result("trajectories").filter("finished")
    problems = pl.concat(
        _summarize_problems(trajectories, pair, column) for pair in find_pairs(pilot, this, other)
    )
    clusters = pilot.result("sample").select("benchmark", "problem", "cluster")
    return (
        problems.join(clusters, on=["benchmark", "problem"])
        .group_by("cluster")
        .agg(
            pl.struct("benchmark", "problem").n_unique().alias("size"),
            pl.col("difference").mean(),
            pl.col("seed_variance", "mean_variance").mean() / pl.len(),
            pl.col("usd", "tokens").mean() * pl.len(),
        )
    )


def _summarize_problems(trajectories: pl.DataFrame, pair: tuple[Row, Row], column: str) -> pl.DataFrame:
    """Return one row per problem that both experiments of `pair` have in `trajectories`.

    It has their `difference` in `column`, and the sums of their variances and costs.
    """
    value = pl.col(column).cast(pl.Float64)
    if column == "best_score":
        # With this scale, the difference between the sides' mean ranks is the net win rate.
        value = (2 * value.fill_null(-inf).rank() / pl.len()).over("problem")
    both_sides = pl.concat(
        trajectories.filter(**get_label_columns(experiment)).with_columns(side=side)
        for side, experiment in enumerate(pair)
    )
    groups = (
        both_sides.with_columns(value=value)
        .drop_nulls("value")
        .group_by("side", "benchmark", "problem")
        .agg(
            pl.col("usd", "tokens").mean(),
            mean=pl.mean("value"),
            seed_variance=pl.var("value"),
            mean_variance=pl.var("value") / pl.len(),
        )
    )
    paired = groups.filter(side=0).join(groups.filter(side=1), on="problem", suffix="_other")
    summed_columns = ("seed_variance", "mean_variance", "usd", "tokens")
    sums = [pl.col(name) + pl.col(f"{name}_other") for name in summed_columns]
    return paired.select("benchmark", "problem", *sums, difference=pl.col("mean") - pl.col("mean_other"))


def _count_required_problems(
    gain: float, *, variance: float, resolution: float, alpha: float, power: float
) -> int:
    """Return the number of problems at which the t test of `Effect` at level `alpha` has `power` for `gain`.

    `variance` is that of one problem's difference, and `resolution` is how far one trajectory can move it.
    """

    def has_power(count: int) -> bool:
        standard_error = ((variance + resolution**2 / (count - 1)) / count) ** 0.5
        return bool(gain >= standard_error * (stdtrit(count - 1, 1 - alpha / 2) + stdtrit(count - 1, power)))

    normal_approximation = ceil(variance * (max(0, ndtri(1 - alpha / 2) + ndtri(power)) / gain) ** 2)
    count = max(MIN_PROBLEMS, normal_approximation)
    while not has_power(count):
        # Steps of 0.1% keep the search fast for large counts.
        count += 1 + count // 1000
    return count
