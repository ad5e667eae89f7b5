"""Conversion of conditions on one variable to intervals."""

import re

from tts_async.graders.layout import normalize_layout
from tts_async.graders.notation import TEXT_COMMAND

_RELATION = re.compile(r"([<>]|\\[lg]e(?![a-zA-Z]))")
_REVERSED_RELATIONS = {">": "<", "\\ge": "\\le"}
_SET_BUILDER = re.compile(r"\\\{[a-z](?:\\in\\mathbb\{R\})?(?:[|:]|\\mid)(.+)\\\}")
_VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-df-zA-Z](?![a-zA-Z])|\\(?:theta|lambda|alpha)")  # `e` is a number.
_INVALID_BOUND = re.compile(rf"{_VARIABLE.pattern}|[,=]|\\text|\band\b|^ | $")
_REAL_NUMBERS = re.compile(r"\\mathbb ?\{R\}|(?i:all real(?: number)?s)")
_EXCLUSION = re.compile(r"([a-z]) ?\\ne(?![a-zA-Z])(.+)|\\mathbb\{R\} ?(?:\\setminus|-) ?\\\{(.+)\\\}")


def to_interval_notation(answer: str) -> tuple[str, str] | None:
    """Return the variable and intervals of an `answer` such as `x < 1 or x > 3` or `x \\ne 2`, or None."""
    if _REAL_NUMBERS.fullmatch(answer) or _REAL_NUMBERS.fullmatch(TEXT_COMMAND.sub(r"\1", answer)):
        return "", "(-\\infty, \\infty)"
    if answer.startswith("\\{") and (set_builder := _SET_BUILDER.fullmatch(normalize_layout(answer))):
        answer = set_builder[1].strip()
    if exclusion := _EXCLUSION.fullmatch(answer):
        point = (exclusion[2] or exclusion[3]).strip()
        intervals = f"(-\\infty, {point}) \\cup ({point}, \\infty)"
        return None if _INVALID_BOUND.search(point) else (exclusion[1] or "", intervals)
    if not _RELATION.search(answer):
        return None
    parsed = [_parse_inequality(part) for part in re.split(r",? ?\bor\b", answer)]
    valid = list(filter(None, parsed))
    if len(valid) < len(parsed) or len({variable for variable, _ in valid}) > 1:
        return None
    return valid[0][0], " \\cup ".join(interval for _, interval in valid)


def to_ascending_order(answer: str) -> str:
    """Return an inequality `answer` such as `b > a` as `a < b`. Any other answer is returned unchanged."""
    pieces = [piece.strip() for piece in _RELATION.split(answer)]
    if len(pieces) == 1 or not all(pieces) or not set(pieces[1::2]) <= _REVERSED_RELATIONS.keys():
        return answer
    if re.search(r"[,;=]|(?<![\\a-zA-Z])[a-zA-Z]{3}|\bor\b", answer):  # Words or several conditions.
        return answer
    return " ".join(_REVERSED_RELATIONS.get(piece, piece) for piece in reversed(pieces))


def _parse_inequality(inequality: str) -> tuple[str, str] | None:
    """Return the variable and the interval of a one-sided or two-sided `inequality`, or None."""
    # Operands alternate with relations. Rewrite them as [low, relation, variable, relation, high], by
    # reversing a descending inequality and adding an infinite bound to a one-sided one.
    pieces = [piece.strip() for piece in _RELATION.split(inequality)]
    descending_flags = {sign in (">", "\\ge") for sign in pieces[1::2]}
    if True in descending_flags:
        pieces.reverse()
    if len(pieces) == 3:
        pieces = ["-\\infty", "<", *pieces] if _VARIABLE.search(pieces[0]) else [*pieces, "<", "\\infty"]
    if len(pieces) != 5 or len(descending_flags) > 1:
        return None
    low, low_relation, variable, high_relation, high = pieces
    if not _VARIABLE.fullmatch(variable) or _INVALID_BOUND.search(f"{low} {high}"):
        return None
    opening = "(" if low_relation in ("<", ">") else "["
    closing = ")" if high_relation in ("<", ">") else "]"
    return variable, f"{opening}{low}, {high}{closing}"
