"""The conversion of Markdown and LaTeX in model text."""

import json
import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tts_async.pipeline.report.explorer.markup import MAX_TEXT_LENGTH, TextTable

ALLOWED_TAGS = "p em strong code pre ul ol li blockquote hr br table thead tbody tr th td h[1-6]".replace(
    " ", "|"
)


def render_text(text):
    """Return the HTML of `text`, with each formula as "{kind source}". Kinds are raw, block and inline."""
    texts = TextTable()
    texts.add_text(text)
    document = texts.to_document()

    def describe_formula(match):
        source, mathml = document["formulas"][int(match[1])]
        kind = "raw" if not mathml else "block" if "display=" in mathml[:20] else "inline"
        return f"{{{kind} {source}}}"

    return re.sub("\ufdd0(\\d+)\ufdd1", describe_formula, document["texts"][0][1]).strip()


@pytest.mark.parametrize(
    ("text", "html"),
    [
        (r"**So** \(a_1 * b_2 < c\).", r"<strong>So</strong> {inline \(a_1 * b_2 < c\)}."),
        ("$x$ and $ y $", "{inline $x$} and {inline $ y $}"),
        ("\\[\n- x\n\n+ y\n\\]", "{block \\[\n- x\n\n+ y\n\\]}"),
        (r"$$x \tag{1}$$", r"{block $$x \tag{1}$$}"),
        (r"\[\text{if $x$ is} \mbox{odd}\]", r"{block \[\text{if $x$ is} \mbox{odd}\]}"),
        (r"It is \boxed{\frac{1}{2}}.", r"It is {inline \boxed{\frac{1}{2}}}."),
        (r"\begin{align*}a &= b\\c &= d\end{align*}", r"{block \begin{align*}a &= b\\c &= d\end{align*}}"),
        ("$ P$ and $ Q$, $\\pi $", "{inline $ P$} and {inline $ Q$}, {inline $\\pi $}"),
        ("5$ and 6$, $HOME or $PATH", "5$ and 6$, $HOME or $PATH"),
        (r"\(\mathop{\sum }\limits_k a \dotsc\)", r"{inline \(\mathop{\sum }\limits_k a \dotsc\)}"),
        (r"$\nosuch{x}$", r"{raw $\nosuch{x}$}"),
        ("It costs $5 and $6, or $5-$6.", "It costs $5 and $6, or $5-$6."),
        (r"\$5 or \$6", "$5 or $6"),
        ("2*3*4 and 2**3 + 4**2 and (a)*(b)*c", "2*3*4 and 2**3 + 4**2 and (a)*(b)*c"),
        ("`$x$` a<b and c>d", "<code>$x$</code> a&lt;b and c&gt;d"),
        ("``One'' and ``two''", "“One'' and “two''"),
        ("[a](http://b) ![c](d) <http://e>", "[a](http://b) ![c](d) &lt;http://e&gt;"),
        ("\ufdd07\ufdd1", "\ufffd7\ufffd"),
    ],
)
def test_formula_detection(text, html):
    assert render_text(text).replace("&#39;", "'") == f"<p>{html}</p>"


@pytest.mark.parametrize(
    ("latex", "expected"),
    [(r"\$15 - \$9 = \boxed{\$6}", "$15−$9=$6"), (r"\text{\$1, $x$, \$2}", "$1,x,$2")],
)
def test_formula_keeps_dollar_signs(latex, expected):
    texts = TextTable()
    texts.add_text(rf"\({latex}\)")
    ((_, mathml),) = texts.to_document()["formulas"]

    assert re.sub(r"<.*?>|\s", "", mathml) == expected


def test_code_keeps_dollar_signs():
    assert "echo $a$ x[0]" in render_text("```sh\necho $a$ x[0]\n```")


FRAGMENTS = [
    "<script>",
    "<img src=x>",
    "![a](b)",
    "[a]: b\n",
    "[a]",
    "&lt;b&gt;",
    '"',
    "<!--",
    "```",
    "$",
    "\\",
    "\n",
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "|-|\n", "* ", "> ", "\\text{", "}", "\\(", "\\)"]), max_size=14)
)
def test_text_cannot_inject_tags(fragments):
    texts = TextTable()
    texts.add_text("".join(fragments))
    ((_, html),), formulas = texts.to_document().values()

    assert "<" not in re.sub(rf'</?({ALLOWED_TAGS})( class="[^"<]*")?( /)?>', "", html)
    assert not re.search("<(?!/?m)", "".join(mathml or "" for _, mathml in formulas))


@pytest.mark.parametrize(
    "latex",
    [
        r"\frac{1}{" * 5000 + "x" + "}" * 5000,
        r"\sqrt" * 1100 + "2",
        r"\def\a#1{\a{#1#1}}\a{x}",
        r"\newcommand{\a}{\a\a}\a",
    ],
    ids=["fractions", "roots", "def", "newcommand"],
)
def test_unsafe_formula_stays_raw(latex):
    assert render_text(f"\\[{latex}\\]").startswith("<p>{raw ")


def test_deepest_allowed_formula_converts():
    assert render_text("$" + r"\sqrt" * 800 + "2$").startswith("<p>{inline ")


# If matching took quadratic time, each of these cases would take minutes.
@pytest.mark.parametrize(
    "delimiter", ["\\(", "\\[", "$a ", "\\boxed{", "\\begin{align}", "`a\n", "*a_ ", ">"]
)
def test_unclosed_delimiters_stay_text(delimiter):
    html = render_text(delimiter * (MAX_TEXT_LENGTH // len(delimiter)))

    assert "{inline" not in html and "{block" not in html


def test_oversized_text_is_not_rendered():
    texts = TextTable()
    texts.add_text(text := "*a* " * MAX_TEXT_LENGTH)

    assert texts.to_document()["texts"] == [(text, None)]


def test_real_replies_render_without_loss(shared):
    texts = TextTable()
    for line in (shared / "data/graded_math/math_cot_100.jsonl").read_text().splitlines():
        for text in json.loads(line)["response"]:
            texts.add_text(text)
    replies, formulas = texts.to_document().values()

    assert sum(mathml is None for _, mathml in formulas) < 0.005 * len(formulas)
    for text, html in replies:
        plain = unescape(re.sub("<.*?>", "", html))
        restored = re.sub("\ufdd0(\\d+)\ufdd1", lambda match: formulas[int(match[1])][0], plain)
        assert re.sub("[^A-Za-z]", "", restored) == re.sub("[^A-Za-z]", "", re.sub(r"```\w+", "", text))
