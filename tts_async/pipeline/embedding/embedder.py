"""The interface of the local and remote embedders."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from numpy.typing import ArrayLike


class EmbeddingInput(NamedTuple):
    """The text to embed for one answer under one analysis seed."""

    key: int  # The answer's key.
    analysis_seed: int
    text: str  # Empty only for an empty reply.
    final: str | None = None  # The final answer, if the embedder uses it.


# Maps vector keys to inputs.
type InputBatch = dict[int, EmbeddingInput]
# Receives a vector key and its vector, which need not be normalised, as soon as it is computed.
type VectorCallback = Callable[[int, ArrayLike], None]


class Embedder(Protocol):
    identity: int  # A hash of everything that determines a vector, except the input.
    uses_final_answer: bool  # Whether a vector also depends on the final answer.
    max_batch_size: int
    max_concurrent_batches: int

    @property
    def stopped(self) -> bool:
        """Whether the embedder can make no more requests in this run."""

    def should_start_batch(self, key: int) -> bool:
        """Return whether the input with the vector `key` must be the first of its batch."""

    async def embed_batch(self, batch: InputBatch, on_vector: VectorCallback) -> None:
        """Pass the vector of each input in `batch` to `on_vector`, skipping the inputs that fail."""
