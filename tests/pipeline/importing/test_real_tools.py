"""Runs each tool from its package against the simulator, and compares the import with its own totals."""

import json
import os
import sys
from pathlib import Path

import anyio
import polars as pl
import pytest

from tests.real_servers.install import CACHE_DIRECTORY, NotInstalled, install_once, run_install_step
from tts_async.config.simulator import SimulatorSettings
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.pipeline.runner import run_stages
from tts_async.simulator.server import serve_simulator

pytestmark = pytest.mark.slow

REQUIREMENTS = {
    "inspect_ai": ("inspect-ai==0.3.299", "openai"),
    "lm_eval": ("lm-eval[api]==0.4.13",),
    "openevolve": ("openevolve==0.4.1",),
}


def install_tool(name):
    """Return the interpreter of the tool's environment. A failed install skips, or fails in CI."""
    directory, uv = CACHE_DIRECTORY / REQUIREMENTS[name][0], (sys.executable, "-m", "uv")

    environment = os.environ | {"PYTHONWARNINGS": "ignore"}  # Some source distributions warn when built.

    def populate():
        run_install_step(*uv, "venv", "--python", sys.executable, directory)
        run_install_step(*uv, "pip", "install", "--python", directory, *REQUIREMENTS[name], env=environment)

    try:
        install_once(directory, populate)
    except NotInstalled as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be installed: {error}")
    return directory / "bin/python"


async def run_tool(name, directory):
    """Run the tool's script in `directory`, and return the totals that the tool itself reported."""
    command = [install_tool(name), Path(__file__).with_name("tool_scripts") / f"run_{name}.py"]
    environment = {"PATH": os.defpath, "HOME": str(directory), "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    async with serve_simulator(SimulatorSettings(default={"accuracy": 0.6}), ["a", "b"]) as url:
        with anyio.fail_after(240):
            result = await anyio.run_process([*command, url], cwd=directory, env=environment, check=False)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return json.loads((directory / "expected.json").read_text())


def sum_tokens(answers):
    return {name: answers[f"given_{name}"].sum() for name in ("input_tokens", "output_tokens")}


async def test_inspect_ai_accuracy_and_tokens_match(tmp_path):
    expected = await run_tool("inspect_ai", tmp_path)
    import_trajectories(tmp_path / "output", tmp_path / "run")
    run = (await run_stages(tmp_path / "run", "analyze")).run

    assert run.read_plan().group_by("method", "states").len().sort("method").rows() == [
        ("direct", 1, 18),
        ("self_critique", 3, 18),
    ]
    assert any(0 < totals["accuracy"] < 1 for totals in expected.values())
    for method, totals in expected.items():
        accuracy = run.metrics().filter(method=method, metric="accuracy")["value"].item()
        tokens = sum_tokens(run.answers().filter(method=method).collect())
        assert tokens | {"accuracy": accuracy} == pytest.approx(totals)


async def test_lm_eval_score_matches(tmp_path):
    expected = await run_tool("lm_eval", tmp_path)
    run = import_trajectories(tmp_path / "output", tmp_path / "run")

    answers = run.answers().collect()
    assert answers.group_by("model", "seed").len().sort("seed").rows() == [
        ("a", seed, 24) for seed in range(3)
    ]
    assert 0 < expected["exact_match,first"] < 1
    assert answers.filter(seed=0)["correct"].mean() == pytest.approx(expected["exact_match,first"])
    assert answers.filter(pl.col("seed") > 0)["correct"].is_null().all()
    assert run.read_problems()["sums", "0"].question == "What is 100 + 17?"


async def test_openevolve_best_score_and_tokens_match(tmp_path):
    expected = await run_tool("openevolve", tmp_path)
    run = import_trajectories(tmp_path / "output", tmp_path / "run")

    answers = run.answers().collect()
    actual = sum_tokens(answers) | {"calls": answers.height, "best_score": answers["grade_score"].max()}
    assert actual == expected
    assert run.read_plan().height == 1
    assert run.manifest.job.mixes["a+b"].models == ("a", "b")
    assert answers["generation_index"].null_count() == 0

    for name, pattern in {"trace": "evolution_trace*", "checkpoints": "checkpoints/*"}.items():
        part = import_trajectories(tmp_path / "output" / pattern, tmp_path / name)
        assert part.read_plan().height == 1
        assert part.answers().collect()["grade_score"].max() == expected["best_score"]
        assert set(part.answers().collect()["given_id"]) <= set(answers["given_id"])
