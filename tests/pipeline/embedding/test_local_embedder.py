import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from pytest import approx

from tests.pipeline.embedding.harness import make_chain
from tts_async.config.analysis import AnalysisSettings
from tts_async.errors import InputError
from tts_async.pipeline.embedding import minilm
from tts_async.pipeline.embedding.local import HashedWords, LocalEmbedder
from tts_async.store.writer import RunWriter

CALCULATION = "We multiply the tens, then the units, and add the two partial products. " * 60


def compute_cosine(embedding, first, second):
    vectors = embedding.read_vectors()
    return np.dot(vectors[first], vectors[second])


@pytest.fixture
def constant_text_vectors(monkeypatch):
    for model in ("minilm.MiniLM", "local.HashedWords"):
        monkeypatch.setattr(
            f"tts_async.pipeline.embedding.{model}", lambda: lambda texts: [np.eye(2)[0]] * len(texts)
        )


async def test_final_answer_contributes_to_vector(embedding, constant_text_vectors):
    texts = ["So it is \\boxed{9054}.", "The answer is 9,054.", "So it is \\boxed{9064}."]
    embedding.store_answers(make_chain(texts), embedder=None)
    await embedding.run_stage()
    assert compute_cosine(embedding, texts[0], texts[1]) == approx(1)
    assert compute_cosine(embedding, texts[0], texts[2]) == approx(0.7, abs=0.08)


async def test_vector_is_updated_when_final_answer_changes(embedding, constant_text_vectors):
    embedding.store_answers(make_chain(["PICK 1", "I PICK 1"]), embedder=None)
    await embedding.run_stage()
    assert compute_cosine(embedding, "PICK 1", "I PICK 1") == approx(1)
    with RunWriter(embedding.directory) as writer:
        writer.replace_table(
            "grades", embedding.run.open_table("grades").read().with_columns(final=pl.Series(["1", "2"]))
        )
    await embedding.run_stage()
    assert compute_cosine(embedding, "PICK 1", "I PICK 1") == approx(0.7, abs=0.1)


async def test_summary_vector_ignores_final_answer(embedding, constant_text_vectors):
    embedding.on_summary = lambda prompt: "The answer is 5." if "first" in prompt else "It uses induction."
    embedding.store_answers(make_chain(["first", "second"]), embedder=None, summarizer="s")
    await embedding.run_stage()
    assert compute_cosine(embedding, "first", "second") == approx(1)


async def test_failed_download_raises_input_error(embedding, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty cache"))
    embedding.store_answers(make_chain("ab"), embedder=None, local_embedder="minilm")
    with pytest.raises(InputError, match=r"could not be downloaded.*NotFound(?s:.*)group_by"):
        await embedding.run_stage()


async def test_hashed_words_reflect_calculation_more_than_wording(embedding, monkeypatch):
    monkeypatch.setattr(minilm, "ensure_downloaded", None)
    texts = [
        "We multiply 40 by 25 to get 1000, and then add 50. The answer is 1050.",
        "Forty lots: 40 * 25 = 1000; plus 50 makes \\boxed{1050}",
        "We multiply 21 by 2 to get 42, and then add 1008. The answer is 1050.",
    ]
    embedding.store_answers(make_chain([*texts, "...", "it is"]), embedder=None)
    await embedding.run_stage()
    assert compute_cosine(embedding, texts[0], texts[1]) > compute_cosine(embedding, texts[0], texts[2])
    assert [np.linalg.norm(vector) for vector in embedding.read_vectors().values()] == approx([1] * 5)


def test_hashed_words_vector_is_stable_across_releases():
    (vector,) = HashedWords()(["Add the 12 digits of x."])
    assert (np.flatnonzero(vector).tolist(), LocalEmbedder(AnalysisSettings()).identity) == (
        [27, 235, 283, 317, 403, 467, 487, 491, 494],
        330302464874807629,
    )


@pytest.mark.slow
async def test_old_run_keeps_minilm_until_job_changes_it(harness, constant_text_vectors):
    async def read_recipes():
        return set((await harness.run_job("embed")).run.open_table("embedded").read()["recipe"])

    harness.write_job(analysis='local_embedder = "minilm"')
    await harness.run_job()
    manifest = json.loads((harness.run_directory / "manifest.json").read_text())
    del manifest["job"]["analysis"]["local_embedder"]
    (harness.run_directory / "manifest.json").write_text(json.dumps(manifest))
    harness.write_job(analysis="")
    assert await read_recipes() == await read_recipes() == {7190359164197348064}  # The hash in 0.1.0.
    harness.write_job(analysis='local_embedder = "words"')
    assert (words_recipes := await read_recipes()) != {7190359164197348064}
    harness.write_job(analysis="")
    assert await read_recipes() == words_recipes


@pytest.mark.parametrize("model", ["words", pytest.param("minilm", marks=pytest.mark.slow)])
async def test_long_answer_is_not_truncated(embedding, model):
    geometry = "Now draw the circle through the feet of the altitudes and chase its angles. " * 60
    texts = [
        CALCULATION * 2,
        CALCULATION + geometry,
        CALCULATION + "\\boxed{9054}",
        CALCULATION + "\\boxed{9064}",
        "\u200b",
    ]
    embedding.store_answers(make_chain(texts), embedder=None, local_embedder=model)
    await embedding.run_stage()
    assert compute_cosine(embedding, *texts[:2]) < 0.9
    assert compute_cosine(embedding, *texts[2:4]) < 0.8
    assert [np.linalg.norm(vector) for vector in embedding.read_vectors().values()] == approx([1] * 5)


@pytest.mark.slow
def test_cached_minilm_works_offline_without_torch():
    (vector,) = minilm.MiniLM()(["Add the digits."])
    script = (
        "import sys; from tts_async.pipeline.embedding.minilm import MiniLM\n"
        "print(MiniLM()(['Add the digits.'])[0].tolist()); assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "HF_HUB_OFFLINE": "1"}
    )
    assert json.loads(output) == vector.tolist()
