"""Tests that the manual's code, job fragments, command lines and links are valid."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from tts_async.cli.app import app
from tts_async.config.loader import load_job
from tts_async.datasets.loader import load_problems
from tts_async.pipeline.importing.stage import import_trajectories

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BASE_JOB = """
endpoints.base.serve = "simulator"
benchmarks.mine.path = "problems.jsonl"
experiments = [{ benchmarks = "mine", models = "base", method = "direct" }]
[models]
""" + "".join(
    f'{name} = {{ endpoint = "base", name = "m", max_tokens = 9, usd_per_million = {{input=1, output=1}} }}\n'
    for name in ("base", "oss", "gemma", "small", "large", "embed")
)


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def collect_examples(language):
    return [pytest.param(block, id=page.name) for page in PAGES for block in read_code_blocks(page, language)]


def join_python_examples():
    # The example in extending.md creates the run that the other pages read.
    pages = sorted(PAGES, key=lambda page: page.stem != "extending")
    return "\n".join(block for page in pages for block in read_code_blocks(page, "python"))


@pytest.mark.slow
def test_python_examples_and_offline_commands_run(tmp_path):
    for directory in ("examples", "jobs"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    pages = [ROOT / "docs" / f"{name}.md" for name in ("running", "extending")]
    lines = [line for page in pages for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line) for line in lines if line.startswith("tts-async ")]
    # A plain script with no __main__ guard, as users often write.
    (tmp_path / "script.py").write_text(join_python_examples())
    assert len(commands) == 2
    for command in (["script.py"], *(["-m", "tts_async", *command[1:]] for command in commands)):
        result = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert result.stdout


def test_example_job_loads(tmp_path):
    (tmp_path / "job.toml").write_text(read_code_blocks(ROOT / "docs/jobs.md", "toml")[0])
    assert len(load_job(tmp_path / "job.toml").experiments) == 6


@pytest.mark.parametrize("block", collect_examples("toml"))
def test_job_fragment_loads_on_base_job(block, tmp_path):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    (tmp_path / "mine.py").write_text("\n".join(read_code_blocks(ROOT / "docs/extending.md", "python")[:2]))
    (tmp_path / "base.toml").write_text(BASE_JOB)
    include = "" if "include" in tomllib.loads(block) else 'include = ["base.toml"]\n'
    (tmp_path / "job.toml").write_text(include + block)
    assert load_job(tmp_path / "job.toml").experiments


@pytest.mark.parametrize("block", collect_examples("sh"))
def test_command_line_has_valid_options_and_jobs(block):
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(re.split(r"&&|\|", line)[0], comments=True)
        if words[:1] == ["tts-async"]:
            get_command(app).commands[words[1]].make_context(words[1], words[2:])
        for job in re.findall(r"(?:jobs|examples)/\S+\.toml", line):
            assert (ROOT / job).is_file()


def test_example_problem_file_loads(tmp_path):
    page = ROOT / "docs/problems.md"
    (tmp_path / "problems.csv").write_text(read_code_blocks(page, "csv")[0])
    (tmp_path / "job.toml").write_text(BASE_JOB.replace("problems.jsonl", "problems.csv"))
    problems = load_problems("mine", load_job(tmp_path / "job.toml").benchmarks["mine"])
    assert [problem.gold for problem in problems] == ["007", "4, 5"]


def test_example_trajectory_file_imports(tmp_path):
    (tmp_path / "rows.jsonl").write_text(read_code_blocks(ROOT / "docs/importing.md", "jsonl")[0])
    run = import_trajectories(tmp_path / "rows.jsonl", tmp_path / "run", {})
    assert run.read_plan()["answers"].sum() == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
