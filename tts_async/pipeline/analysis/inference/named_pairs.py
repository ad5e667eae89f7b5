"""Finds experiments of an analysed run by name and compares them in pairs, for the `compare` command."""

from collections import defaultdict
from itertools import product

import numpy as np
import polars as pl

from tts_async.config.experiment_names import format_label, match_labels
from tts_async.errors import InputError
from tts_async.pipeline.analysis.forks.pairs import compare_arms, has_fork
from tts_async.pipeline.analysis.forks.rates import get_label_row
from tts_async.pipeline.analysis.inference.comparisons import (
    Difference,
    pool_differences,
    withhold_unconfirmed_verdict,
)
from tts_async.pipeline.analysis.inference.estimates import (
    ExperimentTallies,
    Row,
    get_label_columns,
    get_label_tuple,
)
from tts_async.pipeline.analysis.inference.intervals import Correction
from tts_async.pipeline.analysis.inference.scores import BEST_SCORE_WINS, FINAL_SCORE_WINS, ScoredPair
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS

_PRIMARY_MEMORY, _MEMORY = ("primary_memory", "attempts"), ("memory", "attempts")
# The (metric, matched) pairs that get a verdict, with a joint correction. All others are descriptive.
TESTED_METRICS = [
    ("accuracy", "nothing"),
    ("coverage", "nothing"),
    ("accuracy", "attempts"),
    ("coverage", "attempts"),
    _PRIMARY_MEMORY,
    ("repeat", "attempts"),
    ("hit_by_4_excess", "attempts"),
    ("accuracy", "usd"),
    ("coverage", "usd"),
    *product((BEST_SCORE_WINS, FINAL_SCORE_WINS), ("nothing", "attempts")),
    (BEST_SCORE_WINS, "usd"),
    ("recovery_rate", "attempts"),
    ("regression_rate", "attempts"),
]
_MAX_LISTED_NAMES = 12


def format_experiment_name(experiment: Row) -> str:
    """Return the full name of `experiment`, such as "imo/self_refine/oss"."""
    return format_label(get_label_tuple(experiment))


def find_pairs(run: Run, this: str, other: str) -> list[tuple[Row, Row]]:
    """Return pairs of the experiments that match the names `this` and `other`.

    If a name matches several experiments, those that differ in the fewest label columns are paired.
    """
    run.result("sample")  # Raises for an analysis by an older release, which must be repeated.
    fork_rows = [get_label_row(item) for item in run.manifest.job.experiments if item.fork]
    experiments = run.result("experiments").to_dicts() + fork_rows
    this_matches, other_matches = (find_experiments(experiments, name, run) for name in (this, other))
    if this_matches == other_matches:
        raise InputError(
            f"{this!r} and {other!r} match the same experiments. Give two different experiments."
        )
    this_side = _remove_subset(this_matches, other_matches)
    other_side = _remove_subset(other_matches, this_matches)
    pairs = _find_closest_pairs(this_side, other_side)
    paired_names = [format_experiment_name(experiment) for pair in pairs for experiment in pair]
    if not pairs or len(set(paired_names)) < len(paired_names):
        raise InputError(
            f"Cannot pair {this!r} with {other!r} one-to-one within a benchmark. Use more specific names. "
            f"{this!r} matches {_format_names(this_side)}; {other!r} matches {_format_names(other_side)}."
        )
    return pairs


def _find_closest_pairs(this_side: list[Row], other_side: list[Row]) -> list[tuple[Row, Row]]:
    """Return the pairs of distinct experiments on one benchmark that differ in the fewest label columns."""
    pairs_by_distance: dict[int, list[tuple[Row, Row]]] = defaultdict(list)
    for this, other in product(this_side, other_side):
        if this["benchmark"] == other["benchmark"] and this != other:
            distance = sum(this[column] != other[column] for column in EXPERIMENT_COLUMNS)
            pairs_by_distance[distance].append((this, other))
    return pairs_by_distance[min(pairs_by_distance, default=0)]


def _remove_subset(experiments: list[Row], subset: list[Row]) -> list[Row]:
    """Return `experiments` without `subset`, or unchanged if it does not contain all of `subset`.

    For example, when `rsa` is compared with `rsa/terse`, it means all other variants of `rsa`.
    """
    if all(experiment in experiments for experiment in subset):
        return [experiment for experiment in experiments if experiment not in subset]
    return experiments


