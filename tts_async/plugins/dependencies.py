"""Select the module-level statements that can affect a user's method or policy.

A statement is selected unless it only binds names that no selected statement references. Names are
matched across all of the user's modules without resolving scopes, which can select too much.
"""

import ast
import copy
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from tts_async.plugins.credentials import redact_credentials
from tts_async.plugins.modules import find_imported_files, parse_file
from tts_async.plugins.statements import (
    ALL_MEMBERS,
    ALL_NAMES,
    PURE_CALLABLES,
    find_bound_names,
    find_references,
    get_last_identifier,
    has_side_effects,
    uses_metaclass,
)


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement of the user's code, with the properties that decide whether it is selected."""

    node: ast.stmt
    bound_names: Set[str]  # A reference to any of these selects the statement.
    references: Set[str]
    has_side_effects: bool


def select_statements(file: Path, name: str, member: str | None = None) -> list[Statement]:
    """Return the statements that can affect `name` in `file`, or only its `member`, in execution order.

    The `output` members of classes are excluded unless they are requested or referenced.
    """
    visited: set[Path] = set()
    nodes = list(_load_statements(file, visited))
    if member != "output":
        without_output = [(path, _remove_output(node)) for path, node in nodes]
        selected = _Program(file, visited, without_output).select(name, member)
        if name != "output" and not any(".output" in statement.references for statement in selected):
            return selected
    return _Program(file, visited, nodes).select(name, member)


class _Program:
    """The classified top-level statements of `entry_file` and of the modules that it imports."""

    def __init__(self, entry_file: Path, files: Set[Path], nodes: Sequence[tuple[Path, ast.stmt]]) -> None:
        descendants = [child for _, node in nodes for child in ast.walk(node)]
        aliases = [node for node in descendants if isinstance(node, ast.alias) and node.asname]
        classes = [node for node in descendants if isinstance(node, ast.ClassDef)]
        function_names = {node.name for node in descendants if isinstance(node, ast.FunctionDef)}
        user_names = {str(alias.asname) for alias in aliases} | {node.name for node in classes}
        for _, node in nodes:
            if not _is_import(node):
                user_names |= find_bound_names(node)

        self._module_names = _find_module_names(files - {entry_file}, aliases)
        # A name that the user defines may shadow the pure library function of the same name.
        self._pure_callables = PURE_CALLABLES - user_names - function_names
        # If any class runs code when it is subclassed, every class of the user is assumed to.
        has_hooks = "__init_subclass__" in function_names or any(map(uses_metaclass, classes))
        self._hooked_classes = user_names if has_hooks else set()
        self._stateless_names = _find_stateless_names(nodes)
        self._statements = [
            statement
            for path, node in nodes
            for statement in self._classify_top_level(node, is_imported=path != entry_file)
        ]

    def select(self, name: str, member: str | None) -> list[Statement]:
        """Return the statements that can affect `name`, or only its `member` if that is given.

        A name that starts with a dot, such as ".start", stands for an attribute of any object.
        """
        if member is None:
            return _find_reachable(self._statements, {name})
        # The class and its bases count without their bodies, whose members are selected one by one.
        bodies: dict[Statement, list[ast.stmt]] = {}
        for statement in self._statements:
            if isinstance(node := statement.node, ast.ClassDef):
                header = replace(self._classify(_replace_body(node, [])), bound_names=statement.bound_names)
                bodies[header] = node.body
            else:
                bodies[statement] = []
        hierarchy = _find_reachable(list(bodies), {name}, side_effects=False)
        members = [self._classify_member(node) for header in hierarchy for node in bodies[header]]
        roots = {f".{member}", ".__init__", ".__post_init__", ".__new__", ".__getattr__"}
        return [*hierarchy, *_find_reachable([*self._statements, *members], roots)]

    def _classify(self, node: ast.stmt) -> Statement:
        return Statement(
            node,
            find_bound_names(node),
            find_references(node, self._module_names),
            has_side_effects(node, self._pure_callables, self._hooked_classes, self._stateless_names),
        )

    def _classify_member(self, node: ast.stmt) -> Statement:
        """Classify a statement in a class body, which `name`, `.name` or ALL_MEMBERS can select."""
        statement = self._classify(node)
        attributes = {f".{name}" for name in statement.bound_names}
        return replace(statement, bound_names={*statement.bound_names, *attributes, ALL_MEMBERS})

    def _classify_top_level(self, node: ast.stmt, *, is_imported: bool) -> Iterator[Statement]:
        """Yield the classified `node`, preceded by any side effects in its body if it is a class.

        If it `is_imported` from another module, an attribute reference such as `module.name` also selects it.
        """
        statement = self._classify(node)
        if isinstance(node, ast.ClassDef) and not self._classify(_replace_body(node, [])).has_side_effects:
            # A side effect in the body of an unrelated class counts without the rest of that class.
            for member in _find_reachable([self._classify(child) for child in node.body], set()):
                yield replace(member, bound_names=set(), has_side_effects=True)
            statement = replace(statement, has_side_effects=False)
        attributes = {f".{name}" for name in statement.bound_names if is_imported}
        yield replace(statement, bound_names={*statement.bound_names, *attributes, ALL_NAMES})


