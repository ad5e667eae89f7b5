"""Classify one statement: the names that it binds and references, and whether it has side effects."""

import ast
from collections.abc import Iterator, Set

# A reference to every top-level name, as `globals()` makes.
ALL_NAMES = "*"
# A reference to every class member, as `getattr(self, name)` makes. `.name` is a reference to one.
ALL_MEMBERS = ".*"

# Library functions, methods and decorators that only return a value. Any other call may have side effects.
# Stored digests depend on this set: adding a name changes the digest of code that calls it.
PURE_CALLABLES = frozenset(
    """
    bool dict float frozenset int len list max min object range set sorted str sum tuple zip enumerate
    classmethod staticmethod property setter abstractmethod override overload final
    cache lru_cache cached_property partial wraps contextmanager asynccontextmanager
    dataclass field Field namedtuple auto TypeVar NewType Counter defaultdict Fraction Decimal
    compile escape dedent Template format join lower upper replace split splitlines strip lstrip rstrip
    get getenv items keys values getLogger Path resolve with_name read_text loads
    """.split()  # noqa: SIM905
)


def walk_executed(node: ast.AST, *, class_bodies: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes that are evaluated when `node` is, which excludes function bodies and annotations.

    Without `class_bodies`, it also skips class bodies and comprehension targets, which bind names in their
    own scopes.
    """
    stack = [node]
    while stack:
        yield (node := stack.pop())
        skipped = {"annotation", "returns", "type_params"}
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        if is_function or (isinstance(node, ast.ClassDef) and not class_bodies):
            skipped.add("body")
        elif isinstance(node, ast.comprehension) and not class_bodies:
            skipped.add("target")
        for field, value in ast.iter_fields(node):
            if field not in skipped:
                children = value if isinstance(value, list) else [value]
                stack += [child for child in children if isinstance(child, ast.AST)]


def find_bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds or deletes in its own scope."""
    names = set()
    for node in walk_executed(statement, class_bodies=False):
        match node:
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
                names.add(name)
            case _ if isinstance(declared := getattr(node, "name", None), str):
                names.add(declared)  # `def`, `class`, `except ... as`, and capture patterns.
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        names.add("__doc__")
    return names


def find_references(statement: ast.stmt, module_names: Set[str]) -> set[str]:
    """Return the names that `statement` mentions, attributes as `.name`, including in function bodies.

    `module_names` are the names under which the user's modules are imported.
    """
    references = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(id=name):
                references.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                references.add(f".{name}")
        # Dynamic lookups can reach names that the source does not mention.
        match node:
            case (
                ast.Call(func=ast.Name(id="globals"))
                | ast.Call(func=ast.Name(id="eval" | "exec"), args=[_])
                | ast.Attribute(attr="__subclasses__" | "__globals__")
                | ast.Attribute(value=ast.Name(id="sys"), attr="modules")
            ):
                references.add(ALL_NAMES)
            case ast.Call(func=ast.Name(id="locals" | "vars"), args=[]) if node in walk_executed(statement):
                references.add(ALL_NAMES)
            case (
                ast.Call(func=ast.Name(id="getattr" | "vars"), args=[owner, *_])
                | ast.Attribute(value=owner, attr="__dict__")
            ):
                if get_last_identifier(owner) in module_names:
                    references.add(ALL_NAMES)
                elif get_last_identifier(owner) in ("self", "cls"):
                    references.add(ALL_MEMBERS)
    return references


def has_side_effects(
    statement: ast.stmt, pure_callables: Set[str], hooked_classes: Set[str], stateless_names: Set[str]
) -> bool:
    """Return whether executing `statement` may do more than bind names.

    Subclassing one of `hooked_classes` may run the user's metaclass or `__init_subclass__`. A decorator, or a
    call whose result is used, cannot change the user's globals if it mentions only `stateless_names`.
    """
    for node in walk_executed(statement):
        calls = [*getattr(node, "decorator_list", ())]
        match node:
            case ast.Call():
                calls.append(node)
            case ast.ClassDef() if uses_metaclass(node) or any(
                get_last_identifier(base) in hooked_classes for base in node.bases
            ):
                return True
            case ast.Expr(value=value) if not isinstance(value, ast.Constant):
                return True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return True
            case ast.AugAssign() | ast.With() | ast.Global() | ast.alias(name="*"):
                return True
        for call in calls:
            names = {child.id for child in ast.walk(call) if isinstance(child, ast.Name)}
            calls_result = isinstance(call, ast.Call) and isinstance(call.func, ast.Call)  # `partial(f)()`
            is_pure = get_last_identifier(call) in pure_callables and not calls_result
            if not is_pure and not names <= stateless_names:
                return True
    return False


def uses_metaclass(node: ast.ClassDef) -> bool:
    metaclasses = (keyword.value for keyword in node.keywords if keyword.arg == "metaclass")
    return any(get_last_identifier(metaclass) != "ABCMeta" for metaclass in metaclasses)


def get_last_identifier(node: ast.expr) -> str | None:
    """Return `b` for `b`, `a.b`, `a.b(...)` and `a.b[...]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return get_last_identifier(inner)
    return None
