import re
from pathlib import Path

import pytest

from tests.datasets import samples
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.datasets.download import Download
from tts_async.models.client.budget import compute_max_cost
from tts_async.models.providers.openrouter import OpenRouter
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs

ROOT = Path(__file__).parents[2]
PAPER_DIRECTORY = ROOT / "jobs" / "paper"
PAID_JOBS = sorted(file.stem for file in PAPER_DIRECTORY.glob("*.toml"))
# Each of these jobs contains the previous one, so they share a run directory and generate it once.
NESTED = ["main", "stability", "judges", "all"]
SWEEP = [NESTED, *([name] for name in PAID_JOBS if name not in NESTED)]
PAPERS_GRANITE = "ibm-granite/granite-4.1-8b"
SAMPLES = {
    "imo": samples.write_imo,
    "amo": samples.write_amo,
    "games": samples.write_games,
    "arc": samples.write_arc,
}


@pytest.fixture(autouse=True)
def _block_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("SIMULATOR_KEY", "not-a-secret")
    monkeypatch.setattr(Download, "fetch", lambda self: pytest.fail(f"{self.url} was requested"))
    monkeypatch.chdir(tmp_path)


def load_paper_job(name):
    return load_job(PAPER_DIRECTORY / f"{name}.toml")


def write_simulated_job(name, directory, problems, seeds=3):
    """Return job `name` on the simulator, with `problems` synthetic problems per benchmark."""
    lines = [f'include = ["{PAPER_DIRECTORY / name}.toml"]', f"seeds = {seeds}"]
    directory.mkdir(parents=True)
    for endpoint in load_paper_job(name).endpoints:
        lines.append(
            f'endpoints.{endpoint} = {{ serve = "simulator", urls = [], api_key_env = "SIMULATOR_KEY" }}'
        )
    lines += [f'benchmarks.{item}.path = "{write(directory, problems)}"' for item, write in SAMPLES.items()]
    (directory / "job.toml").write_text("\n".join(lines))
    return load_job(directory / "job.toml")


@pytest.mark.parametrize("name", PAID_JOBS)
async def test_paid_job_plan_matches_budget_and_manual(name):
    job = load_paper_job(name)
    usd = (await plan_job(job, None)).total.usd
    assert usd < job.budget_usd < 1.5 * usd

    page = (ROOT / "docs" / "reproducing.md").read_text()
    row = re.search(rf"^\| `{name}\.toml` \|.*\| \$([\d,.]+) \| \$([\d,]+) \|$", page, re.MULTILINE)
    planned, budget = (float(figure.replace(",", "")) for figure in row.groups())
    assert (planned, budget) == (pytest.approx(usd, rel=0.05), job.budget_usd)


@pytest.mark.parametrize("name", PAID_JOBS)
async def test_vllm_job_matches_paid_job_on_local_servers(name):
    paid, vllm_job = load_paper_job(name), load_paper_job(f"vllm/{name}")
    assert vllm_job.experiments == paid.experiments
    assert (vllm_job.models["granite"].name, vllm_job.models["granite"].reasoning_effort) == (
        PAPERS_GRANITE,
        None,
    )
    assert vllm_job.name == f"{paid.name}-vllm"
    assert (await plan_job(vllm_job, None)).total.usd < vllm_job.budget_usd
    urls = [
        url
        for item in vllm_job.get_used_models()
        for url in vllm_job.endpoints[vllm_job.models[item].endpoint].urls
    ]
    assert all(url.startswith("http://localhost:") for url in urls)


@pytest.mark.parametrize("name", PAID_JOBS)
def test_paid_job_uses_current_models_and_price_limits(name):
    job = load_paper_job(name)
    assert PAPERS_GRANITE not in [model.name for model in job.models.values()]
    limit = OpenRouter().build_chat_body(job.models["oss"], 0, (), True)["provider"]["max_price"]
    assert limit["prompt"] > 0.15 and limit["completion"] > 0.6
    assert compute_max_cost(job.models["oss"], 0, 10**6) >= limit["completion"]


def test_main_job_matches_paper_grid():
    job = load_paper_job("main")
    assert {
        (item.method, item.states, item.population, item.parents, item.seeds) for item in job.experiments
    } == {
        ("reasoning_cache", 60, 1, None, 3),
        ("self_refine", 60, 1, None, 3),
        ("rsa", 5, 12, 3, 3),
        ("parallel", 1, 60, None, 3),
    }
    assert len(job.experiments) == 4 * 4 * 3
    assert [job.models[name].temperature for name in job.get_members("mix")] == [1.0, 1.0, 0.2]


def test_combined_job_covers_every_job():
    combined = load_paper_job("all")
    covered = {item.label: item for item in combined.experiments}
    for job in map(load_paper_job, set(PAID_JOBS) - {"all", "pilot", "forks"}):
        for item in job.experiments:
            assert item.states <= covered[item.label].states
            assert item.seeds <= covered[item.label].seeds
        assert job.models.items() <= combined.models.items()
        assert job.mixes.items() <= combined.mixes.items()


async def assert_runs_to_its_report(name, directory, problems, seeds):
    job = write_simulated_job(name, directory / name, problems, seeds).model_copy(update={"name": "job"})
    outcome = await run_job(read_inputs(job), directory / "run")

    assert outcome.incomplete_error is None
    assert "simulated" in outcome.report_path.read_text().lower()
    experiments = outcome.run.result("experiments")
    assert experiments["finished"].to_list() == [problems] * sum(not item.fork for item in job.experiments)
    assert experiments.select("pending", "grader_errors", "no_gold").sum().row(0) == (0, 0, 0)
    assert not experiments["not_embedded"].sum()
    assert bool(outcome.run.result("judges").height) == bool(job.benchmarks["imo"].audit_judge)
    if job.analysis.stability_problems:
        assert "seed" in outcome.run.result("stability")["setting"]


@pytest.mark.slow
@pytest.mark.parametrize("names", [*SWEEP, ["vllm/all"]], ids="+".join)
async def test_paper_job_runs_on_simulator(tmp_path, names):
    for name in names:
        size = 2 if name == "pilot" else 1
        await assert_runs_to_its_report(name, tmp_path, problems=size, seeds=size)


@pytest.mark.slow
async def test_jobs_in_one_directory_share_calls(tmp_path):
    calls = []
    for name in ("temperature", "pools"):
        job = write_simulated_job(name, tmp_path / name, 1).model_copy(update={"name": name})
        run = (await run_job(read_inputs(job), tmp_path / "run", until="generate")).run
        calls.append(run.calls().collect().height)
    # The second job has 11 RSA experiments, of which `oss` and `mix` are stored, and 180 parallel answers.
    assert calls == [6 * 60, 6 * 60 + 9 * 60 + 180]
