"""End-to-end recovery of the planted attractors. The analysis sees only the models' text."""

import json

import polars as pl
import pytest

import tts_async
from tts_async.config import resources
from tts_async.config.simulator import ModelBehaviour
from tts_async.simulator import planted, text_generation
from tts_async.simulator.questions import parse_question

pytestmark = pytest.mark.slow

BEHAVIOURS = {
    "sticky_self_refine": ModelBehaviour(attractors=1, hit_by_4=0.5),
    # A capture spreads through a population, so this gives RSA a hit rate near 60%.
    "sticky_rsa": ModelBehaviour(attractors=1, hit_by_4=0.2),
    "memoryless": ModelBehaviour(attractors=0),
}
PROBLEM_COUNT = 12
EACH_ATTRACTOR_RULE = pytest.mark.parametrize("method", ["self_refine", "rsa"], ids=["per_cluster", "pooled"])


def write_job(directory):
    problems_path = json.dumps(str(resources.JOBS_DIRECTORY / "problems/simulated.jsonl"))
    text = f"""
seeds = 3
endpoints.sim.serve = "simulator"
benchmarks.b = {{ path = {problems_path}, sample = {PROBLEM_COUNT} }}
analysis = {{ summarizer = "summarizer", embedder = "embedder", shuffles = 1 }}
models.summarizer = {{ endpoint = "sim", name = "summarizer", max_tokens = 256 }}
models.embedder = {{ endpoint = "sim", name = "embedder" }}
"""
    for name, behaviour in BEHAVIOURS.items():
        text += f'models.{name} = {{ endpoint = "sim", name = "{name}", max_tokens = 256 }}\n'
        for key, value in behaviour.model_dump(exclude_unset=True).items():
            text += f"endpoints.sim.simulator.models.{name}.{key} = {value}\n"
    for method, models, sizes in (
        ("self_refine", ["sticky_self_refine", "memoryless"], "states = 60"),
        ("rsa", ["sticky_rsa", "memoryless"], "states = 5\npopulation = 12\nparents = 3"),
        ("parallel", list(BEHAVIOURS), "population = 60"),
    ):
        text += f'[[experiments]]\nbenchmarks = ["b"]\nmodels = {models}\nmethod = "{method}"\n{sizes}\n'
    (directory / "planted.toml").write_text(text)
    return directory / "planted.toml"


def read_labels_with_ground_truth(run):
    """Return the analysis's `labels`, with a column `planted` for answers in a planted attractor."""
    questions = {problem.id: parse_question(problem.question) for problem in run.read_problems().values()}
    answers = run.answers().select("key", "model", "problem", "text").collect()
    is_planted = [
        text_generation.find_approaches(text)[0]
        in planted.get_attractors(model, BEHAVIOURS[model], questions[problem])
        for _, model, problem, text in answers.rows()
    ]
    return run.result("labels").join(answers.select("key", planted=pl.Series(is_planted)), on="key")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    return tts_async.run(write_job(directory), out=directory / "run", quiet=True)


def get_hit_rate(run, method, model):
    return run.metrics().filter(method=method, model=model, metric="hit_by_4").row(0, named=True)


def get_control_verdict(run, method, model):
    return run.result("comparisons").filter(kind="independent", method=method, model=model)["verdict"].item()


@EACH_ATTRACTOR_RULE
def test_planted_attractors_are_recovered(run, method):
    answers = read_labels_with_ground_truth(run).filter(method=method, model=f"sticky_{method}")
    assert answers.filter("planted")["in_attractor"].mean() > 0.9

    # The pooled rule can also accept sets that join part of the true attractor to unrelated clusters.
    attractors = run.result("attractors").filter(method=method, model=f"sticky_{method}").explode("clusters")
    members = attractors.join(answers, left_on=["problem", "clusters"], right_on=["problem", "cluster"])
    purity = members.group_by("problem", "attractor").agg(pl.col("planted").mean())
    assert purity.filter(pl.col("planted") > 0.9)["problem"].n_unique() >= PROBLEM_COUNT - 1


@EACH_ATTRACTOR_RULE
def test_interval_contains_planted_hit_rate(run, method):
    behaviour, estimate = BEHAVIOURS[f"sticky_{method}"], get_hit_rate(run, method, f"sticky_{method}")
    rate = planted.population_hit_by_4(behaviour, 12, 3) if method == "rsa" else behaviour.hit_by_4
    assert 0 < estimate["low"] <= rate <= estimate["high"]


@EACH_ATTRACTOR_RULE
def test_planted_attractors_exceed_independent_control(run, method):
    assert get_control_verdict(run, method, f"sticky_{method}") == "higher"


@EACH_ATTRACTOR_RULE
def test_memoryless_model_matches_independent_control(run, method):
    assert get_control_verdict(run, method, "memoryless") == "within_noise"


def test_run_is_marked_as_simulated(run):
    assert run.manifest.simulated
    assert "simulated" in (run.directory / "report.html").read_text().lower()
