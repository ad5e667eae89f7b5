"""Real model servers on loopback, and their metrics."""

import json
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.real_servers import install

_CHATML = """TEMPLATE \"""{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
\"""
"""
# Ollama's models, which differ in a setting. The last ignores temperature.
OLLAMA_MODELS = {"one": "top_k 40", "two": "top_k 100", "greedy": "top_k 1"}

CHAT_TEMPLATE = Path(__file__).with_name("chat_template.jinja")
METHODS = Path(__file__).with_name("methods.py")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class ServerProcess:
    """A server that runs within a `with` block, and can be killed and restarted on the same port."""

    def __init__(self, command, port, log, *, health="/health", env=None, cwd=None):
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}/v1", log
        self._command, self._health, self._cwd = list(map(str, command)), health, cwd
        inherited = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        self._env = inherited | {name: str(value) for name, value in (env or {}).items()}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self._cwd, env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def kill(self):
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def wait_until_ready(self):
        deadline = time.monotonic() + 600
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.get(self._health).status_code == 200:
                    return self
            time.sleep(0.25)
        raise RuntimeError(f"{self._command[0]} did not start:\n{self.log.read_text()[-3000:]}")

    def get(self, path):
        return httpx.get(self.url.removesuffix("/v1") + path, trust_env=False, verify=False)

    def read_counters(self):
        """Return the counters of /metrics. One with a finish reason is also added under that reason."""
        counters = Counter()
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                counters[sample.name.partition(":")[2]] += sample.value
                counters[sample.labels.get("finished_reason")] += sample.value
        return counters


def make_vllm_server(log, *arguments, model="model", port=None, **gpu):
    """Return a vLLM server without weights. `gpu` has the fields of `modelled_gpu.Settings`."""
    port = port or find_free_port()
    command = [
        *(install.VLLM / "bin/vllm", "serve", model, "--host", "127.0.0.1", "--port", port),
        *("--served-model-name", "alpha", "beta", "--additional-config", json.dumps(gpu)),
        *(
            "--distributed-executor-backend",
            "modelled_gpu.ModelledGpu",
            "--enforce-eager",
            "--block-size",
            16,
        ),
        *("--max-num-seqs", 256, "--max-num-batched-tokens", 8192, "--max-model-len", 8192),
        *("--generation-config", "vllm", "--enable-prompt-tokens-details", *arguments),
    ]
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": 1,
        "DO_NOT_TRACK": 1,
        "HF_HUB_OFFLINE": 1,
        "OMP_NUM_THREADS": 1,
        "PYTHONPATH": Path(__file__).parent,
    }
    return ServerProcess(command, port, log, env=env, cwd=install.VLLM)


def _build_ollama_env(port):
    return {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "HOME": str(install.CACHE_DIRECTORY / "models"),
        "OLLAMA_CONTEXT_LENGTH": "512",
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }


def make_ollama_server(log):
    port = find_free_port()
    return ServerProcess(
        [install.OLLAMA / "bin/ollama", "serve"], port, log, health="/", env=_build_ollama_env(port)
    )


def convert_weights():
    """Convert the weights to a GGUF file with Ollama. llama.cpp serves the same file."""

    def create_models():
        directory.mkdir()
        with make_ollama_server(directory / "create.log") as server:
            source, env = install.WEIGHTS, os.environ | _build_ollama_env(server.wait_until_ready().port)
            for name, setting in OLLAMA_MODELS.items():
                file = directory / "Modelfile"
                file.write_text(f"FROM {source}\nPARAMETER num_thread 1\nPARAMETER {setting}\n{_CHATML}")
                install.run_install_step(install.OLLAMA / "bin/ollama", "create", name, "-f", file, env=env)
                source = name

    install.install_once(directory := install.CACHE_DIRECTORY / "models", create_models)


def build_llama_command(port, alias):
    gguf = max((install.CACHE_DIRECTORY / "models").rglob("sha256-*"), key=lambda path: path.stat().st_size)
    return [
        *(
            install.LLAMA / "bin/llama-server",
            "-m",
            gguf,
            "--alias",
            alias,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        ),
        *("-t", 1, "-c", 2048, "-np", 2, "--metrics", "--chat-template-file", CHAT_TEMPLATE),
    ]


def make_llama_server(log, alias):
    port = find_free_port()
    return ServerProcess(build_llama_command(port, alias), port, log)
