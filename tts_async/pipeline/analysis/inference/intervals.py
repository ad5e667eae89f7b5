"""95% intervals over problems: `Bootstrap` for a proportion, and `Effect` for differences and their means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, inf, isclose, log, log1p, sqrt
from typing import Self

import numpy as np
import scipy

from tts_async.pipeline.analysis.group import Floats, Ints
from tts_async.utils.hashing import stable_hash

ALPHA = 0.05
# With fewer problems, all differences have the same sign by chance with a probability above ALPHA, however
# large they are.
MIN_PROBLEMS = 6
# The share of a report's error rate for all analyses of an unfinished run together. The analysis of the
# finished run gets the rest.
INTERIM_SHARE = 0.2
# The prior variance of effect / standard deviation in the sequential test. Any value keeps its error rate;
# this one decides effects of about half a standard deviation soonest.
_PRIOR_VARIANCE = 0.5
DRAW_COUNT = 2000
# Beyond this many problems, weights are reused. That bounds the memory and leaves the variance unchanged.
_MAX_WEIGHT_ROWS = 2048


@dataclass(frozen=True)
class BootstrapDraws:
    """A proportion at each point of a curve, with bootstrap draws of its lower and upper bounds.

    The draws are indexed by point and draw.
    """

    value: Floats
    lower_draws: Floats
    upper_draws: Floats

    def compute_interval(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of the 95% interval at each point."""
        # 2.5% of the draws are in each tail.
        tail_size = DRAW_COUNT // 40
        low = np.partition(self.lower_draws, tail_size)[:, tail_size]
        high = np.partition(self.upper_draws, -1 - tail_size)[:, -1 - tail_size]
        return np.minimum(low, self.value), np.maximum(high, self.value)


def average_draws(estimates: list[BootstrapDraws]) -> BootstrapDraws:
    """Return the equally weighted mean of `estimates`, draw by draw."""
    return BootstrapDraws(
        value=np.mean([estimate.value for estimate in estimates], axis=0),
        lower_draws=np.mean([estimate.lower_draws for estimate in estimates], axis=0),
        upper_draws=np.mean([estimate.upper_draws for estimate in estimates], axis=0),
    )


class Bootstrap:
    """A Bayesian bootstrap: random reweightings of one benchmark's problems.

    A plain bootstrap of five problems that all score 0 gives the interval [0, 0]. So each draw also gives a
    weight to one unobserved problem, which scores 0 for the lower bound and 1 for the upper bound. With one
    binary outcome per problem, this is the Clopper-Pearson interval.
    """

    def __init__(self, benchmark: str, problem_ids: Ints) -> None:
        """Draw the weights, with `benchmark` as the seed. Problems with equal `problem_ids` share one."""
        cluster_ids, self._cluster_indices = np.unique(problem_ids, return_inverse=True)
        self._cluster_count = len(cluster_ids)
        rng = np.random.default_rng(stable_hash("bootstrap", benchmark))
        self._unobserved_weights = rng.standard_exponential(DRAW_COUNT)
        self._weights = rng.standard_exponential((min(self._cluster_count, _MAX_WEIGHT_ROWS), DRAW_COUNT))

    def draw_proportion(self, numerator: Floats, denominator: Floats) -> BootstrapDraws:
        """Resample a proportion from arrays indexed by problem and point. No point may be without data."""
        numerator, denominator = self.sum_clusters(numerator), self.sum_clusters(denominator)
        numerators = self._compute_weighted_sums(numerator)
        denominators = self._compute_weighted_sums(denominator)
        # The unobserved problem has the size of an average one.
        mean_denominator = denominator.sum(axis=0) / (denominator > 0).sum(axis=0)
        unobserved = mean_denominator[:, None] * self._unobserved_weights
        totals = denominators + unobserved
        return BootstrapDraws(
            value=numerator.sum(axis=0) / denominator.sum(axis=0),
            lower_draws=numerators / totals,
            upper_draws=np.minimum((numerators + unobserved) / totals, 1),
        )

    def sum_clusters(self, values: Floats) -> Floats:
        """Return `values`, whose first axis is the problem, with one entry per cluster on that axis."""
        if self._cluster_count == len(values):
            return values
        sums = np.zeros((self._cluster_count, *values.shape[1:]))
        np.add.at(sums, self._cluster_indices, values)
        return sums

    def _compute_weighted_sums(self, values: Floats) -> Floats:
        """Return the weighted sums of `values` over problems, indexed by point and draw."""
        row_count = len(self._weights)
        # Problems whose indices are equal modulo `row_count` share their weights, so sum them first.
        folded = np.zeros((row_count, values.shape[1]))
        for start in range(0, len(values), row_count):
            folded[: len(values) - start] += values[start : start + row_count]
        return folded.T @ self._weights


