import pytest

from tests.models.simulated_limiters import (
    make_concurrency_cap,
    make_fixed_window,
    make_random_rejecter,
    make_sliding_window,
    make_token_bucket,
    simulate_client,
)
from tts_async.models.pool.adaptive_limiter import AdaptiveLimiter


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize(
    ("limiter", "rate", "size"),
    [
        (make_token_bucket, 100, 100),
        (make_token_bucket, 60, 6),
        (make_token_bucket, 400, 40),
        (make_token_bucket, 5, 300),
        (make_fixed_window, 80, 1),
        (make_fixed_window, 2, 60),
        (make_sliding_window, 80, 1),
        (make_sliding_window, 50, 5),
        (make_sliding_window, 5, 60),
    ],
)
def test_detects_rate_limit(limiter, rate, size, retry_after):
    achieved_rate, rejected_fraction = simulate_client(limiter(rate, size), 5000, retry_after=retry_after)
    assert achieved_rate >= 0.9 * rate
    assert rejected_fraction < 0.05


def test_detects_rate_limit_with_reordered_rejections():
    achieved_rate, rejected_fraction = simulate_client(make_token_bucket(100, 100), 10_000, round_trip=0.15)
    assert achieved_rate >= 90
    assert rejected_fraction < 0.05


def test_detects_rate_limit_with_high_latency():
    achieved_rate, rejected_fraction = simulate_client(
        make_token_bucket(5, 5), 2000, latency=120, concurrency=1024
    )
    assert achieved_rate >= 4.5
    assert rejected_fraction < 0.05


def test_detects_concurrency_limit():
    achieved_rate, rejected_fraction = simulate_client(make_concurrency_cap(32), 6000, latency=1)
    assert achieved_rate >= 0.9 * 32
    assert rejected_fraction < 0.05


@pytest.mark.parametrize("probability", [0.02, 0.2])
def test_random_rejections_do_not_lower_throughput(probability):
    achieved_rate, _ = simulate_client(make_random_rejecter(probability), 5000, latency=0.1, concurrency=64)
    assert achieved_rate >= 0.8 * 640


def test_rate_recovers_after_limit_is_raised():
    low, high = make_token_bucket(20, 20), make_token_bucket(200, 200)
    achieved_rate, _ = simulate_client(lambda now, running: (low if now < 30 else high)(now, running), 30_000)
    assert achieved_rate >= 120


def test_rate_recovers_after_minutes_of_rejections():
    bucket = make_token_bucket(100, 100)
    achieved_rate, _ = simulate_client(
        lambda now, running: 1 if 20 < now < 320 else bucket(now, running), 20_000
    )
    assert 20_000 / achieved_rate < 300 + 200 * 1.3


def test_initial_burst_is_fast_without_a_limit():
    achieved_rate, _ = simulate_client(lambda now, running: 0, 1024, latency=60, concurrency=1024)
    assert 1024 / achieved_rate < 0.4


def test_rate_recovers_after_initial_rejections():
    achieved_rate, _ = simulate_client(lambda now, running: 1 if 0.03 < now < 3 else 0, 10_000, latency=0.5)
    assert 10_000 / achieved_rate < 10_000 / 512 + 25


@pytest.mark.parametrize(
    ("limiter", "state"),
    [
        (lambda now, running: 0, "open"),
        (make_token_bucket(50, 50), "paced"),
        (make_concurrency_cap(32), "capped"),
        (lambda now, running: 1, "shut"),
    ],
)
def test_reports_state(limiter, state):
    simulate_client(limiter, 1500, latency=1, limit=(limit := AdaptiveLimiter()))
    assert limit.state == state


def test_disabled_limiter_imposes_no_limit():
    simulate_client(make_random_rejecter(0.4), 1000, limit=(limit := AdaptiveLimiter(enabled=False)))
    assert limit.state == "off"
    assert limit.next_send_time == 0
    assert limit.concurrency == float("inf")
    assert limit.requests_per_minute is None
