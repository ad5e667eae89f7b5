"""Parallel `map` over a stream of items, on local processes or on Ray. Results arrive in any order."""

import os
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any
from unittest.mock import patch

import joblib

from tts_async.errors import InputError
from tts_async.utils.subprocesses import exit_with_parent

# Starting the worker processes takes about as long as analysing this many batches in this process.
MAX_IN_PROCESS_ITEMS = 6


def map_on_cores[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_item_count: int
) -> Generator[Result]:
    """Yield `function(item)` for all `items`, using every core unless `max_item_count` is small."""
    remaining = iter(items)
    first = list(islice(remaining, 1))
    if max_item_count <= MAX_IN_PROCESS_ITEMS or not first:
        yield from map(function, chain(first, remaining))
        return
    pool = joblib.Parallel(
        min(joblib.cpu_count(), max_item_count),
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,  # Otherwise joblib would pass large arrays through temporary files.
        initializer=exit_with_parent,
    )
    results = pool(map(joblib.delayed(function), chain(first, remaining)))
    try:
        for result in results:  # noqa: UP028  `yield from` would close the pool before warnings are filtered.
            yield result
    finally:
        with warnings.catch_warnings(action="ignore"):  # joblib warns about tasks that an interrupt cancels.
            results.close()


def map_on_ray[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], address: str
) -> Generator[Result]:
    """Yield `function(item)` for all `items`, connecting to Ray at `address` only if there is an item."""
    with ExitStack() as stack:
        ray, running = None, []
        for item in items:
            if ray is None:
                ray = _connect_to_ray(address, stack)
                remote_function = ray.remote(function)
            running.append(remote_function.remote(item))
            # Two tasks per CPU keep the cluster busy and bound the memory. The cluster's size may change.
            if len(running) >= 2 * max(1, ray.cluster_resources().get("CPU", 1)):
                (done,), running = ray.wait(running)
                yield ray.get(done)
        if ray is not None:
            yield from map(ray.get, running)


def _connect_to_ray(address: str, stack: ExitStack) -> Any:
    """Connect to `address` until `stack` closes, and return the `ray` module."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    if address == "local":
        # Despite its name, this applies on Linux too: Ray listens on loopback and probes no external route.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    stack.enter_context(patch.dict(os.environ, environment))
    import ray

    if ray.is_initialized():  # The calling script has already connected.
        return ray
    options = {"include_dashboard": False, "resources": {"TPU": 0}} if address == "local" else {}
    try:
        # Even with the dashboard and usage statistics disabled, Ray's API server queries cloud metadata
        # addresses to detect where it runs. No public setting disables that or the server, which tasks do
        # not need. pyproject.toml bounds Ray's version because of this private name.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, log_to_driver=False, logging_level="ERROR", **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f'Cannot connect to Ray at {address} ({error}). Set --ray to a cluster\'s address, or to "local".'
        ) from None
    stack.callback(ray.shutdown)
    return ray
