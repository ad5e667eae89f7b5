"""Reading a run of an older format as the current one, and migrating it in place.

- Format 2 renames and moves some values: see `format_1`.
- Format 3 adds nullable columns, gives boolean grades a `grade_score`, and renames `parts.json`.
- Format 4 adds keys to the manifest, and changes no table.

Readers upgrade rows as they read them, and write nothing. The first writer stores the same upgrade, one file
at a time. Upgrading is idempotent, so a kill at any moment leaves a directory that reads the same.

To add a format: add its columns to `schemas`, which is enough for them to be read as nulls and migrated. If
stored values change too, extend `Migration.upgrade_rows` and `Migration._changes_values`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import polars as pl
import pyarrow as pa

from tts_async.store import layout
from tts_async.store.append_table import AppendTable
from tts_async.store.files import CorruptFileError, replace_file
from tts_async.store.format_1 import RENAMES_FILE, Format1Upgrade, rekey_calls
from tts_async.store.manifest import parse_manifest
from tts_async.store.schemas import APPEND_TABLES, FILE_TABLES, FORMAT_VERSION
from tts_async.store.snapshot import RowGroup, Snapshot, create_empty_frame, to_arrow, to_frame

# Written before the manifest is upgraded, and deleted last.
_MIGRATING_MARKER = ".migrating"
# The files that a reader needs in order to see that a migration is unfinished.
MIGRATION_FILES = (RENAMES_FILE, _MIGRATING_MARKER)
_OBSOLETE_FILES = ("embedded.json", "grades.stamp", *(f"{name}/parts.json" for name in APPEND_TABLES))
_SCHEMAS = APPEND_TABLES | FILE_TABLES
_TABLES_WITH_GRADES = ("grades", "verdicts")
_TABLES_CHANGED_FROM_FORMAT_1 = ("answers", "calls", "failures", "plan", "embedded")


class Migration:
    """The pending upgrade of the run in `directory` to the current format."""

    def __init__(self, directory: Path, raw_manifest: dict[str, Any]) -> None:
        self._directory = directory
        # Only a migration that changes tables leaves the marker.
        self._changes_tables = raw_manifest["format_version"] < 3 or _is_unfinished(directory)
        is_from_format_1 = raw_manifest["format_version"] == 1 or (directory / RENAMES_FILE).exists()
        self.format_1 = Format1Upgrade(directory, raw_manifest) if is_from_format_1 else None
        manifest = self.format_1.upgraded_manifest if self.format_1 else raw_manifest
        self.upgraded_manifest = manifest | {"format_version": FORMAT_VERSION}

    @classmethod
    def detect(cls, directory: Path, raw_manifest: dict[str, Any]) -> Self | None:
        """Return the migration of the run in `directory`, or None if it is entirely in the current format."""
        is_older = raw_manifest["format_version"] < FORMAT_VERSION
        return cls(directory, raw_manifest) if is_older or _is_unfinished(directory) else None

    def open_table(self, name: str) -> Snapshot:
        """Return a snapshot of table `name` that upgrades rows as they are read."""
        if not self._changes_values(name):
            return Snapshot.from_run(self._directory, name)
        snapshot = _UpgradingSnapshot.from_run(self._directory, name)
        snapshot.upgrade_rows = partial(self.upgrade_rows, name)
        return snapshot

    def upgrade_rows(self, name: str, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Return `rows` of table `name` in the current format, with their keys unchanged."""
        rows = pl.concat([create_empty_frame(_SCHEMAS[name]).lazy(), rows], how="diagonal")
        if self.format_1:
            rows = self.format_1.upgrade_rows(name, rows)
        if self._changes_tables and name in _TABLES_WITH_GRADES:
            boolean_score = pl.col("outcome").replace_strict({"correct": 1.0, "wrong": 0.0}, default=None)
            rows = rows.with_columns(pl.col("grade_score").fill_null(boolean_score))
        return rows.select(_SCHEMAS[name].names)

    def iter_migrated_calls(self) -> Iterator[pl.DataFrame]:
        """Yield the upgraded calls, with the keys that they will have after the migration."""
        for rows in Snapshot.from_run(self._directory, "calls").iter_batches():
            yield to_frame(self._migrate_rows("calls", rows.to_arrow()))

    def apply(self, paid_tables: Mapping[str, AppendTable]) -> None:
        """Store the upgrade. The caller holds the writer lock and the grade stage's lock."""
        directory = self._directory
        if not self._changes_tables:
            parse_manifest(self.upgraded_manifest, directory).save(directory)
            return
        if self.format_1:
            self.format_1.prepare_directory()
        replace_file(directory / _MIGRATING_MARKER, b"")
        # The manifest is first, so that older releases refuse the run instead of misreading the new files.
        parse_manifest(self.upgraded_manifest, directory).save(directory)
        for name in FILE_TABLES:
            self._migrate_file_table(name)
        verdicts = AppendTable(directory / "verdicts", APPEND_TABLES["verdicts"])
        for name, table in {**paid_tables, "verdicts": verdicts}.items():
            table.compact_journal()
            if self._changes_values(name):
                table.rewrite(partial(self._migrate_rows, name))
            else:
                _add_columns_to_parts(directory / name, table)
        # Retired rows get the new columns too, so that one glob can read all of them.
        for name, schema in APPEND_TABLES.items():
            for table_directory in sorted(directory.glob(f"retired/[!.]*/{name}/")):
                _add_columns_to_parts(table_directory, AppendTable(table_directory, schema))
        for name in (*_OBSOLETE_FILES, *MIGRATION_FILES):
            (directory / name).unlink(missing_ok=True)

    def _changes_values(self, name: str) -> bool:
        """Return whether table `name` needs more than new null columns."""
        if self.format_1 and name in _TABLES_CHANGED_FROM_FORMAT_1:
            return True
        return self._changes_tables and name in _TABLES_WITH_GRADES

    @cached_property
    def _answered_call_keys(self) -> pl.Series:
        return Snapshot.from_run(self._directory, "answers").scan().select("call_key").collect().to_series()

    def _migrate_rows(self, name: str, rows: pa.Table) -> pa.Table:
        """Return `rows` of the append-only table `name` as the migration stores them."""
        original = to_frame(rows)
        upgraded = self.upgrade_rows(name, original.lazy()).collect()
        if self.format_1 and name == "calls":
            upgraded = rekey_calls(original, upgraded, self._answered_call_keys)
        return to_arrow(upgraded, APPEND_TABLES[name])

    def _migrate_file_table(self, name: str) -> None:
        """Rewrite the single-file table `name` in the current format, if its values or columns change."""
        path, schema = self._directory / f"{name}.parquet", FILE_TABLES[name]
        try:
            layout.verify_file(path)
        except CorruptFileError:  # The file is missing, or it is a derived one that its stage will rebuild.
            return
        if self._changes_values(name) or _lacks_columns(path, schema):
            layout.write_file(path, schema, [to_arrow(self.open_table(name).read(), schema)])


