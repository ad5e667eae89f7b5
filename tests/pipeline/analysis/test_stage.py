import errno
import shutil
from importlib.util import find_spec

import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

from benchmarks.paper_sized import build_paper_sized_run
from tests.pipeline.analysis.synthetic_runs import build_run, edit_table, get_counts, make_chain, run_analysis
from tests.runs import open_test_session, run_analysis_stage
from tts_async.errors import Halted, InputError
from tts_async.pipeline.analysis import stage
from tts_async.pipeline.analysis.batching import publish
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.store.run import Run
from tts_async.store.schemas import APPEND_TABLES
from tts_async.store.writer import RunWriter


@pytest.fixture
def small_run(tmp_path, monkeypatch):
    """A run with four problems, each in a separate batch."""
    monkeypatch.setattr("tts_async.pipeline.analysis.batching.reader.ANSWERS_PER_BATCH", 1)
    return build_run(tmp_path, [row for name in "pqrs" for row in make_chain("x" + "a" * 11, problem=name)])


@pytest.fixture
def analysed_problems(monkeypatch):
    problems, analyze_batch = [], stage.analyze_batch
    monkeypatch.setattr(
        stage,
        "analyze_batch",
        lambda batch: problems.append(batch.plan["problem"][0]) or analyze_batch(batch),
    )
    return problems


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory):
    """A run with every method and model setting on three problems."""
    run = build_paper_sized_run(tmp_path_factory.mktemp("grid"), scale=0.001, text_length=10)
    settings = run.manifest.job.analysis.model_copy(update={"shuffles": 2, "sweep_problems": 0})
    job = run.manifest.job.model_copy(update={"analysis": settings})
    run.manifest.model_copy(update={"job": job}).save(run.directory)
    return run


def copy_reversed(run, directory):
    directory.mkdir()
    shutil.copy(run.directory / "manifest.json", directory)
    with RunWriter(directory) as writer:
        for name in APPEND_TABLES:
            writer.extend(name, run.open_table(name).scan().collect().reverse())
        for name in ("plan", "problems", "grades", "embedded"):
            writer.replace_table(name, run.open_table(name).read().reverse())
    return Run(directory)


def assert_same_results(first, second):
    assert not first.result("comparisons").is_empty()
    for name, schema in TABLES.items():
        assert first.result(name).schema == pl.Schema(schema)
        assert_frame_equal(first.result(name), second.result(name), check_exact=True)


@pytest.mark.slow
async def test_results_are_independent_of_order_batches_and_workers(grid_run, tmp_path, monkeypatch):
    await run_analysis(grid_run)
    monkeypatch.setattr("tts_async.pipeline.analysis.batching.reader.ANSWERS_PER_BATCH", 1)
    monkeypatch.setattr("tts_async.pipeline.analysis.batching.reader._ROWS_PER_BUCKET", 3000)
    monkeypatch.setattr("tts_async.pipeline.analysis.batching.executors.MAX_IN_PROCESS_ITEMS", 0)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    assert_same_results(grid_run, await run_analysis(copy_reversed(grid_run, tmp_path / "run")))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
async def test_local_ray_gives_same_results_without_api_server(grid_run, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS")  # Ray's agents call deprecated asyncio functions.
    observed, write_atomically = {"commands": "", "hosts": set()}, stage.write_atomically

    def inspect_processes_and_write(path):
        for child in psutil.Process().children(recursive=True):
            observed["commands"] += " ".join(child.cmdline())
            observed["hosts"] |= {
                connection.laddr.ip.removeprefix("::ffff:") for connection in child.net_connections()
            }
        return write_atomically(path)

    await run_analysis(grid_run)
    monkeypatch.setattr(stage, "write_atomically", inspect_processes_and_write)
    assert_same_results(grid_run, await run_analysis(copy_reversed(grid_run, tmp_path / "run"), "local"))
    assert "raylet" in observed["commands"]
    assert "dashboard.py" not in observed["commands"]
    assert observed["hosts"] - {"::1"} == {"127.0.0.1"}


@pytest.mark.slow
async def test_rerun_recomputes_only_changed_batches(small_run, analysed_problems):
    await run_analysis(small_run)
    await run_analysis(small_run)
    assert analysed_problems == list("pqrs")
    edit_table(small_run, "grades", lambda rows: rows.with_columns(correct=pl.col("key") == 12))
    assert get_counts(await run_analysis(small_run))["coverage"] == (1, 4)
    assert analysed_problems == list("pqrsq")
    assert len(list((small_run.directory / "analysis/batches").iterdir())) == 4


async def test_interrupted_analysis_keeps_finished_batches(small_run, analysed_problems, monkeypatch):
    async with open_test_session(small_run.directory) as session:
        analyze_batch = stage.analyze_batch

        def interrupt_second_batch(batch):
            session.interrupted = len(analysed_problems) == 1
            return analyze_batch(batch)

        with monkeypatch.context() as patch:
            patch.setattr(stage, "analyze_batch", interrupt_second_batch)
            await run_analysis_stage(session)
    assert analysed_problems == list("pq")
    with pytest.raises(InputError, match="no summary"):
        small_run.result("summary")
    await run_analysis(small_run)
    assert analysed_problems == list("pqrs")


@pytest.mark.slow
async def test_full_disk_while_publishing_removes_summary(small_run, monkeypatch):
    await run_analysis(small_run)
    edit_table(small_run, "grades", lambda rows: rows.with_columns(correct=True))
    write_table = publish._write_table

    def raise_disk_full(directory, name, frames):
        if name == "labels":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_table(directory, name, frames)

    monkeypatch.setattr(publish, "_write_table", raise_disk_full)
    with pytest.raises(Halted, match="No space left"):
        await run_analysis(small_run)
    assert not (small_run.directory / "analysis/summary.parquet").exists()


async def test_full_disk_while_unpacking_vectors_halts_stage(small_run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stage, "VectorFile", raise_disk_full)
    with pytest.raises(Halted, match="No space left"):
        await run_analysis(small_run)


@pytest.mark.slow
@pytest.mark.parametrize("planned", [True, False])
async def test_run_without_answers_gets_every_table(small_run, planned):
    for name in APPEND_TABLES:
        shutil.rmtree(small_run.directory / name, ignore_errors=True)
    for name in ("grades", "embedded", *(() if planned else ["plan"])):
        (small_run.directory / f"{name}.parquet").unlink()
    run = await run_analysis(small_run)
    nonempty_tables = {name for name in TABLES if run.result(name).height}
    assert nonempty_tables == (
        {"summary", "experiments", "groups", "trajectories", "sample"} if planned else {"summary"}
    )
