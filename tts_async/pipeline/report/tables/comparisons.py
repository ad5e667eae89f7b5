"""Tables that compare experiments: the pooled claims, the paper's means, and individual pairs."""

from dataclasses import replace
from functools import partial

import polars as pl

from tts_async.pipeline.analysis.claims import CLAIMS
from tts_async.pipeline.analysis.inference.comparisons import RELATIVE_COST
from tts_async.pipeline.analysis.inference.scores import BEST_SCORE_WINS, FINAL_SCORE_WINS
from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.report.caveats import describe_completeness
from tts_async.pipeline.report.findings.finding import format_value, get_claim_key
from tts_async.pipeline.report.formatting import format_method, format_points, format_score, join_names
from tts_async.pipeline.report.links import build_screen_url, build_solved_problems_url
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results, Row, get_label, get_other_side
from tts_async.pipeline.report.tables.cells import (
    Cell,
    Cells,
    Table,
    add_paper_value,
    build_experiment_table,
    make_comparison_cell,
    make_count_cell,
    make_difference_cell,
    make_estimate_cell,
    make_name_cell,
)
from tts_async.utils.text import format_count

_PAIRED_CAPTION = (
    "in percentage points, paired over the problems that both finished. The 95% intervals are not corrected "
    "for multiple comparisons, so one in twenty excludes the true value by chance."
)
_AVERAGE_TITLES = {
    "hit_by_4": "Hit by state 4, single models (%)",
    "different_correctness": "Different correctness, single models (%)",
    "hit_by_4_mix_vs_primary": "Hit by state 4, mix minus primary model (points)",
    "hit_by_4_excess_mix_vs_primary": "Excess hit rate, mix minus primary model (points)",
    "coverage_mix_vs_primary": "Coverage, mix minus primary model (points)",
    "accuracy_mix_vs_primary": "Accuracy, mix minus primary model (points)",
    "coverage_mix_vs_parallel": "Coverage, sequential mix minus parallel mix (points)",
}
# Column titles, by metric and by the quantity that is equal on both sides.
type ComparisonColumns = dict[tuple[str, str], str]
_STUCK_COLUMNS: ComparisonColumns = {
    (name, "attempts"): metric.title for name, metric in METRICS.items() if metric.paired
}
_OUTCOME_COLUMNS: ComparisonColumns = {
    ("coverage", "attempts"): "Coverage, equal attempts",
    ("coverage", "usd"): "Coverage, equal cost",
    ("coverage", "tokens"): "Coverage, equal tokens",
    ("accuracy", "attempts"): "Accuracy",
    ("accuracy", "usd"): "Accuracy, equal cost",
    ("accuracy", "tokens"): "Accuracy, equal tokens",
    ("retention", "attempts"): "Retention",
    (RELATIVE_COST, "attempts"): "Change in cost (%)",
}
_SCORE_COLUMNS: ComparisonColumns = {
    (BEST_SCORE_WINS, "attempts"): "Net win rate, equal attempts",
    (BEST_SCORE_WINS, "usd"): "Net win rate, equal cost",
    (BEST_SCORE_WINS, "tokens"): "Net win rate, equal tokens",
    ("best_score", "attempts"): "Best score",
    (FINAL_SCORE_WINS, "attempts"): "Net win rate of the final score",
    ("final_score", "attempts"): "Final score",
}
_BREAKDOWN_COLUMNS: ComparisonColumns = {
    (metric, "attempts"): (_STUCK_COLUMNS | _OUTCOME_COLUMNS)[metric, "attempts"]
    for metric in ("repeat", "coverage", "accuracy")
}
_BASELINE_TITLE = {"against": "Compared with"}


