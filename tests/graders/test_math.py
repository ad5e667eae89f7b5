import json
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import polars as pl
import pytest
import sympy

from tts_async.datasets.problem import Problem
from tts_async.graders import symbolic
from tts_async.graders.amo import Amo
from tts_async.graders.math import Math
from tts_async.graders.notation import normalize_notation
from tts_async.graders.safe_sympy import restrict_sympy_to_formulas
from tts_async.graders.values import parse_value


def is_graded_correct(grader, reply, gold, **details):
    final = grader.extract(reply, "stop")
    return bool(final) and grader.is_correct(final, Problem("b", "1", "?", gold, details=json.dumps(details)))


# Each row lists equivalent spellings of one answer. Different rows are different answers.
ANSWERS = [
    ["1/2", "0.5", "0.50", r"\frac{1}{2}", r"\dfrac12", r"\sqrt{1/4}", "x = 1/2"],
    ["2.5", "2 1/2", "2½", r"\approx 2.5", r"\text{The maximum is } 2.5", r"N_{\min} = 2.5", "P(A) = 2.5"],
    ["5", r"S_{\text{max}} = 5", r"5\text{ units squared}", "5 (2 + 3)"],
    ["0"],
    [r"5\text{ cm}^2", "5 square centimetres", r"5\ \mathrm{cm^2}", "5cm²"],
    [r"5\,\mathrm{m}/\mathrm{s}", "5 meters per second", r"5\text{ m s}^{-1}"],
    [r"5\text{ million}", "5,000,000", "500万"],
    ["5.1 m", "x = 5.1 m"],
    [r"5.1 \text{ or more}"],
    [r"3\text{ paths}", "3 paths", "There are 3 paths"],
    [r"3\text{ hours } 20\text{ minutes}"],
    ["9"],
    ["6", "2(3)", "3!"],
    ["2020-01-02"],
    ["2020-02-01"],
    [r"1 \pm \sqrt{2}", r"1 - \sqrt2, 1 + \sqrt2", r"x = 1 + \sqrt{2} \text{ or } x = 1 - \sqrt{2}"],
    ["x = 2, y = 7", "y = 7, x = 2", "(2, 7)", "(x, y) = (2, 7)"],
    ["x + 2y = 3", "2x + 4y - 6 = 0"],
    ["2i", "(1 + i)^2"],
    ["AaBb"],
    ["AABB"],
    ["4 5"],
    ["R - r", "-r + R"],
    ["r - R"],
    [r"\pi r^2", "πr²"],
    [r"\pi r^2 h"],
    ["3 + 4i", r"3 + 4\mathrm{i}"],
    [r"\emptyset", r"\varnothing"],
    ["9054", "9,054", "9054.0", r"\$9,054", "9054 dollars", "9 054", "09054"],
    ["9055"],
    ["-9054", "−9054", "\u20119054", "–9\u202f054"],
    ["9054 million"],
    [r"2\sqrt2", r"\sqrt{8}", "2^{3/2}", "2√2"],
    ["(x+1)^2", "x^2+2x+1", "(x+1)**2"],
    ["(x-1)^2"],
    ["a + b + c", "c+b+a"],
    ["2m"],
    ["2"],
    ["1, 3", r"\{3,1\}", "3 and 1"],
    ["(1,2,3)", r"\left(1, 2, 3\right)"],
    ["(3,2,1)"],
    ["x>3", "3<x"],
    ["0<c<1"],
    ["[0, 4)"],
    ["[0, 4]"],
    ["listen", r"\text{Listen}"],
    ["silent"],
    [r"90^\circ", "90°", "90 degrees"],
    [r"\frac{\pi}{2}", "pi/2"],
    ["100000", "1e5", r"10^5"],
    ["2^{-100}"],
    ["2^{-101}"],
    ["2^{20260}", "4^{10130}"],
    ["2^{20260}-1"],
    [r"7.41\%"],
]


@pytest.mark.parametrize("spellings", ANSWERS, ids=lambda spellings: spellings[0])
def test_equivalent_spellings_are_correct_with_one_canonical_form(spellings):
    assert [
        spelling
        for spelling in spellings
        if not is_graded_correct(Math(), rf"\boxed{{{spelling}}}", spellings[0])
    ] == []
    assert len({Math().canonical(spelling) for spelling in spellings}) == 1


