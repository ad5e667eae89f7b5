from aiohttp import web
from pytest import approx, mark

from tests.models.test_tool_calls import TOOL_CALLS
from tests.pipeline.embedding.harness import (
    compute_mock_vector,
    make_chain,
    make_interleaved_chains,
    normalize_vector,
)
from tts_async.models.providers import base

TRUNCATED_WHILE_THINKING = {"content": "", "reasoning_content": "Let me think"}


async def test_each_answer_is_embedded_by_its_summary(embedding):
    embedding.store_answers(make_chain(["<think>secret</think>same", "same", ""]), summarizer="s")
    await embedding.run_stage()

    assert len(embedding.prompts) == 2
    assert all(
        "Question p0?" in prompt and "same" in prompt and "secret" not in prompt
        for prompt in embedding.prompts
    )
    assert len(embedding.embedded_texts) == 2 and all(
        text.startswith("Summary") for text in embedding.embedded_texts
    )
    *vectors, empty_reply_vector = embedding.read_rows().sort("step")["vector"].to_list()
    assert sorted(vectors) == [
        approx(vector)
        for vector in sorted(
            list(normalize_vector(compute_mock_vector(text))) for text in embedding.embedded_texts
        )
    ]
    assert empty_reply_vector is None


async def test_summaries_depend_only_on_summarizer_and_prompt(embedding):
    embedding.store_answers(make_chain("ab"), summarizer="s")
    await embedding.run_stage()
    summaries = embedding.embedded_texts

    embedding.update_job(summarizer="s", embedder="e2")
    await embedding.run_stage()
    assert not embedding.prompts and embedding.embedded_texts == summaries

    embedding.update_job(summarizer="s2")
    await embedding.run_stage()
    assert len(embedding.prompts) == 2

    manifest = embedding.run.manifest
    manifest.prompts["summarize"] = "Solution: {{answer}}"
    manifest.save(embedding.directory)
    await embedding.run_stage()
    assert sorted(embedding.prompts) == ["Solution: a", "Solution: b"]


async def test_stability_resummarizes_sampled_problems(embedding):
    controls = [
        {"text": f"sample {index}", "method": "parallel", "problem": f"p{index}"} for index in range(6)
    ]
    embedding.store_answers(
        [*make_interleaved_chains(6, 2), *controls], summarizer="s", seed=4, stability_problems=2
    )
    await embedding.run_stage()
    first, repeated = embedding.read_vectors(4), embedding.read_vectors(5)
    assert len(first) == 18 and len(repeated) == 4 and embedding.read_rows(5)["problem"].n_unique() == 2
    assert all(repeated[text] != first[text] for text in repeated)

    embedding.update_job(summarizer="s", seed=4, stability_problems=3)
    await embedding.run_stage()
    assert len(embedding.prompts) == 2 and repeated.items() <= embedding.read_vectors(5).items()

    embedding.update_job(summarizer="s", seed=4)
    await embedding.run_stage()
    assert not embedding.prompts and not embedding.read_vectors(5)


async def test_empty_summary_is_resampled(embedding):
    embedding.on_summary = lambda prompt: TRUNCATED_WHILE_THINKING if len(embedding.prompts) == 1 else None
    embedding.store_answers(make_chain("ab"), summarizer="s")
    await embedding.run_stage()
    assert (
        len(embedding.prompts) == 3
        and all(embedding.read_vectors().values())
        and len(embedding.read_vectors()) == 2
    )


async def test_answer_without_summary_is_missing(embedding):
    embedding.on_summary = lambda prompt: TRUNCATED_WHILE_THINKING if "stubborn" in prompt else None
    embedding.store_answers(make_chain(["fine", "stubborn"]), summarizer="s")
    await embedding.run_stage()
    assert (
        len(embedding.prompts) == 4
        and list(embedding.read_vectors()) == ["fine"]
        and len(embedding.embedded_texts) == 1
    )

    await embedding.run_stage()
    assert not embedding.prompts and list(embedding.read_vectors()) == ["fine"]
    assert "models.s.max_tokens" in embedding.missing[0].message


async def test_tight_budget_completes_whole_groups(embedding):
    embedding.store_answers(make_interleaved_chains(10, 10), summarizer="s", budget=0.33)
    await embedding.run_stage()
    group_sizes = embedding.read_rows().group_by("problem").len()["len"].to_list()
    assert group_sizes.count(10) == 5 and len(group_sizes) <= 6
    assert embedding.session.client.totals.sum_usage().usd <= 0.33 and embedding.missing

    first_request_count = len(embedding.prompts)
    embedding.update_job(summarizer="s", budget=0.62)
    await embedding.run_stage()
    assert first_request_count + len(embedding.prompts) == embedding.read_rows().height == 100
    assert not embedding.missing


@mark.parametrize("is_stored", [False, True], ids=["failed", "stored by an older release"])
async def test_tool_call_is_not_embedded_as_summary(embedding, monkeypatch, is_stored):
    choice = {"message": {"content": "Let me search.", **TOOL_CALLS}, "finish_reason": "tool_calls"}
    embedding.on_summary = lambda prompt: (
        web.json_response({"choices": [choice]}) if len(embedding.prompts) == 1 else None
    )
    embedding.store_answers(make_chain("ab"), summarizer="s")
    if is_stored:
        monkeypatch.setattr(base.Dialect, "_check_tool_call", lambda *_: None)
    await embedding.run_stage()
    if not is_stored:
        assert len(embedding.read_vectors()) == 1
        embedding.on_summary = lambda prompt: None
        await embedding.run_stage()
    assert len(embedding.read_vectors()) == 2
    assert {text.split()[0] for text in embedding.embedded_texts} == {"Summary"}