def build_claims_table(results: Results, _paper: PaperValues) -> Table:
    """Return the pooled estimates on which the findings rest, with their corrected intervals."""
    claims = results.get_table("claims").to_dicts()
    rows = [_make_claim_cells(results, claim) for claim in claims]
    claim_count = max((claim["among"] for claim in results.claims.values()), default=0)
    caption = (
        "Shares are in percentage points. Each is pooled over its experiments, after averaging within "
        f"each problem. Intervals and p-values are corrected for {format_count(claim_count, 'claim')} "
        "(Bonferroni) and for repeated readings of an unfinished run, so the probability of any false claim "
        "is at most 5%. Rows that begin with “…” have uncorrected 95% intervals. Some rows get a verdict "
        "only if the claim that they depend on has one. The parts of repeat from incorrect and correct "
        "answers add up to it, so one can exceed 100 if the other is negative."
    )
    titles = {
        "quantity": "Quantity",
        "value": "Value (%)",
        "other_value": "Baseline (%)",
        "estimate": "Estimate",
        "verdict": "Verdict",
        "p": "p",
        "experiments": "Experiments",
    }
    return Table(
        "Pooled estimates", caption, titles, rows, row_keys=[get_claim_key(claim) for claim in claims]
    )


def _make_claim_cells(results: Results, claim: Row) -> Cells:
    """Return the table row for `claim`, a row of the `claims` result table."""
    name, verdict = claim["claim"], claim["verdict"]
    title = CLAIMS[name].title
    if CLAIMS[name].is_per_configuration:
        title += f": {results.format_short_method(claim)} with {claim['model']}"
    cells: Cells = {
        "quantity": Cell(title, {"": "/".join(filter(None, get_claim_key(claim)))}, is_name=True),
        "estimate": _make_claim_estimate_cell(claim),
        "experiments": make_count_cell(claim["experiments"]),
    }
    # A claim on one quantity has the same experiments on both sides, and no baseline to show.
    has_two_sides = claim["models"] != claim["other_models"] or claim["method"] != claim["other_method"]
    if claim["other_value"] or has_two_sides:
        cells |= {
            column: Cell(format_value(claim, column), {"": claim[column]})
            for column in ("value", "other_value")
        }
    if verdict:
        cells["verdict"] = make_name_cell(verdict.replace("_", " "))
        cells["p"] = Cell("< 0.001" if claim["p"] < 0.001 else f"{claim['p']:.3f}", {"": claim["p"]})
    return cells


def _make_claim_estimate_cell(claim: Row) -> Cell:
    """Return the cell with the difference and interval of `claim`, marked with its verdict."""
    is_percentage = CLAIMS[claim["claim"]].is_percentage
    format_number = format_points if is_percentage else partial(format_score, signed=True)
    return replace(
        make_difference_cell(claim["difference"], claim, format_number),
        is_significant=claim["verdict"] in ("higher", "lower"),
        is_within_noise=claim["verdict"] == "within_noise",
    )


def build_averages_table(results: Results, paper: PaperValues) -> Table:
    """Return the means that the paper's abstract reports, where they cover more than one experiment."""
    rows: list[Cells] = []
    row_keys = []
    for name, title in _AVERAGE_TITLES.items():
        for row in results.get_rows("averages", average=name):
            if row["experiments"] <= 1:
                continue
            # An average that is named after a metric is a share. The others are differences.
            mean = make_estimate_cell(row) if name in METRICS else make_difference_cell(row["value"], row)
            rows.append(
                {
                    "average": Cell(title, {"": name}, is_name=True),
                    "mean": add_paper_value(mean, paper.find_average(row)),
                    "experiments": make_count_cell(row["experiments"]),
                }
            )
            row_keys.append((name,))
    caption = (
        "Means with 95% intervals. Each sequential experiment has equal weight, as in the paper's abstract "
        "and Finding 2, whereas the claims give each problem equal weight."
    )
    titles = {"average": "Quantity", "mean": "Mean", "experiments": "Experiments"}
    notes = [describe_completeness(results.sequential_experiments)]
    return Table("Means over experiments", caption, titles, rows, notes, row_keys)


