"""What `serve` writes to disk, with and without --store."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import PRICE_SETTING, get_prompt, make_error_response, wait_until
from tests.server.harness import (
    PARALLEL,
    QUESTION,
    BlockingScript,
    read_spend_file,
    start_serve_command,
    start_server,
    wait_in_thread,
)
from tts_async import InputError, open_run
from tts_async.pipeline.runner import run_offline
from tts_async.server import request_store
from tts_async.store import message_packing


@pytest.mark.slow
async def test_kill_keeps_spend_and_requests(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.5", experiment=PARALLEL.format(3))
    harness.server.script = script = BlockingScript(lambda body: len(harness.server.requests) > 3)

    def ask_and_kill():
        with (
            start_serve_command(harness.directory, "--store", "--out", harness.run_directory) as (
                process,
                sdk,
            ),
            ThreadPoolExecutor() as pool,
        ):
            for _ in range(2):
                pool.submit(sdk.chat.completions.create, model="parallel/a", messages=QUESTION)
            try:
                wait_until(lambda: script.blocked_count == 3)
            finally:  # The pool waits for its blocked requests.
                process.kill()

    await asyncio.to_thread(ask_and_kill)
    harness.write_job(top="budget_usd = 0.05")  # It would cover a request, but for the spend before the kill.
    async with start_server(harness, store=True) as server:
        with pytest.raises(openai.RateLimitError):
            await server.ask_question()
    assert len(harness.server.requests) == 6
    assert read_spend_file(harness)["usd"] + read_spend_file(harness)["unconfirmed_usd"] >= 0.045 - 1e-9
    run = open_run(harness.run_directory)
    assert (len(run.read_problems()), run.open_table("plan").count_rows()) == (3, 3)


async def test_requests_are_not_stored_by_default(harness):
    harness.write_job(price=PRICE_SETTING)
    harness.server.script = lambda body: (
        make_error_response(400, f"No: {body}") if "Refused" in get_prompt(body) else "Private"
    )
    async with start_server(harness) as server:
        await asyncio.gather(
            server.ask_question("Private?"), server.ask_question("Private, Refused?"), return_exceptions=True
        )
    assert {path.name for path in harness.run_directory.iterdir()} <= {"spend.json", "serve.lock"}
    assert "Private" not in "".join(server.log_messages)


@pytest.mark.slow
async def test_stored_requests_form_resumable_run(harness):
    harness.write_job(models='["a", "mix"]')
    harness.server.script = lambda body: (
        f"No final answer, but a response that is long enough to be quoted: {body['seed']}?"
    )
    history = [{"role": "system", "content": "Be exact."}, *QUESTION]
    async with start_server(harness, store=True) as server:
        first = await server.ask_question(messages=history)
        await wait_in_thread(lambda: open_run(harness.run_directory).read_plan().height)
        assert not (await run_offline(harness.run_directory, "analyze")).interrupted
        assert open_run(harness.run_directory).result("groups")["problem"].to_list() == [first.id]
        second = await server.ask_question(model="self_refine/mix")
    with pytest.raises(InputError, match="has changed since"):
        open_run(harness.run_directory).metrics()
    async with start_server(harness, store=True) as server:
        third = await server.ask_question()

    run = open_run(harness.run_directory)
    assert [name for _, name in run.read_problems()] == [first.id, second.id, third.id]
    assert [experiment.model for experiment in run.manifest.job.experiments] == ["a", "mix"]
    assert run.read_planned_rows("answers", run.read_plan()).height == 9
    sent = message_packing.unpack_messages(run, run.calls().sort("time").collect())
    assert [[{"role": message.role, "content": message.content} for message in chat] for chat in sent] == [
        body["messages"] for body in harness.server.requests
    ]
    harness.edit_job("max_tokens = 100", "max_tokens = 100, temperature = 0.5")
    with pytest.raises(InputError, match="not be comparable"):
        async with start_server(harness, store=True):
            pass


async def test_request_journal_is_synced_between_flushes(harness, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(request_store, "SYNC_SECONDS", 0.01)
    monkeypatch.setattr(request_store, "_MIN_FLUSH_INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(request_store, "fsync_path", synced_paths.append)
    async with start_server(harness, store=True) as server:
        await server.ask_question()
        (segment,) = (harness.run_directory / "requests").glob("journal-*")
        await wait_in_thread(lambda: {segment, segment.parent} <= set(synced_paths))
