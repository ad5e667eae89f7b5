"""Reproduce the text that `ast.unparse` gave on Python 3.11 to 3.14, which differs in its f-strings."""

import ast
import copy
from typing import Any

# Each is the style of that version's first releases. Later patch releases of 3.12 and 3.13 use a later one.
PYTHON_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_QUOTES = ("'", '"', '"""', "'''")
_BRACE_ESCAPES = str.maketrans({"{": "{{", "}": "}}"})
# The characters that each version escapes in a format specification. Later versions are like 3.13.
_SPEC_ESCAPES = {
    (3, 11): {},
    (3, 12): str.maketrans({"\n": r"\n"}),
    (3, 13): str.maketrans({"\n": r"\n", "\\": r"\\", "'": r"\'", '"': r"\""}),
}


def unparse_as(node: ast.AST, version: tuple[int, int]) -> str:
    return ast.unparse(_substitute_strings(node, version, in_field=False))


def _substitute_strings(node: Any, version: tuple[int, int], *, in_field: bool) -> Any:
    """Copy `node`, replacing each f-string with a `Name` that holds its text, which is printed verbatim.

    `in_field` says whether `node` is inside a replacement field of an enclosing f-string.
    """
    if isinstance(node, list):
        return [_substitute_strings(item, version, in_field=in_field) for item in node]
    if not isinstance(node, ast.AST) or isinstance(node, ast.TemplateStr):  # Only 3.14 has t-strings.
        return node
    # Python 3.11 allows no backslash in a replacement field, so strings there keep their whitespace.
    is_nested_311 = in_field and version == (3, 11)
    if isinstance(node, ast.JoinedStr):
        parts = [(_format_part(part, version), isinstance(part, ast.Constant)) for part in node.values]
        if is_nested_311:
            parts = [("".join(text for text, _ in parts), False)]
        return ast.Name("f" + _quote_parts(parts, version))
    if is_nested_311 and isinstance(node, ast.Constant) and isinstance(node.value, str):
        return ast.Name((node.kind or "") + _quote_parts([(node.value, False)], version))
    node = copy.copy(node)
    for field, value in ast.iter_fields(node):
        setattr(node, field, _substitute_strings(value, version, in_field=in_field))
    return node


def _format_part(part: ast.expr, version: tuple[int, int], *, in_spec: bool = False) -> str:
    """Return the unquoted text of a literal part or a replacement field of an f-string."""
    if isinstance(part, ast.Constant):
        text = str(part.value).translate(_BRACE_ESCAPES)
        return text.translate(_SPEC_ESCAPES[min(version, (3, 13))]) if in_spec else text
    assert isinstance(part, ast.FormattedValue)
    value = _substitute_strings(part.value, version, in_field=True)
    text = ast.unparse(ast.FormattedValue(value, part.conversion))
    if isinstance(part.format_spec, ast.JoinedStr):
        spec = "".join(_format_part(item, version, in_spec=True) for item in part.format_spec.values)
        return f"{text[:-1]}:{spec}}}"
    return text


def _quote_parts(parts: list[tuple[str, bool]], version: tuple[int, int]) -> str:
    """Join `(text, is_literal)` pairs between the first kind of quote that every part allows."""
    quotes, body = list(_QUOTES), ""
    # From 3.12, replacement fields are not escaped. From 3.14, their quotes are avoided where possible.
    parts_to_quote = [(text, is_literal, is_literal or version == (3, 11)) for text, is_literal in parts]
    for text, is_literal, needs_escapes in parts_to_quote:
        escaped = _escape_text(text, unescaped="" if is_literal else "\n\t") if needs_escapes else text
        quotes = [quote for quote in quotes if len(quote) == 3 or "\n" not in escaped] or quotes
        unused = [quote for quote in quotes if quote not in escaped]
        if not needs_escapes:
            quotes = unused if unused and version >= (3, 14) else quotes
        elif unused:
            # Prefer a quote that differs from the last character, which would otherwise need an escape.
            quotes = sorted(unused, key=lambda quote: escaped.endswith(quote[0]))
            if escaped.endswith(quotes[0][0]):
                escaped = f"{escaped[:-1]}\\{escaped[-1]}"
        elif usable := [quote for quote in quotes if quote[0] == repr(text)[0]]:
            quotes, escaped = usable[:1], repr(text)[1:-1]
        else:
            # No quote suits all parts, so use triple single quotes. The prefix `"` makes `repr` escape every
            # single quote.
            texts = (repr(f'"{text}')[2:-1] if escape else text for text, _, escape in parts_to_quote)
            return f"'''{''.join(texts)}'''"
        body += escaped
    return f"{quotes[0]}{body}{quotes[0]}"


def _escape_text(text: str, *, unescaped: str) -> str:
    return "".join(char if char in unescaped else repr(char)[1:-1] for char in text)
