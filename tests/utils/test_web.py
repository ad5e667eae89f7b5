import asyncio
import signal
import subprocess
import sys

import httpx
import pytest
from aiohttp import web

from tts_async.errors import InputError
from tts_async.utils.web import ListenAddress, serve_app

KEY = "a-key-of-this-test"


def build_hello_app():
    async def handle(request):
        return web.Response(text="hello")

    app = web.Application()
    app.router.add_route("*", "/{rest:.*}", handle)
    return app


@pytest.fixture
async def browser():
    async with httpx.AsyncClient(trust_env=False, follow_redirects=True, verify=False) as client:
        yield client


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_non_loopback_address_requires_key(host):
    with pytest.raises(InputError, match="needs a key"):
        ListenAddress(host)
    assert KEY not in repr(ListenAddress(host, key=KEY))


async def test_foreign_host_and_origin_are_rejected(browser):
    async with serve_app(build_hello_app(), ListenAddress()) as url:

        async def post_for_status(**headers):
            return (await browser.post(url, headers=headers)).status_code

        assert url.startswith("http://127.0.0.1:")
        for host in "LOCALHOST:9", "[::1]:9", "127.0.0.1":
            assert await post_for_status(Host=host) == 200
        for host in "site.example", "127.0.0.1.example", "":
            assert await post_for_status(Host=host) == 403
        origins = url, "http://site.example", "null"
        assert [await post_for_status(Origin=origin) for origin in origins] == [200, 403, 403]


async def test_key_is_accepted_as_bearer_or_query_token(browser):
    async with serve_app(build_hello_app(), ListenAddress(key=KEY)) as url:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            assert (await browser.get(f"{url}/?token=wrong", headers=headers)).status_code == 401
        proxy_headers = {"Authorization": f"Bearer {KEY}", "Host": "models.example"}
        assert (await browser.get(url, headers=proxy_headers)).text == "hello"

        response = await browser.get(f"{url}//page?token={KEY}&row=3")
        assert (str(response.url), response.text) == (f"{url}/page?row=3", "hello")
        assert {"HttpOnly", "SameSite=Lax"} <= set(response.history[0].headers["Set-Cookie"].split("; "))
        assert (await browser.post(url, headers={"Origin": "http://127.0.0.1:1"})).status_code == 403


async def test_port_conflict_is_named_and_malformed_request_is_not_logged(caplog):
    async with serve_app(build_hello_app(), ListenAddress()) as url:
        port = int(url.rpartition(":")[2])
        with pytest.raises(InputError, match=f"port {port}"):
            async with serve_app(build_hello_app(), ListenAddress(port=port)):
                pass
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET / HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
    assert KEY not in caplog.text


def test_signal_shuts_down_cleanly():
    code = """
import asyncio, contextlib, sys
from tts_async.utils.web import run_until_signal

@contextlib.asynccontextmanager
async def server():
    asyncio.get_running_loop().call_soon(print, "up")
    yield
    print("closed")

sys.exit(run_until_signal(server()))
"""
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("closed\n", 143)
