"""An httpx transport on aiohttp's connections and parser, which stay cheap with 10,000 open requests.

Existing aiohttp transports for httpx report a connection that is lost after sending as a ConnectError. Here
ConnectError means that nothing was sent, which the budget relies on.

This module writes requests directly to aiohttp's internal protocol object, so pyproject.toml bounds aiohttp
to one minor version. The same transport on the public `aiohttp.ClientSession` made `generate` use 19% more
CPU time: 1.61 against 1.35 ms per call, in five interleaved runs of 10,000 calls with 1,024 in flight on
aiohttp 3.14.5. The CPU time per streamed chunk was the same.
"""

import asyncio
import errno
import ipaddress
import math
import re
import resource
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import cast
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
import yarl
from aiohttp.connector import Connection
from aiohttp.http_exceptions import HttpProcessingError

from tts_async.errors import InputError
from tts_async.models.errors import OpenFileLimitError
from tts_async.utils.certificates import CA_VARIABLES, list_ca_bundles

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
# OSError includes TimeoutError.
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError, OSError)
_RESERVED_FILE_DESCRIPTORS = 256  # For everything other than connections.

# Batched reading of streams.
_SMALL_CHUNK_BYTES = 48 << 10  # After a larger chunk, the next read is not delayed.
_STREAMS_FOR_FULL_DELAY = 256  # With fewer open streams, the delay is proportionally shorter.
_MAX_DELAY_FRACTION = 0.1  # Of the request's elapsed time.
_MIN_DELAY_SECONDS = 1 / 32
_TIMER_TOLERANCE_SECONDS = 0.002


class AiohttpTransport(httpx.AsyncBaseTransport):
    """A transport that honours each request's headers and timeouts, and the environment's proxy.

    If a request has the extension `batch_seconds`, a slowly arriving body is read in batches up to that many
    seconds apart. Otherwise, waking for each token of a stream costs more CPU time than everything else.
    """

    def __init__(self, urls: Iterable[str] = ()) -> None:
        """Raise InputError now, not at the first request, if the proxy or CA file for `urls` is unusable."""
        self._connector: aiohttp.TCPConnector | None = None
        self._open_streams: set[_ResponseBody] = set()
        self._get_ssl_context = cache(_create_ssl_context)
        self._origins: dict[tuple[str, str, int | None], aiohttp.ClientRequest] = {}
        for url in map(httpx.URL, urls):
            self._get_proxy_and_ssl(url)

    def _get_proxy_and_ssl(self, url: httpx.URL) -> tuple[str | None, ssl.SSLContext | bool]:
        """Return aiohttp's `proxy` and `ssl` arguments for `url`. True is the default of `ssl`."""
        ssl_argument = self._get_ssl_context() if url.scheme == "https" else True
        return _find_proxy(url), ssl_argument

    def _get_origin(self, url: httpx.URL) -> aiohttp.ClientRequest:
        """Return a request that tells the connector how to reach the server of `url`. It is never sent."""
        if (key := (url.scheme, url.host, url.port)) not in self._origins:
            proxy, ssl_context = self._get_proxy_and_ssl(url)
            self._origins[key] = aiohttp.ClientRequest(
                "GET",
                yarl.URL(f"{url.scheme}://{url.netloc.decode()}"),
                proxy=yarl.URL(proxy) if proxy else None,
                ssl=ssl_context,
                loop=asyncio.get_running_loop(),
            )
        return self._origins[key]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._connector = self._connector or aiohttp.TCPConnector(
            limit=0,
            happy_eyeballs_delay=None,  # Racing addresses takes several tasks for each new connection.
            keepalive_timeout=2,  # vLLM closes idle sockets after 5 seconds, so ours must close first.
            socket_factory=_create_keepalive_socket,
        )
        origin = self._get_origin(request.url)
        timeouts = request.extensions.get("timeout", {})
        start_time = time.monotonic()
        connection = await _open_connection(self._connector, origin, timeouts.get("connect"))
        try:
            protocol = connection.protocol
            assert protocol is not None
            protocol.set_response_params(
                skip_payload=request.method == "HEAD",
                read_until_eof=True,
                auto_decompress=False,  # In httpx, the reader of the body decompresses it.
                read_timeout=timeouts.get("read"),
            )
            await _write_request(connection, request, origin)
            protocol.start_timeout()
            head, content = await protocol.read()
            while head.code < 200:  # Skip informational responses, such as 100 Continue.
                head, content = await protocol.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, _NETWORK_ERRORS):
                raise _translate_read_error(error) from None
            raise
        batch_seconds = request.extensions.get("batch_seconds", 0.0)
        body = _ResponseBody(connection, content, start_time, batch_seconds, self._open_streams)
        return httpx.Response(head.code, headers=head.raw_headers, stream=body)

    async def aclose(self) -> None:
        if self._connector:
            await self._connector.close()


