"""Builds URLs within the page. `static/app.js` routes them."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from tts_async.pipeline.report.results import Row, get_label
from tts_async.utils.hashing import stable_hash


class Link(NamedTuple):
    text: str
    url: str


def build_screen_url(screen: str, **params: object) -> str:
    return f"#/{screen}?{urlencode(params)}"


def build_solved_problems_url(solved_row: Row, column: str) -> str | None:
    """Return the URL of the problems that `column` counts in a row of the `solved` table.

    Return None if there are none, or if `column` is neither "only_this" nor "only_other".
    """
    if not solved_row.get(f"{column}_ids"):
        return None
    other_side = {name: solved_row[name] for name in ("other_method", "other_variant", "other_model")}
    return build_screen_url("problems", **get_label(solved_row)._asdict(), **other_side, outcome=column)


def build_row_id(table_name: str, row_key: Sequence[str]) -> str:
    """Return the HTML id of a table row. `row_key` is hashed, because names can contain any character."""
    return f"row-{table_name}-{stable_hash(*row_key) % 16**10:x}"


def link_to_row(text: str, table_name: str, *row_key: str, column: str = "") -> Link:
    """Return a link to a table row. The page also marks the row's cell in `column`, and scrolls to it."""
    url = f"#{build_row_id(table_name, row_key)}"
    return Link(text, f"{url}/{column}" if column else url)
