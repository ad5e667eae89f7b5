"""The spending limit. Two rules decide when a priced call may be sent.

1. The call's worst-case cost is journalled as a reservation, which must fit in the limit together with the
   spend and all other reservations. A reservation is reduced only to a cost that the provider reported. So
   the bill never exceeds the limit, whenever the process is killed.
2. The reservations that a kill would write off total at most `AT_RISK_FRACTION` of the unspent budget, or
   are a single reservation. So the rest stays usable after a kill.

To write off a reservation is to count all of it as spent, because the call's cost never became known. A
reservation is recoverable if the next run can look up that cost, so a kill does not write it off.

In `serve`, each client request has a child budget, whose parent is the server's budget.
"""

import asyncio
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from tts_async.config.endpoint import Model
from tts_async.errors import TtsError
from tts_async.models.types import RequestAborted, Usage

# An upper bound on the tokens that a server's chat template adds to a prompt.
TEMPLATE_TOKENS = 512
AT_RISK_FRACTION = 1 / 4

# Receives the name of a table in `store.schemas` and a row. Raises TtsError if it cannot store the row.
type RowSink = Callable[[str, Mapping[str, object]], None]


def discard_row(table: str, row: Mapping[str, object]) -> None:
    """Do nothing. This is the `RowSink` for callers that keep no records."""


def compute_max_cost(model: Model, prompt_bytes: int, output_tokens: int) -> float:
    """Return the cost in USD of `prompt_bytes` and `output_tokens` at the price of `model`, or 0 without one.

    `prompt_bytes` bounds the input tokens, because no tokenizer produces more tokens than bytes.
    """
    price = model.usd_per_million
    if not price:
        return 0.0
    return model.price_margin * price.compute_cost(prompt_bytes + TEMPLATE_TOKENS, output_tokens)


def compute_cost(model: Model, usage: Usage, *, is_chat: bool) -> float | None:
    """Return the billed cost in `usage`, or else the cost of its tokens at the price of `model`.

    Return None if the price or a required token count is missing.
    """
    price = model.usd_per_million
    input_tokens = usage.input_tokens
    output_tokens = usage.output_tokens
    if usage.billed_usd is not None:
        return usage.billed_usd
    if not price or input_tokens is None or (is_chat and output_tokens is None):
        return None
    return price.compute_cost(input_tokens, output_tokens or 0)


class Reservation(NamedTuple):
    key: int
    usd: float


@dataclass(eq=False)
class BudgetHold:
    """Funds withheld from current calls for later ones. The holder may change `usd`."""

    usd: float


