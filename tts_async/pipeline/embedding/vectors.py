"""Batching of embedding inputs, and storage of one unit vector per distinct input and embedder."""

import asyncio
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import polars as pl
from anyio import to_thread
from numpy.typing import ArrayLike

from tts_async.models.types import RequestAborted
from tts_async.pipeline.embedding.embedder import Embedder, EmbeddingInput, InputBatch
from tts_async.session.session import Session
from tts_async.utils.hashing import stable_hash
from tts_async.utils.tasks import open_task_group

# Providers also limit the total tokens of a request.
_MAX_BATCH_CHARACTERS = 200_000
_NO_VECTOR = -1  # The vector key of an empty text. Real keys are non-negative.


async def store_vectors(
    session: Session, embedder: Embedder, inputs: Iterable[EmbeddingInput], total: int
) -> pl.DataFrame:
    """Embed and store the `inputs` that have no stored vector. `total` is their number, for progress.

    Return the `embedded` rows of the inputs that now have a vector or are empty.
    """
    links = array("q")  # Flat int64 triples of answer key, analysis seed and vector key.
    batches = _iter_batches(session, embedder, inputs, links)
    semaphore = asyncio.Semaphore(embedder.max_concurrent_batches)

    def store_vector(key: int, values: ArrayLike) -> None:
        vector = np.asarray(values, np.float64)
        if norm := np.linalg.norm(vector):  # A zero vector has no direction, so it counts as missing.
            session.client.store_row("vectors", {"key": key, "vector": (vector / norm).astype(np.float32)})

    async def process_batch(batch: InputBatch, answer_count: int) -> None:
        with suppress(RequestAborted):  # The disk is full, and the session reports it.
            await embedder.embed_batch(batch, store_vector)
        advance(answer_count)
        semaphore.release()

    with session.progress.track_task("Embedding", total) as advance:
        async with open_task_group() as task_group:
            while next_batch := await to_thread.run_sync(next, batches, None):
                await semaphore.acquire()
                task_group.start_soon(process_batch, *next_batch)
    return await to_thread.run_sync(_build_embedded_rows, session, links)


def _iter_batches(
    session: Session, embedder: Embedder, inputs: Iterable[EmbeddingInput], links: array[int]
) -> Iterator[tuple[InputBatch, int]]:
    """Yield batches of the `inputs` that need a vector, with the number of answers each completes.

    The answer key, analysis seed and vector key of every input are appended to `links`.
    """
    known_keys = {_NO_VECTOR, *session.run.open_table("vectors").read_keys()}
    batch: InputBatch = {}
    character_count = answer_count = 0
    for item in inputs:
        answer_key, seed, text, final = item
        if session.interrupted:
            return
        content = (text, final) if embedder.uses_final_answer else (text,)
        vector_key = stable_hash(embedder.identity, *content) if text else _NO_VECTOR
        links.extend((answer_key, seed, vector_key))
        # Continue after the embedder stops, because later inputs may already have a stored vector.
        if vector_key not in known_keys and not embedder.stopped:
            is_full = (
                len(batch) == embedder.max_batch_size or character_count + len(text) > _MAX_BATCH_CHARACTERS
            )
            if batch and (is_full or embedder.should_start_batch(vector_key)):
                yield batch, answer_count
                batch, character_count, answer_count = {}, 0, 0
            known_keys.add(vector_key)
            batch[vector_key] = item
            character_count += len(text)
        answer_count += 1
    if batch:
        yield batch, answer_count


def _build_embedded_rows(session: Session, links: array[int]) -> pl.DataFrame:
    """Return the `embedded` rows for the triples in `links` whose vector is stored or not needed."""
    columns = {"key": pl.Int64, "analysis_seed": pl.Int32, "vector_key": pl.Int64}
    rows = pl.DataFrame(np.array(links, np.int64).reshape(-1, 3), columns, orient="row")
    return filter_stored_vectors(session, rows.with_columns(pl.col("vector_key").replace(_NO_VECTOR, None)))


def filter_stored_vectors(session: Session, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` of `embedded` whose vector is stored, or that need no vector."""
    stored_keys = session.run.open_table("vectors").read_keys().implode()
    return rows.filter(pl.col("vector_key").is_null() | pl.col("vector_key").is_in(stored_keys))
