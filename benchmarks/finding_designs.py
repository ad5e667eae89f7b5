"""Studies whose truth is known and on which a careless report would mislead, with what it may not print."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import optimize, special

from benchmarks.array_runs import (
    GOLD,
    NO_FINAL,
    AnswerArrays,
    build_analyzed_run,
    draw_parents,
    get_shape,
    make_experiment,
)
from tts_async.commands.sample_size import TargetGain, describe_sample_sizes
from tts_async.datasets.problem import Problem, shuffle_with_seed
from tts_async.pipeline.report.decision import describe_decision
from tts_async.pipeline.report.findings import collect_findings
from tts_async.pipeline.report.overview import OutcomeChart, build_outcome_chart
from tts_async.pipeline.report.results import Results
from tts_async.store.run import Run

type Generator = np.random.Generator
type Study = list[AnswerArrays]

SEEDS, STATES, PROBLEMS = 3, 8, 30
SHAPE = (PROBLEMS, SEEDS, STATES, 1)
# Patterns of printed sentences. In `Design.truths`, each one precedes the interval of its estimate.
STUCK, MEMORY, REPEAT = r"got stuck\?", r", memory is", "the repeat metric is"
ACCURACY, MIX_MEMORY = r"Accuracy is \S+ with", r"(?:model's memory|Memory over all answers) is"
MIX_HELPED, HAS_MEMORY = r"help\? (Yes|It raised)", r"earlier ones\? Yes"


@dataclass(frozen=True)
class Design:
    """A kind of study. A report of it is false if it fails any of the checks at any reading."""

    generate_readings: Callable[[Generator], Iterable[Study]]  # One study per reading of the report.
    truths: Mapping[str, float] = field(default_factory=dict)  # In percent. The interval must contain it.
    forbidden: str = r"(?!)"
    expected: str = ""  # A sentence that a useful report prints. Its absence is counted, but is not false.
    trials: int = 20
    make_problem: Callable[[int], Problem] | None = None
    cluster_by: str | None = None
    read_text: Callable[[Run], str] | None = None  # By default, `read_findings`.


def read_findings(run: Run) -> str:
    """Return the findings of `run` as printed, and "CONTRADICTED" if the chart shows another value."""
    results = Results(run)
    lines = [f"{item.question} {item.answer} {item.statement}" for item in collect_findings(results)]
    text = "\n".join([describe_decision(results) or "", *lines])
    chart = build_outcome_chart(results)
    return f"{text}\nCONTRADICTED" if chart and _contradicts_chart(text, chart) else text


def _contradicts_chart(text: str, chart: OutcomeChart) -> bool:
    """Return whether the stuck rate or the range of accuracy in `text` differs from that of `chart`."""
    stuck_percents, accuracies = [], []
    for title, bars in chart.panels.items():
        for bar in bars:
            accuracies.append(bar.percent_by_ending.get("correct", 0) + bar.stuck_correct_percent)
            if bar.model == "primary" and title != "Parallel":
                stuck_percents.append(bar.percent_by_ending.get("stuck", 0))
    errors = []
    if match := re.search(rf"{STUCK} (\d+)%\. With primary,", text):
        errors.append(np.mean(stuck_percents) - int(match[1]))
    if match := re.search(r"final output was correct in ([\d.]+)%(?: to ([\d.]+)%)?", text):
        errors += [min(accuracies) - float(match[1]), max(accuracies) - float(match[2] or match[1])]
    return any(abs(error) > 1 for error in errors)


def find_interval(pattern: str, text: str) -> tuple[float, float] | None:
    """Return the first interval that follows `pattern` on a line of `text`."""
    match = re.search(rf"{pattern}[^(\n]*\(([-+\d.]+) to ([-+\d.]+)\)", text.replace("−", "-"))
    return match and (float(match[1]), float(match[2]))


def is_false_report(design: Design, text: str) -> bool:
    for pattern, truth in design.truths.items():
        if (interval := find_interval(pattern, text)) and not interval[0] <= truth <= interval[1]:
            return True
    return bool(re.search(design.forbidden, text)) or "CONTRADICTED" in text


def read_study(study: Study, design: Design) -> str:
    with TemporaryDirectory() as directory:
        run = build_analyzed_run(
            Path(directory, "run"), study, make_problem=design.make_problem, cluster_by=design.cluster_by
        )
        return (design.read_text or read_findings)(run)


def run_trial(name: str, trial: int) -> tuple[bool, bool]:
    """Return whether the report of trial number `trial` of a design was false, and had the expected text."""
    design = DESIGNS[name]
    rng = np.random.default_rng([list(DESIGNS).index(name), trial])
    texts = [read_study(study, design) for study in design.generate_readings(rng)]
    # A reworded sentence must not turn a check into one that cannot fail.
    has_expected = re.search(design.expected, texts[-1]) and all(
        find_interval(pattern, texts[-1]) for pattern in design.truths
    )
    return any(is_false_report(design, text) for text in texts), bool(has_expected)


def _make_arrays(method: str, model: str, finals: np.ndarray, **columns: np.ndarray) -> AnswerArrays:
    """Return an experiment with the chains in `finals`. For `parallel`, their states become its samples."""
    experiment = make_experiment("b", method, model, finals.shape[1], finals.shape[2])
    return AnswerArrays(experiment, finals.reshape(get_shape(experiment, len(finals))), **columns)


def _draw_answers(
    rng: Generator, accuracy: np.ndarray | float, incorrect_count: int = 3, shape: tuple[int, ...] = SHAPE
) -> np.ndarray:
    return np.where(rng.random(shape) < accuracy, GOLD, rng.integers(1, 1 + incorrect_count, shape))


def _add_memory(finals: np.ndarray, keeps_previous: np.ndarray) -> np.ndarray:
    finals = finals.copy()
    for state in range(1, finals.shape[2]):
        finals[:, :, state] = np.where(
            keeps_previous[:, :, state], finals[:, :, state - 1], finals[:, :, state]
        )
    return finals


def generate_useless_mix(
    rng: Generator, draw_other: Callable[[Generator], np.ndarray], *, restarts: bool = False
) -> list[Study]:
    """The primary model keeps its own last answer 90% of the time, and the other writes `draw_other`.

    With `restarts`, the primary model instead samples afresh after each answer of the other.
    """
    accuracy, is_other = rng.beta(0.4, 0.6, (PROBLEMS, 1, 1, 1)), rng.random(SHAPE) < 0.5
    alone = _add_memory(_draw_answers(rng, accuracy), rng.random(SHAPE) < 0.9)
    keeps_previous = rng.random(SHAPE) < 0.9
    keeps_previous = keeps_previous & ~np.roll(is_other, 1, axis=2) if restarts else keeps_previous | is_other
    mixed = np.where(is_other, draw_other(rng), _add_memory(_draw_answers(rng, accuracy), keeps_previous))
    return [
        [
            _make_arrays("self_refine", "primary", alone),
            _make_arrays("self_refine", "mix", mixed, is_other=is_other),
            _make_arrays("parallel", "primary", _draw_answers(rng, accuracy)),
        ]
    ]


def generate_mix_with_fading_memory(rng: Generator, other_memory: float = 0.6) -> list[Study]:
    """The primary model keeps the previous answer 60% of the time, and the other `other_memory` of it.

    So the dependence of two answers decays with their distance in states.
    """
    shape = (PROBLEMS, SEEDS, 20, 1)
    is_other = rng.random(shape) < 0.5
    alone, mixed = (
        _add_memory(_draw_answers(rng, 0.3, 8, shape), rng.random(shape) < memory)
        for memory in (0.6, np.where(is_other, other_memory, 0.6))
    )
    return [
        [
            _make_arrays("self_refine", "primary", alone),
            _make_arrays("self_refine", "mix", mixed, is_other=is_other),
        ]
    ]


def _draw_random_integers(rng: Generator) -> np.ndarray:
    return rng.integers(10, 10**6, SHAPE)


def _make_single_model_study(chains: np.ndarray, samples: np.ndarray, **columns: np.ndarray) -> list[Study]:
    return [
        [
            _make_arrays("self_refine", "primary", chains, **columns),
            _make_arrays("parallel", "primary", samples),
        ]
    ]


def generate_stuck_on_modal_answer(rng: Generator) -> list[Study]:
    """95% of samples give one incorrect answer. 60% of chains keep it, and the rest become correct."""
    is_stuck = rng.random((PROBLEMS, SEEDS, 1, 1)) < 0.6
    chains = np.where(is_stuck | (np.arange(STATES)[:, None] < 2), 1, GOLD)
    return _make_single_model_study(chains, _draw_answers(rng, 0.05, 1))


def generate_constant_chains(rng: Generator, accuracy: float, shape: tuple[int, ...] = SHAPE) -> list[Study]:
    chains, samples = (_draw_answers(rng, accuracy, 8, shape) for _ in range(2))
    return _make_single_model_study(chains[:, :, :1].repeat(shape[2], axis=2), samples)


def _draw_with_modal_share(rng: Generator, share: np.ndarray | float) -> np.ndarray:
    """Return independent answers of which `share` are the incorrect answer 9."""
    return np.where(rng.random(SHAPE) < share, 9, _draw_answers(rng, 0.15, 6))


def generate_narrowing_prompt(rng: Generator) -> list[Study]:
    shares = np.where(np.arange(STATES)[:, None], 0.6, 0.35)
    return _make_single_model_study(_draw_with_modal_share(rng, shares), _draw_with_modal_share(rng, 0.35))


def generate_truncated_revisions(rng: Generator) -> list[Study]:
    chains, samples = (_draw_with_modal_share(rng, 0.7) for _ in range(2))
    is_truncated = (chains != 9) & (rng.random(SHAPE) < 0.3) & (np.arange(STATES)[:, None] > 0)
    return _make_single_model_study(np.where(is_truncated, NO_FINAL, chains), samples)


def generate_early_ends(rng: Generator) -> list[Study]:
    """Answers are independent, and a chain ends as soon as two consecutive ones agree."""
    chains, samples = (_draw_with_modal_share(rng, 0.4) for _ in range(2))
    has_agreed = np.zeros(SHAPE, np.bool_)
    has_agreed[:, :, 2:] = np.logical_or.accumulate(chains[:, :, 1:-1] == chains[:, :, :-2], axis=2)
    return _make_single_model_study(chains, samples, is_stored=~has_agreed, ends_early=True)


def generate_populations(rng: Generator, shared_opening: float, dimensions: int) -> list[Study]:
    """Answers are independent. `shared_opening` shifts and shrinks the vectors of RSA's later states."""
    study = []
    for method in ("rsa", "parallel"):
        experiment = make_experiment("b", method, "primary", SEEDS, 60)
        shape = get_shape(experiment, 16)
        is_later = (np.arange(experiment.states) > 0)[:, None, None] * shared_opening
        vectors = rng.standard_normal((*shape, dimensions)) * (1 - is_later / 4) + is_later
        study.append(
            AnswerArrays(
                experiment, _draw_answers(rng, 0.03, 8, shape), draw_parents(experiment, 16, rng), vectors
            )
        )
    return [study]


