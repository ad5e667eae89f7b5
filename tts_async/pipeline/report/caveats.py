"""Warnings that qualify a run's results: what is simulated, unfinished, missing or unreliable."""

from collections import defaultdict
from collections.abc import Collection
from itertools import combinations

import numpy as np
import scipy  # Its submodules load on first use, so they do not delay the viewer's start.

from tts_async.config.shard import describe_shards
from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.importing.experiments import describe_import
from tts_async.pipeline.report.formatting import format_integer_percent, join_names
from tts_async.pipeline.report.paths import create_path_shortener
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row, get_label
from tts_async.utils.text import escape_unprintable, format_count

SIMULATED_NOTICE = (
    "Simulated run: a simulator generated these replies, so the numbers say nothing about any real model."
)
TOO_FEW_PROBLEMS_NOTICE = (
    f"With fewer than {MIN_PROBLEMS} problems, no difference can be distinguished from noise. A run with "
    f"only one problem needs {MIN_PROBLEMS} seeds instead."
)
_SINGLE_PROBLEM_NOTICE = "One problem: the intervals are over its seeds, so they hold only for that problem."
# The report warns if this share of an experiment's trajectories stalled but were not counted as hits.
_MIN_HIDDEN_SHARE = 0.1
# The total variation distance and p-value at which two distributions of calls over hosts count as unequal.
_MIN_HOST_DISTANCE = 0.1
_MAX_HOST_P_VALUE = 0.001

# Columns of `experiments` that count data missing from the results, each with its noun and description.
_MISSING_DATA_COLUMNS = {
    "not_embedded": ("group", "not embedded"),
    "not_searched": ("group", "over the attractor search's work limit"),
    "failed_calls": ("call", "failed"),
    "pending": ("answer", "not graded yet"),
    "grader_errors": ("answer", "with a grader error"),
}
# Columns of `experiments` that count groups whose attractor search was limited.
_LIMITED_SEARCH_COLUMNS = {
    "too_small": "too small to contain an attractor",
    "cut_to_five": "searched for attractors in the first five states only",
    "in_blocks": "searched a few seeds at a time",
    "partly_searched": "searched among the largest clusters only",
}


def sum_column(rows: Collection[Row], column: str) -> int:
    """Return the sum of `column` over `rows`, counting a null as 0."""
    return sum(row[column] or 0 for row in rows)


def list_missing_data(experiments: Collection[Row]) -> list[str]:
    """Return a phrase such as "3 calls failed" for each kind of data that `experiments` lack."""
    return [
        f"{format_count(count, noun)} {description}"
        for column, (noun, description) in _MISSING_DATA_COLUMNS.items()
        if (count := sum_column(experiments, column))
    ]


def describe_completeness(experiments: Collection[Row]) -> str:
    """Return the note on finished groups and missing data for a table or figure of `experiments`."""
    finished_count, group_count = sum_column(experiments, "finished"), sum_column(experiments, "groups")
    parts = [f"{finished_count:,} of {format_count(group_count, 'group')} finished"]
    parts += list_missing_data(experiments) or ["no failed calls"]
    for column, description in _LIMITED_SEARCH_COLUMNS.items():
        if count := sum_column(experiments, column):
            parts.append(f"{format_count(count, 'group')} {description}")
    return "; ".join(parts) + "."


