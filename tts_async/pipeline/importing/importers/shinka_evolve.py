"""ShinkaEvolve's SQLite databases of programs."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tts_async.datasets.file_readers import Row
from tts_async.pipeline.importing.importers import evolution
from tts_async.pipeline.importing.importers.importer import ImportNotes, parse_json, translate_format_errors

type _Record = dict[str, Any]

_COLUMNS = "id, parent_id, generation, code, language, combined_score, correct, metadata"
_COST_KEYS = ("api_costs", "embed_cost", "novelty_cost", "meta_cost")
_DEFAULT_FILENAMES = ("programs", "evolution_db")


class ShinkaEvolveImporter:
    name = "ShinkaEvolve"

    def recognizes_path(self, path: Path) -> bool:
        if path.suffix not in (".sqlite", ".db") or not path.is_file():
            return False
        query = "SELECT 1 FROM sqlite_master WHERE name = 'programs' AND sql LIKE 'CREATE TABLE%island_idx%'"
        with translate_format_errors(path, self.name), closing(_connect(path)) as connection:
            return bool(connection.execute(query).fetchone())

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        labeler = evolution.TreeLabeler("shinka_evolve", notes)
        notes.add_sentence(
            "ShinkaEvolve records the tokens of only the last request for each program. Its cost includes "
            "the retries, but not the proposals that gave no program."
        )
        for path in paths:
            with translate_format_errors(path, self.name), closing(_connect(path)) as connection:
                connection.execute("BEGIN")  # Both passes see the same rows, even if the tool is running.
                originals, initial, models = _index_programs(connection, notes)
                rows = (
                    (f"{path}, program {program['id']}", _convert_program(program, originals))
                    for program in _iter_programs(connection)
                    if program["id"] not in originals
                )
                name = path.absolute().parent.name if path.stem in _DEFAULT_FILENAMES else path.stem
                yield from labeler.label_rows(rows, path, name, initial, models)


def _index_programs(
    connection: sqlite3.Connection, notes: ImportNotes
) -> tuple[dict[str, str | None], evolution.InitialProgram, set[str]]:
    """Return a database's `originals` (see `evolution.resolve_parent`), initial program and models."""
    originals: dict[str, str | None] = {}
    initial, models = evolution.InitialProgram(), set()
    for program in _iter_programs(connection):
        metadata = program["metadata"]
        if original := metadata.get("_spawned_from_program_id") or metadata.get("_original_program_id"):
            originals[program["id"]] = original
            notes.count_omitted(*evolution.COPIED_PROGRAM)
        elif program["generation"] == 0:
            originals[program["id"]] = None
            initial = evolution.InitialProgram(program["code"], _get_score(program))
            notes.count_omitted(*evolution.INITIAL_PROGRAM)
        elif metadata.get("model_name"):
            models.add(metadata["model_name"])
    return originals, initial, models


def _connect(path: Path) -> sqlite3.Connection:
    """Open `path` read-only. Without a write-ahead log, `immutable` keeps SQLite from creating one."""
    option = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True, autocommit=True)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_TRUSTED_SCHEMA, False)
    connection.row_factory = sqlite3.Row
    return connection


def _iter_programs(connection: sqlite3.Connection) -> Iterator[_Record]:
    for row in connection.execute(f"SELECT {_COLUMNS} FROM programs ORDER BY rowid"):
        yield dict(row) | {"metadata": parse_json(row["metadata"] or "{}") or {}}


def _get_score(program: _Record) -> float | None:
    """Return the score of `program`. Its `correct` column means that it is valid, and is not a verdict."""
    return evolution.get_finite_number(program["combined_score"]) if program["correct"] else None


def _convert_program(program: _Record, originals: dict[str, str | None]) -> _Record:
    metadata = program["metadata"]
    response = metadata.get("llm_result") or {}
    if (output_tokens := response.get("output_tokens")) is not None:
        output_tokens += response.get("thinking_tokens") or 0
    costs = [evolution.get_finite_number(metadata.get(key)) for key in _COST_KEYS]
    code, language = program["code"], program["language"]
    # The column has its default, "python", even for other languages. The marker shows the syntax of comments.
    if language == "python" and "// EVOLVE-BLOCK-START" in (code or ""):
        language = "text"
    return {
        "id": program["id"],
        "parent_id": evolution.resolve_parent(program["parent_id"], originals),
        "text": evolution.format_program(code, language),
        "score": _get_score(program),
        "drawn": metadata.get("model_name"),
        "input_tokens": response.get("input_tokens"),
        "output_tokens": output_tokens,
        "cost": None if costs[0] is None else sum(filter(None, costs)),
    }
