"""Prompts and embedding inputs that a server truncates without an error."""

import httpx
import pytest

from tests.models.mocks import (
    MockRequest,
    make_chat_response,
    start_in_memory_pool,
)
from tts_async.models.pool import retries
from tts_async.models.types import CallFailed

OLLAMA = {
    "/v1/models": {"data": [{"id": "m:latest", "owned_by": "library"}]},
    "/api/ps": {"models": [{"name": "m:latest", "context_length": 4096}]},
}


@pytest.mark.parametrize(
    ("prompt_length", "prompt_tokens", "completion_tokens", "fits"),
    [
        (13_000, 2050, 50, False),  # Truncated to half of the context.
        (20_000, 4096, 50, False),  # Truncated to the full context, as in older releases.
        (30_000, 900, 50, False),  # Old messages dropped.
        (12_000, 4000, 100, False),
        (6_000, 2050, 50, True),
        (19_000, 3990, 100, True),
    ],
)
async def test_ollama_truncation_is_detected(prompt_length, prompt_tokens, completion_tokens, fits):
    body = make_chat_response(
        usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    ).body
    async with start_in_memory_pool(lambda *_: httpx.Response(200, json=body), pages=OLLAMA) as (_, pool):
        try:
            outcome = (await pool.chat(MockRequest("x" * prompt_length))).text
        except CallFailed as failure:
            outcome = failure.cause
    assert outcome == ("ok" if fits else "context_overflow")


def make_embedding_service(limit=10**6, error_message=None, merges_batches=False):
    """Return a service that reads `limit` tokens of a text. The vector is the number of characters read."""

    def handle_request(request, body):
        if error_message and max(map(len, body["input"])) > 4 * limit:
            return httpx.Response(500, json={"error": {"message": error_message}})
        lengths = [min(len(text), 4 * limit) for text in body["input"]]
        data = [{"embedding": [size]} for size in ([sum(lengths)] if merges_batches else lengths)]
        return httpx.Response(200, json={"data": data, "usage": {"prompt_tokens": sum(lengths) // 4}})

    return handle_request


async def embed_with_splitting(pool, texts):
    """Return the characters read of each text. Halve a failing batch or text, as the embed stage does."""
    try:
        return [vector[0] for vector in (await pool.embed(MockRequest(), texts)).vectors]
    except CallFailed as failure:
        assert failure.cause in (("refused", "context_overflow") if texts[1:] else ("context_overflow",))
    if half := len(texts) // 2:
        return await embed_with_splitting(pool, texts[:half]) + await embed_with_splitting(pool, texts[half:])
    half = len(texts[0]) // 2
    parts = texts[0][:half], texts[0][half:]
    return [sum([(await embed_with_splitting(pool, [part]))[0] for part in parts])]


@pytest.mark.parametrize(
    ("service", "pages"),
    [
        (make_embedding_service(512), {}),
        (make_embedding_service(600), {}),
        (make_embedding_service(1100), {"/v1/models": {"data": [{"id": "m", "context_length": 1100}]}}),
        (make_embedding_service(512, "input (1250 tokens) is too large to process"), {}),
        (make_embedding_service(512, "Something broke"), {}),
        (make_embedding_service(merges_batches=True), {}),
    ],
)
async def test_every_text_is_embedded_completely(monkeypatch, service, pages):
    monkeypatch.setattr(retries, "_compute_backoff", lambda *_: 0)
    sizes = [100, 200, 5000, 300, 2500, 400, 1500, 500]
    async with start_in_memory_pool(service, pages=pages, adaptive=False) as (bodies, pool):
        assert await embed_with_splitting(pool, ["x" * size for size in sizes]) == sizes
    assert len(bodies) < 40


async def test_texts_that_fit_are_sent_once():
    sizes = [100, 3000, 2000]
    async with start_in_memory_pool(make_embedding_service()) as (bodies, pool):
        for _ in range(2):
            result = await pool.embed(MockRequest(), ["x" * size for size in sizes])
            assert (result.vectors, result.input_tokens) == ([[size] for size in sizes], sum(sizes) // 4)
    assert [len(body["input"]) for body in bodies] == [1, 2, 3]