def describe_partial_run(results: Results, *, include_advice: bool = True) -> str | None:
    """Return why `results` do not cover the complete job, or None if they do.

    With `include_advice`, the notice says when to run `analyze`.
    """
    if results.summary is None:
        if not include_advice:
            return "Partial run: no answers have been analysed yet."
        return (
            f"Partial run: {format_count(results.stored_answer_count, 'answer')} stored, and none analysed "
            "yet. Run `tts-async analyze` on this run directory."
        )
    experiments = results.experiments.values()
    reasons = []
    incomplete_columns = ("unfinished", "not_embedded", "pending", "failed_calls")
    if any(sum_column(experiments, column) for column in incomplete_columns):
        reasons.append(f"{describe_completeness(experiments)} Missing data is never counted as incorrect.")
    sample = results.get_table("sample")
    if (prefix_length := sample["in_prefix"].sum()) < sample.height:
        reasons.append(
            f"The findings use the first {prefix_length:,} of {format_count(sample.height, 'problem')} in "
            "the run's random order. The tables use every finished group, which favours fast ones."
        )
    if shards := results.run.manifest.shards:
        reasons.append(f"The run contains only {describe_shards(shards)}. `tts-async merge` combines shards.")
    if (new_count := results.stored_answer_count - results.summary["stored_answers"]) > 0:
        reasons.append(
            f"{format_count(new_count, 'answer')} arrived after the analysis. Run `tts-async analyze` again."
            if include_advice
            else "More answers have arrived since the analysis."
        )
    return f"Partial run: {' '.join(reasons)}" if reasons else None


def collect_notices(results: Results, *, include_advice: bool = True) -> list[str]:
    """Return the warnings shown at the top of the page and of the terminal summary."""
    notices = [
        SIMULATED_NOTICE if results.simulated else None,
        describe_partial_run(results, include_advice=include_advice),
        _SINGLE_PROBLEM_NOTICE if results.summary and results.summary.get("seed_blocks") else None,
        *map(create_path_shortener(results.run.manifest), describe_import(results.run.manifest)),
        describe_host_imbalance(results),
        describe_feedback(results),
        _describe_server_sampling(results),
    ]
    return [escape_unprintable(notice) for notice in notices if notice]


def describe_feedback(results: Results, labels: Collection[ExperimentLabel] | None = None) -> str | None:
    """Return a notice that names the experiments among `labels` (default: all) that used grader feedback."""
    with_feedback = [item for item in results.job.experiments if item.uses_feedback]
    rows = [
        row
        for item in with_feedback
        if (row := results.experiments.get(ExperimentLabel(*item.label)))
        and (not labels or item.label in labels)
    ]
    if not rows:
        return None
    titles = join_names([results.format_title(row) for row in rows])
    notice = f"Grader feedback: {titles} saw test results or scores."
    benchmarks_with_baseline = {item.benchmark for item in with_feedback if item.independent}
    if any(row["benchmark"] not in benchmarks_with_baseline for row in rows):
        notice += (
            " No parallel samples select their output with the same feedback. For a fair comparison of "
            "outputs, add the method best_of_n."
        )
    return notice


def _describe_server_sampling(results: Results) -> str | None:
    """Return a warning that names the sampling settings that requests could not disable, by model."""
    models_by_settings: dict[str, list[str]] = defaultdict(list)
    for model in results.job.get_generation_models():
        if (observed := results.run.manifest.observed.get(model)) and observed.unset:
            models_by_settings[join_names(observed.unset)].append(model)
    if not models_by_settings:
        return None
    cases = "; ".join(
        f"{settings} for {join_names(models)}" for settings, models in models_by_settings.items()
    )
    return f"Sampling may be narrower than the job specifies, because the server chose these values: {cases}."


def list_hit_rate_limitations(results: Results) -> list[str]:
    """Return sentences on why the hit rate may miss real attractors or count spurious ones."""
    unreliable = [experiment for experiment in results.sequential_experiments if experiment["hits_hidden"]]
    limitations = []
    if any(experiment["short"] for experiment in unreliable):
        limitations.append(
            "With fewer than 20 states, even a chain that only drifts can score a hit, because its last ten "
            "answers form an attractor."
        )
    if any(experiment["ended"] for experiment in unreliable):
        limitations.append("A trajectory that ends early may stop before its attractor has ten answers.")
    if any(not experiment["ended"] for experiment in unreliable):
        limitations.append(
            "With fewer than 3 seeds or 180 answers per group, the search can miss most attractors."
        )
    if (hidden_share := _find_max_value(results, "hidden_by_cap")) >= _MIN_HIDDEN_SHARE:
        limitations.append(
            f"Up to {format_integer_percent(hidden_share)}% of an experiment's trajectories keep the same "
            "final answer but score no hit, because the wordings of that answer span more clusters than an "
            "attractor may have."
        )
    if _find_max_value(results, "stalled_without_hit") >= _MIN_HIDDEN_SHARE:
        limitations.append(
            "An attractor must be entered from outside, so an answer that never changes scores no hit."
        )
    return [*limitations, "The stuck rate and memory have none of these limitations."] if limitations else []


