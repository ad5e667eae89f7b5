"""A command that cannot write exits with 3 and the cause, and succeeds when it is repeated with enough space.

RLIMIT_FSIZE makes the kernel refuse writes, whichever library makes them, and needs no privileges.
"""

import json
import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import tts_async
from tests.store.helpers import (
    copy_fixture,
    open_writer,
    read_run_contents,
)
from tts_async import Halted, open_run
from tts_async.commands.drop import DropSelection, drop_groups, find_groups, undo_drop
from tts_async.commands.export import export_run
from tts_async.commands.init import write_project
from tts_async.commands.merge import merge_runs
from tts_async.pipeline.importing.stage import import_trajectories

EXPECTED_MESSAGE = "Cannot write to .*: File too large. .* Free some space"


@contextmanager
def limit_file_size(byte_count):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def drop_model(directory):
    drop_groups(directory, find_groups(directory, DropSelection(models=["a"])))


def merge_drop(directory):
    merge_runs([directory / "retired/drop-0001"], directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored_run", "command"),
    [("1-killed", open_writer), ("2-full", drop_model), ("2-full", undo_drop), ("2-full", merge_drop)],
)
def test_modifying_command_halts_and_can_be_repeated(tmp_path, stored_run, command):
    expected, actual = (copy_fixture(stored_run, tmp_path / name) / "run" for name in ("expected", "actual"))
    command(expected)
    for byte_count in (100, 1000, 7000):  # Each limit stops the command at a later file.
        with pytest.raises(Halted, match=EXPECTED_MESSAGE), limit_file_size(byte_count):
            command(actual)
    command(actual)
    assert read_run_contents(actual) == read_run_contents(expected)
    assert len({open_run(run).read_retired_calls(["key"]).height for run in (actual, expected)}) == 1


@pytest.mark.parametrize("name", ["calls.jsonl", "calls.parquet"])
async def test_export_halts_and_leaves_no_file(tmp_path, name):
    run_directory = copy_fixture("2-full", tmp_path / "study") / "run"
    with pytest.raises(Halted, match=EXPECTED_MESSAGE), limit_file_size(100):
        await export_run(run_directory, tmp_path / name, calls=True)
    assert [path.name for path in tmp_path.iterdir()] == ["study"]


def test_import_and_init_halt_and_can_be_repeated(tmp_path):
    (source := tmp_path / "rows.jsonl").write_text(
        json.dumps({"problem": "p", "seed": 0, "step": 1, "text": "1"})
    )
    for command in (
        lambda: import_trajectories(source, tmp_path / "run"),
        lambda: write_project(tmp_path / "new"),
    ):
        with pytest.raises(Halted, match=EXPECTED_MESSAGE), limit_file_size(100):
            command()
        command()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["grade", "analyze", "report"])
def test_later_stage_exits_with_3(tmp_path, command):
    run_directory = copy_fixture(2, tmp_path / "study") / "run"
    with limit_file_size(1000):
        result = subprocess.run(
            [sys.executable, "-B", "-m", "tts_async", command, run_directory], capture_output=True, text=True
        )
    assert (result.returncode, "Traceback" in result.stderr) == (3, False)
    assert re.search(EXPECTED_MESSAGE, result.stderr)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_on_full_disk_exits_with_3():
    with Path("/dev/full").open("w") as output:
        command_line = [sys.executable, "-m", "tts_async", "--version"]
        result = subprocess.run(command_line, stdout=output, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (3, 1)


def test_polars_writes_only_to_memory():
    """Its errors have no errno, so a full disk could not be told from any other failure."""
    polars_write = re.compile(
        r"\.(?:write|sink)_(?:parquet|ipc|ipc_stream|csv|ndjson|json)\(\s*+(?!None|\)|\w+ := io\.|\w+=)"
    )
    sources = Path(tts_async.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if polars_write.search(path.read_text())] == []
