"""Code shared by the HTTP servers: binding, access control, startup and shutdown."""

import asyncio
import hmac
import ipaddress
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

import anyio
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from tts_async.errors import InputError
from tts_async.utils.socket_owner import is_own_connection

LOOPBACK = "127.0.0.1"
_BACKLOG = 4096  # aiohttp's default of 128 drops connections that arrive in a burst.
_OTHER_USER_MESSAGE = (
    "Without a key, this server accepts only the user who started it. For another user or a proxy, start "
    "`view` with --token, or `serve` with TTS_ASYNC_API_KEY."
)

_log = logging.getLogger(__name__)
# Do not log malformed requests: they already get a 400 response, and their text may contain a key.
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


@dataclass(frozen=True)
class ListenAddress:
    """The address to listen on, and the key that clients must send. Port 0 selects a free port."""

    host: str = LOOPBACK
    port: int = 0
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.key or is_loopback(self.host)):
            raise InputError(f"Other machines can reach {self.host!r}, so the server needs a key.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@asynccontextmanager
async def serve_app(
    app: web.Application, address: ListenAddress, grace_seconds: float = 1.0
) -> AsyncIterator[str]:
    """Serve `app` on `address`, and yield its URL. A handler is cancelled when its client disconnects.

    The middlewares of `app` wrap the access check, so they can reformat its errors. On exit, its
    `on_shutdown` callbacks run first, and open requests then have `grace_seconds` to finish.
    """
    app.middlewares.append(_create_access_middleware(address.key))
    runner = web.AppRunner(
        app, handler_cancellation=True, shutdown_timeout=grace_seconds, access_log=None, logger=_log
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port, backlog=_BACKLOG).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {address.host}, port {address.port}: {error}\n"
                "Check --host, or choose another --port; 0 selects a free port."
            ) from None
        host, port = runner.addresses[0][:2]
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def run_until_signal(server: AbstractAsyncContextManager[object]) -> int:
    """Run the context `server` until SIGINT or SIGTERM, and return the exit code for that signal.

    A second signal, or a signal before `server` has started, exits the process immediately.
    """

    async def main() -> int:
        loop, is_serving = asyncio.get_running_loop(), False
        received_signal: asyncio.Future[int] = loop.create_future()

        def handle_signal(signal_number: int, _: object) -> None:
            nonlocal is_serving
            if not is_serving:
                os._exit(128 + signal_number)
            is_serving = False
            loop.call_soon_threadsafe(received_signal.set_result, signal_number)

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, handle_signal)
        async with server:
            is_serving = True
            await received_signal
        return 128 + received_signal.result()

    return uvloop.run(main())


def _create_access_middleware(key: str | None) -> Middleware:
    """Return a middleware that rejects cross-site requests, and those without `key` or from another user.

    Without a `key`, the server listens on loopback, and only this process's user may connect.
    A program sends `key` as a bearer token. A browser sends it once as `?token=`, and receives a cookie.
    """

    own_connections = WeakSet[object]()  # Identified by their tasks.

    def require_own_connection(request: web.Request) -> None:
        if request.task not in own_connections:
            peer, local = request.get_extra_info("peername"), request.get_extra_info("sockname")
            if not (peer and local and is_own_connection(peer[:2], local[:2])):
                raise web.HTTPForbidden(text=_OTHER_USER_MESSAGE)
            own_connections.add(request.task)

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not key:
            _require_loopback_host(request)
            _require_same_origin(request)
            require_own_connection(request)
        elif not _has_bearer_token(request, key):
            _require_same_origin(request)
            _require_key_cookie(request, key)
        return await handler(request)

    return check_access


def _matches_key(candidate: str, key: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), key.encode(errors="replace"))


def _has_bearer_token(request: web.Request, key: str) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _matches_key(token.strip(), key)


def _require_loopback_host(request: web.Request) -> None:
    """Reject a Host header other than loopback, which stops a web page that uses DNS rebinding.

    A server with a key skips this check: a proxy needs other host names, and such a page lacks the key.
    """
    host = request.headers.get("Host", "")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(hostname):
        raise web.HTTPForbidden(
            text="Without a key, this server accepts only the host localhost or 127.0.0.1."
        )


def _require_same_origin(request: web.Request) -> None:
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != request.headers.get("Host", ""):
        raise web.HTTPForbidden(text="This server rejects requests from other sites' pages.")


def _require_key_cookie(request: web.Request, key: str) -> None:
    """Reject a request without `key` in its cookie. With `?token=KEY`, set that cookie and redirect."""
    port = request.get_extra_info("sockname", ("", 0))[1]
    cookie_name = f"tts-async-{port}"  # Cookies are shared between the ports of a host.
    if request.method == "GET" and _matches_key(request.query.get("token", ""), key):
        target = request.rel_url.without_query_params("token")
        # With two leading slashes, the location would name a host.
        redirect = web.HTTPSeeOther("/" + str(target).lstrip("/"))
        # A SameSite=Strict cookie is not sent after a link from another site, such as a notebook.
        redirect.set_cookie(cookie_name, key, httponly=True, samesite="Lax")
        raise redirect
    if not _matches_key(request.cookies.get(cookie_name, ""), key):
        raise web.HTTPUnauthorized(text="This server needs its key.", headers={"WWW-Authenticate": "Bearer"})
