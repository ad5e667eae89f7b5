"""The connection pools of a job's endpoints. Each opens on first use, so a finished run starts no server."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from tts_async.config.job import Job
from tts_async.errors import InputError
from tts_async.models.credentials import read_api_key
from tts_async.models.pool.pool import Pool
from tts_async.models.probes import check_model_listings
from tts_async.models.types import EventCallback, RequestAborted
from tts_async.utils.redaction import is_redacted
from tts_async.utils.tasks import open_task_group


@dataclass
class _PoolTask:
    """The state of the task that owns one endpoint's pool."""

    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    startup_finished: anyio.Event = field(default_factory=anyio.Event)  # Also set if the startup fails.
    closed: anyio.Event = field(default_factory=anyio.Event)
    error: Exception | None = None


class EndpointPools:
    """The pool of each endpoint, and any server started for it. A task in `tasks` owns each pool."""

    def __init__(
        self,
        job: Job,
        tasks: TaskGroup,
        log_directory: Path,
        on_event: EventCallback,
        *,
        persistent: bool,
    ) -> None:
        self._job, self._tasks, self._log_directory = job, tasks, log_directory
        self._on_event, self._persistent = on_event, persistent
        self.open_pools: dict[str, Pool] = {}
        # These models cannot be called, because the stored job lacks a credential in their `extra_body`.
        self.redacted_models = {name for name, model in job.models.items() if is_redacted(model.extra_body)}
        self._pool_tasks: dict[str, _PoolTask] = {}
        self._stopped = False

    async def get_pool(self, endpoint: str) -> Pool:
        """Return the pool of `endpoint`, opening it if necessary. Raise RequestAborted after `stop`."""
        if self._stopped:
            raise RequestAborted
        if endpoint not in self._pool_tasks:
            self._pool_tasks[endpoint] = _PoolTask()
            self._tasks.start_soon(self._run_pool, endpoint, self._pool_tasks[endpoint])
        pool_task = self._pool_tasks[endpoint]
        await pool_task.startup_finished.wait()
        if pool_task.error:
            raise pool_task.error
        if self._stopped or endpoint not in self.open_pools:
            raise RequestAborted
        return self.open_pools[endpoint]

    async def check_models(self, models: Iterable[str]) -> list[str]:
        """Check the API keys and listings of `models`, at no cost, and return any warnings.

        Raise TtsError for a problem that would stop the run.
        """
        names_by_endpoint: dict[str, list[str]] = {}
        for name in models:
            names_by_endpoint.setdefault(self._job.models[name].endpoint, []).append(name)
        for endpoint in names_by_endpoint:
            read_api_key(endpoint, self._job.endpoints[endpoint])
        warnings: dict[str, list[str]] = {}

        async def check_endpoint(endpoint: str) -> None:
            endpoint_models = {name: self._job.models[name] for name in names_by_endpoint[endpoint]}
            warnings[endpoint] = await check_model_listings(await self.get_pool(endpoint), endpoint_models)

        async with open_task_group() as tasks:
            for endpoint in names_by_endpoint:
                tasks.start_soon(check_endpoint, endpoint)
        return [warning for endpoint in names_by_endpoint for warning in warnings[endpoint]]

    def stop(self) -> None:
        """Abort the calls that are waiting for a connection or for a pool to open."""
        self._stopped = True
        for pool in self.open_pools.values():
            pool.stop()
        for pool_task in self._pool_tasks.values():
            pool_task.startup_finished.set()

    async def close(self, keep: Collection[str] = ()) -> None:
        """Close the pools and servers of all endpoints except those in `keep`."""
        closing = [self._pool_tasks.pop(name) for name in list(self._pool_tasks) if name not in keep]
        for pool_task in closing:
            pool_task.scope.cancel()
        with anyio.CancelScope(shield=True):
            for pool_task in closing:
                await pool_task.closed.wait()

    async def _run_pool(self, name: str, pool_task: _PoolTask) -> None:
        """Keep the pool of the endpoint `name` open until `pool_task.scope` is cancelled.

        An exception is stored in `pool_task.error`, from where `get_pool` raises it.
        """
        endpoint = self._job.endpoints[name]
        try:
            with pool_task.scope:
                async with (
                    self._open_endpoint(name) as urls,
                    Pool(name, endpoint, urls, on_event=self._on_event, persistent=self._persistent) as pool,
                ):
                    self.open_pools[name] = pool
                    pool_task.startup_finished.set()
                    await anyio.sleep_forever()
        except Exception as error:
            pool_task.error = error
        finally:
            self.open_pools.pop(name, None)
            pool_task.startup_finished.set()
            pool_task.closed.set()

    @asynccontextmanager
    async def _open_endpoint(self, name: str) -> AsyncIterator[tuple[str, ...]]:
        """Yield the URLs of the endpoint `name`, starting a server first if it has a `serve` setting."""
        endpoint = self._job.endpoints[name]
        if is_redacted(endpoint.urls):
            raise make_redacted_setting_error(f"endpoints.{name}.urls")
        if not endpoint.serve:
            yield endpoint.urls
            return
        models = self._job.models
        precisions = {
            models[model].name: self._job.get_precision(model)
            for model in self._job.get_used_models()
            if models[model].endpoint == name
        }
        model_names = list(precisions)
        self._on_event("server_starting", {"endpoint": name, "serve": endpoint.serve, "models": model_names})
        if endpoint.serve == "local":
            from tts_async.models.local.server import serve_local

            endpoint_index = list(self._job.endpoints).index(name)
            server = serve_local(precisions, self._log_directory / f"server-{endpoint_index}.log")
        else:
            from tts_async.simulator.server import serve_simulator

            server = serve_simulator(endpoint.simulator, model_names)
        async with server as url:
            yield (url,)


def make_redacted_setting_error(setting: str) -> InputError:
    """Return the error for a `setting` whose credential was removed when the job was stored."""
    return InputError(
        f"{setting} contains a credential, which a run does not store. Repeat the `tts-async run` command of "
        "the job that defines it."
    )
