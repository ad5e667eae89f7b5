import shutil
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

from tests.harness import PRICE_SETTING, read_answer_texts
from tests.store.helpers import (
    FORMATS_DIRECTORY,
    generate_tagged_run,
    kill_at_each_step,
    read_answer_tags,
    read_spend,
    snapshot_files,
)
from tts_async import InputError, open_run
from tts_async.commands.merge import merge_runs
from tts_async.config.loader import load_job
from tts_async.config.shard import Shard
from tts_async.pipeline.runner import run_job, run_stages
from tts_async.session.inputs import read_inputs
from tts_async.store import append_table
from tts_async.store.writer import RunWriter


async def generate_shard(harness, number, total, out=None):
    inputs = read_inputs(load_job(harness.job_path), shard=Shard(number, total))
    return await run_job(inputs, out or harness.directory / f"shard{number}", "generate")


@pytest.mark.slow
async def test_merged_shards_equal_unsharded_run(harness):
    harness.write_problems(8)
    experiments = 'method = "rsa"\nstates = 3\npopulation = 3\nparents = 2'
    experiments += '\n[[experiments]]\nbenchmarks = "p"\nmodels = "a"\nmethod = "parallel"\npopulation = 6'
    harness.write_job(experiment=experiments, models='["mix"]', price=PRICE_SETTING, top="budget_usd = 9")
    unsharded = (await harness.run_job("analyze", out=harness.directory / "whole")).run
    shards = [(await generate_shard(harness, number, 3)).run for number in (1, 2, 3)]
    assert sorted(run.read_plan()["problem"].n_unique() for run in shards) == [2, 3, 3]
    directories = [run.directory for run in shards]
    files_before = snapshot_files(*directories)

    assert "only 2 shards of 3 (without 2)" in "".join(merge_runs(directories[::2], harness.run_directory))
    assert merge_runs(directories, harness.run_directory) == [
        f"Merged 3 runs, with {read_spend(directories[1])[0]} new calls."
    ]
    assert merge_runs([*directories, directories[0]], harness.run_directory) == [
        "Merged 3 runs, with 0 new calls."
    ]
    merged = (await run_stages(harness.run_directory, "analyze")).run
    assert read_answer_texts(merged) == read_answer_texts(unsharded)
    for table in ("metrics", "curves", "comparisons", "usage"):
        assert merged.result(table).equals(unsharded.result(table))
    assert (read_spend(harness.run_directory), merged.manifest.shards) == (
        read_spend(unsharded.directory),
        [],
    )
    assert snapshot_files(*directories) == files_before
    assert ((await harness.run_job()).incomplete_error, harness.server.requests) == (None, [])


async def test_shards_share_budget_and_merged_run_spends_remainder(harness):
    harness.write_problems(30)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.3")  # Enough for 60 of the 150 calls.
    results = [await generate_shard(harness, number, 3) for number in (1, 2, 3)]
    assert all("This shard's budget of $0.10 " in str(result.incomplete_error) for result in results)
    shard_request_count = len(harness.server.requests)
    merge_runs([result.run.directory for result in results], harness.run_directory)
    await harness.run_job()
    assert 30 <= shard_request_count < shard_request_count + len(harness.server.requests) <= 60


async def test_shard_keeps_its_problems_when_job_changes(harness):
    harness.write_problems(4)
    first = set((await generate_shard(harness, 1, 2)).run.read_plan()["problem"])
    harness.write_problems(7)
    assert set((await generate_shard(harness, 1, 2)).run.read_plan()["problem"]) > first
    with pytest.raises(InputError, match="contains shard 1/2, so it cannot take shard 1/3"):
        await generate_shard(harness, 1, 3)
    file = harness.directory / "problems.jsonl"
    file.write_text(file.read_text().partition("\n")[2])
    with pytest.raises(InputError, match="would go to another shard"):
        await generate_shard(harness, 1, 2)


async def test_empty_shard_completes_and_merges(harness):
    results = [await generate_shard(harness, number, 2) for number in (1, 2)]
    assert [result.incomplete_error for result in results] == [None, None]
    merge_runs([result.run.directory for result in results], harness.run_directory)
    assert len(read_answer_tags(harness.run_directory)) == 3


@pytest.mark.parametrize("text", ["0/3", "4/3", "3", "1/0", "a/b", "", "1/99999"])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(InputError, match="I counts from 1"):
        Shard.parse(text)


