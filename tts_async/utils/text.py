"""Decoding user files, and formatting values for messages and pages."""

from math import floor, log10

from tts_async.errors import InputError


def decode_text(data: bytes, source: object) -> str:
    """Return UTF-8 `data` as text with LF line endings. `source` names the file in the error message."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with control and bidirectional characters as backslash escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_usd(amount: float) -> str:
    """Return `amount` as "$1,234.50", with more decimals if two significant digits need them."""
    decimals = max(2, 1 - floor(log10(amount))) if amount > 0 else 2
    return f"${amount:,.{decimals}f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized unless `count` is 1."""
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"
