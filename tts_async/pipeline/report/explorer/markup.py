"""Converts the Markdown and LaTeX in model text to HTML and MathML.

The text can produce only formatting, such as emphasis, lists and tables. `<` and `]` are masked before the
Markdown parser sees them, so it cannot produce a tag, link or image. As a second safeguard,
`static/markup.js` copies only allowlisted elements and attributes.
"""

import re
from collections.abc import Callable
from html import unescape
from typing import Any, Literal

from math_core import LatexError, LatexToMathML
from pyromark import Markdown, Options

from tts_async.pipeline.report.explorer.programs import Highlighter, find_language, is_bare_program

MAX_TEXT_LENGTH = 300_000  # A longer text is shown raw.
# The converter is recursive, and about 4,000 nested fractions overflow its stack. These limits prevent that.
# Macro definitions are rejected too, because they could multiply the depth.
_MAX_FORMULA_LENGTH = 6000
_MAX_COMMANDS = 800
_NESTING_CHARACTER = re.compile(r"[\\{^_]")
_MACRO_DEFINITION = re.compile(r"\\(?:[egx]?def|let|futurelet|(?:re)?newcommand|providecommand)(?![A-Za-z])")
# Unicode noncharacters, used as placeholders. A formula is replaced by its index between the first two.
_FORMULA_START, _FORMULA_END = "\ufdd0", "\ufdd1"
_MASKED_LESS_THAN, _MASKED_BRACKET, _MASKED_ASTERISK = "\ufdd2", "\ufdd3", "\ufdd4"
_PLACEHOLDER = re.compile("[\ufdd0-\ufdd4]")
# The asterisks in 2*3*4 are not emphasis.
_MULTIPLICATION = re.compile(r"\*(?<=[0-9A-Za-z)]\*)\*?(?=[0-9A-Za-z(])")


def _build_brace_pattern(max_depth: int) -> str:
    """Return a pattern for balanced braces on one line, with up to `max_depth` nested levels."""
    nested = f"|{_build_brace_pattern(max_depth - 1)}" if max_depth else ""
    return r"\{(?:[^{}\n]++" + nested + r")*+\}"


# Matching takes linear time: no body can contain its opening delimiter, and all quantifiers are possessive.
_CODE_OR_FORMULA = re.compile(
    # Code, and an escaped backslash or dollar sign. They are matched so that no formula starts inside them.
    r"```(?:[^`]++|`(?!``))*+(?:```|\Z)|``|`[^`\n]++`|\\[\\$]"
    # Formulas delimited by \[ \], \( \) and $$ $$.
    r"|\\\[(?P<brackets>(?:[^\\]++|\\[^\[\]])++)\\\]"
    r"|\\\((?P<parentheses>(?:[^\\]++|\\[^()])++)\\\)"
    r"|\$\$(?P<dollars>(?:[^$\\]++|\\.)++)\$\$"
    # Two prices are not a formula: they have a digit after the second $, or a space on only one side.
    # Despite such a space, it is a formula if it starts with a command, or with a space after no digit.
    r"|\$(?P<dollar>(?!\s)(?:[^$\\\n]++|\\.)++(?<!\s)|(?=\\|(?<!\d\$) )(?:[^$\\\n]++|\\.)++)\$(?!\d)"
    # Formulas with no delimiter: \boxed{...}, and display environments.
    rf"|\\boxed{_build_brace_pattern(4)}"
    r"|\\begin\{(?P<environment>(?:align|equation|gather)\*?)\}"
    r"(?:[^\\]++|\\(?!(?:begin|end)\{(?:align|equation|gather)\*?\}).)*+\\end\{(?P=environment)\}",
    re.DOTALL,
)
# The named groups of `_CODE_OR_FORMULA` whose formulas are displayed on a separate line.
_BLOCK_GROUPS = ("brackets", "dollars", "environment")
_MARKDOWN_PARSER = Markdown(options=Options.ENABLE_TABLES)
_CODE_BLOCK_HTML = re.compile(r'<pre><code(?: class="language-([^"]*+)")?>([^<]*+)</code></pre>')
_MATHML_CONVERTER = LatexToMathML(
    # Commands that are common in replies, but that the converter lacks.
    macros={
        **dict.fromkeys(("mbox", "hbox", "textnormal"), r"\text{#1}"),
        **dict.fromkeys(("dotsc", "dotso"), r"\ldots"),
        "fbox": r"\boxed{\text{#1}}",
    },
    allow_unreliable_rendering=True,
    fancy_error=False,
)
_EQUATION_TAG = re.compile(r"\\tag\*?\{([^{}]*)\}")
_WRAPPED_OPERATOR = re.compile(r"\\mathop\{(\\[a-z]+) ?\}")  # OCR tools write sums this way.
# An escaped character, which is skipped, or an inline formula delimited by $ $ or \( \).
_NESTED_FORMULA = re.compile(r"\\[\\$]|\$((?:[^$\\]++|\\.)++)\$|\\\(((?:[^\\]++|\\[^()])++)\\\)")


