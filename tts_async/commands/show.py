"""The `show` command: read one trajectory, with the exact messages of its calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from tts_async.config.validation import suggest_name
from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.pipeline.generation.replay import load_messages
from tts_async.store.run import Run, translate_corruption_errors
from tts_async.store.schemas import TRAJECTORY_COLUMNS

_MAX_SUGGESTIONS = 20
_JSON_COLUMNS = ("notes", "settings", "result", "tool_calls", "reasoning_details")


@dataclass(frozen=True)
class TrajectoryDetails:
    """One trajectory's rows in the run's tables."""

    labels: dict[str, Any]  # The values of `TRAJECTORY_COLUMNS`.
    match_count: int  # The number of trajectories that matched the filters.
    simulated: bool
    answers: list[dict[str, Any]]
    calls: list[dict[str, Any]]  # Each row has its full `messages`, or None if they cannot be rebuilt.
    steps: list[dict[str, Any]]

    def to_json(self) -> str:
        """Return the trajectory as ASCII JSON, which is safe to print. JSON columns become nested objects."""

        def parse_json_columns(row: dict[str, Any]) -> dict[str, Any]:
            return row | {name: orjson.loads(row[name]) for name in _JSON_COLUMNS if row.get(name)}

        tables = {"answers": self.answers, "calls": self.calls, "steps": self.steps}
        document = self.labels | {"simulated": self.simulated, "matches": self.match_count}
        document |= {name: list(map(parse_json_columns, rows)) for name, rows in tables.items()}
        # orjson serializes the messages, but only `json` can escape non-ASCII characters.
        encoded = orjson.dumps(document, Message.to_dict, orjson.OPT_PASSTHROUGH_DATACLASS)
        return json.dumps(orjson.loads(encoded), indent=2)


def filter_plan(run: Run, filters: Mapping[str, object]) -> pl.DataFrame:
    """Return the rows of the run's plan whose columns have the values in `filters`. None matches any value.

    Raise InputError, with a suggestion, for a value that no remaining row has.
    """
    plan = run.read_plan()
    for column, value in filters.items():
        if value is None:
            continue
        values = plan[column].unique(maintain_order=True).cast(pl.String).to_list()
        if str(value) not in values:
            if len(values) > _MAX_SUGGESTIONS:
                values = get_close_matches(str(value), values, n=_MAX_SUGGESTIONS, cutoff=0)
            hint = suggest_name(str(value), values)
            raise InputError(f"{run.directory}: no matching trajectory has the {column} {value!r}. {hint}")
        plan = plan.filter(pl.col(column) == value)
    return plan


async def find_trajectory(
    run_directory: Path, filters: Mapping[str, object], step: int | None
) -> TrajectoryDetails:
    """Return the first trajectory that matches `filters`. With `step`, include only that state."""
    run = Run(run_directory)
    matches = filter_plan(run, filters)
    # Prefer a trajectory with answers. A fork that was not selected has none.
    trajectory = matches.sort(pl.col("answers") == 0, maintain_order=True).head(1)
    labels = trajectory.select(TRAJECTORY_COLUMNS).row(0, named=True)

    def read_rows(table: str) -> pl.DataFrame:
        # A method that ends a trajectory early may record calls and steps in the state after its last answer.
        plan = (
            trajectory if table == "answers" else trajectory.with_columns(pl.col("states") + pl.col("ended"))
        )
        return run.open_table(table).fetch_rows(run.read_planned_rows(table, plan)["key"].to_list())

    def select_step(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [row for row in rows if step is None or row["step"] == step]

    with translate_corruption_errors(run_directory):
        grades = run.open_table("grades").read().drop("basis", "grader")
        answers = read_rows("answers").join(grades, on="key", how="left").sort("step", "slot")
        answer_rows = select_step(answers.to_dicts())
        calls = read_rows("calls").sort("step", "slot", "call")
        calls_with_messages = zip(calls.to_dicts(), await load_messages(run, calls), strict=True)
        call_rows = select_step([row | {"messages": messages} for row, messages in calls_with_messages])
        step_rows = select_step(read_rows("steps").sort("step", "slot").to_dicts())
    if not answer_rows:
        state = "" if step is None else f" at state {step}"
        raise InputError(f"{run_directory} has no answer for that trajectory{state}.")
    return TrajectoryDetails(
        labels, matches.height, run.manifest.simulated, answer_rows, call_rows, step_rows
    )
