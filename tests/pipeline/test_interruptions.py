"""Runs that are interrupted by signals, kills, server errors or a full disk."""

import asyncio
import json
import random
import resource
import signal
import threading
from functools import partial

import httpx
import pytest

from tests.harness import read_answer_texts, wait_until
from tts_async import open_run
from tts_async.config.simulator import SimulatorSettings
from tts_async.pipeline.runner import RunOptions
from tts_async.session import session
from tts_async.simulator.server import serve_simulator

PARALLEL_EXPERIMENT = 'method = "parallel"\npopulation = 12'


@pytest.mark.slow
async def test_kills_and_server_errors_do_not_change_answers(harness):
    harness.write_problems(4)
    harness.write_job(
        models='["mix"]',
        seeds=2,
        concurrency=24,
        experiment='method = ["self_refine", "reasoning_cache"]\nstates = 8',
    )
    harness.edit_job(
        "[analysis]", '[[experiments]]\nbenchmarks = "p"\nmodels = "mix"\nmethod = "rsa"\n[analysis]'
    )
    harness.edit_job("max_concurrency", "retries = 20\nmax_concurrency")
    job_text, model_names = harness.job_path.read_text(), ["model-a", "model-b"]
    generator, kill_count = random.Random(0), 8

    async with serve_simulator(SimulatorSettings(), model_names) as url:
        harness.job_path.write_text(job_text.replace(harness.server.url, url))
        reference = (await harness.run_job(out=harness.directory / "reference")).run
    call_count = reference.calls().collect().height

    unreliable_settings = SimulatorSettings(fault_rate=0.2, default={"latency": 0.01})
    async with (
        serve_simulator(unreliable_settings, model_names) as url,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        harness.job_path.write_text(job_text.replace(harness.server.url, url))

        async def count_responses():
            return (await client.get(url.replace("/v1", "/stats"))).json()["answered"]

        for _ in range(kill_count):
            target_count = await count_responses() + generator.randrange(5, 70)
            process = harness.start_command("generate", harness.job_path, "--out", harness.run_directory)
            while await count_responses() < target_count and process.poll() is None:
                await asyncio.sleep(0.002)
            process.kill()
            process.communicate()
            assert process.returncode == -signal.SIGKILL
        stored_count = open_run(harness.run_directory).calls().collect().height
        response_count = await count_responses()
        result = await harness.run_job()
        assert result.incomplete_error is None
        assert response_count - stored_count <= kill_count * 24
        # The calls that were in flight at the last kill may complete after `response_count` was read.
        assert await count_responses() - response_count <= call_count - stored_count + 24

    assert read_answer_texts(result.run) == read_answer_texts(reference)
    keys = result.run.calls().collect()["key"]
    assert keys.n_unique() == len(keys) == call_count


@pytest.mark.slow
def test_first_signal_stops_sending_and_stores_pending_responses(harness):
    harness.write_job(experiment=PARALLEL_EXPERIMENT, concurrency=4)
    release = threading.Event()
    harness.server.script = lambda body: asyncio.to_thread(lambda: release.wait(60) and None)
    process = harness.start_command("run", harness.job_path, "--out", harness.run_directory)
    wait_until(lambda: len(harness.server.requests) == 4)
    process.terminate()
    wait_until(lambda: "interrupted" in (harness.run_directory / "log.jsonl").read_text())
    release.set()
    process.communicate()
    assert (process.returncode, len(harness.server.requests)) == (143, 4)
    assert open_run(harness.run_directory).answers().collect().height == 4
    assert not list(harness.run_directory.rglob("journal*"))


@pytest.mark.slow
def test_stalled_run_supports_status_report_and_second_signal(harness):
    harness.write_job(experiment=PARALLEL_EXPERIMENT)
    harness.server.script = lambda body: asyncio.sleep(600) if len(harness.server.requests) > 9 else None
    process = harness.start_command("run", harness.job_path, "--out", harness.run_directory)
    try:
        status = harness.run_directory / "status.json"
        wait_until(lambda: status.exists() and json.loads(status.read_text())["answers"]["done"] == 9)
        assert "Oldest call in flight" in harness.run_command("status", harness.run_directory).stdout
        concurrent_command = harness.run_command("generate", harness.job_path, "--out", harness.run_directory)
        assert (concurrent_command.returncode, "Another tts-async" in concurrent_command.stderr) == (2, True)
        (harness.run_directory / "figures").mkdir()
        (harness.run_directory / "figures/mine.txt").write_text("kept")
        assert harness.run_command("report", harness.run_directory).returncode == 0
        assert (harness.run_directory / "figures/mine.txt").read_text() == "kept"
        assert "partial" in (harness.run_directory / "report.html").read_text().lower()
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "interrupted" in (harness.run_directory / "log.jsonl").read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(8) == 130
    finally:
        process.kill()
        process.communicate()
    assert open_run(harness.run_directory).answers().collect().height == 9


async def test_hanging_calls_are_abandoned_after_grace_period(harness, monkeypatch):
    monkeypatch.setattr(session, "SHUTDOWN_GRACE_SECONDS", 0.05)
    loop, sessions = asyncio.get_running_loop(), []

    async def interrupt_and_hang(body):
        loop.call_soon_threadsafe(sessions[0].interrupt)
        await asyncio.sleep(600)

    harness.server.script = interrupt_and_hang
    result = await asyncio.wait_for(harness.run_job(options=RunOptions(on_session=sessions.append)), 30)
    assert result.interrupted
    assert result.run.failures().is_empty()


@pytest.mark.slow
async def test_full_disk_stops_run_without_data_loss(harness):
    harness.write_job(experiment='method = "parallel"\npopulation = 200', concurrency=2)
    harness.server.script = lambda body: random.Random(body["seed"]).randbytes(1000).hex()
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (60_000, 60_000))
    stopped = harness.run_command(
        "generate", harness.job_path, "--out", harness.run_directory, preexec_fn=set_limit
    )
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (3, False)
    assert "Free some space" in stopped.stderr
    first_request_count = len(harness.server.requests)

    assert (await harness.run_job()).run.answers().collect().height == 200
    assert 20 < first_request_count < 40
    assert first_request_count + len(harness.server.requests) <= 202


async def test_interrupt_completes_when_display_is_closed(harness, monkeypatch):
    monkeypatch.setattr(session, "SHUTDOWN_GRACE_SECONDS", 0.05)
    loop, sessions = asyncio.get_running_loop(), []

    class ClosedPipe:
        def show_message(self, _):
            raise BrokenPipeError

        show_status = show_message

    async def interrupt_and_hang(body):
        loop.call_soon_threadsafe(sessions[0].interrupt)
        await asyncio.sleep(600)

    harness.server.script = interrupt_and_hang
    result = await asyncio.wait_for(harness.run_job(options=RunOptions(ClosedPipe(), sessions.append)), 30)
    assert result.interrupted
    assert json.loads((harness.run_directory / "status.json").read_text())["state"] == "incomplete"


@pytest.mark.slow
def test_disk_full_at_start_is_reported(harness):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
    stopped = harness.run_command(
        "run", harness.job_path, "--out", harness.run_directory, preexec_fn=set_limit
    )
    assert (stopped.returncode, "Free some space" in stopped.stderr) == (3, True)
