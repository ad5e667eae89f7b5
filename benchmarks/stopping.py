"""`stop = "agreement"` on recorded samples of real models, and whether a mix of them beats its best member.

The samples are those of Komiyama et al., "Best-of-Infinity" (ICLR 2026): `boinf/jsonl` of
github.com/jkomiyama/BoInf-code-publish. Each is a final answer and its tokens.
The rule was chosen on AIME 2025 alone.
"""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import orjson
import polars as pl
from aiohttp import web
from numpy.typing import NDArray
from scipy.special import betainc
from scipy.stats import sem, t

from benchmarks.harness import format_verdict, measure_command, measure_generate, print_table
from tts_async import open_run
from tts_async.datasets.problem import Problem
from tts_async.methods.method import Reply
from tts_async.methods.stopping_rules import compute_next_checkpoint, is_vote_decided
from tts_async.pipeline.grading.final_answer_extractor import open_extractor
from tts_async.utils.hashing import compute_call_key, compute_trajectory_key, stable_hash

DATA = Path(__file__).parents[2] / "shared/data/best_of_infinity"
POPULATION = 60
# Random orders of each problem's samples: for the curves, and the first of those for `generate`.
ORDERS, GENERATED_TRAJECTORIES = 200, 12_000
NO_VOTE = -1
# Latency is proportional to length, so that short replies arrive first, as on a real server.
SECONDS_PER_TOKEN = 1e-6

Array = NDArray[Any]
Rule = Callable[[int, int, int], bool]


@dataclass(frozen=True)
class Samples:
    """One model's samples for one problem."""

    gold: str
    texts: list[str]
    tokens: Array
    votes: Array  # Final answers, numbered as the grader groups them. The correct one is 0.


Recorded = dict[str, list[Samples]]  # By model, in the order of the problems.


async def read_samples(files: Sequence[Path], prefix: str) -> Recorded:
    recorded: Recorded = {}
    numbers: dict[int, dict[str | None, int]] = {}
    async with open_extractor(on_failure=None) as extractor:
        for file in files:
            rows = sorted(
                map(orjson.loads, file.read_bytes().splitlines()),
                key=lambda format_cells: format_cells["problem_num"],
            )
            for index, format_cells in enumerate(rows):
                problem = Problem("b", str(index), f"Problem #{index}#", str(format_cells["gold_answer"]))
                vote = partial(extractor.read_vote, "auto", problem)
                texts = [_format_reply(final) for final, _ in format_cells["all_answers"]]
                canonical_forms = {text: await vote(Reply(text)) for text in dict.fromkeys(texts)}
                gold = await vote(Reply(_format_reply(format_cells["gold_answer"])))
                vote_numbers = numbers.setdefault(index, {None: NO_VOTE, gold: 0})
                if vote_numbers.get(gold) != 0:
                    raise SystemExit(f"{file} has another gold answer to problem {index} than the others.")
                votes = np.array(
                    [vote_numbers.setdefault(canonical_forms[text], len(vote_numbers) - 1) for text in texts]
                )
                tokens = np.array([count for _, count in format_cells["all_answers"]])
                model = file.stem.removeprefix(prefix)
                recorded.setdefault(model, []).append(
                    Samples(str(format_cells["gold_answer"]), texts, tokens, votes)
                )
    return recorded


def _format_reply(final: object) -> str:
    return "I could not finish." if final in (None, "", "None") else f"The answer is \\boxed{{{final}}}."


def draw_sample_orders(model: str, problem: int, samples: Samples) -> Array:
    rng = np.random.default_rng(stable_hash(model, problem))
    return rng.permuted(np.tile(np.arange(len(samples.texts)), (ORDERS, 1)), axis=1)


class Counts(NamedTuple):
    """Arrays indexed by problem, model, order and sample count."""

    leader: Array
    runner_up: Array
    accuracy: Array  # Tied answers share it.
    tokens: Array


def compute_running_counts(votes: Array, tokens: Array) -> Counts:
    counts = (votes[..., None] == np.union1d(votes[votes > 0], [0, votes.max() + 2])).cumsum(
        -2, dtype=np.int16
    )
    runner_up, leader = np.moveaxis(np.sort(counts)[..., -2:], -1, 0)
    tied = (counts == leader[..., None]).sum(-1)
    accuracy = ((counts[..., 0] == leader) & (leader > 0)) / tied
    return Counts(
        leader.copy(), runner_up.copy(), accuracy.astype(np.float32), tokens.cumsum(-1, dtype=np.int32)
    )


