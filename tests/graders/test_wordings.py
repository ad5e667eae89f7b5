"""Verdicts on other wordings, languages and structures than those of tests/cases/grading.jsonl."""

import pytest

from tts_async.datasets.problem import Problem
from tts_async.graders.choice import Auto, Choice

METALS = "Which is a metal?\nA. Wood\nB. Iron\nC. Glass\nD. Paper"


def is_graded_correct(reply, gold, question="?"):
    problem = Problem("b", "1", question, gold)
    final = Auto().for_problem(problem).extract(reply, "stop")
    return bool(final) and Auto().is_correct(final, problem)


@pytest.mark.parametrize(
    "answer",
    [
        *(r"5\text{k}", r"5\text{ bn}", "5 juta", "5 milioni", "5 divided by two", "5 degrees below zero"),
        *("5的平方", "5이상", "5未満", "5mgh", r"5\mathrm{x}", "It is the square of 5", "Es sind mehr als 5"),
        *("To jest ponad 5", r"\text{To jest ponad } 5", "Het is minstens 5", "It surpasses 5"),
        *("5 nicht", "5ではありません", "5가 아닙니다", "5 неверно"),
        *("5 lub więcej", r"5 \text{ veya daha fazla}", "5 eller mer", "5 apples", "5左右", "5个左右"),
    ],
)
def test_modified_or_negated_number_differs_from_number(answer):
    assert not is_graded_correct(rf"\boxed{{{answer}}}", "5")


@pytest.mark.parametrize(
    ("answer", "gold", "question", "expected"),
    [
        (r"\beta = 3", r"\alpha = 3", "?", False),
        ("x_1 = 7, x_2 = 2", "x_1 = 2, x_2 = 7", "?", False),
        ("x_1 = 7, x_2 = 2", "x = 2, x = 7", "?", True),
        (r"\{\{1\}, \{2\}\}", r"\{1, 2\}", "?", False),
        (r"\{\{1, 2\}\}", r"\{1, 2\}", "?", False),
        (r"\{\emptyset\}", r"\emptyset", "?", False),
        ("110", "0110", "?", False),
        ("73", "073", "?", True),
        ("3, 2, 1", "1, 2, 3", "What are the first three terms?", False),
        ("3, 2, 1", "1, 2, 3", "Arrange these from lowest to highest.", False),
        ("3, 2, 1", "1, 2, 3", "按从小到大的顺序排列。", False),
        ("3, 2, 1", "1, 2, 3", "List the roots, in any order.", True),
        ("3:4", r"\frac34", "What is the ratio?", True),
        (r"\frac{3}{4}", "6:8", "What is the ratio?", True),
        ("4:3", r"\frac34", "What is the ratio?", False),
        ("1:2:1", "1/2", "What is the ratio?", False),
        ("3:4", r"\frac34", "What fraction is left?", False),
        (r"1 : \sqrt2", r"1:\sqrt{2}", "?", True),
        ("sqrt(2)/2", r"\frac{1}{\sqrt{2}}", "?", True),
        ("2hmg", "2mgh", "?", True),
        ("f'(x) = 2x + 1", "2x+1", "?", True),
        (r"\frac{dy}{dx} = 2x + 1", "2x+1", "?", True),
        ("b > a", "a < b", "?", True),
        ("a > b", "a < b", "?", False),
        ("5th", "5", "?", True),
        ("5mph", "5", "?", True),
        ("5 hours", "5 h", "?", True),
        ("36π square units", r"36\pi", "?", True),
        ("4:30 PM", "4:30 p.m.", "?", True),
        ("18 dollars", "18", "How much does she earn?", True),
        ("5 apples", "5", "How many apples are left?", True),
        ("5 berries", "5", "Each berry is counted. How many are left?", True),
        ("5 boxes", "5", "One box is added. How many are there?", True),
        ("5 jabłek", "5", "Ile jabłek zostało?", True),
        ("5 jabłek lub więcej", "5", "Ile jabłek zostało?", False),
        ("5个苹果", "5", "还剩多少苹果", True),
        ("5 apples", "5 apples", "?", True),
        ("Janet sells 9", "9", "How many eggs does Janet sell?", True),
        ("To jest 5", "5", "Ile to jest 2 + 3?", True),
        ("To jest ponad 5", "5", "Ile to jest 2 + 3?", False),
        ("12 years old", "12", "What is her age?", True),
        ("5 or more", "5", "How many have 2 or more?", False),
        ("x + y = 5", "5", "Find $x + y$.", True),
        ("x + y = 5", "5", "If $xy = 6$, what is the value of $x+y$?", True),
        ("x + y = 5", "5", "Find $x$.", False),
        ("x + y = 5", "5", "The sum $x + y$ is odd. Find $x$.", False),
        ("x + y = 5", "5", "Find $x$ if $x + y$ is odd.", False),
        ("x + y = 5", "5", "Find $z + x + y$.", False),
        ("x_2 = 2, x_1 = 7", "(2, 7)", "?", False),
        ("x_1 = 7, x_2 = 2", "2, 7", "Find the roots.", True),
    ],
)
def test_boxed_answer_is_compared_by_value(answer, gold, question, expected):
    assert is_graded_correct(rf"\boxed{{{answer}}}", gold, question) == expected


