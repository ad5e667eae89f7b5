"""Estimates of the remaining generation time, from the endpoints' throughput and from the longest chains."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from tts_async.models.client.usage_totals import UsageSums


class PendingChains(NamedTuple):
    """The unfinished trajectories of one experiment, as chains of calls that must run in sequence."""

    model_shares: Mapping[str, float]  # The fraction of the calls that goes to each model.
    max_remaining_calls: float
    mean_remaining_calls: float
    chain_count: int
    parent_count: int  # The number of answers that each answer waits for.


class LatencyStats(NamedTuple):
    """The recent latency of one model."""

    call_count: int  # Finished calls.
    # The time spent serving calls, including unfinished ones. Finished calls' latencies would be biased:
    # short calls finish first, and a call that finishes now may have started on a busier server.
    busy_seconds: float
    dispersion: float  # The mean squared latency, divided by the square of the mean latency.

    @classmethod
    def from_usage(cls, recent: UsageSums, total: UsageSums) -> Self:
        """Return the speed in the `recent` usage, with the dispersion of the `total` usage."""
        dispersion = total.call_count * total.squared_seconds / total.seconds**2 if total.seconds else 1.0
        return cls(recent.call_count, recent.seconds, dispersion)

    @property
    def mean_latency(self) -> float:
        """The mean seconds per call, by Little's law."""
        return self.busy_seconds / self.call_count


def estimate_chain_seconds(chains: PendingChains, latencies: Mapping[str, LatencyStats]) -> float | None:
    """Return the seconds until the last of `chains` ends, if no call waits for a connection.

    Return None while `latencies` lacks a finished call for one of the chains' models.
    """
    if not all(model in latencies and latencies[model].call_count for model in chains.model_shares):
        return None
    weighted = [(share, latencies[model]) for model, share in chains.model_shares.items()]
    mean = sum(share * stats.mean_latency for share, stats in weighted)
    mean_square = sum(share * stats.dispersion * stats.mean_latency**2 for share, stats in weighted)
    deviation = math.sqrt(max(0.0, mean_square - mean**2))
    # Each step waits for the slowest of its parents.
    step_seconds = mean + deviation * _estimate_max_z_score(chains.parent_count)
    mean_calls = chains.mean_remaining_calls
    # How much longer than the mean chain the slowest of all chains takes.
    straggler_seconds = deviation * math.sqrt(mean_calls) * _estimate_max_z_score(chains.chain_count)
    return max(chains.max_remaining_calls * step_seconds, mean_calls * step_seconds + straggler_seconds)


def estimate_throughput_seconds(
    remaining_calls: Mapping[str, float], latencies: Mapping[str, LatencyStats], window_seconds: float
) -> float | None:
    """Return the seconds that one endpoint needs for the `remaining_calls` of its models.

    The endpoint's throughput comes from `latencies`, which were measured over `window_seconds`.
    """
    model_stats = [latencies[model] for model in remaining_calls]
    call_count = sum(stats.call_count for stats in model_stats)
    busy_seconds = sum(stats.busy_seconds for stats in model_stats)
    if not call_count or not busy_seconds:
        return None
    remaining_busy_seconds = sum(
        count * (stats.mean_latency if stats.call_count else busy_seconds / call_count)
        for count, stats in zip(remaining_calls.values(), model_stats, strict=True)
    )
    return window_seconds * remaining_busy_seconds / busy_seconds


def combine_estimates(
    throughput_seconds: float | None, chain_seconds: Iterable[float | None], *, is_queued: bool
) -> float | None:
    """Return one estimate from `throughput_seconds` and the longest of `chain_seconds`.

    If no call is queued, the longest chain determines the time. Otherwise the result is a smooth maximum of
    the two estimates, because a run takes about a quarter longer than either when they are equal.
    """
    longest_seconds = max((seconds for seconds in chain_seconds if seconds is not None), default=None)
    if longest_seconds is None or throughput_seconds is None:
        return throughput_seconds
    return math.cbrt(throughput_seconds**3 + longest_seconds**3) if is_queued else longest_seconds


def _estimate_max_z_score(sample_count: int) -> float:
    """Return about how many standard deviations the largest of `sample_count` values is above the mean."""
    # sqrt(2 ln n) is an upper bound for normal values. The factor 0.8 corrects its overestimate.
    return 0.8 * math.sqrt(2 * math.log(max(1, sample_count)))