def build_mix_attractors_table(results: Results, paper: PaperValues) -> Table:
    title = "Effect of mixing on getting stuck"
    caption = (
        f"Each mix minus its primary model with the same method, {_PAIRED_CAPTION} The hit rate due to "
        "chance differs between model settings, so compare their excess over independent samples. Even a "
        "mix of identical models can lower the primary model's memory, and random answers lower memory and "
        "repeat, so only a fall in both kinds of memory shows an effect."
    )
    comparisons = _select_comparisons(results, "mix_vs_primary")
    return _build_pairs_table(results, comparisons, _STUCK_COLUMNS, title=title, caption=caption, paper=paper)


def build_mix_outcomes_table(results: Results, paper: PaperValues) -> Table:
    title = "Effect of mixing on coverage and accuracy"
    caption = f"Each mix minus its primary model with the same method, {_PAIRED_CAPTION}"
    comparisons = _select_comparisons(results, "mix_vs_primary")
    return _build_pairs_table(
        results, comparisons, _OUTCOME_COLUMNS, title=title, caption=caption, paper=paper
    )


def build_sequential_vs_parallel_table(results: Results, paper: PaperValues) -> Table:
    title = "Sequential methods versus parallel sampling"
    caption = f"Each sequential experiment minus parallel sampling, {_PAIRED_CAPTION}"
    comparisons = _select_comparisons(results, "sequential_vs_parallel")
    return _build_pairs_table(
        results, comparisons, _OUTCOME_COLUMNS, title=title, caption=caption, paper=paper
    )


def build_score_comparisons_table(results: Results, _paper: PaperValues) -> Table:
    caption = (
        "Each experiment minus the one that it is compared with, paired by problem. The net win rate is the "
        "percentage of pairings of their trajectories in which it has the higher best score, minus that in "
        "which it has the lower. The 95% intervals are not corrected for multiple comparisons, and those of "
        "mean scores can be too narrow if the scores have heavy tails."
    )
    kinds = ("mix_vs_primary", "sequential_vs_parallel")
    comparisons = [row for kind in kinds for row in _select_comparisons(results, kind)]
    return _build_pairs_table(
        results, comparisons, _SCORE_COLUMNS, title="Comparisons of scores", caption=caption
    )


def build_comparison_breakdown_table(results: Results, _paper: PaperValues) -> Table:
    title = "Comparisons by kind of problem"
    caption = (
        "For the problems with each value of a column: each experiment minus the one that it is compared "
        f"with, {_PAIRED_CAPTION}"
    )
    comparisons = results.get_rows("comparisons_by")
    return _build_pairs_table(results, comparisons, _BREAKDOWN_COLUMNS, title=title, caption=caption)


def _select_comparisons(results: Results, kind: str) -> list[Row]:
    """Return the comparisons of `kind`. Those at equal tokens are omitted if any are at equal cost."""
    rows = results.get_rows("comparisons", kind=kind)
    if any(row["matched"] == "usd" for row in rows):
        return [row for row in rows if row["matched"] != "tokens"]
    return rows


def _build_pairs_table(
    results: Results,
    comparisons: list[Row],
    columns: ComparisonColumns,
    *,
    title: str,
    caption: str,
    paper: PaperValues | None = None,
) -> Table:
    """Pivot `comparisons` into a table with a row per pair of experiments (and per level of a breakdown).

    Comparisons that are not in `columns` are omitted. With `paper`, cells also show the paper's values.
    """
    column_names = {
        (metric, unit): metric if unit == "attempts" else f"{metric}_by_{unit}" for metric, unit in columns
    }
    rows: dict[tuple[object, ...], tuple[Row, Cells]] = {}
    for comparison in comparisons:
        if not (column := column_names.get((comparison["metric"], comparison["matched"]))):
            continue
        breakdown = {name: comparison[name] for name in ("by", "level") if name in comparison}
        key = (get_label(comparison), get_label(get_other_side(comparison)), *breakdown.values())
        if key not in rows:
            name_cells: Cells = {name: make_name_cell(text) for name, text in breakdown.items()}
            rows[key] = (comparison, name_cells | {"against": _make_baseline_cell(comparison)})
        _, cells = rows[key]
        paper_value = paper.find_comparison(comparison) if paper else None
        cells[column] = add_paper_value(make_comparison_cell(comparison), paper_value)
    titles = _BASELINE_TITLE | {"by": "Column", "level": "Value"}
    titles |= {column_names[key]: column_title for key, column_title in columns.items()}
    return build_experiment_table(results, title, caption, titles, rows.values())


