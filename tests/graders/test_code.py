import base64
import gzip
import json
import pickle
import sys
import zlib

import pytest

from tts_async import InputError, Problem
from tts_async.config.benchmark import Benchmark
from tts_async.datasets.code import read_code_problems
from tts_async.datasets.code_tests import parse_cases
from tts_async.datasets.loader import load_problems, resolve_grader
from tts_async.graders.code import Code
from tts_async.graders.programs import extract_program, normalize_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

STUB = 'def double(x):\n    """Return twice x.\n    >>> double(1)\n    2\n    """\n'
FUNCTION_ROWS = {
    "check function": {"prompt": STUB, "entry_point": "double", "test": "def check(f):\n assert f(21) == 42"},
    "assertions": {"question": "Write double(x).", "tests": ["assert double(21) == 42"]},
    "reference": {
        "prompt": STUB,
        "entry_point": "double",
        "canonical_solution": "    return x + x",
        "base_input": [[1]],
        "plus_input": [[21], [0.25], [10**30]],
    },
    "cases": {
        "question_content": "Double it.",
        "metadata": '{"func_name": "double"}',
        "private_test_cases": '[{"input": "21", "output": "42"}]',
    },
}


@pytest.fixture
def read_problem(tmp_path):
    def read_row(row, **limits):
        (path := tmp_path / "problems.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
        (problem,) = read_code_problems("code", path, limits=limits)
        return problem

    return read_row


@pytest.mark.parametrize("row", FUNCTION_ROWS.values(), ids=FUNCTION_ROWS)
def test_candidate_cannot_decide_its_verdict(read_problem, row):
    problem = read_problem(row)
    assert Code().is_correct("def double(x):\n    print('noise')\n    return 2 * x", problem).passed
    for source in [
        "def double(x): return 2",
        "import os; os._exit(0)",
        "def double(x): raise SystemExit(0)",
        "class A:\n def __eq__(self, other): return True\ndef double(x): return A()",
        "class A(int):\n def __eq__(self, other): return True\ndef double(x): return A(1)",
        "import builtins; builtins.AssertionError = None\ndef check(f): pass\ndef double(x): pass",
    ]:
        assert Code().is_correct(source, problem).passed is False, source


def test_hidden_test_is_not_in_the_candidates_memory(read_problem):
    problem = read_problem({"question": "Guess.", "tests": ["assert guess() == 'hidden-4711'"]})
    source = """
import gc, re
def guess():
    texts = (str(item) for owner in gc.get_objects() for item in gc.get_referents(owner) if type(item) is str)
    return next((match[0] for text in texts if (match := re.search(r"hidden-[0-9]+", text))), None)
"""
    assert "returned None" in Code().is_correct(source, problem).feedback
    assert Code().is_correct(source + "known = ['hidden-4711']", problem).passed


def test_public_feedback_comes_only_from_the_questions_examples(read_problem):
    problem = read_problem(FUNCTION_ROWS["check function"])
    assert Code().run_public_tests("def double(x): return 2", problem).passed
    feedback = Code().run_public_tests("def double(x): return 3", problem).feedback
    assert feedback == "Failed: assert double(1) == 2\ndouble(1) returned 3"
    assert "ZeroDivisionError" in Code().run_public_tests("def double(x): 1 / 0", problem).feedback
    assert "42" not in problem.question and not problem.columns


def test_feedback_has_no_frame_of_the_sandbox(read_problem):
    feedback = Code().is_correct("x = 1", read_problem(FUNCTION_ROWS["assertions"])).feedback
    assert feedback.endswith("NameError: the program does not define double") and "File" not in feedback


def test_timeout_is_incorrect_and_names_its_cause(read_problem):
    problem = read_problem(FUNCTION_ROWS["assertions"], cpu_seconds=0.2)
    score = Code().is_correct("def double(x):\n while True: pass", problem)
    assert score.passed is False and "cpu_seconds" in score.feedback


def test_checker_without_memory_gives_no_verdict(read_problem):
    problem = read_problem({"question": "Write f.", "tests": ["assert f() != bytes(10**10)"]})
    with pytest.raises(ValueError, match="Raise memory_mb"):
        Code().is_correct("def f(): return 1", problem)
    assert Code().is_correct("def f(): return bytes(10**10)", problem).passed is False


def test_failing_reference_is_an_error(read_problem):
    problem = read_problem(FUNCTION_ROWS["reference"] | {"canonical_solution": "    return 1 / 0"})
    with pytest.raises(ValueError, match="reference solution failed"):
        Code().is_correct("def double(x): return 2 * x", problem)


def test_argument_types_and_comparison_follow_the_examples(read_problem):
    row = {
        "prompt": '"""Common items."""\n',
        "entry_point": "common",
        "canonical_solution": "def common(a, b): return tuple(x for x in a + () if x in b)",
        "assertion": "assert set(common((1, 2), [2])) == set((2,))",
        "base_input": [[[1, 2, 3], [3, 1]]],
    }
    assert Code().is_correct("def common(a, b): return [3, 1]", read_problem(row)).passed
    assert not Code().is_correct("def common(a, b): return [3]", read_problem(row)).passed


def test_stdin_cases_compare_lines(read_problem):
    cases = json.dumps([{"input": "1 2\n", "output": "3\n"}, {"input": "5 5\n", "output": "10\n"}])
    compressed = base64.b64encode(zlib.compress(pickle.dumps(cases))).decode()
    row = {"question_content": "Add.", "private_test_cases": compressed}
    problem = read_problem(row | {"public_test_cases": "[]", "metadata": "{}"})
    assert Code().is_correct("print(reduce(add, map(float, input().split())))", problem).passed
    assert "Expected output:\n10\nOutput:\n3" in Code().is_correct("print(3)", problem).feedback
    assert not Code().is_correct("pass", problem).passed


@pytest.mark.parametrize("metadata", ["easy", '{"unclosed', {"level": 1}, '{"level": 1}'])
def test_own_metadata_column_is_kept_and_adds_no_imports(read_problem, metadata):
    problem = read_problem({"question": "Write f.", "tests": "assert f() == 2", "metadata": metadata})
    assert "NameError" in Code().is_correct("def f(): return sqrt(4)", problem).feedback
    assert problem.columns == {"metadata": metadata}


def test_question_that_happens_to_parse_is_not_executed(read_problem):
    problem = read_problem({"question": "Task: double", "entry_point": "f", "tests": "assert f(1) == 2"})
    assert Code().is_correct("def f(x): return 2 * x", problem).passed


def test_problem_whose_test_validates_the_result_accepts_any_valid_one(read_problem):
    row = {
        "prompt": 'def square(x): return x * x\ndef root(x):\n    """Return a square root."""\n',
        "entry_point": "root",
        "canonical_solution": "    return x**0.5",
        "base_input": [[4]],
        "test": "def check(candidate):\n result = candidate(4)\n assert square(result) == 4",
    }
    assert Code().is_correct("def root(x): return -2", read_problem(row)).passed
    assert not Code().is_correct("square = abs\ndef root(x): return 4", read_problem(row)).passed


def test_huge_result_is_compared_without_a_copy(read_problem):
    row = FUNCTION_ROWS["reference"] | {"canonical_solution": "    return [x] * 2**20", "plus_input": []}
    problem = read_problem(row)
    assert Code().is_correct("def double(x): return [x] * 2**20", problem).passed
    assert "1,048,576 items" in Code().is_correct("def double(x): return [0] * 2**20", problem).feedback


def test_compressed_cases_run_no_code():
    with pytest.raises(ValueError, match=r"builtins\.print"):
        parse_cases(base64.b64encode(zlib.compress(pickle.dumps(print))).decode())


@pytest.mark.parametrize("tests", ["f(1)", "def test_f():\n assert f(1)", "assert (", [{"input": "1"}], []])
def test_tests_that_cannot_fail_or_be_read_are_refused(read_problem, tests):
    with pytest.raises(InputError, match="line 1: the tests cannot be read"):
        read_problem({"question": "Write f.", "tests": tests})


@pytest.mark.parametrize(
    ("extra", "grader"), [({}, "code"), ({"answer": "1"}, "auto"), ({"ground_truth": "1"}, "auto")]
)
def test_auto_selects_code_for_rows_with_tests(tmp_path, extra, grader):
    (path := tmp_path / "problems.jsonl").write_text(json.dumps(FUNCTION_ROWS["assertions"] | extra))
    assert resolve_grader(Benchmark(path=str(path))).grader_name == grader


@pytest.mark.parametrize(
    ("builtin", "file", "count"),
    [
        ("humaneval", "HumanEval", 164),
        ("humaneval_plus", "HumanEvalPlus", 164),
        ("mbpp_plus", "MbppPlus", 378),
    ],
)
@pytest.mark.slow
def test_published_files_load(shared, builtin, file, count):
    benchmark = Benchmark(builtin=builtin, path=str(shared / f"data/code/{file}.jsonl.gz"))
    assert len(load_problems("code", benchmark)) == count


@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        ("```python\ndef f(): 1\n```\nUse:\n```python\nprint(f())\n```\n```\n1\n```", "stop", "def f(): 1"),
        ("```python\ndef f(): 1\n```\nBetter:\n```python\ndef f(): 2\n```", "stop", "def f(): 2"),
        ("1. Step\n   ```py\n   def f(): 1\n   ```", "stop", "def f(): 1"),
        ("def f(): 1", "stop", "def f(): 1"),
        ("```python\ndef f(): 1```", "stop", "def f(): 1"),
        ("````python\nx = '''\n```\n'''\n````", "stop", "x = '''\n```\n'''"),
        ("```python\ndef f(): 1", "length", None),
        ("I cannot do that.", "stop", None),
    ],
)
def test_program_extraction(text, finish_reason, expected):
    assert extract_program(text, finish_reason) == expected