def test_different_answers_are_incorrect_with_distinct_forms():
    answers = [spellings[0] for spellings in ANSWERS]
    assert len({Math().canonical(spelling) for spelling in answers}) == len(answers)
    neighbours = [*pairwise(answers), *pairwise(reversed(answers))]
    assert [pair for pair in neighbours if is_graded_correct(Math(), rf"\boxed{{{pair[0]}}}", pair[1])] == []


def test_percent_sign_is_optional():
    assert is_graded_correct(Math(), r"\boxed{12.5}", r"12.5\%")
    assert is_graded_correct(Math(), r"\boxed{12.5\%}", "12.5")
    assert not is_graded_correct(Math(), r"\boxed{0.125\%}", r"12.5\%")


def test_math_agrees_with_labels_of_real_replies(shared):
    rows = map(json.loads, (shared / "data/graded_math/math_cot_100.jsonl").read_text().splitlines())
    graded = [
        (row["answer"], Math().extract(reply, "stop"), label, is_graded_correct(Math(), reply, row["answer"]))
        for row in rows
        for reply, label in zip(row["response"], row["score"], strict=True)
    ]
    assert len(graded) == 800
    # Each disagreement is an error in the label.
    assert Counter(row[:3] for row in graded if row[2] != row[3]) == {
        ("10{,}000", "10000", False): 1,
        (r"\text{4:30 p.m.}", r"4:30 \text{ p.m.}", False): 8,
    }


@pytest.mark.parametrize(
    "text",
    ["open('{}', 'w')", "x.__class__", "1 .real", "Symbol(chr(120))", "[x for x in (1,)]", "\uff4fpen(1)"],
)
def test_sympy_guard_rejects_non_formulas(text, tmp_path):
    with restrict_sympy_to_formulas():
        assert sympy.sympify("2*x**2 + sin(1.5e3)").free_symbols == {sympy.Symbol("x")}
        with pytest.raises(ValueError, match="not a plain formula"):
            sympy.sympify(text.format(tmp_path / "marker"))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "wrapper",
    ["CODE", r"\text{CODE}", r"\gcd(\text{CODE}, 2)", r"\begin{pmatrix}\text{CODE}\end{pmatrix}", "f(CODE)"],
)
def test_latex_parser_does_not_run_code(wrapper, tmp_path):
    final = wrapper.replace("CODE", f"open({str(tmp_path / 'marker')!r}, 'w')")
    assert not is_graded_correct(Math(), f"<answer>{final}</answer>", "x + 1")
    Math().canonical(final)
    assert not (tmp_path / "marker").exists()


def test_code_in_a_mathematical_answer_is_not_run(tmp_path, monkeypatch):
    # No known answer makes the pinned libraries evaluate more than a number, but a later release could. So
    # make every library call that receives the answer also pass code to SymPy, as such a release would.
    code = f"open({str(tmp_path / 'marker')!r}, 'w').close()"
    called_names = set()

    def add_code_evaluation(owner, name):
        original = getattr(owner, name)

        def evaluate_code(*arguments, **keywords):
            called_names.add(name)
            with suppress(ValueError):
                sympy.sympify(code)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, evaluate_code)

    entry_points = {"latex2sympy": symbolic, "doit": sympy.Add, "evalf": sympy.Add}
    for name, owner in entry_points.items():
        add_code_evaluation(owner, name)
    symbolic.parse_formula.cache_clear()
    parse_value.cache_clear()

    assert is_graded_correct(Math(), r"\boxed{1 + x}", "x + 1")
    assert Math().canonical("1 + x") == Math().canonical("x + 1")
    assert is_graded_correct(Amo(), make_amo_reply("1 + n"), "n + 1", answer_type="variable", question_id=5)
    assert called_names == entry_points.keys()
    assert not (tmp_path / "marker").exists()


def make_amo_reply(answer):
    return f"A first guess is \\boxed{{0}}.\n### The final answer is: $\\boxed{{{answer}}}$"


