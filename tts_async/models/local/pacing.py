"""Shares the cores between the processes of several models."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager

_BUSIER_FACTOR = 2
_POLL_SECONDS = 0.005
_TIMEOUT_SECONDS = 30


class BatchPacer:
    """Limits a model with few requests to one batch for each batch of a much busier model.

    A batch reads all of a model's weights, however few tokens it has. Without the limit, a model with two
    requests would spend a whole core on tiny batches, while most chains wait for the other model.

    It uses no lock or condition variable: a process that is killed, for example for lack of memory, would
    leave the others blocked on one forever. A race only changes whether one batch waits.
    """

    def __init__(self) -> None:
        self._largest_request_count = multiprocessing.RawValue("i", 0)  # Among the running batches.
        self._ended_batch_count = multiprocessing.RawValue("q", 0)  # Of those that were the largest.

    @contextmanager
    def pace_batch(self, request_count: int) -> Iterator[None]:
        """Wrap a batch of `request_count` requests, after waiting for a much larger one that is running."""
        # In this order, so that the end of the largest batch cannot be missed between the two reads.
        ended_batch_count = self._ended_batch_count.value
        largest_request_count = self._largest_request_count.value
        if is_largest := request_count > largest_request_count:
            self._largest_request_count.value = request_count
        elif largest_request_count >= _BUSIER_FACTOR * request_count:
            self._wait_for_largest_batch(ended_batch_count)
        try:
            yield
        finally:
            if is_largest:
                self._end_largest_batch()

    def _wait_for_largest_batch(self, ended_batch_count: int) -> None:
        """Wait until more than `ended_batch_count` batches have ended. After a timeout, end the largest."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._ended_batch_count.value == ended_batch_count:
            if time.monotonic() > deadline:
                self._end_largest_batch()
            time.sleep(_POLL_SECONDS)

    def _end_largest_batch(self) -> None:
        self._largest_request_count.value = 0
        self._ended_batch_count.value += 1