def draw_accuracies(
    rng: Generator,
    accuracy_by_model: Mapping[str, np.ndarray | float],
    problem_count: int,
    *,
    seeds: int = SEEDS,
    method: str = "self_refine",
) -> Study:
    """Return an experiment of two independent states for each model setting, with the given accuracy."""
    shape = (problem_count, seeds, 2, 1)
    return [
        _make_arrays(method, model, _draw_answers(rng, accuracy, shape=shape))
        for model, accuracy in accuracy_by_model.items()
    ]


def get_start_ranks(problem_count: int) -> np.ndarray:
    """Return each problem's index in the order in which the scheduler starts them."""
    order = shuffle_with_seed([("b", str(index)) for index in range(problem_count)], "order")
    return np.argsort([int(problem) for _, problem in order])[:, None, None, None]


def interrupt_study(study: Study, is_finished: np.ndarray) -> Study:
    return [replace(arrays, is_stored=np.broadcast_to(is_finished, arrays.finals.shape)) for arrays in study]


def generate_interrupted_run(rng: Generator, delay: int = 60) -> list[Study]:
    """The mix gains 45 points on fast problems and loses 45 on slow ones, which end `delay` turns later."""
    is_slow = rng.random((100, 1, 1, 1)) < 0.5
    study = draw_accuracies(rng, {"primary": 0.5, "mix": np.where(is_slow, 0.05, 0.95)}, 100)
    return [interrupt_study(study, get_start_ranks(100) + delay * is_slow < 75)]


