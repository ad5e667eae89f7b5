import re

import pytest

from tts_async import InputError
from tts_async.commands.init import write_project
from tts_async.config.loader import load_job


def test_uncommented_template_loads(tmp_path):
    job_path = write_project(tmp_path)
    head, rest = re.split(r"^include = .*", job_path.read_text(), flags=re.MULTILINE)
    commented, tail = rest.split("[benchmarks.mine]")
    uncommented = re.sub(r"^# ?", "", commented, flags=re.MULTILINE)
    job_path.write_text(f"{head}{uncommented}[benchmarks.mine]{tail}".replace("granite", "oss"))
    job = load_job(job_path)
    assert (job.get_generation_models(), job.prompts) == (["oss", "gemma"], str(tmp_path / "prompts"))


def test_written_jobs_load(tmp_path):
    assert load_job(write_project(tmp_path)).experiments
    assert load_job(tmp_path / "jobs/paper/main.toml").experiments


def test_existing_file_is_not_overwritten(tmp_path):
    (tmp_path / "job.toml").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_project(tmp_path)
    assert (tmp_path / "job.toml").read_text() == "mine"
