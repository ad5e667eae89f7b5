import os
import socket

import httpx
import pytest
from aiohttp import web

from tts_async.utils import socket_owner
from tts_async.utils.web import ListenAddress, serve_app


@pytest.mark.parametrize("check", [socket_owner.is_own_connection, socket_owner._search_own_processes])
def test_only_open_socket_of_this_user_is_own(check, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        addresses = client.getsockname(), server.getsockname()
        assert check(*addresses)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert not check(*addresses)
        client.close()
        assert not check(*addresses)


@pytest.mark.parametrize(("key", "expected_status"), [(None, 403), ("secret", 200)])
async def test_other_user_needs_key(monkeypatch, key, expected_status):
    async def get_page(request):
        return web.Response()

    app = web.Application()
    app.router.add_get("/", get_page)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    async with (
        serve_app(app, ListenAddress(key=key)) as url,
        httpx.AsyncClient(trust_env=False, verify=False) as client,
    ):
        response = await client.get(url, headers={"Authorization": "Bearer secret"})
    assert response.status_code == expected_status
