"""Running the code of the working tree or of another commit on this interpreter."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def export_commit(commit: str, directory: Path) -> None:
    """Write the files of `commit` to the existing `directory`."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)


def prepare_source_tree(tree: Path) -> dict[str, str]:
    """Compile the package in `tree`, as an install would, and return an environment that imports it."""
    subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "tts_async"], check=True)
    return os.environ | {"PYTHONPATH": str(tree)}
