"""Draws a chart as PDF and PNG, sized for the text width of a paper."""

import io
import textwrap
import warnings
from collections.abc import Iterable
from itertools import accumulate, groupby
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from tts_async.pipeline.report.figures.specs import Chart, LineStyle, Panel, PlotLine
from tts_async.pipeline.report.formatting import truncate_middle
from tts_async.utils.text import escape_unprintable

_DPI = 240
_RC_PARAMS: dict[str, Any] = {
    "text.parse_math": False,  # A name with dollar signs is not a formula.
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "font.size": 7,
    "xtick.labelsize": 6.5,
    "ytick.labelsize": 6.5,
    "xtick.major.size": 2,
    "xtick.major.pad": 2,
    "xtick.major.width": 0.6,
    "ytick.major.size": 0,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
}
# Lengths in inches. The margins are fixed, because an automatic layout would draw every figure twice.
_LEFT_MARGIN = 0.42
_RIGHT_MARGIN = 0.24  # Contains the error bars.
_TOP_MARGIN = 0.34
_BOTTOM_MARGIN = 0.38
_AXES_HEIGHT = 1.3
_CELL_HEIGHT = _TOP_MARGIN + _AXES_HEIGHT + _BOTTOM_MARGIN
_TEXT_LINE_HEIGHT = 0.15
_FIGURE_WIDTHS = {1: 3.6, 2: 5.5, 3: 7.0}  # By number of columns.

_BANNER_COLOUR = "#a33a00"
_MUTED_COLOUR = "#555555"
_MAX_POINTS_WITH_MARKERS = 10
_MAX_LEGEND_LABEL_LENGTH = 48
# Lines that are closer than this fraction of the y range hide each other.
_OVERLAP_FRACTION = 0.008


def render_chart(chart: Chart, banner: str) -> dict[str, bytes]:
    """Return the PNG and PDF of `chart` by suffix. `banner`, such as "SIMULATED RUN", is its heading."""
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = _draw_figure(chart, banner)
        png = io.BytesIO()
        pdf = io.BytesIO()
        figure.savefig(png, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})
        metadata = {"Title": f"{chart.title} {banner}".strip(), "CreationDate": None}
        figure.savefig(pdf, format="pdf", metadata=metadata)
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def measure_chart(chart: Chart, banner: str) -> tuple[int, int]:
    """Return the width and height in pixels of the PNG from `render_chart`, without drawing it."""
    layout = _compute_layout(chart, banner)
    return int(layout.width * _DPI), int(layout.height * _DPI)


