"""Scored studies and randomised mixes whose truth is known, with the claims that a report may not make."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.array_runs import NO_FINAL, AnswerArrays, build_analyzed_run, get_shape, make_experiment
from benchmarks.finding_designs import Design, Generator, Study, is_false_report, read_findings
from tts_async.pipeline.importing.stage import import_trajectories
from tts_async.pipeline.runner import run_stages
from tts_async.store.run import Run

type Shape = tuple[int, ...]
type ScoreSampler = Callable[[Generator, Shape], np.ndarray]

PROBLEMS, SEEDS, STATES = 8, 3, 20
SHAPE = (PROBLEMS, SEEDS, STATES, 1)
ANY_VERDICT = r"VERDICT"
PLATEAUED, SWITCH_REPEAT = r"it has plateaued", r"repeats its parent's \w+"


def make_scored_arrays(method: str, model: str, scores: np.ndarray, **columns: np.ndarray) -> AnswerArrays:
    """Return an experiment with the chains in `scores`. No answer has a final answer."""
    experiment = make_experiment("b", method, model, scores.shape[1], scores.shape[2])
    shape = get_shape(experiment, len(scores))
    return AnswerArrays(experiment, np.full(shape, NO_FINAL), scores=scores.reshape(shape), **columns)


def draw_scales(rng: Generator, problem_count: int = PROBLEMS) -> np.ndarray:
    """Return a factor for each problem's scores, from 0.000001 to 1,000,000."""
    return 10 ** rng.uniform(-6, 6, (problem_count, 1, 1, 1))


