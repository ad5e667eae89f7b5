"""Removal of the spacing, delimiters and typography that do not change an answer's meaning."""

import re

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?:\.\d+)?")
_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)(?![a-zA-Z])|(?<!\\)\\[,;! ]")
_REDUNDANT_SPACE = re.compile(r"(?<=[^\w]) | (?=[^\w])")
_DELIMITERS = (("**", "**"), ("$$", "$$"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]"), ("`", "`"))
# Maps the typographic minus signs and spaces that models write to ASCII.
_TO_ASCII = str.maketrans(dict.fromkeys("−–\u2010\u2011", "-") | dict.fromkeys("\u00a0\u2009\u202f", " "))


def normalize_layout(final: str) -> str:
    """Return `final` in a form shared by answers that differ only in layout, such as `9,054` and `$9054$`."""
    normalized = strip_delimiters(final)
    if _THOUSANDS.fullmatch(normalized):
        return re.sub(r"[^-\d.]", "", normalized)
    normalized = _LAYOUT.sub(" ", normalized).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    # Keep the space between a comma and three digits: `1, 234` is a list, but `1,234` is a number.
    pieces = re.split(r"(?<=\d), (?=\d{3})", " ".join(normalized.split()))
    return ", ".join(_REDUNDANT_SPACE.sub("", piece) for piece in pieces)


def strip_delimiters(final: str) -> str:
    """Return `final` without a full stop, bold marks or maths delimiters, with ASCII dashes and spaces."""
    final = final if final.isascii() else final.translate(_TO_ASCII)
    for _ in range(3):  # Delimiters can be nested, as in `**$5$.**`.
        final = final.strip()
        if not final.endswith(("..", "\\right.")):
            final = final.removesuffix(".")
        for opening, closing in _DELIMITERS:
            inner = final[len(opening) : -len(closing)]
            if final.startswith(opening) and final.endswith(closing) and inner and opening not in inner:
                final = inner
    return final.strip()
