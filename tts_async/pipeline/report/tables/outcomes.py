"""Tables about correctness: coverage, accuracy, early stopping, and the reliability of judges.

Every builder takes the values that the paper published, even if its table does not show them.
"""

from dataclasses import replace

from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.report.formatting import format_amount, format_method
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results, Row, get_label
from tts_async.pipeline.report.tables.cells import (
    Cell,
    Cells,
    Table,
    add_paper_value,
    build_experiment_table,
    get_metric_titles,
    make_count_cell,
    make_difference_cell,
    make_estimate_cell,
    make_fraction_cell,
    make_metric_cell,
    make_metric_cells,
    make_name_cell,
    make_usd_cell,
)


def build_outcomes_table(results: Results, paper: PaperValues) -> Table:
    """Return each experiment's coverage, accuracy and retention, with its attempts and cost."""
    titles = get_metric_titles("outcomes")
    rows = []
    for experiment in results.experiments.values():
        cells = make_metric_cells(results, paper, experiment, titles)
        if any(cells.values()):
            prefix = "up to " if experiment["stops"] else ""
            cells["attempts"] = Cell(f"{prefix}{experiment['attempts']:,}", {"": experiment["attempts"]})
            cells["finished"] = make_fraction_cell(experiment["finished"], experiment["groups"])
            cells["usd"] = make_usd_cell(experiment["usd"])
            rows.append((experiment, cells))
    caption = (
        "Percentages, with 95% intervals over problems. Coverage is the share of trajectories with at least "
        "one correct attempt (for parallel samples, the paper's Table 6). Accuracy is the share whose final "
        "output is correct."
    )
    if results.collect_metric("retention"):
        caption += " Retention is the share of answers that are correct after a state with a correct answer."
    titles |= {"attempts": "Attempts", "usd": "Generation cost at list price", "finished": "Groups finished"}
    return build_experiment_table(results, "Coverage and accuracy", caption, titles, rows)


def build_best_value_table(results: Results, _paper: PaperValues) -> Table:
    """Return each experiment's accuracy at its benchmark's common budget, with the most accurate first."""
    budget_rows = results.get_rows("budgets")
    budget_rows.sort(key=lambda row: (results.benchmarks.index(row["benchmark"]), -row["value"]))
    rows = []
    for row in budget_rows:
        cells = {"accuracy": make_estimate_cell(row)}
        unit = row["matched"]  # USD, tokens or attempts.
        for column in ("spent", "at"):  # `at` is the common budget.
            cells[column] = Cell(format_amount(row[column], unit), {"": row[column], "unit": unit})
        rows.append((row, cells))
    caption = (
        "The percentage of outputs that are correct when each trajectory may spend as much as a trajectory "
        "of the median experiment. A majority vote uses the samples of all seeds. A method that has no "
        "output within the budget is omitted."
    )
    titles = {"accuracy": "Accuracy", "spent": "Spent", "at": "Budget"}
    return build_experiment_table(results, "Accuracy at an equal budget", caption, titles, rows)


def build_stopping_table(results: Results, _paper: PaperValues) -> Table:
    """Return what stopping on agreement would have saved, and how it would have changed the outcomes."""
    titles = get_metric_titles("stopping")
    rows = []
    for experiment in results.experiments.values():
        cells: Cells = {}
        for metric in titles:
            row = results.get_metric(experiment, metric)
            is_signed_change = METRICS[metric].kind == "excess"  # The other metrics are proportions saved.
            if row and is_signed_change:
                cells[metric] = make_difference_cell(row["value"], row)
            elif cell := make_estimate_cell(row):
                cells[metric] = replace(cell, sample_size=f"of {cell.csv_values['n']:,}")
        rows.append((experiment, cells))
    caption = (
        "The rule stop = “agreement”, replayed on this run's answers in order of position. Savings are "
        "percentages of output tokens and of answers, and changes are in points. Answers can agree in an "
        "incorrect attractor, so accuracy drops when stopping cuts off trajectories that would have left it."
    )
    # `stops` is whether the experiment itself ran with stop = "agreement".
    if any(experiment["stops"] for experiment in results.experiments.values()):
        caption += (
            " For an experiment that did stop early, the table shows its actual savings. Its coverage counts "
            "only the answers that it generated, and it has no attractor metrics."
        )
    return build_experiment_table(results, "Effect of stopping on agreement", caption, titles, rows)


