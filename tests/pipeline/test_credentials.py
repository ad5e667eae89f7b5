"""Credentials in a job or a custom method never appear in stored files or messages."""

import polars as pl
import pytest

from tests.harness import make_error_response
from tts_async import InputError
from tts_async.pipeline.runner import run_stages
from tts_async.utils.redaction import redact_settings, redact_url

METHOD_TEMPLATE = """
from tts_async import Method

SERVICE_TOKEN = "{}"

class Mine(Method):
    async def advance(self, turn, previous):
        if turn.step == 3 and turn.question.endswith("0?"):
            raise RuntimeError(f"https://tool.example/?t={{SERVICE_TOKEN}} {{self.options}}")
        return await turn.ask("critique", answer=await previous[0])
"""


def write_job_with_credentials(harness, suffix):
    (harness.directory / "mine.py").write_text(METHOD_TEMPLATE.format(f"hunter2-method-{suffix}"))
    harness.write_job(
        url=harness.server.url.replace("/v1", f"/hunter2path{suffix}0123456789/v1"),
        price=f', extra_body = {{ top_k = 5, auth = {{ user = "hunter2-body-{suffix}" }} }}',
        experiment=f'method = "mine.py:Mine"\nstates = 3\noptions = {{ api_key = "hunter2-opt-{suffix}" }}',
    )


@pytest.mark.slow
async def test_credentials_are_redacted_and_may_change(harness):
    harness.write_problems(3)
    harness.server.script = lambda body: (
        make_error_response(400, f"Refused: {body['auth']}") if "n 1?" in str(body) else None
    )
    for suffix in "AB":
        write_job_with_credentials(harness, suffix)
        result = await harness.run_job("report")
        assert "answers are still missing" in str(result.incomplete_error)
        assert "hunter2" not in str(result.incomplete_error)
        assert harness.server.requests[0]["auth"] == {"user": f"hunter2-body-{suffix}"}
    assert len(harness.server.requests) == 1
    for path in (path for path in harness.run_directory.rglob("*") if path.is_file()):
        content = (
            str(pl.read_parquet(path).rows()).encode() if path.suffix == ".parquet" else path.read_bytes()
        )
        assert b"hunter2" not in content, path

    harness.edit_job("top_k = 5", "top_k = 6")
    with pytest.raises(InputError, match="extra_body") as raised:
        await harness.run_job()
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
async def test_redacted_credential_is_never_sent(harness):
    harness.write_job(price=', extra_body = { api_key = "hunter2-body" }')
    harness.edit_job(
        '"problems.jsonl"', '"problems.jsonl"\ngrader = "judge"\njudge = "b"\njudge_sees = "whole_reply"'
    )
    await harness.run_job()
    harness.server.requests = []
    result = await run_stages(harness.run_directory, "grade", use_stored_settings=True)
    assert "contains a credential" in str(result.incomplete_error)
    assert harness.server.requests == []


def test_sampling_settings_are_not_redacted():
    settings = {
        "stop_token": "<|end|>",
        "eos_token": "<|im_end|>",
        "cache_salt": "study-1",
        "lora": "sk-learn-helper-lora",
    }
    assert redact_settings(settings) == settings
    revisions = [redact_settings({"revision": digit + "a" * 39}) for digit in "12"]
    assert revisions[0] != revisions[1] and "aaaa" not in str(revisions)
    assert redact_url(url := "https://host/openai/deployments/gpt-4o/compatible-mode/v1") == url


@pytest.mark.parametrize(
    ("name", "values"),
    [("score_key", ("reward_v1", "reward_v2")), ("wait_token", ("Hmm, wait", "Think again"))],
)
async def test_redacted_option_still_distinguishes_experiments(harness, name, values):
    (harness.directory / "mine.py").write_text(METHOD_TEMPLATE.format(values[0]))
    for value in values:
        harness.write_job(
            experiment=f'method = "mine.py:Mine"\nstates = 2\noptions = {{ {name} = "{value}" }}'
        )
        run = (await harness.run_job()).run
        assert len(harness.server.requests) == 2
        assert [experiment.variant for experiment in run.manifest.job.experiments] == run.read_plan()[
            "variant"
        ].to_list()
        assert value not in (harness.run_directory / "manifest.json").read_text()
    (harness.directory / "mine.py").write_text(METHOD_TEMPLATE.format(values[1]))
    with pytest.raises(InputError, match="code of the method"):
        await harness.run_job()
