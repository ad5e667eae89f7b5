import os
import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from tts_async.cli.app import app
from tts_async.cli.terminal import escape_control_characters

# Typer itself imports pydantic to parse a command's options, so the job's pydantic models are listed instead.
HEAVY_MODULES = {
    "aiohttp",
    "httpx",
    "matplotlib",
    "numpy",
    "polars",
    "pyarrow",
    "sklearn",
    "sympy",
    "tts_async.config.job",
}


def test_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).stdout.startswith("tts-async 0.")


@pytest.mark.slow
async def test_help_and_status_import_nothing_heavy(harness):
    await harness.run_job()
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # Lists every imported module on stderr.
    for arguments, expected_output in [
        (["--help"], "Commands:"),
        (["run", "--help"], "--endpoint"),
        (["status", harness.run_directory], "3 of 3 answers"),
    ]:
        result = harness.run_command(*arguments, env=environment)
        assert (result.returncode, expected_output in result.stdout) == (0, True)
        modules = set(re.findall(r"^import time:.*\| +(\S+)", result.stderr, re.MULTILINE))
        assert "typer" in modules
        assert not modules & HEAVY_MODULES, arguments


def test_every_option_has_help():
    for command in get_command(app).commands.values():
        assert command.help
        assert all(parameter.help for parameter in command.params), command.name


@pytest.mark.slow
def test_invalid_job_exits_2_with_message_on_stderr(harness):
    harness.write_job(experiment='method = "rsa"\nparents = 16')
    result = harness.run_command("run")
    assert (result.returncode, result.stdout, harness.server.requests) == (2, "", [])
    assert result.stderr.startswith("job.toml: experiments[0].parents")


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b]0;x\x07\r\n\tb\u202e") == "a\\x1b]0;x\\x07\n\tb\\u202e"


@pytest.mark.slow
async def test_grade_without_job_file_uses_stored_settings(harness):
    harness.server.script = lambda body: "\\boxed{1}"
    await harness.run_job()
    harness.job_path.unlink()
    result = harness.run_command("grade", harness.run_directory)
    assert result.stdout.splitlines()[1].split() == ["p", "correct", "3"]
    assert "The stored settings and gold answers were used" in result.stderr