def draw_curves(axes: Axes, panel: Panel) -> None:
    """Draw the lines of `panel` with their intervals, axis labels and a legend, in the caller's style."""
    _draw_lines(axes, panel, [panel])
    # Layout engines ignore the intervals in the right margin, so a blank text reserves their space.
    axes.annotate(" ", (1, 0.5), (72 * _RIGHT_MARGIN, 0), "axes fraction", "offset points")
    axes.set_xlabel(panel.x_label)
    axes.set_ylabel(panel.y_label)
    handles = _make_legend_handles(panel.lines)
    legend = axes.legend(handles.values(), map(escape_unprintable, handles), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


class _FigureLayout(NamedTuple):
    """The sizes of a figure in inches, and the contents that determine them."""

    width: float
    height: float
    banner_height: float
    header_height: float
    legend_handles: dict[str, Line2D]
    legend_column_count: int
    note_lines: list[str]


def _compute_layout(chart: Chart, banner: str) -> _FigureLayout:
    width = _FIGURE_WIDTHS[chart.column_count]
    row_count = ceil(len(chart.panels) / chart.column_count)
    lines = [line for panel in chart.panels if panel for line in panel.lines]
    handles = _make_legend_handles(lines)
    legend_column_count = _count_legend_columns(map(_format_label, handles), width)
    error_bar_note = "The bars to the right of each panel are the 95% intervals of each line's last point. "
    # About 21 characters of the note fit in an inch.
    note_lines = textwrap.wrap((error_bar_note if lines else "") + chart.note, int(width * 21))
    banner_height = _TEXT_LINE_HEIGHT if banner else 0
    header_height = 0.06 + banner_height + _TEXT_LINE_HEIGHT * ceil(len(handles) / legend_column_count)
    height = header_height + row_count * _CELL_HEIGHT + 0.11 * len(note_lines) + 0.04
    return _FigureLayout(
        width, height, banner_height, header_height, handles, legend_column_count, note_lines
    )


def _draw_figure(chart: Chart, banner: str) -> Figure:
    """Return a figure with, from top to bottom, `banner`, the legend, the grid of panels and the note.

    Lengths are computed in inches, then divided by `width` or `height` to give figure coordinates.
    """
    width, height, banner_height, header_height, legend_handles, legend_column_count, note_lines = (
        _compute_layout(chart, banner)
    )
    column_count = chart.column_count
    cell_width = width / column_count
    figure = Figure(figsize=(width, height))
    if banner:
        figure.text(
            0.5, 1 - 0.04 / height, banner, ha="center", va="top", color=_BANNER_COLOUR, weight="bold"
        )
    if legend_handles:
        figure.legend(
            legend_handles.values(),
            map(_format_label, legend_handles),
            loc="upper center",
            bbox_to_anchor=(0.5, 1 - banner_height / height),
            ncols=legend_column_count,
            frameon=False,
            borderaxespad=0.2,
            columnspacing=1.4,
            handletextpad=0.5,
        )
    figure.text(
        0.05 / width, 0.04 / height, "\n".join(note_lines), va="bottom", size=5.5, color=_MUTED_COLOUR
    )
    axes_width = cell_width - _LEFT_MARGIN - _RIGHT_MARGIN
    for index, panel in enumerate(chart.panels):
        if not panel:
            continue
        row, column = divmod(index, column_count)
        left = column * cell_width + _LEFT_MARGIN
        bottom = height - header_height - row * _CELL_HEIGHT - _TOP_MARGIN - _AXES_HEIGHT
        axes = figure.add_axes((left / width, bottom / height, axes_width / width, _AXES_HEIGHT / height))
        row_panels = chart.panels[row * column_count : (row + 1) * column_count]
        shared_y_panels = [other for other in row_panels if other and other.y_label == panel.y_label]
        # About 18 characters of a title fit in an inch.
        _draw_panel(axes, panel, shared_y_panels, max_title_length=int((cell_width - _LEFT_MARGIN) * 18))
    return figure


def _make_legend_handles(lines: list[PlotLine]) -> dict[str, Line2D]:
    """Return a legend handle for each distinct label of `lines`, and one for the chance level if drawn."""
    handles = {
        line.style.label: Line2D([], [], color=_get_colour(line.style), linestyle=line.style.dash_pattern)
        for line in lines
    }
    if any(line.chance_level is not None for line in lines):
        handles["Independent samples"] = Line2D(
            [], [], linestyle="none", **_make_diamond_style(_MUTED_COLOUR)
        )
    return handles


def _count_legend_columns(labels: Iterable[str], figure_width: float) -> int:
    """Return how many of the longest `labels` fit side by side, by an estimate of their widths in inches."""
    # An entry takes 0.4 inches for its line sample and spacing, plus 0.056 inches per character.
    label_widths = sorted((0.4 + 0.056 * len(label) for label in labels), reverse=True)
    return max(1, sum(total <= figure_width for total in accumulate(label_widths)))


def _draw_panel(axes: Axes, panel: Panel, shared_y_panels: list[Panel], max_title_length: int) -> None:
    """Draw `panel` with one y range for all `shared_y_panels`. Only the first of them gets a y label."""
    axes.set_title(_format_label(panel.title, max_title_length), loc="left", y=1, pad=13, size=7.5)
    subtitle = _format_label(panel.subtitle, max_title_length + 12)
    axes.text(0, 1.035, subtitle, transform=axes.transAxes, size=6, color=_MUTED_COLOUR)
    axes.set_xlabel(panel.x_label)
    axes.set_ylabel(panel.y_label if panel is shared_y_panels[0] else "")
    axes.xaxis.set_label_coords(0.5, -0.155)
    axes.yaxis.set_label_coords(-0.25 / _get_width_inches(axes), 0.5)
    axes.yaxis.set_major_locator(
        MaxNLocator(6, steps=[1, 2, 5, 10], integer=panel.is_percent or bool(panel.bars))
    )
    if panel.bars:
        labels = [bar_style.label.replace(" ", "\n") for bar_style in panel.bars]
        colours = [bar_style.colour for bar_style in panel.bars]
        axes.bar_label(axes.bar(labels, list(panel.bars.values()), 0.65, color=colours), padding=1)
        axes.set_ylim(
            0, 1.15 * max(1, *(count for other in shared_y_panels for count in other.bars.values()))
        )
        return
    _draw_lines(axes, panel, shared_y_panels)


def _draw_lines(axes: Axes, panel: Panel, shared_y_panels: list[Panel]) -> None:
    _configure_x_axis(axes, panel)
    if panel.reference_x is not None:
        axes.axvline(panel.reference_x, color="#999999", linewidth=0.6, linestyle="dashed")
    y_min, y_max = _compute_y_limits(shared_y_panels)
    for index, line in enumerate(panel.lines):
        _draw_line(axes, line, panel.lines[index + 1 :], _OVERLAP_FRACTION * (y_max - y_min))
    _draw_error_bars(axes, panel.lines)
    axes.set_ylim(y_min, y_max)


def _configure_x_axis(axes: Axes, panel: Panel) -> None:
    if not panel.log_x:
        max_intervals = 6 if panel.integer_x else 3
        axes.xaxis.set_major_locator(MaxNLocator(max_intervals, steps=[1, 2, 5, 10], integer=panel.integer_x))
        return
    axes.set_xscale("log")
    x_values = [x for line in panel.lines for x in line.points["x"] if x > 0]
    # Fractions of a cent have long labels, so they switch to one tick per decade at a smaller range.
    has_wide_range = max(x_values) > (200 if min(x_values) >= 0.1 else 20) * min(x_values)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if has_wide_range else (1, 3), numticks=9))
    axes.xaxis.set_major_formatter(lambda x, _: _format_tick(x))
    axes.xaxis.set_minor_locator(NullLocator())


