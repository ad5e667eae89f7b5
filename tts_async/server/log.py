"""Messages for the server's operator."""

import math
import time
from collections.abc import Callable
from typing import Any

_INTERVAL_SECONDS = 60  # Between two messages of the same kind.


class ServerLog:
    """A log that passes messages to `write`, and throttles those that many requests could repeat."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self.write = write
        self._last_times: dict[str, float] = {}

    def write_throttled(self, kind: str, message: str) -> None:
        """Write `message`, unless a message of the same `kind` was written recently."""
        if (now := time.monotonic()) >= self._last_times.get(kind, -math.inf) + _INTERVAL_SECONDS:
            self._last_times[kind] = now
            self.write(message)

    def handle_event(self, event: str, details: dict[str, Any]) -> None:
        """Log the client's `event` if the operator needs to know about it. Other events are ignored."""
        if event == "replica_down":
            self.write_throttled(f"{details['url']} down", f"{details['url']} is down: {details['reason']}")
        elif event == "replica_up":
            self.write_throttled(f"{details['url']} up", f"{details['url']} is up again.")
        elif event == "server_starting" and details["serve"] == "local":
            self.write(f"Starting a local server for {', '.join(details['models'])}.")
        elif event == "stopped":
            self.write_throttled(event, details["reason"])
