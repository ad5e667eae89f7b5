import asyncio

import polars as pl
import pytest
from aiohttp import web
from pytest import approx

from tests.harness import make_error_response
from tests.pipeline.embedding.harness import (
    compute_mock_vector,
    make_chain,
    make_interleaved_chains,
    normalize_vector,
)
from tts_async.store.writer import RunWriter


async def test_distinct_text_is_embedded_once_with_prefix(embedding):
    texts = ["one", "two", "one", "<think>hm</think> two", " \n", "<think>cut off", None]
    embedding.store_answers(make_chain(texts), embedding_prefix="q: ")
    await embedding.run_stage()

    assert embedding.embedded_texts == ["q: one", "q: two"]
    one, two = (approx(normalize_vector(compute_mock_vector(text))) for text in embedding.embedded_texts)
    assert embedding.read_rows().sort("step")["vector"].to_list() == [one, two, one, two, None, None, None]


async def test_only_analyzable_answers_are_embedded(embedding):
    one_state = [
        {"text": "control", "method": "parallel"},
        {"text": "other setting", "method": "parallel", "model": "other"},
        {"text": "control of an unfinished group", "method": "parallel", "problem": "short"},
        {"text": "direct", "method": "direct"},
    ]
    unfinished = [*make_chain("cd", problem="short"), *make_chain("ef", problem="short", seed=1)]
    embedding.store_answers([*make_chain(["a", "b", "past the plan"]), *one_state, *unfinished])
    plan = embedding.run.open_table("plan").read()
    length = pl.when(states=3).then(2).when(seed=1).then(3).otherwise("states")
    with RunWriter(embedding.directory) as writer:
        writer.replace_table("plan", plan.with_columns(states=length, answers=length))
    await embedding.run_stage()
    assert embedding.embedded_texts == ["a", "b", "control"]

    with RunWriter(embedding.directory) as writer:
        writer.replace_table("plan", plan)
    await embedding.run_stage()
    assert embedding.embedded_texts == ["c", "control of an unfinished group", "d", "e", "f", "past the plan"]
    assert embedding.read_rows().height == 9


async def test_imported_vectors_and_clusters_need_no_request(embedding):
    vectors = [*make_chain(["a"], given_vector=77), {"text": "", "step": 2}]
    embedding.store_answers([*vectors, *make_chain("bc", problem="p1", given_cluster="x")], embedder=None)
    await embedding.run_stage()
    assert dict(embedding.read_rows().select("text", "vector_key").rows()) == {"a": 77, "": None}


async def test_grouping_by_final_answer_needs_no_request(embedding):
    embedding.store_answers(make_chain("ab"), group_by="final_answer", summarizer="s")
    await embedding.run_stage()
    assert not embedding.server.requests


async def test_run_without_answers_embeds_nothing(embedding):
    embedding.store_answers(make_chain("ab"))
    for part in (embedding.directory / "answers").iterdir():
        part.unlink()
    await embedding.run_stage()
    assert embedding.run.open_table("embedded").read().is_empty() and not embedding.missing


async def test_batches_are_bounded_and_concurrent(embedding):
    barrier = asyncio.Barrier(3)

    async def respond_after_barrier(body):
        await asyncio.wait_for(barrier.wait(), 20)
        return respond(body)

    respond, embedding.server.script = embedding.server.script, respond_after_barrier
    embedding.store_answers(make_interleaved_chains(5, 50))
    await embedding.run_stage()
    assert sorted(map(len, embedding.batches)) == [50, 100, 100]
    assert embedding.read_rows().height == 250


async def test_overlong_text_is_split(embedding):
    embedding.on_embed = lambda texts: (
        make_error_response(400, "over the context length") if max(map(len, texts)) > 300 else None
    )
    long_text = "x" * 250 + "y" * 250
    embedding.store_answers(make_chain([*"abc", long_text, *"def"]))
    await embedding.run_stage()

    assert len(embedding.read_vectors()) == 7
    assert embedding.read_vectors()[long_text] == approx(
        normalize_vector(compute_mock_vector("x" * 250) + compute_mock_vector("y" * 250))
    )
    assert embedding.run.failures().is_empty() and not embedding.missing


async def test_rejected_texts_are_isolated_and_retried(embedding):
    embedding.on_embed = lambda texts: (
        make_error_response(400, "flagged") if {"c", "f"} & set(texts) else None
    )
    embedding.store_answers(make_chain("abcdefg"))
    await embedding.run_stage()
    assert set(embedding.read_vectors()) == set("abdeg")
    assert embedding.run.failures().height == 2 and embedding.missing

    embedding.on_embed = lambda texts: None
    await embedding.run_stage()
    assert embedding.embedded_texts == ["c", "f"]
    assert len(embedding.read_vectors()) == 7 and embedding.run.failures().is_empty()


async def test_zero_vector_counts_as_missing(embedding):
    embedding.on_embed = lambda texts: web.json_response({"data": [{"embedding": [0.0, 0.0]} for _ in texts]})
    embedding.store_answers(make_chain("ab"))
    await embedding.run_stage()
    assert not embedding.read_vectors() and embedding.missing


async def test_up_to_date_rerun_reads_no_text(embedding, monkeypatch):
    embedding.store_answers(make_chain("ab"), summarizer="s")
    await embedding.run_stage()
    before = embedding.read_vectors()
    monkeypatch.setattr("tts_async.pipeline.embedding.texts._iter_joined_rows", None)

    embedding.update_job(summarizer="s", eps0=0.2, answers_per_cluster=5)
    await embedding.run_stage()
    assert not embedding.prompts and not embedding.batches and embedding.read_vectors() == before


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"embedder": "e2"}, {"embedding_prefix": "q: "}, {"summarizer": "s"}])
async def test_vectors_are_kept_separately_per_setting(embedding, change):
    embedding.store_answers(make_chain("ab"))
    await embedding.run_stage()
    before = embedding.read_vectors()

    embedding.update_job(**change)
    await embedding.run_stage(lambda session: session.client.stop())
    assert not embedding.read_vectors() and embedding.missing

    embedding.update_job()
    await embedding.run_stage()
    assert not embedding.batches and embedding.read_vectors() == before


async def test_interrupt_keeps_received_vectors(embedding):
    loop = asyncio.get_running_loop()

    def interrupt(texts):
        loop.call_soon_threadsafe(embedding.session.interrupt)

    embedding.on_embed = interrupt
    embedding.store_answers(make_interleaved_chains(40, 50))
    await embedding.run_stage()
    first_texts = embedding.embedded_texts
    assert 0 < len(first_texts) < 2000 and sorted(embedding.read_vectors()) == first_texts

    embedding.on_embed = lambda texts: None
    await embedding.run_stage()
    assert len(first_texts) + len(embedding.embedded_texts) == len(embedding.read_vectors()) == 2000
