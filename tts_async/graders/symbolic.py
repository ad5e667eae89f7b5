"""The values of LaTeX formulas, computed with SymPy.

No function here has a timeout, so call them only in a worker process.
"""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig

from tts_async.graders.safe_sympy import restrict_sympy_to_formulas
from tts_async.utils.hashing import draw_stable_uniform, stable_hash

_NORMALIZATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none", equations=False
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# A factor before a parenthesis. The parser would read `a(b + c)` as a function call, and `2(3)` as 2 + 3.
_FACTOR_BEFORE_PARENTHESIS = re.compile(
    r"(?<![\w\\^])(\d*[a-eh-z]{1,3}|\d+) ?(?=\()(?<!sin|cos|tan|log|exp|gcd|lcm|max|min)(?<!ln)"
)
_PRECISION_DIGITS = 60
# The ranges from which variables get their values when formulas are compared numerically.
_SAMPLE_RANGES = ((0, 1), (-9, -2), (3, 12), (20, 60))
# Two different formulas with these functions can agree on a whole range, so they get more points.
_PIECEWISE_FUNCTIONS = (sympy.floor, sympy.ceiling, sympy.Abs, sympy.Min, sympy.Max, sympy.Mod)
_PIECEWISE_RANGES = tuple(
    (sign * 2**power, sign * 2 ** (power + 1)) for power in range(14) for sign in (1, -1)
)


@lru_cache(maxsize=1024)
def parse_formula(latex: str) -> Any:
    """Return the SymPy expression of `latex`, with exact decimals, or None unless all of it is a formula."""
    with restrict_sympy_to_formulas():
        try:
            formula = latex2sympy(
                _FACTOR_BEFORE_PARENTHESIS.sub(r"\1 \\cdot ", latex),
                normalization_config=_NORMALIZATION,
                conversion_config=_CONVERSION,
            )
            if not isinstance(formula, sympy.Expr) or formula.is_Matrix:
                return None
            replacements = {decimal: sympy.Rational(str(decimal)) for decimal in formula.atoms(sympy.Float)}
            replacements |= {symbol: sympy.I for symbol in formula.free_symbols if symbol.name == "i"}
            return formula.xreplace(replacements).doit()
        except Exception:  # The parser raises this class itself for a syntax error.
            return None


def evaluate_formula(formula: Any, values: Mapping[str, Any]) -> Any:
    """Return the value of `formula` at `values` to 60 digits, or None if it has no finite value."""
    if not isinstance(formula, sympy.Expr) or formula.is_Matrix:
        return None
    try:
        with restrict_sympy_to_formulas():
            substitutions = {symbol: values[symbol.name] for symbol in formula.free_symbols}
            number = formula.evalf(_PRECISION_DIGITS, subs=substitutions)
            is_finite = all(part.is_Number and part.is_finite for part in number.as_real_imag())
            return number if is_finite else None
    except ArithmeticError, AttributeError, KeyError, NotImplementedError, TypeError, ValueError:
        return None


def compute_normal_form(formula: Any) -> tuple[str, Fraction | None]:
    """Return a text that is equal for equal formulas, and the value of `formula` if it is a real number.

    The text is the value, or a hash of the values at fixed points. Answers can then be grouped without
    pairwise comparisons.
    """
    if formula.is_Rational:
        if max(abs(formula.p), formula.q) >= 10**2000:
            return _format_huge_rational(formula), None
        return str(formula), Fraction(formula.p, formula.q)
    if formula.is_Symbol:
        return str(formula), None
    if formula.free_symbols:
        return _format_samples(formula, _evaluate_at_samples(formula)), None
    number = evaluate_formula(formula, {})
    is_real = number is not None and number.is_Float and 1e-300 < abs(number) < 1e300
    return _format_complex(number) or str(formula), Fraction(str(number)) if is_real else None


def compute_equation_form(left: Any, right: Any) -> str:
    """Return a text that is equal for equations that differ only by rearrangement or a constant factor."""
    with restrict_sympy_to_formulas():
        difference = left - right
    values = _evaluate_at_samples(difference)
    if values[0] and None not in values:
        values = [(value / values[0]).evalf(_PRECISION_DIGITS) for value in values]
    return f"{_format_samples(difference, values)} = 0"


def _evaluate_at_samples(formula: Any) -> list[Any]:
    """Return the values of `formula` at one deterministic pseudo-random point in each sample range."""
    ranges = _SAMPLE_RANGES + (_PIECEWISE_RANGES if formula.has(*_PIECEWISE_FUNCTIONS) else ())
    names = [symbol.name for symbol in formula.free_symbols]
    values = []
    for low, high in ranges:
        point = {
            name: sympy.Float(low + (high - low) * draw_stable_uniform(name, low), _PRECISION_DIGITS)
            for name in names
        }
        values.append(evaluate_formula(formula, point))
    return values


def _format_samples(formula: Any, values: Sequence[Any]) -> str:
    """Return a hash of the `values` of `formula` at the sample points, or its text if they are missing."""
    if values[0] is None or values[2] is None:  # Positive points. It may be undefined at negative ones.
        return str(formula)
    names = ", ".join(sorted(symbol.name for symbol in formula.free_symbols))
    return f"f({names}) #{stable_hash(list(map(_format_complex, values))):x}"


def _format_huge_rational(rational: Any) -> str:
    """Return the order of magnitude of `rational` with a hash of its value, which is too long."""
    exponent = round(math.log10(abs(rational.p)) - math.log10(rational.q))
    return f"~1e{exponent} #{stable_hash(hex(rational.p), hex(rational.q)):x}"


def _format_complex(number: Any) -> str | None:
    if number is None:
        return None
    real, imaginary = number.as_real_imag()
    return _format_real(real) + (f" + {_format_real(imaginary)}i" if imaginary else "")


def _format_real(number: Any) -> str:
    """Return `number` as a fraction if it is one with a denominator up to 10**6, or else to 48 digits."""
    if 1e-9 < abs(number) < 1e15:
        approximation = Fraction(str(number))
        if abs((simplified := approximation.limit_denominator(10**6)) - approximation) < 1e-40:
            return str(simplified)  # The value is rational, as for (1 + √2)(1 − √2).
    return str(sympy.Float(number, 48)) if number else "0"
