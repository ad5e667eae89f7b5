"""The embedders that run in this process: hashed words and MiniLM."""

import re
from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import pairwise
from math import sqrt

import anyio
import joblib
import numpy as np
from anyio import to_thread

from tts_async.config.analysis import AnalysisSettings
from tts_async.graders.layout import normalize_layout
from tts_async.pipeline.embedding import minilm
from tts_async.pipeline.embedding.embedder import InputBatch, VectorCallback
from tts_async.pipeline.embedding.minilm import Vector, normalize_vector
from tts_async.utils.hashing import stable_hash

# The weight of the final answer in cosine similarity. Text alone hardly distinguishes 9054 from 9064.
FINAL_ANSWER_SHARE = 0.3
_HALF_DIMENSIONS = 256  # The dimensions of each half of a `HashedWords` vector.
_CJK_RANGE = "\u3040-\u9fff"  # Chinese and Japanese, where each character counts as a word.
_WORD = re.compile(rf"[^\W{_CJK_RANGE}]+|[{_CJK_RANGE}]")
# Numbers, and letters that stand alone. `A`, `a` and `I` are words, except as the label `(A)`.
_SYMBOL = re.compile(r"\d+(?:[.,]\d+)*|(?<![\w'\u2019\\])[B-HJ-Zb-z](?![\w'\u2019])|(?<=\()[AI](?=\))")

type EmbeddingModel = Callable[[Sequence[str]], Sequence[Vector]]  # Returns unit vectors.


class HashedWords:
    """A bag-of-words model: half of a vector encodes numbers and symbols, and half words and word pairs.

    Words alone reflect the style of the writing model more than MiniLM does. Numbers reflect the calculation.
    """

    def __init__(self) -> None:
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, HashingVectorizer

        def extract_words(text: str) -> list[str]:
            content_words = [word for word in _WORD.findall(text.lower()) if word not in ENGLISH_STOP_WORDS]
            return [*content_words, *map(" ".join, pairwise(content_words))]

        def extract_symbols(text: str) -> set[str]:
            return set(_SYMBOL.findall(text))

        self._vectorizers = [
            HashingVectorizer(analyzer=analyzer, n_features=_HALF_DIMENSIONS)
            for analyzer in (extract_symbols, extract_words)
        ]

    def __call__(self, texts: Sequence[str]) -> list[Vector]:
        vectors = np.hstack([vectorizer.transform(texts).toarray() for vectorizer in self._vectorizers])
        return [
            normalize_vector(vector) if vector.any() else _hash_to_vector(text, 2 * _HALF_DIMENSIONS)
            for vector, text in zip(vectors, texts, strict=True)
        ]


def _append_final_answer(text_vector: Vector, final: str | None) -> Vector:
    """Return the unit vector that concatenates `text_vector` with a vector for the answer `final`."""
    answer_vector = _hash_to_vector(normalize_layout(final or ""), 128)
    # Each part is scaled by the square root of its share, so the shares apply to cosine similarity.
    return np.concatenate(
        [sqrt(1 - FINAL_ANSWER_SHARE) * text_vector, sqrt(FINAL_ANSWER_SHARE) * answer_vector]
    )


class LocalEmbedder:
    """An embedder that runs a local model, which it loads for the first batch."""

    stopped = False

    def __init__(self, settings: AnalysisSettings) -> None:
        # Summaries mention the result only occasionally, which must not decide their cluster.
        self.uses_final_answer = not settings.summarizer
        self._prefix = settings.embedding_prefix
        final_answer_share = FINAL_ANSWER_SHARE if self.uses_final_answer else 0.0
        self._load_model: Callable[[], EmbeddingModel]
        if settings.effective_local_embedder == "minilm":
            self._load_model = minilm.MiniLM
            self.identity = stable_hash(*minilm.VERSION, final_answer_share, self._prefix)
            self.max_batch_size, self.max_concurrent_batches = 8, int(joblib.cpu_count())
        else:
            version = _WORD.pattern, _SYMBOL.pattern, _HALF_DIMENSIONS
            self._load_model = HashedWords
            self.identity = stable_hash(*version, final_answer_share, self._prefix)
            self.max_batch_size, self.max_concurrent_batches = 512, 2  # `HashedWords` holds the GIL.
        self._model: EmbeddingModel | None = None
        self._load_lock = anyio.Lock()

    def should_start_batch(self, key: int) -> bool:
        return False

    async def embed_batch(self, batch: InputBatch, on_vector: VectorCallback) -> None:
        async with self._load_lock:
            model = self._model = self._model or await to_thread.run_sync(self._load_model)
        vectors = await to_thread.run_sync(model, [self._prefix + item.text for item in batch.values()])
        for (key, item), vector in zip(batch.items(), vectors, strict=True):
            on_vector(key, _append_final_answer(vector, item.final) if self.uses_final_answer else vector)


def _hash_to_vector(text: str, dimensions: int) -> Vector:
    """Return a unit vector derived from the hash of `text`. Different texts are nearly orthogonal."""
    digest = blake2b(text.encode(), digest_size=dimensions // 8).digest()
    return normalize_vector(np.unpackbits(np.frombuffer(digest, np.uint8)) - 0.5)
