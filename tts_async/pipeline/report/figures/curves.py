"""Draws one curve of chosen experiments on a single Matplotlib axis, for the Python API."""

from collections.abc import Sequence
from io import BytesIO
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tts_async.errors import InputError
from tts_async.pipeline.report.caveats import describe_partial_run
from tts_async.pipeline.report.figures.layout import CURVE_AXES, build_curve_panel, make_distinct_style
from tts_async.pipeline.report.figures.render import draw_curves
from tts_async.pipeline.report.results import ExperimentLabel, Results
from tts_async.store.run import Run


class _DisplayableFigure(Figure):
    """A figure that Jupyter displays even if pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def plot_curves(
    run: Run, name: str, experiments: str | Sequence[str] | None = None, ax: Axes | None = None
) -> Figure:
    """Draw the curve `name` of `experiments` on `ax`, or on a new figure, and return the figure.

    Each of `experiments` is a method, a variant, a model setting or a benchmark, or several of them joined
    by "/", such as "self_refine/mix". It selects every experiment that has all of those names. The default
    is every experiment that has the curve. Raise InputError if a selector or `name` matches nothing.
    """
    available_curves = sorted(CURVE_AXES.keys() & set(run.result("curves")["curve"]))
    if name not in available_curves:
        raise InputError(
            f"{run.directory} has no curve {name!r}. Its curves are: {', '.join(available_curves) or 'none'}."
        )
    results = Results(run)
    labels = [label for label, row in results.experiments.items() if results.get_curve(row, name) is not None]
    if experiments:
        selectors = [experiments] if isinstance(experiments, str) else experiments
        labels = list(
            dict.fromkeys(match for text in selectors for match in _select_labels(labels, text, name))
        )
    rows = [results.experiments[label] for label in labels]
    series = [(row, make_distinct_style(results.format_title(row), index)) for index, row in enumerate(rows)]
    axes = ax or _DisplayableFigure(layout="constrained").add_subplot()
    draw_curves(axes, build_curve_panel(results, name, series))
    flags = {"simulated": results.simulated, "partial": describe_partial_run(results)}
    if set_flags := [flag for flag, is_set in flags.items() if is_set]:
        axes.set_title(f"{', '.join(set_flags)} run".upper(), loc="right", size="small")
    return cast(Figure, axes.get_figure(root=True))


def _select_labels(labels: list[ExperimentLabel], selector: str, curve: str) -> list[ExperimentLabel]:
    """Return the `labels` that `selector` names. Raise InputError if there are none."""
    matches = [label for label in labels if selector in label or set(selector.split("/")) <= set(label)]
    if not matches:
        choices = ", ".join("/".join(filter(None, label)) for label in labels)
        raise InputError(
            f"No experiment with the curve {curve!r} matches {selector!r}. Choose from: {choices}."
        )
    return matches
