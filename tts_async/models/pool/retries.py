"""Decides whether a failed attempt is due to the request or to the server, and whether and when to retry.

A failure slows a model only if `failure_groups` attributes it to the model. It stops a model only if a
trivial prompt fails too, or after `outage_seconds`.
"""

import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tts_async.config.endpoint import Endpoint
from tts_async.models.errors import ErrorCause, ProviderError, build_fatal_error, build_outage_error
from tts_async.models.pool.calls import PendingCall
from tts_async.models.pool.dispatcher import ModelQueue, Permit
from tts_async.models.pool.failure_groups import ISOLATION_THRESHOLD
from tts_async.models.types import CallFailed

_NON_RETRYABLE_CAUSES = {
    ErrorCause.CONTEXT_OVERFLOW,
    ErrorCause.REFUSED,
    ErrorCause.FILTERED,
    ErrorCause.REPLY_TOO_LARGE,
    ErrorCause.TOOL_CALL,
}
_FATAL_CAUSES = {
    *(ErrorCause.BAD_KEY, ErrorCause.FORBIDDEN, ErrorCause.NO_CREDIT),
    *(ErrorCause.UNKNOWN_MODEL, ErrorCause.NO_HOST, ErrorCause.WRONG_URL, ErrorCause.BAD_SETTING),
}
_THROTTLING_CAUSES = (ErrorCause.RATE_LIMITED, ErrorCause.OVER_QUOTA, ErrorCause.CROWDED)
# Consecutive failures after which a route is considered down.
_OUTAGE_STREAK = 4
# The same for generic server errors. It is high because all requests of one trajectory's step may cause them.
_SERVER_ERROR_STREAK = 64
# A call fails after more than this many suspicious failures (see `PendingCall`), even with retries left.
_MAX_SUSPICIOUS_FAILURES = 30
_PROBE_AFTER_ERRORS = 12  # Identical errors with no success in between.
# A rate limit resets within a minute, so a quota error that lasts longer means an empty account.
# The initial timeout applies while no request has succeeded and no other is in flight.
_QUOTA_TIMEOUT_SECONDS, _INITIAL_QUOTA_TIMEOUT_SECONDS = 65, 3
# For the same reason, a request that has been rejected for this long may be at fault itself.
REJECTION_TIMEOUT_SECONDS = 65.0


class _Backoff(NamedTuple):
    initial_seconds: float
    max_seconds: float


_FAST_BACKOFF, _SLOW_BACKOFF = _Backoff(0.05, 2), _Backoff(0.25, 30)


@dataclass
class _RepeatedError:
    """The identical errors that a model has returned since its latest success."""

    success_count: int  # The queue's value when the first of them occurred.
    signature: str
    count: int = 0


