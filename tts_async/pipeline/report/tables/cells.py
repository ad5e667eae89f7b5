"""The structure of a result table, independent of its format (HTML, CSV or LaTeX), and its cell factories."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.report.caveats import describe_completeness
from tts_async.pipeline.report.formatting import (
    format_amount,
    format_method,
    format_percent,
    format_points,
    format_score,
)
from tts_async.pipeline.report.links import build_row_id
from tts_async.pipeline.report.paper import PaperValue, PaperValues
from tts_async.pipeline.report.results import Results, Row, get_label, get_other_side
from tts_async.utils.text import format_count, format_usd

_PAPER_FOOTNOTE = (
    "“Paper” is the value from Rance et al. for the same benchmark, method, sizes and models. The prompts "
    "and token limits are those of this run, and so is the judge. Attractor metrics also use the same "
    "summariser and embedder as Rance et al."
)
_SUBSET_FOOTNOTE = "An asterisk means that this run covers only a subset of the paper's problems."


@dataclass(frozen=True)
class Cell:
    text: str
    # Unrounded values for the CSV export, by the suffix that each adds to the column's name. The main
    # value has the key "".
    csv_values: Mapping[str, object]
    is_name: bool = False
    interval: str = ""
    sample_size: str = ""
    interval_bar: tuple[float, float, float] | None = None  # Lower bound, value and upper bound, in percent.
    missing_data_range: str = ""  # The range of values that missing data could produce.
    is_significant: bool = False  # Set only for a claim, like `is_within_noise`.
    is_within_noise: bool = False
    paper_text: str = ""
    url: str | None = None  # Within the page.


type Cells = dict[str, Cell | None]  # One table row, by column name.


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    column_titles: Mapping[str, str]  # By column name.
    rows: list[Cells]
    # Notes on the state of this run. The LaTeX export writes them as comments, not in the caption.
    notes: list[str] = field(default_factory=list)
    row_keys: Sequence[tuple[str, ...]] = ()  # The key of each row for `link_to_row`, if rows can be linked.

    def build_row_ids(self, table_name: str) -> list[str | None]:
        """Return the HTML id of each row. Of several rows with the same key, only the first has an id."""
        row_ids: list[str | None] = [None] * len(self.rows)
        seen_keys = set()
        for index, key in enumerate(self.row_keys):
            if key not in seen_keys:
                seen_keys.add(key)
                row_ids[index] = build_row_id(table_name, key)
        return row_ids

    @property
    def columns(self) -> dict[str, str]:
        """The titles of the columns that have at least one cell, by name."""
        return {
            name: title
            for name, title in self.column_titles.items()
            if any(row.get(name) for row in self.rows)
        }

    @property
    def column_kinds(self) -> dict[str, str]:
        """The kind of each column, which determines its alignment: "name", "estimate" or "number"."""
        kinds = {}
        for name in self.columns:
            cells = [cell for row in self.rows if (cell := row.get(name))]
            if cells[0].is_name:
                kinds[name] = "name"
            else:
                kinds[name] = "estimate" if any(cell.interval for cell in cells) else "number"
        return kinds

    @property
    def footnotes(self) -> list[str]:
        """The notes that explain the paper's values, if any cell has one."""
        paper_texts = [
            cell.paper_text for row in self.rows for cell in row.values() if cell and cell.paper_text
        ]
        footnotes = [_PAPER_FOOTNOTE] if paper_texts else []
        if any(text.endswith("*") for text in paper_texts):
            footnotes.append(_SUBSET_FOOTNOTE)
        return footnotes


def build_experiment_table(
    results: Results,
    title: str,
    caption: str,
    column_titles: Mapping[str, str],
    rows: Collection[tuple[Row, Mapping[str, Cell | None]]],
) -> Table:
    """Return a table whose first columns name an experiment, with a note on those experiments' completeness.

    Each of `rows` pairs a result row, which identifies an experiment or a comparison, with its other cells.
    Rows with no cells are omitted.
    """
    rows = [(row, cells) for row, cells in rows if any(cells.values())]
    row_labels = [get_label(row) for row, _ in rows]
    compared_labels = [get_label(get_other_side(row)) for row, _ in rows if "kind" in row]
    # A fork's arm has calls, but no row of `experiments`.
    labels = [label for label in dict.fromkeys(row_labels + compared_labels) if label in results.experiments]
    experiments = [results.experiments[label] for label in labels]
    return Table(
        title,
        caption,
        {"benchmark": "Benchmark", "method": "Method", "model": "Model", **column_titles},
        [{**_make_label_cells(row), **cells} for row, cells in rows],
        notes=[describe_completeness(experiments)],
        row_keys=row_labels,
    )


def get_metric_titles(table_name: str) -> dict[str, str]:
    """Return the titles of the metrics that are registered for the table `table_name`, by metric name."""
    return {name: metric.title for name, metric in METRICS.items() if metric.table == table_name}


