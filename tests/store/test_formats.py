"""Runs stored by earlier releases still open and resume.

formats/N contains a small simulated run in format N, with its job. Never regenerate or edit these files.

- 1-killed finished one seed and was killed during a second: once between a critique and its revision, and
  once between a sample's call and its answer. It has two sizes of `parallel`, a judge, a custom method and
  API keys.
- 2-full uses what format 2 added: chats, logprobs, steps, early ends, problem columns, a named experiment and
  a dropped problem.
- 2-killed finished 2 of 5 states of `self_refine`, and was killed between the critique and the revision of
  state 4. Its newest rows are in journals.
- 3-full has numeric scores with feedback. Its fork and its call with tools were added through RunWriter.
- 3-imported is an imported tree with scores, tokens, costs and a missing parent.
- 4-full has a code benchmark with limits, `self_debug`, a fork of it, and a model with the python tool.
"""

import json

import polars as pl
import pyarrow.parquet as pq
import pytest

import tts_async
from tests.store.helpers import (
    copy_fixture,
    kill_at_each_step,
    open_writer,
    read_run_contents,
    snapshot_files,
)
from tts_async.commands.drop import undo_drop
from tts_async.commands.merge import merge_runs
from tts_async.commands.show import find_trajectory
from tts_async.config.loader import load_job
from tts_async.pipeline.runner import run_job, run_offline
from tts_async.session.inputs import read_inputs
from tts_async.store import message_packing
from tts_async.store.forks import read_fork_links
from tts_async.store.schemas import APPEND_TABLES, FILE_TABLES, FORMAT_VERSION

OLD_FIXTURES = ["1", "1-killed", "2", "2-full", "2-killed"]


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_frozen_run_opens_and_resumes_without_requests(tmp_path, version):
    study = copy_fixture(version, tmp_path / "study")
    stored = tts_async.open_run(study / "run")
    answers, calls = stored.answers().sort("key").collect(), stored.calls().collect()
    assert (answers.height, answers["correct"].null_count()) == (9, 0)
    assert (calls["stage"] == "generate").sum() == 11

    resumed = tts_async.run(study / "job.toml", study / "run", quiet=True)
    assert resumed.calls().collect().equals(calls)
    for run in (stored, resumed):
        drawn = calls["drawn"].unique()
        assert {run.manifest.job.models[name].neutral_sampling for name in drawn} == {version > 1}
    assert resumed.answers().sort("key").collect().equals(answers)
    assert set(resumed.metrics()["method"]) == {"reasoning_cache", "rsa"}


