"""Runs that store legacy code digests resume, merge and undo drops."""

import json
import shutil

import polars as pl
import pytest

from tests.plugins.test_digests import HINTED_METHOD, LEGACY_DIGESTS, SET_PROMPT
from tts_async import InputError, open_run
from tts_async.commands import solve
from tts_async.commands.drop import DropSelection, drop_groups, find_groups, undo_drop
from tts_async.commands.merge import merge_runs
from tts_async.commands.questions import build_questions
from tts_async.config.loader import load_job
from tts_async.pipeline.runner import get_default_run_directory, run_job
from tts_async.plugins import split_digest
from tts_async.session.compatibility import compute_code_digests
from tts_async.utils.hashing import stable_hash


def write_method(harness, code=HINTED_METHOD):
    (harness.directory / "mine.py").write_text(code)
    harness.write_job(experiment='method = "mine.py:Mine"\nstates = 2\noptions = { hint = "Check." }')


def store_legacy_digests(run_directory, version):
    path = run_directory / "manifest.json"
    sources = {"method Mine": LEGACY_DIGESTS[version], "start of Mine": ""}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sources": sources}))


async def test_resume_upgrades_legacy_digest(harness):
    write_method(harness, code := f"{HINTED_METHOD}{SET_PROMPT}configure('OLD')")
    expected = (await harness.run_job()).run.manifest.sources
    store_legacy_digests(harness.run_directory, "3.13")
    write_method(harness, code.replace("'a'", "'b'"))
    with pytest.raises(InputError, match="code of the method Mine has changed"):
        await harness.run_job()

    write_method(harness, code)
    assert (await harness.run_job()).run.manifest.sources == expected
    assert harness.server.requests == []
    write_method(harness, code.replace("OLD", "NEW"))
    with pytest.raises(InputError, match="code of the method Mine has changed"):
        await harness.run_job()


async def test_merge_compares_legacy_and_current_digests(harness):
    current, old_313, old_314, reseeded, edited = (harness.directory / name for name in "abcde")
    for directory, code in [
        (edited, HINTED_METHOD.replace("'a'", "'b'")),
        (reseeded, f"{HINTED_METHOD}import random\nrandom.seed(1)"),
        (current, HINTED_METHOD),
    ]:
        write_method(harness, code)
        await harness.run_job(out=directory)
    for directory, version in [(old_313, "3.13"), (old_314, "3.14")]:
        store_legacy_digests(shutil.copytree(current, directory), version)
    expected = open_run(current).manifest.sources["method Mine"]

    merge_runs([old_313, old_314], harness.directory / "legacy")
    (harness.directory / "mine.py").unlink()
    merge_runs([old_313, old_314, current], harness.directory / "mixed")
    for name in ("legacy", "mixed"):
        assert open_run(harness.directory / name).manifest.sources["method Mine"] == expected
    for runs in ([old_313, edited], [edited, old_313], [old_313, current, reseeded]):
        with pytest.raises(InputError, match="code of the method Mine has changed"):
            merge_runs(runs, harness.directory / "refused")


@pytest.mark.parametrize("is_edited", [False, True])
async def test_undo_compares_legacy_digest(harness, is_edited):
    write_method(harness)
    await harness.run_job()
    store_legacy_digests(harness.run_directory, "3.13")
    drop_groups(harness.run_directory, find_groups(harness.run_directory, DropSelection(models=["a"])))
    write_method(harness, HINTED_METHOD.replace("'a'", "'b'") if is_edited else HINTED_METHOD)
    expected = (await harness.run_job()).run.manifest.sources
    if is_edited:
        with pytest.raises(InputError, match="code of the method Mine has changed"):
            undo_drop(harness.run_directory)
    else:
        undo_drop(harness.run_directory)
    assert open_run(harness.run_directory).manifest.sources == expected


async def test_outputs_with_legacy_version_are_upgraded(harness):
    write_method(harness, HINTED_METHOD + "    def output(self, state): return state")
    await harness.run_job("grade")
    outputs = pl.read_parquet(path := harness.run_directory / "outputs.parquet")
    legacy_version = pl.lit(stable_hash("c14ff34eb76d"), outputs["method"].dtype)
    outputs.with_columns(method=legacy_version, output=False).write_parquet(path)
    await harness.run_job("grade")
    assert pl.read_parquet(path).equals(outputs.with_columns(output=False))


async def test_solve_finds_run_named_by_legacy_digest(harness, monkeypatch):
    monkeypatch.chdir(harness.directory)
    write_method(harness, code := HINTED_METHOD.replace("self.options", "dict(hint=1)") + "print('OLD')")

    def get_inputs():
        return solve.build_solve_inputs(
            load_job(harness.job_path), build_questions("Why?"), solve.SolveConfig("mine.py:Mine", "a", 2)
        )

    legacy_digests = {
        name: split_digest(text)[1][2] for name, text in compute_code_digests(get_inputs().job).items()
    }
    with monkeypatch.context() as patch:
        patch.setattr(solve, "compute_code_digests", lambda job: legacy_digests)
        inputs = get_inputs()
    assert get_inputs().job.name != inputs.job.name
    await run_job(inputs, get_default_run_directory(inputs.job), "generate", None)
    assert get_inputs().job.name == inputs.job.name
    write_method(harness, code.replace("OLD", "NEW"))
    assert get_inputs().job.name != inputs.job.name