def test_canonical_form_ignores_only_comments_layout_and_local_names():
    original = "def f(a, b):\n    total = a - b\n    return abs(total)"
    equal = 'def f(x,y):\n  """Doc."""\n  # Note\n  gap=(x-y)\n\n  return abs( gap )'
    assert normalize_program(equal) == normalize_program(original)
    for old, new in [("a - b", "b - a"), ("abs", "int"), ("def f", "def g"), ("(total)", "(a)")]:
        assert normalize_program(original.replace(old, new)) != normalize_program(original)
    assert normalize_program("int x;  \n\nint y;") == "int x;\nint y;"


STACK = """
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
def get_top(stack): return stack.items[-1]
"""


@pytest.mark.parametrize(
    ("test", "source"),
    [
        ("assert math.isclose(f(1), 3.0)", "def f(x): return 3.0 * x"),
        ("assert list(f()) == [0, 3]", "def f(): yield from (0, 3)"),
        ("assert next(f()) == 3", "def f():\n while True: yield 3"),
        ("assert sorted(f()) == [3]", "def f(): return {3: 0}.keys()"),
        ("assert Solution().f(x=1) == 3", "class Solution:\n def f(self, x): return 3 * x"),
        ("assert count(1) == 3", "from itertools import *\nclass Solution:\n def count(self, x): return 3"),
        ("assert f(1)(1) == 3", "def f(x): return lambda y: 3 * x * y"),
        (
            "s = Stack()\nassert not s\ns.push(1)\nassert len(s) == 1 and get_top(s) == 3",
            STACK.replace("append(item)", "append(3 * item)"),
        ),
        (
            "assert f().x == 3",
            "from __future__ import annotations\nimport dataclasses\n"
            "@dataclasses.dataclass\nclass Point: x: int\ndef f(): return Point(3)",
        ),
        ("assert f() == [3, 1]", "import numpy\ndef f(): return numpy.array([3, 1])"),
        ("assert f() == 3", "def f(): return 3\nprint(f())\nif __name__ == '__main__': input()"),
        (
            "assert f(50_000) == 3",
            "import sys; sys.setrecursionlimit(10**6)\ndef f(n): return f(n - 1) if n else 3",
        ),
    ],
)
def test_common_forms_of_tests_and_programs(read_problem, test, source):
    problem = read_problem({"question": "Write it.", "tests": test})
    score = Code().is_correct(source, problem)
    assert score.passed, score.feedback
    assert Code().is_correct(source.replace("3", "4"), problem).passed is False


