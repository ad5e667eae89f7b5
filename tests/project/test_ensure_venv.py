"""Tests of which environments scripts/ensure-venv.sh keeps. The interpreters are mock shell scripts."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/ensure-venv.sh"
MOCK_PYTHON = """#!/bin/sh
case $* in
*_base_executable*) echo "$0" ;;
-c*) echo VERSION ;;
"-m ensurepip"*) cp "$0" .venv/bin/pip ;;
"-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
esac
"""


def write_mock_python(path, version):
    path.parent.mkdir(parents=True)
    path.write_text(MOCK_PYTHON.replace("VERSION", version))
    path.chmod(0o755)


@pytest.mark.parametrize(("venv_version", "is_kept"), [("3.14", True), ("3.13", False)])
def test_venv_without_pip_is_replaced_only_if_version_differs(tmp_path, venv_version, is_kept):
    (tmp_path / "scripts").mkdir()
    (tmp_path / ".python-version").write_text("3.14\n")
    write_mock_python(tmp_path / "bin/python3.14", "3.14")
    write_mock_python(tmp_path / ".venv/bin/python", venv_version)
    (package := tmp_path / ".venv/package.py").touch()
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}

    script = shutil.copy(SCRIPT, tmp_path / "scripts")
    result = subprocess.run([script], env=environment, capture_output=True, text=True, check=True)

    assert (tmp_path / ".venv/bin/pip").exists()
    assert package.exists() == is_kept
    assert ("Reinstall any packages" in result.stderr) != is_kept
