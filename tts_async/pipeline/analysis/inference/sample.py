"""The `sample` table: which problems the claims may use, and which of them are not independent."""

import numpy as np
import orjson
import polars as pl
import scipy

from tts_async.datasets.problem import shuffle_with_seed
from tts_async.pipeline.analysis.group import Floats, Ints
from tts_async.store.run import Run

_KEY_COLUMNS = ["benchmark", "problem"]


def build_sample_table(run: Run, groups: pl.DataFrame) -> pl.DataFrame:
    """Return one row per problem of `groups`, in their order. `groups` has a column `complete`.

    Besides the columns of the `sample` table, it has the two that `compute_guess_coverage` reads:
    `option_count`, and `same_gold_count`, the number of other problems with the same gold answer.
    """
    problems = groups.group_by(_KEY_COLUMNS, maintain_order=True).agg(pl.col("complete").all())
    keys: list[tuple[str, str]] = problems.select(_KEY_COLUMNS).rows()
    # The scheduler starts problems in this order. It does not depend on any answer, unlike the order in which
    # problems finish, so each of its prefixes is a random sample.
    ranks = {key: rank for rank, key in enumerate(shuffle_with_seed(keys, "order"))}
    problems = problems.with_columns(rank=pl.Series([ranks[key] for key in keys], dtype=pl.Int64)).join(
        _read_problem_keys(run), on=_KEY_COLUMNS, how="left", maintain_order="left"
    )
    # The completed prefix ends before the first incomplete problem.
    prefix_length = pl.col("rank").filter(~pl.col("complete")).min().fill_null(pl.len())
    has_gold = pl.col("gold_hash").is_not_null()
    # An import may omit the gold answers of a multiple-choice benchmark, so its guessing rate is unknown.
    default_count = None if run.manifest.imported_from else 0
    return problems.with_columns(
        in_prefix=pl.col("rank") < prefix_length,
        cluster=_find_clusters(problems.select("question_hash", "cluster_name")),
        same_gold_count=pl.when(has_gold)
        .then(pl.len().over("benchmark", "gold_hash") - 1)
        .otherwise(default_count),
    )


def _read_problem_keys(run: Run) -> pl.DataFrame:
    """Return each stored problem's hashes of its question and gold answer, its option count and cluster."""
    cluster_columns = {
        name: item.cluster_by for name, item in run.manifest.job.benchmarks.items() if item.cluster_by
    }
    problems = run.open_table("problems").scan()
    question = pl.col("question").str.replace_all(r"\s+", " ").str.strip_chars()
    history = pl.col("history").list.eval(pl.element().struct.field("content")).list.join("\n").fill_null("")
    keys = problems.select(
        *_KEY_COLUMNS,
        question_hash=pl.when(question != "").then(pl.concat_str(history, question, separator="\n").hash()),
        gold_hash=pl.when(pl.col("gold").is_not_null()).then(pl.col("gold").hash()),
        option_count=pl.col("choices").list.len().fill_null(0),
        columns=pl.when(pl.col("benchmark").is_in(list(cluster_columns))).then("columns"),
    ).collect(engine="streaming")
    cluster_names = []
    for benchmark, columns in keys.select("benchmark", "columns").iter_rows():
        value = orjson.loads(columns).get(cluster_columns[benchmark]) if columns else None
        cluster_names.append(None if value in (None, "") else f"{cluster_columns[benchmark]}={value}")
    return keys.drop("columns").with_columns(cluster_name=pl.Series(cluster_names, dtype=pl.String))


def _find_clusters(keys: pl.DataFrame) -> Ints:
    """Return a cluster index for each row of `keys`.

    Two rows are linked if they have an equal non-null value in any column. The clusters are the connected
    components of those links.
    """
    row = pl.col("row")
    # For each row and column, the first row with the same value. A null value links the row to itself.
    linked_rows = keys.with_row_index("row").select(
        pl.when(pl.col(name).is_null()).then(row).otherwise(row.first().over(name)).alias(name)
        for name in keys.columns
    )
    sources, targets = np.repeat(np.arange(keys.height), keys.width), linked_rows.to_numpy().ravel()
    graph = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(keys.height,) * 2)
    _, cluster_indices = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return np.asarray(cluster_indices, np.intp)


def compute_guess_coverage(problems: pl.DataFrame, guess_counts: Floats) -> Floats:
    """Return the probability that `guess_counts` guesses solve each of one benchmark's `problems`.

    A guess ignores the question. It is a random option if the problem has options, and otherwise the gold
    answer of another problem. The result is NaN where it is unknown.
    """
    option_count = problems["option_count"].cast(pl.Float64).to_numpy()
    same_gold_count = problems["same_gold_count"].cast(pl.Float64).to_numpy()
    options_all_miss = (1 - 1 / np.maximum(option_count, 1)) ** guess_counts
    golds_all_miss = _compute_all_miss_probability(problems.height - 1, same_gold_count, guess_counts)
    return 1 - np.where(option_count > 0, options_all_miss, golds_all_miss)


def _compute_all_miss_probability(item_count: int, hit_counts: Floats, draw_counts: Floats) -> Floats:
    """Return the probability that `draw_counts` of `item_count` items include none of `hit_counts` hits.

    Drawing without replacement makes the result unbiased, as for pass@k. It is NaN where `hit_counts` is.
    """
    draw_counts = np.minimum(np.ceil(draw_counts), item_count)
    miss_counts = item_count - np.nan_to_num(hit_counts)

    def compute_log_permutations(count: Floats | int) -> Floats:
        """Return the logarithm of the number of ways to draw `draw_counts` of `count` items in order."""
        remaining = np.maximum(count - draw_counts, 0)
        return np.asarray(scipy.special.gammaln(count + 1) - scipy.special.gammaln(remaining + 1))

    probability = np.exp(compute_log_permutations(miss_counts) - compute_log_permutations(item_count))
    return np.where(np.isnan(hit_counts), np.nan, probability * (draw_counts <= miss_counts))
