"""Run the `serve` command in the foreground, and print its start-up and shutdown messages."""

import gc
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import typer

from tts_async.cli.foreground import raise_gc_threshold
from tts_async.cli.terminal import format_number, format_table, print_message, print_result
from tts_async.config.job import Job
from tts_async.errors import InputError
from tts_async.server.app import build_app
from tts_async.server.request_handler import VOTE_GRACE_SECONDS
from tts_async.server.service import ServerSettings, Service, open_service
from tts_async.session.session import SHUTDOWN_GRACE_SECONDS
from tts_async.utils.text import format_count, format_usd
from tts_async.utils.web import ListenAddress, run_until_signal, serve_app

API_KEY_VARIABLE = "TTS_ASYNC_API_KEY"


def serve_job(job: Job, host: str, port: int, settings: ServerSettings) -> None:
    """Serve the experiments of `job` until a signal arrives. The base URL is printed to stdout."""
    try:
        address = ListenAddress(host, port, os.environ.get(API_KEY_VARIABLE, "").strip() or None)
    except InputError as error:
        raise InputError(f"{error}\nRun: export {API_KEY_VARIABLE}=$(openssl rand -hex 24)") from None

    @asynccontextmanager
    async def open_server() -> AsyncIterator[None]:
        shutdown_seconds = SHUTDOWN_GRACE_SECONDS + VOTE_GRACE_SECONDS + 1
        async with open_service(job, settings, print_message) as service:
            async with serve_app(build_app(service), address, shutdown_seconds) as url:
                await service.warm_up()
                gc.freeze()  # Exclude the objects created at start-up from all later collections.
                raise_gc_threshold(job)
                print_message(_format_startup_message(service, job))
                print_result(f"{url}/v1")
                yield
            requests = format_count(service.get_status()["requests"], "request")
            print_message(f"Stopped after {requests}. {_format_spend(service)}")

    raise typer.Exit(run_until_signal(open_server()))


def _format_startup_message(service: Service, job: Job) -> str:
    """Return a table of the served models, with the calls per request, and lines on spend and storage."""
    rows = [["model", "states", "population", "calls", "grader"]]
    for name, model in service.models.items():
        prepared = model.prepared
        experiment = model.prepared.experiment
        calls_per_slot = prepared.count_sequential_calls()
        counts = experiment.states, experiment.population, experiment.population * calls_per_slot
        rows.append([name, *map(format_number, counts), prepared.grader_name.rpartition(":")[2]])
    lines = [format_table(rows)]
    endpoints = (job.endpoints[job.models[name].endpoint] for name in job.get_generation_models())
    if any(endpoint.serve == "simulator" for endpoint in endpoints):
        lines.append("The models are simulated.")
    lines.append(_format_spend(service))
    if service.settings.store:
        lines.append(f"Requests are stored in {service.settings.output_directory}.")
    else:
        lines.append("Requests are not stored.")
    return "\n".join(lines)


def _format_spend(service: Service) -> str:
    status = service.get_status()
    if status["usd"] is None:
        return "The models have no prices, so spending is not limited."
    limit = ", with no limit" if status["budget_usd"] is None else f" of {format_usd(status['budget_usd'])}"
    spent = format_usd(status["usd"] + status["unconfirmed_usd"])
    return f"Spent {spent}{limit}, as recorded in {service.settings.output_directory}."
