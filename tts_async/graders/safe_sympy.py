"""A guard that prevents SymPy from executing code in a reply.

`parse_expr` and `sympify` convert a string to Python and `eval` it. Reasoning Gym passes them whole answers,
and Math-Verify's parser passes fragments. Every such string goes through `stringify_expr`, so the guard
replaces that function.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_FUNCTIONS = r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi|oo"
# Arithmetic only: no quotes, square brackets, attribute access or other names.
_FORMULA = re.compile(
    rf"(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?+(?![\w.])|(?:{_FUNCTIONS}|[A-Za-z]\d*+)(?![\w.])|[-+*/^(),\s])*+",
    re.ASCII,
)


@contextmanager
def restrict_sympy_to_formulas() -> Iterator[None]:
    """Within this context, make SymPy raise ValueError for any string that is not a plain formula."""
    from sympy.parsing import sympy_parser

    original_stringify = sympy_parser.stringify_expr

    def stringify_formula(text: str, *arguments: Any) -> Any:
        # A bare identifier calls nothing, and SymPy parses some while it imports its modules.
        if not (text.isidentifier() or _FORMULA.fullmatch(text)):
            raise ValueError("not a plain formula")
        return original_stringify(text, *arguments)

    sympy_parser.stringify_expr = stringify_formula
    try:
        yield
    finally:
        sympy_parser.stringify_expr = original_stringify
