"""The unit of work that is sent to a worker, and its conversion to `Group` objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl

from tts_async.config.analysis import AnalysisSettings
from tts_async.pipeline.analysis.group import (
    NONE,
    PENDING,
    AnswerArrays,
    Group,
    Ints,
    TrajectorySpan,
    Transitions,
    Vectors,
)
from tts_async.score import FAILURE_OUTCOMES
from tts_async.store.schemas import GROUP_COLUMNS


@dataclass(frozen=True)
class ProblemBatch:
    """All rows and vectors of a few problems."""

    # A hash of everything that the batch's results depend on.
    fingerprint: str
    # One row per trajectory, sorted by problem and group.
    plan: pl.DataFrame
    # Sorted by `trajectory` (a row index into `plan`), `position` (see `AnswerArrays.step`) and slot.
    answers: pl.DataFrame
    # The key of each row of `vectors`, in ascending order.
    vector_keys: Ints
    vectors: Vectors
    settings: AnalysisSettings

    def iter_groups(self) -> Iterator[Group]:
        """Yield each group of the batch, with row and state indices relative to the group's first."""
        answers, edges = self._build_answer_arrays(), self._build_transitions()
        starts_state = self.answers.select(
            pl.struct("trajectory", "position").is_first_distinct()
        ).to_series()
        state_starts = np.flatnonzero(starts_state)
        state_offsets = np.append(state_starts, self.answers.height)
        # Each trajectory's first row, state and edge, followed by the totals.
        row_offsets = np.searchsorted(self.answers["trajectory"].to_numpy(), np.arange(self.plan.height + 1))
        first_rows = row_offsets.tolist()
        first_states = np.searchsorted(state_starts, row_offsets).tolist()
        first_edges = np.searchsorted(edges.child, row_offsets).tolist()
        plan_rows = self.plan.with_row_index("index").iter_rows(named=True)
        for name, members in groupby(plan_rows, lambda row: tuple(row[column] for column in GROUP_COLUMNS)):
            trajectories = list(members)
            first_trajectory = trajectories[0]
            start, stop = first_trajectory["index"], trajectories[-1]["index"] + 1
            base_row, base_state = first_rows[start], first_states[start]
            group_edges = slice(first_edges[start], first_edges[stop])
            yield Group(
                name=name,
                sequential=first_trajectory["sequential"],
                independent=first_trajectory["independent"],
                control_name=first_trajectory["control"]
                and (*first_trajectory["control"], first_trajectory["problem"]),
                common_state_count=first_trajectory["common_state_count"],
                stops_on_agreement=first_trajectory["stops"],
                is_scored=first_trajectory["is_scored"],
                is_tree=first_trajectory["is_tree"],
                answers=answers[base_row : first_rows[stop]],
                state_offsets=state_offsets[base_state : first_states[stop] + 1] - base_row,
                transitions=Transitions(
                    edges.parent[group_edges] - base_row, edges.child[group_edges] - base_row
                ),
                trajectories=[
                    TrajectorySpan(
                        rows=slice(first_rows[index] - base_row, first_rows[index + 1] - base_row),
                        states=slice(first_states[index] - base_state, first_states[index + 1] - base_state),
                        finished=first_rows[index + 1] - first_rows[index] >= trajectory["answers"],
                        failed=trajectory["failed_calls"] > 0,
                        max_attempts=trajectory["max_attempts"],
                        usd=trajectory["usd"],
                        tokens=trajectory["tokens"],
                    )
                    for index, trajectory in enumerate(trajectories, start)
                ],
            )

    def _build_answer_arrays(self) -> AnswerArrays:
        def encode_strings(column: str) -> pl.Expr:
            """Map equal strings in `column` to equal positive integers, and null to NONE."""
            return pl.col(column).rank("dense").cast(pl.Int64).fill_null(NONE)

        def find_vector_rows(key_column: str, embedded_column: str) -> pl.Expr:
            """Map each key to its row in `vectors`: NONE for an empty reply, PENDING if not yet stored."""
            keys = pl.col(key_column)
            rows = keys.replace_strict(self.vector_keys, np.arange(len(self.vectors)), default=PENDING)
            return pl.when(pl.col(embedded_column) & keys.is_null()).then(NONE).otherwise(rows)

        # A final answer that the grader has not determined differs from one that does not exist.
        outcome = pl.col("outcome").fill_null("pending")
        has_grader_failed = outcome.is_in(FAILURE_OUTCOMES)
        is_final_unknown = (has_grader_failed | (outcome == "pending")) & pl.col("canonical").is_null()
        verdict = pl.col("correct").cast(pl.Int64).fill_null(NONE)
        members = self.plan.select(drawn="members", member=pl.int_ranges(pl.col("members").list.len()))
        members = members.with_row_index("trajectory").drop_nulls().explode("drawn", "member")
        is_single_model = pl.lit(self.plan["members"].is_null().gather(self.answers["trajectory"]))
        answers = self.answers.join(
            members.unique(["trajectory", "drawn"], keep="first"),
            on=["trajectory", "drawn"],
            how="left",
            maintain_order="left",
        )
        columns = answers.select(
            pl.col("member").fill_null(NONE),
            "randomized",
            step="position",
            depth="step",
            score=pl.col("grade_score").fill_null(np.nan),
            is_score_unknown=has_grader_failed & pl.col("grade_score").is_null(),
            is_output="output",
            final=pl.when(is_final_unknown).then(PENDING).otherwise(encode_strings("canonical")),
            verdict=pl.when("pending").then(PENDING).otherwise(verdict),
            drawn=encode_strings("drawn"),
            is_primary=(pl.col("member") == 0).fill_null(is_single_model),
            given_cluster=encode_strings("given_cluster"),
            vector=find_vector_rows("vector_key", "embedded"),
            reseeded_vector=find_vector_rows("reseeded_vector_key", "reseeded_embedded"),
            usd=pl.col("usd").fill_null(0),
            tokens=pl.col("tokens").fill_null(0).cast(pl.Float64),
        )
        return AnswerArrays(**{column.name: column.to_numpy() for column in columns})

    def _build_transitions(self) -> Transitions:
        """Return the parent-to-child edges, omitting parents that an imported run does not have."""
        rows = self.answers.select("trajectory", "step", "slot", "parents").with_row_index("row")
        parents = rows.select("trajectory", pl.col("step") - 1, slot="parents", child="row").explode("slot")
        edges = parents.join(rows, on=["trajectory", "step", "slot"]).select("row", "child").unique()
        return Transitions(*edges.sort("child", "row").cast(pl.Int64).to_numpy().T)
