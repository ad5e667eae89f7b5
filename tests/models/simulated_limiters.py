"""Server-side rate limiters on a simulated clock, and a client that runs an AdaptiveLimiter against them.

Each limiter is a function of the time and the number of running requests. It returns 0 to accept a request,
or else the seconds to wait.
"""

import heapq
import math
import random
from collections import deque

from tts_async.models.pool.adaptive_limiter import AdaptiveLimiter


def make_token_bucket(rate, burst):
    tokens, last_time = burst, 0.0

    def compute_wait(now, running):
        nonlocal tokens, last_time
        tokens, last_time = min(burst, tokens + (now - last_time) * rate), now
        if tokens < 1:
            return (1 - tokens) / rate
        tokens -= 1
        return 0

    return compute_wait


def make_fixed_window(rate, seconds):
    window, used_count = 0, 0

    def compute_wait(now, running):
        nonlocal window, used_count
        index, offset = divmod(now + 0.3 * seconds, seconds)
        window, used_count = index, (used_count if index == window else 0) + 1
        return seconds - offset if used_count > rate * seconds else 0

    return compute_wait


def make_sliding_window(rate, seconds):
    accepted = deque()

    def compute_wait(now, running):
        while accepted and accepted[0] <= now - seconds:
            accepted.popleft()
        if len(accepted) >= rate * seconds:
            return accepted[0] + seconds - now
        accepted.append(now)
        return 0

    return compute_wait


def make_concurrency_cap(max_running):
    return lambda now, running: 0.5 if running >= max_running else 0


def make_random_rejecter(probability):
    rng = random.Random(1)
    return lambda now, running: 0.5 if rng.random() < probability else 0


def simulate_client(
    limiter,
    request_count,
    *,
    retry_after=False,
    latency=0.05,
    sigma=0.5,
    round_trip=0.003,
    concurrency=256,
    limit=None,
):
    """Return the accepted requests per second and the fraction rejected. `limit` is the client's limiter."""
    limit, rng = limit or AdaptiveLimiter(), random.Random(0)
    pending_responses, running = [], []
    now, accepted, rejected = 0.0, 0, 0
    while accepted < request_count and rejected < request_count:
        next_send_time = (
            limit.next_send_time if len(pending_responses) < min(concurrency, limit.concurrency) else math.inf
        )
        if pending_responses and pending_responses[0][0] <= max(now, next_send_time):
            now, serial, sent_at, concurrent_count, wait = heapq.heappop(pending_responses)
            if not wait:
                limit.record_success()
            else:
                limit.record_rejection(
                    serial, sent_at, concurrent_count, now, math.ceil(wait) if retry_after else 0
                )
            continue
        now = max(now, next_send_time)
        while running and running[0] <= now:
            heapq.heappop(running)
        wait = limiter(now, len(running))
        duration = 0 if wait else latency * rng.lognormvariate(-(sigma**2) / 2, sigma)
        heapq.heappush(running, now + duration)
        # With jitter, rejections arrive out of order.
        response_time = now + duration + round_trip * rng.uniform(0.5, 1.5)
        heapq.heappush(
            pending_responses, (response_time, limit.record_send(now), now, len(pending_responses), wait)
        )
        accepted, rejected = accepted + (not wait), rejected + bool(wait)
    return accepted / now, rejected / (accepted + rejected)