def generate_repeated_readings(rng: Generator) -> list[Study]:
    accuracy = rng.beta(1, 1, (100, 1, 1, 1))
    study = draw_accuracies(rng, {"primary": accuracy, "mix": accuracy}, 100)
    return [interrupt_study(study, get_start_ranks(100) < count) for count in range(5, 101, 5)]


def generate_duplicated_questions(rng: Generator) -> list[Study]:
    """Each of ten questions has ten ids. Each model has its own random accuracy on each question."""
    accuracies = np.tile(rng.beta(0.5, 0.5, (2, 10, 1, 1, 1)), (1, 10, 1, 1, 1))
    return [draw_accuracies(rng, dict(zip(("primary", "mix"), accuracies, strict=True)), 100)]


def generate_informative_failures(rng: Generator) -> list[Study]:
    """The models are identical, but 60% of the mix's trajectories that would end incorrect fail instead."""
    primary, mix = draw_accuracies(rng, {"primary": 0.5, "mix": 0.5}, 100, seeds=1)
    fails = (mix.finals != GOLD) & (rng.random(mix.finals.shape) < 0.6) & (np.arange(2)[:, None] == 1)
    return [[primary, replace(mix, is_stored=~fails, fails=True)]]


def generate_opposite_effects(rng: Generator) -> list[Study]:
    return [
        draw_accuracies(rng, {"primary": 0.2, "mix": 0.9}, PROBLEMS)
        + draw_accuracies(rng, {"primary": 0.6, "mix": 0.35}, PROBLEMS, method="reasoning_cache")
    ]


