"""Says whether an unfinished run has already decided its main comparison, and what finishing would cost."""

import polars as pl

from tts_async.pipeline.analysis.claims import CLAIMS
from tts_async.pipeline.report.findings.finding import format_difference
from tts_async.pipeline.report.results import Results
from tts_async.store.schemas import EXPERIMENT_COLUMNS
from tts_async.utils.text import format_count, format_usd


def describe_decision(results: Results, remaining_answer_count: int | None = None) -> str | None:
    """Return the state of the main comparison, or None if the run is finished or has no such claim.

    `remaining_answer_count` is the number of answers that are missing now, if it changed since the analysis.
    """
    names = [name for name, claim in results.claims.items() if CLAIMS[name].priority and claim["interim"]]
    if not names:
        return None
    main_name = max(names, key=lambda name: CLAIMS[name].priority)
    claim, title, sample = results.claims[main_name], CLAIMS[main_name].title, results.get_table("sample")
    state = "is not decided yet" if claim["verdict"] == "within_noise" else "is already decided"
    sentence = (
        f"The main comparison {state}. {title}: {format_difference(claim)}, from the first "
        f"{sample['in_prefix'].sum():,} of {format_count(sample.height, 'problem')}."
    )
    cost = _estimate_remaining_cost(results, remaining_answer_count)
    return f"{sentence} Finishing the generation would cost about {cost} more." if cost else sentence


def _estimate_remaining_cost(results: Results, remaining_answer_count: int | None) -> str | None:
    """Return the cost of generating the unfinished trajectories in USD or tokens, or None if it is unknown.

    If `remaining_answer_count` is lower than it was at the time of the analysis, the cost shrinks with it.
    """
    prefix = results.get_table("sample").select("benchmark", "problem", "in_prefix")
    with results.scan_table("trajectories") as all_trajectories:
        trajectories = all_trajectories.join(prefix.lazy(), on=["benchmark", "problem"]).collect()
    scale = 1.0
    if remaining_answer_count is not None:
        scale = min(1, remaining_answer_count / max(1, _sum_remaining(trajectories, "answers")))
    if usd := scale * _sum_remaining(trajectories, "usd"):
        return format_usd(usd)
    if tokens := scale * _sum_remaining(trajectories, "tokens"):
        return f"{tokens:,.0f} output tokens"
    return None


def _sum_remaining(trajectories: pl.DataFrame, column: str) -> float:
    """Return how much the unfinished `trajectories` will add to the cost in `column`, or 0 if it is unknown.

    The mean cost comes from the completed prefix, because the other finished trajectories are the short ones.
    """
    mean = pl.col(column).filter(pl.col("in_prefix") & pl.col("finished")).mean()
    # An experiment with no problem in the prefix gets the mean of its configuration on other benchmarks.
    expected = pl.coalesce(mean.over(EXPERIMENT_COLUMNS), mean.over("method", "variant", "model"))
    remaining = trajectories.select((expected - pl.col(column)).filter(~pl.col("finished"))).to_series()
    return 0 if remaining.has_nulls() else max(0, float(remaining.sum()))
