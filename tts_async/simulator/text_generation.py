"""Generation of the text that mock models write, and recognition of that text in prompts."""

import itertools
import re
from functools import cache
from random import Random

from tts_async.simulator.approaches import APPROACHES, Approach

_APPROACHES_BY_NAME = {approach.name: approach for approach in APPROACHES}
_APPROACH_IN_SOLUTION = re.compile(r"I will use ([A-Za-z ]{1,40})\.")
_APPROACH_IN_COMMENT = re.compile(r"rests on ([A-Za-z ]{1,40})\.")

_OPENINGS = ("", "Right. ", "Let me see. ", "Here is a plan. ", "To begin, ", "After some thought, ", "Now ")
_CHECKS = ("A small case agrees.", "The size looks plausible.", "No case is left over.", "The steps reverse.")
_PHRASES = (
    "so|then|and|which gives|since|hence|we have|it follows that|substituting|on the left|on the right|"
    "for every term|by symmetry|expanding|collecting terms|in the first case|otherwise|as before|now|but|"
    "this is at most|dividing through|the remaining part is|comparing both sides|holds.\n\n|as claimed.\n"
)
_FORMULAS = ("$x_{{{}}} = {}$", "$\\frac{{{}}}{{{}}}$", "${} ≤ n^2 + {}$", "$({}k + {})$")
# All combinations of synonyms for a description. Each tuple has its words in reverse order.
_WORDINGS = [
    words[::-1]
    for words in itertools.product(
        ("argument", "solution", "derivation"),
        ("builds", "constructs", "introduces"),
        ("applies", "invokes", "cites"),
        ("calculation", "computation", "simplification"),
    )
]


def find_approaches(text: str) -> list[Approach]:
    """Return the approaches of the solutions quoted in `text`, or else of its descriptions and critiques."""
    names = _APPROACH_IN_SOLUTION.findall(text) or _APPROACH_IN_COMMENT.findall(text)
    return [_APPROACHES_BY_NAME[name] for name in names if name in _APPROACHES_BY_NAME]


def generate_solution(approach: Approach, ending: str, length: int, rng: Random) -> str:
    """Return a solution that uses `approach` and ends with `ending`, padded to `length` characters."""
    opening = (
        f"{rng.choice(_OPENINGS)}I will use {approach.name}.\n\n"
        f"First set up the {approach.construction}. The {approach.theorem} then leaves "
        f"{rng.randrange(2, 100)} terms to evaluate. {rng.choice(_CHECKS)} "
    )
    return _pad_text(opening, f"\n\n{ending}", length, rng)


def generate_description(approach: Approach, wordings: int, length: int, rng: Random) -> str:
    """Return a description of `approach` in one of `wordings` variants, padded to `length` characters."""
    calculation, applies, builds, argument = _WORDINGS[rng.randrange(wordings)]
    text = (
        f"The {argument} rests on {approach.name}. It {builds} the {approach.construction}. "
        f"It then {applies} the {approach.theorem}. A short {calculation} gives the result. "
    )
    return _pad_text(text, "", length, rng).rstrip()


def generate_critique(approach: Approach, length: int, rng: Random) -> str:
    """Return a critique of a solution that uses `approach`, padded to `length` characters."""
    objection = rng.choice(
        ("are never checked", "are only asserted", "hold in the cases tried, but not clearly in all")
    )
    text = (
        f"The attempt rests on {approach.name}. The conditions of the {approach.theorem} {objection}, "
        f"and the {approach.construction} needs a precise definition. "
    )
    return _pad_text(text, "", length, rng).rstrip()


def generate_filler(length: int, rng: Random) -> str:
    """Return `length` characters of filler text.

    It compresses about as poorly as real reasoning, so that storage benchmarks are realistic.
    """
    if length <= 0:
        return ""
    corpus = _build_corpus()
    start = rng.randrange(len(corpus))
    text = corpus[start : start + length]
    return text + generate_filler(length - len(text), rng)


def _pad_text(prefix: str, suffix: str, length: int, rng: Random) -> str:
    """Return `prefix` and `suffix` with enough filler between them to reach `length` characters."""
    return prefix + generate_filler(length - len(prefix) - len(suffix), rng) + suffix


@cache
def _build_corpus() -> str:
    """Return the fixed sequence of random phrases and formulas from which filler text is cut."""
    rng = Random(0)
    formulas = [rng.choice(_FORMULAS).format(rng.randrange(100), rng.randrange(1000)) for _ in range(25)]
    return " ".join(rng.choices([*_PHRASES.split("|"), *formulas], k=250_000))