@pytest.mark.parametrize(
    ("answer", "gold", "question", "expected"),
    [
        ("7", "007", "The digits have the sum 7. What is the PIN?", False),
        ("07", "007", "A safe has a code. What is it?", False),
        (r"\text{007}", "007", "What is the PIN?", True),
        ("The PIN is 007", "007", "What is the PIN?", True),
        ("25", "025", "Find the area.", True),
        ("25", "025", "A password has four digits. Find the number of passwords.", True),
        ("6:4", "3:2", "What was the score of the match?", False),
        ("3 : 2", "3:2", "What was the score of the match?", True),
        ("6:4", "3:2", "What is the ratio of wins to losses?", True),
        ("x_1 = 7, x_2 = 2", "x_1 = 2, x_2 = 7", "?", False),
        ("x_{2} = 7, x_{1} = 2", "x_1 = 2, x_2 = 7", "?", True),
        ("x_1 = 2, x_2 = 7", "7, 2", "Find the roots.", True),
        ("yx", "xy", "Find the area in terms of $x$ and $y$.", True),
        ("yx", "xy", "Which string of x and y comes first?", False),
        (r"\{1,2\}", r"\{1\}\cup\{2\}", "?", True),
        (r"\{1,2\}\cup\{2,3\}", r"\{1,2,3\}", "?", True),
        (r"\{1,2\}", r"\{1\}\cup\{3\}", "?", False),
        (r"\{1,2,3\}", r"\{1\}\cup(2,3)", "?", False),
    ],
)
def test_verdict_and_vote_follow_question(answer, gold, question, expected):
    grader = Auto().for_problem(Problem("b", "1", question, gold))
    votes = {grader.canonical(grader.extract(rf"\boxed{{{side}}}", "stop")) for side in (answer, gold)}
    assert is_graded_correct(rf"\boxed{{{answer}}}", gold, question) == expected
    assert (len(votes) == 1) == expected


@pytest.mark.parametrize(
    "answer",
    [
        *("(B) Glass", "B. glass", "B (Glass)", "Glass (B)", "B: Glass, because it melts"),
        *(r"\boxed{\text{(B) Glass}}", "B) Glass sheet", "B. Clear glass", "A glass sheet (B)"),
    ],
)
def test_label_with_text_of_another_option_names_no_option(answer):
    reply = f"Answer: {answer}"
    final = Auto().for_problem(Problem("b", "1", METALS, "B")).extract(reply, "stop")
    assert not any(is_graded_correct(reply, gold, METALS) for gold in "BC")
    assert {Auto().canonical(final), Choice().canonical(final)}.isdisjoint("BC")
    assert is_graded_correct(reply.replace("Glass", "Iron").replace("glass", "iron"), "B", METALS)


@pytest.mark.parametrize(
    "reply",
    [
        *("The answer is 12. Wait, it is 13.", "I don't think the answer is 12.", "It cannot be 12."),
        *("So it exceeds 12.", "So x <= 12."),
    ],
)
def test_retracted_doubted_or_bounding_number_is_incorrect(reply):
    assert not is_graded_correct(reply, "12")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The answer is B (Iron).", True),
        ("The answer is B. Glass, wood and paper are not metals.", True),
        ("The answer is B (it does not burn).", True),
        ("The answer is B (not glass).", True),
        ("The answer is B (iron, unlike glass).", True),
        ("The correct choice is B, Iron.", True),
        ("The answer is D. Wait, no, it's B.", True),
        ("The answer is B. Wait, no, it's D.", False),
        ("The answer is B (maybe D).", False),
        ("Answer: B\n\\boxed{\\text{(B) Glass}}", False),
        ("I doubt that the answer is B.", False),
        ("B is a distractor.", False),
        ("Antwort: B ist falsch", False),
        ("Option B is correct only if iron floats.", False),
    ],
)
def test_label_counts_only_if_reply_chooses_it(reply, expected):
    assert is_graded_correct(reply, "B", METALS) == expected
