from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import sympy

from tts_async.score import Score, to_score


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (True, Score(1.0, True)),
        (False, Score(0.0, False)),
        (np.True_, Score(1.0, True)),
        (sympy.false, Score(0.0, False)),
        (0.0, Score(0.0)),
        (1, Score(1.0)),
        (np.float32(-2.5), Score(-2.5)),
        (Fraction(1, 4), Score(0.25)),
        (Decimal("0.5"), Score(0.5)),
        (Score(np.int64(3), np.False_, "too slow"), Score(3.0, False, "too slow")),
        (Score(None, feedback="crashed"), Score(None, None, "crashed")),
    ],
)
def test_result_is_converted_to_built_in_types(result, expected):
    assert repr(to_score(result)) == repr(expected)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a bool, a number or a Score, not None"),
        ("True", "must return a bool"),
        (float("nan"), "must be finite, not nan"),
        (Score(float("-inf"), False), "must be finite, not -inf"),
        (1j, "Score.value"),
        (Score("1"), "Score.value"),
        (Score(1, 0.5), "Score.passed"),
        (Score(1, True, None), "Score.feedback"),
    ],
)
def test_invalid_result_is_rejected(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_score(result)
