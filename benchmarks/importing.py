"""Time and memory of `tts-async import` as a file grows, and the time to load a file of problems."""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from benchmarks.harness import format_verdict, measure_command, print_table
from tts_async.config.benchmark import Benchmark
from tts_async.datasets.loader import load_problems

_IMPORT_SCRIPT = "import sys, tts_async.pipeline.importing.stage as s; s.import_trajectories(*sys.argv[1:])"


def write_trajectories(file: Path, answers: int, dimensions: int) -> None:
    rng = random.Random(0)
    numbers = [round(rng.gauss(0, 1), 7) for _ in range(10_000)]
    with file.open("wb") as output:
        for index in range(answers):
            row = {
                "problem": index // 180,
                "seed": index // 60 % 3,
                "step": index % 60,
                "text": rng.randbytes(1000).hex(),
            }
            vector = {"embedding": rng.choices(numbers, k=dimensions)} if dimensions else {}
            output.write(orjson.dumps(row | vector, option=orjson.OPT_APPEND_NEWLINE))


def measure_import(answers: int, dimensions: int) -> str:
    with TemporaryDirectory() as directory:
        file = Path(directory, "trajectories.jsonl")
        write_trajectories(file, answers, dimensions)
        child = subprocess.Popen([sys.executable, "-c", _IMPORT_SCRIPT, file, Path(directory, "run")])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("The import failed.")
        megabytes, seconds = file.stat().st_size / 1e6, usage.ru_utime + usage.ru_stime
    return f"| {answers:,} | {dimensions} | {megabytes:,.0f} | {seconds:.1f} | {usage.ru_maxrss / 1e3:,.0f} |"


def write_tree(file: Path, program_count: int) -> None:
    """Write one tree of `program_count` distinct programs of 4 KB, with scores, tokens and two models."""
    rng = random.Random(0)
    body = "".join(
        f"def step_{index}(x, y):\n    return max(x * {index}, y) + 0.5\n\n" for index in range(76)
    )
    with file.open("wb") as output:
        for index in range(program_count):
            row = {
                "problem": "p",
                "seed": 0,
                "id": index,
                "drawn": rng.choice("ab"),
                "parent_id": rng.randrange(max(0, index - 1000), index) if index else None,
                "text": f"```python\n{body}WEIGHT = {rng.random()}\n```",
                "score": rng.random(),
                "input_tokens": 2000,
                "output_tokens": 1000,
            }
            output.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))


def measure_tree(program_count: int) -> None:
    """Print the time and memory of one command that imports a tree, analyses it and writes its report."""
    with TemporaryDirectory() as directory:
        write_tree(Path(directory, "tree.jsonl"), program_count)
        command = [sys.executable, "-m", "tts_async", "import", "tree.jsonl"]
        result = asyncio.run(measure_command(command, Path(directory)))
    row = [
        f"{program_count:,}",
        f"{result.seconds:.1f}",
        f"{result.cpu_seconds:.1f}",
        f"{result.peak_mb:,.0f}",
        format_verdict("180 s and 2,000 MB", result.seconds < 180 and result.peak_mb < 2000),
    ]
    header = ["Programs of 4 KB", "Seconds", "CPU, s", "Peak memory, MB", "Target for 500,000"]
    print_table("Import, analysis and report of one tree", header, [row])


def measure_problem_loading(count: int = 100_000) -> None:
    import polars as pl  # Imported late, since a child's peak memory starts at its parent's.

    rng = random.Random(0)
    questions = [rng.randbytes(125).hex(" ", 3) for _ in range(count)]
    plain = (
        pl.DataFrame({"question": questions}).with_row_index("id").with_columns(answer="id").cast(pl.String)
    )
    extra_columns = plain.drop("id").with_columns(level=3, subject=pl.lit("Algebra"), solution="question")
    files = {
        "plain.jsonl": plain.write_ndjson,
        "plain.csv": plain.write_csv,
        "plain.parquet": plain.write_parquet,
        "more-columns.jsonl": extra_columns.write_ndjson,
    }
    print(f"\n| A file of {count:,} problems | CPU s, minimum of 5 |\n|---|---|")
    with TemporaryDirectory() as directory:
        for name, write in files.items():
            write(path := f"{directory}/{name}")
            seconds = []
            for _ in range(5):
                started = time.process_time()
                load_problems("b", Benchmark(path=path))
                seconds.append(time.process_time() - started)
            print(f"| {name} | {min(seconds):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=1_000_000)
    parser.add_argument("--programs", type=int, default=500_000)
    parser.add_argument("--only-tree", action="store_true")
    options = parser.parse_args()
    measure_tree(options.programs)
    if options.only_tree:
        return
    answers = options.answers
    print("\n| Answers of 2 KB | Dimensions | File, MB | CPU, s | Peak memory, MB |\n|---|---|---|---|---|")
    for size, dimensions in ((answers // 10, 0), (answers, 0), (answers // 10, 256)):
        print(measure_import(size, dimensions), flush=True)
    measure_problem_loading()


if __name__ == "__main__":
    main()
