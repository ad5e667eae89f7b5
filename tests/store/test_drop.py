import shutil
import subprocess

import polars as pl
import pytest

from tests.harness import PRICE_SETTING, get_prompt, read_answer_texts
from tests.store.helpers import (
    SimulatedKill,
    generate_tagged_run,
    kill_at_each_step,
    read_answer_tags,
    read_spend,
    snapshot_files,
)
from tts_async import InputError, open_run
from tts_async.commands.drop import DropSelection, drop_groups, find_groups, undo_drop
from tts_async.commands.merge import merge_runs
from tts_async.pipeline.runner import run_stages
from tts_async.store.retired import remove_drop
from tts_async.store.writer import MergeKind, RunWriter


def drop_from_run(run_directory, **selection):
    return drop_groups(run_directory, find_groups(run_directory, DropSelection(**selection)))


@pytest.mark.slow
async def test_corrected_problem_is_regenerated_and_old_spend_is_kept(
    harness,
):
    harness.write_problems(3)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 1")
    await harness.run_job("grade")
    file = harness.directory / "problems.jsonl"
    file.write_text(file.read_text().replace("Question 1", "Corrected"))
    with pytest.raises(InputError, match="tts-async drop"):
        await harness.run_job()

    drop_directory = drop_from_run(harness.run_directory, problems=["p1"])
    assert (read_spend(harness.run_directory), open_run(drop_directory).calls().collect().height) == (
        (15, 0.075, 0),
        5,
    )
    run = (await harness.run_job()).run
    assert ["Corrected" in get_prompt(body) for body in harness.server.requests] == [True] * 5
    assert run.answers().filter(problem="p1").collect()["outcome"].to_list() == [None] * 3
    usage = (await harness.run_job("analyze")).run.result("usage")
    assert usage.select("stage", "calls").rows() == [("generate", 15), ("retired", 5)]
    with pytest.raises(InputError, match="'Question 1\\?' is now 'Corrected"):
        undo_drop(harness.run_directory)


