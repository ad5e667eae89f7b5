"""Reading code problems: HumanEval, EvalPlus and LiveCodeBench as published, and files in their style."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tts_async.datasets.cells import cell_to_text, derive_problem_id
from tts_async.datasets.code_tests import CodeTests, Suite, parse_cases
from tts_async.datasets.columns import ColumnSpec
from tts_async.datasets.file_readers import read_records
from tts_async.datasets.layout import ANSWER_NAMES
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError

_ALIASES = {
    "id": ("task_id", "question_id", "problem_id"),
    "question": ("prompt", "question_content", "problem"),
    "tests": ("test", "hidden_tests", "private_test_cases", "test_cases", "test_list"),
    "public_tests": ("public_test_cases",),
    "entry_point": ("function_name",),
    **dict.fromkeys(("starter_code", "metadata"), ()),  # LiveCodeBench
    **dict.fromkeys(("canonical_solution", "base_input", "plus_input", "atol", "assertion"), ()),  # EvalPlus
}
# A file that has all of these columns is LiveCodeBench's.
_LIVECODEBENCH_COLUMNS = {"question_content", "public_test_cases", "private_test_cases", "metadata"}
# LiveCodeBench's solutions may use these modules and their contents without importing them.
_PREIMPORTED_MODULES = """
    string re datetime collections heapq bisect copy math random statistics itertools functools operator io
    sys json builtins typing
""".split()  # noqa: SIM905
_LIVECODEBENCH_PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in _PREIMPORTED_MODULES),
        f"import {', '.join(_PREIMPORTED_MODULES)}",
        "sys.setrecursionlimit(50_000)",
        "sys.set_int_max_str_digits(0)",
    ]
)
_FUNCTION_INSTRUCTION = "Write the complete Python solution in one ```python code block."
_STDIN_INSTRUCTION = (
    "Write a Python program that reads standard input and prints the result, in one ```python code block."
)
# What a docstring puts between an example's call and its result. A line break alone is the doctest style.
_EXAMPLE_SEPARATOR = r"[ #]*(?:\n|=+>|==?|->|➞|(?:should )?returns?:?)\s*"


def read_code_problems(
    benchmark_name: str,
    path: Path,
    columns: Mapping[str, str] = {},
    limits: Mapping[str, float] = {},
) -> Iterator[Problem]:
    """Yield the problems of the file at `path`, each with its tests in `details`.

    `columns` maps fields to the file's column names. `limits` overrides the sandbox's resource limits for the
    tests.
    """
    spec = ColumnSpec(_ALIASES, ["question"], columns)
    for (location, header, values), field_indexes in read_records(path, spec):
        row = _select_fields(values, field_indexes)
        try:
            question, tests = _parse_row(row, dict(limits), _LIVECODEBENCH_COLUMNS.issubset(header))
        except (ValueError, TypeError, LookupError, SyntaxError) as error:
            raise InputError(
                f"{location}: the tests cannot be read ({type(error).__name__}: {error}). "
                'Give `tests` as assertions, or as a list such as [{"input": "1 2", "output": "3"}].'
            ) from None
        used_indexes = {index for name, index in field_indexes.items() if name != "metadata"}
        other_indexes = sorted(set(range(len(header))) - used_indexes)
        yield Problem(
            benchmark_name,
            cell_to_text(row["id"]).strip() if "id" in row else derive_problem_id(question),
            question,
            own_format=True,  # The question says how to format the answer.
            details=tests.to_details(),
            columns={header[index]: json.loads(_encode_json(values[index])) for index in other_indexes},
        )


def has_test_columns(path: Path) -> bool:
    """Return whether the first row of the file at `path` has the tests of a code problem, and no answer."""
    spec = ColumnSpec(_ALIASES | {"answer": (*ANSWER_NAMES, "label")}, [])
    with suppress(InputError, ValueError, TypeError, LookupError, SyntaxError):
        for (_, _, values), field_indexes in read_records(path, spec):
            return "answer" not in field_indexes and bool(
                _parse_row(_select_fields(values, field_indexes), {})
            )
    return False


def _select_fields(values: Sequence[object], field_indexes: Mapping[str, int]) -> dict[str, Any]:
    """Return the value of each field that is not empty."""
    row = {name: values[index] for name, index in field_indexes.items()}
    return {name: value for name, value in row.items() if value not in (None, "", "[]")}


def _parse_row(
    row: dict[str, Any], limits: dict[str, Any], is_livecodebench: bool = False
) -> tuple[str, CodeTests]:
    """Return the question and the tests of `row`, whose keys are those of `_ALIASES`."""
    question = cell_to_text(row["question"])
    entry_point = row.get("entry_point") or _read_function_name(row.get("metadata"))
    is_stub = bool(entry_point) and _is_stub(question)
    prelude = _LIVECODEBENCH_PRELUDE if is_livecodebench else question if is_stub else ""

    public = [_parse_suite(row["public_tests"], entry_point)] if row.get("public_tests") else []
    if is_stub and not public and (assertions := "\n".join(_iter_examples(question, str(entry_point)))):
        public = [Suite(script=assertions)]
    if "base_input" in row and not _validates_result(row.get("tests") or "", question):
        reference = question + row["canonical_solution"]
        inputs = _encode_json([*row["base_input"], *(row.get("plus_input") or ())])
        tolerance = float(row.get("atol") or Suite.tolerance)
        examples = "\n".join([*(suite.script or "" for suite in public), row.get("assertion") or ""])
        hidden = [Suite(inputs=inputs, reference=reference, examples=examples, tolerance=tolerance)]
    else:
        hidden = [_parse_suite(row["tests"], entry_point)] if row.get("tests") else []
        # A docstring's examples are left out: some are wrong, and the published verdicts ignore them.
        hidden = public + hidden if row.get("public_tests") else hidden
    if not hidden:
        raise ValueError("the row has no tests")

    if is_stub:
        question = f"```python\n{question.strip()}\n```"
    elif starter_code := row.get("starter_code"):
        question += f"\n\n```python\n{starter_code.rstrip()}\n```"
    instruction = _STDIN_INSTRUCTION if hidden[0].cases and not entry_point else _FUNCTION_INSTRUCTION
    return f"{question}\n\n{instruction}", CodeTests(public, hidden, entry_point, prelude, limits)


def _read_function_name(metadata: object) -> str | None:
    """Return the `func_name` of `metadata`, if that is an object with one, or the JSON text of one."""
    if isinstance(metadata, str):
        with suppress(ValueError):
            metadata = json.loads(metadata)
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def _is_stub(question: str) -> bool:
    """Return whether `question` is the start of a program: Python with a definition or a docstring."""
    return bool(re.search(r'''^(?:def |class |"""|\'{3})''', question, re.MULTILINE)) and _is_python(question)