class TextTable:
    """The distinct texts of one JSON document, each with its HTML, and the formulas that they contain.

    Programs are shown as such only with a `highlighter`.
    """

    def __init__(self, highlighter: Highlighter | None = None) -> None:
        self._highlighter = highlighter
        self._text_indices: dict[tuple[str, str], int] = {}
        self._formula_indices: dict[str, int] = {}
        self._document: dict[str, list[Any]] = {"texts": [], "formulas": []}

    def add_text(self, text: str, *, syntax: Literal["markdown", "formula", "code"] = "markdown") -> int:
        """Add `text` unless it is present, and return its index.

        With the `syntax` "formula", as for a final answer, a `text` with LaTeX syntax is one undelimited
        formula. With "code", it is shown verbatim.
        """
        if (index := self._text_indices.get((text, syntax))) is None:
            index = self._text_indices[text, syntax] = len(self._text_indices)
            renderers: dict[str, Callable[[str], str | None]] = {
                "markdown": self._render_markdown,
                "formula": self._render_bare_formula,
                "code": self._render_code,
            }
            self._document["texts"].append((text, renderers[syntax](text)))
        return index

    def to_document(self) -> dict[str, list[Any]]:
        """Return `texts` as (source, HTML) and `formulas` as (source, MathML), with None if not rendered."""
        return self._document

    def _render_bare_formula(self, text: str) -> str | None:
        is_latex = _NESTING_CHARACTER.search(text) and not is_bare_program(text)
        return self._add_formula(text, text, is_block=False) if is_latex else None

    def _render_markdown(self, text: str) -> str | None:
        """Return `text` as HTML with a placeholder for each formula, or None if it is too long."""
        if len(text) > MAX_TEXT_LENGTH:
            return None
        text = _PLACEHOLDER.sub("\ufffd", text)
        if self._highlighter and is_bare_program(text):
            return self._render_code(text)
        text = _CODE_OR_FORMULA.sub(self._replace_formula, text)
        text = _MULTIPLICATION.sub(lambda match: _MASKED_ASTERISK * len(match[0]), text)
        html = _MARKDOWN_PARSER.html(text.replace("<", _MASKED_LESS_THAN).replace("]", _MASKED_BRACKET))
        html = (
            html.replace(_MASKED_LESS_THAN, "&lt;")
            .replace(_MASKED_BRACKET, "]")
            .replace(_MASKED_ASTERISK, "*")
        )
        return _CODE_BLOCK_HTML.sub(self._highlight_block, html)

    def _highlight_block(self, match: re.Match[str]) -> str:
        return self._render_code(unescape(match[2]), match[1] or "") or match[0]

    def _render_code(self, source: str, label: str = "") -> str | None:
        """Return `source` as a highlighted block, or None if it is no program in the language `label`."""
        if not (self._highlighter and (language := find_language(label, source))):
            return None
        return f"<pre><code>{self._highlighter.highlight_program(source, language)}</code></pre>"

    def _replace_formula(self, match: re.Match[str]) -> str:
        """Return a placeholder if `match` is a formula. Code and escaped characters stay unchanged."""
        source, group = match[0], match.lastgroup
        if group is None and not source.startswith(r"\boxed"):
            # In problems, two backticks are far more often LaTeX's opening quote than the start of code.
            return "“" if source == "``" else source
        latex = source if group in (None, "environment") else match[group or 0]
        return self._add_formula(source, latex, is_block=group in _BLOCK_GROUPS)

    def _add_formula(self, source: str, latex: str, *, is_block: bool) -> str:
        """Add the formula `latex`, which is written as `source` in the text, and return its placeholder."""
        if (index := self._formula_indices.get(source)) is None:
            index = self._formula_indices[source] = len(self._formula_indices)
            self._document["formulas"].append((source, _convert_to_mathml(latex, is_block)))
        return f"{_FORMULA_START}{index}{_FORMULA_END}"


def _convert_to_mathml(latex: str, is_block: bool) -> str | None:
    """Return `latex` as MathML, or None if it is invalid or could overflow the converter's stack."""
    is_too_large = len(latex) > _MAX_COMMANDS and (
        len(latex) > _MAX_FORMULA_LENGTH or len(_NESTING_CHARACTER.findall(latex)) > _MAX_COMMANDS
    )
    if is_too_large or _MACRO_DEFINITION.search(latex):
        return None
    # A nested formula can occur only inside \text{}. The converter needs that \text{} closed around it.
    latex = _NESTED_FORMULA.sub(
        lambda match: rf"}}{match[match.lastindex]}\text{{" if match.lastindex else match[0], latex
    )
    latex = _WRAPPED_OPERATOR.sub(r"\1 ", latex)
    latex = _EQUATION_TAG.sub(r"\\qquad\\text{(\1)}", latex)
    if "\\\\" in latex and "\\begin" not in latex and "\\substack" not in latex:
        latex = rf"\begin{{gathered}}{latex}\end{{gathered}}"  # Line breaks work only in an environment.
    try:
        return _MATHML_CONVERTER.convert_with_local_state(latex, displaystyle=is_block)
    except LatexError:
        return None
