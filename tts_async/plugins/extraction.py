"""Turning a class or function of a script or notebook into the source of a self-contained module.

A job then refers to that module as to any file of custom code, so digests and grader processes apply to it.
"""

import ast
import inspect
import linecache
import re
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PosixPath
from types import FunctionType, ModuleType
from typing import Any

from tts_async.errors import InputError
from tts_async.plugins.credentials import find_secrets_in_code
from tts_async.plugins.modules import is_library_file

_MAX_VALUE_CHARACTERS = 1 << 20
_SOLUTION = 'Define it in a .py file, and name it as "file.py:name".'


def extract_module_source(definition: Any) -> str:
    """Return a module that defines `definition` and the current value of each variable that it uses.

    Raise InputError if some source is unavailable, a value has no literal, or the result has a credential.
    """
    name = getattr(definition, "__name__", "")
    if not (inspect.isclass(definition) or inspect.isfunction(definition)) or not name.isidentifier():
        raise InputError("Pass a class or a function defined with def, not a lambda or an instance.")
    builder = _ModuleBuilder()
    builder.add_name(name, definition)
    source = "\n\n".join(builder.statements) + "\n"
    if find_secrets_in_code(source):
        raise InputError(
            f"{name} uses a string that looks like a credential, and its code is saved to a file. "
            "Read the string from os.environ inside the function that needs it."
        )
    return source


class _ModuleBuilder:
    """The `statements` of a module, each after those that define the names that it uses."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self._values: dict[str, object] = {}

    def add_name(self, name: str, value: object) -> None:
        """Add the statements that bind `name` to `value`."""
        if name in self._values:
            if self._values[name] is not value:
                raise InputError(f"The code uses two different objects named {name}. Rename one of them.")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            self._add_module(name, value)
        elif import_statement := _format_import(value):
            self.statements.append(f"{import_statement} as {name}")
        elif (definition := _unwrap_definition(value)) and definition.__name__ == name:
            self._add_definition(definition)
        else:
            literal = self._format_value(name, value)
            if len(literal) > _MAX_VALUE_CHARACTERS:
                raise InputError(f"The code uses {name}, which is over 1 MB. Read it from a file instead.")
            self.statements.append(f"{name} = {literal}")

    def _add_module(self, name: str, module: ModuleType) -> None:
        if not _is_library(module):
            raise InputError(
                f"The code uses the module {name}, which is not installed. "
                f"Write `from {module.__name__} import NAME` for each name that it needs."
            )
        self.statements.append(f"import {module.__name__} as {name}")

    def _add_definition(self, definition: Any) -> None:
        node = _find_node(definition)
        source = ast.unparse(node)
        variables = _get_variables(definition)
        for name in sorted(set(_list_global_names(symtable.symtable(source, "<definition>", "exec")))):
            if name in variables and name != node.name:
                self.add_name(name, variables[name])
        # `import a` does not import a.b, which the code may use because the notebook imported it.
        attributes = {ast.unparse(child) for child in ast.walk(node) if isinstance(child, ast.Attribute)}
        for module_name in sorted(attributes & sys.modules.keys()):
            package = module_name.partition(".")[0]
            if self._values.get(package) is sys.modules[package]:
                self.statements.append(f"import {module_name}")
        self.statements.append(source)

    def _format_value(self, name: str, value: Any) -> str:
        """Return an expression for `value`, which is part of the variable `name`."""
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes, range):
            return repr(value)
        if kind is float:
            return f"float({str(value)!r})"
        if kind is dict:
            pairs = (": ".join(self._format_value(name, part) for part in pair) for pair in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind in (list, tuple, set, frozenset):
            items = [self._format_value(name, item) for item in value]
            if kind in (set, frozenset):  # The source must not depend on the hash seed.
                items.sort()
            return f"{kind.__name__}([{', '.join(items)}])"
        if kind is re.Pattern:
            self.add_name("re", re)
            return f"re.compile({value.pattern!r}, {int(value.flags)})"
        if kind is PosixPath:
            self.add_name("PosixPath", PosixPath)
            return f"PosixPath({str(value)!r})"
        if (definition := _unwrap_definition(value)) and definition.__name__.isidentifier():
            self.add_name(definition.__name__, value)
            return str(definition.__name__)
        raise InputError(
            f"The code uses {name}, whose {kind.__name__} cannot be saved as source. Create it inside a "
            "function, which @functools.cache can run once, or use strings, numbers, lists and dicts."
        )


def _is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return module.__name__ != "__main__" and (file is None or is_library_file(PosixPath(file)))


def _format_import(value: object) -> str | None:
    """Return the statement that imports `value` from a library, or None if there is none."""
    name = getattr(value, "__name__", None)
    # A bound built-in method, such as `random.random`, belongs to the module of its object's class.
    owner = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
    module = sys.modules.get(owner)
    if module and isinstance(name, str) and _is_library(module) and getattr(module, name, None) is value:
        return f"from {owner} import {name}"
    return None


def _unwrap_definition(value: Any) -> Any:
    """Return the class or the undecorated function that `value` is, or None."""
    value = inspect.unwrap(value) if callable(value) else value
    return value if inspect.isclass(value) or inspect.isfunction(value) else None


def _list_functions(definition: Any) -> list[FunctionType]:
    """Return `definition` if it is a function, and otherwise the functions written in its body."""
    if inspect.isfunction(definition):
        return [definition]
    members = (getattr(member, "fget", member) for member in vars(definition).values())
    return [
        function
        for function in map(_unwrap_definition, members)
        if inspect.isfunction(function)
        and function.__code__.co_qualname.startswith(f"{definition.__qualname__}.")
    ]


def _find_node(definition: Any) -> ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef:
    """Return the statement that created `definition`. `inspect.getsource` cannot find a notebook's class."""
    line = getattr(definition, "__firstlineno__", None) or definition.__code__.co_firstlineno
    for file in _list_candidate_files(definition):
        if definition.__name__ not in (source := "".join(linecache.getlines(file))):
            continue
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(source)):
                if (
                    isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
                    and node.name == definition.__name__
                    and line == min(part.lineno for part in (node, *node.decorator_list))
                ):
                    return node
    raise InputError(f"The source of {definition.__name__} is not available. {_SOLUTION}")


def _list_candidate_files(definition: Any) -> list[str]:
    """Return the names of the files or notebook cells that may contain the source of `definition`."""
    if functions := _list_functions(definition):
        return list(dict.fromkeys(function.__code__.co_filename for function in functions))
    module_file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return [module_file] if module_file else list(reversed(linecache.cache))  # Cells, latest first.


def _get_variables(definition: Any) -> Mapping[str, object]:
    """Return the global and enclosing variables that the code of `definition` can read."""
    variables = dict(getattr(sys.modules.get(definition.__module__), "__dict__", {}))
    functions = _list_functions(definition)
    variables |= functions[0].__globals__ if functions else {}
    variables |= {base.__name__: base for base in getattr(definition, "__bases__", ())}
    for function in functions:
        variables |= inspect.getclosurevars(function).nonlocals
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _list_global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _list_global_names(child)
