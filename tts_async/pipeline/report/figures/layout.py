"""Assigns a line style to each model setting, and arranges a figure's panels in a grid."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle, product
from typing import NamedTuple

import polars as pl

from tts_async.pipeline.analysis.inference.estimates import COST_CURVES
from tts_async.pipeline.analysis.inference.scores import SCORE_CURVES
from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.report.caveats import describe_completeness
from tts_async.pipeline.report.figures.specs import (
    BLUE,
    GREY,
    ORANGE,
    OTHER_COLOURS,
    Chart,
    DashPattern,
    LineStyle,
    Panel,
    PlotLine,
)
from tts_async.pipeline.report.formatting import format_method, format_problem_range
from tts_async.pipeline.report.results import ExperimentLabel, Results, Row, get_label

type Series = tuple[Row, LineStyle]  # An experiment and the style of its line.

MAX_PANELS = 24
_MAX_COLUMNS = 3
_COST_AXIS_LABELS = {
    "attempts": "Attempts",
    "tokens": "Output tokens per trajectory",
    "usd": "USD per trajectory",
}


class CurveAxes(NamedTuple):
    x_label: str
    y_title: str
    is_share: bool = True  # A share is drawn in percent. Other values are drawn unscaled, with any range.


CURVE_AXES = {
    name: CurveAxes(metric.x_label, metric.title)
    for name, metric in METRICS.items()
    if metric.kind == "curve"
}
CURVE_AXES |= {
    name: CurveAxes(_COST_AXIS_LABELS[curve.unit], curve.metric.title, is_share=name in COST_CURVES)
    for name, curve in (COST_CURVES | SCORE_CURVES).items()
}
# Curves that are drawn together with a control curve of independent samples.
_CONTROL_CURVES = {"coverage_by_entry": "coverage_by_entry_independent"}
_REFERENCE_X = {"coverage_by_entry": 0, "hit_by_state": 4}  # The x of each curve's vertical reference line.
_DASH_PATTERNS: tuple[DashPattern, ...] = ("solid", "dashdot", "dotted")

_DISTINCT_STROKES = list(product(_DASH_PATTERNS, (BLUE, ORANGE, *OTHER_COLOURS)))


def make_distinct_style(label: str, index: int) -> LineStyle:
    """Return style number `index` of a sequence that uses each colour with each dash pattern in turn."""
    dash_pattern, colour = _DISTINCT_STROKES[index % len(_DISTINCT_STROKES)]
    return LineStyle(label, colour, dash_pattern)


def build_curve_panel(results: Results, curve: str, series: Sequence[Series]) -> Panel:
    """Return an untitled panel with a line for each of `series` that has `curve`, and for its control."""
    axes = CURVE_AXES[curve]
    scaled_columns = pl.col("value", "low", "high") * (100 if axes.is_share else 1)
    lines, control_lines = [], []
    for experiment, style in series:
        if (points := results.get_curve(experiment, curve)) is None:
            continue
        chance = results.get_metric(experiment, "hit_by_4_independent") if curve == "hit_by_state" else None
        lines.append(
            PlotLine(style, points.with_columns(scaled_columns), 100 * chance["value"] if chance else None)
        )
        if (control := results.get_curve(experiment, _CONTROL_CURVES.get(curve, ""))) is not None:
            control_style = replace(style, label=f"{style.label}, independent", dash_pattern="dotted")
            control_lines.append(PlotLine(control_style, control.with_columns(scaled_columns)))
    problem_counts = [int(line.points["problems"].to_numpy().max()) for line in lines]
    return Panel(
        "",
        format_problem_range(problem_counts) if lines else "",
        axes.x_label,
        f"{axes.y_title} (%)" if axes.is_share else axes.y_title,
        lines + control_lines,
        reference_x=_REFERENCE_X.get(curve),
        integer_x=not curve.endswith(("_tokens", "_usd")),
        is_percent=axes.is_share,
    )


def group_by_panel(experiments: Iterable[Row]) -> list[list[Row]]:
    """Group the `experiments` that differ only in their model setting."""
    groups = defaultdict(list)
    for experiment in experiments:
        groups[experiment["benchmark"], experiment["method"], experiment["variant"]].append(experiment)
    return list(groups.values())


def format_panel_title(experiment: Row) -> str:
    return f"{experiment['benchmark']} · {format_method(experiment)}"


class _GridEntry(NamedTuple):
    row: str
    column: str
    panel: Panel


class ChartBuilder:
    """Collects the panels of one figure, and their experiments for the figure's note on completeness."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._entries: list[_GridEntry] = []
        self._experiments: dict[ExperimentLabel, Row] = {}

    def add_curve_panel(
        self,
        curve: str,
        series: Sequence[Series],
        *,
        row: str | None = None,
        column: str | None = None,
        title: str = "",
        heading: str = "",
        log_x: bool = False,
    ) -> None:
        """Add a panel that plots `curve` for each of `series`, unless none has more than one point.

        `title` defaults to the first experiment's benchmark and method. If `heading` is given, it becomes
        the panel's title and `title` moves to the subtitle. See `add_panel` for `row` and `column`.
        """
        panel = build_curve_panel(self._results, curve, series)
        if not any(line.points.height > 1 for line in panel.lines):
            return
        title, subtitle = title or format_panel_title(series[0][0]), panel.subtitle
        if heading:
            title, subtitle = heading, f"{title} · {subtitle}"
        panel = replace(panel, title=title, subtitle=subtitle, log_x=log_x)
        experiments = [
            experiment for experiment, _ in series if self._results.get_curve(experiment, curve) is not None
        ]
        self.add_panel(panel, experiments, row=row, column=column)

    def add_panel(
        self, panel: Panel, experiments: Sequence[Row], *, row: str | None = None, column: str | None = None
    ) -> None:
        """Add `panel` at `row` and `column`, by default the first experiment's benchmark and method."""
        first = experiments[0]
        self._entries.append(_GridEntry(row or first["benchmark"], column or format_method(first), panel))
        for label in map(get_label, experiments):
            self._experiments[label] = self._results.experiments[label]

    def build_chart(self, title: str, caption: str) -> Chart | None:
        """Return a chart of the first `MAX_PANELS` panels, or None if no panel was added."""
        if not self._entries:
            return None
        note = describe_completeness(self._experiments.values())
        if len(self._entries) > MAX_PANELS:
            note += f" Showing the first {MAX_PANELS} of {len(self._entries)} panels; the tables cover all."
        panels, column_count = _arrange_panels(self._entries[:MAX_PANELS])
        return Chart(title, caption, panels, column_count, note)


