import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.harness import JobHarness
from tests.real_servers import install, launch


def _install_ollama():
    install.install_conda_package(install.OLLAMA, "ollama")
    install.download_weights()
    launch.convert_weights()


@pytest.fixture(scope="session")
def require_servers():
    """A function that waits for servers to be installed. A failed install skips, or fails in CI."""
    with ThreadPoolExecutor(1) as vllm_thread, ThreadPoolExecutor(1) as other_thread:
        installs = {
            "vllm": vllm_thread.submit(install.install_vllm),
            "ollama": other_thread.submit(_install_ollama),
        }
        installs["llama.cpp"] = other_thread.submit(install.install_conda_package, install.LLAMA, "llama.cpp")

        def wait_for_installs(*servers):
            for server in servers:
                try:
                    installs[server].result()
                except install.NotInstalled as error:
                    if os.environ.get("CI"):
                        raise
                    pytest.skip(f"{server} cannot be installed: {error}")

        yield wait_for_installs


@pytest.fixture
def make_harness(tmp_path):
    """A function that builds a job on a real server, whose two model `names` become `a` and `b`."""

    def build_harness(url, names, *, max_tokens, endpoint="", **settings):
        harness = JobHarness(tmp_path, SimpleNamespace(url=url))
        harness.write_problems(settings.pop("problems", 1), question="What is {} + 17? Explain.")
        harness.write_job(**settings)
        for placeholder, name in zip(("model-a", "model-b"), names, strict=True):
            harness.edit_job(placeholder, name)
        harness.edit_job("max_tokens = 100", f"max_tokens = {max_tokens}")
        harness.edit_job("max_concurrency", f"{endpoint}\nmax_concurrency")
        return harness

    return build_harness
