import asyncio
import itertools
import json
import random
import sys

import httpx
import pytest

from tests.models.mocks import MODEL, MockRequest, make_chat_response, start_in_memory_pool
from tts_async.commands.plan import plan_job
from tts_async.config.endpoint import Endpoint
from tts_async.config.loader import load_job
from tts_async.errors import InputError
from tts_async.models.probes import check_model_listings
from tts_async.pipeline.runner import run_stages


def make_request(name):
    return MockRequest(model=MODEL.model_copy(update={"name": name}))


@pytest.mark.parametrize("chain_count", [3, 60])
async def test_swap_count_is_independent_of_chain_count(chain_count):
    running, rng = [], random.Random(0)

    async def handle_request(request, body):
        assert set(running) <= {body["model"]}
        running.append(body["model"])
        await asyncio.sleep(0.001)
        running.pop()
        return httpx.Response(200, json=make_chat_response().body)

    async def run_chain(names):
        for name in names:
            await pool.chat(make_request(name))

    async with start_in_memory_pool(handle_request, swap=True, max_concurrency=8) as (bodies, pool):
        await asyncio.gather(*(run_chain(rng.choices("abc", k=4)) for _ in range(chain_count)))
        load_count = len(list(itertools.groupby(body["model"] for body in bodies)))
        assert (len(bodies), pool.get_status()["swaps"]) == (4 * chain_count, load_count - 1)
    assert load_count <= 3 * 4


async def test_command_loads_each_model_without_a_shell(tmp_path):
    loaded = tmp_path / "loaded"
    command = [
        sys.executable,
        "-S",
        "-c",
        "import sys\nwith open(sys.argv[1], 'w') as f: f.write(sys.argv[2])",
    ]

    def handle_request(request, body):
        return httpx.Response(200, json=make_chat_response(loaded.read_text()).body)

    names = ["a", "b; $HOME", "a"]
    async with start_in_memory_pool(handle_request, swap=[*command, str(loaded), "{model}"]) as (_, pool):
        assert await check_model_listings(pool, {"a": MODEL}) == []
        completions = await asyncio.gather(*(pool.chat(make_request(name)) for name in names))
    assert [completion.text for completion in completions] == names


async def test_requests_wait_until_new_model_is_listed():
    def list_models():
        listing_history.append(next(listed_names, "b"))
        return {"data": [{"id": listing_history[-1]}]}

    listed_names, listing_history, pages = iter("aaab"), [], {"/v1/models": list_models}
    async with start_in_memory_pool(
        lambda *_: httpx.Response(200, json=make_chat_response(listing_history[-1]).body),
        pages=pages,
        swap=["true", "{model}"],
    ) as (_, pool):
        assert [(await pool.chat(make_request(name))).text for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["./no-such-program", "{model}"], "cannot be run"),
        ([sys.executable, "-S", "-c", "raise SystemExit('no GPU')", "{model}"], r"code 1 for m \(no GPU"),
    ],
)
async def test_failing_command_stops_model(command, message):
    async with start_in_memory_pool(None, swap=command) as (_, pool):
        with pytest.raises(InputError, match=message):
            await pool.chat(MockRequest())


@pytest.mark.parametrize("swap", ["./load.sh {model}", ["./load.sh"], ["{model}"], []])
def test_invalid_swap_setting_is_rejected(swap):
    with pytest.raises(ValueError, match="Write true, or a command"):
        Endpoint(urls=["http://gpu/v1"], swap=swap)


async def test_command_is_not_stored():
    stored = Endpoint(urls=["http://gpu/v1"], swap=["true", "--token=abc", "{model}"]).model_dump(mode="json")
    assert "abc" not in str(stored)
    async with start_in_memory_pool(None, swap=stored["swap"]) as (_, pool):
        with pytest.raises(InputError, match="does not store"):
            await pool.chat(MockRequest())


@pytest.mark.slow
async def test_command_comes_from_job_file_not_manifest(harness):
    script, load_log = harness.directory / "load.sh", harness.directory / "loads"
    script.write_text(f'#!/bin/sh\necho "$1" >> "{load_log}"\n')
    script.chmod(0o755)
    harness.edit_job("max_concurrency", 'swap = ["./load.sh", "{model}"]\nmax_concurrency')
    harness.edit_job(
        '"problems.jsonl"', '"problems.jsonl"\ngrader = "judge"\njudge = "b"\njudge_sees = "whole_reply"'
    )
    assert (await harness.run_job()).incomplete_error is None
    manifest = json.loads((harness.run_directory / "manifest.json").read_text())
    manifest["job"]["endpoints"]["e"]["swap"] = [str(script), "{model}"]
    (harness.run_directory / "manifest.json").write_text(json.dumps(manifest))
    assert "does not store" in str(
        (await run_stages(harness.run_directory, "grade", use_stored_settings=True)).incomplete_error
    )
    assert load_log.read_text() == "model-a\n"


async def test_plan_counts_swaps_between_waves(harness):
    harness.write_problems(5)
    harness.write_job(models='["mix"]', experiment='method = "parallel"\npopulation = 8\nstop = "agreement"')
    harness.edit_job("max_concurrency", "swap = true\nmax_concurrency")
    assert "at most about 8 " in " ".join((await plan_job(load_job(harness.job_path), None)).notes)
