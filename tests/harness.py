"""A scripted loopback model server, and a harness that writes and runs jobs against it."""

import asyncio
import inspect
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
from aiohttp import web

from tts_async.config.loader import load_job
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs
from tts_async.utils.hashing import stable_hash

JOB_TEMPLATE = """
{top}
seeds = {seeds}
[endpoints.e]
urls = ["{url}"]
max_concurrency = {concurrency}
[models]
a = {{ endpoint = "e", name = "model-a", max_tokens = 100 {price} }}
b = {{ endpoint = "e", name = "model-b", max_tokens = 100 {price} }}
[mixes.mix]
models = ["a", "b"]
{mix}
[benchmarks.p]
path = "problems.jsonl"
[[experiments]]
benchmarks = ["p"]
models = {models}
{experiment}
[analysis]
{analysis}
"""
DEFAULT_SETTINGS = {
    "top": "",
    "seeds": 1,
    "concurrency": 16,
    "price": "",
    "mix": "",
    "models": '["a"]',
    "experiment": 'method = "self_refine"\nstates = 3',
    "analysis": 'group_by = "final_answer"',
}
PRICE_SETTING = (
    ", usd_per_million = { input = 0, output = 100 }"  # A request reserves $0.01 and costs $0.005.
)


def get_prompt(body):
    return body["messages"][0]["content"]


def make_error_response(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class ScriptedServer:
    """A mock vLLM. `script(body)` returns text, a message, an HTTP response, or None for the default."""

    def __init__(self):
        self.requests = []
        self.metadata_request_count = 0
        self.script = lambda body: None
        self.models = ["model-a", "model-b"]

    async def handle(self, request):
        if request.method == "GET":
            self.metadata_request_count += 1
            model_list = {
                "data": [{"id": name, "owned_by": "vllm", "max_model_len": 4000} for name in self.models]
            }
            return (
                web.json_response(model_list)
                if request.path == "/v1/models"
                else make_error_response(404, "no")
            )
        body = json.loads(await request.content.read())  # Unlike request.json(), no size limit.
        self.requests.append(body)
        reply = self.script(body)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, web.Response):
            return reply
        digest = stable_hash(body["model"], get_prompt(body), body["seed"])
        message = (
            reply if isinstance(reply, dict) else {"content": reply or f"{digest} \\boxed{{{digest % 3}}}"}
        )
        usage = {"prompt_tokens": 10, "completion_tokens": 50}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


@contextmanager
def start_scripted_server():
    server, loop = ScriptedServer(), asyncio.new_event_loop()

    async def start_runner():
        runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start_runner(), loop).result()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class JobHarness:
    """A job file, a problem file and a run directory under `directory`, for a job that uses `server`."""

    def __init__(self, directory, server):
        self.directory, self.server = directory, server
        self.job_path, self.run_directory = directory / "job.toml", directory / "run"
        self.settings = DEFAULT_SETTINGS | {"url": server.url}
        self._processes = []
        self.write_problems(1)
        self.write_job()

    def write_problems(self, count, gold="1", question="Question {}?"):
        rows = (
            {"id": f"p{index}", "question": question.replace("{}", str(index)), "answer": gold}
            for index in range(count)
        )
        (self.directory / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def write_job(self, **settings):
        self.settings |= settings
        self.job_path.write_text(JOB_TEMPLATE.format(**self.settings))

    def edit_job(self, old, new):
        assert old in self.job_path.read_text()
        self.job_path.write_text(self.job_path.read_text().replace(old, new))

    async def run_job(self, until="generate", *, out=None, options=None):
        """Run the job in this process through stage `until`. `server.requests` is cleared first."""
        self.server.requests = []
        return await run_job(read_inputs(load_job(self.job_path)), out or self.run_directory, until, options)

    def start_command(self, *arguments, **popen_options):
        command = [sys.executable, "-m", "tts_async", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._processes.append(subprocess.Popen(command, cwd=self.directory, **pipes | popen_options))
        return self._processes[-1]

    def close(self):
        """Kill the commands that are still running, and close the pipes of all commands."""
        for process in self._processes:
            with process:
                process.kill()

    def run_command(self, *arguments, **popen_options):
        process = self.start_command(*arguments, **popen_options)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition() was still false after {timeout_seconds} seconds"
        time.sleep(0.002)


def read_answer_texts(run):
    return run.answers().select("key", "parents", "text", "drawn").sort("key").collect().rows()
