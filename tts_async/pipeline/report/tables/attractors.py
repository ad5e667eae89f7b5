"""Tables about getting stuck: repetition, attractors, where trajectories end, and the search's stability."""

from dataclasses import replace

from tts_async.pipeline.report.caveats import describe_vectors, list_hit_rate_limitations
from tts_async.pipeline.report.formatting import format_percent
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results, get_label
from tts_async.pipeline.report.tables.cells import (
    Cell,
    Cells,
    Table,
    add_paper_value,
    build_experiment_table,
    get_metric_titles,
    make_estimate_cell,
    make_fraction_cell,
    make_metric_cells,
    make_percent_cell,
)


def build_repetition_table(results: Results, paper: PaperValues) -> Table:
    caption = (
        "Percentages, with 95% intervals over problems. A trajectory ended stuck if its last three states "
        "have one incorrect final answer; “by chance” applies that rule to independent samples. Memory is "
        "how much more an answer repeats the previous state than other seeds' answers do. Repeat is how much "
        "more two late answers of one trajectory agree than two independent samples do. Its two parts are "
        "not shares of trajectories: they add up to it, so one exceeds 100 if the other is negative enough. "
        "“Specific to one seed” uses other seeds as the baseline. Stalled trajectories keep one final answer "
        "from state 4 on."
    )
    return _build_metrics_table(results, paper, "repetition", "Repeating an answer", caption)


def build_endings_table(results: Results, paper: PaperValues) -> Table:
    caption = (
        "Among pairs of trajectories on one problem that both end in an attractor: the percentage whose "
        "attractors share no cluster, and the percentage in which exactly one attractor contains a correct "
        "answer (the paper's Tables 2, 3, 5 and 7). Experiments with no such pair are omitted."
    )
    return _build_metrics_table(results, paper, "endings", "Where trajectories end", caption)


def build_escapes_table(results: Results, paper: PaperValues) -> Table:
    caption = (
        "After a model has repeated a final answer, the percentage of next answers that give a different "
        "one, when another model writes the next answer and when the same model does."
    )
    titles = get_metric_titles("escapes")
    rows = []
    for experiment in results.sequential_experiments:
        cells = make_metric_cells(results, paper, experiment, titles)
        # A rate above 0 links to the problems in which a switch of model left a repeated answer.
        if (cell := cells["escape_after_switch"]) and cell.csv_values[""]:
            url = build_screen_url("problems", **get_label(experiment)._asdict(), outcome="switches")
            cells["escape_after_switch"] = replace(cell, url=url)
        rows.append((experiment, cells))
    return build_experiment_table(results, "Escaping a repeated answer", caption, titles, rows)


def _build_metrics_table(results: Results, paper: PaperValues, name: str, title: str, caption: str) -> Table:
    """Return a table of the metrics registered for the table `name`, with a row per sequential experiment."""
    titles = get_metric_titles(name)
    rows = [
        (experiment, make_metric_cells(results, paper, experiment, titles))
        for experiment in results.sequential_experiments
    ]
    return build_experiment_table(results, title, caption, titles, rows)


def build_attractors_table(results: Results, paper: PaperValues) -> Table:
    """Return each sequential experiment's hit rate and its controls."""
    titles = get_metric_titles("attractors")
    rows = []
    for experiment in results.sequential_experiments:
        cells = make_metric_cells(results, paper, experiment, titles)
        # An experiment whose groups could not be searched is listed too, with an unknown hit rate.
        if cells["hit_by_4"] or experiment["too_small"] or experiment["not_searched"]:
            for metric in ("hit_by_4", "hit_by_4_independent"):
                cells[metric] = cells[metric] or Cell("unknown", {})
            cells["searched"] = make_fraction_cell(experiment["searched"], experiment["groups"])
            rows.append((experiment, cells))
    caption = (
        "Percentages of trajectories, with 95% intervals over problems (the paper's Tables 2, 3 and 7). "
        "“Independent” is the chance level: the hit rate of parallel samples that are given the same parent "
        "links as the trajectories. “Shuffled” is the hit rate with the answers in random order; a similar "
        "value shows only that the cluster sizes are enough to produce hits. “Hidden” trajectories stall "
        "without a hit, on an answer that spans at least 60% of the clusters. "
    ) + (describe_vectors(results) or "")
    titles |= {"searched": "Groups searched"}
    table = build_experiment_table(results, "Trajectories in an attractor by state 4", caption, titles, rows)
    return replace(table, notes=table.notes + list_hit_rate_limitations(results))


def build_cluster_quality_table(results: Results, paper: PaperValues) -> Table:
    """Return each experiment's share of mixed clusters, and its hit rate over two analysis seeds."""
    titles = get_metric_titles("cluster_quality")
    rows = []
    for experiment in results.sequential_experiments:
        cells = make_metric_cells(results, paper, experiment, titles)
        for row in results.get_experiment_rows(experiment, "stability", setting="seed"):
            cell = Cell(
                f"{format_percent(row['mean'])} ± {format_percent(row['spread'])}",
                {"": row["mean"], "spread": row["spread"], "n": row["n"], "problems": row["problems"]},
                sample_size=f"n = {row['n']:,}",
            )
            cells["hit_by_4"] = add_paper_value(cell, paper.find_stability(row))
        rows.append((experiment, cells))
    caption = "The percentage of clusters that contain more than one final answer. Lower is better."
    if any("hit_by_4" in cells for _, cells in rows):
        caption += (
            " The hit rate is the mean and spread of two analyses with different seeds (the paper's Table 4)."
        )
    titles |= {"hit_by_4": "Hit by state 4 over two seeds"}
    return build_experiment_table(results, "Cluster quality", caption, titles, rows)


def build_sensitivity_table(results: Results, _paper: PaperValues) -> Table:
    """Return the hit rate of each sequential experiment, with a column per changed analysis setting."""
    title_formats = {"eps0": "eps0 = {:g}", "answers_per_cluster": "{:g} answers per cluster"}
    titles = {"base": "Configured settings"}
    rows = []
    for experiment in results.sequential_experiments:
        cells: Cells = {}
        for setting, title_format in title_formats.items():
            stability_rows = results.get_experiment_rows(experiment, "stability", setting=setting)
            for row in sorted(stability_rows, key=lambda row: row["level"]):
                column = f"{setting}_{row['level']:g}"
                titles[column] = title_format.format(row["level"])
                cells[column] = make_estimate_cell(row)
                cells["base"] = make_percent_cell(row["base"])
        rows.append((experiment, cells))
    settings = results.settings
    caption = (
        "The percentage of trajectories in an attractor by state 4, on a sample of problems. Each further "
        f"column changes one of the configured settings, which are eps0 = {settings.eps0:g} and "
        f"{settings.answers_per_cluster} answers per cluster."
    )
    return build_experiment_table(results, "Sensitivity to the analysis settings", caption, titles, rows)
