"""The simulator's request queue, rate limit, fault injection and statistics."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass

from aiolimiter import AsyncLimiter

from tts_async.config.simulator import FaultType, SimulatorSettings
from tts_async.utils.hashing import draw_stable_uniform, stable_hash

_UNLIMITED_CAPACITY = 2**62


@dataclass(slots=True)
class ServerStats:
    """The response of `/stats`. Only chat and embedding requests are counted."""

    received: int = 0
    rejected: int = 0  # By the rate limit.
    faults: int = 0
    answered: int = 0
    repeats: int = 0  # Responses for a model, prompt and seed that were already answered.
    chunks: int = 0
    usd: float = 0.0
    running: int = 0
    waiting: int = 0
    peak_concurrency: int = 0  # The highest sum of `running` and `waiting`.
    busy_seconds: float = 0.0  # The sum of the simulated latencies.
    first_request_at: float | None = None  # Unix time.
    last_answer_at: float | None = None


class Traffic:
    """The admission control, which decides whether each request is rejected, fails, waits or runs."""

    def __init__(self, settings: SimulatorSettings) -> None:
        self.stats = ServerStats()
        self._settings = settings
        # Each running request holds one slot.
        self._slots = asyncio.Semaphore(settings.capacity or _UNLIMITED_CAPACITY)
        self._attempt_counts: Counter[int] = Counter()  # By request key.
        self._answered_keys: set[int] = set()
        self._next_write: asyncio.Event | None = None  # Is set when streams may write their next chunks.
        rate = settings.requests_per_second
        # The burst size is one second of requests, and at least one request.
        self._limiter = AsyncLimiter(max(rate, 1), max(rate, 1) / rate) if rate else None

    def record_arrival(self) -> None:
        self.stats.received += 1
        self.stats.first_request_at = self.stats.first_request_at or time.time()

    async def acquire_rate_limit(self) -> bool:
        """Count one request against the rate limit, and return whether it is allowed."""
        if self._limiter:
            if not self._limiter.has_capacity():
                self.stats.rejected += 1
                return False
            await self._limiter.acquire()
        return True

    def draw_fault(self, key: int) -> FaultType | None:
        """Return the fault to inject into this attempt of the request `key`, or None.

        The draw depends on the attempt number, but not on the order in which requests arrive.
        """
        settings = self._settings
        if not settings.fault_rate:
            return None
        self._attempt_counts[key] += 1
        attempt = (settings.fault_seed, key, self._attempt_counts[key])
        if draw_stable_uniform("fault", *attempt) >= settings.fault_rate:
            return None
        self.stats.faults += 1
        return settings.faults[stable_hash("kind", *attempt) % len(settings.faults)]

    async def occupy_slot(self, seconds: float) -> None:
        """Wait for a free slot in arrival order, and hold it for `seconds`."""
        stats = self.stats
        stats.waiting += 1
        stats.peak_concurrency = max(stats.peak_concurrency, stats.running + stats.waiting)
        try:
            await self._slots.acquire()
        finally:
            stats.waiting -= 1
        stats.running += 1
        try:
            if seconds:
                await asyncio.sleep(seconds)
            stats.busy_seconds += seconds
        finally:
            stats.running -= 1
            self._slots.release()

    async def wait_for_tick(self) -> None:
        """Wait for the next tick of a clock that ticks `writes_per_second` times a second, if that is set.

        All streams write on the same ticks, as they do when a GPU decodes them in one batch.
        """
        if rate := self._settings.writes_per_second:
            if self._next_write is None or self._next_write.is_set():
                self._next_write, loop = asyncio.Event(), asyncio.get_running_loop()
                # The next multiple of 1 / `rate`. The extra 0.1 avoids repeating a tick that fired early.
                loop.call_at(math.floor(loop.time() * rate + 1.1) / rate, self._next_write.set)
            await self._next_write.wait()

    def record_answer(self, key: int, usd: float) -> None:
        self.stats.answered += 1
        self.stats.repeats += key in self._answered_keys
        self.stats.usd += usd
        self.stats.last_answer_at = time.time()
        self._answered_keys.add(key)