def _make_baseline_cell(comparison: Row) -> Cell:
    """Return a cell that names the other side of `comparison`, with its method only if that differs."""
    baseline = get_other_side(comparison)
    if format_method(baseline) == format_method(comparison):
        return make_name_cell(baseline["model"])
    return make_name_cell(f"{format_method(baseline)}, {baseline['model']}")


def build_solved_table(results: Results, _paper: PaperValues) -> Table:
    """Return, for each compared pair of experiments, how many problems both, one or neither solved."""
    count_titles = {
        "both": "Both",
        "only_this": "Only this",
        "only_other": "Only the other",
        "neither": "Neither",
        "attempts": "Attempts",
    }
    rows = []
    for row in results.get_rows("solved"):
        cells = {
            column: make_count_cell(row[column], build_solved_problems_url(row, column))
            for column in count_titles
        }
        rows.append((row, cells | {"against": _make_baseline_cell(row)}))
    title = "Problems solved by each side of a pair"
    caption = (
        "The number of problems that at least one seed solved, with equal seeds and attempts on both sides."
    )
    return build_experiment_table(results, title, caption, _BASELINE_TITLE | count_titles, rows)


def build_only_mix_table(results: Results, _paper: PaperValues) -> Table:
    """Return the problems that a mix solved with a sequential method, and that no single model solved."""
    problems = _list_solvers(results)
    rows: list[Cells] = []
    only_mix = problems.filter(~pl.col("solved_by_single_model"), pl.col("solvers").list.len() > 0)
    for row in only_mix.to_dicts():
        url = build_screen_url("problem", benchmark=row["benchmark"], problem=row["problem"])
        solver_names = {f"{format_method(solver)} with {solver['model']}" for solver in row["solvers"]}
        rows.append(
            {
                "benchmark": make_name_cell(row["benchmark"]),
                "problem": make_name_cell(row["problem"], url),
                "solvers": make_name_cell(join_names(sorted(solver_names))),
                "trajectories": make_count_cell(len(row["solvers"])),
                "samples": make_name_cell("yes" if row["solved_by_mix_samples"] else "no"),
            }
        )
    only_single_count = problems.filter("solved_by_single_model", ~pl.col("solved_by_mix")).height
    caption = (
        "A sequential mix solved these problems, and no single model solved them with any method (the "
        "paper's Appendix D). Some problems appear here by chance: for comparison, only single models solved "
        f"{only_single_count:,} of {format_count(problems.height, 'problem')}."
    )
    titles = {
        "benchmark": "Benchmark",
        "problem": "Problem",
        "solvers": "Solved by",
        "trajectories": "Trajectories",
        "samples": "Also by a mix's samples",
    }
    return Table("Problems that only a mix solved", caption, titles, rows)


def _list_solvers(results: Results) -> pl.DataFrame:
    """Return one row per problem, with the kinds of experiment that solved it.

    `solvers` has an entry for each trajectory of a sequential mix that did. A problem is included only if
    both a mix and a single model ran on it, and every result is known.
    """
    is_mix, solved = pl.col("model").is_in(list(results.job.mixes)), pl.col("solved")
    is_sequential = pl.col("method").is_in([row["method"] for row in results.sequential_experiments])
    with results.scan_table("trajectories") as trajectories:
        return (
            trajectories.group_by("benchmark", "problem")
            .agg(
                is_comparable=is_mix.any() & (~is_mix).any() & ~solved.has_nulls(),
                solved_by_single_model=(solved & ~is_mix).any(),
                solved_by_mix=(solved & is_mix).any(),
                solved_by_mix_samples=(solved & is_mix & ~is_sequential).any(),
                solvers=pl.struct("method", "variant", "model").filter(solved & is_mix & is_sequential),
            )
            .filter("is_comparable")
            .sort("benchmark", "problem")
            .collect()
        )
