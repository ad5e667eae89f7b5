"""Call priorities that share a model's connections fairly between requests of any size."""

from collections import Counter


class FairQueueing:
    """Start-time fair queueing. Each call is assigned a round, and lower rounds are sent first.

    A request gets one call in each round after the current one. A new request therefore does not wait for a
    large request's backlog, and later arrivals cannot starve that backlog.
    """

    def __init__(self) -> None:
        self._current_rounds: Counter[str] = Counter()  # By model.
        self._waiting_counts: Counter[str] = Counter()

    def enqueue_call(self, model: str, previous_round: int) -> int:
        """Return the round of a new call to `model`. `previous_round` is that of its request's last call."""
        # The models of an endpoint compete for connections, so an idle model must not accumulate priority.
        if not self._waiting_counts[model]:
            self._current_rounds[model] = max(self._current_rounds.values(), default=0)
        self._waiting_counts[model] += 1
        return max(self._current_rounds[model], previous_round) + 1

    def dequeue_call(self, model: str, sent_round: int = 0) -> None:
        """Remove a call to `model` that was sent in `sent_round`, or that was abandoned (the default)."""
        self._waiting_counts[model] -= 1
        self._current_rounds[model] = max(self._current_rounds[model], sent_round)
