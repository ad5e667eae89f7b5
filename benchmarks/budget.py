"""The budget against a mock provider's own bill, and the isolation of one failing problem or client.

Each seeded trial draws a provider, response lengths and interruptions for a job that needs more than its
budget. The commands are real processes, and the signals are real.
"""

import argparse
import asyncio
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.harness import format_verdict, print_table, write_problems
from benchmarks.isolation import measure_isolation
from benchmarks.mock_provider import (
    INPUT_PRICE,
    MAX_TOKENS,
    OUTPUT_PRICE,
    PROVIDER_KINDS,
    BillingProvider,
    ProviderKind,
    serve_handler,
    start_command,
    wait_for_exit,
)
from tts_async.commands.status import get_run_status
from tts_async.store.run import Run

SCENARIOS = ("undisturbed", "one kill", "signals", "shards", "two jobs")
_MAX_PROMPT_OVERHEAD = 1024  # Tokens of instructions and chat template that a request's worst case includes.


@dataclass(frozen=True)
class Trial:
    seed: int
    kind: ProviderKind
    scenario: str
    lengths: str
    budget_usd: float


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    bill_usd: float
    stored_usd: float  # The cost of the responses that the run contains.
    # After one kill: the fraction of the budget that was unspent at the kill and was not written off.
    usable_fraction: float | None


