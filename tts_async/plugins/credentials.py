"""Find and redact the credentials in the string literals of users' code."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tts_async.errors import InputError
from tts_async.plugins.modules import parse_modules
from tts_async.utils.redaction import find_secrets, redact_settings


def find_secrets_in_code(code: str | bytes) -> set[str]:
    with suppress(SyntaxError, ValueError):
        literals = _find_string_literals(ast.parse(code), legacy=False)
        return {secret for literal, name in literals for secret in find_secrets(literal.value, name)}
    return set()


def find_secrets_in_file(file: Path) -> set[str]:
    """Return the credentials in `file` and in the user's modules that it imports."""
    with suppress(OSError, InputError):
        return {secret for path in parse_modules(file) for secret in find_secrets_in_code(path.read_bytes())}
    return set()


def redact_credentials(tree: ast.Module, *, legacy: bool = False) -> ast.Module:
    """Replace the credentials in `tree` in place. With `legacy`, only those that legacy digests exclude."""
    for literal, name in _find_string_literals(tree, legacy=legacy):
        literal.value = redact_settings(literal.value, name)
    return tree


def _find_string_literals(tree: ast.AST, *, legacy: bool) -> Iterator[tuple[ast.Constant, str]]:
    """Yield each string literal with the name of the variable, argument or key that it is assigned to."""
    names: dict[ast.AST | None, str] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                # The last component of the target: `key` for `key`, `a.key` and `a["key"]`.
                names[value] = ast.unparse(target).strip("]'").rpartition("'")[2].rpartition(".")[2]
            case ast.keyword(arg=str(name), value=value):
                names[value] = name
            case ast.Call(
                func=ast.Attribute(attr="setdefault" | "putenv" | "getenv" | "get"),
                args=[ast.Constant(value=str(name)), value],
            ) if not legacy:
                names[value] = name
            case ast.Dict(keys=keys, values=values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant):
                        names[value] = str(key.value)
            case ast.Constant(value=str()):
                yield node, names.get(node, "")
