"""Decides which tokens the next forward pass computes, so that each distinct prefix is computed once.

Chains that are stuck repeat their prompts and much of their replies, and so do samples of one problem.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

_NO_PARENT = -1


@dataclass(frozen=True)
class Segment:
    """The tokens at the end of one sequence that a forward pass computes."""

    new_tokens: Sequence[int]
    slots: list[int]
    """The cache slot of every token from the start of the sequence to the last of `new_tokens`."""


@dataclass
class Batch:
    """The work of one forward pass."""

    segments: list[Segment] = field(default_factory=list)
    final_slots: dict[int, int] = field(default_factory=dict)
    """By sequence index, the slot of the last token of each sequence that is complete after this pass."""


class PrefixCache:
    """A trie of token sequences. Each node has one of `capacity` slots, which index the model's states."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Maps (the parent's slot, token) to a slot, least recently used first. A parent is always more
        # recent than its children, so the first node is a leaf and can be evicted.
        self._nodes: OrderedDict[tuple[int, int], int] = OrderedDict()

    def plan_batch(self, sequences: Sequence[Sequence[int]], token_budget: int) -> Batch:
        """Give slots to at most `token_budget` uncached tokens of `sequences`, earlier sequences first.

        The caller must then compute the batch, because its tokens count as cached from now on.
        """
        batch = Batch()
        used_slots: set[int] = set()
        for index, tokens in enumerate(sequences):
            slots = self._find_cached_prefix(tokens)
            new_tokens = tokens[len(slots) : len(slots) + token_budget]
            used_slots.update(slots)
            if len(used_slots) + len(new_tokens) > self.capacity:
                break
            self._mark_as_used(tokens, slots)
            if new_tokens:
                for token in new_tokens:
                    slots.append(self._add_node(slots[-1] if slots else _NO_PARENT, token))
                self._mark_as_used(tokens, slots)
                used_slots.update(slots)
                token_budget -= len(new_tokens)
                batch.segments.append(Segment(new_tokens, slots))
            if len(slots) == len(tokens):
                batch.final_slots[index] = slots[-1]
        if not batch.segments:  # A model cannot run on no tokens, so one is computed again.
            batch.segments.append(Segment(sequences[0][-1:], self._find_cached_prefix(sequences[0])))
        return batch

    def clear(self) -> None:
        self._nodes.clear()

    def _find_cached_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Return the slots of the longest cached prefix of `tokens`."""
        slots, parent = [], _NO_PARENT
        for token in tokens:
            if (slot := self._nodes.get((parent, token))) is None:
                break
            slots.append(parent := slot)
        return slots

    def _mark_as_used(self, tokens: Sequence[int], slots: Sequence[int]) -> None:
        """Make the prefix of `tokens` that has `slots` the most recently used, children before parents."""
        for position in reversed(range(len(slots))):
            parent = slots[position - 1] if position else _NO_PARENT
            self._nodes.move_to_end((parent, tokens[position]))

    def _add_node(self, parent: int, token: int) -> int:
        """Return the slot of a new node. If the cache is full, it is that of the least recently used node."""
        if len(self._nodes) < self.capacity:
            slot = len(self._nodes)
        else:
            _, slot = self._nodes.popitem(last=False)
        self._nodes[parent, token] = slot
        return slot
