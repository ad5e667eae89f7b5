"""Serve the simulator on loopback, and print its base URL."""

import argparse
import asyncio
import gc
import resource
from contextlib import suppress

import uvloop
from pydantic import ValidationError

from tts_async.config.simulator import SimulatorSettings
from tts_async.simulator.app import simulate


async def serve_forever(settings: SimulatorSettings, models: list[str], port: int) -> None:
    async with simulate(settings, models, port) as simulator:
        print(simulator.url, flush=True)
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tts_async.simulator", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--settings", default="{}", help="an endpoint's simulator table, as JSON")
    parser.add_argument(
        "--models", default="sim-large,sim-medium,sim-small", help="comma-separated model names"
    )
    arguments = parser.parse_args()
    try:
        settings = SimulatorSettings.model_validate_json(arguments.settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        parser.error(f"--settings {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}")

    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    gc.set_threshold(100_000)  # With thousands of open requests, frequent collections free nothing.
    try:
        uvloop.run(serve_forever(settings, arguments.models.split(","), arguments.port))
    except (OSError, OverflowError) as error:
        parser.error(f"Cannot listen on port {arguments.port}: {error}. Choose another --port.")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