@dataclass
class RetryPolicy:
    """An endpoint's error handling. The outcome of other requests outweighs an error's message."""

    endpoint_name: str
    endpoint: Endpoint
    _repeated_errors: dict[str, _RepeatedError] = field(default_factory=dict)  # By model.
    _next_probe_times: dict[str, float] = field(default_factory=dict)  # By model. See `_needs_outage_probe`.
    _successful_probes: Counter[str] = field(default_factory=Counter)  # By the tested error's signature.

    async def handle_error(self, error: ProviderError, permit: Permit, call: PendingCall[Any]) -> float:
        """Return the seconds to wait before the next attempt of `call`.

        If there must be no next attempt, raise CallFailed or close the model's queue.
        """
        error.cause = _refine_cause(error, permit)
        if call.try_adaptation(error, permit.route) or self._finish_outage_probe(permit.queue, call):
            return 0.0
        if self._is_fatal(error) or permit.queue.error:
            self._handle_fatal_error(error, permit, call)
            return 0.0
        if call.may_affect_all_requests(error):
            if call.probed_error:  # Even the trivial prompt failed, so every request would.
                has_specific_fix = error.cause in (ErrorCause.BAD_REPLY, ErrorCause.TOOL_CALL)
                self._stop_model(
                    permit, error if has_specific_fix else replace(error, cause=ErrorCause.REFUSED)
                )
                return 0.0
            if self._needs_probe(error, permit, call):
                call.probed_error = error
                return 0.0
        if error.cause in _NON_RETRYABLE_CAUSES:
            raise CallFailed(error.cause.value, error.message)
        return await self._handle_transient_error(error, permit, call)

    def _finish_outage_probe(self, queue: ModelQueue, call: PendingCall[Any]) -> bool:
        """If `call` was probing for the end of an outage, end that. Return whether the probe succeeded."""
        if not call.is_testing_outage:
            return False
        has_succeeded = call.probe_succeeded
        call.is_testing_outage = call.probe_succeeded = False
        call.probed_error = None
        if has_succeeded:
            self._next_probe_times.pop(queue.name, None)
        return has_succeeded

    def _is_fatal(self, error: ProviderError) -> bool:
        """Return whether `error` needs a fix by the user, or asks for a longer wait than an outage gets."""
        return error.cause in _FATAL_CAUSES or error.retry_after > max(self.endpoint.outage_seconds, 60)

    def _handle_fatal_error(self, error: ProviderError, permit: Permit, call: PendingCall[Any]) -> None:
        """Stop the model because of `error`, unless the prompt of `call` may have caused it."""
        queue = permit.queue
        # A billed response shows that the server accepted the prompt. A probe's own bill does not.
        is_prompt_accepted = error.maybe_billed and not call.probe_succeeded
        may_be_caused_by_prompt = not (call.probed_error or is_prompt_accepted)
        if may_be_caused_by_prompt and not queue.error:
            _fail_or_probe(error, queue, call)
            return
        if error.cause not in _FATAL_CAUSES:
            self._halt_queue(queue, f"it asks for a wait of {error.retry_after:g} seconds: {error.message}")
        self._stop_model(permit, error)

    async def _handle_transient_error(
        self, error: ProviderError, permit: Permit, call: PendingCall[Any]
    ) -> float:
        """Attribute `error` to the server or to `call`, and return the seconds until the next attempt."""
        queue, group, now = permit.queue, call.request.group, time.monotonic()
        call.record_failure(error, queue.last_success_sent_at, now)
        queue.groups.update_isolation(group, queue.last_success_sent_at, now)
        is_shared = queue.groups.attribute_failure(group, error.cause, permit.serial, now)
        call.is_deferred = not is_shared and call.repeat_count > 1
        if error.cause in _THROTTLING_CAUSES:
            if is_shared:
                _throttle_model(error, permit)
                if _is_account_empty(error, queue):
                    self._handle_fatal_error(replace(error, cause=ErrorCause.NO_CREDIT), permit, call)
                    return 0.0
                # With no other request in flight, nothing can show that the model still works.
                if queue.in_flight == 1 and now - queue.limiter.rejected_since > self.endpoint.outage_seconds:
                    self._halt_queue(queue, error.message)
        elif not await self._detect_outage(error, permit, call, is_shared=is_shared):
            call.record_request_failure(error, permit.route, self.endpoint.retries)
            return max(error.retry_after, _compute_backoff(call.retry_count, _SLOW_BACKOFF))
        return self._handle_server_failure(error, permit, call, is_shared=is_shared)

    def _handle_server_failure(
        self, error: ProviderError, permit: Permit, call: PendingCall[Any], *, is_shared: bool
    ) -> float:
        """Return the seconds to wait after an `error` that uses none of the retries of `call`.

        `is_shared` means that the error is not specific to the failure group of `call`. Raise CallFailed if
        the evidence points to `call` after all: it is too large for any rate limit, or crashes the server.
        """
        queue, now = permit.queue, call.last_failure_time
        has_timed_out = now - call.first_failure_time > REJECTION_TIMEOUT_SECONDS
        is_isolated = queue.groups.get_failures(call.request.group, now).is_isolated
        max_failures = ISOLATION_THRESHOLD - 1 if has_timed_out and is_isolated else _MAX_SUSPICIOUS_FAILURES
        if call.suspicious_failure_count > max_failures:
            raise CallFailed(error.cause.value, error.message)
        call.record_server_failure(error)
        if has_timed_out and self._needs_outage_probe(queue, call, now):
            call.is_testing_outage, call.probed_error = True, error
            return 0.0
        if is_shared or permit.route.is_down:  # The limiter or the circuit breaker sets the real pace.
            return max(error.retry_after, _compute_backoff(call.server_failure_count, _FAST_BACKOFF))
        call.unshared_failure_count += 1
        return max(error.retry_after, _compute_backoff(call.unshared_failure_count, _SLOW_BACKOFF))

    def _needs_outage_probe(self, queue: ModelQueue, call: PendingCall[Any], now: float) -> bool:
        """Return whether `call` should send a trivial prompt, because no other request tests the model."""
        if call.probed_error or queue.in_flight > 1 or now < self._next_probe_times.get(queue.name, 0.0):
            return False
        self._next_probe_times[queue.name] = now + REJECTION_TIMEOUT_SECONDS
        return True

    def _needs_probe(self, error: ProviderError, permit: Permit, call: PendingCall[Any]) -> bool:
        """Count `error`, and return whether `call` should test if a trivial prompt gets it too.

        Repetition alone does not prove that every request fails: the errors may all belong to one problem,
        or to the only requests that a resumed run has left.
        """
        queue = permit.queue
        if call.probe_succeeded:
            call.probe_succeeded = False
            self._successful_probes[error.signature] += 1
            return False
        if queue.persistent or queue.error:
            return False
        # Empty responses may be due to a cold start, so they are retried first. The exception is a server
        # that has never succeeded and reports no usage, where each attempt costs its full reservation.
        should_retry = permit.route.has_succeeded or (error.usage and error.usage.input_tokens)
        if error.cause is ErrorCause.BAD_REPLY and should_retry and call.retry_count < self.endpoint.retries:
            return False
        # A successful probe costs money and time, so each one makes the interval four times as long.
        interval = _PROBE_AFTER_ERRORS * 4 ** self._successful_probes[error.signature]
        multiple, remainder = divmod(self._count_repeated_error(error, queue), interval)
        is_power_of_two = multiple.bit_count() == 1
        return is_power_of_two and not remainder

    def _count_repeated_error(self, error: ProviderError, queue: ModelQueue) -> int:
        """Count `error`, and return how often in a row `queue` has had it with no success in between."""
        repeated = self._repeated_errors.get(queue.name)
        if not repeated or (repeated.success_count, repeated.signature) != (
            queue.success_count,
            error.signature,
        ):
            repeated = self._repeated_errors[queue.name] = _RepeatedError(
                queue.success_count, error.signature
            )
        repeated.count += 1
        return repeated.count

    async def _detect_outage(
        self, error: ProviderError, permit: Permit, call: PendingCall[Any], *, is_shared: bool
    ) -> bool:
        """Return whether `error` is due to the server rather than to `call`. Mark a failing route down.

        `is_shared` means that the error is not specific to the failure group of `call`. If the recent
        failures are inconclusive, a health check decides.
        """
        queue, route = permit.queue, permit.route
        if is_shared:
            route.failure_streak.add_failure(permit.route_serial, time.monotonic())
            if _is_route_failing(error, permit, call):
                route.mark_down(error.message)
                return True
        # A gateway error is attributed to the server until there is evidence against this request.
        if error.cause is ErrorCause.UNAVAILABLE and not call.suspicious_failure_count:
            return True
        outage = error if error.cause is ErrorCause.UNREACHABLE else await route.check_health()
        if outage and not queue.error:
            route.mark_down(error.message)
            await self._require_reachable_replica(queue, error)
        return bool(outage)

    async def _require_reachable_replica(self, queue: ModelQueue, error: ProviderError) -> None:
        """Close `queue` if no replica has ever responded, which is a mistake in the job, not an outage."""

        def is_undecided() -> bool:
            return not queue.error and not any(route.replica.has_responded for route in queue.routes)

        for route in queue.routes:
            if is_undecided():
                await route.check_health()
        if not is_undecided():
            return
        urls = ", ".join(route.replica.url for route in queue.routes)
        unreachable = ProviderError(ErrorCause.UNREACHABLE, error.message)
        queue.close(build_fatal_error(self.endpoint_name, self.endpoint, urls, queue.name, unreachable))

    def check_outage(self, queue: ModelQueue) -> None:
        """Close `queue` if all its routes have been down for longer than `outage_seconds`."""
        timeout = self.endpoint.outage_seconds
        if all(route.is_down and route.outage_seconds > timeout for route in queue.routes):
            self._halt_queue(queue, queue.routes[0].outage_reason)

    def _stop_model(self, permit: Permit, error: ProviderError) -> None:
        """Close the model's queue because of `error`. For a persistent queue, raise CallFailed instead."""
        queue = permit.queue
        if not queue.error:
            if queue.persistent:
                raise CallFailed(error.cause.value, error.message)
            url = permit.route.replica.url
            queue.close(build_fatal_error(self.endpoint_name, self.endpoint, url, queue.name, error))

    def _halt_queue(self, queue: ModelQueue, reason: str) -> None:
        """Close `queue` with the error for an outage that lasts longer than `outage_seconds`."""
        queue.close(build_outage_error(self.endpoint_name, self.endpoint, queue.name, reason))


