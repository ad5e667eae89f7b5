"""Switches between the models of an endpoint that holds one model at a time."""

import math
import os
import subprocess
from collections.abc import Sequence
from tempfile import TemporaryFile

import anyio

from tts_async.config.endpoint import REDACTED_SWAP_COMMAND, Endpoint
from tts_async.errors import Halted, InputError, TtsError
from tts_async.models.credentials import Redactor
from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.pool.dispatcher import Dispatcher, ModelQueue
from tts_async.models.pool.replica import Replica
from tts_async.models.types import EventCallback

_IDLE_SECONDS = 0.03  # Time for a model's last responses to trigger their follow-up requests.
_POLL_SECONDS = 0.2
_OUTPUT_TAIL_BYTES = 4096


class Swapper:
    """A scheduler that keeps a model loaded until it is idle, then loads the one that has waited longest.

    Every chain therefore advances in each cycle through the models, however many chains there are.
    """

    def __init__(
        self,
        endpoint_name: str,
        endpoint: Endpoint,
        dispatcher: Dispatcher,
        replicas: Sequence[Replica],
        redactor: Redactor,
        on_event: EventCallback,
    ) -> None:
        self.swap_count = 0
        self.loading_model: str | None = None
        self._setting_name = f"endpoints.{endpoint_name}.swap"
        self._endpoint = endpoint
        self._dispatcher, self._replicas = dispatcher, replicas
        self._redactor, self._on_event = redactor, on_event

    async def run_forever(self) -> None:
        """Whenever the loaded model is idle, load the model of the request that has waited longest."""
        while True:
            sent_count = self._get_sent_count_if_idle()
            await anyio.sleep(_IDLE_SECONDS)
            stayed_idle = sent_count is not None and sent_count == self._get_sent_count_if_idle()
            if stayed_idle:
                queue = min(self._dispatcher.queues.values(), key=ModelQueue.find_first_arrival, default=None)
                if queue and queue.find_first_arrival() < math.inf:
                    await self._load_model(queue)

    def _get_sent_count_if_idle(self) -> int | None:
        """Return the number of requests sent to the loaded model, or None if it has unfinished ones."""
        if (name := self._dispatcher.loaded_model) is None:
            return 0
        queue = self._dispatcher.queues[name]
        return None if queue.in_flight or queue.backlog else queue.limiter.sent_count

    async def _load_model(self, queue: ModelQueue) -> None:
        """Make the model of `queue` the loaded one. If that fails, close `queue` with the error."""
        previous_model = self._dispatcher.loaded_model
        self.loading_model = queue.name
        self._dispatcher.set_loaded_model(None)
        if previous_model is not None:
            self.swap_count += 1
        self._on_event("swap", {"model": queue.name, "previous": previous_model})
        try:
            if (command := self._endpoint.swap) == REDACTED_SWAP_COMMAND:
                fix = "Repeat the `tts-async run` command of the job that defines it."
                raise InputError(f"{self._setting_name} is a command, which a run does not store.\n{fix}")
            if isinstance(command, tuple):  # With `swap = true`, the server loads models on demand.
                arguments = [argument.replace("{model}", queue.name) for argument in command]
                with anyio.fail_after(self._endpoint.timeout_seconds):
                    await self._run_command(arguments, queue.name)
                with anyio.fail_after(self._endpoint.outage_seconds):
                    for replica in self._replicas:
                        while not await _is_serving(replica, queue.name, previous_model):
                            await anyio.sleep(_POLL_SECONDS)
            self._dispatcher.set_loaded_model(queue.name)
        except TimeoutError:
            fix = "The command must start the server and then exit, and the server must list that model."
            queue.close(Halted(f"{self._setting_name} timed out while loading {queue.name}.\n{fix}"))
        except TtsError as error:
            queue.close(error)
        self.loading_model = None

    async def _run_command(self, arguments: list[str], model_name: str) -> None:
        """Run the swap command `arguments`. If it fails, raise InputError with the end of its output."""
        # The command may leave a server running. So the output goes to a file, because a pipe would never
        # close, and the command gets a new session, so that Ctrl-C does not reach the server.
        with TemporaryFile() as output:
            try:
                process = await anyio.run_process(
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    check=False,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                fix = "The first item must be an executable program. The command runs without a shell."
                raise InputError(f"{self._setting_name} cannot be run ({error}).\n{fix}") from None
            if process.returncode:
                output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
                last_lines = " ".join(output.read().decode(errors="replace").splitlines()[-3:])
                raise InputError(
                    f"{self._setting_name} exited with code {process.returncode} for {model_name} "
                    f"({self._redactor.redact_message(last_lines)}).\nFix that command, then run again."
                )


async def _is_serving(replica: Replica, model_name: str, previous_model: str | None) -> bool:
    """Return whether `replica` is ready for requests to `model_name`."""
    try:
        listing = await replica.fetch_listing()
    except ProviderError as error:
        return error.cause is ErrorCause.BAD_KEY  # The first request will report the invalid key.
    dialect = replica.dialect
    if dialect.find_model(listing, model_name):
        return True
    # Some servers list a file name and accept any model name. For those, the previous model must be gone.
    lists_previous_model = previous_model and dialect.find_model(listing, previous_model)
    return not dialect.lists_every_model and not lists_previous_model
