"""One server of an endpoint: the HTTP requests to it, and its model list, dialect and health."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Any, cast

import anyio
import httpx
import orjson
from anyio.abc import TaskGroup

from tts_async.config.endpoint import Endpoint
from tts_async.models.errors import OUTAGE_CAUSES, ErrorCause, ProviderError, translate_transport_error
from tts_async.models.pool.server_metrics import QueueLimit, QueueMetrics, parse_queue_metrics
from tts_async.models.providers import GENERIC_DIALECT, detect_dialect
from tts_async.models.providers.base import Dialect, ModelInfo
from tts_async.models.responses import RawResponse, StreamParser, parse_json_or_text
from tts_async.utils.redaction import redact_url

CHAT_PATH, EMBEDDINGS_PATH = "/chat/completions", "/embeddings"
MAX_RESPONSE_BYTES = 64 << 20
MAX_STREAM_BYTES = 256 << 20  # Each streamed token has about 300 bytes of overhead.
_MAX_BATCH_SECONDS = 1.0  # The longest delay between two reads of a stream. See `AiohttpTransport`.


class RequestBody(httpx.AsyncByteStream):
    """A body that can be read only once, so that a long prompt is freed while its response is generated."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self._content: bytes | None = content

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content, self._content = self._content, None
        if content is None:
            raise httpx.StreamConsumed
        yield content


