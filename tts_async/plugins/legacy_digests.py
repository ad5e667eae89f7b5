"""Recompute the digests that older runs store: a hash of `ast.unparse` for each selected statement.

Stored runs fix this behaviour, including the statements that its selection misses. Do not improve it.
"""

import ast
import copy
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path

from tts_async.plugins.credentials import redact_credentials
from tts_async.plugins.legacy_unparse import PYTHON_VERSIONS, unparse_as
from tts_async.plugins.modules import parse_modules

_PARTIAL_SUFFIX = "..."
_CONTAINER_METHODS = {*dir(list), *dir(dict), *dir(set)}
_BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def compute_legacy_digests(file: Path, name: str, member: str | None) -> list[str]:
    """Return the digest of `name` in `file`, or of its `member`, under each of `PYTHON_VERSIONS`."""
    trees = parse_modules(file).values()
    statements = [node for tree in trees for node in redact_credentials(tree, legacy=True).body]
    if member:
        classes = [node for node in _find_dependencies(name, statements) if isinstance(node, ast.ClassDef)]
        statements += [child for node in classes for child in node.body]
    selected = _select_statements(member or name, statements)
    return [_hash_statements(selected, version) for version in PYTHON_VERSIONS]


def compute_partial_digest(code: str, name: str) -> str:
    """Return a digest of the excerpt `code` from a format 1 run. It matches any code that contains it."""
    selected = _select_statements(name, redact_credentials(ast.parse(code), legacy=True).body)
    return f"{_hash_statements(selected, PYTHON_VERSIONS[-1])} {_PARTIAL_SUFFIX}"


def legacy_digest_matches(stored: str, current: str) -> bool:
    """Return whether the digests are equal or, if `stored` is partial, `current` has all its hashes."""
    if stored.endswith(_PARTIAL_SUFFIX):
        return set(stored.split()[:-1]) <= set(current.split())
    return stored == current


def _hash_statements(statements: Iterable[ast.stmt], version: tuple[int, int]) -> str:
    hashes = {sha256(unparse_as(node, version).encode()).hexdigest()[:12] for node in statements}
    return " ".join(sorted(hashes))


def _select_statements(name: str, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Return the `statements` that `name` depends on, without `output` members unless they are referenced.

    Unless the code reads docstrings, they and `pass` are removed from the selected definitions in place.
    """
    selected = _find_dependencies(name, [_remove_output(node) for node in statements])
    if name != "output" and "output" in _find_references(selected):
        selected = _find_dependencies(name, statements)
    if not {"__doc__", "getdoc"} & _find_references(selected):
        for node in [node for root in selected for node in ast.walk(root) if isinstance(node, _DEFINITIONS)]:
            body = node.body if ast.get_docstring(node, clean=False) is None else node.body[1:]
            node.body = [child for child in body if not isinstance(child, ast.Pass)]
    return selected


def _remove_output(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.ClassDef):
        statement = copy.copy(statement)
        statement.body = [child for child in statement.body if _find_bound_names(child) != {"output"}]
    return statement


def _find_dependencies(name: str, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Return the `statements` that bind `name` or, transitively, a name that those reference."""
    aliases = (node for root in statements for node in ast.walk(root) if isinstance(node, ast.alias))
    original_names = {alias.asname: alias.name for alias in aliases if alias.asname}
    names: set[str] = set()
    references, selected = {name}, []
    while references - names:
        names |= references
        selected = [node for node in statements if _find_bound_names(node) & names]
        references = _find_references(selected)
        references |= {original_names[alias] for alias in (references | names) & original_names.keys()}
    return selected


def _find_references(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = [node for root in statements for node in ast.walk(root)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _find_bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` defines, assigns or mutates, by the rules of legacy digests."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    match statement:
        case ast.Assign(targets=targets):
            pass
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
            targets = [target]
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method)) if method.attr in _CONTAINER_METHODS:
            targets = [method.value]
        case ast.If(test=test) if "__name__" in ast.unparse(test):
            return set()
        case _:
            children = (child for field in _BLOCK_FIELDS for child in getattr(statement, field, ()))
            return {name for child in children for name in _find_bound_names(child)}
    return {node.id for root in targets for node in ast.walk(root) if isinstance(node, ast.Name)}