def _validates_result(script: str, stub: str) -> bool:
    """Return whether the test `script` checks a result by passing it to a helper function of `stub`.

    `stub` is the start of the program, as given in the question, and `candidate` is the tests' name for the
    function under test. Such a problem may have several correct results, so comparing with a reference
    solution's results cannot replace `script`.
    """
    result_names = "|".join(re.findall(r"(\w+) = candidate\(", script))
    function_names = "|".join(re.findall(r"^def (\w+)", stub, re.MULTILINE))
    validation = rf"assert .*\b(?:{function_names})\([^()]*\b(?:{result_names})\b"
    return bool(result_names and function_names and re.search(validation, script))


def _parse_suite(tests: object, entry_point: str | None) -> Suite:
    """Return the suite in a cell, which has assertions or cases, as text or as a list."""
    # Base64 of zlib data starts with "eJ". Such cases are decompressed only when they are needed.
    if isinstance(tests, str) and re.fullmatch(r"eJ[\w+/=]+", tests):
        return Suite(cases=tests)
    if isinstance(tests, str) and tests.lstrip().startswith("["):
        tests = json.loads(tests)
    if isinstance(tests, list) and all(isinstance(test, str) for test in tests):
        tests = "\n".join(tests)
    if not isinstance(tests, str):
        parse_cases(cases := _encode_json(tests))
        return Suite(cases=cases)
    module = parse_python(tests)
    nodes = list(ast.walk(module))
    if not any(isinstance(node, ast.Assert) for node in nodes):
        raise ValueError("they have no assert statement, so every program would pass")
    called_names = {node.id for node in nodes if isinstance(node, ast.Name)}
    if entry_point:  # The grader calls check(candidate).
        called_names.add("check")
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and statement.name not in called_names:
            raise ValueError(
                f"nothing calls {statement.name}. Call it, or set entry_point for check(candidate)"
            )
    return Suite(script=tests)


def _encode_json(value: object) -> str:
    """Return a cell as JSON. The file reader keeps decimals and long integers as the bytes of their text."""
    return json.dumps(value, default=lambda item: json.loads(item) if type(item) is bytes else str(item))


def parse_python(source: str) -> ast.Module:
    """Return the syntax tree of `source`, without warning about its invalid escape sequences."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _is_python(source: str) -> bool:
    try:
        return bool(parse_python(source))
    except SyntaxError, ValueError:
        return False


def _iter_examples(stub: str, entry_point: str) -> Iterator[str]:
    """Yield an assertion for each example in `stub` that calls `entry_point` and gives a literal result."""
    yield from filter(_is_python, re.findall(r"^assert .*", stub, re.MULTILINE))
    pattern = rf"^(?!assert |def ).*?\b({re.escape(entry_point)} ?\(.*\)){_EXAMPLE_SEPARATOR}(.+)"
    for call, result in re.findall(pattern, stub, re.MULTILINE):
        with suppress(SyntaxError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            expression = ast.parse(call, mode="eval").body
            if isinstance(expression, ast.Call):
                list(map(ast.literal_eval, expression.args))  # Raises unless all are literals.
                expected = ast.literal_eval(result.strip())
                if isinstance(expected, float):
                    yield f"assert abs({call} - {expected!r}) < 1e-6"
                else:
                    yield f"assert {call} == {expected!r}"
