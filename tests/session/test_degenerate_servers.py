"""Less obvious cases of servers whose responses would invalidate a run."""

import pytest
from aiohttp import web

from tests.commands.test_endpoint_discovery import make_listing
from tests.harness import get_prompt, make_error_response, read_answer_texts
from tests.models.mocks import MockRequest, MockResponse, MockServer, make_chat_response, start_mock_pool
from tts_async.commands.check import check_job
from tts_async.config.loader import load_job

PARALLEL = 'method = "parallel"\npopulation = 10'
SOLUTION_TEXT = "We count the cases one by one. " * 5
TRUNCATED_BODY = {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}


@pytest.mark.slow
@pytest.mark.parametrize("notice", ["Service Unavailable", "Upstream error, code=503", "Busy (request {}a)"])
async def test_constant_error_notice_stops_run(harness, notice):
    harness.write_problems(20)
    harness.write_job(experiment=PARALLEL, concurrency=4)
    harness.server.script = lambda body: notice.format(body["seed"])
    outcome = await harness.run_job()
    assert "returns the same text" in str(outcome.incomplete_error)
    assert (read_answer_texts(outcome.run), len(harness.server.requests) < 100) == ([], True)


@pytest.mark.parametrize("obstacle", ["hidden thinking", "a failed probe"])
async def test_greedy_server_is_detected_despite_incomplete_probes(harness, obstacle):
    failures = [make_error_response(400, "Not this one")]

    def handle_request(body):
        if body["max_tokens"] < 100 and obstacle == "hidden thinking":
            return web.json_response(TRUNCATED_BODY)
        if body["max_tokens"] < 100 and failures:
            return failures.pop()
        return f"{get_prompt(body)} {SOLUTION_TEXT}"

    harness.write_problems(2)
    harness.write_job(experiment=PARALLEL)
    harness.server.script = handle_request
    assert "ignores temperature" in str((await harness.run_job()).incomplete_error)


@pytest.mark.parametrize(("root", "is_same_model"), [("/mnt/Qwen3-8B", True), ("Qwen/Qwen3-4B", False)])
async def test_replicas_with_different_weights_are_rejected(harness, root, is_same_model):
    pages = [make_listing(**{"model-a": item}) for item in ("Qwen/Qwen3-8B", root)]
    async with MockServer(pages=pages[0]) as first, MockServer(pages=pages[1]) as second:
        harness.write_job(url=f'{first.url}", "{second.url}')
        error = (await harness.run_job()).incomplete_error
        assert (error is None, bool(first.bodies + second.bodies)) == (is_same_model, is_same_model)
        failure_messages = [
            item.message for item in await check_job(load_job(harness.job_path)) if item.verdict == "FAIL"
        ]
    assert (str(error) in failure_messages) != is_same_model
    assert is_same_model or "different weights" in str(error)


async def test_added_replica_must_serve_same_model(harness):
    def create_server(name):
        return MockServer(MockResponse(make_chat_response("\\boxed{1}").body | {"model": name}))

    async with create_server("qwen3-8b.gguf") as first, create_server("qwen3-4b.gguf") as second:
        harness.write_job(url=first.url, experiment=PARALLEL)
        await harness.run_job()
        harness.write_job(url=f'{first.url}", "{second.url}', seeds=2)
        outcome = await harness.run_job()
    assert "now serves qwen3-4b.gguf" in str(outcome.incomplete_error)
    assert set(outcome.run.calls().collect()["served_model"]) == {"qwen3-8b.gguf"}


async def test_check_fails_on_empty_answer(harness):
    harness.server.script = lambda body: {"content": ""}
    assert any("empty answer" in item.message for item in await check_job(load_job(harness.job_path)))


@pytest.mark.parametrize(("reported_tokens", "expected_tokens"), [(40, None), (1000, 1000)])
async def test_token_count_without_thinking_is_discarded(reported_tokens, expected_tokens):
    response = make_chat_response(
        reasoning="then we " * 500, usage={"prompt_tokens": 5, "completion_tokens": reported_tokens}
    )
    async with start_mock_pool(response) as (_, pool):
        assert (await pool.chat(MockRequest())).output_tokens == expected_tokens
