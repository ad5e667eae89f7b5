"""Uses a server's metrics to keep its queue short but not empty.

The server then stays busy, while our priorities still determine the order of the requests.
"""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

_WAITING_GAUGES = ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred")
_RUNNING_GAUGES = ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing")
# Parsing only these lines is 200 times faster than parsing all of vLLM's metrics.
_GAUGE_LINE = re.compile(rf"\n((?:{'|'.join(_WAITING_GAUGES + _RUNNING_GAUGES)})[{{ ].*)")
_INITIAL_LIMIT = 64


class QueueMetrics(NamedTuple):
    """A server's request counts by model name. The name is "" if the server does not report it."""

    waiting: Counter[str]
    running: Counter[str]


def parse_queue_metrics(page: str) -> QueueMetrics:
    """Return the request counts in `page`, which is in the Prometheus text format."""
    metrics = QueueMetrics(Counter(), Counter())
    if lines := _GAUGE_LINE.findall(f"\n{page}"):
        # The import is slow, and few runs need it.
        from prometheus_client.parser import text_string_to_metric_families

        with suppress(ValueError, OverflowError, IndexError):
            for family in text_string_to_metric_families("\n".join(lines)):
                for sample in family.samples:
                    counts = metrics.waiting if sample.name in _WAITING_GAUGES else metrics.running
                    counts[sample.labels.get("model_name", "")] += int(sample.value)
    return metrics


class QueueLimit:
    """The concurrency that keeps one server queue short. It grows 50% per update until requests queue."""

    def __init__(self) -> None:
        self.max_in_flight = math.inf
        self.waiting_fraction = 0.0  # Of the requests at the server.

    def set_initial_limit(self) -> None:
        """Limit the first burst: sent requests cannot be recalled, and would delay more urgent later ones."""
        self.max_in_flight = _INITIAL_LIMIT

    def update_limit(self, waiting: int, running: int, in_flight: int) -> None:
        """Adjust the limit to the server's `waiting` and `running` counts and our `in_flight` count.

        If requests are waiting, the limit is 25% above `running`. Otherwise it rises to at least 50% above
        the active requests.
        """
        self.waiting_fraction = 0.0
        if waiting > 0 and running > 0:  # Requests are waiting, so `running` is the server's capacity.
            self.max_in_flight = running + max(2, running // 4)
            self.waiting_fraction = waiting / (waiting + running)
        else:
            active = max(running, in_flight)  # Behind a load balancer, the metrics cover only one server.
            current_limit = self.max_in_flight if self.max_in_flight < math.inf else _INITIAL_LIMIT
            self.max_in_flight = max(current_limit, active + max(2, active // 2))

    def remove_limit(self) -> None:
        self.max_in_flight, self.waiting_fraction = math.inf, 0.0
