"""A stored fork is never separated from the answers that it continues."""

import shutil

import polars as pl
import pytest

from tests.harness import PRICE_SETTING
from tests.store.helpers import add_fork, generate_tagged_run, open_writer, read_spend
from tts_async import open_run
from tts_async.commands.drop import DropSelection, drop_groups, find_groups, undo_drop
from tts_async.commands.merge import merge_runs
from tts_async.store.manifest import SuspectFilter
from tts_async.store.retired import create_row_filter, retire_suspects
from tts_async.store.schemas import PAID_TABLES
from tts_async.store.writer import RunWriter

COMPLETE_STEPS = {"": [1, 2, 3], "early": [2], "late": [3], "nested": [4]}


@pytest.fixture
async def forked_run(harness):
    """A chain of 3 states, with forks after its states 1 and 2, and a fork of the second fork."""
    harness.write_job(price=PRICE_SETTING)
    run_directory = await generate_tagged_run(harness, "forked")
    add_fork(run_directory, "early", fork_step=1)
    add_fork(run_directory, "late", fork_step=2)
    add_fork(run_directory, "nested", fork_step=3, source_variant="late")
    return run_directory


def read_steps(run_directory):
    answers = open_run(run_directory).answers().group_by("variant").agg(pl.col("step").sort())
    return dict(answers.collect().rows())


def read_links(run_directory):
    return (
        open_run(run_directory)
        .read_plan()
        .select("variant", "source_trajectory", "fork_step")
        .sort("variant")
    )


def drop_experiment(run_directory, name):
    drop_groups(run_directory, find_groups(run_directory, DropSelection(experiments=[name])))


async def test_merge_keeps_forks_and_their_links(harness, forked_run):
    merge_runs([forked_run], harness.run_directory)
    assert read_steps(harness.run_directory) == COMPLETE_STEPS
    assert read_links(harness.run_directory).equals(read_links(forked_run))
    assert read_links(forked_run)["fork_step"].to_list() == [None, 1, 2, 3]


async def test_merge_retires_forks_of_replaced_source(harness, forked_run):
    harness.edit_job("states = 3", "states = 4")
    longer_run = await generate_tagged_run(harness, "longer")
    merge_runs([forked_run, longer_run], harness.run_directory)
    merge_runs([longer_run], forked_run)
    for run_directory in (harness.run_directory, forked_run):
        assert read_steps(run_directory) == {"": [1, 2, 3, 4]}
        assert read_spend(run_directory)[0] == 5 + 3 + 7  # The source, its forks and the longer sample.


async def test_merge_does_not_attach_fork_to_another_sample_of_its_lost_source(harness, forked_run):
    with RunWriter(forked_run) as writer:
        for name in ("answers", "calls"):
            writer.get_table(name).rewrite(create_row_filter(pl.col("variant") != ""))
    merge_runs([forked_run, await generate_tagged_run(harness, "other")], harness.run_directory)
    assert read_steps(harness.run_directory) == {"": [1, 2, 3]}


async def test_merge_keeps_forks_of_extended_source(harness):
    original = await generate_tagged_run(harness, "original")
    shutil.copytree(original, harness.directory / "extended")
    add_fork(original, "late", fork_step=2)
    harness.edit_job("states = 3", "states = 4")
    merge_runs([await generate_tagged_run(harness, "extended"), original], harness.run_directory)
    assert read_steps(harness.run_directory) == {"": [1, 2, 3, 4], "late": [3]}


async def test_drop_includes_dependent_forks_and_undo_restores_them(forked_run):
    links = read_links(forked_run)
    drop_experiment(forked_run, "late")
    assert read_steps(forked_run) == {"": [1, 2, 3], "early": [2]}
    undo_drop(forked_run)
    assert read_steps(forked_run) == COMPLETE_STEPS
    assert read_links(forked_run).equals(links)


async def test_recovery_retires_only_forks_of_lost_answer(forked_run):
    with RunWriter(forked_run) as writer:
        is_lost = (pl.col("variant") == "") & (pl.col("step") == 2)
        writer.get_table("answers").rewrite(create_row_filter(~is_lost))
    (forked_run / ".writing").touch()  # As a kill leaves it.
    open_writer(forked_run)
    assert read_steps(forked_run) == {"": [1], "early": [2]}


async def test_guard_retires_only_forks_of_flagged_answer(forked_run):
    run = open_run(forked_run)
    text = run.answers().filter(variant="", step=2).collect()["text"].item()
    run.manifest.suspects = [SuspectFilter(drawn="a", since=0, equal={"text": text})]
    with RunWriter(forked_run) as writer:
        retire_suspects(
            run, {name: writer.get_table(name) for name in PAID_TABLES}, forked_run / "retired/guard"
        )
    assert read_steps(forked_run) == {"": [1], "early": [2]}