class Replica:
    """One URL of an endpoint. Each request returns the body of an HTTP 200, or raises ProviderError."""

    def __init__(
        self,
        url: str,
        endpoint: Endpoint,
        dialect: Dialect,
        key: str | None,
        transport: httpx.AsyncBaseTransport,
    ) -> None:
        self._base_url, _, self._query = url.partition("?")
        self.url = redact_url(self._base_url)  # For messages. The real URL may contain a credential.
        self.host = httpx.URL(url).netloc.decode()
        self.dialect = dialect
        self.is_identified = dialect.is_hosted  # Calls are sent only once the dialect is determined.
        self.listing: dict[str, ModelInfo] = {}
        self.has_responded = False
        self.in_flight = 0
        self.queue_limit = QueueLimit()
        self._endpoint, self._transport = endpoint, transport
        self._detects_dialect = dialect is GENERIC_DIALECT
        self._post_urls = {path: self._build_url(path) for path in (CHAT_PATH, EMBEDDINGS_PATH)}
        common_headers = {"host": self.host, "user-agent": "tts-async", "accept-encoding": "identity"}
        self._headers = httpx.Headers(common_headers | (dialect.build_auth_headers(key) if key else {}))
        self._post_headers = self._headers.copy()
        self._post_headers["content-type"] = "application/json"
        connect_timeout, idle_timeout = endpoint.connect_timeout_seconds, endpoint.idle_timeout_seconds
        self._extensions = {"timeout": httpx.Timeout(None, connect=connect_timeout).as_dict()}
        self._stream_extensions = {
            "timeout": httpx.Timeout(None, connect=connect_timeout, read=idle_timeout).as_dict(),
            "batch_seconds": min(_MAX_BATCH_SECONDS, idle_timeout / 4, endpoint.timeout_seconds / 4),
        }
        self._context_lengths: dict[str, int | None] = {}
        self._health_checked: anyio.Event | None = None
        self._outage: ProviderError | None = None

    def _build_url(self, path: str, *, from_root: bool = False) -> httpx.URL:
        base = self._base_url.removesuffix("/v1") if from_root else self._base_url
        return httpx.URL(f"{base}{path}?{self._query}" if self._query else base + path)

    async def fetch_page(self, path: str, *, from_root: bool = False) -> Any:
        url = self._build_url(path, from_root=from_root)
        request = httpx.Request("GET", url, headers=self._headers, extensions=self._extensions)
        return await self._send_request(request, self._endpoint.connect_timeout_seconds + 10)

    def post_json(self, path: str, body: RequestBody) -> Awaitable[Any]:
        request = self._build_post(path, body, self._extensions)
        return self._send_request(request, self._endpoint.timeout_seconds)

    async def post_page(self, path: str, body: object, *, from_root: bool = False) -> Any:
        url, content = self._build_url(path, from_root=from_root), orjson.dumps(body)
        headers, extensions = self._post_headers, self._extensions
        request = httpx.Request("POST", url, headers=headers, content=content, extensions=extensions)
        return await self._send_request(request, self._endpoint.timeout_seconds)

    async def stream_chat(self, body: RequestBody, parser: StreamParser) -> RawResponse:
        """Send a streaming chat request, and return the response that `parser` assembles."""
        request = self._build_post(CHAT_PATH, body, self._stream_extensions)
        await self._send_request(request, self._endpoint.timeout_seconds, parser)
        return parser.finish_response()

    def _build_post(self, path: str, body: RequestBody, extensions: dict[str, Any]) -> httpx.Request:
        url, headers = self._post_urls[path], self._post_headers
        request = httpx.Request("POST", url, headers=headers, stream=body, extensions=extensions)
        request.headers["content-length"] = str(body.size)
        return request

    async def _send_request(
        self, request: httpx.Request, timeout_seconds: float, parser: StreamParser | None = None
    ) -> Any:
        """Send `request` and return the parsed body, or feed the body to `parser` and return None.

        The transport is called directly, because an httpx client would add 50% to the CPU time of a call.
        """
        clock = asyncio.get_running_loop().time  # The same as anyio's clock, without its backend lookup.
        try:
            with anyio.CancelScope(deadline=clock() + timeout_seconds) as scope:
                response = await self._transport.handle_async_request(request)
                self.has_responded = True
                response.headers.encoding = "latin-1"  # Otherwise httpx decodes every header to guess it.
                stream = cast(httpx.AsyncByteStream, response.stream)
                # An uncompressed body bypasses httpx's decoders.
                chunks = response.aiter_bytes() if "content-encoding" in response.headers else aiter(stream)
                try:
                    if parser and response.status_code == 200:
                        return await _read_stream(chunks, parser, scope, timeout_seconds)
                    body = parse_json_or_text(await _read_body(chunks))
                finally:
                    await stream.aclose()
                if response.status_code != 200:
                    retry_after = response.headers.get("retry-after")
                    raise self.dialect.parse_error(response.status_code, body, retry_after)
                return body
            raise TimeoutError  # Reached only if the deadline cancelled the block above.
        except (httpx.RequestError, TimeoutError) as error:
            if parser and parser.is_complete:  # The connection broke after the last event.
                return None
            raise translate_transport_error(error) from None

    async def fetch_listing(self) -> dict[str, ModelInfo]:
        """Fetch and return the model list, and detect the dialect from it.

        Raise ProviderError for an invalid key or an outage. After any other error, return an empty list.
        """
        try:
            self.listing = await self.dialect.list_models(self)
        except ProviderError as error:
            if error.cause is not ErrorCause.UNREACHABLE:  # A server without a model list keeps its dialect.
                self.is_identified = True
            if error.cause is ErrorCause.BAD_KEY or error.cause in OUTAGE_CAUSES:
                raise
            return {}
        self.is_identified = True
        self._context_lengths.clear()
        if self._detects_dialect and self.listing:
            self.dialect = detect_dialect(info.owner for info in self.listing.values())
        return self.listing

    async def check_health(self, tasks: TaskGroup) -> ProviderError | None:
        """Return the error if the whole server is down. Concurrent callers share one check in `tasks`."""
        if self._health_checked is None or self._health_checked.is_set():
            self._health_checked = anyio.Event()
            tasks.start_soon(self._run_health_check, self._health_checked)
        await self._health_checked.wait()
        return self._outage

    async def _run_health_check(self, finished: anyio.Event) -> None:
        """Set `_outage` to the error if the server is down, or else to None, and then set `finished`."""
        try:
            if not self.dialect.is_hosted:
                await self.fetch_listing()  # After a restart, a name may refer to a different model.
            await self.dialect.check_health(self)
            self._outage = None
        except ProviderError as error:
            self._outage = error if error.cause in OUTAGE_CAUSES else None
        finally:
            finished.set()

    async def fetch_queue_metrics(self) -> QueueMetrics:
        """Return the queue metrics, which are empty if the server has none. Raise ProviderError if down."""
        try:
            page = await self.fetch_page("/metrics", from_root=True)
        except ProviderError as error:
            if error.cause in OUTAGE_CAUSES:
                raise
            page = ""
        return parse_queue_metrics(page if isinstance(page, str) else "")

    async def has_queue_metrics(self) -> bool:
        with suppress(ProviderError):
            return bool((await self.fetch_queue_metrics()).waiting)
        return False

    def get_context_length(self, model_name: str) -> int | None:
        """Return the context length of `model_name` if it is already known, without sending a request."""
        info = self.dialect.find_model(self.listing, model_name)
        return info.context_length if info and info.context_length else self._context_lengths.get(model_name)

    async def fetch_context_length(self, model_name: str) -> int | None:
        """Return the context length of the loaded model `model_name`, or None if the server lacks it."""
        if model_name not in self._context_lengths:
            length = self.get_context_length(model_name)
            with suppress(ProviderError):
                length = length or await self.dialect.fetch_context_length(self, model_name)
            self._context_lengths[model_name] = length
        return self._context_lengths[model_name]


async def _read_body(chunks: AsyncIterator[bytes]) -> bytes:
    parts, size = [], 0
    async for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
            raise _build_size_error(MAX_RESPONSE_BYTES)
    return b"".join(parts)


async def _read_stream(
    chunks: AsyncIterator[bytes], parser: StreamParser, scope: anyio.CancelScope, timeout_seconds: float
) -> None:
    """Feed `chunks` to `parser`. New events extend the deadline of `scope`, so a live stream continues."""
    clock = asyncio.get_running_loop().time
    size = 0
    extended_at = clock()
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_STREAM_BYTES:
            raise _build_size_error(MAX_STREAM_BYTES)
        # Moving the deadline resets a timer, so it is done only once per 1% of the timeout.
        if parser.feed_chunk(chunk) and (now := clock()) - extended_at > timeout_seconds / 100:
            extended_at = now
            scope.deadline = now + timeout_seconds


def _build_size_error(max_bytes: int) -> ProviderError:
    message = f"The response is over {max_bytes >> 20} MB."
    return ProviderError(ErrorCause.REPLY_TOO_LARGE, message, maybe_billed=True)