def _format_tick(x: float) -> str:
    """Return `x` with two significant digits, such as "0.03", "1.5k" or "3M"."""
    scale, suffix = (1e6, "M") if x >= 1e6 else (1e3, "k") if x >= 1e3 else (1, "")
    return np.format_float_positional(x / scale, 2, fractional=False, trim="-") + suffix


def _compute_y_limits(panels: list[Panel]) -> tuple[float, float]:
    """Return a padded y range that fits the lines and intervals of all `panels`."""
    values = np.array(
        [
            value
            for panel in panels
            for line in panel.lines
            for value in (*line.points["value"], *_get_last_estimate(line), line.chance_level)
        ],
        float,
    )
    finite_values = values[np.isfinite(values)]
    low, high = float(finite_values.min()), float(finite_values.max())
    if not panels[0].is_percent:
        padding = 0.05 * (high - low or abs(high) or 1)
        return low - padding, high + padding
    # Pad each end by at least 2 points, and make the range span 12 points so that it does not magnify noise.
    padding = max(2, (12 - (high - low)) / 2)
    return max(-2, low - padding), min(102, high + padding)


def _draw_error_bars(axes: Axes, lines: list[PlotLine]) -> None:
    """Draw the interval of each line's last point in the right margin. Shaded bands would overlap."""
    # The bars' offsets are in inches. `x` is in axes coordinates, where 1 is the right edge.
    spacing = min(0.04, 0.7 * _RIGHT_MARGIN / len(lines))
    x = 1 + (0.04 + spacing * np.arange(len(lines))) / _get_width_inches(axes)
    low, value, high = np.array([_get_last_estimate(line) for line in lines], float).T
    colours = [_get_colour(line.style) for line in lines]
    margin_options: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "clip_on": False}
    x_limits = axes.get_xlim()
    axes.vlines(x, low, high, colours, linewidth=0.8, **margin_options)
    axes.scatter(x, value, 3, colours, linewidths=0, **margin_options)
    axes.set_xlim(x_limits)


