"""Full-text search over all replies. There is no index, so it scans the run one row group at a time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from tts_async.pipeline.report.explorer.steps import IS_GENERATION_CALL
from tts_async.pipeline.report.results import Row
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS

_POSITION_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "slot")
_CONTEXT_LENGTH = 110  # The number of characters that are shown on each side of a match.
# For each table, the filter for the rows to search and the extra columns to read. A generated answer is found
# through its call. An imported answer has no call, so it is found in `answers`.
_SEARCHED_TABLES = {
    "calls": (IS_GENERATION_CALL, ("stage", "role")),
    "answers": (pl.col("call_key").is_null(), ("call_key",)),
}


@dataclass(frozen=True)
class SearchQuery:
    text: str  # Matched literally, ignoring case.
    include_thinking: bool
    filters: Mapping[str, str]  # Required values of the position columns.


def search_replies(run: Run, query: SearchQuery, offsets: Mapping[str, int], max_hits: int) -> Iterator[Row]:
    """Yield each row group's `hits` for `query`, until there are `max_hits` in total.

    Each result also has `after`, the number of rows searched so far in each table. Rows keep their order as a
    run grows, so passing that as `offsets` continues the search.
    """
    text_columns = ["text", "thinking"] if query.include_thinking else ["text"]
    has_match = pl.any_horizontal(pl.col(text_columns).str.contains(f"(?i){pl.escape_regex(query.text)}"))
    filters = [pl.col(column) == value for column, value in query.filters.items()]
    searched_counts = {name: offsets.get(name, 0) for name in _SEARCHED_TABLES}
    for name, (is_reply, extra_columns) in _SEARCHED_TABLES.items():
        end = 0
        for row_group in run.open_table(name).iter_row_groups():
            start, end = end, end + row_group.row_count
            if end <= searched_counts[name]:
                continue
            rows = row_group.read([*_POSITION_COLUMNS, "drawn", *extra_columns]).with_row_index("row", start)
            is_new = pl.col("row") >= searched_counts[name]
            rows = rows.with_columns(is_candidate=pl.all_horizontal(is_reply, is_new, *filters))
            hits = []
            if rows["is_candidate"].any():
                rows = rows.hstack(row_group.read(text_columns))
                hits = rows.filter("is_candidate", has_match).head(max_hits).to_dicts()
            max_hits -= len(hits)
            searched_counts[name] = end if max_hits else hits[-1]["row"] + 1
            yield {
                "hits": [_format_hit(row, query, text_columns) for row in hits],
                "after": dict(searched_counts),
            }
            if not max_hits:
                return
    yield {"hits": [], "after": searched_counts, "done": True}


def _format_hit(row: Row, query: SearchQuery, text_columns: list[str]) -> Row:
    """Return the position of `row`, the column that matches, and the match with its surrounding text."""
    pattern = re.compile(re.escape(query.text), re.IGNORECASE)
    matches = ((column, pattern.search(row[column] or "")) for column in text_columns)
    column, match = next(((column, match) for column, match in matches if match), ("text", None))
    text, (start, end) = row[column] or "", match.span() if match else (0, 0)
    excerpt = (
        text[max(0, start - _CONTEXT_LENGTH) : start],
        text[start:end],
        text[end : end + _CONTEXT_LENGTH],
    )
    position = {name: row.get(name) for name in (*_POSITION_COLUMNS, "drawn", "role")}
    return position | {"in": column, "around": excerpt}