def _make_label_cells(row: Row) -> dict[str, Cell]:
    return {
        "benchmark": make_name_cell(row["benchmark"]),
        "method": Cell(format_method(row), {"": row["method"], "variant": row["variant"]}, is_name=True),
        "model": make_name_cell(row["model"]),
    }


def make_name_cell(text: str, url: str | None = None) -> Cell:
    return Cell(text, {"": text}, is_name=True, url=url)


def make_count_cell(count: int | None, url: str | None = None) -> Cell | None:
    return None if count is None else Cell(f"{count:,}", {"": count}, url=url)


def make_fraction_cell(count: int, total: int) -> Cell:
    return Cell(f"{count:,} of {total:,}", {"": count, "of": total})


def make_usd_cell(usd: float | None) -> Cell | None:
    return None if usd is None else Cell(format_usd(usd), {"": usd})


def make_percent_cell(share: float) -> Cell:
    return Cell(format_percent(share), {"": share})


def make_estimate_cell(estimate: Row | None) -> Cell | None:
    """Return a cell for the share in `estimate`, with its interval and sample size."""
    if estimate is None:
        return None
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    counts = {key: estimate[key] for key in ("n", "problems") if key in estimate}
    cell = Cell(
        format_percent(value),
        {"": value, "low": low, "high": high} | counts,
        interval=f"{format_percent(low)}–{format_percent(high)}",
        sample_size=f"n = {counts['n']:,}" if counts else "",
        interval_bar=(100 * low, 100 * value, 100 * high),
    )
    return _add_missing_data_range(cell, estimate, format_percent)


def make_difference_cell(
    value: float, row: Row, format_value: Callable[[float], str] = format_points
) -> Cell:
    """Return a cell for `value`, a difference or an excess over chance, with the interval in `row`."""
    problem_count = row.get("problems")
    if problem_count is not None and problem_count < MIN_PROBLEMS:
        interval = "too few problems"
    else:
        interval = f"{format_value(row['low'])} to {format_value(row['high'])}"
    cell = Cell(
        format_value(value),
        {"": value} | {key: row[key] for key in ("low", "high", "problems") if key in row},
        interval=interval,
        sample_size=format_count(problem_count, "problem") if problem_count else "",
    )
    return _add_missing_data_range(cell, row, format_value)


def make_comparison_cell(comparison: Row) -> Cell:
    """Return a cell for the difference in `comparison`, with the cost at which both sides were measured."""
    is_mean = (metric := METRICS.get(comparison["metric"])) and metric.kind == "mean"
    format_value = partial(format_score, signed=True) if is_mean else format_points
    cell = make_difference_cell(comparison["difference"], comparison, format_value)
    extra_values = {key: comparison[key] for key in ("value", "other_value", "at", "verdict")}
    unit, amount = comparison["matched"], comparison["at"]
    suffix = f" at {format_amount(amount, unit)}" if unit != "attempts" and amount else ""
    return replace(
        cell, csv_values={**cell.csv_values, **extra_values}, sample_size=cell.sample_size + suffix
    )


def make_metric_cell(row: Row) -> Cell | None:
    """Return a cell for a row of `metrics`, which is a share, an excess over chance or a mean."""
    if (kind := METRICS[row["metric"]].kind) in ("excess", "mean"):
        return make_difference_cell(row["value"], row, format_score if kind == "mean" else format_percent)
    return make_estimate_cell(row)


def make_metric_cells(results: Results, paper: PaperValues, experiment: Row, metrics: Iterable[str]) -> Cells:
    """Return a cell for each of `metrics` in `experiment`, with the paper's value where one applies."""
    cells: Cells = {}
    for metric in metrics:
        row = results.get_metric(experiment, metric)
        cells[metric] = add_paper_value(make_metric_cell(row), paper.find_metric(row)) if row else None
    return cells


def _add_missing_data_range(cell: Cell, row: Row, format_value: Callable[[float], str]) -> Cell:
    """Return `cell` with the range of values that missing data could produce, if it adds information."""
    minimum, maximum = row.get("least"), row.get("most")
    if minimum is None or maximum is None or format_value(minimum) == format_value(maximum) == cell.text:
        return cell
    bounds = dict.fromkeys([format_value(minimum), format_value(maximum)])
    return replace(
        cell,
        missing_data_range=f"{' to '.join(bounds)} with missing data",
        csv_values={**cell.csv_values, "least": minimum, "most": maximum},
    )


def add_paper_value(cell: Cell | None, paper_value: PaperValue | None) -> Cell | None:
    if cell is None or paper_value is None:
        return cell
    spread = "" if paper_value.spread is None else f" ± {paper_value.spread}"
    asterisk = "*" if paper_value.is_subset else ""
    extra_values = {"paper": round(paper_value.percent / 100, 6), "is_subset_of_paper": paper_value.is_subset}
    return replace(
        cell,
        paper_text=f"{paper_value.percent}{spread}{asterisk}".replace("-", "−"),
        csv_values={**cell.csv_values, **extra_values},
    )
