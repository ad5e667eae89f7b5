"""Runs the simulator in a child process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from anyio import IncompleteRead
from anyio.streams.buffered import BufferedByteReceiveStream

from tts_async.config.simulator import SimulatorSettings
from tts_async.errors import Halted
from tts_async.utils.subprocesses import run_module


@asynccontextmanager
async def serve_simulator(settings: SimulatorSettings, model_names: Sequence[str]) -> AsyncIterator[str]:
    """Start a simulator that serves `model_names`, and yield its base URL, which ends in /v1.

    The server stops when the context or this process exits.
    """
    arguments = f"--settings={settings.model_dump_json()}", f"--models={','.join(model_names)}"
    async with run_module("tts_async.simulator", *arguments) as process:
        assert process.stdout
        try:
            line = await BufferedByteReceiveStream(process.stdout).receive_until(b"\n", max_bytes=4096)
        except IncompleteRead:
            raise Halted(
                f"The simulator exited with code {await process.wait()} before it was ready."
            ) from None
        yield line.decode().strip()