def _fail_or_probe(error: ProviderError, queue: ModelQueue, call: PendingCall[Any]) -> None:
    """Raise CallFailed if the prompt of `call` is known to cause `error`, or else make `call` a probe."""
    prompt_errors = queue.groups.get_failures(call.request.group, time.monotonic()).prompt_error_signatures
    if call.probe_succeeded:
        prompt_errors.add(error.signature)
    if queue.persistent:  # Its model is never stopped, so a probe would decide nothing.
        raise CallFailed(error.cause.value, error.message)
    if error.signature in prompt_errors:
        raise CallFailed(ErrorCause.REFUSED.value, error.message)
    call.probed_error = error


def _throttle_model(error: ProviderError, permit: Permit) -> None:
    """Report to the model's limiter that the attempt of `permit` was rejected with `error`."""
    queue, now = permit.queue, time.monotonic()
    if error.cause is ErrorCause.CROWDED:
        queue.limiter.record_overload(permit.serial, queue.in_flight, now)
    else:
        queue.limiter.record_rejection(
            permit.serial, permit.granted_at, permit.concurrent_count, now, error.retry_after
        )


def _is_account_empty(error: ProviderError, queue: ModelQueue) -> bool:
    """Return whether `error` is a quota error that has lasted too long to be a rate limit."""
    if error.cause is not ErrorCause.OVER_QUOTA or error.retry_after:
        return False
    # With no success so far and no other request in flight, this run cannot have exhausted a rate limit.
    has_traffic = queue.success_count or queue.in_flight > 1
    timeout = _QUOTA_TIMEOUT_SECONDS if has_traffic else _INITIAL_QUOTA_TIMEOUT_SECONDS
    return time.monotonic() - queue.limiter.rejected_since > timeout


