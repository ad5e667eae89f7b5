import pytest

from tests.harness import start_scripted_server
from tests.models.mocks import MockResponse, MockServer, load_recording, make_error_response
from tts_async.commands.discover import bind_job_to_servers
from tts_async.config.loader import load_job
from tts_async.errors import InputError

METRICS = MockResponse(b"vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n")


@pytest.fixture
def job(monkeypatch, pytestconfig):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return load_job(pytestconfig.rootpath / "jobs/vllm.toml")


def make_listing(**roots):
    rows = [{"id": name, "root": root, "owned_by": "vllm"} for name, root in roots.items()]
    return {"/v1/models": MockResponse({"data": rows})}


@pytest.mark.parametrize(
    ("first_pages", "second_pages", "models"),
    [
        (make_listing(a="org/big", b="org/big"), make_listing(b="org/big", a="org/big"), ["a"]),
        (make_listing(a="/model", b="/model"), make_listing(b="/model"), ["b"]),
        (make_listing(a="org/big"), make_listing(b="org/big"), ["a"]),
        (make_listing(a="/model"), make_listing(b="/model"), ["a", "b"]),
    ],
)
async def test_aliases_of_one_model_are_not_a_mix(job, first_pages, second_pages, models):
    async with MockServer(pages=first_pages) as first, MockServer(pages=second_pages) as second:
        discovered_job = await bind_job_to_servers(job, [first.url, second.url], print)
    assert (discovered_job.get_generation_models(), bool(discovered_job.mixes)) == (models, len(models) > 1)


@pytest.mark.parametrize(
    ("page", "cause"),
    [(make_error_response(503, "Loading"), "not ready"), (make_error_response(404), "lists no")],
)
async def test_server_without_models_is_an_error(job, page, cause):
    async with (
        MockServer(pages=make_listing(a="org/big")) as first,
        MockServer(pages={"/v1/models": page}) as second,
    ):
        with pytest.raises(InputError, match=f"{second.url} .*{cause}"):
            await bind_job_to_servers(job, [first.url, second.url], print)


async def test_max_concurrency_sums_over_replicas(job):
    pages = make_listing(a="org/big")
    async with MockServer(pages=pages | {"/metrics": METRICS}) as large, MockServer(pages=pages) as other:
        discovered_job = await bind_job_to_servers(job, [large.url, other.url], print)
    assert discovered_job.endpoints[discovered_job.models["a"].endpoint].max_concurrency == 1280 + 256


async def test_missing_key_error_names_variable(job):
    async with MockServer(pages={"/v1/models": load_recording("vllm-render/bad_key")}) as server:
        with pytest.raises(InputError, match="export VLLM_API_KEY="):
            await bind_job_to_servers(job, [server.url], print)


async def test_servers_with_same_model_are_replicas(harness, job):
    notes = []
    with start_scripted_server() as second:
        harness.server.models, second.models = ["org/big", "org/text-embedding"], ["org/big"]
        job = await bind_job_to_servers(job, [harness.server.url, second.url], notes.append)
    assert (job.name, job.get_generation_models(), job.models["big"].max_tokens) == ("big", ["big"], 1000)
    assert job.endpoints[job.models["big"].endpoint].urls == (harness.server.url, second.url)
    assert {experiment.model for experiment in job.experiments} == {"big"}
    assert "mixing is skipped" in notes[-1]


async def test_models_keep_server_order_and_get_safe_names(harness, job):
    with start_scripted_server() as second:
        harness.server.models, second.models = ["z/../.."], ["llama3:8b"]
        urls = [second.url.removesuffix("/v1"), harness.server.url]
        job = await bind_job_to_servers(job, urls, lambda note: None)
    assert job.name == "llama3-8b+-2"
    assert [job.models[name].name for name in job.mixes["mix"].models] == ["llama3:8b", "z/../.."]
