"""The builders of the report's figures. Each returns None if the run has no data for its figure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from matplotlib import colormaps
from matplotlib.colors import to_hex

from tts_async.pipeline.report.figures.layout import (
    MAX_PANELS,
    ChartBuilder,
    Series,
    SeriesStyles,
    format_panel_title,
    group_by_panel,
)
from tts_async.pipeline.report.figures.specs import BLUE, GREY, ORANGE, OTHER_COLOURS, Chart, LineStyle, Panel
from tts_async.pipeline.report.formatting import format_method
from tts_async.pipeline.report.links import Link, build_solved_problems_url
from tts_async.pipeline.report.results import Results, Row, get_label, get_other_side
from tts_async.utils.text import format_count

_COMPUTE_CURVES = ("accuracy_by_attempt", "accuracy_by_tokens", "accuracy_by_usd")
_TRADE_OFF_CURVES = ("coverage_by_attempt", "retention_by_state", "accuracy_by_state")
# With at most this many experiments on a benchmark, they share a panel however they differ.
_MAX_EXPERIMENTS_ON_ONE_AXIS = 4
# The rows of `accuracy_by_compute` are model settings, so its lines avoid their blue and orange.
_METHOD_COLOURS = (*OTHER_COLOURS[:2], *OTHER_COLOURS[3:], OTHER_COLOURS[2])


def build_hit_rate_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = "The share of trajectories that have entered an attractor by each state (the paper's Figure 7)."
    if results.collect_metric("hit_by_4_independent"):
        caption += " Diamonds show the rate of independent samples at state 4."
    return _plot_main_settings(results, styles, "hit_by_state").build_chart("Reaching an attractor", caption)


def build_coverage_by_entry_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = (
        "Trajectories are aligned on their first state in an attractor (the paper's Figure 6). A line that "
        "is flat after zero means that no more trajectories were solved. Every trajectory that entered an "
        "attractor counts at every position: as unsolved before its first state, and with its last result "
        "after its last state. This alone makes a line jump and then flatten, so compare it with the dotted "
        "line, which shows independent samples aligned on the same states."
    )
    builder = _plot_main_settings(results, styles, "coverage_by_entry")
    return builder.build_chart("Coverage before and after entering an attractor", caption)


def build_coverage_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = (
        "The share of trajectories with a correct answer among their attempts so far (the paper's Figures "
        "1, 3 and 14)."
    )
    builder = _plot_main_settings(results, styles, "coverage_by_attempt", include_baselines=True)
    return builder.build_chart("Coverage by attempt", caption)


def build_coverage_by_cost_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = (
        "Cost is that of generation at list prices, including critiques and with no cache discount (the "
        "paper's Figure 10)."
    )
    builder = _plot_main_settings(results, styles, "coverage_by_usd", include_baselines=True)
    return builder.build_chart("Coverage by cost", caption)


def build_accuracy_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = "The probability that the method's output is correct if it stops at each state."
    return _plot_main_settings(results, styles, "accuracy_by_state").build_chart("Accuracy by state", caption)


def build_accuracy_by_compute_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    # Each grid row shows the experiments of one benchmark and model setting.
    grid_rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for experiment in results.experiments.values():
        if experiment["model"] in styles.main_settings:
            grid_rows[experiment["benchmark"], experiment["model"]].append(experiment)
    # If there are too many panels, keep only the main mix and its primary model.
    if len(grid_rows) * len(_COMPUTE_CURVES) > MAX_PANELS and styles.main_mix:
        grid_rows = {
            (benchmark, model): experiments
            for (benchmark, model), experiments in grid_rows.items()
            if model in (styles.primary_model, styles.main_mix)
        }
    builder = ChartBuilder(results)
    colours = cycle(_METHOD_COLOURS)
    method_styles: dict[str, LineStyle] = {}
    for (benchmark, model), experiments in grid_rows.items():
        series = []
        for experiment in experiments:
            method = results.format_short_method(experiment)
            points = results.get_curve(experiment, "accuracy_by_attempt")
            # The output of several independent samples is their majority vote.
            if experiment["independent"] and points is not None and points.height > 1:
                method_styles[method] = LineStyle("Majority vote", GREY, "dashed")
            elif method not in method_styles:
                method_styles[method] = LineStyle(method, next(colours))
            series.append((experiment, method_styles[method]))
        title = f"{benchmark} · {model}"
        for curve in _COMPUTE_CURVES:
            builder.add_curve_panel(curve, series, row=title, column=curve, title=title, log_x=True)
    caption = (
        "The probability that each method's output is correct if it stops after that much compute. Tokens "
        "and cost include thinking and critiques. The majority vote is over parallel samples, drawn from all "
        "seeds."
    )
    return builder.build_chart("Accuracy by compute", caption)


def build_best_score_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = (
        "The mean of each trajectory's best score so far, over those that have a score. For parallel "
        "samples, it is the exact expected best of k, drawn from all seeds."
    )
    return _plot_scores(results, styles, "best_score").build_chart("Best score by compute", caption)


def build_final_score_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    caption = "The mean score of each method's output if it stops after that much compute."
    return _plot_scores(results, styles, "final_score").build_chart("Final score by compute", caption)


def _plot_scores(results: Results, styles: SeriesStyles, metric: str) -> ChartBuilder:
    """Return a builder with a grid row per benchmark, and a column per unit of compute."""
    builder = ChartBuilder(results)
    experiments = [row for row in results.experiments.values() if results.get_metric(row, metric)]
    subjects = [row for row in experiments if not row["independent"]]
    for benchmark in results.benchmarks:
        rows = [row for row in subjects if row["benchmark"] == benchmark]
        baselines = _find_parallel_experiments(results, benchmark, styles.main_settings)[:2] if rows else []
        rows = rows or [row for row in experiments if row["benchmark"] == benchmark]
        series = [
            (row, styles.assign_style(f"{results.format_short_method(row)} with {row['model']}"))
            for row in rows
        ]
        series += ((row, styles.get_baseline_style(row)) for row in baselines if metric == "best_score")
        for unit in ("attempt", "tokens", "usd") if series else ():
            builder.add_curve_panel(
                f"{metric}_by_{unit}", series, column=unit, title=benchmark, log_x=metric == "best_score"
            )
    return builder


def build_sampling_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    builder = ChartBuilder(results)
    for benchmark in results.benchmarks:
        series = _apply_styles(_find_parallel_experiments(results, benchmark, styles.main_settings), styles)
        for curve, name in {"pass_at_k": "pass@k", "majority_at_k": "majority@k"}.items():
            builder.add_curve_panel(curve, series, column=curve, title=f"{benchmark} · {name}", log_x=True)
    caption = (
        "For k independent samples, pass@k is the probability that at least one is correct, and majority@k "
        "is the probability that their majority vote is correct."
    )
    return builder.build_chart("pass@k and majority@k", caption)


def build_solved_by_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    bar_styles = {
        "both": LineStyle("Both", GREY),
        "only_this": LineStyle("Only mix", ORANGE),
        "only_other": LineStyle("Only primary", BLUE),
        "neither": LineStyle("Neither", "#cccccc"),
    }
    builder = ChartBuilder(results)
    links = {}
    for row in results.get_rows("solved", kind="mix_vs_primary", model=styles.main_mix):
        if not results.experiments[get_label(row)]["rule"]:  # Only sequential experiments have a `rule`.
            continue
        bars = {style: row[column] for column, style in bar_styles.items()}
        title = format_panel_title(row)
        subtitle = format_count(sum(bars.values()), "problem")
        builder.add_panel(Panel(title, subtitle, "", "Problems", bars=bars), [row, get_other_side(row)])
        panel_links = [
            Link(f"{style.label}: {row[column]:,}", url)
            for column, style in bar_styles.items()
            if (url := build_solved_problems_url(row, column))
        ]
        if panel_links:
            links[title] = panel_links
    caption = (
        f"The number of problems solved by at least one seed of {styles.main_mix} or {styles.primary_model}, "
        "at equal attempts (the paper's Figures 9 and 15)."
    )
    chart = builder.build_chart("Problems solved by the mix and by its primary model", caption)
    return chart and replace(chart, links=links)


def build_other_mixes_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    builder = ChartBuilder(results)
    for experiment in results.sequential_experiments:
        if (mix := experiment["model"]) in styles.other_mixes:
            series = [(experiment, LineStyle("Mix", ORANGE)), *_find_primary_series(results, experiment)]
            for baseline in _find_parallel_experiments(results, experiment["benchmark"], [mix]):
                series.append((baseline, LineStyle("Parallel samples of the mix", GREY, "dashed")))
            builder.add_curve_panel("coverage_by_attempt", series, heading=mix)
    caption = "The coverage of each additional mix of models (the paper's Figures 1, 4 and 12)."
    return builder.build_chart("Other mixes", caption)


def build_concentration_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    builder = ChartBuilder(results)
    sweep_styles = _make_sweep_styles(styles.concentration_sweep, "c", "YlOrBr")
    for experiments in group_by_panel(results.sequential_experiments):
        if len(series := _select_sweep_series(experiments, sweep_styles)) > 1:
            series += _find_primary_series(results, series[0][0])
            for curve in _TRADE_OFF_CURVES:
                builder.add_curve_panel(curve, series, column=curve)
    caption = (
        "A concentration of c = 0 draws the models uniformly, and c = 1 draws only the primary model (the "
        "paper's Figure 5)."
    )
    return builder.build_chart("Concentration of the mix", caption)


def build_annealing_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    builder = ChartBuilder(results)
    for experiment in results.sequential_experiments:
        if (mix := experiment["model"]) in styles.annealed_mixes:
            series = [
                (experiment, LineStyle("Annealed mix", ORANGE)),
                *_find_primary_series(results, experiment),
            ]
            for curve in _TRADE_OFF_CURVES:
                builder.add_curve_panel(curve, series, column=curve, heading=mix)
    caption = (
        "The mix's concentration changes linearly from the first attempt to the last (the paper's Figure 13)."
    )
    return builder.build_chart("Annealed mixing", caption)


def build_temperature_chart(results: Results, styles: SeriesStyles) -> Chart | None:
    builder = ChartBuilder(results)
    sweep_styles = _make_sweep_styles(styles.temperature_sweep, "Temperature", "Blues")
    for experiments in group_by_panel(results.experiments.values()):
        if len(series := _select_sweep_series(experiments, sweep_styles)) > 1:
            series += _apply_styles([row for row in experiments if row["model"] == styles.main_mix], styles)
            builder.add_curve_panel("coverage_by_attempt", series)
    caption = "The coverage of one model at several temperatures (the paper's Figure 11)."
    return builder.build_chart("Temperature", caption)


def _plot_main_settings(
    results: Results, styles: SeriesStyles, curve: str, *, include_baselines: bool = False
) -> ChartBuilder:
    """Return a builder with `curve` for the main model settings, in the panels of `_split_into_panels`.

    With `include_baselines`, each panel of a sequential method also shows parallel samples in grey.
    """
    builder = ChartBuilder(results)
    sequential = [row for row in results.sequential_experiments if row["model"] in styles.main_settings]
    for name, series in _split_into_panels(results, styles, sequential):
        benchmark = series[0][0]["benchmark"]
        if include_baselines:
            baselines = (
                _find_parallel_experiments(results, benchmark, [styles.main_mix, styles.primary_model])
                or _find_parallel_experiments(results, benchmark, styles.main_settings)[:1]
            )
            if name in styles.main_settings:  # The panel compares methods on one model setting.
                baselines = _find_parallel_experiments(results, benchmark, [name]) or baselines
            series += ((baseline, styles.get_baseline_style(baseline)) for baseline in baselines)
        builder.add_curve_panel(curve, series, column=name, title=f"{benchmark} · {name}")
    # On a benchmark with no sequential method, the other experiments are the subject and use the colours.
    plotted_benchmarks = {row["benchmark"] for row in sequential}
    remaining = [
        row
        for row in results.experiments.values()
        if row["model"] in styles.main_settings and row["benchmark"] not in plotted_benchmarks
    ]
    for name, series in _split_into_panels(results, styles, remaining):
        builder.add_curve_panel(curve, series, column=name, title=f"{series[0][0]['benchmark']} · {name}")
    return builder


def _split_into_panels(
    results: Results, styles: SeriesStyles, experiments: list[Row]
) -> Iterator[tuple[str, list[Series]]]:
    """Yield the name and the series of each panel, so that compared `experiments` share an axis.

    A benchmark gets a panel per method or per model setting, whichever needs fewer panels. If both vary
    among only a few experiments, it gets a single panel.
    """
    for benchmark in results.benchmarks:
        rows = [row for row in experiments if row["benchmark"] == benchmark]
        method_groups, settings = group_by_panel(rows), dict.fromkeys(row["model"] for row in rows)
        if min(len(method_groups), len(settings)) > 1 and len(rows) <= _MAX_EXPERIMENTS_ON_ONE_AXIS:
            yield (
                "all methods",
                [
                    (row, styles.assign_style(f"{results.format_short_method(row)} with {row['model']}"))
                    for row in rows
                ],
            )
        elif len(method_groups) <= len(settings) or (results.main_mix in settings and len(settings) > 1):
            # A mix stays beside its primary model, because the findings compare those two.
            yield from ((format_method(group[0]), _apply_styles(group, styles)) for group in method_groups)
        else:
            for setting in settings:
                yield (
                    setting,
                    [
                        (row, styles.assign_style(results.format_short_method(row)))
                        for row in rows
                        if row["model"] == setting
                    ],
                )


def _apply_styles(experiments: Iterable[Row], styles: SeriesStyles) -> list[Series]:
    return [(experiment, styles.get_style(experiment["model"])) for experiment in experiments]


def _find_parallel_experiments(results: Results, benchmark: str, settings: Sequence[str | None]) -> list[Row]:
    """Return the largest experiment of independent samples on `benchmark` for each of `settings`."""
    candidates = [
        row
        for row in results.experiments.values()
        if row["benchmark"] == benchmark and row["independent"] and row["attempts"] > 1
    ]
    largest_by_setting = {row["model"]: row for row in sorted(candidates, key=lambda row: row["attempts"])}
    return [largest_by_setting[setting] for setting in settings if setting in largest_by_setting]


def _find_primary_series(results: Results, mix_experiment: Row) -> list[Series]:
    """Return the series of the mix's primary model with the same method, or [] if the run lacks it."""
    label = get_label(mix_experiment)._replace(model=results.job.get_members(mix_experiment["model"])[0])
    if label not in results.experiments:
        return []
    return [(results.experiments[label], LineStyle("Primary model alone", BLUE))]


def _make_sweep_styles(sweep: dict[str, float], parameter: str, colormap: str) -> dict[str, LineStyle]:
    """Return a style for each model setting in `sweep`, from light to dark along `colormap`."""
    styles = {}
    for index, (setting, value) in enumerate(sweep.items()):
        shade = 0.35 + 0.65 * index / max(1, len(sweep) - 1)  # Skip the lightest 35% of the colormap.
        styles[setting] = LineStyle(f"{parameter} = {value:g}", to_hex(colormaps[colormap](shade)))
    return styles


def _select_sweep_series(experiments: list[Row], sweep_styles: dict[str, LineStyle]) -> list[Series]:
    """Pair the `experiments` whose model setting is in `sweep_styles` with their styles, in sweep order."""
    return [
        (experiment, style)
        for setting, style in sweep_styles.items()
        for experiment in experiments
        if experiment["model"] == setting
    ]
