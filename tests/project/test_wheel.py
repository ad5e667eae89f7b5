import subprocess
import sys
import venv
from pathlib import Path

import pytest


@pytest.mark.slow
def test_wheel_runs_simulated_job_without_torch(tmp_path):
    def run_command(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-q", Path(__file__).parents[2])
    venv.create(tmp_path / "env", with_pip=True)
    run_command("env/bin/pip", "install", "-q", "--no-compile", *tmp_path.glob("*.whl"))
    assert next(tmp_path.glob("env/lib/*/site-packages/tts_async/py.typed"))
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))

    run_command("env/bin/tts-async", "init")
    assert "Report: runs/simulated/report.html" in run_command(
        "env/bin/tts-async", "run", "jobs/simulated.toml"
    )
    missing_extra = subprocess.run(["env/bin/tts-async", "run"], cwd=tmp_path, capture_output=True, text=True)
    assert (missing_extra.returncode, "[local]" in missing_extra.stderr) == (2, True)
