"""Test that the tutorial's commands run and print the output that it shows."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.project.test_docs import ROOT, read_code_blocks

PAGE = ROOT / "docs/tutorial.md"


def matches_excerpt(output, excerpt):
    """Return whether `output` equals `excerpt`, in which `...` stands for any text."""
    return bool(
        re.fullmatch(".*".join(map(re.escape, excerpt.strip().split("..."))), output.strip(), re.DOTALL)
    )


@pytest.mark.slow
def test_commands_print_documented_output(tmp_path):
    (tmp_path / "problems.csv").write_text(read_code_blocks(PAGE, "csv")[0])
    (tmp_path / "job.toml").write_text(read_code_blocks(PAGE, "toml")[0])
    examples = list(zip(read_code_blocks(PAGE, "sh"), read_code_blocks(PAGE, "text"), strict=True))
    assert examples
    for command, excerpt in examples:
        command = command.replace("tts-async", shlex.join([sys.executable, "-m", "tts_async"]), 1)
        result = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert matches_excerpt(result.stdout, excerpt), (
            f"Update {PAGE.name}. {command} printed:\n{result.stdout}"
        )
