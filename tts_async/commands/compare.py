"""The `compare` command: compare two experiments of a run, paired by problem."""

from functools import partial
from pathlib import Path

import polars as pl

from tts_async.errors import InputError
from tts_async.pipeline.analysis.forks.pairs import has_fork
from tts_async.pipeline.analysis.inference.comparisons import RELATIVE_COST
from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.analysis.inference.named_pairs import (
    compare_pairs,
    find_pairs,
    format_experiment_name,
)
from tts_async.pipeline.analysis.inference.scores import BEST_SCORE_WINS, FINAL_SCORE_WINS
from tts_async.pipeline.report import caveats
from tts_async.pipeline.report.formatting import (
    format_amount,
    format_percent,
    format_points,
    format_score,
    join_names,
)
from tts_async.pipeline.report.results import Results, Row, get_label
from tts_async.pipeline.report.summary import TerminalSummary
from tts_async.store.run import Run
from tts_async.utils.text import escape_unprintable, format_count

_MEAN_SCORES = ("best_score", "final_score")
_BUDGETED_METRICS = ("accuracy", "coverage", BEST_SCORE_WINS, FINAL_SCORE_WINS, *_MEAN_SCORES)


def compare(run: Run | str | Path, a: str, b: str) -> pl.DataFrame:
    """Return the difference `a` minus `b` in each metric of `run`, which must have been analyzed.

    `a` and `b` are any parts of an experiment's benchmark, method, variant and model setting, joined by
    slashes, as in `compare(run, "rsa/mix", "rsa/oss")`. If they match several pairs of experiments, the
    differences are pooled.
    """
    run = run if isinstance(run, Run) else Run(Path(run))
    return _compute_differences(run, find_pairs(run, a, b))


def summarize_comparison(run_directory: Path, a: str, b: str) -> TerminalSummary:
    """Return the result of `compare` as sentences, a table and notes for the terminal."""
    results = Results(Run(run_directory))
    pairs = find_pairs(results.run, a, b)
    rows = _compute_differences(results.run, pairs).to_dicts()
    label_pairs = [(get_label(first), get_label(second)) for first, second in pairs]
    sentences = [
        caveats.SIMULATED_NOTICE if results.simulated else None,
        caveats.describe_partial_run(results),
        caveats.describe_host_imbalance(results, label_pairs),
        caveats.describe_feedback(results, [label for pair in label_pairs for label in pair]),
    ]
    sentences += [
        f"{side}: {join_names([format_experiment_name(pair[index]) for pair in pairs], 3)}"
        for index, side in enumerate("AB")
    ]
    tested_rows = [row for row in rows if row["verdict"]]
    if max(row["problems"] for row in rows) < MIN_PROBLEMS:
        sentences.append(caveats.TOO_FEW_PROBLEMS_NOTICE)
    elif all(row["verdict"] == "within_noise" for row in tested_rows):
        sentences.append("A and B are within noise of each other.")
    for verdict in ("higher", "lower"):
        if metrics := [_format_metric(row) for row in tested_rows if row["verdict"] == verdict]:
            sentences.append(f"A is {verdict} than B in {join_names(metrics, len(metrics))}.")
    table = [["metric", "A", "B", "A − B", "interval", "problems", "verdict"], *map(_format_row, rows)]
    escaped_sentences = [escape_unprintable(sentence) for sentence in sentences if sentence]
    return TerminalSummary(escaped_sentences, table, _build_notes(rows, pairs))


def _build_notes(rows: list[Row], pairs: list[tuple[Row, Row]]) -> list[str]:
    """Return the notes below the table. `rows` are the differences by metric, pooled over `pairs`."""
    tested_rows = [row for row in rows if row["verdict"]]
    notes = [
        f"Values are percentages. The intervals of the {format_count(len(tested_rows), 'row')} with a "
        "verdict have 95% joint coverage.",
        "The other rows are descriptive, with uncorrected 95% intervals.",
    ]
    if any(row["metric"] == BEST_SCORE_WINS for row in rows):
        notes.append(
            "best_score and final_score are means in the units of the score. Their verdicts come from the "
            "_wins rows: the share of pairings on the same problem that each side wins, with ties split."
        )
    if any(row["metric"] == "primary_memory" and not row["verdict"] for row in rows):
        notes.append(
            "primary_memory has no verdict, because memory does not confirm its difference. Even a mix of "
            "identical models lowers primary_memory."
        )
    if any(row["matched"] == "nothing" for row in rows):
        notes.append(
            '"As run" compares the last states of A and B, which used different numbers of attempts.'
        )
    if any(map(has_fork, pairs)):
        notes.append("The rates run from the fork state to each arm's last state, paired by fork point.")
    elif any(experiment["ended"] for pair in pairs for experiment in pair):
        notes.append("Some trajectories ended early, so they made fewer attempts than the table states.")
    if metrics := [_format_metric(row) for row in tested_rows if row["pairs"] < len(pairs)]:
        notes.append(f"Only some of the {len(pairs)} pairs have {join_names(metrics, len(metrics))}.")
    notes += [
        f"Allowing for failed, ungraded and unsearched trajectories, A − B in {_format_metric(row)} could be "
        f"{format_points(row['least'])} to {format_points(row['most'])}."
        for row in tested_rows
        if row["least"] is not None
    ]
    return notes


def _compute_differences(run: Run, pairs: list[tuple[Row, Row]]) -> pl.DataFrame:
    if (rows := compare_pairs(run, pairs)).is_empty():
        first, second = map(format_experiment_name, pairs[0])
        raise InputError(f"{first} and {second} have no finished, measured problem in common.")
    return rows


def _format_metric(row: Row) -> str:
    """Return the name of the metric in `row`, with the budget at which A and B are compared."""
    metric = row["metric"]
    unit = row["matched"]
    amount = row["at"]
    if metric == RELATIVE_COST:
        return "cost, with B as 100"
    if metric not in _BUDGETED_METRICS:
        return str(metric)
    if unit == "nothing":  # The budgets differ: each side is measured at its last state.
        return f"{metric} as run"
    return f"{metric} at {format_amount(amount, unit) if amount else 'equal ' + unit.replace('usd', 'cost')}"


def _format_row(row: Row) -> list[str]:
    has_interval = row["problems"] >= MIN_PROBLEMS
    is_score = row["metric"] in _MEAN_SCORES
    format_side = format_score if is_score else format_percent
    format_change = partial(format_score, signed=True) if is_score else format_points
    return [
        _format_metric(row),
        format_side(row["value"]),
        format_side(row["other_value"]),
        format_change(row["difference"]),
        f"{format_change(row['low'])} to {format_change(row['high'])}" if has_interval else "-",
        f"{row['problems']:,}",
        (row["verdict"] or "").replace("_", " "),
    ]
