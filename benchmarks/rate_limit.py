"""`generate` against a server whose rate limit is visible only as 429 responses, with no Retry-After.

Also compares the adaptive limiter with AIMD, on a simulated clock.
"""

import argparse
import asyncio
import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import fetch_verified_stats, measure_generate, print_table, write_job, write_problems
from tests.models.simulated_limiters import (
    make_concurrency_cap,
    make_fixed_window,
    make_random_rejecter,
    make_sliding_window,
    make_token_bucket,
    simulate_client,
)
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.models.pool.adaptive_limiter import AdaptiveLimiter
from tts_async.simulator.server import serve_simulator

# Requests per second and median latency. The job's default max_concurrency allows several times each rate.
REGIMES = ((200, 0.2), (50, 1.0), (20, 0.5))


async def measure_rate_limit(seconds: int, rate: int, latency: float) -> list[object]:
    # The server's bucket starts full, with one second's requests. These do not count as utilization.
    calls = rate * (seconds + 1)
    settings = SimulatorSettings(
        default=ModelBehaviour(latency=latency, latency_sigma=0.3), requests_per_second=rate
    )
    async with serve_simulator(settings, ["m"]) as url:
        with TemporaryDirectory() as name:
            directory = Path(name)
            write_problems(directory, calls)
            write_job(directory, url, {"method": "direct"}, endpoint={})
            measured = await measure_generate(directory)
        stats = await fetch_verified_stats(url, calls)
    utilization, rejected = seconds / measured.seconds, stats.rejected / stats.received
    times = f"{measured.seconds:.1f}", f"{measured.get_startup_seconds(stats):.1f}"
    return [rate, latency, calls, *times, f"{utilization:.1%}", f"{rejected:.1%}"]


class RateAimd:
    """Additive increase and multiplicative decrease of the rate, once for each round of rejections."""

    concurrency = math.inf

    def __init__(self, decrease_factor: float, recovery_calls: int) -> None:
        self.next_send_time = 0.0
        self._decrease_factor = decrease_factor
        self._recovery_calls = recovery_calls
        self._rate, self._step, self._decreased_at = 200.0, 12.0, 0
        self._sent: list[float] = []

    def record_send(self, now: float) -> int:
        is_throttled = now - self.next_send_time < 0.02
        self.next_send_time = max(self.next_send_time, now - 0.02) + 1 / self._rate
        self._rate += self._step if is_throttled or not self._decreased_at else 0
        self._sent.append(now)
        return len(self._sent) - 1

    def record_success(self) -> None:
        pass

    def record_rejection(
        self, serial: int, sent_at: float, other_in_flight: int, now: float, retry_after: float
    ) -> None:
        self.next_send_time = max(self.next_send_time, now + retry_after)
        if serial >= self._decreased_at:
            achieved_rate = (
                self._rate
                if self._decreased_at
                else sum(sent_time > now - 1 for sent_time in self._sent) or 1
            )
            self._rate = max(0.05, min(self._rate, achieved_rate) * self._decrease_factor)
            self._decreased_at = len(self._sent)
            self._step = max(self._rate, 1) * (1 - self._decrease_factor) / self._recovery_calls


class WindowAimd:
    """The same rule for the number of calls in flight, with a pause after each rejection."""

    def __init__(self, decrease_factor: float, recovery_calls: int) -> None:
        self.next_send_time = 0.0
        self.concurrency = 256.0
        self._decrease_factor = decrease_factor
        self._recovery_calls = recovery_calls
        self._sent = self._decreased_at = 0

    def record_send(self, now: float) -> int:
        self.next_send_time, self._sent = max(self.next_send_time, now) + 1 / 3000, self._sent + 1
        return self._sent - 1

    def record_success(self) -> None:
        self.concurrency = min(1024, self.concurrency + 20 / self._recovery_calls / self.concurrency)

    def record_rejection(
        self, serial: int, sent_at: float, other_in_flight: int, now: float, retry_after: float
    ) -> None:
        self.next_send_time = max(self.next_send_time, now + (retry_after or 0.25))
        if serial >= self._decreased_at:
            self.concurrency = max(1, min(self.concurrency, other_in_flight + 1) * self._decrease_factor)
            self._decreased_at = self._sent


def score_limiter(make_limiter: Callable[[], object]) -> tuple[int, int, float, float, float]:
    """Return the cases passed, the case count, median and minimum utilization, and maximum rejected."""
    sizes = {
        make_token_bucket: [(100, 100), (60, 6), (400, 40), (5, 300)],
        make_fixed_window: [(80, 1), (2, 60)],
        make_sliding_window: [(80, 1), (50, 5), (5, 60)],
    }
    cases = [
        (make_server(rate, size), rate, 5000, {"retry_after": has_retry_after})
        for make_server in sizes
        for rate, size in sizes[make_server]
        for has_retry_after in (False, True)
    ]
    cases += [
        (make_token_bucket(100, 100), 100, 10_000, {"round_trip": 0.15}),
        (make_token_bucket(5, 5), 5, 2000, {"latency": 120, "concurrency": 1024}),
        (make_concurrency_cap(32), 32, 6000, {"latency": 1}),
        (make_random_rejecter(0.02), 640, 5000, {"latency": 0.1, "concurrency": 64}),
    ]
    results = [
        (rate, *simulate_client(server, calls, limit=make_limiter(), **options))
        for server, rate, calls, options in cases
    ]
    utilization = [min(1, achieved_rate / rate) for rate, achieved_rate, _ in results]
    passed = sum(achieved_rate >= 0.9 * rate and rejected < 0.05 for rate, achieved_rate, rejected in results)
    return (
        passed,
        len(cases),
        statistics.median(utilization),
        min(utilization),
        max(rejected for *_, rejected in results),
    )


def compare_with_aimd() -> None:
    grid = list(itertools.product((0.5, 0.7, 0.85, 0.95), (5, 20, 80)))
    limiters = {
        "AdaptiveLimiter": [AdaptiveLimiter],
        "AIMD of the rate": [partial(RateAimd, *parameters) for parameters in grid],
        "AIMD of calls in flight": [partial(WindowAimd, *parameters) for parameters in grid],
    }
    best = {label: max(map(score_limiter, variants)) for label, variants in limiters.items()}
    print_table(
        "Simulated limiters. A case passes at 90% utilization and under 5% rejected. AIMD uses the best of "
        f"{len(grid)} settings, and honours Retry-After.",
        ["Rule", "Passed", "Median utilization", "Minimum utilization", "Maximum rejected"],
        (
            [label, f"{passed} of {total}", *(f"{share:.1%}" for share in shares)]
            for label, (passed, total, *shares) in best.items()
        ),
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="of work at the server's limit")
    seconds = parser.parse_args().seconds
    print_table(
        "An unannounced rate limit on the simulator: the whole command, including the search for the limit.",
        [
            "Limit per second",
            "Median latency",
            "Calls",
            "Seconds",
            "Start-up",
            "Utilization",
            "Rejected",
        ],
        await asyncio.gather(*(measure_rate_limit(seconds, *regime) for regime in REGIMES)),
    )
    compare_with_aimd()


if __name__ == "__main__":
    asyncio.run(main())
