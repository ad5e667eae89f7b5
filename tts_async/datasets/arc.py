"""Reader for ARC-AGI-1's public evaluation set (Chollet, 2019)."""

import zipfile
import zlib
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import orjson
from pydantic import BaseModel, Field, ValidationError

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError

_TASK_INSTRUCTION = (
    "Each example below turns an input grid into an output grid, always by the same rule. A grid is a JSON "
    "list of rows, and the digits 0 to 9 stand for colours. Find the rule and apply it to every test input."
)
_FORMAT_INSTRUCTION = (
    "End your reply with one <answer></answer> block that holds only a JSON list of the output grids, one "
    "for each test input, in order. A list of one grid of two rows looks like [[[1,2],[3,4]]]."
)


class _GridPair(BaseModel):
    input: list[list[int]]
    output: list[list[int]]


class _Task(BaseModel):
    train: list[_GridPair] = Field(min_length=1)
    test: list[_GridPair] = Field(min_length=1)


def read_arc(benchmark_name: str, path: Path) -> Iterator[Problem]:
    """Yield one problem per task file in `path`. The gold answer is the JSON list of test outputs."""
    for filename, content in _read_task_files(path).items():
        try:
            task = _Task.model_validate_json(content)
        except ValidationError as error:
            raise InputError(
                f"{path}: {filename} is not an ARC task ({error.errors()[0]['msg']}). A task needs the keys "
                "train and test, each a list of input and output grids. Correct the file or remove it."
            ) from None
        gold = _to_json([pair.output for pair in task.test])
        problem_id = filename.removesuffix(".json")
        yield Problem(benchmark_name, problem_id, _format_question(task), gold, own_format=True)


def hash_tasks(path: Path) -> str:
    """Return the SHA-256 of the output of `sha256sum *.json` for the task files in `path`."""
    files = _read_task_files(path)
    lines = (f"{sha256(content).hexdigest()}  {filename}\n" for filename, content in files.items())
    return sha256("".join(lines).encode()).hexdigest()


def _read_task_files(path: Path) -> dict[str, bytes]:
    """Return the contents of the task files, sorted by filename.

    `path` is a directory of tasks, a clone of the ARC repository, or its zip archive.
    """
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                files = {
                    member.name: archive.read(str(member))
                    for member in map(Path, archive.namelist())
                    if member.match("evaluation/[!.]*.json")
                }
        else:
            directory = next(filter(Path.is_dir, [path / "data" / "evaluation", path / "evaluation"]), path)
            files = {file.name: file.read_bytes() for file in directory.glob("[!.]*.json")}
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Download it again.") from None
    if not files:
        raise InputError(
            f"{path} contains no ARC tasks. Set path to the directory of .json files, or to the repository's "
            "zip archive."
        )
    return dict(sorted(files.items()))


def _format_question(task: _Task) -> str:
    examples = [
        f"Example {number}\nInput:\n{_format_grid(pair.input)}\nOutput:\n{_format_grid(pair.output)}"
        for number, pair in enumerate(task.train, 1)
    ]
    tests = [f"Test input {number}:\n{_format_grid(pair.input)}" for number, pair in enumerate(task.test, 1)]
    return "\n\n".join([_TASK_INSTRUCTION, *examples, *tests, _FORMAT_INSTRUCTION])


def _format_grid(grid: list[list[int]]) -> str:
    return _to_json(grid).replace("],[", "],\n[")


def _to_json(value: object) -> str:
    return orjson.dumps(value).decode()
