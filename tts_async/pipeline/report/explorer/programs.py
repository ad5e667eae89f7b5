"""Finds the program in a reply, highlights it, and compares it with its parent's. Nothing is executed."""

import re
import time
from difflib import unified_diff
from functools import cache
from html import escape
from itertools import groupby, islice
from operator import itemgetter

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token, _TokenType

from tts_async.graders.programs import find_program_block

# Pygments takes seconds per megabyte, so a page shows further programs without colours.
MAX_HIGHLIGHTED_CHARACTERS = 1_000_000
_MAX_LEXER_SECONDS = 1.0  # For one program. Some lexer patterns take quadratic time.
_MAX_DIFF_LINES = 3000  # The comparison takes quadratic time at worst.
# The lexer of each language label. A label comes from a model, so it must not select an arbitrary lexer.
_LEXER_NAMES = {
    **dict.fromkeys(("python", "python3", "py"), "python"),
    **dict.fromkeys(("cpp", "c++", "c", "cuda"), "cpp"),
    **dict.fromkeys(("javascript", "js"), "javascript"),
    **dict.fromkeys(("bash", "sh"), "bash"),
    **{name: name for name in ("java", "rust", "go", "typescript", "sql", "json", "diff", "lean4")},
}
# `static/markup.js` allows only these CSS classes.
_TOKEN_CLASSES = {
    "keyword": (Token.Keyword, Token.Operator.Word),
    "string": (Token.String,),
    "numeral": (Token.Number,),
    "comment": (Token.Comment,),
    "symbol": (Token.Name.Function, Token.Name.Class, Token.Name.Builtin, Token.Name.Decorator),
    "added": (Token.Generic.Inserted,),
    "removed": (Token.Generic.Deleted,),
}
_PYTHON_STATEMENT = re.compile(
    r"^(?:(?:async )?def \w++\(|class \w++[(:]|from [\w.]++ import |import [\w.]++(?: as |,|$)|print\()",
    re.MULTILINE,
)
_PYTHON_START = re.compile(
    rf"\s*+(?:#.*+\s*+)*+(?:\"\"\"|'''|@\w|\w[\w, ]*+= |{_PYTHON_STATEMENT.pattern})", re.MULTILINE
)


def is_bare_program(text: str) -> bool:
    """Return whether all of `text` looks like Python source, with no prose or code fence around it."""
    return bool(_PYTHON_START.match(text) and _PYTHON_STATEMENT.search(text) and "\n```" not in text)


def find_language(label: str, source: str) -> str | None:
    """Return the lexer name for `source` in a code block with the language `label`, if it is a program."""
    if label:
        return _LEXER_NAMES.get(label.lower())
    return "python" if _PYTHON_STATEMENT.search(source) else None


def find_program(text: str) -> str | None:
    """Return `text` if it is a program, or else the code block that a grader would take, if that is one."""
    if is_bare_program(text):
        return text
    block = find_program_block(text, allow_unclosed=True)
    return block.source if block and find_language(*block) else None


def diff_programs(parent: str, child: str) -> str | None:
    """Return the hunks of a unified diff, which are "" for equal programs, or None for long programs."""
    parent_lines, child_lines = parent.rstrip().splitlines(), child.rstrip().splitlines()
    if max(len(parent_lines), len(child_lines)) > _MAX_DIFF_LINES:
        return None
    # The first two lines would name the files.
    return "\n".join(islice(unified_diff(parent_lines, child_lines, lineterm=""), 2, None))


class Highlighter:
    """Converts programs to HTML, with colours until `MAX_HIGHLIGHTED_CHARACTERS` have been converted."""

    def __init__(self) -> None:
        self._remaining_characters = MAX_HIGHLIGHTED_CHARACTERS
        self._cache: dict[tuple[str, str], str] = {}

    def highlight_program(self, source: str, language: str) -> str:
        """Return `source` escaped as HTML, with a <span> around each token that has a colour."""
        if (source, language) not in self._cache and len(source) <= self._remaining_characters:
            self._remaining_characters -= len(source)
            self._cache[source, language] = _convert_to_html(source, language)
        return self._cache.get((source, language)) or escape(source, quote=False)


def _convert_to_html(source: str, language: str) -> str:
    deadline = time.thread_time() + _MAX_LEXER_SECONDS
    tokens = []
    for index, (token_type, text) in enumerate(_create_lexer(language).get_tokens(source)):
        if index % 16 == 0 and time.thread_time() > deadline:
            return escape(source, quote=False)
        tokens.append((_get_token_class(token_type), text))
    parts = []
    for css_class, run in groupby(tokens, itemgetter(0)):
        html = escape("".join(text for _, text in run), quote=False)
        parts.append(f'<span class="{css_class}">{html}</span>' if css_class else html)
    return "".join(parts)


@cache
def _create_lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False)


@cache
def _get_token_class(token_type: _TokenType) -> str | None:
    matches = (name for name, types in _TOKEN_CLASSES.items() if any(token_type in base for base in types))
    return next(matches, None)