class Budget:
    """The amounts spent, reserved and withheld, and the queue of calls that wait for a reservation.

    Reservations are journalled to `sink`. Every reservation and cost also counts against `parent`.
    `on_change` is called after the amounts change; if it raises TtsError for a new reservation, that
    reservation is cancelled.
    """

    def __init__(
        self,
        limit_usd: float | None,
        sink: RowSink = discard_row,
        spent_usd: float = 0.0,
        unconfirmed_usd: float = 0.0,
        *,
        parent: Budget | None = None,
        on_change: Callable[[Budget], None] | None = None,
    ) -> None:
        if limit_usd is None and parent and parent.limit_usd is not None:
            limit_usd = math.inf  # Any limit makes calls require a price, which the parent needs.
        self.limit_usd: float | None = limit_usd
        self.spent_usd = spent_usd
        # The reservations of calls whose cost never became known. They count as spent.
        self.unconfirmed_usd = unconfirmed_usd
        self.reserved_usd = 0.0
        self.waiting_count = 0  # Calls whose reservation does not fit yet.
        self.refusal_count = 0
        self.parent_refused = False  # Whether `parent` has refused a reservation that fitted in this budget.
        self.last_reservation_usd = 0.0  # The latest amount requested, even if it was refused.
        self._sink, self._parent, self._on_change = sink, parent, on_change
        self._holds: list[BudgetHold] = []
        self._reservation_count = 0
        self._recoverable_keys: set[int] = set()  # The open reservations passed to `mark_recoverable`.
        self._recoverable_usd = 0.0
        self._queue_lock = asyncio.Lock()
        self._funds_released = asyncio.Event()
        self._stopped = False
        self._key_generator = random.Random()  # A user's code may seed the global generator.

    @property
    def remaining_usd(self) -> float:
        """The amount that would be available if every open reservation were released."""
        if self.limit_usd is None:
            return math.inf
        return self.limit_usd - self.spent_usd - self.unconfirmed_usd

    @property
    def root_limit_usd(self) -> float | None:
        """The limit of the whole run or server."""
        return self._parent.root_limit_usd if self._parent else self.limit_usd

    @contextmanager
    def hold_funds(self, usd: float = 0.0) -> Iterator[BudgetHold]:
        """Withhold `usd` from all reservations within this context."""
        self._holds.append(hold := BudgetHold(usd))
        try:
            yield hold
        finally:
            self._holds.remove(hold)
            self._funds_released.set()

    async def reserve(self, usd: float) -> Reservation:
        """Wait until `usd` fits in the budget, and reserve it. Raise RequestAborted if it never will."""
        self.last_reservation_usd = usd
        if self._queue_lock.locked() or not self._can_reserve(usd):
            await self._wait_for_funds(usd)
        reservation = Reservation(self._key_generator.getrandbits(63), usd)
        self._sink("reservations", {"key": reservation.key, "usd": usd})
        self.reserved_usd += usd
        self._reservation_count += 1
        if self._on_change:
            try:
                self._on_change(self)
            except TtsError:
                self.release(reservation)
                raise
        return await self._reserve_in_parent(self._parent, reservation) if self._parent else reservation

    async def _reserve_in_parent(self, parent: Budget, reservation: Reservation) -> Reservation:
        """Return an equal reservation in `parent`, which replaces `reservation`."""
        try:
            # Otherwise this call would block the parent's queue until every open call has ended.
            if reservation.usd > parent.remaining_usd:
                raise RequestAborted
            return await parent.reserve(reservation.usd)
        except BaseException as error:
            self._close_reservation(reservation, 0.0)
            if isinstance(error, RequestAborted):
                self.parent_refused = True
                self.record_refusal()
            raise

    async def _wait_for_funds(self, usd: float) -> None:
        """Wait, in arrival order, until `usd` can be reserved.

        Raise RequestAborted if the budget is stopped, or if `usd` does not fit once no reservation is open.
        """
        self.waiting_count += 1
        try:
            async with self._queue_lock:
                while not self._can_reserve(usd) and self._reservation_count and not self._stopped:
                    self._funds_released.clear()
                    await self._funds_released.wait()
        finally:
            self.waiting_count -= 1
        if self._stopped:
            raise RequestAborted
        if not self._can_reserve(usd):
            self.record_refusal()
            raise RequestAborted

    def mark_recoverable(self, reservation: Reservation) -> None:
        """Record that a kill would not lose `reservation`, because the next run can look up its cost."""
        if reservation.key not in self._recoverable_keys:
            self._recoverable_keys.add(reservation.key)
            self._recoverable_usd += reservation.usd
            self._funds_released.set()

    def transfer_to_parent(self, reservation: Reservation) -> None:
        """Count `reservation` as unconfirmed in a child budget, and leave it open in the parent."""
        if self._parent:
            self._close_reservation(reservation, None)

    def correct_write_off(self, written_off_usd: float, cost: float) -> None:
        """Replace `written_off_usd` of unconfirmed spend with the actual `cost`."""
        self.unconfirmed_usd = max(0.0, round(self.unconfirmed_usd - written_off_usd, 12))
        self.spent_usd += cost
        self._funds_released.set()
        self._report_change()

    def record_refusal(self) -> None:
        """Record that some work was skipped because the budget does not cover it."""
        self.refusal_count += 1

    def settle(self, reservation: Reservation | None, cost: float | None) -> None:
        """Close `reservation` at `cost`. If `cost` is None, the whole reservation becomes unconfirmed."""
        self._close_reservation(reservation, cost)
        if self._parent:
            self._parent.settle(reservation, cost)

    def release(self, reservation: Reservation) -> None:
        """Cancel the `reservation` of an attempt that cost nothing."""
        self._close_reservation(reservation, 0.0)
        self._sink("reservations", {"key": reservation.key, "usd": -reservation.usd})
        if self._parent:
            self._parent.release(reservation)

    def stop(self) -> None:
        """Abort the calls that are waiting for funds."""
        self._stopped = True
        self._funds_released.set()

    def _close_reservation(self, reservation: Reservation | None, cost: float | None) -> None:
        """Add `cost` to the spend and close `reservation`, in this budget but not in its parent.

        If `cost` is None, the whole reservation is written off. Calls that wait for funds are then woken.
        """
        self.spent_usd += cost or 0.0
        if reservation:
            self._reservation_count -= 1
            # Resetting to exactly 0 discards the accumulated rounding error.
            self.reserved_usd = self.reserved_usd - reservation.usd if self._reservation_count else 0.0
            if cost is None:
                self.unconfirmed_usd += reservation.usd
            if reservation.key in self._recoverable_keys:
                self._recoverable_keys.remove(reservation.key)
                self._recoverable_usd -= reservation.usd
            self._funds_released.set()
        if reservation or cost:
            self._report_change()

    def _report_change(self) -> None:
        if self._on_change:
            with suppress(TtsError):  # The next reservation raises the error, before any call is sent.
                self._on_change(self)

    def _can_reserve(self, usd: float) -> bool:
        """Return whether `usd` fits in the budget, without a kill being able to write off too much of it."""
        remaining_usd = self.remaining_usd
        if usd > remaining_usd - self.reserved_usd - sum(hold.usd for hold in self._holds):
            return False
        if self._parent:  # A child budget ends with its process, so a kill has nothing to write off.
            return True
        is_only_one_at_risk = self._reservation_count == len(self._recoverable_keys)
        at_risk_usd = self.reserved_usd - self._recoverable_usd + usd
        max_at_risk_usd = AT_RISK_FRACTION * (remaining_usd - self._recoverable_usd)
        return is_only_one_at_risk or at_risk_usd <= max_at_risk_usd
