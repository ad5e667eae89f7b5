"""The embedder that calls an embeddings endpoint."""

from contextlib import suppress

import numpy as np

from tts_async.models.errors import ErrorCause
from tts_async.models.types import CallFailed, RequestAborted
from tts_async.pipeline.embedding.embedder import InputBatch, VectorCallback
from tts_async.session.session import Session
from tts_async.utils.hashing import stable_hash
from tts_async.utils.redaction import redact_settings

# Errors that a single text in a batch can cause.
_INPUT_ERROR_CAUSES = (ErrorCause.CONTEXT_OVERFLOW, ErrorCause.REFUSED)
_MAX_CONCURRENT_BATCHES = 128
_MIN_SPLIT_LENGTH = 256  # In characters. A shorter text that overflows the context is not split further.


class RemoteEmbedder:
    """An embedder that sends batches to the model `model_name`.

    A request has the key of its first text, so its recorded failure is cleared once that text is embedded.
    """

    uses_final_answer = False
    max_batch_size = 100  # Google's limit, which is the lowest among common providers.

    def __init__(self, session: Session, model_name: str) -> None:
        self._session = session
        self._model_name = model_name
        self._prefix = session.job.analysis.embedding_prefix
        model = session.job.models[model_name]
        self.identity = stable_hash(
            model.name, model.dimensions, redact_settings(model.extra_body), self._prefix
        )
        self.max_concurrent_batches = min(
            2 * session.client.get_max_concurrency(model_name), _MAX_CONCURRENT_BATCHES
        )
        self.stopped = False

    def should_start_batch(self, key: int) -> bool:
        return key in self._session.client.totals.failures

    async def embed_batch(self, batch: InputBatch, on_vector: VectorCallback) -> None:
        try:
            await self._embed_items([(key, item.text) for key, item in batch.items()], on_vector)
        except RequestAborted:
            self.stopped = True

    async def _embed_items(self, items: list[tuple[int, str]], on_vector: VectorCallback) -> None:
        """Embed `items`, which are pairs of key and text. Bisect the batch if one text may cause an error."""
        keys, texts = zip(*items, strict=True)
        if len(items) == 1:
            with suppress(CallFailed):
                on_vector(keys[0], await self._embed_with_splitting(*items[0]))
            return
        try:
            vectors = await self._request_vectors(keys[0], *texts)
        except CallFailed as error:
            if error.cause in _INPUT_ERROR_CAUSES:
                await self._embed_items(items[: len(items) // 2], on_vector)
                await self._embed_items(items[len(items) // 2 :], on_vector)
            return
        for key, vector in zip(keys, vectors, strict=True):
            on_vector(key, vector)

    async def _embed_with_splitting(self, key: int, text: str) -> list[float]:
        """Return the vector of `text`, or the mean of its halves if it exceeds the model's context."""
        try:
            return (await self._request_vectors(key, text))[0]
        except CallFailed as error:
            if error.cause != ErrorCause.CONTEXT_OVERFLOW or len(text) < _MIN_SPLIT_LENGTH:
                raise
        middle = len(text) // 2
        # Embed the first half last, because its response clears the recorded failure of `key`.
        second_half = await self._embed_with_splitting(stable_hash(key, middle), text[middle:])
        first_half = await self._embed_with_splitting(key, text[:middle])
        return list(np.mean([first_half, second_half], axis=0))

    async def _request_vectors(self, key: int, *texts: str) -> list[list[float]]:
        return await self._session.client.embed(
            key, self._model_name, [self._prefix + text for text in texts]
        )