def compute_all_counts(recorded: Recorded) -> Counts:
    results = []
    for problem, model in product(range(problems := len(next(iter(recorded.values())))), recorded):
        order = draw_sample_orders(model, problem, samples := recorded[model][problem])[:, :POPULATION]
        results.append(compute_running_counts(samples.votes[order], samples.tokens[order]))
    return Counts(
        *(
            np.reshape(part, (problems, len(recorded), ORDERS, POPULATION))
            for part in zip(*results, strict=True)
        )
    )


@cache
def make_beta_rule(confidence: float) -> Rule:
    """Return Adaptive-Consistency's rule (Aggarwal et al., 2023): stop once the leader has `confidence`."""
    return cache(lambda leader, runner_up, _: bool(betainc(runner_up + 1, leader + 1, 0.5) >= confidence))


def make_majority_rule(size: int) -> Rule:
    return lambda leader, runner_up, samples: samples >= size


def replay_rule(counts: Counts, rule: Rule, next_checkpoint: Callable[[int], int]) -> tuple[Array, Array]:
    """Return each trajectory's sample and wave counts. A wave ends where `rule` could first stop."""

    @cache
    def find_wave_end(leader: int, runner_up: int, samples: int) -> int:
        checkpoint = 1
        while checkpoint < POPULATION and (
            checkpoint < samples or not rule(leader + checkpoint - samples, runner_up, checkpoint)
        ):
            checkpoint = next_checkpoint(checkpoint)
        return min(checkpoint, POPULATION)

    ends = np.zeros((POPULATION + 1,) * 3, np.intp)
    for index in np.ndindex(ends.shape):
        ends[index] = find_wave_end(*index) if index[1] <= index[0] <= index[2] - index[1] else 0
    samples = np.full(counts.leader.shape[:-1], ends[0, 0, 0])
    waves = np.ones_like(samples)
    while True:
        next_samples = ends[_take_at(counts.leader, samples), _take_at(counts.runner_up, samples), samples]
        if (next_samples == samples).all():
            return samples, waves
        samples, waves = next_samples, waves + (next_samples > samples)


def _take_at(grid: Array, samples: Array) -> Array:
    return np.take_along_axis(grid, samples[..., None] - 1, -1)[..., 0]


def format_points(by_problem: Array) -> str:
    """Return the mean of `by_problem` and its 95% t interval, in percentage points."""
    margin = sem(by_problem) * t.ppf(0.975, len(by_problem) - 1)
    return f"{100 * by_problem.mean():+.2f} ± {100 * margin:.2f}"


class RuleResult(NamedTuple):
    tokens: float  # As a share of the full vote's.
    lost: Array  # Accuracy, by problem.
    samples: Array
    waves: Array

    def format_cells(self) -> list[str]:
        wave_cells = (
            f"{self.waves.mean():.1f}",
            f"{np.quantile(self.waves, 0.99):.0f}",
            f"{self.waves.max()}",
        )
        return [f"{self.tokens:.1%}", format_points(self.lost), f"{self.samples.mean():.1f}", *wave_cells]


def evaluate_rule(
    counts: Counts, rule: Rule, next_checkpoint: Callable[[int], int] = lambda checkpoint: checkpoint + 1
) -> RuleResult:
    samples, waves = replay_rule(counts, rule, next_checkpoint)
    lost = (counts.accuracy[..., -1] - _take_at(counts.accuracy, samples)).mean((1, 2))
    return RuleResult(
        _take_at(counts.tokens, samples).sum() / counts.tokens[..., -1].sum(), lost, samples, waves
    )


