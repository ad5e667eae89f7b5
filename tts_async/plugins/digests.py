"""Compute and compare the digests that tell whether a user's method or policy has changed.

A digest is `v2:HASH`, followed by the legacy digests of the same code, each after a `|`. Those let it be
compared with the digest in an older run without the source file, as `merge` and `drop --undo` must.
"""

import ast
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from tts_async.plugins.dependencies import Statement, select_statements
from tts_async.plugins.legacy_digests import compute_legacy_digests, legacy_digest_matches
from tts_async.plugins.serialization import serialize_node

_PREFIX = "v2:"


def compute_digest(file: Path, name: str, member: str | None = None) -> str:
    """Return the digest of all code that can affect `name` in `file`, or only the `member` of that class.

    Comments, layout, docstrings and credentials are excluded, and so is `output` unless it is requested.
    """
    code_hash = _hash_statements(select_statements(file, name, member))
    return "|".join([_PREFIX + code_hash, *compute_legacy_digests(file, name, member)])


def split_digest(digest: str) -> tuple[str, list[str]]:
    """Return the hash in a result of `compute_digest`, and its legacy digests, one per f-string style."""
    code_hash, *legacy_digests = digest.split("|")
    return code_hash, legacy_digests


def digest_matches(stored: str, current: str) -> bool:
    """Return whether the digest `current` describes the same code as `stored`, which may be a legacy one.

    A partial `stored` digest matches if `current` covers all its statements.
    """
    code_hash, legacy_digests = split_digest(current)
    if stored.startswith(_PREFIX):
        return split_digest(stored)[0] == code_hash
    return any(legacy_digest_matches(stored, digest) for digest in legacy_digests or [current])


def _offers_tools(statement: Statement) -> bool:
    """Return whether `statement` calls `using(tools=...)`, which sends docstrings to the model."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", None) == "using"
        and any(keyword.arg == "tools" for keyword in node.keywords)
        for node in ast.walk(statement.node)
    )


def _may_read_docstrings(statements: Sequence[Statement]) -> bool:
    """Return whether `statements` may put a docstring into a prompt."""
    references = {name.lstrip(".") for statement in statements for name in statement.references}
    return bool(references & {"__doc__", "getdoc"}) or any(map(_offers_tools, statements))


def _find_rebound_names(texts: dict[Statement, str]) -> set[str]:
    """Return the names that statements with different `texts` bind, so that their order matters."""
    definitions = defaultdict(set)
    for statement, text in texts.items():
        for name in filter(str.isidentifier, statement.bound_names):
            definitions[name].add(text)
    return {name for name, versions in definitions.items() if len(versions) > 1}


def _hash_statements(statements: Sequence[Statement]) -> str:
    """Hash `statements` so that definitions can be reordered, except across a side effect or a rebinding."""
    keep_docstrings = _may_read_docstrings(statements)
    texts = {
        statement: serialize_node([statement.node], docstrings=keep_docstrings) for statement in statements
    }
    rebound_names = _find_rebound_names(texts)
    lines: list[str] = []
    unordered: set[str] = set()
    for statement, text in texts.items():
        if text == "[]":  # A docstring or `pass`.
            continue
        if statement.has_side_effects or rebound_names & statement.bound_names:
            lines += [*sorted(unordered), "", text, ""]
            unordered.clear()
        else:
            unordered.add(text)
    return sha256("\n".join([*lines, *sorted(unordered)]).encode()).hexdigest()[:32]