def _draw_line(axes: Axes, line: PlotLine, later_lines: list[PlotLine], overlap_distance: float) -> None:
    """Draw `line`, wider wherever `later_lines` are within `overlap_distance`, so that it stays visible."""
    (x, y) = _get_coordinates(line)
    colour = _get_colour(line.style)
    distances = [abs(np.interp(x, *_get_coordinates(other), np.nan, np.nan) - y) for other in later_lines]
    # Whether each later line (rows) covers each point (columns).
    is_covered = np.array(distances).reshape(len(later_lines), len(x)) < overlap_distance
    # This line shows through the gaps of a line that has another dash pattern.
    is_opaque = [other.style.dash_pattern in ("solid", line.style.dash_pattern) for other in later_lines]
    segment_overlap_counts = (is_covered[is_opaque, 1:] & is_covered[is_opaque, :-1]).sum(axis=0)
    # Under each run of covered segments, draw a stroke that is wider for each line that covers it.
    start = 0
    for overlap_count, segments in groupby(segment_overlap_counts):
        end = start + len(list(segments))
        if overlap_count:
            points = slice(start, end + 1)
            width = 1.3 + 1.5 * overlap_count
            axes.plot(x[points], y[points], color=colour, linewidth=width, solid_capstyle="butt")
        start = end
    axes.plot(x, y, color=colour, linestyle=line.style.dash_pattern)
    if len(x) <= _MAX_POINTS_WITH_MARKERS:
        axes.scatter(x, y, (3 + 1.8 * is_covered.sum(axis=0)) ** 2, colour, linewidths=0, zorder=2)
    # Mark the chance level at state 4, with a larger diamond for each later diamond that would cover it.
    if line.chance_level is not None:
        later_levels = [other.chance_level for other in later_lines if other.chance_level is not None]
        marker_count = sum(abs(level - line.chance_level) < 2 * overlap_distance for level in later_levels)
        marker_style = _make_diamond_style(colour, 3.5 + 2.6 * marker_count)
        axes.plot([4], [line.chance_level], clip_on=False, zorder=3, **marker_style)


def _get_colour(line_style: LineStyle) -> str:
    """Return the colour to draw `line_style` in.

    A dotted or dash-dot line gets another shade, so that it is visible on a line of the same colour.
    """
    if line_style.dash_pattern in ("solid", "dashed"):
        return line_style.colour
    red, green, blue = to_rgb(line_style.colour)
    factor = 0.35 if line_style.dash_pattern == "dotted" else 0.65
    # Black has no darker shade, so it becomes grey.
    return (
        to_hex((factor * red, factor * green, factor * blue))
        if red + green + blue
        else to_hex(str(1 - factor))
    )


def _get_width_inches(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def _get_last_estimate(line: PlotLine) -> tuple[float, ...]:
    return line.points.select("low", "value", "high").row(-1)


def _get_coordinates(line: PlotLine) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    return line.points["x"].to_numpy(), line.points["value"].to_numpy()


def _make_diamond_style(colour: str, size: float = 3.5) -> dict[str, Any]:
    return {"marker": "D", "markersize": size, "markerfacecolor": "white", "markeredgecolor": colour}


def _format_label(text: str, max_length: int = _MAX_LEGEND_LABEL_LENGTH) -> str:
    return truncate_middle(escape_unprintable(text), max_length)
