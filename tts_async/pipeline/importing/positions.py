"""Checking that imported rows form trajectories, and renumbering them: steps from 1 and slots from 0."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from tts_async.errors import InputError

_STATE_COLUMNS = ["trajectory", "step"]


class TrajectoryId(NamedTuple):
    benchmark: str
    method: str
    model: str
    problem: str
    seed: int


def check_problem_spellings(rows: pl.DataFrame, trajectories: Sequence[TrajectoryId]) -> None:
    """Raise InputError if one problem's `rows` are split between two spellings of its ID.

    IDs that differ only in case, whitespace or Unicode normalisation are assumed to be one problem, unless
    they both have an answer for the same method, model, seed, step and slot. `rows["trajectory"]` is an index
    into `trajectories`.
    """
    spellings: dict[tuple[str, str], list[str]] = {}
    for benchmark, problem in dict.fromkeys((item.benchmark, item.problem) for item in trajectories):
        normalized = " ".join(unicodedata.normalize("NFKC", problem).casefold().split())
        spellings.setdefault((benchmark, normalized), []).append(problem)
    group_indices = {
        (benchmark, problem): index
        for index, ((benchmark, _), problems) in enumerate(spellings.items())
        if len(problems) > 1
        for problem in problems
    }
    if not group_indices:
        return
    labels = pl.DataFrame(
        [
            (index, group_indices[benchmark, problem], problem, f"{method} {model} {seed}")
            for index, (benchmark, method, model, problem, seed) in enumerate(trajectories)
            if (benchmark, problem) in group_indices
        ],
        {"trajectory": pl.Int32, "group": pl.Int64, "problem": pl.String, "run": pl.String},
        orient="row",
    )
    shares_position = pl.col("problem").n_unique().over("group", "run", "step", "slot") > 1
    rows = rows.join(labels, on="trajectory", maintain_order="left").with_columns(
        shares_position=shares_position
    )
    conflicts = rows.filter(~pl.col("shares_position").any().over("group")).unique(
        ["group", "problem"], keep="first", maintain_order=True
    )
    if conflicts.height:
        first, second = conflicts.filter(group=conflicts["group"][0]).head(2).iter_rows(named=True)
        # Show 60 characters around the first difference.
        character_pairs = enumerate(zip(first["problem"], second["problem"], strict=False))
        start = max(0, next((index for index, (left, right) in character_pairs if left != right), 0) - 30)
        excerpt = slice(start, start + 60)
        raise InputError(
            f"{second['location']}: the problem is spelt {second['problem'][excerpt]!a}, but "
            f"{first['problem'][excerpt]!a} in {_shorten_location(first['location'], second['location'])}. "
            "Use one spelling, or give each an ID."
        )


def renumber_positions(rows: pl.DataFrame) -> pl.DataFrame:
    """Validate the positions of `rows`, and return them renumbered, in the same order.

    `rows` has the columns `row`, `location`, `experiment`, `trajectory`, `step`, `slot` and `parents`.
    """
    position = [*_STATE_COLUMNS, "slot"]
    reject_rows(
        rows.with_columns(earlier=pl.col("location").first().over(position)).filter(
            pl.int_range(pl.len()).over(position) > 0
        ),
        "this problem, seed and step already have an answer, in {earlier}. Remove the duplicate. If they are "
        "different answers, distinguish them with a slot, method, model or benchmark column.",
    )
    # An experiment's steps start at 0 if any of its rows has step 0, and otherwise at 1.
    first_step = pl.col("step").min().over("experiment").clip(upper_bound=1)
    rows = rows.with_columns(
        new_step=pl.col("step").rank("dense").over("trajectory").cast(pl.Int32),
        new_slot=pl.col("slot").rank("dense").over(_STATE_COLUMNS).cast(pl.Int32) - 1,
    ).with_columns(expected_step=pl.col("new_step") - 1 + first_step)
    reject_rows(
        rows.filter(pl.col("step") != pl.col("expected_step")).sort("step", maintain_order=True),
        "this is step {step}, but its trajectory has no step {expected_step}. "
        "Number each trajectory's steps without gaps, all from 0 or all from 1. "
        "If the model changes along a trajectory, add --column drawn=model.",
    )

    previous_sizes = (
        rows.group_by(_STATE_COLUMNS).agg(previous_size=pl.len()).with_columns(pl.col("step") + 1)
    )
    rows = rows.join(previous_sizes, on=_STATE_COLUMNS, how="left", maintain_order="left").with_row_index()
    reject_rows(
        rows.filter(pl.col("parents").is_null(), pl.col("previous_size") > 1),
        "the previous step has {previous_size} answers, and this row has no parents. "
        "List the slots that this answer was shown under parents, or write [] for none.",
    )
    parent_slots = rows.select("trajectory", step=pl.col("step") + 1, parents="slot", new_parent="new_slot")
    edges = (
        rows.filter(pl.col("parents").list.len() > 0)
        .select("index", "location", *_STATE_COLUMNS, "parents")
        .explode("parents")
        .join(parent_slots, on=[*_STATE_COLUMNS, "parents"], how="left", maintain_order="left")
    )
    reject_rows(
        edges.filter(pl.col("new_parent").is_null()),
        "the previous step has no slot {parents}. Under parents, list only slots of the previous step.",
    )
    # The parent of a row without `parents` is the only answer of the previous step.
    has_implicit_parent = pl.col("parents").is_null() & pl.col("previous_size").is_not_null()
    slot_list = pl.List(pl.Int32)
    default_parents = (
        pl.when(has_implicit_parent).then(pl.lit([0], slot_list)).otherwise(pl.lit([], slot_list))
    )
    rows = rows.join(edges.group_by("index").agg("new_parent"), on="index", how="left", maintain_order="left")
    return rows.select(
        "row",
        "experiment",
        "trajectory",
        step="new_step",
        slot="new_slot",
        parents=pl.coalesce("new_parent", default_parents),
    )


def reject_rows(invalid_rows: pl.DataFrame, template: str) -> None:
    """Raise InputError for the first of `invalid_rows`, if any, filling `template` with its columns."""
    if invalid_rows.height:
        row = invalid_rows.row(0, named=True)
        if "earlier" in row:
            row["earlier"] = _shorten_location(row["earlier"], row["location"])
        raise InputError(f"{row['location']}: {template.format(**row)}")


def _shorten_location(location: str, other_location: str) -> str:
    """Return `location` without its file if `other_location` is in the same file."""
    return location.removeprefix(f"{other_location.rpartition(', ')[0]}, ")