def build_breakdown_table(results: Results, _paper: PaperValues) -> Table:
    """Return the metrics with a row per experiment, breakdown column (`by`) and value of it (`level`)."""
    titles = {metric: METRICS[metric].title for metric in ("repeat", "hit_by_4", "hit_by_4_excess")}
    titles |= get_metric_titles("outcomes")
    rows: dict[tuple[object, ...], tuple[Row, Cells]] = {}
    for row in results.get_rows("metrics_by"):
        if row["metric"] in titles:
            key = get_label(row), row["by"], row["level"]
            if key not in rows:
                rows[key] = row, {"by": make_name_cell(row["by"]), "level": make_name_cell(row["level"])}
            _, cells = rows[key]
            cells[row["metric"]] = make_metric_cell(row)
    caption = (
        "Percentages for the problems with each value of a column. With this many rows, some differ by "
        "chance."
    )
    titles = {"by": "Column", "level": "Value"} | titles
    return build_experiment_table(results, "Results by kind of problem", caption, titles, rows.values())


def build_judges_table(results: Results, paper: PaperValues) -> Table:
    """Return how often the audit judge agreed with the judge, by benchmark and by method."""
    disagreement_titles = {
        "only_first_correct": "Correct only for the judge",
        "only_second_correct": "Correct only for the audit judge",
    }

    def make_row(row: Row, method_title: str, agreement: Cell | None) -> Cells:
        return {
            "benchmark": make_name_cell(row["benchmark"]),
            "method": make_name_cell(method_title),
            "agreement": agreement,
            **{column: make_count_cell(row[column]) for column in disagreement_titles},
        }

    rows = []
    for total_row in results.get_rows("judges"):
        agreement = add_paper_value(make_estimate_cell(total_row), paper.find_judge_agreement(total_row))
        rows.append(make_row(total_row, "All methods", agreement))
        method_rows = results.get_rows("judges_by_method", benchmark=total_row["benchmark"])
        if len(method_rows) > 1:
            for row in method_rows:
                rows.append(make_row(row, format_method(row | {"variant": ""}), make_estimate_cell(row)))
    caption = (
        "The percentage of sampled answers on which a second judge gave the same verdict (the paper's "
        "Appendix B.3). A judge that makes more errors for one method would bias the comparison of methods."
    )
    titles = {"benchmark": "Benchmark", "method": "Method", "agreement": "Agreement"} | disagreement_titles
    return Table("Agreement between judges", caption, titles, rows)


def build_lone_verdicts_table(results: Results, paper: PaperValues) -> Table:
    """Return the share of trajectories with exactly one correct answer, on benchmarks that have a judge."""
    titles = {"coverage": "Coverage"} | get_metric_titles("lone_verdicts")
    judged_benchmarks = {name for name in results.job.benchmarks if results.job.get_judges(name)[0]}
    rows = [
        (experiment, make_metric_cells(results, paper, experiment, titles))
        for experiment in results.experiments.values()
        if experiment["benchmark"] in judged_benchmarks and experiment["attempts"] > 1
    ]
    caption = (
        "A judge's errors accumulate over attempts, because one false “correct” verdict marks a trajectory "
        "as solved. The second column is the percentage of trajectories with exactly one correct answer, "
        "which is the part of coverage most at risk. A benchmark's audit_judge checks those verdicts again."
    )
    return build_experiment_table(results, "Coverage that depends on one verdict", caption, titles, rows)