def count_spent_share(trial: int, problem_count: int = 539, gain: float = 0.2) -> float:
    """Return the share of a run's answers that are stored when its report first says that it is decided.

    The mix is `gain` more accurate on average. A problem finishes up to 20 problems after its turn, and the
    report is read after every 18 problems.
    """
    rng, shape = np.random.default_rng([problem_count, trial]), (problem_count, 1, 1, 1)
    quantiles = special.ndtri((np.arange(10_000) + 0.5) / 10_000) * np.hypot(2, 1)
    shift = optimize.brentq(
        lambda x: (special.expit(quantiles + x) - special.expit(quantiles - x)).mean() - gain, 0, 3
    )
    difficulty = rng.normal(0, 2, shape)
    accuracies = {
        "primary": special.expit(rng.normal(difficulty - shift, 1)),
        "mix": special.expit(rng.normal(difficulty + shift, 1)),
    }
    study = draw_accuracies(rng, accuracies, problem_count)
    finish_times = get_start_ranks(problem_count) + rng.uniform(0, 20, shape)
    for started_count in range(36, problem_count, 18):
        text = read_study(interrupt_study(study, finish_times < started_count), Design(lambda _: []))
        if "already decided" in text and re.search(MIX_HELPED, text):
            return started_count / problem_count  # Every started problem counts as paid in full.
    return 1.0


