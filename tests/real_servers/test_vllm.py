"""Jobs on a real `vllm serve`. Only its forward pass is replaced, so the replies are synthetic."""

import asyncio
import json
import time

import polars as pl
import pytest

from tests.harness import read_answer_texts, wait_until
from tests.real_servers import launch
from tests.server.harness import exercise_serve_command
from tts_async import open_run
from tts_async.cli.status_text import format_status
from tts_async.commands.status import get_run_status
from tts_async.config import resources

pytestmark = pytest.mark.servers

API_KEY = "a-key-for-these-tests"
GPU = {"thinking": 0.5, "median_words": 40, "time_scale": 0.2}
NAMES = "alpha", "beta"
EVERY_METHOD = """method = ["self_refine", "reasoning_cache"]
states = 3
[[experiments]]
benchmarks = "p"
models = "a"
method = ["rsa", "tree_of_thoughts"]
states = 2
[[experiments]]
benchmarks = "p"
models = "a"
method = ["parallel", "direct"]"""


@pytest.fixture(scope="module")
def servers(require_servers, tmp_path_factory):
    """`parsing` has parsers for reasoning and tool calls, and requires a key. `plain` has none of those."""
    require_servers("vllm")
    logs = tmp_path_factory.mktemp("vllm")
    with (
        launch.make_vllm_server(
            logs / "parsing.log",
            *("--reasoning-parser", "qwen3", "--api-key", API_KEY, "--chat-template", launch.CHAT_TEMPLATE),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            calls_tools=True,
            **GPU,
        ) as parsing,
        launch.make_vllm_server(logs / "plain.log", **GPU) as plain,
    ):
        yield {"parsing": parsing.wait_until_ready(), "plain": plain.wait_until_ready()}


@pytest.fixture
def make_vllm_harness(make_harness, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)

    def build_harness(url, endpoint="", **settings):
        defaults = {
            "max_tokens": 100,
            "concurrency": 64,
            "endpoint": f'api_key_env = "VLLM_API_KEY"\n{endpoint}',
        }
        return make_harness(url, NAMES, **defaults | settings)

    return build_harness


def assert_equals_metrics(calls, server, before):
    tokens_in, tokens_out, cached = calls.select(
        pl.sum("input_tokens", "output_tokens", "cached_tokens")
    ).row(0)
    stored = {"prompt_tokens_total": tokens_in, "generation_tokens_total": tokens_out}
    stored |= {"prefix_cache_hits_total": cached, **dict(calls["finish_reason"].value_counts().rows())}
    time.sleep(0.2)  # vLLM counts a response just after sending it.
    counted = server.read_counters() - before
    assert stored == {name: counted[name] for name in stored}


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("kind", ["parsing", "plain"])
async def test_stored_usage_matches_server_metrics(servers, make_vllm_harness, kind, stream):
    server, before = servers[kind], servers[kind].read_counters()
    outcome = await make_vllm_harness(
        server.url, f"stream = {stream}", problems=2, experiment=EVERY_METHOD
    ).run_job("grade")
    assert outcome.incomplete_error is None
    calls, answers = outcome.run.calls().collect(), outcome.run.answers().collect()
    assert (answers["method"].n_unique(), set(calls["finish_reason"])) == (6, {"stop", "length"})
    assert_equals_metrics(calls, server, before)
    finished = calls.filter(finish_reason="stop")
    assert finished["text"].str.contains("boxed").all() and (finished["thinking"] != "").all()
    assert not calls["text"].str.contains("think>").any()
    assert set(calls["served_model"]) == {"model"}


