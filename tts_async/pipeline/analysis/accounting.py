"""The `usage`, `hosts` and `experiments` tables: what a run planned, completed and spent."""

import polars as pl

from tts_async.config.job import Job
from tts_async.messages import TRUNCATED_REASONS
from tts_async.pipeline.analysis.search.attractors import select_rule
from tts_async.pipeline.analysis.search.group_search import PAPER_ANSWERS, PAPER_SEEDS, POPULATION_STATES
from tts_async.score import FAILURE_OUTCOMES
from tts_async.store.schemas import EXPERIMENT_COLUMNS

# Costs are summed as integer picodollars, because a sum of floats would depend on the order of the rows.
PICODOLLARS_PER_USD = 1e12
_TOKEN_COLUMNS = ("input_tokens", "output_tokens", "reasoning_tokens", "cached_tokens")
CALL_COLUMNS = ("drawn", "stage", "finish_reason", "resampled", "cost", "host", *_TOKEN_COLUMNS)
_IMPORTED_USAGE_COLUMNS = {f"given_{name}": name for name in ("input_tokens", "output_tokens", "cost")}
IMPORTED_CALL_COLUMNS = ("drawn", "finish_reason", *_IMPORTED_USAGE_COLUMNS)
# In a chain with fewer states than this, slow drift between clusters can be mistaken for an attractor.
SHORT_CHAIN_STATES = 20
# The number of keys that are kept as examples of answers without a final answer.
_MAX_EXAMPLES = 3


def build_cost_columns(job: Job) -> list[pl.Expr]:
    """Return expressions for a call's `usd` (in picodollars) and output `tokens`.

    The cost uses the prices in `job`, or the recorded cost for a model that has no price there.
    """
    prices = {name: model.usd_per_million for name, model in job.models.items() if model.usd_per_million}
    list_costs = [
        pl.when(pl.col("drawn") == name).then(
            (pl.col("input_tokens") * price.input + pl.col("output_tokens") * price.output) / 1e6
        )
        for name, price in prices.items()
    ]
    tokens = pl.col("output_tokens").cast(pl.Int64)
    return [_to_picodollars(pl.coalesce(*list_costs, "cost")).alias("usd"), tokens.alias("tokens")]


def describe_imported_calls(answers: pl.DataFrame, no_calls: pl.DataFrame) -> pl.DataFrame:
    """Return one generation call for each of the imported `answers`.

    `no_calls` is an empty table of calls, which supplies the columns that the answers lack.
    """
    calls = answers.rename(_IMPORTED_USAGE_COLUMNS).with_columns(stage=pl.lit("generate"))
    return pl.concat([no_calls, calls], how="diagonal")


def sum_if_known(column: str) -> pl.Expr:
    """Return an expression for the sum of `column` that is null if any value is null."""
    return pl.when(~pl.col(column).has_nulls()).then(pl.col(column).sum()).alias(column)


def count_usage(calls: pl.DataFrame) -> pl.DataFrame:
    """Aggregate `calls` by experiment, model, stage and host."""
    return calls.group_by(*EXPERIMENT_COLUMNS, "drawn", "stage", "host").agg(
        pl.col(_TOKEN_COLUMNS).cast(pl.Int64).sum(),
        **{f"{name}_reported": pl.col(name).count() for name in ("input_tokens", "output_tokens")},
        calls=pl.len(),
        truncated=pl.col("finish_reason").is_in(TRUNCATED_REASONS).sum(),
        resampled=pl.col("resampled").sum(),
        unpriced=pl.col("cost").null_count(),
        cost=_to_picodollars(pl.col("cost")).sum(),
    )


def build_usage_table(usage_counts: list[pl.DataFrame], failures: pl.DataFrame) -> pl.DataFrame:
    """Combine the results of `count_usage` and the run's `failures` into the `usage` table."""
    failure_counts = failures.group_by("drawn", "stage").agg(failures=pl.len())
    rows = pl.concat([*usage_counts, failure_counts], how="diagonal").drop(*EXPERIMENT_COLUMNS, "host")
    totals = rows.group_by("drawn", "stage").agg(pl.all().sum())
    # A cost or token count is null if no call has one.
    cost = pl.when(pl.col("unpriced") < pl.col("calls")).then(pl.col("cost") / PICODOLLARS_PER_USD)
    tokens = (
        pl.when((pl.col(f"{name}_reported") > 0) | (pl.col("calls") == 0)).then(name).alias(name)
        for name in ("input_tokens", "output_tokens")
    )
    return totals.with_columns(*tokens, cost=cost).sort("drawn", "stage")


def build_hosts_table(usage_counts: list[pl.DataFrame], job: Job) -> pl.DataFrame:
    """Combine the results of `count_usage` into the `hosts` table.

    A server that `job` starts is one host, although it has another port after each resume.
    """
    served_endpoints = {name for name, endpoint in job.endpoints.items() if endpoint.serve}
    served_models = [name for name, model in job.models.items() if model.endpoint in served_endpoints]
    without_port = pl.col("host").str.replace(r":\d+$", "")
    calls = pl.concat(usage_counts).filter(stage="generate").drop_nulls("host")
    calls = calls.with_columns(
        host=pl.when(pl.col("drawn").is_in(served_models)).then(without_port).otherwise("host")
    )
    totals = calls.group_by(*EXPERIMENT_COLUMNS, "drawn", "host").agg(pl.col("calls").cast(pl.Int64).sum())
    share = pl.col("calls") / pl.col("calls").sum().over(*EXPERIMENT_COLUMNS, "drawn")
    return totals.with_columns(share=share).sort(*EXPERIMENT_COLUMNS, "drawn", "host")


