"""`transformers serve`, configured for sampling from small models on a CPU."""

import multiprocessing
import os
import socket
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import canonical_model_id

from tts_async.models.local.pacing import BatchPacer
from tts_async.models.local.quantization import quantize_model
from tts_async.models.local.runner import BatchingRunner


class SamplingLoader(model_manager.ModelLoader):  # type: ignore[misc]
    """A loader that gives each model its precision from `precisions`, and enables sampling.

    By default, most small models are decoded greedily whatever the request, which creates false attractors.
    """

    def __init__(self, precisions: dict[str, str]) -> None:
        super().__init__("cpu", attn_implementation="sdpa")
        self._precisions = {canonical_model_id(name): precision for name, precision in precisions.items()}
        self._pacer = BatchPacer()

    def load_config(self, model_id: str) -> Any:
        config, defaults = super().load_config(model_id)
        defaults.update(do_sample=True, temperature=1.0, top_p=1.0)
        return config, defaults

    def load_model_and_processor(self, model_id: str, **options: Any) -> Any:
        """Load `model_id`. This runs in that model's process, on a copy of this loader."""
        model_manager.CBGenerateRunner = partial(BatchingRunner, pacer=self._pacer)
        precision = self._precisions[model_id]
        self.dtype = "auto" if precision == "int8" else precision
        model, processor = super().load_model_and_processor(model_id, **options)
        if precision == "int8":
            quantize_model(model)
        return model, processor


class LoopbackServe(Serve):  # type: ignore[misc]
    """A server for the models in `precisions`. It listens on a free loopback port, which it prints."""

    def __init__(self, precisions: dict[str, str]) -> None:
        self._precisions = precisions
        super().__init__(continuous_batching=True, model_timeout=-1)

    def run(self) -> None:
        self.loader = SamplingLoader(self._precisions)
        # Use the platform's start method. transformers uses "spawn", so each model would import it again.
        model_manager.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context())
        # Bound here, so that no other program can take the port between choosing it and listening.
        listener = socket.create_server(("127.0.0.1", 0))
        os.write(1, b"%d\n" % listener.getsockname()[1])
        os.dup2(2, 1)  # The parent reads only the port from stdout, so later output goes to the log.
        super().run(socket=listener)