def _find_module_names(files: Set[Path], aliases: Iterable[ast.alias]) -> set[str]:
    """Return the names by which code can refer to the modules in `files`, including import `aliases`."""
    names = {path.parent.name if path.stem == "__init__" else path.stem for path in files}
    return names | {str(alias.asname) for alias in aliases if alias.name.rpartition(".")[2] in names}


def _find_reachable(
    statements: Sequence[Statement], roots: Set[str], *, side_effects: bool = True
) -> list[Statement]:
    """Return the `statements` that bind a name in `roots`, and all that they depend on transitively.

    With `side_effects`, every statement that has side effects is included too, with its dependencies.
    """
    names = set(roots)
    while True:
        selected = [
            statement
            for statement in statements
            if (side_effects and statement.has_side_effects) or not names.isdisjoint(statement.bound_names)
        ]
        references = {name for statement in selected for name in statement.references}
        if references <= names:
            return selected
        names |= references


def _find_stateless_names(nodes: Iterable[tuple[Path, ast.stmt]]) -> set[str]:
    """Return the names that are bound only to libraries or literals, and so hold no mutable user state."""
    stateless_names: set[str] = set()
    other_names: set[str] = set()
    for path, node in nodes:
        is_literal = isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant)
        is_library = _is_import(node) and not any(find_imported_files(path, node))
        (stateless_names if is_literal or is_library else other_names).update(find_bound_names(node))
    return stateless_names - other_names


def _load_statements(file: Path, visited: set[Path]) -> Iterator[tuple[Path, ast.stmt]]:
    """Yield the top-level statements of `file`, each after those of the user's modules that it imports."""
    visited.add(file)
    for node in _normalize_statements(redact_credentials(parse_file(file)).body):
        for path in find_imported_files(file, node):
            if path not in visited:
                yield from _load_statements(path, visited)
        yield file, node


def _normalize_statements(nodes: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Drop the blocks that do not run on import, and split imports into one statement per name."""
    for node in nodes:
        match node:
            case ast.If() if _is_false_on_import(node.test):
                yield from _normalize_statements(node.orelse)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    single_import = copy.copy(node)
                    single_import.names = [alias]
                    yield single_import
            case _:
                yield node


def _is_false_on_import(test: ast.expr) -> bool:
    """Return whether the condition `test` requires `__name__ == "__main__"` or `TYPE_CHECKING`."""
    match test:
        case ast.BoolOp(op=ast.And(), values=operands):
            return any(map(_is_false_on_import, operands))
        case ast.Compare(left=left, ops=[ast.Eq() | ast.In()], comparators=[right]):
            has_main = any(getattr(node, "value", None) == "__main__" for node in ast.walk(test))
            return has_main and "__name__" in (get_last_identifier(left), get_last_identifier(right))
    return get_last_identifier(test) == "TYPE_CHECKING"


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _remove_output(node: ast.stmt) -> ast.stmt:
    """Return `node` without its `output` member if it is a class, and otherwise unchanged."""
    if not isinstance(node, ast.ClassDef):
        return node
    return _replace_body(node, [child for child in node.body if find_bound_names(child) != {"output"}])


def _replace_body(node: ast.ClassDef, body: list[ast.stmt]) -> ast.ClassDef:
    node = copy.copy(node)
    node.body = body
    return node
