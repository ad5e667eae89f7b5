"""The client CPU, memory and disk cost of logprobs, on responses of 8,000 tokens."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import fetch_verified_stats, measure_generate, print_table, write_job, write_problems
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.protocol import CHARS_PER_TOKEN
from tts_async.simulator.server import serve_simulator
from tts_async.store.run import Run

TOKENS, SMALL_CALL_COUNT, LARGE_CALL_COUNT = 8000, 16, 80


async def measure_generation(calls: int, stream: bool, logprobs: bool) -> tuple[float, float, float]:
    """Return the CPU seconds, the peak MB and the size of the calls table in bytes."""
    behaviour = ModelBehaviour(reply_chars=TOKENS * CHARS_PER_TOKEN, context_length=10**6)
    settings = SimulatorSettings(default=behaviour, chunk_chars=CHARS_PER_TOKEN, chunks_per_write=8)
    async with serve_simulator(settings, ["m"]) as url:
        with TemporaryDirectory() as name:
            write_problems(directory := Path(name), calls)
            write_job(
                directory,
                url,
                {"method": "direct"},
                endpoint={"max_concurrency": SMALL_CALL_COUNT, "stream": stream},
            )
            job = directory / "job.toml"
            model_settings = "max_tokens = 16384" + "\nlogprobs = true" * logprobs
            job.write_text(job.read_text().replace("max_tokens = 8192", model_settings))
            measured = await measure_generate(directory)
            await fetch_verified_stats(url, calls)
            stored_count = (
                Run(directory / "run").calls().select("logprobs").collect()["logprobs"].list.len().sum()
            )
            if logprobs and stored_count < 0.95 * TOKENS * calls:
                raise SystemExit(f"Only {stored_count:,} logprobs were stored.")
            size = sum(path.stat().st_size for path in (directory / "run" / "calls").glob("*.parquet"))
    return measured.cpu_seconds, measured.peak_mb, size


async def main() -> None:
    rows = []
    for stream in (False, True):
        for logprobs in (False, True):
            (small_cpu, _, _), (large_cpu, peak_mb, size) = [
                await measure_generation(calls, stream, logprobs)
                for calls in (SMALL_CALL_COUNT, LARGE_CALL_COUNT)
            ]
            cells = (
                f"{1000 * (large_cpu - small_cpu) / (LARGE_CALL_COUNT - SMALL_CALL_COUNT):.1f}",
                f"{peak_mb:.0f}",
                f"{size / LARGE_CALL_COUNT / 1000:.1f}",
            )
            rows.append(["streamed" if stream else "not streamed", "yes" if logprobs else "no", *cells])
    print_table(
        f"Simulated replies of {TOKENS:,} tokens, {SMALL_CALL_COUNT} in flight. Start-up is subtracted.",
        ["Reply", "Logprobs", "CPU ms per call", "Peak MB", "KB stored per call"],
        rows,
    )


if __name__ == "__main__":
    asyncio.run(main())
