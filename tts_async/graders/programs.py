"""Finding the program in a reply, and its canonical form. Nothing here executes it.

`normalize_program` parses Python, so it can also ignore the names of variables. Imported programs use
`digest_program` instead, because they are in any language and too many to parse.
"""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from hashlib import blake2b
from textwrap import dedent
from typing import NamedTuple

from tts_async.graders.layout import normalize_layout

# It captures the indentation, the opening fence, the language label, the lines and any closing fence.
_CODE_BLOCK = re.compile(
    r"^( *+)(`{3,}+)([^\s`]*+)[^\n`]*+\n((?:(?! *+\2)[^\n]*+\n?)*+) *+(\2)?", re.MULTILINE
)
_PYTHON_LABELS = ("python", "python3", "py")
_OUTPUT_LABELS = ("text", "plaintext", "output", "console", "bash", "sh", "shell")
# What distinguishes a solution from an example of its use.
_SOLUTION = re.compile(r"^ *+(?:def|class|return) |\binput\(|\bstdin\b|\bopen\(0", re.MULTILINE)
_STATEMENT = re.compile(rf"{_SOLUTION.pattern}|^(?:import|from) |\bprint\(", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:def|class) (\w++)", re.MULTILINE)
_CALL = re.compile(r"(?<![\w.])(?<!def )(\w++)\(")
_TEST_NAME = re.compile(r"(?:run_)?[tT]est|check(?:_solution)?$")
_NAME_READERS = {"eval", "exec", "locals", "vars"}  # They can read a variable through a string.
# The field of each syntax node that holds a variable's name.
_NAME_FIELDS: dict[type, str] = {
    ast.Name: "id",
    ast.arg: "arg",
    ast.ExceptHandler: "name",
    ast.MatchAs: "name",
    ast.MatchStar: "name",
    ast.MatchMapping: "rest",
}
# These patterns capture a string or a comment. Each alternative starts with a literal, so that `re` skips
# other text quickly, and an unterminated one matches too, so that no text is scanned twice.
_DOUBLE_QUOTED = r'"(?:[^"\\\n]++|\\.)*+"?'
_SINGLE_QUOTED_END = r"(?:[^'\\\n]++|\\.)*+'?"
_PYTHON_TOKEN = re.compile(
    rf"""(\"\"\".*?(?:\"\"\"|\Z)|\'\'\'.*?(?:\'\'\'|\Z)|{_DOUBLE_QUOTED}|'{_SINGLE_QUOTED_END}|#[^\n]*+)""",
    re.DOTALL,
)
# The apostrophes in Verilog's 1'b0 and in Rust's &'a start no string.
_C_TOKEN = re.compile(
    rf"({_DOUBLE_QUOTED}|'(?<![\w&<]'){_SINGLE_QUOTED_END}|//[^\n]*+|/\*.*?(?:\*/|\Z))", re.DOTALL
)
_INDENTATION = re.compile(rb"\n[ \t]*+(?=\S)")


class CodeBlock(NamedTuple):
    label: str  # The language after its opening fence, in lower case.
    source: str


def extract_program(text: str, finish_reason: str | None) -> str | None:
    """Return the program among the code blocks of `text`, or `text` itself if it is bare code.

    A program that the token limit cut off is not an answer.
    """
    is_truncated = finish_reason == "length"
    block = find_program_block(text, allow_unclosed=not is_truncated)
    if block and block.label not in _OUTPUT_LABELS:
        return block.source.strip("\n").rstrip()
    return text.strip("\n").rstrip() if not is_truncated and _STATEMENT.search(text) else None


def find_program_block(text: str, allow_unclosed: bool) -> CodeBlock | None:
    """Return the last solution among the code blocks of `text`, after the earlier blocks that it needs.

    Graders, metrics and the report all use this rule. `allow_unclosed` includes a block that `text` cuts off.
    """
    blocks = list(_iter_code_blocks(text, allow_unclosed)) if "```" in text else []
    if len(blocks) < 2:
        return blocks[0] if blocks else None
    index = max(reversed(range(len(blocks))), key=lambda index: _rank_block(blocks[index]))
    earlier_sources = [block.source for block in blocks[:index] if block.label not in _OUTPUT_LABELS]
    return CodeBlock(blocks[index].label, _prepend_definitions(blocks[index].source, earlier_sources))


def _iter_code_blocks(text: str, allow_unclosed: bool) -> Iterator[CodeBlock]:
    for indentation, fence, label, source, closing_fence in _CODE_BLOCK.findall(text):
        if not closing_fence and source.rstrip().endswith(fence):  # The fence follows the last statement.
            source, closing_fence, _ = source.rpartition(fence)
        if source.strip() and (closing_fence or allow_unclosed):
            yield CodeBlock(label.lower(), dedent(source) if indentation else source)


