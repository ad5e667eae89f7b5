"""A real vLLM's slot utilization, its GPU time compared with batches, and the accuracy of time estimates.

The scheduler and KV cache are vLLM's own. The forward pass is replaced, so GPU time is modelled.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import polars as pl

from benchmarks.harness import print_table, write_problems
from tests.real_servers import install, launch
from tts_async import open_run
from tts_async.config import resources
from tts_async.store import message_packing
from tts_async.store.status import read_status

SLOTS = 256
CACHES = {"large": 28_000, "tight": 4_000}  # Blocks of 16 tokens.
_JOB = """
endpoints.server.urls = ["http://localhost:8000/v1"]
models.m = {{ endpoint = "server", name = "m", max_tokens = 8192 }}
benchmarks.made = {{ path = "problems.jsonl", sample = {problems} }}
experiments = [
    {{ benchmarks = "made", models = "m", method = "self_refine", states = {states}, seeds = {seeds} }},
    {{ benchmarks = "made", models = "m", {other} }},
]
"""
JOBS = {
    "30 long chains": _JOB.format(
        problems=10, states=24, seeds=3, other='method = "parallel", population = 24, seeds = 3'
    ),
    "wide": _JOB.format(problems=40, states=8, seeds=4, other='method = "rsa", seeds = 1'),
}


class GpuUsage(NamedTuple):
    seconds: float
    slots: float  # The time-weighted mean in use.
    recomputed: int  # Tokens recomputed after preemptions.


def read_gpu_usage(trace: Path, started_at: float) -> GpuUsage:
    steps = pl.read_ndjson(trace).filter(pl.col("time") >= started_at)
    seconds = steps["seconds"].sum()
    return GpuUsage(seconds, (steps["seconds"] * steps["running"]).sum() / seconds, steps["recomputed"].sum())


def run_and_sample_estimates(job: Path, url: str, run_directory: Path) -> tuple[float, float]:
    """Return the estimated (median of three updates) and actual seconds left after a fifth of the run."""
    command = [sys.executable, "-m", "tts_async", "generate", job, "--endpoint", url, "--out", run_directory]
    estimates = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if (status := read_status(run_directory)) and status["state"] == "running":
                estimates[status["updated"]] = status["seconds_left"] or 0
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{job} exited with code {process.returncode}.")
    started_at, ended_at = min(estimates), max(estimates)
    sample_time = started_at + (ended_at - started_at) / 5
    return median(
        estimates[timestamp]
        for timestamp in sorted(estimates, key=lambda timestamp: abs(timestamp - sample_time))[:3]
    ), ended_at - sample_time


async def replay_in_batches(url: str, run_directory: Path) -> None:
    """Send the calls of a run again, in rounds. A round has the next call of every trajectory."""
    run = open_run(run_directory)
    calls = run.calls().collect()
    rounds = pl.struct("step", "call").rank("dense").over("method")
    calls = calls.with_columns(round=rounds).sort("round", "method", "problem", "seed", "slot")
    requests = zip(calls["round"], calls["key"], message_packing.unpack_messages(run, calls), strict=True)
    session_options = {
        "connector": aiohttp.TCPConnector(limit=0, force_close=True),
        "timeout": aiohttp.ClientTimeout(),
    }
    async with aiohttp.ClientSession(raise_for_status=True, **session_options) as http:

        async def send_request(key: int, messages: list) -> int:
            body = {
                "model": "alpha",
                "messages": [{"role": message.role, "content": message.content} for message in messages],
                "max_tokens": 2048,
            }
            # The salt prevents prefix cache hits on the first run's prompts.
            async with http.post(
                f"{url}/chat/completions", json=body | {"seed": key % 2**31, "cache_salt": "batches"}
            ) as response:
                return (await response.json())["usage"]["completion_tokens"]

        tokens = 0
        for _, batch in groupby(requests, key=lambda call: call[0]):
            tokens += sum(await asyncio.gather(*(send_request(key, messages) for _, key, messages in batch)))
    if tokens != calls["output_tokens"].sum():
        raise SystemExit("The batches received other responses than the run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="*", default=CACHES)
    install.install_vllm()
    rows = []
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_problems(directory, 40, 200)
        for cache in parser.parse_args().caches:
            jobs = {"wide": directory / "wide.toml"}
            if cache == "large":
                jobs = {
                    "jobs/vllm.toml": resources.JOBS_DIRECTORY / "vllm.toml",
                    "30 long chains": directory / "long.toml",
                } | jobs
            trace = directory / f"{cache}.jsonl"
            gpu = {"thinking": 0.5, "kv_blocks": CACHES[cache], "trace": str(trace)}
            with launch.make_vllm_server(directory / "log", "--reasoning-parser", "qwen3", **gpu) as server:
                url = server.wait_until_ready().url
                for name, job in jobs.items():
                    if name in JOBS:
                        job.write_text(JOBS[name])
                    run_directory, started_at = directory / f"{cache}-{job.stem}", time.time()
                    estimated_seconds, actual_seconds = run_and_sample_estimates(job, url, run_directory)
                    answers = f"{open_run(run_directory).open_table('answers').count_rows():,}"
                    rows.append(
                        [
                            name,
                            cache,
                            answers,
                            *_format_cells(read_gpu_usage(trace, started_at)),
                            f"{estimated_seconds:.0f} of {actual_seconds:.0f}",
                        ]
                    )
                    print(rows[-1], file=sys.stderr, flush=True)
                started_at = time.time()
                asyncio.run(replay_in_batches(url, run_directory))
                rows.append(
                    [
                        "wide, in batches",
                        cache,
                        answers,
                        *_format_cells(read_gpu_usage(trace, started_at)),
                        "",
                    ]
                )
    header = [
        "Job",
        "KV cache",
        "Answers",
        "Modelled GPU, s",
        "Slots in use",
        "Tokens recomputed",
        "Time left, s",
    ]
    print_table(f"A real vLLM with {SLOTS} slots and a modelled GPU", header, rows)


def _format_cells(gpu: GpuUsage) -> list[str]:
    return [f"{gpu.seconds:.1f}", f"{gpu.slots:.0f} ({gpu.slots / SLOTS:.0%})", f"{gpu.recomputed:,}"]


if __name__ == "__main__":
    main()
