import json
import subprocess
import sys

import polars as pl
import pytest

from tts_async.datasets import file_readers
from tts_async.datasets.columns import ColumnSpec
from tts_async.errors import InputError


def read_questions(path):
    return [
        row["question"] for _, row in file_readers.read_rows(path, ColumnSpec.from_fixed_names("question"))
    ]


@pytest.mark.slow
def test_huge_file_is_rejected_in_bounded_memory(tmp_path):
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from tts_async.errors import InputError
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.config.benchmark import Benchmark
from tts_async.datasets.loader import load_problems
for file in sys.argv[1:]:
    for read in (lambda: load_problems("b", Benchmark(path=file)), lambda: import_trajectories(file, "run")):
        try:
            read()
        except InputError as error:
            print(file in str(error))
"""
    names = ["zeros.jsonl", "zeros.csv", "zeros.parquet"]
    for name in names:
        with (tmp_path / name).open("wb") as file:
            file.truncate(5 << 30)
    output = subprocess.check_output([sys.executable, "-c", code, *names], cwd=tmp_path, text=True)
    assert output.split() == ["True"] * 6


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("p.csv", "question\n", "x"), ("p.jsonl", '{"question": "', "x"), ("p.json", "[", " ")],
)
def test_unterminated_row_is_rejected_at_limit(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(file_readers, "MAX_ROW_LENGTH", 200_000)
    # The last byte is invalid UTF-8, so reading past the limit would raise a different error.
    (tmp_path / name).write_bytes((start + filler * 400_000).encode() + b"\xff")
    with pytest.raises(InputError, match="does not end within 200,000 characters"):
        read_questions(tmp_path / name)


def test_parquet_row_that_decompresses_past_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(file_readers, "MAX_ROW_LENGTH", 200_000)
    pl.DataFrame({"question": ["x" * 400_000]}).write_parquet(tmp_path / "p.parquet")
    with pytest.raises(InputError, match="does not end within"):
        read_questions(tmp_path / "p.parquet")


@pytest.mark.parametrize("chunk_length", range(1, 12))
def test_json_is_independent_of_chunk_boundaries(tmp_path, monkeypatch, chunk_length):
    monkeypatch.setattr(file_readers, "_CHUNK_LENGTH", chunk_length)
    monkeypatch.setattr(
        file_readers, "MAX_ROW_LENGTH", 400
    )  # Smaller than the file, so arrays must be streamed.
    rows = [{"question": f'é😀 "{n}"', "more": [1.5e-7, None, -float("inf")]} for n in range(20)]
    lines = "".join(f"{json.dumps(row)}\n// A comment\n" for row in rows)
    for text in (json.dumps(rows), json.dumps(rows, indent=2), f"```json\n{lines}```"):
        (tmp_path / "p.json").write_text(text)
        assert read_questions(tmp_path / "p.json") == [row["question"] for row in rows]
