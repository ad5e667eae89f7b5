import pytest

from tts_async.commands.check import check_job
from tts_async.config.loader import load_job
from tts_async.errors import InputError


def run_checks(harness):
    return check_job(load_job(harness.job_path))


async def test_ignored_temperature_fails(harness):
    assert {result.verdict for result in await run_checks(harness)} == {"ok"}
    harness.server.script = lambda body: "always this"
    (failure,) = [result for result in await run_checks(harness) if result.verdict == "FAIL"]
    assert "ignores temperature" in failure.message


async def test_question_longer_than_context_fails(harness):
    harness.write_problems(1, question="word " * 3000)
    assert any("exceed the context" in result.message for result in await run_checks(harness))


async def test_overflow_from_long_replies_warns(harness):
    harness.edit_job('"model-a", max_tokens = 100', '"model-a", max_tokens = 1500')
    assert [result.verdict for result in await run_checks(harness) if "context" in result.message] == ["warn"]


async def test_sweep_of_ignored_temperature_is_refused(harness):
    harness.write_job(experiment='method = "direct"\ntemperature = [1, 0.5]')
    harness.edit_job("max_concurrency = 16", 'dialect = "deepseek"')
    [failure] = [result for result in await check_job(load_job(harness.job_path)) if result.verdict == "FAIL"]
    assert "a@t0.5.temperature is ignored" in failure.message
    assert harness.server.requests == []
    assert "temperature is ignored" in str((await harness.run_job()).incomplete_error)
    assert harness.server.requests == []

    harness.edit_job('name = "model-a"', 'name = "model-a", omit = ["temperature"]')
    with pytest.raises(InputError, match="every point would send the same requests"):
        load_job(harness.job_path)
