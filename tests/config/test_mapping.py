"""Tests of jobs that are built from a Python mapping instead of a file."""

import tomllib
from copy import deepcopy
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from tts_async.config import resources
from tts_async.config.loader import build_job, load_job
from tts_async.errors import InputError

JOB = {
    "endpoints": {"mock": {"serve": "simulator"}},
    "models": {"a": {"endpoint": "mock", "name": "m", "max_tokens": 9}},
    "benchmarks": {"mine": {"path": "problems.csv"}},
    "experiments": [{"benchmarks": "mine", "models": "a", "method": "rsa"}],
}


def with_experiment(**settings):
    return JOB | {"experiments": [JOB["experiments"][0] | settings]}


@pytest.mark.parametrize("name", ["simulated.toml", "vllm.toml", "paper/main.toml"])
def test_mapping_gives_same_job_as_file(name, monkeypatch):
    file = resources.JOBS_DIRECTORY / name
    monkeypatch.chdir(file.parent)
    job = build_job({"name": file.stem} | tomllib.loads(file.read_text()))
    assert job.model_dump_json() == load_job(file).model_copy(update={"file": None}).model_dump_json()


def test_paths_start_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = build_job(JOB)
    assert (job.name, job.benchmarks["mine"].path) == ("job", str(tmp_path / "problems.csv"))


def test_mapping_is_not_modified_or_shared():
    mapping = deepcopy(JOB)
    mapping["models"]["a"]["extra_body"] = {"stop": ["END"]}
    original = deepcopy(mapping)
    job = build_job(mapping)
    assert mapping == original
    mapping["models"]["a"]["extra_body"]["stop"].clear()
    assert job.models["a"].extra_body == {"stop": ["END"]}


def test_python_types_equal_their_toml_equivalents():
    def build_json(path, population, temperature, top_k):
        mapping = with_experiment(population=population, temperature=temperature)
        mapping["benchmarks"] = MappingProxyType({"mine": {"path": path}})
        mapping["models"] = {"a": JOB["models"]["a"] | {"extra_body": {"top_k": top_k}}}
        return build_job(mapping).model_dump_json()

    expected = build_json("p.csv", [4, 8], [0.5, 1.0], 20)
    assert build_json(Path("p.csv"), range(4, 9, 4), tuple(np.linspace(0.5, 1, 2)), np.int64(20)) == expected


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (with_experiment(parents=16), r"experiments\[0\].parents: "),
        (with_experiment(method=print), r"experiments\[0\].method: Pass a class or a function"),
        (with_experiment(population={4, 8}), r"experiments\[0\].population: A value of type set"),
        (JOB | {"seed": 1}, "seed: .*Did you mean seeds"),
        (JOB | {"seeds": None}, "seeds: "),
        (JOB | {"mixes": {1: {}}}, "mixes.1: A key must be a string"),
        (JOB | {"include": "absent.toml"}, "include: .*working directory"),
        (JOB | {"experiments": JOB["experiments"][0]}, "experiments: This must be a list"),
        ({}, "experiments: There is nothing to run"),
    ],
)
def test_error_names_key(mapping, message):
    with pytest.raises(InputError, match=f"^job: {message}"):
        build_job(mapping)


def test_error_names_source_of_included_key(tmp_path):
    (file := tmp_path / "base.toml").write_text("[models.a]\ntemperature = -1")
    with pytest.raises(InputError, match=r"base\.toml: models.a.temperature"):
        build_job(JOB | {"include": [file]})
    with pytest.raises(InputError, match=r"^job: models.a.temperature"):
        build_job(JOB | {"include": [file], "models": {"a": JOB["models"]["a"] | {"temperature": -2}}})


def test_cyclic_mapping_is_rejected():
    mapping = dict(JOB)
    mapping["analysis"] = mapping
    with pytest.raises(InputError, match="too deeply"):
        build_job(mapping)
