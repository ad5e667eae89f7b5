"""Starts and stops the local model server, which runs in a subprocess."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx

from tts_async.config.extras import LOCAL_SERVER, require_features
from tts_async.errors import InputError
from tts_async.utils.subprocesses import run_module

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # By default glibc returns freed tensors to the kernel, and every step pays for their page faults again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TOP_PAD_": str(64 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
}
_LOAD_TIMEOUT_SECONDS = 900
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)


@asynccontextmanager
async def serve_local(precisions: Mapping[str, str | None], log_path: Path) -> AsyncIterator[str]:
    """Serve each model that `precisions` names, and yield the base URL once all of them have responded.

    The server writes to `log_path`, and never outlives this process.
    """
    model_names = list(precisions)
    require_features(LOCAL_SERVER)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("wb") as log:
        module = "tts_async.models.local.main"
        async with run_module(module, json.dumps(precisions), stderr=log, env=_ENVIRONMENT) as server:
            assert server.stdout is not None
            try:
                url = f"http://127.0.0.1:{int(await server.stdout.receive())}/v1"
                await _load_models(url, model_names)
            except (anyio.EndOfStream, httpx.HTTPError) as error:
                raise InputError(_format_start_error(model_names, log_path, error)) from None
            yield url


async def _load_models(url: str, model_names: Sequence[str]) -> None:
    """Make the server load each of `model_names`, by requesting one token from it."""
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    async with httpx.AsyncClient(base_url=url, timeout=_LOAD_TIMEOUT_SECONDS, trust_env=False) as client:
        requests = (client.post("/chat/completions", json=body | {"model": name}) for name in model_names)
        for response in await asyncio.gather(*requests):
            if response.is_error:
                raise httpx.HTTPError(response.text[:500])


def _format_start_error(model_names: Sequence[str], log_path: Path, error: Exception) -> str:
    error_lines = _ERROR_LINE.findall(log_path.read_text(encoding="utf-8", errors="replace"))
    fallback = str(error) or "It exited without a message, possibly because it ran out of memory."
    cause = error_lines[-1] if error_lines else fallback
    return (
        f"The local server for {', '.join(model_names)} did not start. {cause}\n"
        "Each name must be a chat model on huggingface.co, which the first run downloads, or the absolute "
        f"path of a model directory. The server's log is {log_path}."
    )
