"""The links from forks to their sources, which the plan records.

A fork is a trajectory that continues state `fork_step` of another trajectory, its source, and stores only the
later states. The parents of its first state are answers of its source, so whatever removes those answers must
remove the fork too.
"""

import polars as pl

from tts_async.store.run import TRAJECTORY_HASH, Run
from tts_async.store.schemas import GROUP_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.utils.hashing import compute_trajectory_key


def read_fork_links(run: Run) -> pl.DataFrame:
    """Return the `trajectory`, `source` and `fork_step` of each fork whose source is in the plan of `run`.

    `trajectory` and `source` are Polars hashes of TRAJECTORY_COLUMNS.
    """
    plan = run.open_table("plan").read()
    forks = plan.drop_nulls("source_trajectory")
    # The plan names a source by its stable key, which is computed here only for the problems with forks.
    candidates = plan.join(forks, on=["benchmark", "problem"], how="semi").select(TRAJECTORY_COLUMNS).unique()
    keys = pl.Series([compute_trajectory_key(*row) for row in candidates.iter_rows()], dtype=pl.Int64)
    sources = candidates.with_columns(source=TRAJECTORY_HASH, source_trajectory=keys)
    links = forks.join(sources.select("source", "source_trajectory"), on="source_trajectory")
    return links.select(TRAJECTORY_HASH, "source", "fork_step").unique()


def propagate_to_forks(run: Run, removals: pl.DataFrame) -> pl.DataFrame:
    """Return `removals` and the forks that depend on them, directly or through other forks.

    Each row is a `trajectory` hash and the first `step` that is removed, which is 0 for a dependent fork.
    """
    links, new_removals = read_fork_links(run), removals
    while new_removals.height:
        source_removals = links.join(new_removals, left_on="source", right_on="trajectory")
        detached_forks = source_removals.filter(pl.col("step") <= pl.col("fork_step"))
        new_removals = detached_forks.select("trajectory").with_columns(
            step=pl.lit(0, removals["step"].dtype)
        )
        links = links.join(new_removals, on="trajectory", how="anti")
        removals = pl.concat([removals, new_removals])
    return removals.group_by("trajectory").min()


def add_fork_groups(run: Run, groups: pl.DataFrame) -> pl.DataFrame:
    """Return the GROUP_COLUMNS of `groups` and of every group with a fork that depends on them."""
    plan = run.open_table("plan").read().with_columns(TRAJECTORY_HASH)
    removals = plan.join(groups, on=GROUP_COLUMNS, how="semi").select("trajectory", step=0)
    removed_plan = plan.join(propagate_to_forks(run, removals), on="trajectory", how="semi")
    return pl.concat([groups.select(GROUP_COLUMNS), removed_plan.select(GROUP_COLUMNS)]).unique()