@asynccontextmanager
async def serve_recorded_samples(recorded: Recorded, seeds: int) -> AsyncIterator[str]:
    """Yield the URL of a server that answers each call with the sample at its position in its order."""

    @cache
    def map_seeds_to_samples(model: str, problem: int) -> dict[int, int]:
        order = draw_sample_orders(model, problem, recorded[model][problem]).tolist()
        keys = [
            compute_trajectory_key("b", "parallel", "stop=agreement", model, str(problem), index)
            for index in range(seeds)
        ]
        return {
            compute_call_key(key, 1, slot, 0) % 2**31: order[seed][slot]
            for seed, key in enumerate(keys)
            for slot in range(POPULATION)
        }

    async def handle_request(request: web.BaseRequest) -> web.Response:
        if request.method == "GET":
            return web.json_response({"data": [{"id": name} for name in recorded]})
        body = orjson.loads(await request.read())
        problem = int(body["messages"][0]["content"].split("#")[1])
        samples = recorded[body["model"]][problem]
        drawn = map_seeds_to_samples(body["model"], problem)[body["seed"]]
        await asyncio.sleep(SECONDS_PER_TOKEN * (tokens := int(samples.tokens[drawn])))
        choice = {"message": {"content": samples.texts[drawn]}, "finish_reason": "stop"}
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}}
        )

    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def run_commands(recorded: Recorded, seeds: int) -> tuple[Array, int, float]:
    """Run `generate` and `analyze`. Return the samples per trajectory, output tokens and mean accuracy."""
    async with serve_recorded_samples(recorded, seeds) as url:
        with TemporaryDirectory() as name:
            directory, first = Path(name), next(iter(recorded.values()))
            rows = (
                {"id": str(index), "question": f"Problem #{index}#", "answer": samples.gold}
                for index, samples in enumerate(first)
            )
            (directory / "problems.jsonl").write_bytes(b"\n".join(map(orjson.dumps, rows)))
            lines = [
                f"seeds = {seeds}",
                f'endpoints.e.urls = ["{url}"]',
                'benchmarks.b.path = "problems.jsonl"',
            ]
            lines += (
                f'models."{model}" = {{ endpoint = "e", name = "{model}", max_tokens = 200000 }}'
                for model in recorded
            )
            lines += [
                "[[experiments]]",
                'benchmarks = "b"',
                f"models = {list(recorded)}",
                'method = "parallel"',
            ]
            (directory / "job.toml").write_text(
                "\n".join([*lines, f"population = {POPULATION}", 'stop = "agreement"'])
            )
            await measure_generate(directory)
            await measure_command([sys.executable, "-m", "tts_async", "analyze", "run"], directory)
            run = open_run(directory / "run")
            calls = run.calls().group_by(
                pl.col("problem").cast(int), pl.col("model").cast(pl.Enum(list(recorded))), "seed"
            )
            totals = (
                calls.agg(pl.len(), pl.col("output_tokens").sum()).sort("problem", "model", "seed").collect()
            )
            accuracy = run.metrics().filter(metric="accuracy")["value"].to_numpy().mean()
    return totals["len"].to_numpy().reshape(len(first), -1, seeds), sum(totals["output_tokens"]), accuracy


