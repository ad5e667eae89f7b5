"""The precision that a run requests from the local server, which a scripted server replaces here."""

import json
from contextlib import asynccontextmanager

import pytest

from tts_async.commands.merge import merge_runs
from tts_async.config.loader import load_job
from tts_async.errors import InputError


@pytest.fixture
def loaded_precisions(harness, monkeypatch):
    """The precision of each model name at the latest server start."""
    loaded = {}

    @asynccontextmanager
    async def serve_scripted(precisions, log_path):
        loaded.clear()
        loaded.update(precisions)
        yield harness.server.url

    monkeypatch.setattr("tts_async.models.local.server.serve_local", serve_scripted)
    monkeypatch.setattr("tts_async.config.extras.find_spec", lambda name: True)
    set_default_precision(monkeypatch, "float32")
    return loaded


def set_default_precision(monkeypatch, precision):
    monkeypatch.setattr("tts_async.config.job.detect_default_precision", lambda: precision)


def write_local_job(harness, precision=None, **settings):
    harness.write_job(price=f', precision = "{precision}"' if precision else "", **settings)
    harness.edit_job(f'urls = ["{harness.server.url}"]', 'serve = "local"')


async def test_run_keeps_precision_on_another_cpu(harness, loaded_precisions, monkeypatch):
    write_local_job(harness)
    await harness.run_job()
    set_default_precision(monkeypatch, "bfloat16")
    write_local_job(harness, seeds=2)

    await harness.run_job()
    assert loaded_precisions == {"model-a": "float32"} and len(harness.server.requests) == 5

    await harness.run_job(out=harness.directory / "new")
    assert loaded_precisions == {"model-a": "bfloat16"}


async def test_only_models_without_samples_change_precision(harness, loaded_precisions):
    write_local_job(harness, "int8")
    await harness.run_job()
    write_local_job(harness, "bfloat16", models='["a", "b"]')

    await harness.run_job()

    assert loaded_precisions == {"model-a": "int8", "model-b": "bfloat16"}
    assert "models.a.precision stays int8" in (harness.run_directory / "log.jsonl").read_text()


async def test_run_without_stored_precision_resumes_unquantized(harness, loaded_precisions):
    write_local_job(harness)
    await harness.run_job()
    manifest = json.loads((harness.run_directory / "manifest.json").read_text())
    for model in manifest["job"]["models"].values():
        del model["precision"]
    (harness.run_directory / "manifest.json").write_text(json.dumps(manifest))
    write_local_job(harness, "int8", seeds=2)

    await harness.run_job()

    assert loaded_precisions == {"model-a": "float32"} and len(harness.server.requests) == 5


async def test_new_entry_for_loaded_model_shares_precision(harness, loaded_precisions):
    write_local_job(harness)
    await harness.run_job()
    write_local_job(harness, "int8", models='["a", "b"]')
    harness.edit_job("model-b", "model-a")

    await harness.run_job()

    assert loaded_precisions == {"model-a": "float32"} and len(harness.server.requests) == 5


def test_conflicting_precisions_are_rejected(harness, loaded_precisions):
    write_local_job(harness, models='["a", "b"]')
    harness.edit_job('"model-b",', '"model-a", precision = "int8",')
    with pytest.raises(InputError, match=r"models\.b\.precision.*models\.a runs it in float32"):
        load_job(harness.job_path)


async def test_merge_rejects_different_precisions(harness, loaded_precisions):
    for precision in ("int8", "float32"):
        write_local_job(harness, precision)
        await harness.run_job(out=harness.directory / precision)
    with pytest.raises(InputError, match=r"models\.a\.precision was float32, is now int8"):
        merge_runs([harness.directory / "int8", harness.directory / "float32"], harness.directory / "merged")
