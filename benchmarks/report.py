"""Time `tts-async report` on an analysed synthetic run of the paper's size, and on a small one."""

import argparse
import asyncio
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import format_verdict, measure_command, print_table

SMALL_SCALE = 0.005
COMMAND = Path(sys.executable).with_name("tts-async")


def build_run(directory: Path, scale: float, text_length: int) -> None:
    # Imported in the worker, since a child's peak memory starts at its parent's.
    from benchmarks.paper_sized import build_paper_sized_run
    from benchmarks.worked_replies import generate_worked_replies

    # Enough distinct replies that none repeats within a compressor's window.
    build_paper_sized_run(directory, scale, replies=generate_worked_replies(8192, text_length))


def build_and_analyze(directory: Path, scale: float, text_length: int) -> Path:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(build_run, directory, scale, text_length).result()
    asyncio.run(measure_command([COMMAND, "analyze", directory], directory))
    return directory


def time_reports(directory: Path, scale: float) -> list[list[str]]:
    rows = []
    for options, page_pattern in (([], "report.html"), (["--problem", "imo-0"], "problems/*.html")):
        measured = asyncio.run(measure_command([COMMAND, "report", directory, *options], directory))
        page_mb = next(directory.glob(page_pattern)).stat().st_size / 1e6
        target = (
            format_verdict("30 s, 25 MB", measured.seconds <= 30 and page_mb <= 25)
            if scale == 1 and not options
            else ""
        )
        cells = [
            f"{measured.seconds:.1f}",
            f"{measured.cpu_seconds:.1f}",
            f"{measured.peak_mb:,.0f}",
            f"{page_mb:.1f}",
        ]
        rows.append([" ".join(["report", *options[:1], f"at scale {scale:g}"]), *cells, target])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1 is the paper's 6,468 groups")
    parser.add_argument("--text-length", type=int, default=4000, help="characters in a reply")
    options = parser.parse_args()
    rows = []
    for scale in (SMALL_SCALE, options.scale):
        with TemporaryDirectory() as temporary_directory:
            rows += time_reports(
                build_and_analyze(Path(temporary_directory, "run"), scale, options.text_length), scale
            )
    header = ["Synthetic run, 48 experiments", "Seconds", "CPU seconds", "Peak MB", "Page MB", "Target"]
    print_table(f"Report, with replies of {options.text_length:,} characters", header, rows)


if __name__ == "__main__":
    main()