async def report_stopping(name: str, recorded: Recorded) -> None:
    counts = compute_all_counts(recorded)
    seeds = min(ORDERS, max(1, GENERATED_TRAJECTORIES // counts.leader[..., 0, 0].size))
    generated_counts = Counts(*(part[:, :, :seeds] for part in counts))
    expected = evaluate_rule(generated_counts, is_vote_decided, compute_next_checkpoint)
    samples, tokens, accuracy = await run_commands(recorded, seeds)
    if not np.array_equal(samples, expected.samples):
        raise SystemExit(
            f"generate and the replay differ in {(samples != expected.samples).sum()} trajectories."
        )
    share, full = tokens / generated_counts.tokens[..., -1].sum(), generated_counts.accuracy[..., -1].mean()
    beta = evaluate_rule(generated_counts, make_beta_rule(0.95))
    lost = 100 * (full - accuracy)
    print_table(
        f"{name}: {len(recorded)} models, {len(samples)} problems, {seeds} orders each. `generate` made "
        f"{samples.sum():,} calls, and every trajectory stopped where the replay below does.",
        ["Rule", "Tokens", "Accuracy", "Points lost"],
        [
            [f"Majority of {POPULATION}", "100%", f"{full:.2%}", "0"],
            [
                "Beta rule at 0.95",
                f"{beta.tokens:.1%}",
                f"{full - beta.lost.mean():.2%}",
                f"{100 * beta.lost.mean():.2f}",
            ],
            ['`stop = "agreement"`, run and analysed', f"{share:.1%}", f"{accuracy:.2%}", f"{lost:.2f}"],
        ],
    )
    if name == "aime2025":
        all_orders = evaluate_rule(
            counts, is_vote_decided, compute_next_checkpoint
        )  # A few orders are a noisy sample.
        is_met = max(share, all_orders.tokens) <= 0.18 and max(lost, 100 * all_orders.lost.mean()) <= 0.5
        print(f"\n{format_verdict('At most 18% of the tokens and 0.5 points, here and below', is_met)}")

    def iter_curve_rows() -> Iterator[list[str]]:
        for margin in (1.5, 2, 2.5, 3, 3.5, 4, 5, 6):
            label = f"Ours, margin {margin}" + " (as shipped)" * (margin == 3)
            yield [
                label,
                *evaluate_rule(
                    counts, partial(is_vote_decided, margin=margin), compute_next_checkpoint
                ).format_cells(),
            ]
        for confidence in (0.7, 0.8, 0.85, 0.9, 0.95, 0.99):
            yield [
                f"Beta rule at {confidence}",
                *evaluate_rule(counts, make_beta_rule(confidence)).format_cells(),
            ]
        for size in (3, 5, 10, 20):
            yield [f"Majority of {size}", *evaluate_rule(counts, make_majority_rule(size)).format_cells()]

    print_table(
        f"{name}, replayed in {ORDERS} orders. Intervals are over problems. A wave is a round of waiting; "
        "the Beta rule is given waves too, where its authors wait for each sample.",
        ["Rule", "Tokens", "Points lost", "Samples", "Waves", "Waves, 99th percentile", "Most waves"],
        iter_curve_rows(),
    )


def evaluate_mix(recorded: Recorded, models: Sequence[str], budget: float) -> tuple[Array, Array]:
    """Return coverage and vote accuracy per problem, for a mix of `models` with `budget` output tokens.

    Each sample's model is drawn uniformly. A fraction of a sample is taken by that share of the trajectories.
    """
    rng, results = np.random.default_rng(stable_hash(*models)), []
    size = budget / np.mean([samples.tokens.mean() for model in models for samples in recorded[model]])
    sizes, weights = np.array([int(size), int(size) + 1]), np.array([1 - size % 1, size % 1])
    for problem in range(len(recorded[models[0]])):
        members = [(model, recorded[model][problem]) for model in models]
        votes = np.stack(
            [
                samples.votes[draw_sample_orders(model, problem, samples)[:, : sizes[1]]]
                for model, samples in members
            ]
        )
        votes = np.take_along_axis(votes, rng.integers(len(models), size=(1, *votes.shape[1:])), 0)[0]
        grids = np.logical_or.accumulate(votes == 0, axis=1), compute_running_counts(votes, votes).accuracy
        results.append([np.append(0, grid.mean(0))[sizes] @ weights for grid in grids])
    coverage, accuracy = np.transpose(results)
    return coverage, accuracy


def report_mixes(name: str, recorded: Recorded) -> None:
    cheapest = min(np.mean([samples.tokens.mean() for samples in members]) for members in recorded.values())

    def iter_rows() -> Iterator[list[str]]:
        for budget in (10 * cheapest, POPULATION * cheapest):
            single_results = {model: evaluate_mix(recorded, [model], budget) for model in recorded}
            for index, metric in enumerate(("Coverage", "Vote")):
                best, *others = sorted(single_results, key=lambda model: -single_results[model][index].mean())
                pools = [best, *others], [best, *others[:2]], [best, *others[-2:]]
                gains = (
                    evaluate_mix(recorded, pool, budget)[index] - single_results[best][index]
                    for pool in pools
                )
                yield [
                    f"{budget:,.0f}",
                    metric,
                    best,
                    f"{single_results[best][index].mean():.1%}",
                    *map(format_points, gains),
                ]

    print_table(
        f"{name}: uniform mixes minus their best member, in points, for equal output tokens per problem. "
        "Members are ranked on the same problems, which favours the best one.",
        ["Tokens", "Metric", "Best member", "Alone", "All models", "Best three", "Best and two worst"],
        iter_rows(),
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=["aime2025", "gpqa_diamond"])
    parser.add_argument(
        "--data", type=Path, default=DATA, help="a directory of analysis_BENCHMARK_MODEL.jsonl"
    )
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        if not (files := sorted(arguments.data.glob(f"{(prefix := f'analysis_{name}_')}*.jsonl"))):
            print(f"Skipped: {arguments.data} has no samples of {name}.")
            continue
        recorded = await read_samples(files, prefix)
        await report_stopping(name, recorded)
        report_mixes(name, recorded)


if __name__ == "__main__":
    asyncio.run(main())