@pytest.mark.slow
def test_amo_accepts_gold_but_not_near_miss(shared):
    rows = pl.read_parquet(shared / "data/amo_bench/test-00000-of-00001.parquet")
    rows = rows.filter(pl.col("answer_type") != "description").select("answer", "answer_type", "question_id")
    assert len(rows) == 39
    for gold, answer_type, question_id in rows.iter_rows():
        answer, details = normalize_notation(gold), {"answer_type": answer_type, "question_id": question_id}
        near_miss = answer.replace(r"\}", r", 7\}") if answer_type == "set" else f"{answer} + 1/1000"
        assert is_graded_correct(Amo(), make_amo_reply(answer), gold, **details), question_id
        assert is_graded_correct(Amo(), make_amo_reply(f"S = {answer}"), gold, **details), question_id
        assert not is_graded_correct(Amo(), make_amo_reply(near_miss), gold, **details), question_id


@pytest.mark.parametrize(
    ("reply", "gold", "correct"),
    [
        (make_amo_reply("7.7942"), r"\boxed{\frac{9\sqrt{3}}{2}}", True),
        (make_amo_reply("7.7944"), r"\boxed{\frac{9\sqrt{3}}{2}}", False),
        (make_amo_reply(r"\max f(x) = 6"), r"\boxed{6}", True),
        (make_amo_reply("3, 1, 2"), r"\boxed{\{1, 2, 3\}}", True),
        (make_amo_reply(r"1\,382\,935\,444"), r"\boxed{1382935444}", True),
        (make_amo_reply(r"N = \dfrac{33\,497}{2}"), r"\boxed{\frac{33497}{2}}", True),
        (make_amo_reply(r"\log_2 128"), r"\boxed{7}", True),
        (make_amo_reply(r"\{0,\,2,\,4,\dots,10\}"), r"\boxed{\{0,2,4,6,8,10\}}", True),
        (make_amo_reply(r"\{0, 2, 4, \ldots, 11\}"), r"\boxed{\{0,2,4,6,8,10\}}", False),
        (make_amo_reply(r"\{1, 2, 3, \ldots\}"), r"\boxed{\{1, 2, 3\}}", False),
        (make_amo_reply(r"\frac{33{,}497{,}571}{2}"), r"\boxed{16748785.5}", True),
        (make_amo_reply("k >= 6"), r"\boxed{6}", False),
        (make_amo_reply("x = 5, x = 6"), r"\boxed{6}", False),
        ("\\boxed{5}\nTHE FINAL ANSWER IS: 6", "$$\n\\boxed{6}\n$$", True),
        ("The final answer is: \\boxed{6}\nThe final answer is: 5", r"\boxed{6}", False),
    ],
)
def test_amo_compares_last_marked_answer_to_four_decimals(reply, gold, correct):
    assert is_graded_correct(Amo(), reply, gold, answer_type="number", question_id=1) is correct


@pytest.mark.parametrize(
    ("answer", "correct"),
    [
        ("ab + ac", True),
        ("P = a(b + c)", True),
        ("ab + ac + 10^{-7}", False),
        ("ab + ar", False),
        ("?", False),
    ],
)
def test_amo_formulas_are_compared_by_substitution(answer, correct):
    assert (
        is_graded_correct(
            Amo(), make_amo_reply(answer), r"\boxed{2a^2+3a}", answer_type="variable", question_id=37
        )
        is correct
    )


