"""Tables with one row per answer, in JSONL, JSON, CSV, TSV or Parquet."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pyarrow.parquet as pq

from tts_async.datasets.columns import ColumnSpec, format_quoted_list
from tts_async.datasets.file_readers import Row, read_records
from tts_async.errors import InputError
from tts_async.pipeline.importing.importers.importer import ImportNotes

# Each field, with the other column names that are recognised for it.
COLUMN_ALIASES = {
    "problem": ("problem_id", "question_id", "task_id"),
    "seed": ("trial", "repeat", "run"),
    "step": ("iteration", "round", "turn"),
    "text": ("response", "completion", "output", "reply"),
    "benchmark": ("dataset",),
    "method": (),
    "model": ("model_name",),
    "slot": (),
    "parents": ("parent",),
    "question": (),
    "gold": ("gold_answer", "ground_truth", "target"),
    "correct": ("is_correct",),
    "embedding": ("vector",),
    "cluster": ("cluster_id",),
    "finish_reason": (),
    "drawn": (),
    "id": (),
    "parent_id": (),
    "score": (),
    "input_tokens": ("prompt_tokens",),
    "output_tokens": ("completion_tokens",),
    "cost": (),
    "randomized": (),
}
# A column with one of these names that the user has mapped to another field is not also read as itself.
_GENERIC_FIELDS = ("id", "score", "cost", "model")
_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


class TableImporter:
    """The importer of files that no tool's importer recognises."""

    name = "table"

    def __init__(self, column_mapping: Mapping[str, str]) -> None:
        """`column_mapping` maps a field to the files' name for its column."""
        disabled_fields = {field: "" for field in _GENERIC_FIELDS if field in column_mapping.values()}
        overrides = disabled_fields | dict(column_mapping)
        self._spec = ColumnSpec(COLUMN_ALIASES, ("problem", "seed"), overrides, "--column {field}=NAME")

    def recognizes_path(self, path: Path) -> bool:
        return path.suffix.lower() in _EXTENSIONS and path.is_file()

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        ignored_columns: dict[str, None] = {}
        for path in paths:
            yield from _check_layout(self._read_file(path, ignored_columns), ignored_columns)
        if ignored_columns:
            notes.add_sentence(
                f"Ignored columns: {format_quoted_list(ignored_columns)}. Map one with --column FIELD=NAME."
            )

    def _read_file(self, path: Path, ignored_columns: dict[str, None]) -> Iterator[Row]:
        """Yield the rows of `path`, and add the names of its unused columns to `ignored_columns`."""
        previous_header = None
        for (location, header, values), field_indexes in read_records(path, self._spec):
            if header != previous_header:
                previous_header = header
                # A Parquet record has only the columns that were read.
                names = pq.read_schema(path).names if path.suffix.lower() == ".parquet" else header
                used_names = {header[index] for index in field_indexes.values()}
                used_names |= {name.partition(".")[0] for name in used_names}
                ignored_columns |= {name: None for name in names if name.strip() and name not in used_names}
                if not field_indexes.keys() & {"text", "score"}:
                    raise InputError(
                        f"{location}: there is no 'text' or 'score' among the columns "
                        f"({format_quoted_list(names)}). Add one, or name its column with --column text=NAME."
                    )
            yield location, {field: values[index] for field, index in field_indexes.items()}


def _check_layout(rows: Iterator[Row], ignored_columns: dict[str, None]) -> Iterator[Row]:
    """Yield one file's `rows`, all with an `id` or all without. The first row determines which.

    Raises InputError if a row does not give its position in the same way as the first.
    """
    first_location, first_cells = next(rows)
    has_slots = bool(first_cells.keys() & {"slot", "parents"})
    # A first answer may omit `parent_id`.
    uses_ids = (
        "id" in first_cells and not has_slots and ("parent_id" in first_cells or "step" not in first_cells)
    )
    has_seen_parent_id = False
    for location, cells in chain([(first_location, first_cells)], rows):
        if uses_ids:
            has_seen_parent_id |= "parent_id" in cells
            cells.setdefault("id", None)
        elif "parent_id" in cells and not has_slots:
            raise InputError(
                f"{location}: this row has a parent_id, so the first row needs both id and parent_id "
                "(null for a first answer). Add them, or ignore the column with --column parent_id="
            )
        elif "step" not in cells:
            raise _create_missing_step_error(location)
        else:
            for field in ("id", "parent_id"):
                if field in cells:
                    del cells[field]
                    ignored_columns[field] = None
        yield location, cells
    if uses_ids and not has_seen_parent_id:
        raise _create_missing_step_error(first_location)


def _create_missing_step_error(location: str) -> InputError:
    return InputError(
        f"{location}: there is no 'step' column. Add it, or name its column with --column step=NAME. "
        "Or link the answers with the columns id and parent_id."
    )
