import re
import subprocess
import sys
from pathlib import Path

import pytest

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.graders.registry import build_grader, check_grader


def build_documented_grader(name, directory):
    manual = (Path(__file__).parents[2] / "docs/grading.md").read_text()
    (directory / "graders.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    return build_grader(f"{directory}/graders.py:{name}")


def test_unknown_grader_error_lists_choices():
    with pytest.raises(InputError, match="math, judge, amo, games, arc"):
        check_grader("maths")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("grade = 3", "is not a grader"),
        ("def grade(final): ...", r"grade\(final, problem\)"),
        ("async def grade(final, problem): ...", "is not a grader"),
        ("from tts_async.graders.grader import Grader\nclass grade(Grader): ...", "defines is_correct"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("", "defines no grader 'grade'"),
    ],
)
def test_invalid_grader_error_explains_fix(code, message, tmp_path):
    (tmp_path / "custom.py").write_text(code)
    with pytest.raises(InputError, match=message):
        check_grader(f"{tmp_path}/custom.py:grade")


def test_check_grader_imports_nothing_heavy():
    code = """
import sys
from tts_async.graders.registry import check_grader
for name in ("math", "judge", "amo", "arc"):
    check_grader(name, "a judge")
print(*{"sympy", "math_verify", "reasoning_gym", "polars", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("name", "reply", "gold"),
    [
        ("within_one_percent", "The answer is 100.5.", "100"),
        ("YesNo", r"So \boxed{\text{No}}.", "no"),
        ("YesNo", "Yes.", "Yes"),
        ("YesNo", "No, it is odd.\nTry 3.", "no"),
        ("YesNo", "The answer is **yes**.", "yes"),
        ("YesNo", "No doubt about it.\n\n**Answer:** Yes, it is.", "yes"),
    ],
)
def test_documented_graders_work(name, reply, gold, tmp_path):
    grader = build_documented_grader(name, tmp_path)
    final = grader.extract(reply, "stop")
    assert grader.is_correct(final, Problem("b", "1", "?", gold))
    assert not grader.is_correct(final, Problem("b", "1", "?", "7"))


def test_documented_scoring_grader_works(tmp_path):
    grader = build_documented_grader("score_by_distance", tmp_path)
    scores = [grader.is_correct(final, Problem("b", "1", "?", "7")) for final in ("7.5", "10", "seven")]
    assert [(score.value, score.passed) for score in scores] == [(-0.5, True), (-3, False), (None, False)]
