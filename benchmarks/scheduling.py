"""Finishing time on a server of limited capacity, compared with the lower bound and with batches."""

import argparse
import asyncio
import heapq
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.harness import (
    fetch_verified_stats,
    format_verdict,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.model import SimulatedModel
from tts_async.simulator.server import serve_simulator
from tts_async.store.run import Run

CAPACITY, SIGMA = 64, 1.0
SINGLE_MODEL, MIX = {"m": 1}, {"m": 1, "other": 1, "slow": 4}  # Relative median latencies.
CHAIN = {"method": "self_refine", "states": 30}
RSA = {"method": "rsa", "states": 5, "population": 12, "parents": 3}


@dataclass(frozen=True)
class Regime:
    label: str
    experiment: dict[str, object]
    relative_latencies: dict[str, int]
    trajectories: int
    calls_per_trajectory: int
    utilization: float = 1.0  # The approximate share of the time that this work can fill the server.

    def build_settings(self, seconds: float) -> SimulatorSettings:
        """Return simulator settings whose latencies give a lower bound of about `seconds`."""
        mean = math.exp(SIGMA**2 / 2) * sum(self.relative_latencies.values()) / len(self.relative_latencies)
        unit = self.utilization * seconds * CAPACITY / (self.trajectories * self.calls_per_trajectory * mean)
        models = {
            name: ModelBehaviour(latency=unit * factor, latency_sigma=SIGMA)
            for name, factor in self.relative_latencies.items()
        }
        return SimulatorSettings(capacity=CAPACITY, models=models)


# A barrier costs the wait for a batch's slowest call, which matters less the wider the batch and the fewer
# the steps. The bound is loosest where work and critical path are equal, since a scheduler cannot know which
# calls will be slow. The paper's RSA steps are 1,400 to 14,400 calls wide, on servers that take about 1,000.
REGIMES = (
    Regime("Chains, one model", CHAIN, SINGLE_MODEL, 256, 59),
    Regime("Chains, mix", CHAIN, MIX, 256, 59),
    Regime("Chains, mix, work near path", CHAIN, MIX, 128, 59),
    Regime("RSA, one model, narrow", RSA, SINGLE_MODEL, 8, 60, utilization=0.4),
    Regime("RSA, mix, narrow", RSA, MIX, 8, 60, utilization=0.4),
    Regime("RSA, mix, narrow, 10 states", RSA | {"states": 10}, MIX, 8, 120, utilization=0.4),
    Regime("RSA, mix, work near path", RSA, MIX, 32, 60),
    Regime("RSA, mix, wide", RSA, MIX, 128, 60),
)


@dataclass(frozen=True)
class Answer:
    problem: str
    step: int
    slot: int
    parents: list[int]
    calls: list[tuple[str, int]]  # The model and seed of each call, in order.


@dataclass(frozen=True)
class Result:
    regime: Regime
    settings: SimulatorSettings
    seconds: float
    startup_seconds: float
    answers: list[Answer]


def read_answers(run: Run) -> list[Answer]:
    position_columns = ["problem", "step", "slot"]
    calls = defaultdict(list)
    for *position, model, key in (
        run.calls().sort("call").select(*position_columns, "drawn", "key").collect().rows()
    ):
        calls[tuple(position)].append((model, key % 2**31))
    rows = run.answers().sort("step").select(*position_columns, "parents").collect().rows()
    return [Answer(*row, calls[row[:3]]) for row in rows]


def compute_work_and_critical_path(answers: list[Answer], settings: SimulatorSettings) -> tuple[float, float]:
    work, end_times = 0.0, {}
    for answer in answers:
        duration = sum(
            SimulatedModel(name, settings.get_behaviour(name)).sample_latency(seed)
            for name, seed in answer.calls
        )
        start_time = max(
            (end_times[answer.problem, answer.step - 1, slot] for slot in answer.parents), default=0.0
        )
        end_times[answer.problem, answer.step, answer.slot] = start_time + duration
        work += duration
    return work, max(end_times.values())


def simulate_ideal_scheduler(answers: list[Answer], settings: SimulatorSettings) -> float:
    """Return the finishing time of a scheduler with no overhead.

    It knows all model draws, parents and mean latencies, but no call's latency, and starts
    the longest expected chain first.
    """
    calls, children, last_calls = [], defaultdict(list), {}
    for answer in answers:
        parent_calls = [last_calls[answer.problem, answer.step - 1, slot] for slot in answer.parents]
        for name, seed in answer.calls:
            for parent in parent_calls:
                children[parent].append(len(calls))
            behaviour = settings.get_behaviour(name)
            calls.append(
                [len(parent_calls), behaviour.latency, SimulatedModel(name, behaviour).sample_latency(seed)]
            )
            parent_calls = [len(calls) - 1]
        last_calls[answer.problem, answer.step, answer.slot] = parent_calls[0]
    remaining_seconds = [0.0] * len(calls)
    for call in reversed(range(len(calls))):
        remaining_seconds[call] = calls[call][1] + max(
            (remaining_seconds[child] for child in children[call]), default=0.0
        )
    ready_calls = sorted(
        (-remaining_seconds[index], index) for index, call in enumerate(calls) if not call[0]
    )
    running = []
    now = 0.0
    while ready_calls or running:
        while ready_calls and len(running) < CAPACITY:
            call = heapq.heappop(ready_calls)[1]
            heapq.heappush(running, (now + calls[call][2], call))
        now, call = heapq.heappop(running)
        for child in children[call]:
            calls[child][0] -= 1
            if not calls[child][0]:
                heapq.heappush(ready_calls, (-remaining_seconds[child], child))
    return now


async def time_batched_baseline(answers: list[Answer], settings: SimulatorSettings) -> float:
    """Return the seconds for the same calls with a barrier after each state, without start-up or storage."""
    async with (
        serve_simulator(settings, list(settings.models)) as url,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as client,
    ):

        async def send_calls(answer: Answer) -> None:
            for model, seed in answer.calls:
                messages = [{"role": "user", "content": f"{answer.problem} {answer.step} {answer.slot}"}]
                body = {"model": model, "seed": seed, "messages": messages}
                async with client.post(f"{url}/chat/completions", json=body) as response:
                    await response.read()

        started = time.monotonic()
        for step in range(1, answers[-1].step + 1):
            await asyncio.gather(*(send_calls(answer) for answer in answers if answer.step == step))
        seconds = time.monotonic() - started
        await fetch_verified_stats(url, sum(len(answer.calls) for answer in answers))
    return seconds


async def time_generate(regime: Regime, settings: SimulatorSettings, limit: int) -> Result:
    models = list(regime.relative_latencies)
    async with serve_simulator(settings, models) as url:
        with TemporaryDirectory() as name:
            directory = Path(name)
            write_problems(directory, regime.trajectories)
            write_job(directory, url, regime.experiment, endpoint={"max_concurrency": limit}, models=models)
            measured = await measure_generate(directory)
            answers = read_answers(Run(directory / "run"))
        stats = await fetch_verified_stats(url, regime.trajectories * regime.calls_per_trajectory)
    if not math.isclose(stats.busy_seconds, compute_work_and_critical_path(answers, settings)[0]):
        raise SystemExit("The computed latencies differ from those that the server used.")
    return Result(regime, settings, measured.seconds, measured.get_startup_seconds(stats), answers)


async def format_row(result: Result) -> list[object]:
    work, path = compute_work_and_critical_path(result.answers, result.settings)
    bound = max(work / CAPACITY, path)
    batched_seconds = await time_batched_baseline(result.answers, result.settings)
    bound_ratio, speedup = result.seconds / bound, batched_seconds / result.seconds
    return [
        result.regime.label,
        sum(answer.step == 1 for answer in result.answers),
        *(
            f"{value:.1f}"
            for value in (work / CAPACITY, path, result.seconds, result.startup_seconds, batched_seconds)
        ),
        f"{simulate_ideal_scheduler(result.answers, result.settings) / bound:.2f}×",
        format_verdict(f"{bound_ratio:.2f}×", bound_ratio <= 1.15),
        format_verdict(f"{speedup:.2f}× of a possible {batched_seconds / bound:.2f}×", speedup >= 2),
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="about the lower bound of each regime")
    parser.add_argument("--max-concurrency", type=int, default=4 * CAPACITY, help="as set in the job")
    arguments = parser.parse_args()
    results = [
        await time_generate(regime, regime.build_settings(arguments.seconds), arguments.max_concurrency)
        for regime in REGIMES
    ]
    print_table(
        f"Seconds to finish on the simulator: capacity {CAPACITY}, "
        f"max_concurrency {arguments.max_concurrency}, log-normal latencies with sigma {SIGMA}. "
        "One of a mix's three models is four times as slow.",
        [
            *(
                "Regime",
                "Answers per step",
                "Work ÷ capacity",
                "Critical path",
                "generate",
                "Start-up",
                "Batches",
            ),
            *(
                "Ideal ÷ bound",
                "generate ÷ bound (at most 1.15×)",
                "Speedup over batches (at least 2×)",
            ),
        ],
        await asyncio.gather(*map(format_row, results)),  # The batches mostly wait, so they can overlap.
    )


if __name__ == "__main__":
    asyncio.run(main())
