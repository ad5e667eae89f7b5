"""What forks save, whether they recommend the best model, and how often they make a false claim.

Each trial plants a run and reads the product's own `claims` table. The source has 10 states and 3 seeds, and
each arm has 4 more states. Calls are counted as in self-refinement: one for state 1 and two for each other.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from scipy import stats

from benchmarks.array_runs import GOLD, AnswerArrays, build_analyzed_run, make_experiment
from benchmarks.calibration import TrialRunner, disable_fsync
from benchmarks.harness import format_verdict, print_table
from tts_async.config.job import STALL_STATES, Fork
from tts_async.datasets.problem import Problem
from tts_async.pipeline.analysis.inference.intervals import ALPHA, INTERIM_SHARE

PREFIX_STATES, ARM_STATES, SEEDS = 10, 4, 3
BASE_RECOVERY, BEST_RECOVERY, REGRESSION = 0.10, 0.25, 0.05
OPTION_COUNT, STUCK_ANSWER = 4, 1
PREFIX_CALLS, ARM_CALLS = 2 * PREFIX_STATES - 1, 2 * ARM_STATES
RESTART_SAMPLES = ARM_CALLS  # Per problem: the cost of one arm.
TRIAL_COUNT = 200  # For each rate. A rate of 90% then has a standard error of 2 points.
NULL_DESIGNS = ("identical arms", "memoryless source", "guessing arm")

type Rng = np.random.Generator


def _draw_prefix(problem_count: int, rng: Rng) -> np.ndarray:
    """Return prefixes that are either correct or stuck in every state, each with probability 1/2."""
    is_stuck = rng.random((problem_count, SEEDS, 1, 1)) < 0.5
    return np.repeat(np.where(is_stuck, STUCK_ANSWER, GOLD), PREFIX_STATES, axis=2)


def _continue_prefix(prefix: np.ndarray, rng: Rng, recovery: float = BASE_RECOVERY) -> np.ndarray:
    draws = rng.random(prefix[:, :, -1:].shape)
    is_correct = np.where(prefix[:, :, -1:] == GOLD, draws >= REGRESSION, draws < recovery)
    return np.repeat(np.where(is_correct, GOLD, STUCK_ANSWER), ARM_STATES, axis=2)


def _draw_independent(accuracies: np.ndarray, shape: tuple[int, ...], rng: Rng) -> np.ndarray:
    """Return answers with each problem's accuracy. Four in five of the incorrect ones are the same."""
    incorrect = np.where(rng.random(shape) < 0.8, STUCK_ANSWER, STUCK_ANSWER + 1)
    return np.where(rng.random(shape) < accuracies[:, None, None, None], GOLD, incorrect)


def _read_claims(
    experiments: list[AnswerArrays], make_problem: Callable[[int], Problem] | None = None
) -> pl.DataFrame:
    with TemporaryDirectory() as directory:
        return build_analyzed_run(Path(directory), experiments, make_problem=make_problem).result("claims")


def _analyze_forks(
    prefix: np.ndarray,
    arms: Mapping[str, np.ndarray],
    samples: np.ndarray,
    where: str,
    make_problem: Callable[[int], Problem] | None = None,
) -> tuple[pl.DataFrame, float]:
    """Return the claims of a run with `arms` by model, and calls per problem. `primary` is the control."""
    source = make_experiment("planted", "self_refine", "primary", SEEDS, PREFIX_STATES)
    restart = make_experiment("planted", "parallel", "primary", 1, RESTART_SAMPLES)
    last_states = prefix[:, :, -STALL_STATES:]
    is_stuck = ((last_states == last_states[:, :, -1:]) & (last_states != GOLD)).all(axis=2, keepdims=True)
    is_selected = is_stuck | (where == "all")
    fork = Fork.model_validate({"source": "self_refine", "state": PREFIX_STATES, "where": where})
    experiments = [AnswerArrays(source, prefix), AnswerArrays(restart, samples)]
    for model, finals in arms.items():
        settings = {
            "model": model,
            "states": PREFIX_STATES + ARM_STATES,
            "fork": fork,
            "source": source.label,
        }
        experiments.append(
            AnswerArrays(
                source.model_copy(update=settings),
                finals,
                tokens=np.full(finals.shape, 2000),
                is_stored=np.broadcast_to(is_selected, finals.shape),
                ends_early=True,
            )
        )
    call_count = SEEDS * (PREFIX_CALLS + is_selected.mean() * len(arms) * ARM_CALLS) + RESTART_SAMPLES
    return _read_claims(experiments, make_problem), float(call_count)


