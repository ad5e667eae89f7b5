"""Parse the input of `solve`: one question, or a batch of questions from a file, a pipe or a list."""

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tts_async.config.benchmark import Benchmark
from tts_async.datasets.layout import build_column_spec
from tts_async.datasets.loader import load_problems_with_notes
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.utils.hashing import stable_hash
from tts_async.utils.text import decode_text

# The benchmark that the questions belong to in the job that `solve` builds.
BENCHMARK_NAME = "question"
BENCHMARK_SETTINGS = Benchmark(path="-")

_PROBLEM_FILENAME = re.compile(r".{1,1000}\.(?:jsonl|ndjson|json|csv|tsv|txt|parquet)", re.IGNORECASE)
_HEADER_SEARCH_LINES = 5
# The start of a JSON object or of an array of objects, after any comment or code fence lines.
_JSON_OBJECT_START = re.compile(r'(?:(?:#|//|```).*\s+)*+(?:\[\s*)?\{\s*"')
# Two or more JSON strings, with or without brackets and commas. The last one may be truncated.
_JSON_STRING_LIST = re.compile(r'\[?(?:\s*+"(?:[^"\\]++|\\.)*+(?:"\s*+,?|\\?\Z)){2,}+\s*\]?\s*')
_JSON_KEY = re.compile(r'"([\w -]{1,60})"\s*:')


class Questions(NamedTuple):
    problems: list[Problem]
    identity: object  # It is hashed into the run directory's name, so that repeating a command resumes it.
    is_batch: bool = True  # False for a single question that was given as a string.
    notes: Sequence[str] = ()  # Notes on how the file was read.


def build_questions(source: str | Path | Sequence[str]) -> Questions:
    """Return the questions in `source`: one question, the path of a problem file, or a list of questions."""
    if isinstance(source, Path):
        # Identify a file by its path, so that adding a question to it resumes the same run.
        return _read_problem_file(source)._replace(identity=["file", ascii(source.resolve())])
    texts = [text.strip() for text in ([source] if isinstance(source, str) else source)]
    if not (texts and all(texts)):
        raise InputError('Give a question: tts-async solve "What is 17 * 23?", or pipe one to stdin.')
    is_batch = not isinstance(source, str)
    if not is_batch and _is_filename(texts[0]):
        raise InputError(f"{texts[0]} looks like a filename. To read questions from it, pass a Path.")
    id_length = 16 if is_batch else 8  # Hexadecimal digits of the question's hash.
    problems = [Problem(BENCHMARK_NAME, f"{stable_hash(text):016x}"[:id_length], text) for text in texts]
    return Questions(problems, texts if is_batch else texts[0], is_batch)


def parse_question_argument(argument: str) -> Questions:
    """Return the questions in a command-line `argument`: a question, or the path of a file or named pipe."""
    if not _is_filename(argument):
        return build_questions(argument)
    path = Path(argument)
    return parse_piped_questions(path.read_bytes()) if path.is_fifo() else build_questions(path)


def _is_filename(text: str) -> bool:
    """Return whether `text` is an existing path or looks like the name of a problem file.

    The second case keeps a mistyped filename from being sent as a question.
    """
    # Unlike `Path.exists`, `os.path.exists` accepts text of any length.
    return os.path.exists(text) or bool(" " not in text and _PROBLEM_FILENAME.fullmatch(text))  # noqa: PTH110


def parse_piped_questions(data: bytes) -> Questions:
    """Return the questions in `data`, which is either the content of a problem file or one question."""
    if (suffix := _detect_file_suffix(data)) is None:
        return build_questions(decode_text(data, "The question"))
    with TemporaryDirectory() as directory:
        (path := Path(directory, f"stdin{suffix}")).write_bytes(data)
        try:
            questions = _read_problem_file(path)
        except InputError as error:
            advice = "To send this text as one question, pass it as the argument."
            raise InputError(f"{str(error).replace(str(path), 'stdin')}\n{advice}") from None
    identity = [
        [problem.id, [message.to_dict() for message in problem.history], problem.question]
        for problem in questions.problems
    ]
    return questions._replace(identity=identity)


def _detect_file_suffix(data: bytes) -> str | None:
    """Return the suffix of the file format of `data`, or None if it looks like the text of one question.

    Text is a file if it starts with several JSON rows, or with an object or header that has a question field.
    """
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):  # Parquet's magic bytes.
        return ".parquet"
    head = data[:100_000].decode(json.detect_encoding(data[:4]), errors="replace").lstrip()
    spec = build_column_spec(BENCHMARK_SETTINGS)
    if _JSON_OBJECT_START.match(head):
        return ".jsonl" if "\n{" in head or spec.has_required_fields(_JSON_KEY.findall(head)) else None
    for line_index, line in enumerate(head.splitlines()[:_HEADER_SEARCH_LINES]):
        # After the first line, a single field name could be an ordinary word of a question.
        min_field_count = 2 if line_index else 1
        for delimiter in ",\t;":
            cells = next(csv.reader([line], delimiter=delimiter))
            if (
                len(cells) > 1
                and spec.has_required_fields(cells)
                and spec.count_fields(cells) >= min_field_count
            ):
                return ".csv"
    # The reader rejects a list of strings, as it does in a file. That is safer than sending it as a question.
    return ".jsonl" if _JSON_STRING_LIST.fullmatch(head) else None


def _read_problem_file(path: Path) -> Questions:
    """Return the questions in `path`. The caller sets `identity`. `solve` needs no gold answers."""
    problems, notes = load_problems_with_notes(BENCHMARK_NAME, Benchmark(path=str(path)))
    return Questions(problems, None, notes=[note for note in notes if "no gold answer" not in note])
