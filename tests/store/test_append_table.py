import threading
from random import Random

import duckdb
import polars as pl
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tts_async.simulator.text_generation import generate_filler
from tts_async.store import append_table, layout
from tts_async.store.append_table import AppendTable
from tts_async.store.snapshot import Snapshot

SCHEMA = pa.schema([("key", pa.int64()), ("text", pa.string())])


@pytest.fixture(autouse=True)
def use_small_files(monkeypatch):
    monkeypatch.setattr("tts_async.store.journal.SEGMENT_BYTES", 200)
    monkeypatch.setattr(append_table, "PART_BYTES", 300)


def read_keys(snapshot):
    return snapshot.scan().collect()["key"].to_list()


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from([0, 1, 2]), max_size=30))
def test_rows_are_read_once_through_compactions_and_kills(tmp_path_factory, operations):
    directory, rows = tmp_path_factory.mktemp("log"), []
    table = AppendTable(directory, SCHEMA)
    for operation in operations:
        if isinstance(operation, str):
            rows.append({"key": len(rows), "text": operation})
            table.append(rows[-1])
        elif operation == 0:
            table.compact_journal()
        elif operation == 1:  # Killed while writing a line.
            for segment in layout.list_segments(directory)[-1:]:
                segment.write_bytes(segment.read_bytes() + b'{"key": 9')
            table = AppendTable(directory, SCHEMA)
        else:  # Killed after a part was written, before its segments were removed.
            segments = {path: path.read_bytes() for path in layout.list_segments(directory)}
            table.compact_journal()
            for path, data in segments.items():
                path.write_bytes(data)
            table = AppendTable(directory, SCHEMA)
        assert Snapshot(directory, SCHEMA).scan().collect().to_dicts() == rows
    table.compact_journal()
    assert Snapshot(directory, SCHEMA).fetch_rows(range(0, 99, 2)).to_dicts() == rows[::2]
    assert not layout.list_segments(directory)


def test_snapshots_are_consistent_during_writes(tmp_path):
    table = AppendTable(tmp_path, SCHEMA)

    def append_rows():
        for key in range(600):
            table.append({"key": key, "text": "x"})
            if key % 7 == 0:
                table.compact_journal()

    writer = threading.Thread(target=append_rows)
    writer.start()
    snapshots = []
    while writer.is_alive():
        snapshots.append(Snapshot(tmp_path, SCHEMA))
    assert len(snapshots) > 5
    for visible_keys in map(read_keys, snapshots[:: len(snapshots) // 40 + 1]):
        assert visible_keys == list(range(len(visible_keys)))


def test_frequent_compactions_create_few_standard_parquet_files(tmp_path, monkeypatch):
    monkeypatch.setattr(append_table, "PART_BYTES", 1000)
    for key in range(100):
        table = AppendTable(tmp_path, SCHEMA)
        table.append({"key": key, "text": "some text"})
        table.compact_journal()
    assert 1 < len(layout.list_parts(tmp_path)) <= 3
    assert pl.read_parquet(tmp_path / "*.parquet")["key"].to_list() == list(range(100))
    assert duckdb.sql(f"select count(distinct key), count(*) from '{tmp_path}/*.parquet'").fetchall() == [
        (100, 100)
    ]


def test_journal_with_zero_bytes_keeps_intact_lines(tmp_path):
    layout.get_segment_path(tmp_path, 1).write_bytes(b'{"key":1}\n{"ke' + bytes(50) + b'2}\n{"key":3}\n')
    assert read_keys(Snapshot(tmp_path, SCHEMA)) == [1, 3]
    AppendTable(tmp_path, SCHEMA).compact_journal()
    assert read_keys(Snapshot(tmp_path, SCHEMA)) == [1, 3]


def test_write_amplification_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("tts_async.store.journal.SEGMENT_BYTES", 4 << 20)
    monkeypatch.setattr(append_table, "PART_BYTES", 16 << 20)
    table, rng, process = AppendTable(tmp_path, SCHEMA), Random(0), psutil.Process()
    initial_bytes = process.io_counters().write_chars
    for key in range(60):
        table.append({"key": key, "text": generate_filler(30_000, rng)})
        table.make_durable()
    table.close()
    written_bytes = process.io_counters().write_chars - initial_bytes
    assert written_bytes <= 5 * sum(part.stat().st_size for part in layout.list_parts(tmp_path))
    assert read_keys(Snapshot(tmp_path, SCHEMA)) == list(range(60))
