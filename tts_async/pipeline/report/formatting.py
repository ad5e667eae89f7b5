"""Formats numbers and names for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from tts_async.utils.text import format_count, format_usd

_METHOD_TITLES = {
    "direct": "Direct",
    "parallel": "Parallel",
    "self_refine": "Self-refine",
    "reasoning_cache": "Reasoning cache",
    "rsa": "RSA",
    "tree_of_thoughts": "Tree of thoughts",
    "self_debug": "Self-debug",
    "best_of_n": "Best-of-N",
    "stored": "Stored",
}


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` by removing its middle, because names often differ only at the end."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def format_percent(share: float) -> str:
    """Return `share` as a percentage with one decimal and no percent sign, such as "12.5"."""
    percent = round(100 * share, 1) + 0  # Adding 0 turns -0.0 into 0.0.
    return f"{percent:.1f}".replace("-", "−")


def format_integer_percent(share: float) -> str:
    return str(round(100 * share))


def format_points(difference: float) -> str:
    """Return a `difference` of shares in signed percentage points, such as "+2.5"."""
    points = round(100 * difference, 1)
    return f"{points:+.1f}".replace("-", "−") if points else "0.0"


def format_score(score: float, *, signed: bool = False, digit_count: int = 4) -> str:
    """Return `score`, which can have any scale, to `digit_count` significant digits."""
    return format(score + 0, f"{'+' * signed}.{digit_count}g").replace("-", "−")


def format_amount(amount: float, unit: str) -> str:
    """Return `amount` with its `unit`, which is "usd", "tokens" or "attempts"."""
    return format_usd(amount) if unit == "usd" else format_count(round(amount), unit.removesuffix("s"))


def format_problem_range(problem_counts: Sequence[int]) -> str:
    """Return the range of `problem_counts`, such as "8 problems" or "6 to 8 problems"."""
    minimum, maximum = min(problem_counts), max(problem_counts)
    prefix = f"{minimum:,} to " if minimum < maximum else ""
    return prefix + format_count(maximum, "problem")


def join_names(names: Sequence[str], max_count: int = 4) -> str:
    """Join `names` as "a, b and c". If there are more than `max_count`, the last item is "N others"."""
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_method(row: Mapping[str, Any]) -> str:
    """Return the display name of the method in `row`, with its variant if it has one."""
    title = _METHOD_TITLES.get(row["method"], row["method"])
    return f"{title} ({row['variant']})" if row["variant"] else str(title)