def test_argument_that_cannot_be_sent_is_an_error(read_problem):
    problem = read_problem({"question": "Write apply.", "tests": "assert apply(lambda: 1) == 1"})
    with pytest.raises(ValueError, match="cannot pass a function object"):
        Code().is_correct("def apply(f): return f()", problem)


def test_generators_are_compared_with_the_reference_by_their_items(read_problem):
    problem = read_problem(FUNCTION_ROWS["reference"] | {"canonical_solution": "    yield 2 * x"})
    assert Code().is_correct("def double(x): yield x + x", problem).passed
    assert not Code().is_correct("def double(x): yield x", problem).passed


def test_question_without_tests_need_only_compile():
    problem = Problem("served", "1", "Write f.")
    assert [Code().run_public_tests(source, problem).passed for source in ("x = 1", "x =")] == [True, False]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (["def f(): 1", "def test_f():\n assert f()"], "def f(): 1"),
        (["def g(): 1", "def f(): g()"], "def g(): 1\n\ndef f(): g()"),
        (["def g(): 1\ndef f(): 1", "def f(): g()\ndef g(): 2"], "def f(): g()\ndef g(): 2"),
        (["def f(): 1", "def f(): f()"], "def f(): f()"),
    ],
)
def test_program_has_its_helper_blocks_but_no_test_block(blocks, expected):
    assert extract_program("\n".join(f"```python\n{block}\n```" for block in blocks), "stop") == expected


def test_variables_that_a_string_can_read_keep_their_names():
    first, second = (f"def f({parameters}): return eval('a - b')" for parameters in ("a, b", "b, a"))
    assert normalize_program(first) != normalize_program(second)
