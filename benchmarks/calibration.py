"""The false claim rate and the power of the analysis, on runs with known true effects.

Every figure comes from run directories that the product analyses. The answers are synthetic, except in
the recorded cases, which need ../shared/data/best_of_infinity.
"""

import argparse
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import orjson
import polars as pl
from scipy import optimize, special, stats

from benchmarks import score_designs
from benchmarks.array_runs import (
    GOLD,
    NO_FINAL,
    SETTINGS,
    AnswerArrays,
    build_analyzed_run,
    draw_parents,
    get_shape,
    make_experiment,
)
from benchmarks.finding_designs import DESIGNS, Design, count_spent_share, run_trial
from benchmarks.harness import format_verdict, print_table
from benchmarks.paper_sized import PROBLEMS as PAPER_SIZES
from tts_async.config.simulator import ModelBehaviour
from tts_async.pipeline.analysis.inference.comparisons import Difference
from tts_async.pipeline.analysis.inference.intervals import Correction, Effect
from tts_async.pipeline.analysis.inference.power import estimate_sample_sizes
from tts_async.simulator import planted
from tts_async.simulator.questions import Question
from tts_async.store.run import Run

RECORDED = Path(__file__).parents[2] / "shared/data/best_of_infinity"
METHODS = ("self_refine", "rsa", "parallel")
THIRTY_PROBLEMS = {"b": 30}
Generator = np.random.Generator
StudyGenerator = Callable[[Generator], list[AnswerArrays]]

# Claims whose true value is 0 without memory, and when the mix and its primary are identical.
_MEMORY_CLAIMS = {
    "memory",
    "mix_memory",
    "repeat",
    "hits",
    "mix_repeat",
    "mix_hits",
    "single_vs_parallel",
    "mix_vs_parallel",
    "vs_parallel_by_cost",
}
_MIXING_CLAIMS = {
    "mix_memory",
    "mix_repeat",
    "mix_hits",
    "mix_coverage",
    "mix_coverage_beyond_chance",
    "mix_accuracy",
    "best_value",
}
_TOPICS, _DIMENSIONS = 24, 4


def generate_synthetic_study(
    rng: Generator,
    sizes: Mapping[str, int],
    *,
    identical_models: bool,
    memory: bool = False,
    methods: Collection[str] = METHODS,
    attempts: int = 60,
) -> list[AnswerArrays]:
    """Return a study in which each answer has a topic, and a vector that depends on its topic and model.

    The other model's vectors are closer together, so RSA's mix has far more hits by chance alone. With
    `memory`, an answer whose parent has one of the first three topics keeps it with probability 0.9.
    """
    experiments = []
    for benchmark, problems in sizes.items():
        problem_index = np.arange(problems)[:, None, None, None]
        is_correct = rng.random((problems, _TOPICS)) < rng.beta(0.5, 1.5, (problems, 1))
        finals = np.where(is_correct, GOLD, 1 + rng.integers(0, 8, is_correct.shape))
        centres = rng.standard_normal((problems, _TOPICS, _DIMENSIONS))
        primary_odds, other_odds = (
            rng.dirichlet(np.full(_TOPICS, spread), problems).cumsum(axis=1) for spread in (3, 1)
        )
        for method, setting in product(methods, SETTINGS):
            experiment = make_experiment(benchmark, method, setting, 3, attempts)
            shape, parents = get_shape(experiment, problems), draw_parents(experiment, problems, rng)
            is_other = (rng.random(shape) < 0.5) & (setting == "mix")
            other = is_other & (not identical_models)
            odds = np.where(other[..., None], other_odds[problem_index], primary_odds[problem_index])
            topics = (rng.random((*shape, 1)) > odds[..., :-1]).sum(axis=-1)
            for step in range(1, experiment.states * memory):
                parent_topics = np.take_along_axis(topics[:, :, step - 1, None], parents[:, :, step], -1).min(
                    axis=-1
                )
                topics[:, :, step] = np.where(
                    (parent_topics < 3) & (rng.random(parent_topics.shape) < 0.9),
                    parent_topics,
                    topics[:, :, step],
                )
            noise = np.where(other, 0.4, 0.8)[..., None] * rng.standard_normal((*shape, _DIMENSIONS))
            vectors = (
                centres[problem_index, topics] * np.where(other, 0.5, 1)[..., None] + other[..., None] + noise
            )
            stated_finals = np.where(rng.random(shape) < 0.01, NO_FINAL, finals[problem_index, topics])
            experiments.append(AnswerArrays(experiment, stated_finals, parents, vectors, is_other=is_other))
    return experiments


