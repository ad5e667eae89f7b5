"""A loopback provider that keeps its own bill, and the `tts-async` processes that are run against it."""

import asyncio
import multiprocessing
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from random import Random
from typing import Any

import orjson
from aiohttp import web

from tts_async import cli

MAX_TOKENS, CONTEXT_TOKENS = 2048, 16384
INPUT_PRICE, OUTPUT_PRICE = 2.0, 10.0  # USD per million tokens.

type Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class ProviderKind:
    dialect: str | None
    model: str
    max_output_tokens: int  # The most that it bills for a request with `MAX_TOKENS`.
    cache_write_factor: float = 1.0
    question_length: int = 0


PROVIDER_KINDS = {
    "unlisted, 4 times max_tokens": ProviderKind(None, "m", 4 * MAX_TOKENS),
    "xAI, thinking up to the context": ProviderKind("xai", "grok-4", CONTEXT_TOKENS),
    "OpenRouter, thinking up to the context": ProviderKind("openrouter", "x-ai/grok-4", CONTEXT_TOKENS),
    "OpenAI, cache writes": ProviderKind("openai.com", "gpt-5.6", MAX_TOKENS, 1.25, 6000),
    "vLLM": ProviderKind("vllm", "m", MAX_TOKENS),
}


class BillingProvider:
    """A provider that bills each request in full on arrival, even if its response is never read.

    `draw_fraction` gives the share of the maximum output that a request uses, given the request's index.
    """

    def __init__(self, kind: ProviderKind, draw_fraction: Callable[[int], float], drop_rate: float) -> None:
        self.costs: list[float] = []  # Of each request, in order of arrival.
        self.on_request: Callable[[], None] = lambda: None
        self._kind, self._draw_fraction, self._drop_rate = kind, draw_fraction, drop_rate
        self._rng = Random(0)

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        kind = self._kind
        if request.path.endswith("/generation"):
            return web.json_response({"data": {"total_cost": self.costs[int(request.query["id"][4:])]}})
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": kind.model, "context_length": CONTEXT_TOKENS}]})
        if request.method == "GET":
            return web.json_response({"data": {}}, status=200 if request.path == "/v1/key" else 404)
        body = orjson.loads(await request.read())
        index = len(self.costs)
        input_tokens = sum(len(message["content"]) for message in body["messages"])  # The worst tokenizer.
        fraction = min(1.0, self._draw_fraction(index))
        output_tokens = max(10, int(fraction * kind.max_output_tokens))
        cost = (input_tokens * INPUT_PRICE * kind.cache_write_factor + output_tokens * OUTPUT_PRICE) / 1e6
        self.costs.append(cost)
        self.on_request()
        usage: dict[str, Any] = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        if kind.cache_write_factor > 1:
            usage["prompt_tokens_details"] = {"cache_write_tokens": input_tokens}
        if kind.dialect == "openrouter":
            usage["cost"] = cost
        message = {"content": f"{self._rng.random()} \\boxed{{{index}}}"}
        response = web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            if is_stream := body.get("stream"):
                await response.write(_encode_event({"id": f"gen-{index}", "choices": [{"delta": message}]}))
            await asyncio.sleep(0.005 + 0.02 * fraction)
            if self._rng.random() < self._drop_rate and request.transport:
                request.transport.abort()
                return response
            ending = {"choices": [{"delta": {}, "message": message, "finish_reason": "stop"}], "usage": usage}
            await response.write_eof(
                _encode_event(ending) + b"data: [DONE]\n\n" if is_stream else orjson.dumps(ending)
            )
        return response


def _encode_event(event: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(event) + b"\n\n"


@asynccontextmanager
async def serve_handler(handler: Handler) -> AsyncIterator[str]:
    """Serve `handler` on a free loopback port, and yield its base URL."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def _run_command(directory: Path, arguments: list[str]) -> None:
    os.chdir(directory)
    for descriptor, name in (1, "stdout.log"), (2, "stderr.log"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["tts-async", *arguments]
    cli.main()


@asynccontextmanager
async def start_command(directory: Path, command: str) -> AsyncIterator[BaseProcess]:
    """Run `tts-async` with the arguments in `command`, and kill it at the end of this context.

    The process is forked from one that has already done the imports, which take most of a short run's CPU.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "tts_async.cli.app", "tts_async.pipeline.generation.stage", "tts_async.pipeline.runner"]
    )
    process = context.Process(target=_run_command, args=(directory, command.split()))
    await asyncio.to_thread(process.start)
    try:
        yield process
    finally:
        process.kill()
        await wait_for_exit(process)
        process.close()


async def wait_for_exit(process: BaseProcess) -> int:
    while process.exitcode is None:
        await asyncio.sleep(0.02)
    return process.exitcode
