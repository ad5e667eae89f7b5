"""Terminal output and plain-text formatting.

All output passes through `escape_control_characters`, because it can quote users, models and servers.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from tts_async.utils.text import escape_unprintable, format_usd

# Control characters other than tab and newline, and the characters that override text direction.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A dash for a missing value, or text that starts with a number.
_NUMERIC_CELL = re.compile(r"[-–]|[$~+−]?\d.*")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot move the cursor or set the title."""
    return _CONTROL_CHARACTER.sub(lambda match: escape_unprintable(match[0]), text.replace("\r\n", "\n"))


def print_result(text: str) -> None:
    """Print a command's result to stdout."""
    print(escape_control_characters(text), flush=True)


def print_message(text: str) -> None:
    """Print progress or an error to stderr. Write errors are ignored, so that a run can still shut down."""
    with suppress(OSError):
        print(escape_control_characters(text), file=sys.stderr, flush=True)


def ask_confirmation(question: str) -> bool:
    """Print `question` and return whether the user answers yes. The end of the input counts as no."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (sys.stdin.isatty() and answer.endswith("\n")):  # No newline was echoed after the question.
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as aligned columns. The first row is the header. Numeric columns are right-aligned."""
    columns = []
    for column in zip(*rows, strict=True):
        cells = [" ".join(escape_control_characters(cell).split()) for cell in column]
        justify = str.rjust if all(_NUMERIC_CELL.fullmatch(cell) for cell in cells[1:] if cell) else str.ljust
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_cost(usd: float | None) -> str:
    return "-" if usd is None else format_usd(usd)


def format_number(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}"