_NO_MEMORY = {MEMORY: 0, REPEAT: 0}
_NO_ESCAPE = f"{MIX_HELPED}|different answers"
_NO_DIFFERENCE = {"truths": {ACCURACY: 0}, "forbidden": rf"{MIX_HELPED}|help\? No\.|is the most accurate"}
# A mix that gains on some problems and loses as much on others does have a lower coverage.
_EQUAL_ACCURACY = _NO_DIFFERENCE | {"forbidden": rf"{MIX_HELPED}|lowered accuracy|is the most accurate"}
DESIGNS = {
    "The second model picks one of four options at random": Design(
        partial(generate_useless_mix, draw_other=lambda rng: rng.integers(0, 4, SHAPE)),
        {MIX_MEMORY: 0},
        MIX_HELPED,
        make_problem=lambda index: Problem(
            "b", str(index), f"{index}?", "ABCD"[index % 4], choices=tuple("wxyz")
        ),
    ),
    "The second model emits random integers": Design(
        partial(generate_useless_mix, draw_other=_draw_random_integers), {MIX_MEMORY: 0}, _NO_ESCAPE
    ),
    "The second model gives no answer": Design(
        partial(generate_useless_mix, draw_other=lambda _: np.full(SHAPE, NO_FINAL)),
        {MIX_MEMORY: 0},
        _NO_ESCAPE,
    ),
    "60% stuck on the answer of 95% of samples": Design(
        generate_stuck_on_modal_answer, {STUCK: 60}, expected=rf"{STUCK} [4-7]\d%"
    ),
    "93% correct, and chains keep their first answer": Design(
        partial(generate_constant_chains, accuracy=0.93), {STUCK: 7, MEMORY: 100}, expected=rf"{STUCK} 1?\d%"
    ),
    "No memory, but revisions favour the modal answer": Design(
        generate_narrowing_prompt, {MEMORY: 0}, HAS_MEMORY, "narrows the distribution"
    ),
    "Interrupted, with gains on fast problems only": Design(generate_interrupted_run, **_EQUAL_ACCURACY),
    "Identical models, read 20 times": Design(generate_repeated_readings, **_NO_DIFFERENCE, trials=5),
    "Ten questions under ten ids each": Design(
        generate_duplicated_questions,
        **_NO_DIFFERENCE,
        make_problem=lambda index: Problem("b", str(index), f"{index % 10}?", str(index % 10)),
    ),
    "No memory, and 9% of revisions truncated": Design(generate_truncated_revisions, _NO_MEMORY, HAS_MEMORY),
    "No memory, but later states share an opening": Design(
        partial(generate_populations, shared_opening=2, dimensions=6),
        _NO_MEMORY,
        "higher than for independent",
        trials=15,
    ),
    "Independent answers that form attractors": Design(
        partial(generate_populations, shared_opening=0, dimensions=30),
        _NO_MEMORY,
        r"higher than for independent|ended in one(?!; independent samples)",
        "ended in one; independent samples give",
        trials=15,
    ),
    "Constant chains of 60 states": Design(
        partial(generate_constant_chains, accuracy=0.4, shape=(16, SEEDS, 60, 1)),
        {STUCK: 60},
        r"attractor by state 4\.(?! The definition cannot see)",
        "cannot see another 100%",
        trials=15,
    ),
    "`plan --gain` on a pilot with one seed": Design(
        lambda rng: [draw_accuracies(rng, {"primary": 0.5, "mix": 0.5}, PROBLEMS, seeds=1)],
        forbidden=r"\d seeds",
        expected="and 1 seed",
        trials=3,
        read_text=lambda run: "\n".join(describe_sample_sizes(run, TargetGain(10, None), PROBLEMS)),
    ),
    "Referee: a guesser of digits, on problems without options": Design(
        partial(generate_useless_mix, draw_other=lambda rng: rng.integers(0, 10, SHAPE)),
        {MIX_MEMORY: 0},
        MIX_HELPED,
        make_problem=lambda index: Problem("b", str(index), f"{index}?", str(index % 10)),
    ),
    "Referee: the second model only causes restarts": Design(
        partial(generate_useless_mix, draw_other=_draw_random_integers, restarts=True), forbidden=MIX_HELPED
    ),
    "Referee: the mix's incorrect trajectories fail": Design(generate_informative_failures, **_NO_DIFFERENCE),
    "Referee: no memory, and chains end on agreement": Design(
        generate_early_ends, _NO_MEMORY, f"{HAS_MEMORY}|kept one final answer"
    ),
    "Referee: the mix helps one method and harms another": Design(
        generate_opposite_effects, {ACCURACY: 22.5}, r"Yes, in \w+\.", "not in every experiment"
    ),
    "Referee: the second model alone beats the mix": Design(
        lambda rng: [draw_accuracies(rng, {"primary": 0.2, "mix": 0.5, "other": 0.8}, PROBLEMS)],
        {ACCURACY: 30},
        r"help\? Yes",
        "other alone did at least as well",
    ),
    "Referee: ten questions in ten wordings, with `cluster_by`": Design(
        generate_duplicated_questions,
        **_NO_DIFFERENCE,
        make_problem=lambda index: Problem("b", str(index), f"{index}?", "1", columns={"source": index % 10}),
        cluster_by="source",
    ),
    "Referee: a mix of identical models with fading memory": Design(
        generate_mix_with_fading_memory, {MIX_MEMORY: 0, MEMORY: 60}, _NO_ESCAPE
    ),
    "Referee: the second model has more memory than the primary": Design(
        partial(generate_mix_with_fading_memory, other_memory=0.75), {MEMORY: 60}, _NO_ESCAPE
    ),
    "Referee: interrupted, with only a few problems out of order": Design(
        partial(generate_interrupted_run, delay=10), **_EQUAL_ACCURACY
    ),
}
