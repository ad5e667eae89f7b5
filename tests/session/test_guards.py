"""The guards that stop a run when a server's responses would invalidate its results."""

import json

import polars as pl
import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, get_prompt, read_answer_texts
from tts_async.commands.status import get_run_status
from tts_async.errors import InputError
from tts_async.pipeline.runner import run_offline
from tts_async.session.manifest_merge import merge_metadata
from tts_async.utils.hashing import stable_hash

LONG_SOLUTION = "We count the cases one by one, and find that each sum is even. " * 3
BUSY_MESSAGE = "The server is busy. Try again in 30 seconds."
PARALLEL_EXPERIMENT = 'method = "parallel"\npopulation = 20'


def respond_greedily(body):
    return f"{stable_hash(get_prompt(body))} {LONG_SOLUTION} \\boxed{{1}}"


def make_response(body, content=None, finish_reason="stop", served_model=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 10, "completion_tokens": 50}
    return web.json_response({"model": served_model, "choices": [choice], "usage": usage})


def make_served_model_script(name):
    return lambda body: make_response(body, f"\\boxed{{{body['seed']}}}", served_model=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        (respond_greedily, "ignores temperature"),
        (lambda body: BUSY_MESSAGE, "returns the same text for every question"),
        (lambda body: make_response(body, reasoning=f"{body['seed']} \\boxed{{1}}"), "--reasoning-parser"),
        (
            lambda body: make_response(body, finish_reason="length", reasoning=str(body["seed"])),
            "Raise its max_tokens",
        ),
    ],
    ids=["greedy", "busy", "wrong parser", "max_tokens too low"],
)
async def test_degenerate_server_stops_run_and_stores_no_answers(harness, script, expected_message):
    harness.write_problems(50)
    harness.write_job(experiment=PARALLEL_EXPERIMENT, price=PRICE_SETTING)
    harness.server.script = script
    result = await harness.run_job("report")
    assert expected_message in str(result.incomplete_error)
    assert (result.report_path, read_answer_texts(result.run)) == (None, [])
    assert len(harness.server.requests) < 220
    assert get_run_status(harness.run_directory)["spend"]["usd"] == pytest.approx(
        0.005 * len(harness.server.requests)
    )


@pytest.mark.slow
async def test_run_resumes_after_server_degrades(harness):
    harness.write_problems(12)
    harness.write_job(experiment='method = "self_refine"\nstates = 6', concurrency=4)
    reference = (await harness.run_job(out=harness.directory / "reference")).run
    harness.server.script = lambda body: BUSY_MESSAGE if len(harness.server.requests) > 50 else None
    stopped = await harness.run_job()
    assert "returns the same text" in str(stopped.incomplete_error)
    assert len(read_answer_texts(stopped.run)) > 20
    assert set(map(str, read_answer_texts(stopped.run))) < set(map(str, read_answer_texts(reference)))

    harness.server.script = lambda body: None
    resumed = await harness.run_job()
    assert (resumed.incomplete_error, read_answer_texts(resumed.run)) == (None, read_answer_texts(reference))
    assert len(harness.server.requests) <= 12 * 11 - 50 + 12


@pytest.mark.slow
async def test_flagged_responses_are_quarantined_before_grading(harness):
    harness.write_job(models='["a", "b"]')
    await harness.run_job()
    manifest = json.loads((harness.run_directory / "manifest.json").read_text())
    manifest["suspects"] = [{"drawn": "a", "since": 0}]
    (harness.run_directory / "manifest.json").write_text(json.dumps(manifest))
    run = (await run_offline(harness.run_directory, "grade")).run
    assert {drawn for *_, drawn in read_answer_texts(run)} == {"b"}


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (respond_greedily, ", temperature = 0.2"),
        (respond_greedily, ", guard = false"),
        (lambda body: "The answer is \\boxed{4}.", ""),
        (lambda body: "Not entailed", ""),
        (lambda body: make_response(body, reasoning="x") if body["seed"] % 4 == 0 else None, ""),
    ],
    ids=["low temperature", "guard disabled", "short", "label", "sometimes empty"],
)
async def test_legitimate_repetition_does_not_stop_run(harness, script, settings):
    harness.write_problems(5)
    harness.write_job(experiment=PARALLEL_EXPERIMENT, price=settings)
    harness.server.script = script
    assert (await harness.run_job()).incomplete_error is None
    assert len(harness.server.requests) == 100


async def test_confident_model_and_terse_critic_do_not_stop_run(harness):
    def script(body):
        if "story" in get_prompt(body):
            return f"Once upon {body['seed']}"
        return (
            "I can find no fault in this solution."
            if LONG_SOLUTION in get_prompt(body)[:-20] and ("I can find" not in get_prompt(body))
            else respond_greedily(body)
        )

    harness.write_problems(8)
    harness.write_job(seeds=3, concurrency=64)
    harness.server.script = script
    result = await harness.run_job()
    assert result.incomplete_error is None
    stages = result.run.calls().group_by("stage").len().collect()
    assert dict(stages.rows()) == {"generate": 8 * 3 * 5, "probe": 8}


async def test_changed_served_model_is_refused(harness):
    harness.write_job(experiment=PARALLEL_EXPERIMENT, concurrency=2)
    old_script, new_script = make_served_model_script("old"), make_served_model_script("new")
    harness.server.script = lambda body: (new_script if len(harness.server.requests) > 10 else old_script)(
        body
    )
    for _ in range(2):
        result = await harness.run_job()
        assert "are from old" in str(result.incomplete_error)
        assert "now serves new" in str(result.incomplete_error)
        assert result.run.calls().collect()["served_model"].to_list() == ["old"] * 10
        harness.server.script = new_script
    harness.write_job(price=", guard = false")
    assert (await harness.run_job()).incomplete_error is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("served_model", "is_same_model"),
    [
        ("/cache/models--Qwen--Qwen3-8B/snapshots/1a2b", True),
        ("/m/qwen3-8b/", True),
        ("Qwen/Qwen3-8B-AWQ", False),
    ],
)
async def test_served_model_name_is_compared_across_servers_and_merges(harness, served_model, is_same_model):
    harness.server.script = make_served_model_script("Qwen/Qwen3-8B")
    first = (await harness.run_job()).run
    harness.server.script = make_served_model_script(served_model)
    harness.write_job(url=harness.server.url.replace("127.0.0.1", "localhost"), seeds=2)
    second = (await harness.run_job(out=harness.directory / "second")).run
    assert ((await harness.run_job()).incomplete_error is None) == is_same_model
    if is_same_model:
        merge_metadata([first, second])
    else:
        with pytest.raises(InputError, match="was served by"):
            merge_metadata([first, second])


async def test_resume_detects_truncated_thinking_in_first_reply(harness):
    harness.write_job(experiment='method = "direct"')
    harness.server.script = lambda body: "Let me see.</think>\\boxed{1}"
    await harness.run_job()
    harness.write_job(seeds=2)
    harness.server.script = lambda body: make_response(body, "Perhaps \\boxed{1}, but", "length")
    calls = (await harness.run_job()).run.calls().filter(pl.col("seed") == 1)
    assert calls.select("text", "thinking").collect().rows() == [("", "Perhaps \\boxed{1}, but")]


@pytest.mark.slow
async def test_report_lists_omitted_sampling_settings(harness):
    harness.write_job(price=', omit = ["top_k"]')
    assert (
        "server chose these values: top_k for a." in (await harness.run_job("report")).report_path.read_text()
    )
