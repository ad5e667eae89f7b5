"""Keeps one problem whose requests always time out from using the budget of the other problems.

An attempt that may have been billed and reported no cost is written off: its whole reservation counts as
spent. This is a circuit breaker on those write-offs, for each failure group.
"""

import asyncio
import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from tts_async.models.client.budget import Reservation
from tts_async.models.types import CallFailed
from tts_async.utils.text import format_usd

# Once a group has lost this fraction of the budget, it sends one attempt at a time, which is a trial.
MAX_WRITE_OFF_FRACTION = 0.02
_MAX_FAILED_TRIALS = 2


@dataclass
class _GroupWriteOffs:
    """The write-offs of one group since its latest response."""

    usd: float = 0.0
    failed_trial_count: int = 0
    trial: Reservation | None = None  # The reservation of the trial in flight.
    trial_ended: asyncio.Event = field(default_factory=asyncio.Event)


class WriteOffLimiter:
    """The limit on each group's consecutive write-offs. If `budget_usd` is None, there is no limit."""

    def __init__(self, budget_usd: float | None) -> None:
        self._limit_usd = math.inf if budget_usd is None else MAX_WRITE_OFF_FRACTION * budget_usd
        self._groups: dict[Hashable, _GroupWriteOffs] = {}

    async def wait_for_trial(self, group: Hashable) -> None:
        """Wait until `group` has no trial in flight. Raise CallFailed if it must send no more attempts."""
        while (state := self._groups.get(group)) and state.trial:
            await state.trial_ended.wait()
        if state and state.failed_trial_count >= _MAX_FAILED_TRIALS:
            raise CallFailed(
                "write_off_limit",
                f"The call was not sent, because this problem's requests keep ending without a response, and "
                f"{format_usd(state.usd)} of the budget has been written off for them. If they are timing "
                "out, lower max_tokens or set stream = true on the endpoint.",
            )

    def try_start_attempt(self, group: Hashable, reservation: Reservation) -> bool:
        """Return whether `group` may send the attempt of `reservation` now, as a trial if necessary."""
        state = self._groups.get(group)
        if not state or state.usd <= self._limit_usd:
            return True
        if state.trial or state.failed_trial_count >= _MAX_FAILED_TRIALS:
            return False
        state.trial = reservation
        state.trial_ended.clear()
        return True

    def record_failure(self, group: Hashable, reservation: Reservation, *, is_written_off: bool) -> None:
        """Record that the attempt of `reservation` ended without a response."""
        if is_written_off:
            self._groups.setdefault(group, _GroupWriteOffs()).usd += reservation.usd
        if (state := self._groups.get(group)) and state.trial == reservation:
            state.trial = None
            state.failed_trial_count += is_written_off
            state.trial_ended.set()

    def record_response(self, group: Hashable) -> None:
        if state := self._groups.pop(group, None):
            state.trial_ended.set()