def generate_recorded_study(rng: Generator, benchmark: str, *, identical_models: bool) -> list[AnswerArrays]:
    """Return a study of the paper's sizes, resampled from real models and grouped by final answer."""
    files = sorted(RECORDED.glob(f"analysis_{benchmark}_*.jsonl"))
    primary, other = (_load_samples(files[index]) for index in rng.choice(len(files), 2, replace=False))
    experiments = []
    for method, setting in product(METHODS, SETTINGS):
        experiment = make_experiment(benchmark, method, setting, 3, 60)
        shape = get_shape(experiment, len(primary))
        first, second = (
            np.array([samples[rng.integers(0, len(samples), shape[1:])] for samples in side])
            for side in (primary, other)
        )
        is_other = (rng.random(shape) < 0.5) & (setting == "mix")
        drawn = np.where(is_other[..., None] & (not identical_models), second, first)
        experiments.append(
            AnswerArrays(
                experiment,
                drawn[..., 0],
                draw_parents(experiment, len(primary), rng),
                tokens=drawn[..., 1],
                is_other=is_other,
            )
        )
    return experiments


_FINAL_NUMBERS: dict[str, int] = {}


@cache
def _load_samples(file: Path) -> list[np.ndarray]:
    """Return an array per problem, with each sample's numbered final answer and token count."""

    def number_final(final: str | None, gold: str) -> int:
        if final in (None, "", "None"):
            return NO_FINAL
        return (
            GOLD
            if str(final) == str(gold)
            else _FINAL_NUMBERS.setdefault(str(final), len(_FINAL_NUMBERS) + 1)
        )

    rows = sorted(map(orjson.loads, file.read_text().splitlines()), key=lambda row: row["problem_num"])
    return [
        np.array([(number_final(final, row["gold_answer"]), tokens) for final, tokens in row["all_answers"]])
        for row in rows
    ]


def generate_study_with_gain(rng: Generator, gain: float = 0.033) -> list[AnswerArrays]:
    """Return the paper's grid, where sequential mixes cover `gain` more than the 78% of independent samples.

    A problem's difficulty is logistic-normal, and each method adds a random effect to it.
    """

    def compute_coverage(logits: np.ndarray) -> float:
        return float((1 - special.expit(-logits) ** 60).mean())

    quantiles = special.ndtri((np.arange(100_000) + 0.5) / 100_000)
    base = compute_coverage(-1.5 + 3.5 * quantiles)
    shift = optimize.brentq(
        lambda s: compute_coverage(-1.5 + s + np.hypot(3.5, 1) * quantiles) - base - gain, -3, 3
    )
    experiments = []
    for benchmark, problems in PAPER_SIZES.items():
        difficulty = rng.normal(-1.5, 3.5, (problems, 1, 1, 1))
        for method, setting in product(("reasoning_cache", *METHODS), SETTINGS):
            experiment = make_experiment(benchmark, method, setting, 3, 60)
            method_effect = rng.normal(shift * (setting == "mix"), 1, difficulty.shape) * (
                method != "parallel"
            )
            is_correct = rng.random(shape := get_shape(experiment, problems)) < special.expit(
                difficulty + method_effect
            )
            experiments.append(
                AnswerArrays(
                    experiment,
                    np.where(is_correct, GOLD, rng.integers(1, 4, shape)),
                    draw_parents(experiment, problems, rng),
                )
            )
    return experiments


def generate_stuck_chains(rng: Generator, hit_by_4: float = 0.7) -> list[AnswerArrays]:
    """Return a study of the simulator's models, on 8 problems with 8 states and as many parallel samples."""
    behaviour, simulator_rng = ModelBehaviour(hit_by_4=hit_by_4), Random(int(rng.integers(2**32)))
    questions = [Question(str(simulator_rng.random()), GOLD) for _ in range(8)]
    experiments = []
    for method, setting in product(("self_refine", "parallel"), SETTINGS):
        experiment, finals = make_experiment("b", method, setting, 3, 8), []
        for question, _ in product(questions, range(3)):
            parent_topics = []
            for _ in range(8):
                model = simulator_rng.choice(["primary", "other"]) if setting == "mix" else "primary"
                approach = planted.choose_next_approach(
                    model, behaviour, question, parent_topics, 1.0, simulator_rng
                )
                finals.append(planted.compute_final_answer(behaviour, question, approach))
                parent_topics = [approach] * (method != "parallel")
        experiments.append(AnswerArrays(experiment, np.reshape(finals, get_shape(experiment, 8))))
    return experiments