def _draw_samples(problem_count: int, rng: Rng) -> np.ndarray:
    return _draw_independent(
        np.full(problem_count, BASE_RECOVERY), (problem_count, 1, 1, RESTART_SAMPLES), rng
    )


def run_fork_trial(problem_count: int, arm_count: int, seed: int) -> tuple[pl.DataFrame, float]:
    """Return the result of `_analyze_forks` for stuck trajectories, of which the arm `best` recovers most."""
    rng = np.random.default_rng([1, problem_count, arm_count, seed])
    prefix = _draw_prefix(problem_count, rng)
    # `best` is last, so that a tie does not rank it first.
    names = ["primary", *(f"rival{index}" for index in range(arm_count - 2))]
    arms = {name: _continue_prefix(prefix, rng) for name in names}
    arms["best"] = _continue_prefix(prefix, rng, BEST_RECOVERY)
    return _analyze_forks(prefix, arms, _draw_samples(problem_count, rng), "stuck")


def run_power_trial(is_fork: bool, problem_count: int, seed: int) -> tuple[bool, float, float]:
    """Return whether the best of four arms won, the problems for 80% power, and calls per problem.

    Separate experiments are compared by their last accuracy. Only two of the four are planted, which spares
    them the correction for the others.
    """
    if is_fork:
        claims, call_count = run_fork_trial(problem_count, 4, seed)
        row, test_count = claims.filter(claim="fork_recovery", model="best").row(0, named=True), 3
    else:
        rng, experiments = np.random.default_rng([2, problem_count, seed]), []
        for model, recovery in (("primary", BASE_RECOVERY), ("mix", BEST_RECOVERY)):
            prefix = _draw_prefix(problem_count, rng)
            finals = np.concatenate([prefix, _continue_prefix(prefix, rng, recovery)], axis=2)
            experiments.append(
                AnswerArrays(make_experiment("planted", "self_refine", model, SEEDS, finals.shape[2]), finals)
            )
        row, test_count = _read_claims(experiments).filter(claim="mix_accuracy").row(0, named=True), 1
        call_count = 4 * SEEDS * (PREFIX_CALLS + ARM_CALLS)
    critical_value = stats.norm.isf(ALPHA * (1 - INTERIM_SHARE) / row["among"] / test_count / 2)
    standard_error = (row["high"] - row["low"]) / 2 / critical_value
    true_effect = (BEST_RECOVERY - BASE_RECOVERY) * (1 if is_fork else 0.5)
    required_count = (
        problem_count * ((critical_value + stats.norm.ppf(0.8)) * standard_error / true_effect) ** 2
    )
    return row["verdict"] == "higher", required_count, call_count


def run_ranking_trial(problem_count: int, seed: int) -> tuple[bool, bool, float]:
    """Return whether the best of five models is ranked first and is recommended, and the share of calls."""
    claims, call_count = run_fork_trial(problem_count, 5, seed)
    model, verdict = claims.filter(claim="fork_best_value").select("model", "verdict").row(0)
    return model == "best", model == "best" and verdict == "higher", call_count / (5 * SEEDS * (2 * 60 - 1))


