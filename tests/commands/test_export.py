import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from tests.harness import get_prompt, make_error_response
from tts_async import InputError
from tts_async.commands import export
from tts_async.commands.export import export_run
from tts_async.commands.show import find_trajectory


def read_jsonl(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.slow
async def test_export_selects_output_of_completed_votes(harness):
    harness.write_problems(3)
    votes = {"0?": [2, 1, 1], "1?": [3, 1, 3], "2?": [1, 1, None]}

    def make_reply(body):
        vote = next(remaining for suffix, remaining in votes.items() if suffix in get_prompt(body)).pop()
        return (
            {"content": f"\\boxed{{{vote}}}", "reasoning": "Hm."} if vote else make_error_response(400, "no")
        )

    harness.server.script, output_path = make_reply, harness.directory / "chosen.jsonl"
    harness.write_job(experiment='method = "parallel"\npopulation = 3')
    await harness.run_job()
    with pytest.raises(InputError, match="tts-async grade"):
        await export_run(harness.run_directory, output_path)
    votes["2?"] = [None]
    await harness.run_job("grade")
    assert (await export_run(harness.run_directory, output_path)).skipped_count == 1
    rows = sorted(read_jsonl(output_path), key=lambda row: row["problem"])
    assert [(row["final"], row["correct"], row["thinking"]) for row in rows] == [
        ("1", True, "Hm."),
        ("3", False, "Hm."),
    ]
    assert [message["content"] for message in rows[0]["messages"]] == ["Question 0?", "\\boxed{1}"]
    await export_run(harness.run_directory, output_path.with_suffix(".parquet"), correct=True)
    assert pl.read_parquet(output_path.with_suffix(".parquet")).to_dicts() == rows[:1]
    with pytest.raises(InputError, match="table of the run"):
        await export_run(harness.run_directory, harness.run_directory / "grades.parquet")


@pytest.mark.slow
async def test_exported_calls_have_exact_messages_across_batches(harness, monkeypatch):
    monkeypatch.setattr(export, "_BATCH_TOKENS", 1000)
    harness.write_problems(3)
    harness.edit_job('"model-a",', '"model-a", system = "Be \\u009b exact.",')
    await harness.run_job("grade")
    output_path = harness.directory / "calls.jsonl"
    assert (await export_run(harness.run_directory, output_path, calls=True)).row_count == 15
    rows, sent_messages = read_jsonl(output_path), [body["messages"] for body in harness.server.requests]
    assert sorted(str(row["messages"][:-1]) for row in rows) == sorted(map(str, sent_messages))
    assert all((row["correct"] is None) == (row["role"] == "critique") for row in rows)

    trajectory_json = (await find_trajectory(harness.run_directory, {"problem": "p0"}, 1)).to_json()
    assert trajectory_json.isascii() and json.loads(trajectory_json)["calls"][0]["messages"] in sent_messages


def test_jsonl_starts_with_non_null_rows(tmp_path):
    rows = [{"a": n, "b": n == 700 or None, "c": None} for n in range(1000)]
    pl.DataFrame(rows, infer_schema_length=None).write_parquet(tmp_path / "rows.parquet", row_group_size=300)
    export._convert_to_jsonl(tmp_path / "rows.parquet", tmp_path / "rows.jsonl")
    reordered = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert reordered == [rows[0], rows[700], *rows[1:700], *rows[701:]]


async def test_format_1_run_exports_simulated_calls(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store/formats/1/run", tmp_path / "run")
    result = await export_run(tmp_path / "run", tmp_path / "calls.jsonl", calls=True)
    assert result.row_count and not result.skipped_count
    assert {row["simulated"] for row in read_jsonl(tmp_path / "calls.jsonl")} == {True}


async def test_export_overwrites_only_earlier_exports(harness):
    harness.write_problems(1)
    await harness.run_job()
    for name in ("out.jsonl", "out.parquet") * 2:
        assert (await export_run(harness.run_directory, harness.directory / name, calls=True)).row_count
    for protected_path in (harness.directory / "problems.jsonl", harness.run_directory / "log.jsonl"):
        original_content = protected_path.read_bytes()
        with pytest.raises(InputError, match="not an earlier export"):
            await export_run(harness.run_directory, protected_path, calls=True)
        assert protected_path.read_bytes() == original_content
