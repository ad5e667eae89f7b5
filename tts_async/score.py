"""The result of grading one answer."""

import math
from dataclasses import dataclass
from numbers import Number
from typing import SupportsFloat

# The outcomes of an answer whose grader failed. Its verdict and its score are unknown.
FAILURE_OUTCOMES = ("error", "timeout")

# What a grader may return. A bool is a verdict, and any other number is a value without a verdict.
type GraderResult = bool | float | Score


@dataclass(frozen=True, slots=True)
class Score:
    """A grader's result for one answer.

    `value` is a finite number, where higher is better, or None if the answer has no value, for example
    because it crashed. `passed` is the verdict, or None if the grader has no notion of a correct answer.
    `feedback` explains the result.
    """

    value: float | None
    passed: bool | None = None
    feedback: str = ""


def to_score(result: object) -> Score:
    """Return a grader's `result` as a valid `Score` of built-in types. A boolean has the value 0 or 1.

    Raise TypeError if `result` or one of its fields has an unsupported type, and ValueError for NaN or
    infinity.
    """
    if _is_boolean(result):
        return Score(float(bool(result)), bool(result))
    if isinstance(result, Number):
        return Score(_to_finite_float(result))
    if not isinstance(result, Score):
        raise TypeError(f"a grader must return a bool, a number or a Score, not {result!r}")
    if result.passed is not None and not _is_boolean(result.passed):
        raise TypeError(f"Score.passed must be True, False or None, not {result.passed!r}")
    if not isinstance(result.feedback, str):
        raise TypeError(f"Score.feedback must be a string, not {result.feedback!r}")
    value = None if result.value is None else _to_finite_float(result.value)
    return Score(value, None if result.passed is None else bool(result.passed), result.feedback)


def _is_boolean(value: object) -> bool:
    """Return whether `value` is a bool, or the boolean of a library such as NumPy or SymPy."""
    return isinstance(value, bool) or (not isinstance(value, Number) and value in (True, False))


def _to_finite_float(value: object) -> float:
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"Score.value must be a real number or None, not {value!r}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"a score must be finite, not {number}. For an answer without one, use Score(None)")
    return number
