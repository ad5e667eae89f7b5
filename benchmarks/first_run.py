"""Time the job of `make run-all` on the real small models, at a baseline commit and in the working tree."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.harness import Measurement, format_verdict, measure_command, print_table
from benchmarks.source_trees import REPOSITORY, export_commit, prepare_source_tree
from tts_async.config.loader import load_job
from tts_async.models.local.main import download_models
from tts_async.store.run import open_run

BASELINE_COMMIT = "a69b1bc"  # The last commit whose local jobs ran without quantization.
CALL_POSITION = ("method", "model", "problem", "seed", "step", "slot", "role", "drawn")


@contextmanager
def open_source_trees(description: str) -> Iterator[dict[str, Path]]:
    """Download the models, and yield the baseline's source tree and the working tree by their labels."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--baseline", default=BASELINE_COMMIT, metavar="COMMIT")
    commit = parser.parse_args().baseline
    download_models(model.name for model in load_job(REPOSITORY / "jobs/local.toml").models.values())
    with TemporaryDirectory() as baseline_tree:
        export_commit(commit, Path(baseline_tree))
        yield {commit: Path(baseline_tree), "working tree": REPOSITORY}


def run_command(tree: Path, directory: Path, *arguments: str | Path) -> Measurement:
    """Run `tts-async arguments` in `directory`, with the code in `tree` and the downloaded models."""
    environment = prepare_source_tree(tree) | {"HF_HUB_OFFLINE": "1"}
    return asyncio.run(
        measure_command([sys.executable, "-m", "tts_async", *arguments], directory, environment)
    )


def time_first_run(tree: Path) -> tuple[float, pl.DataFrame]:
    """Return the seconds from the command to its report, and the calls that it made."""
    with TemporaryDirectory() as directory:
        measured = run_command(tree, Path(directory), "run", tree / "jobs/local.toml", "--out", "run")
        calls = open_run(Path(directory, "run")).calls()
        return measured.seconds, calls.select(*CALL_POSITION, "input_tokens", "output_tokens").collect()


def main() -> None:
    with open_source_trees(__doc__) as trees:
        results = {label: time_first_run(tree) for label, tree in trees.items()}
    rows = [
        [label, f"{seconds:.0f}", calls.height, calls["input_tokens"].sum(), calls["output_tokens"].sum()]
        for label, (seconds, calls) in results.items()
    ]
    header = ["Code", "Seconds", "Calls", "Input tokens", "Output tokens"]
    print_table("`tts-async run jobs/local.toml`, with the models already downloaded", header, rows)
    (baseline_seconds, baseline_calls), (seconds, calls) = results.values()
    if sorted(calls.select(CALL_POSITION).rows()) != sorted(baseline_calls.select(CALL_POSITION).rows()):
        raise SystemExit("The two runs made different calls, so their times are not comparable.")
    ratio = seconds / baseline_seconds
    print(f"\nTime ratio: {ratio:.2f}. {format_verdict('At most 0.5', ratio <= 0.5)}")


if __name__ == "__main__":
    main()
