"""Finding, highlighting and comparing the programs in replies."""

import re
from html import unescape

import pytest

from tts_async.graders.programs import digest_program, extract_program
from tts_async.pipeline.report.explorer import programs
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.pipeline.report.explorer.programs import Highlighter, diff_programs, find_program

SOURCE = '# Costs $1 or $2.\nimport os\n\ndef f(a):\n    return a[0] * "</span><img src=x> &amp;"\n'


def render_html(text, highlighter=None):
    texts = TextTable(highlighter or Highlighter())
    texts.add_text(text)
    return texts.to_document()["texts"][0][1]


@pytest.mark.parametrize(
    "template", ["{}", "So:\n```python\n{}```", "```\n{}```\nDone.", "Cut off:\n```py\n{}"]
)
def test_program_is_found_and_highlighted_without_changing_its_text(template):
    text = template.format(SOURCE)

    (code_html,) = re.findall("<pre><code>(.*)</code></pre>", render_html(text), re.DOTALL)

    assert find_program(text) == SOURCE
    assert '<span class="keyword">def</span>' in code_html
    assert (
        unescape(re.sub(r'<span class="\w+">|</span>', "", code_html)) == SOURCE and "<img" not in code_html
    )


@pytest.mark.parametrize(
    "text", ["from the sum we get\nimport duties of 5", "x = 3\nSo $x^2 = 9$.", "```\n1 2\n```"]
)
def test_prose_is_not_a_program(text):
    assert find_program(text) is None and "<span" not in render_html(text)


def test_shown_program_is_the_graded_and_digested_one():
    program = "```python\ndef f(): return 1\n```"
    text = (
        f"```python\ndef f(): return 'a longer draft'\n```\nBetter:\n{program}\nUse:\n```py\nprint(f())\n```"
    )
    assert find_program(text).strip() == extract_program(text, "stop") == "def f(): return 1"
    assert digest_program(text) == digest_program(program)


def test_programs_past_the_limit_are_shown_without_colours(monkeypatch):
    monkeypatch.setattr(programs, "MAX_HIGHLIGHTED_CHARACTERS", len(SOURCE) + 10)
    highlighter = Highlighter()

    first, repeated, other = (render_html(text, highlighter) for text in (SOURCE, SOURCE, f"{SOURCE}f(1)\n"))

    assert "<span" in first and repeated == first
    assert "<span" not in other and "&lt;img" in other


def test_diff_has_only_hunks():
    assert diff_programs("a\nb\n", "a\n--c") == "@@ -1,2 +1,2 @@\n a\n-b\n+--c"
    assert diff_programs("a\n", "a") == ""
    assert diff_programs("a\n" * 5000, "a") is None
