"""Resuming a large run that was stopped with many unfinished chains."""

import argparse
import asyncio
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness import (
    FOUR_KB,
    fetch_verified_stats,
    format_verdict,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from tts_async.config.shard import Shard
from tts_async.config.simulator import SIMULATOR_HOST, ModelBehaviour, SimulatorSettings
from tts_async.simulator.server import serve_simulator
from tts_async.simulator.text_generation import generate_filler

STATES, IN_FLIGHT, BATCH_ROWS = 60, 1024, 32_000
CALLS_PER_CHAIN = 2 * STATES - 1
USAGE = {"input_tokens": 1024, "output_tokens": 1024, "cost": 0.0006, "latency": 1.0, "attempts": 1}


def draw_call_counts(calls: int) -> list[int]:
    """Return the stored calls per chain, about `calls` in total.

    The last chains stop at random in their second half, some directly after a critique.
    """
    rng = Random(0)
    unfinished_count = min(IN_FLIGHT, calls // CALLS_PER_CHAIN // 8 + 1)
    unfinished_counts = [rng.randrange(STATES, CALLS_PER_CHAIN) for _ in range(unfinished_count)]
    return [CALLS_PER_CHAIN] * -((sum(unfinished_counts) - calls) // CALLS_PER_CHAIN) + unfinished_counts


def iter_call_positions(call_counts: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the chain, step and call index of each row, with chains interleaved as in a real run."""
    for first in range(0, len(call_counts), IN_FLIGHT):
        for number in range(CALLS_PER_CHAIN):
            step, call = (1, 0) if number == 0 else divmod(number + 3, 2)
            yield from (
                (chain, step, call)
                for chain in range(first, len(call_counts))[:IN_FLIGHT]
                if number < call_counts[chain]
            )


def build_stopped_run(directory: Path, call_counts: list[int], shard: Shard | None = None) -> None:
    # Imported only in the builder process, so that the measuring process stays small.
    import polars as pl

    from tts_async.config.loader import load_job
    from tts_async.session.inputs import read_inputs
    from tts_async.session.manifest_update import update_manifest
    from tts_async.store.message_packing import compute_checksum
    from tts_async.store.schemas import EXPERIMENT_COLUMNS
    from tts_async.store.writer import RunWriter
    from tts_async.utils.hashing import compute_answer_key, compute_call_key, compute_trajectory_key

    job, rng = load_job(directory / "job.toml"), Random(0)
    (experiment,) = job.experiments
    trajectory_keys = [
        compute_trajectory_key(*experiment.label, str(chain + 1), 0) for chain in range(len(call_counts))
    ]
    constant_columns: dict[str, Any] = dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True)) | USAGE
    constant_columns |= {"seed": 0, "slot": 0, "stage": "generate", "drawn": "m", "host": SIMULATOR_HOST}
    constant_columns |= {"thinking": "", "finish_reason": "stop"}
    inputs = read_inputs(job, shard=shard)
    problem_ids = set(inputs.select_problem_ids(experiment.benchmark, [shard] if shard else []))
    positions = (
        position for position in iter_call_positions(call_counts) if str(position[0] + 1) in problem_ids
    )
    latest_texts: dict[int, str] = {}

    def make_response(chain: int, step: int, call: int) -> tuple[str, int | None]:
        """Return a text and, for a critique with no revision, the prompt checksum that a resume needs."""
        checksum = None
        if not call and call_counts[chain] == 2 * step - 2:
            question = inputs.problems[experiment.benchmark][chain].question
            checksum = compute_checksum(
                inputs.prompts.render_messages(
                    "critique", {"question": question, "answer": latest_texts[chain]}
                )
            )
        latest_texts[chain] = generate_filler(FOUR_KB, rng)
        return latest_texts[chain], checksum

    with RunWriter(directory / "run") as writer:
        update_manifest(writer, inputs, generating=True)
        while batch := list(islice(positions, BATCH_ROWS)):
            texts, checksums = zip(*(make_response(*position) for position in batch), strict=True)
            rows = pl.DataFrame(
                {
                    "key": [
                        compute_call_key(trajectory_keys[chain], step, 0, call) for chain, step, call in batch
                    ],
                    "answer": [
                        compute_answer_key(trajectory_keys[chain], step, 0) for chain, step, _ in batch
                    ],
                    "problem": [str(chain + 1) for chain, _, _ in batch],
                    "step": [step for _, step, _ in batch],
                    "call": [call for _, _, call in batch],
                    "role": [
                        "answer" if step == 1 else ("critique", "revise")[call] for _, step, call in batch
                    ],
                    "parents": [[0] if step > 1 else [] for _, step, _ in batch],
                    "text": texts,
                    "prompt_crc": pl.Series(checksums, dtype=pl.Int64),
                }
            ).with_columns(
                reservation="key", **{name: pl.lit(value) for name, value in constant_columns.items()}
            )
            writer.extend("reservations", rows.select("key", usd=0.005))
            writer.extend("calls", rows)
            writer.extend(
                "answers",
                rows.filter(pl.col("role") != "critique").with_columns(call_key="key", key="answer"),
            )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--calls", type=int, default=1_000_000, help="stored calls; a million take 1 GB of disk"
    )
    call_counts = draw_call_counts(parser.parse_args().calls)
    remaining_count = CALLS_PER_CHAIN * len(call_counts) - sum(call_counts)
    async with serve_simulator(SimulatorSettings(default=ModelBehaviour(reply_chars=FOUR_KB)), ["m"]) as url:
        with TemporaryDirectory() as name:
            directory, experiment = Path(name), {"method": "self_refine", "states": STATES}
            write_problems(directory, len(call_counts))
            write_job(directory, url, experiment, endpoint={"max_concurrency": IN_FLIGHT}, priced=True)
            with ProcessPoolExecutor(1, get_context("spawn")) as builder:
                builder.submit(build_stopped_run, directory, call_counts).result()
            measured = await measure_generate(directory)
            sizes = [path.stat().st_size for path in (directory / "run").rglob("*") if path.is_file()]
        stats = await fetch_verified_stats(url, remaining_count)
    startup_seconds = measured.get_startup_seconds(stats)
    print_table(
        f"Resuming on the simulator: {sum(call_counts):,} calls of 4 KB stored under a budget "
        f"({sum(sizes) / 1e6:,.0f} MB, just written), "
        f"{sum(count < CALLS_PER_CHAIN for count in call_counts):,} unfinished chains. "
        f"It made exactly the {remaining_count:,} remaining calls.",
        ["Measure", "Result", "Target"],
        [
            [
                "Seconds to the first request",
                f"{startup_seconds:.1f}",
                format_verdict("within 10", startup_seconds <= 10),
            ],
            [
                "Peak MB, to the end",
                f"{measured.peak_mb:.0f}",
                format_verdict("under 1,000", measured.peak_mb < 1000),
            ],
            ["Files", len(sizes), format_verdict("at most 1,000", len(sizes) <= 1000)],
        ],
    )


if __name__ == "__main__":
    asyncio.run(main())