def compute_verdicts(generate_study: StudyGenerator, seed: int, trial: int) -> dict[str, str]:
    """Return the verdict of each claim of one generated study."""
    with TemporaryDirectory() as temporary_directory:
        study = generate_study(np.random.default_rng([seed, trial]))
        run = build_analyzed_run(Path(temporary_directory, "run"), study)
        return dict(run.result("claims").drop_nulls("verdict").select("claim", "verdict").iter_rows())


@dataclass(frozen=True)
class NullCase:
    generate_study: StudyGenerator
    null_claims: set[str]
    reports: int


def _make_null_cases(
    name: str, generate_study: Callable[..., list[AnswerArrays]], reports: int, *, memory: bool = False
) -> dict[str, NullCase]:
    cases = {
        f"{name}: identical models, no memory": NullCase(
            partial(generate_study, identical_models=True), _MEMORY_CLAIMS | _MIXING_CLAIMS, reports
        ),
        f"{name}: different models, no memory": NullCase(
            partial(generate_study, identical_models=False), _MEMORY_CLAIMS, reports
        ),
    }
    if memory:
        cases[f"{name}: identical models with memory"] = NullCase(
            partial(generate_study, identical_models=True, memory=True), _MIXING_CLAIMS, reports
        )
    return cases


NULL_CASES = {
    **_make_null_cases(
        "30 problems", partial(generate_synthetic_study, sizes=THIRTY_PROBLEMS), 6, memory=True
    ),
    **_make_null_cases(
        "30 short chains, no samples",
        partial(generate_synthetic_study, sizes=THIRTY_PROBLEMS, methods=["self_refine"], attempts=8),
        15,
    ),
    **_make_null_cases("Paper's sizes", partial(generate_synthetic_study, sizes=PAPER_SIZES), 1, memory=True),
    **_make_null_cases("Recorded AIME", partial(generate_recorded_study, benchmark="aime2025"), 6),
    **_make_null_cases("Recorded GPQA", partial(generate_recorded_study, benchmark="gpqa_diamond"), 1),
}


def has_false_claim(name: str, trial: int) -> bool:
    """Return whether the report of trial number `trial` of the null case `name` makes a false claim."""
    case = NULL_CASES[name]
    verdicts = compute_verdicts(case.generate_study, list(NULL_CASES).index(name), trial)
    return any(verdicts[claim] != "within_noise" for claim in case.null_claims & verdicts.keys())


def has_false_reading(trial: int, problem_count: int = 200, step: int = 2) -> bool:
    """Return whether one claim on identical models ever gets a verdict, if it is read every `step` problems.

    It calls only the product's test, which is cheap enough for many trials, and gives it the whole 5%.
    """
    rng = np.random.default_rng([problem_count, trial])
    counts = rng.binomial(3, GAINS["no gain"](rng, (problem_count,)))
    for count in range(step, problem_count + 1, step):
        mix, primary = (
            Effect.from_ratio(np.arange(count), side[:count], np.full(count, 3.0)) for side in counts
        )
        difference = Difference("accuracy", "attempts", None, mix.value, primary.value, mix - primary)
        if (
            difference.to_row(Correction.for_run(1, is_interim=count < problem_count))["verdict"]
            != "within_noise"
        ):
            return True
    return False