def run_null_trial(design: str, where: str, seed: int, problem_count: int = 40) -> bool:
    """Return whether a run of `design` makes a false claim about its three arms."""
    rng = np.random.default_rng([3, NULL_DESIGNS.index(design), where == "all", seed])
    names, arm_shape = ("primary", "rival0", "rival1"), (problem_count, SEEDS, ARM_STATES, 1)
    prefix, samples = _draw_prefix(problem_count, rng), _draw_samples(problem_count, rng)
    arms = {name: _continue_prefix(prefix, rng) for name in names}
    is_false = pl.col("claim").str.starts_with("fork_") & pl.col("verdict").is_in(["higher", "lower"])
    make_problem = None
    if design == "memoryless source":
        accuracies = rng.beta(1, 2, problem_count)
        prefix, samples = (_draw_independent(accuracies, item.shape, rng) for item in (prefix, samples))
        arms = {name: _draw_independent(accuracies, arm_shape, rng) for name in names}
    elif design == "guessing arm":
        arms["rival1"], make_problem = rng.integers(OPTION_COUNT, size=arm_shape), _make_choice_problem
        # It truly recovers and regresses more than the control. Naming or recommending it would be false.
        is_false &= (pl.col("model") != "rival1") | ~pl.col("claim").is_in(
            ["fork_recovery", "fork_regression"]
        )
    claims, _ = _analyze_forks(prefix, arms, samples, where, make_problem)
    return not claims.filter(is_false).is_empty()


def _make_choice_problem(index: int) -> Problem:
    return Problem("planted", str(index), f"Question {index}?", "A", choices=tuple("ABCD"))


def iter_power_rows(runner: TrialRunner) -> Iterator[list[object]]:
    """Project the problems for 80% power from the standard errors on 150, and check the forks' projection."""
    totals = []
    for name, is_fork in (("Separate experiments", False), ("Forks", True)):
        trials = runner.map_trials(partial(run_power_trial, is_fork, 150), 6)
        _, problem_count, call_count = np.mean(trials, axis=0)
        totals.append(problem_count * call_count)
        result = f"{totals[-1]:,.0f} on {problem_count:.0f} problems"
        yield [f"{name}: projected calls for 80% power", result, len(trials), ""]
    trials = runner.map_trials(partial(run_power_trial, True, round(problem_count)), TRIAL_COUNT)
    yield ["Forks: power at that size", f"{np.mean(trials, axis=0)[0]:.0%}", len(trials), ""]
    ratio = totals[1] / totals[0]
    yield ["Calls for 80% power, forks / separate", f"{ratio:.2f}", "", format_verdict("1/3", ratio <= 1 / 3)]


def iter_ranking_rows(runner: TrialRunner) -> Iterator[list[object]]:
    for name, problem_count, column in (("ranked first", 40, 0), ("recommended", 150, 1)):
        trials = runner.map_trials(partial(run_ranking_trial, problem_count), TRIAL_COUNT)
        rate, call_share = np.mean(trials, axis=0)[[column, 2]]
        title = f"Best of five {name} on {problem_count} problems"
        yield [title, f"{rate:.0%}", len(trials), format_verdict("90%", rate >= 0.9)]
    yield ["Calls / five 60-state mixes", f"{call_share:.3f}", "", format_verdict("0.1", call_share <= 0.1)]


def iter_null_rows(runner: TrialRunner) -> Iterator[list[object]]:
    for design in NULL_DESIGNS:
        for where in ("all", "stuck"):
            trials = runner.map_trials(partial(run_null_trial, design, where), TRIAL_COUNT)
            # The most false claims that a true rate of 5% would give in 97.5% of benchmarks.
            verdict = format_verdict("5%", sum(trials) <= stats.binom.ppf(0.975, len(trials), ALPHA))
            yield [f"False claims: {design}, where = {where}", f"{np.mean(trials):.1%}", len(trials), verdict]


PARTS = {"power": iter_power_rows, "ranking": iter_ranking_rows, "false_claims": iter_null_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--trials", type=int, help="The number of trials for every row.")
    parser.add_argument("--share", type=float, default=1.0, help="A multiplier for the default trials.")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    os.environ.update(POLARS_MAX_THREADS="1", OMP_NUM_THREADS="1")  # Each worker gets one core.
    with ProcessPoolExecutor(options.workers, get_context("spawn"), disable_fsync) as executor:
        rows = (row for name in options.part or PARTS for row in PARTS[name](TrialRunner(options, executor)))
        print_table("Forks on planted runs (simulated)", ["Measure", "Result", "Trials", "Target"], rows)


if __name__ == "__main__":
    main()
