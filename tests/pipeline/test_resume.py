"""Resuming a run: what is reused, what is sent again, and which changes to the job are refused."""

import json

import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING, get_prompt, make_error_response, read_answer_texts
from tests.pipeline.generation.helpers import (
    CONTEXT_OVERFLOW_MESSAGE,
    fail_requests_after,
)
from tts_async import InputError, open_run
from tts_async.pipeline.runner import run_stages

RSA_EXPERIMENT = 'method = "rsa"\nstates = 4\npopulation = 4\nparents = 2'


async def test_finished_run_sends_no_requests(harness):
    await harness.run_job()
    metadata_request_count = harness.server.metadata_request_count
    result = await harness.run_job()
    assert (result.incomplete_error, harness.server.requests) == (None, [])
    assert harness.server.metadata_request_count == metadata_request_count
    assert not list(harness.run_directory.rglob("journal*"))


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [RSA_EXPERIMENT, 'method = "self_refine"\nstates = 8'])
@pytest.mark.parametrize("mix", ["", 'policy = "escape"'])
@pytest.mark.parametrize("success_count", [1, 6, 11])
async def test_resume_sends_only_missing_requests(harness, experiment, mix, success_count):
    harness.write_job(experiment=experiment, models='["mix"]', mix=mix)
    uninterrupted = await harness.run_job(out=harness.directory / "uninterrupted")
    request_count = len(harness.server.requests)
    fail_requests_after(harness, success_count, message=CONTEXT_OVERFLOW_MESSAGE)
    assert (await harness.run_job()).incomplete_error.exit_code == 3

    harness.server.script = lambda body: None
    resumed = await harness.run_job()
    assert len(harness.server.requests) == request_count - success_count
    assert read_answer_texts(resumed.run) == read_answer_texts(uninterrupted.run)
    assert resumed.run.failures().is_empty()


async def test_permanent_failure_ends_only_its_trajectory(harness):
    harness.write_problems(3)

    def respond(body):
        should_fail = "Question 1" in get_prompt(body) and "Attempt" in get_prompt(body)
        return make_error_response(400, CONTEXT_OVERFLOW_MESSAGE) if should_fail else None

    harness.server.script = respond
    result = await harness.run_job()
    assert result.run.answers().collect().height == 7
    assert result.run.failures().select("problem", "step", "cause").rows() == [("p1", 2, "context_overflow")]
    assert "maximum context length" in str(result.incomplete_error)


async def test_extended_job_sends_only_new_requests(harness):
    await harness.run_job()
    for extend_job, expected_request_count in [
        (lambda: harness.write_job(experiment='method = "self_refine"\nstates = 4'), 2),
        (lambda: harness.write_job(seeds=2), 7),
        (lambda: harness.write_problems(2), 14),
        (lambda: harness.write_job(models='["a", "b"]'), 28),
        (lambda: harness.write_job(price=PRICE_SETTING, top="budget_usd = 9", concurrency=2), 0),
        (lambda: harness.write_job(seeds=1), 0),
    ]:
        extend_job()
        assert (await harness.run_job()).incomplete_error is None
        assert len(harness.server.requests) == expected_request_count


async def test_jobs_in_one_directory_share_calls(harness):
    harness.write_job(seeds=2)
    await harness.run_job()
    harness.write_job(top='name = "second"', seeds=1, experiment='method = "self_refine"\nstates = 4')
    run = (await harness.run_job()).run
    assert len(harness.server.requests) == 2
    assert run.read_plan().select("seed", "states").sort("seed").rows() == [(0, 4), (1, 3)]


def replace_prompt(harness):
    (harness.directory / "custom").mkdir()
    (harness.directory / "custom/critique.txt").write_text("Be kind to {{answer}}")
    harness.write_job(top='prompts = "custom"')


@pytest.mark.parametrize(
    ("change_job", "expected_message"),
    [
        (
            lambda harness: harness.edit_job('"model-a",', '"model-a", temperature = 0.5,'),
            "temperature was 1.0, is now 0.5",
        ),
        (lambda harness: harness.edit_job('"model-b"', '"model-c"'), "models.b.name"),
        (lambda harness: harness.edit_job("max_tokens = 100", "max_tokens = 90"), "max_tokens was 100"),
        (lambda harness: harness.write_job(mix="weights = [1, 2]"), "mixes.mix.weights"),
        (lambda harness: harness.edit_job("states = 3", "states = 4"), "states was 3, is now 4"),
        (lambda harness: harness.write_problems(1, question="Another?"), "problem 'p0'"),
        (
            lambda harness: harness.edit_job(f'urls = ["{harness.server.url}"]', 'serve = "simulator"'),
            "simulated was False",
        ),
        (replace_prompt, "prompt critique.txt"),
    ],
)
async def test_incompatible_change_is_refused(harness, change_job, expected_message):
    harness.write_job(models='["mix"]', mix="anneal = [0, 1]", seeds=4)
    await harness.run_job()
    manifest = (harness.run_directory / "manifest.json").read_text()
    change_job(harness)
    with pytest.raises(InputError, match="--out") as raised:
        await harness.run_job()
    assert expected_message in str(raised.value)
    assert (harness.server.requests, (harness.run_directory / "manifest.json").read_text()) == ([], manifest)


