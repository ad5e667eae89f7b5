import pytest

from tts_async.datasets.problem import Problem
from tts_async.graders.choice import Auto, Choice

OPTIONS = ("40", "12 moles", "E. coli", "A cart", "I and II")


def extract_letters(reply, finish_reason="stop"):
    problem = Problem("b", "1", "Which?", "B", choices=OPTIONS)
    return Auto().for_problem(problem).extract(reply, finish_reason)


@pytest.mark.parametrize(
    ("reply", "final"),
    [
        ("b", "B"),
        ("B) 12 moles\n\nThe others are too large.", "B"),
        ("It has to be this one:\n\n**B. 12 moles**", "B"),
        ("The answer is (A). No, wait. The answer is (B).", "B"),
        ("Answer: B\n\nOption A is wrong, and (C) is a germ.", "B"),
        ("A. too small\nB. fits\nC. a germ\n\nSo option B is correct.", "B"),
        ("The answer is (B. 12 moles).", "B"),
        ("I would choose option B.", "B"),
        ('{"answer": "B"}', "B"),
        ("答案是B。", "B"),
        (r"\boxed{12 \text{ moles}}", "B"),
        (r"\boxed{40}", "A"),
        (r"\boxed{\text{E. coli}}", "C"),
        ("The answer is a cart.", "D"),
        ("The answer is I and II.", "E"),
        ("The answer is (C) and (A).", "AC"),
        ("The answer is A or B.", "A or B"),
        ("The answer is (B) 12 moles or (A) 40.", "(B) 12 moles or (A) 40"),
        ("Option A is correct.\nOption C is also correct.", "AC"),
        ("Answer:\nA) 40\nC) E. coli", "AC"),
        ("Answer: B) 12 moles\nC) E. coli is a germ.", "B"),
        ("Answer: (B) 12 moles, because (A) is too small.", "B"),
        ("Answer: B. 12 moles D. A cart", "BD"),
        ("Answer: B. Vitamin C. It is not the others.", "B"),
        ("Answer: B, not A", "B"),
        ("Options A and C are the correct ones.", "AC"),
    ],
)
def test_chosen_letters_are_extracted(reply, final):
    assert extract_letters(reply) == final


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is not B.",
        "Answer: B does not fit, leaving C",
        "Answer: (B) is tempting, but (D) fits.",
        "Answer: B/C",
        "Either A or B is the correct answer.",
        "The answer is B.\nOn reflection:\nAnswer: none of these",
        "The answer is anything but option B.",
        r"\boxed{B + 1}",
        r"\boxed{\gamma B}",
        "A. too small\nB. too large",
        "If the answer is B, then it is odd.",
        "Let us go through them.\n\nB. 12 moles:",
        "The answer is A lot of work.",
    ],
)
def test_mentioned_letter_is_not_a_choice(reply):
    assert extract_letters(reply) not in ("A", "B")


def test_truncated_reply_keeps_only_complete_choice():
    assert extract_letters("The answer is B.\nTo check, we", "length") == "B"
    assert extract_letters("B) 12 moles would need", "length") is None
    assert extract_letters("The correct option is B", "length") is None


def test_options_are_parsed_from_question():
    problem = Problem("b", "1", "Which?\n(A) 40\n(B) 42\n\nThink first.", "(B)")
    assert Auto().for_problem(problem).extract(r"\boxed{42}", "stop") == "B"


@pytest.mark.parametrize(
    ("final", "gold", "correct"),
    [
        ("B", r"\text{(B)}", True),
        ("AB", "B", False),
        ("A", "AC", False),
        ("AC", "A, C", True),
        ("n", "N", True),
    ],
)
def test_auto_selects_grader_by_gold_answer(final, gold, correct):
    assert Auto().is_correct(final, Problem("b", "1", "?", gold)) is correct


def test_gold_answer_outside_options_raises():
    with pytest.raises(ValueError, match="neither a letter nor"):
        Choice().is_correct("A", Problem("b", "1", "?", "42"))


@pytest.mark.parametrize(
    ("reply", "final"),
    [
        ("Therefore, **B** is the correct answer.", "B"),
        ("Answer: B\n\nOption A is correct as a statement, so it is not the false one.", "B"),
        ("Answer: A\n\nOn reflection, option B is the correct one.", "B"),
        (r"\boxed{\dfrac{1}{2}}", "A"),
        (r"\boxed{0.5}", "A"),
        (r"\boxed{4}", "B"),
        (r"\boxed{2.0}", "C"),
        (r"\boxed{2}", "2"),  # C and D differ only in significant figures, so neither matches.
    ],
)
def test_remarks_and_number_notation_do_not_change_choice(reply, final):
    problem = Problem("b", "1", "Which?", "B", choices=("1/2", "4.0", "2.0", "2.00"))
    assert Auto().for_problem(problem).extract(reply, "stop") == final


def test_gold_answer_may_include_option_text():
    problem = Problem("b", "1", "z = ? A. 1 B. -i C. 1-i D. i", "C. 1-i")
    assert Auto().is_correct("C", problem) and not Auto().is_correct("A", problem)
    assert not Problem("b", "1", "Is E. coli a germ?", "E. coli").is_multiple_choice


@pytest.mark.parametrize(
    ("question", "gold", "reply"),
    [
        ("Largest?\nA. -4\nB. 11\nC. 0", "11", "Answer: B"),
        ("Largest?\nA. -4\nB. 11\nC. 0", "11", r"\boxed{\frac{22}{2}}"),
        ("Heavier? (A) Equal (B) The jar X(C) The jar Y(D) Unknown", "C", "Answer: C"),
    ],
)
def test_options_in_question_are_graded_by_letter_or_value(question, gold, reply):
    problem = Problem("b", "1", question, gold)
    finals = [Auto().for_problem(problem).extract(text, "stop") for text in (reply, "Answer: A")]
    assert [Auto().is_correct(final, problem) for final in finals] == [True, False]
