# ruff: noqa: RUF001
"""The unit of a quantity, such as `5 km/h` or `14 (DVDs)`. Pint identifies units. None is converted."""

import re
from collections import Counter
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tts_async.graders.languages import MODIFIER, NEGATION, join_patterns
from tts_async.graders.notation import TEXT_COMMAND

# The sorted names and exponents of a unit's factors.
type Unit = tuple[tuple[str, int], ...]

# Pint has no currencies, and other meanings for some of these.
_NAMES = {
    **dict.fromkeys(("$", "dollar", "usd"), "dollar"),
    **dict.fromkeys(("€", "euro", "eur"), "euro"),
    **dict.fromkeys(("£", "gbp"), "gbp"),
    **dict.fromkeys(("%", "percent", "pct"), "percent"),
    **dict.fromkeys(("°", "degree", "deg"), "degree"),
    **dict.fromkeys(("cent", "¢"), "cent"),
    "am": "am",
    "pm": "pm",
}
_COMMON_UNIT = re.compile(join_patterns("units"))
_CURRENCIES = ("dollar", "euro", "gbp", "cent")
_SPELLINGS = {
    r"\\%|\bper cent\b": "%",
    r"\\Omega": " ohm",
    r"\\mu *": " µ",
    r"\\cdot|[*()]": " ",
    r"(?i:\b([ap])\.? ?m\b\.?)": r"\1m",
    r"\bmph\b": "mile/hour",
    r"(?:°|\bdegrees?) *(?:(C)(?:elsius)?|(F)(?:ahrenheit)?)\b": r" deg\1\2",
}
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "萬": 10**4,
    "亿": 10**8,
    "億": 10**8,
}
_POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3, "squared": 2, "cubed": 3}
# Words after a number that change its value or make it a bound, and so are not units even if a
# question contains them.
_VALUE_CHANGING_WORD = re.compile(
    r"\b(?:\w+ill(?:i[oó]n|iard|[oó]n|h[õã])\w*|\w*лли\w+|млн|млрд|тыс\w*|tausend|thousands?|mil|mille|lakhs?|crores?"
    r"|hundreds?|dozens?|factorial|sqrt|sin|cos|tan|log|pi|mod\w*|and|or|not|plus|minus|times \w+|over|than"
    r"|at|least|most|is|if|but|unless|half|halves|thirds?|wrong|incorrect|oder|ou|или"
    r"|(?:four|fif|six|seven|eigh|nin|[a-z]*te+n|hundred|thousand)ths?)\b|^ *(?:squared|cubed|quarters?)\b"
    r"|[万萬亿億千百十半或만억]",
    re.IGNORECASE,
)
_NUMBER = r"[-+]?(?:\d[\d,:]*+(?:\.\d++)?+|\.\d++)(?:/\d++|E[-+]?\d++)?+"
_SYMBOL = (
    r"(?:\\?%|°|¢|€|(?<= )\\Omega|Ω|\\mu *+(?=\\(?:text|mathrm))"
    r"|\\(?:text\w{0,2}|mathrm|mbox) *\{(?! ?[eikxyz]\})"
    r"|(?:(?<=[})] )|(?<=\\pi ))(?:[ck]m|ft|square|cubic|units|radians)\b)"
)
# Anywhere in a formula, a unit starts with a symbol or a text command. After a constant, it may be a word.
_QUANTITY = re.compile(
    rf"(?P<constant>{_NUMBER}|[-\d]*+\\frac\{{\d+\}}\{{\d+\}}|[-\d.]++ ?\\times 10\^\{{?-?\d++\}}?)"
    r"(?P<word> ?(?:[^\W\d_a-zA-Zα-ω]|[a-zA-Z]{3}|(?:[cmkn]m|[kmµ]g|m[lLs]|ft|in|mi|yd|hr|lb|oz"
    r"|(?i:[ap]\.?m)|[kM][A-Z]|Hz|Pa|eV|sq)\b).*| (?:[msghAJKLNVW](?:[/^].*)?|\([^\W\d][^()\d]+\)))"
    rf"|(?P<formula>(?:(?!{_SYMBOL}).)*[\w}})\]]) ?(?P<symbol>{_SYMBOL}.*)"
)
_FACTOR = re.compile(r" *(?:(/)|([%°$€£¢]|[^\W\d_]++(?:[-'][^\W\d_]++)*+)\.?(?: *\^ *\{? *(-?\d)\}?)?) *")
_PRODUCT = re.compile(r"^(?:abc|xyz|bcd|pqr|rst|uvw)\w?$")  # Variables, not a word.


class Quantity(NamedTuple):
    """An answer that equals `magnitude` times `scale`, in `unit`."""

    magnitude: str
    unit: Unit
    scale: int = 1


