"""A request for a model's response, and the call that executes it."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from tts_async.config.endpoint import Model
from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.models.client.budget import Budget, Reservation, compute_cost
from tts_async.models.client.cost_control import CostController
from tts_async.models.client.cost_reconciliation import CostReconciler
from tts_async.models.client.write_off_limiter import WriteOffLimiter
from tts_async.models.types import FailedAttempt, Usage
from tts_async.store import message_packing
from tts_async.store.message_packing import Quote

_BYTES_BETWEEN_MESSAGES = 8  # For the role markers of a chat template.


@dataclass(slots=True, kw_only=True)
class Request:
    """A stage's request to a model. `key` identifies it in the store and determines its seed."""

    key: int
    stage: str
    role: str  # The name of the prompt file.
    model: str  # A name under [models].
    # Called only when a connection is free, so that waiting requests hold no prompts in memory.
    messages: Callable[[], Sequence[Message]]
    quotes: Sequence[Quote] = ()  # Stored texts that the messages may contain.
    settings: Mapping[str, object] = field(default_factory=dict)  # Overrides of the model's settings.
    tools: Sequence[Mapping[str, Any]] = ()  # OpenAI definitions of the tools that the model may call.
    is_model_explicit: bool = False  # The method chose `model`; it was not drawn from a mix.
    # The columns that locate the call in the run, such as `benchmark` and `problem`.
    position: Mapping[str, object] = field(default_factory=dict)
    priority: int = 0  # Lower values are sent first.
    affinity: int | None = None  # Requests with the same value prefer the same replica.

    def to_columns(self) -> dict[str, object]:
        """Return the columns that identify this request in the `calls` and `failures` tables."""
        return {"key": self.key, **self.position, "stage": self.stage, "role": self.role, "drawn": self.model}


def get_failure_group(position: Mapping[str, object]) -> Hashable:
    """Return the problem at `position`, whose requests are likely to fail together, or None without one."""
    return (position.get("benchmark"), position["problem"]) if "problem" in position else None


def apply_model_prompts(model: Model, messages: Sequence[Message]) -> Sequence[Message]:
    """Return `messages` with the `system` message and `prompt_suffix` of `model` added."""
    if model.prompt_suffix:
        messages = list(messages)
        index = len(messages) - 1
        while index and messages[index].role != "user":  # Tool calls and their results follow the prompt.
            index -= 1
        messages[index] = Message(messages[index].role, messages[index].content + model.prompt_suffix)
    if model.system:  # Many chat templates accept only one system message.
        system_texts = [model.system, *(message.content for message in messages if message.role == "system")]
        other_messages = (message for message in messages if message.role != "system")
        messages = [Message("system", "\n\n".join(system_texts)), *other_messages]
    return messages


@dataclass(slots=True)
class CallContext:
    """The state that all calls of one client share."""

    budget: Budget
    costs: CostController
    reconciler: CostReconciler
    write_offs: WriteOffLimiter
    is_child: bool = False  # True for the client of one request to `serve`.
    stores_messages: bool = True  # False if calls are not stored, which avoids packing their messages.


