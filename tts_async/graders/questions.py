"""What a question asks for, which decides how an ambiguous answer such as `007`, `3:2` or `xy` is read."""

import re
from functools import lru_cache
from math import gcd

from tts_async.graders.languages import join_patterns
from tts_async.graders.notation import TEXT_COMMAND, normalize_notation
from tts_async.graders.units import contains_word
from tts_async.graders.values import CLOCK_TIME, SENTENCE

VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z](?![a-zA-Z])")
ASKS_FOR_RATIO = re.compile(join_patterns("ratios"), re.IGNORECASE)
_ASKS_FOR_ORDER = re.compile(join_patterns("orderings"), re.IGNORECASE)
_MENTIONS_CODE = re.compile(join_patterns("codes"), re.IGNORECASE)
_ASKS_FOR_AMOUNT = re.compile(join_patterns("amounts"), re.IGNORECASE)
_PREDICATE = re.compile(join_patterns("predicates"))
_ASKS_FOR_FORMULA = re.compile(r"\b(?:in terms of|product|simplify|expand|area|volume)\b", re.IGNORECASE)
# A clause such as `find x + y`, up to the end of its sentence or the start of a condition.
_REQUEST = re.compile(
    r"(?:\b(?:what|find|compute|calculate|determine|evaluate|how)\b|求)"
    r"(?:(?!\b(?:if|given|when|where|such that)\b|\.\s)[^?。])*+",
    re.IGNORECASE,
)
_BARE_LIST = re.compile(r"(?!-?\d{1,3}(?:,\d{3})+(?:\.\d+)?$)[^,()[\]=<>]+(?:,[^,()[\]=<>]+)+")
_ZERO_PADDED = re.compile(r"(?:[A-Za-z ]+(?: is |= ?))?(0\d+)")
_INTEGER_RATIO = re.compile(r"[1-9]\d{0,99}(?: ?: ?[1-9]\d{0,99})+")


@lru_cache(maxsize=32)
def find_requests(question: str) -> str:
    """Return the clauses of `question` that ask for something, or all of it if none is recognised."""
    return "; ".join(_REQUEST.findall(question)) or question


def disambiguate_answer(answer: str, question: str) -> str:
    """Return `answer` in a notation that has the meaning that `question` implies, even without `question`."""
    for rewrite in (
        _bracket_ordered_list,
        _quote_code,
        _quote_unknown_sentence,
        _reduce_ratio,
        _expand_product,
    ):
        if rewritten := rewrite(answer, question):
            return rewritten
    return answer


def _bracket_ordered_list(answer: str, question: str) -> str | None:
    """Return a list `answer` that has no brackets as a tuple if `question` asks for an order."""
    if "," not in answer or "\\{" in answer or not _ASKS_FOR_ORDER.search(question):
        return None
    normalized = normalize_notation(answer).replace(", and ", ", ")
    return f"({normalized})" if _BARE_LIST.fullmatch(normalized) else None


def _quote_code(answer: str, question: str) -> str | None:
    """Return an `answer` with leading zeros as text if `question` asks for a code, and not for an amount."""
    if not re.search(r"(?<![\d.,])0\d", answer) or not _MENTIONS_CODE.search(question):
        return None
    code = _ZERO_PADDED.fullmatch(TEXT_COMMAND.sub(r"\1", normalize_notation(answer)))
    return f'"{code[1]}"' if code and not _ASKS_FOR_AMOUNT.search(find_requests(question)) else None


def _quote_unknown_sentence(answer: str, question: str) -> str | None:
    """Return an `answer` such as `It surpasses 5` as text if the word before its number may be a qualifier.

    No list covers the qualifiers of all languages, so that word must be a known predicate or in `question`.
    """
    if not re.search(r"[a-z]\W+\d", answer):
        return None
    text = TEXT_COMMAND.sub(r"\1", normalize_notation(answer))
    sentence = SENTENCE.fullmatch(text)
    if sentence is None or not sentence[1].isascii():  # The Chinese form always ends with a known verb.
        return None
    word = sentence[1].split()[-1]
    return None if _PREDICATE.fullmatch(word) or contains_word(question.lower(), word) else f'"{text}"'


def _reduce_ratio(answer: str, question: str) -> str | None:
    """Return an `answer` such as `6:4` in lowest terms if `question` mentions a ratio."""
    if ":" not in answer or not ASKS_FOR_RATIO.search(question):
        return None
    normalized = normalize_notation(answer)
    if not _INTEGER_RATIO.fullmatch(normalized) or CLOCK_TIME.fullmatch(normalized):
        return None
    terms = [int(term) for term in normalized.split(":")]
    divisor = gcd(*terms)
    return ":".join(str(term // divisor) for term in terms)


def _expand_product(answer: str, question: str) -> str | None:
    """Return an `answer` such as `xy` as a product if `question` asks for a formula in those variables."""
    is_product = (
        re.fullmatch("[a-z]{2,3}", answer)
        and _ASKS_FOR_FORMULA.search(question)
        and set(answer) <= set(VARIABLE.findall(question))
    )
    return r" \cdot ".join(answer) if is_product else None