@pytest.mark.slow
async def test_merge_keeps_longest_sample_and_counts_both(harness):
    harness.write_job(price=PRICE_SETTING)
    short = await generate_tagged_run(harness, "short", max_calls=3)
    long = await generate_tagged_run(harness, "long")
    merge_runs([short], harness.run_directory)
    assert (
        "1 trajectory had been generated more than once"
        in merge_runs([short, long], harness.run_directory)[0]
    )
    assert read_answer_tags(harness.run_directory) == ["long"] * 3
    assert open_run(harness.run_directory).failures().is_empty()
    assert read_spend(harness.run_directory) == (8, 0.04, 0)

    # A further merge carries the spend over, and counts no call twice.
    merge_runs([short, harness.run_directory, long], harness.directory / "further")
    assert (read_answer_tags(harness.directory / "further"), read_spend(harness.directory / "further")) == (
        ["long"] * 3,
        (8, 0.04, 0),
    )


async def test_early_stopped_sample_counts_at_planned_length(harness):
    harness.write_job(experiment='method = "parallel"\npopulation = 9\nstop = "agreement"')
    agreed = await generate_tagged_run(harness, "agreed")
    harness.server.script = lambda _: f"split \\boxed{{{len(harness.server.requests)}}}"
    split = (await harness.run_job(out=harness.directory / "split")).run.directory
    merge_runs([agreed, split], harness.run_directory)
    assert (
        read_answer_tags(harness.run_directory),
        open_run(harness.run_directory).read_plan()["answers"].item(),
    ) == (["agreed"] * 3, 3)
    merge_runs([split, agreed], other := harness.directory / "other")
    assert (read_answer_tags(other), open_run(other).read_plan()["answers"].item()) == (["split"] * 9, 9)


async def test_continued_copy_is_not_retired(harness):
    harness.write_job(price=PRICE_SETTING)
    first = await generate_tagged_run(harness, "first", max_calls=2)
    shutil.copytree(first, harness.directory / "copy")
    merge_runs([first, await generate_tagged_run(harness, "copy")], harness.run_directory)
    assert (read_answer_tags(harness.run_directory), read_spend(harness.run_directory)) == (
        ["first", "copy", "copy"],
        (5, 0.025, 0),
    )
    assert not (harness.run_directory / "retired").exists()


@pytest.mark.slow
async def test_duplicate_verdict_is_used_once_and_counted_twice(harness):
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "judge"\njudge = "b"')
    for name, verdict in (("one", "correct"), ("two", "incorrect")):
        harness.server.script = lambda body, verdict=verdict: (
            f"Verdict: {verdict}" if body["model"] == "model-b" else "\\boxed{7}"
        )
        await harness.run_job("grade", out=harness.directory / name)
    merge_runs([harness.directory / "one", harness.directory / "two"], harness.run_directory)
    run = (await harness.run_job("grade")).run
    assert (harness.server.requests, run.answers().collect()["correct"].to_list()) == ([], [True] * 3)
    assert (run.calls().collect().height, read_spend(harness.run_directory)[0]) == (6, 12)


@pytest.mark.parametrize(
    ("change_job", "expected_message"),
    [
        (
            lambda harness: harness.edit_job('"model-a",', '"model-a", top_p = 0.5,'),
            "top_p was 0.5, is now 1.0",
        ),
        (
            lambda harness: harness.edit_job('"model-a",', '"model-a", neutral_sampling = false,'),
            "sampling was False",
        ),
        (lambda harness: harness.write_problems(1, question="Another?"), "problem 'p0' of p: 'Another"),
        (
            lambda harness: harness.edit_job("max_tokens = 100", "max_tokens = 50"),
            "5 of its 5 stored responses reached",
        ),
    ],
)
async def test_incompatible_runs_are_rejected(harness, change_job, expected_message):
    first_run = await generate_tagged_run(harness, "one")
    change_job(harness)
    with pytest.raises(InputError, match=expected_message):
        merge_runs([first_run, await generate_tagged_run(harness, "two")], harness.run_directory)
    assert not harness.run_directory.exists()


async def test_settings_that_do_not_affect_samples_may_differ(harness):
    first_run = await generate_tagged_run(harness, "one")
    harness.write_job(top='name = "other"', models='["b"]')
    harness.edit_job('"model-b"', '"model-b", top_p = 0.5')
    harness.edit_job('"model-a"', '"unused"')
    harness.write_problems(1, gold="2")
    assert (
        "gold answers of 1 problem"
        in merge_runs([first_run, await generate_tagged_run(harness, "two")], harness.run_directory)[0]
    )
    job = open_run(harness.run_directory).manifest.job
    assert (job.models["a"].name, job.models["b"].top_p, len(job.experiments)) == ("model-a", 0.5, 2)
    with pytest.raises(InputError, match="would modify"):
        merge_runs([first_run, harness.run_directory], harness.run_directory)


