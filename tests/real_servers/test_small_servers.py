"""Jobs on real Ollama and llama.cpp, with a real model of 135 million parameters."""

import itertools
import json
import os
import shlex
import signal
from contextlib import suppress

import pytest

from tests.harness import read_answer_texts
from tests.real_servers import launch
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job

pytestmark = pytest.mark.servers

SHORT_CHAINS = {"max_tokens": 8, "models": '["mix"]', "experiment": 'method = "self_refine"\nstates = 2'}


@pytest.fixture(scope="module")
def ollama(require_servers, tmp_path_factory):
    require_servers("ollama")
    with launch.make_ollama_server(tmp_path_factory.mktemp("ollama") / "log") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def llama(require_servers, tmp_path_factory):
    require_servers("ollama", "llama.cpp")
    with launch.make_llama_server(tmp_path_factory.mktemp("llama") / "log", "small") as server:
        yield server.wait_until_ready()


def list_model_sequence(run):
    return [name for name, _ in itertools.groupby(run.calls().sort("time").collect()["drawn"])]


async def test_ollama_swap_count_is_independent_of_problem_count(ollama, make_harness):
    harness = make_harness(
        ollama.url, ["one", "two"], endpoint="swap = true", problems=12, concurrency=1, **SHORT_CHAINS
    )
    assert "at most about 3 swaps" in " ".join((await plan_job(load_job(harness.job_path), None)).notes)
    outcome = await harness.run_job()
    assert (outcome.incomplete_error, len(read_answer_texts(outcome.run))) == (None, 24)
    assert 2 <= len(list_model_sequence(outcome.run)) <= 4
    assert len(ollama.get("/api/ps").json()["models"]) == 1
    assert "top_k" in outcome.run.manifest.observed["a"].unset


async def test_ollama_truncated_prompt_is_context_overflow(ollama, make_harness):
    harness = make_harness(ollama.url, ["one", "two"], max_tokens=8, experiment='method = "direct"')
    harness.write_problems(1, question="one two three " * 400)
    assert (await harness.run_job()).run.failures()["cause"].to_list() == ["context_overflow"]


async def test_greedy_ollama_model_stops_run(ollama, make_harness):
    parallel = 'method = "parallel"\npopulation = 40'
    harness = make_harness(ollama.url, ["greedy", "two"], max_tokens=32, concurrency=1, experiment=parallel)
    outcome = await harness.run_job()
    assert "ignores temperature" in str(outcome.incomplete_error)
    assert read_answer_texts(outcome.run) == []


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_llama_cpp_token_counts_are_stored(llama, make_harness, stream):
    parallel = 'method = "parallel"\npopulation = 8'
    harness = make_harness(
        llama.url, ["small"] * 2, max_tokens=12, endpoint=f"stream = {stream}", experiment=parallel
    )
    harness.write_problems(1)
    with (harness.directory / "problems.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"id": "long", "question": "one two " * 2000, "answer": "1"}))
    before = llama.read_counters()
    run = (await harness.run_job()).run
    counted = llama.read_counters() - before
    assert run.calls().collect()["output_tokens"].sum() == counted["tokens_predicted_total"]
    assert set(run.failures().select("problem", "cause").rows()) == {("long", "context_overflow")}
    assert len({text for _, _, text, _ in read_answer_texts(run)}) > 4


async def test_llama_cpp_continues_prefill(llama, make_harness):
    prefill = "The capital of France is the city of"
    experiment = f'method = "{launch.METHODS}:Prefill"\nstates = 2\noptions.prefill = "{prefill}"'
    harness = make_harness(llama.url, ["small"] * 2, max_tokens=4, experiment=experiment)
    first, second = (await harness.run_job()).run.answers().sort("step").collect()["text"]
    assert first.startswith(f"{prefill} Paris")
    assert second.startswith(first) and "Wait" in second


async def test_llama_cpp_continues_thinking(llama, make_harness):
    thinking = "The capital of France is the city of"
    experiment = f'method = "{launch.METHODS}:Prefill"\nstates = 2\noptions.prefill = "<think>{thinking}"'
    harness = make_harness(llama.url, ["small"] * 2, max_tokens=2, experiment=experiment)
    first, second = (await harness.run_job()).run.calls().sort("step").collect()["thinking"]
    assert first.startswith(f"{thinking} Paris")
    assert second.startswith(first) and "Wait" in second


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_llama_cpp_calls_tool(llama, make_harness, stream):
    experiment = f'method = "{launch.METHODS}:UseTool"\nstates = 1'
    harness = make_harness(
        llama.url, ["small"] * 2, max_tokens=40, endpoint=f"stream = {stream}", experiment=experiment
    )
    # The model is too small to call a tool unless it can copy examples.
    question = {"role": "user", "content": "Look up a."}
    call = '<tool_call>\n{"name": "look_up", "arguments": {"key": "a"}}\n</tool_call>'
    messages = [question, {"role": "assistant", "content": call}] * 2 + [question]
    (harness.directory / "problems.jsonl").write_text(json.dumps({"question": messages, "answer": "408"}))
    harness.job_path.write_text('prompts.answer = "{{question}}"\n' + harness.job_path.read_text())
    request, answer = (await harness.run_job()).run.calls().sort("call").collect().to_dicts()
    function = json.loads(request["tool_calls"])[0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == ("look_up", {"key": "a"})
    assert "The value of a is 408." in answer["messages"]
    # The server's prompt includes the tool call and its result.
    assert answer["input_tokens"] > request["input_tokens"] + request["output_tokens"] + 10


async def test_swap_command_replaces_llama_server(require_servers, make_harness, tmp_path):
    require_servers("ollama", "llama.cpp")
    port, loads, pid = launch.find_free_port(), tmp_path / "loads", tmp_path / "pid"
    server = shlex.join(map(str, launch.build_llama_command(port, "MODEL"))).replace("MODEL", '"$1"')
    (tmp_path / "load.sh").write_text(f"""#!/bin/sh
echo "$1" >> {loads}
[ -f {pid} ] && kill -9 "$(cat {pid})" && sleep 0.5
{server} > /dev/null 2>&1 &
echo $! > {pid}
""")
    (tmp_path / "load.sh").chmod(0o755)
    swap = 'swap = ["./load.sh", "{model}"]\noutage_seconds = 120'
    harness = make_harness(
        f"http://127.0.0.1:{port}/v1", ["one", "two"], endpoint=swap, problems=6, **SHORT_CHAINS
    )
    try:
        outcome = await harness.run_job()
    finally:
        with suppress(OSError):
            os.kill(int(pid.read_text()), signal.SIGKILL)
    assert outcome.incomplete_error is None
    assert set(outcome.run.calls().select("drawn", "served_model").collect().rows()) == {
        ("a", "one"),
        ("b", "two"),
    }
    assert len(loads.read_text().split()) == len(list_model_sequence(outcome.run)) <= 4
