"""A scripted loopback server, an in-memory pool, and requests that record the pool's callbacks."""

import asyncio
import inspect
import json
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tts_async.config.endpoint import Endpoint, Model
from tts_async.messages import Message
from tts_async.models.pool.pool import Pool

RECORDINGS = Path(__file__).parent / "recordings"
MODEL = Model(endpoint="gpu", name="m", max_tokens=100)
DROP_CONNECTION = object()  # Used as a response or as a chunk, it closes the connection.


@dataclass
class MockResponse:
    body: object  # JSON, bytes, or an async generator of bytes.
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_chat_response(content="ok", finish="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    return MockResponse({"choices": [choice], "usage": usage or {"prompt_tokens": 5, "completion_tokens": 7}})


def make_error_response(status, message="failed", headers=None, **fields):
    return MockResponse({"error": {"code": status, "message": message, **fields}}, status, headers or {})


def make_stream_event(content=None, finish=None, **fields):
    chunk = {"choices": [{"delta": {"content": content}, "finish_reason": finish}], **fields}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def load_recording(name):
    """Return the real server's response that is stored as `name` under recordings/."""
    path = RECORDINGS / f"{name}.json"
    recording = json.loads(path.read_text())
    if "body_file" in recording:
        return MockResponse((path.parent / recording["body_file"]).read_bytes())
    body = recording["body"] if "body" in recording else recording["body_text"].encode()
    return MockResponse(body, recording["status"])


def make_response_sequence(*responses):
    """Return a script that sends `responses` in order, then repeats the last."""
    remaining = list(responses)
    return lambda body: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def make_delayed_script(seconds, response=None):
    """Return a script that sends `response` after `seconds`."""

    async def handle_request(body):
        await asyncio.sleep(seconds)
        return response or make_chat_response()

    return handle_request


class MockServer:
    """A loopback HTTP server that records its requests. `open` is the number of POSTs in flight.

    `script` answers POSTs: it is a MockResponse, or a function from the request body to one. `pages` maps the
    path of a GET to a MockResponse or to a function that returns one.
    """

    def __init__(self, script=None, pages=None, ssl=None):
        self.script, self.pages, self._ssl = script or make_chat_response(), pages or {}, ssl
        self.bodies, self.header_blocks = [], []
        self.open = self.peak_open = self.port = 0
        self._connections = set()

    @property
    def url(self):
        return f"{'https' if self._ssl else 'http'}://127.0.0.1:{self.port}/v1"

    @property
    def prompts(self):
        return [body["messages"][0]["content"] for body in self.bodies]

    async def __aenter__(self):
        self._server = await asyncio.start_server(
            self._serve_connection, "127.0.0.1", self.port, backlog=4096, ssl=self._ssl
        )
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections)

    async def _serve_connection(self, reader, writer):
        self._connections.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while await self._write_response(writer, await self._handle_request(reader)):
                pass
        writer.close()

    async def _handle_request(self, reader):
        header_block = (await reader.readuntil(b"\r\n\r\n")).decode()
        self.header_blocks.append(header_block)
        method, path, _ = header_block.split(" ", 2)
        if method != "POST":
            page = self.pages.get(path, make_error_response(404))
            return page() if callable(page) else page
        length = int(header_block.lower().partition("content-length:")[2].split()[0])
        self.bodies.append(body := json.loads(await reader.readexactly(length)))
        self.open += 1
        self.peak_open = max(self.peak_open, self.open)
        try:
            response = self.script(body) if callable(self.script) else self.script
            return await response if inspect.isawaitable(response) else response
        finally:
            self.open -= 1

    async def _write_response(self, writer, response):
        if response is DROP_CONNECTION:
            return False
        headers = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
        header_block = f"HTTP/1.1 {response.status} X\r\n{headers}"
        if not inspect.isasyncgen(response.body):
            body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
            writer.write(f"{header_block}content-length: {len(body)}\r\n\r\n".encode() + body)
            return True
        writer.write(f"{header_block}transfer-encoding: chunked\r\n\r\n".encode())
        async for chunk in response.body:
            if chunk is DROP_CONNECTION:
                return False
            writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            await writer.drain()
        writer.write(b"0\r\n\r\n")
        return True


@dataclass
class MockRequest:
    text: str = "question"
    model: Model = MODEL
    priority: int = 0
    affinity: int = 0
    seed: int = 1
    tools: tuple = ()
    later_messages: tuple = ()
    attempt_count: int = 0
    billing_flags: list = field(default_factory=list)  # `maybe_billed` of each failed attempt.
    response_ids: list = field(default_factory=list)
    wasted_usages: list = field(default_factory=list)

    @property
    def group(self):
        return self.text

    def render_messages(self):
        return [Message("user", self.text), *self.later_messages]

    async def start_attempt(self):
        self.attempt_count += 1

    def finish_attempt(self, outcome):
        self.billing_flags.append(outcome.maybe_billed)
        if outcome.usage:
            self.wasted_usages.append(outcome.usage)

    def record_response_id(self, response_id):
        self.response_ids.append(response_id)


def create_pool(*servers, on_event=None, **settings):
    urls = [server if isinstance(server, str) else server.url for server in servers]
    return Pool("gpu", Endpoint(urls=urls, **settings), urls, on_event=on_event)


@asynccontextmanager
async def start_mock_pool(script=None, pages=None, **settings):
    async with MockServer(script, pages) as server, create_pool(server, **settings) as pool:
        yield server, pool


@asynccontextmanager
async def start_in_memory_pool(service, url="http://gpu.test/v1", pages=None, **settings):
    """Yield the list of request bodies and a pool that opens no socket.

    `service(request, body)` answers POSTs, and `pages` maps the path of a GET to its JSON.
    """

    def handle_request(request):
        if request.method == "POST":
            bodies.append(json.loads(request.content))
            return service(request, bodies[-1])
        page = (pages or {}).get(request.url.raw_path.decode())
        return httpx.Response(200, json=page() if callable(page) else page) if page else httpx.Response(404)

    bodies, endpoint = [], Endpoint(urls=[url], **settings)
    async with Pool("gpu", endpoint, endpoint.urls, transport=httpx.MockTransport(handle_request)) as pool:
        yield bodies, pool


@asynccontextmanager
async def reserve_closed_port():
    """Yield the URL of a reserved loopback port on which nothing listens."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}/v1"


def chat_all(pool, requests):
    return asyncio.gather(*map(pool.chat, requests))


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)