def find_experiments(experiments: list[Row], name: str, run: Run) -> list[Row]:
    """Return the `experiments` whose full name equals `name`, or else contains all parts of `name`."""
    by_label = {get_label_tuple(row): row for row in experiments}
    matches = [by_label[label] for label in match_labels(by_label, name)]
    if not matches:
        raise InputError(
            f"{run.directory} has no experiment {name!r}. Use one of these names, or some of its "
            f"slash-separated parts: {_format_names(experiments)}."
        )
    return matches


def _format_names(experiments: list[Row]) -> str:
    names = ", ".join(map(format_experiment_name, experiments[:_MAX_LISTED_NAMES]))
    omitted_count = len(experiments) - _MAX_LISTED_NAMES
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def compare_pairs(run: Run, pairs: list[tuple[Row, Row]]) -> pl.DataFrame:
    """Return one row per metric, pooled over `pairs`. Only the rows in TESTED_METRICS have a verdict.

    Like the claims, the rows use the completed prefix of the problems, and allow for repeated readings.
    """
    sample = run.result("sample")
    differences = _collect_differences(run, pairs, sample.filter("in_prefix"))
    tested = [key for key in TESTED_METRICS if key in differences]
    if any(experiment["hits_hidden"] for pair in pairs if not has_fork(pair) for experiment in pair):
        tested = [(metric, unit) for metric, unit in tested if metric != "hit_by_4_excess"]
    correction = Correction.for_run(max(1, len(tested)), is_interim=not sample["in_prefix"].all())

    def build_row(key: tuple[str, str], correction: Correction | None) -> Row:
        return pool_differences(differences[key]).to_row(correction) | {"pairs": len(differences[key])}

    memory_rows = [build_row(key, correction) for key in (_PRIMARY_MEMORY, _MEMORY) if key in differences]
    if not all(row["verdict"] for row in withhold_unconfirmed_verdict(memory_rows)):
        tested.remove(_PRIMARY_MEMORY)
    rows = [build_row(key, correction) for key in tested]
    rows += (build_row(key, None) | {"verdict": None, "p": None} for key in differences if key not in tested)
    schema = {name: dtype for name, dtype in TABLES["comparisons"].items() if rows and name in rows[0]}
    return pl.DataFrame(rows, schema | {"pairs": pl.Int64()})


def _collect_differences(
    run: Run, pairs: list[tuple[Row, Row]], problems: pl.DataFrame
) -> dict[tuple[str, str], list[Difference]]:
    """Return the differences of `pairs` on `problems`, by metric and by their `matched` unit."""
    differences: dict[tuple[str, str], list[Difference]] = defaultdict(list)
    for difference in compare_arms(run, list(filter(has_fork, pairs))):
        differences[difference.metric, difference.matched].append(difference)
    pairs = [pair for pair in pairs if not has_fork(pair)]
    # At equal attempts, 60 rounds of refinement against one direct answer would be cut to the first round.
    has_unequal_attempts = any(this["attempts"] != other["attempts"] for this, other in pairs)
    for this, other in pairs:
        if this["benchmark"] not in problems["benchmark"]:
            continue
        pair = ScoredPair(_load_tallies(run, this, problems), _load_tallies(run, other, problems))
        at_full_length = pair.compare_at_full_length() if has_unequal_attempts else ()
        for difference in (*at_full_length, *pair.compare_at_equal_cost()):
            differences[difference.metric, difference.matched].append(difference)
    return differences


def _load_tallies(run: Run, experiment: Row, problems: pl.DataFrame) -> ExperimentTallies:
    """Return the stored tallies of `experiment` on `problems`, which are rows of the `sample` table."""
    problems = problems.filter(benchmark=experiment["benchmark"]).with_row_index("problem_index")
    all_tallies = pl.scan_parquet(run.analysis_directory / "tallies.parquet", glob=False)
    tallies = all_tallies.filter(**get_label_columns(experiment)).collect(engine="streaming")
    cluster_ids = problems["cluster"].to_numpy().astype(np.intp)
    return ExperimentTallies(experiment, tallies.join(problems, on="problem"), cluster_ids)
