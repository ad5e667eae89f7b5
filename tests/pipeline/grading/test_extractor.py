"""Extraction of final answers by a model."""

import json

import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, get_prompt
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.errors import InputError
from tts_async.pipeline.generation.dry_run import prepare_experiments
from tts_async.server.models import build_served_models
from tts_async.session.inputs import read_inputs

HALF_REPLY, GIVE_UP_REPLY = "It comes to a half, I think", "I give up"


def configure_models(harness, replies, extracted):
    """Make model a return `replies` in order, and model b the value in `extracted` for each reply."""
    remaining_replies = list(replies)

    def respond(body):
        if body["model"] == "model-a":
            return remaining_replies.pop(0)
        return next(extraction for text, extraction in extracted.items() if f"\n{text}\n" in get_prompt(body))

    harness.server.script = respond
    harness.write_job(experiment=f'method = "parallel"\npopulation = {len(replies)}', concurrency=1)
    harness.edit_job('path = "problems.jsonl"', 'path = "problems.jsonl"\nextractor = "b"')


def get_extractor_prompts(harness):
    return [get_prompt(body) for body in harness.server.requests if body["model"] == "model-b"]


def read_grades(run):
    """Return the final answer and outcome for each reply text."""
    return {text: grade for text, *grade in run.answers().select("text", "final", "outcome").collect().rows()}


@pytest.mark.slow
async def test_extractor_reads_each_unparsed_reply_once(harness):
    truncated = web.json_response(
        {"choices": [{"message": {"content": "So far"}, "finish_reason": "length"}]}
    )
    harness.write_problems(1, gold="0.500")
    configure_models(
        harness,
        [HALF_REPLY, HALF_REPLY, "\\boxed{0.5}", "\\boxed{3}", "\\boxed{3}", GIVE_UP_REPLY, truncated],
        {HALF_REPLY: "<quote>a  half</quote> <answer>1/2</answer>", GIVE_UP_REPLY: "<answer>NONE</answer>"},
    )
    assert [line.model for line in (await plan_job(load_job(harness.job_path), None)).lines] == ["a", "b"]
    result = await harness.run_job("analyze")
    assert (
        result.incomplete_error,
        len(get_extractor_prompts(harness)),
        "0.500" in str(get_extractor_prompts(harness)),
    ) == (None, 2, False)
    grades = read_grades(result.run)
    assert (grades[HALF_REPLY], grades[GIVE_UP_REPLY], grades["So far"]) == (
        ["1/2", "correct"],
        *[[None, "wrong"]] * 2,
    )
    assert result.run.metrics().filter(metric="accuracy")["value"].to_list() == [1]

    harness.write_problems(1, gold="3")
    assert (
        read_grades((await harness.run_job("grade")).run)[HALF_REPLY],
        get_extractor_prompts(harness),
    ) == (["1/2", "wrong"], [])
    harness.edit_job('extractor = "b"', "")
    assert read_grades((await harness.run_job("grade")).run)[HALF_REPLY] == [None, "wrong"]


@pytest.mark.slow
async def test_extracted_choice_needs_evidence_in_reply(harness):
    row = {"question": "Which?", "choices": ["oak", "elm"], "answer": "elm"}
    (harness.directory / "problems.jsonl").write_text(json.dumps(row))
    truncated = {"choices": [{"message": {"content": "Let me"}, "finish_reason": "length"}]}
    extracted = {
        "\\boxed{the second}": "<quote>the second</quote><answer>elm</answer>",
        "Elm trees, surely": "B",
        # The extractor solves the problem itself, as a real small model did.
        "Oak trees, surely": "The final answer is B. elm",
        GIVE_UP_REPLY: "<quote>It is the elm</quote><answer>B</answer>",
        HALF_REPLY: web.json_response(truncated),
    }
    configure_models(harness, list(extracted), extracted)
    grades = read_grades((await harness.run_job("grade")).run)
    assert [grades[reply] for reply in extracted] == [
        *[["B", "correct"]] * 2,
        *[[None, "wrong"]] * 2,
        [None, "error"],
    ]
    extracted[HALF_REPLY] = "A"
    assert (
        read_grades((await harness.run_job("grade")).run)[HALF_REPLY],
        len(get_extractor_prompts(harness)),
    ) == ([None, "wrong"], 1)


async def test_answer_is_pending_when_budget_stops_extractor(harness):
    harness.write_job(price=PRICE_SETTING)
    configure_models(
        harness, [HALF_REPLY, GIVE_UP_REPLY], {HALF_REPLY: "<answer>1</answer>", GIVE_UP_REPLY: "NONE"}
    )
    await harness.run_job()
    harness.edit_job("seeds = 1", "seeds = 1\nbudget_usd = 0.0201")
    result = await harness.run_job("grade")
    assert (len(get_extractor_prompts(harness)), "budget" in str(result.incomplete_error)) == (1, True)
    assert [outcome for _, outcome in read_grades(result.run).values()].count("pending") == 1


async def test_serve_refuses_extractor(harness):
    configure_models(harness, [HALF_REPLY], {})
    inputs = read_inputs(load_job(harness.job_path))
    job, experiments = await prepare_experiments(inputs.job, inputs.prompts)
    with pytest.raises(InputError, match=r"benchmarks\.p\.extractor .* so `serve` would"):
        build_served_models(job, experiments)
