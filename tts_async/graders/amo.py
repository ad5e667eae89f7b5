"""The `amo` grader, which follows the protocol of AMO-Bench-P (An et al., 2025)."""

import re

import orjson

from tts_async.datasets.problem import Problem
from tts_async.graders.comparison import is_equivalent
from tts_async.graders.final_answer import extract_final_answer
from tts_async.graders.math import Math
from tts_async.graders.notation import MAX_FORMULA_LENGTH, normalize_notation
from tts_async.graders.values import parse_value

_MARKER = re.compile(r"the final answer is\**:", re.IGNORECASE)
# The variable values at which formula answers are compared, by question id.
_TEST_POINTS = {
    5: [{"n": n} for n in range(1, 21)],
    37: [{"a": a, "b": a + 1, "c": a + 2} for a in range(2, 19)],
}


class Amo(Math):
    """A grader that compares the text after the benchmark's marker with the gold answer, to four decimals."""

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        last_marker_offset = max((marker.start() for marker in _MARKER.finditer(text)), default=0)
        return extract_final_answer(text[last_marker_offset:], finish_reason)

    def matches_gold(self, final: str, gold: str, problem: Problem) -> bool:
        """Return whether `final`, or the right-hand side of its last equation, equals `gold`.

        A problem with the answer type "variable" has a formula as its answer, and is compared at
        `_TEST_POINTS`.
        """
        details = orjson.loads(problem.details or "{}")
        answer, gold = normalize_notation(final), normalize_notation(gold)
        if len(answer) > MAX_FORMULA_LENGTH:
            return False
        right_side = re.split(r"(?<![<>!])=", answer)[-1]
        if details.get("answer_type") == "variable":
            return _matches_at_points(_TEST_POINTS[details["question_id"]], gold, right_side)
        # In `x = 1, x = 2`, the last right-hand side is only part of the answer.
        is_list = re.search(r"=.*(?:,|\bor\b|\band\b).*=", answer, re.DOTALL)
        candidates = dict.fromkeys([answer] if is_list else [answer, right_side])
        return any(
            is_equivalent(parse_value(candidate), parse_value(gold), problem.question, decimals=4)
            for candidate in candidates
        )


def _matches_at_points(points: list[dict[str, int]], gold_latex: str, answer_latex: str) -> bool:
    """Return whether the formulas `gold_latex` and `answer_latex` agree to 8 decimals at all `points`."""
    from tts_async.graders import symbolic

    gold, answer = symbolic.parse_formula(gold_latex), symbolic.parse_formula(answer_latex)
    for point in points:
        value = symbolic.evaluate_formula(answer, point)
        if value is None or abs(value - symbolic.evaluate_formula(gold, point)) >= 1e-8:
            return False
    return True
