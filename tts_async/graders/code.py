"""The `code` grader, which runs a program's tests in the sandbox, and the grader of imported programs."""

import ast
import json
import marshal
import socket
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from functools import lru_cache, partial
from itertools import chain
from numbers import Number
from types import CodeType
from typing import Any

from tts_async.datasets.code import parse_python
from tts_async.datasets.code_tests import CodeTests, Suite, has_code_tests, parse_cases
from tts_async.datasets.problem import Problem
from tts_async.graders.grader import Grader
from tts_async.graders.programs import digest_program, extract_program, normalize_program
from tts_async.sandbox.execution import Execution, Limits, Program, run_programs
from tts_async.sandbox.function_tests import INVALID_TEST_EXIT_CODE, TEST_FILE, encode_value
from tts_async.score import Score

# Returns the feedback for a program that fails a suite, and None for one that passes.
type SuiteRunner = Callable[[str], str | None]

_MAX_EXCERPT_LENGTH = 500
_REFERENCE_TIME_FACTOR = 4  # A program also gets this multiple of the reference solution's CPU time.
_MAX_REFERENCE_TIME_FACTOR = 20  # The reference solution gets this multiple of the time limits.


class ImportedProgram(Grader):
    """A grader whose final answer is the digest of a program. It gives no verdict, and executes nothing."""

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return a hash of the program in `text`, so that equal programs count as the same final answer."""
        return digest_program(text)

    def can_grade(self, problem: Problem) -> bool:
        return False

    def is_correct(self, final: str, problem: Problem) -> bool:
        raise ValueError("The program grader gives no verdict.")


class Code(Grader):
    """A grader whose final answer is a Python program, and which requires it to pass every test."""

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        return extract_program(text, finish_reason)

    def canonical(self, final: str) -> str:
        return normalize_program(final)

    def can_grade(self, problem: Problem) -> bool:
        return has_code_tests(problem)

    def is_correct(self, final: str, problem: Problem) -> Score:
        return _run_tests(final, problem, "hidden")

    def run_public_tests(self, final: str, problem: Problem) -> Score:
        """Return the result of the tests that the question shows. Without any, `final` need only compile."""
        return _run_tests(final, problem, "public")


def _run_tests(source: str, problem: Problem, visibility: str) -> Score:
    """Return the result for `source` of the "public" or "hidden" tests, as `visibility` selects."""
    # A question that is sent to `serve` or `solve` has no tests.
    details = (
        problem.details if problem.details and has_code_tests(problem) else CodeTests([], []).to_details()
    )
    for run_suite in _prepare_suites(details, visibility):
        if (feedback := run_suite(source)) is not None:
            return Score(0, False, feedback)
    return Score(1, True, "The program passed the tests.")


@lru_cache(maxsize=8)  # Answers are graded in roughly the order of their problems.
def _prepare_suites(details: str, visibility: str) -> list[SuiteRunner]:
    tests = CodeTests.from_details(details)
    runners = [_prepare_suite(tests, suite) for suite in getattr(tests, visibility)]
    return runners or [partial(_check_syntax, Limits(**tests.limits))]


def _prepare_suite(tests: CodeTests, suite: Suite) -> SuiteRunner:
    """Return the runner of `suite`, after the work that is the same for every program."""
    limits = Limits(**tests.limits)
    if suite.script is not None:
        arguments = (
            _compile(tests.prelude),
            _compile(suite.script, TEST_FILE),
            suite.script,
            tests.entry_point,
        )
        return partial(_run_function_test, tests.prelude, limits, "check_script", arguments)
    if suite.cases is not None and not tests.entry_point:
        return partial(_run_stdin_cases, tests.prelude, limits, parse_cases(suite.cases))
    if suite.cases is not None:  # An input has one line of JSON for each argument.
        cases = parse_cases(suite.cases)
        inputs = [[json.loads(line) for line in text.split("\n") if line.strip()] for text, _ in cases]
        request, comparison = encode_value((tests.entry_point, inputs, {})), "json"
        expected = marshal.dumps([encode_value((json.loads(output), None, None)) for _, output in cases])
    else:
        assert suite.inputs is not None and suite.reference is not None
        examples, comparison = _parse_examples(suite.examples, tests.entry_point)
        inputs = [_convert_arguments(arguments, examples) for arguments in json.loads(suite.inputs)]
        request = encode_value((tests.entry_point, inputs, {}))
        expected, cpu_seconds = _run_reference(suite.reference, request, limits)
        limits = _scale_time(limits, 1 + _REFERENCE_TIME_FACTOR * cpu_seconds / limits.cpu_seconds)
    call_arguments = (request, expected, comparison, suite.tolerance)
    return partial(_run_function_test, tests.prelude, limits, "check_calls", call_arguments)


@lru_cache(maxsize=64)
def _compile(source: str, filename: str = "<prelude>") -> CodeType:
    """Compile `source`, which comes from the benchmark or from this module, and never from a model."""
    with warnings.catch_warnings(action="ignore"):
        return compile(source, filename, "exec", optimize=0)


def _compile_call(call: str) -> CodeType:
    """Return code that makes `call` to a function of `sandbox.function_tests`."""
    return _compile(f"import tts_async.sandbox.function_tests as _function_tests; _function_tests.{call}")


def _scale_time(limits: Limits, factor: float) -> Limits:
    return replace(limits, cpu_seconds=limits.cpu_seconds * factor, wall_seconds=limits.wall_seconds * factor)


def _check_syntax(limits: Limits, source: str) -> str | None:
    """Return the feedback on a syntax error in `source`, or None if it parses."""
    code = _compile("import ast, textwrap; ast.parse(textwrap.dedent(source), '<program>')")
    return _describe_failure(run_programs(Program([code], limits, variables={"source": source}))[0])


def _run_function_test(
    prelude: str, limits: Limits, checker_name: str, arguments: tuple[object, ...], source: str
) -> str | None:
    """Test `source` with the function `checker_name`, which runs in another process with `arguments`."""
    is_function_body = source[:1].isspace()
    code: list[str | CodeType] = [f"{prelude}\n{source}"] if is_function_body else [_compile(prelude), source]
    # The checker waits for the candidate, whose `wall_seconds` excludes the time that it waits for a core.
    checker_limits = replace(
        limits, cpu_seconds=2 * limits.cpu_seconds, wall_seconds=10 * limits.wall_seconds
    )
    checker_channel, channel = socket.socketpair()
    with checker_channel, channel:
        checker, candidate = run_programs(
            Program(
                [_compile_call(f"{checker_name}(*arguments)")],
                checker_limits,
                variables={"arguments": arguments},
                channel=checker_channel,
            ),
            Program(
                [*code, _compile_call("serve_calls(globals())")],
                limits,
                variables={"__name__": "solution"},
                channel=channel,
            ),
        )
    if checker.exit_code == INVALID_TEST_EXIT_CODE:
        raise ValueError(checker.stdout.strip())
    # A negative exit code is usually from stopping the candidate once the checker had its verdict.
    if candidate.exceeded_limit or (candidate.exit_code > 0 and not checker.succeeded):
        return _describe_failure(candidate)
    return None if checker.succeeded else checker.stdout.strip() or _describe_failure(checker)


def _run_reference(source: str, request: bytes, limits: Limits) -> tuple[bytes, float]:
    """Return the encoded responses of the reference solution `source` to `request`, and its CPU seconds."""
    limits = replace(_scale_time(limits, _MAX_REFERENCE_TIME_FACTOR), disk_mb=limits.memory_mb)
    code: list[str | CodeType] = [source, _compile_call("compute_reference(globals(), _request)")]
    with tempfile.NamedTemporaryFile() as file, open(file.name, "wb", buffering=0) as channel:  # noqa: PTH123
        variables = {"_request": request, "__name__": "solution"}
        (reference,) = run_programs(Program(code, limits, variables=variables, channel=channel))
        if failure := _describe_failure(reference):
            raise ValueError(f"The benchmark's reference solution failed. {failure}")
        return file.read(), reference.cpu_seconds


def _parse_examples(source: str, entry_point: str | None) -> tuple[list[list[Any]], str]:
    """Return the argument lists of the calls of `entry_point` in `source`, and how it compares results."""
    argument_lists, comparison = [], "exact"
    for node in ast.walk(parse_python(source)):
        match node:
            case ast.Call(func=ast.Name(id=name), args=arguments) if name == entry_point:
                with suppress(ValueError):
                    argument_lists.append(list(map(ast.literal_eval, arguments)))
            case ast.Call(func=ast.Name(id="set"), args=[ast.Call(func=ast.Name(id=name))]) if (
                name == entry_point
            ):
                comparison = "set"
            case ast.Assert(test=ast.Call(func=ast.Name(id=name))) if name == entry_point:
                comparison = "bool"
    return argument_lists, comparison


def _convert_arguments(arguments: list[Any], examples: list[list[Any]]) -> list[Any]:
    """Return the JSON `arguments` with the types of the argument lists `examples`."""
    converted: list[Any] = _convert_like(arguments, examples)
    for index, argument in enumerate(converted):
        values = [example[index] for example in examples if index < len(example)]
        if isinstance(argument, str) and values and all(isinstance(value, Number) for value in values):
            with suppress(ValueError):  # JSON has no complex number, so a number may be given as text.
                converted[index] = complex(argument) if "j" in argument else float(argument)
    return converted


def _convert_like(value: Any, examples: list[Any], parent_type: type = list) -> Any:
    """Return the JSON `value` with the types of `examples`: JSON has no tuple or set.

    A list without an example gets `parent_type`, the type of its container.
    """
    if isinstance(value, dict):
        items = [item for example in examples if isinstance(example, dict) for item in example.values()]
        return {key: _convert_like(item, items) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    containers = [example for example in examples if isinstance(example, list | tuple | set)]
    containers = containers or [parent_type()]
    if all(len(container) == len(value) for container in containers):
        item_examples = list(map(list, zip(*containers, strict=True)))
    else:
        item_examples = [list(chain(*containers))] * len(value)
    value_type = type(containers[0])
    return value_type(_convert_like(*pair, value_type) for pair in zip(value, item_examples, strict=True))


def _run_stdin_cases(prelude: str, limits: Limits, cases: list[tuple[str, str]], source: str) -> str | None:
    """Return the feedback on the first of `cases` that `source` fails, or None if it passes all.

    Each case is a standard input and its expected output. The code `prelude` runs before `source`.
    """
    for stdin, expected in cases:
        (execution,) = run_programs(Program([_compile(prelude), source], limits, stdin))
        failure = _describe_failure(execution)
        if failure or not _is_same_output(execution.stdout, expected):
            outputs = (
                f"Expected output:\n{_format_excerpt(expected)}\nOutput:\n{_format_excerpt(execution.stdout)}"
            )
            return f"Input:\n{_format_excerpt(stdin)}\n{failure or outputs}"
    return None


def _is_same_output(output: str, expected: str) -> bool:
    """Return whether the lines of both texts are the same, apart from spacing and the notation of numbers."""
    lines, expected_lines = output.strip().split("\n"), expected.strip().split("\n")
    return len(lines) == len(expected_lines) and all(map(_is_same_line, lines, expected_lines, strict=True))


def _is_same_line(line: str, expected: str) -> bool:
    with suppress(InvalidOperation):
        return line.split() == expected.split() or (
            list(map(Decimal, line.split())) == list(map(Decimal, expected.split()))
        )
    return False


def _describe_failure(execution: Execution) -> str | None:
    """Return the feedback on an `execution` that exceeded a limit or exited with an error, or else None."""
    if execution.exceeded_limit:
        return f"The program exceeded its limit {execution.exceeded_limit}."
    if execution.exit_code:
        return execution.stderr[-_MAX_EXCERPT_LENGTH:].strip() or f"The exit code was {execution.exit_code}."
    return None


def _format_excerpt(text: str) -> str:
    return text.strip() if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…"
