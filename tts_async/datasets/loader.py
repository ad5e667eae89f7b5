"""Load the problems that a job's `[benchmarks.NAME]` table selects."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tts_async.config.benchmark import Benchmark
from tts_async.datasets.builtin import BUILTINS
from tts_async.datasets.code import has_test_columns, read_code_problems
from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.download import resolve_local_path
from tts_async.datasets.games import generate_games
from tts_async.datasets.problem import Problem, shuffle_with_seed
from tts_async.datasets.problem_file import ProblemFile
from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.utils.text import escape_unprintable


class LoadedProblems(NamedTuple):
    problems: list[Problem]
    notes: list[str]  # Sentences that tell the user how the file was read, such as which rows were skipped.


def load_problems(name: str, benchmark: Benchmark) -> list[Problem]:
    """Return the problems that `benchmark` selects. `name` is its key under `[benchmarks]`."""
    return load_problems_with_notes(name, benchmark).problems


def load_problems_with_notes(name: str, benchmark: Benchmark) -> LoadedProblems:
    """Return the problems that `benchmark` selects, and notes on how its file was read."""
    if benchmark.builtin or benchmark.grader_name == "code":
        problems = _load_whole_benchmark(name, benchmark)
        selected_ids = set(_select_ids(name, benchmark, [problem.id for problem in problems]))
        loaded = LoadedProblems([problem for problem in problems if problem.id in selected_ids], [])
    else:
        path = resolve_local_path(benchmark.path or "")
        with _pause_garbage_collection():
            file = ProblemFile(benchmark, path)
            problems = file.build_problems(name, _select_ids(name, benchmark, file.ids))
            loaded = LoadedProblems(problems, file.notes)
            del file  # Free the rows before the collector can scan them.
    _check_grouping_columns(name, benchmark, loaded.problems)
    return loaded


def _check_grouping_columns(name: str, benchmark: Benchmark, problems: list[Problem]) -> None:
    """Raise InputError if none of `problems` has a column that `by` or `cluster_by` names."""
    for column in benchmark.grouping_columns:
        if not any(column in problem.columns for problem in problems):
            available = dict.fromkeys(key for problem in problems for key in problem.columns)
            key = "by" if column in benchmark.by else "cluster_by"
            fix = f"Add it to the file, or remove {key}."
            if available:
                fix = f"Choose from {format_quoted_list(available)}."
            raise InputError(
                f"benchmarks.{name}.{key}: the problems have no column {column!r} besides their question and "
                f"answer. {fix}"
            )


def resolve_grader(benchmark: Benchmark) -> Benchmark:
    """Return `benchmark`, with the grader `code` in place of `auto` if its rows have tests and no answer."""
    is_auto = benchmark.grader_name == "auto" and "answer" not in benchmark.columns
    if is_auto and benchmark.path and has_test_columns(resolve_local_path(benchmark.path)):
        return benchmark.model_copy(update={"grader": "code"})
    return benchmark


def is_available_locally(benchmark: Benchmark) -> bool:
    """Return False if `benchmark` is a built-in benchmark that has not been downloaded."""
    builtin = BUILTINS.get(benchmark.builtin or "")
    return bool(not builtin or benchmark.path or builtin.download.path.exists())


def measure_benchmark(benchmark: Benchmark, problems: Sequence[Problem] = ()) -> tuple[int, float]:
    """Return the number of problems in `benchmark` and their mean question length in characters.

    `problems` may be omitted for a built-in benchmark, whose size is known without downloading it.
    """
    if problems:
        return len(problems), sum(len(problem.question) for problem in problems) / len(problems)
    builtin = BUILTINS[benchmark.builtin or ""]
    count = len(set(benchmark.ids)) if benchmark.ids else builtin.problem_count
    return min(count, benchmark.sample or count), builtin.mean_question_length


def describe_problem(
    problem: Problem, benchmark: Benchmark, messages: Sequence[Message] = (), recipients: str = ""
) -> str:
    """Return `problem` with its gold answer and grader, as text with control characters escaped.

    `messages` is the chat as it is sent to the models named in `recipients`. It defaults to the problem's
    history and question.
    """
    title = f"Problem {problem.id} of {problem.benchmark}"
    lines = [f"{title}, as sent to {recipients}" if recipients else title]
    for message in messages or (*problem.history, Message("user", problem.question)):
        lines += [f"  {message.role}:", *(f"    {line}" for line in message.content.split("\n"))]
    grader = benchmark.grader_name
    if grader == "auto":
        grader = "choice" if problem.is_multiple_choice else "math"
    if grader == "judge":
        grader += f", with {benchmark.judge}"
    if benchmark.extractor:
        grader += f", and {benchmark.extractor} for replies that rules cannot parse"
    lines += [f"  gold: {' or '.join(problem.golds) or 'none'}", f"  grader: {grader}"]
    return "\n".join(escape_unprintable(line.rstrip(" ")) for line in lines)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector. Rows have no cycles, and scanning them takes a third of the load time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load_whole_benchmark(name: str, benchmark: Benchmark) -> list[Problem]:
    """Return all problems of a built-in or code `benchmark`, generating or downloading them as needed."""
    if benchmark.task:
        return list(generate_games(name, benchmark))
    builtin_name = benchmark.builtin or ""
    path = resolve_local_path(benchmark.path) if benchmark.path else BUILTINS[builtin_name].fetch_file()
    if benchmark.grader_name == "code":
        columns = {field: str(column) for field, column in benchmark.columns.items()}
        problems = list(read_code_problems(name, path, columns, benchmark.limits))
    else:
        problems = list(BUILTINS[builtin_name].read_problems(name, path))
    if not problems:
        raise InputError(f"{path} contains no problems of {benchmark.builtin}. Use the published file.")
    id_counts = Counter(problem.id for problem in problems)
    if duplicates := [problem_id for problem_id, count in id_counts.items() if count > 1]:
        raise InputError(
            f"{path} contains {format_quoted_list(duplicates, 5)} more than once. Remove the duplicates."
        )
    return problems


def _select_ids(name: str, benchmark: Benchmark, all_ids: list[str]) -> list[str]:
    """Return those of `all_ids` that `benchmark.ids` and `benchmark.sample` select, in their given order."""
    if not (benchmark.ids or benchmark.sample):
        return all_ids
    selected = set(benchmark.ids or all_ids)
    if unknown := sorted(selected.difference(all_ids)):
        raise InputError(
            f"benchmarks.{name}.ids: there is no problem {format_quoted_list(unknown, 5)}. "
            f"Choose from {format_quoted_list(all_ids, 5)}."
        )
    if benchmark.sample:
        # `zip` wraps each ID in the 1-tuple that `shuffle_with_seed` requires.
        shuffled = shuffle_with_seed(zip(selected), benchmark.sample_seed)
        selected = {problem_id for (problem_id,) in shuffled[: benchmark.sample]}
    return [problem_id for problem_id in all_ids if problem_id in selected]