def _to_picodollars(usd: pl.Expr) -> pl.Expr:
    return (usd * PICODOLLARS_PER_USD).round().cast(pl.Int64)


def count_answers(plan: pl.DataFrame, answers: pl.DataFrame) -> pl.DataFrame:
    """Count one batch's `answers`, missing data and costs, with one row per experiment in `plan`."""
    outcome, no_verdict = pl.col("outcome"), pl.col("correct").is_null()
    # An imported answer that comes with a verdict needs no final answer.
    no_final = pl.col("canonical").is_null() & (
        outcome.is_in(["wrong", "scored"]) | (no_verdict & (outcome == "no_gold"))
    )
    counts = answers.group_by("trajectory").agg(
        answers=pl.len(),
        empty=(pl.col("embedded") & pl.col("vector_key").is_null()).sum(),
        truncated=pl.col("truncated").sum(),
        no_gold=(no_verdict & (outcome == "no_gold")).sum(),
        grader_errors=(no_verdict & outcome.is_in(FAILURE_OUTCOMES)).sum(),
        pending=pl.col("pending").sum(),
        no_final=no_final.sum(),
        no_final_keys=pl.col("key").filter(no_final),
    )
    costs = plan.select(*EXPERIMENT_COLUMNS, "failed_calls", "usd", "tokens").with_row_index("trajectory")
    by_trajectory = costs.join(counts, on="trajectory", how="left", maintain_order="left")
    return _sum_by_experiment(by_trajectory.drop("trajectory"))


def build_experiments_table(
    plan: pl.DataFrame, answer_counts: list[pl.DataFrame], groups: pl.DataFrame, eps0: float
) -> pl.DataFrame:
    """Build the `experiments` table from `plan`, the results of `count_answers` and the rows of `groups`.

    `tables.py` defines its columns. `eps0` is the job's retention threshold.
    """
    planned_sizes = plan.group_by(EXPERIMENT_COLUMNS).agg(
        pl.col("states").max(),
        pl.first("sequential", "independent", "stops", "is_tree"),
        ended=(pl.col("answers") < pl.col("max_attempts")).sum(),
        median_states=pl.col("states").median(),
        seeds=pl.col("problem").unique_counts().max(),
        attempts=pl.col("max_attempts").max(),
        # A lower bound on the population size that is known before any answer exists.
        min_population=(pl.col("answers") // pl.col("states")).max(),
    )
    search_statuses = ("searched", "too_small", "not_embedded", "not_searched")
    group_counts = groups.group_by(EXPERIMENT_COLUMNS).agg(
        pl.col("population", "parents").max(),
        pl.col("finished", "cut_to_five", "in_blocks", "partly_searched").sum(),
        groups=pl.len(),
        unfinished=(pl.col("finished") == 0).sum(),
        **{status: (pl.col("status") == status).sum() for status in search_statuses},
    )
    table = (
        planned_sizes.join(group_counts, on=EXPERIMENT_COLUMNS)
        .join(_sum_by_experiment(pl.concat(answer_counts)), on=EXPERIMENT_COLUMNS)
        .sort(EXPERIMENT_COLUMNS)
        .with_columns(population=pl.max_horizontal("population", "min_population"))
    )
    return _add_search_columns(table, eps0)


def _add_search_columns(experiments: pl.DataFrame, eps0: float) -> pl.DataFrame:
    """Add each experiment's attractor `rule` and threshold, and whether its hit rate is unreliable."""
    sizes = experiments.select("population", "parents").iter_rows()
    rules = [select_rule(population_size, parent_count, eps0) for population_size, parent_count in sizes]
    median_states = pl.col("median_states")
    table = experiments.with_columns(
        rule=pl.when("sequential").then(pl.Series([rule for rule, _ in rules])),
        eps0=pl.when("sequential").then(pl.Series([float(threshold) for _, threshold in rules])),
    ).with_columns(short=pl.col("rule").eq_missing("per_cluster") & (median_states < SHORT_CHAIN_STATES))
    # A search with fewer seeds or answers than the paper's may miss attractors, which sets `hits_hidden`.
    searched_states = (
        pl.when(rule="pooled").then(median_states.clip(None, POPULATION_STATES)).otherwise(median_states)
    )
    searched_answers = pl.col("seeds") * searched_states * pl.col("population")
    is_small = (pl.col("seeds") < PAPER_SEEDS) | (searched_answers < PAPER_ANSWERS)
    return table.with_columns(
        hits_hidden=pl.col("sequential")
        & (is_small | pl.col("is_tree") | pl.col("short") | (pl.col("ended") > 0))
    )


def _sum_by_experiment(counts: pl.DataFrame) -> pl.DataFrame:
    """Sum the columns of `counts` by experiment, except `no_final_keys`, of which a few are kept."""
    # Keys are hashes, so the lowest ones are a random sample.
    examples = pl.col("no_final_keys").explode().drop_nulls().sort().head(_MAX_EXAMPLES)
    sums = pl.exclude("usd", "tokens", "no_final_keys").sum()
    costs = sum_if_known("usd"), sum_if_known("tokens")
    return counts.group_by(EXPERIMENT_COLUMNS).agg(sums, *costs, examples)