async def test_drop_does_not_refund_budget(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.04")
    assert (await harness.run_job()).incomplete_error is None
    drop_from_run(harness.run_directory, experiments=["self_refine"])
    assert "does not cover" in str((await harness.run_job()).incomplete_error)
    assert read_spend(harness.run_directory)[1] <= 0.04


async def test_dropping_model_includes_mixes_and_sweeps(harness):
    sweep_table = '\n[[experiments]]\nbenchmarks = "p"\nmodels = "b"\nmethod = "direct"\ntemperature = 0.5'
    harness.write_job(models='["a", "b", "mix"]', experiment='method = "direct"' + sweep_table)
    await harness.run_job()
    for selection, expected_models in [
        (DropSelection(experiments=["direct/b"]), ["b"]),
        (DropSelection(models=["b"]), ["b", "b@t0.5", "mix"]),
        (DropSelection(experiments=["a", "b"], models=["a"], problems=["p/p0"]), ["a"]),
    ]:
        assert find_groups(harness.run_directory, selection)["model"].to_list() == expected_models
    for selection in (
        DropSelection(),
        DropSelection(["rsa"]),
        DropSelection(models=["c"]),
        DropSelection(problems=["p9"]),
    ):
        with pytest.raises(InputError):
            find_groups(harness.run_directory, selection)
    drop_from_run(harness.run_directory, models=["b"])
    assert [experiment.model for experiment in open_run(harness.run_directory).manifest.job.experiments] == [
        "a"
    ]
    harness.edit_job('"model-b"', '"model-b", top_p = 0.5')
    assert ((await harness.run_job()).incomplete_error, len(harness.server.requests)) == (None, 3)


@pytest.mark.slow
async def test_confirmed_drop_is_reversed_by_undo(harness):
    harness.write_problems(2)
    harness.write_job(price=PRICE_SETTING)
    run = (await harness.run_job("analyze")).run
    before = (read_answer_texts(run), run.metrics().rows(), read_spend(harness.run_directory))
    files = snapshot_files(harness.run_directory)
    unconfirmed = harness.run_command("drop", harness.run_directory, "--model", "a", stdin=subprocess.DEVNULL)
    assert (unconfirmed.returncode, snapshot_files(harness.run_directory)) == (2, files)
    assert "10 calls, which cost $0.050" in unconfirmed.stderr

    drop_from_run(harness.run_directory, models=["a"])
    with pytest.raises(InputError, match="has changed"):
        run.metrics()
    assert (await run_stages(harness.run_directory, "analyze")).run.metrics().is_empty()
    undo_drop(harness.run_directory)
    run = (await run_stages(harness.run_directory, "analyze")).run
    assert (read_answer_texts(run), run.metrics().rows(), read_spend(harness.run_directory)) == before
    with pytest.raises(InputError, match="no drop to undo"):
        undo_drop(harness.run_directory)


async def test_undo_retires_replacement_sample(harness):
    harness.write_job(price=PRICE_SETTING)
    shutil.copytree(await generate_tagged_run(harness, "first"), out := harness.directory / "second")
    drop_from_run(out, problems=["p0"])
    await generate_tagged_run(harness, "second")
    assert "had been generated again" in undo_drop(out)[0]
    assert (read_answer_tags(out), read_spend(out)) == (["first"] * 3, (10, 0.05, 0))


async def test_undo_restores_shorter_sample(harness):
    harness.write_job(price=PRICE_SETTING)
    shutil.copytree(await generate_tagged_run(harness, "first"), out := harness.directory / "second")
    drop_from_run(out, problems=["p0"])
    harness.edit_job("states = 3", "states = 4")
    await generate_tagged_run(harness, "second")
    undo_drop(out)
    assert (read_answer_tags(out), read_spend(out)) == (["first"] * 3, (12, 0.06, 0))
    assert pl.read_parquet(out / "retired/*/calls/*.parquet")["text"].str.starts_with("second").sum() == 7


async def test_undo_keeps_continuation_of_merged_drop(harness):
    harness.write_job(price=PRICE_SETTING)
    shutil.copytree(await generate_tagged_run(harness, "first"), out := harness.directory / "second")
    merge_runs([drop_from_run(out, problems=["p0"])], out)
    harness.edit_job("states = 3", "states = 4")
    await generate_tagged_run(harness, "second")
    undo_drop(out)
    assert (read_answer_tags(out), read_spend(out)) == (["first"] * 3 + ["second"], (7, 0.035, 0))
    assert not list((out / "retired").iterdir())


async def test_undo_does_not_restore_only_failures(harness):
    out = await generate_tagged_run(harness, "run", max_calls=0)
    drop_from_run(out, problems=["p0"])
    await generate_tagged_run(harness, "run")
    undo_drop(out)
    assert (read_answer_tags(out), open_run(out).failures().height) == (["run"] * 3, 0)


async def test_remove_drop_keeps_rows_without_copy(harness):
    harness.write_job(price=PRICE_SETTING)
    shutil.copytree(await generate_tagged_run(harness, "first"), out := harness.directory / "second")
    drop_directory = drop_from_run(out, problems=["p0"])
    dropped_calls = open_run(drop_directory).calls().collect()
    await generate_tagged_run(harness, "second")  # The same keys, with other content.
    remove_drop(out, drop_directory)
    assert not drop_directory.exists()
    assert pl.read_parquet(out / "retired/*/calls/*.parquet").equals(dropped_calls)


async def test_stale_drop_marker_does_not_overwrite_responses(harness):
    """Synchronising a run with a tool that never deletes files can leave the marker of a finished drop."""
    harness.write_job(price=PRICE_SETTING)
    out = await generate_tagged_run(harness, "run")
    drop_directory = drop_from_run(out, problems=["p0"])
    await generate_tagged_run(harness, "run")
    open_run(out).read_plan().write_parquet(drop_directory / "unfinished.parquet")
    with RunWriter(out):
        assert read_spend(out) == (10, 0.05, 0)


async def test_undo_is_refused_during_unfinished_merge(harness):
    out = await generate_tagged_run(harness, "run")
    drop_from_run(out, problems=["p0"])
    with (
        pytest.raises(SimulatedKill),
        RunWriter(out) as writer,
        writer.track_merge(MergeKind.MERGE, "tts-async merge a --out run"),
    ):
        raise SimulatedKill
    with pytest.raises(InputError, match="First repeat it: tts-async merge"):
        undo_drop(out)


@pytest.mark.slow
async def test_killed_drop_is_atomic(harness, monkeypatch):
    harness.write_problems(2)
    harness.write_job(price=PRICE_SETTING)
    original, observed_states = await generate_tagged_run(harness, "run"), set()

    def drop_from_copy(step_count):
        drop_from_run(shutil.copytree(original, harness.directory / str(step_count)), problems=["p0"])

    for step_count in kill_at_each_step(drop_from_copy, monkeypatch):
        out = harness.directory / str(step_count)
        assert read_spend(out) == (10, 0.05, 0)
        with RunWriter(out):
            run = open_run(out)
        observed_states.add(
            (
                run.read_plan().height,
                len(read_answer_tags(out)),
                run.calls().collect().height,
                read_spend(out),
            )
        )
    assert observed_states == {(2, 6, 10, (10, 0.05, 0)), (1, 3, 5, (10, 0.05, 0))}


async def test_drop_resolves_merge_conflict(harness):
    code = "from tts_async import Method\nclass Mine(Method):\n    async def advance(self, turn, previous):\n"
    (harness.directory / "prompts").mkdir()
    for name, states in (("first", 2), ("second", 3)):
        (harness.directory / "mine.py").write_text(
            f"{code}        return await turn.ask('answer', by='{name}')"
        )
        (harness.directory / "prompts/answer.txt").write_text(name + " {{question}} {{answer_format}}")
        experiment = f'method = "mine.py:Mine"\nstates = {states}\nname = "n"\nprompts = "prompts"'
        harness.write_job(models='["mix"]', mix="anneal = [0, 1]", experiment=experiment)
        await harness.run_job(out=harness.directory / name)
    directories = [harness.directory / "first", harness.directory / "second"]
    with pytest.raises(InputError, match="tts-async drop"):
        merge_runs(directories, harness.run_directory)
    drop_from_run(directories[0], experiments=["Mine"])
    merge_runs(directories, harness.run_directory)
    assert ((await harness.run_job()).incomplete_error, harness.server.requests) == (None, [])


async def test_corrupt_derived_file_does_not_block_drop(harness):
    harness.write_problems(2)
    await harness.run_job()
    (harness.run_directory / "grades.parquet").write_bytes(b"PAR1")
    drop_from_run(harness.run_directory, problems=["p0"])
    assert open_run(harness.run_directory).answers().collect()["problem"].to_list() == ["p1"] * 3
