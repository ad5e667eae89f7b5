"""The starter problems, each with a brute-force function that computes its gold answer."""

from fractions import Fraction
from functools import cache
from itertools import combinations, permutations, product
from math import comb, gcd, isqrt


@cache
def _count_paths(x, y):
    if x < 0 or y < 0 or (x, y) in {(2, 3), (5, 4), (6, 7)}:
        return 0
    return 1 if x == y == 0 else _count_paths(x - 1, y) + _count_paths(x, y - 1) + _count_paths(x - 1, y - 1)


def _solve_dice_sums():
    rolls = list(product(range(1, 7), repeat=5))
    matching_count = sum(any(a + b == c for a, b, c in zip(r, r[1:], r[2:], strict=False)) for r in rolls)
    probability = Fraction(matching_count, len(rolls))
    return probability.numerator + probability.denominator


def _count_bracelets():
    rings = (r for r in product(range(3), repeat=9) if all(r[i] != r[i - 1] for i in range(9)))
    return len({min(s[i:] + s[:i] for s in (r, r[::-1]) for i in range(9)) for r in rings})


STARTER_PROBLEMS = {
    "digit-sums": (
        "How many integers from 1 to 20,000 are divisible by 7 and have a digit sum divisible by 7?",
        lambda: sum(sum(map(int, str(n))) % 7 == 0 for n in range(7, 20_001, 7)),
    ),
    "blocked-paths": (
        "A token moves from (0, 0) to (8, 8) by steps (1, 0), (0, 1) or (1, 1). How many routes never stop "
        "on (2, 3), (5, 4) or (6, 7)?",
        lambda: _count_paths(8, 8),
    ),
    "coprime-rows": (
        "In how many ways can the numbers 1 to 8 be put in a row so that every two neighbours are coprime?",
        lambda: sum(all(gcd(*p[i : i + 2]) == 1 for i in range(7)) for p in permutations(range(1, 9))),
    ),
    "obtuse-triangles": (
        "How many non-congruent obtuse triangles have integer sides and a perimeter of 75?",
        lambda: sum(
            b <= 75 - a - b < a + b and a * a + b * b < (75 - a - b) ** 2
            for a in range(1, 26)
            for b in range(a, 38)
        ),
    ),
    "dice-sums": (
        "A fair six-sided die is rolled five times. The probability that some roll equals the sum of the two "
        "rolls just before it is p/q in lowest terms. Find p + q.",
        _solve_dice_sums,
    ),
    "bracelets": (
        "Nine beads on a ring are each coloured red, green or blue, with no two neighbours alike. How many "
        "colourings are there, if those that differ by a rotation or a reflection count as one?",
        _count_bracelets,
    ),
    "binomials": (
        "For how many k with 0 <= k <= 300 is the binomial coefficient C(300, k) not divisible by 12?",
        lambda: sum(comb(300, k) % 12 != 0 for k in range(301)),
    ),
    "spaced-subsets": (
        "How many five-element subsets of {1, 2, ..., 20} contain no two consecutive numbers and have a sum "
        "divisible by 6?",
        lambda: sum(
            sum(s) % 6 == 0 and all(s[i + 1] - s[i] > 1 for i in range(4))
            for s in combinations(range(1, 21), 5)
        ),
    ),
    "square-products": (
        "How many triples of integers 1 <= a < b < c <= 24 have a product that is a perfect square?",
        lambda: sum(isqrt(a * b * c) ** 2 == a * b * c for a, b, c in combinations(range(1, 25), 3)),
    ),
    "floor-values": (
        "How many different values does floor(n^2 / 137) + floor(137 / n) take for integers 1 <= n <= 200?",
        lambda: len({n * n // 137 + 137 // n for n in range(1, 201)}),
    ),
}