@dataclass(frozen=True)
class Effect:
    """An estimate with each problem's contribution to its error, from which a t interval is computed.

    For a paired difference with equal seeds, this is the paired t interval with one addition: the square of
    `resolution` is added to the sum of squares, so that identical differences do not give zero width.
    """

    value: float
    problem_ids: Ints  # The sorted ids of its clusters of problems, which are common to all benchmarks.
    weights: Floats  # They sum to 1.
    residuals: Floats  # They sum to 0.
    resolution: float  # The largest change in `value` that one trajectory can cause.
    limits: tuple[float, float] = (-1, 1)  # The interval is clipped to this range.
    has_rare_outcomes: bool = False  # Whether a few problems, which a sample can miss, may cause all of it.

    @classmethod
    def from_ratio(
        cls, problem_ids: Ints, numerator: Floats, denominator: Floats, *, is_bounded: bool = True
    ) -> Self:
        """Estimate sum(`numerator`) / sum(`denominator`), where each array has one entry per problem.

        Problems with equal `problem_ids` are one observation. Unless `is_bounded`, the values can have any
        scale, so the effect has no limits and no `resolution`.
        """
        cluster_ids, cluster_indices = np.unique(problem_ids, return_inverse=True)
        numerator = np.bincount(cluster_indices, numerator).astype(np.float64)
        denominator = np.bincount(cluster_indices, denominator).astype(np.float64)
        total = float(denominator.sum())
        value = float(numerator.sum()) / total
        return cls(
            value=value,
            problem_ids=cluster_ids,
            weights=denominator / total,
            residuals=(numerator - value * denominator) / total,
            resolution=1 / total if is_bounded else 0,
            limits=(-1, 1) if is_bounded else (-inf, inf),
        )

    def __sub__(self, other: Self) -> Self:
        """Return the paired difference. Both effects must be over the same problems."""
        return replace(
            self,
            value=self.value - other.value,
            weights=(self.weights + other.weights) / 2,
            residuals=self.residuals - other.residuals,
            resolution=max(self.resolution, other.resolution),
        )

    @classmethod
    def from_mean(cls, effects: Sequence[Self], weights: Sequence[float]) -> Self:
        """Return the weighted mean of `effects`, combining their correlated errors within each problem."""
        terms = list(zip(effects, np.array(weights) / sum(weights), strict=True))
        value = float(sum(weight * effect.value for effect, weight in terms))
        all_ids = np.concatenate([effect.problem_ids for effect in effects])
        problem_ids, indices = np.unique(all_ids, return_inverse=True)
        problem_weights = np.concatenate([weight * effect.weights for effect, weight in terms])
        # Each effect's residuals are relative to its own value, so shift them to the common mean.
        residuals = np.concatenate(
            [
                weight * (effect.residuals + (effect.value - value) * effect.weights)
                for effect, weight in terms
            ]
        )
        return cls(
            value=value,
            problem_ids=problem_ids,
            weights=np.bincount(indices, problem_weights).astype(np.float64),
            residuals=np.bincount(indices, residuals).astype(np.float64),
            resolution=float(max(weight * effect.resolution for effect, weight in terms)),
            limits=effects[0].limits,
            has_rare_outcomes=any(effect.has_rare_outcomes for effect in effects),
        )

    def compute_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """Return the 1 - `alpha` interval. With too few problems, it spans all possible values."""
        lower_limit, upper_limit = self.limits
        if not (self._has_enough_problems and alpha):
            return min(self.value, lower_limit), max(self.value, upper_limit)
        margin = self._standard_error * scipy.special.stdtrit(self.effective_count - 1, 1 - alpha / 2)
        # `repeat` and its components can exceed a limit, which then does not clip the interval.
        if self.value < lower_limit and not isclose(self.value, lower_limit):
            lower_limit = -inf
        if self.value > upper_limit and not isclose(self.value, upper_limit):
            upper_limit = inf
        low, high = max(self.value - margin, lower_limit), min(self.value + margin, upper_limit)
        if self.has_rare_outcomes:
            low, high = self._widen_for_unobserved_problems(low, high, alpha)
        return min(low, self.value), max(high, self.value)

    def _widen_for_unobserved_problems(self, low: float, high: float, alpha: float) -> tuple[float, float]:
        """Return the bounds `low` and `high`, widened to allow for a kind of problem that the sample missed.

        Such problems could have any value within `limits`. A bound that excludes 0 stays, because observed
        outcomes support it.
        """
        # The largest share of all problems that a sample of this size misses with probability alpha / 2.
        unobserved_share = 1 - (alpha / 2) ** (1 / self.effective_count)
        lowest, highest = (self.value + unobserved_share * (limit - self.value) for limit in self.limits)
        return min(low, lowest) if low < 0 else low, max(high, highest) if high > 0 else high

    def compute_proportion_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """Return the 1 - `alpha` interval of `value`, which must be a proportion.

        A t interval would be too narrow near 0 and 1, so this approximates the interval of `Bootstrap`. It
        adds one hypothetical problem to the sample, which scores 0 for the lower bound and 1 for the upper
        bound.
        """
        low = self._estimate_bootstrap_quantile(alpha / 2, unobserved_score=0)
        high = self._estimate_bootstrap_quantile(1 - alpha / 2, unobserved_score=1)
        return min(low, self.value), max(high, self.value)

    def _estimate_bootstrap_quantile(self, probability: float, *, unobserved_score: int) -> float:
        """Return the quantile `probability` of the draws that `Bootstrap` would give, without drawing them.

        The draws are approximated by the beta distribution with their mean and variance. As in `Bootstrap`,
        they include one additional problem, which scores `unobserved_score`.
        """
        count = self.effective_count
        mean = (count * self.value + unobserved_score) / (count + 1)
        observed_deviations = count * (self.residuals + self.weights * (self.value - mean))
        deviations = np.append(observed_deviations, unobserved_score - mean)
        variance = float(deviations @ deviations) / ((count + 1) * (count + 2))
        # The sum of the beta distribution's two parameters. A variance within rounding error of 0 has none.
        concentration = mean * (1 - mean) / variance - 1 if variance > 1e-18 else 0
        if concentration <= 0:
            return unobserved_score
        return float(scipy.special.betaincinv(mean * concentration, (1 - mean) * concentration, probability))

    @property
    def effective_count(self) -> float:
        """Kish's effective sample size, which is the number of problems if all weights are equal."""
        return 1 / float(self.weights @ self.weights)

    @property
    def t_statistic(self) -> float:
        """The absolute value in standard errors. It is 0 with too few problems."""
        if not (self.value and self._has_enough_problems):
            return 0
        standard_error = self._standard_error
        return abs(self.value) / standard_error if standard_error else inf

    @property
    def p_value(self) -> float:
        """The two-sided p-value against a true value of 0."""
        statistic = self.t_statistic
        return float(2 * scipy.special.stdtr(self.effective_count - 1, -statistic)) if statistic else 1.0

    @property
    def _has_enough_problems(self) -> bool:
        return len(self.problem_ids) >= MIN_PROBLEMS and self.effective_count >= 2

    @property
    def _standard_error(self) -> float:
        """The standard error of `value`, with `effective_count` - 1 degrees of freedom."""
        count = self.effective_count
        sum_of_squares = float(self.residuals @ self.residuals) + self.resolution**2
        return sqrt(sum_of_squares * count / (count - 1))