def _rank_block(block: CodeBlock) -> tuple[bool, ...]:
    """Return a key that is highest for the block that is most likely to be a reply's program."""
    is_solution = bool(_SOLUTION.search(block.source)) and not _is_test_block(block.source)
    return block.label not in _OUTPUT_LABELS, is_solution, block.label in _PYTHON_LABELS


def _is_test_block(body: str) -> bool:
    """Return whether the code block `body` has assertions, and defines nothing but tests."""
    names = _DEFINITION.findall(body)
    return "assert" in body and bool(names) and all(_TEST_NAME.match(name) for name in names)


def _prepend_definitions(program: str, earlier_blocks: list[str]) -> str:
    """Return `program` after those of `earlier_blocks` that define a function or class that it lacks."""
    if program[:1].isspace():  # A function body continues the question.
        return program
    parts = [program]
    defined_names, called_names = set(_DEFINITION.findall(program)), set(_CALL.findall(program))
    for body in reversed(earlier_blocks):
        names = set(_DEFINITION.findall(body))
        # A block that shares a definition with `program` is an earlier draft of it.
        if names & called_names and not names & defined_names:
            parts.append(body)
            defined_names |= names
            called_names.update(_CALL.findall(body))
    return "\n".join(reversed(parts))


def normalize_answer(final: str) -> str:
    """Return `final` without the differences of layout that its kind ignores, whether a program or a text."""
    return normalize_program(final) if "\n" in final and _SOLUTION.search(final) else normalize_layout(final)


def normalize_program(source: str) -> str:
    """Return `source` without comments, docstrings and formatting, and with its local variables numbered.

    Text that is not valid Python loses only its blank lines and trailing spaces.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            source = dedent(source)
            tree = ast.parse(source)
            fixed_names = set(_iter_fixed_names(symtable.symtable(source, "<program>", "exec")))
        nodes_by_statement = [list(ast.walk(statement)) for statement in tree.body]
        for node in (tree, *(node for nodes in nodes_by_statement for node in nodes)):
            if isinstance(node, ast.keyword) and node.arg:
                fixed_names.add(node.arg)
            elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                node.body = [statement for statement in node.body if not _is_docstring(statement)] or [
                    ast.Pass()
                ]
        if fixed_names.isdisjoint(_NAME_READERS):
            for nodes in nodes_by_statement:
                _rename_variables(nodes, fixed_names)
        return ast.unparse(tree)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return "\n".join(line.rstrip() for line in source.splitlines() if line.strip())


def is_program(text: str) -> bool:
    """Return whether `text` is mostly a Markdown code block, with no boxed answer after it."""
    start, stop = text.find("```"), text.rfind("\n```")
    return 2 * (stop - start) > len(text) and "\\boxed" not in text[stop:]


def digest_program(text: str) -> str | None:
    """Return a digest of the program block in `text`, or None if it has no code.

    Comments, docstrings, blank lines, and spaces outside strings and indentation do not change the digest.
    """
    if not (block := find_program_block(text, allow_unclosed=False)):
        return None
    pattern = _PYTHON_TOKEN if block.label in ("", *_PYTHON_LABELS) else _C_TOKEN
    parts = pattern.split(f"\n{block.source}\n")
    for index in range(1, len(parts), 2):
        token = parts[index]
        is_ignored = token[0] in "#/" or (
            token.startswith(('"""', "'''")) and _is_string_statement(parts[index - 1], parts[index + 1])
        )
        parts[index] = "" if is_ignored else token.replace(" ", "\0")
    code = "".join(parts).encode()
    if not (lines := code.translate(None, b" \t").split()):
        return None
    content = b"\n".join(lines) + b"".join(_INDENTATION.findall(code))
    return f"program {blake2b(content, digest_size=8).hexdigest()}"


def _is_string_statement(before: str, after: str) -> bool:
    """Return whether the string between the code `before` and `after` is a statement, like a docstring."""
    is_alone = before.rstrip(" \t").endswith("\n") and after.lstrip(" \t\r").startswith("\n")
    return is_alone and not before.rstrip().endswith(("(", "[", ",", "\\"))


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _iter_fixed_names(table: symtable.SymbolTable) -> Iterator[str]:
    """Yield the names in `table` and its nested scopes that are anything but a function's variables."""
    is_function = table.get_type() == symtable.SymbolTableType.FUNCTION
    for symbol in table.get_symbols():
        if not is_function or symbol.is_global() or symbol.is_imported() or symbol.is_namespace():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _iter_fixed_names(child)


def _rename_variables(nodes: list[ast.AST], fixed_names: set[str]) -> None:
    """Number the variables in `nodes`, other than `fixed_names`, in order of appearance."""
    new_names: dict[str, str] = {}

    def get_new_name(name: str) -> str:
        return name if name in fixed_names else new_names.setdefault(name, f"_v{len(new_names)}")

    for node in nodes:
        if (field := _NAME_FIELDS.get(type(node))) and (name := getattr(node, field)):
            setattr(node, field, get_new_name(name))
        elif isinstance(node, ast.Nonlocal):
            node.names = list(map(get_new_name, node.names))
