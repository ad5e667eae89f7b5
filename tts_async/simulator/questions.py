"""The kinds of question whose true answer the simulator can compute."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple


class Question(NamedTuple):
    text: str
    true_answer: int | None


UNKNOWN_QUESTION = Question("", None)

# Maps a question pattern, in which `#` is a positive integer, to the function that solves it.
_TEMPLATES: dict[str, Callable[..., int]] = {
    r"remainder when #\^# is divided by #": pow,
    r"integers from 1 to # are divisible by # or by #": lambda n, a, b: n // a + n // b - n // math.lcm(a, b),
    r"greatest common divisor of # and #": math.gcd,
    r"What is # ?\+ ?#\?": lambda a, b: a + b,
    r"What is # ?[*×] ?#\?": lambda a, b: a * b,
}
_SOLVERS = [
    (re.compile(template.replace("#", r"([1-9][0-9]{0,17})")), solve)
    for template, solve in _TEMPLATES.items()
]


def parse_question(prompt: str) -> Question:
    """Return the known question in `prompt` with its true answer, or `UNKNOWN_QUESTION`."""
    for pattern, solve in _SOLVERS:
        if match := pattern.search(prompt):
            return Question(match[0], solve(*map(int, match.groups())))
    return UNKNOWN_QUESTION
