"""The `games` grader, which requires a full score from Reasoning Gym.

It never executes a reply, and it replaces the scorers that accept incorrect answers.
"""

import ast
import operator
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from importlib import import_module
from textwrap import dedent
from typing import Any

import orjson

from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import find_answer_blocks, find_last_box
from tts_async.graders.grader import Grader
from tts_async.graders.layout import normalize_layout
from tts_async.graders.safe_sympy import restrict_sympy_to_formulas

type Entry = dict[str, Any]  # A Reasoning Gym problem, with `answer` and `metadata`.

_MARKUP = re.compile(r"```[a-z]*\n(.*)```|\*\*([^*].*)\*\*|`([^`]+)`|\\text\{([^{}]+)\}", re.DOTALL)
# The scorers of these tasks call `eval` on the answer to give partial credit.
_TASKS_USING_EVAL = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}


class Games(Grader):
    """A grader that uses the task's Reasoning Gym scorer, or a stricter rule from `_STRICT_RULES`."""

    def prepare(self) -> None:
        import_module("reasoning_gym")

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        if spans := find_answer_blocks(text):
            block = text[slice(*spans[-1])]
            return _strip_markup(find_last_box(block) or block)
        final = super().extract(text, finish_reason)
        return final and _strip_markup(final)

    def canonical(self, final: str) -> str:
        return "\n".join(normalize_layout(line) for line in final.splitlines() if line.strip())

    def can_grade(self, problem: Problem) -> bool:
        return problem.details is not None

    def is_correct(self, final: str, problem: Problem) -> bool:
        assert problem.details is not None
        details = orjson.loads(problem.details)  # Parsed on every call: some scorers mutate the entry.
        task, entry = details["task"], details["entry"]
        if task in _STRICT_RULES:
            return _STRICT_RULES[task](final, entry)
        if task == "complex_arithmetic" and "nan" in final.casefold():
            return False  # The scorer treats NaN as a distance of zero.
        if task in ("arc_agi", "rearc"):  # These scorers compare tuples, which JSON turned into lists.
            entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
        word_length = len(entry["metadata"]["end_word"]) if task == "word_ladder" else None
        score_answer = _load_scorer(task, word_length)
        with restrict_sympy_to_formulas():
            try:
                return score_answer(final, entry) == 1.0
            except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
                # Some scorers raise on a malformed answer. If a valid answer raises too, the entry or the
                # scorer is broken, and that exception propagates as a grader error.
                score_answer(entry["answer"] or "[]", entry)
                return False


def _strip_markup(final: str) -> str:
    """Return `final` without markup, indentation or trailing spaces, which scorers count as errors."""
    if markup := _MARKUP.fullmatch(final.strip()):
        final = markup[markup.lastindex or 0]
    return "\n".join(line.rstrip() for line in dedent(final).split("\n")).strip()


@cache
def _load_scorer(task: str, word_length: int | None) -> Callable[[str, Entry], float]:
    """Return Reasoning Gym's scoring function for `task`, with any `eval` restricted to literals."""
    import reasoning_gym

    # The word ladder scorer loads only the words of the configured length.
    options = {"min_word_length": word_length, "max_word_length": word_length} if word_length else {}
    score_answer: Callable[[str, Entry], float] = reasoning_gym.create_dataset(task, **options).score_answer
    if task in _TASKS_USING_EVAL:
        vars(sys.modules[score_answer.__module__])["eval"] = ast.literal_eval
    return score_answer


# Rules for the tasks whose Reasoning Gym scorers give a full score to some incorrect answers.

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def _is_valid_expression(target: int, numbers: list[int], expression: str) -> bool:
    """Return whether `expression` equals `target`, using each of `numbers` once and only + - * /."""
    if sorted(re.findall(r"\w+", expression)) != sorted(map(str, numbers)):
        return False
    try:
        return _evaluate_arithmetic(ast.parse(expression.strip(), mode="eval").body) == target
    except SyntaxError, ValueError, ZeroDivisionError, RecursionError:
        return False


def _evaluate_arithmetic(node: ast.expr) -> Fraction:
    """Return the exact value of `node`. Raise ValueError unless it has only integers and + - * /."""
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _evaluate_arithmetic(operand)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_arithmetic(operand)
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate_arithmetic(left), _evaluate_arithmetic(right))
    raise ValueError("not arithmetic")


def _make_equality_rule(parse: Callable[[str], object]) -> Callable[[str, Entry], bool]:
    """Return a rule that accepts an answer if `parse` gives the same value as for the gold answer."""

    def matches_gold(final: str, entry: Entry) -> bool:
        gold_value = parse(entry["answer"])
        try:
            return parse(final) == gold_value
        except ArithmeticError, TypeError, ValueError:
            return False

    return matches_gold


def _parse_number_list(text: str) -> list[float]:
    return [float(number) for number in orjson.loads(text.replace("'", '"'))]


def _parse_first_number(text: str) -> float:
    """Return the first number in `text`, with its sign."""
    match = re.search(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?", text)
    return float(match[0].replace(",", "") if match else text)


def _matches_probability(final: str, entry: Entry) -> bool:
    """Return whether `final` matches the gold probability to 4 decimals and to within 1%."""
    gold = Fraction(entry["answer"])
    is_number = re.fullmatch(r"\d{0,9}\.?\d{1,99}|\d{1,99}/[1-9]\d{0,99}", final, re.ASCII)
    return bool(is_number) and abs(Fraction(final) - gold) <= min(Fraction(1, 20_000), gold / 100)


_STRICT_RULES: dict[str, Callable[[str, Entry], bool]] = {
    "puzzle24": lambda final, entry: _is_valid_expression(24, entry["metadata"]["numbers"], final),
    "countdown": lambda final, entry: _is_valid_expression(
        entry["metadata"]["target"], entry["metadata"]["numbers"], final
    ),
    "coin_flip": _matches_probability,
    "game_of_life": _make_equality_rule(orjson.loads),
    "game_of_life_halting": _make_equality_rule(str.casefold),
    "gsm_symbolic": _make_equality_rule(_parse_first_number),
    "number_format": lambda final, entry: _make_equality_rule(_parse_first_number)(
        final, {"answer": repr(entry["metadata"]["solution"])}
    ),
    "number_sorting": _make_equality_rule(_parse_number_list),
}
