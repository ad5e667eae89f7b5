"""The summary screen's chart of the best score so far. It is inline SVG, so it needs no plotting library."""

from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np
import polars as pl

from tts_async.pipeline.report.figures.specs import BLUE, GREY, ORANGE, OTHER_COLOURS
from tts_async.pipeline.report.formatting import format_score
from tts_async.pipeline.report.results import Results, Row

_MAX_PANELS = 4
# A line starts once this share of its trajectories has a score. A mean over fewer can fall as others join it.
_MIN_SCORED_SHARE = 0.9
_COLOURS = (BLUE, ORANGE, *OTHER_COLOURS[:3], OTHER_COLOURS[4])  # Black is invisible in dark mode.
_BASELINE_DASHES = ("6 4", "2 3")
# The plot area, within the view box of 560 by 220 that the template declares.
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 536, 10, 182


@dataclass(frozen=True)
class ScoreLine:
    label: str
    colour: str
    dashes: str
    points: str  # In the format of an SVG polyline.
    last_value: str


@dataclass(frozen=True)
class ScorePanel:
    benchmark: str
    lines: list[ScoreLine]
    x_ticks: dict[str, float]  # Positions by label.
    y_ticks: dict[str, float]
    omitted_line_count: int


def build_score_panels(results: Results) -> list[ScorePanel]:
    """Return a panel for each of the first benchmarks that have a curve of the best score by attempt."""
    if results.favors_fast_problems:
        return []
    panels = (_build_panel(results, benchmark) for benchmark in results.benchmarks)
    return [panel for panel in panels if panel][:_MAX_PANELS]


def _build_panel(results: Results, benchmark: str) -> ScorePanel | None:
    curves = [
        (row, curve)
        for row in results.experiments.values()
        if row["benchmark"] == benchmark and row["attempts"] > 1
        if (curve := results.get_curve(row, "best_score_by_attempt")) is not None
    ]
    subjects = [item for item in curves if not item[0]["independent"]] or curves
    baselines = [item for item in curves if item[0]["independent"]] if subjects is not curves else []
    styled = [(*item, colour, "none") for item, colour in zip(subjects, _COLOURS, strict=False)]
    styled += [(*item, GREY, dashes) for item, dashes in zip(baselines, _BASELINE_DASHES, strict=False)]
    if not styled:
        return None
    max_x = max(row["attempts"] for row, _ in subjects[: len(_COLOURS)])
    has_enough_scores = pl.col("n") >= _MIN_SCORED_SHARE * pl.col("n").max()
    shown_curves = (curve.filter(pl.col("x") <= max_x).filter(has_enough_scores) for _, curve, *_ in styled)
    arrays = [curve.select("x", "value").to_numpy() for curve in shown_curves]
    values = np.concatenate(arrays)[:, 1]
    y_ticks = _choose_ticks(values.min(), values.max())
    x_ticks = [
        1,
        *(tick for tick in _choose_ticks(0, max_x) if 1 + max_x / 20 < tick <= max_x and tick % 1 == 0),
    ]

    def scale_x(x: float) -> float:
        return round(float(np.interp(x, (1, max_x), (_LEFT, _RIGHT))), 1)

    def scale_y(y: float) -> float:
        return round(float(np.interp(y, (y_ticks[0], y_ticks[-1]), (_BOTTOM, _TOP))), 1)

    lines = [
        ScoreLine(
            _format_label(results, row),
            colour,
            dashes,
            " ".join(f"{scale_x(x)},{scale_y(y)}" for x, y in points),
            format_score(points[-1, 1]),
        )
        for (row, _, colour, dashes), points in zip(styled, arrays, strict=True)
        if len(points)
    ]
    return ScorePanel(
        benchmark,
        lines,
        {f"{tick:,.0f}": scale_x(tick) for tick in x_ticks},
        {f"{tick:.7g}".replace("-", "−"): scale_y(tick) for tick in y_ticks},
        len(curves) - len(lines),
    )


def _format_label(results: Results, experiment: Row) -> str:
    method = "Best of k samples" if experiment["independent"] else results.format_short_method(experiment)
    return f"{method} with {experiment['model']}"


def _choose_ticks(low: float, high: float) -> list[float]:
    """Return at most seven round, evenly spaced values whose range contains `low` and `high`."""
    margin = (abs(high) or 1) / 10 if high - low <= 1e-6 * abs(high) else 0
    low, high = low - margin, high + margin
    power = 10.0 ** floor(log10((high - low) / 5))
    step = next(
        power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low or factor == 10
    )
    return [index * step for index in range(floor(low / step), ceil(high / step) + 1)]
