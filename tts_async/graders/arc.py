"""The `arc` grader: an answer is correct if every test grid matches exactly."""

import re

import orjson

from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import find_answer_blocks, find_last_box
from tts_async.graders.grader import Grader

type Grid = list[list[int]]

# A row of integers in square brackets, separated by commas or spaces.
_ROW = r"\[\s*+\d++(?:(?:\s*+,\s*+|\s++)\d++)*+[\s,]*+\]"
_JSON_GRID = re.compile(rf"\[\s*+(?:{_ROW}[\s,]*+)++\]")
# Consecutive lines of digits, with optional brackets and separators.
_PLAIN_GRID = re.compile(r"(?:^[ \t]*+\[?\d[\d, \t]*+\]?,?\r?(?:\n|\Z))++", re.MULTILINE)
# The text between the `<answer>` blocks of two consecutive test inputs, such as "**Test 2:**".
_TEST_SEPARATOR = re.compile(
    r"</answer>\W*+(?:(?:(?:test|output|input|grid|for)\W*+)++\d\W*+(?:output\W*+)?)?answer>", re.IGNORECASE
)


class Arc(Grader):
    """A grader that compares the grids in a reply with the gold grids, cell by cell."""

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return the grids in `text` as compact JSON, or the marked answer itself if it has no grid."""
        if marked_answer := _join_last_blocks(text) or find_last_box(text):
            grids = _parse_grids(marked_answer)
            return orjson.dumps(grids).decode() if grids else marked_answer
        trailing_grids = _parse_trailing_grids(text) if finish_reason != "length" else []
        return orjson.dumps(trailing_grids).decode() if trailing_grids else None

    def is_correct(self, final: str, problem: Problem) -> bool:
        assert problem.gold is not None
        gold_grids = _parse_grids(problem.gold)
        if not gold_grids:
            raise ValueError("The gold answer contains no grid.")
        return _parse_grids(final) == gold_grids


def _join_last_blocks(text: str) -> str | None:
    """Return the last `<answer>` block, joined with directly preceding blocks for the other test inputs."""
    blocks: list[str] = []
    next_block_start = None
    for start, end in reversed(find_answer_blocks(text)):
        if next_block_start is not None:
            separator = text[end:next_block_start]
            is_repeated = text[start:end].strip() == blocks[-1] and not re.search(r"\d", separator)
            if is_repeated or not _TEST_SEPARATOR.fullmatch(separator):
                break
        blocks.append(text[start:end].strip())
        next_block_start = start
    return "\n\n".join(reversed(blocks)) or None


def _parse_trailing_grids(text: str) -> list[Grid]:
    """Return the JSON grids at the end of `text`."""
    start = len(text)
    for grid in reversed(list(_JSON_GRID.finditer(text))):
        if text[grid.end() : start].strip("[],.` \t\r\n"):
            break
        start = grid.start()
    return _parse_grids(text[start:])


def _parse_grids(text: str) -> list[Grid]:
    """Return the grids in `text`: JSON at any depth, or else rows of digits separated by other lines."""
    if json_grids := _JSON_GRID.findall(text):
        return [[_parse_row(row) for row in re.findall(_ROW, grid)] for grid in json_grids]
    return [[_parse_row(row) for row in grid.splitlines()] for grid in _PLAIN_GRID.findall(text)]


def _parse_row(row: str) -> list[int]:
    """Return the colours in `row`, which are single digits with or without separators.

    A longer number becomes -1, which matches no gold cell.
    """
    numbers = re.findall(r"\d+", row)
    has_separators = len(numbers) != 1 or "[" in row
    cells = numbers if has_separators else list(numbers[0])
    return [int(cell) if len(cell) == 1 else -1 for cell in cells]
