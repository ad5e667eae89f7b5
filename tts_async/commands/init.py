"""The `init` command: create a study directory."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from tts_async.config import resources
from tts_async.errors import InputError
from tts_async.store.files import halt_on_full_disk

_JOB_TEMPLATE = resources.JOBS_DIRECTORY / "parts" / "init.toml"


def write_project(directory: Path) -> Path:
    """Write `job.toml`, the example jobs and the prompts to `directory`, and return the path of `job.toml`.

    Raise InputError instead of overwriting an existing file.
    """
    source_by_target = {directory / "job.toml": _JOB_TEMPLATE}
    for tree in (resources.JOBS_DIRECTORY, resources.PROMPTS_DIRECTORY):
        files = (file for file in tree.rglob("*.*") if file != _JOB_TEMPLATE and file.suffix != ".pyc")
        source_by_target |= {directory / file.relative_to(tree.parent): file for file in files}
    if existing := next((target for target in source_by_target if target.exists()), None):
        raise InputError(f"{existing} already exists. Choose a new directory: tts-async init my-study")
    try:
        with halt_on_full_disk(directory), ExitStack() as cleanup:
            for target, source in source_by_target.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(target.unlink, missing_ok=True)  # A partial copy would block a retry.
                shutil.copyfile(source, target)
            cleanup.pop_all()
    except OSError as error:
        raise InputError(
            f"{directory} cannot be written: {error.strerror}. Choose another directory."
        ) from None
    return directory / "job.toml"
