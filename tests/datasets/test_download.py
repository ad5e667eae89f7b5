import os
import shutil
import threading
from dataclasses import replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.datasets import samples
from tts_async.config.benchmark import Benchmark
from tts_async.datasets import arc
from tts_async.datasets.builtin import BUILTINS
from tts_async.datasets.download import get_cache_directory
from tts_async.datasets.loader import load_problems
from tts_async.errors import InputError
from tts_async.utils.hub import MAX_TIMEOUT_SECONDS


class FileHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def load_amo(server, tmp_path, monkeypatch):
    """A function that loads amo_bench from the local server."""
    content = server.files["/amo"] = samples.write_amo(tmp_path).read_bytes()
    builtin = BUILTINS["amo_bench"]
    download = replace(builtin.download, url=f"{server.url}/amo", sha256=sha256(content).hexdigest())
    monkeypatch.setitem(BUILTINS, "amo_bench", replace(builtin, download=download))
    return lambda: load_problems("b", Benchmark(builtin="amo_bench"))


def test_download_is_cached(server, load_amo):
    first = load_amo()
    server.files.clear()
    assert [problem.id for problem in first] == ["1", "2"]
    assert load_amo() == first


def test_corrupt_cache_is_downloaded_again(load_amo):
    first = load_amo()
    BUILTINS["amo_bench"].download.path.write_bytes(b"damaged")
    assert load_amo() == first


@pytest.mark.parametrize(("content", "message"), [(b"changed", "expected SHA-256"), (b"", "404")])
def test_invalid_download_is_not_cached(server, load_amo, content, message):
    server.files["/amo"] = content
    with pytest.raises(InputError, match=f"{message}.*path"):
        load_amo()
    assert not list(get_cache_directory().iterdir())


def test_arc_is_verified_by_task_contents(server, tmp_path, monkeypatch):
    directory, builtin = samples.write_arc(tmp_path), BUILTINS["arc_agi_1"]
    download = replace(builtin.download, url=f"{server.url}/arc")
    monkeypatch.setitem(
        BUILTINS, "arc_agi_1", replace(builtin, download=download, tasks_sha256=arc.hash_tasks(directory))
    )
    complete = Path(shutil.make_archive(tmp_path / "complete", "zip", directory)).read_bytes()
    (directory / "data/evaluation/task1.json").unlink()
    partial = Path(shutil.make_archive(tmp_path / "partial", "zip", directory)).read_bytes()

    for invalid_content in (b"<html>Sign in</html>", partial, complete.replace(b"PK\x03\x04", b"????")):
        server.files["/arc"] = invalid_content
        with pytest.raises(InputError, match="expected SHA-256"):
            load_problems("b", Benchmark(builtin="arc_agi_1"))
    server.files["/arc"] = complete
    problems = load_problems("b", Benchmark(builtin="arc_agi_1"))
    assert [problem.id for problem in problems] == ["task0", "task1"]


@pytest.mark.parametrize("timeout_variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_hub_path_is_downloaded_despite_oversized_timeout(server, tmp_path, monkeypatch, timeout_variable):
    monkeypatch.setenv(timeout_variable, "1500000000")
    monkeypatch.setattr(constants, timeout_variable, 1_500_000_000)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.files["/datasets/me/sums/resolve/v1/data/test.csv"] = b"problem,answer\nWhat is 1 + 1?,2\n"

    (problem,) = load_problems("b", Benchmark(path="hf://datasets/me/sums@v1/data/test.csv"))
    assert (problem.question, problem.gold) == ("What is 1 + 1?", "2")
    assert os.environ[timeout_variable] == str(MAX_TIMEOUT_SECONDS)  # Child processes download too.
    for path in ("hf://datasets/me/sums", "hf://datasets/me/sums/absent.csv"):
        with pytest.raises(InputError, match="cannot be downloaded"):
            load_problems("b", Benchmark(path=path))
