import errno
import gzip
import os
import resource
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.models.mocks import (
    MODEL,
    MockRequest,
    MockResponse,
    MockServer,
    create_pool,
    make_chat_response,
    make_delayed_script,
    make_error_response,
    make_response_sequence,
    start_mock_pool,
)
from tts_async.config.endpoint import Endpoint
from tts_async.errors import Halted, InputError
from tts_async.models.credentials import read_api_key
from tts_async.models.errors import ErrorCause, translate_transport_error
from tts_async.models.transport import AiohttpTransport, raise_open_file_limit

KEY = "sk-test-0123456789abcdefghijklmnop"


@pytest.fixture(autouse=True)
def no_inherited_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE", "SSL_CERT_FILE")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(("value", "message"), [("", "export MY_KEY"), ("sk-a\nb", "line break")])
def test_invalid_key_is_rejected_without_being_shown(monkeypatch, value, message):
    monkeypatch.setenv("MY_KEY", value)
    with pytest.raises(InputError, match=message) as raised:
        read_api_key("gpu", Endpoint(serve="simulator", api_key_env="MY_KEY"))
    assert "sk-a" not in str(raised.value)


async def test_key_is_sent_but_redacted_from_errors(monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    events, echo = [], f"\x1b[2JBad header {KEY}, that is {KEY[:20]}..."
    script = make_response_sequence(make_error_response(429, echo), make_error_response(401, echo))
    async with start_mock_pool(
        script, api_key_env="MY_KEY", on_event=lambda *event: events.append(event)
    ) as (server, pool):
        with pytest.raises(InputError) as raised:
            await pool.chat(MockRequest())
    assert f"bearer {KEY}\r\n" in server.header_blocks[0].lower()
    for output in (str(raised.value), events[0][1]["message"]):
        assert "Bad header [key], that is [key]..." in output
        assert "\x1b" not in output


async def test_redirect_is_not_followed():
    async with MockServer() as redirect_target:
        redirect = MockResponse(b"", 307, {"location": f"{redirect_target.url}/chat/completions"})
        async with start_mock_pool(redirect) as (_, pool):
            with pytest.raises(InputError, match=r"endpoints\.gpu\.urls"):
                await pool.chat(MockRequest())
    assert redirect_target.header_blocks == []


async def test_proxy_is_used_except_for_loopback(monkeypatch):
    async with MockServer() as proxy, MockServer() as local_server:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@127.0.0.1:{proxy.port}")
        for url in (local_server.url, f"http://gpu.localhost:{local_server.port}/v1"):
            async with create_pool(url) as pool:
                await pool.chat(MockRequest())
    assert (len(local_server.bodies), len(proxy.bodies)) == (1, 1)
    assert proxy.header_blocks[-1].startswith("POST http://gpu.localhost:")
    assert "proxy-authorization: Basic bWU6cHc=" in proxy.header_blocks[-1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_private_certificate_requires_environment_variable(monkeypatch, tmp_path, variable):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    async with MockServer(ssl=context) as server:
        async with create_pool(server) as pool:
            with pytest.raises(InputError, match="SSL_CERT_FILE"):
                await pool.chat(MockRequest())
        monkeypatch.setenv(variable, str(tmp_path / "cert.pem"))
        async with create_pool(server) as pool:
            assert (await pool.chat(MockRequest())).text == "ok"


@pytest.mark.parametrize(("hard", "allowed"), [(100_000, 10_000), (4096, 3840)])
def test_open_file_limit_is_raised_up_to_hard_limit(monkeypatch, hard, allowed):
    new_limits = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: new_limits.append(limits[0]))
    assert raise_open_file_limit(10_000) == allowed
    assert allowed < new_limits[0] <= hard


@pytest.mark.parametrize(("key", "expected"), [(KEY, "[key]"), ("EMPTY", "EMPTY")])
async def test_key_is_redacted_from_response(monkeypatch, key, expected):
    monkeypatch.setenv("MY_KEY", key)
    async with start_mock_pool(make_chat_response(key, reasoning=key), api_key_env="MY_KEY") as (_, pool):
        result = await pool.chat(MockRequest())
    assert (result.text, result.thinking) == (expected, expected)


def test_key_as_variable_name_is_rejected():
    with pytest.raises(ValueError, match="not the key"):
        Endpoint(serve="simulator", api_key_env="hf_" + "Abc1" * 8)
    assert Endpoint(serve="simulator", api_key_env="my_second_openrouter_api_key").api_key_env


async def test_url_and_extra_body_credentials_are_redacted():
    token, password = "Zq8-xk21Lm0PaA7w", "hunter2-two"
    echo, events = f"{token} {password}", []
    response = MockResponse(make_chat_response(echo, reasoning=echo).body | {"provider": echo, "model": echo})
    async with MockServer(
        make_response_sequence(make_error_response(503, echo), response, make_error_response(404, echo))
    ) as server:
        url = server.url.replace("/v1", f"/{token}/v1")
        request = MockRequest(model=MODEL.model_copy(update={"extra_body": {"auth": {"password": password}}}))
        async with create_pool(
            url, on_event=lambda *event: events.append(event), outage_seconds=0.01
        ) as pool:
            result = await pool.chat(request)
            with pytest.raises(Halted) as raised:
                await pool.chat(request)
            output = f"{result} {events} {raised.value} {pool.get_status()}"
    assert (token in server.header_blocks[-1], password in str(server.bodies[-1])) == (True, True)
    assert (token in output, password in output, result.text) == (False, False, "[key] [key]")


async def test_transport_supports_httpx_client():
    response = MockResponse(gzip.compress(b"hello"), 201, {"x-id": "7", "content-encoding": "gzip"})
    async with (
        MockServer(response) as server,
        httpx.AsyncClient(transport=AiohttpTransport(), auth=("me", "pw")) as client,
    ):
        response = await client.post(f"{server.url}/x?a=1", json={"b": 2}, headers={"x-mine": "yes"})
        server.script = make_delayed_script(60)
        with pytest.raises(httpx.ReadTimeout):
            await client.post(server.url, json={}, timeout=httpx.Timeout(20, read=0.05))
        with pytest.raises(httpx.LocalProtocolError):
            await client.get(server.url, headers={"x-mine": "a\nb"})
    assert (response.status_code, response.headers["x-id"], response.text) == (201, "7", "hello")
    assert all(
        part in server.header_blocks[0] for part in ("POST /v1/x?a=1 ", "x-mine: yes", "Basic bWU6cHc=")
    )
    assert server.bodies[0] == {"b": 2}


async def test_open_file_limit_is_not_an_outage(monkeypatch):
    def fail_to_create_socket(address):
        raise OSError(errno.EMFILE, "a message in any language")

    monkeypatch.setattr("tts_async.models.transport._create_keepalive_socket", fail_to_create_socket)
    async with MockServer() as server, httpx.AsyncClient(transport=AiohttpTransport()) as client:
        with pytest.raises(httpx.ConnectError) as raised:
            await client.get(server.url)
    assert translate_transport_error(raised.value).cause is ErrorCause.CROWDED
