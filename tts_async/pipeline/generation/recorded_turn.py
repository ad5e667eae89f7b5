"""The stored calls and steps of an unfinished answer. A resume reuses each of them at most once."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tts_async.methods.method import Reply

# Replaying stored rows does no I/O, so the replay has ended once `claim_key` has claimed nothing for
# `_IDLE_POLLS` consecutive polls.
_IDLE_POLLS, _POLL_SECONDS = 25, 0.002


class RecordedCall(NamedTuple):
    reply: Reply
    prompt_checksum: int | None
    settings: Mapping[str, object]
    call_index: int  # The `call` column.


@dataclass
class RecordedTurn:
    """The stored `calls` and `turn.once` results (`steps`) of one unfinished answer, by key.

    The calls are in the order of their `call` column. A resume claims a row in order to reuse it, so that no
    two requests get the same row.
    """

    calls: dict[int, RecordedCall] = field(default_factory=dict)
    steps: dict[int, str] = field(default_factory=dict)
    claimed_keys: set[int] = field(default_factory=set)
    _exact_claim_count: int = 0

    def claim_key(self, key: int) -> bool:
        """Claim the row stored under the caller's `key`. Return False if it is already claimed."""
        if key in self.claimed_keys:
            return False
        self.claimed_keys.add(key)
        self._exact_claim_count += 1
        return True

    async def claim_orphan(self, keys: Sequence[int]) -> int | None:
        """Claim the first of `keys` that no other branch claims with `claim_key` during the replay.

        Such rows come from an earlier key scheme, corrected code, or a method that reacts to arrival order.
        """
        idle_polls = 0
        while (key := next((key for key in keys if key not in self.claimed_keys), None)) is not None:
            if idle_polls == _IDLE_POLLS:
                self.claimed_keys.add(key)
                break
            claim_count = self._exact_claim_count
            await asyncio.sleep(_POLL_SECONDS)
            idle_polls = idle_polls + 1 if claim_count == self._exact_claim_count else 0
        return key
