import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tts_async.graders.amo import Amo
from tts_async.graders.arc import Arc
from tts_async.graders.choice import Choice
from tts_async.graders.final_answer import extract_final_answer
from tts_async.graders.games import Games
from tts_async.graders.judge import Judge
from tts_async.graders.layout import normalize_layout

EXTRACTORS = [
    extract_final_answer,
    Amo().extract,
    Choice(["2", "x"]).extract,
    Arc().extract,
    Games().extract,
    Judge().verdict,
]


@pytest.mark.parametrize(
    ("text", "final"),
    [
        (r"First \boxed{1}, but really \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"The roots are $\boxed{1}$ and $\boxed{2}$.", "1, 2"),
        (r"\boxed{7}, which I put in \boxed{} as asked.", "7"),
        (r"\boxed{7}. The answer is therefore correct.", "7"),
        ("Use <answer> tags: <answer>\n1 2\n3 4\n</answer>", "1 2\n3 4"),
        (r"<answer>$\boxed{5}$</answer>", "5"),
        ("The answer is 1050.", "1050"),
        ("The answer is 3.5. It took 2 steps.", "3.5"),
        ("The answer is 98 * 93 = 882.", "882"),
        ("The answer is 12, not 13.", "12"),
        ("The answer is 12. The answer is correct.", "12"),
        ("The answer is **9,054**.", "9,054"),
        ("**The answer is 9,054.**", "9,054"),
        ("**Final Answer:** $\\frac12$", r"\frac12"),
        ("Final answer:\n\n\\[\nx = 5\n\\]", "x = 5"),
        ("### Final Answer\n\n42 apples", "42 apples"),
        ("She has 3 + 4 = 7 left.\n#### 7", "7"),
        ("**9,054**", "9,054"),
        ("42", "42"),
        ("The answer is an integer. We get 6 * 7 = 42.", "42"),
        ("The answer is the empty set.", "the empty set"),
        ("So 42 * 25 = 1050", "1050"),
        ("It follows that the area is $2\\pi$.", r"2\pi"),
        (r"So \boxed{12}. Wait, I added wrongly. The final answer is 15.", "15"),
        (r"<answer>12</answer> Actually it is \boxed{15}.", "15"),
        (r"\boxed{\sqrt2}. As a decimal, the answer is 1.41.", r"\sqrt2"),
        (r"\boxed{12}. I find no error, so the answer is the one above.", "12"),
        (r"\[\boxed{2}\quad\text{or}\quad\boxed{3}\]", "2, 3"),
        (r"$x=\boxed{1}$, $y=\boxed{1}$, and $z=\boxed{2}$", "1, 1, 2"),
        ("<answer>7</answer> It stands between <answer> and </answer>, as asked.", "7"),
        (r"\boxed{12}. Candidate 2 made a mistake: its answer is 13.", "12"),
        ("<answer>and</answer>", "and"),
        ("**Answer.** 42", "42"),
        ("The answer is 42 (see above).", "42"),
        ("The answer is approximately 3.14.", "3.14"),
        ("The answer is $5. She pays with a $10 bill.", "$5"),
        ("If the answer is 12, we get a contradiction. So x = 13.", "13"),
        ("The previous answer is 12. That is wrong: 6 + 7 = 13.", "13"),
        ("Answer: 18\n\nLet me know if this answer is helpful!", "18"),
        ("The answer is 18. The answer is unique.", "18"),
        ("The answer is 18.\nVerify the answer: 18 * 2 = 36.", "18"),
        ("Therefore, she makes **$18** every day at the market.", "$18"),
        ("So she does not have 18 apples in the basket.", None),
        ("I cannot solve problem 3.", None),
        ("3. Add the ones digits\n4.", None),
        ("", None),
    ],
)
def test_final_answer_is_extracted(text, final):
    assert extract_final_answer(text, "stop") == final


@pytest.mark.parametrize(
    "text",
    [
        "So 42 * 25 = 1050",
        "So 42 * 25 = 1050.",
        r"Hence \boxed{10",
        "The answer is 10",
        "<answer>10",
        "**1050**",
    ],
)
def test_truncated_reply_has_no_incomplete_answer(text):
    assert extract_final_answer(text, "length") is None


def test_truncated_reply_keeps_complete_answer():
    assert extract_final_answer("The answer is 9,854.\n\nThe answer is 9", "length") == "9,854"
    assert extract_final_answer(r"\boxed{5}. Wait, \boxed{7", "length") == "5"


def test_real_small_model_replies_give_stated_number():
    lines = (Path(__file__).parents[1] / "cases/small_model_trajectories.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    stating_texts = [text for text in texts if text.endswith(".") and text.split()[-3:-1] == ["answer", "is"]]
    assert len(stating_texts) > 120
    assert [extract_final_answer(text) for text in stating_texts] == [
        text.split()[-1][:-1] for text in stating_texts
    ]
    assert {extract_final_answer(text) for text in texts if "answer" not in text and text[-1] != "."} == {
        None
    }


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("9,054", "9054", True),
        ("$10{,}000$", "10000.", True),
        (r"\left( \dfrac{1}{2}, 3 \right)", r"(\frac{1}{2},3)", True),
        ("4, 5", "45", False),
        ("1, 234", "1,234", False),
        ("1 2", "12", False),
        ("-5", "5", False),
    ],
)
def test_normalize_layout_ignores_only_layout(first, second, is_equal):
    assert (normalize_layout(first) == normalize_layout(second)) is is_equal


FRAGMENTS = [r"\boxed{", "}", "<answer>", "</answer>", "<think>", "</think>", "answer is ", "answer to ", "$"]
FRAGMENTS += [
    "\\[",
    " ",
    "\n",
    "1",
    "1,",
    "[",
    "[1],",
    "[[1]]",
    "**",
    "verdict:",
    r"\boxed{1},",
    "=",
    ". So ",
]
FRAGMENTS += ["<|begin_of_box|>", '"answer": "', "\nAnswer: ", "best option "]


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_repetitive_reply_does_not_stall_extraction(fragment):
    # Anything quadratic would take minutes on text of this length.
    repeated_text = fragment * (100_000 // len(fragment))
    for extract in EXTRACTORS:
        assert extract(repeated_text + " and so on", "length") in (None, "1", "[[[1]]]")
    assert normalize_layout(f"x{repeated_text}x").startswith("x")
    assert Arc().extract(f"<answer>x{repeated_text}x</answer>", "stop") != ""


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_last_box_wins_after_any_text(prefix):
    assert extract_final_answer(prefix) != ""
    assert extract_final_answer(f"{prefix.replace('<answer>', '')} Thus \\boxed{{2}}.") == "2"


@pytest.mark.parametrize(
    ("reply", "final"),
    [
        ("19 multiplied by 22 results in 418.", "418"),
        ("19 * 22 is equal to 418.", "418"),
        ("22 * 84 is indeed 1,848.", "1,848"),
        ("19 * 22 is not equal to 418.", None),
        ("92 * 39 equals not 3,588.", None),
    ],
)
def test_closing_result_of_one_sentence_is_extracted(reply, final):
    assert extract_final_answer(reply, "stop") == final
