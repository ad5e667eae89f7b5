"""Parsers for the cells of an imported row. Each raises ValueError with a description of a valid value."""

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tts_async.datasets.cells import cell_to_text, parse_gold_answer
from tts_async.messages import normalize_finish_reason

# How R, pandas and databases write a missing value in a CSV file.
_MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "<na>"}
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "correct"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "wrong", "incorrect"), False),
}
_LIST_ITEM = re.compile(r"[^\s,;|()\[\]{}]+")


def parse_name(value: Any) -> str | None:
    return cell_to_text(value).strip() or None


def parse_text(value: Any) -> str:
    """Return the text of `value`: a string, a chat message, or a list of exactly one of those."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and "content" in value:
        value = value["content"]
    if isinstance(value, list | dict):
        raise ValueError("one response as text, with a row for each response")
    return cell_to_text(value)


def parse_gold(value: Any) -> str | None:
    """Return the gold answer, or None if it is missing. "None" and "n/a" can be real answers."""
    answer = parse_gold_answer(value)
    return None if answer in ("NA", "<NA>", "NaN", "nan", "NULL") else answer


def parse_finish_reason(value: Any) -> str | None:
    return None if _is_missing(value) else normalize_finish_reason(cell_to_text(value))


def parse_integer(value: Any) -> int:
    if type(value) is int and 0 <= value < 2**31:
        return value
    with suppress(ValueError):  # pandas writes 3.0, and R writes 1e+05.
        number = float(cell_to_text(value))
        if number.is_integer() and 0 <= number < 2**31:
            return int(number)
    raise ValueError("an integer from 0 to 2147483647")


def parse_token_count(value: Any) -> int | None:
    return None if _is_missing(value) else parse_integer(value)


def parse_score(value: Any) -> float | None:
    """Return the score in `value`, or None if it is missing or -inf, which loops give a failed program."""
    if _is_missing(value):
        return None
    with suppress(ValueError, TypeError, OverflowError):
        if (score := float(value)) < math.inf:
            return None if score == -math.inf else score
    raise ValueError("a finite number, or nothing")


def parse_cost(value: Any) -> float | None:
    if _is_missing(value):
        return None
    with suppress(ValueError, TypeError, OverflowError):
        if 0 <= (cost := float(value)) < math.inf:
            return cost
    raise ValueError("a non-negative number of USD, or nothing")


def parse_slot(value: Any) -> int:
    return 0 if _is_missing(value) else parse_integer(value)


def parse_slots(value: Any) -> list[int] | None:
    """Return the distinct slots in `value`, in order, or None if it is missing."""
    if _is_missing(value):
        return None
    try:
        return list(dict.fromkeys(map(parse_integer, _split_list(value))))
    except ValueError:
        raise ValueError("a list of slots, such as [0, 3, 7]") from None


def parse_boolean(value: Any) -> bool | None:
    if _is_missing(value):
        return None
    if (word := cell_to_text(value).strip().lower()) not in _BOOLEANS:
        raise ValueError("true or false, 1 or 0, or nothing")
    return _BOOLEANS[word]


def parse_id(value: Any) -> str | None:
    """Return the answer ID in `value`, or None if it is missing or -1."""
    text = "" if _is_missing(value) else cell_to_text(value).strip()
    return None if text in ("", "-1", "-1.0") else text


def parse_cluster(value: Any) -> str | None:
    """Return the cluster in `value`, or None if it is missing or -1. pandas writes 3 as 3.0."""
    label = "" if _is_missing(value) else cell_to_text(value).strip().removesuffix(".0")
    # scikit-learn labels noise as -1. Treated as a cluster, it would join unrelated answers in an attractor.
    return None if label in ("", "-1") else label


def parse_unit_vector(value: Any) -> NDArray[np.float32] | None:
    """Return `value` scaled to unit length, or None if it is missing or all zeros."""
    if _is_missing(value):
        return None
    try:
        vector = np.fromiter(map(float, _split_list(value)), np.float64)
    except TypeError, ValueError, OverflowError:
        raise ValueError("a complete list of numbers, such as [0.1, -0.3]") from None
    norm = np.linalg.norm(vector)
    if not np.isfinite(norm):
        raise ValueError("a list of finite numbers")
    return (vector / norm).astype(np.float32) if norm else None


def _split_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else _LIST_ITEM.findall(cell_to_text(value))


def _is_missing(value: Any) -> bool:
    return value is None or (
        not isinstance(value, list | int) and cell_to_text(value).strip().lower() in _MISSING_VALUES
    )