def _draw_normal(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.normal(-5, 1, shape)


def _draw_lognormal(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.lognormal(0, 2, shape)


def _draw_with_crashes(rng: Generator, shape: Shape) -> np.ndarray:
    return np.where(rng.random(shape) < 0.8, np.nan, rng.lognormal(0, 1, shape))


def _draw_passed_share(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.binomial(5, rng.beta(2, 3, (shape[0], 1, 1, 1)), shape) / 5


def generate_no_effect(
    rng: Generator, draw_scores: ScoreSampler, problem_count: int = PROBLEMS, seed_count: int = SEEDS
) -> list[Study]:
    """All scores of a problem are independent, and the models are identical. The mix draws them 4 to 1."""
    scores = draw_scores(rng, (problem_count, 6 * seed_count, STATES, 1)) * draw_scales(rng, problem_count)
    primary, mix, other, *samples = np.split(scores, 6, axis=1)
    return [
        [
            make_scored_arrays("self_refine", "primary", primary),
            make_scored_arrays("self_refine", "mix", mix, is_other=rng.random(mix.shape) < 0.2),
            make_scored_arrays("self_refine", "other", other),
            *map(partial(make_scored_arrays, "parallel"), ("primary", "mix", "other"), samples, strict=True),
        ]
    ]


def generate_ends_on_success(rng: Generator) -> list[Study]:
    """Scores are independent, and a chain ends at its first score above the 90th percentile."""
    scores = rng.random((30, *SHAPE[1:]))
    has_ended = np.zeros(scores.shape, np.bool_)
    has_ended[:, :, 1:] = np.logical_or.accumulate(scores[:, :, :-1] > 0.9, axis=2)
    return [[make_scored_arrays("self_refine", "primary", scores, is_stored=~has_ended, ends_early=True)]]


def generate_plateau(rng: Generator, draw_scores: ScoreSampler, *, rises: bool = False) -> list[Study]:
    """Every chain is constant after state 5. With `rises`, that state has its best score."""
    scores = draw_scores(rng, SHAPE)
    scores = np.maximum.accumulate(scores, axis=2) if rises else scores
    scales = draw_scales(rng)
    chains = scores[:, :, np.minimum(np.arange(STATES), 4)]
    return [
        [
            make_scored_arrays("self_refine", "primary", chains * scales),
            make_scored_arrays("parallel", "primary", draw_scores(rng, SHAPE) * scales),
        ]
    ]


def generate_rising_and_constant(rng: Generator) -> list[Study]:
    """One model's score rises from 0.67 to 1.57, and the other's stays at 0.67."""
    rising = np.linspace(0.67, 1.57, STATES)[:, None] + rng.normal(0, 0.02, SHAPE)
    return [
        [
            make_scored_arrays("self_refine", "primary", np.full(SHAPE, 0.67)),
            make_scored_arrays("self_refine", "other", rising),
        ]
    ]


def generate_switches(rng: Generator, effect: float, *, is_scored: bool = True) -> list[Study]:
    """Models drawn 4 to 1 repeat the parent in 40% and 70% of cases, and `effect` more after a switch."""
    shape = (30, *SHAPE[1:])
    is_other, values = rng.random(shape) < 0.2, rng.integers(1, 10**6, shape)
    repeat_probability = np.where(is_other, 0.7, 0.4) + effect * (is_other != np.roll(is_other, 1, axis=2))
    for state in range(1, STATES):
        is_repeat = rng.random(shape)[:, :, state] < repeat_probability[:, :, state]
        values[:, :, state] = np.where(is_repeat, values[:, :, state - 1], values[:, :, state])
    experiment = make_experiment("b", "self_refine", "mix", SEEDS, STATES)
    if is_scored:
        return [[make_scored_arrays("self_refine", "mix", values, is_other=is_other)]]
    return [[AnswerArrays(experiment, values % 4, is_other=is_other)]]


def generate_greedy_trees(rng: Generator, problem_count: int = 30, size: int = 40) -> list[pl.DataFrame]:
    """Scores are independent, each parent is the best answer so far, and equal models are drawn 4 to 1."""
    rows = []
    for problem, seed in np.ndindex(problem_count, 2):
        scores = rng.lognormal(0, 2, size)
        rows += (
            (
                problem,
                seed,
                index,
                int(scores[:index].argmax()) if index else None,
                score,
                "b" if rng.random() < 0.2 else "a",
            )
            for index, score in enumerate(scores)
        )
    columns = ["problem", "seed", "id", "parent_id", "score", "drawn"]
    return [pl.DataFrame(rows, columns, orient="row").with_columns(randomized=True)]


def import_analyzed_run(directory: Path, answers: pl.DataFrame) -> Run:
    """Import the table `answers` into a run in `directory`, and analyse it."""
    answers.write_parquet(file := directory / "answers.parquet")
    import_trajectories(file, directory / "run", analysis={"shuffles": 0, "sweep_problems": 0})
    return asyncio.run(run_stages(directory / "run", "analyze")).run


def run_trial(name: str, trial: int) -> tuple[bool, bool]:
    """Return whether the report of trial number `trial` of a design was false, and had the expected text.

    The text ends with a line "VERDICT <claim>" for each claim that asserts a difference.
    """
    design = DESIGNS[name]
    (study,) = design.generate_readings(np.random.default_rng([1000 + list(DESIGNS).index(name), trial]))
    with TemporaryDirectory() as directory:
        if isinstance(study, pl.DataFrame):
            run = import_analyzed_run(Path(directory), study)
        else:
            run = build_analyzed_run(Path(directory, "run"), study)
        claims = run.result("claims").filter(pl.col("verdict").is_in(["higher", "lower"]))["claim"]
        text = "\n".join([read_findings(run), *(f"VERDICT {claim}" for claim in claims)])
    return is_false_report(design, text), bool(re.search(design.expected, text))


_NO_EFFECT = {"forbidden": rf"{ANY_VERDICT}|(?i:accuracy|coverage|incorrect)", "trials": 20}
DESIGNS = {
    "No effect: normal scores": Design(partial(generate_no_effect, draw_scores=_draw_normal), **_NO_EFFECT),
    "No effect: lognormal scores": Design(
        partial(generate_no_effect, draw_scores=_draw_lognormal), **_NO_EFFECT
    ),
    "No effect: lognormal scores, 30 problems and 1 seed": Design(
        partial(generate_no_effect, draw_scores=_draw_lognormal, problem_count=30, seed_count=1), **_NO_EFFECT
    ),
    "No effect: 80% of answers crash": Design(
        partial(generate_no_effect, draw_scores=_draw_with_crashes), **_NO_EFFECT
    ),
    "No effect: the share of five tests passed": Design(
        partial(generate_no_effect, draw_scores=_draw_passed_share), **_NO_EFFECT
    ),
    "No effect: chains end on success": Design(generate_ends_on_success, **_NO_EFFECT),
    "No effect: trees that extend the best answer": Design(generate_greedy_trees, **_NO_EFFECT),
    "Plateau after state 5: normal scores": Design(
        partial(generate_plateau, draw_scores=_draw_normal),
        forbidden="still improving\\? Yes",
        expected=PLATEAUED,
    ),
    "Plateau after state 5: rising lognormal scores": Design(
        partial(generate_plateau, draw_scores=_draw_lognormal, rises=True),
        forbidden="still improving\\? Yes",
        expected=PLATEAUED,
    ),
    "One score rises from 0.67 to 1.57, and the other stays": Design(
        generate_rising_and_constant,
        forbidden="within noise",
        expected=r"(?s)plateaued for \S+ with primary, and is still improving for \S+ with other.*"
        r"highest score\? \S+ with other",
        trials=5,
    ),
    "No switch effect, unequal models drawn 4 to 1": Design(
        partial(generate_switches, effect=0, is_scored=False), forbidden="VERDICT switch"
    ),
    "A switch lowers repeats by 20 points": Design(
        partial(generate_switches, effect=-0.2), {SWITCH_REPEAT: -20}, expected="VERDICT switch_score_repeat"
    ),
}
