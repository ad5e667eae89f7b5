"""The table of each arm's rates, and of its differences from its controls."""

from collections import defaultdict

from tts_async.pipeline.analysis.claims.claim import get_configuration
from tts_async.pipeline.analysis.forks.ranking import GAIN
from tts_async.pipeline.report.formatting import format_method, format_score
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results, Row
from tts_async.pipeline.report.tables.cells import (
    Cells,
    Table,
    make_difference_cell,
    make_estimate_cell,
    make_name_cell,
)

GAIN_UNITS = {"usd": "per USD", "tokens": "per million output tokens"}
# The name and title of each column, by the `kind` and `metric` of its rows in the `forks` table.
_COLUMNS = {
    ("rate", "escape_rate"): ("escape_rate", "Escape"),
    ("rate", "recovery_rate"): ("recovery_rate", "Recovery"),
    ("rate", "regression_rate"): ("regression_rate", "Regression"),
    ("fork_vs_control", "recovery_rate"): ("recovery_vs_control", "Recovery minus control"),
    ("fork_vs_restart", "recovery_rate"): ("recovery_vs_restart", "Recovery minus restart"),
    ("fork_vs_restart", "solved_rate"): ("solved_vs_restart", "Ever correct minus restart, at equal cost"),
}


def format_arm(results: Results, arm: Row) -> str:
    """Return the shortest name that distinguishes `arm` from the other arms and from their sources.

    That is its model setting, or `name/model` as in `compare`, or else its full label.
    """
    source_labels = {item.source for item in results.job.experiments}
    short_names: dict[tuple[str, ...], tuple[str, ...]] = {
        item.label[1:]: (item.model, f"{item.name or item.method_name}/{item.model}")
        for item in results.job.experiments
        if item.origin or item.label in source_labels
    }
    own_names = short_names.pop(get_configuration(arm), ())
    taken_names = {name for names in short_names.values() for name in names}
    full_name = f"{arm['model']} in {format_method(arm)}"
    return next((name for name in own_names if name not in taken_names), full_name)


def build_forks_table(results: Results, _: PaperValues) -> Table:
    titles = {"method": "Method", "model": "Model"} | dict(_COLUMNS.values())
    rows: dict[tuple[str, ...], Cells] = defaultdict(dict)
    for row in results.get_table("forks").to_dicts():
        cells = rows[get_configuration(row)]
        cells |= {"method": make_name_cell(format_method(row)), "model": make_name_cell(row["model"])}
        if row["kind"] == "fork_value":
            name = f"{GAIN}_by_{row['matched']}"
            titles[name] = f"Extra recoveries {GAIN_UNITS[row['matched']]}"
            cells[name] = make_difference_cell(row["difference"], row, format_score)
        elif column := _COLUMNS.get((row["kind"], row["metric"])):
            is_rate = row["kind"] == "rate"
            cells[column[0]] = (
                make_estimate_cell(row) if is_rate else make_difference_cell(row["difference"], row)
            )
    caption = (
        "From the fork state to the last state, in percent, with uncorrected 95% intervals over problems. "
        "Escape is a changed final answer. Recovery is from incorrect to correct, or a new best score, and "
        "regression is from correct to incorrect. Some recovery occurs without any intervention, so read the "
        "differences. The control continues the source's setting, and a restart draws independent samples."
    )
    return Table("Forks", caption, titles, list(rows.values()))
