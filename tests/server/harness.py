"""Helpers that start `serve`, on the test's event loop or as a command, with an OpenAI SDK client."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager

import openai

from tests.harness import wait_until
from tts_async import open_run
from tts_async.config.loader import load_job
from tts_async.server.app import build_app
from tts_async.server.service import ServerSettings, open_service
from tts_async.utils.web import ListenAddress, serve_app

QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]
PARALLEL = 'method = "parallel"\npopulation = {}'
DIRECT = '\n[[experiments]]\nbenchmarks = "p"\nmodels = "a"\nmethod = "direct"'


class BlockingScript:
    """A script that blocks the calls that match `predicate` until `unblock` is set."""

    def __init__(self, predicate=lambda body: True):
        self.predicate = predicate
        self.blocked_count = 0
        self.cancelled_count = 0
        self.unblock = threading.Event()

    async def __call__(self, body):
        if self.predicate(body):
            self.blocked_count += 1
            try:
                while not self.unblock.is_set():
                    await asyncio.sleep(0.002)
            except asyncio.CancelledError:
                self.cancelled_count += 1
                raise


def wait_in_thread(condition):
    return asyncio.to_thread(wait_until, condition)


def read_spend_file(harness):
    return json.loads((harness.run_directory / "spend.json").read_text())


class RunningServer:
    def __init__(self, service, url, sdk, log_messages):
        self.service, self.url, self.sdk, self.log_messages = service, url, sdk, log_messages

    def ask_question(self, question="What is 2 + 2?", **fields):
        defaults = {
            "model": next(iter(self.service.models)),
            "messages": [{"role": "user", "content": question}],
        }
        return self.sdk.chat.completions.create(**defaults | fields)


@asynccontextmanager
async def start_server(harness, key=None, **settings):
    log_messages, http_client = [], openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
    async with (
        open_service(
            load_job(harness.job_path), ServerSettings(harness.run_directory, **settings), log_messages.append
        ) as service,
        serve_app(build_app(service), ListenAddress(key=key)) as url,
        openai.AsyncOpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=http_client
        ) as sdk,
    ):
        yield RunningServer(service, url, sdk, log_messages)


@contextmanager
def start_serve_command(directory, *arguments, env=None):
    """Serve the job.toml in `directory`, and yield the process and an SDK client."""
    command = [sys.executable, "-m", "tts_async", "serve", "--port", "0", *map(str, arguments)]
    env = os.environ | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=directory, env=env, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            key = env.get("TTS_ASYNC_API_KEY", "none")
            http_client = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http_client) as sdk:
                yield process, sdk
        finally:
            process.kill()


def exercise_serve_command(directory, upstream, model, *, context_length=None, max_tokens=64):
    """Start `serve` in front of the OpenAI-compatible server at `upstream`, and use it through the SDK.

    Return the total input and output tokens that it reports, for comparison with the upstream's counts.
    If `context_length` is given, also send a question that exceeds it.
    """
    (directory / "job.toml").write_text(f"""
budget_usd = 1
endpoints.upstream.urls = [{json.dumps(upstream)}]
benchmarks.any.path = "unread.jsonl"
experiments = [
    {{ benchmarks = "any", models = "m", method = "rsa", states = 2, population = 4, parents = 2 }},
    {{ benchmarks = "any", models = "m", method = "self_refine", states = 2 }},
]
[models.m]
endpoint = "upstream"
name = {json.dumps(model)}
max_tokens = {max_tokens}
usd_per_million = {{ input = 1, output = 2 }}
""")
    chat = [
        {"role": "system", "content": "Be exact."},
        {"role": "user", "content": "Let x be 17."},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "What is x * 23?"},
    ]
    with start_serve_command(directory, "--store", "--out", "run") as (process, sdk):
        assert [listed.id for listed in sdk.models.list()] == ["rsa/m", "self_refine/m"]
        if context_length:
            long_chat = [{"role": "user", "content": "one two " * context_length}]
            try:
                sdk.chat.completions.create(model="rsa/m", messages=long_chat)
                raise AssertionError("a question longer than the context was answered")
            except openai.BadRequestError as error:
                assert error.code == "context_length_exceeded"
        plain = sdk.chat.completions.create(model="rsa/m", messages=chat, temperature=0.7)
        *chunks, last_chunk = sdk.chat.completions.create(
            model="self_refine/m", messages=chat, stream=True, stream_options={"include_usage": True}
        )
        process.terminate()
        assert process.wait() == 143

    run = open_run(directory / "run")
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    for response, text, call_count in (plain, plain.choices[0].message.content, 8), (last_chunk, streamed, 3):
        calls, extension = run.calls().filter(problem=response.id).collect(), response.tts_async
        assert (extension["calls"], calls.height, extension["incomplete"]) == (call_count, call_count, None)
        assert text in run.answers().filter(problem=response.id, step=2).collect()["text"]
        tokens = response.usage.prompt_tokens, response.usage.completion_tokens
        assert tokens == (calls["input_tokens"].sum(), calls["output_tokens"].sum())
        assert abs(extension["usd"] - (tokens[0] + 2 * tokens[1]) / 1e6) < 1e-9
    usages = plain.usage, last_chunk.usage
    return sum(usage.prompt_tokens for usage in usages), sum(usage.completion_tokens for usage in usages)
