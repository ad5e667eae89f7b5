"""Comparison of a classified answer with a classified gold answer."""

import re
from collections.abc import Callable, Iterable
from fractions import Fraction

from tts_async.graders.questions import ASKS_FOR_RATIO, VARIABLE, find_requests
from tts_async.graders.units import is_unit_allowed
from tts_async.graders.values import PERCENT, Kind, Value, compute_equation_form

_MIN_ROUNDED_PLACES = 6  # A decimal with fewer places is exact.
_SUBSCRIPTED_VARIABLE = re.compile(r"(?P<letter>[a-z]|\\[a-z]+)(?:_\{?(?P<subscript>\d+)\}?)?")


def is_equivalent(answer: Value, gold: Value, question: str = "", decimals: int | None = None) -> bool:
    """Return whether `answer` equals `gold`.

    Values of different kinds differ, except that one side may omit a unit, the left-hand side of an equation,
    or the brackets of a tuple. If `decimals` is set, decimals are rounded to that many places.
    """

    def matches(first: Value, second: Value) -> bool:
        return is_equivalent(first, second, question, decimals)

    if Kind.EQUATION in (answer.kind, gold.kind):
        if answer.source and gold.source:
            return _is_same_equation(answer, gold)
        if answer.kind is Kind.EQUATION:
            return _names_requested_value(answer, question) and matches(answer.items[0], gold)
        return _names_requested_value(gold, question) and matches(answer, gold.items[0])
    if _are_different_variables(answer.name, gold.name):
        return False
    match answer.kind, gold.kind:
        case Kind.NUMBER, Kind.NUMBER:
            return answer.form == gold.form or _is_rounding(answer, gold, decimals)
        case (Kind.RATIO | Kind.NUMBER, Kind.RATIO | Kind.NUMBER) if ASKS_FOR_RATIO.search(question):
            return _compute_quotients(answer) == _compute_quotients(gold)
        case Kind.QUANTITY, Kind.QUANTITY:
            return answer.unit == gold.unit and matches(answer.items[0], gold.items[0])
        case Kind.QUANTITY, _:
            if not is_unit_allowed(answer.unit, question):
                return False
            may_be_probability = gold.number and abs(gold.number) < 1 and not re.search("%|percent", question)
            if answer.unit == PERCENT and may_be_probability:
                return answer.form == gold.form  # 0.5% is not the probability 0.5.
            return answer.form == gold.form or matches(answer.items[0], gold)
        case _, Kind.QUANTITY:
            return answer.form == gold.form or matches(answer, gold.items[0])
        case (Kind.SET, Kind.SET) | (Kind.UNION, Kind.UNION):
            return _match_in_any_order(answer.items, gold.items, matches)
        case (Kind.TUPLE | Kind.SET, Kind.TUPLE | Kind.SET):
            return (
                _has_compatible_brackets(answer, gold)
                and len(answer.items) == len(gold.items)
                and all(map(matches, answer.items, gold.items, strict=True))
            )
    return answer.kind is gold.kind and answer.form == gold.form


def _match_in_any_order(
    items: Iterable[Value], gold_items: Iterable[Value], matches: Callable[[Value, Value], bool]
) -> bool:
    """Return whether `items` and `gold_items` can be paired one to one so that each pair `matches`."""
    unmatched = list(gold_items)
    for item in items:
        if (partner := next((other for other in unmatched if matches(item, other)), None)) is None:
            return False
        unmatched.remove(partner)
    return not unmatched


def _is_same_equation(answer: Value, gold: Value) -> bool:
    """Return whether `answer` is a rearrangement of `gold`. Both have an equation as their `source`.

    `2x = 6` is not the solution `x = 3`, but `2x - y = 1` is the line `y = 2x - 1`.
    """
    is_curve = answer.kind is gold.kind or len(set(VARIABLE.findall(gold.source))) > 1
    return is_curve and compute_equation_form(answer.source) == compute_equation_form(gold.source)


def _compute_quotients(value: Value) -> list[Fraction]:
    """Return the terms of the ratio `value` divided by its last term. A number n is the ratio n:1."""
    if value.number is not None:
        return [value.number, Fraction(1)]
    terms = [item.number for item in value.items if item.number is not None]
    return [term / terms[-1] for term in terms]


def _are_different_variables(first: str, second: str) -> bool:
    """Return whether the names `first` and `second` are different variables. `x` may stand for `x_1`."""
    left, right = (_SUBSCRIPTED_VARIABLE.fullmatch(name.lower()) for name in (first, second))
    if not (left and right):
        return False
    subscripts = {left["subscript"], right["subscript"]} - {None}
    return left["letter"] != right["letter"] or len(subscripts) > 1


def _has_compatible_brackets(answer: Value, gold: Value) -> bool:
    """Return whether the lists `answer` and `gold`, of which at least one is ordered, can be the same.

    An answer `(2, 7)` may be an interval, so it does not match the list `2, 7`.
    """
    if answer.brackets == gold.brackets:
        return True
    if {answer.brackets, gold.brackets} != {"", "()"}:
        return False
    # An inequality is an interval that has a name but no equation.
    is_inequality = any(value.name and not value.source for value in (answer, gold))
    is_unambiguous = not answer.brackets or gold.kind is Kind.TUPLE or len(gold.items) > 2
    return is_unambiguous and not is_inequality


def _is_rounding(first: Value, second: Value, decimals: int | None) -> bool:
    """Return whether one of two numbers is the other, rounded to its own decimal places."""
    assert first.number is not None and second.number is not None
    places = [value.decimal_places for value in (first, second) if value.decimal_places is not None]
    if decimals is None:
        # Beyond 12 places, the digits are often floating-point error.
        places = [min(count, 12) for count in places if count >= _MIN_ROUNDED_PLACES]
    if not places:
        return False
    difference = abs(first.number - second.number)
    # The relative limit distinguishes tiny values, which would all be rounded to zero.
    return (
        difference <= Fraction(1, 2 * 10 ** (decimals or min(places)))
        and difference <= abs(second.number) / 1000
    )


def _names_requested_value(equation: Value, question: str) -> bool:
    """Return whether `question` asks for the left side of `equation`, such as the `m + n` of `m + n = 6`."""
    if equation.items[0].kind not in (Kind.NUMBER, Kind.QUANTITY):
        return False
    left_side, requests = (re.sub(r"[\s{}]", "", text) for text in (equation.name, find_requests(question)))
    return bool(re.search(rf"(?<![-+*/=\d^]){re.escape(left_side)}(?![-+*/=\d^])", requests))
