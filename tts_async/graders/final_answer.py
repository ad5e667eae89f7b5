"""Extraction of the final answer from the visible text of a reply.

It needs no gold answer, and its running time is linear in the length of the text.
"""

import re
from collections.abc import Iterator

from tts_async.datasets.cells import find_closing_brace
from tts_async.graders.statements import find_closing_result, iter_statements

_ANSWER_TAG = re.compile(r"<(/?)(?:final[_ -]?)?answer>", re.IGNORECASE)
# A server omits the closing tag if it is a stop sequence.
_UNCLOSED_BLOCK = re.compile(r"^ *<(?:final[_ -]?)?answer>\s*+([^<\n]++)\s*+\Z", re.IGNORECASE | re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,9}\{")
_BOX_SPACING = r"(?:[\s$~{}]|\\[][(),; ]|\\q?quad|\\text)*+"
# Between two boxes of one list: spacing, a comma, "and" or "or", and optionally a name such as `x =`.
_BOX_SEPARATOR = re.compile(
    rf"{_BOX_SPACING}(?:(?:,|and|or){_BOX_SPACING}){{0,2}}(?:[a-z](?:_\d)?\s*+={_BOX_SPACING})?"
)
# The content of `<answer>` tags when a reply merely repeats its instructions.
_PLACEHOLDER = re.compile(r"[`'\" ]++and[`'\" ]++|\s*+(?:\.\.\.|…)?\s*+")
_PLACEHOLDER_BOX = re.compile(
    r"(?:\\text\w*\{)?[<\[]?(?:(?:(?:your|the|final)[ _])*answer(?: here)?|\.\.\.|\\[lc]?dots)[>\]]?\}?",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(r"(?:an?|the|in|to|expected) [a-z ,]{4,}")  # "The answer is an integer."
_RETRACTION = re.compile(
    r"\b(?:wait|actually|oops|mistake|error|correction|wrong|incorrect)\b", re.IGNORECASE
)
# Introduces the reply's corrected answer, as opposed to another candidate's answer or a rounded value.
_CORRECTED_ANSWER = re.compile(
    r"\b(?:final|correct|(?:actually|so),? the) answer(?! is approx)", re.IGNORECASE
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")  # Three letters that are not part of a LaTeX command.
_END_OF_TEXT = re.compile(r"<\|end_?of_?text\|>")
_SPECIAL_BOX = re.compile(r"<\|begin_of_box\|>(.{1,400}?)<\|end_of_box\|>")
_SPECIAL_TOKEN = re.compile(r"<(?:[|\uff5c][\w\u2581]{1,30}[|\uff5c]|/s|end_of_turn)>")
# `\framebox{`, `\boxed 5` without braces (group 1), or an `Answer:` label in a text command (group 2).
_ALTERNATIVE_BOX = re.compile(
    r"\\(?:framebox(?=\{)|boxed +(-?\w+(?:\.\d+)?)(?=\.? ?(?:\$|\\[])]|\n|\Z))"
    r"|text\w{0,2}\{((?:Final )?Answer: ?)\})"
)
_NEXT_TURN = re.compile(r"\n(?:Question|Q|Human|User):")
_ANSWER_LINE = re.compile(r"\n[#* ]*+(?:Final )?Answer[* ]*+:[*$\s]*+(-?\d[\d,]*+)[*$.\s]*+\Z", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\?|\b(?:Question|Problem|Q)\b")
_TAIL_LENGTH = 800  # The patterns that matter only near the end search this many characters.


def extract_final_answer(text: str, finish_reason: str | None = None) -> str | None:
    """Return the answer stated in `text`, or else the result at its end, or None.

    A truncated reply (`finish_reason` is "length") has no closing result. If `finish_reason` is None, a plain
    number counts as the closing result only before a full stop, which shows that the number is complete.
    """
    text = clean_reply(text)
    stated = _find_stated_answer(text, is_complete=finish_reason != "length")
    if finish_reason == "length" or (stated and not _DESCRIPTION.fullmatch(stated)):
        return stated
    return find_closing_result(text.strip(), is_finished=finish_reason is not None) or stated


def extract_stated_answer(text: str, finish_reason: str | None = None) -> str | None:
    """Return the last `<answer>` block in `text`, else the last box, else the last answer stated in words.

    The judge is shown the result, so a stored reply whose result changes is judged again.
    """
    return _find_stated_answer(clean_reply(text), is_complete=finish_reason != "length")


def _find_stated_answer(text: str, *, is_complete: bool) -> str | None:
    if spans := find_answer_blocks(text):
        start, end = spans[-1]
        return (
            _find_correction(text[end:], is_complete=is_complete)
            or find_last_box(text[start:end])
            or text[start:end].strip()
        )
    if box := find_last_box(text):
        remainder = text[_find_last_box_offset(text) :]
        answer_line = _find_answer_line_after_box(text) if is_complete else None
        return answer_line or _find_correction(remainder, is_complete=is_complete) or box
    if is_complete and (unclosed := _UNCLOSED_BLOCK.search(text[-_TAIL_LENGTH:])):
        return unclosed[1].strip()
    stated = _find_last_statement(text, is_complete=is_complete)
    if stated and "\\[" not in stated:  # The statement was inside display maths.
        return stated.removesuffix("\\]").rstrip() or None
    return stated


def iter_marked_answers(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and content of the last `<answer>` block and of the last box in `text`."""
    for start, end in find_answer_blocks(text)[-1:]:
        yield start, text[start:end].strip()
    if box := find_last_box(text):
        yield _find_last_box_offset(text), box


def _find_last_box_offset(text: str) -> int:
    return max(text.rfind("\\boxed"), text.rfind("\\fbox"))


def find_answer_blocks(text: str) -> list[tuple[int, int]]:
    """Return the start and end offsets of the content of each `<answer>` block in `text`."""
    spans, start = [], None
    for tag in _ANSWER_TAG.finditer(text):
        is_closing = bool(tag[1])
        if is_closing and start is not None and not _PLACEHOLDER.fullmatch(text, start, tag.start()):
            spans.append((start, tag.start()))
        start = None if is_closing else tag.end()
    return spans


def find_last_box(text: str) -> str | None:
    """Return the content of the last non-empty box in `text`, or None.

    A trailing list of boxes, such as `\\boxed{1} and \\boxed{2}`, is one comma-separated answer.
    """
    contents: list[str] = []
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        end = find_closing_brace(text, box.end(), limit)
        if contents and (end is None or not _BOX_SEPARATOR.fullmatch(text, end + 1, limit)):
            break
        content = "" if end is None else text[box.end() : end].strip()
        if content and not _PLACEHOLDER_BOX.fullmatch(content):
            contents.append(content)
        limit = box.start()
    return contents[0] if len(set(contents)) == 1 else ", ".join(reversed(contents)) or None


def _find_correction(remainder: str, *, is_complete: bool) -> str | None:
    """Return the value that `remainder`, the text after a marked answer, states after retracting it."""
    if (retraction := _RETRACTION.search(remainder)) is None:
        return None
    remainder = remainder[retraction.end() :]
    introduction = _CORRECTED_ANSWER.search(remainder)
    stated = introduction and _find_last_statement(remainder[introduction.start() :], is_complete=is_complete)
    is_value = stated and not _WORD.search(stated)
    return find_last_box(remainder) or (stated if is_value else None)


def clean_reply(text: str) -> str:
    """Return `text` without special tokens or an invented next turn, and with every box as `\\boxed{}`."""
    if "<" in text:
        text = _END_OF_TEXT.split(text, maxsplit=1)[0] or text
        text = _SPECIAL_TOKEN.sub("", _SPECIAL_BOX.sub(r"\\boxed{\1}", text))
    text = _ALTERNATIVE_BOX.sub(_rewrite_box, text)
    # A base model may answer, and then invent another question and answer that too. If the reply itself
    # starts like a turn, the turns are its own format.
    if (next_turn := _NEXT_TURN.search(text)) and not _NEXT_TURN.match("\n" + text[:20].lstrip()):
        answered = text[: next_turn.start()].rstrip()
        last_line = "\n" + answered.rpartition("\n")[2]
        if find_last_box(last_line) or _find_last_statement(last_line, is_complete=True):
            return answered
    return text


def _rewrite_box(match: re.Match[str]) -> str:
    """Return the standard spelling of a `match` of `_ALTERNATIVE_BOX`."""
    bare_value, answer_label = match.groups()
    return answer_label or (f"\\boxed{{{bare_value}}}" if bare_value else "\\boxed")


def _find_answer_line_after_box(text: str) -> str | None:
    """Return the integer on a last line `Final Answer:` that follows a box, or None.

    Such a line shows that the box was an intermediate result.
    """
    box_offset = text.rfind("\\boxed", -_TAIL_LENGTH)
    line = _ANSWER_LINE.search(text, box_offset) if box_offset >= 0 else None
    return line[1] if line and not _NEXT_QUESTION.search(text, box_offset) else None


def _find_last_statement(text: str, *, is_complete: bool) -> str | None:
    return next((value for _, value in iter_statements(text, is_complete=is_complete)), None)
