# ruff: noqa: RUF001
"""Conversion of informal mathematical notation to uniform LaTeX."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from tts_async.graders.final_answer import find_last_box
from tts_async.graders.layout import strip_delimiters

# A longer answer is a runaway reply on which the parser would time out, so it is compared as text.
MAX_FORMULA_LENGTH = 2000
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_SPACING = re.compile(r"(?<!\\)\\[,;:! ]|\\q?quad(?![a-zA-Z])|~(?<!^~)")
_SIZING = re.compile(r"\\(?:(?:left|right)\.?|[Bb]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\[()[\]](?<!\\\\.)")
_BOLD_FORMULA = re.compile(r"\\(?:mathbf|boldsymbol|textbf)\{((?:[^{}]|\{[^{}]*\})*)\}")
# An integer whose thousands are separated by spaces or `{,}`, such as `12 000`.
_SPACED_THOUSANDS = re.compile(
    r"(?<![\d.^_])(?<!\d )(?<!frac)(?<!sqrt)[1-9]\d{0,2}(?:(?: |\{,\})\d{3})++(?! ?\d)"
)
_DOTS = r"(?:\\[lc]?dots|\.\.\.|…)"
# A list of integers with an ellipsis, such as `0, 2, ..., 30`. The groups are the terms on each side of it.
_PROGRESSION = re.compile(rf"(?<![^{{(\s=])((?:-?\d++ *, *){{2,}}+){_DOTS} *((?:, *-?\d++ *)++)(?![^\\}})])")
_MAX_PROGRESSION_TERMS = 100
# `\textbf{(B) } 12` and `\textbf{(058)}`, the answer formats of the AMC and the AIME.
_CONTEST_STYLE = re.compile(
    r"\\(?:text|math)(?:bf|rm)?\{ *\((?:[A-E]\)[ \\]*\}(?:\\?[ ,;~])*+(?=\S)"
    r"(?!\\text\{ *(?:or|and))|(\d+)\) *\}$)"
)
_NON_ASCII_DIGIT_OR_FULL_WIDTH = re.compile(r"(?![0-9])\d|[\uff01-\uff5e]")
_COMMANDS = dict(
    zip(
        [*"π∞×·÷±∪∈≠≤≥ℝ⟨⟩", "<=", ">=", "!="],
        "pi infty times cdot div pm cup in ne le ge mathbb{R} langle rangle le ge ne".split(),  # noqa: SIM905
        strict=True,
    )
)
# Patterns and their LaTeX replacements, applied in this order.
_LATEX_REPLACEMENTS: tuple[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]], ...] = (
    (re.compile(r"^(?:\\text\{(?:[A-Za-z ]+ is|(?:Final )?[Aa]nswer):? *\}|\\approx|≈)\s*(?=\S)"), ""),
    (re.compile(r"[⁻⁰¹²³⁴-⁹]+"), lambda power: f"^{{{_normalize_unicode(power[0])}}}"),
    (re.compile(r"(?<=[}c]\{)[1-9]\d{0,2}(?:,\d{3})+(?=\})"), lambda number: number[0].replace(",", "")),
    (re.compile(r"\\[dtc]frac"), r"\\frac"),
    (re.compile(r"\\frac *(\d|\{\d+\}) *(\d)"), lambda part: f"\\frac{{{part[1].strip('{}')}}}{{{part[2]}}}"),
    (
        re.compile(r"[¼-¾⅐-⅞]"),
        lambda part: re.sub(r"(\d+)\D(\d+)", r"\\frac{\1}{\2}", _normalize_unicode(part[0])),
    ),
    (re.compile(r"^(-?\d+) (\d+)/(\d+)"), r"\1\\frac{\2}{\3}"),
    (re.compile(r"\\varnothing|∅|\\\{ *\\\}"), r"\\emptyset"),
    (re.compile(r"(?<![a-zA-Z])\\mathrm\{([ei])\}"), r"\1"),
    (re.compile(r"\^ *(?:\\circ|\{\\circ\})|\\degree|º"), "°"),
    (re.compile("[π∞×·÷±∪∈≠≤≥ℝ⟨⟩]|[<>]=|(?<= )!="), lambda symbol: f"\\{_COMMANDS[symbol[0]]} "),
    (re.compile(r"\\(le|ge|ne)q(?:slant)?(?![a-zA-Z])"), r"\\\1"),
    (re.compile(r"\\([lg])t(?![a-zA-Z])"), lambda sign: "<" if sign[1] == "l" else ">"),
    (re.compile(r"\\langle(.*)\\rangle"), r"(\1)"),
    (re.compile(r"(?i:^([-+]?)infinity$)"), r"\1\\infty"),
    (re.compile(r"\\text\{ *(and|or|,) *\}|\\l(or)(?![a-zA-Z])"), r" \1\2 "),
    (re.compile(r"√(\d+|[a-z]|\([^()]*\))"), r"\\sqrt{\1}"),
    (re.compile(r"(?<![a-zA-Z])\\?sqrt ?\(((?:[^()]|\([^()]*\))*+)\)"), r"\\sqrt{\1}"),
    (re.compile(r"^(\d+)(?:\^?\{?\\text\{(?:st|nd|rd|th)\}\}?|st|nd|rd|th)$"), r"\1"),
    (re.compile(r"(?<=\d) x (?=10\^)"), r" \\times "),
    (re.compile(r"\*\*"), "^"),
    (re.compile(r"(?<![\\a-zA-Z])pi\b"), r"\\pi"),
    (re.compile(r"^(-?[\d.]+)e(?=[-+]?\d+$)"), r"\1E"),
    (re.compile(r"^(-?\d+)\{,\}(\d+)$"), r"\1.\2"),  # A decimal comma: thousands are already joined.
    (re.compile(r"\\\\\[-?[\d.]+(?:pt|em|ex|mm)\]"), r"\\\\ "),
    (re.compile(r"^(?:\\?\$[\d,.]+ *[-+=] *)+\\?\$[\d,.]+$"), lambda money: money[0].replace(",", "")),
    (re.compile(r"\\\$"), "$"),
    # A dollar sign is a maths delimiter, unless it is the only one and precedes a number.
    (re.compile(r"\$(?!\.?\d)|\$(?=.*\$)"), ""),
)


def strip_box(answer: str) -> str:
    return strip_delimiters(find_last_box(answer) or answer)


# Cached: a final answer is normalised for its verdict and its vote, and a gold answer for each verdict.
@lru_cache(maxsize=32)
def normalize_notation(answer: str) -> str:
    """Return `answer` as LaTeX on one line, without a box, delimiters or spacing commands."""
    answer = strip_box(answer)
    if len(answer) > MAX_FORMULA_LENGTH:
        return answer
    if not answer.isascii():
        answer = _NON_ASCII_DIGIT_OR_FULL_WIDTH.sub(_to_ascii_character, answer)
    if contest := _CONTEST_STYLE.match(answer):
        answer = contest[1] or answer[contest.end() :]
    if bold := _BOLD_FORMULA.fullmatch(answer):
        answer = bold[1]
    answer = _SPACING.sub(" ", _SIZING.sub("", answer).replace(",\\!", "{,}").replace("\\!", ""))
    answer = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), " ".join(answer.split()))
    answer = _PROGRESSION.sub(_expand_progression, answer)
    for pattern, latex in _LATEX_REPLACEMENTS:
        answer = pattern.sub(latex, answer)
    return " ".join(answer.split())


def _to_ascii_character(match: re.Match[str]) -> str:
    return str(int(match[0])) if match[0].isdecimal() else _normalize_unicode(match[0])


def _expand_progression(progression: re.Match[str]) -> str:
    """Return a `progression` such as `0, 2, 4, ..., 30` with all its terms.

    Return it unchanged unless it rises by a constant step and has at most `_MAX_PROGRESSION_TERMS` terms.
    """
    leading_terms, trailing_terms = (
        [int(term) for term in re.findall(r"-?\d+", side)] for side in progression.groups()
    )
    step = max(leading_terms[1] - leading_terms[0], 1)
    terms = list(range(leading_terms[0], trailing_terms[-1] + 1, step)[:_MAX_PROGRESSION_TERMS])
    is_consistent = (
        terms[: len(leading_terms)] == leading_terms and terms[-len(trailing_terms) :] == trailing_terms
    )
    return ", ".join(map(str, terms)) if is_consistent else progression[0]


def _normalize_unicode(symbols: str) -> str:
    """Return the plain equivalents of Unicode `symbols`, such as `2` for `²`."""
    return unicodedata.normalize("NFKC", symbols).replace("−", "-")