async def test_invalid_key_stops_run_without_leaking(servers, make_vllm_harness, monkeypatch):
    harness = make_vllm_harness(servers["parsing"].url)
    monkeypatch.setenv("VLLM_API_KEY", "not-the-key-at-all")
    error = (await harness.run_job()).incomplete_error
    assert (error.exit_code, "VLLM_API_KEY" in str(error)) == (2, True)
    assert not [path for path in harness.run_directory.rglob("*.*") if b"not-the-key" in path.read_bytes()]
    monkeypatch.delenv("VLLM_API_KEY")
    refused = harness.run_command(
        "run", resources.JOBS_DIRECTORY / "vllm.toml", "--endpoint", servers["parsing"].url
    )
    assert (refused.returncode, "export VLLM_API_KEY" in refused.stderr) == (2, True)


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_context_overflow_fails_only_its_problem(servers, make_vllm_harness, stream):
    harness = make_vllm_harness(servers["plain"].url, f"stream = {stream}", problems=2)
    before = servers["plain"].read_counters()
    with (harness.directory / "problems.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"id": "long", "question": "one two " * 5000, "answer": "1"}))
    outcome = await harness.run_job()
    assert outcome.run.failures().select("problem", "cause").rows() == [("long", "context_overflow")]
    assert len(read_answer_texts(outcome.run)) == 6
    assert_equals_metrics(outcome.run.calls().collect(), servers["plain"], before)


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_replicas_share_requests(servers, make_vllm_harness, stream):
    before = {kind: server.read_counters() for kind, server in servers.items()}
    urls = '", "'.join(server.url for server in servers.values())
    outcome = await make_vllm_harness(
        urls, f"stream = {stream}", problems=4, experiment='method = "rsa"\nstates = 3'
    ).run_job()
    assert outcome.incomplete_error is None
    for kind, server in servers.items():
        calls = outcome.run.calls().filter(host=f"127.0.0.1:{server.port}").collect()
        assert calls.height > 20
        assert_equals_metrics(calls, server, before[kind])


def test_mix_of_two_servers_produces_report(servers, make_vllm_harness):
    before = servers["plain"].read_counters()
    harness = make_vllm_harness(servers["parsing"].url, problems=3, models='["a", "mix"]', analysis="")
    harness.edit_job('"e", name = "beta"', '"f", name = "beta"')
    harness.edit_job("[models]", f'[endpoints.f]\nurls = ["{servers["plain"].url}"]\n[models]')
    result = harness.run_command("run", harness.job_path, "--out", harness.run_directory)
    assert (result.returncode, "report.html" in result.stdout) == (0, True), result.stderr
    calls = open_run(harness.run_directory).calls().filter(drawn="b").collect()
    assert set(calls["model"]) == {"mix"}
    assert_equals_metrics(calls, servers["plain"], before)


def test_check_detects_aliases_of_one_model(servers, make_vllm_harness):
    checked = make_vllm_harness("http://unused").run_command(
        "check", resources.JOBS_DIRECTORY / "vllm.toml", "--endpoint", servers["plain"].url
    )
    assert (checked.returncode, "mixing is skipped" in checked.stderr) == (0, True), checked.stdout


async def test_duplicates_at_temperature_0_are_allowed(servers, make_vllm_harness):
    harness = make_vllm_harness(
        servers["plain"].url, problems=4, price=", temperature = 0", experiment='method = "parallel"'
    )
    outcome = await harness.run_job()
    assert (outcome.incomplete_error, len({text for _, _, text, _ in read_answer_texts(outcome.run)})) == (
        None,
        4,
    )


def test_serve_answers_the_openai_sdk_through_vllm(servers, tmp_path):
    server, before = servers["plain"], servers["plain"].read_counters()
    tokens = exercise_serve_command(tmp_path, server.url, "alpha", context_length=8192, max_tokens=400)
    counted = server.read_counters() - before
    assert tokens == (counted["prompt_tokens_total"], counted["generation_tokens_total"])


async def test_server_restart_is_reported_without_changing_answers(servers, make_vllm_harness):
    server = servers["plain"]
    harness = make_vllm_harness(
        server.url, problems=8, experiment='method = ["self_refine", "rsa"]\nstates = 4'
    )
    uninterrupted = (await harness.run_job(out=harness.directory / "calm")).run
    before = server.read_counters()["request_success_total"]
    with harness.start_command("generate", harness.job_path, "--out", harness.run_directory) as process:
        try:
            wait_until(lambda: server.read_counters()["request_success_total"] > before + 50)
            server.kill()
            wait_until(
                lambda: (
                    (harness.run_directory / "status.json").exists()
                    and "has not served" in format_status(get_run_status(harness.run_directory))
                )
            )
            assert server.url in harness.run_command("status", harness.run_directory).stdout
            server.start().wait_until_ready()
            _, stderr = await asyncio.to_thread(process.communicate, timeout=120)
        finally:
            process.kill()
    assert (process.returncode, "has not served alpha since" in stderr) == (0, True)
    assert read_answer_texts(open_run(harness.run_directory)) == read_answer_texts(uninterrupted)


async def test_changed_weights_or_mismatched_parser_stop_run(servers, make_vllm_harness, tmp_path):
    """This test replaces the `plain` server, so it must run last."""
    server = servers["plain"]
    harness = make_vllm_harness(server.url, problems=40, concurrency=16)
    harness.edit_job("states = 3", "states = 1")
    assert (await harness.run_job()).incomplete_error is None
    harness.edit_job("states = 1", "states = 5")
    server.kill()
    mismatched_parser = ("--reasoning-parser", "deepseek_r1")
    with launch.make_vllm_server(
        tmp_path / "log", *mismatched_parser, model="other-model", port=server.port, median_words=20
    ) as other:
        other.wait_until_ready()
        assert "now serves other-model" in str((await harness.run_job()).incomplete_error)
        assert not other.read_counters()["request_success_total"]
        outcome = await harness.run_job("report", out=harness.directory / "new")
        assert "--reasoning-parser" in str(outcome.incomplete_error)
        assert other.read_counters()["request_success_total"] < 50
        assert outcome.run.answers().filter(finish_reason="stop").collect().is_empty()


@pytest.mark.parametrize("stream", ["false", "true"])
async def test_tool_result_and_thinking_reach_prompt(servers, make_vllm_harness, stream):
    experiment = f'method = "{launch.METHODS}:UseTool"\nstates = 1'
    harness = make_vllm_harness(
        servers["parsing"].url, f"stream = {stream}", max_tokens=1000, experiment=experiment
    )
    request, answer = (await harness.run_job()).run.calls().sort("call").collect().to_dicts()
    assert json.loads(json.loads(request["tool_calls"])[0]["function"]["arguments"]) == {"key": "a"}
    assert request["thinking"].strip() and request["thinking"].strip() in answer["text"]
    assert "The value of a is 408." in answer["text"]


async def test_prefill_adds_only_its_own_tokens_to_prompt(servers, make_vllm_harness):
    experiment = f"""method = "{launch.METHODS}:Prefill"\nstates = 2\noptions.prefill = "so we count"
[[experiments]]\nbenchmarks = "p"\nmodels = "a"\nmethod = "direct\""""
    outcome = await make_vllm_harness(
        servers["parsing"].url, max_tokens=1000, experiment=experiment
    ).run_job()
    prefilled, continued, plain = outcome.run.calls().sort("method", "step").collect().to_dicts()
    assert prefilled["input_tokens"] == plain["input_tokens"] + 3
    assert prefilled["text"].startswith("so we count")
    assert continued["thinking"].startswith(prefilled["thinking"] + "\nWait")
