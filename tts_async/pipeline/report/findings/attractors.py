"""Findings on the paper's attractor metrics, each beside its chance control."""

from statistics import fmean

from tts_async.pipeline.report.caveats import list_hit_rate_limitations, sum_column
from tts_async.pipeline.report.findings.finding import (
    Finding,
    Sentence,
    cite_claim,
    describe_extremes,
    format_difference,
    format_distinct_models,
    link_extremes,
)
from tts_async.pipeline.report.formatting import format_integer_percent, format_percent
from tts_async.pipeline.report.links import link_to_row
from tts_async.pipeline.report.results import Results, Row, get_label

# An experiment with fewer pairs of trajectories that both end in an attractor appears only in the tables.
_MIN_PAIRS = 10
# The share of trajectories from which later hits, or stalls without a hit, are mentioned.
_MIN_NOTABLE_SHARE = 0.1


def describe_hit_rate(results: Results) -> Finding | None:
    """Return the finding on the hit rate by state 4 and its excess over chance, or None without one."""
    # A tree's first four states are just four of its answers, so its hit rate appears only in the tables.
    trees = {experiment.label for experiment in results.job.experiments if experiment.is_tree}
    rows = [row for row in results.collect_metric("hit_by_4") if get_label(row) not in trees]
    rows = _prefer_single_models(results, rows)
    if not rows or results.favors_fast_problems:
        return None
    sentences = [
        _describe_mean(results, rows),
        _describe_missed_stalls(results, rows),
        _describe_excess(results, rows),
    ]
    evidence = [describe_extremes(rows, "trajectory"), *list_hit_rate_limitations(results)]
    return Finding(list(filter(None, sentences)), " ".join(evidence), link_extremes(rows, "attractors"))


def _describe_mean(results: Results, rows: list[Row]) -> Sentence:
    """Return the sentence on the mean of the hit rates in `rows`, and on later hits if there are many."""
    mean = fmean(row["value"] for row in rows)
    text = (
        f"With {format_distinct_models(rows)}, {format_percent(mean)}% of trajectories were in an attractor "
        "by state 4"
    )
    curves = [results.get_curve(row, "hit_by_state") for row in rows]
    last_points = [curve.row(-1, named=True) for curve in curves if curve is not None]
    if len(last_points) == len(rows):
        last_mean = fmean(point["value"] for point in last_points)
        last_state = max(point["x"] for point in last_points)
        if last_mean - mean >= _MIN_NOTABLE_SHARE:
            text += f", and {format_percent(last_mean)}% by state {last_state:.0f}"
    # The `averages` table has this mean only for several experiments of single models.
    is_in_averages = len(rows) > 1 and rows[0]["model"] not in results.job.mixes
    source = link_to_row("the mean", "averages", "hit_by_4", column="mean") if is_in_averages else None
    return Sentence(f"{text}.", source)


def _describe_missed_stalls(results: Results, rows: list[Row]) -> Sentence | None:
    """Return the sentence on stalls without a hit in the experiments of `rows`, or None if they are rare."""
    # A trajectory that ends as soon as its answers agree looks stalled even if they are independent.
    if any(results.experiments[get_label(row)]["ended"] for row in rows):
        return None
    shares = [stalled["value"] for row in rows if (stalled := results.get_metric(row, "stalled_without_hit"))]
    if not shares or fmean(shares) < _MIN_NOTABLE_SHARE:
        return None
    percent = format_integer_percent(fmean(shares))
    return Sentence(
        f"The definition cannot see another {percent}%, which kept one final answer from state 4 on."
    )


def _describe_excess(results: Results, rows: list[Row]) -> Sentence:
    """Return the sentence that compares the hit rates in `rows` with chance."""
    if not (claim := results.claims.get("hits")):
        if all(results.experiments[get_label(row)]["hits_hidden"] for row in rows):
            return Sentence("This run is too small to measure the true rate.")
        return Sentence(
            "The chance level is unknown: it requires as many parallel samples of the same models."
        )
    difference = format_difference(claim)
    if claim["verdict"] in ("higher", "lower"):
        return cite_claim(claim, f"That is {claim['verdict']} than for independent samples: {difference}.")
    # An interval that excludes 0 has no verdict if memory is not established.
    qualifier = "is within noise" if claim["low"] <= 0 <= claim["high"] else "may come from wording alone"
    return cite_claim(claim, f"The difference from independent samples, {difference}, {qualifier}.")


def describe_suboptimal_attractors(results: Results) -> Finding | None:
    """Return the finding on `different_correctness`, or None without enough pairs and a chance control."""
    rows = [
        row
        for row in results.collect_metric("different_correctness")
        if row["n"] >= _MIN_PAIRS and results.get_metric(row, "hit_by_4_independent")
    ]
    if not (rows := _prefer_single_models(results, rows)) or results.favors_fast_problems:
        return None
    controls = [
        control for row in rows if (control := results.get_metric(row, "different_correctness_independent"))
    ]
    chance = (
        f"independent samples give {_format_pooled_share(controls)}"
        if controls
        else "independent samples form no such pair"
    )
    text = (
        f"With {format_distinct_models(rows)}, exactly one attractor had a correct answer in "
        f"{_format_pooled_share(rows)} pairs of trajectories that both ended in one; {chance}."
    )
    return Finding([Sentence(text)], describe_extremes(rows, "pair"), link_extremes(rows, "endings"))


def _format_pooled_share(rows: list[Row]) -> str:
    """Return the share of pairs over all `rows` of one metric, in the form "12.5% of 80"."""
    pair_count = sum_column(rows, "n")
    return f"{format_percent(sum_column(rows, 'count') / pair_count)}% of {pair_count:,}"


def _prefer_single_models(results: Results, rows: list[Row]) -> list[Row]:
    """Drop the mixes from `rows`, unless they have nothing else."""
    return [row for row in rows if row["model"] not in results.job.mixes] or rows