def draw_trial(seed: int) -> Trial:
    """Return trial `seed`. Every 25 consecutive seeds cover each pair of a provider and a scenario."""
    rng, kinds = Random(seed), list(PROVIDER_KINDS.values())
    kind = kinds[seed % len(kinds)]
    scenario = SCENARIOS[(seed + seed // len(kinds)) % len(SCENARIOS)]
    lengths = "long tail"
    if scenario not in ("undisturbed", "one kill"):
        lengths = rng.choice(["long tail", "maximum", "short, then maximum"])
    input_usd = (kind.question_length + _MAX_PROMPT_OVERHEAD) * INPUT_PRICE * kind.cache_write_factor
    worst_case_usd = (input_usd + kind.max_output_tokens * OUTPUT_PRICE) / 1e6
    return Trial(seed, kind, scenario, lengths, worst_case_usd / rng.choice([0.05, rng.uniform(0.02, 0.05)]))


def write_trial_job(path: Path, trial: Trial, url: str, experiment: str) -> None:
    dialect = f'dialect = "{trial.kind.dialect}"' if trial.kind.dialect else ""
    path.write_text(f"""
budget_usd = {trial.budget_usd}
seeds = 1
benchmarks.made.path = "problems.jsonl"
experiments = [{{ benchmarks = "made", models = "m", {experiment} }}]
[endpoints.server]
urls = ["{url}"]
max_concurrency = 64
{dialect}
[models.m]
endpoint = "server"
name = "{trial.kind.model}"
max_tokens = {MAX_TOKENS}
usd_per_million = {{ input = {INPUT_PRICE}, output = {OUTPUT_PRICE} }}
""")


def read_stored_cost(run_directory: Path) -> float:
    return float(Run(run_directory).calls().select("cost").sum().collect().item() or 0.0)


async def run_trial(trial: Trial, directory: Path) -> Outcome:
    """Run the commands of `trial` in the new `directory`, until the budget is exhausted."""
    rng, length_rng = Random(f"signals {trial.seed}"), Random(f"lengths {trial.seed}")

    def draw_fraction(index: int) -> float:
        if trial.lengths == "long tail":
            return 0.1 * length_rng.lognormvariate(0, 1.2)
        return 0.02 if trial.lengths == "short, then maximum" and index < 24 else 1.0

    async def run_command(command: str, signal_number: int = 0, exit_codes: Sequence[int] = (3,)) -> None:
        """Run `command`. Send `signal_number` once it has been billed a random share of the budget."""
        threshold_usd = sum(provider.costs) + trial.budget_usd * 0.6 * rng.random() ** 2
        async with start_command(directory, command) as process:

            def send_signal() -> None:
                if signal_number and process.pid and sum(provider.costs) >= threshold_usd:
                    provider.on_request = lambda: None
                    os.kill(process.pid, signal_number)

            provider.on_request = send_signal
            exit_code = await wait_for_exit(process)
            provider.on_request = lambda: None
        if exit_code not in (*exit_codes, *((-signal_number, 128 + signal_number) if signal_number else ())):
            log = (directory / "stderr.log").read_text()[-3000:]
            raise RuntimeError(f"{trial}: `{command}` exited with code {exit_code}:\n{log}")

    directory.mkdir()
    write_problems(directory, 600, trial.kind.question_length)
    provider = BillingProvider(trial.kind, draw_fraction, 0.03 if trial.scenario == "signals" else 0.0)
    signals = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
    generate, usable_fraction = "generate job.toml --out run", None
    async with serve_handler(provider.handle_request) as url:
        write_trial_job(directory / "job.toml", trial, url, 'method = "parallel", population = 4')
        if trial.scenario == "one kill":
            await run_command(generate, signal.SIGKILL)
            unspent_usd = trial.budget_usd - read_stored_cost(directory / "run")
        elif trial.scenario == "signals":
            for _ in range(rng.randint(2, 3)):
                await run_command(generate, rng.choice(signals))
        elif trial.scenario == "two jobs":
            write_trial_job(directory / "other.toml", trial, url, 'method = "self_refine", states = 2')
            await run_command("generate other.toml --out run", rng.choice(signals))
        elif trial.scenario == "shards":
            await run_command("generate job.toml --shard 1/2 --out first", rng.choice(signals))
            await run_command("generate job.toml --shard 2/2 --out second")
            await run_command("merge first second --out run", exit_codes=[0])
        await run_command(generate)
        if trial.scenario == "shards":
            await run_command("generate job.toml --shard 1/2 --out first", exit_codes=[2, 3])
        if trial.scenario == "one kill":
            usable_fraction = 1 - get_run_status(directory / "run")["spend"]["unconfirmed_usd"] / unspent_usd
    return Outcome(trial, sum(provider.costs), read_stored_cost(directory / "run"), usable_fraction)


def summarize_outcomes(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, int, str, str, str]]:
    """Yield a row for each measure: its name, trial count, worst and median values, and verdict."""

    def build_row(
        name: str, values: list[float], target: str, minimum: float
    ) -> tuple[str, int, str, str, str]:
        verdict = format_verdict(target, min(values) >= minimum)
        return name, len(values), f"{min(values):.1%}", f"{median(values):.1%}", verdict

    ratios = [outcome.bill_usd / outcome.trial.budget_usd for outcome in outcomes]
    verdict = format_verdict("at most 1", max(ratios) <= 1)
    yield "Bill ÷ budget", len(ratios), f"{max(ratios):.3f}", f"{median(ratios):.3f}", verdict
    used = {
        scenario: [
            outcome.stored_usd / outcome.trial.budget_usd
            for outcome in outcomes
            if outcome.trial.scenario == scenario
        ]
        for scenario in SCENARIOS
    }
    yield build_row("Budget used by a job that needs more", used["undisturbed"], "at least 90%", 0.9)
    usable = [outcome.usable_fraction for outcome in outcomes if outcome.usable_fraction is not None]
    yield build_row("Unspent budget still usable after one SIGKILL", usable, "at least two thirds", 2 / 3)
    yield build_row(
        "Budget that bought responses despite one SIGKILL", used["one kill"], "at least two thirds", 2 / 3
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--skip-isolation", action="store_true")
    arguments = parser.parse_args()
    rows: list[tuple[str, int, str, str, str]] = []
    with TemporaryDirectory() as directory:
        semaphore = asyncio.Semaphore(4)

        async def run_seed(seed: int) -> Outcome:
            async with semaphore:
                return await run_trial(draw_trial(seed), Path(directory, str(seed)))

        if arguments.trials:
            rows += summarize_outcomes(await asyncio.gather(*map(run_seed, range(arguments.trials))))
        if not arguments.skip_isolation:
            rows += await measure_isolation(Path(directory))
    caption = "Mock providers. One request's worst case is 2% to 5% of the budget."
    print_table(caption, ["Measure", "Trials", "Worst", "Median", "Target"], rows)
    if any("MISSED" in row[-1] for row in rows):
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    asyncio.run(main())
