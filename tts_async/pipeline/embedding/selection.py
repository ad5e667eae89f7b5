"""Selection of the answers that the analysis needs vectors for. No answer text is read."""

from collections.abc import Iterable

import polars as pl

from tts_async.config.analysis import MAX_SEARCHED_TREE_ANSWERS, AnalysisSettings
from tts_async.config.job import Experiment, Job
from tts_async.datasets.problem import shuffle_with_seed
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, GROUP_COLUMNS

# An item is one answer under one analysis seed. These columns identify it.
ITEM_COLUMNS = ["key", "analysis_seed"]
_PROBLEM_COLUMNS = ["benchmark", "problem"]


def select_answers(run: Run, job: Job, *, by_group: bool) -> pl.DataFrame:
    """Return `key`, `analysis_seed`, `checksum` and `given_vector` of the items to embed, in order.

    By default they are in storage order, so that each stored part is read once. With `by_group`, each group's
    items are consecutive, and problems are in generation order, so that their texts are still stored close
    together. The items of the stability check follow, with the next analysis seed.
    """
    settings = job.analysis
    plan = run.read_plan().filter(pl.col("fork_step").is_null())  # Forks are not clustered.
    # `index` is the row number of an answer's trajectory in `plan`, and `row` its position in storage.
    answers = (
        run.read_planned_rows("answers", plan, ["checksum", "given_vector", "given_cluster"])
        .with_row_index("row")
        .with_columns(labelled=pl.col("given_cluster").is_not_null())
        .drop("given_cluster")
    )
    trajectory_stats = answers.group_by("index").agg(
        pl.col("row").min(), pl.col("labelled").any(), stored=pl.len()
    )

    trajectories = _select_analyzable(
        plan.with_row_index().join(trajectory_stats, on="index", how="left"), job
    )
    stability_trajectories = trajectories.filter("sequential").join(
        _sample_stability_problems(trajectories, settings), on=_PROBLEM_COLUMNS, how="semi"
    )
    return pl.concat(
        answers.join(selected.select("index", "order"), on="index")
        .sort(["order", "row"] if by_group else "row")
        .select("key", "checksum", "given_vector", analysis_seed=pl.lit(seed, pl.Int32))
        for seed, selected in enumerate((trajectories, stability_trajectories), settings.seed)
    )


def _select_analyzable(trajectories: pl.DataFrame, job: Job) -> pl.DataFrame:
    """Return the `trajectories` of finished sequential groups and of their independent controls.

    Groups with imported cluster labels or a very large tree are excluded. `order` ranks the result by group.
    """

    def belongs_to(experiments: Iterable[Experiment | None]) -> pl.Expr:
        labels = ["\0".join(experiment.label) for experiment in experiments if experiment]
        return pl.concat_str(EXPERIMENT_COLUMNS, separator="\0").is_in(labels)

    is_tree = belongs_to(experiment for experiment in job.experiments if experiment.is_tree)
    stops_early = belongs_to(experiment for experiment in job.experiments if experiment.stop)
    has_several_states = (pl.col("states").max() > 1).over(EXPERIMENT_COLUMNS)
    is_sequential = (has_several_states | is_tree) & ~stops_early
    has_sequential_group = pl.col("sequential").any().over(*_PROBLEM_COLUMNS, "model")
    is_control = belongs_to(map(job.find_control, job.experiments)) & has_sequential_group
    is_finished = (pl.col("stored").fill_null(0) >= pl.col("answers")).all().over(GROUP_COLUMNS)
    is_too_large = is_tree & (pl.col("answers").max().over(GROUP_COLUMNS) > MAX_SEARCHED_TREE_ANSWERS)
    return (
        trajectories.filter(~is_too_large)
        .with_columns(sequential=is_sequential)
        .filter(is_finished & ~pl.col("labelled").any().over(GROUP_COLUMNS))
        .filter(pl.col("sequential") | is_control)
        .sort(pl.col("row").min().over(_PROBLEM_COLUMNS), ~pl.col("sequential"), *GROUP_COLUMNS)
        .with_row_index("order")
    )


def _sample_stability_problems(trajectories: pl.DataFrame, settings: AnalysisSettings) -> pl.DataFrame:
    """Return `stability_problems` problems per benchmark. A larger sample contains a smaller one."""
    problems = shuffle_with_seed(
        trajectories.select(_PROBLEM_COLUMNS).unique().rows(), "stability", settings.seed
    )
    is_sampled = pl.int_range(pl.len()).over("benchmark") < settings.stability_problems
    return pl.DataFrame(problems, dict.fromkeys(_PROBLEM_COLUMNS, pl.String), orient="row").filter(is_sampled)