def _find_max_value(results: Results, metric: str) -> float:
    """Return the highest value of `metric` in any experiment, or 0 if none has it."""
    return max((float(row["value"]) for row in results.collect_metric(metric)), default=0)


def describe_host_imbalance(
    results: Results, pairs: list[tuple[ExperimentLabel, ExperimentLabel]] | None = None
) -> str | None:
    """Return a warning if the two experiments of any of `pairs` used a model's hosts in different shares.

    Hosts of one model can differ in quality. By default, all pairs of experiments on one benchmark are
    checked, because the `best_value` claim can compare any two.
    """
    # Call counts by experiment, model and host.
    calls: dict[ExperimentLabel, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for row in results.get_rows("hosts"):
        calls[get_label(row)][row["drawn"]][row["host"]] = row["calls"]
    if pairs is None:
        pairs = [pair for pair in combinations(calls, 2) if pair[0].benchmark == pair[1].benchmark]
    models = {
        model
        for first, second in pairs
        for model in calls[first].keys() & calls[second].keys()
        if _has_unequal_shares(calls[first][model], calls[second][model])
    }
    if not models:
        return None
    return (
        f"Unequal hosts: the calls to {join_names(sorted(models))} were distributed differently over hosts "
        "in the compared experiments, so a difference between the experiments may be due to the hosts."
    )


def _has_unequal_shares(first_calls: dict[str, int], second_calls: dict[str, int]) -> bool:
    """Return whether two sets of call counts by host differ both substantially and by Pearson's test."""
    hosts = sorted(first_calls.keys() | second_calls.keys())
    counts = np.array([[calls.get(host, 0) for host in hosts] for calls in (first_calls, second_calls)])
    first_shares, second_shares = counts / counts.sum(axis=1, keepdims=True)
    total_variation_distance = np.abs(first_shares - second_shares).sum() / 2
    if total_variation_distance < _MIN_HOST_DISTANCE:
        return False
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    chi_square = ((counts - expected) ** 2 / expected).sum()
    p_value = scipy.special.chdtrc(len(hosts) - 1, chi_square)
    return bool(p_value < _MAX_HOST_P_VALUE)


def describe_vectors(results: Results) -> str | None:
    """Return how the vectors for clustering were computed, or None if nothing was clustered."""
    # Imported here, because they would delay the viewer's first page.
    from tts_async.pipeline.embedding.local import FINAL_ANSWER_SHARE
    from tts_async.pipeline.embedding.minilm import REPOSITORY

    settings = results.settings
    models = results.job.models
    if not any(row["searched"] or row["too_small"] for row in results.sequential_experiments):
        return None
    if settings.group_by == "final_answer":
        return "Each distinct final answer is a cluster; no vectors are used."
    summarizer, embedder = models.get(settings.summarizer or ""), models.get(settings.embedder or "")
    text = f"a summary of each answer by {summarizer.name}" if summarizer else "each answer's full text"
    if embedder:
        source = f"{text}, embedded by {embedder.name}"
    elif settings.effective_local_embedder == "minilm":
        source = f"{text}, embedded by the local model {REPOSITORY}"
    else:
        source = f"counts of the numbers, symbols, words and word pairs in {text}"
    if not embedder and not summarizer:
        source += f", with {FINAL_ANSWER_SHARE:.0%} of the weight on the final answer"
    if results.run.manifest.imported_from:
        return (
            "Clusters and vectors come from the imported file. Where it has none, vectors are computed from "
            f"{source}."
        )
    return f"Vectors are computed from {source}."