def _draw_uneven_gain(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    logits = rng.normal(0, 2, shape)
    return special.expit([logits + rng.normal(0.3, 0.5, shape), logits])


def _draw_rare_gain(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    base = rng.uniform(0, 0.5, shape)
    return np.array([base + 0.5 * (rng.random(shape) < 0.1), base])


# Each function returns both sides' probabilities of a correct answer, per problem.
GAINS: dict[str, Callable[[Generator, tuple[int, ...]], np.ndarray]] = {
    "no gain": lambda rng, shape: np.array([rng.beta(0.5, 0.5, shape)] * 2),
    "no gain, 94% accurate": lambda rng, shape: np.array([rng.beta(5, 0.3, shape)] * 2),
    "an uneven gain of 4.5 points": _draw_uneven_gain,
    "50 points on one problem in ten": _draw_rare_gain,
}


def estimate_true_gain(name: str) -> float:
    return float(np.subtract(*GAINS[name](np.random.default_rng(1), (4_000_000,))).mean())


def build_paired_trials(directory: Path, name: str, seeds: int, trials: int) -> tuple[Run, np.ndarray]:
    """Return a run with one 30-problem benchmark per trial, and the differences by trial and problem."""
    rng = np.random.default_rng(seeds)
    is_correct = rng.random((2, trials, 30, seeds, 1, 1)) < GAINS[name](rng, (trials, 30, 1, 1, 1))
    experiments = [
        AnswerArrays(
            make_experiment(f"{trial:04}", "direct", setting, seeds, 1),
            np.where(is_correct[side, trial], GOLD, 1),
        )
        for trial in range(trials)
        for side, setting in enumerate(("mix", "primary"))
    ]
    return build_analyzed_run(directory, experiments), np.subtract(*is_correct.mean(axis=(3, 4, 5)))


def measure_intervals(name: str, seeds: int, trials: int) -> tuple[float, float, float]:
    """Return the coverage of our intervals, that of paired t intervals, and the ratio of mean widths."""
    with TemporaryDirectory() as temporary_directory:
        run, differences = build_paired_trials(Path(temporary_directory, "run"), name, seeds, trials)
        rows = run.result("comparisons").filter(metric="accuracy", matched="attempts").sort("benchmark")
    truth, margin = estimate_true_gain(name), stats.t.ppf(0.975, 29) * stats.sem(differences, axis=1)
    coverage = rows.select(pl.lit(truth).is_between("low", "high").mean()).item()
    return (
        coverage,
        (abs(differences.mean(axis=1) - truth) <= margin).mean(),
        (rows["high"] - rows["low"]).mean() / (2 * margin.mean()),
    )


def measure_design_power(name: str, seeds: int, pilots: int) -> float:
    """Return the share of studies that detect the true gain, each sized from its own pilot."""
    rng, detected = np.random.default_rng(0), []
    alpha = Correction.for_run(10, is_interim=False).compute_alpha(30)
    with TemporaryDirectory() as temporary_directory:
        run, _ = build_paired_trials(Path(temporary_directory, "run"), name, 3, pilots)
        for pilot in range(pilots):
            sides = f"{pilot:04}/mix", f"{pilot:04}/primary"
            (design,) = estimate_sample_sizes(
                run, *sides, estimate_true_gain(name), claim_count=10, seed_counts=[seeds]
            )
            problems, n = np.arange(design.problem_count), np.full(design.problem_count, float(seeds))
            for counts in rng.binomial(seeds, GAINS[name](rng, (20, design.problem_count))).swapaxes(0, 1):
                first, second = (Effect.from_ratio(problems, side, n) for side in counts)
                detected.append((first - second).compute_interval(alpha)[0] > 0)
    return float(np.mean(detected))


def _format_rate(count: int, trials: int) -> list[str]:
    interval = stats.binomtest(count, trials).proportion_ci()
    return [f"{count} of {trials}", f"{count / trials:.1%} ({interval.low:.1%} to {interval.high:.1%})"]


@dataclass(frozen=True)
class TrialRunner:
    """Selects the cases of this invocation, and runs their trials in worker processes."""

    options: argparse.Namespace
    executor: Executor

    def is_selected(self, name: str) -> bool:
        return self.options.only in name

    def count_trials(self, default_count: int) -> int:
        return self.options.trials or max(1, round(default_count * self.options.share))

    def map_trials[Result](self, run_one: Callable[[int], Result], default_count: int) -> list[Result]:
        return list(self.executor.map(run_one, range(self.count_trials(default_count))))


def _format_error_rate(is_false: Sequence[bool]) -> list[str]:
    """Format a rate with its target, which is met unless a binomial test at 5% rejects a true rate of 5%."""
    is_met = stats.binom.sf(sum(is_false) - 1, len(is_false), 0.05) > 0.05
    return [*_format_rate(sum(is_false), len(is_false)), format_verdict("5%", is_met)]


def _iter_design_rows(
    designs: Mapping[str, Design], run_design: Callable[[str, int], tuple[bool, bool]], runner: TrialRunner
) -> Iterator[list[str]]:
    for name in filter(runner.is_selected, designs):
        is_false, has_expected = zip(
            *runner.map_trials(partial(run_design, name), designs[name].trials), strict=True
        )
        yield [
            name,
            *_format_error_rate(is_false),
            f"{sum(has_expected)} of {len(is_false)}"
            if designs[name].expected or designs[name].truths
            else "",
        ]


def _iter_decision_rows(runner: TrialRunner) -> Iterator[list[str]]:
    if runner.is_selected(name := "A gain of 20 points in accuracy, on 539 problems"):
        shares = runner.map_trials(count_spent_share, 11)
        median = float(np.median(shares))
        yield [
            name,
            str(len(shares)),
            f"{median:.1%}",
            f"{min(shares):.1%} to {max(shares):.1%}",
            format_verdict("20%", median <= 0.2),
        ]


def _iter_false_claim_rows(runner: TrialRunner) -> Iterator[list[str]]:
    if runner.is_selected(name := "The test alone: one claim, read 100 times"):
        yield [name, *_format_error_rate(runner.map_trials(has_false_reading, 1000))]
    for name in filter(runner.is_selected, NULL_CASES):
        if name.startswith("Recorded") and not RECORDED.is_dir():
            yield [name, "", "", f"skipped: needs {RECORDED}"]
        else:
            yield [
                name,
                *_format_error_rate(
                    runner.map_trials(partial(has_false_claim, name), NULL_CASES[name].reports)
                ),
            ]


def _iter_interval_rows(runner: TrialRunner) -> Iterator[list[str]]:
    for name, (seeds, trials) in product(GAINS, {1: 100, 3: 100, 128: 20}.items()):
        if runner.is_selected(name):
            coverage, t_coverage, width = measure_intervals(
                name, seeds, trials := runner.count_trials(trials)
            )
            target = format_verdict("92%", coverage >= 0.92) + f"; {format_verdict('1.1×', width <= 1.1)}" * (
                seeds >= 3
            )
            yield [
                name,
                str(seeds),
                str(trials),
                f"{coverage:.1%}",
                f"{t_coverage:.1%}",
                f"{width:.2f}×",
                target,
            ]


def _iter_power_rows(runner: TrialRunner) -> Iterator[list[str]]:
    cases = {
        "The paper's +3.3 points, at its sizes": (generate_study_with_gain, "mix_vs_parallel", 10, 0.9),
        "Stuck chains, 8 problems of 8 states": (generate_stuck_chains, "memory", 60, 0.9),
        "The same, with 30% stuck by state 4 for 70%": (
            partial(generate_stuck_chains, hit_by_4=0.3),
            "memory",
            20,
            None,
        ),
    }
    for name in filter(runner.is_selected, cases):
        generate_study, claim, reports, min_power = cases[name]
        report_verdicts = runner.map_trials(partial(compute_verdicts, generate_study, 0), reports)
        count, reports = (
            sum(verdicts[claim] == "higher" for verdicts in report_verdicts),
            len(report_verdicts),
        )
        target = format_verdict(f"{min_power:.0%}", count >= min_power * reports) if min_power else ""
        yield [name, *_format_rate(count, reports), target]
    for name, seeds in product(list(GAINS)[2:], (1, 3, 16)):
        if runner.is_selected(title := f"Sized for 80% from a pilot: {name}, seeds = {seeds}"):
            yield [title, "", f"{measure_design_power(name, seeds, runner.count_trials(10)):.1%}", ""]


PARTS = {
    "headlines": (
        "Reports with a false or contradicted sentence",
        ["Design", "Reports", "Share (95% interval)", "Target", "Has the expected sentence"],
        partial(_iter_design_rows, DESIGNS, run_trial),
    ),
    "scores": (
        "Reports on scores and model switches with a false claim",
        ["Design", "Reports", "Share (95% interval)", "Target", "Has the expected sentence"],
        partial(_iter_design_rows, score_designs.DESIGNS, score_designs.run_trial),
    ),
    "decided": (
        "Share of a run spent before its main comparison is decided",
        ["Effect", "Runs", "Median", "Range", "Target"],
        _iter_decision_rows,
    ),
    "false": (
        "Reports with any false claim",
        ["Case", "Reports", "Share (95% interval)", "Target"],
        _iter_false_claim_rows,
    ),
    "intervals": (
        "Paired 95% intervals from 30 problems",
        ["Truth", "Seeds", "Trials", "Covered", "By paired t", "Width against it", "Target"],
        _iter_interval_rows,
    ),
    "found": (
        "True effects found, after the correction",
        ["Effect", "Reports", "Share (95% interval)", "Target"],
        _iter_power_rows,
    ),
}


def disable_fsync() -> None:
    """Skip the flushes to disk in this worker process, because every run directory is temporary."""
    os.fsync = lambda _: None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append")
    parser.add_argument("--only", default="", help="run only cases whose name contains this")
    parser.add_argument("--share", type=float, default=1.0, help="fraction of the default number of trials")
    parser.add_argument("--trials", type=int, help="number of trials of every case, instead of its default")
    parser.add_argument("--workers", type=int, default=os.process_cpu_count())
    options = parser.parse_args()
    os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1")  # Each worker gets one core.
    with ProcessPoolExecutor(options.workers, get_context("spawn"), disable_fsync) as executor:
        for caption, header, iter_rows in (PARTS[name] for name in options.part or PARTS):
            print_table(caption, header, iter_rows(TrialRunner(options, executor)))


if __name__ == "__main__":
    main()
