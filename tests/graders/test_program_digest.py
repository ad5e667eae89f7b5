import pytest

from tts_async.graders.programs import digest_program, is_program


def digest_code(code, language="python"):
    return digest_program(f"```{language}\n{code}\n```")


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("python", "def f():\n    return 1", 'def f( ):\r\n    """One."""\r\n\r\n    return  1  # It\'s 1.'),
        ("python", "x = 1", "'''A\nmodule.'''\nx=1\n    # Indented."),
        ("verilog", "a <= 1'b0;", "a <= 1'b0;  // Not 1'b1."),
        ("rust", "fn f(x: &'a str) {}", "fn f(x: &'a str) {} /* It's\nempty. */"),
    ],
)
def test_comments_and_layout_do_not_change_the_digest(language, first, second):
    assert digest_code(first, language) == digest_code(second, language) is not None


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("python", "if x:\n    f()\n    g()", "if x:\n    f()\ng()"),
        ("python", "print('a b')", "print('ab')"),
        ("python", "x = '#1'", "x = '#2'"),
        ("python", "x = 4 // 2", "x = 4 // 3"),
        ("python", 'ask(\n    """Be brief."""\n)', 'ask(\n    """Be thorough."""\n)'),
        ("text", "module m #(parameter N = 8);", "module m #(parameter N = 4);"),
        ("js", "get('a://b')", "get('a://c')"),
    ],
)
def test_code_and_strings_change_the_digest(language, first, second):
    assert digest_code(first, language) != digest_code(second, language)


def test_reply_is_a_program_if_most_of_it_is_code():
    block = "```python\n" + "total += 1\n" * 10 + "```"
    assert is_program(block) and is_program(f"Improved:\n{block}\nThe program failed evaluation.")
    assert not is_program(block + "\nSo the total is \\boxed{10}.")
    assert not is_program(block + "\nSome prose." * 20)
    assert not is_program("")


def test_text_without_code_has_no_digest():
    assert digest_code("# Only a comment.") is None
    assert digest_program("No code block.") is None
