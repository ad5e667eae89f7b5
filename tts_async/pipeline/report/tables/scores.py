"""The table of each experiment's scores."""

from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.tables.cells import (
    Table,
    build_experiment_table,
    get_metric_titles,
    make_count_cell,
    make_metric_cells,
    make_usd_cell,
)


def build_scores_table(results: Results, paper: PaperValues) -> Table:
    titles, rows = get_metric_titles("scores"), []
    for experiment in results.experiments.values():
        if any((cells := make_metric_cells(results, paper, experiment, titles)).values()):
            cells |= {
                "attempts": make_count_cell(experiment["attempts"]),
                "usd": make_usd_cell(experiment["usd"]),
            }
            rows.append((experiment, cells))
    caption = (
        "Means over trajectories, with 95% intervals over problems. The best score is the highest of all "
        "attempts, and the final score is that of the last output. An answer without a score is excluded "
        "from both. Chance is how often the best of independent scores would improve in the second half."
    )
    titles |= {"attempts": "Attempts", "usd": "Generation cost at list price"}
    return build_experiment_table(results, "Scores", caption, titles, rows)