@pytest.mark.slow
async def test_killed_merge_blocks_writers_until_repeated(harness, monkeypatch):
    harness.write_job(price=PRICE_SETTING)
    short = await generate_tagged_run(harness, "short", max_calls=3)
    harness.write_problems(2)
    long = await generate_tagged_run(harness, "long")

    def merge_copy(step_count):
        merge_runs([long], shutil.copytree(short, harness.directory / str(step_count)))

    for step_count in kill_at_each_step(merge_copy, monkeypatch):
        out = harness.directory / str(step_count)
        if read_spend(out)[0] != 13 and step_count:
            with pytest.raises(InputError, match="First repeat it: tts-async merge"), RunWriter(out):
                pass
        merge_runs([long], out)
        assert (read_answer_tags(out), read_spend(out)) == (["long"] * 6, (13, 0.065, 0))
    assert step_count > 10


@pytest.mark.slow
async def test_merge_copies_whole_parts_and_detects_corruption(harness, monkeypatch):
    monkeypatch.setattr(append_table, "PART_BYTES", 1)  # Every run then adds a part.
    for problem_count in (1, 2, 3):
        harness.write_problems(problem_count)
        source = await generate_tagged_run(harness, "source")
    harness.write_problems(1)
    await harness.run_job()
    merge_runs([source], harness.run_directory)
    assert (harness.run_directory / "calls/part-000001.parquet").read_bytes() == (
        source / "calls/part-000001.parquet"
    ).read_bytes()
    harness.write_problems(4)
    await harness.run_job()
    assert (
        len(harness.server.requests),
        len(read_answer_tags(harness.run_directory)),
        read_spend(harness.run_directory)[0],
    ) == (5, 12, 25)

    part = source / "calls/part-000001.parquet"
    offset = pq.read_metadata(part).row_group(0).column(13).data_page_offset + 60  # Inside the `text` column.
    part.write_bytes((content := part.read_bytes())[:offset] + b"????" + content[offset + 4 :])
    with pytest.raises(InputError, match=r"source/calls/part-000001.parquet is damaged"):
        merge_runs([source], harness.directory / "other")


def test_format_1_run_merges_with_its_migrated_copy(tmp_path):
    fixture = FORMATS_DIRECTORY / "1-killed/run"
    old, migrated = (shutil.copytree(fixture, tmp_path / name) for name in ("old", "migrated"))
    with RunWriter(migrated):
        files_before = snapshot_files(old)
    merge_runs([old, migrated], out := tmp_path / "out")
    for table in ("answers", "calls", "vectors"):
        merged_rows, migrated_rows = (
            open_run(path).open_table(table).read().sort("key") for path in (out, migrated)
        )
        assert merged_rows.equals(migrated_rows)
    assert (read_spend(out), snapshot_files(old)) == (read_spend(migrated), files_before)
    assert not (out / "retired").exists()


def test_format_1_summary_is_not_reused_for_another_sample(tmp_path):
    fixture = FORMATS_DIRECTORY / "1/run"
    out, other = (shutil.copytree(fixture, tmp_path / name) for name in ("out", "other"))
    with RunWriter(out) as writer:
        summary = pl.DataFrame({"key": [1], "stage": "summarize", "time": 0.0})
        writer.extend(
            "calls", summary.hstack(open_run(out).read_plan().select("benchmark", "problem").head(1))
        )
        writer.get_table("answers").rewrite(
            lambda rows: rows.slice(0, 1).set_column(
                rows.schema.get_field_index("text"), "text", [["Another sample."]]
            )
        )
    merge_runs([other], out)
    assert read_answer_texts(open_run(out)) == read_answer_texts(open_run(other))
    assert open_run(out).calls().filter(key=1).collect().is_empty()


@pytest.mark.slow
async def test_shards_copied_from_run_share_remaining_budget(harness):
    harness.write_problems(6)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.3")
    await harness.run_job()  # Half of the budget, which is more than a shard's third.
    harness.write_problems(30)
    harness.server.requests, directories = [], []
    for number in (1, 2, 3):
        directories.append(shutil.copytree(harness.run_directory, harness.directory / f"copy-{number}"))
        inputs = read_inputs(load_job(harness.job_path), shard=Shard(number, 3))
        for _ in range(2):
            assert "budget of $0.20 " in str(
                (await run_job(inputs, directories[-1], "generate")).incomplete_error
            )
    assert 15 <= len(harness.server.requests) <= 30
    merge_runs(directories[:2], harness.directory / "two")
    assert open_run(harness.directory / "two").manifest.budget_usd == pytest.approx(0.25)


@pytest.mark.parametrize("name", ["plan.parquet", "problems.parquet"])
async def test_merge_names_corrupt_or_missing_file(harness, name):
    await harness.run_job()
    for damage_file in (lambda path: path.write_bytes(path.read_bytes()[:100]), Path.unlink):
        damage_file(harness.run_directory / name)
        with pytest.raises(InputError, match=name):
            merge_runs([harness.run_directory], harness.directory / "merged")
    assert not (harness.directory / "merged").exists()
