"""Validating the rows that importers yield, in one pass, and collecting them in batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tts_async.datasets.cells import cell_to_text, parse_question, reject_unescaped_latex
from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.file_readers import Row
from tts_async.errors import InputError
from tts_async.graders.programs import is_program
from tts_async.messages import is_non_answer, split_thinking
from tts_async.pipeline.importing import parsers
from tts_async.pipeline.importing.experiments import UNKNOWN_MODEL
from tts_async.pipeline.importing.positions import TrajectoryId, check_problem_spellings
from tts_async.utils.hashing import stable_hash

BATCH_BYTES = 16 << 20
_ROW_OVERHEAD_BYTES = 500

_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("problem", "benchmark", "method", "model", "drawn"), parsers.parse_name),
    **dict.fromkeys(("seed", "step"), parsers.parse_integer),
    "slot": parsers.parse_slot,
    "parents": parsers.parse_slots,
    "text": parsers.parse_text,
    "gold": parsers.parse_gold,
    "finish_reason": parsers.parse_finish_reason,
    **dict.fromkeys(("correct", "randomized"), parsers.parse_boolean),
    **dict.fromkeys(("id", "parent_id"), parsers.parse_id),
    "cluster": parsers.parse_cluster,
    **dict.fromkeys(("input_tokens", "output_tokens"), parsers.parse_token_count),
    "score": parsers.parse_score,
    "cost": parsers.parse_cost,
    "embedding": parsers.parse_unit_vector,
}
_POSITION_SCHEMA = pl.Schema(
    {
        "location": pl.String(),
        "is_linked": pl.Boolean(),  # Whether the row's position is given by its `id` and `parent_id`.
        **dict.fromkeys(("trajectory", "step", "slot"), pl.Int32()),
        "parents": pl.List(pl.Int32),
        **dict.fromkeys(("given_id", "given_parent_id"), pl.String()),
    }
)
# The optional fields that are stored unchanged, each with its column of `answers` and its type.
_COPIED_FIELDS = {
    "finish_reason": ("finish_reason", pl.String),
    "cluster": ("given_cluster", pl.String),
    "correct": ("given_correct", pl.Boolean),
    "score": ("given_score", pl.Float64),
    "input_tokens": ("given_input_tokens", pl.Int32),
    "output_tokens": ("given_output_tokens", pl.Int32),
    "cost": ("given_cost", pl.Float64),
    "randomized": ("randomized", pl.Boolean),
}
_CONTENT_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("text", "thinking", "drawn"), pl.String),
        **dict.fromkeys(("key", "given_vector"), pl.Int64),
        **dict(_COPIED_FIELDS.values()),
    }
)


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows, validated and parsed."""

    positions: pl.DataFrame  # Numbered as in the file. Small enough to keep in memory for all rows.
    contents: pl.DataFrame  # The other columns of `answers`, for the same rows.
    vectors: pl.DataFrame  # The embeddings that were in no earlier batch.


