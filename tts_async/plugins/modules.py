"""Find and parse the user's modules that a file imports."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from hashlib import sha256
from importlib.machinery import PathFinder
from pathlib import Path

from tts_async.errors import InputError

_LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


def hash_source_files(file: Path) -> str:
    """Return a hash of the bytes of `file` and of the user's modules that it imports."""
    return sha256(b"\0".join(path.read_bytes() for path in parse_modules(file))).hexdigest()


def parse_modules(file: Path) -> dict[Path, ast.Module]:
    """Parse `file` and the user's modules that it imports transitively, in breadth-first order."""
    modules: dict[Path, ast.Module] = {}
    queue = [file]
    while queue:
        if (path := queue.pop(0)) not in modules:
            modules[path] = parse_file(path)
            queue += find_imported_files(path, modules[path])
    return modules


def is_library_file(path: Path) -> bool:
    """Return whether `path` belongs to the standard library, an installed package or this package."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


def parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: SyntaxError: {error}\nCorrect the file and run again.") from None


def find_imported_files(path: Path, tree: ast.AST) -> Iterator[Path]:
    """Yield the user's files that are imported anywhere in `tree`, which is part of the file at `path`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            # `level` is the number of leading dots of a relative import, and 0 for an absolute one.
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            is_relative = 0 < level <= len(path.parents)
            search_paths = [str(path.parents[level - 1])] if is_relative else [str(path.parent), *sys.path]
            for alias in node.names:
                dotted_name = f"{package}.{alias.name}" if package else alias.name
                yield from _resolve_import(dotted_name.split("."), search_paths)


def _resolve_import(name_parts: list[str], search_paths: Iterable[str]) -> Iterator[Path]:
    """Yield the files of a dotted name's packages and module, unless they belong to a library."""
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name_parts[0], list(search_paths)) if name_parts else None
    if spec is None:
        return
    if spec.origin:
        path = Path(spec.origin)
        if path.suffix != ".py" or is_library_file(path):
            return
        yield path
    yield from _resolve_import(name_parts[1:], spec.submodule_search_locations or ())
