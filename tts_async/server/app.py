"""The server's HTTP routes, and the keep-alive messages sent while an answer is generated."""

import asyncio
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tts_async.server.log import ServerLog
from tts_async.server.protocol import MAX_REQUEST_BYTES, ApiError, ChatRequest, ChatResponse, parse_request
from tts_async.server.request_handler import RequestHandler
from tts_async.server.responses_api import ResponsesEncoder, parse_responses_request
from tts_async.server.service import Service
from tts_async.utils.tasks import open_task_group

# A stream starts with its first keep-alive, so an earlier error can still set the HTTP status.
FIRST_KEEPALIVE_SECONDS = 1.0
STREAM_KEEPALIVE_SECONDS = 5.0
# After ten minutes of silence, OpenAI's SDK would abandon a non-streaming request and pay for two retries.
JSON_KEEPALIVE_SECONDS = 20.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Stops nginx from buffering the keep-alives.
}
_JSON_HEADERS = {"Content-Type": "application/json", "X-Accel-Buffering": "no"}
_HTTP_ERRORS = {
    401: ("invalid_api_key", "Send this server's key as the API key."),
    404: (
        "unknown_url",
        "This server's routes are /v1/chat/completions, /v1/responses, /v1/models and /health.",
    ),
    413: ("request_too_large", f"The request exceeds the limit of {MAX_REQUEST_BYTES >> 20} MB."),
}


def build_app(service: Service) -> web.Application:
    start_time = int(time.time())

    def describe_model(name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": start_time, "owned_by": "tts-async"}

    async def list_models(request: web.Request) -> web.Response:
        return _make_json_response({"object": "list", "data": list(map(describe_model, service.models))})

    async def get_model(request: web.Request) -> web.Response:
        service.get_model(name := request.match_info["name"])  # Raises ApiError if it is unknown.
        return _make_json_response(describe_model(name))

    async def get_health(request: web.Request) -> web.Response:
        service.require_running()
        return _make_json_response(service.get_status())

    async def answer_request(
        parse_body: Callable[[bytes], ChatRequest], encoder_class: type[ChatResponse], request: web.Request
    ) -> web.StreamResponse:
        service.require_capacity()  # An overloaded server should not read the body.
        chat_request = parse_body(await request.read())
        with service.admit_request(chat_request) as handler:
            chat_response = encoder_class(chat_request, handler.problem.id, int(time.time()))
            return await _ResponseWriter(request, chat_response).send_response(handler)

    async def stop_service(app: web.Application) -> None:
        service.stop()

    app = web.Application(
        middlewares=[_create_error_middleware(service.log)], client_max_size=MAX_REQUEST_BYTES
    )
    app.router.add_post("/v1/chat/completions", partial(answer_request, parse_request, ChatResponse))
    app.router.add_post("/v1/responses", partial(answer_request, parse_responses_request, ResponsesEncoder))
    app.router.add_get("/v1/models", list_models)
    app.router.add_get("/v1/models/{name:.+}", get_model)
    app.router.add_get("/health", get_health)
    app.on_shutdown.append(stop_service)
    return app


def _create_error_middleware(log: ServerLog) -> Middleware:
    """Return a middleware that converts errors to OpenAI's format, and writes crashes to `log`."""

    @web.middleware
    async def convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ApiError as error:
            return _make_error_response(error)
        except web.HTTPError as error:
            code, message = _HTTP_ERRORS.get(error.status, ("request_refused", error.text or error.reason))
            return _make_error_response(ApiError(error.status, code, message))
        except web.RequestPayloadError:
            return _make_error_response(ApiError(400, "invalid_json", "The body cannot be decoded."))
        except web.HTTPException, ConnectionError:  # A redirect, or a client that has disconnected.
            raise
        except Exception:
            if request.writer.output_size:  # The response has already started.
                raise
            log.write_throttled("crash", traceback.format_exc())
            message = "The server failed. See its log for the cause."
            return _make_error_response(ApiError(500, "internal_error", message))

    return convert_errors


class _ResponseWriter:
    """The HTTP response to one chat request. Once it has started, only a stream can still report an error."""

    def __init__(self, request: web.Request, chat_response: ChatResponse) -> None:
        self._request = request
        self._chat_response = chat_response
        self._is_stream = chat_response.request.stream
        headers = _STREAM_HEADERS if self._is_stream else _JSON_HEADERS
        self._headers = {**headers, "X-Request-Id": chat_response.id}
        self._started_response: web.StreamResponse | None = None

    async def send_response(self, handler: RequestHandler) -> web.StreamResponse:
        """Run `handler` while keeping the connection alive, and send its result."""
        # Cancelling the keep-alive task would create a reference cycle, which would keep the answers
        # in memory until the next garbage collection. This future ends the task instead.
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            async with open_task_group() as tasks:
                tasks.start_soon(self._send_keepalives, handler, finished)
                result = await handler.run()
                finished.set_result(None)
        except ApiError as error:
            if not self._started_response:
                raise
            body = self._chat_response.encode_error_event(error)
        else:
            if self._is_stream:
                body = b"".join(self._chat_response.encode_final_events(result))
            else:
                body = self._chat_response.encode_body(result)
        if not self._started_response:
            return web.Response(body=self._encode_preamble() + body, headers=self._headers)
        with suppress(ConnectionError):
            await self._started_response.write_eof(body)
        return self._started_response

    async def _send_keepalives(self, handler: RequestHandler, finished: asyncio.Future[None]) -> None:
        """Write a keep-alive at each interval until `finished` is done.

        A stream gets a comment line with the progress. A JSON response gets a newline, but only after the
        first answer: the first write sends status 200, and a request with no answer can still fail.
        """
        records = handler.records
        interval = FIRST_KEEPALIVE_SECONDS if self._is_stream else JSON_KEEPALIVE_SECONDS
        with suppress(ConnectionError):  # The client disconnected, so its handler is about to be cancelled.
            while True:
                await asyncio.wait([finished], timeout=interval)
                if finished.done():
                    return
                if self._is_stream:
                    interval = STREAM_KEEPALIVE_SECONDS
                    counts = len(records.answers), records.planned_answer_count
                    await self._write(b": %d of %d answers\n\n" % counts)
                elif records.answers:  # JSON may start with whitespace.
                    await self._write(b"\n")

    async def _write(self, data: bytes) -> None:
        """Write `data`. The first write also sends the headers and, in a stream, the first event."""
        if not self._started_response:
            self._started_response = web.StreamResponse(headers=self._headers)
            data = self._encode_preamble() + data
            await self._started_response.prepare(self._request)
        await self._started_response.write(data)

    def _encode_preamble(self) -> bytes:
        return self._chat_response.encode_first_event() if self._is_stream else b""


def _make_error_response(error: ApiError) -> web.Response:
    """Return `error` as JSON, with a header that tells OpenAI's SDK whether to retry."""
    headers = {"Retry-After": "1"} if error.retryable else {"X-Should-Retry": "false"}
    return _make_json_response(error.to_body(), error.status, headers)


def _make_json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=orjson.dumps(body), status=status, headers=headers, content_type="application/json"
    )