def _arrange_panels(entries: list[_GridEntry]) -> tuple[list[Panel | None], int]:
    """Return the panels in row-major order, and the number of columns.

    The three most common columns form a grid, and other panels follow it. If that grid would be ambiguous,
    one column wide or at least a third empty, the panels are listed in their original order instead.
    """
    grid = {(row, column): panel for row, column, panel in entries}
    rows = dict.fromkeys(row for row, _ in grid)
    column_counts = Counter(column for _, column in grid)
    common_columns = dict(column_counts.most_common(_MAX_COLUMNS))
    columns = [column for column in column_counts if column in common_columns]
    cells = [grid.get((row, column)) for row in rows for column in columns]
    if len(grid) == len(entries) and len(columns) > 1 and 3 * cells.count(None) < len(cells):
        return cells + [entry.panel for entry in entries if entry.column not in common_columns], len(columns)
    # Four panels fill a 2 × 2 grid.
    return [entry.panel for entry in entries], 2 if len(entries) == 4 else min(_MAX_COLUMNS, len(entries))


class SeriesStyles:
    """The assignment of a run's model settings to figures and line styles.

    The main figures show the main mix and the single models. Sweeps and other mixes get separate figures.
    """

    def __init__(self, results: Results) -> None:
        job = self._job = results.job
        self._label_indices: dict[str, int] = {}
        experiment_counts = Counter(experiment["model"] for experiment in results.experiments.values())
        settings = list(experiment_counts)
        mixes = [name for name in settings if name in job.mixes]
        self.main_mix = results.main_mix
        members = job.get_members(self.main_mix) if self.main_mix else ()
        # Without a mix, the model with the most experiments is treated as the primary one.
        self.primary_model = (
            members[0] if members else max(settings, key=experiment_counts.__getitem__, default=None)
        )
        self.temperature_sweep = self._find_temperature_sweep(settings)
        self.concentration_sweep = self._find_concentration_sweep(mixes)
        self.annealed_mixes = [name for name in mixes if job.mixes[name].anneal]
        assigned_mixes = {self.main_mix, *self.concentration_sweep, *self.annealed_mixes}
        self.other_mixes = [name for name in mixes if name not in assigned_mixes]
        sweep_only_models = set(self.temperature_sweep) - {self.primary_model, *members}
        self.main_settings = [
            name
            for name in settings
            if name == self.main_mix or (name not in mixes and name not in sweep_only_models)
        ]

    def get_style(self, setting: str) -> LineStyle:
        """Return the line style of `setting`, which is one of `main_settings`."""
        if setting in (self.primary_model, self.main_mix):
            return LineStyle(setting, BLUE if setting == self.primary_model else ORANGE)
        others = [name for name in self.main_settings if name not in (self.primary_model, self.main_mix)]
        # The other settings use each colour in turn, then the colours again with the next dash pattern.
        dash_pattern, colour = dict(zip(others, cycle(product(_DASH_PATTERNS, OTHER_COLOURS))))[setting]
        return LineStyle(setting, colour, dash_pattern)

    def assign_style(self, label: str) -> LineStyle:
        """Return the style of a line that is not named for a model setting. Equal labels get equal styles."""
        return make_distinct_style(label, self._label_indices.setdefault(label, len(self._label_indices)))

    def get_baseline_style(self, parallel_experiment: Row) -> LineStyle:
        """Return a grey style: dotted if the model setting differs from the main mix, else dashed."""
        model = parallel_experiment["model"]
        return LineStyle(
            f"Parallel, {model}", GREY, "dotted" if self.main_mix and model != self.main_mix else "dashed"
        )

    def _find_temperature_sweep(self, settings: list[str]) -> dict[str, float]:
        """Return the temperatures of the largest set of models in `settings` that differ in nothing else."""
        families: dict[str, dict[str, float]] = defaultdict(dict)
        for name, model in self._job.models.items():
            if name in settings:
                families[repr(model.get_identity() | {"temperature": None})][name] = model.temperature
        return _select_largest_sweep(families.values())

    def _find_concentration_sweep(self, mixes: list[str]) -> dict[str, float]:
        """Return the concentrations of the largest set of `mixes` that differ in nothing else."""
        families: dict[str, dict[str, float]] = defaultdict(dict)
        for name in mixes:
            mix = self._job.mixes[name]
            if not (mix.weights or mix.anneal or mix.policy):
                families[repr(mix.models)][name] = mix.concentration or 0.0
        return _select_largest_sweep(families.values())


def _select_largest_sweep(families: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the largest of `families` that has at least two distinct values, sorted by value."""
    sweeps = [family for family in families if len(set(family.values())) > 1]
    return dict(sorted(max(sweeps, key=len, default={}).items(), key=lambda item: item[1]))
