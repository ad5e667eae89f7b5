"""A library that is not installed is reported, with the fix, before any request is sent."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

from tts_async.commands.check import check_job
from tts_async.commands.plan import plan_job
from tts_async.config import extras
from tts_async.config.loader import load_job
from tts_async.errors import InputError
from tts_async.pipeline.runner import RunOptions, run_stages

SUMMARIES = 'summarizer = "b"'
MINILM_ERROR = "The MiniLM embedder needs onnxruntime"


@pytest.fixture
def hide_module(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda name: monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def mock_minilm(monkeypatch):
    """Replace the model, so that no download is needed."""
    monkeypatch.setattr("tts_async.pipeline.embedding.stage.ensure_downloaded", lambda: None)
    from tts_async.pipeline.embedding.local import HashedWords

    monkeypatch.setattr("tts_async.pipeline.embedding.minilm.MiniLM", HashedWords)


@pytest.mark.slow
async def test_summaries_need_minilm_only_in_the_embed_stage(harness, hide_module):
    hide_module("onnxruntime")
    harness.write_job(analysis=SUMMARIES)
    with pytest.raises(InputError, match=MINILM_ERROR):
        await harness.run_job("report")
    with pytest.raises(InputError, match=MINILM_ERROR):
        await check_job(load_job(harness.job_path))
    assert MINILM_ERROR in (await plan_job(load_job(harness.job_path), None)).notes[0]
    assert harness.server.requests == []

    assert (await harness.run_job("grade")).incomplete_error is None
    harness.server.requests = []
    with pytest.raises(InputError, match=MINILM_ERROR):
        await run_stages(harness.run_directory, "analyze")
    assert harness.server.requests == []  # No summary was paid for.


@pytest.mark.slow
async def test_a_stored_minilm_run_needs_it_only_for_new_answers(harness, hide_module, mock_minilm):
    harness.run_directory = Path("runs/job").resolve()
    harness.write_job(analysis='local_embedder = "minilm"')
    await harness.run_job("embed")
    hide_module("onnxruntime")
    harness.write_job(analysis="")
    assert (await harness.run_job("embed")).incomplete_error is None

    harness.write_problems(2)
    with pytest.raises(InputError, match=MINILM_ERROR):
        await harness.run_job("embed")
    with pytest.raises(InputError, match=MINILM_ERROR):
        await check_job(load_job(harness.job_path))
    assert harness.server.requests == []

    harness.write_job(analysis='local_embedder = "words"')
    assert (await harness.run_job("embed")).incomplete_error is None


async def test_ray_is_required_before_generation(harness, hide_module):
    hide_module("ray")
    with pytest.raises(InputError, match=r"--ray needs ray.*pip install '\.\[ray\]'"):
        await harness.run_job("report", options=RunOptions(ray_address="local"))
    assert harness.server.requests == []


async def test_a_local_summarizer_is_required_before_generation(harness, hide_module):
    hide_module("torch")
    harness.write_job(analysis=f'{SUMMARIES}\nlocal_embedder = "words"\n[endpoints.cpu]\nserve = "local"')
    harness.edit_job('b = { endpoint = "e"', 'b = { endpoint = "cpu"')
    harness.edit_job('models = ["a", "b"]', 'models = ["a", "a2"]')
    harness.edit_job("[models]", '[models]\na2 = { endpoint = "e", name = "model-b", max_tokens = 100 }')
    with pytest.raises(InputError, match=r"needs torch.*pip install '\.\[local\]'"):
        await harness.run_job("report")
    assert harness.server.requests == []
    assert (await harness.run_job("generate")).incomplete_error is None


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "check", "serve"])
def test_commands_report_a_missing_games_extra(harness, command):
    harness.edit_job('path = "problems.jsonl"', 'builtin = "reasoning_gym"\ntask = "maze"')
    (harness.directory / "sitecustomize.py").write_text("import sys\nsys.modules['reasoning_gym'] = None")
    result = harness.run_command(command, "job.toml", env=os.environ | {"PYTHONPATH": str(harness.directory)})
    assert result.returncode == 2
    assert "pip install '.[games]'" in " ".join(result.stderr.split())


def test_the_fix_names_a_python_version_that_has_a_build(hide_module, monkeypatch):
    hide_module("onnxruntime")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 1))
        message = extras.MINILM.describe_missing()
    assert "not available for Python 3.15. In your clone of tts-async, with Python 3.14" in message


@pytest.mark.parametrize("feature", [extras.MINILM, extras.RAY], ids=["minilm", "ray"])
def test_max_python_matches_the_environment_marker(feature):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = project["optional-dependencies"].get(feature.extra, project["dependencies"])
    (requirement,) = (line for line in requirements if line.startswith(feature.modules))
    assert requirement.endswith(f"python_version < '3.{feature.max_python[1] + 1}'")
