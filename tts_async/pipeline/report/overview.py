"""The summary screen's chart of how the trajectories ended."""

from collections import defaultdict
from dataclasses import dataclass

import polars as pl

from tts_async.pipeline.report.endings import classify_endings
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row, get_label
from tts_async.store.schemas import EXPERIMENT_COLUMNS

_ENDING_LABELS = {
    "correct": "ended correct",
    "stuck": "stuck on an incorrect answer",
    "incorrect": "ended incorrect, not stuck",
    "stuck_ungraded": "stalled, correctness unknown",
    "ungraded": "correctness unknown",
}
_MAX_PANELS = 8
_MAX_BARS_PER_PANEL = 6


@dataclass(frozen=True)
class OutcomeBar:
    model: str
    url: str
    trajectory_count: int
    percent_by_ending: dict[str, float]
    # The part of the accuracy that is due to correct minorities in stuck populations, and is drawn as stuck.
    stuck_correct_percent: float


@dataclass(frozen=True)
class OutcomeChart:
    panels: dict[str, list[OutcomeBar]]  # By title.
    legend: dict[str, str]  # Labels by ending.
    omitted_bar_count: int

    @property
    def max_stuck_correct_percent(self) -> float:
        return max(bar.stuck_correct_percent for bars in self.panels.values() for bar in bars)


def build_outcome_chart(results: Results) -> OutcomeChart | None:
    """Return a chart with a panel per method and a bar per model setting, or None if nothing has finished.

    Like the claims beside it, the chart covers the completed prefix of the problems.
    """
    prefix = results.get_table("sample").filter("in_prefix")
    trajectories = (
        classify_endings(results).filter("finished").join(prefix, on=["benchmark", "problem"], how="semi")
    )
    counts = {get_label(row): row for row in _count_endings(trajectories).to_dicts()}
    all_panels: dict[str, list[OutcomeBar]] = {}
    for title, filters, labels in _assign_panels(results, results.sort_labels(counts)):
        all_panels[title] = [
            _build_bar(model, filters, [counts[label] for label in labels if label.model == model])
            for model in dict.fromkeys(label.model for label in labels)
        ]
    if not all_panels:
        return None
    # If a panel has too many bars, those of the main mix and of its primary model take priority.
    priority_models = (results.main_mix, *results.job.get_members(results.main_mix or "")[:1])
    panels = {}
    for title, bars in list(all_panels.items())[:_MAX_PANELS]:
        selected_bars = sorted(bars, key=lambda bar: bar.model not in priority_models)[:_MAX_BARS_PER_PANEL]
        panels[title] = [bar for bar in bars if bar in selected_bars]
    used_endings = {ending for bars in panels.values() for bar in bars for ending in bar.percent_by_ending}
    legend = {ending: label for ending, label in _ENDING_LABELS.items() if ending in used_endings}
    omitted_bar_count = sum(map(len, all_panels.values())) - sum(map(len, panels.values()))
    return OutcomeChart(panels, legend, omitted_bar_count)


def _count_endings(trajectories: pl.DataFrame) -> pl.DataFrame:
    """Return one row per experiment, with its `trajectory_count` and a count for each ending.

    If a trajectory's output is drawn from several answers, as after a tied vote, it is divided between
    "correct" and "incorrect" by its `accuracy`. The chart then agrees with the metric of that name.
    """
    ending, accuracy = pl.col("ending"), pl.col("accuracy")
    is_divided = ending.is_in(["correct", "incorrect"])
    return trajectories.group_by(EXPERIMENT_COLUMNS).agg(
        trajectory_count=pl.len(),
        correct=accuracy.filter(is_divided).sum(),
        incorrect=(1 - accuracy).filter(is_divided).sum(),
        stuck_correct=accuracy.filter(ending == "stuck").sum(),
        **{name: (ending == name).sum() for name in ("stuck", "stuck_ungraded", "ungraded")},
    )


def _assign_panels(
    results: Results, labels: list[ExperimentLabel]
) -> list[tuple[str, Row, list[ExperimentLabel]]]:
    """Return each panel's title, its filters for the problem table, and its experiments among `labels`.

    A method's benchmarks share a panel only if each of its model settings ran on all the run's benchmarks.
    """
    labels_by_method: dict[tuple[str, str], list[ExperimentLabel]] = defaultdict(list)
    for label in labels:
        labels_by_method[label.method, label.variant].append(label)
    panels = []
    for (method, variant), method_labels in labels_by_method.items():
        filters = {"method": method, "variant": variant}
        title = results.format_short_method(filters)
        model_count = len({label.model for label in method_labels})
        if len(method_labels) == model_count * len(results.benchmarks):
            panels.append((title, filters, method_labels))
            continue
        for benchmark in dict.fromkeys(label.benchmark for label in method_labels):
            benchmark_labels = [label for label in method_labels if label.benchmark == benchmark]
            panels.append((f"{title}, {benchmark}", filters | {"benchmark": benchmark}, benchmark_labels))
    return panels


def _build_bar(model: str, filters: Row, experiment_counts: list[Row]) -> OutcomeBar:
    """Return the bar of `model`. `experiment_counts` are its experiments' rows from `_count_endings`."""
    trajectory_count = sum(counts["trajectory_count"] for counts in experiment_counts)

    def compute_percent(column: str) -> float:
        return float(100 * sum(counts[column] for counts in experiment_counts) / trajectory_count)

    return OutcomeBar(
        model=model,
        url=build_screen_url("problems", **filters, model=model, sort="-stuck"),
        trajectory_count=trajectory_count,
        percent_by_ending={name: percent for name in _ENDING_LABELS if (percent := compute_percent(name))},
        stuck_correct_percent=compute_percent("stuck_correct"),
    )
