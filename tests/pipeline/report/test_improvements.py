"""The improvements, plateaus and model switches that the plots of scores mark."""

import polars as pl

from tts_async.pipeline.report.explorer.improvements import find_improvements
from tts_async.store.schemas import GROUP_COLUMNS


def make_answers(scores, models, steps=None, slots=0, parents=None):
    steps = steps or list(range(1, len(scores) + 1))
    parents = parents or [[0] if step > 1 else [] for step in steps]
    columns = {"step": steps, "slot": slots, "parents": parents, "drawn": list(models), "grade_score": scores}
    return pl.DataFrame(dict.fromkeys(GROUP_COLUMNS, "x") | {"seed": 0} | columns, strict=False)


def test_chain_has_plateau_until_a_switch_improves_it():
    scores = [None, 1.0, 2.0, 2.00001, 0.5, None, 2.0, 3.0, 3.0, 3.0]

    improvements = find_improvements(make_answers(scores, "aaaaaaabba"))

    assert improvements.select("attempt", "plateau_length", "is_switch").rows() == [
        (2, None, False),
        (3, 4, False),
        (8, None, True),
    ]


def test_gains_below_the_tolerance_accumulate_and_are_no_plateau():
    scores = [0.0, *(2 + 0.00015 * index for index in range(11))]  # The tolerance is 0.0002.

    improvements = find_improvements(make_answers(scores, "a" * len(scores)))

    assert improvements["attempt"].to_list() == [1, 2, 4, 6, 8, 10, 12]
    assert improvements["plateau_length"].is_null().all()


def test_answers_without_scores_have_no_improvements():
    answers = make_answers([None, None], "aa").cast({"grade_score": pl.Float64})

    assert find_improvements(answers).is_empty()
    assert find_improvements(answers.clear()).is_empty()


def test_switch_in_tree_is_relative_to_the_parent():
    answers = make_answers([1.0, 2.0, 3.0], "abb", steps=[1, 2, 2], slots=[0, 0, 1])

    assert find_improvements(answers)["is_switch"].to_list() == [False, True, True]


def test_each_seed_has_its_own_best_score():
    high, low = (
        make_answers([5.0, 6.0], "aa"),
        make_answers([1.0, 0.0], "aa").with_columns(pl.col("seed") + 1),
    )

    assert find_improvements(pl.concat([high, low])).select("seed", "attempt").rows() == [
        (0, 1),
        (0, 2),
        (1, 1),
    ]