async def _open_connection(
    connector: aiohttp.TCPConnector, origin: aiohttp.ClientRequest, timeout_seconds: float | None
) -> Connection:
    """Return a connection to `origin`. Raise httpx.ConnectError, which means that nothing was sent."""
    while True:
        start_time = time.monotonic()
        try:
            return await connector.connect(origin, [], _get_connect_timeout(timeout_seconds))
        except aiohttp.ClientHttpProxyError as error:  # Its message contains the proxy's password.
            raise httpx.ConnectError(f"the proxy returned HTTP {error.status}") from None
        except _NETWORK_ERRORS as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise OpenFileLimitError(str(error)) from None
            # A timeout that fires this late shows only that our event loop was blocked, so try again.
            elapsed = time.monotonic() - start_time
            is_late = timeout_seconds and elapsed > max(1.3 * timeout_seconds, timeout_seconds + 0.1)
            if not (is_late and isinstance(error, TimeoutError)):
                raise httpx.ConnectError(str(error) or f"connecting to {origin.host} timed out") from None


@lru_cache(16)
def _get_connect_timeout(seconds: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=seconds)


async def _write_request(
    connection: Connection, request: httpx.Request, origin: aiohttp.ClientRequest
) -> None:
    """Serialize `request` as HTTP/1.1, and send it on `connection` with one write."""
    target, headers = request.url.raw_path, request.headers.raw
    if origin.proxy and not origin.is_ssl():  # For TLS, the connector has already opened a tunnel.
        target = str(request.url).encode()
        if authorization := origin.headers.get("proxy-authorization"):
            headers.append((b"proxy-authorization", authorization.encode()))
    header_block = b"\r\n".join(map(b": ".join, headers))
    # The only line breaks must be the CRLF between each two headers.
    if header_block.count(b"\n") + header_block.count(b"\r") > 2 * len(headers[1:]):
        raise httpx.LocalProtocolError("A header contains a line break.")
    if b"Transfer-Encoding: chunked" in header_block:
        raise httpx.LocalProtocolError("The body must have a Content-Length.")
    parts = [b"%b %b HTTP/1.1\r\n%b\r\n\r\n" % (request.method.encode(), target, header_block)]
    async for part in cast(httpx.AsyncByteStream, request.stream):
        parts.append(part)
    if (transport := connection.transport) is None or transport.is_closing():
        raise aiohttp.ServerDisconnectedError
    transport.write(b"".join(parts))


