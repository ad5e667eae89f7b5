"""No answer whose value differs from the gold answer's passes, or shares a vote with it."""

from random import Random

import pytest

from tts_async.datasets.problem import Problem
from tts_async.graders.choice import Auto

CASES_PER_KIND = 25
UNITS = ("J", "kJ", "m", "cm", "km", "mL", "L", "g", "kg", "hours", "minutes", "m/s", "km/h", "cm^2", "cm^3")
WORDS = ("stop", "listen", "on", "knry", "abc", "dog", "CH4", "NaCl")
REPLY_TEMPLATES = (r"So $\boxed{%s}$.", "<answer>%s</answer>", "The answer is %s.", "Final answer: **%s**")


def draw_terms(rng, count):
    """Return `count` different positive values in ascending order, in one random notation."""
    notation = rng.choice(["%d", "%d", "%d.5", r"\frac{%d}{101}", r"%d\sqrt{2}", r"%d\pi"])
    return [notation % number for number in sorted(rng.sample(range(2, 90), count))]


def mutate_number(rng):
    number, factor = rng.randint(2, 999), rng.choice([2, 10, 100, 1000, -1])
    notation = rng.choice(["%d", r"\frac{%d}{7}", r"%d \times 10^{-9}", r"%d\sqrt{3}", "2^{-%d}", r"\$%d"])
    return notation % number, [
        notation % (number * factor),
        notation % (number + 1),
        f"{notation % number} or 1",
    ]


def mutate_quantity(rng):
    number, (unit, other_unit) = rng.randint(2, 999), rng.sample(UNITS, 2)
    notation = rng.choice([r"%d \text{ %s}", r"%d\,\mathrm{%s}", "%d %s"])
    mutants = [
        (number, other_unit),
        (number * 1000, unit),
        (number, f"million {unit}"),
        (number, f"{unit} or more"),
    ]
    return notation % (number, unit), [notation % mutant for mutant in mutants]


def mutate_expression(rng):
    first, second = rng.sample(range(2, 30), 2)
    notation = rng.choice(
        [
            "%dx^2 + %dx",
            r"\frac{n + %d}{%d}",
            "%d(a - %db)",
            "%dR - %dr",
            r"\lfloor n/%d00 \rfloor + %d",
            "y = %dx + %d",
        ]
    )
    return notation % (first, second), [notation % (second, first), notation % (2 * first, second)]


def mutate_tuple(rng):
    *terms, extra = draw_terms(rng, rng.randint(3, 5))
    notation, separator = rng.choice(
        [("(%s)", ", "), (r"\left(%s\right)", ","), (r"\begin{pmatrix}%s\end{pmatrix}", r"\\")]
    )
    mutants = [notation % separator.join(items) for items in (terms[::-1], terms[:-1], [*terms, extra])]
    return notation % separator.join(terms), [*mutants, rf"\{{{', '.join(terms)}\}}"]


def mutate_set(rng):
    *terms, extra = draw_terms(rng, rng.randint(3, 5))
    notation, separator = rng.choice([(r"\{%s\}", ", "), ("%s", ", "), ("%s", r" \text{ or } ")])
    mutants = (terms[1:], [*terms, extra], [*terms[1:], extra], [*terms, terms[0]])
    return notation % separator.join(terms), [notation % separator.join(items) for items in mutants]


def mutate_interval(rng):
    low, high = draw_terms(rng, 2)
    relations = {"(": "<", ")": "<", "[": r"\le", "]": r"\le"}
    brackets = rng.sample(["()", "[]", "(]", "[)"], 4)
    intervals = [f"{left}{low}, {high}{right}" for left, right in brackets]
    inequalities = [f"{low} {relations[left]} x {relations[right]} {high}" for left, right in brackets]
    return rng.choice([intervals, inequalities])[0], [*intervals[1:], *inequalities[1:], f"x > {low}"]


def mutate_ratio(rng):
    first, second, third = rng.sample(range(1, 10), 3)
    mutants = [(first, third, second), (first, second), (2 * first, second, third), (first, second, third, 1)]
    return f"{first}:{second}:{third}", [":".join(map(str, terms)) for terms in mutants]


def mutate_text(rng):
    word, brackets = rng.choice(WORDS), " ".join(rng.choices(")]}>", k=3))
    if rng.random() < 0.3:
        return brackets, [brackets[:-2], f"{brackets} ]"]
    return word, [word[1] + word[0] + word[2:], word[::-1], f'"{word[::-1]}"', f"not {word}"]


def mutate_options(rng):
    *letters, extra = rng.sample("ABCDE", rng.randint(2, 4))
    letters.sort()
    notation, separator = rng.choice([("%s", ", "), ("%s", "; "), ("(%s)", " and "), ("%s) iron", ", ")])
    mutants = [
        separator.join(notation % letter for letter in items)
        for items in ([*letters, extra], letters[1:] or [extra])
    ]
    return "".join(letters), [*mutants, f"{letters[0]} or {extra}", f"{letters[0]} is wrong, so {extra}"]


@pytest.mark.parametrize(
    "mutate",
    [
        *(mutate_number, mutate_quantity, mutate_expression, mutate_tuple, mutate_set),
        *(mutate_interval, mutate_ratio, mutate_text, mutate_options),
    ],
)
def test_mutated_answer_neither_passes_nor_shares_vote(mutate):
    grader, rng = Auto(), Random(0)

    def grade(answer):
        # A box cannot contain unbalanced braces.
        template = rng.choice(REPLY_TEMPLATES[answer.count("{") != answer.count("}") :])
        final = grader.for_problem(problem).extract(template % answer, "stop")
        return (grader.is_correct(final, problem), grader.canonical(final)) if final else (False, None)

    for _ in range(CASES_PER_KIND):
        gold, mutants = mutate(rng)
        problem = Problem("b", "1", "?", gold)
        is_correct, gold_vote = grade(gold)
        assert is_correct, gold
        for mutant in mutants:
            is_correct, vote = grade(mutant)
            assert not is_correct and vote != gold_vote, (gold, mutant)
