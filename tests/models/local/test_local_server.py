import asyncio
import itertools
import signal
import subprocess
import sys
import time

import httpx
import pytest
import pytest_asyncio

from tests.harness import has_exited
from tts_async.config import resources
from tts_async.config.loader import load_job
from tts_async.errors import InputError
from tts_async.models.local.server import serve_local
from tts_async.store.run import open_run

MODEL = "ibm-granite/granite-4.0-350m"  # Its own settings ask for greedy decoding.
TINY_JOB = f"""
include = ["{resources.JOBS_DIRECTORY}/parts/local-models.toml"]
seeds = 2
benchmarks.products.sample = 1

[[experiments]]
benchmarks = ["products"]
models = ["mix"]
method = "self_refine"
states = 4
"""


async def test_missing_extra_error_gives_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"needs torch.*pip install '\.\[local\]'"):
        async with serve_local({MODEL: "float32"}, tmp_path / "server.log"):
            pass


@pytest.mark.parametrize("name", ["local", "local-long"])
def test_shipped_chains_have_equal_sized_controls(name):
    experiments = load_job(resources.JOBS_DIRECTORY / f"{name}.toml").experiments
    sizes = {
        (experiment.method, experiment.model): experiment.seeds * experiment.states * experiment.population
        for experiment in experiments
    }
    assert set(sizes) == set(itertools.product(["self_refine", "parallel"], ["granite", "mix"]))
    assert len(set(sizes.values())) == 1


@pytest.mark.slow
async def test_unavailable_model_is_an_input_error(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(InputError, match=r"no-such/model did not start\. .*NotFound"):
        async with serve_local({"no-such/model": "float32"}, tmp_path / "server.log"):
            pass


@pytest.mark.slow
@pytest.mark.asyncio(loop_scope="class")
class TestSampling:
    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def sample(cls, tmp_path_factory):
        async with (
            serve_local({MODEL: "int8"}, tmp_path_factory.mktemp("local") / "server.log") as url,
            httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client,
        ):

            async def request_sample(seed, max_tokens=6, **settings):
                messages = [{"role": "user", "content": "Invent a name for a boat. Give only the name."}]
                body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "seed": seed}
                response = await client.post("/chat/completions", json=body | settings)
                return response.json()["choices"][0]["message"]["content"]

            yield lambda seeds, **settings: asyncio.gather(
                *(request_sample(seed, **settings) for seed in seeds)
            )

    async def test_identical_prompts_give_different_samples(self, sample):
        assert len(set(await sample(range(16), temperature=1.0, top_p=1.0))) >= 8

    async def test_sampling_settings_are_per_request(self, sample):
        settings = [(0, 1.0), (0.001, 1.0), (5.0, 0.000001), (5.0, 1.0)]
        *low_entropy, high_entropy = await asyncio.gather(
            *(sample(range(8), temperature=temperature, top_p=top_p) for temperature, top_p in settings)
        )
        # Rounding, which depends on the batch, can swap two tokens that are equally likely.
        assert all(len(set(responses)) <= 2 for responses in low_entropy)
        assert len(set(high_entropy)) == 8

    async def test_concurrent_samples_are_independent(self, sample):
        # At this temperature, a token is drawn from the whole vocabulary, so shared random numbers would
        # show as equal tokens.
        tokens = await sample(range(64), temperature=1000.0, top_p=1.0, max_tokens=1)
        assert len(set(tokens)) >= 58


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_server_lifecycle_across_kill_and_resume(tmp_path):
    psutil = pytest.importorskip("psutil")
    (tmp_path / "job.toml").write_text(TINY_JOB)
    run_directory = tmp_path / "run"
    command = [sys.executable, "-m", "tts_async", "run", tmp_path / "job.toml", "--out", run_directory]

    def read_calls():
        return open_run(run_directory).calls().select("key", "text", "time").collect().rows()

    with subprocess.Popen(command) as process:
        try:
            wait_until(
                lambda: (
                    process.poll() is not None
                    or ((run_directory / "plan.parquet").exists() and len(read_calls()) >= 3)
                ),
                900,
            )
            servers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and len(servers) >= 3
    wait_until(lambda: all(map(has_exited, servers)), 10)
    initial_calls = read_calls()
    assert 3 <= len(initial_calls) < 14

    subprocess.run(command, check=True, timeout=900)
    final_calls = read_calls()
    assert (
        set(initial_calls) < set(final_calls)
        and len(final_calls) == len({key for key, *_ in final_calls}) == 14
    )
    assert (
        open_run(run_directory).open_table("embedded").read().height == 8
        and (run_directory / "report.html").exists()
    )

    subprocess.run(command, check=True, timeout=300)
    assert sorted(read_calls()) == sorted(final_calls)
    assert (run_directory / "log.jsonl").read_text().count("server_starting") == 2
