"""Tables that account for a run's calls: tokens and cost, hosts, failures and completeness."""

import re
from collections.abc import Collection
from itertools import chain

import polars as pl

from tts_async.pipeline.analysis import accounting
from tts_async.pipeline.report.caveats import describe_host_imbalance, describe_partial_run, sum_column
from tts_async.pipeline.report.formatting import truncate_middle
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.paths import create_path_shortener
from tts_async.pipeline.report.results import Results, Row
from tts_async.pipeline.report.tables.cells import (
    Cells,
    Table,
    build_experiment_table,
    make_count_cell,
    make_fraction_cell,
    make_name_cell,
    make_percent_cell,
    make_usd_cell,
)
from tts_async.store.schemas import EXPERIMENT_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.utils.text import format_count

_MAX_MESSAGE_LENGTH = 200


def build_usage_table(results: Results, _paper: PaperValues) -> Table:
    """Return the calls, tokens and cost by model and stage, and any spend that belongs to no stored call."""
    usage_rows = _read_usage(results)
    count_titles = {
        "calls": "Calls",
        "input_tokens": "Input tokens",
        "output_tokens": "Output tokens",
        "truncated": "Truncated",
        "failures": "Failed",
    }
    count_titles |= _select_nonzero_columns(
        usage_rows,
        reasoning_tokens="Reasoning tokens",
        cached_tokens="Cached tokens",
        resampled="Resampled",
        unpriced="Calls with no price",
    )
    rows: list[Cells] = [
        {
            "model": make_name_cell(row["drawn"] or "unknown"),
            "stage": make_name_cell(row["stage"]),
            "usd": make_usd_cell(row["cost"]),
            **{column: make_count_cell(row[column]) for column in count_titles},
        }
        for row in usage_rows
    ]
    notes = []
    if unanswered_usd := results.run.read_open_reservations().filter("confirmed")["usd"].sum():
        rows.append({"model": make_name_cell("unanswered"), "usd": make_usd_cell(float(unanswered_usd))})
        notes.append("“Unanswered” is the amount billed for requests that returned no usable reply.")
    # Reservations and their releases cancel out only up to floating-point error.
    if (unconfirmed_usd := round(results.run.compute_unconfirmed_usd(), 9)) > 0:
        rows.append({"model": make_name_cell("unconfirmed"), "usd": make_usd_cell(unconfirmed_usd)})
        notes.append(
            "“Unconfirmed” is the amount reserved for calls that are in flight or whose cost never became "
            "known. It is the maximum that they can cost, and it counts against the budget."
        )
    caption = "All stored calls, with their billed cost where it is known and their list price otherwise."
    titles = {"model": "Model", "stage": "Stage"} | count_titles | {"usd": "Cost"}
    return Table("Tokens and cost by model", caption, titles, rows, notes)


def _read_usage(results: Results) -> list[Row]:
    """Return the rows of `usage`, from the stored calls unless the analysis covers the complete run."""
    # Count the answers again, because a viewer keeps `results` while the run grows.
    answer_count = results.run.open_table("answers").count_rows()
    if not describe_partial_run(results) and answer_count == results.stored_answer_count:
        return results.get_rows("usage")
    run, columns = results.run, [*EXPERIMENT_COLUMNS, *accounting.CALL_COLUMNS]
    batches = chain([run.read_retired_calls(columns)], run.open_table("calls").iter_batches(columns))
    return accounting.build_usage_table(list(map(accounting.count_usage, batches)), run.failures()).to_dicts()


def build_hosts_table(results: Results, _paper: PaperValues) -> Table:
    """Return each host's share of the calls. The table is empty if each model had a single private server."""
    host_rows = results.get_rows("hosts")
    hosts = {row["host"] for row in host_rows}
    # Reports get shared, so server addresses are replaced with numbers. Provider names contain capitals.
    addresses = sorted(host for host in hosts if not re.search("[A-Z]", host))
    aliases = {address: f"server {number}" for number, address in enumerate(addresses, 1)}
    is_informative = (
        len(addresses) < len(hosts)
        or any(row["share"] < 1 for row in host_rows)
        or describe_host_imbalance(results)
    )
    rows = []
    for row in host_rows if is_informative else ():
        cells = {
            "drawn": make_name_cell(row["drawn"]),
            "host": make_name_cell(aliases.get(row["host"]) or row["host"]),
            "calls": make_count_cell(row["calls"]),
            "share": make_percent_cell(row["share"]),
        }
        rows.append((row, cells))
    caption = (
        "The percentage of each model's generation calls that each host served. Hosts of the same model can "
        "differ in quality."
    )
    titles = {"drawn": "Calls to", "host": "Host", "calls": "Calls", "share": "Share"}
    return build_experiment_table(results, "Hosts", caption, titles, rows)


def build_failures_table(results: Results, _paper: PaperValues) -> Table:
    """Return the number of failed calls by model, stage and cause, with the latest message of each."""
    causes = (
        results.run.failures()
        .group_by("stage", "cause", model="drawn")
        .agg(
            calls=pl.len(),
            message=pl.col("message").last(),
            position=pl.struct(*TRAJECTORY_COLUMNS, "step", "slot").last(),
        )
        .sort("model", "stage", "cause")
    )
    shorten_paths = create_path_shortener(results.run.manifest)
    rows: list[Cells] = [
        {
            **{column: make_name_cell(row[column] or "unknown") for column in ("model", "stage", "cause")},
            "calls": make_count_cell(row["calls"]),
            "message": make_name_cell(
                truncate_middle(shorten_paths(row["message"] or ""), _MAX_MESSAGE_LENGTH),
                build_screen_url("problem", **row["position"]) if row["stage"] == "generate" else None,
            ),
        }
        for row in causes.to_dicts()
    ]
    titles = {
        "model": "Model",
        "stage": "Stage",
        "cause": "Cause",
        "calls": "Calls",
        "message": "Latest message",
    }
    call_count = int(causes["calls"].sum())
    caption = f"{format_count(call_count, 'call')} returned no reply. Run the job again to retry them."
    return Table("Failed calls", caption, titles, rows)


def build_completeness_table(results: Results, _paper: PaperValues) -> Table:
    """Return each experiment's finished groups, and its counts of each kind of missing data that occurs."""
    experiments = results.experiments.values()
    count_titles = {"answers": "Answers", "truncated": "Truncated", "failed_calls": "Failed calls"}
    count_titles |= _select_nonzero_columns(
        experiments,
        not_embedded="Groups not embedded",
        not_searched="Groups over the search limit",
        cut_to_five="Groups searched in five states only",
        empty="Empty answers",
        no_final="No final answer",
        ended="Trajectories ended early",
        no_gold="No gold answer",
        grader_errors="Grader errors",
        pending="Not graded yet",
    )
    rows = []
    for experiment in experiments:
        cells = {column: make_count_cell(experiment[column]) for column in count_titles}
        cells["finished"] = make_fraction_cell(experiment["finished"], experiment["groups"])
        rows.append((experiment, cells))
    caption = (
        "A group is all the trajectories of one experiment on one problem. A truncated reply counts as an "
        "attempt. A failed call or a grader error is never counted as incorrect."
    )
    titles = {"finished": "Groups finished"} | count_titles
    return build_experiment_table(results, "Finished groups and missing answers", caption, titles, rows)


def _select_nonzero_columns(rows: Collection[Row], **titles: str) -> dict[str, str]:
    """Return the `titles`, by column name, of the columns whose sum over `rows` is not zero."""
    return {column: title for column, title in titles.items() if sum_column(rows, column)}
