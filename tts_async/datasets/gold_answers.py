"""Parse gold answers from lists and worked solutions, and detect those that a spreadsheet has corrupted."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from tts_async.datasets.cells import (
    cell_to_text,
    find_closing_brace,
    get_nested_value,
    parse_gold_answer,
    parse_literal,
)
from tts_async.datasets.columns import format_quoted_list, normalize_name
from tts_async.errors import InputError

_BOX_START = re.compile(r"\\(?:boxed|fbox)\s*\{")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")  # Three letters that are not part of a LaTeX command.
# A digit, a backslash, an equals sign, or a text that is a single letter.
_MATH = re.compile(r"[\d\\=]|^\W*[a-zA-Z]\W*$")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_MONTH = "(?:Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
# An error code in any language, a date converted from `1/2` or `3/40`, or an integer rounded to six digits.
_SPREADSHEET_ARTIFACT = re.compile(
    r"#(?:[¡¿]?[^\W\d_]{3,}(?:/0)?[!?]|N/?[ADV]|#{3,})|Err:\d{3}"
    rf"|\d\d?(?:-|\. ){_MONTH}|{_MONTH}-\d\d|\d[.,]\d{{5}}E\+[1-9]\d"
)
# `3,5`, `12.000` and `1.234,5`, with an optional unit. `1,234` and `3.142` are common in English, so they do
# not match.
_DECIMAL_COMMA_NUMBER = re.compile(
    r"-?(?:\d+,(?:\d\d?|\d{4,})|0,\d+|[1-9]\d{0,2}(?:\.\d\d0|(?:\.\d{3}){2,}|(?:\.\d{3})+,\d+))"
    r"(?:\s?[%€°]|\s[^\W\d]+)?"
)
# A decimal point, or a comma between list items. LaTeX is not evidence, because every locale uses it.
_DECIMAL_POINT_EVIDENCE = re.compile(r"\d\.\d|,.*,|,[ -]|[(\[{].*,")


def parse_accepted_answers(value: Any, location: str) -> list[str]:
    """Return every correct answer in the cell `value`. A list of numbers is one answer, such as an interval.

    Raise InputError, naming `location`, for a list that could be either alternatives or parts of one answer.
    """
    if type(value) is str and value.isalnum():  # Fast path for the common case.
        return [value]
    items = parse_literal(value)
    if (answers := _parse_answer_object(items)) is not None:
        return answers
    if not (isinstance(items, list) and items and all(isinstance(item, str) for item in items)):
        return [gold] if (gold := parse_gold_answer(value)) else []
    answers = list(dict.fromkeys(filter(None, map(parse_gold_answer, items))))
    # Words next to a number are taken as its spelling. Two different numbers or names are ambiguous.
    math_values = [answer.strip("$ ") for answer in answers if _MATH.search(answer)]
    values = math_values or list(map(normalize_name, answers))
    if len({Decimal(text) if _NUMBER.fullmatch(text) else text for text in values}) > 1:
        raise InputError(
            f"{location}: the answer lists {format_quoted_list(answers, 4)}. If any one of them is correct, "
            'set answer_is = "any_of". If they are the parts of one answer, set answer_is = "all_of".'
        )
    return answers


def _parse_answer_object(value: Any) -> list[str] | None:
    """Return the alternative answers in a TriviaQA or SQuAD answer object, or None for any other `value`."""
    match parse_literal(value):
        case {"value": first, "aliases": list(aliases)}:
            texts = [first, *aliases]
        case {"text": list(spans)}:
            texts = spans
        case [{"text": _}, *_] as spans:
            texts = [get_nested_value(span, "text") for span in spans]
        case _:
            return None
    return list(dict.fromkeys(filter(None, map(parse_gold_answer, texts))))


def split_items(value: Any) -> list[str]:
    """Return the non-empty items of the list in the cell `value`, including numbers and duplicates.

    A value that is not a list is one item.
    """
    items = _parse_answer_object(value) or parse_literal(value)
    return list(filter(None, map(parse_gold_answer, items if isinstance(items, list) else [value])))


def split_string_items(value: Any) -> list[str]:
    """Return the items of `value` if it is a list of strings. Anything else, even `[0, 1]`, is one item."""
    items = parse_literal(value)
    is_string_list = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return split_items(value) if is_string_list else [cell_to_text(value).strip()]


def extract_from_solution(value: Any) -> str | None:
    """Return the last boxed answer in the worked solution `value`, or None if there is no answer.

    A short solution that contains no words is itself the answer.
    """
    solution = parse_gold_answer(value) or ""
    if boxes := list(_BOX_START.finditer(solution)):
        start = boxes[-1].end()
        end = find_closing_brace(solution, start, len(solution))
        return (solution[start:end].strip() or None) if end else None
    return solution if 0 < len(solution) < 100 and not _WORD.search(solution) else None


def reject_spreadsheet_artifacts(golds: Sequence[str], get_location: Callable[[str], str]) -> None:
    """Raise InputError if one of `golds` looks like a cell that a spreadsheet converted, such as `02-Jan`."""
    if gold := next(filter(_SPREADSHEET_ARTIFACT.fullmatch, golds), None):
        raise InputError(
            f"{get_location(gold)}: the answer {gold!r} looks like a spreadsheet error or an automatically "
            "converted value. Format the column as text and retype the answer. If the value is intended, "
            'set answer_is = "as_typed".'
        )


def check_number_locale(golds: Sequence[str], get_location: Callable[[str], str]) -> list[str]:
    """Raise InputError if `golds` may use decimal commas, as in `3,5`.

    If at least as many other answers use a decimal point or are clearly lists, return a note instead.
    """
    ambiguous = list(filter(_DECIMAL_COMMA_NUMBER.fullmatch, golds))
    if not ambiguous:
        return []
    unambiguous_count = sum(
        1
        for gold in golds
        if _DECIMAL_POINT_EVIDENCE.search(gold) and not _DECIMAL_COMMA_NUMBER.fullmatch(gold)
    )
    if len(ambiguous) > unambiguous_count:
        gold = ambiguous[0]
        raise InputError(
            f"{get_location(gold)}: the answer {gold!r} may have a decimal comma, or a point as thousands "
            f"separator. It would be graded as {'a list' if ',' in gold else 'a decimal'}. Write numbers as "
            '3.5 and 12000, or set answer_is = "as_typed" if that interpretation is correct.'
        )
    return [
        f"In {format_quoted_list(dict.fromkeys(ambiguous), 3)}, a comma is read as a list separator and a "
        "point as a decimal point, as in the file's other answers."
    ]
