"""Estimates a server's unpublished rate and concurrency limits from its rejections (HTTP 429).

The constants were tuned on tests/models/simulated_limiters.py. The simpler rule of additive increase and
multiplicative decrease performs much worse there: see docs/performance.md.

Terms:
- A streak is a sequence of consecutively sent requests that were all rejected.
- A hit is the first rejection of a streak: the moment at which the server's limit is reached.
- A burst is the requests that the server accepted before the first hit.
- The ramp is the increase of the rate, in requests per second, after each request.
- A server limits the rate with a token bucket, which refills steadily, or with a window, which allows a fixed
  number of requests per period.
"""

import math
from bisect import bisect_right
from enum import StrEnum, auto

_INITIAL_RATE, _MIN_RATE, _MAX_RATE = 200.0, 0.02, 1e6  # Requests per second.
# The ramp at the start. 1,024 requests then take 0.35 s, which gives a nearby server time to reject some.
_INITIAL_RAMP = 12.0
_SEARCH_RAMP = 6.0  # The ramp while a limit is known to exist but has not been measured.
# Once a limit is measured, the rate doubles after this many requests or seconds, whichever is sooner.
_DOUBLING_REQUESTS, _DOUBLING_SECONDS = 900, 600.0
_DOUBLING_BURSTS = 5  # A small limit that was reached only once doubles after this many bursts.
_SAFETY_FACTOR = 0.96  # The fraction of the measured rate at which sending resumes.
_DECREASE_FACTOR = 0.85  # One isolated rejection lowers the rate by at most this factor.
_MIN_SAMPLE_SIZE = 8  # Requests needed to measure a rate.
_MIN_LIMIT_STREAK = 4  # Fewer consecutive rejections may be random.
# This many rejections, with at most one request accepted between each two, indicate an empty token bucket.
_EMPTY_BUCKET_REJECTIONS = 5
# After this many rejections below the measured rate, they are treated as random: slowing down does not help.
_MAX_UNEXPLAINED_REJECTIONS = 10
# The range of periods that a server's window is assumed to have.
_MIN_WINDOW_SECONDS, _MAX_WINDOW_SECONDS = 0.3, 60.0
_MAX_BACKOFF_SECONDS = 20.0
_TIMER_TOLERANCE_SECONDS = 0.02  # A send that is at most this late still counts as on schedule.
_HISTORY_SIZE = 50_000  # The number of send times that remain after the history is trimmed.
_MIN_CONFIRMATIONS = 3  # Rejections at one concurrency before that concurrency is treated as a limit.
_SUCCESSES_PER_STEP = 40  # The most successes that an increase of the concurrency limit requires.
_MAX_TRACKED_STREAK_ENDS = 1024


class LimiterState(StrEnum):
    OFF = auto()  # The endpoint has `adaptive = false`.
    OPEN = auto()  # No limit has been reached. Each request raises the rate.
    SEARCHING = auto()  # Consecutive rejections revealed a rate limit. The rate rises from a low estimate.
    PACED = auto()  # The limit was reached again, which measured it. The rate stays just below it.
    CAPPED = auto()  # Rejections depend on the number of requests in flight, so that number is limited.
    SHUT = auto()  # Every request is rejected. Single requests are sent at increasing intervals.


