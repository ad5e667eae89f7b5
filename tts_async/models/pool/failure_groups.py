"""Decides whether a failure is evidence about a model, or only about the requests of one group.

A group is the requests that are likely to fail together: those of one problem, or of one request to `serve`.
The rules use the outcomes of other groups, and never an error's message.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tts_async.models.errors import ErrorCause

# A group is isolated once it has failed this many times, each time after a later request succeeded.
ISOLATION_THRESHOLD = 3
_SHARED_FAILURE_WINDOW = 256  # Two groups share a failure only within this many attempts.
_MAX_TRACKED_GROUPS = 4096


@dataclass(slots=True)
class GroupFailures:
    """The failures of one group since its latest success."""

    last_counted_at: float  # The time of the first failure, or of the latest one that was counted below.
    isolated_failure_count: int = 0  # The failures that followed a later request's success.
    cause: ErrorCause | None = None  # Of the latest failure.
    serial: int = 0  # Of the latest failed attempt.
    # The signatures of the errors that this group gets and a trivial prompt does not.
    prompt_error_signatures: set[str] = field(default_factory=set)

    @property
    def is_isolated(self) -> bool:
        return self.isolated_failure_count >= ISOLATION_THRESHOLD


class FailureGroups:
    """The groups that have requests for one model, and those among them that are failing.

    `reset_limits` is called when the failures that have slowed the model may be those of only one group.
    """

    def __init__(self, reset_limits: Callable[[], None]) -> None:
        self._reset_limits = reset_limits
        self._request_counts: Counter[Hashable] = Counter()
        self._failures: dict[Hashable, GroupFailures] = {}  # The latest to fail is last.
        # The group that has slowed the model because no other group had a request, if there is one.
        self._sole_group: Hashable = None
        # Whether any failed request has succeeded later, which shows that some failures were the server's.
        self._has_recovered = False

    def add_request(self, group: Hashable) -> None:
        """Count a request of `group`, which is not held back by limits that one other group caused."""
        self._request_counts[group] += 1
        if self._sole_group is not None and self._sole_group != group:
            self._sole_group = None
            self._reset_limits()

    def remove_request(self, group: Hashable) -> None:
        self._request_counts[group] -= 1
        if not self._request_counts[group]:
            del self._request_counts[group]

    def get_failures(self, group: Hashable, now: float) -> GroupFailures:
        """Return the record of `group`, which is failing at `now`."""
        previous = self._failures.pop(group, None)
        failures = self._failures[group] = previous or GroupFailures(now)
        if len(self._failures) > _MAX_TRACKED_GROUPS:
            del self._failures[next(iter(self._failures))]
        return failures

    def record_success(self, group: Hashable, *, is_retry: bool) -> None:
        self._failures.pop(group, None)
        if is_retry:
            self._has_recovered = True
            self._sole_group = None

    def update_isolation(self, group: Hashable, last_success_sent_at: float, now: float) -> None:
        """Count a failure of `group` towards its isolation, if the model has served a newer request.

        `last_success_sent_at` is the latest send time of the model's successes.
        """
        failures = self.get_failures(group, now)
        if last_success_sent_at > failures.last_counted_at:
            failures.last_counted_at = now
            failures.isolated_failure_count += 1
            if failures.isolated_failure_count == ISOLATION_THRESHOLD and not self._has_recovered:
                self._reset_limits()

    def attribute_failure(self, group: Hashable, cause: ErrorCause, serial: int, now: float) -> bool:
        """Record that attempt `serial` of `group` failed, and return whether that may slow the model.

        It may if another group has just failed with the same `cause`, or if no other group has a request. So
        may a group's first rate limit error, because a limiter needs single rejections to track a limit.
        """
        failures = self.get_failures(group, now)
        is_first = failures.cause is None
        failures.cause, failures.serial = cause, serial
        if failures.is_isolated:
            return False
        if self._is_shared(failures):
            self._sole_group = None
            return True
        if len(self._request_counts) == 1:
            self._sole_group = group
            return True
        return is_first and cause is ErrorCause.RATE_LIMITED

    def find_isolated_groups(self) -> Iterator[Hashable]:
        """Yield the groups with requests whose failures no other group shares."""
        for group, failures in self._failures.items():
            has_requests = group in self._request_counts
            if has_requests and (failures.is_isolated or not self._is_shared(failures)):
                yield group

    def _is_shared(self, failures: GroupFailures) -> bool:
        """Return whether another group, which is not isolated, recently had the cause of `failures`."""
        for other in reversed(self._failures.values()):
            if other is failures or other.is_isolated or other.cause is None:
                continue
            if other.serial < failures.serial - _SHARED_FAILURE_WINDOW:
                return False
            if other.cause is failures.cause:
                return True
        return False
