"""Responses of realistic length: memory with 1,024 in flight, and write amplification."""

import asyncio
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    fetch_verified_stats,
    format_verdict,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.server import serve_simulator
from tts_async.simulator.text_generation import generate_filler

REPLY_CHARS, IN_FLIGHT, SLOW_RATE = 85_000, 1024, 1.4
REPLY_SHAPES = {
    "all text": {"reply_chars": REPLY_CHARS},
    "mostly thinking": {"reply_chars": 5000, "thinking_chars": REPLY_CHARS - 5000},
}
# Each method's sizes, problem count and calls per problem. The problems exceed the concurrency limit.
METHODS = {
    "self_refine": ({"states": 3}, 4000, 5),
    "reasoning_cache": ({"states": 3}, 4000, 5),
    "rsa": ({"states": 3, "population": 12, "parents": 3}, 500, 36),
}


async def measure_generation(
    experiment: dict[str, object],
    problems: int,
    calls: int,
    in_flight: int,
    behaviour: ModelBehaviour,
    stream: bool,
) -> tuple[float, float, float, int]:
    """Return peak MB, CPU ms per call, bytes written per byte stored, and peak concurrency at the server."""
    async with serve_simulator(SimulatorSettings(default=behaviour, chunk_chars=2048), ["m"]) as url:
        with TemporaryDirectory() as name:
            write_problems(directory := Path(name), problems)
            write_job(directory, url, experiment, endpoint={"max_concurrency": in_flight, "stream": stream})
            job = directory / "job.toml"
            job.write_text(job.read_text().replace("max_tokens = 8192", "max_tokens = 32768"))
            measured = await measure_generate(directory)
            stored_mb = sum(path.stat().st_size for path in (directory / "run").rglob("*.parquet")) / 1e6
        server = await fetch_verified_stats(url, calls)
    return (
        measured.peak_mb,
        1000 * measured.cpu_seconds / calls,
        measured.written_mb / stored_mb,
        server.peak_concurrency,
    )


def measure_late_write_amplification() -> float:
    """Return bytes written per byte stored, once parts have their maximum size. Syncs follow `SLOW_RATE`."""
    import psutil

    from tts_async.store import layout
    from tts_async.store.append_table import AppendTable
    from tts_async.store.schemas import APPEND_TABLES
    from tts_async.store.writer import SYNC_SECONDS

    with TemporaryDirectory() as name:
        directory, rng, process = Path(name), Random(0), psutil.Process()
        with layout.PartWriter(layout.get_part_path(directory, 400), APPEND_TABLES["calls"]):
            pass
        table, before = AppendTable(directory, APPEND_TABLES["calls"]), process.io_counters().write_bytes
        for key in range(4000):
            table.append({"key": key, "text": generate_filler(REPLY_CHARS, rng)})
            if key % round(SLOW_RATE * SYNC_SECONDS) == 0:
                table.make_durable()
        table.close()
        return (process.io_counters().write_bytes - before) / sum(
            path.stat().st_size for path in layout.list_parts(directory)
        )


async def main() -> None:
    rows = []
    for method, shape, stream in [
        ("self_refine", "all text", False),
        ("reasoning_cache", "mostly thinking", True),
        ("rsa", "mostly thinking", False),
        ("rsa", "all text", False),
    ]:
        sizes, problems, calls = METHODS[method]
        behaviour = ModelBehaviour(latency=6, latency_sigma=0.5, context_length=10**6, **REPLY_SHAPES[shape])
        peak_mb, cpu_ms, _, peak_concurrency = await measure_generation(
            {"method": method, **sizes}, problems, problems * calls, IN_FLIGHT, behaviour, stream
        )
        target = format_verdict("under 1,000", peak_mb < 1000)
        rows.append(
            [
                method,
                shape + ", streamed" * stream,
                peak_concurrency,
                f"{cpu_ms:.1f}",
                f"{peak_mb:.0f}",
                target,
            ]
        )
    print_table(
        f"Replies of {REPLY_CHARS // 1000} KB from the simulator, up to {IN_FLIGHT:,} in flight.",
        ["Method", "Replies", "Peak at server", "CPU ms per call", "Peak MB", "Target"],
        rows,
    )

    behaviour = ModelBehaviour(latency=10, latency_sigma=0.5, **REPLY_SHAPES["mostly thinking"])
    early_ratio = (
        await measure_generation({"method": "direct"}, 200, 200, round(10 * SLOW_RATE), behaviour, False)
    )[2]
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        late_ratio = process.submit(measure_late_write_amplification).result()
    print_table(
        f"Bytes written per byte of Parquet stored, at {SLOW_RATE} such replies per second.",
        ["When", "Bytes", "Target"],
        [
            [phase, f"{ratio:.1f}", format_verdict("at most 5", ratio <= 5)]
            for phase, ratio in (("From the start", early_ratio), ("Late in a run", late_ratio))
        ],
    )


if __name__ == "__main__":
    asyncio.run(main())
