"""Reasoning Gym (Stojanovski et al., 2025): read the published games, or generate any task from a seed."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tts_async.config.benchmark import Benchmark
from tts_async.config.extras import GAMES, require_features
from tts_async.datasets.cells import cell_to_text, derive_problem_id, parse_question
from tts_async.datasets.columns import ColumnSpec
from tts_async.datasets.download import get_cache_directory
from tts_async.datasets.file_readers import read_rows
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.utils.hashing import stable_hash

_FORMAT_INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
_GENERATOR_SCRIPT = Path(__file__).with_name("generate_games.py")


def read_games(benchmark_name: str, path: Path) -> Iterator[Problem]:
    """Yield the problems of the published Parquet file at `path`."""
    for location, row in read_rows(path, ColumnSpec.from_fixed_names("prompt", "extra_info")):
        question = parse_question(row["prompt"], location)
        try:
            task = row["extra_info"]["dataset_name"]
            entry = json.loads(cell_to_text(row["extra_info"]["entry"]))
            problem_id = f"{task}-{derive_problem_id(question)}"
            yield _build_problem(benchmark_name, problem_id, question, task, entry)
        except KeyError, TypeError, ValueError:
            raise InputError(
                f"{location}: extra_info must have a dataset_name, and an entry with question, answer and "
                "metadata. Use the published file."
            ) from None


def generate_games(benchmark_name: str, benchmark: Benchmark) -> Iterator[Problem]:
    """Yield the problems that Reasoning Gym generates for the task, size, seed and options of `benchmark`."""
    for index, entry in enumerate(json.loads(_generate_entries(benchmark_name, benchmark))):
        problem_id = f"{benchmark.task}-{benchmark.seed}-{index}"
        question = f"{entry['question'].strip()}\n\n{_FORMAT_INSTRUCTION}"
        yield _build_problem(benchmark_name, problem_id, question, benchmark.task, entry)


def _build_problem(
    benchmark_name: str, problem_id: str, question: str, task: str | None, entry: dict[str, Any]
) -> Problem:
    details = {"task": task, "entry": {key: entry[key] for key in ("question", "answer", "metadata")}}
    return Problem(
        benchmark_name,
        problem_id,
        question,
        gold=cell_to_text(entry["answer"]) or None,
        own_format=True,
        details=json.dumps(details),
        columns={"task": task},
    )


def _generate_entries(benchmark_name: str, benchmark: Benchmark) -> bytes:
    """Return Reasoning Gym's entries as JSON. They are cached, because importing it takes seconds."""
    require_features(GAMES)
    package_version = version("reasoning-gym")
    settings_json = benchmark.model_dump_json(include={"task", "size", "seed", "options"})
    cache_key = stable_hash(package_version, settings_json)
    cache_path = get_cache_directory() / f"reasoning_gym-{cache_key:016x}.json"
    if cache_path.exists():
        return cache_path.read_bytes()
    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{cache_path.parent} cannot be created: {error.strerror}. Set XDG_CACHE_HOME to a writable "
            "directory."
        ) from None
    # Some tasks iterate over sets of strings, so their problems depend on the process's hash seed.
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    command = [sys.executable, "-P", str(_GENERATOR_SCRIPT), settings_json, str(cache_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"benchmarks.{benchmark_name}: Reasoning Gym cannot generate {benchmark.task!r}. {cause}"
        )
    return cache_path.read_bytes()
