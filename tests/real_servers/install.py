"""Installation of vLLM, Ollama and llama.cpp, once each, in the user's cache directory."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from platformdirs import user_cache_path

from tts_async.utils.hub import configure_hub

CACHE_DIRECTORY = Path(os.environ.get("TTS_ASYNC_SERVERS") or user_cache_path("tts-async") / "servers")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_VERSION = "0.36.0"  # modelled_gpu.py uses its private executor interface.
VLLM, OLLAMA, LLAMA, WEIGHTS = (
    CACHE_DIRECTORY / name for name in (f"vllm-{VLLM_VERSION}", "ollama", "llama", "weights")
)
_GPU_REQUIREMENTS = re.compile(
    r"torch|PyNvVideoCodec|flashinfer|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)
# vLLM needs a configuration and a tokenizer, and its reasoning parsers need these two tokens.
_SAVE_CONFIG_SCRIPT = f"""
from transformers import AutoConfig, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
tokenizer.add_tokens(["<think>", "</think>"])
config = AutoConfig.from_pretrained("{MODEL}", vocab_size=len(tokenizer), max_position_embeddings=131072)
for directory in "model", "other-model":
    tokenizer.save_pretrained(directory)
    config.save_pretrained(directory)
"""


class NotInstalled(Exception):
    pass


def run_install_step(*command, **options):
    try:
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=900, **options
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotInstalled(str(error)) from None
    if result.returncode:
        raise NotInstalled(f"{command[0]} failed: {result.stderr[-1000:]}")


def install_once(directory, populate):
    if not (directory / ".installed").exists():
        shutil.rmtree(directory, ignore_errors=True)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        populate()
        (directory / ".installed").touch()


def install_vllm():
    """Install the official wheel, without the requirements that only a GPU needs."""

    def populate():
        run_install_step(sys.executable, "-m", "venv", VLLM)
        pip = VLLM / "bin/pip"
        run_install_step(pip, "download", "--no-deps", "-d", VLLM, f"vllm=={VLLM_VERSION}")
        (wheel,) = VLLM.glob("vllm-*.whl")
        metadata = zipfile.Path(wheel, f"vllm-{VLLM_VERSION}.dist-info/METADATA").read_text("utf-8")
        requirements = re.findall(r"^Requires-Dist: (.*)", metadata, re.MULTILINE)
        requirements = [
            requirement
            for requirement in requirements
            if "extra ==" not in requirement and not _GPU_REQUIREMENTS.match(requirement)
        ]
        run_install_step(pip, "install", "--no-compile", "torch>=2.16", *requirements)
        run_install_step(pip, "install", "--no-compile", "--no-deps", wheel)
        wheel.unlink()
        configure_hub()
        run_install_step(VLLM / "bin/python", "-c", _SAVE_CONFIG_SCRIPT, cwd=VLLM)

    install_once(VLLM, populate)


def install_conda_package(directory, package):
    install_once(
        directory,
        lambda: run_install_step(
            "micromamba", "create", "-y", "-p", directory, "-c", "conda-forge", f"{package}=*=cpu*"
        ),
    )


def download_weights():
    def populate():
        from huggingface_hub import snapshot_download

        configure_hub()
        try:
            snapshot_download(
                MODEL, local_dir=WEIGHTS, allow_patterns=["*.json", "*.txt", "model.safetensors"]
            )
        except Exception as error:
            raise NotInstalled(f"{MODEL}: {error}") from None

    install_once(WEIGHTS, populate)


if __name__ == "__main__":
    install_vllm()
