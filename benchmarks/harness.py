"""Shared benchmark code: job files, measured subprocesses, simulator statistics and result tables."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from random import Random

import httpx
import orjson

from tts_async.simulator.text_generation import generate_filler
from tts_async.simulator.traffic import ServerStats

FOUR_KB = 4096


@dataclass(frozen=True)
class Measurement:
    started_at: float  # Unix time.
    seconds: float
    cpu_seconds: float  # User and system time of all threads and waited-for children.
    peak_mb: float
    written_mb: float = 0.0  # Written to files, in whole pages of the page cache.

    def get_startup_seconds(self, server: ServerStats) -> float:
        """Return the seconds from the start of the command until `server` received its first request."""
        assert server.first_request_at
        return server.first_request_at - self.started_at


async def measure_command(
    command: Sequence[str | Path], directory: Path, env: Mapping[str, str] | None = None
) -> Measurement:
    """Run `command` in `directory`, and return its time and memory.

    Linux initializes a child's peak memory to its parent's, so the calling process must stay small.
    """
    log = directory / "output.log"
    with log.open("wb") as output:
        started = time.time()
        process = subprocess.Popen(
            command, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        _, status, usage = await asyncio.to_thread(os.wait4, process.pid, 0)
    except BaseException:
        process.kill()
        raise
    seconds = time.time() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} exited with code {process.returncode}:\n{log.read_text()[-3000:]}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Measurement(
        started, seconds, usage.ru_utime + usage.ru_stime, peak_mb, usage.ru_oublock * 512 / 1e6
    )


async def measure_generate(directory: Path) -> Measurement:
    """Measure `tts-async generate` on `directory`/job.toml, with `directory`/run as its output."""
    command = Path(sys.executable).with_name("tts-async")
    return await measure_command([command, "generate", "job.toml", "--out", "run"], directory)


async def fetch_server_stats(url: str) -> ServerStats:
    async with httpx.AsyncClient(trust_env=False) as client:
        return ServerStats(**(await client.get(url.removesuffix("/v1") + "/stats")).json())


async def fetch_verified_stats(url: str, call_count: int) -> ServerStats:
    """Return the simulator's statistics. Exit unless it answered `call_count` calls exactly once each."""
    stats = await fetch_server_stats(url)
    if (stats.answered, stats.repeats) != (call_count, 0):
        raise SystemExit(f"Expected {call_count} distinct calls, but the server reports {stats}.")
    return stats


def write_problems(directory: Path, count: int, filler_chars: int = 0) -> None:
    rng = Random(0)
    with (directory / "problems.jsonl").open("wb") as file:
        for number in range(1, count + 1):
            question = f"What is {number} + 1? {generate_filler(filler_chars, rng)}".strip()
            file.write(
                orjson.dumps({"id": str(number), "question": question, "answer": str(number + 1)}) + b"\n"
            )


def write_job(
    directory: Path,
    url: str,
    experiment: Mapping[str, object],
    *,
    endpoint: Mapping[str, object],
    models: Sequence[str] = ("m",),
    priced: bool = False,
) -> None:
    """Write job.toml: `experiment` on problems.jsonl, with one seed. Several `models` form a uniform mix."""
    tables: dict[str, Mapping[str, object]] = {
        "[endpoints.server]": {"urls": [url], **endpoint},
        "[benchmarks.made]": {"path": "problems.jsonl"},
        "[[experiments]]": {
            "benchmarks": ["made"],
            "models": ["mix"] if models[1:] else models,
            **experiment,
        },
    }
    for name in models:
        tables[f"[models.{name}]"] = {"endpoint": "server", "name": name, "max_tokens": 8192}
        if priced:
            tables[f"[models.{name}.usd_per_million]"] = {"input": 0.1, "output": 0.5}
    if models[1:]:
        tables["[mixes.mix]"] = {"models": models}
    lines = ["seeds = 1", "budget_usd = 10000" if priced else ""]
    for heading, table in tables.items():
        lines += [heading, *(f"{key} = {orjson.dumps(value).decode()}" for key, value in table.items())]
    (directory / "job.toml").write_text("\n".join(lines))


def format_verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else 'MISSED'}"


def print_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{caption}\n")
    for row in chain([header, ["---"] * len(header)], rows):  # Each row is printed as soon as it is measured.
        print(f"| {' | '.join(map(str, row))} |", flush=True)
