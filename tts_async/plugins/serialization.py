"""A canonical serialisation of syntax trees that does not depend on the Python version.

Stored digests hash this text, so changing it makes stored runs refuse to resume.
"""

import ast
import json

# These record how the source was spelled, or repeat what the node's position implies.
_IGNORED_FIELDS = {"ctx", "kind", "str", "type_comment"}


def serialize_node(node: object, *, docstrings: bool = False) -> str:
    """Return `node` as ASCII text, without `pass` and, unless `docstrings`, without bare literals.

    Fields are sorted by name and empty ones are omitted. A field that a later Python version adds
    therefore appears only for code that uses the new syntax.
    """
    if isinstance(node, ast.Constant):
        return _serialize_literal(node.value)
    if isinstance(node, list):
        items = [item for item in node if not _is_omitted(item, docstrings)]
        return f"[{','.join([serialize_node(item, docstrings=docstrings) for item in items])}]"
    if not isinstance(node, ast.AST):
        return _serialize_literal(node)
    fields = []
    for name, value in sorted(ast.iter_fields(node)):
        if (value or value is False) and name not in _IGNORED_FIELDS:  # `case False` is not `case None`.
            fields.append(f"{name}={serialize_node(value, docstrings=docstrings)}")
    return f"{type(node).__name__}({','.join(fields)})"


def _is_omitted(node: object, docstrings: bool) -> bool:
    is_bare_literal = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or (is_bare_literal and not docstrings)


def _serialize_literal(value: object) -> str:
    """Return an exact text form of the constant `value`. The only type without a case is Ellipsis."""
    match value:
        case str() | bool() | None:
            return json.dumps(value)  # Unlike `repr`, this does not depend on the Unicode version.
        case int():
            return hex(value)
        case float():
            return value.hex()
        case complex():
            return f"{value.imag.hex()}j"
        case bytes():
            return f"b'{value.hex()}'"
    return "..."
