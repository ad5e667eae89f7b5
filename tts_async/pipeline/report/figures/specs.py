"""The description of a figure, independent of the plotting library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from tts_async.pipeline.report.links import Link

# Okabe and Ito's palette, which is distinguishable under the common kinds of colour blindness.
# The light orange comes last, because it has the least contrast in both light and dark mode.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
OTHER_COLOURS = ("#009e73", "#cc79a7", "#56b4e9", "#000000", "#e69f00")
type DashPattern = Literal["solid", "dashed", "dashdot", "dotted"]


@dataclass(frozen=True)
class LineStyle:
    label: str
    colour: str
    dash_pattern: DashPattern = "solid"


@dataclass(frozen=True)
class PlotLine:
    style: LineStyle
    points: pl.DataFrame  # The columns x, value, low and high. They are in the units of the axes.
    chance_level: float | None = None  # The hit rate of independent samples, drawn as a marker at state 4.


@dataclass(frozen=True)
class Panel:
    title: str
    subtitle: str
    x_label: str
    y_label: str = ""
    lines: list[PlotLine] = field(default_factory=list)
    bars: dict[LineStyle, int] = field(default_factory=dict)
    reference_x: float | None = None  # The position of a vertical reference line.
    integer_x: bool = True
    log_x: bool = False
    is_percent: bool = False  # Whether y is a percentage. Otherwise it can have any range.


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    panels: list[Panel | None]  # In row-major order. None leaves a grid cell empty.
    column_count: int
    note: str
    links: Mapping[str, Sequence[Link]] = field(default_factory=dict)  # Shown on the page, by panel title.
