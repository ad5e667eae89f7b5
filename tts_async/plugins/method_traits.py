"""Static analysis of a method: which problem columns it reads, and whether it defines `output`."""

import ast
from pathlib import Path

from tts_async.plugins.dependencies import select_statements
from tts_async.plugins.statements import find_bound_names

# The column name reported for a lookup whose key is not a string literal.
ANY_COLUMN = "*"


def find_column_names(file: Path, name: str) -> tuple[str, ...]:
    """Return the keys of `turn.columns` that the method `name` in `file` reads.

    Any use of `columns` other than a lookup with a string literal is reported as ANY_COLUMN.
    """
    keys: dict[ast.AST, str] = {}
    for node in (node for statement in select_statements(file, name) for node in ast.walk(statement.node)):
        match node:
            case (
                ast.Subscript(
                    value=ast.Attribute(attr="columns") as owner, slice=ast.Constant(value=str(key))
                )
                | ast.Call(
                    func=ast.Attribute(attr="get", value=ast.Attribute(attr="columns") as owner),
                    args=[ast.Constant(value=str(key)), *_],
                )
            ):
                keys[owner] = key
            case ast.Attribute(attr="columns"):
                keys.setdefault(node, ANY_COLUMN)
    return tuple(sorted(set(keys.values())))


def may_define_output(code: str) -> bool:
    """Return whether the method in `code` defines `output`, or has a base class that might."""
    classes = [node for node in ast.parse(code).body if isinstance(node, ast.ClassDef)]
    known_bases = {"Method", "tts_async.Method", *(node.name for node in classes)}
    return (
        not classes
        or any("output" in find_bound_names(member) for node in classes for member in node.body)
        or any(ast.unparse(base) not in known_bases for node in classes for base in node.bases)
    )
