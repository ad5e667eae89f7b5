"""The throughput of other problems, or of a server's other clients, while one gets an HTTP error forever."""

import asyncio
import time
from itertools import batched
from pathlib import Path
from random import Random
from statistics import median

import aiohttp
import orjson
from aiohttp import web

from benchmarks.harness import format_verdict, print_table, write_job, write_problems
from benchmarks.mock_provider import serve_handler, start_command

type HttpError = tuple[int, str]  # The status and the message.

ERRORS: list[HttpError] = [
    *((status, "Failed") for status in (400, 401, 402, 403, 404, 408, 500, 502, 503, 504)),
    (429, "Request too large on tokens per min (TPM): Limit 30000, Requested 45000"),
    (429, "insufficient_quota"),
]
CONCURRENCY, POPULATION, PROBLEM_COUNT = 8, 24, 16  # One problem fills the scheduler's whole queue.
RESPONSE_SECONDS, ERROR_SECONDS = 0.4, 0.02
_TIMEOUT_SECONDS = 60
_BATCH_SIZE = 4  # These trials and their baseline run at the same time, so that load affects all alike.


class FailingProvider:
    """A provider that answers the first question that it sees with `error`, forever."""

    def __init__(self, error: HttpError | None) -> None:
        self.start_time = 0.0
        self.finished = asyncio.Event()
        self._error = error
        self._failing_prompt: str | None = None
        self._remaining_count = POPULATION * (PROBLEM_COUNT - 1)
        self._rng = Random(0)

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m"}]}, status=200 if "models" in request.path else 404)
        prompt = orjson.loads(await request.read())["messages"][-1]["content"]
        self.start_time = self.start_time or time.monotonic()
        self._failing_prompt = self._failing_prompt or prompt
        if self._error and prompt == self._failing_prompt:
            await asyncio.sleep(ERROR_SECONDS)
            return web.json_response({"error": {"message": self._error[1]}}, status=self._error[0])
        await asyncio.sleep(RESPONSE_SECONDS)
        self._remaining_count -= "+ 1?" in prompt  # The client's probes do not count.
        if self._remaining_count <= 0:
            self.finished.set()
        choice = {"message": {"content": f"{self._rng.random()} \\boxed{{1}}"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 9}})


async def send_questions(directory: Path, provider: FailingProvider, has_failing_client: bool) -> None:
    """Be the clients of the server in `directory`. The failing one comes first, and repeats its request."""
    log = directory / "stdout.log"
    while not (log.exists() and (url := log.read_text().strip())):
        await asyncio.sleep(0.1)
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:

        async def ask_question(number: int) -> None:
            body = {
                "model": "parallel/m",
                "messages": [{"role": "user", "content": f"What is {number} + 1?"}],
            }
            async with session.post(f"{url}/chat/completions", json=body) as response:
                await response.read()

        async def repeat_failing_question() -> None:
            while True:
                await ask_question(0)
                await asyncio.sleep(5)

        if has_failing_client:
            tasks.create_task(repeat_failing_question())
            await asyncio.sleep(3)
            provider.start_time = time.monotonic()
        for number in range(1, PROBLEM_COUNT):
            tasks.create_task(ask_question(number))


async def measure_seconds(directory: Path, command: str, error: HttpError | None) -> float:
    """Return the seconds that `command` needs for all calls but those that get `error`, or infinity."""
    directory.mkdir()
    provider = FailingProvider(error)
    async with serve_handler(provider.handle_request) as url:
        write_problems(directory, PROBLEM_COUNT if error else PROBLEM_COUNT - 1)
        experiment = {"method": "parallel", "population": POPULATION}
        write_job(directory, url, experiment, endpoint={"max_concurrency": CONCURRENCY})
        options = " --port 0" if command == "serve" else ""
        async with (
            start_command(directory, f"{command} job.toml --out run{options}"),
            asyncio.TaskGroup() as tasks,
        ):
            clients = tasks.create_task(send_questions(directory, provider, bool(error))) if options else None
            try:
                await asyncio.wait_for(provider.finished.wait(), _TIMEOUT_SECONDS)
                return time.monotonic() - provider.start_time
            except TimeoutError:
                return float("inf")
            finally:
                if clients:
                    clients.cancel()


async def measure_isolation(directory: Path) -> list[tuple[str, int, str, str, str]]:
    """Print the relative throughput under each of `ERRORS`, and return a summary row for each command."""
    ratios: dict[str, list[float]] = {}
    rows = []
    for command, subject in ("generate", "the other problems"), ("serve", "the other clients of serve"):
        values = ratios[command] = []
        for batch in batched(ERRORS, _BATCH_SIZE, strict=False):
            trials = [
                measure_seconds(directory / f"{command}-{len(values)}-{index}", command, error)
                for index, error in enumerate([None, *batch])
            ]
            baseline, *durations = await asyncio.gather(*trials)
            values += [baseline / seconds for seconds in durations]
        verdict = format_verdict("at least 90%", all(value >= 0.9 for value in values))
        rows.append(
            (f"Throughput of {subject}", len(values), f"{min(values):.1%}", f"{median(values):.1%}", verdict)
        )
    print_table(
        "Throughput relative to a run without the failing problem or client",
        ["Error", *ratios],
        (
            [f"{status} {message[:18]}", *(f"{values[index]:.0%}" for values in ratios.values())]
            for index, (status, message) in enumerate(ERRORS)
        ),
    )
    return rows