class Call:
    """A request in progress in a pool, with the reservation for its current attempt."""

    _response_id: str | None = None  # The provider's id for the current attempt.

    def __init__(self, request: Request, model: Model, context: CallContext, *, is_chat: bool) -> None:
        model = model.model_copy(update=request.settings) if request.settings else model
        self.request, self.model, self.is_chat = request, model, is_chat
        self.priority = request.priority
        self.tools = request.tools
        # Calls with equal `affinity` prefer the same replica.
        self.affinity = request.key if request.affinity is None else request.affinity
        # The failure group. A request that belongs to no problem is a group of its own.
        self.group = get_failure_group(request.position) or request.key
        self.seed = request.key % 2**31  # The sampling seed, as a signed 32-bit integer.
        self.reservation: Reservation | None = None
        self.sent_at = 0.0  # The Unix time at which the current attempt started.
        self._context = context
        # `render_messages` sets these three.
        self.packed_messages = ""  # The messages in the form that the store keeps.
        self.prompt_checksum = 0
        self.prompt_bytes = 0

    def render_messages(self) -> Sequence[Message]:
        """Return the messages to send, and remember their packed form, checksum and size."""
        messages = apply_model_prompts(self.model, self.request.messages())
        if self._context.stores_messages:
            self.packed_messages = message_packing.pack_messages(messages, self.request.quotes)
        # Only a stored call needs the checksum, and only a priced one needs the size.
        if self.packed_messages or self.model.usd_per_million:
            self.prompt_checksum, byte_count = message_packing.measure_messages(messages)
            self.prompt_bytes = byte_count + _BYTES_BETWEEN_MESSAGES * (len(messages) - 1)
            if self.tools:  # The server adds their definitions to the prompt.
                self.prompt_bytes += len(orjson.dumps(self.tools))
        return messages

    async def start_attempt(self) -> None:
        """Wait until the attempt's worst-case cost is reserved, and mark the call in flight."""
        if self.model.usd_per_million is not None:
            self.reservation = await self._reserve_worst_case()
        elif self._context.budget.limit_usd is not None:
            raise InputError(f"A budget needs the price of {self.request.model}. Add usd_per_million.")
        self.sent_at = time.time()
        self._context.costs.in_flight[self] = None

    async def _reserve_worst_case(self) -> Reservation | None:
        """Return a reservation of the most that the next attempt can cost, or None if it is free."""
        budget, write_offs = self._context.budget, self._context.write_offs
        if not self.prompt_bytes:  # A pool receives an embedder's texts without rendering them.
            self.render_messages()
        while usd := self._compute_worst_case():
            await write_offs.wait_for_trial(self.group)
            reservation = await budget.reserve(usd)
            # During the wait, an overrun may have raised the amount, or the group's attempts have failed.
            is_sufficient = usd >= self._compute_worst_case()
            if is_sufficient and write_offs.try_start_attempt(self.group, reservation):
                return reservation
            budget.release(reservation)
        return None

    def record_response_id(self, response_id: str) -> None:
        """Record the provider's `response_id`, with which an interrupted attempt's cost is looked up."""
        if self.reservation:
            self._response_id = response_id
            self._context.reconciler.record_response_id(self.reservation, self.request.model, response_id)
            if not self._context.is_child:  # A server does not look up costs after a restart.
                self._context.budget.mark_recoverable(self.reservation)

    def settle_attempt(self, usage: Usage) -> float | None:
        """Charge the budget for the `usage` of the current attempt. Return its cost, or None if unknown."""
        costs = self._context.costs
        costs.in_flight.pop(self, None)
        self._context.write_offs.record_response(self.group)
        cost = compute_cost(self.model, usage, is_chat=self.is_chat)
        if self.reservation and cost:
            costs.check_overrun(self, usage, reserved_usd=self.reservation.usd, cost=cost)
        self._context.budget.settle(self.reservation, cost)
        return cost

    def finish_attempt(self, outcome: FailedAttempt) -> None:
        """Close the reservation of an attempt that returned no result."""
        budget, reconciler = self._context.budget, self._context.reconciler
        self._context.costs.in_flight.pop(self, None)
        if not (reservation := self.reservation):
            return
        usage = outcome.usage
        cost = compute_cost(self.model, usage, is_chat=self.is_chat) if usage else None
        is_written_off = False
        if not outcome.maybe_billed:
            budget.release(reservation)
        elif usage and cost is not None:  # The response is unusable, but it shows what was billed.
            self.settle_attempt(usage)
            reconciler.record_cost(reservation, self.request.model, cost)
        elif self._response_id:  # The provider can be asked what it billed.
            budget.transfer_to_parent(reservation)
            reconciler.start_lookup(reservation, self.request.model, self._response_id)
        else:
            budget.settle(reservation, cost=None)
            is_written_off = True
        self._context.write_offs.record_failure(self.group, reservation, is_written_off=is_written_off)
        self.reservation = self._response_id = None

    def _compute_worst_case(self) -> float:
        return self._context.costs.compute_worst_case(
            self.request.model, self.prompt_bytes, self.model, is_chat=self.is_chat
        )