class TrajectoryReader:
    """A reader of imported rows. It collects their trajectories, problems and models as it yields batches."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows = rows
        # By benchmark: the number of answers that are programs, minus the number of other non-empty ones.
        self.program_surplus: Counter[str] = Counter()
        # See `experiments.ModelCounts`.
        self.model_counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        self.trajectories: dict[TrajectoryId, int] = {}  # The index of each, in order of appearance.
        # The `question` and `gold` of each benchmark and problem, if a row gave them.
        self.problems: dict[tuple[str, str], dict[str, str]] = {}
        self._dimensions: int | None = None
        self._missing_embedding_location: str | None = None
        self._vector_keys: set[int] = set()

    def read_batches(self) -> Iterator[RowBatch]:
        """Yield all rows, in batches of about BATCH_BYTES. Raises InputError for an invalid row."""
        positions = []
        while (batch := self._read_batch()).positions.height:
            positions.append(batch.positions)
            yield batch
        if positions:
            check_problem_spellings(pl.concat(positions), list(self.trajectories))

    def _read_batch(self) -> RowBatch:
        """Parse and return the next rows, up to about BATCH_BYTES. The batch is empty at the end."""
        positions, contents, byte_count = [], [], 0
        vectors: dict[int, NDArray[np.float32]] = {}
        for location, cells in self._rows:
            row = _parse_row(cells, location)
            trajectory = self._register_problem(row, location)
            step, slot = row.get("step"), row.get("slot", 0)
            is_linked, ids = "id" in row, (row.get("id"), row.get("parent_id"))
            key_parts = ("id", ids[0]) if is_linked else (step, slot)
            row["text"], thinking = split_thinking(row.get("text", ""))
            # Other tools score a failed response as incorrect, but it is missing data.
            if is_non_answer(row.get("finish_reason")) and not row.get("correct"):
                row["correct"] = row["score"] = None
            if row["text"]:
                self.program_surplus[trajectory.benchmark] += 1 if is_program(row["text"]) else -1
            model_counts = self.model_counts[trajectory[:3]]
            if drawn := row.get("drawn"):
                model_counts[drawn] += 1
            index = self.trajectories.setdefault(trajectory, len(self.trajectories))
            positions.append((location, is_linked, index, step, slot, row.get("parents"), *ids))
            contents.append(
                (
                    row["text"],
                    thinking or None,
                    drawn or trajectory.model,
                    stable_hash(tuple(trajectory), *key_parts),
                    self._register_vector(row, location, vectors),
                    *map(row.get, _COPIED_FIELDS),
                )
            )
            byte_count += _ROW_OVERHEAD_BYTES + len(row["text"]) + len(thinking) + 4 * (self._dimensions or 0)
            if byte_count >= BATCH_BYTES:
                break
        return RowBatch(
            pl.DataFrame(positions, _POSITION_SCHEMA, orient="row"),
            pl.DataFrame(contents, _CONTENT_SCHEMA, orient="row"),
            pl.DataFrame({"key": list(vectors), "vector": np.array(list(vectors.values()))}),
        )

    def _register_problem(self, row: dict[str, Any], location: str) -> TrajectoryId:
        """Record the question and gold answer in `row`, and return the row's trajectory."""
        if not row["problem"]:
            raise InputError(f"{location}: the problem is empty. Give its ID or its text in every row.")
        benchmark = row.get("benchmark") or "imported"
        problem = self.problems.setdefault((benchmark, row["problem"]), {})
        for field in ("question", "gold"):
            if row.get(field) and problem.setdefault(field, row[field]) != row[field]:
                raise InputError(
                    f"{location}: problem {format_quoted_list([row['problem']])} has the {field} "
                    f"{format_quoted_list([row[field]])}, but {format_quoted_list([problem[field]])} in an "
                    "earlier row. Make them agree, or give each problem a different ID."
                )
        # A method name with a colon would be interpreted as a Python file to execute.
        method = (row.get("method") or "imported").replace(":", "-")
        return TrajectoryId(benchmark, method, row.get("model") or UNKNOWN_MODEL, row["problem"], row["seed"])

    def _register_vector(
        self, row: dict[str, Any], location: str, new_vectors: dict[int, NDArray[np.float32]]
    ) -> int | None:
        """Return the key of the embedding in `row`, if any, and add it to `new_vectors` on first sight."""
        key = None
        if (vector := row.get("embedding")) is not None:
            if self._dimensions not in (None, len(vector)):
                raise InputError(
                    f"{location}: the embedding has {len(vector)} dimensions, but earlier ones have "
                    f"{self._dimensions}. Embed every answer with the same model."
                )
            self._dimensions, key = len(vector), stable_hash(blake2b(vector.tobytes()).hexdigest())
            if key not in self._vector_keys:
                self._vector_keys.add(key)
                new_vectors[key] = vector
        elif not self._missing_embedding_location and row["text"].strip():
            self._missing_embedding_location = location
        if self._dimensions and self._missing_embedding_location:
            raise InputError(
                f"{self._missing_embedding_location} has no embedding, or an all-zero one, but other rows "
                "have embeddings. Provide one for every non-empty answer, or for none."
            )
        return key


def _parse_row(cells: dict[str, Any], location: str) -> dict[str, Any]:
    """Return the parsed value of each field in `cells`. Raises InputError, naming `location`."""
    reject_unescaped_latex(cells.get("gold"), location)
    row = {}
    for field, value in cells.items():
        if field == "question":
            row[field] = parse_question(value, location) if parsers.parse_name(value) else None
            continue
        try:
            row[field] = _PARSERS[field](value)
        except ValueError as error:
            quoted_value = format_quoted_list([cell_to_text(value)])
            is_optional = field not in ("problem", "seed", "step", "text")
            hint = f" To ignore this column, pass --column {field}=" if is_optional else ""
            raise InputError(f"{location}: {field} is {quoted_value}. Write {error}.{hint}") from None
    return row