def _is_unfinished(directory: Path) -> bool:
    return any((directory / name).exists() for name in MIGRATION_FILES)


def _lacks_columns(path: Path, schema: pa.Schema) -> bool:
    with layout.open_part(path) as part:
        return bool(part.schema_arrow.names != schema.names)


def _add_columns_to_parts(table_directory: Path, table: AppendTable) -> None:
    """Rewrite the parts of `table` that lack a column. Writing a part fills such columns with nulls."""
    schema = APPEND_TABLES[table_directory.name]
    outdated_parts = [path for path in layout.list_parts(table_directory) if _lacks_columns(path, schema)]
    table.rewrite(lambda rows: rows, outdated_parts)


class _UpgradingSnapshot(Snapshot):
    """A snapshot that applies `upgrade_rows` to everything it reads. Each part may be in either format."""

    upgrade_rows: Callable[[pl.LazyFrame], pl.LazyFrame]

    def scan(self) -> pl.LazyFrame:
        return self.upgrade_rows(pl.concat(self._scan_sources(), how="diagonal"))

    def iter_batches(self, columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        for source in self._scan_sources():
            if (rows := self.upgrade_rows(source).select(columns or pl.all()).collect()).height:
                yield rows

    def iter_row_groups(self) -> Iterator[RowGroup]:
        def read_source(source: pl.LazyFrame, columns: Sequence[str]) -> pl.DataFrame:
            return self.upgrade_rows(source).select(columns).collect()

        for source in self._scan_sources():
            yield RowGroup(source.select(pl.len()).collect().item(), partial(read_source, source))

    def fetch_rows(self, keys: Collection[int], columns: Sequence[str] | None = None) -> pl.DataFrame:
        rows = pl.concat(self._scan_sources(), how="diagonal").filter(pl.col("key").is_in(list(keys)))
        return self.upgrade_rows(rows).select(columns or pl.all()).collect(engine="streaming")

    def _scan_sources(self) -> list[pl.LazyFrame]:
        """Return one frame per part, followed by one for the journal."""
        last_parts = [] if self._last_part is None else [self._last_part]
        parts: list[Path | bytes] = [*self._sealed_parts, *last_parts]
        return [*(pl.scan_parquet(part, glob=False) for part in parts), to_frame(self._journal).lazy()]