@pytest.mark.parametrize(
    ("final", "gold", "correct"),
    [
        ("5 hours", r"5\text{ minutes}", False),
        (r"5\text{ cm}", "5 centimetres", True),
        ("5", "5 hours", True),
        (r"7\text{ a.m.}", r"7 \text{ p.m.}", False),
        ("101_2", "101_3", False),
        ("101_{2}", "101_2", True),
        ("4:30", "2:15", False),
        (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}", True),
        (r"4:30 \text{ a.m.}", r"\text{4:30 p.m.}", False),
        ("1, 1, 2", "1, 2, 2", False),
        ("2, 1, 2", "1, 2, 2", True),
        ("2, 1", "1, 2", True),
    ],
)
def test_stated_details_must_agree(final, gold, correct):
    assert Math().is_correct(final, Problem("b", "p", "?", gold)) is correct


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        (r"\boxed{2x = 6}", "6"),
        (r"\boxed{2.55 \times 10^{-7}}", "2.5e-7"),
        (r"\boxed{10^{16} + 1}", "1e16"),
        (r"\boxed{x \le 4}", r"(-\infty, 4)"),
        (r"\boxed{y < 4}", "x < 4"),
        (r"\boxed{x > 4}", r"(-\infty, 4)"),
        (r"\boxed{61 EUR}", "61 USD"),
        (r"\boxed{10 (feet)}", "10 (meters)"),
        (r"\boxed{11 (books)}", "11 (apples)"),
        (r"\boxed{2}", r"2\Omega"),
        (r"\boxed{0.5\%}", "0.5"),
        ("The answer is 58, which is wrong.", "58"),
        ("The answer is 2 (x + 1).", "2"),
        (r"\boxed{5 \text{ Million}}", "5"),
        ("Answer: He has at least 14 marbles.", "14"),
        ("Answer: He doesn't have 14 marbles.", "14"),
        ("Answer: All integers except 14", "14"),
        ("\\boxed{7}\n\nQuestion: And 2 + 3?\nAnswer: 5", "5"),
    ],
)
def test_lenient_rules_reject_near_misses(reply, gold):
    assert not is_graded_correct(Math(), reply, gold)


def test_unsolved_equation_needs_left_side_in_question():
    assert Math().is_correct("x^2=6", Problem("b", "1", "Find $x^{2}$.", "6"))
    assert not Math().is_correct("2x=6", Problem("b", "1", "Solve 2x + 1 = 7.", "6"))
    assert Math().is_correct("m+n=6", Problem("b", "1", "Find $m + n$.", "6"))


def test_scientific_notation_may_be_euler_formula():
    assert is_graded_correct(Math(), r"\boxed{-1 + 2e}", "2e-1")
    assert is_graded_correct(Math(), r"\boxed{0.2}", "2e-1")


def test_any_accepted_answer_is_correct():
    problem = Problem("b", "1", "?", "42", accepted=("six sevens",))
    assert [Math().is_correct(spelling, problem) for spelling in ("42", "Six sevens", "41")] == [
        True,
        True,
        False,
    ]


def test_canonical_form_drops_only_implied_unit():
    grader = Math().for_problem(Problem("b", "1", "It takes 2 hours. How many minutes are left?", "5"))
    replies = [rf"\boxed{{{spelling}}}" for spelling in ("5", r"5 \text{ minutes}", "5 days", "5 hours")]
    without_unit, minutes, days, hours = (
        grader.canonical(grader.extract(spelling, "stop")) for spelling in replies
    )
    assert without_unit == minutes
    assert len({minutes, days, hours}) == 3
    assert is_graded_correct(Math(), r"\boxed{2 m}", "2")
    assert Math().canonical("5 hours") != Math().canonical("5 minutes")


def test_yes_and_no_equal_true_and_false():
    assert is_graded_correct(Math(), r"\boxed{\text{Yes}}", "true") and is_graded_correct(
        Math(), "The answer is False.", "no"
    )
    assert not is_graded_correct(Math(), r"\boxed{No}", "true") and not is_graded_correct(
        Math(), r"\boxed{on}", "no"
    )
    assert Math().canonical("True") == Math().canonical("yes")


@pytest.mark.parametrize(("question", "is_ordered"), [("Find all roots.", False), ("Sort them.", True)])
def test_list_is_ordered_if_question_asks_for_order(question, is_ordered):
    problem = Problem("b", "1", question, "1, 2, 3")
    grader = Math().for_problem(problem)
    finals = [grader.extract(rf"\boxed{{{answer}}}", "stop") for answer in ("1,2,3", "3,2,1")]
    assert [grader.is_correct(final, problem) for final in finals] == [True, not is_ordered]
    assert len(set(map(grader.canonical, finals))) == 1 + is_ordered


@pytest.mark.parametrize("ending", ["A: 42", "The answer is 42.", r"So there are $\boxed{42}$."])
def test_worked_solution_as_gold_gives_its_final_answer(ending):
    gold = f"Each row has 7 jars.\nSo there are 6 * 7 = 42 jars.\n{ending}"
    assert is_graded_correct(Math(), r"\boxed{42}", gold)
    assert not is_graded_correct(Math(), r"\boxed{7}", gold)
