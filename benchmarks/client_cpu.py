"""Client CPU per call, compared with other tools, and with 10,000 calls in flight."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    FOUR_KB,
    Measurement,
    fetch_verified_stats,
    format_verdict,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from benchmarks.peers.environments import PEERS
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.server import serve_simulator
from tts_async.simulator.traffic import ServerStats

IN_FLIGHT, HIGH_IN_FLIGHT = 1024, 10_000
SAMPLES_PER_PROBLEM = 50  # In the runs that compare the two concurrency limits.
TOOL_ROUNDS = 3
CALLS_PER_SECOND = 1000  # The simulated latency is set so that the concurrency limit allows this rate.

Client = Callable[[Path, str, int], Awaitable[Measurement]]


@dataclass(frozen=True)
class Trial:
    measured: Measurement
    server: ServerStats

    @property
    def ms_per_call(self) -> float:
        return 1000 * self.measured.cpu_seconds / self.server.answered

    def compute_marginal_ms(self, smaller_trial: Trial) -> float:
        extra_seconds = self.measured.cpu_seconds - smaller_trial.measured.cpu_seconds
        return 1000 * extra_seconds / (self.server.answered - smaller_trial.server.answered)


async def run_direct_job(directory: Path, url: str, in_flight: int, priced: bool = False) -> Measurement:
    write_job(directory, url, {"method": "direct"}, endpoint={"max_concurrency": in_flight}, priced=priced)
    return await measure_generate(directory)


async def run_parallel_job(directory: Path, url: str, in_flight: int) -> Measurement:
    write_job(
        directory,
        url,
        {"method": "parallel", "population": SAMPLES_PER_PROBLEM},
        endpoint={"max_concurrency": in_flight},
    )
    return await measure_generate(directory)


async def run_trial(client: Client, calls: int, in_flight: int, samples: int = 1) -> Trial:
    behaviour = ModelBehaviour(
        reply_chars=FOUR_KB, latency=in_flight / CALLS_PER_SECOND, latency_sigma=0.1, tool_rounds=TOOL_ROUNDS
    )
    async with serve_simulator(SimulatorSettings(default=behaviour), ["m"]) as url:
        with TemporaryDirectory() as name:
            write_problems(Path(name), calls // samples, FOUR_KB)
            measured = await client(Path(name), url, in_flight)
        return Trial(measured, await fetch_verified_stats(url, calls))


async def compare_with_peers(calls: int, slow_calls: int, names: list[str]) -> None:
    peers: dict[str, Client] = {}
    for peer in (peer for peer in PEERS if peer.name in names):
        if peer.has_interpreter():
            peers[peer.label] = peer.run
        else:
            print(f"Skipping {peer.label}: it needs {peer.python} on PATH.")
    own_clients: dict[str, Client] = {
        "tts-async": run_direct_job,
        "tts-async with a budget": partial(run_direct_job, priced=True),
    }
    sizes = {peer.label: slow_calls for peer in PEERS if peer.slow}
    cpu_ms, rows = {}, {}
    for label, client in (own_clients | peers).items():
        await run_trial(client, 8, 8)  # Installs, compiles and warms the file cache.
        size = sizes.get(label, calls)
        small, large = await run_trial(client, size // 4, IN_FLIGHT), await run_trial(client, size, IN_FLIGHT)
        cpu_ms[label] = large.ms_per_call, large.compute_marginal_ms(small)
        other_cells = (
            f"{large.measured.seconds:.0f}",
            f"{large.measured.peak_mb:.0f}",
            large.server.peak_concurrency,
        )
        rows[label] = [label, f"{size:,}", *(f"{ms:.2f}" for ms in cpu_ms[label]), *other_cells, ""]
    for label in own_clients if peers else ():
        ratios = [cpu_ms[label][kind] / min(cpu_ms[peer][kind] for peer in peers) for kind in (0, 1)]
        comparison = f"{ratios[0]:.2f} of the best peer ({ratios[1]:.2f} marginal); at most 0.5"
        rows[label][-1] = format_verdict(comparison, max(ratios) <= 0.5)
    print_table(
        f"Client CPU: distinct calls to the simulator, 4 KB each way, {IN_FLIGHT:,} in flight. "
        "The first figure includes start-up; the marginal one excludes the first quarter of the calls.",
        ["Client", "Calls", "CPU ms per call", "Marginal", "Seconds", "Peak MB", "Peak at server", "Target"],
        rows.values(),
    )


async def run_tool_job(directory: Path, url: str, in_flight: int) -> Measurement:
    experiment = {"method": f"{Path(__file__).with_name('tool_method.py')}:UseTool", "states": 1}
    write_job(directory, url, experiment, endpoint={"max_concurrency": in_flight})
    return await measure_generate(directory)


async def compare_tool_loops(calls: int) -> None:
    peer = next(peer for peer in PEERS if peer.name == "inspect-ai")
    clients: dict[str, Client] = {
        "tts-async": run_tool_job,
        peer.label: lambda directory, url, in_flight: peer.run(directory, url, in_flight, "tools"),
    }
    loop_size = TOOL_ROUNDS + 1
    calls -= calls % (4 * loop_size)
    cpu_ms = {}
    for label, client in clients.items():
        _, small, large = [  # The first trial installs, compiles and warms the file cache.
            await run_trial(client, size, min(IN_FLIGHT, size // loop_size), loop_size)
            for size in (loop_size, calls // 4, calls)
        ]
        cpu_ms[label] = large.ms_per_call, large.compute_marginal_ms(small)
    total, marginal = (own / other for own, other in zip(*cpu_ms.values(), strict=True))
    target = format_verdict(
        f"{total:.2f} ({marginal:.2f} marginal); at most 0.5", max(total, marginal) <= 0.5
    )
    print_table(
        f"Tool loop: {calls:,} simulated requests, in loops of {TOOL_ROUNDS} tool calls and an answer.",
        ["Client", "CPU ms per request", "Marginal", "Target"],
        [
            [label, *(f"{ms:.2f}" for ms in cpu_ms[label]), cell]
            for label, cell in zip(clients, (target, ""), strict=True)
        ],
    )


async def measure_high_concurrency(calls: int) -> None:
    calls -= calls % SAMPLES_PER_PROBLEM
    baseline, high = [
        await run_trial(run_parallel_job, calls, limit, SAMPLES_PER_PROBLEM)
        for limit in (IN_FLIGHT, HIGH_IN_FLIGHT)
    ]
    rows = [
        [
            result.server.peak_concurrency,
            result.server.received - calls,
            f"{result.measured.peak_mb:.0f}",
            f"{ms:.2f}",
        ]
        for result, ms in ((baseline, baseline.ms_per_call), (high, high.ms_per_call))
    ]
    ratio = high.ms_per_call / baseline.ms_per_call
    reached = high.server.peak_concurrency >= 0.95 * HIGH_IN_FLIGHT
    is_met = reached and high.server.received == calls and high.measured.peak_mb < 1000 and ratio <= 1.3
    target = format_verdict(f"CPU {ratio:.2f}×; at most 1.3×, no errors, under 1,000 MB", is_met)
    print_table(
        f"High concurrency: {calls:,} simulated calls, {SAMPLES_PER_PROBLEM} per problem, 4 KB each way.",
        ["max_concurrency", "Peak at server", "Retries", "Peak MB", "CPU ms per call", "Target"],
        [[IN_FLIGHT, *rows[0], ""], [HIGH_IN_FLIGHT, *rows[1], target]],
    )


async def main() -> None:
    names = [peer.name for peer in PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000, help="0 skips the comparison with peers")
    parser.add_argument("--slow-calls", type=int, default=4096, help="for the peers that take longest")
    parser.add_argument("--peers", nargs="*", choices=names, default=names)
    parser.add_argument("--crowd-calls", type=int, default=30_000, help="with 10,000 in flight; 0 skips it")
    parser.add_argument("--tool-calls", type=int, default=1024, help="requests in tool loops; 0 skips them")
    arguments = parser.parse_args()
    if arguments.calls:
        await compare_with_peers(arguments.calls, arguments.slow_calls, arguments.peers)
    if arguments.tool_calls:
        await compare_tool_loops(arguments.tool_calls)
    if arguments.crowd_calls:
        await measure_high_concurrency(arguments.crowd_calls)


if __name__ == "__main__":
    asyncio.run(main())