@pytest.mark.slow
def test_format_2_features_are_preserved(tmp_path):
    study = copy_fixture("2-full", tmp_path / "study")
    stored = read_run_contents(study / "run")
    run = tts_async.run(study / "job.toml", study / "run", quiet=True)
    assert read_run_contents(run.directory) == stored
    assert [run.open_table(name).read().height for name in ("answers", "calls", "steps", "ends")] == [
        26,
        26,
        1,
        2,
    ]
    assert run.read_retired_calls(["cost"]).height == 35
    calls = run.calls().filter(variant="chat").sort("step").collect()
    assert calls["logprobs"].list.len().min() > 0
    assert [message.role for message in message_packing.unpack_messages(run, calls)[1]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert set(run.result("metrics_by")["level"]) == {"sum"}


async def test_format_3_features_are_preserved(tmp_path):
    study = copy_fixture("3-full", tmp_path / "study")
    stored = read_run_contents(study / "run")
    await run_job(read_inputs(load_job(study / "job.toml")), study / "run", "generate")
    merge_runs([study / "run"], study / "merged")
    assert read_run_contents(study / "run") == stored
    assert read_run_contents(study / "merged")[1:] == stored[1:]  # A merge does not copy grades.

    run = tts_async.open_run(study / "run")
    first_answer = run.answers().filter(step=1).collect()
    assert first_answer.select("correct", "grade_score", "feedback").row(0) == (False, -27.0, "Off by 27.")
    assert read_fork_links(run)["fork_step"].to_list() == [2]
    calls = run.calls().drop_nulls("tool_calls").collect()
    assert json.loads(calls["tool_calls"].item())[0]["id"] == "call_1"
    assert json.loads(calls["reasoning_details"].item()) == [{"data": "opaque"}]
    [[_, request, result]] = message_packing.unpack_messages(run, calls)
    assert request.tool_calls[0].id == result.tool_call_id == "call_0"


def test_format_3_imported_tree_is_preserved(tmp_path):
    run_directory = copy_fixture("3-imported", tmp_path / "study") / "run"
    open_writer(run_directory)
    run = tts_async.open_run(run_directory)
    answers = run.answers().sort("generation_index").collect()
    assert answers.select("given_id", "given_parent_id", "step", "parents", "grade_score").rows() == [
        ("a", None, 1, [], 0.5),
        ("b", "a", 2, [0], 1.5),
        ("c", "a", 2, [0], -1.0),
        ("d", "b", 3, [0], 2.0),
        ("e", "pruned", 1, [], None),
    ]
    usage = answers.select("given_input_tokens", "given_output_tokens", "given_cost", "randomized")
    assert usage.unique().rows() == [(100, 20, 0.01, True)]
    assert run.manifest.job.experiments[0].is_tree


def test_format_3_migration_leaves_a_missing_score_missing(tmp_path):
    run_directory = copy_fixture("3-full", tmp_path / "study") / "run"
    grades = pl.read_parquet(run_directory / "grades.parquet")
    grades.with_columns(grade_score=pl.lit(None, pl.Float64)).write_parquet(run_directory / "grades.parquet")
    assert "wrong" in grades["outcome"]
    for version in (3, FORMAT_VERSION):
        assert json.loads((run_directory / "manifest.json").read_text())["format_version"] == version
        assert tts_async.open_run(run_directory).answers().collect()["grade_score"].is_null().all()
        open_writer(run_directory)


async def test_format_4_features_are_preserved(tmp_path):
    study = copy_fixture("4-full", tmp_path / "study")
    stored = read_run_contents(study / "run")
    await run_job(read_inputs(load_job(study / "job.toml")), study / "run", "generate")
    assert read_run_contents(study / "run") == stored
    run = tts_async.open_run(study / "run")
    assert set(read_fork_links(run)["fork_step"]) == {1}
    assert set(run.open_table("steps").read()["name"]) == {"evaluate_answer", "tool"}
    assert run.manifest.job.benchmarks["functions"].limits == {"cpu_seconds": 5}
    assert run.manifest.job.experiments[0].uses_feedback


async def test_keys_draws_and_parents_are_stable(tmp_path):
    study = copy_fixture(1, tmp_path / "study")
    new_result = await run_job(read_inputs(load_job(study / "job.toml")), study / "new", "generate")
    runs = tts_async.open_run(study / "run"), new_result.run
    old, new = (run.answers().select("key", "call_key", "drawn", "parents").sort("key") for run in runs)
    assert new.collect().equals(old.collect())


@pytest.mark.slow
def test_killed_format_1_run_resumes_only_missing_calls(tmp_path):
    study = copy_fixture("1-killed", tmp_path / "study")
    files = {path: path.read_bytes() for path in study.rglob("*") if path.is_file()}
    before = tts_async.open_run(study / "run")
    answers, calls = before.answers().collect(), before.calls().collect()
    samples = answers.filter(method="parallel").sort("seed", "slot")
    assert samples.select("variant", "seed", "slot").rows() == [("", 0, slot) for slot in range(5)] + [
        ("", 1, 0)
    ]
    assert {path: path.read_bytes() for path in study.rglob("*") if path.is_file()} == files

    run = tts_async.run(study / "job.toml", study / "run", quiet=True)
    assert set(answers.select("key", "text").rows()) < set(
        run.answers().select("key", "text").collect().rows()
    )
    new = run.calls().collect().slice(calls.height)
    generated_counts = new.filter(stage="generate").group_by("method").len()
    assert dict(generated_counts.rows()) == {"parallel": 1, "self_refine": 3, "Twice": 5}
    assert new.filter(stage="summarize").height == 9  # The answers of the second seed.
    assert new.filter(stage="grade").height <= 9
    assert pl.read_parquet(study / "run/answers/*.parquet").height == 20
    assert run.metrics().filter(method="Twice", metric="accuracy")["n"].item() == 2
    assert not [path for path in run.directory.rglob("*.*") if b"not-a-real-key" in path.read_bytes()]


@pytest.mark.slow
async def test_killed_format_2_run_resumes_only_missing_calls(tmp_path):
    study = copy_fixture("2-killed", tmp_path / "study")
    stored_calls = tts_async.open_run(study / "run").calls().collect()
    result = await run_job(read_inputs(load_job(study / "job.toml")), study / "run", "generate")
    calls = result.run.calls().collect()
    assert calls.head(6).equals(stored_calls)
    assert calls.slice(6).select("step", "role").rows() == [(4, "revise"), (5, "critique"), (5, "revise")]


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["1-killed", "2-full", "2-killed"])
def test_killed_migration_reads_the_same_and_completes(tmp_path, monkeypatch, fixture):
    expected = read_run_contents(copy_fixture(fixture, tmp_path / "original") / "run")
    run_directory = copy_fixture(fixture, tmp_path / "study") / "run"
    kill_count = 0
    for _ in kill_at_each_step(lambda _: open_writer(run_directory), monkeypatch):
        assert read_run_contents(run_directory) == expected
        assert tts_async.open_run(run_directory).needs_migration
        kill_count += 1
    assert kill_count > 5
    assert read_run_contents(run_directory) == expected
    assert not tts_async.open_run(run_directory).needs_migration


