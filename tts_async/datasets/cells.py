"""Parse the values in a file's cells: text, lists, objects, chat messages and gold answers.

A `location` parameter identifies a row in error messages, such as "problems.csv, line 3".
"""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

import orjson

from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.utils.hashing import stable_hash

# GSM8K and its derivatives end a worked solution with a line such as `#### 42`.
_GSM8K_ANSWER = re.compile(r"\n#### (.+)\Z")
# LaTeX typed with one backslash, after JSON parsing: \frac becomes a form feed followed by "rac".
_UNESCAPED_LATEX = re.compile(
    r"[\x08\f][a-z]+|\t(?:imes|heta|frac|riangle|ext(?=\{))|\r(?:ight|angle|floor|ceil|ho\b)"
    r"|(?:\A|(?<=[$=]))\t(?:an|au)\b"
)
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_DEPTH_CHANGES = {"{": 1, "}": -1}
# The start of a list or an object in JSON or Python syntax, such as `["`, `[1` or `{'`.
_LITERAL_START = re.compile(r"""\s*+(?:\[\s*+[]'"{\d-]|\{\s*+['"])""")
# Rewrites NumPy's repr as a Python literal. NumPy omits commas, and Python concatenates adjacent strings.
_NUMPY_TOKEN = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d}])(\s++(?=['"{\d-]))?|array\(|,\s*+dtype=\w+\)"""
)
_MAX_LITERAL_LENGTH = 1_000_000
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def derive_problem_id(question: str) -> str:
    """Return an id hashed from `question`. Unlike a row number, it survives sorting and added rows."""
    return f"{stable_hash(question):016x}"[-12:]


def cell_to_text(value: Any) -> str:
    """Return `value` as text. A missing value (None or NaN) gives the empty string."""
    if isinstance(value, str):
        # JSON can contain unpaired surrogates, which neither Parquet nor a request body can encode.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, bool | list | dict):
        # The JSON reader keeps floats as bytes. `Fragment` writes them with their original spelling.
        return orjson.dumps(value, default=lambda number: orjson.Fragment(cell_to_text(number))).decode()
    return str(value)


def restore_latex(value: Any) -> Any:
    """Restore the LaTeX commands in `value` that JSON parsed as control characters.

    If there are none, return the same object, so that callers can detect a change with `is`.
    """
    # The pattern is slow on long text, and most text has none of these characters.
    has_controls = isinstance(value, str) and any(control in value for control in "\b\f\t\r")
    if has_controls and _UNESCAPED_LATEX.search(value):
        return _UNESCAPED_LATEX.sub(_recover_command, value)
    return value


def reject_unescaped_latex(value: Any, location: str) -> None:
    """Raise InputError if `value` contains a LaTeX command that JSON parsed as a control character."""
    # `restore_latex` excludes non-strings, and avoids the slow search on text without control characters.
    if restore_latex(value) is not value and (match := _UNESCAPED_LATEX.search(value)):
        command = _recover_command(match)
        raise InputError(
            f"{location}: {command} was read as a control character. In JSON, write \\{command}."
        )


def _recover_command(match: re.Match[str]) -> str:
    """Return the LaTeX command in `match`, with its control character as a backslash escape again."""
    return json.dumps(match[0]).strip('"')


def parse_literal(value: Any) -> Any:
    """Return the list or object that the string `value` encodes, or else `value` unchanged.

    CSV files store such values as text, in the syntax of JSON, pandas or NumPy.
    """
    if not isinstance(value, str) or len(value) > _MAX_LITERAL_LENGTH or not _LITERAL_START.match(value):
        return value
    with suppress(ValueError, RecursionError):
        # Floats are kept as bytes, to preserve spellings such as 1.50.
        return json.loads(value, parse_float=str.encode)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # An invalid escape sequence means that the text is LaTeX, not Python.
        return ast.literal_eval(_NUMPY_TOKEN.sub(_convert_numpy_token, value.strip()))
    return value


def _convert_numpy_token(token: re.Match[str]) -> str:
    """Return an item with the comma that NumPy omitted after it, or nothing for a part of `array(...)`."""
    item, space_before_next_item = token.groups("")
    return f"{item}," if space_before_next_item else item


def get_nested_value(value: Any, keys: str) -> Any:
    """Return the part of `value` at the dotted `keys`, such as `extra.split` or `turns.0`, or None."""
    for key in keys.split("."):
        value = parse_literal(value)
        if isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def parse_question(value: Any, location: str) -> str:
    """Return the question in the cell `value`, which must not be a chat of several messages."""
    history, question = parse_chat(value, location)
    if history:
        raise InputError(f"{location}: the question is a chat of several messages. Write it as one string.")
    return question


def parse_chat(value: Any, location: str) -> tuple[tuple[Message, ...], str]:
    """Return the messages that precede the question in the cell `value`, and the question's text."""
    history: list[Message] = []
    if isinstance(chat := parse_literal(value), list) and chat and all(map(_is_message, chat)):
        *history, last = (_parse_message(message, location) for message in chat)
        if history and last.role != "user":
            raise InputError(
                f"{location}: the last message of the chat has the role {last.role}. End the chat with the "
                'user\'s question, or select one message with columns = { question = "messages.0.content" }.'
            )
        value = last.content
    if isinstance(value, dict) and "stem" in value:  # The layout of the Allen Institute's datasets.
        value = value["stem"]
    if isinstance(value, list | dict):
        raise InputError(
            f"{location}: the question is a list or an object. Write it as one string, or select the part "
            'that contains it with columns = { question = "COLUMN.KEY" } or "COLUMN.0".'
        )
    if question := cell_to_text(value).strip():
        return tuple(history), question
    raise InputError(f"{location}: the question is empty. Fill it in, or remove the row.")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "content" in value


def _parse_message(message: dict[str, Any], location: str) -> Message:
    """Return the chat `message` with its text parts joined. Raises InputError for other parts or roles."""
    role, content = cell_to_text(message.get("role") or "user").strip().lower(), message["content"]
    if role not in _ROLES:
        raise InputError(f"{location}: a message has the role {role[:60]!r}. Use system, user or assistant.")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else cell_to_text(part) for part in parts]
    if None in texts:
        raise InputError(
            f"{location}: a message contains an image or a file, but only text can be sent. Remove the row."
        )
    return Message(_ROLES[role], "\n".join(map(cell_to_text, texts)))


def parse_gold_answer(value: Any) -> str | None:
    """Return the cell `value` as one gold answer, or None if it is empty.

    A list of one item gives that item, and a GSM8K-style solution gives the text after `####`.
    """
    if isinstance(value, list) and len(value) <= 1 and not any(isinstance(item, list) for item in value):
        value = value[0] if value else None
    gold = cell_to_text(value).strip()
    if "####" in gold and (match := _GSM8K_ANSWER.search(gold)):
        return match[1]
    return gold or None


def find_closing_brace(text: str, start: int, limit: int) -> int | None:
    """Return the index of the brace that closes the LaTeX group whose content begins at `start`.

    Return None if the group is not closed before the index `limit`.
    """
    depth = 1
    for brace in _BRACE_OR_ESCAPE.finditer(text, start, limit):
        depth += _DEPTH_CHANGES.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