class _ResponseBody(httpx.AsyncByteStream):
    """A response body. Closing it releases the connection."""

    def __init__(
        self,
        connection: Connection,
        content: aiohttp.StreamReader,
        start_time: float,
        batch_seconds: float,
        open_streams: set[_ResponseBody],
    ) -> None:
        self._connection, self._content = connection, content
        self._start_time, self._batch_seconds = start_time, batch_seconds
        self._is_slow = False
        self._open_streams = open_streams
        if batch_seconds:
            open_streams.add(self)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        content = self._content
        if content.at_eof():
            raise StopAsyncIteration
        try:
            if self._is_slow and not content.is_eof():
                await self._delay_reading()
            chunk = await content.readany()
        except _NETWORK_ERRORS as error:
            raise _translate_read_error(error) from None
        self._is_slow = bool(self._batch_seconds) and len(chunk) < _SMALL_CHUNK_BYTES
        return chunk

    async def _delay_reading(self) -> None:
        """Let data accumulate in the socket, for a time that is short relative to the request's duration."""
        now = time.monotonic()
        # A few streams cost too little CPU time to justify a delay.
        load = min(1.0, len(self._open_streams) / _STREAMS_FOR_FULL_DELAY)
        delay = min(self._batch_seconds * load, (now - self._start_time) * _MAX_DELAY_FRACTION)
        transport = self._connection.transport
        if delay < _MIN_DELAY_SECONDS or transport is None or transport.is_closing():
            return
        # A paused TLS transport keeps reading its socket until its internal buffer is full.
        limit_tls_buffer = getattr(transport, "set_read_buffer_limits", lambda *_: None)
        # Streams wake together at multiples of a power of two, so the event loop wakes less often.
        period = 2.0 ** math.floor(math.log2(delay))
        wake_time = math.floor((now + _TIMER_TOLERANCE_SECONDS) / period + 1) * period
        transport.pause_reading()
        limit_tls_buffer(1, 0)  # The high and low water marks, in bytes.
        try:
            await asyncio.sleep(wake_time - now)
        finally:
            if not transport.is_closing():
                limit_tls_buffer()
                transport.resume_reading()

    async def aclose(self) -> None:
        self._open_streams.discard(self)
        transport = self._connection.transport
        if transport and transport.get_write_buffer_size():  # The server did not read the whole request.
            self._connection.close()
        # If the response is unfinished, this closes the connection, which stops the generation.
        self._connection.release()


def _translate_read_error(error: BaseException) -> httpx.TransportError:
    """Return the httpx exception for an `error` that occurred after the request may have been sent."""
    exception_type = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
    return exception_type(str(error) or type(error).__name__)


def _create_keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Return a socket with TCP keep-alive, which detects a host that disappears during a long generation."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    return sock


def _find_proxy(url: httpx.URL) -> str | None:
    """Return the environment's proxy for `url`. aiohttp's `trust_env` would use a thread per request."""
    if _LOOPBACK.fullmatch(url.host) or proxy_bypass(url.netloc.decode()):
        return None
    proxies = getproxies()
    for entry in proxies.get("no", "").split(","):  # `proxy_bypass` does not match ranges such as 10.0.0.0/8.
        with suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy:
        return None
    if proxy.startswith("socks"):
        raise InputError("SOCKS proxies are not supported. Set HTTPS_PROXY and HTTP_PROXY to an HTTP proxy.")
    return proxy if "://" in proxy else f"http://{proxy}"


def _create_ssl_context() -> ssl.SSLContext:
    try:
        context = httpx.create_ssl_context(trust_env=False)
        context.load_default_certs()
        for bundle in list_ca_bundles():
            context.load_verify_locations(bundle)
    except OSError as error:
        raise InputError(
            f"Cannot load the CA certificates: {error}\nCheck {', '.join(CA_VARIABLES)}."
        ) from None
    return context


def raise_open_file_limit(connection_count: int) -> int:
    """Raise this process's open-file limit for `connection_count` connections, and return how many fit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return connection_count
    # Other pools may need all of the current limit, and idle sockets count too.
    new_limit = soft_limit + 2 * connection_count + _RESERVED_FILE_DESCRIPTORS
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(new_limit, hard_limit)
    with suppress(ValueError, OSError):  # The real maximum on macOS is below its reported hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
        soft_limit = new_limit
    return min(connection_count, max(soft_limit - _RESERVED_FILE_DESCRIPTORS, soft_limit // 4))
