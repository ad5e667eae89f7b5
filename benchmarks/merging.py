"""Merging three shards with a million calls in total, and repeating the merge."""

import argparse
import asyncio
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import format_verdict, measure_command, print_table, write_job, write_problems
from benchmarks.resume import CALLS_PER_CHAIN, STATES, build_stopped_run
from tts_async.config.shard import Shard

SHARD_COUNT = 3


def count_rows(directory: Path) -> tuple[int, int]:
    from tts_async import open_run

    run = open_run(directory)
    return run.open_table("calls").count_rows(), run.read_planned_rows("answers", run.read_plan()).height


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="a million take 2 GB of disk")
    chain_count = -(-parser.parse_args().calls // CALLS_PER_CHAIN)
    # A worker process builds and counts the rows, so that the measuring process stays small.
    with TemporaryDirectory() as name, ProcessPoolExecutor(1, get_context("spawn")) as worker:
        directory, experiment = Path(name), {"method": "self_refine", "states": STATES}
        write_problems(directory, chain_count)
        write_job(directory, "http://127.0.0.1:1/v1", experiment, endpoint={}, priced=True)
        shards = [f"shard-{number}" for number in range(1, SHARD_COUNT + 1)]
        for number, shard in enumerate(shards, 1):
            worker.submit(
                build_stopped_run, directory, [CALLS_PER_CHAIN] * chain_count, Shard(number, SHARD_COUNT)
            ).result()
            shutil.move(directory / "run", directory / shard)
        size = sum(path.stat().st_size for path in directory.rglob("*.parquet"))
        rows = []
        for label in ("Into a new directory", "Repeated"):
            measured = await measure_command(
                [sys.executable, "-m", "tts_async", "merge", *shards, "--out", "all"], directory
            )
            if (row_counts := worker.submit(count_rows, directory / "all").result()) != (
                chain_count * CALLS_PER_CHAIN,
                chain_count * STATES,
            ):
                raise SystemExit(f"The merged run holds {row_counts} calls and answers.")
            target = format_verdict("60 s and 1,000 MB", measured.seconds <= 60 and measured.peak_mb <= 1000)
            rows.append(
                [
                    label,
                    f"{measured.seconds:.1f}",
                    f"{measured.cpu_seconds:.1f}",
                    f"{measured.peak_mb:.0f}",
                    target,
                ]
            )
    print_table(
        f"Merging {SHARD_COUNT} shards with {chain_count * CALLS_PER_CHAIN:,} synthetic calls of 4 KB and "
        f"{chain_count * STATES:,} answers ({size / 1e6:,.0f} MB, just written). None is duplicated.",
        ["Merge", "Seconds", "CPU seconds", "Peak MB", "Target"],
        rows,
    )


if __name__ == "__main__":
    asyncio.run(main())
