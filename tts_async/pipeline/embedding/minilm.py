"""The all-MiniLM-L6-v2 embedding model, run on the CPU with ONNX Runtime instead of torch."""

import os
from collections.abc import Sequence
from math import ceil

import numpy as np
from numpy.typing import NDArray

from tts_async.config.extras import MINILM, require_features
from tts_async.errors import InputError
from tts_async.utils.hub import configure_hub

REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_FILES = ("tokenizer.json", "onnx/model_quantized.onnx")
_WINDOW_TOKENS = 254  # The model accepts 256 tokens, including two special tokens.
VERSION = REPOSITORY, REVISION, _FILES, _WINDOW_TOKENS  # Part of the keys of stored vectors.

type Vector = NDArray[np.floating]


def ensure_downloaded() -> list[str]:
    """Download the tokenizer and the model unless they are cached, and return their paths."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    configure_hub()
    disable_progress_bars()  # They would corrupt the progress display.
    try:
        return [hf_hub_download(REPOSITORY, name, revision=REVISION) for name in _FILES]
    except Exception as error:  # huggingface_hub does not wrap the errors of its HTTP library.
        raise InputError(
            f"The local embedder, {REPOSITORY} (23 MB), could not be downloaded from huggingface.co "
            f"({type(error).__name__}).\nRun once with network access, or under [analysis] set "
            'local_embedder = "words", name an embedder, or set group_by = "final_answer".'
        ) from error


class MiniLM:
    """The MiniLM model. It is thread-safe, and each calling thread uses one core."""

    def __init__(self) -> None:
        require_features(MINILM)
        tokenizer_path, model_path = ensure_downloaded()
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._model = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(tokenizer_path)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def __call__(self, texts: Sequence[str]) -> list[Vector]:
        return list(map(self._embed_text, texts))

    def _embed_text(self, text: str) -> Vector:
        """Return the normalised mean vector of equal-sized windows that cover all of `text`."""
        start_token, *tokens, end_token = self._tokenizer.encode(text).ids
        windows = np.array_split(np.array(tokens, np.int64), max(1, ceil(len(tokens) / _WINDOW_TOKENS)))
        vectors = [
            self._embed_window(np.array([[start_token, *window, end_token]], np.int64)) for window in windows
        ]
        return normalize_vector(np.sum(vectors, axis=0))

    def _embed_window(self, token_ids: NDArray[np.int64]) -> Vector:
        # No batching: the quantised model scales by the range of a whole batch, so a vector would depend
        # on the other texts. Batches are no faster on a CPU, except for texts of a few sentences.
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        (token_vectors,) = self._model.run(None, inputs)[0]  # The first output, for a batch of one.
        return normalize_vector(token_vectors.mean(axis=0))


def normalize_vector(vector: Vector) -> Vector:
    unit_vector: Vector = vector / np.linalg.norm(vector)
    return unit_vector
