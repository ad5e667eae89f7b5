# ruff: noqa: RUF001
"""Classification of a final answer as a kind of value, for both verdicts and votes.

`parse_value` tries one parser for each kind. A parser accepts only if it accounts for the whole answer, and
an answer that none accepts is text.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction
from functools import lru_cache
from typing import Any

from tts_async.graders.inequalities import to_ascending_order, to_interval_notation
from tts_async.graders.languages import MODIFIER, NEGATION
from tts_async.graders.layout import normalize_layout
from tts_async.graders.notation import MAX_FORMULA_LENGTH, TEXT_COMMAND, normalize_notation
from tts_async.graders.units import Unit, format_unit, split_quantity


class Kind(Enum):
    NUMBER = auto()
    QUANTITY = auto()  # Its only item is the magnitude.
    EXPRESSION = auto()
    EQUATION = auto()  # Its only item is the right-hand side.
    TUPLE = auto()  # Also an interval, a vector or a matrix.
    SET = auto()
    UNION = auto()
    RATIO = auto()
    TEXT = auto()


@dataclass(frozen=True, slots=True)
class Value:
    """A classified answer. Answers with the same `form` are one vote."""

    kind: Kind
    form: str
    items: tuple[Value, ...] = ()
    number: Fraction | None = None  # An irrational number has 60 digits.
    decimal_places: int | None = None  # Set only for a number that is written as a plain decimal.
    unit: Unit = ()
    brackets: str = ""  # Empty for a list that has none.
    name: str = ""  # The `x` of `x = 5` or `x < 5`, or the left-hand side of an equation.
    source: str = ""  # The whole equation, if the value is one or has a name.


PERCENT: Unit = (("percent", 1),)
_UNITS_OMITTED_IN_VOTES = ((("dollar", 1),), (("degree", 1),), ())
_MAX_DEPTH = 20
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?:(?P<decimal>\d+\.?\d*|\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*)"
    r"|(?:E|(?:\\times|\\cdot|\*) ?10\^(?=\{.*\}$|\d$)\{?)(?P<exponent>[-+]?\d{1,3})\}?"
    r"|(?<=[.\d])\\(?:overline|bar)\{(?P<period>\d+)\})?"
    r"|(?P<whole>\d*)\\frac\{(?P<numerator>-?\d+)\}\{(?P<denominator>[1-9]\d*)\})",
    re.ASCII,
)
_THOUSANDS = re.compile(r"[-$€£]{0,2}[1-9]\d{0,2}(?:,\d{3})+(?![\d,])[^,]*")
_NUMBER_IN_BASE = re.compile(r"(\d[\dA-Z]*(?:\.\d+)?)_\{?([2-9]|[12]\d|3[0-6])\}?")
CLOCK_TIME = re.compile(r"0?(\d{1,2}(?::[0-5]\d){1,2})")
_BIT_STRING = re.compile(r"0[01]{3,}")  # Its leading zeros matter, unlike those of the AIME's `073`.
_BRACKET = r"\\begin\{\w+\}|\\end\{\w+\}|\\[{}]|[()[\]{}]"
_OPENING_BRACKETS = ("(", "[", "{", "\\{", "\\begin")
_LIST_SEPARATOR = r"[,;](?: ?(?:and|or)\b)?|(?<![\\a-zA-Z])(?:and|or)\b|[、和或]"
_BRACKETED = re.compile(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})")
_MATRIX = re.compile(r"[(\[]?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?(.*?)(?:\\\\)? ?\\end\{\1\}[)\]]?")
_VARIABLE = r"(?:[A-Za-z]|\\[a-zA-Z]+)(?:_\w|_\{(?:[^{}]|\{[^{}]*\})*\})?"
# The left side of an equation that only names its value: `x`, `f(x)`, `(x, y)`, `AB`, `\angle A` or words.
_NAME = re.compile(
    rf"(?:\\(?:m(?:ax|in)|angle|det|vec|mathbf|overline|Delta) ?)?\{{?(?:{_VARIABLE}|[A-Z]{{2,3}})\}}?"
    r"(?:'{1,3}|\^\*|\^\{\*\})?(?:(?:\^\{-1\})?\([^()]*\))?|\\frac\{d[a-zA-Z]\}\{d[a-z]\}"
    rf"|\({_VARIABLE}(?:, ?{_VARIABLE})+\)|\\text\{{[^{{}}]*\}}|[A-Za-z ]{{4,}}"
)
_FUNCTION = re.compile(r"(?<![\\a-zA-Z])(?=(?:sqrt|(?:arc)?(?:sin|cos|tan)|log|ln|exp)\b)")
_COMMAND = re.compile(r"\\(?:operatorname\{\w+\}|[a-zA-Z]+)")
# Signs that an answer is not a formula, although the LaTeX parser would accept it or a part of it.
_NOT_FORMULA = re.compile(
    r"[^-+*/^_!|(){}[\].,a-zA-Zα-ω\d #]|[a-zA-Z]{4}|[a-zA-Z]{2} [a-zA-Z]|[a-zA-Z] [a-zA-Z]{2}"  # Words.
    r"|^[a-zA-Z ]*$|[a-zA-Z]\d|(?<![_^])\d \d|^\d+-\d+$|^\d+([-/.])\d+\1\d+"  # A code, range or date.
    r"|\.(?!\d)|^[^\w#]*$|\([a-zA-Z]{3}\)"
)
# A sentence with one number, such as `He has 14 marbles`.
SENTENCE = re.compile(
    r"((?:[A-Za-z][A-Za-z']*+,? )+[a-z]{2,} |[\u4e00-\u9fff]{0,20}[有是为為共了要] ?)"
    r"(\$?-?\d[^\d]*|\$?-?[\d,.]+\D*)"
)
# Words that make a number a bound or a condition instead of the answer.
_QUALIFIER = re.compile(
    r"\b(?:no|all|any|every|but|least|most|than|up to|from|between|negative|minus|twice|half|multiples?"
    r"|divisible|powers?|roots?|factors?|mod\w*|if|unless|and|or|sqrt|log|sin|cos|tan|times|plus)\b|[至最]",
    re.IGNORECASE,
)
_SYNONYMS = {"true": "yes", "false": "no"}  # Files such as StrategyQA's store yes and no as booleans.


@lru_cache(maxsize=256)
def parse_value(answer: str) -> Value:
    """Return the value of the final answer or gold answer `answer`. This may be slow, and has no timeout."""
    if answer.isascii() and answer.isdigit() and len(answer) < 100 and answer[0] != "0":
        return _make_number(Fraction(int(answer)))
    text = normalize_notation(answer)
    return _parse(text) if len(text) <= MAX_FORMULA_LENGTH and _has_valid_brackets(text) else _make_text(text)


def _parse(text: str) -> Value:
    text = text.strip()
    if _BIT_STRING.fullmatch(text):
        return _make_text(text)
    return next(filter(None, (parser(text) for parser in _PARSERS)), None) or _make_text(text)


def _has_valid_brackets(text: str) -> bool:
    """Return whether the brackets of `text` are balanced and not nested too deeply. `[0, 1)` is balanced."""
    depth = 0
    for bracket in re.findall(_BRACKET, text):
        depth += 1 if bracket.startswith(_OPENING_BRACKETS) else -1
        if not 0 <= depth <= _MAX_DEPTH:
            return False
    return depth == 0


def _split_outside_brackets(text: str, separator: str) -> list[str]:
    parts, start, depth = [], 0, 0
    for match in re.finditer(f"({_BRACKET})|{separator}", text):
        if match[1]:
            depth += 1 if match[1].startswith(_OPENING_BRACKETS) else -1
        elif not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _make_number(number: Fraction, decimal_places: int | None = None) -> Value:
    return Value(Kind.NUMBER, str(number), number=number, decimal_places=decimal_places)


def _make_text(text: str) -> Value:
    """Return `text` without layout. Case is ignored, except in codes such as `Aa`, `CO` and `NaCl`."""
    form = normalize_layout(TEXT_COMMAND.sub(r"\1", text).strip().strip('"“”') or text)
    words = re.findall(r"[^\W\d_]+", form)
    has_words = any(len(word) > 2 for word in words) or len(form) == 1 or form.lower() == "no"
    if has_words and all(word.islower() or word.isupper() or word == word.capitalize() for word in words):
        form = form.casefold()
    form = _SYNONYMS.get(form, form)
    # Without the quotes, `] 1` or `(a, b)` could equal the form of another kind of value.
    return Value(Kind.TEXT, form if re.fullmatch(r"[^\W\d][\w ']*", form) else f'"{form}"')


def make_tuple(items: Iterable[Value], brackets: str = "()") -> Value:
    items = tuple(items)
    opening, closing = tuple(brackets or "()")
    return Value(
        Kind.TUPLE, opening + ", ".join(item.form for item in items) + closing, items, brackets=brackets
    )


def _make_set(items: list[Value], brackets: str) -> Value:
    if len(items) == 1 and items[0].kind is not Kind.SET and "emptyset" not in items[0].form:
        return items[0]
    form = f"{{{', '.join(sorted(item.form for item in items))}}}"
    return Value(Kind.SET, form, tuple(items), brackets=brackets)


def _parse_number(text: str) -> Value | None:
    match = _NUMBER.fullmatch(normalize_layout(text))
    if match is None or text.endswith(".") or (match["period"] and "." not in text):
        return None
    sign = -1 if match["sign"] == "-" else 1
    if match["numerator"]:
        fraction = Fraction(int(match["numerator"]), int(match["denominator"]))
        if match["whole"] and not 0 < fraction < 1:
            return None
        return _make_number(sign * (int(match["whole"] or 0) + fraction))
    number = Fraction(f"{match['decimal']}e{match['exponent'] or 0}") / int(match["divisor"] or 1)
    place_count = len(match["decimal"].partition(".")[2])
    if period := match["period"]:
        number += Fraction(int(period), (10 ** len(period) - 1) * 10**place_count)
    is_plain_decimal = place_count and match.lastgroup == "decimal"
    return _make_number(sign * number, place_count if is_plain_decimal else None)


def _parse_number_in_base(text: str) -> Value | None:
    if (match := _NUMBER_IN_BASE.fullmatch(text)) is None:
        return None
    digits = _parse_number(match[1]) or _make_text(match[1])
    return Value(Kind.QUANTITY, f"{digits.form}_{match[2]}", (digits,), unit=((f"base {match[2]}", 1),))


def _parse_restated_number(text: str) -> Value | None:
    """Parse a number that is followed by its own value in parentheses, such as `58 (29 + 29)`."""
    match = re.fullmatch(r"([-\d.,/]+) \(([^()]+)\)", text)
    number = match and _parse_number(match[1])
    return number if match and number and _parse(match[2]).form == number.form else None


def _parse_inequality(text: str) -> Value | None:
    if converted := to_interval_notation(text):
        return replace(_parse(converted[1]), name=converted[0])
    ascending = to_ascending_order(text)
    return None if ascending == text else _make_text(ascending)


def _parse_list(text: str) -> Value | None:
    """Parse a list without brackets. It is unordered, unless its items have different names or are words."""
    left_side, _, right_side = text.rpartition("=")
    if _THOUSANDS.fullmatch(right_side.strip()) and "," not in left_side:  # A number such as `x = 1,234`.
        return None
    if re.fullmatch(r"-?\d++(?: -?\d++)++", text):
        return make_tuple(map(_parse, text.split()))
    parts = _split_outside_brackets(text, _LIST_SEPARATOR)
    if not all(parts) or (len(parts) == 1 and text.count("\\pm") != 1):
        return None
    items = _parse_items(parts)
    if any(item.kind is Kind.TEXT and (len(item.form) > 1 or len(items) > 1) for item in items):
        return _make_text(text)
    names = [item.name for item in items]
    if all(names) and len({name.partition("_")[0] for name in names}) == len(names):
        return make_tuple(sorted(items, key=lambda item: item.name), "")
    if len(set(parts)) == len(parts) and len({item.form for item in items}) == 1:
        return items[0]  # One value in several notations.
    if all(names) and len(set(names)) == len(names):
        # `x_1` and `x_2` may be roots in any order or two unknowns, so the vote keeps their order.
        items.sort(key=lambda item: re.sub("[{}]", "", item.name).rjust(20))
        return Value(Kind.SET, f"{{{', '.join(item.form for item in items)}}}", tuple(items))
    return _make_set(items, "")


def _parse_items(parts: list[str]) -> list[Value]:
    """Return the values of the items `parts`. An item with one `\\pm` has two."""
    items = []
    for part in parts:
        if part.count("\\pm") == 1:
            items += [_parse_item(part.replace("\\pm", sign)) for sign in "+-"]
        else:
            items.append(_parse_item(part))
    return items


def _parse_item(text: str) -> Value:
    """Parse an item of a list. Unlike a whole answer, an item `\\{5\\}` differs from `5`."""
    value = _parse(text)
    if text.startswith("\\{") and value.kind is not Kind.SET and not value.name:
        return Value(Kind.SET, f"{{{value.form}}}", (value,), brackets="{}")
    return value


def _parse_equation(text: str) -> Value | None:
    """Parse `x = 5`, `x \\in [0, 1]` or `2 + 3 = 5` as its right side, and any other as an equation."""
    sides = _split_outside_brackets(text, r"=|\\in(?![a-zA-Z])|\\approx")
    if len(sides) == 1 or not all(sides):
        return None
    if "\\approx" in text and len(sides) > 2:  # The exact value precedes its approximation.
        sides.pop()
    left, right = sides[0], _parse(sides[-1])
    source = f"{left}={sides[-1]}"
    if _NAME.fullmatch(left):
        return replace(right, name=left, source=source)
    if not re.search("[a-zA-Z]", _COMMAND.sub("", left)):  # A calculation or an approximation.
        return _parse(left) if "\\approx" in text and "=" not in text else right
    return Value(Kind.EQUATION, compute_equation_form(source), (right,), name=left, source=source)


def compute_equation_form(equation: str) -> str:
    """Return a text that is equal for rearrangements of `equation`."""
    from tts_async.graders import symbolic

    left, right = map(_parse_formula, equation.rsplit("=", 1))
    if left is None or right is None:
        return _make_text(equation).form
    return symbolic.compute_equation_form(left, right)


def _parse_union(text: str) -> Value | None:
    parts = _split_outside_brackets(text, r"\\cup(?![a-zA-Z])|(?<=[)\]]) ?U ?(?=[(\[])")
    if len(parts) == 1:
        return None
    sets = list(map(_parse_item, parts))
    elements = {element.form: element for value in sets for element in value.items}
    are_sets = all(value.kind is Kind.SET for value in sets)
    if are_sets and all(element.kind is Kind.NUMBER for element in elements.values()):
        return _make_set(list(elements.values()), "{}")
    items = tuple(map(_parse, parts))
    return Value(Kind.UNION, " U ".join(sorted(item.form for item in items)), items)


def _parse_matrix(text: str) -> Value | None:
    """Parse a matrix as a tuple of rows, and a single row or column as a tuple of its cells."""
    if (match := _MATRIX.fullmatch(text)) is None or "\\begin" in match[2]:
        return None
    rows = [[_parse(cell) for cell in row.split("&")] for row in match[2].split("\\\\")]
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return make_tuple(cell for row in rows for cell in row)
    return make_tuple(map(make_tuple, rows))


def _parse_bracketed(text: str) -> Value | None:
    """Parse a set, or a tuple or interval. Only an interval distinguishes round from square brackets."""
    match = _BRACKETED.fullmatch(text)
    if match is None or not _has_valid_brackets(match[2]):
        return None
    brackets = match[1][-1] + match[3][-1]
    parts = _split_outside_brackets(match[2], ";" if ";" in match[2] else "[,;]")
    if brackets == "{}":
        return _make_set(_parse_items(parts), brackets)
    if len(parts) == 2 and "{" not in brackets and "}" not in brackets:  # It may be an interval.
        return make_tuple(map(_parse, parts), brackets)
    return make_tuple(map(_parse, parts)) if len(parts) > 2 and brackets in ("()", "[]") else None


def _parse_ratio(text: str) -> Value | None:
    """Parse a ratio or score, without reducing it. `4:30` is a time."""
    if time := CLOCK_TIME.fullmatch(text):
        return _make_text(time[1])
    if len(terms := _split_outside_brackets(text, ":")) == 1:
        return None
    items = tuple(map(_parse, terms))
    if any(item.number is None for item in items) or not items[-1].number:
        return None
    return Value(Kind.RATIO, ":".join(item.form for item in items), items)


def _parse_quantity(text: str) -> Value | None:
    if (quantity := split_quantity(text)) is None:
        return None
    magnitude, unit = _parse(quantity.magnitude), quantity.unit
    if magnitude.kind is Kind.TEXT and not CLOCK_TIME.fullmatch(quantity.magnitude):
        return None
    if quantity.scale != 1:
        if magnitude.number is None:
            return None
        magnitude = _make_number(magnitude.number * quantity.scale)
    if not unit:
        return magnitude
    form = magnitude.form if unit in _UNITS_OMITTED_IN_VOTES else f"{magnitude.form} {format_unit(unit)}"
    if unit == PERCENT and magnitude.number is not None:
        form = str(magnitude.number / 100)
    return Value(Kind.QUANTITY, form, (magnitude,), unit=unit)


def _parse_formula(text: str) -> Any:
    """Return the SymPy expression of `text`, or None if it is not a formula."""
    latex = _FUNCTION.sub(r"\\", text).replace("°", "^\\circ")
    if _NOT_FORMULA.search(_COMMAND.sub("#", latex)) and not re.fullmatch("[a-zA-Z]{1,2}", latex):
        return None
    if re.search(r"\\(?:text|mbox|math|[lc]?dots|circ|pm|mp|[lgn]e\b)", latex):
        return None
    from tts_async.graders import symbolic

    return symbolic.parse_formula(latex)


def _parse_expression(text: str) -> Value | None:
    # A bare word is not a product of variables, which would make `on` equal to `no`.
    if text.isalpha() or (formula := _parse_formula(text)) is None:
        return None
    from tts_async.graders import symbolic

    form, number = symbolic.compute_normal_form(formula)
    return Value(Kind.EXPRESSION if number is None else Kind.NUMBER, form, number=number)


def _parse_sentence(text: str) -> Value | None:
    """Parse a sentence such as `He has 14 marbles` as its number."""
    sentence = SENTENCE.fullmatch(unwrapped := TEXT_COMMAND.sub(r"\1", text))
    if sentence is None:
        # The whole answer may be in a text command.
        return _parse(unwrapped) if TEXT_COMMAND.fullmatch(text) and re.search(r"\d", text) else None
    if any(pattern.search(sentence[1]) for pattern in (_QUALIFIER, MODIFIER, NEGATION)):
        return None
    value = _parse(sentence[2])
    return value if value.kind in (Kind.NUMBER, Kind.QUANTITY) else None


# The outermost structures come first, so that `x = 1, y = 2` is a list of equations.
_PARSERS: tuple[Callable[[str], Value | None], ...] = (
    *(_parse_number, _parse_number_in_base, _parse_restated_number, _parse_sentence, _parse_inequality),
    *(_parse_list, _parse_equation, _parse_union, _parse_matrix, _parse_bracketed, _parse_ratio),
    *(_parse_quantity, _parse_expression),
)
