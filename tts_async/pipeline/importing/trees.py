"""Converting rows with `id` and `parent_id` to steps and slots. An answer's step is its depth in the tree."""

import polars as pl

from tts_async.pipeline.importing.positions import reject_rows

_STATE_COLUMNS = ("trajectory", "step")


def compute_tree_positions(rows: pl.DataFrame) -> pl.DataFrame:
    """Validate the parent links of `rows`, and return their positions, in the same order.

    `rows` has the columns `row`, `location`, `experiment`, `trajectory`, `given_id`, `given_parent_id`
    and `step`, which only orders them. An answer whose parent is not in its trajectory becomes a root, with
    `has_missing_parent` set. The column `search` is equal for trajectories that differ only in their model.
    """
    rows = _normalize_integer_ids(rows)
    node = ("trajectory", "given_id")
    reject_rows(rows.filter(pl.col("given_id").is_null()), "the id is empty. Give every row an id.")
    reject_rows(
        rows.with_columns(earlier=pl.col("location").first().over(node)).filter(
            ~pl.struct(node).is_first_distinct()
        ),
        "this problem and seed already have the id {given_id!r}, in {earlier}. Make the ids unique.",
    )
    order = pl.struct(pl.col("step").fill_null(-1), "index").rank("ordinal").over("trajectory") - 1
    rows = rows.with_row_index().with_columns(order=order.cast(pl.Int32))
    parents = rows.select("trajectory", given_parent_id="given_id", parent_index="index")
    rows = rows.join(parents, on=["trajectory", "given_parent_id"], how="left", maintain_order="left")
    # If the models share IDs, as row numbers would, a match in another model means nothing.
    has_unique_ids = (pl.col("given_id").n_unique() == pl.len()).over("search")
    is_orphan = pl.col("parent_index").is_null() & pl.col("given_parent_id").is_not_null()
    all_parents = rows.select("search", given_parent_id="given_id")
    reject_rows(
        rows.filter(has_unique_ids & is_orphan).join(
            all_parents, on=all_parents.columns, how="semi", maintain_order="left"
        ),
        "the parent {given_parent_id!r} has another model. If the model column names the model that wrote "
        "each answer, add --column drawn=model.",
    )

    rows = rows.with_columns(step=pl.Series(_compute_depths(rows["parent_index"].to_list()), dtype=pl.Int32))
    reject_rows(
        rows.filter(pl.col("step").is_null()),
        "the ancestors of {given_id!r} form a cycle. Correct parent_id: a first answer has none.",
    )
    rows = rows.with_columns(slot=pl.col("order").rank("ordinal").over(_STATE_COLUMNS).cast(pl.Int32) - 1)
    rows = rows.with_columns(
        parent_slot=pl.col("slot").gather("parent_index"), parent_order=pl.col("order").gather("parent_index")
    )
    # If a child precedes its parent, the rows are not in order of generation, so that order is unknown.
    is_ordered = (pl.col("parent_order") < pl.col("order")).all().over("trajectory")
    return rows.select(
        "row",
        "experiment",
        "trajectory",
        "step",
        "slot",
        "given_id",
        "given_parent_id",
        parents=pl.concat_list("parent_slot").list.drop_nulls(),
        generation_index=pl.when(is_ordered).then("order"),
        has_missing_parent=is_orphan,
    )


def _normalize_integer_ids(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with IDs such as "3.0" changed to "3", if all IDs are integers.

    pandas writes an integer column with missing values as floats. Among other IDs, such as the paths "0",
    "0.0" and "0.1", the suffix is significant.
    """
    ids = pl.col("given_id", "given_parent_id")
    are_integers = all(rows.select(ids.str.contains(r"^-?\d+(\.0)?$").all()).row(0))
    return rows.with_columns(ids.str.strip_suffix(".0")) if are_integers else rows


def _compute_depths(parent_indices: list[int | None]) -> list[int | None]:
    """Return each node's depth, from 1 for a root, or None if its ancestors form a cycle."""
    children: dict[int | None, list[int]] = {}
    for index, parent_index in enumerate(parent_indices):
        children.setdefault(parent_index, []).append(index)
    depths: list[int | None] = [None] * len(parent_indices)
    level, depth = children.get(None, []), 1
    while level:
        for index in level:
            depths[index] = depth
        level, depth = [child for index in level for child in children.get(index, ())], depth + 1
    return depths
