"""Time `tts-async analyze` on a synthetic run of the paper's size, and on one ten times as large."""

import argparse
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import polars as pl
import psutil
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.harness import format_verdict, print_table
from benchmarks.paper_sized import build_paper_sized_run
from tts_async.store.run import Run
from tts_async.store.schemas import GROUP_COLUMNS


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.1f}", f"{self.cpu_seconds:.1f}", f"{self.peak_mb:,.0f}"]


def time_analysis(directory: Path) -> Timing:
    """Time `tts-async analyze`. Memory is the sum over the process tree, sampled ten times per second."""
    started, peak_bytes, cpu_seconds_by_pid = time.perf_counter(), 0, {}
    with (directory / "output.log").open("w+") as log:
        command = [Path(sys.executable).with_name("tts-async"), "analyze", directory]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
                cpu_seconds_by_pid |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit((directory / "output.log").read_text())
    if Run(directory).result("usage").filter(pl.col("stage") != "generate").height:
        raise SystemExit("The stored vectors were not used: analyze called a model.")
    return Timing(time.perf_counter() - started, sum(cpu_seconds_by_pid.values()), peak_bytes / 1e6)


def time_kmeans(run: Run) -> float:
    """Return the CPU seconds of scikit-learn's k-means on each searched group, with vectors in memory."""
    searched = run.result("groups").filter(status="searched").select(GROUP_COLUMNS)
    keys = (
        run.open_table("answers")
        .scan()
        .select("key", *GROUP_COLUMNS)
        .collect()
        .join(searched, on=GROUP_COLUMNS)
    )
    keys = keys.join(run.open_table("embedded").read(), on="key").select(*GROUP_COLUMNS, key="vector_key")
    seconds = 0.0
    for batch in keys.with_columns(batch=pl.struct(GROUP_COLUMNS).rank("dense") // 1000).partition_by(
        "batch"
    ):
        vectors = run.open_table("vectors").fetch_rows(batch["key"].to_list())
        with threadpool_limits(1):
            for group in batch.join(vectors, on="key").partition_by(GROUP_COLUMNS):
                points = group["vector"].list.to_array(len(group["vector"][0])).to_numpy()
                started = time.thread_time()
                KMeans(len(points) // 12, n_init=1, random_state=0).fit(points)
                seconds += time.thread_time() - started
    return seconds


def build_run_in_subprocess(directory: Path, scale: float, text_length: int) -> Run:
    # The subprocess releases its memory before the timing starts.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(build_paper_sized_run, directory, scale, text_length).result()


def describe_run(run: Run) -> str:
    counts = run.result("experiments").filter(pl.col("rule").is_not_null())
    return f"{counts['groups'].sum():,} groups, {counts['searched'].sum():,} searched"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1 is the paper's 6,468 groups")
    parser.add_argument("--text-length", type=int, default=1000, help="characters in a reply")
    parser.add_argument("--no-tenfold", action="store_true", help="at scale 1 it needs 40 GB of disk")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        run = build_run_in_subprocess(Path(temporary_directory, "run"), options.scale, options.text_length)
        first = time_analysis(run.directory)
        is_met = first.seconds <= 30 and first.peak_mb <= 2000
        target = format_verdict("30 s, 2,000 MB", is_met) if options.scale == 1 else "set for scale 1"
        rows = [[f"analyze: {describe_run(run)}", *first.format_cells(), target]]
        rows.append(["repeated, with nothing changed", *time_analysis(run.directory).format_cells(), ""])
        rows.append(["scikit-learn's k-means alone", "", f"{time_kmeans(run):.1f}", "", ""])
        if not options.no_tenfold:
            shutil.rmtree(run.directory)
            large = time_analysis(
                (
                    run := build_run_in_subprocess(run.directory, 10 * options.scale, options.text_length)
                ).directory
            )
            time_ratio, memory_ratio = large.seconds / first.seconds, large.peak_mb / first.peak_mb
            target = format_verdict("11× time, 2× memory", time_ratio <= 11 and memory_ratio <= 2)
            rows.append(
                [
                    f"analyze: {describe_run(run)}",
                    *large.format_cells(),
                    f"{target} ({time_ratio:.1f}×, {memory_ratio:.2f}×)",
                ]
            )
    header = ["Synthetic run, from stored vectors", "Seconds", "CPU seconds", "Peak MB", "Target"]
    print_table(f"Analysis on {joblib.cpu_count()} cores", header, rows)


if __name__ == "__main__":
    main()
