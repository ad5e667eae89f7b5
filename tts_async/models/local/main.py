"""The subprocess of `serve_local`. It downloads the models, prints a port, and serves them."""

import json
import multiprocessing.forkserver
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from tts_async.utils.hub import configure_hub

# Excludes pickled weights and the repository's code.
_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


def download_models(model_names: Iterable[str]) -> None:
    """Download to the Hugging Face cache each of `model_names` that is not a local directory."""
    configure_hub()
    for name in model_names:
        if not Path(name).is_dir():
            repository, _, revision = name.partition("@")
            snapshot_download(repository, revision=revision or None, allow_patterns=_DOWNLOAD_PATTERNS)


def main(precisions: dict[str, str]) -> None:
    download_models(precisions)
    constants.HF_HUB_OFFLINE = True
    os.environ["HF_HUB_OFFLINE"] = "1"
    if len(precisions) > 1:
        # Every model may use all cores. Waiting threads must sleep: spinning would starve the other models.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if multiprocessing.get_start_method() == "forkserver":
        # Importing transformers takes seconds. The models share one import, which overlaps with ours.
        multiprocessing.set_forkserver_preload(["tts_async.models.local.serving"])
        multiprocessing.forkserver.ensure_running()
    from tts_async.models.local.serving import LoopbackServe

    LoopbackServe(precisions)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