def _is_route_failing(error: ProviderError, permit: Permit, call: PendingCall[Any]) -> bool:
    """Return whether the consecutive failures that end in `error` show that `permit.route` is down."""
    route, streak_length = permit.route, permit.route.failure_streak.length
    if error.cause is ErrorCause.UNREACHABLE:  # The caller also checks for a wrong URL.
        return False
    if (
        error.cause is ErrorCause.SERVER_ERROR
        and route.has_succeeded
        and streak_length >= _SERVER_ERROR_STREAK
    ):
        return True
    is_call_suspect = call.retry_count or call.has_later_success
    has_streak = route.is_down or (streak_length >= _OUTAGE_STREAK and not is_call_suspect)
    # Giving up on the last route takes an error that says that the server is unavailable.
    return has_streak and (error.cause is ErrorCause.UNAVAILABLE or _has_fallback(permit))


def _refine_cause(error: ProviderError, permit: Permit) -> ErrorCause:
    """Return the cause of `error`, corrected by what is known about the route and its load."""
    # The URL worked earlier, so this is a proxy in front of a restarting server.
    if permit.route.has_succeeded and error.cause is ErrorCause.WRONG_URL:
        return ErrorCause.UNAVAILABLE
    if permit.route.has_succeeded and error.cause is ErrorCause.UNKNOWN_MODEL and _has_fallback(permit):
        return ErrorCause.UNAVAILABLE
    ran_alone = not permit.concurrent_count and permit.queue.in_flight <= 1
    if error.cause is ErrorCause.CROWDED and ran_alone and not error.retry_after:
        return ErrorCause.SERVER_ERROR  # Lower concurrency cannot help.
    return error.cause


def _has_fallback(permit: Permit) -> bool:
    """Return whether the model has a route other than `permit.route` that is up."""
    return any(route is not permit.route and not route.is_down for route in permit.queue.routes)


def _compute_backoff(failure_count: int, backoff: _Backoff) -> float:
    """Return a delay in seconds that doubles with each failure, up to a maximum, with random jitter."""
    seconds = backoff.initial_seconds * 2.0 ** min(failure_count - 1, 20)
    return min(seconds, backoff.max_seconds) * random.uniform(0.5, 1)