@pytest.mark.parametrize("fixture", OLD_FIXTURES)
def test_old_run_is_read_with_current_columns_and_not_modified(tmp_path, fixture):
    run = tts_async.open_run(copy_fixture(fixture, tmp_path / "study") / "run")
    files_before = snapshot_files(run.directory)
    for name, schema in (APPEND_TABLES | FILE_TABLES).items():
        snapshot, last_column = run.open_table(name), schema.names[-1:]
        rows = snapshot.read()
        assert rows.columns == schema.names
        batches = [rows.clear(), *snapshot.iter_batches()]
        assert pl.concat(batches).equals(rows)
        row_groups = [row_group.read(last_column) for row_group in snapshot.iter_row_groups()]
        assert pl.concat(row_groups).equals(rows.select(last_column))
        if "key" in rows:
            assert snapshot.fetch_rows(rows["key"]).sort(pl.all()).equals(rows.sort(pl.all()))
    answers = run.answers().collect()
    assert answers["grade_score"].count() > 0
    assert answers["grade_score"].equals(answers["correct"].cast(pl.Float64))
    assert snapshot_files(run.directory) == files_before


@pytest.mark.parametrize("fixture", OLD_FIXTURES)
def test_migrated_files_are_readable_without_tts_async(tmp_path, fixture):
    run_directory = copy_fixture(fixture, tmp_path / "study") / "run"
    open_writer(run_directory)
    for name, schema in APPEND_TABLES.items():
        for path in run_directory.glob(f"**/{name}/*.parquet"):
            assert pq.read_schema(path).names == schema.names
    answer_count = tts_async.open_run(run_directory).open_table("answers").count_rows()
    assert pq.read_table(run_directory / "answers").num_rows == answer_count  # This is what pandas calls.
    for path in ("grades.parquet", "verdicts/*.parquet"):
        rows = pl.read_parquet(run_directory / path).filter(pl.col("outcome").is_in(["correct", "wrong"]))
        assert rows["grade_score"].equals((rows["outcome"] == "correct").cast(pl.Float64))


def test_corrupt_derived_file_does_not_block_migration(tmp_path):
    run_directory = copy_fixture(2, tmp_path / "study") / "run"
    (run_directory / "grades.parquet").write_bytes(b"PAR1")
    open_writer(run_directory)
    assert not tts_async.open_run(run_directory).needs_migration


def test_newer_format_is_refused(tmp_path):
    path = copy_fixture(2, tmp_path / "study") / "run/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(tts_async.InputError, match="newer tts-async"):
        tts_async.open_run(path.parent)


@pytest.mark.slow
async def test_format_1_prompts_are_rebuilt_without_custom_code(tmp_path):
    run_directory = copy_fixture("1-killed", tmp_path / "study") / "run"
    trajectory = await find_trajectory(run_directory, {"method": "self_refine"}, 2)
    critique, revision = trajectory.calls
    assert critique["text"] in revision["messages"][0].content
    assert [
        call["messages"] for call in (await find_trajectory(run_directory, {"method": "Twice"}, 1)).calls
    ] == [None]
    result = await run_offline(run_directory, "analyze")
    assert "accuracy of Twice are unknown" in str(result.incomplete_error)
    assert result.run.result("experiments").height == 3


def test_undo_interrupted_in_format_2_is_resumed(tmp_path):
    run_directory = copy_fixture("2-full", tmp_path / "study") / "run"
    (run_directory / ".merging").write_text("tts-async drop run --undo")
    with pytest.raises(tts_async.InputError, match="First repeat it: tts-async drop run --undo"):
        merge_runs([run_directory / "retired/drop-0001"], run_directory)
    undo_drop(run_directory)
    assert tts_async.open_run(run_directory).calls().collect().height == 26 + 35
