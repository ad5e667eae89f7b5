"""Which experiments share an axis, and the range and legibility of the lines."""

import io

import polars as pl
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from tests.pipeline.report.sample_runs import MIXES, make_job, make_run_with_results
from tts_async.errors import InputError
from tts_async.pipeline.report.figures import charts, render
from tts_async.pipeline.report.figures.curves import plot_curves
from tts_async.pipeline.report.figures.layout import SeriesStyles
from tts_async.pipeline.report.figures.specs import BLUE, Chart, LineStyle, Panel, PlotLine
from tts_async.pipeline.report.results import ExperimentLabel, Results


def make_study(directory, arm_count, settings, **options):
    """Return a run with `arm_count` variants of one method. Experiment N has an accuracy of N percent."""
    job = make_job(settings, mixes=MIXES if "mix" in settings else None)
    arms = [
        arm.model_copy(update={"name": f"arm{index}"})
        for index in range(arm_count)
        for arm in job.experiments
    ]
    curves = [
        ExperimentLabel(*arm.label)._asdict()
        | {"curve": "accuracy_by_state", "x": x, "value": index / 100, "low": 0, "high": 0.2, "problems": 9}
        for index, arm in enumerate(arms)
        for x in (1, 2)
    ]
    return make_run_with_results(
        directory, job.model_copy(update={"experiments": arms}), curves=curves, **options
    )


@pytest.mark.parametrize(
    ("arm_count", "settings", "line_counts"),
    [(4, ["a"], [4]), (2, ["a", "b"], [4]), (4, ["a", "b"], [4, 4]), (3, ["a", "mix"], [2, 2, 2])],
)
def test_compared_experiments_share_an_axis(tmp_path, arm_count, settings, line_counts):
    results = Results(make_study(tmp_path, arm_count, settings))

    panels = charts.build_accuracy_chart(results, SeriesStyles(results)).panels

    assert [len({line.style.colour for line in panel.lines}) for panel in panels] == line_counts
    assert [len({line.style.label for line in panel.lines}) for panel in panels] == line_counts


def test_plot_curves_draws_selected_experiments_on_given_axes(tmp_path):
    run = make_study(tmp_path, 3, ["a", "b"], simulated=True)
    figure = Figure()
    _, axes = figure.subplots(1, 2)

    assert plot_curves(run, "accuracy_by_state", ["arm2/b", "arm1"], axes) is figure

    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx([5, 2, 3])
    assert axes.get_legend().get_texts()[0].get_text() == "Self-refine (arm2) with b"
    assert axes.get_title("right") == "SIMULATED RUN"
    assert len(plot_curves(run, "accuracy_by_state").axes[0].lines) == 6
    with pytest.raises(InputError, match=r"matches 'arm9'\. Choose from: sums/self_refine/arm0/a"):
        plot_curves(run, "accuracy_by_state", "arm9")
    with pytest.raises(InputError, match="Its curves are: accuracy_by_state"):
        plot_curves(run, "accuracy")


@pytest.mark.parametrize("values", [[-4000.0, 250.0], [0.00101, 0.00102]])
def test_axis_fits_scores_of_any_range(values):
    points = pl.DataFrame({"x": [1, 2], "value": values}).with_columns(low=None, high=None)
    axes = Figure().add_subplot()

    render.draw_curves(axes, Panel("", "", "", lines=[PlotLine(LineStyle("a", BLUE), points)]))

    low, high = axes.get_ylim()
    assert low < values[0] < values[1] < high and high - low < 2 * (values[1] - values[0])


def test_dotted_line_is_visible_on_line_of_same_colour():
    points = pl.DataFrame({"x": range(30)}).with_columns(value=1.0, low=0.0, high=2.0)
    lines = [PlotLine(LineStyle("", "#ff0000", pattern), points) for pattern in ("solid", "dotted")]
    chart = Chart("", "", [Panel("", "", "", lines=lines)], 1, "")

    image = imread(io.BytesIO(render.render_chart(chart, "")["png"]))

    height, width, _ = image.shape
    red, green = image[height // 4 : 3 * height // 4, width // 4 : width // 2, :2].transpose(2, 0, 1)
    assert ((green < 0.05) & (red > 0.9)).sum() > 100 and ((green < 0.05) & (red < 0.5)).sum() > 100
    assert render.measure_chart(chart, "") == (width, height)
