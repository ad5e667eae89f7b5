"""The `math` grader, which compares a final answer with the gold answer by value."""

import re
from copy import copy
from functools import lru_cache
from importlib import import_module

from tts_async.datasets.problem import Problem
from tts_async.graders.comparison import is_equivalent
from tts_async.graders.final_answer import extract_stated_answer
from tts_async.graders.grader import Grader
from tts_async.graders.layout import normalize_layout
from tts_async.graders.notation import MAX_FORMULA_LENGTH, normalize_notation
from tts_async.graders.questions import disambiguate_answer
from tts_async.graders.units import is_unit_implied, split_quantity
from tts_async.graders.values import parse_value

# Scientific notation that could also be a formula in Euler's number, such as `2e-1`.
_MAYBE_EULER = re.compile(r"(?!1e)(-?\d+)e([-+]\d)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
_PLAIN_NUMBER = re.compile(r"(?!0\d)-?[\d.]+")


class Math(Grader):
    """A grader that compares the final answer with the gold answer by value."""

    _problem: Problem | None = None

    def prepare(self) -> None:
        import_module("tts_async.graders.symbolic")

    def for_problem(self, problem: Problem) -> Grader:
        grader = copy(self)
        grader._problem = problem
        return grader

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return the final answer in `text`, adjusted to the question, because `canonical` does not see that.

        If the question asks for minutes, `5 minutes` becomes `5`. If it asks for an order, `3, 1` becomes
        `(3, 1)`.
        """
        final, problem = super().extract(text, finish_reason), self._problem
        if not final or not problem or len(final) > MAX_FORMULA_LENGTH or _PLAIN_NUMBER.fullmatch(final):
            return final
        final = disambiguate_answer(final, problem.question)
        if (magnitude := _strip_implied_unit(final, problem.question)) is None:
            return final
        # If a gold answer has a unit, the answer keeps its own for the comparison.
        gold_has_unit = any(
            split_quantity(normalize_notation(read_gold_answer(gold))) for gold in problem.golds
        )
        return final if gold_has_unit else magnitude

    def is_correct(self, final: str, problem: Problem) -> bool:
        return any(self.matches_gold(final, read_gold_answer(gold), problem) for gold in problem.golds)

    def matches_gold(self, final: str, gold: str, problem: Problem) -> bool:
        """Return whether `final` is equivalent to `gold`, one of the accepted answers to `problem`."""
        # Equal text needs no evaluation, which would time out on a value such as 2^{2^{100}}.
        if final == gold or normalize_layout(final) == normalize_layout(gold):
            return True
        final, gold = _resolve_euler_notation(final, gold), _resolve_euler_notation(gold, final)
        answer, expected = (
            parse_value(disambiguate_answer(side, problem.question)) for side in (final, gold)
        )
        return is_equivalent(answer, expected, problem.question)

    def canonical(self, final: str) -> str:
        return parse_value(final).form


@lru_cache(maxsize=32)
def read_gold_answer(gold: str) -> str:
    """Return the answer that `gold` states if it is a worked solution, or else `gold` itself."""
    return (extract_stated_answer(gold) if "\n" in gold or ". " in gold else None) or gold


@lru_cache(maxsize=256)
def _strip_implied_unit(final: str, question: str) -> str | None:
    """Return the magnitude of `final` if its unit is a word that `question` implies, or else None.

    A symbol such as `$` is kept, because it does not split votes.
    """
    if not re.search(r"(?<![\\a-zA-Z])[^\W\d_]", final):
        return None
    quantity = split_quantity(normalize_notation(final))
    if quantity is None or quantity.scale != 1 or "%" in final or "percent" in dict(quantity.unit):
        return None
    return quantity.magnitude if is_unit_implied(quantity.unit, question) else None


def _resolve_euler_notation(answer: str, other: str) -> str:
    """Return `answer` with its `e` read as Euler's number if `other` uses it. Otherwise `2e-1` is 0.2."""
    match = _MAYBE_EULER.fullmatch(answer)
    if match and _EULER.search(other) and not _MAYBE_EULER.fullmatch(other):
        return f"{match[1]} e {match[2]}"
    return answer