class AdaptiveLimiter:
    """The earliest time and the maximum concurrency at which one model's next request may be sent.

    The caller records each send, success and rejection. The state goes from OPEN to SEARCHING and then PACED,
    or from OPEN to CAPPED. Any state becomes SHUT while every request is rejected. A limit that is no longer
    reached is raised at an increasing speed, and a limit is discarded if slowing down does not avoid it.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.sent_count = 0
        self._enabled = enabled
        self.reset_estimates()

    def reset_estimates(self) -> None:
        self._rate_estimator = _RateEstimator()
        self._concurrency_estimator = _ConcurrencyEstimator()
        self._rejections = FailureStreak()

    @property
    def state(self) -> LimiterState:
        if not self._enabled:
            return LimiterState.OFF
        rate_state = self._rate_estimator.state
        is_capped = self.concurrency < math.inf and rate_state is not LimiterState.SHUT
        return LimiterState.CAPPED if is_capped else rate_state

    @property
    def concurrency(self) -> float:
        return self._concurrency_estimator.limit

    @property
    def next_send_time(self) -> float:
        return self._rate_estimator.next_send_time

    @property
    def requests_per_minute(self) -> int | None:
        """The current rate limit, or None if no limit has been reached."""
        estimator = self._rate_estimator
        return None if estimator.state is LimiterState.OPEN else round(estimator.rate * 60)

    @property
    def rejected_since(self) -> float:
        """The start time of the latest streak of rejections."""
        return self._rejections.start_time

    def record_send(self, now: float) -> int:
        """Record that a request is sent, and return its serial number."""
        if self._enabled:
            self._rate_estimator.record_send(now)
        self.sent_count += 1
        return self.sent_count - 1

    def record_success(self) -> None:
        self._concurrency_estimator.record_success()

    def record_rejection(
        self, serial: int, sent_at: float, concurrent_count: int, now: float, retry_after: float
    ) -> None:
        """Record that request `serial`, sent with `concurrent_count` others in flight, hit some limit."""
        if not self._enabled:
            self._rejections.add_failure(serial, now)
            return
        is_concurrency_limit = self._concurrency_estimator.record_rejection(serial, concurrent_count)
        if not is_concurrency_limit:
            self._rejections.add_failure(serial, now)
            self._rate_estimator.record_rejection(self._rejections, sent_at, now, retry_after)

    def record_overload(self, serial: int, in_flight: int, now: float) -> None:
        """Record that the server rejected request `serial` explicitly for too many concurrent requests."""
        self._rejections.add_failure(serial, now)
        if self._enabled:
            self._concurrency_estimator.record_overload(serial, self.sent_count, in_flight)


class FailureStreak:
    """The number of consecutively sent requests that failed, which separates steady from random failure.

    Streaks follow the order of sending. The order of arrival would mislead, because failures arrive out of
    order and successes arrive minutes later.
    """

    def __init__(self) -> None:
        self.length = 0  # The length of the streak that contains the latest failure.
        self.start_time = 0.0  # When that streak was first observed.
        # The length and start time of recent streaks, by their first and by their last serial number.
        self._streak_ends: dict[int, tuple[int, float]] = {}

    def add_failure(self, serial: int, now: float) -> None:
        """Record that request `serial` failed, merging the streaks that it connects."""
        ends = self._streak_ends
        left_length, left_time = ends.pop(serial - 1, (0, now))
        right_length, right_time = ends.pop(serial + 1, (0, now))
        self.length, self.start_time = left_length + 1 + right_length, min(left_time, right_time)
        ends[serial - left_length] = ends[serial + right_length] = self.length, self.start_time
        while len(ends) > _MAX_TRACKED_STREAK_ENDS:
            del ends[next(iter(ends))]


class _RateEstimator:
    """An estimate of a limit on requests per second.

    When a server starts rejecting, it has accepted all that it can, so the requests accepted just before
    measure its rate. A request counts as accepted if it was sent and not rejected, so latency has no effect.
    The send rate then starts slightly below the measured rate and grows quadratically until a rejection.
    """

    def __init__(self) -> None:
        self.next_send_time = 0.0
        self._accepted_times: list[float] = []  # The send times of recent requests that were not rejected.
        self._backoff_seconds = 0.0  # The interval between requests while the server rejects all of them.
        self._limit: _ObservedRateLimit | None = None
        self._reset_rate(_INITIAL_RATE, _INITIAL_RAMP)

    @property
    def state(self) -> LimiterState:
        if self._backoff_seconds > 1 / self.rate:
            return LimiterState.SHUT
        if self._limit is None:
            return LimiterState.OPEN
        return LimiterState.SEARCHING if self._ramp else LimiterState.PACED

    def _reset_rate(self, rate: float, ramp: float) -> None:
        """Restart the growth of the send rate from `rate`, with `ramp` added for each request."""
        self.rate = self._base_rate = max(rate, _MIN_RATE)
        self._ramp = ramp
        self._paced_count = 0
        self._doubling_progress = 0.0

    def record_send(self, now: float) -> None:
        """Record a request sent at `now`, set `next_send_time`, and raise the rate."""
        self._accepted_times.append(now)
        if len(self._accepted_times) > 2 * _HISTORY_SIZE:
            del self._accepted_times[:_HISTORY_SIZE]
        self._backoff_seconds /= 3  # A streak that continues sets it again.
        interval = 1 / self.rate
        # Whether the rate, and not a lack of requests or a backoff, determined the time of this request.
        was_paced = now - self.next_send_time < _TIMER_TOLERANCE_SECONDS and self._backoff_seconds < interval
        start_time = max(self.next_send_time, now - _TIMER_TOLERANCE_SECONDS)
        self.next_send_time = start_time + max(interval, self._backoff_seconds)
        # Below a known limit, a rate that delays no request has not been tested, so it is not raised.
        if was_paced or not self._limit:
            self._raise_rate()

    def _raise_rate(self) -> None:
        """Raise the rate for one more request: linearly by `_ramp`, and quadratically towards a doubling."""
        self._paced_count += 1
        doubling_requests = self._limit.doubling_requests if self._limit else _DOUBLING_REQUESTS
        self._doubling_progress += 1 / min(doubling_requests, self.rate * _DOUBLING_SECONDS)
        quadratic_term = self._base_rate * (1 + self._doubling_progress**2)
        self.rate = min(quadratic_term + self._paced_count * self._ramp, _MAX_RATE)

    def record_rejection(self, streak: FailureStreak, sent_at: float, now: float, retry_after: float) -> None:
        """Lower the rate after the request sent at `sent_at` was rejected as part of `streak`.

        `retry_after` is the Retry-After header in seconds, or 0.
        """
        index = bisect_right(self._accepted_times, sent_at) - 1
        if index < 0:  # The request is older than the history.
            return
        del self._accepted_times[index]
        blocked_seconds = now - streak.start_time
        min_wait = max(retry_after - 1, 0)  # Retry-After is rounded up to whole seconds.
        self._update_limit(streak, sent_at, now, blocked_seconds + min_wait)
        if not (limit := self._limit):
            return
        rate = limit.estimate_rate(sent_at + min_wait, streak.length)
        if limit.burst_size >= _MIN_SAMPLE_SIZE and blocked_seconds + min_wait > _MIN_WINDOW_SECONDS:
            # A window's size and duration determine its rate, so no search is needed.
            limit.is_window = True
            self._ramp = 0.0
        self._reset_rate(rate, self._ramp)
        if streak.length > 1:
            self._backoff_seconds = min(blocked_seconds / 2, _MAX_BACKOFF_SECONDS)
            # In its first second, a streak may end sooner than the rounded header says.
            server_wait = min_wait if blocked_seconds < 1 else retry_after
            self.next_send_time = max(self.next_send_time, now + max(self._backoff_seconds, server_wait))

    def _update_limit(self, streak: FailureStreak, sent_at: float, now: float, block_duration: float) -> None:
        """Create, update or discard `_limit` after the request sent at `sent_at` was rejected.

        `block_duration` is the minimum number of seconds for which `streak` lasts.
        """
        limit = self._limit
        is_new_limit = (
            limit.is_contradicted_by(block_duration) if limit else streak.length >= _MIN_LIMIT_STREAK
        )
        if is_new_limit:
            self._limit = _ObservedRateLimit(self._accepted_times, streak.start_time, now)
            self._ramp = _SEARCH_RAMP
        elif limit and streak.length == 1 and sent_at > limit.last_hit_time:  # The limit is reached again.
            limit.record_hit(self.rate, sent_at, now)
            if limit.unexplained_count >= _MAX_UNEXPLAINED_REJECTIONS:  # Slowing down does not help.
                self._limit = None
                self._reset_rate(_INITIAL_RATE, _INITIAL_RAMP)
            else:
                # A hit after at most two paced requests says little, so the search continues more slowly.
                self._ramp = 0.0 if self._paced_count > 2 else self._ramp / 2


class _ObservedRateLimit:
    """The observations of one rate limit, which may be a token bucket or a fixed or sliding window."""

    def __init__(self, accepted_times: list[float], blocked_since: float, now: float) -> None:
        self._accepted_times = accepted_times
        self._burst_interval = (blocked_since - _MAX_WINDOW_SECONDS, now)
        self.burst_size = 0  # Requests accepted before the first rejection.
        self.is_window = False
        self.last_hit_time = now
        self._rate_at_last_hit = math.inf  # Infinite until the limit is hit a second time.
        # The times of rejections that are so close together that a bucket cannot have refilled in between.
        self._empty_bucket_times = [now]
        self._measured_rate = 0.0
        self.unexplained_count = 0  # Consecutive hits at or below the measured rate.

    @property
    def doubling_requests(self) -> int:
        """The requests after which the rate doubles. Few after one hit, which may have been transient."""
        if self._rate_at_last_hit < math.inf:
            return _DOUBLING_REQUESTS
        return min(_DOUBLING_BURSTS * max(self.burst_size, _MIN_SAMPLE_SIZE), _DOUBLING_REQUESTS)

    def _count_accepted(self, start: float, end: float) -> int:
        return bisect_right(self._accepted_times, end) - bisect_right(self._accepted_times, start)

    def record_hit(self, rate: float, sent_at: float, now: float) -> None:
        """Record that the limit was reached by the request sent at `sent_at`, at the send rate `rate`."""
        accepted_count = self._count_accepted(self._empty_bucket_times[-1], sent_at)
        if accepted_count > max(self.burst_size, _MIN_SAMPLE_SIZE):  # A bucket may have been full in between.
            self._empty_bucket_times.clear()
        self._empty_bucket_times = [*self._empty_bucket_times[-_MIN_SAMPLE_SIZE:], sent_at]
        self.last_hit_time = now
        self._rate_at_last_hit = rate
        self.unexplained_count = self.unexplained_count + 1 if rate <= self._measured_rate else 0

    def is_contradicted_by(self, blocked_seconds: float) -> bool:
        """Return whether rejecting everything for `blocked_seconds` is more than this limit can explain."""
        rate = self._rate_at_last_hit
        # The limit explains twice the time that one burst takes at `rate`, plus one second.
        return rate < math.inf and blocked_seconds > 1 + 2 * self.burst_size / rate

    def estimate_rate(self, rejected_at: float, streak_length: int) -> float:
        """Return the requests per second to send after `streak_length` consecutive rejections.

        The estimate is the rate of the requests accepted just before `rejected_at`, within bounds that depend
        on the rate at which the limit was hit.
        """
        if streak_length > 2:  # Random rejections are rarely consecutive.
            self.unexplained_count = 0
        if self._rate_at_last_hit == math.inf:
            return self._estimate_first_rate(rejected_at)
        request_count, seconds = self._sample_last_burst(rejected_at)
        accepted_rate = self._measured_rate = request_count / max(seconds, 0.001)
        min_rate = self._rate_at_last_hit * _DECREASE_FACTOR**streak_length
        if self._is_empty_bucket(rejected_at, streak_length):
            refill_rate = self._measure_refill_rate(rejected_at)
            self._measured_rate = min(accepted_rate, refill_rate)
            rate = min(accepted_rate, max(refill_rate, min_rate))
        else:
            rate = max(accepted_rate, min_rate)
        # After a decrease, a window keeps rejecting for one more period. That needs no second decrease.
        max_rate = self._rate_at_last_hit * (1 if self.is_window else _SAFETY_FACTOR)
        return min(rate * _SAFETY_FACTOR, max_rate)

    def _estimate_first_rate(self, rejected_at: float) -> float:
        """Return the rate from which to search for a limit that was first reached at `rejected_at`."""
        # The burst is counted again each time, because rejections of its last requests are still arriving.
        self.burst_size = self._count_accepted(*self._burst_interval)
        request_count, seconds = self._sample_last_burst(rejected_at)
        rate = request_count / max(seconds, 1)  # Most buckets hold one second of requests.
        return rate if request_count >= _MIN_SAMPLE_SIZE else max(rate, 1)

    def _sample_last_burst(self, end_time: float) -> tuple[int, float]:
        """Return the number and the duration of about one burst of accepted requests before `end_time`.

        Their ratio is the exact rate of a window, and an upper bound for a token bucket.
        """
        end_index = bisect_right(self._accepted_times, end_time)
        request_count = min(max(int(self.burst_size * 0.95), _MIN_SAMPLE_SIZE), end_index)
        if not request_count:
            return 0, 0.0
        start_time = self._accepted_times[end_index - request_count]
        return request_count, min(end_time - start_time, _MAX_WINDOW_SECONDS)

    def _is_empty_bucket(self, rejected_at: float, streak_length: int) -> bool:
        """Return whether the rejections until `rejected_at` suggest an empty token bucket, not a window.

        An empty bucket alternates between accepting and rejecting. A window has long streaks of both.
        """
        times, count = self._empty_bucket_times, _EMPTY_BUCKET_REJECTIONS
        alternates = len(times) > count and self._count_accepted(times[-count - 1], rejected_at) <= count
        has_short_streaks = len(times) > 1 and streak_length < _MIN_LIMIT_STREAK
        return alternates or (has_short_streaks and not self.is_window)

    def _measure_refill_rate(self, rejected_at: float) -> float:
        """Return the accepted rate since the bucket was last empty, which is exactly its refill rate."""
        start_times = (
            time
            for time in reversed(self._empty_bucket_times)
            if self._count_accepted(time, rejected_at) >= _MIN_SAMPLE_SIZE
        )
        start = next(start_times, self._empty_bucket_times[0])
        return (self._count_accepted(start, rejected_at) + 1) / max(rejected_at - start, 0.001)


class _ConcurrencyEstimator:
    """An estimate of a limit on concurrent requests.

    There is such a limit if rejections recur at the same number of requests in flight, with successes in
    between. Latency is never used as a signal.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self._candidate_limit = 0  # The concurrency at which the latest rejections occurred.
        self._confirmation_count = 0  # The times that a rejection has recurred at that concurrency.
        self._success_count = 0
        self._step = 1  # The next increase of `limit`. It doubles each time.
        self._last_rejected_serial = -2  # So that a rejection of serial number 0 starts a streak.
        self._serial_at_decrease = 0

    def record_success(self) -> None:
        """Raise the limit after enough successes. Remove it after 16 increases without a decrease."""
        self._success_count += 1
        if self.limit == math.inf:
            return
        # The first increase is likely to be rejected, so it comes slowly. Later ones come faster.
        required = _SUCCESSES_PER_STEP if self._step == 1 else min(_SUCCESSES_PER_STEP, 2 * self.limit)
        if self._success_count >= required:
            self.limit = self.limit + self._step if self._step < 2**16 else math.inf
            self._success_count = 0
            self._step *= 2

    def record_overload(self, serial: int, sent_count: int, in_flight: int) -> None:
        """Lower the limit to 70% of the concurrency, unless request `serial` preceded the last decrease."""
        if serial >= self._serial_at_decrease:
            self._serial_at_decrease = sent_count
            self._set_limit(int(min(self.limit, in_flight) * 0.7))

    def record_rejection(self, serial: int, concurrent_count: int) -> bool:
        """Record a rejection with `concurrent_count` other requests in flight.

        Return whether a concurrency limit caused it.
        """
        starts_streak = serial > self._last_rejected_serial + 1
        self._last_rejected_serial = max(serial, self._last_rejected_serial)
        tolerance = 1 + self._candidate_limit // 32  # One request, plus about 3%.
        if self._confirmation_count >= _MIN_CONFIRMATIONS:
            if self._candidate_limit <= concurrent_count <= self._candidate_limit + tolerance:
                self._set_limit(min(self.limit, concurrent_count))
                return True
            self.limit = math.inf  # A rejection at another concurrency disproves the limit.
            self._set_candidate(concurrent_count)
        elif not starts_streak:  # The rest of a streak adds no information.
            return False
        elif concurrent_count and abs(concurrent_count - self._candidate_limit) <= tolerance:
            self._candidate_limit = min(self._candidate_limit, concurrent_count)
            if self._success_count:  # Without successes in between, the server may be rejecting everything.
                self._confirmation_count += 1
        else:
            self._set_candidate(concurrent_count)
        self._success_count = 0
        return False

    def _set_candidate(self, concurrent_count: int) -> None:
        self._candidate_limit = concurrent_count
        self._confirmation_count = 0

    def _set_limit(self, limit: float) -> None:
        self.limit = max(1, limit)
        self._success_count = 0
        self._step = 1
