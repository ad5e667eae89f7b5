"""Installing each peer in a separate environment, outside the project, and running it."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pooch

from benchmarks.harness import Measurement, measure_command

_OFFLINE_ENVIRONMENT = {
    "CURATOR_DISABLE_RICH_DISPLAY": "1",
    "CURATOR_VIEWER": "0",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TELEMETRY_ENABLED": "false",
}


@dataclass(frozen=True)
class Peer:
    name: str
    requirements: tuple[str, ...]
    slow: bool = True  # Given fewer calls, to keep the benchmark short.
    streams: bool = False
    skip_dependencies: bool = False  # If set, only `requirements` are installed.
    python: str = sys.executable  # The command that creates its environment.

    @property
    def label(self) -> str:
        return f"{self.name} {self.requirements[0].partition('==')[2]}"

    def has_interpreter(self) -> bool:
        """Return whether `python` runs; a pyenv shim is on PATH even where it does not work."""
        try:
            return (
                subprocess.run([self.python, "-c", "import ensurepip"], capture_output=True).returncode == 0
            )
        except FileNotFoundError:
            return False

    def install(self) -> Path:
        """Create the environment if necessary, and return its interpreter."""
        directory = Path(pooch.os_cache("tts-async")) / "peers" / self.name
        python = directory / "bin/python"
        marker = directory / "installed.txt"
        expected = " ".join(self.requirements)
        if not marker.exists() or marker.read_text() != expected:
            print(f"Installing {expected} in {directory}", file=sys.stderr)
            subprocess.run([self.python, "-m", "venv", "--clear", directory], check=True)
            package, *dependencies = self.requirements
            for step in (
                [dependencies, ["--no-deps", package]] if self.skip_dependencies else [self.requirements]
            ):
                subprocess.run([python, "-m", "pip", "install", "-q", *step], check=True, stdout=sys.stderr)
            marker.write_text(expected)
        return python

    def build_command(self, url: str, number: int) -> list[str | Path]:
        script = Path(__file__).with_name(f"with_{self.name.replace('-', '_')}.py")
        return [self.install(), script, url, str(number)]

    def build_environment(self, directory: Path) -> dict[str, str]:
        """Return variables without the user's keys or proxies, and with `directory` as the home."""
        return {"PATH": os.defpath, "HOME": str(directory), **_OFFLINE_ENVIRONMENT}

    async def run(self, directory: Path, url: str, in_flight: int, *arguments: str) -> Measurement:
        return await measure_command(
            [*self.build_command(url, in_flight), *arguments], directory, self.build_environment(directory)
        )


PEERS = (
    Peer("lm-eval", ("lm-eval[api]==0.4.13",), slow=False),
    # Its `inference` extra would bring vLLM and CUDA, which an outside endpoint does not need.
    Peer("datatrove", ("datatrove==0.10.1", "aiofiles", "aiosqlite", "httpx", "orjson", "pyyaml", "xxhash")),
    # It pins pandas 2.2.2, which has no build for Python 3.13 or newer.
    Peer("curator", ("bespokelabs-curator==0.1.31",), python="python3.12"),
    Peer("inspect-ai", ("inspect-ai==0.3.299", "openai"), streams=True),
)

ITS_HUB = Peer("its-hub", ("its-hub[iaas]==1.2.0", "uvloop", "httptools"))
# Its full requirements bring torch, CUDA and a browser driver, which its proxy does not import.
OPTILLM = Peer(
    "optillm",
    (
        *("optillm==0.4.0", "aiohttp", "cerebras_cloud_sdk", "flask", "httpx", "math-verify", "networkx"),
        *("numpy", "openai", "pyyaml", "z3-solver<=4.15.4.0"),
    ),
    skip_dependencies=True,
)
