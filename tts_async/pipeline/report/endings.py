"""Classifies how each trajectory ended, for the outcome chart, the problem table and a problem's grid."""

import polars as pl

from tts_async.pipeline.report.results import Results
from tts_async.store.schemas import EXPERIMENT_COLUMNS

# `stalled` means one final answer from state 4 on. With five states that is only two states, which is too few
# to mark as a stall.
_MIN_STATES_FOR_LONG_STALL = 6


def classify_endings(results: Results, *filters: pl.Expr) -> pl.DataFrame:
    """Return the rows of the `trajectories` table that pass `filters`, with three more columns.

    `sequential` says whether the method is sequential, and `long_stall` whether the trajectory stalled for at
    least three states. `ending` is one of:

        correct          at least half of its last output is correct
        stuck            its last three states have one incorrect final answer, as in `stuck_rate`
        incorrect        neither correct nor stuck
        stuck_ungraded   not graded, and its last three states have one final answer
        ungraded         not graded, otherwise
        unfinished       not finished
    """
    has_enough_states = pl.col("answers") >= _MIN_STATES_FOR_LONG_STALL * pl.col("population")
    long_stall = (pl.col("stalled") & has_enough_states).fill_null(False)
    ending = (
        pl.when(~pl.col("finished"))
        .then(pl.lit("unfinished"))
        .when(pl.col("accuracy").is_null())
        .then(pl.when("ended_stalled").then(pl.lit("stuck_ungraded")).otherwise(pl.lit("ungraded")))
        .when(pl.col("accuracy") >= 0.5)
        .then(pl.lit("correct"))
        .otherwise(pl.when("stuck").then(pl.lit("stuck")).otherwise(pl.lit("incorrect")))
    )
    experiments = results.get_table("experiments").select(
        *EXPERIMENT_COLUMNS, "population", sequential=pl.col("rule").is_not_null()
    )
    with results.scan_table("trajectories") as trajectories:
        return (
            trajectories.filter(True, *filters)
            .join(experiments.lazy(), on=EXPERIMENT_COLUMNS, how="left", maintain_order="left")
            .with_columns(long_stall=long_stall, ending=ending)
            .drop("population", "ended_stalled", "stuck")
            .collect()
        )
