import json

import pytest

from tests.config.starter_problems import STARTER_PROBLEMS
from tts_async import InputError
from tts_async.config import resources
from tts_async.config.extras import get_required_extras
from tts_async.config.loader import load_job
from tts_async.config.prompts import load_prompts

JOB_TEXT = """
[endpoints.e]
urls = ["http://127.0.0.1:1/v1"]
[models.a]
endpoint = "e"
name = "a"
max_tokens = 10
[mixes.mix]
models = ["a", "a"]
[benchmarks.p]
path = "p.jsonl"
[[experiments]]
benchmarks = ["p"]
models = ["a"]
method = "rsa"
"""


def load_job_text(tmp_path, text):
    (tmp_path / "job.toml").write_bytes(text.encode())
    return load_job(tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("old", "new", "key", "fix"),
    [
        ('"rsa"', '"rsa"\nparents = 16', "experiments[0].parents", "Set parents to 12 or less"),
        ('"rsa"', '"rsa"\nstates = 0', "experiments[0].states", "greater than or equal to 1"),
        ('"rsa"', '"rsa"\npopulation = 10_000_000', "experiments[0].population", "10000"),
        ('"rsa"', '"self-refine"', "experiments[0].method", "self_refine"),
        ('"rsa"', '"rsa"\noptions = { top_k = 5 }', "experiments[0].options", "rsa takes no options"),
        ('"rsa"', '"direct"\nstates = 4', "experiments[0].states", "Remove it"),
        ('"rsa"', '"rsa"\nconcentration = [0.5]', "experiments[0].concentration", "of a mix"),
        ('models = ["a"]', 'models = ["mixx"]', "experiments[0].models", "Did you mean mix?"),
        ("max_tokens", "max_token", "models.a.max_token", "Did you mean max_tokens?"),
        ("max_tokens = 10", "", "models.a.max_tokens", "required"),
        ('endpoint = "e"', 'endpoint = "gpu"', "models.a.endpoint", "Choose from: e"),
        ('["a", "a"]', '["a", "a"]\nweights = [1]', "mixes.mix", "needs 2 numbers"),
        ('["a", "a"]', '["a"]\nweights = [1]\nconcentration = 1', "mixes.mix", "Keep one"),
        ('["a", "a"]', '["a"]\npolicy = "escap"', "mixes.mix.policy", "Choose one of escape"),
        ("[endpoints.e]", "budget_usd = 5\n[endpoints.e]", "models.a.usd_per_million", "price"),
        ("[endpoints.e]", "seed = 5\n[endpoints.e]", "seed", "Did you mean seeds?"),
        ("[endpoints.e]", 'name = "../x"\n[endpoints.e]', "name", "no slash"),
        ("[[experiments]]", "[experiments]", "experiments", "double brackets"),
        ("http://", "http://me:SECRET@", "endpoints.e.urls", "api_key_env"),
        ("urls", 'api_key = "SECRET"\nurls', "endpoints.e.api_key", "Did you mean api_key_env?"),
    ],
)
def test_error_names_file_key_and_fix(tmp_path, old, new, key, fix):
    with pytest.raises(InputError) as error:
        load_job_text(tmp_path, JOB_TEXT.replace(old, new))
    assert f"job.toml: {key}: " in str(error.value)
    assert fix in str(error.value)
    assert "SECRET" not in str(error.value)


def test_bom_and_crlf_are_accepted(tmp_path):
    assert load_job_text(tmp_path, "\ufeff" + JOB_TEXT.replace("\n", "\r\n")) == load_job_text(
        tmp_path, JOB_TEXT
    )


def test_sweeps_expand_and_base_point_keeps_its_name(tmp_path):
    job = load_job_text(tmp_path, JOB_TEXT + "temperature = [0.5, 1.0]\nparents = [1, 2]")
    assert [(experiment.variant, experiment.model) for experiment in job.experiments] == [
        ("N=12 K=1", "a@t0.5"),
        ("N=12 K=1", "a"),
        ("N=12 K=2", "a@t0.5"),
        ("N=12 K=2", "a"),
    ]
    assert job.models["a@t0.5"].temperature == 0.5
    job = load_job_text(
        tmp_path, JOB_TEXT.replace('models = ["a"]', 'models = "mix"') + "concentration = [0, 0.75]"
    )
    assert [experiment.model for experiment in job.experiments] == ["mix", "mix@c0.75"]


def test_included_file_owns_its_paths_and_errors(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.toml").write_text('include = "../job.toml"\n' + JOB_TEXT)
    job = load_job_text(tmp_path, 'include = ["parts/base.toml"]\nmodels.a.max_tokens = 99')
    assert (job.models["a"].max_tokens, job.models["a"].name) == (99, "a")
    assert job.benchmarks["p"].path == str(tmp_path / "parts/p.jsonl")
    (tmp_path / "parts/base.toml").write_text(JOB_TEXT.replace("name", "nme"))
    with pytest.raises(InputError, match=r"base\.toml: models\.a\.nme"):
        load_job(tmp_path / "job.toml")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{{questoin}}", "is unknown"),
        ("{question} {{answer_format}}", "double braces"),
        ("Solve.", "no placeholder"),
    ],
)
def test_invalid_prompt_override_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "answer.txt").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        load_prompts(str(tmp_path))


def test_prompt_override_ignores_filename_case(tmp_path):
    (tmp_path / "Revise.TXT").write_text("{{question}} End with \\boxed{answer}.")
    assert load_prompts(str(tmp_path)).render("revise", question="Q") == "Q End with \\boxed{answer}."


def test_only_local_job_needs_an_extra():
    extras = {
        name: get_required_extras(load_job(resources.JOBS_DIRECTORY / f"{name}.toml"))
        for name in ("local", "vllm", "simulated")
    }
    assert extras == {"local": ["local"], "vllm": [], "simulated": []}


def test_starter_gold_answers_match_brute_force():
    rows = map(json.loads, (resources.JOBS_DIRECTORY / "problems/starter.jsonl").read_text().splitlines())
    expected_rows = {name: (question, str(solve())) for name, (question, solve) in STARTER_PROBLEMS.items()}
    assert {row["id"]: (row["question"], row["answer"]) for row in rows} == expected_rows


def test_conflicting_parallel_sizes_are_rejected(harness):
    second_table = (
        '[[experiments]]\nbenchmarks = "p"\nmodels = "a"\nmethod = "parallel"\npopulation = 5\nseeds = 30'
    )
    harness.write_job(experiment=f'method = "parallel"\npopulation = 60\nseeds = 3\n{second_table}')
    with pytest.raises(InputError, match="3 seeds of 60 samples and 30 of 5"):
        load_job(harness.job_path)
    harness.edit_job("seeds = 30", 'seeds = 30\nname = "few"')
    assert [
        (experiment.seeds, experiment.population) for experiment in load_job(harness.job_path).experiments
    ] == [
        (3, 60),
        (30, 5),
    ]