@pytest.mark.parametrize(("finish_reason", "tokens"), [("length", 20), ("stop", 100)])
async def test_higher_max_tokens_is_refused_after_truncation(harness, finish_reason, tokens):
    await harness.run_job()
    harness.write_job(seeds=2)
    harness.edit_job("max_tokens = 100", "max_tokens = 200")
    await harness.run_job()
    assert [body["max_tokens"] for body in harness.server.requests] == [200] * 5

    usage = {"prompt_tokens": 1, "completion_tokens": 2 * tokens}
    truncated = {
        "choices": [{"message": {"content": "Well"}, "finish_reason": finish_reason}],
        "usage": usage,
    }
    harness.server.script = lambda body: (
        web.json_response(truncated) if len(harness.server.requests) == 1 else None
    )
    harness.edit_job("seeds = 2", "seeds = 3")
    await harness.run_job()
    harness.edit_job("max_tokens = 200", "max_tokens = 300")
    with pytest.raises(InputError, match=r"1 of its 15 stored responses reached .* too few long responses"):
        await harness.run_job()


async def test_unknown_model_fails_before_any_request(harness):
    harness.edit_job('"model-a"', '"modle-a"')
    result = await harness.run_job("report")
    assert (result.incomplete_error.exit_code, harness.server.requests) == (2, [])
    harness.write_job()
    assert (await harness.run_job()).incomplete_error is None


@pytest.mark.slow
async def test_rejected_api_key_stops_run_but_writes_report(harness):
    harness.write_problems(30)
    harness.write_job(concurrency=2)
    fail_requests_after(harness, 20, status=401, message="Unauthorized")
    result = await harness.run_job("report")
    assert result.incomplete_error.exit_code == 2
    # Before the first probe fails, each connection can send its own request, the next one and a probe.
    assert len(harness.server.requests) <= 20 + 2 * 3
    assert result.report_path.exists()


@pytest.mark.slow
async def test_changed_gold_answer_regrades_without_generating(harness):
    harness.server.script = lambda body: "\\boxed{2}"
    assert (await harness.run_job("grade")).run.answers().collect()["correct"].to_list() == [False] * 3
    harness.write_problems(1, gold="2")
    regraded = (await run_stages(harness.run_directory, "grade")).run
    assert regraded.answers().collect()["correct"].to_list() == [True] * 3
    assert len(harness.server.requests) == 5


async def test_annealed_state_count_is_protected_after_removal_from_job(harness):
    harness.write_job(models='["mix"]', mix="anneal = [0, 1]")
    await harness.run_job()
    harness.write_job(models='["a"]')
    await harness.run_job()
    harness.write_job(models='["mix"]', experiment='method = "self_refine"\nstates = 5')
    with pytest.raises(InputError, match="states was 3, is now 5"):
        await harness.run_job()


async def test_unrelated_files_are_not_overwritten(harness):
    harness.run_directory.mkdir()
    (harness.run_directory / "problems.parquet").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        await harness.run_job()
    assert (harness.run_directory / "problems.parquet").read_text() == "mine"


async def test_second_job_need_not_define_judge_of_first(harness):
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "judge"\njudge = "b"')
    await harness.run_job()
    harness.write_job(top='name = "second"')
    for old, new in [
        ("\nb = {", "\nc = {"),
        ('"a", "b"', '"a"'),
        ("benchmarks.p", "benchmarks.q"),
        ('"p"', '"q"'),
    ]:
        harness.edit_job(old, new)
    assert (await harness.run_job()).incomplete_error is None
    assert len(harness.server.requests) == 5


async def test_multi_megabyte_reply_is_stored_and_recovered(harness):
    reply = "again " * 400_000 + "\\boxed{1}"
    harness.server.script = lambda body: reply
    harness.write_job(experiment='method = "direct"')
    assert (await harness.run_job()).run.answers().collect()["text"].to_list() == [reply]

    row = open_run(harness.run_directory).calls().collect().row(0, named=True) | {"key": 1}
    (harness.run_directory / "calls/journal-000000099.jsonl").write_text(json.dumps(row) + "\n")
    assert open_run(harness.run_directory).calls().collect()["text"].to_list() == [reply] * 2
    assert (await harness.run_job()).incomplete_error is None


async def test_resumed_model_keeps_neutral_sampling_setting(harness):
    harness.write_job(price=", neutral_sampling = false")
    await harness.run_job()
    harness.write_job(price="", seeds=2, models='["a", "b"]')
    await harness.run_job()
    top_k_by_model = {(body["model"], "top_k" in body) for body in harness.server.requests}
    assert top_k_by_model == {("model-a", False), ("model-b", True)}