@dataclass(frozen=True)
class Correction:
    """The share of ALPHA that one test may use, and whether it is repeated as problems finish.

    A repeated test uses a confidence sequence. Its Bayes factor, that of a t test with a normal prior on the
    standardised effect, is a martingale if the effect is 0. So by Ville's inequality, the probability that it
    ever exceeds 1 / alpha is at most alpha. For the t statistic t of n problems, that Bayes factor is

        sqrt(shrinkage) * ((n - 1 + t²) / (n - 1 + shrinkage * t²)) ** (n / 2),

    where shrinkage = 1 / (1 + n * _PRIOR_VARIANCE).
    """

    share: float = 1.0
    is_sequential: bool = False

    @classmethod
    def for_run(cls, test_count: int, *, is_interim: bool) -> Self:
        """Return the correction that keeps the joint error rate of `test_count` tests within ALPHA.

        The rate covers every analysis of one run. `is_interim` is whether the run is still unfinished.
        """
        return cls((INTERIM_SHARE if is_interim else 1 - INTERIM_SHARE) / test_count, is_interim)

    def compute_alpha(self, problem_count: float) -> float:
        """Return the level at which an ordinary t test of `problem_count` problems gives this correction."""
        alpha = ALPHA * self.share
        if not self.is_sequential:
            return alpha
        # Solve for the t statistic at which the Bayes factor in the class's docstring equals 1 / alpha.
        shrinkage = 1 / (1 + _PRIOR_VARIANCE * problem_count)
        ratio = (alpha**2 * shrinkage) ** (1 / problem_count)
        if ratio <= shrinkage:  # No t statistic gives a large enough Bayes factor.
            return 0.0
        critical_value = sqrt((problem_count - 1) * (1 - ratio) / (ratio - shrinkage))
        return float(2 * scipy.special.stdtr(problem_count - 1, -critical_value))

    def compute_p_value(self, effect: Effect) -> float:
        """Return the corrected p-value of `effect`, which is below ALPHA if its interval excludes 0."""
        p_value = effect.p_value
        if self.is_sequential and p_value < 1:
            p_value = exp(-_compute_log_bayes_factor(effect))
        return min(1.0, p_value / self.share)


def _compute_log_bayes_factor(effect: Effect) -> float:
    """Return the logarithm of the Bayes factor of `effect`, as defined in the docstring of `Correction`."""
    count = effect.effective_count
    shrinkage = 1 / (1 + _PRIOR_VARIANCE * count)
    # The cap keeps the square of an infinite t statistic finite.
    scaled_square = min(effect.t_statistic, 1e100) ** 2 / (count - 1)
    return (log(shrinkage) + count * (log1p(scaled_square) - log1p(shrinkage * scaled_square))) / 2
