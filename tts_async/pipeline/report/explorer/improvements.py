"""Finds where each trajectory's best score improved, and the plateaus and model switches at those answers."""

from math import inf

import polars as pl

from tts_async.config.job import SCORE_TOLERANCE, STALL_STATES
from tts_async.store.schemas import GROUP_COLUMNS, TRAJECTORY_COLUMNS

# Sorting by these columns puts each trajectory in the order of its attempts. Only imports have the second.
ATTEMPT_ORDER = ("seed", "generation_index", "step", "slot")
# A plateau lasts for at least this share of its trajectory's attempts.
_MIN_PLATEAU_SHARE = 0.25
_POSITION_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "slot")


def find_improvements(answers: pl.DataFrame) -> pl.DataFrame:
    """Return the position and `grade_score` of each of `answers` that has its trajectory's best score so far.

    `answers` must be sorted by `ATTEMPT_ORDER`. The result also has these columns:

        attempt          the answer's number in its trajectory, from 1
        plateau_length   the number of attempts after it without an improvement, or null if it is no plateau
        is_switch        whether other models wrote all of its parents
    """
    score, attempt = pl.col("grade_score"), pl.col("attempt")
    previous_best = score.cum_max().forward_fill().shift().over(TRAJECTORY_COLUMNS)
    score_range = (score.max() - score.min()).over(GROUP_COLUMNS)
    tolerance = SCORE_TOLERANCE * pl.min_horizontal(score.abs(), score_range)
    next_attempt = attempt.shift(-1).over(TRAJECTORY_COLUMNS).fill_null(pl.col("attempt_count") + 1)
    gap = next_attempt - attempt - 1
    is_plateau = (gap >= STALL_STATES) & (gap >= _MIN_PLATEAU_SHARE * pl.col("attempt_count"))
    records = answers.select(
        *_POSITION_COLUMNS,
        *("parents", "drawn", "grade_score"),
        tolerance=tolerance,
        attempt=pl.int_range(1, pl.len() + 1).over(TRAJECTORY_COLUMNS),
        attempt_count=pl.len().over(TRAJECTORY_COLUMNS),
    ).filter((score > previous_best).fill_null(score.is_not_null()))
    improvements = _drop_negligible_gains(records).with_columns(plateau_length=pl.when(is_plateau).then(gap))
    switches = _find_switches(improvements, answers)
    return improvements.join(switches, on=_POSITION_COLUMNS, how="left", maintain_order="left").select(
        *_POSITION_COLUMNS, "grade_score", "attempt", "plateau_length", pl.col("is_switch").fill_null(False)
    )


def _drop_negligible_gains(records: pl.DataFrame) -> pl.DataFrame:
    """Return the `records` that exceed their trajectory's last returned score by more than `tolerance`.

    Small gains therefore accumulate, as they do in the metric `late_improvement`.
    """
    rows = records.select(*TRAJECTORY_COLUMNS, "grade_score", "tolerance").iter_rows()
    last_scores: dict[tuple[object, ...], float] = {}
    indexes = []
    for index, (*trajectory, score, tolerance) in enumerate(rows):
        if score > last_scores.get(tuple(trajectory), -inf) + tolerance:
            last_scores[tuple(trajectory)] = score
            indexes.append(index)
    return records[pl.Series(indexes, dtype=pl.UInt32)]


def _find_switches(children: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
    """Return the position and `is_switch` of each of `children` that has a parent among `answers`."""
    parents = answers.select(*TRAJECTORY_COLUMNS, pl.col("step") + 1, parents="slot", parent_model="drawn")
    is_other_model = (pl.col("drawn") != pl.col("parent_model")).fill_null(False)
    return (
        children.explode("parents")
        .join(parents, on=[*TRAJECTORY_COLUMNS, "step", "parents"])
        .group_by(_POSITION_COLUMNS)
        .agg(is_switch=is_other_model.all())
    )