@lru_cache(maxsize=256)
def split_quantity(answer: str) -> Quantity | None:
    """Return the parts of `answer`, from `normalize_notation`, or None unless it has a unit or scale."""
    currency = re.match(r"(-?)([$€£]) ?", answer)
    answer = currency[1] + answer[currency.end() :] if currency else answer
    match = _QUANTITY.fullmatch(answer)
    if match is None:
        return Quantity(answer, ((_NAMES[currency[2]], 1),)) if currency else None
    unit_latex = re.sub(r"\^\{(-?\d)\}", r"^\1", match["word"] or match["symbol"])
    scale, words = _split_scale(TEXT_COMMAND.sub(r" \1", unit_latex).strip())
    if any(pattern.search(words) for pattern in (_VALUE_CHANGING_WORD, MODIFIER, NEGATION, _PRODUCT)):
        return None
    unit = _parse_unit(f"{currency[2]} {words}" if currency else words)
    # Three letters directly after a number are variables, as in `2mgh`, unless they are a known unit.
    if unit and re.match(r"[a-zA-Z]{3}\b", match["word"] or "") and not _is_known_unit(unit[0][0]):
        return None
    return None if unit is None else Quantity(match["constant"] or match["formula"], unit, scale)


def _split_scale(words: str) -> tuple[int, str]:
    """Return the value of a leading word such as "million", or else 1, and the rest of `words`."""
    first_word = words[0] if words[:1] in _SCALES else words.partition(" ")[0]  # Chinese has no spaces.
    scale = _SCALES.get(first_word.lower())
    return (scale, words.removeprefix(first_word)) if scale else (1, words)


def _parse_unit(words: str) -> Unit | None:
    """Return the unit that `words` name, or None if they contain anything else, such as another number."""
    for spelling, replacement in _SPELLINGS.items():
        words = re.sub(spelling, replacement, words)
    exponents = Counter[str]()
    words, offset = words.strip(), 0
    name = ""  # The most recent unit.
    sign = 1  # -1 after "/" or "per".
    next_power = 1  # 2 after "square", and 3 after "cubic".
    while offset < len(words):
        if (factor := _FACTOR.match(words, offset)) is None:
            return None
        offset = factor.end()
        slash, spelling, exponent = factor.groups("")
        word = spelling.lower()
        if slash or word == "per":
            sign = -1
        elif word in ("squared", "cubed"):
            exponents[name] *= _POWER_WORDS[word]
        elif word in _POWER_WORDS:
            next_power = _POWER_WORDS[word]
        else:
            name = _get_unit_name(spelling)
            if not (name in _CURRENCIES and exponents[name]):  # As in `$5 USD`.
                exponents[name] += sign * next_power * int(exponent or 1)
            next_power = 1
    return tuple(sorted(item for item in exponents.items() if item[0] not in ("unit", "")))


@cache
def _load_registry() -> Any:
    import pint  # Loading takes half a second, and most answers have no unit.

    return pint.UnitRegistry()


@lru_cache(maxsize=8192)
def _get_unit_name(word: str) -> str:
    """Return the name of the unit `word`, such as `kilojoule` for `kJ`, or else its lowercase singular."""
    singular = word.lower().removesuffix("s") or word
    if singular in _NAMES or singular == "unit":
        return _NAMES.get(singular, singular)
    for spelling in (word, word.lower()) if len(word) > 2 else (word,):
        for prefix, name, _ in _load_registry().parse_unit_name(spelling):
            return str(prefix + name)
    return singular


def _is_known_unit(name: str) -> bool:
    return name in _NAMES.values() or bool(_load_registry().parse_unit_name(name))


@lru_cache(maxsize=1024)
def _get_dimension(name: str) -> object:
    """Return a value that is equal for units of the same kind, such as all lengths."""
    if name in _NAMES.values():
        return "currency" if name in _CURRENCIES else name
    if not _load_registry().parse_unit_name(name):
        return name
    return _load_registry().get_dimensionality(name) or name


def is_unit_allowed(unit: Unit, question: str) -> bool:
    """Return whether each factor of `unit` is a known unit or a word of `question`.

    Any other word may be a qualifier, such as "or more" in another language.
    """
    return all(
        name.startswith("base ")
        or _COMMON_UNIT.fullmatch(name)
        or _is_known_unit(name)
        or contains_word(question.lower(), name)
        for name, _ in unit
    )


def contains_word(text: str, word: str) -> bool:
    """Return whether `text` contains `word`, possibly with another ending, as `berry` for `berries`."""
    if word[0] >= "\u2e80":  # Chinese and Japanese have no spaces, and put a counter before the noun.
        return _COMMON_UNIT.sub("", word, count=1) in text
    stem, max_ending = (word[: round(0.7 * len(word))], len(word) // 3 + 2) if len(word) > 3 else (word, 1)
    return bool(re.search(rf"(?<![^\W\d_]){re.escape(stem)}\w{{0,{max_ending}}}\b", text))


def is_unit_implied(unit: Unit, question: str) -> bool:
    """Return whether `question` mentions each factor of `unit`, after any other unit of the same kind."""
    implied = _find_implied_units(question)
    return all(name in implied and exponent < 2 for name, exponent in unit)


@lru_cache(maxsize=32)
def _find_implied_units(question: str) -> frozenset[str]:
    # Pint reads most short words, such as "a" and "at", as units, so these count only if they have no vowel.
    words = re.findall(r"[$€£]|[^\W\d_]{3,}|\b[b-df-hj-np-tv-z]{1,2}\b", question[-2000:], re.IGNORECASE)
    last_unit_by_dimension = {_get_dimension(name): name for name in map(_get_unit_name, words)}
    return frozenset(last_unit_by_dimension.values())


def format_unit(unit: Unit) -> str:
    return " ".join(name if exponent == 1 else f"{name}^{exponent}" for name, exponent in unit)
